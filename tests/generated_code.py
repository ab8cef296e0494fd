"""Writes the code that each back end generates for the library's models. No kernel is compiled or run.

To see whether a refactoring changes the generated code, run this before and after it and compare with `diff -r`.
A model's name is `models.NAME` (specs/models), `wide.NAME` (tests/support/layer_cases.py), `conv.NAME`, `aggr.NAME` or
`norm.NAME` (the first test case of each std layer). The bodies of scans, which are generated at run time, are omitted.
"""

import argparse
import contextlib
import fnmatch
import functools
import hashlib
import itertools
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import onnx
import torch

import mpcompile
from mpcompile.backends.fused import autograd, wrapper_codegen
from mpcompile.backends.llvm import jit
from mpcompile.backends.llvm.target import _CpuTarget
from mpcompile.backends.onnx import build_model
from mpcompile.backends.onnx.bipartite import merge_bipartite_node_sets
from mpcompile.backends.torch import generate_standalone_source
from mpcompile.export.optional_inputs import get_absent_inputs
from mpcompile.ir import Program
from mpcompile.runtime.structure import GraphStructure
from tests.support import aggr_norm_cases, conv_cases, conv_inputs, layer_cases, model_library

NODE_COUNTS = {"large": 10**6, "small": 1000}
"""The graph size that selects each plan of the fused back ends."""


class CodegenInput(NamedTuple):
    """An IR program to generate code for."""

    program: Program
    optional_inputs: tuple[str, ...] = ()
    """The optional inputs that the test case passes."""


def build_library_model(name):
    return CodegenInput(model_library.build_small_model(name, {}, "torch")._blueprint.program)


def build_wide_layer(name):
    return CodegenInput(layer_cases.elaborate_layer(name, 24))


@functools.cache
def load_library(name):
    return mpcompile.load(name, backend="torch", allow=["order-dependent"])


def build_std_layer(library_name, case):
    blueprint = case.build(load_library(library_name))._blueprint
    inputs = (
        conv_inputs.ConvInputs(case, 9) if library_name == "std.conv" else aggr_norm_cases.AggrNormInputs(case, [3])
    )
    passed = tuple(name for name in inputs.tensors if name in blueprint.binder.inputs)
    shapes = {
        name: inputs.tensors[name].shape[num_row_dims:]
        for name, num_row_dims in blueprint.open_inputs
        if name in passed
    }
    return CodegenInput(blueprint.specialize_program(get_absent_inputs(blueprint, passed), shapes), passed)


def list_builders():
    """Returns the function that builds each `CodegenInput`, by model name."""
    builders = {f"models.{name}": functools.partial(build_library_model, name) for name in model_library.MODEL_FILES}
    builders |= {f"wide.{name}": functools.partial(build_wide_layer, name) for name in layer_cases.BODIES}
    for library_name, cases in {"std.conv": conv_cases.CASES, **aggr_norm_cases.CASES_BY_LIBRARY}.items():
        for case in cases:
            name = f"{library_name.removeprefix('std.')}.{case.name}"
            builders.setdefault(name, functools.partial(build_std_layer, library_name, case))
    return builders


def renumber_constants(source):
    """Returns the host code `source` with its constants numbered from 0, independently of the size of its namespace."""
    numbers = defaultdict(itertools.count().__next__)
    return re.sub(r"\bconstant\d+\b", lambda match: f"constant{numbers[match[0]]}", source)


@contextlib.contextmanager
def record_host_code(sections):
    """Appends the source of each generated host function to `sections`."""

    def compile_and_record(source, *arguments):
        sections.append(renumber_constants(source))
        return compile(source, *arguments)

    with mock.patch.object(wrapper_codegen, "compile", compile_and_record, create=True):
        yield


