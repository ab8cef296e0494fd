"""Elaborates a declaration with its hyperparameters into an IR program, and runs the analyses on it."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice, product
from typing import Any

from mpcompile import analysis
from mpcompile.diagnostics import Diagnostic, SpecError, render_diagnostic
from mpcompile.elaborate import Instance, find_open_inputs
from mpcompile.elaborate.instances import Elaboration, elaborate_instance
from mpcompile.ir import Program

Shapes = Mapping[str, tuple[int, ...]]
MAX_SHAPE_CANDIDATES = 200
_SHAPE_ERROR_CODES = ("shape", "requirement")


class SpecWarning(UserWarning):
    """The warning category for a spec that compiles but probably contains a mistake."""


def iterate_sizes(value: Any) -> Iterator[int]:
    """Yields every integer in `value`, which may be an `Instance` or a nested list or mapping."""
    if isinstance(value, Instance):
        value = [*value.args, *value.kwargs.values(), value.submodules]
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        yield from chain.from_iterable(map(iterate_sizes, value))
    elif type(value) is int:
        yield value


def _enumerate_shape_candidates(instance: Instance, names: list[str]) -> Iterator[Shapes]:
    """Yields candidate feature shapes for the inputs `names`, derived from the sizes in `instance`.

    A candidate width is a size or a part of one, since an inner MLP may take several concatenated rows.
    """
    sizes = list(iterate_sizes(instance))
    derived_sizes = [part for n in sizes for part in (n // 2, n - 3, n // 3, n - 1, n - 4)]
    widths = [n for n in dict.fromkeys([*sizes, *derived_sizes, 3, 1]) if n > 0] + [0]
    equal_widths = ([n] * len(names) for n in widths)
    widths_with_points = ([n] + [3] * (len(names) - 1) for n in widths)
    for combination in chain(equal_widths, widths_with_points, product(widths, repeat=len(names))):
        yield {name: (n,) for name, n in zip(names, combination, strict=True)}


def elaborate_program(
    instance: Instance, allow: Iterable[str] = (), shapes: Shapes | None = None, absent: Iterable[str] = ()
) -> Program:
    """Returns the program of `instance`. An open input that is not in `shapes` gets an inferred valid shape."""
    return elaborate_with_inferred_shapes(instance, allow, shapes, absent).program


def elaborate_with_inferred_shapes(
    instance: Instance, allow: Iterable[str] = (), shapes: Shapes | None = None, absent: Iterable[str] = ()
) -> Elaboration:
    """Returns the `Elaboration` of `instance`, searching for valid shapes of open inputs that are not in `shapes`.

    `allow` lists suppressed diagnostic codes, and `absent` lists omitted optional inputs.
    """
    shapes = shapes or {}
    try:
        return elaborate_instance(instance, shapes, allow, absent)
    except SpecError as error:
        best_error = error
    if not any(x.code in _SHAPE_ERROR_CODES for x in best_error.diagnostics):
        raise best_error
    names = find_open_inputs(instance)
    unresolved_names = [
        name for name in names if name not in shapes and not (name.endswith("_dst") and name[:-4] in names)
    ]
    if unresolved_names:
        for candidate in islice(_enumerate_shape_candidates(instance, unresolved_names), MAX_SHAPE_CANDIDATES):
            try:
                return elaborate_instance(instance, {**candidate, **shapes}, allow, absent)
            except SpecError as error:
                # Prefer an error that is unrelated to shapes, since other shapes cannot fix it.
                best_error = best_error if any(x.code in _SHAPE_ERROR_CODES for x in error.diagnostics) else error
    raise best_error


def check_program(program: Program) -> list[Diagnostic]:
    """Runs the analyses on `program` and returns its warnings. Raises a `SpecError` if there is any error."""
    diagnostics = analysis.collect_diagnostics(program)
    if any(x.severity == "error" for x in diagnostics):
        raise SpecError(diagnostics)
    return diagnostics


def emit_warnings(diagnostics: Iterable[Diagnostic]) -> None:
    """Issues each of `diagnostics` as a `SpecWarning` at its source location."""
    for x in diagnostics:
        warnings.warn_explicit(render_diagnostic(x), SpecWarning, x.span.file, x.span.line)
