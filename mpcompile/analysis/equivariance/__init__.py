"""Checks equivariance under rotation, reflection and translation, and under eigenvector sign and basis changes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mpcompile.analysis.equivariance.abstract_interpreter import (
    AbstractInterpreter,
    find_eigenvector_sources,
    get_spatial_ports,
)
from mpcompile.analysis.equivariance.basis import EigenvectorBasis
from mpcompile.analysis.equivariance.messages import make_finding
from mpcompile.analysis.equivariance.parity import EigenvectorSign, Reflection
from mpcompile.analysis.equivariance.rotation import Rotation
from mpcompile.analysis.equivariance.translation import Translation
from mpcompile.analysis.finding import Finding
from mpcompile.ir import Program, Value
from mpcompile.ir.traversal import find_dependents, topological_sort

MAX_COORDINATES = 256
MAX_EIGENVECTORS = 4096
MAX_WIDTH = 2**22
"""These limits exist because the checks store a fact for each element of a row."""


def _check_size_limits(program: Program) -> Finding | None:
    """Returns a `limit` finding if `program` has too many coordinates, eigenvectors or row elements, otherwise None."""
    ports = [port for port in (*program.inputs, *program.outputs) if port.geometric_type != "plain"]
    columns = [
        *find_eigenvector_sources(program),
        *(port.value for port in ports if port.geometric_type == "eigenvector"),
    ]
    rows = [y for y in program.instructions if y.domain or y.op == "input"] if ports or columns else []
    sizes = [
        *((port.value, port.value.shape[-1], MAX_COORDINATES, "coordinates") for port in get_spatial_ports(program)),
        *((y, y.shape[-1], MAX_EIGENVECTORS, "eigenvectors") for y in columns),
        *((y, y.row_numel, MAX_WIDTH, "elements in a row") for y in [*(port.value for port in ports), *rows]),
    ]
    for y, size, limit, unit in sizes:
        if size > limit:
            message = f"the checks of geometry and eigenvectors follow at most {limit:,} {unit}, and this has {size:,}"
            return Finding("limit", y, message, "too large to check", "make it smaller")
    return None


def create_interpreters(program: Program) -> Iterator[AbstractInterpreter[Any]]:
    """Yields an abstract interpreter for each symmetry group that applies to `program`.

    Spaces of different dimensions rotate independently.
    """
    if _check_size_limits(program):
        return
    ports = get_spatial_ports(program)
    for size in sorted({port.value.shape[-1] for port in ports}):
        if size > 1:
            yield Rotation(program, size)
        yield Reflection(program, size)
    if any(port.geometric_type == "point" for port in ports):
        yield Translation(program)
    if find_eigenvector_sources(program) or any(port.geometric_type == "eigenvector" for port in program.outputs):
        yield EigenvectorSign(program)
        yield EigenvectorBasis(program)


def check_equivariance(program: Program) -> Iterator[Finding]:
    """Yields a finding for each violation of a geometric or eigenvector symmetry in `program`."""
    yield from filter(None, [_check_size_limits(program)])
    rotation_failures: set[Value] = set()
    pseudotensors: set[Value] = set()
    for interpreter in create_interpreters(program):
        violations = interpreter.find_violations()
        findings = [make_finding(interpreter.code, violation) for violation in violations]
        if isinstance(interpreter, Rotation):
            rotation_failures |= {violation.value for violation in violations}
            pseudotensors |= interpreter.pseudotensors
        if isinstance(interpreter, Reflection):
            # A value that violates rotation usually violates reflection too, so only the first is reported.
            cascading_values = find_dependents(interpreter.order, rotation_failures)
            findings = [
                _attach_pseudotensor_cause(finding, pseudotensors)
                for finding in findings
                if finding.value not in cascading_values
            ]
        yield from findings


def _attach_pseudotensor_cause(finding: Finding, pseudotensors: set[Value]) -> Finding:
    """Returns `finding` with the last of `pseudotensors` on which its value depends, if any, as its cause."""
    sources = [x for x in topological_sort([finding.value]) if x in pseudotensors]
    return replace(finding, cause=(sources[-1], "this has a handedness")) if sources else finding
