"""Infers how an aggregation or a readout changes when every row of its segment is repeated k times.

Source nodes and earlier node states are held constant. Weights computed from the segment itself, such as a softmax or
the destination's degree, change with it, so attention is invariant to repetition although it ends in a `sum`.
"""

from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache

from mpcompile.analysis.source_locations import get_segment_index, is_within_statement
from mpcompile.ir import Binding, Program, Value
from mpcompile.ir import build as b
from mpcompile.ir import patterns as p
from mpcompile.ir.traversal import PredicateSet, find_dependents, topological_sort
from mpcompile.transforms.folds import simplify_fold


class InexactEffect(Enum):
    """An effect of repetition that is not a multiplication by a known power of k."""

    CHANGES = "changes for typical weights and elements, but by no fixed factor"
    UNKNOWN = "not known"


CHANGES, UNKNOWN = InexactEffect.CHANGES, InexactEffect.UNKNOWN
Effect = float | InexactEffect
"""A number p means that the value is multiplied by `k ** p`."""


@dataclass(frozen=True)
class Aggregation:
    binding: Binding
    effect: Effect


def _multiply_effects(effects: Sequence[Effect]) -> Effect:
    """Returns the effect on a product whose factors have `effects`."""
    nonzero_effects = [p for p in effects if p != 0]
    powers = [p for p in nonzero_effects if not isinstance(p, InexactEffect)]
    return (
        sum(powers)
        if len(powers) == len(nonzero_effects)
        else nonzero_effects[0]
        if len(nonzero_effects) == 1
        else UNKNOWN
    )


def _raise_effect(effect: Effect, power: float) -> Effect:
    """Returns the effect on `x ** power`, where `effect` is the effect on `x`."""
    return 0 if power == 0 else effect if isinstance(effect, InexactEffect) else effect * power


def _join_effects(values: Sequence[Value], effects: Sequence[Effect], may_cancel: bool = True) -> Effect:
    """Returns the effect on a sum, selection or concatenation of `values`, which have `effects`.

    `may_cancel` states whether changes of two operands can cancel each other.
    """
    effects = [p for x, p in zip(values, effects, strict=True) if b.get_scalar_constant(x) != 0] or [0]
    nonzero_effects = [p for p in effects if p != 0]
    if len(set(effects)) == 1 and not isinstance(effects[0], InexactEffect):
        return effects[0]
    if may_cancel and len(nonzero_effects) > 1:
        return UNKNOWN
    return CHANGES if any(p is not UNKNOWN for p in nonzero_effects) else UNKNOWN


_COUNT = p.optional("cast", p.count())
_IS_NONEMPTY = p.optional("reshape", p.lt(0, _COUNT))


def _infer_select_effect(y: Value, effects: Sequence[Effect]) -> Effect:
    """Returns the effect on the select `y`. A test for a non-empty segment always takes its first branch."""
    if _IS_NONEMPTY.match(y.args[0]):
        return effects[1]
    return _join_effects(y.args[1:], effects[1:]) if effects[0] == 0 else UNKNOWN


def _infer_extremum_effect(y: Value, effects: Sequence[Effect]) -> Effect:
    """Returns the effect on the `maximum` or `minimum` op `y`.

    For a non-empty segment, `maximum(count, 1)` equals the count.
    """
    if p.maximum(_COUNT, 1).match(y):
        return effects[0]
    joined = _join_effects(y.args, effects)
    return UNKNOWN if joined is CHANGES else joined


def _infer_comparison_effect(y: Value, effects: Sequence[Effect]) -> Effect:
    return UNKNOWN if isinstance(_join_effects(y.args, effects), InexactEffect) else 0


def _infer_power_effect(y: Value, effects: Sequence[Effect]) -> Effect:
    power = b.get_scalar_constant(y.args[1])
    return UNKNOWN if power is None else _raise_effect(effects[0], power)


