"""Predicts a property of QM9's molecules with Gilmer's MPNN."""

import common
import torch
from torch_geometric.data import Batch
from torch_geometric.datasets import QM9
from torch_geometric.loader import DataLoader
from tqdm import tqdm

parser = common.build_parser(__doc__, epochs=3)
parser.add_argument("--target", type=int, default=0, help="the column of y (default: 0, the dipole moment in debye)")
parser.add_argument("--molecules", type=int, help="use only this many")
options = parser.parse_args()
graphs = common.read_molecules(options.npz, options.molecules) if options.npz else QM9("data/QM9")[: options.molecules]

model = common.load_spec("mpnn", options).MPNN(graphs[0].num_features, graphs[0].num_edge_features)
training, held_out = common.split_dataset(graphs)
std, mean = torch.std_mean(torch.cat([graph.y[:, options.target] for graph in training]))
optimizer = torch.optim.Adam(model.parameters(), lr=0.001)
for epoch in range(1, options.epochs + 1):
    for batch in tqdm(DataLoader(training, batch_size=64, shuffle=True), f"epoch {epoch}", leave=False):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model.train()(batch)[:, 0], (batch.y[:, options.target] - mean) / std)
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        batches = DataLoader(held_out, batch_size=256)
        errors = torch.cat([model.eval()(x)[:, 0] * std + mean - x.y[:, options.target] for x in batches])
    print(f"epoch {epoch}: mean absolute error {errors.abs().mean():.3f} on {len(held_out)} held-out molecules")

common.export_and_verify(model, Batch.from_data_list(held_out[:64]), options.onnx)
