"""Trains a GCN to tell the two factions of Zachary's karate club apart, from the labels of their two leaders."""

import common
import networkx
import torch
from torch_geometric.data import Data
from tqdm import trange

options = common.build_parser(__doc__, epochs=100, data=False).parse_args()
club = networkx.karate_club_graph()
data = Data(x=torch.eye(len(club)), edge_index=torch.tensor(list(club.to_directed().edges)).t())
faction = torch.tensor([int(club.nodes[member]["club"] == "Officer") for member in club])
leaders = [0, 33]

model = common.load_spec("gcn", options).GCN(features=len(club), classes=2, p=0)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in (progress := trange(options.epochs)):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(data)[leaders], faction[leaders])
    loss.backward()
    optimizer.step()
    progress.set_postfix(loss=loss.item(), refresh=False)

is_correct = model.eval()(data).argmax(1) == faction
print(f"{int(is_correct.sum())} of {len(club)} members placed in the right faction")
common.export_and_verify(model, data, options.onnx)
