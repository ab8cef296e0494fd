"""Predicts which molecules of MUTAG are mutagenic, with GIN."""

import common
import torch
from torch_geometric.data import Batch
from torch_geometric.datasets import TUDataset
from torch_geometric.loader import DataLoader
from tqdm import trange

options = common.build_parser(__doc__, epochs=100).parse_args()
graphs = common.read_molecules(options.npz) if options.npz else TUDataset("data", "MUTAG")

model = common.load_spec("gin", options).GIN(graphs[0].num_features, classes=2)
training, held_out = common.split_dataset(graphs, 0.2)
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
for _ in (progress := trange(options.epochs)):
    for batch in DataLoader(training, batch_size=32, shuffle=True):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(batch), batch.y)
        loss.backward()
        optimizer.step()
    progress.set_postfix(loss=loss.item(), refresh=False)

test = Batch.from_data_list(held_out)
is_correct = model.eval()(test).argmax(1) == test.y
print(f"accuracy on {len(held_out)} held-out molecules: {is_correct.float().mean():.1%}")
common.export_and_verify(model, test, options.onnx)
