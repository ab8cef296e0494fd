"""Times the library's layers against PyG eager, on every back end.

Usage: python -m benchmarks.speed.library [LAYER...] [--graphs molecule qm9] [--width 64]
"""

import argparse
import itertools
import statistics
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch_geometric.nn as pyg

import mpcompile
from benchmarks.speed.baselines import make_mlp
from benchmarks.speed.graphs import GRAPHS, Sample
from benchmarks.speed.measure import TOLERANCE, add_times, build_standalone_module

IMPLEMENTATIONS = ("kernels", "torch", "source")
_ROUND_COUNT = 8
_PLAIN, _EDGE_FEATURES, _TYPED = "x edge_index", "x edge_index edge_attr", "x edge_index edge_type"
_POSITIONS, _AGGREGATION, _NORMALIZATION = "x pos edge_index", "x batch - graphs", "x batch graphs"

LAYERS: dict[str, tuple[str, Callable[[int], tuple[Any, ...]]]] = {
    "conv.GCNConv": (_PLAIN, lambda d: (d, d)),
    "conv.SAGEConv": (_PLAIN, lambda d: (d, d)),
    "conv.GraphConv": (_PLAIN, lambda d: (d, d)),
    "conv.GINConv": (_PLAIN, lambda d: (make_mlp([d, d, d]),)),
    "conv.GINEConv": (_EDGE_FEATURES, lambda d: (make_mlp([d, d, d]), 0.0, False, 4)),
    "conv.GATConv": (_PLAIN, lambda d: (d, d // 4, 4)),
    "conv.GATv2Conv": (_PLAIN, lambda d: (d, d // 4, 4)),
    "conv.TransformerConv": (_PLAIN, lambda d: (d, d // 4, 4)),
    "conv.EdgeConv": (_PLAIN, lambda d: (make_mlp([2 * d, d, d]),)),
    "conv.NNConv": (_EDGE_FEATURES, lambda d: (d, d, make_mlp([4, 16, d * d]))),
    "conv.PNAConv": (_PLAIN, lambda d: (d, d, ["mean", "max"], ["identity", "amplification"], torch.arange(5))),
    "conv.RGCNConv": (_TYPED, lambda d: (d, d, 4)),
    "conv.GatedGraphConv": (_PLAIN, lambda d: (d, 2)),
    "conv.ChebConv": (_PLAIN, lambda d: (d, d, 3)),
    "conv.APPNP": (_PLAIN, lambda d: (4, 0.1)),
    "conv.AGNNConv": (_PLAIN, lambda d: ()),
    "conv.AntiSymmetricConv": (_PLAIN, lambda d: (d,)),
    "conv.ARMAConv": (_PLAIN, lambda d: (d, d, 2, 2)),
    "conv.CGConv": (_EDGE_FEATURES, lambda d: (d, 4)),
    "conv.ClusterGCNConv": (_PLAIN, lambda d: (d, d)),
    "conv.EGConv": (_PLAIN, lambda d: (d, d)),
    "conv.FAConv": ("x x edge_index", lambda d: (d,)),
    "conv.FeaStConv": (_PLAIN, lambda d: (d, d, 2)),
    "conv.FiLMConv": (_TYPED, lambda d: (d, d, 4)),
    "conv.GCN2Conv": ("x x edge_index", lambda d: (d, 0.1)),
    "conv.GENConv": (_PLAIN, lambda d: (d, d)),
    "conv.GeneralConv": (_PLAIN, lambda d: (d, d)),
    "conv.GMMConv": (_EDGE_FEATURES, lambda d: (d, d, 4, 3)),
    "conv.LEConv": (_PLAIN, lambda d: (d, d)),
    "conv.LGConv": (_PLAIN, lambda d: ()),
    "conv.MFConv": (_PLAIN, lambda d: (d, d)),
    "conv.MixHopConv": (_PLAIN, lambda d: (d, d)),
    "conv.PDNConv": (_EDGE_FEATURES, lambda d: (d, d, 4, 16)),
    "conv.PointGNNConv": (_POSITIONS, lambda d: (make_mlp([d, 3]), make_mlp([d + 3, d]), make_mlp([d, d]))),
    "conv.PointNetConv": (_POSITIONS, lambda d: (make_mlp([d + 3, d, d]),)),
    "conv.PointTransformerConv": (_POSITIONS, lambda d: (d, d)),
    "conv.ResGatedGraphConv": (_PLAIN, lambda d: (d, d)),
    "conv.RGATConv": (_TYPED, lambda d: (d, d, 4)),
    "conv.SGConv": (_PLAIN, lambda d: (d, d, 2)),
    "conv.SimpleConv": (_PLAIN, lambda d: ()),
    "conv.SSGConv": (_PLAIN, lambda d: (d, d, 0.2, 2)),
    "conv.TAGConv": (_PLAIN, lambda d: (d, d)),
    "conv.WLConvContinuous": (_PLAIN, lambda d: ()),
    "aggr.SumAggregation": (_AGGREGATION, lambda d: ()),
    "aggr.MeanAggregation": (_AGGREGATION, lambda d: ()),
    "aggr.MaxAggregation": (_AGGREGATION, lambda d: ()),
    "aggr.VarAggregation": (_AGGREGATION, lambda d: ()),
    "aggr.MedianAggregation": (_AGGREGATION, lambda d: ()),
    "aggr.SoftmaxAggregation": (_AGGREGATION, lambda d: (1.0, True)),
    "aggr.SortAggregation": (_AGGREGATION, lambda d: (5,)),
    "aggr.AttentionalAggregation": (_AGGREGATION, lambda d: (make_mlp([d, 1]),)),
    "aggr.Set2Set": (_AGGREGATION, lambda d: (d, 3)),
    "norm.GraphNorm": (_NORMALIZATION, lambda d: (d,)),
    "norm.InstanceNorm": (_NORMALIZATION, lambda d: (d,)),
    "norm.LayerNorm": (_NORMALIZATION, lambda d: (d,)),
    "norm.PairNorm": (_NORMALIZATION, lambda d: ()),
}
"""Maps each layer to its call's argument names (`-` is None) and a function from a width to constructor arguments."""


def build_modules(layer: str, width: int, implementations: tuple[str, ...]) -> dict[str, torch.nn.Module]:
    """Returns the modules of `layer` by implementation: PyG eager first, then `implementations` with its weights."""
    library, name = layer.split(".")
    modules = {"eager": getattr(pyg, name)(*LAYERS[layer][1](width))}
    for implementation in implementations:
        spec = mpcompile.load(f"std.{library}", backend="auto" if implementation == "kernels" else "torch")
        module = getattr(spec, name)(*LAYERS[layer][1](width))
        module.load_state_dict(modules["eager"].state_dict())
        modules[implementation] = build_standalone_module(module, width) if implementation == "source" else module
    return modules


def make_arguments(layer: str, sample: Sample, width: int) -> dict[str, Any]:
    """Returns all inputs that a layer may take for `sample`, keyed by the argument names in `LAYERS`."""
    edge_type = sample.edge_index.sum(0) % 4 if sample.edge_type is None else sample.edge_type % 4
    arguments = {
        "x": torch.randn(sample.num_nodes, width),
        "pos": torch.randn(sample.num_nodes, 3),
        "edge_index": sample.edge_index,
    }
    arguments |= {
        "edge_type": edge_type,
        "edge_attr": torch.nn.functional.one_hot(edge_type, 4).float(),
        "graphs": sample.num_graphs,
    }
    return arguments | {
        "batch": torch.zeros(sample.num_nodes, dtype=torch.int64) if sample.batch is None else sample.batch
    }


def make_step(
    layer: str, implementation: str, module: Any, calls: list[dict[str, Any]], training: bool
) -> Callable[[], Any]:
    """Returns a function that runs `module` on the next of `calls`, with a backward pass if `training` is set."""
    module.train(training).requires_grad_(training)
    for name, x in module.named_buffers():
        if ".running_" in name:  # The implementations have run different numbers of steps.
            x.fill_(1)
    names = LAYERS[layer][0].split()
    if implementation == "source" and not layer.startswith("conv"):
        names = ["x", "batch", "graphs"]
    argument_cycle = itertools.cycle([[call.get(name) for name in names] for call in calls])
    weights = list(module.parameters())

    def run_step() -> torch.Tensor:
        arguments = next(argument_cycle)
        with torch.set_grad_enabled(training):
            out = module(arguments[0].requires_grad_(training), *arguments[1:])
        if training:
            torch.autograd.grad(out, [arguments[0], *weights], out.detach(), allow_unused=True)
        return out.detach()

    return run_step


def measure_speedups(steps: dict[str, Callable[[], Any]], seconds: float) -> tuple[float, dict[str, float]]:
    """Returns PyG eager's median time and the speedup of each other entry of `steps`, timed in interleaved rounds.

    Raises `ValueError` if an output differs from PyG's.
    """
    reference, *others = (step() for step in steps.values())
    if not all((out - reference).norm() <= TOLERANCE * reference.norm() for out in others):
        raise ValueError("the results differ from PyG's")
    times: dict[str, list[float]] = {name: [] for name in steps}
    for round_number, (name, step) in itertools.product(range(1, _ROUND_COUNT + 1), steps.items()):
        add_times(times[name], step, seconds * round_number / _ROUND_COUNT, round_number)
    medians = {name: statistics.median(durations) for name, durations in times.items()}
    baseline_seconds = medians.pop("eager")
    return baseline_seconds, {name: baseline_seconds / median for name, median in medians.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", metavar="LAYER", help="as in GCNConv, or conv, aggr or norm")
    parser.add_argument("--graphs", nargs="+", default=["molecule", "qm9"], choices=list(GRAPHS))
    parser.add_argument("--entrants", nargs="+", default=IMPLEMENTATIONS, choices=IMPLEMENTATIONS)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=0.15, help="timed seconds per implementation")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    samples = {graph: GRAPHS[graph]() for graph in options.graphs}
    all_speedups: dict[tuple[str, bool, str], dict[str, float]] = {}
    for layer in (x for x in LAYERS if not options.layers or set(x.split(".")) & set(options.layers)):
        modules, line = build_modules(layer, options.width, tuple(options.entrants)), f"{layer:28}"
        for graph, training in itertools.product(samples, (False, True)):
            calls = [make_arguments(layer, g, options.width) for g in samples[graph]]
            steps = {name: make_step(layer, name, module, calls, training) for name, module in modules.items()}
            baseline_seconds, speedups = measure_speedups(steps, options.seconds)
            line += f" | {baseline_seconds * 1e3:7.3f} ms " + " ".join(f"{ratio:5.2f}" for ratio in speedups.values())
            for name, ratio in speedups.items():
                all_speedups.setdefault((graph, training, name), {})[layer] = ratio
        print(line, flush=True)
    for (graph, training, name), by_layer in all_speedups.items():
        worst, slower_count = min(by_layer, key=by_layer.__getitem__), sum(ratio < 1 for ratio in by_layer.values())
        print(
            f"{graph}, {'training' if training else 'inference'}, {name}: "
            f"{statistics.geometric_mean(by_layer.values()):.2f}x; {slower_count} of {len(by_layer)} slower; "
            f"worst {by_layer[worst]:.2f}x ({worst})"
        )


if __name__ == "__main__":
    main()
