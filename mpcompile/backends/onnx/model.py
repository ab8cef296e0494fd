"""Lowers a program for a target and assembles its ONNX model."""

from collections.abc import Sequence

import onnx
from onnx import helper

from mpcompile import transforms
from mpcompile.backends.onnx import bounds_checks, gpu, heuristics
from mpcompile.backends.onnx.constant_folding import fold_constants
from mpcompile.backends.onnx.graph_builder import OnnxGraphBuilder, make_tensor_type
from mpcompile.backends.onnx.inputs import add_eigen_inputs, declare_inputs, get_axis_name
from mpcompile.backends.onnx.mixed_precision import add_precision_casts, select_float16_values
from mpcompile.backends.onnx.rewrites import Weights, list_peephole_passes
from mpcompile.backends.onnx.segment_matmul import make_typed_matmul_pass
from mpcompile.backends.onnx.serialization import make_model_proto
from mpcompile.backends.onnx.targets import BASE_EMITTERS, emit_flat, emit_for_cpu
from mpcompile.ir import OPS, InterpreterInputs, Port, Program, Value
from mpcompile.ir.autodiff import decompose_ops
from mpcompile.ir.stages import LOWERED, OPTIMIZED
from mpcompile.lowering import FUSE_TOTALS, make_lowering_pass
from mpcompile.transforms.pass_manager import make_value_pass, run_passes

TARGETS = ("cpu", "gpu")


def _choose_output_name(g: OnnxGraphBuilder, port: Port, program: Program) -> str:
    """Reserves and returns the tensor name of the output `port`, with `_out` appended while the name is in use."""
    name, others = port.name, {other.name for other in program.outputs if other is not port}
    while name in g.model.used_names or name in others:
        name += "_out"
    return g.model.make_unique_name(name)


def _get_output_type(name: str, y: Value) -> onnx.TypeProto:
    if y.op == "edge_list":
        return make_tensor_type("int", [2, get_axis_name(y.args[0].row_domain) or f"{name}_edges"])
    return make_tensor_type(
        y.dtype, [get_axis_name(y.row_domain) or f"{name}_edges", *y.shape] if y.domain else y.shape
    )


def _decompose_softmax_max_outputs(roots: Sequence[Value]) -> dict[Value, Value]:
    """Returns the decomposition of each softmax maximum that is one of `roots`.

    The emitter of that op need not propagate NaN, which an output must.
    """
    return decompose_ops(roots, lambda x: x.op == "peak" and x in roots)


def _lower_for_onnx(program: Program, weights: Weights, target: str) -> Program:
    passes = [
        make_value_pass("decompose-output-peaks", OPTIMIZED, _decompose_softmax_max_outputs),
        make_value_pass("append-self-loops", LOWERED, gpu.append_self_loops, lambda _: target == "gpu"),
        make_lowering_pass(preserved_ops=BASE_EMITTERS),
        FUSE_TOTALS,
        make_typed_matmul_pass(target),
        *list_peephole_passes(weights, target),
    ]
    return run_passes(passes, transforms.optimize_program(program))


def build_model(
    program: Program,
    weights: Weights,
    target: str = "cpu",
    *,
    float16: bool = False,
    graph: InterpreterInputs | None = None,
    blocking: heuristics.Blocking = heuristics.BLOCKING,
) -> onnx.ModelProto:
    """Returns the ONNX model of `program` in evaluation mode, with float32 inputs and outputs.

    The node counts, edges and batches of `graph` are embedded as constants. Every other input that the program still
    has is an input of the model.
    """
    if target not in TARGETS:
        raise ValueError(f"the target must be 'cpu' or 'gpu', not {target!r}")
    if float16 and target != "gpu":
        raise ValueError("float16 is for the target 'gpu'; CPUs only emulate it")
    program = add_eigen_inputs(program.specialize_mode(False))
    g = OnnxGraphBuilder(BASE_EMITTERS | gpu.EMITTERS if target == "gpu" else BASE_EMITTERS)
    if target == "gpu" and all(y.dtype == "float" for y in program.roots):
        # Raising an error synchronises the host with the device, so float outputs report an invalid index as NaN
        # instead.
        g.emitters = {**g.emitters, "in_range": bounds_checks.clamp_index}
    inputs = declare_inputs(g, program, graph)
    names = [_choose_output_name(g, port, program) for port in program.outputs]

    program = _lower_for_onnx(program, weights, target)
    roots, types = program.roots, list(map(_get_output_type, names, program.roots))
    float16_values = select_float16_values(program.instructions) if float16 else set()
    g.emitters = add_precision_casts(g.emitters, float16_values, OPS)
    g.model.labels = {binding.value: binding.name for binding in reversed(program.bindings)}
    parameters = [x for x in program.instructions if x.op == "param"]
    for x in parameters:
        g.tensors[x] = g.add_constant(
            weights[x.attrs["name"]], "half" if x in float16_values else x.dtype, x.attrs["name"]
        )
    if target == "cpu":
        results = emit_for_cpu(g, roots, types, blocking)
    else:
        results = g.emit_values(roots) if float16_values else emit_flat(g, roots)

    g.name_scope = "outputs"
    for y, result, name in zip(roots, results, names, strict=True):
        result = bounds_checks.mask_output_on_index_error(g, g.cast(result, "float") if y in float16_values else result)
        g.nodes.append(helper.make_node("Identity", [result], [name], name))
    if graph:
        fold_constants(g, [*(x.name for x in inputs), *(g.tensors[x] for x in parameters)], names)
    return make_model_proto(g, program.name, inputs, list(map(helper.make_value_info, names, types)))
