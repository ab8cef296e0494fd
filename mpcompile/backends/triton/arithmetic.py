"""Maps each pointwise op to a Triton expression template over its operands and the result's `type` and `dims`."""

from mpcompile.ir import Value

EXPRESSIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "device.divide({0}, {1})",
    # Triton's own negation subtracts from zero, which loses the sign of a zero.
    "neg": "{0} * -1",
    "fma": "tl.fma(tl.broadcast_to({0}, {dims}), tl.broadcast_to({1}, {dims}), {2})",
    "floordiv": "device.floordiv({0}, {1})",
    "maximum": "device.maximum({0}, {1})",
    "minimum": "device.minimum({0}, {1})",
    **{op: f"tl.{op}({{0}})" for op in ("abs", "floor", "exp", "log", "sin", "cos", "erf")},
    "sqrt": "device.sqrt({0})",
    "relu": "tl.maximum({0}, 0, tl.PropagateNan.ALL)",
    "tanh": "libdevice.tanh({0})",
    "sigmoid": "1 / (1 + tl.exp(-{0}))",
    "softplus": "libdevice.log1p(tl.exp(-tl.abs({0}))) + tl.where({0} < 0, 0, {0})",
    **{
        op: f"libdevice.{op}(tl.broadcast_to({{0}}, {{dims}}), tl.broadcast_to({{1}}, {{dims}}))"
        for op in ("pow", "atan2")
    },
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "not": "{0} == 0",
    "select": "tl.where({0}, {1}, {2})",
    "where": "tl.where({0}, {1}, {2})",
    "round_half": "{0}.to(tl.bfloat16).to({type})",
    "tf32_high": "device.split_tf32({0})[0]",
    "tf32_low": "device.split_tf32({0})[1]",
    "row_key": "device.compute_row_key({0}, {1})",
    "draw": "device.generate_uniform({0}, {1}, {type})",
}


def get_expression_template(y: Value) -> str:
    if y.op != "cast":
        return EXPRESSIONS[y.op]
    if y.dtype == "bool":
        return "{0} != 0"
    return "device.truncate({0})" if (y.args[0].dtype, y.dtype) == ("float", "int") else "{0}.to({type})"
