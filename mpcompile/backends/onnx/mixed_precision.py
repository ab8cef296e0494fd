"""Mixed precision: products with weights run in float16, and so do the numerically safe ops that follow them.

Segment sums, and every op that can overflow or cancel, stay in float32.
"""

from collections.abc import Container, Mapping, Sequence
from functools import partial

from mpcompile.backends.onnx import heuristics
from mpcompile.backends.onnx.graph_builder import OnnxEmitter, OnnxGraphBuilder
from mpcompile.ir import Value
from mpcompile.ir.traversal import find_users
from mpcompile.transforms.algebra import is_linear_map

_LAYOUT_OPS = {"param", "reshape", "transpose", "slice"}
_FLOAT16_SAFE_OPS = {
    *_LAYOUT_OPS,
    "gather",
    "split_rows",
    "concat",
    "add",
    "sub",
    "neg",
    "relu",
    "leaky_relu",
    "tanh",
    "sigmoid",
}


def select_float16_values(order: Sequence[Value]) -> set[Value]:
    """Returns the values of the topologically sorted `order` that are computed in float16."""
    float16_values: set[Value] = set()
    for x in (x for x in order if x.dtype == "float" and x.domain):
        follows = x.op in _FLOAT16_SAFE_OPS and float16_values.issuperset(
            y for y in x.args if y.dtype == "float" and y.domain
        )
        if follows or (
            is_linear_map(x) and min(x.row_numel, max(x.args[0].shape, default=1)) >= heuristics.MIN_FLOAT16_WIDTH
        ):
            float16_values.add(x)
    users_by_value = find_users(order)
    for x in reversed(order):
        if (
            x.op in _LAYOUT_OPS
            and x.dtype == "float"
            and not x.domain
            and users_by_value[x]
            and float16_values.issuperset(users_by_value[x])
        ):
            float16_values.add(x)
    return float16_values


def _emit_with_casts(
    emitter: OnnxEmitter, float16_values: Container[Value], g: OnnxGraphBuilder, y: Value, *args: str
) -> str:
    """Calls `emitter` for `y`, with its float operands `args` cast to the precision of `y`."""

    def cast_operand(x: Value, name: str) -> str:
        has_same_precision = x.dtype != "float" or (x in float16_values) == (y in float16_values)
        return name if has_same_precision else g.cast(name, "half" if y in float16_values else "float")

    return emitter(g, y, *map(cast_operand, y.args, args))


def add_precision_casts(
    emitters: Mapping[str, OnnxEmitter], float16_values: Container[Value], ops: Container[str]
) -> dict[str, OnnxEmitter]:
    """Returns `emitters`, with those of `ops` wrapped to cast their operands to the precision of their result."""
    return {
        op: partial(_emit_with_casts, emitter, float16_values) if op in ops else emitter
        for op, emitter in emitters.items()
    }
