"""Formats the GPU benchmark's results as Markdown tables."""

import statistics
from collections.abc import Iterator

from benchmarks.gpu.cases import CASES
from benchmarks.speed.measure import KERNELS, MPCOMPILE, MPCOMPILE_PLAIN, TASKS
from benchmarks.speed.report import (
    MODES,
    SPEEDUPS,
    Entries,
    Results,
    find_fastest,
    format_failures,
    format_milliseconds,
    format_speedup,
    format_table,
)


def _format_summary_rows(results: Results) -> Iterator[list[str]]:
    """Yields the geometric mean and the worst speedup of each task, for the large and then the small graphs."""
    for title, large in (("large graphs", True), ("Cora and molecules", False)):
        case_results = [x for key, x in results.items() if CASES[key].is_large is large]
        ratios = [
            list(filter(None, (SPEEDUPS["kernels"](x[task]) for x in case_results if task in x))) for task in TASKS
        ]
        yield [
            title,
            *(
                f"{format_speedup(statistics.geometric_mean(x))} ({format_speedup(min(x))})" if x else "–"
                for x in ratios
            ),
        ]


def _format_task_columns(entries: Entries | None) -> list[str]:
    """Returns mpcompile's time, the fastest baseline's time, the speedup, and the time with a plain `edge_index`."""
    if not entries:
        return ["–"] * 4
    baseline, entry = find_fastest(entries, MODES), entries[MPCOMPILE]
    return [
        format_milliseconds(entry["seconds"]) if "seconds" in entry else entry["failed"],
        f"{format_milliseconds(entries[baseline]['seconds'])} {baseline}" if baseline else "–",
        format_speedup(SPEEDUPS["kernels"](entries)),
        format_milliseconds(plain["seconds"]) if "seconds" in (plain := entries.get(MPCOMPILE_PLAIN, entry)) else "–",
    ]


def _format_memory(entries: Entries | None) -> str:
    sides = (entries[MPCOMPILE], entries["eager"]) if entries else ()
    return " / ".join(f"{x['memory'] / 2**20:,.0f}" if "memory" in x else "–" for x in sides)


def format_tables(results: Results) -> str:
    header = ["case, width", *(x for task in TASKS for x in (f"{task}, ms", "PyG's best", "ratio", "plain, ms"))]
    rows = (
        [
            f"{key}, {CASES[key].width}",
            *(y for task in TASKS for y in _format_task_columns(x.get(task))),
            _format_memory(x.get("training")),
        ]
        for key, x in results.items()
    )
    parts = [
        ", ".join(sorted({str(x["card"]) for x in results.values()})),
        format_table(["geometric mean (worst case)", *TASKS], _format_summary_rows(results)),
        format_table([*header, "MB: ours / eager"], rows),
        format_failures(results),
    ]
    return "\n\n".join(filter(None, parts))


def format_kernel_table(results: Results, bytes_per_second: float) -> str:
    """Returns a table of each kernel's time and its achieved fraction of the bandwidth `bytes_per_second`."""
    rows = (
        [
            key,
            task,
            x["title"],
            format_milliseconds(x["seconds"]),
            f"{x['bytes'] / x['seconds'] / bytes_per_second:.0%}",
        ]
        for key, result in results.items()
        for task in TASKS
        for x in (result[task][KERNELS] if task in result else ())
    )
    return format_table(["case", "task", "kernel", "ms", f"share of {bytes_per_second / 1e9:,.0f} GB/s"], rows)
