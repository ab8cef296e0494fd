"""Writes a case's ONNX files, one for each implementation, and the reference outputs of PyG."""

import contextlib
import io
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import mpcompile
from benchmarks.speed.cases import CASES, Case
from benchmarks.speed.graphs import Sample

BASELINES = ("torchscript", "dynamo")
MPCOMPILE, MPCOMPILE_FIXED, MPCOMPILE_GPU, MPCOMPILE_HALF = (f"mpcompile{x}" for x in ("", "-fixed", "-gpu", "-half"))
EXPECTED_FILE = "expected.npz"
_CHECKED_SAMPLES = 2
_TRACED_EDGES = 20_000
_EDGE_AXES = {"edge_index": 1, "edge_attr": 0, "edge_type": 0}


def make_input_tensors(case: Case, sample: Sample) -> dict[str, Tensor]:
    """Returns the inputs of `case` for `sample` by name, in positional order: `x`, `edge_index`, then the others."""
    x, *other_inputs = case.make_arguments(sample).items()
    return dict([x, ("edge_index", sample.edge_index), *other_inputs])


class ExportableBaseline(torch.nn.Module):
    """PyG's layer with positional arguments. It is frozen, or else TorchScript cannot export a maximum."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        self.layer, self.model = case.build_baseline().requires_grad_(False), case.model
        self.eval()

    def forward(self, x: Tensor, edge_index: Tensor, *other_inputs: Tensor) -> Tensor:
        return self.model.call(self.layer, x, edge_index, **dict(zip(self.model.inputs, other_inputs, strict=True)))


def compute_expected_outputs(case: Case, device: str = "cpu") -> list[np.ndarray]:
    """Returns the outputs of PyG's layer in PyTorch for the first `_CHECKED_SAMPLES` samples of `case`."""
    baseline = ExportableBaseline(case).to(device)
    with torch.no_grad():
        sample_inputs = (
            [x.to(device) for x in make_input_tensors(case, sample).values()]
            for sample in case.samples[:_CHECKED_SAMPLES]
        )
        return [baseline(*arguments).cpu().numpy() for arguments in sample_inputs]


def _make_tracing_inputs(case: Case) -> dict[str, Tensor]:
    """Returns the inputs of the first sample of `case`, with at most `_TRACED_EDGES` edges.

    All nodes are retained, because TorchScript may record their count as a constant.
    """
    inputs, edge_count = make_input_tensors(case, case.samples[0]), case.samples[0].edge_index.shape[1]
    selected_edges = torch.arange(0, edge_count, 1 + edge_count // _TRACED_EDGES)
    return {
        name: x.index_select(_EDGE_AXES[name], selected_edges) if name in _EDGE_AXES else x
        for name, x in inputs.items()
    }


def _write_baseline(exporter: str, case: Case, path: Path) -> None:
    """Writes PyG's layer to `path` with `exporter`, which is "torchscript" or "dynamo"."""
    example = _make_tracing_inputs(case)
    axes = {name: {_EDGE_AXES[name]: "edges"} if name in _EDGE_AXES else {0: "nodes"} for name in example}
    options: dict[str, Any] = {"dynamo": False, "dynamic_axes": axes}
    if exporter == "dynamo":
        x, edges, *other_inputs = (dict.fromkeys(axis, torch.export.Dim.DYNAMIC) for axis in axes.values())
        options = {
            "dynamic_shapes": (x, edges, tuple(other_inputs)) if other_inputs else (x, edges),
            "external_data": False,
        }
    torch.backends.mha.set_fastpath_enabled(False)
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            ExportableBaseline(case),
            tuple(example.values()),
            path,
            input_names=list(example),
            opset_version=18,
            **options,
        )


def _export_baseline(exporter: str, case: Case, path: Path) -> None:
    """Exports PyG's layer to `path`, or writes the error to a .failed file, unless an earlier run wrote either."""
    if not (path.exists() or path.with_suffix(".failed").exists()):
        try:
            _write_baseline(exporter, case, path)
        except ModuleNotFoundError:
            raise  # A missing package, such as onnxscript, is not a failure of PyG's export.
        except Exception as error:
            path.with_suffix(".failed").write_text(repr(error.__cause__ or error))


def _export_mpcompile(case: Case, path: Path, **options: Any) -> None:
    model: Any = case.build_mpcompile("torch")
    input_tensors = make_input_tensors(case, case.samples[0])
    shapes = {name: input_tensors[name].shape[1:] for name, _ in model._blueprint.open_inputs if name in input_tensors}
    inputs = [name for name in case.model.inputs if name != "batch"]
    mpcompile.export_onnx(model, path, inputs=inputs, shapes=shapes, **options)


def _export_fixed_graph(case: Case, path: Path) -> None:
    """Exports mpcompile's layer to `path` with the only graph of `case` embedded."""
    [sample] = case.samples
    batch = (sample.batch, sample.num_graphs) if "batch" in case.model.inputs else ()
    _export_mpcompile(case, path, graph=mpcompile.Graph(sample.edge_index, sample.num_nodes, *batch))


_EXPORTERS: dict[str, Callable[[Case, Path], None]] = {
    **{name: partial(_export_baseline, name) for name in BASELINES},
    MPCOMPILE: _export_mpcompile,
    MPCOMPILE_FIXED: _export_fixed_graph,
    MPCOMPILE_GPU: partial(_export_mpcompile, target="gpu"),
    MPCOMPILE_HALF: partial(_export_mpcompile, target="gpu", float16=True),
}


def list_implementations(case: Case, target: str) -> list[str]:
    if target == "gpu":
        return [MPCOMPILE_GPU, *BASELINES, MPCOMPILE_HALF]
    return [*BASELINES, MPCOMPILE, *[MPCOMPILE_FIXED] * (case.is_large or len(case.samples) == 1)]


def export_file(key: str, name: str, output_directory: Path) -> None:
    """Writes the ONNX file of the implementation `name` for the case `key`.

    If `name` is `EXPECTED_FILE`, writes PyG's reference outputs instead.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    if name != EXPECTED_FILE:
        _EXPORTERS[name](CASES[key], output_directory / f"{name}.onnx")
    elif not (output_directory / name).exists():
        np.savez(output_directory / name, *compute_expected_outputs(CASES[key]))
