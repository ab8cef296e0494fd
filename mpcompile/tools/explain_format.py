"""Formats the report of `mpcompile explain` as text."""

import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

from mpcompile.tools.colour import format_heading
from mpcompile.tools.commands.lint import format_count

Record = dict[str, Any]


def _format_power(base: str, power: float) -> str:
    return base if power == 1 else f"{base} ** {power:g}"


def format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Returns one line for each of `rows`, with left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _format_table_by_call(records: Sequence[Record], get_cells: Callable[[Record], Sequence[str]]) -> list[str]:
    """Returns a table with the row `get_cells(record)` for each of `records`.

    If any record is inside a layer call, a first column shows the call path at the start of each group of rows.
    """
    rows = []
    for path, group in groupby(records, lambda x: x["path"]):
        rows += [["" if i else path or "-", *get_cells(x)] for i, x in enumerate(group)]
    return format_table(rows if any(x["path"] for x in records) else [row[1:] for row in rows])


def _format_symmetry(report: Record) -> Iterator[str]:
    """Yields a line for each proved property and each suppressed diagnostic in `report`."""
    yield from (f"proved: {claim['statement']}" for claim in report["proved"])
    yield from (f"waived: {x['code']} at {x['file']}:{x['line']}: {x['message']}" for x in report["waived"])
    if not report["proved"]:
        yield "nothing is proved, because the proofs rest on each other and an error is waived"


def _format_multiplicity(aggregation: Record) -> str:
    """Returns whether and how the result of `aggregation` changes when every message is repeated k times."""
    if not aggregation["keeps_multiplicity"]:
        return "not known" if aggregation["keeps_multiplicity"] is None else "no"
    return "yes" if aggregation["power"] is None else f"yes, by a factor {_format_power('k', aggregation['power'])}"


def _format_growth(aggregation: Record) -> str:
    """Returns whether and how the result of the readout `aggregation` grows with the graph's size."""
    if aggregation["power"] is None:
        return (
            "it changes with size; whether it grows is not known" if aggregation["keeps_multiplicity"] else "not known"
        )
    if aggregation["power"] == 0:
        return "no"
    return (
        f"{'yes,' if aggregation['power'] > 0 else 'no, it shrinks'} as {_format_power('size', aggregation['power'])}"
    )


def _format_receptive_field(field: Record) -> str:
    directions = [f"{'incoming' if x['incoming'] else 'reversed'} `{x['edges']}`" for x in field["steps"]]
    local = format_count(field["local_hops"], "hop") + (f" along {' and '.join(directions)}" if directions else "")
    if field["reasons"]:
        return f"unbounded: {'; '.join(field['reasons'])}" + f" (apart from that, {local})" * bool(directions)
    if field["feature_hops"] < field["hops"]:
        return (
            f"{local}; node inputs come from {format_count(field['feature_hops'], 'hop')}, and only edges from beyond"
        )
    return local


def _format_receptive_fields(report: Record) -> list[str]:
    """Returns one line for the receptive field, or one for each mode if training and evaluation differ."""
    texts = {mode: _format_receptive_field(field) for mode, field in report["receptive_field"].items()}
    return [texts["evaluation"]] if len(set(texts.values())) == 1 else [f"in {mode}: {x}" for mode, x in texts.items()]


def _format_cost(report: Record) -> list[str]:
    rows = [[f"per {x['per']}", f"{x['written']:,}", f"{x['compiled']:,}"] for x in report["operations"]]
    uncounted = [f"not counted: {', '.join(report['uncounted'])}"] * bool(report["uncounted"])
    return [*format_table([["operations", "as written", "compiled"], *rows]), *uncounted]


def _format_fusion(fusion: Record) -> Iterator[str]:
    yield f"{format_count(fusion['kernels'], 'kernel')} and {format_count(fusion['library_calls'], 'library call')}"
    for x in fusion["sweeps"]:
        reductions = ", ".join(x["reductions"]) or "no reduction"
        yield f"{format_count(x['count'], 'sweep')} over {x['over']}: {reductions}"
    if fusion["dense_attentions"]:
        yield f"{format_count(fusion['dense_attentions'], 'attention')} over pairs, run without listing the pairs"
    width = fusion["widest_stored_per_edge"]
    yield (
        f"the widest value stored per edge has {format_count(width, 'number')}"
        if width
        else "no call stores a value per edge"
    )


def format_report(report: Record) -> str:
    """Returns the result of `build_report` as text, with a heading for each non-empty section."""
    bound, counts = report["bounded_by_1wl"], report["parameters"]
    readouts = [x for x in report["aggregations"] if "grows_with_graph" in x]
    local = [x for x in report["aggregations"] if x not in readouts]
    sections = {
        "Symmetry": list(_format_symmetry(report)),
        "Values": _format_table_by_call(report["values"], lambda x: [x["statement"], x["name"], x["type"]]),
        "What set functions range over": _format_table_by_call(
            report["set_functions"], lambda x: [x["call"], x["over"]]
        ),
        "Receptive field": _format_receptive_fields(report),
        "Keeps multiplicity (every message repeated k times)": _format_table_by_call(
            local, lambda x: [x["source"], _format_multiplicity(x)]
        ),
        "Grows with graph size": _format_table_by_call(readouts, lambda x: [x["source"], _format_growth(x)]),
        "Bounded by 1-WL": [f"{ {True: 'yes', False: 'no', None: 'not known'}[bound['holds']] }: {bound['reason']}"],
        "Parameters": [
            f"{counts['trainable']:,}" + f", and {counts['buffers']:,} in buffers" * bool(counts["buffers"])
        ],
        "Cost of a forward pass in evaluation": _format_cost(report),
        "Hoisted": report["hoisted"] or ["nothing"],
        "Fused (in evaluation, on a large graph)": list(_format_fusion(report["fusion"])),
    }
    blocks = ("\n  ".join([format_heading(title, sys.stdout), *lines]) for title, lines in sections.items() if lines)
    return "\n\n".join([format_heading(report["model"], sys.stdout), *blocks])
