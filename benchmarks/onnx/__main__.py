"""Usage: python -m benchmarks.onnx [CASE...]. A CASE is a model, a graph, both as in GATv2/github, large or small."""

import argparse
import json
import multiprocessing
import resource
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.onnx import exports, measure, on_device, report
from benchmarks.speed.cases import CASES, Case

MEMORY_LIMIT = 12 * 2**30
STAGES = ("export", "time", "report")
_FORK = multiprocessing.get_context("fork")


def _run_in_subprocess(function: Callable[..., Any], *args: Any) -> Any:
    """Returns `function(*args)`, computed in a new process that is limited to `MEMORY_LIMIT` bytes.

    The limit turns memory exhaustion into an exception, and no allocator state carries over between measurements.
    """
    with ProcessPoolExecutor(
        1, _FORK, resource.setrlimit, (resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    ) as pool:
        return pool.submit(function, *args).result()


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--results", type=Path, default=Path("build/onnx"), help="the file and result directory")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES, help="by default all")
    parser.add_argument("--target", choices=("cpu", "gpu"), default="cpu", help="gpu has only the large cases")
    parser.add_argument("--device", choices=on_device.PROVIDERS, default="cuda", help="where the target gpu runs")
    parser.add_argument("--jobs", type=int, default=1, help="how many files to export at once")
    parser.add_argument("--ours", action="store_true", help="keep PyG's times from the last run")
    return parser.parse_args()


def _select_cases(options: argparse.Namespace) -> list[Case]:
    def is_named(case: Case) -> bool:
        names = {case.key, case.name, case.graph, "large" if case.is_large else "small"}
        return not options.cases or not names.isdisjoint(options.cases)

    return [case for case in CASES.values() if is_named(case) and (case.is_large or options.target == "cpu")]


def _get_case_directory(case: Case, options: argparse.Namespace) -> Path:
    return Path(options.results, f"{case.name}.{case.graph}")


def _export_cases(cases: Sequence[Case], options: argparse.Namespace) -> None:
    with ProcessPoolExecutor(options.jobs, _FORK) as pool:
        jobs = [
            pool.submit(exports.export_file, case.key, name, _get_case_directory(case, options))
            for case in cases
            for name in [
                *exports.list_implementations(case, options.target),
                *[exports.EXPECTED_FILE] * (options.target == "cpu"),
            ]
        ]
        for job in as_completed(jobs):
            job.result()


def _time_case(case: Case, path: Path, options: argparse.Namespace) -> None:
    """Times each exported file of `case` and merges the results into the JSON file at `path`.

    On a small graph, the files that gave correct outputs are then timed again in interleaved rounds.
    """
    result = json.loads(path.read_text()) if path.exists() else {}
    if options.target == "gpu":
        timer: Callable[[Path], Any] = on_device.DeviceBenchmark(case, options.device).measure_file
    else:
        timer = partial(_run_in_subprocess, measure.measure_on_cpu, case.key)
    for name in exports.list_implementations(case, options.target):
        if not (options.ours and name in exports.BASELINES):
            result[name] = timer(path.with_name(f"{name}.onnx"))
            print(case.key, name, json.dumps(result[name]), file=sys.stderr, flush=True)
    if not case.is_large:
        valid_files = [path.with_name(f"{name}.onnx") for name, run in result.items() if "seconds" in run]
        for file, seconds in zip(
            valid_files, _run_in_subprocess(measure.time_interleaved, case.key, valid_files), strict=True
        ):
            result[file.stem]["seconds"] = seconds
    path.write_text(json.dumps(result, indent=1))


def main() -> None:
    options = _parse_options()
    paths = {case: _get_case_directory(case, options) / f"{options.target}.json" for case in _select_cases(options)}
    torch.set_num_threads(1)  # A forked process cannot use a pool that its parent has started.
    if "export" in options.stages:
        _export_cases(list(paths), options)
    if "time" in options.stages:
        for case, path in paths.items():
            _time_case(case, path, options)
    if "report" in options.stages:
        results = {case.key: json.loads(path.read_text()) for case, path in paths.items() if path.exists()}
        print(report.format_gpu_report(results) if options.target == "gpu" else report.format_cpu_report(results))


if __name__ == "__main__":
    main()