def generate_fused(program, target, size, sections):
    """Appends the structure, forward and backward code of `program` in training mode to `sections`."""
    program = program.specialize_mode(True)
    function = autograd.build_function(program.with_defaults([]), target)
    node_count = NODE_COUNTS[size]
    variant = target.select_variant(GraphStructure({"nodes": node_count}, {}, {}, 1), node_count * 100)
    trained = tuple(i for i, x in enumerate(function.leaves) if x.dtype == "float" and x not in function.mutable_leaves)
    with record_host_code(sections):
        training = function.get_training_plan(torch.float32, trained, variant)
        for run in (training.forward, training.get_backward(training.differentiable_outputs, training.always_nan_safe)):
            if structure_values := run.__globals__.get("load_cached"):
                structure_values._compile_missing(())
    return "\n\n".join(sections)


def generate_llvm(codegen_input, size):
    sections = []
    with mock.patch.object(jit, "load_module", sections.append):
        return generate_fused(codegen_input.program, _CpuTarget(0), size, sections)


def generate_triton(codegen_input, size, precision="tf32x3", on_function=lambda function: None):
    """Returns the Triton and host code of `codegen_input`, with the static configuration of each task.

    `on_function` is called with the function of each launch.
    """
    from mpcompile.backends.triton.legalize import ProductOptions
    from mpcompile.backends.triton.target import GpuTarget
    from mpcompile.backends.triton.task_batch import BatchWriter

    sections = []

    class RecordingTarget(GpuTarget):
        def load_kernel(self, kernel, dtype):
            tasks = [(task, task.list_configurations(size == "small")[0]) for task in kernel.tasks]
            launches = BatchWriter(tasks, kernel.inputs, kernel.results, dtype).launches
            for launch in launches:
                sections.append(launch.function.describe())
                on_function(launch.function)
            return super().load_kernel(kernel, dtype)

    return generate_fused(codegen_input.program, RecordingTarget(ProductOptions(precision)), size, sections)


def generate_torch(codegen_input, _):
    return generate_standalone_source(codegen_input.program)


def generate_onnx(codegen_input, target):
    """Returns the ONNX model of `codegen_input` for `target` as text, with seeded weights.

    Each initializer of over 64 bytes is replaced by the digest of its data.
    """
    program, generator = (
        merge_bipartite_node_sets(codegen_input.program, codegen_input.optional_inputs),
        np.random.default_rng(0),
    )
    weights = {p.key: generator.uniform(0.5, 1.5, p.value.shape).astype(np.float32) for p in program.parameters}
    model = build_model(program, weights, target)
    for tensor in model.graph.initializer:
        if len(tensor.raw_data) > 64:
            tensor.raw_data = hashlib.sha256(tensor.raw_data).hexdigest().encode()
            tensor.data_type, tensor.dims[:] = onnx.TensorProto.STRING, []
            tensor.string_data.append(tensor.raw_data)
    return onnx.printer.to_text(model)


GENERATORS = {
    "llvm": (generate_llvm, list(NODE_COUNTS), "ll"),
    "triton": (generate_triton, list(NODE_COUNTS), "py"),
    "torch": (generate_torch, ["standalone"], "py"),
    "onnx": (generate_onnx, ["cpu", "gpu"], "txt"),
}
"""For each back end: its generator, its variants and its file extension. Std layers get the first variant only."""


def write_generated_code(output_directory, backends, model_patterns):
    for name, build in list_builders().items():
        if not any(fnmatch.fnmatchcase(name, pattern) for pattern in model_patterns):
            continue
        codegen_input = build()
        for backend in backends:
            generate, variants, extension = GENERATORS[backend]
            (output_directory / backend).mkdir(parents=True, exist_ok=True)
            for variant in variants if name.startswith(("models.", "wide.")) else variants[:1]:
                path = output_directory / backend / f"{name}.{variant}.{extension}"
                path.write_text(generate(codegen_input, variant) + "\n", encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--backends", nargs="+", choices=GENERATORS, default=list(GENERATORS))
    parser.add_argument("--models", nargs="+", default=["*"], metavar="PATTERN", help="such as 'models.*' or '*GAT*'")
    options = parser.parse_args()
    write_generated_code(options.directory, options.backends, options.models)


if __name__ == "__main__":
    main()
