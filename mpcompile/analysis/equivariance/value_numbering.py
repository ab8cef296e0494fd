"""Value numbering that is aware of signs and of the commutativity of sums and products.

Two values with the same number are equal. Numbering each value once as written and once with every sign flipped proves
that `f(v) + f(-v)` is even for any `f`.
"""

import math
from collections.abc import Hashable, Sequence

from mpcompile.ir import Value
from mpcompile.ir import build as b
from mpcompile.ir.value import Shape

ValueNumber = int
"""Never 0. The number of `-x` is the negated number of `x`."""

ODD_OPS = ("neg", "tanh", "sin", "erf", "detach", "variable", "dropout")
EVEN_OPS = ("abs", "cos")
_LINEAR_OPS = ("gather", "spread", "mean", "match", "transpose", "broadcast", "slice")
_MAX_FLATTENED_OPERANDS = 64


class ValueNumbering:
    def __init__(self) -> None:
        self._numbers: dict[Hashable, ValueNumber] = {}
        self._operands: dict[tuple[str, ValueNumber], tuple[ValueNumber, ...]] = {}
        self._reshape_sources: dict[tuple[ValueNumber, Shape], tuple[ValueNumber, Shape]] = {}

    def intern_key(self, *key: Hashable) -> ValueNumber:
        """Returns the positive value number for `key`, allocating a new number on first use."""
        return self._numbers.setdefault(key, len(self._numbers) + 1)

    def _number_commutative_op(self, op: str, operands: Sequence[ValueNumber]) -> ValueNumber:
        value_number = self.intern_key(op, *sorted(operands))
        if len(operands) <= _MAX_FLATTENED_OPERANDS:
            self._operands[op, value_number] = tuple(operands)
        return value_number

    def _flatten_operands(self, op: str, value_numbers: Sequence[ValueNumber]) -> list[ValueNumber]:
        """Returns `value_numbers` with each result of the associative `op` replaced by its operands."""
        return [
            operand
            for value_number in value_numbers
            for operand in self._operands.get((op, value_number), (value_number,))
        ]

    def _number_sum(self, value_numbers: Sequence[ValueNumber]) -> ValueNumber:
        operands = [
            _get_sign(value_number) * operand
            for value_number in value_numbers
            for operand in self._flatten_operands("add", [abs(value_number)])
        ]
        negated = [-operand for operand in operands]
        return (
            self._number_commutative_op("add", operands)
            if sorted(operands) >= sorted(negated)
            else -self._number_commutative_op("add", negated)
        )

    def _number_product(self, value_numbers: Sequence[ValueNumber]) -> ValueNumber:
        one = self.intern_key("number", "float", 1)
        operands = [
            operand for operand in self._flatten_operands("mul", list(map(abs, value_numbers))) if operand != one
        ] or [one]
        return math.prod(map(_get_sign, value_numbers)) * (
            self._number_commutative_op("mul", operands) if operands[1:] else operands[0]
        )

    def _number_reshape(self, value_number: ValueNumber, old_shape: Shape, new_shape: Shape) -> ValueNumber:
        """Returns the value number of a reshape. Consecutive reshapes merge, and an identity reshape is dropped."""
        value_number, old_shape = self._reshape_sources.get((value_number, old_shape), (value_number, old_shape))
        result = (
            value_number if old_shape == new_shape else self.intern_key("reshape", value_number, old_shape, new_shape)
        )
        self._reshape_sources[result, new_shape] = value_number, old_shape
        return result

    def number_operation(self, y: Value, args: Sequence[ValueNumber]) -> ValueNumber:
        """Returns the value number of the op of `y` applied to operands with the value numbers `args`."""
        if y.op == "const" and y.shape == () and y.dtype != "bool":
            number = b.get_const_array(y).item()
            return _get_sign(number) * self.intern_key("number", y.dtype, abs(number))
        if y.op == "reshape":
            return _get_sign(args[0]) * self._number_reshape(abs(args[0]), y.args[0].shape, y.shape)
        if y.op == "neg":
            return -args[0]
        if y.op in ("add", "sub"):
            return self._number_sum([args[0], args[1] if y.op == "add" else -args[1]])
        if y.op == "mul":
            return self._number_product(args)
        if y.op in ("maximum", "minimum"):
            return self.intern_key(y.op, *sorted(args))
        is_linear = y.op in ODD_OPS + _LINEAR_OPS or y.attrs.get("kind") == "sum"
        signed_operand_count = 2 if y.op in ("div", "contract") else int(is_linear or y.op in EVEN_OPS)
        sign = 1 if y.op in EVEN_OPS else math.prod(map(_get_sign, args[:signed_operand_count]))
        shapes = [x.shape for x in y.args]
        return sign * self.intern_key(
            y.op,
            *sorted(y.attrs.items()),
            *shapes,
            *map(abs, args[:signed_operand_count]),
            *args[signed_operand_count:],
        )


def _get_sign(number: float) -> int:
    """Returns -1 if `number` is negative, and otherwise 1, also for 0."""
    return -1 if number < 0 else 1
