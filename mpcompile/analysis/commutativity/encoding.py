"""Encodes a recurrence as z3 terms over the reals, extended with both infinities and an undefined value.

Non-arithmetic functions become fresh variables, constrained by the formulas in `Encoding.axioms`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import z3

from mpcompile.analysis.commutativity.rounding import find_rounded_operations
from mpcompile.ir import Value
from mpcompile.ir import build as b
from mpcompile.ir.traversal import find_dependents, topological_sort

Term = Any
Formula = Any
"""A z3 formula, or a Python bool if its value is constant."""

_MAX_DEPTH = 12
_MAX_POWER = 6


def logical_or(*formulas: Formula) -> Formula:
    """Returns the disjunction of `formulas`, folding Python bools."""
    symbolic_formulas = [formula for formula in formulas if not isinstance(formula, bool)]
    return any(formula is True for formula in formulas) or (z3.Or(symbolic_formulas) if symbolic_formulas else False)


def logical_not(formula: Formula) -> Formula:
    return not formula if isinstance(formula, bool) else z3.Not(formula)


def logical_and(*formulas: Formula) -> Formula:
    """Returns the conjunction of `formulas`, folding Python bools."""
    symbolic_formulas = [formula for formula in formulas if not isinstance(formula, bool)]
    return all(formula is not False for formula in formulas) and (
        z3.And(symbolic_formulas) if symbolic_formulas else True
    )


def _select_term(condition: Formula, if_true: Term, if_false: Term) -> Term:
    """Returns the z3 term `if_true if condition else if_false`, folding a constant `condition`."""
    if isinstance(condition, bool):
        return if_true if condition else if_false
    return if_true if if_true is if_false else z3.If(condition, if_true, if_false, condition.ctx)


@dataclass(frozen=True, eq=False)
class ExtendedReal:
    """A symbolic number that may be finite, infinite or undefined (NaN)."""

    real: Term
    """The value when it is finite and defined. A bool is 0 or 1."""
    is_positive_infinity: Formula = False
    is_negative_infinity: Formula = False
    is_undefined: Formula = False

    @property
    def is_infinite(self) -> Formula:
        return logical_or(self.is_positive_infinity, self.is_negative_infinity)

    @property
    def is_finite(self) -> Formula:
        return logical_not(self.is_infinite)

    @property
    def is_positive(self) -> Formula:
        return logical_or(self.is_positive_infinity, logical_and(logical_not(self.is_negative_infinity), self.real > 0))


def is_less(u: ExtendedReal, v: ExtendedReal) -> Formula:
    """Returns the formula for `u < v`, including infinite operands."""
    return logical_or(
        logical_and(u.is_negative_infinity, logical_not(v.is_negative_infinity)),
        logical_and(v.is_positive_infinity, logical_not(u.is_positive_infinity)),
        logical_and(u.is_finite, v.is_finite, u.real < v.real),
    )


def is_equal(u: ExtendedReal, v: ExtendedReal) -> Formula:
    """Returns the formula for `u == v`, including infinite operands."""
    return logical_or(
        logical_and(u.is_positive_infinity, v.is_positive_infinity),
        logical_and(u.is_negative_infinity, v.is_negative_infinity),
        logical_and(u.is_finite, v.is_finite, u.real == v.real),
    )


def _select_number(condition: Formula, u: ExtendedReal, v: ExtendedReal) -> ExtendedReal:
    """Returns the symbolic number that is `u` if `condition` holds, otherwise `v`."""
    return ExtendedReal(
        *(_select_term(condition, x, y) for x, y in zip(vars(u).values(), vars(v).values(), strict=True))
    )


def _encode_neg(u: ExtendedReal) -> ExtendedReal:
    return ExtendedReal(-u.real, u.is_negative_infinity, u.is_positive_infinity, u.is_undefined)


def _encode_add(u: ExtendedReal, v: ExtendedReal) -> ExtendedReal:
    positive_infinity, negative_infinity = (
        logical_or(u.is_positive_infinity, v.is_positive_infinity),
        logical_or(u.is_negative_infinity, v.is_negative_infinity),
    )
    return ExtendedReal(
        u.real + v.real, positive_infinity, negative_infinity, logical_and(positive_infinity, negative_infinity)
    )


def _apply_sign_rule(
    real: Term, infinite: Formula, u: ExtendedReal, v: ExtendedReal, undefined: Formula
) -> ExtendedReal:
    """Returns the product or quotient `real` of `u` and `v`, with the sign of its infinity when `infinite` holds."""
    has_same_sign = u.is_positive == v.is_positive
    return ExtendedReal(
        real, logical_and(infinite, has_same_sign), logical_and(infinite, logical_not(has_same_sign)), undefined
    )


def _encode_mul(u: ExtendedReal, v: ExtendedReal) -> ExtendedReal:
    undefined = logical_or(
        logical_and(u.is_infinite, v.is_finite, v.real == 0), logical_and(v.is_infinite, u.is_finite, u.real == 0)
    )
    return _apply_sign_rule(u.real * v.real, logical_or(u.is_infinite, v.is_infinite), u, v, undefined)


def _encode_div(u: ExtendedReal, v: ExtendedReal) -> ExtendedReal:
    undefined = logical_or(logical_and(u.is_infinite, v.is_infinite), logical_and(v.is_finite, v.real == 0))
    return _apply_sign_rule(
        _select_term(v.is_infinite, z3.RealVal(0, u.real.ctx), u.real / v.real), u.is_infinite, u, v, undefined
    )


def _encode_maximum(u: ExtendedReal, v: ExtendedReal) -> ExtendedReal:
    return ExtendedReal(
        _select_number(is_less(u, v), v, u).real,
        logical_or(u.is_positive_infinity, v.is_positive_infinity),
        logical_and(u.is_negative_infinity, v.is_negative_infinity),
    )


def _encode_minimum(u: ExtendedReal, v: ExtendedReal) -> ExtendedReal:
    return ExtendedReal(
        _select_number(is_less(v, u), v, u).real,
        logical_and(u.is_positive_infinity, v.is_positive_infinity),
        logical_or(u.is_negative_infinity, v.is_negative_infinity),
    )


class Encoding:
    """A z3 context with the axioms of the uninterpreted functions that have been applied in it."""

    def __init__(self) -> None:
        self.context = z3.Context()
        self.axioms: list[Formula] = []
        self._applications: dict[Any, list[tuple[Sequence[Term], Term]]] = {}
        self._logarithms: dict[int, Term] = {}
        self.zero, self.one = self.encode_constant(0), self.encode_constant(1)

    def encode_constant(self, number: float) -> ExtendedReal:
        real = z3.RealVal(str(Fraction(number)) if math.isfinite(number) else 0, self.context)
        return ExtendedReal(real, number == math.inf, number == -math.inf, math.isnan(number))

    def encode_bool(self, formula: Formula) -> ExtendedReal:
        return _select_number(formula, self.one, self.zero)

    def declare_variable(
        self, dtype: str = "float", positive_infinity: bool = False, negative_infinity: bool = False
    ) -> ExtendedReal:
        """Returns a fresh symbolic number of `dtype`. The two flags state which infinities it may equal."""
        flag, other = z3.FreshBool(ctx=self.context), z3.FreshBool(ctx=self.context)
        if dtype == "bool":
            return self.encode_bool(flag)
        return ExtendedReal(
            z3.FreshReal(ctx=self.context),
            logical_and(positive_infinity, flag),
            logical_and(negative_infinity, other, logical_not(logical_and(positive_infinity, flag))),
        )

    def apply_uninterpreted(self, name: Any, *args: Term, increasing: bool = False) -> Term:
        """Returns a term for the uninterpreted function `name` of `args`, and adds its axioms.

        Equal arguments give equal results. If `increasing` is set, the function is strictly increasing.
        """
        args = tuple(z3.simplify(x, som=True) for x in args)
        applications = self._applications.setdefault(name, [])
        for other_args, result in applications:
            if all(x.eq(y) for x, y in zip(args, other_args, strict=True)):
                return result
        fresh = z3.FreshReal(ctx=self.context)
        for other_args, result in applications:
            if increasing:
                self.axioms += [
                    (args[0] < other_args[0]) == (fresh < result),
                    (args[0] > other_args[0]) == (fresh > result),
                ]
            else:
                self.axioms.append(z3.Implies(logical_and(*map(z3.ExprRef.__eq__, args, other_args)), fresh == result))
        applications.append((args, fresh))
        return fresh

    def round_number(self, u: ExtendedReal) -> ExtendedReal:
        """Returns `u` after rounding, modelled as one uninterpreted non-decreasing function that preserves signs."""
        applications = self._applications.setdefault("round", [])
        argument = z3.simplify(u.real, som=True)
        rounded = next((result for [other], result in applications if other.eq(argument)), None)
        if rounded is None:
            rounded = z3.FreshReal(ctx=self.context)
            self.axioms += [(argument > 0) == (rounded > 0), (argument < 0) == (rounded < 0)]
            for [other], result in applications:
                self.axioms.append(z3.Implies(argument <= other, rounded <= result))
                self.axioms.append(z3.Implies(argument >= other, rounded >= result))
            applications.append(([argument], rounded))
        return replace(u, real=rounded)

    def _expand_exponential(self, x: Term, scale: Term, depth: int = 0) -> Term:
        """Returns `exp(scale * x)` as a product of the exponentials of the summands of `x`."""
        parts = x.children() if depth < _MAX_DEPTH else []

        def expand_part(part: Term, factor: Term = scale) -> Term:
            return self._expand_exponential(part, factor, depth + 1)

        if parts and z3.is_add(x):
            return z3.Product([expand_part(part) for part in parts])
        if parts and z3.is_sub(x):
            return expand_part(parts[0]) / expand_part(parts[1])
        if parts and z3.is_app_of(x, z3.Z3_OP_UMINUS):
            return 1 / expand_part(parts[0])
        if parts and z3.is_app_of(x, z3.Z3_OP_ITE):
            return z3.If(parts[0], expand_part(parts[1]), expand_part(parts[2]))
        if parts and z3.is_div(x):
            return expand_part(parts[0], scale / parts[1])
        if parts and z3.is_mul(x) and len(parts) == 2:
            compound, factor = parts if parts[0].children() else parts[::-1]
            if compound.children():
                return expand_part(compound, scale * factor)
        argument = z3.simplify(scale * x)
        if argument.get_id() in self._logarithms:
            return self._logarithms[argument.get_id()]
        if argument.eq(self.zero.real):
            return self.one.real
        result = self.apply_uninterpreted("exp", argument, increasing=True)
        self.axioms += [result > 0, (argument > 0) == (result > 1), (argument < 0) == (result < 1)]
        return result

    def encode_exp(self, u: ExtendedReal) -> ExtendedReal:
        if u.is_negative_infinity is True:
            return self.zero
        return ExtendedReal(
            _select_term(u.is_negative_infinity, self.zero.real, self._expand_exponential(u.real, self.one.real)),
            u.is_positive_infinity,
        )

    def encode_log(self, u: ExtendedReal) -> ExtendedReal:
        argument = z3.If(u.real > 0, u.real, 1)
        result = self.apply_uninterpreted("log", argument, increasing=True)
        self._logarithms[result.get_id()] = argument
        self.axioms += [(argument > 1) == (result > 0), (argument < 1) == (result < 0)]
        return ExtendedReal(result, u.is_positive_infinity, is_equal(u, self.zero), is_less(u, self.zero))

    def encode_sqrt(self, u: ExtendedReal) -> ExtendedReal:
        root = self.apply_uninterpreted("sqrt", u.real)
        self.axioms.append(z3.Implies(u.real >= 0, z3.And(root >= 0, root * root == u.real)))
        return ExtendedReal(root, u.is_positive_infinity, False, is_less(u, self.zero))

    def encode_saturating(self, name: str, u: ExtendedReal, low: int) -> ExtendedReal:
        """Returns `name(u)` for a strictly increasing function `name` onto the interval from `low` to 1."""
        result = self.apply_uninterpreted(name, u.real, increasing=True)
        self.axioms += [result > low, result < 1, (u.real > 0) == (2 * result > low + 1)]
        return _select_number(
            u.is_positive_infinity,
            self.one,
            _select_number(u.is_negative_infinity, self.encode_constant(low), ExtendedReal(result)),
        )

    def encode_uninterpreted(self, y: Value, *args: ExtendedReal) -> ExtendedReal:
        """Returns the op of `y` as an uninterpreted function of `args`, undefined if any of them is infinite."""
        result = self.apply_uninterpreted((y.op, *y.attrs.items()), *(x.real for x in args))
        return ExtendedReal(result, is_undefined=logical_or(*(x.is_infinite for x in args)))

    def encode_power(self, y: Value, u: ExtendedReal, v: ExtendedReal) -> ExtendedReal:
        exponent = b.get_scalar_constant(y.args[1])
        if exponent == 0.5:
            return self.encode_sqrt(u)
        if exponent in range(1, _MAX_POWER + 1):
            return ExtendedReal(z3.Product([u.real] * int(exponent or 1)), is_undefined=u.is_infinite)
        defined = logical_or(u.real > 0, logical_and(u.real == 0, v.real > 0))
        return ExtendedReal(
            self.encode_uninterpreted(y, u, v).real,
            is_undefined=logical_or(u.is_infinite, v.is_infinite, logical_not(defined)),
        )

    def encode_cast(self, y: Value, u: ExtendedReal) -> ExtendedReal:
        if y.dtype == "bool":
            return self.encode_bool(logical_not(is_equal(u, self.zero)))
        return self.encode_uninterpreted(y, u) if y.args[0].dtype == "float" else u

    def encode_step(
        self, steps: Sequence[Value], states: Sequence[ExtendedReal], operands: Sequence[ExtendedReal]
    ) -> list[ExtendedReal]:
        """Returns the next states: the expressions `steps` evaluated symbolically on `states` and `operands`."""
        order = topological_sort(steps)
        stateful = find_dependents(order, {x for x in order if x.op == "slot" and x.attrs["number"] < len(states)})
        rounded = find_rounded_operations(steps)
        encoded: dict[Value, ExtendedReal] = {}
        for y in order:
            if y.op == "slot":
                encoded[y] = [*states, *operands][y.attrs["number"]]
            elif y.op == "const":
                encoded[y] = self.encode_constant(float(b.get_const_array(y)))
            else:
                encoded[y] = self._encode_operation(y, [encoded[x] for x in y.args], y in stateful)
                encoded[y] = self.round_number(encoded[y]) if y in rounded else encoded[y]
        return [encoded[y] for y in steps]

    def _encode_operation(self, y: Value, args: Sequence[ExtendedReal], stateful: bool) -> ExtendedReal:
        """Returns the op of `y` applied to `args`, propagating undefinedness.

        `stateful` states whether `y` reads a state.
        """
        result = _RULES.get(y.op, Encoding.encode_uninterpreted)(self, y, *args)
        strict = args[:1] if y.op in ("select", "where") else args
        # A finite element outside a function's domain is undefined in every order, so it is not order dependence.
        is_exempt = not stateful and all(x.is_infinite is False and x.is_undefined is False for x in args)
        undefined = False if is_exempt else logical_or(result.is_undefined, *(x.is_undefined for x in strict))
        return ExtendedReal(result.real, result.is_positive_infinity, result.is_negative_infinity, undefined)


def _make_rule(function: Callable[..., ExtendedReal]) -> Callable[..., ExtendedReal]:
    """Returns `function` adapted to the signature of `_RULES`, ignoring the encoding and the IR value."""
    return lambda e, y, *args: function(*args)


_RULES: dict[str, Callable[..., ExtendedReal]] = {
    "add": _make_rule(_encode_add),
    "sub": lambda e, y, u, v: _encode_add(u, _encode_neg(v)),
    "neg": _make_rule(_encode_neg),
    "mul": _make_rule(_encode_mul),
    "div": _make_rule(_encode_div),
    "maximum": _make_rule(_encode_maximum),
    "minimum": _make_rule(_encode_minimum),
    "detach": _make_rule(lambda u: u),
    "abs": lambda e, y, u: _encode_maximum(u, _encode_neg(u)),
    "relu": lambda e, y, u: _encode_maximum(u, e.zero),
    "leaky_relu": lambda e, y, u: _select_number(u.is_positive, u, _encode_mul(e.encode_constant(y.attrs["slope"]), u)),
    "exp": lambda e, y, u: e.encode_exp(u),
    "log": lambda e, y, u: e.encode_log(u),
    "softplus": lambda e, y, u: e.encode_log(_encode_add(e.one, e.encode_exp(u))),
    "sqrt": lambda e, y, u: e.encode_sqrt(u),
    "sigmoid": lambda e, y, u: e.encode_saturating(y.op, u, 0),
    "tanh": lambda e, y, u: e.encode_saturating(y.op, u, -1),
    "pow": Encoding.encode_power,
    "cast": Encoding.encode_cast,
    "lt": lambda e, y, u, v: e.encode_bool(is_less(u, v)),
    "le": lambda e, y, u, v: e.encode_bool(logical_not(is_less(v, u))),
    "eq": lambda e, y, u, v: e.encode_bool(is_equal(u, v)),
    "and": lambda e, y, u, v: e.encode_bool(logical_and(u.is_positive, v.is_positive)),
    "or": lambda e, y, u, v: e.encode_bool(logical_or(u.is_positive, v.is_positive)),
    "not": lambda e, y, u: e.encode_bool(logical_not(u.is_positive)),
    **dict.fromkeys(["select", "where"], lambda e, y, c, u, v: _select_number(c.is_positive, u, v)),
}
"""The encoding of each op. Any other pointwise op is an uninterpreted function of its operands."""
