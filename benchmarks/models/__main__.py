"""Times training steps (zero_grad, forward, loss, backward, fused Adam) of whole models in mpcompile and PyG.

A time is the median over blocks of consecutive steps, with TF32 off. Errors are relative to the first step of PyG eager
in float32, without dropout. First-step times include compilation, next to the other jobs and with the disk caches as
they are. Results are merged by implementation into those of earlier runs.

reduce-overhead records a CUDA graph for each distinct shape, which a shuffled loader would defeat. Here it warms up on
all batches before it is timed on them, which favours PyG.

MPCOMPILE_DATA names the directory that holds github.npz, wn18rr.npz and qm9_subset.npz.
"""

import argparse
import os
import sys
import time
from pathlib import Path

import torch

from benchmarks.models import report
from benchmarks.models.batches import SCALES
from benchmarks.models.cases import BASELINES, CASES, IMPLEMENTATIONS, PRECISIONS
from benchmarks.models.measure import Task
from benchmarks.models.scheduler import Record, Scheduler


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.models", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", default=list(CASES), help=f"default: {' '.join(CASES)}")
    parser.add_argument("--device", default="cpu", help="cpu (default), cuda or cuda:N")
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, help="default: float32; with --report, all")
    parser.add_argument("--implementations", nargs="+", choices=IMPLEMENTATIONS, default=[*BASELINES, "mpcompile"])
    parser.add_argument("--scale", choices=SCALES, help="the size of the data; default: that of the device")
    parser.add_argument("--jobs", type=int, default=1, help="the number of workers that compile at once")
    parser.add_argument("--compile-timeout", type=float, default=600, help="seconds for a worker to become ready")
    parser.add_argument("--budget", type=float, help="timed seconds per implementation; default: 0.15, or 2 on the CPU")
    parser.add_argument("--results", type=Path, help="the result directory; default: build/models/SCALE")
    parser.add_argument("--report", action="store_true", help="print the stored results without measuring")
    options = parser.parse_args()
    device_type = options.device.partition(":")[0]
    if unknown_cases := [name for name in options.cases if name not in CASES]:
        parser.error(f"unknown CASE {', '.join(unknown_cases)}; choose from {', '.join(CASES)}")
    if device_type not in ("cpu", "cuda"):
        parser.error(f"--device must be cpu, cuda or cuda:N, not {options.device}")
    if options.jobs < 1 or (options.budget is not None and options.budget <= 0):
        parser.error("--jobs and --budget must be positive")
    if not options.report and device_type == "cuda" and not torch.cuda.is_available():
        parser.error(f"--device {options.device} needs a CUDA device, and none is available")
    if not options.report and "MPCOMPILE_DATA" not in os.environ:
        parser.error("set MPCOMPILE_DATA to the directory that holds github.npz, wn18rr.npz and qm9_subset.npz")
    default_scale, default_budget = ("gpu", 0.15) if device_type == "cuda" else ("cpu", 2.0)
    options.scale, options.budget = options.scale or default_scale, options.budget or default_budget
    options.precision = options.precision or (list(PRECISIONS) if options.report else ["float32"])
    options.results = options.results or Path("build/models", options.scale)
    return options


def measure_cases(options: argparse.Namespace) -> None:
    start = time.perf_counter()

    def save_record(task: Task, record: Record) -> None:
        report.merge_records(options.results, task.case, task.precision, {task.implementation: record})
        outcome = record.get("failed") or f"{report.format_time(record)} ms"
        elapsed = time.perf_counter() - start
        print(f"[{elapsed:.0f} s] {task.case} {task.precision} {task.implementation}: {outcome}", file=sys.stderr)

    groups = [
        [
            Task(case, precision, implementation, options.device, options.scale)
            for implementation in IMPLEMENTATIONS
            if implementation in options.implementations
            and CASES[case].supports_implementation(implementation, options.device)
        ]
        for precision in options.precision
        for case in options.cases
    ]
    options.results.mkdir(parents=True, exist_ok=True)
    Scheduler(options.jobs, options.compile_timeout, options.budget, save_record).run_groups(list(filter(None, groups)))


def main() -> None:
    options = parse_options()
    if not options.report:
        measure_cases(options)
    reports = (report.format_report(options.results, options.cases, precision) for precision in options.precision)
    print("\n\n".join(filter(None, reports)) or f"{options.results} holds no results.")


if __name__ == "__main__":
    main()
