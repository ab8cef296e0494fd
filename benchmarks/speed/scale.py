"""Measures scaling with graph size, and compile time. Usage: python -m benchmarks.speed.scale"""

import argparse
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

import mpcompile
import mpcompile.api.spec
import mpcompile.backends.llvm
from benchmarks.speed.graphs import generate_heavy_tailed_graph

WIDTH = 64
SPEC = """
from std.conv import GATv2Conv

model Deep(d, layers) {
  input x: node[d]
  for t in range(layers) {
    param conv = GATv2Conv(d, d // 8, heads = 8)
    update x = elu(conv(x))
  }
  output x
}
"""


def measure_training_step(node_count: int, edge_count: int, hub: bool) -> str:
    """Returns a table row with the training step time and peak memory of a 3-layer GATv2.

    With `hub`, every edge goes into node 0.
    """
    index = generate_heavy_tailed_graph(node_count, edge_count)[0].edge_index
    index[1] *= not hub
    model, graph, x = (
        mpcompile.loads(SPEC).Deep(WIDTH, 3),
        mpcompile.Graph(index, node_count),
        torch.randn(node_count, WIDTH),
    )
    times = timeit.repeat(lambda: model(x, graph).backward(x), number=1, repeat=6)
    seconds, peak = statistics.median(times[1:]), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return f"| {node_count:,} | {edge_count:,}{' into one node' * hub} | {seconds:.2f} s | {peak:.1f} GB |"


def measure_first_call(layers: int, cache_directory: str) -> float:
    """Returns the seconds from spec text to first output for a model of `layers` layers, using `cache_directory`."""
    os.environ["MPCOMPILE_CACHE"] = cache_directory
    x, index = torch.randn(100, WIDTH), torch.randint(100, (2, 500))
    start = time.perf_counter()
    with torch.no_grad():
        mpcompile.loads(SPEC).Deep(WIDTH, layers)(x, index)
    return time.perf_counter() - start


def _run_in_subprocess(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["growth", "compile"])
    only = parser.parse_args().only
    if only != "compile":
        print("| nodes | edges | training step | peak memory of the process |\n| ---: | ---: | ---: | ---: |")
        for size in ((100_000, 2_000_000, False), (10**6, 20_000_000, False), (10**6, 10**6, True)):
            print(_run_in_subprocess(measure_training_step, *size), flush=True)
    if only != "growth":
        print("\n| layers | empty cache | warm cache | kernels |\n| ---: | ---: | ---: | ---: |")
        for layers in (3, 50):
            with tempfile.TemporaryDirectory() as cache:
                cold, warm = (_run_in_subprocess(measure_first_call, layers, cache) for _ in range(2))
                print(f"| {layers} | {cold:.2f} s | {warm:.2f} s | {len(os.listdir(cache))} |")


if __name__ == "__main__":
    main()
