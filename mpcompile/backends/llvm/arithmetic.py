"""Emits the instructions of each pointwise op. Nothing is reassociated, so infinities and NaN propagate."""

import functools
from collections.abc import Callable

from mpcompile.backends.llvm import vector_math
from mpcompile.backends.llvm.ir_builder import FLOATS, Reg
from mpcompile.ir.ops.inputs import HASH_ROUNDS


def _call_libm(name: str, *args: Reg) -> Reg:
    """Returns the C math library's function `name` applied to each lane of `args`."""
    fn, llvm_type = args[0].fn, args[0].llvm_type
    name += "f" * (llvm_type == "float")
    return fn.build_vector([fn.call(name, [x.extract_lane(i) for x in args], llvm_type) for i in range(args[0].lanes)])


_FLOAT64_EMITTERS: dict[str, Callable[..., Reg]] = {
    "exp": vector_math.exp,
    "sigmoid": vector_math.sigmoid,
    "softplus": lambda x: _call_libm("log1p", vector_math.exp(-x.call_intrinsic("fabs"))) + (x < 0).select(0, x),
}


def _make_elementary_emitter(name: str, emit_float32: Callable[..., Reg]) -> Callable[..., Reg]:
    """Returns the emitter of the function `name`, which uses `emit_float32` for float32 operands."""
    emit_float64 = _FLOAT64_EMITTERS.get(name, functools.partial(_call_libm, name))
    return lambda *args: emit_float32(*args) if args[0].llvm_type == "float" else emit_float64(*args)


def _make_extremum_emitter(predicate: str) -> Callable[[Reg, Reg], Reg]:
    """Returns an emitter that selects `b` if `b predicate a` holds and `a` otherwise. It propagates NaN."""

    def emit_extremum(a: Reg, b: Reg) -> Reg:
        result = b.compare(predicate, a).select(b, a)
        return b.compare("uno", b).select(b, result) if a.llvm_type in FLOATS else result

    return emit_extremum


def _emit_floordiv(a: Reg, b: Reg) -> Reg:
    """Returns `a // b`, rounded down. Divisors of 0 and -1 bypass the division instruction, which may trap on them."""
    would_trap = (b + 1).compare("ule", 1)
    safe_divisor = would_trap.select(1, b)
    quotient = a / safe_divisor
    remainder = a - quotient * safe_divisor
    rounds_down = remainder.compare("ne", 0).binary_op("and", remainder.binary_op("xor", safe_divisor) < 0)
    return would_trap.select(a * b, quotient - rounds_down.cast("zext", "i64"))


def _hash_uint32(x: Reg) -> Reg:
    for shift, factor in HASH_ROUNDS:
        x = x.binary_op("xor", x.binary_op("lshr", shift)) * (factor - 2**32 * (factor >= 2**31))
    return x


def _emit_row_key(salt: Reg, row: Reg) -> Reg:
    """Returns the RNG key of `row` in the random stream `salt`."""
    return _hash_uint32(_hash_uint32(salt.cast("trunc", "i32")).binary_op("xor", row.cast("trunc", "i32"))).cast(
        "zext", "i64"
    )


def _emit_uniform_random(llvm_type: str, key: Reg, step: Reg) -> Reg:
    """Returns a uniform random float in [0, 1) from the hash of `key + step`."""
    return (
        _hash_uint32(key.cast("trunc", "i32") + step.cast("trunc", "i32"))
        .binary_op("lshr", 8)
        .cast("sitofp", llvm_type)
        * 2.0**-24
    )


def _emit_cast(llvm_type: str, x: Reg) -> Reg:
    if llvm_type == "i1":
        return x.compare("une" if x.llvm_type in FLOATS else "ne", 0)
    if x.llvm_type == "i1":
        return x.select(x.fn.const(1, llvm_type, x.lanes), 0)
    if llvm_type in FLOATS:
        return x.cast("sitofp", llvm_type)
    return x.fn.emit_instruction(f"freeze {x.cast('fptosi', llvm_type)}", llvm_type, x.lanes)


HIGH_LATENCY_OPS = {*vector_math.UNARY_FUNCTIONS, *vector_math.BINARY_FUNCTIONS, "draw"}
"""The ops that expand to long dependency chains of instructions."""

CONVERSION_EMITTERS: dict[str, Callable[..., Reg]] = {"cast": _emit_cast, "draw": _emit_uniform_random}
"""The emitters that take the LLVM type of their result as the first argument."""

POINTWISE_EMITTERS: dict[str, Callable[..., Reg]] = {
    "add": Reg.__add__,
    "sub": Reg.__sub__,
    "mul": Reg.__mul__,
    "div": Reg.__truediv__,
    "neg": Reg.__neg__,
    "fma": Reg.fma,
    "floordiv": _emit_floordiv,
    "maximum": _make_extremum_emitter("sgt"),
    "minimum": _make_extremum_emitter("slt"),
    "abs": lambda x: x.call_intrinsic("fabs") if x.llvm_type in FLOATS else (x < 0).select(-x, x),
    "floor": lambda x: x.call_intrinsic("floor"),
    "sqrt": lambda x: x.call_intrinsic("sqrt"),
    "relu": lambda x: (x < 0).select(0, x),
    **{
        name: _make_elementary_emitter(name, f)
        for name, f in (vector_math.UNARY_FUNCTIONS | vector_math.BINARY_FUNCTIONS).items()
    },
    "lt": Reg.__lt__,
    "le": lambda a, b: a.compare("sle", b),
    "eq": lambda a, b: a.compare("eq", b),
    "and": lambda a, b: a.binary_op("and", b),
    "or": lambda a, b: a.binary_op("or", b),
    "not": Reg.__invert__,
    "select": Reg.select,
    "where": Reg.select,
    "detach": lambda x: x,
    "copy": lambda x: x,
    "row_key": _emit_row_key,
}
