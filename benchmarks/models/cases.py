"""Defines the benchmark's cases and the training step of each implementation.

    module, batches, run_step = CASES["GINE"].build_training("mpcompile", "cuda", "bfloat16", "gpu")
    for batch in batches:
        run_step(batch)

A case with one batch trains on a fixed graph: mpcompile gets a `Graph`, and PyG its preprocessed edges. A case with
several batches gives a plain `edge_index` to both sides.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

import mpcompile
from benchmarks.models import baselines
from benchmarks.models import batches as data
from benchmarks.models.batches import CLASSES, CUTOFF, NODE_FEATURES, Batch

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16}
COMPILE_MODES = {"compile": "default", "reduce-overhead": "reduce-overhead"}
BASELINES = ("eager", *COMPILE_MODES, "csr")
LOAD_OPTIONS: dict[str, dict[str, Any]] = {"mpcompile": {}, "mpcompile-torch": {"backend": "torch"}}
"""The arguments of `mpcompile.load` for each of mpcompile's implementations."""
IMPLEMENTATIONS = (*BASELINES, *LOAD_OPTIONS)
_SPEC_PATH = Path(__file__).with_name("models.mp")


class Training(NamedTuple):
    module: torch.nn.Module
    batches: list[Batch]
    run_step: Callable[[Batch], tuple[Tensor, ...]]
    """Trains on one batch and returns the outputs. The gradients stay on the parameters until the next step."""


def compute_loss(output: Tensor, target: Tensor) -> Tensor:
    """Returns the mean squared error for a float `target`, or else the cross entropy of the labelled leading rows."""
    if target.is_floating_point():
        return functional.mse_loss(output, target)
    return functional.cross_entropy(output if len(output) == len(target) else output[: len(target)], target)


@dataclass(frozen=True)
class Case:
    baseline_class: type[baselines.Baseline]
    """The spec's model has the name of this class."""
    hyperparameters: dict[str, Any]
    make_batches: Callable[[str], list[Batch]]
    spec_path: Path = _SPEC_PATH

    def supports_implementation(self, implementation: str, device: str) -> bool:
        if implementation == "csr":
            return hasattr(self.baseline_class, "prepare_csr")
        return implementation != "reduce-overhead" or torch.device(device).type == "cuda"

    @property
    def has_dropout(self) -> bool:
        return bool(self.hyperparameters.get("dropout"))

    def disable_dropout(self) -> "Case":
        """Returns this case with its dropout rate set to 0."""
        return replace(self, hyperparameters=self.hyperparameters | {"dropout": 0.0}) if self.has_dropout else self

    def load_batches(self, device: str, scale: str) -> list[Batch]:
        torch.manual_seed(0)
        return tree_map_only(Tensor, lambda tensor: tensor.to(device), self.make_batches(scale))

    def build_module(self, implementation: str) -> torch.nn.Module:
        """Returns a module on the CPU, with the same weights for every `implementation`."""
        torch.manual_seed(0)
        baseline = self.baseline_class(**self.hyperparameters)
        if implementation in BASELINES:
            return baseline
        spec = mpcompile.load(self.spec_path, **LOAD_OPTIONS[implementation])
        module, weights = spec[self.baseline_class.__name__](**self.hyperparameters), baseline.state_dict()
        module.load_state_dict({key: weights[key] for key in module.state_dict()})
        return module

    def build_training(
        self,
        implementation: str,
        device: str = "cpu",
        precision: str = "float32",
        scale: str = "tiny",
        batches: list[Batch] | None = None,
    ) -> Training:
        """Returns a new module and its training step. `batches` reuses a result of `load_batches`."""
        batches = batches or self.load_batches(device, scale)
        module, dtype = self.build_module(implementation).to(device), PRECISIONS[precision]
        if len(batches) == 1:
            batches = [_prepare_fixed_graph(batches[0], module, implementation, dtype)]
        forward = module
        if implementation in COMPILE_MODES:
            has_dynamic_shapes = len({batch.inputs["edge_index"].shape for batch in batches}) > 1
            # With False in place of None, RGCNConv would recompile for each relation's edge count.
            forward = torch.compile(module, dynamic=has_dynamic_shapes or None, mode=COMPILE_MODES[implementation])
        optimizer = torch.optim.Adam(module.parameters(), lr=1e-4, fused=True)
        device_type = torch.device(device).type

        def run_step(batch: Batch) -> tuple[Tensor, ...]:
            if implementation == "reduce-overhead":
                torch.compiler.cudagraph_mark_step_begin()
            optimizer.zero_grad()
            with torch.autocast(device_type, torch.bfloat16, enabled=dtype == torch.bfloat16):
                result = (
                    module.predict(forward, batch.inputs) if implementation in BASELINES else module(**batch.inputs)
                )
                outputs = (result,) if isinstance(result, Tensor) else tuple(result)
                first_loss, *other_losses = map(compute_loss, outputs, batch.targets)
            sum(other_losses, first_loss).backward()
            optimizer.step()
            return outputs

        return Training(module, batches, run_step)


