"""Searches for elements on which a fold depends on order, and confirms each in the reference interpreter."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mpcompile.analysis.commutativity.scalarize import ElementRef, FoldBody
from mpcompile.analysis.counterexample_format import arrays_differ, format_array
from mpcompile.analysis.intervals import may_be_infinite
from mpcompile.ir import InterpreterInputs, Value, cost_model, make
from mpcompile.ir import build as b
from mpcompile.ir.interpret import evaluate_values
from mpcompile.ir.interpreter_inputs import DomainValue
from mpcompile.ir.properties import COMPARISONS
from mpcompile.ir.traversal import substitute_values, topological_sort

_CANDIDATES_PER_BATCH = 48
_MAX_SEGMENT_LENGTH = 1100
_SATURATING_VALUES = (40, 50)
"""Distinct elements that `tanh`, `sigmoid` and `erf` each map to the same float64 number."""


@dataclass(frozen=True)
class Candidate:
    """A candidate counterexample: the elements of one segment, and a permutation `order` of them."""

    arrays: Mapping[Value, np.ndarray]
    """For each block argument: an initial state, an operand without a domain, or one row per element."""
    order: Sequence[int]


def _collect_constants(body: FoldBody) -> list[float]:
    """Returns the distinct scalar constants in the steps of `body` with magnitude below 1e9, sorted."""
    numbers = [b.get_scalar_constant(x) for x in topological_sort(body.steps) if x.op == "const"]
    return sorted({float(x) for x in numbers if x is not None and abs(x) < 1e9})


def _sample_arguments(
    body: FoldBody, pool: Sequence[float], length: int, batch_size: int, seed: int
) -> dict[Value, np.ndarray]:
    """Returns an array drawn from `pool` for each block argument of `body`, for `batch_size` segments of `length`.

    The leading axes are (batch,) for a state and (element, batch) for an operand that has a domain.
    """
    rng = np.random.default_rng(seed)
    arrays = {}
    for slot, argument in body.arguments.items():
        if slot in body.constants:
            array = body.constants[slot]
        elif slot.domain is None:
            array = rng.choice([0.5, -0.5, 1, -1, 0.25], slot.shape)
        elif slot in body.states or body.is_shared(slot):
            array = rng.choice(pool, (batch_size, *slot.shape))
        else:
            masked = [-np.inf] if len(pool) > 4 and may_be_infinite(argument) else []
            array = rng.choice([*pool, *masked], (length, batch_size, *slot.shape))
            array[:, 0].T[...] = np.resize(pool, length)
            # In half the batch, all features of an element are equal, which makes a counterexample easier to read.
            flat = array.reshape(length, batch_size, slot.row_numel)
            flat[:, ::2] = flat[:, ::2, :1]
        leading_shape = () if slot.domain is None else (batch_size,) if slot in body.states else (length, batch_size)
        array = array > 1 if slot.dtype == "bool" and array.dtype != bool else array
        arrays[slot] = np.broadcast_to(array, leading_shape + slot.shape).astype(b.NUMPY_TYPES[slot.dtype])
    return arrays


def _select_candidate(body: FoldBody, arrays: Mapping[Value, np.ndarray], batch_index: int) -> dict[Value, np.ndarray]:
    """Returns the arrays of the segment at `batch_index` of the batched `arrays`."""
    return {
        slot: np.array(x.take(batch_index, int(slot not in body.states)) if slot.domain else x, order="C")
        for slot, x in arrays.items()
    }


def _evaluate_batch(
    body: FoldBody, arrays: Mapping[Value, np.ndarray], order: Sequence[int], batch_size: int
) -> np.ndarray:
    """Returns the fold's result for every segment of the batched `arrays`, visiting the elements in `order`."""
    bindings: dict[Value, object] = {make("lane"): DomainValue(batch_size), **arrays}
    for row in order:
        bindings |= {slot: x[row] for slot, x in arrays.items() if slot.domain and slot not in body.states}
        bindings |= zip(body.states, evaluate_values(body.steps, InterpreterInputs({}), bindings), strict=True)
    return np.asarray(bindings[body.states[body.fold.attrs["state"]]])


def _generate_random_candidates(body: FoldBody, pool: Sequence[float], length: int, seed: int) -> Iterator[Candidate]:
    """Yields up to three segments of `length` elements from `pool` whose result changes when they are reversed."""
    batch_size = _CANDIDATES_PER_BATCH if length * max(x.row_numel for x in body.arguments) < 10_000 else 4
    if (
        cost_model.estimate_numel(body.values, length * batch_size) > 2**26
        or cost_model.estimate_flops(body.values, length * batch_size) > 2**30
    ):
        return
    arrays = _sample_arguments(body, pool, length, batch_size, seed)
    order = range(length)[::-1]
    forward, backward = (
        _evaluate_batch(body, arrays, range(length), batch_size),
        _evaluate_batch(body, arrays, order, batch_size),
    )
    for batch_index in [i for i in range(batch_size) if arrays_differ(forward[i], backward[i])][:3]:
        yield Candidate(_select_candidate(body, arrays, batch_index), order)


