"""Hoists state-independent contractions out of a scan's body, so that they run on all rows at once."""

from collections.abc import Sequence

from mpcompile.ir import Value, make
from mpcompile.ir.autodiff import decompose_ops
from mpcompile.ir.ops.control_flow import inline_body, make_block_arguments
from mpcompile.ir.traversal import PredicateSet, find_dependents, rebuild_values, substitute_values, topological_sort


def _hoist_invariant_products(value: Value, args: tuple[Value, ...]) -> Value:
    """Returns `value` on the operands `args`. For a scan, state-independent contractions become new operands."""
    if value.op != "scan":
        return value.with_operands(*args)
    (index, *scan_operands), step = args, value.attrs["step"]
    stateful, outer_values = (
        find_dependents(topological_sort([step]), make_block_arguments(scan_operands)[:1]),
        dict(zip(make_block_arguments(scan_operands), scan_operands, strict=True)),
    )
    invariant_products = PredicateSet(lambda x: x.op == "contract" and x not in stateful)
    used = topological_sort([step], invariant_products)
    products = [x for x in used if x in invariant_products]
    outer_values.update(zip(products, inline_body(products, scan_operands, index.row_domain), strict=True))
    live_arguments = [x for i, x in enumerate(outer_values) if x in used or not i]
    operands = [outer_values[x] for x in live_arguments]
    [step] = substitute_values([step], dict(zip(live_arguments, make_block_arguments(operands), strict=True)))
    return make("scan", index, *operands, step=step, reverse=value.attrs["reverse"])


def hoist_from_scans(roots: Sequence[Value]) -> dict[Value, Value]:
    """Maps each of `roots` to an equal value with folds decomposed and invariant contractions hoisted from scans."""
    decomposed = decompose_ops(roots, lambda value: value.op == "fold")
    new = rebuild_values([decomposed[root] for root in roots], _hoist_invariant_products)
    return {root: new[decomposed[root]] for root in roots}
