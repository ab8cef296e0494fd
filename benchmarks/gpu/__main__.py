"""Usage: python -m benchmarks.gpu [CASE...]. A CASE is a model, a graph or both, as in GATv2/generated-2.4M.

Cases that already have a result are skipped.
"""

import argparse
import functools
import json
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.gpu import bandwidth, report
from benchmarks.gpu.cases import CASES
from benchmarks.gpu.measure import prepare_timer, run_jobs
from benchmarks.speed.measure import TASKS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--device", default="cuda", help="such as cuda:1")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--tf32", action="store_true", help="allow TF32 products, on both sides")
    parser.add_argument("--jobs", type=int, default=4, help="the number of cases that compile at once")
    parser.add_argument("--results", type=Path, default=Path("build/gpu"), help="the result directory")
    parser.add_argument("--report", action="store_true", help="print the stored results without measuring")
    parser.add_argument("--kernels", action="store_true", help="list each kernel with its share of the bandwidth")
    options = parser.parse_args()
    keys = [key for key in CASES if not options.cases or {key, *key.split("/")} & set(options.cases)]
    if not keys:
        parser.error(f"no case is named {' or '.join(options.cases)}")
    if not (options.report or (options.device.startswith("cuda") and torch.cuda.is_available())):
        parser.error("this needs a CUDA device; `python -m benchmarks.speed` measures the CPU")
    result_directory = options.results / ("tf32" if options.tf32 else "float32")
    result_directory.mkdir(parents=True, exist_ok=True)
    paths = {key: result_directory / f"{key.replace('/', '.')}.json" for key in keys}
    missing = [key for key in keys if not (options.report or paths[key].exists())]
    for first in range(0, len(missing), options.jobs):
        cases = {paths[key]: replace(CASES[key], device=options.device) for key in missing[first:][: options.jobs]}
        settings = options.tasks, options.tf32, 1 / (len(cases) + 1)
        run_jobs({path: functools.partial(prepare_timer, case, *settings) for path, case in cases.items()})
    bandwidth_path = result_directory / "bandwidth.json"
    if not (options.report or bandwidth_path.exists()):
        with torch.cuda.device(options.device):
            bandwidth_path.write_text(json.dumps(bandwidth.measure_bandwidth()))
    if results := {key: json.loads(path.read_text()) for key, path in paths.items() if path.exists()}:
        print(
            report.format_kernel_table(results, json.loads(bandwidth_path.read_text()))
            if options.kernels
            else report.format_tables(results)
        )


if __name__ == "__main__":
    main()
