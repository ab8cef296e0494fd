"""Runs every proof and lint on a program and converts their findings into diagnostics."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from mpcompile.analysis import counterexamples, lints, permutation
from mpcompile.analysis.commutativity import check_fold_commutativity
from mpcompile.analysis.defaults import generalize_optional_inputs
from mpcompile.analysis.equivariance import check_equivariance, create_interpreters
from mpcompile.analysis.finding import Finding
from mpcompile.analysis.source_attribution import SourceAttributor
from mpcompile.diagnostics import Diagnostic, Span
from mpcompile.ir import Program

PROOFS: list[Callable[[Program], Iterable[Finding]]] = [
    permutation.check_permutation_equivariance,
    permutation.check_batch_independence,
    check_fold_commutativity,
    check_equivariance,
]

MAX_DIAGNOSTICS = 100
"""The maximum number of diagnostics reported for each severity."""
_MAX_SEARCHES = 6

_PROPERTY_STATEMENTS = {
    "permutation": "renumbering nodes and edges only renumbers the outputs",
    "batch": "in evaluation, no graph's result depends on the others in its batch",
    "rotation": "under a rotation, plain outputs stay and points and vectors turn",
    "reflection": "in a mirror, plain outputs stay and points and vectors are mirrored",
    "translation": "under a shift, points move and all other outputs stay",
    "eigenvector-sign": "no result depends on the sign of an eigenvector",
    "eigenvector-basis": "no result depends on the basis chosen for a repeated eigenvalue",
}


@dataclass(frozen=True)
class SymmetryProperty:
    name: str
    statement: str


@dataclass(frozen=True)
class SuppressedError:
    """An error that an `@allow` annotation suppressed."""

    code: str
    span: Span
    message: str


@dataclass(frozen=True)
class AnalysisResult:
    diagnostics: tuple[Diagnostic, ...]
    """The errors and warnings that no `@allow` suppresses."""
    properties: tuple[SymmetryProperty, ...]
    """The symmetries that apply to this program."""
    suppressed_errors: tuple[SuppressedError, ...]

    @property
    def proved(self) -> tuple[SymmetryProperty, ...]:
        """All of `properties`, or none: the proofs depend on each other, so any error, even suppressed, voids all."""
        failed = self.suppressed_errors or any(d.severity == "error" for d in self.diagnostics)
        return () if failed else self.properties


@np.errstate(all="ignore")
def analyze_program(program: Program) -> AnalysisResult:
    """Runs all proofs and lints on `program` and returns its diagnostics, properties and suppressed errors."""
    generalized = generalize_optional_inputs(program)
    attributor = SourceAttributor(generalized)
    diagnostics: dict[tuple[str, Span], Diagnostic] = {}
    suppressed: dict[tuple[str, Span], SuppressedError] = {}
    counts: Counter[str] = Counter()
    search_budget = _MAX_SEARCHES
    for finding in (finding for analysis in (*PROOFS, *lints.LINTS) for finding in analysis(generalized)):
        for location in attributor.locate_finding(finding):
            key = finding.code, location.span
            if location.is_suppressed:
                if finding.severity == "error":
                    suppressed.setdefault(key, SuppressedError(*key, location.message))
            elif key not in diagnostics and counts[finding.severity] < MAX_DIAGNOSTICS:
                counts[finding.severity] += 1
                example = finding.counterexample
                if example is None and search_budget > 0:
                    example = counterexamples.find_counterexample(generalized, finding.code, finding.value)
                    # An unsuccessful search takes longest, so it is charged more.
                    search_budget -= 1 if example else 3
                diagnostics[key] = attributor.build_diagnostic(finding, location, example)
    names = dict.fromkeys(["permutation", "batch", *(interpreter.code for interpreter in create_interpreters(program))])
    properties = tuple(SymmetryProperty(name, _PROPERTY_STATEMENTS[name]) for name in names)
    return AnalysisResult(tuple(diagnostics.values()), properties, tuple(suppressed.values()))


def collect_diagnostics(program: Program) -> list[Diagnostic]:
    """Returns the errors and warnings of `program` that no `@allow` suppresses."""
    return list(analyze_program(program).diagnostics)
