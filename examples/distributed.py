"""Trains with DistributedDataParallel: torchrun --standalone --nproc-per-node 2 distributed.py --task molecules"""

import os

import common
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler
from torch_geometric.datasets import Planetoid, TUDataset
from torch_geometric.loader import DataLoader

import mpcompile


def make_sharded_loader(items, options, loader=torch.utils.data.DataLoader, **settings):
    """Returns a loader of this rank's shard of every batch of `items`."""
    sampler = DistributedSampler(items, seed=options.seed, drop_last=True)
    return loader(items, max(1, options.batch_size // dist.get_world_size()), sampler=sampler, **settings)


def build_molecule_task(options, device):
    """Returns the model, loader and prediction function for GIN on MUTAG. Each rank gets a shard of the molecules."""
    graphs = common.read_molecules(options.npz) if options.npz else TUDataset("data", "MUTAG")
    spec = common.load_spec("gin", options)
    model = spec.GIN(graphs[0].num_features, classes=2, p=options.dropout)

    def predict(model, batch):
        batch = batch.to(device)
        return model(batch), batch.y

    return model, make_sharded_loader(graphs, options, DataLoader), predict


def build_seed_node_task(options, device):
    """Returns the model, loader and prediction function for GCN on Cora.

    Each rank gets a shard of the batch's seed nodes, and samples their neighbourhood.
    """
    data = common.read_npz(options.npz) if options.npz else Planetoid("data", "Cora")[0]
    graph = mpcompile.Graph(data.edge_index, data.num_nodes)
    model = common.load_spec("gcn", options).GCN(data.num_features, int(data.y.max()) + 1, p=options.dropout)

    def predict(model, nodes):
        subgraph = graph.sample(nodes, model, fanout=options.fanout)
        return model(data.x[subgraph.n_id].to(device), subgraph.graph.to(device))[subgraph.seeds], data.y[nodes].to(
            device
        )

    return model, make_sharded_loader(data.train_mask.nonzero().flatten(), options), predict


def train_model(options, device):
    model, loader, predict = {"molecules": build_molecule_task, "seeds": build_seed_node_task}[options.task](
        options, device
    )
    model.to(device)
    if options.eval_mode:
        model.eval()
    parallel_model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=options.lr, momentum=0.9)
    torch.manual_seed(options.seed + dist.get_rank())  # Dropout and sampling must differ between ranks.
    for epoch in range(options.epochs):
        loader.sampler.set_epoch(epoch)
        total = torch.zeros((), device=device)
        for batch in loader:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(*predict(parallel_model, batch))
            loss.backward()
            optimizer.step()
            total += loss.detach()
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {total / len(loader) / dist.get_world_size():.4f}")
    return model


def parse_options(arguments=None):
    parser = common.build_parser(__doc__, epochs=20, export=False)
    parser.add_argument("--task", choices=("molecules", "seeds"), default="molecules")
    parser.add_argument("--batch-size", type=int, default=32, help="over all ranks")
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--dropout", type=float, default=0.5)
    parser.add_argument("--fanout", type=int, nargs="+", help="edges per node at each hop (default: exact outputs)")
    parser.add_argument("--eval-mode", action="store_true", help="train without dropout and batch statistics")
    parser.add_argument("--save", metavar="FILE", help="write the trained state_dict to this file")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    options = parse_options()
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)
    model = train_model(options, device)
    if options.save and dist.get_rank() == 0:
        torch.save(model.state_dict(), options.save)
    dist.destroy_process_group()
