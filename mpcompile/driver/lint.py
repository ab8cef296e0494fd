"""Checks every declaration of a file with sample hyperparameters, without importing torch."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice, product
from typing import Any

from mpcompile import analysis
from mpcompile.diagnostics import Diagnostic, Span, SpecError
from mpcompile.driver.elaborate_and_check import elaborate_program
from mpcompile.elaborate import Declaration, Instance, Module, read_module
from mpcompile.elaborate.errors import TOO_MANY_STEPS
from mpcompile.elaborate.modules import load_prelude
from mpcompile.ir import Program
from mpcompile.syntax import ast

MAX_SAMPLE_COUNT = 40
MAX_FILE_ERRORS = 100
SAMPLE_SIZES = (8, 4, 2, 3)
_SAMPLE_DEPENDENT_CODES = ("requirement", "argument", "compile-time", "type")
"""The codes that a sample of the wrong type can cause. They are reported only if integers were clearly intended."""


def generate_sample_settings(names: list[str]) -> Iterator[dict[str, Any]]:
    """Yields sample values for the hyperparameters `names`: equal sizes first, then values of other types.

    Samples with fewer values of other types come earlier.
    """
    yield from (dict.fromkeys(names, size) for size in SAMPLE_SIZES)
    size = SAMPLE_SIZES[0]
    layers = [Instance(load_prelude(), "Linear", (n, size)) for n in (size, 2 * size)]
    candidates = [size, [size, size], *layers, layers[:1], "relu", "sum", 0.5, 1]
    choices = sorted(islice(product(range(len(candidates)), repeat=len(names)), 5000), key=lambda c: sum(map(bool, c)))
    yield from ({name: candidates[i] for name, i in zip(names, choice, strict=True)} for choice in choices[1:])


def format_settings(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} = {x.name if isinstance(x, Instance) else x}" for name, x in settings.items())


def _add_settings_note(diagnostic: Diagnostic, samples: Mapping[str, Any]) -> Diagnostic:
    """Returns `diagnostic` with a note that lists the hyperparameter values `samples`, if there are any."""
    description = format_settings(samples)
    return (
        replace(diagnostic, notes=(*diagnostic.notes, ("note", f"checked with {description}")))
        if description
        else diagnostic
    )


def _make_unchecked_warning(declaration: Declaration, missing: list[str], cause: Diagnostic) -> Diagnostic:
    """Returns the warning that `declaration` could not be checked without values for `missing`, due to `cause`."""
    fix = f"give values with {' '.join(f'--set {name}=...' for name in missing)}" if missing else "use it in a layer"
    notes = (("note", f"with sample values, {cause.message}"), ("help", fix))
    return Diagnostic("unchecked", f"`{declaration.name}` was not checked", declaration.span, "", notes, (), "warning")


def _strip_shapes(error: Diagnostic) -> str:
    """Returns the message of `error` without its shapes, which depend on the sample."""
    return re.sub(r"(?<=\w)\[[\d, ]*\]", "", error.message)


def _is_sample_independent(error: Diagnostic, failures: list[list[Diagnostic]]) -> bool:
    """Returns whether `error` is caused by the spec and not by a sample, that is, no sample gets past it.

    `failures` has the errors of each sample, in the order of `generate_sample_settings`.
    """
    size_failures, type_failures = failures[: len(SAMPLE_SIZES)], failures[len(SAMPLE_SIZES) :]
    if error.code == "requirement" or not all(any(x.span == error.span for x in errors) for errors in size_failures):
        return False
    return error.code not in _SAMPLE_DEPENDENT_CODES or all(
        any(_strip_shapes(x) == _strip_shapes(error) for x in errors) or all(x.span != error.span for x in errors)
        for errors in type_failures
    )


def _make_size_one_warnings(
    name: str, samples: Mapping[str, Any], failures: list[list[Diagnostic]]
) -> list[Diagnostic]:
    """Returns a warning for each shape error in `failures` that `samples` avoids only by using a size of 1.

    A size of 1 broadcasts with any size, so it can hide a shape error that occurs at all other sizes.
    """
    ones = {key: x for key, x in samples.items() if x != SAMPLE_SIZES[0]}
    if len(failures) < len(SAMPLE_SIZES) or any(x != 1 for x in ones.values()):
        return []
    message = f"`{name}` was checked only with {format_settings(ones)}"
    return [
        Diagnostic(
            "unchecked", message, x.span, "", (("note", f"with other sizes, {x.message}"), *x.notes), (), "warning"
        )
        for x in failures[0]
        if x.code == "shape" and _is_sample_independent(x, failures)
    ]


def _list_none_defaults(declaration: Declaration, arguments: Mapping[str, Any]) -> list[str]:
    """Returns the hyperparameters of `declaration` that default to `none` and are not in `arguments`.

    They may be alternatives, of which a `require` statement demands one.
    """
    unset = (x for x in declaration.syntax.parameters if x.name.name not in arguments)
    return [x.name.name for x in unset if isinstance(x.default, ast.Constant) and x.default.value is None]


def _check_declaration(
    module: Module, name: str, settings: Mapping[str, Any]
) -> tuple[Program | None, list[Diagnostic]]:
    """Returns the program of the declaration `name`, or None if no sample elaborates, and its diagnostics."""
    declaration = module.declarations[name]
    arguments = {x.name: settings[x.name] for x in declaration.hyperparameters if x.name in settings}
    missing = [x.name for x in declaration.hyperparameters if x.required and x.name not in arguments]
    failures: list[list[Diagnostic]] = []
    for samples in islice(generate_sample_settings(missing), MAX_SAMPLE_COUNT if missing else 1):
        try:
            program = elaborate_program(Instance(module, name, (), arguments | samples))
        except SpecError as error:
            failures.append(error.diagnostics)
            if any(x.code == "limit" for x in error.diagnostics):
                break
        else:
            return program, [*_make_size_one_warnings(name, samples, failures), *analysis.collect_diagnostics(program)]
    definite_errors = [x for x in failures[0] if not missing or _is_sample_independent(x, failures)]
    if (unset := _list_none_defaults(declaration, arguments)) and failures[0][0].code == "requirement":
        return None, [_make_unchecked_warning(declaration, missing + unset, failures[0][0])]
    if declaration.is_function:
        # A function's arguments are samples too, so only these codes are independent of the sample.
        definite_errors = [x for x in definite_errors if x.code in ("unknown-name", "placement", "duplicate", "limit")]
    annotated_errors = [
        _add_settings_note(x, next(generate_sample_settings(missing))) if x.code == "shape" else x
        for x in definite_errors
    ]
    return None, annotated_errors or [_make_unchecked_warning(declaration, missing, failures[0][0])]


def _find_related_declarations(module: Module, name: str) -> set[str]:
    """Returns the declarations that transitively use `name`, and those that it transitively uses."""
    uses: dict[str, set[str]] = {}
    users: dict[str, set[str]] = defaultdict(set)
    for user, declaration in module.declarations.items():
        mentioned = {x.name for x in ast.walk_tree(declaration.syntax) if isinstance(x, ast.Name)}
        uses[user] = {x for x in mentioned - declaration.bound_names if x in module.declarations}
        for used in uses[user]:
            users[used].add(user)
    return _find_reachable(name, uses) | _find_reachable(name, users)


def _find_reachable(start: str, successors: Mapping[str, set[str]]) -> set[str]:
    """Returns the names that are reachable from `start` through `successors`, including `start`."""
    visited, frontier = {start}, {start}
    while frontier := {x for name in frontier for x in successors[name]} - visited:
        visited |= frontier
    return visited


def lint_module(module: Module, settings: Mapping[str, Any]) -> list[Diagnostic]:
    """Returns the diagnostics of all declarations in `module`, sorted by source location.

    Callers are checked before their callees. A layer that has been called then reports only errors in its symmetry
    under its defaults. An aggregator that has been called is reported at the statements that apply it, which is also
    where its diagnostics are suppressed.
    """
    unique_diagnostics: dict[tuple[Span, str], Diagnostic] = {}
    called: set[str] = set()
    skipped: set[str] = set()
    error_count = 0
    reversed_declarations = list(module.declarations.values())[::-1]
    for declaration in sorted(reversed_declarations, key=lambda x: x.keyword != "model"):
        if declaration.name in skipped or error_count >= MAX_FILE_ERRORS:
            continue
        program, diagnostics = _check_declaration(module, declaration.name, settings)
        if declaration.keyword == "fn":
            diagnostics = [] if program else [x for x in diagnostics if x.code != "unchecked"]
        elif declaration.name in called and declaration.keyword == "aggregator":
            diagnostics = []
        elif declaration.name in called and declaration.keyword != "model":
            diagnostics = [x for x in diagnostics if program and x.severity == "error"]
        error_count += sum(
            unique_diagnostics.setdefault((x.span, x.code), x) is x and x.severity == "error" for x in diagnostics
        )
        if any(x.message == TOO_MANY_STEPS for x in diagnostics):
            skipped |= _find_related_declarations(module, declaration.name)  # Each may reach the same step limit.
        sites = [site for sites in (program.locations.values() if program else ()) for site in sites]
        called |= {callee for site in sites for callee, _ in site.call_stack}
    return sorted(unique_diagnostics.values(), key=lambda x: (x.span.file, x.span.line, x.span.column))


def lint(path: str | os.PathLike[str], settings: Mapping[str, Any] | None = None) -> list[Diagnostic]:
    """Returns the errors and warnings of the file `path`.

    Each of `settings` applies to every declaration that has a hyperparameter of that name.
    """
    try:
        return lint_module(read_module(path), settings or {})
    except SpecError as error:
        return error.diagnostics