def _prepare_fixed_graph(batch: Batch, module: Any, implementation: str, dtype: torch.dtype) -> Batch:
    """Returns `batch` with `edge_index` replaced by the preprocessed form that `implementation` reuses across steps."""
    edge_index, node_count = batch.inputs["edge_index"], len(batch.inputs["x"])
    if implementation == "csr":
        edges = module.prepare_csr(edge_index, node_count, dtype)
    elif implementation in BASELINES:
        edges = module.prepare_edges(edge_index, node_count)
    else:
        edges = mpcompile.Graph(edge_index, node_count)
    return Batch(batch.inputs | {"edge_index": edges}, batch.targets)


_CLASSIFIER = {"features": NODE_FEATURES, "classes": CLASSES}
_ATTENTION = {"classes": CLASSES, "width": NODE_FEATURES, "layers": 3}
_MOLECULE = {"features": 11, "edge_features": 4}
# PyG's `std` is 0, with no gradient, below 0.003, so this case's results differ by more than rounding.
_PNA_AGGREGATION = {
    "aggregators": ["mean", "min", "max", "std"],
    "scalers": ["identity", "amplification", "attenuation"],
    "degree_histogram": [0, 10, 2, 2, 4],
}

CASES = {
    "GATv2": Case(baselines.GATv2, _ATTENTION | {"heads": 8}, data.generate_citations),
    "GCN": Case(baselines.GCN, _CLASSIFIER | {"width": 256, "layers": 3, "dropout": 0.5}, data.generate_citations),
    "R-GCN": Case(baselines.RGCN, _CLASSIFIER | {"width": 128, "layers": 2, "relations": 22}, data.load_wn18rr),
    "MeshGraphNets": Case(
        baselines.MeshGraphNets,
        {"features": 11, "edge_features": 3, "targets": 2, "width": 128, "layers": 4},
        data.generate_mesh,
    ),
    "SchNet": Case(
        baselines.SchNet,
        {"elements": 10, "width": 128, "layers": 3, "basis": 50, "cutoff": CUTOFF},
        data.load_force_batches,
    ),
    "GraphSAGE": Case(baselines.GraphSAGE, _CLASSIFIER | {"width": 256, "layers": 3}, data.sample_neighborhoods),
    "GINE": Case(baselines.GINE, _MOLECULE | {"width": 256, "layers": 5}, data.load_bond_graphs),
    "GPS": Case(baselines.GPS, _MOLECULE | {"width": 64, "layers": 4, "heads": 4}, data.load_bond_graphs),
    "PNA": Case(baselines.PNA, _MOLECULE | _PNA_AGGREGATION | {"width": 80, "layers": 4}, data.load_bond_graphs),
    "EGNN": Case(
        baselines.EGNN,
        {"features": 11, "hidden": 128, "layers": 4},
        data.load_denoising_batches,
        Path(__file__).parents[2] / "specs" / "models" / "egnn.mp",
    ),
    "Transformer": Case(baselines.Transformer, _ATTENTION | {"heads": 4}, data.load_github),
    "EdgeConv": Case(
        baselines.PointClassifier,
        {"features": 3, "classes": CLASSES, "width": 64, "layers": 3},
        data.generate_point_clouds,
    ),
}
