"""Defines the benchmark's cases: each model on one large and one small graph."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch_geometric import nn
from torch_geometric.utils import add_self_loops, degree, remove_self_loops, to_torch_csr_tensor

import mpcompile
from benchmarks.speed import baselines
from benchmarks.speed.graphs import GRAPHS, LARGE_GRAPHS, Sample


def _load_layer_library(backend: str | None) -> Any:
    """Returns mpcompile's layer constructors for `backend`, or PyG's under the same names if `backend` is None."""
    if backend is None:
        return SimpleNamespace(conv=nn, custom=baselines, mlp=baselines.make_mlp)
    custom = mpcompile.load(Path(__file__).with_name("layers.mp"), backend=backend)
    return SimpleNamespace(
        conv=mpcompile.load("std.conv", backend=backend), custom=custom, mlp=mpcompile.load("std.prelude").MLP
    )


def _build_pna(lib: Any, d: int, sample: Sample) -> torch.nn.Module:
    histogram = torch.bincount(degree(sample.edge_index[1], sample.num_nodes, torch.int64))
    histogram = histogram if lib.conv is nn else histogram.tolist()
    return lib.conv.PNAConv(
        d, d, ["mean", "min", "max", "std"], ["identity", "amplification", "attenuation"], histogram
    )


def _build_gin(lib: Any, d: int, sample: Sample) -> torch.nn.Module:
    return lib.conv.GINConv(lib.mlp([d, d, d]))


def _replace_self_loops(sample: Sample) -> torch.Tensor:
    """Returns the edges of `sample` with exactly one self-loop on each node."""
    return add_self_loops(remove_self_loops(sample.edge_index)[0], num_nodes=sample.num_nodes)[0]


def _make_csr_adjacency(sample: Sample) -> torch.Tensor:
    """Returns the transposed adjacency matrix of `sample`. Duplicate edges stay separate entries, as a mean needs."""
    order = (sample.edge_index[1] * sample.num_nodes + sample.edge_index[0]).argsort()
    return to_torch_csr_tensor(sample.edge_index[:, order].flip(0), size=sample.num_nodes, is_coalesced=True)


@dataclass(frozen=True)
class Model:
    build: Callable[[Any, int, Sample], torch.nn.Module]
    large: tuple[str, int]
    small: tuple[str, int]
    """`large` and `small` are each a graph name and a feature width."""
    inputs: tuple[str, ...] = ()
    """The arguments after `x` and `edge_index`."""
    sparse: bool = False
    """Whether PyG has a sparse matrix product for it."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The attributes that make PyG's layer preprocess a fixed graph only once."""
    call: Callable[..., torch.Tensor] = lambda module, *args, **kwargs: module(*args, **kwargs)
    """The function that calls PyG's module with the inputs."""
    exact: bool = True
    """False if PyG's results differ by more than rounding: its `std` is 0, with no gradient, below 0.003.
    The median row error is then compared."""


_PRECOMPUTED_SELF_LOOPS = {"add_self_loops": False}

