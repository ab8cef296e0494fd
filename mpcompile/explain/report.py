"""Builds the report of `mpcompile explain` as JSON-compatible data."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from mpcompile.analysis import AnalysisResult
from mpcompile.analysis.multiplicity import CHANGES, UNKNOWN, Aggregation, analyze_aggregations
from mpcompile.analysis.receptive import receptive_field
from mpcompile.analysis.source_locations import get_call_path, get_segment_index, get_source_text
from mpcompile.analysis.weisfeiler_leman import check_1wl_bound
from mpcompile.diagnostics import Span
from mpcompile.explain.cost_report import build_cost_report, describe_segments
from mpcompile.explain.diagram import is_outside_prelude, make_type_formatter
from mpcompile.ir import Program, SourceLocation

Record = dict[str, Any]


def _serialize_span(span: Span) -> Record:
    return {"file": span.file, "line": span.line, "column": span.column}


def _serialize_location(site: SourceLocation) -> Record:
    """Returns the call path, file, line and column of `site`."""
    return {"path": ".".join(get_call_path(site)), **_serialize_span(site.span)}


def _remove_duplicates(records: Iterator[Record]) -> list[Record]:
    """Returns the distinct `records` in order. The iterations of an unrolled loop produce identical ones."""
    return list({repr(record): record for record in records}.values())


def _list_values(program: Program) -> Iterator[Record]:
    """Yields the name, statement, type and location of each binding of `program` outside the prelude."""
    format_binding_type = make_type_formatter(program)
    for x in filter(is_outside_prelude, program.bindings):
        yield {
            "name": x.name,
            "statement": x.statement,
            "type": format_binding_type(x),
            **_serialize_location(x.location),
        }


def _list_set_functions(program: Program) -> Iterator[Record]:
    """Yields the source text, segments and location of each set function call in `program`."""
    for y in program.instructions:
        if index := get_segment_index(y):
            for site in program.locations.get(y, ()):
                yield {
                    "call": get_source_text(site.span),
                    "over": describe_segments(index),
                    **_serialize_location(site),
                }


def _serialize_aggregation(aggregation: Aggregation) -> Record:
    """Returns the record of `aggregation`: its source, and how its result changes if every row is repeated k times.

    `power` is the exponent of k that scales the result, and `keeps_multiplicity` is whether the result changes. A
    readout also has `grows_with_graph`, which is whether `power` is positive. Each is None if it is undetermined.
    """
    effect = aggregation.effect
    power = None if effect in (CHANGES, UNKNOWN) else effect
    record = {
        "name": aggregation.binding.name,
        "statement": aggregation.binding.statement,
        "source": get_source_text(aggregation.binding.location.span),
        "keeps_multiplicity": None if effect is UNKNOWN else effect != 0,
        "power": power,
    }
    if aggregation.binding.value.row_domain.category == "graphs":
        record["grows_with_graph"] = power > 0 if isinstance(power, int | float) else None
    return record | _serialize_location(aggregation.binding.location)


def _serialize_receptive_field(program: Program, training: bool) -> Record:
    field = receptive_field(program, training)
    return {"hops": field.hops, **asdict(field), "steps": [step._asdict() for step in field.steps]}


def build_report(program: Program, analysis: AnalysisResult) -> Record:
    """Returns the data that `mpcompile explain --format json` prints for `program` and its `analysis`."""
    bound = check_1wl_bound(program, analysis)
    return {
        "model": program.name,
        "proved": [asdict(claim) for claim in analysis.proved],
        "waived": [
            {"code": x.code, "message": x.message, **_serialize_span(x.span)} for x in analysis.suppressed_errors
        ],
        "values": _remove_duplicates(_list_values(program)),
        "set_functions": _remove_duplicates(_list_set_functions(program)),
        "aggregations": _remove_duplicates(map(_serialize_aggregation, analyze_aggregations(program))),
        "receptive_field": {
            "evaluation": _serialize_receptive_field(program, False),
            "training": _serialize_receptive_field(program, True),
        },
        "bounded_by_1wl": asdict(bound),
        "parameters": {
            "trainable": sum(p.value.row_numel for p in program.parameters if p.trainable),
            "buffers": sum(p.value.row_numel for p in program.parameters if not p.trainable),
        },
        **asdict(build_cost_report(program)),
    }
