"""Reads and writes the result files, and formats them as Markdown tables."""

import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.models.cases import BASELINES, IMPLEMENTATIONS, LOAD_OPTIONS
from benchmarks.speed.report import format_milliseconds, format_speedup, format_table

Records = dict[str, dict[str, Any]]
"""The results of one case at one precision, by implementation."""


def read_records(directory: Path, case: str, precision: str) -> Records:
    path = directory / f"{case}.{precision}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def merge_records(directory: Path, case: str, precision: str, records: Records) -> None:
    """Stores `records`, and keeps the stored results of other implementations."""
    temporary_path = directory / f"{case}.{precision}.tmp"
    temporary_path.write_text(json.dumps(read_records(directory, case, precision) | records, indent=1))
    temporary_path.replace(temporary_path.with_suffix(".json"))


def compute_speedup(records: Records, implementation: str) -> float | None:
    """Returns the fastest baseline's time divided by that of `implementation`, or None if either is missing."""
    seconds = {name: record["seconds"] for name, record in records.items() if "seconds" in record}
    baseline_seconds = [seconds[name] for name in BASELINES if name in seconds]
    return min(baseline_seconds) / seconds[implementation] if baseline_seconds and implementation in seconds else None


def format_time(record: dict[str, Any]) -> str:
    return format_milliseconds(record["seconds"]) if "seconds" in record else "failed" if record else "–"


def _format_field(record: dict[str, Any], key: str, number_format: str, unit: float = 1) -> str:
    return format(record[key] / unit, number_format) if key in record else "–"


def _format_times(results: dict[str, Records], implementations: Sequence[str]) -> Iterator[str]:
    mpcompile_names = [name for name in implementations if name in LOAD_OPTIONS]
    rows = (
        [
            case,
            *(format_time(records.get(name, {})) for name in implementations),
            *(format_speedup(compute_speedup(records, name)) for name in mpcompile_names),
        ]
        for case, records in results.items()
    )
    yield format_table(
        ["ms per step", *implementations, *(f"fastest baseline / {name}" for name in mpcompile_names)], rows
    )
    for name in mpcompile_names:
        speedups = {case: speedup for case, records in results.items() if (speedup := compute_speedup(records, name))}
        if speedups:
            worst_case = min(speedups, key=speedups.__getitem__)
            mean = statistics.geometric_mean(speedups.values())
            yield (
                f"{name}: geometric mean {format_speedup(mean)} over {len(speedups)} "
                f"of {len(results)} cases, worst {format_speedup(speedups[worst_case])} ({worst_case})."
            )


def _format_details(results: dict[str, Records], implementations: Sequence[str]) -> str:
    columns = {
        "first step, s": ("first_step_seconds", ".1f"),
        "peak MB": ("peak_bytes", ",.0f", 2**20),
        "output error": ("output_error", ".0e"),
        "gradient error": ("gradient_error", ".0e"),
    }
    rows = (
        [
            case,
            *(
                " / ".join(_format_field(records.get(name, {}), *column) for name in implementations)
                for column in columns.values()
            ),
        ]
        for case, records in results.items()
    )
    return format_table([" / ".join(implementations), *columns], rows)


def format_report(directory: Path, cases: Sequence[str], precision: str) -> str:
    """Returns the tables of one precision, or an empty string if it has no results."""
    results = {case: records for case in cases if (records := read_records(directory, case, precision))}
    if not results:
        return ""
    implementations = [name for name in IMPLEMENTATIONS if any(name in records for records in results.values())]
    all_records = {(case, name): record for case, records in results.items() for name, record in records.items()}
    settings = {f"{record['device']}; {record['scale']} scale" for record in all_records.values() if "scale" in record}
    failures = [
        f"- {case}, {name}: {record['failed']}" for (case, name), record in all_records.items() if "failed" in record
    ]
    parts = [
        f"## {precision} ({' and '.join(sorted(settings))})",
        *_format_times(results, implementations),
        _format_details(results, implementations),
        "\n".join(failures),
    ]
    return "\n\n".join(filter(None, parts))
