"""Lints: warnings about specs that are equivariant but probably contain a modelling mistake."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from mpcompile.analysis.equivariance.abstract_interpreter import get_spatial_ports
from mpcompile.analysis.finding import Finding
from mpcompile.ir import Program, SourceLocation, Value
from mpcompile.ir.properties import is_constant_per_segment
from mpcompile.ir.traversal import find_users, topological_sort


def _make_warning(
    code: str, value: Value, message: str, label: str, hint: str, *locations: SourceLocation | None
) -> Finding:
    return Finding(code, value, message, label, hint, tuple(filter(None, locations)), severity="warning")


def _get_live_values(program: Program) -> set[Value]:
    return set(program.instructions)


def _find_unused_statements(uses: Iterable[tuple[Hashable, bool]]) -> set[Hashable]:
    """Returns the statements that are unused in every execution, given (statement, is_used) pairs in `uses`."""
    uses = list(uses)
    return {statement for statement, _ in uses} - {statement for statement, used in uses if used}


def find_unused_parameters(program: Program) -> Iterator[Finding]:
    """Yields a warning for each trainable parameter of `program` whose declaration reaches no output."""
    used = _get_live_values(program)
    unused = _find_unused_statements((p.location, p.value in used) for p in program.parameters)
    for p in program.parameters:
        if p.trainable and p.location in unused:
            message = f"the parameter `{p.key}` reaches no output, so it is never trained"
            yield _make_warning("unused-parameter", p.value, message, "not used", "use it, or remove it", p.location)


def find_unused_inputs(program: Program) -> Iterator[Finding]:
    used = _get_live_values(program)
    for port in program.inputs:
        if port.value not in used and not port.source_input_name:
            message = f"the input `{port.name}` reaches no output"
            yield _make_warning("unused-input", port.value, message, "not used", "use it, or remove it", port.location)


def _strip_reshape(x: Value) -> Value:
    """Returns the operand of `x` if `x` is a reshape, otherwise `x`.

    Consecutive reshapes are merged, so a reshape can be used without appearing in the program.
    """
    return x.args[0] if x.op == "reshape" else x


def find_unused_messages(program: Program) -> Iterator[Finding]:
    """Yields a warning for each `message` statement of `program` that reaches no output in any execution."""
    used = _get_live_values(program)
    messages = [x for x in program.bindings if x.statement == "message" and x.value.op != "spread"]
    unused = _find_unused_statements(((x.name, x.location.span), _strip_reshape(x.value) in used) for x in messages)
    for x in messages:
        if (x.name, x.location.span) in unused:
            message = f"the message `{x.name}` reaches no output"
            yield _make_warning(
                "unused-message", x.value, message, "not used", "aggregate it, or remove it", x.location
            )


def _get_linear_argument_indices(y: Value, is_constant: Sequence[bool]) -> Sequence[int]:
    """Returns the indices of the operands of `y` whose segment-constant summands stay segment-constant in `y`.

    `is_constant` states for each operand whether it is constant within a segment.
    """
    if y.op in ("add", "sub", "concat", "neg", "reshape", "transpose", "broadcast", "slice"):
        return range(len(y.args))
    if y.op in ("mul", "contract"):
        return [i for i in (0, 1) if is_constant[1 - i]]
    return [0] if y.op == "gather" or y.attrs.get("kind") == "sum" or (y.op == "div" and is_constant[1]) else []


def _find_cancelling_sums(softmax: Value, used_by: Mapping[Value, list[Value]], roots: set[Value]) -> Iterator[Value]:
    """Yields the sums in the score of `softmax` that add a learned, segment-constant term and have no other user."""
    score, index = softmax.args
    pending = [score]
    for y in pending:
        if len(used_by[y]) > 1 or y in roots or (y.op_category == "set" and y.op != "gather"):
            continue
        is_constant = [
            x.domain is None or (x.domain is index.row_domain and is_constant_per_segment(x, index)) for x in y.args
        ]
        linear = _get_linear_argument_indices(y, is_constant)
        pending += [y.args[i] for i in linear if not is_constant[i]]
        if any(is_constant[i] and _is_redundant_term(y.args[i], y) for i in linear):
            yield y


def _is_redundant_term(term: Value, total: Value) -> bool:
    """Returns whether `term` depends on a parameter or an input, but not on another operand of the sum `total`.

    A literal term has no cost, and subtracting the maximum of the scores cancels intentionally.
    """
    sources = set(topological_sort([term]))
    depends_on_other_operand = any(x in sources for x in total.args if x is not term)
    return not depends_on_other_operand and any(x.op in ("param", "input") for x in sources)


def find_cancelled_softmax_terms(program: Program) -> Iterator[Finding]:
    """Yields a warning for each term or bias in a softmax score that cancels because it is constant per segment."""
    order = program.instructions
    softmaxes = [y for y in order if y.op == "softmax"]
    used_by = find_users(order) if softmaxes else {}
    roots = set(program.roots)
    for softmax in softmaxes:
        for y in _find_cancelling_sums(softmax, used_by, roots):
            is_bias = any(x.domain is None for x in y.args)
            subject = "a bias" if is_bias else "a term"
            yield _make_warning(
                "softmax-cancels",
                softmax,
                f"{subject} in this score is the same for every element of the set, so it cancels in the softmax",
                "shifting all scores changes nothing",
                "leave the bias out, as with `bias = false`"
                if is_bias
                else "leave the term out, or apply a nonlinearity to the sum",
            )


def find_attention_without_edges(program: Program) -> Iterator[Finding]:
    """Yields a warning for each softmax over all node pairs, if `program` reads no edges, geometry or eigenvectors."""
    order = program.instructions
    geometric_ports = get_spatial_ports(program) + [
        port for port in program.inputs if port.geometric_type == "eigenvector"
    ]
    if geometric_ports or any(y.category == "edges" and (y.info.is_input or y.info.is_neighbor_search) for y in order):
        return
    for y in order:
        if y.op == "softmax" and y.row_domain.info.is_complete and y.args[1].op == "dst":
            yield _make_warning(
                "blind-attention",
                y,
                "this attention over all pairs never sees the graph: no output depends on any edge",
                "the nodes are a bare set here",
                "add a bias from `distance(edges, max)`, features from `random_walk`, or a layer over `edges`",
            )


LINTS = (
    find_unused_parameters,
    find_unused_inputs,
    find_unused_messages,
    find_cancelled_softmax_terms,
    find_attention_without_edges,
)
