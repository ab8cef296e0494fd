"""Compiles a program to an in-memory Python function of eager PyTorch operators."""

from collections.abc import Sequence
from functools import cache

import torch

from mpcompile import transforms
from mpcompile.backends.common.op_emitters import NAMESPACE, emit_structure_leaf
from mpcompile.backends.torch import heuristics, small_graph_variant
from mpcompile.backends.torch.writer import FunctionBody, indent_lines, lower_for_torch
from mpcompile.ir import Program
from mpcompile.runtime.input_conversion import get_default_compute_type
from mpcompile.runtime.structure import Executable, GraphStructure


def _get_dtype_and_device(structure: GraphStructure, *tensors: torch.Tensor) -> tuple[torch.dtype, torch.device]:
    """Returns the float dtype and the device of a call with the inputs `structure` and `tensors`."""
    for x in tensors:
        if x.is_floating_point():
            return x.dtype, x.device
    all_tensors = (*tensors, *structure.edges.values(), *structure.batch.values())
    return get_default_compute_type(), all_tensors[0].device if all_tensors else torch.get_default_device()


def _compile_function(program: Program) -> Executable:
    """Generates and compiles the Python function of the optimised `program`."""
    tensors = [port.value for port in program.inputs if port.value.dtype != "domain"]
    arguments = {x: f"arg{i}" for i, x in enumerate([*tensors, *(p.value for p in program.parameters)])}
    roots, hints = lower_for_torch(program)
    body = FunctionBody(roots, lambda value: arguments.get(value) or emit_structure_leaf(value))
    lines, results = body.emit_statements(
        hints, ["structure", "get_dtype_and_device", *arguments.values()], release=True
    )
    parameter_list = ", ".join(arguments.values())
    lines = [
        f"dtype, device = get_dtype_and_device(structure, {parameter_list})",
        *lines,
        f"return [{', '.join(results)}]",
    ]
    source = "\n".join([f"def run(structure, seed, {parameter_list}):", *indent_lines(lines)])
    namespace = {**NAMESPACE, "get_dtype_and_device": _get_dtype_and_device}
    exec(compile(source, f"<mpcompile {program.name}>", "exec"), namespace)
    return namespace["run"]


def compile_program(program: Program) -> Executable:
    """Returns the executable of `program`, whose mode and defaults must be fixed.

    The general variant and the small-graph variant are each generated when a call first needs them.
    """
    optimized = transforms.optimize_program(program, nan_safe=True)
    get_general_function = cache(lambda: _compile_function(optimized))

    @cache
    def get_small_graph_function() -> tuple[int, Executable]:
        variant = small_graph_variant.make_small_graph_variant(program, optimized)
        return (variant.edge_limit, _compile_function(variant.program)) if variant else (0, get_general_function())

    def run(structure: GraphStructure, seed: int, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        edge_count = sum([index.shape[1] for index in structure.edges.values()])
        edge_limit, function = (
            get_small_graph_function() if edge_count < heuristics.MAX_SMALL_GRAPH_EDGES else (0, get_general_function())
        )
        return (function if edge_count < edge_limit else get_general_function())(structure, seed, *tensors)

    return run
