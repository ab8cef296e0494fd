"""Represents values as linear combinations, with constant coefficients, of the components of Cartesian tensors.

An element of a value is a sum of terms `coefficients[element, I] * T[I]`, where `T` is a product of factors that each
rotate with the input as a Cartesian tensor. The value is itself a tensor along some of its axes when no factor varies
along them and the coefficients are isotropic. This single test recognises dot and cross products, traces, outer
products and `x*x + y*y + z*z`, however they are written.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import combinations

import numpy as np

from mpcompile.analysis.arrays import compress_constant_axes
from mpcompile.analysis.equivariance.abstract_interpreter import require_provable

MAX_TERMS = 48
_MAX_COEFFICIENTS = 500_000
_MAX_MEMBERS = 2**25


@dataclass(frozen=True, eq=False)
class Factor:
    family: int
    """The id of a list of tensors. Equal ids denote the same list."""
    rank: int
    member_indices: np.ndarray
    """For each element of the value, the index of the tensor in the family that it reads."""

    @cached_property
    def key(self) -> tuple[int, tuple[int, ...], bytes]:
        return self.family, self.member_indices.shape, self.member_indices.tobytes()


@dataclass(frozen=True, eq=False)
class Term:
    factors: tuple[Factor, ...]
    coefficients: np.ndarray
    """An array with the value's axes, followed by the tensor axes of each factor."""

    @property
    def rank(self) -> int:
        return sum(factor.rank for factor in self.factors)

    @property
    def num_value_axes(self) -> int:
        return self.coefficients.ndim - self.rank

    @property
    def key(self) -> Hashable:
        return tuple(factor.key for factor in self.factors)

    @property
    def member_shape(self) -> tuple[int, ...]:
        """The broadcast shape of the factors' `member_indices`: size 1 on each axis along which no factor varies."""
        return np.broadcast_shapes(
            (1,) * self.num_value_axes, *(factor.member_indices.shape for factor in self.factors)
        )

    def map_layout(self, rearrange: Callable[[np.ndarray], np.ndarray]) -> "Term":
        """Returns the term with the layout function `rearrange` applied to its coefficients and member indices."""
        factors = tuple(
            replace(factor, member_indices=compress_constant_axes(rearrange(factor.member_indices)))
            for factor in self.factors
        )
        return Term(factors, rearrange(self.coefficients))


Terms = tuple[Term, ...]


def _sort_factors(term: Term) -> Term:
    """Returns `term` with its factors in canonical order and its coefficient axes permuted to match."""
    order = sorted(range(len(term.factors)), key=lambda i: term.factors[i].key)
    starts = np.cumsum([term.num_value_axes, *(factor.rank for factor in term.factors)])
    axes = [*range(term.num_value_axes), *(axis for i in order for axis in range(starts[i], starts[i + 1]))]
    return Term(tuple(term.factors[i] for i in order), term.coefficients.transpose(axes))


def add_terms(terms: Iterable[Term]) -> Terms:
    """Returns the sum of `terms`, with like terms merged and zero terms dropped."""
    merged: dict[Hashable, Term] = {}
    for term in map(_sort_factors, terms):
        like_term = merged.get(term.key)
        merged[term.key] = (
            Term(term.factors, np.asarray(term.coefficients + like_term.coefficients)) if like_term else term
        )
    nonzero_terms = [
        Term(t.factors, compress_constant_axes(t.coefficients, t.num_value_axes))
        for t in merged.values()
        if t.coefficients.any()
    ]
    require_provable(
        len(nonzero_terms) <= MAX_TERMS and all(np.isfinite(term.coefficients).all() for term in nonzero_terms)
    )
    return tuple(nonzero_terms)


def _multiply_term_pair(u: Term, v: Term) -> Term:
    left = u.coefficients.reshape(u.coefficients.shape + (1,) * v.rank)
    right = np.expand_dims(v.coefficients, tuple(range(v.num_value_axes, v.num_value_axes + u.rank)))
    require_provable(math.prod(np.broadcast_shapes(left.shape, right.shape)) <= _MAX_COEFFICIENTS)
    return Term(u.factors + v.factors, np.asarray(left * right))


def multiply_terms(left: Terms, right: Terms) -> Terms:
    """Returns the elementwise product of the sums `left` and `right`."""
    return add_terms(_multiply_term_pair(u, v) for u in left for v in right)


def _enumerate_elements(shape: Sequence[int]) -> np.ndarray:
    """Returns an array of `shape` in which each element is its own flat index."""
    require_provable(math.prod(shape) <= _MAX_MEMBERS)
    return np.arange(math.prod(shape)).reshape(shape)


@lru_cache(maxsize=4096)
def _is_isotropic(data: bytes, shape: tuple[int, ...], axes: tuple[int, ...]) -> bool:
    """Returns whether the float64 array `data` of `shape` is invariant under a joint rotation of `axes`.

    It tests the infinitesimal rotation in each plane of two adjacent coordinates.
    """
    array, size = np.frombuffer(data).reshape(shape), shape[axes[0]]
    for plane in range(size - 1):
        generator = np.zeros((size, size))
        generator[plane, plane + 1], generator[plane + 1, plane] = 1, -1
        derivatives = np.array([np.moveaxis(np.tensordot(generator, array, (1, axis)), 0, axis) for axis in axes])
        if (abs(derivatives.sum(0)) > 1e-12 * abs(derivatives).sum(0)).any():
            return False
    return True


