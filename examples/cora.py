"""Classifies the papers of the Cora citation graph with GCN, GAT or GraphSAGE."""

import common
import torch
from torch_geometric.datasets import Planetoid
from tqdm import trange

import mpcompile

parser = common.build_parser(__doc__, epochs=200)
parser.add_argument("--model", choices=("GCN", "GAT", "GraphSAGE"), default="GCN")
options = parser.parse_args()
data = common.read_npz(options.npz) if options.npz else Planetoid("data", "Cora")[0]
data.x = torch.nn.functional.normalize(data.x, p=1)
graph = mpcompile.Graph(data.edge_index, data.num_nodes)

model = common.load_spec(options.model.lower(), options)[options.model](data.num_features, int(data.y.max()) + 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.005 if options.model == "GAT" else 0.01, weight_decay=5e-4)
best_validation = test = 0.0
for _ in (progress := trange(options.epochs)):
    optimizer.zero_grad()
    logits = model.train()(data.x, graph)
    torch.nn.functional.cross_entropy(logits[data.train_mask], data.y[data.train_mask]).backward()
    optimizer.step()
    with torch.no_grad():
        is_correct = (model.eval()(data.x, graph).argmax(1) == data.y).float()
    if (validation := is_correct[data.val_mask].mean().item()) >= best_validation:
        best_validation, test = validation, is_correct[data.test_mask].mean().item()
    progress.set_postfix(validation=validation, refresh=False)

print(f"test accuracy at the best validation epoch: {test:.1%}")
common.export_and_verify(model, data, options.onnx)