def _require_exact_effect(effect: Effect) -> Effect:
    """Returns `effect` if it is a power of k, otherwise `UNKNOWN`."""
    return UNKNOWN if isinstance(effect, InexactEffect) else effect


_HOMOGENEOUS_OPS = "neg relu leaky_relu reshape transpose broadcast detach variable gather spread"
_RULES: dict[str, Callable[[Value, Sequence[Effect]], Effect]] = {
    **dict.fromkeys(_HOMOGENEOUS_OPS.split(), lambda y, p: p[0] if not any(p[1:]) else UNKNOWN),
    **dict.fromkeys(
        ["exp", "log", "tanh", "sigmoid", "softplus", "erf", "elu", "silu", "gelu"],
        lambda y, p: UNKNOWN if p[0] is UNKNOWN else CHANGES,
    ),
    **dict.fromkeys(["mul", "contract"], lambda y, p: _multiply_effects(p)),
    **dict.fromkeys(["add", "sub"], lambda y, p: _join_effects(y.args, p)),
    **dict.fromkeys(["maximum", "minimum"], _infer_extremum_effect),
    **dict.fromkeys(["select", "where"], _infer_select_effect),
    **dict.fromkeys(["lt", "le", "eq"], _infer_comparison_effect),
    **dict.fromkeys(["slice", "abs"], lambda y, p: _require_exact_effect(p[0])),
    "collapse": lambda y, p: UNKNOWN if y.attrs["kind"] == "prod" else _require_exact_effect(p[0]),
    "concat": lambda y, p: _join_effects(y.args, p, may_cancel=False),
    "cast": lambda y, p: p[0] if y.dtype == "float" else UNKNOWN,
    "div": lambda y, p: _multiply_effects([p[0], _raise_effect(p[1], -1)]),
    "sqrt": lambda y, p: _raise_effect(p[0], 0.5),
    "pow": _infer_power_effect,
}


def _infer_set_function_effect(y: Value, index: Value, effects: Sequence[Effect]) -> Effect:
    """Returns the effect on the set function `y` over the segments of `index`, given its operands' `effects`."""
    reduction_type, element_effect = y.attrs.get("kind", y.op), _require_exact_effect(effects[0])
    is_median = reduction_type == "kth" and y.args[1] is b.pointwise("floordiv", b.count(index) - 1, 2)
    if reduction_type in ("mean", "max", "min", "peak") or is_median:
        return element_effect
    if reduction_type in ("sum", "count"):
        return _multiply_effects([element_effect, 1])
    constant_element_effects: dict[str, Effect] = {"softmax": -1, "prod": CHANGES}
    return constant_element_effects.get(reduction_type, UNKNOWN) if element_effect == 0 else UNKNOWN


def _infer_effect(result: Value, indices: Collection[Value], held_constant: Container[Value]) -> Effect:
    """Returns the effect on `result` of repeating the rows of the segments of `indices`, with `held_constant` fixed."""
    get_simplified_fold = cache(lambda y: simplify_fold(y) if y.op == "fold" else None)

    def is_fixed(y: Value) -> bool:
        if y.domain is None or y.type.target or y in held_constant:
            return True
        if y.op == "gather":
            return y.args[1] not in indices and y.args[1].op in ("src", "dst", "batch")
        index = get_segment_index(y)
        return index is not None and result.row_domain.category == "graphs" and index.target.category != "graphs"

    def get_operands(y: Value) -> Sequence[Value]:
        replacement = y.args[1] if y.op == "phase" else get_simplified_fold(y)
        return [replacement] if replacement else y.args

    effects: dict[Value, Effect] = {}
    for y in topological_sort([result], PredicateSet(is_fixed), get_operands):
        operand_effects = [] if is_fixed(y) else [effects[x] for x in get_operands(y)]
        if not operand_effects or y.op == "phase" or get_simplified_fold(y):
            effects[y] = operand_effects[0] if operand_effects else 0
        elif index := get_segment_index(y):
            effects[y] = _infer_set_function_effect(y, index, operand_effects) if index in indices else UNKNOWN
        elif y.op in ("match", "reduce", "grad"):
            effects[y] = UNKNOWN if any(operand_effects) or y.op != "reduce" else 0
        else:
            effects[y] = _RULES.get(y.op, lambda *_: UNKNOWN)(y, operand_effects) if any(operand_effects) else 0
    return effects[result]