@dataclass
class TensorAlgebra:
    """The operations on terms in a space with `dimension` coordinates."""

    dimension: int
    _families: dict[Hashable, int] = field(default_factory=dict)

    def intern_family(self, *description: Hashable) -> int:
        """Returns the family id for `description`, allocating a new id on first use."""
        return self._families.setdefault(description, len(self._families))

    def make_tensor(self, name: Hashable, shape: Sequence[int], axes: Sequence[int] = ()) -> Terms:
        """Returns the terms of an unknown tensor `name` along `axes`, distinct at each index of the other axes."""
        member_shape = [1 if axis in axes else n for axis, n in enumerate(shape)]
        layout = [self.dimension if axis in axes else 1 for axis in range(len(shape))] + [self.dimension] * len(axes)
        factor = Factor(
            self.intern_family(name, tuple(member_shape), tuple(axes)), len(axes), _enumerate_elements(member_shape)
        )
        return (Term((factor,), np.eye(self.dimension ** len(axes)).reshape(layout)),)

    def is_tensor(self, terms: Terms, axes: tuple[int, ...]) -> bool:
        """Returns whether `terms` rotate as a Cartesian tensor along `axes`. With no axes, this tests invariance."""
        for term in terms:
            array, rotated_axes = term.coefficients, (*axes, *range(term.num_value_axes, term.coefficients.ndim))
            if any(array.shape[axis] != self.dimension or term.member_shape[axis] > 1 for axis in axes):
                return False
            if rotated_axes and not _is_isotropic(array.tobytes(), array.shape, rotated_axes):
                return False
        return True

    def find_tensor_axes(self, terms: Terms, shape: Sequence[int]) -> tuple[int, ...] | None:
        """Returns the smallest set of axes of `shape` along which `terms` form a tensor, or None."""
        spatial = [axis for axis, n in enumerate(shape) if n == self.dimension]
        choices = (axes for count in range(min(len(spatial), 4) + 1) for axes in combinations(spatial, count))
        return next((axes for axes in choices if self.is_tensor(terms, axes)), None)

    def rename_factors(self, terms: Terms, operation_key: Hashable) -> Terms:
        """Returns `terms` with each factor replaced by a new tensor, identified by it and `operation_key`."""
        return add_terms(
            Term(
                tuple(replace(x, family=self.intern_family(operation_key, x.family)) for x in term.factors),
                term.coefficients,
            )
            for term in terms
        )

    def fuse_factors(self, terms: Terms, operation_key: Hashable) -> Terms:
        """Returns `terms` after the linear map identified by `operation_key`, with one factor for each product."""
        return add_terms(Term((self._fuse_term(term, operation_key),), term.coefficients) for term in terms)

    def _fuse_term(self, term: Term, operation_key: Hashable) -> Factor:
        member_indices = np.zeros((1,) * term.num_value_axes, np.int64)
        for factor in term.factors:
            pairs = member_indices * (factor.member_indices.max(initial=0) + 1) + factor.member_indices
            member_indices = np.unique(pairs, return_inverse=True)[1].reshape(pairs.shape)
        return Factor(self.intern_family(operation_key, term.key), term.rank, member_indices)

    def sum_axes(self, terms: Terms, shape: Sequence[int], axes: Iterable[int]) -> Terms:
        """Returns `terms`, a value of `shape`, summed over `axes`, which are kept with size 1."""
        for axis in axes:
            terms = add_terms(part for term in terms for part in self._sum_term(term, axis, shape[axis]))
        return terms

    def _sum_term(self, term: Term, axis: int, length: int) -> list[Term]:
        """Returns the terms of the sum of `term` over `axis`, which has `length` elements."""
        array = term.coefficients
        if term.member_shape[axis] == 1:
            return [Term(term.factors, array.sum(axis, keepdims=True) * (length // array.shape[axis]))]
        groups = {(length,): array} if array.shape[axis] == 1 else _group_by_coefficients(term, axis)
        member_indices = _enumerate_elements([1 if i == axis else n for i, n in enumerate(term.member_shape)])
        return [
            Term(
                (
                    Factor(
                        self.intern_family("sum", axis, term.key, array.shape[axis], indices), term.rank, member_indices
                    ),
                ),
                weights,
            )
            for indices, weights in groups.items()
        ]


def _group_by_coefficients(term: Term, axis: int) -> dict[tuple[int, ...], np.ndarray]:
    """Returns the groups of indices along `axis` whose tensors can be summed first, with their shared coefficients."""
    by_tensor: dict[Hashable, list[int]] = {}
    for index in range(term.member_shape[axis]):
        key = tuple(factor.member_indices.take(index, axis, mode="clip").tobytes() for factor in term.factors)
        by_tensor.setdefault(key, []).append(index)
    by_weights: dict[bytes, tuple[list[int], np.ndarray]] = {}
    for indices in by_tensor.values():
        weights = term.coefficients.take(indices, axis).sum(axis, keepdims=True)
        by_weights.setdefault(weights.tobytes(), ([], weights))[0].append(indices[0])
    return {tuple(indices): weights for indices, weights in by_weights.values()}


def get_varying_shape(terms: Terms, rank: int) -> tuple[int, ...]:
    """Returns a shape of `rank` axes with size 1 on each axis along which `terms` are constant."""
    shapes = [shape for term in terms for shape in (term.member_shape, term.coefficients.shape[:rank])]
    return np.broadcast_shapes((1,) * rank, *shapes)