MODELS = {
    "GCN": Model(
        lambda lib, d, sample: lib.conv.GCNConv(d, d), ("github", 128), ("cora", 128), (), True, {"cached": True}
    ),
    "SAGE-mean": Model(lambda lib, d, sample: lib.conv.SAGEConv(d, d), ("generated", 64), ("cora", 75), sparse=True),
    "SAGE-max": Model(lambda lib, d, sample: lib.conv.SAGEConv(d, d, "max"), ("github", 75), ("cora", 64), sparse=True),
    "GIN": Model(_build_gin, ("generated", 128), ("qm9", 64), sparse=True),
    "GAT": Model(
        lambda lib, d, sample: lib.conv.GATConv(d, d // 8, 8),
        ("generated", 64),
        ("cora", 64),
        settings=_PRECOMPUTED_SELF_LOOPS,
    ),
    "GATv2": Model(
        lambda lib, d, sample: lib.conv.GATv2Conv(d, d // 8, 8),
        ("github", 128),
        ("cora", 128),
        settings=_PRECOMPUTED_SELF_LOOPS,
    ),
    "Transformer": Model(lambda lib, d, sample: lib.conv.TransformerConv(d, d // 4, 4), ("github", 64), ("qm9", 128)),
    "GINE": Model(
        lambda lib, d, sample: lib.conv.GINEConv(lib.mlp([d, d, d]), edge_dim=sample.types),
        ("wn18rr", 128),
        ("molecule", 64),
        ("edge_attr",),
    ),
    "EdgeConv": Model(lambda lib, d, sample: lib.conv.EdgeConv(lib.mlp([2 * d, d, d])), ("github", 64), ("qm9", 75)),
    "MLP-message": Model(lambda lib, d, sample: lib.custom.MLPMessage(d), ("github", 128), ("molecule", 128)),
    "PNA": Model(_build_pna, ("wn18rr", 75), ("qm9", 75), exact=False),
    "NNConv": Model(
        lambda lib, d, sample: lib.conv.NNConv(d, d, lib.mlp([sample.types, 32, d * d])),
        ("wn18rr", 64),
        ("qm9", 64),
        ("edge_attr",),
    ),
    "R-GCN": Model(
        lambda lib, d, sample: lib.conv.RGCNConv(d, d, sample.types), ("wn18rr", 64), ("qm9", 128), ("edge_type",)
    ),
    "GPS": Model(
        lambda lib, d, sample: lib.conv.GPSConv(d, _build_gin(lib, d, sample), heads=4),
        ("communities", 64),
        ("qm9", 64),
        ("batch",),
    ),
    "SchNet": Model(
        lambda lib, d, sample: (baselines.SchNetEnergy if lib.conv is nn else lib.custom.SchNet)(d),
        ("cloud", 64),
        ("qm9-radius", 128),
        ("pos", "batch"),
        call=baselines.compute_forces,
    ),
    "GatedDrift": Model(lambda lib, d, sample: lib.custom.GatedDrift(d), ("generated", 75), ("qm9", 64)),
    "NearestFeature": Model(lambda lib, d, sample: lib.custom.NearestFeature(d), ("github", 128), ("cora", 75)),
    "ProductFilter": Model(lambda lib, d, sample: lib.custom.ProductFilter(d), ("wn18rr", 128), ("molecule", 64)),
    "GatedRange": Model(lambda lib, d, sample: lib.custom.GatedRange(d), ("github", 64), ("qm9", 75)),
    "CosineVote": Model(lambda lib, d, sample: lib.custom.CosineVote(d), ("generated", 64), ("cora", 128)),
    "EdgeEnergy": Model(
        lambda lib, d, sample: lib.custom.EdgeEnergy(d, sample.types), ("wn18rr", 75), ("molecule", 128), ("edge_attr",)
    ),
    "HeatMix": Model(lambda lib, d, sample: lib.custom.HeatMix(d), ("github", 75), ("qm9", 128)),
    "QuietCount": Model(lambda lib, d, sample: lib.custom.QuietCount(d), ("generated", 64), ("cora", 64)),
    "TypedContrast": Model(
        lambda lib, d, sample: lib.custom.TypedContrast(d, sample.types),
        ("wn18rr", 128),
        ("molecule", 75),
        ("edge_type",),
    ),
}


@dataclass(frozen=True)
class Case:
    name: str
    graph: str
    width: int

    @property
    def key(self) -> str:
        return f"{self.name}/{self.graph}"

    @property
    def model(self) -> Model:
        return MODELS[self.name]

    @property
    def is_large(self) -> bool:
        return self.graph in LARGE_GRAPHS

    @functools.cached_property
    def samples(self) -> list[Sample]:
        return GRAPHS[self.graph]()

    def build_baseline(self) -> torch.nn.Module:
        """Returns a new PyG module, with the same weights in every call."""
        torch.manual_seed(0)
        return self.model.build(_load_layer_library(None), self.width, self.samples[0])

    def build_mpcompile(self, backend: str = "auto") -> torch.nn.Module:
        """Returns a new mpcompile module for `backend`, with the baseline's weights."""
        return self.load_baseline_weights(self.model.build(_load_layer_library(backend), self.width, self.samples[0]))

    def load_baseline_weights(self, module: torch.nn.Module) -> torch.nn.Module:
        weights = self.build_baseline().state_dict()
        module.load_state_dict({key: weights[key] for key in module.state_dict()})
        return module

    def make_arguments(self, sample: Sample) -> dict[str, torch.Tensor]:
        """Returns the inputs for `sample` except `edge_index`: random node features, and one-hot edge types."""
        arguments = {"x": torch.randn(sample.num_nodes, self.width, generator=torch.Generator().manual_seed(0))}
        for name in self.model.inputs:
            one_hot = name == "edge_attr"
            arguments[name] = (
                torch.nn.functional.one_hot(sample.edge_type, sample.types).float()
                if one_hot
                else getattr(sample, name)
            )
        return arguments

    def prepare_edges(self, sparse: bool = False) -> torch.Tensor:
        """Returns the preprocessed edges that PyG receives for a fixed graph, as a CSR matrix if `sparse` is set."""
        sample = self.samples[0]
        return (
            _make_csr_adjacency(sample)
            if sparse
            else _replace_self_loops(sample)
            if self.model.settings == _PRECOMPUTED_SELF_LOOPS
            else sample.edge_index
        )


CASES = {
    case.key: case for name, model in MODELS.items() for case in (Case(name, *model.large), Case(name, *model.small))
}
