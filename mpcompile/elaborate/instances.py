"""Elaborates one declaration, with its hyperparameters, into a program."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property

from mpcompile.diagnostics import SUPPRESSIBLE_CODES, SpecError, format_name_suggestion
from mpcompile.elaborate import calls, statements
from mpcompile.elaborate.context import CallFrame, ElaborationContext, SetContext
from mpcompile.elaborate.descriptions import Instance, build_arguments, build_object
from mpcompile.elaborate.errors import CascadingError, ElaborationError
from mpcompile.elaborate.outline import list_prefixes
from mpcompile.elaborate.signature import SAMPLE_SIZE
from mpcompile.elaborate.static_values import Layer, flatten_lists
from mpcompile.elaborate.type_checks import to_tensor
from mpcompile.elaborate.variables import VariableState
from mpcompile.ir import Port, Program, Value, make
from mpcompile.ir import build as b
from mpcompile.ir.variables import mark_variables
from mpcompile.syntax.error_hints import make_error


@dataclass
class Elaboration:
    """An elaborated program, with the context that holds the information about its submodules."""

    unmarked_program: Program
    """The program before the variables of `grad` are marked. Its values are those that `context` refers to."""
    context: ElaborationContext

    @cached_property
    def program(self) -> Program:
        return mark_variables(self.unmarked_program) if self.context.variables.has_grad else self.unmarked_program

    def append_outputs(self, ports: Iterable[Port]) -> "Elaboration":
        return Elaboration(
            replace(self.unmarked_program, outputs=(*self.unmarked_program.outputs, *ports)), self.context
        )


def instantiate(
    instance: Instance,
    shapes: Mapping[str, Sequence[int]] | None = None,
    allow: Iterable[str] = (),
    absent: Iterable[str] = (),
) -> Program:
    """Returns the program of `instance`, or raises `SpecError`.

    `shapes` has the feature shapes of the inputs that `find_open_inputs` lists; omitted ones get sample sizes. `allow`
    suppresses diagnostic codes everywhere. The optional inputs in `absent` are replaced by their defaults, as in a call
    from another layer. That is the only way to omit one whose default is `none` or is on another node set.
    """
    return elaborate_instance(instance, shapes, allow, absent).program


def elaborate_instance(
    instance: Instance, shapes: Mapping[str, Sequence[int]] | None, allow: Iterable[str], absent: Iterable[str] = ()
) -> Elaboration:
    """Returns the program that `instantiate` returns, together with its elaboration context."""
    suppressed_codes = frozenset([allow] if isinstance(allow, str) else allow)
    for code in sorted(suppressed_codes - SUPPRESSIBLE_CODES):
        message = f"`{code}` is not a code that can be waived"
        raise make_error(
            instance.declaration.span, message, format_name_suggestion(code, SUPPRESSIBLE_CODES), "unknown-name"
        )
    context = ElaborationContext(
        {name: tuple(map(int, shape)) for name, shape in (shapes or {}).items()}, frozenset(absent), suppressed_codes
    )
    second_context = replace(deepcopy(context), variables=VariableState(enabled=True))
    outputs = _elaborate_outputs(instance, context)
    if context.variables.requires_second_pass and not context.errors:
        context, outputs = second_context, _elaborate_outputs(instance, second_context)
    if context.errors:
        raise SpecError(context.errors.values())
    _declare_unused_parameters(context)
    parameters = tuple(sorted(context.parameters.values(), key=lambda parameter: context.key_owners[parameter.key]))
    _check_keys(context)
    _drop_partial_layers(context)
    locations = {
        value: tuple(value_locations) for value, value_locations in context.locations.items() if value_locations
    }
    program = Program(instance.name, tuple(context.inputs), parameters, outputs, tuple(context.bindings), locations)
    order = tuple(context.input_order) if len(context.input_order) > len(context.inputs) else ()
    origins = dict.fromkeys((x.origin, x.key) for x in context.layers.values() if x.origin and x.key)
    return Elaboration(
        replace(program, input_order=order, aliases=tuple(context.aliases.items()), layer_prefixes=tuple(origins)),
        context,
    )


def find_open_inputs(instance: Instance) -> list[str]:
    """Returns the names of the inputs whose feature shapes the hyperparameters of `instance` do not determine."""
    context = ElaborationContext()
    _elaborate_outputs(instance, context)
    return context.open_inputs


def trace_elaboration(instance: Instance) -> ElaborationContext:
    """Elaborates `instance` as far as possible and returns the context. Errors are stored in it, not raised."""
    context = ElaborationContext()
    with suppress(SpecError):
        _elaborate_outputs(instance, context)
    return context


def _elaborate_outputs(instance: Instance, context: ElaborationContext) -> tuple[Port, ...]:
    """Elaborates `instance` in `context` and returns its outputs, or an empty tuple after an error."""
    declaration = instance.declaration
    context.modes, context.observed_keys = instance.modes or {}, instance.observed
    frame = CallFrame(context, declaration, declaration.span, suppressed_codes=declaration.syntax.suppressed_codes)
    try:
        if declaration.is_function:
            bound = calls.bind_arguments(
                declaration.name, declaration.hyperparameters, build_arguments(frame, instance)
            )
            inputs = {x.name: _declare_open_input(frame, x.name) for x in declaration.signature if x.required}
            frame.names = calls.apply_defaults(frame, declaration, bound | inputs)
            hyperparameters = {x.name: frame.names[x.name] for x in declaration.hyperparameters}
            context.outline.layers[""] = Layer(declaration, hyperparameters)
        else:
            frame.layer = replace(build_object(frame, instance), key="")
        return _run_top_level(frame)
    except ElaborationError as error:
        frame.report_error(error)
    except CascadingError:
        pass
    return ()


def _run_top_level(frame: CallFrame) -> tuple[Port, ...]:
    """Runs the declaration of `frame` without a caller and returns its outputs. An aggregator runs as a readout."""
    is_aggregator = frame.declaration.keyword == "aggregator"
    if is_aggregator:
        frame.set_context = SetContext("aggregator", index=b.batch(frame.resolve_nodes()))
    result = statements.run_body(frame)
    ports = list(frame.outputs.values())
    if not ports:
        results = result if isinstance(result, list) else [result]
        names = ["out"] if len(results) == 1 else [f"out{i}" for i in range(len(results))]
        ports = [
            Port(name, to_tensor(x, "the result"), location=frame.get_location())
            for name, x in zip(names, results, strict=True)
        ]
    if is_aggregator:
        ports = [
            replace(x, value=frame.record_location(calls.finalize_aggregator_result(frame, frame, x.value), x.value))
            for x in ports
        ]
    return tuple(ports)


def _declare_open_input(frame: CallFrame, name: str) -> Value:
    """Declares and returns the float node input `name` for a required argument of a top-level function."""
    shape = frame.context.input_shapes.get(name, (SAMPLE_SIZE,))
    value = frame.record_location(make("input", frame.resolve_nodes(), name=name, dtype="float", shape=shape))
    frame.context.inputs.append(Port(name, value, location=frame.get_location()))
    frame.context.open_inputs.append(name)
    return value


def _declare_unused_parameters(context: ElaborationContext) -> None:
    """Adds the parameters of the instances that are never called, which have weights too, as in PyTorch."""
    for original in context.original_layers:
        _run_for_parameters(context, original)
    while unused := [layer for path, layer in context.layers.items() if path not in context.used_layers]:
        for layer in unused:
            if layer.declaration_path not in context.used_layers:
                _run_for_parameters(context, layer)


def _run_for_parameters(context: ElaborationContext, layer: Layer) -> None:
    """Runs `layer` on sample inputs in a scratch context, and adds the parameters that it declares to `context`."""
    assert layer.location
    call_stack = (*layer.location.call_stack, (layer.name, layer.location.span))
    scratch = ElaborationContext(
        suppressed_codes=layer.location.allowed_codes,
        key_owners=context.key_owners,
        layers=context.layers,
        used_layers=context.used_layers,
        step_count=context.step_count,
    )
    scratch.aliases, scratch.outline = context.aliases, context.outline
    scratch.parameter_count, declaration = context.parameter_count, layer.declaration
    with suppress(CascadingError, ElaborationError):
        _run_top_level(
            CallFrame(
                scratch, declaration, declaration.span, None, call_stack, declaration.syntax.suppressed_codes, layer
            )
        )
    # Domain and set-function errors may be caused by the sample inputs alone.
    errors = [x for x in scratch.errors.values() if x.code not in ("domain", "set-function")]
    if errors and not scratch.open_inputs:
        raise SpecError(errors)
    context.used_layers.add(layer.declaration_path)
    for key, parameter in scratch.parameters.items():
        if key not in context.parameters:
            context.parameters[key] = replace(parameter, update=None)
            context.parameter_count += parameter.value.row_numel
    context.step_count = scratch.step_count


def _drop_partial_layers(context: ElaborationContext) -> None:
    """Removes from the outline each layer whose key is also a prefix of other declarations' parameters.

    Such a layer is not a submodule that could be called alone.
    """
    layers = context.outline.layers
    for key, items in list(context.outline.lists.items()):
        # The items of a hyperparameter's list may have moved to the key of a `param`.
        if any(isinstance(x, Layer) and not x.is_stored and x.key not in layers for x in flatten_lists(items)):
            del context.outline.lists[key]
    for key in context.parameters:
        for prefix in list_prefixes(key)[1:-1]:
            if (layer := layers.get(prefix)) and context.key_owners[key][
                : len(layer.declaration_path)
            ] != layer.declaration_path:
                del layers[prefix]


def _check_keys(context: ElaborationContext) -> None:
    """Raises `SpecError` if a parameter's key is a dotted prefix of another's."""
    for key in context.parameters:
        while key := key.rpartition(".")[0]:
            if (conflict := context.parameters.get(key)) and conflict.location:
                message = f"`{key}` is the key of a parameter and also the start of other keys"
                raise make_error(conflict.location.span, message, "rename one of them", "duplicate")
