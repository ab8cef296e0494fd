"""Formats the CPU benchmark's results as Markdown tables and a chart."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib import pyplot

from benchmarks.speed.cases import CASES
from benchmarks.speed.measure import (
    KERNELS,
    MPCOMPILE,
    MPCOMPILE_PLAIN,
    MPCOMPILE_SOURCE,
    MPCOMPILE_TORCH,
    TASKS,
    TOLERANCE,
)

Entries = dict[str, Any]
"""The results of one case and one task, keyed by implementation."""
Results = dict[str, dict[str, Entries]]
MODES = ("eager", "compile", "csr")


def _get_plain_variant(entries: Entries, mode: str) -> str:
    """Returns the name of the entry in which PyG's `mode` receives a plain `edge_index`."""
    return f"{mode}, plain" if f"{mode}, plain" in entries else mode


def _is_timed(entry: dict[str, Any]) -> bool:
    """Returns whether `entry` has a time and an error within `TOLERANCE`."""
    return "seconds" in entry and entry["error"] <= TOLERANCE


def find_fastest(entries: Entries, names: Iterable[str]) -> str | None:
    """Returns the fastest implementation among `names` that gave a correct result, or None."""
    timed = [name for name in names if _is_timed(entries.get(name, {}))]
    return min(timed, key=lambda name: entries[name]["seconds"], default=None)


def _compute_speedup(entries: Entries, implementation: str, baselines: Iterable[str]) -> float | None:
    """Returns the time of the fastest of `baselines` divided by that of `implementation`, if both are valid."""
    baseline = find_fastest(entries, baselines)
    return (
        entries[baseline]["seconds"] / entries[implementation]["seconds"]
        if baseline and _is_timed(entries[implementation])
        else None
    )


SPEEDUPS: dict[str, Callable[[Entries], float | None]] = {
    "kernels": lambda e: _compute_speedup(e, MPCOMPILE, MODES),
    "plain": lambda e: _compute_speedup(
        e, MPCOMPILE_PLAIN if MPCOMPILE_PLAIN in e else MPCOMPILE, [_get_plain_variant(e, mode) for mode in MODES[:2]]
    ),
    "torch": lambda e: _compute_speedup(e, MPCOMPILE_TORCH, [_get_plain_variant(e, "eager")]),
    "source": lambda e: _compute_speedup(e, MPCOMPILE_SOURCE, [_get_plain_variant(e, "eager")]),
}


def format_speedup(ratio: float | None) -> str:
    return "–" if ratio is None else f"{ratio:.2f}x" if ratio < 2 else f"{ratio:.1f}x"


def format_milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(
        f"| {' | '.join(row_cells)} |" for row_cells in (header, ["---", *["---:"] * (len(header) - 1)], *rows)
    )


def _format_summary(results: Results) -> str:
    def format_row(title: str, ratio: str, large: bool | None) -> list[str]:
        cells = []
        for task in TASKS:
            speedups = {
                key: SPEEDUPS[ratio](x[task]) for key, x in results.items() if large in (None, CASES[key].is_large)
            }
            measured = {key: x for key, x in speedups.items() if x}
            worst = min(measured, key=measured.__getitem__, default=None)
            cells.append(
                f"{format_speedup(statistics.geometric_mean(measured.values()))} ({format_speedup(measured[worst])})"
                if worst
                else "–"
            )
        return [title, *cells]

    return format_table(
        ["geometric mean (worst case)", *TASKS],
        [
            format_row("large graphs, against PyG's fastest mode", "kernels", True),
            format_row("small graphs and molecules, against PyG's fastest mode", "kernels", False),
            format_row("plain `edge_index` at every call, on both sides", "plain", None),
            format_row('`backend="torch"`, against PyG eager', "torch", None),
            format_row("standalone source, against PyG eager", "source", None),
        ],
    )


def _format_case_table(results: Results, task: str) -> str:
    def format_row(key: str, entries: Entries) -> list[str]:
        baseline, entry, eager = find_fastest(entries, MODES), entries[MPCOMPILE], entries["eager"]
        kernels = entries[KERNELS]
        return [
            f"{key}, {CASES[key].width}",
            format_milliseconds(entry["seconds"]),
            f"{format_milliseconds(entries[baseline]['seconds'])} {baseline}" if baseline else eager.get("failed", "–"),
            *(format_speedup(ratio(entries)) for ratio in SPEEDUPS.values()),
            " / ".join(f"{x['memory'] / 2**20:,.0f}" if "memory" in x else "–" for x in (entry, eager)),
            f"{entry['first']:.2f}",
            f"{sum(x['seconds'] for x in kernels) / sum(x['floor'] for x in kernels):.1f}",
        ]

    header = ["case, width", "ms", "PyG's best, ms", *SPEEDUPS, "MB: ours / eager", "first call, s", "time / roofline"]
    return format_table(header, (format_row(key, result[task]) for key, result in results.items()))


def format_failures(results: Results) -> str:
    """Returns a Markdown list of the implementations that failed or gave incorrect results, grouped by cause."""
    by_cause: dict[str, list[str]] = {}
    for key, result in results.items():
        for task in TASKS:
            for name, entry in result.get(task, {}).items():
                if name != KERNELS and not _is_timed(entry):
                    cause = entry.get("failed") or f"differs from the first implementation by {entry['error']:.1e}"
                    by_cause.setdefault(cause, []).append(f"{key} ({name}, {task})")
    return "\n".join(f"- Left out, {cause}: {', '.join(labels)}." for cause, labels in by_cause.items())


def format_kernel_table(results: Results) -> str:
    rows = (
        [key, task, x["title"], format_milliseconds(x["seconds"]), format_milliseconds(x["floor"])]
        for key, result in results.items()
        for task in TASKS
        for x in result[task][KERNELS]
    )
    return format_table(["case", "task", "kernel", "ms", "roofline, ms"], rows)


def format_tables(results: Results) -> str:
    parts = [
        _format_summary(results),
        *(f"### {task.capitalize()}\n\n{_format_case_table(results, task)}" for task in TASKS),
    ]
    return "\n\n".join(filter(None, [*parts, format_failures(results)]))


def draw_chart(results: Results, path: Path) -> None:
    """Saves a bar chart of each case's speedups to `path`."""
    figure, panels = pyplot.subplots(1, 2, figsize=(11, 7), sharex=True, layout="constrained")
    for panel, large in zip(panels, (True, False), strict=True):
        keys = [key for key in results if CASES[key].is_large is large]
        for offset, task in zip((-0.2, 0.2), TASKS, strict=True):
            ratios = {i + offset: SPEEDUPS["kernels"](results[key][task]) for i, key in enumerate(keys)}
            measured = {y: ratio for y, ratio in ratios.items() if ratio}
            bars = panel.barh(list(measured), list(measured.values()), 0.4, label=task, log=True)
            panel.bar_label(bars, [format_speedup(ratio) for ratio in measured.values()], padding=2, fontsize=7)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title="Large graphs" if large else "Small graphs and molecules", xlabel="times PyG's fastest mode")
        panel.set_xticks([1, 2, 5, 10, 20, 50], ["1x", "2x", "5x", "10x", "20x", "50x"])
        panel.set_yticks(range(len(keys)), keys)
        panel.set_xlim(0.7, 90)
        panel.invert_yaxis()
    panels[1].legend()
    figure.savefig(path, dpi=90)
