"""Checks permutation equivariance over nodes and edges, and independence from the other graphs of a batch.

Every op commutes with a permutation unless it reads storage order, uses an index as a number, or reduces over the whole
batch. `RULES` holds the check for each op.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from mpcompile.analysis.finding import Finding
from mpcompile.ir import Program, Value
from mpcompile.ir.stages import CORE
from mpcompile.ir.traversal import rebuild_values

PermutationRule = Callable[[Value], Iterator[Finding]]

TIE_ORDER_HINTS = {
    "argmax": "use `max`, or `top_k`, which breaks ties by value",
    "argmin": "use `min`, or `top_k` with a negated key, which breaks ties by value",
    "sort_by": "use `top_k(x, k, by = key)`, which breaks ties by value",
}


def _is_row_index(x: Value) -> bool:
    """Returns whether `x` holds node, edge or graph indices. Table indices do not count: table rows are ordered."""
    return x.type.target is not None and x.target.category != "table"


def _make_identity_finding(use: Value, index: Value) -> Finding:
    """Returns the `node-identity` finding for the operation `use`, which reads `index` as a number."""
    row_noun = {"edges": "edge", "graphs": "graph"}.get(index.target.info.category, "node")
    name = index.op if index.op in ("src", "dst") else f"{row_noun}_id"
    hint = "index a node value with it, as in `h[src]`, or compare `src == dst`; " if name == index.op else ""
    return Finding(
        "node-identity",
        index if index.op == "ids" else use,
        f"`{name}` is used as a number, so the result depends on how the {row_noun}s are numbered",
        f"{row_noun} numbers are arbitrary",
        f"{hint}to single out {row_noun}s, give them a feature as an input",
    )


def _make_index_rule(*positions: int) -> PermutationRule:
    """Returns a rule that reports a row index in any operand other than those at `positions`."""

    def check_operands(y: Value) -> Iterator[Finding]:
        numeric_indices = [x for i, x in enumerate(y.args) if i not in positions and _is_row_index(x)]
        yield from (_make_identity_finding(y, x) for x in numeric_indices[:1])

    return check_operands


_check_no_index_operands = _make_index_rule()


def _check_equality(y: Value) -> Iterator[Finding]:
    """Yields a finding if `y` compares a row index with anything other than an index into the same domain."""
    if y.args[0].type.target is not y.args[1].type.target:
        yield from _check_no_index_operands(y)


def _check_parameter(y: Value) -> Iterator[Finding]:
    """Yields a finding if the parameter `y` has a value for each row of a domain."""
    if y.domain:
        yield Finding(
            "node-identity",
            y,
            f"`{y.attrs['name']}` has a value for each row, so the result depends on how they are numbered",
            "a parameter on a domain",
            "take an `int` input that says what each one is, and look it up in an `Embedding`",
        )


def _make_order_finding(y: Value, function: str) -> Finding:
    """Returns the `tie-order` or `order-dependent` finding for `y`, which implements the built-in `function`."""
    if function in TIE_ORDER_HINTS:
        message = f"`{function}` leaves ties to the order in which its elements are stored"
        return Finding("tie-order", y, message, "equal keys have no order", TIE_ORDER_HINTS[function])
    return Finding(
        "order-dependent",
        y,
        f"the result of `{function}` depends on the order of its elements",
        "the elements of a set have no order",
        "use a set function such as `sum`, `max` or `top_k`; if the order means something, make it an input feature",
    )


def _check_position(y: Value) -> Iterator[Finding]:
    yield _make_order_finding(y, y.attrs["function"])


def _check_scan(y: Value) -> Iterator[Finding]:
    yield from _make_index_rule(0)(y)
    yield _make_order_finding(y, "cumsum")


def _reject_unknown_op(y: Value) -> Iterator[Finding]:
    """Yields a finding for `y`, whose op has no entry in `RULES` and therefore cannot be proved equivariant."""
    message = f"nothing is known about how `{y.op}` behaves when nodes are renumbered"
    yield Finding("order-dependent", y, message, "not proved", "use another function")


_OPS_WITHOUT_INDEX_OPERANDS = """input const seed dropout reshape transpose broadcast slice concat collapse contract
spread total size table_rows as_rows as_table checked nodes graphs edges src dst batch ids self_loops place
reverse filter sample origin pairs radius knn distance random_walk eigenvectors eigenvalues lane slot grad"""

RULES: dict[str, PermutationRule] = {
    **dict.fromkeys(
        [*_OPS_WITHOUT_INDEX_OPERANDS.split(), *(name for name, op in CORE.ops.items() if op.category == "element")],
        _check_no_index_operands,
    ),
    **dict.fromkeys(["reduce", "mean", "peak", "softmax", "rank", "random"], _make_index_rule(1)),
    **dict.fromkeys(["gather", "phase"], _make_index_rule(0, 1)),
    **dict.fromkeys(["count", "fold"], _make_index_rule(0)),
    "kth": _make_index_rule(2),
    "match": _make_index_rule(1, 2, 3, 4),
    "eq": _check_equality,
    "param": _check_parameter,
    "position": _check_position,
    "scan": _check_scan,
}
"""The check for each op. The `commutativity` package checks whether the steps of a fold commute."""


def check_permutation_equivariance(program: Program) -> Iterator[Finding]:
    """Yields a finding for each operation or output of `program` that depends on row order or row indices."""
    for value in program.instructions:
        yield from RULES.get(value.op, _reject_unknown_op)(value)
    for port in program.outputs:
        if _is_row_index(port.value):
            yield replace(
                _make_identity_finding(port.value, port.value), locations=(port.location,) if port.location else ()
            )


def _reads_across_graphs(y: Value) -> bool:
    """Returns whether `y` reduces over the whole batch, or computes table rows from the rows of another domain."""
    on_table = y.domain is not None and y.row_domain.category == "table"
    return y.op in ("total", "size") or (
        on_table and any(x.domain and x.row_domain.category != "table" for x in y.args)
    )


def check_batch_independence(program: Program) -> Iterator[Finding]:
    """Yields a finding for each operation that makes an output depend on other graphs in evaluation mode.

    Training mode may read across the graphs of a batch.
    """
    origins: dict[Value, Value] = {}

    def record_origin(value: Value, _: tuple[Value, ...]) -> Value:
        args = value.args[1:] if value.op == "phase" else value.args
        origin = next((origins[x] for x in args if x in origins), value if _reads_across_graphs(value) else None)
        if origin:
            origins[value] = origin
        return value

    rebuild_values([port.value for port in program.outputs], record_origin)
    for origin in dict.fromkeys(origins[port.value] for port in program.outputs if port.value in origins):
        yield Finding(
            "batch-dependent",
            origin,
            "in evaluation, one graph's result depends on the other graphs of its batch",
            "this reduces over the whole batch",
            "reduce each graph by itself in a `readout`, or use running statistics in evaluation as `BatchNorm` does",
        )