def _find_state_bindings(program: Program) -> dict[Value, int]:
    """Returns each state of `program` with the index of the first binding that makes it a state.

    A state is data that enters or leaves a layer, or an `update` that is gathered at source nodes. An `update` that
    only its own node reads may be the normaliser of a segment, and so changes with the segment.
    """
    order = topological_sort(x.value for x in program.bindings)
    data = find_dependents(order, PredicateSet(lambda y: y.op in ("input", "param")))
    messages = [y.args[0] for y in order if y.op == "gather" and y.args[1].op == "src"]
    sent = set(topological_sort(messages, PredicateSet(lambda y: y.op_category == "set" and y.op != "dropout")))
    states: dict[Value, int] = {}
    for i, x in enumerate(program.bindings):
        is_state = x.statement in ("input", "output") or (x.statement == "update" and x.value in sent)
        if is_state and x.value in data and x.value.domain and x.value.domain.category != "edges":
            states.setdefault(x.value, i)
    return states


def _find_first_binding(bindings: Sequence[Binding], last_index: int) -> int:
    """Returns the index of the first binding made by the statement of `bindings[last_index]` or by its callees."""
    statement = bindings[last_index]
    for i in reversed(range(last_index)):
        is_earlier_iteration = (bindings[i].name, bindings[i].location) == (statement.name, statement.location)
        if is_earlier_iteration or not is_within_statement(bindings[i].location, statement.location):
            return i + 1
    return 0


def _find_segment_indices(
    result: Value, held_constant: Container[Value], is_in_statement: Callable[[Value], bool]
) -> set[Value]:
    """Returns the segment indices of the set functions that compute `result` and satisfy `is_in_statement`.

    Only indices into the domain of `result` count, and the traversal stops at `held_constant`.
    """
    indexed_values = ((y, get_segment_index(y)) for y in topological_sort([result], held_constant))
    return {index for y, index in indexed_values if index and index.target is result.domain and is_in_statement(y)}


def _analyze_statement(program: Program, binding_index: int, states: Mapping[Value, int]) -> Iterator[Aggregation]:
    """Yields the `Aggregation` of the binding at `binding_index`, if its statement contains a set function."""
    x, start = program.bindings[binding_index], _find_first_binding(program.bindings, binding_index)
    held_constant = PredicateSet(lambda y: y is not x.value and states.get(y, start) < start)
    if indices := _find_segment_indices(
        x.value,
        held_constant,
        lambda y: any(is_within_statement(location, x.location) for location in program.locations.get(y, ())),
    ):
        yield Aggregation(x, _infer_effect(x.value, indices, held_constant))


def analyze_aggregations(program: Program) -> Iterator[Aggregation]:
    """Yields the effect on each execution of each `aggregate` and `readout` that contains a set function."""
    binding_indices = [i for i, x in enumerate(program.bindings) if x.statement in ("aggregate", "readout")]
    states = _find_state_bindings(program)
    for binding_index in binding_indices:
        yield from _analyze_statement(program, binding_index, states)
    # A standalone aggregator has no such statement, so its outputs are treated as readouts.
    for port in () if binding_indices else program.outputs:
        if (
            port.location
            and port.value.domain is b.graphs()
            and (indices := _find_segment_indices(port.value, (), bool))
        ):
            yield Aggregation(
                Binding(port.name, "readout", port.value, port.location), _infer_effect(port.value, indices, ())
            )
