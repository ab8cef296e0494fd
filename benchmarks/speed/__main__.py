"""Usage: python -m benchmarks.speed [CASE...]. A CASE is a model, a graph or both, as in GATv2/github."""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.speed import report
from benchmarks.speed.cases import CASES
from benchmarks.speed.measure import measure_case


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--results", type=Path, default=Path("build/speed"), help="the result directory")
    parser.add_argument("--report", action="store_true", help="print the stored results without measuring")
    parser.add_argument("--chart", type=Path, help="also draw the ratios into this file")
    parser.add_argument("--kernels", action="store_true", help="list each kernel with its roofline instead")
    options = parser.parse_args()
    keys = [key for key in CASES if not options.cases or {key, *key.split("/")} & set(options.cases)]
    paths = {key: options.results / f"{key.replace('/', '.')}.json" for key in keys}
    options.results.mkdir(parents=True, exist_ok=True)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([measure_case.__module__, "torch._inductor.compile_fx"])
    for key in [] if options.report else keys:
        with ProcessPoolExecutor(1, context) as pool:
            paths[key].write_text(json.dumps(pool.submit(measure_case, key).result(), indent=1))
    results = {key: json.loads(path.read_text()) for key, path in paths.items() if path.exists()}
    print(report.format_kernel_table(results) if options.kernels else report.format_tables(results))
    if options.chart:
        report.draw_chart(results, options.chart)


if __name__ == "__main__":
    main()
