"""Records a call under `torch.compile`, `torch.export` or `make_fx`, with symbolic sizes and unread indices."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode

from mpcompile.api import operators
from mpcompile.api.compiled_program import COMPILED_PROGRAMS, CompiledProgram
from mpcompile.runtime.binding import GRAPH_COUNT_KEY, BoundArguments
from mpcompile.runtime.graph import Graph
from mpcompile.runtime.index_validation import copy_to_plain_tensor, is_func_transform_active
from mpcompile.runtime.input_conversion import cast_float_outputs
from mpcompile.runtime.structure import GraphStructure


def trace_call(
    compiled: CompiledProgram, training: bool, state: list[Tensor], args: Any, kwargs: dict[str, Any]
) -> Any:
    """Records a call of `compiled` in the active trace, and returns its outputs.

    Dynamo traces into this function, as far as `_record_operator_call`.
    """
    if torch.jit.is_tracing():
        raise RuntimeError("`torch.jit.trace` would freeze this call's graph; use `torch.export` or `export_onnx`")
    if is_func_transform_active() or forward_ad._current_level >= 0:
        return _run_transformed_call(compiled, training, state, args, kwargs)
    bound_arguments = compiled.bind_arguments(args, kwargs)
    graph_names = [name for name, x in bound_arguments.items() if isinstance(x, Graph)]
    values: list[Any] = [x._get_fields() if isinstance(x, Graph) else x for x in bound_arguments.values()]
    tensors = _record_operator_call(compiled.key, training, state, list(bound_arguments), values, graph_names)[:-1]
    if compiled.has_observers:  # This branch never runs under Dynamo.
        device = state[0].device if state else compiled.binder.get_device(bound_arguments)
        observed = compiled.get_variant(training, bound_arguments, device).output_packer.pack_outputs(tensors)
        return observed._replace(result=_make_serializable(observed.result))
    return _make_serializable(compiled.output_packer.pack_outputs(tensors))


def _make_serializable(outputs: Any) -> Any:
    """Returns `outputs`, with a named tuple converted to `ExportedOutputs` during a non-strict export."""
    if isinstance(outputs, tuple) and torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
        return operators.ExportedOutputs(outputs, outputs._fields)  # type: ignore[attr-defined]
    return outputs


@torch.compiler.disable(reason="a size of -1 is not known yet: call the model once before compiling it")
def run_first_call(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs the first call of the lazy `model` outside the compiled graph."""
    return model._run(args, kwargs)


@torch.compiler.disable(reason="under `torch.func` or `forward_ad`, an mpcompile model runs outside the compiled graph")
def _run_transformed_call(
    compiled: CompiledProgram, training: bool, state: list[Tensor], args: Any, kwargs: Any
) -> Any:
    """Runs `compiled` eagerly under `torch.func` or `forward_ad`, outside the compiled graph."""
    if get_proxy_mode() is not None:
        _record_index_assertions(compiled.bind_arguments(args, kwargs))
    return compiled.run(training, state, args, kwargs)


def _record_index_assertions(bound_arguments: BoundArguments) -> None:
    """Records an assertion that each integer tensor in `bound_arguments` equals its traced value.

    An eager call reads integer arguments on the host, so its trace is valid only for the same values.
    """
    for name, x in bound_arguments.items():
        if isinstance(x, Tensor) and not x.is_floating_point():
            with disable_proxy_modes_tracing():
                traced_value = copy_to_plain_tensor(x)
            message = f"`{name}` differs from the value that `make_fx` traced under `torch.func` or `forward_ad`"
            torch._assert_async((x == traced_value).all(), message)


@torch.compiler.allow_in_graph
def _record_operator_call(*arguments: Any) -> list[Tensor]:
    """Calls `_call_operator` as a single node of Dynamo's graph.

    After a graph break this runs as ordinary Python, and Dynamo must still not trace into the compiler.
    """
    return _call_operator(*arguments)


@torch.compiler.disable
def _call_operator(
    key: str, training: bool, state: list[Tensor], names: list[str], values: list[Any], graph_names: list[str]
) -> list[Tensor]:
    """Calls `mpcompile::run` for the program `key`, and returns the outputs followed by the residual buffer.

    It runs on fake tensors, and leaves the operator in the trace. The buffer is returned because Dynamo must find its
    symbolic size among the results. `graph_names` lists the `names` whose `values` are the fields of a `Graph`.
    """
    compiled = COMPILED_PROGRAMS[key]
    binder, schema = compiled.binder, compiled.binder.schema
    bound_arguments: BoundArguments = {
        name: Graph._from_fields(*x) if name in graph_names else x for name, x in zip(names, values, strict=True)
    }
    device = state[0].device if state else binder.get_device(bound_arguments)
    counts, num_graphs, indices = binder.get_structure_arguments(bound_arguments)
    variant = compiled.get_variant(training, bound_arguments, device)
    if variant.output_packer.fields != compiled.output_packer.fields:
        raise TypeError(
            f"{binder.format_usage()} has other outputs without its optional inputs, so it cannot be traced so"
        )
    runner, state = variant.runner, variant.select_state(state)
    edges: dict[str, Any] = {part[0]: x for part, x in zip(schema.edges, indices, strict=False)}
    structure = GraphStructure(counts, edges, {}, 1 if num_graphs is None else num_graphs)
    tensors, result_type = runner.validate_and_cast_inputs(
        structure, [bound_arguments[name] for name in runner.input_names], state, device
    )
    runner.clone_updated_buffers(tensors)

    needs_gradients = torch.is_grad_enabled() and not torch.compiler.is_exporting()
    grad_indices = [i for i, x in enumerate(tensors) if needs_gradients and x.requires_grad]
    counts = counts if num_graphs is None else counts | {GRAPH_COUNT_KEY: num_graphs}
    has_index = tuple(x is not None for x in indices)
    plan = operators.OperatorPlan(runner.program, compiled.backend, schema, has_index, tuple(counts))
    tensors += [index for index in indices if index is not None]
    tensors += [torch.randint(2**31, (), device="cpu")] if runner.needs_seed else []
    *results, buffer = operators.run(operators.encode_plan(plan), tensors, list(counts.values()), device, grad_indices)
    return [*cast_float_outputs(runner.apply_buffer_updates(results, state), result_type), buffer]
