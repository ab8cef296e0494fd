"""Fine-tunes a pretrained GIN on the solubilities of ESOL, with frozen norms, a new head and Monte Carlo dropout."""

import common
import torch
from torch import nn
from torch_geometric.data import Batch
from torch_geometric.datasets import MoleculeNet
from torch_geometric.loader import DataLoader
from tqdm import trange

SAMPLE_COUNT = 30


def train_model(model, graphs, get_target, epoch_count):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epoch_count)
    for _ in (progress := trange(epoch_count)):
        for batch in DataLoader(graphs, batch_size=32, shuffle=True):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(batch), get_target(batch))
            loss.backward()
            optimizer.step()
        scheduler.step()
        progress.set_postfix(loss=loss.item(), refresh=False)


def compute_descriptors(batch):
    """Returns the pretraining target, which needs no labels: the logarithm of each atom feature's sum per molecule."""
    return batch.x.new_zeros(batch.num_graphs, batch.num_features).index_add(0, batch.batch, batch.x.abs()).log1p()


def convert_features(graph):
    return graph.update({"x": graph.x.float()})


options = common.build_parser(__doc__, epochs=40).parse_args()
graphs = common.read_molecules(options.npz) if options.npz else MoleculeNet("data", "ESOL", convert_features)
feature_count = graphs[0].num_features
model = common.load_spec("gin", options).GIN(feature_count, classes=feature_count, hidden=64, p=0.0)
training, held_out = common.split_dataset(graphs, 0.2)
train_model(model, training, compute_descriptors, max(options.epochs // 4, 1))

model.head = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))
for module in model.modules():
    if isinstance(module, nn.BatchNorm1d):
        module.eval().requires_grad_(False)
pretrained_norms = {key: x.clone() for key, x in model.norms.state_dict().items()}
train_model(model, training, lambda batch: batch.y, options.epochs)
torch.testing.assert_close(model.norms.state_dict(), pretrained_norms, rtol=0, atol=0)

test = Batch.from_data_list(held_out)
model.eval().head[2].train()
with torch.no_grad():
    samples = torch.stack([model(test) for _ in range(SAMPLE_COUNT)])
error = nn.functional.mse_loss(samples.mean(0), test.y).sqrt()
print(f"RMSE on {len(held_out)} held-out molecules: {error:.2f} log units, against a deviation of {test.y.std():.2f}")
print(f"mean deviation of {SAMPLE_COUNT} dropout samples: {samples.std(0).mean():.2f}")
common.export_and_verify(model.eval(), test, options.onnx)
