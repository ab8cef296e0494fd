"""Attributes findings to source code: the location, the call stack and the affected output."""

import os
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

from mpcompile.analysis.finding import Finding
from mpcompile.diagnostics import Diagnostic, Span
from mpcompile.elaborate.sources import LIBRARY_DIRECTORY
from mpcompile.ir import Program, SourceLocation, Value
from mpcompile.ir.traversal import find_users

_UNKNOWN_LOCATION = SourceLocation(Span("<spec>", 1, 1, 1, 1))
_MAX_CALLS = 4


def _is_in_library(span: Span) -> bool:
    """Returns whether `span` is in a file of the bundled spec library."""
    return span.file.startswith(LIBRARY_DIRECTORY + os.sep)


def _get_user_call_depth(source_location: SourceLocation) -> int:
    """Returns the depth of the innermost entry in the call stack of `source_location` outside the library."""
    spans = [*(span for _, span in source_location.call_stack), source_location.span]
    return max((i for i, span in enumerate(spans) if not _is_in_library(span)), default=len(source_location.call_stack))


@dataclass(frozen=True)
class FindingLocation:
    """One occurrence of a finding in the source."""

    span: Span
    """The innermost location in the call stack that is in the user's code."""
    message: str
    related: tuple[tuple[Span, str], ...]
    is_suppressed: bool


class SourceAttributor:
    """Maps the findings for `program` to source locations and builds their diagnostics."""

    def __init__(self, program: Program) -> None:
        self.program = program

    @cached_property
    def _users(self) -> dict[Value, list[Value]]:
        return find_users(self.program.instructions)

    def _find_source_locations(self, finding: Finding) -> list[SourceLocation]:
        """Returns the source locations of `finding`.

        An operation that the compiler inserted takes those of its users.
        """
        locations, locations_by_value = list(finding.locations), self.program.locations
        pending = [] if locations else [finding.value]
        seen = set(pending)
        for value in pending:
            locations += locations_by_value.get(value, ())
            if not locations_by_value.get(value):
                locations += [port.location for port in self.program.outputs if port.value is value and port.location]
                pending += (unvisited := [user for user in self._users.get(value, ()) if user not in seen])
                seen.update(unvisited)
        return list(dict.fromkeys(locations)) or [_UNKNOWN_LOCATION]

    @cached_property
    def _suppressing_statements(self) -> list[SourceLocation]:
        """The locations of the statements that have an `@allow` in scope."""
        statements = [x.location for x in self.program.bindings] + [
            x.location for x in self.program.outputs if x.location
        ]
        return list(dict.fromkeys(x for x in statements if x.allowed_codes))

    def _is_suppressed(self, source_location: SourceLocation, code: str) -> bool:
        """Returns whether an `@allow` suppresses `code` at `source_location`.

        Users cannot edit the library, so a finding inside it is suppressed at the statement that calls it.
        """
        depth = _get_user_call_depth(source_location)
        if code in source_location.allowed_codes or depth == len(source_location.call_stack):
            return code in source_location.allowed_codes
        call, call_stack = source_location.call_stack[depth][1], source_location.call_stack[:depth]
        return any(
            code in x.allowed_codes and x.call_stack == call_stack and x.span.encloses(call)
            for x in self._suppressing_statements
        )

    def _locate_occurrence(self, finding: Finding, source_location: SourceLocation) -> FindingLocation:
        """Returns the occurrence of `finding` at `source_location`, with its final message and call stack."""
        spans = [*(span for _, span in source_location.call_stack), source_location.span]
        reported_depth = _get_user_call_depth(source_location) - (
            finding.report_at_call and _get_user_call_depth(source_location) == len(source_location.call_stack) > 0
        )
        callers = [
            (span, f"in this call of `{name}`") for name, span in reversed(source_location.call_stack[:reported_depth])
        ]
        inner = (
            [(source_location.span, "the operation at fault")]
            if reported_depth < len(source_location.call_stack)
            else []
        )
        callee = source_location.call_stack[-1][0] if source_location.call_stack else self.program.name
        message = finding.message.replace("{callee}", callee)
        return FindingLocation(
            spans[reported_depth],
            message,
            (*inner, *callers[:_MAX_CALLS]),
            self._is_suppressed(source_location, finding.code),
        )

    def locate_finding(self, finding: Finding) -> list[FindingLocation]:
        """Returns every occurrence of `finding` in the source, each marked as suppressed or not."""
        locations = [
            self._locate_occurrence(finding, source_location)
            for source_location in self._find_source_locations(finding)
        ]
        if finding.suppressible_at_outputs and all(
            self._is_suppressed(source_location, finding.code)
            for source_location, _ in self._find_reachable_roots(finding.value)
        ):
            return [replace(location, is_suppressed=True) for location in locations]
        return locations

    def build_diagnostic(self, finding: Finding, location: FindingLocation, counterexample: str | None) -> Diagnostic:
        """Returns the diagnostic for `finding` at `location`.

        Its related spans include the cause and the first affected output.
        """
        notes = [("counterexample", counterexample)] if counterexample else []
        related = list(location.related)
        if finding.cause:
            source, label = finding.cause
            spans = [x.span for x in self.locate_finding(replace(finding, value=source, locations=()))]
            related += [(span, label) for span in spans[:1] if span != location.span]
        for source_location, name in (
            self._find_reachable_roots(finding.value)[:1] if finding.severity == "error" else ()
        ):
            if source_location is not _UNKNOWN_LOCATION and not source_location.span.encloses(location.span):
                related.append((source_location.span, f"it reaches {name}"))
        return Diagnostic(
            finding.code,
            location.message,
            location.span,
            finding.label,
            (*notes, ("help", finding.help)),
            tuple(related),
            finding.severity,
        )

    @cached_property
    def _roots(self) -> list[tuple[Value, SourceLocation, str]]:
        """The (value, location, description) of each output and each buffer update."""
        outputs = [(port.value, port.location, f"output `{port.name}`") for port in self.program.outputs]
        buffers = [(p.update, p.location, f"buffer `{p.key}`") for p in self.program.parameters if p.update]
        return [
            (value, source_location or _UNKNOWN_LOCATION, name) for value, source_location, name in (*outputs, *buffers)
        ]

    @cached_property
    def _reachable_root_masks(self) -> Counter[Value]:
        """For each value, a bit mask in which bit i is set if `_roots[i]` depends on it."""
        masks: Counter[Value] = Counter()
        for i, (root, _, _) in enumerate(self._roots):
            masks[root] |= 1 << i
        for y in reversed(self.program.instructions):
            for x in y.args:
                masks[x] |= masks[y]
        return masks

    def _find_reachable_roots(self, value: Value) -> list[tuple[SourceLocation, str]]:
        """Returns the location and description of each output and buffer that depends on `value`."""
        return [
            (source_location, name)
            for i, (_, source_location, name) in enumerate(self._roots)
            if self._reachable_root_masks[value] >> i & 1
        ]
