"""Polynomials over a program's values, with the identities for segment sums that prove that weights sum to 1."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

from mpcompile.ir import Value


@dataclass(frozen=True)
class Atom:
    """An indeterminate of a polynomial."""

    category: Literal["shift", "value", "flag", "share", "nonempty", "sum", "gather", "inverse"]
    """A "flag" is 0 or 1. A "share" is a softmax weight: the shares of a non-empty segment sum to 1."""
    operand: Any
    index: Value | None = None
    varies: bool = True
    """Whether the atom can differ between rows."""

    @property
    def is_idempotent(self) -> bool:
        """Whether the atom is 0 or 1, and so equals its own square."""
        return self.category in ("flag", "nonempty") or (self.category == "gather" and self.operand.is_idempotent)

    @property
    def is_reciprocal(self) -> bool:
        return self.category == "inverse" or (self.category == "gather" and self.operand.is_reciprocal)


Monomial = frozenset[tuple[Atom, int]]


def _multiply_monomials(*monomials: Iterable[tuple[Atom, int]]) -> Monomial:
    """Returns the product of `monomials`, simplified by the identities for 0/1 atoms."""
    powers: Counter[Atom] = Counter()
    for monomial in monomials:
        powers.update(dict(monomial))
    reduced_powers = {atom: min(power, 1) if atom.is_idempotent else power for atom, power in powers.items() if power}
    if not any(power < 0 or atom.is_reciprocal for atom, power in reduced_powers.items()):
        # An empty segment sums to 0, so its indicator is redundant, except with a division, where it excludes 0 / 0.
        for index in {atom.index for atom in reduced_powers if atom.category == "sum"}:
            reduced_powers.pop(Atom("nonempty", None, index), None)
    return frozenset(reduced_powers.items())


@dataclass(frozen=True)
class Polynomial:
    terms: frozenset[tuple[Monomial, Fraction]]

    @staticmethod
    def from_terms(terms: Iterable[tuple[Monomial, Fraction]]) -> Polynomial:
        """Returns the sum of the (monomial, coefficient) pairs `terms`, with like terms merged and zeros dropped."""
        merged: dict[Monomial, Fraction] = {}
        for monomial, coefficient in terms:
            merged[monomial] = merged.get(monomial, 0) + coefficient
        return Polynomial(frozenset((monomial, c) for monomial, c in merged.items() if c))

    @property
    def varies(self) -> bool:
        return any(atom.varies for monomial, _ in self.terms for atom, _ in monomial)

    def __bool__(self) -> bool:
        return bool(self.terms)

    def __add__(self, other: Polynomial) -> Polynomial:
        return _cancel_reciprocals(Polynomial.from_terms([*self.terms, *other.terms]))

    def __neg__(self) -> Polynomial:
        return Polynomial(frozenset((monomial, -c) for monomial, c in self.terms))

    def __sub__(self, other: Polynomial) -> Polynomial:
        return self + -other

    def __mul__(self, other: Polynomial) -> Polynomial:
        return _cancel_reciprocals(
            Polynomial.from_terms((_multiply_monomials(m, n), c * d) for m, c in self.terms for n, d in other.terms)
        )


def make_constant(x: float) -> Polynomial:
    """Returns the constant polynomial `x`, rounded to a nearby simple fraction so that 0.1 and 0.9 sum to exactly 1."""
    simple = Fraction(x).limit_denominator(10**6)
    return Polynomial.from_terms([(frozenset(), simple if abs(simple - x) <= 1e-14 * abs(x) else Fraction(x))])


ZERO, ONE = make_constant(0), make_constant(1)


def make_symbol(atom: Atom, power: int = 1) -> Polynomial:
    """Returns the polynomial `atom ** power`."""
    return Polynomial.from_terms([(frozenset({(atom, power)}), Fraction(1))])


def make_unknown(name: Hashable, varies: bool, flag: bool = False) -> Polynomial:
    """Returns the polynomial of an unknown value `name`, which is 0 or 1 if `flag` is set."""
    return make_symbol(Atom("flag" if flag else "value", name, None, varies))


def compute_reciprocal(x: Polynomial) -> Polynomial:
    """Returns `1 / x`: a monomial with negated powers if possible, otherwise an "inverse" atom."""
    if len(x.terms) == 1:
        [(monomial, coefficient)] = x.terms
        if not any(atom.is_idempotent for atom, _ in monomial):
            return Polynomial.from_terms([(frozenset((atom, -power) for atom, power in monomial), 1 / coefficient)])
    return make_symbol(Atom("inverse", x, None, x.varies))


def detach_weights(x: Polynomial) -> Polynomial:
    """Returns `x` with each atom that can have a derivative replaced by a new one, of which nothing is known."""

    def detach_atom(atom: Atom) -> Atom:
        return (
            atom
            if atom.category == "shift" or atom.is_idempotent
            else Atom("value", ("detach", atom), None, atom.varies)
        )

    return Polynomial.from_terms((frozenset((detach_atom(a), p) for a, p in monomial), c) for monomial, c in x.terms)


def _find_quotient(terms: frozenset[tuple[Monomial, Fraction]], inverse: Atom) -> tuple[Monomial, Fraction] | None:
    """Returns the single term that equals the sum of `terms`, if they are a multiple of the divisor of `inverse`."""
    divisor = inverse.operand.terms
    if len(terms) != len(divisor):
        return None
    monomial, coefficient = next(iter(terms))
    for part, scale in divisor:
        powers = Counter(dict(monomial))
        powers.subtract({**dict(part), inverse: 1})
        rest = frozenset((atom, power) for atom, power in powers.items() if power)
        reconstructed = {(_multiply_monomials(rest, m, [(inverse, 1)]), coefficient / scale * c) for m, c in divisor}
        if reconstructed == terms and not any(atom.is_idempotent and power < 0 for atom, power in rest):
            return _multiply_monomials(rest), coefficient / scale
    return None


def _cancel_reciprocals(x: Polynomial) -> Polynomial:
    """Returns `x` with each product of a polynomial and its "inverse" atom cancelled."""
    for inverse in {atom for monomial, _ in x.terms for atom, _ in monomial if atom.category == "inverse"}:
        terms = frozenset(term for term in x.terms if (inverse, 1) in term[0])
        if terms and (quotient := _find_quotient(terms, inverse)):
            x = Polynomial.from_terms([*(x.terms - terms), quotient])
    return x


def gather_polynomial(x: Polynomial, index: Value) -> Polynomial:
    """Returns `x` gathered by `index`. Each gathered row has a non-empty segment, so that indicator becomes 1."""
    nonempty_atoms = [Atom("nonempty", None, i) for i in (index, *(index.args[:1] if index.op == "gather" else ()))]

    def gather_monomial(monomial: Monomial) -> Monomial:
        return frozenset(
            (Atom("gather", a, index) if a.varies else a, p) for a, p in monomial if a not in nonempty_atoms
        )

    return Polynomial.from_terms((gather_monomial(monomial), c) for monomial, c in x.terms)


def sum_over_segments(x: Polynomial, index: Value, nonempty: Polynomial) -> Polynomial:
    """Returns the sum of `x` over each segment of `index`, with segment-constant factors moved out of the sum.

    `nonempty` is the indicator of a non-empty segment.
    """
    total = ZERO
    for monomial, coefficient in x.terms:
        inside = frozenset((a, p) for a, p in monomial if a.varies and (a.category, a.index) != ("gather", index))
        outside = [(a.operand if a.varies else a, p) for a, p in monomial - inside]
        sums_to_one = [(a.category, a.index, p) for a, p in inside] == [("share", index, 1)]
        sums = [] if sums_to_one else [(Atom("sum", inside, index), 1)]
        total += Polynomial.from_terms(
            (_multiply_monomials(outside, sums, flag), coefficient) for flag, _ in nonempty.terms
        )
    return total
