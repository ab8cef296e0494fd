"""Formats the ONNX benchmark's results as Markdown tables."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from benchmarks.onnx.exports import BASELINES, MPCOMPILE, MPCOMPILE_FIXED, MPCOMPILE_GPU, MPCOMPILE_HALF
from benchmarks.speed.cases import CASES

Result = Mapping[str, Mapping[str, Any]]
"""The measurements of one case, keyed by implementation."""
Columns = Mapping[str, Callable[[Result], str]]


def _format_milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def _make_time_column(name: str) -> Callable[[Result], str]:
    """Returns a function that formats the time, or the failure, of the implementation `name` in a result."""

    def format_time(result: Result) -> str:
        entry = result.get(name, {})
        return _format_milliseconds(entry["seconds"]) if "seconds" in entry else str(entry.get("failed", ""))

    return format_time


def _get_minimum(result: Result, names: Sequence[str], field: str) -> float | None:
    """Returns the minimum of `field` over the implementations `names`, or None if none of them has it."""
    return min((result[name][field] for name in names if field in result.get(name, {})), default=None)


def _compute_speedup(result: Result, implementation: str, field: str = "seconds") -> float | None:
    """Returns the time of PyG's fastest correct export divided by the `field` of `implementation`, if both exist."""
    baseline_seconds, seconds = (
        _get_minimum(result, BASELINES, "seconds"),
        _get_minimum(result, [implementation], field),
    )
    return baseline_seconds / seconds if baseline_seconds and seconds else None


def _make_memory_column(*names: str) -> Callable[[Result], str]:
    """Returns a function that formats the lowest peak memory of the implementations `names` in a result, in MB."""
    return lambda result: f"{peak / 1e6:,.0f}" if (peak := _get_minimum(result, names, "memory")) else ""


def _format_host_operators(result: Result) -> str:
    return ", ".join(f"{n} {op}" for op, n in result.get(MPCOMPILE_GPU, {}).get("host", {}).items())


_LARGE_GRAPH_COLUMNS: Columns = {
    "fixed graph": _make_time_column(MPCOMPILE_FIXED),
    "MB, PyG": _make_memory_column(*BASELINES),
    "MB, ours": _make_memory_column(MPCOMPILE),
}
_SMALL_GRAPH_COLUMNS: Columns = {
    "fixed graph": _make_time_column(MPCOMPILE_FIXED),
    "products": lambda result: _format_milliseconds(x) if (x := _get_minimum(result, [MPCOMPILE], "products")) else "",
    "limit": lambda result: f"{x:.1f}" if (x := _compute_speedup(result, MPCOMPILE, "products")) else "",
}


def _format_table(title: str, results: Mapping[str, Result], implementation: str, extra_columns: Columns) -> list[str]:
    columns = {
        **dict(
            zip(
                ("TorchScript", "dynamo", "mpcompile"),
                map(_make_time_column, (*BASELINES, implementation)),
                strict=True,
            )
        ),
        "speed-up": lambda result: f"{speedup:.2f}" if (speedup := _compute_speedup(result, implementation)) else "",
        **extra_columns,
    }
    rows = [["case", *columns], ["---", *["---:"] * len(columns)]]
    rows += [[key, *(format_column(result) for format_column in columns.values())] for key, result in results.items()]
    lines = [f"### {title}, in ms", "", *(f"| {' | '.join(row)} |" for row in rows), ""]
    if speedups := {
        key: speedup for key, result in results.items() if (speedup := _compute_speedup(result, implementation))
    }:
        worst, mean = min(speedups, key=speedups.__getitem__), statistics.geometric_mean(speedups.values())
        lines += [f"Geometric mean of {len(speedups)} cases: {mean:.2f}. Worst: {speedups[worst]:.2f} ({worst}).", ""]
    return lines


def format_cpu_report(results: Mapping[str, Result]) -> str:
    lines: list[str] = []
    for title, large, extra_columns in (
        ("Large graphs", True, _LARGE_GRAPH_COLUMNS),
        ("Small graphs", False, _SMALL_GRAPH_COLUMNS),
    ):
        if part := {key: result for key, result in results.items() if CASES[key].is_large == large}:
            lines += _format_table(title, part, MPCOMPILE, extra_columns)
    return "\n".join(lines)


def format_gpu_report(results: Mapping[str, Result]) -> str:
    return "\n".join(
        _format_table(
            "CUDA provider",
            results,
            MPCOMPILE_GPU,
            {"float16": _make_time_column(MPCOMPILE_HALF), "off the device": _format_host_operators},
        )
    )