def generate_short_candidates(body: FoldBody) -> Iterator[Candidate]:
    """Yields candidates of two or three small integers, which give the most readable counterexamples."""
    yield from _generate_random_candidates(body, [1, 2], 2, 0)
    yield from _generate_random_candidates(body, [-1, 0, 1, 2], 3, 1)


def generate_boundary_candidates(body: FoldBody) -> Iterator[Candidate]:
    """Yields candidates with elements near the constants of `body`, and one longer than any count it mentions."""
    constants = _collect_constants(body)
    pool = [-2, -1, 0, 0.5, 1, 2, *(x + step for x in constants for step in (-1, 0, 1))]
    for length in (2, 3, 5, 8):
        yield from _generate_random_candidates(body, pool, length, length)
    if any(y.op in COMPARISONS for y in body.stateful):
        yield from _generate_random_candidates(body, _SATURATING_VALUES, 2, 0)
    yield from _generate_random_candidates(
        body, [1, 2, 3], int(max(x for x in [14, *constants] if x < _MAX_SEGMENT_LENGTH)) + 2, 0
    )


def build_solver_candidate(
    body: FoldBody, element_refs: Sequence[ElementRef], elements: Sequence[Sequence[float]]
) -> Candidate:
    """Returns the candidate that assigns the solver's `elements` to `element_refs` and swaps the last two rows."""
    length = len(elements)
    arrays = _select_candidate(body, _sample_arguments(body, [0], length, 1, 0), 0)
    for (slot, element), numbers in zip(element_refs, np.array(elements).T, strict=True):
        if slot in arrays:
            rows = arrays[slot].reshape(-1, slot.row_numel)
            rows[:, slice(None) if body.is_pointwise else slice(element, element + 1)] = numbers[: len(rows), None]
    return Candidate(arrays, [*range(length - 2), length - 1, length - 2])


def _replay_candidate(body: FoldBody, candidate: Candidate, order: Sequence[int], result: Value) -> np.ndarray:
    """Returns the value of `result`, a function of the fold's states, for the rows of `candidate` in `order`."""
    index = body.fold.args[0]
    argument_arrays = {}
    for slot, argument in body.arguments.items():
        array = candidate.arrays[slot]
        argument_arrays[argument] = (
            array if slot.domain is None else array[None] if slot in body.states else array[list(order)]
        )
    # Placeholder inputs replace the operands, so that nothing before the fold is evaluated.
    rows, segments = make("nodes", name="element"), make("graphs")
    placeholders = {index: b.batch(rows), index.row_domain: rows, index.target: segments}
    for i, argument in enumerate(dict.fromkeys(body.arguments.values())):
        domain = [placeholders[argument.row_domain]] if argument.domain else []
        placeholders[argument] = make("input", *domain, name=str(i), dtype=argument.dtype, shape=argument.shape)
    inputs = {placeholders[x].attrs["name"]: argument_arrays[x] for x in body.arguments.values()}
    return np.asarray(
        evaluate_values(
            substitute_values([result], placeholders), InterpreterInputs({"element": len(order)}, inputs=inputs)
        )[0][0]
    )


def confirm_counterexample(body: FoldBody, candidate: Candidate, result: Value) -> str | None:
    """Returns the text of a counterexample if the two orders of `candidate` differ in `result`, otherwise None."""
    first, second = (
        _replay_candidate(body, candidate, order, result) for order in (sorted(candidate.order), candidate.order)
    )
    if not arrays_differ(first, second):
        return None
    varying = [x for x in body.arguments if x.domain and x not in body.states and not body.is_shared(x)]
    elements = [[candidate.arrays[x][row] for x in varying] for row in sorted(candidate.order)]
    if all(np.all(x == x.flat[:1]) for x in [first, second, *(x for parts in elements for x in parts)]):
        elements, first, second = [[x.flat[0] for x in parts] for parts in elements], first.flat[0], second.flat[0]
    texts = [
        format_array(parts[0]) if len(parts) == 1 else f"({', '.join(map(format_array, parts))})" for parts in elements
    ]
    weights = ", with random weights" if any(x.op == "param" for x in body.arguments.values()) else ""
    first_text, second_text = format_array(first, second), format_array(second, first)
    if len(texts) > 6:
        listed = f"the {len(texts)} messages [{', '.join([*texts[:2], '…', *texts[-2:]])}]"
        return f"{listed} give {first_text}, but in reverse they give {second_text}{weights}"
    listed, swapped = (", ".join(texts[row] for row in order) for order in (sorted(candidate.order), candidate.order))
    return f"messages [{listed}] give {first_text}, but [{swapped}] give {second_text}{weights}"
