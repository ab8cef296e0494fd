"""Measures how compile time and memory grow with a model's size. Usage: python -m benchmarks.compile_time

GraphGPS is the library's largest model, and PaiNN its largest with geometry proofs and a `grad`. Each measurement runs
in a new process with an empty kernel cache, and counts processor time and the growth of peak memory after the imports.
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import mpcompile
from mpcompile.elaborate import Instance, instantiate, read_module

MODELS = {"GraphGPS": {"features": 16, "edge_features": 4}, "PaiNN": {}}
MODEL_DIRECTORY = Path(__file__).parents[1] / "specs" / "models"


def _get_spec_path(name: str) -> Path:
    return MODEL_DIRECTORY / f"{name.lower()}.mp"


def _measure_cost(function: Callable[[], Any]) -> str:
    """Calls `function` and returns its processor time and the growth of peak memory, as text."""
    memory, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    function()
    seconds, memory_growth = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory
    return f"{seconds:.2f} s, {memory_growth / 1024:.0f} MB"


def count_instructions(name: str, settings: dict[str, int]) -> str:
    return f"{len(instantiate(Instance(read_module(_get_spec_path(name)), name, (), settings)).instructions):,}"


def measure_lint(name: str, settings: dict[str, int]) -> str:
    check = mpcompile.lint
    return _measure_cost(lambda: check(_get_spec_path(name), settings))


def measure_first_call(name: str, settings: dict[str, int]) -> str:
    """Returns the time and memory that loading the model `name` and calling it once take with an empty kernel cache."""
    import torch

    import mpcompile.api.spec
    import mpcompile.backends.llvm

    torch.set_num_threads(1)
    graph = {"x": torch.randn(20, 16), "edge_index": torch.randint(20, (2, 60)), "edge_attr": torch.randn(60, 4)}
    graph |= {"z": torch.randint(10, (20,)), "pos": torch.randn(20, 3)}
    with tempfile.TemporaryDirectory() as os.environ["MPCOMPILE_CACHE"], torch.no_grad():
        return _measure_cost(lambda: mpcompile.load(_get_spec_path(name))[name](**settings).eval()(graph))


def _run_in_subprocess(function: Callable[..., str], *args: Any) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--layers", nargs="+", type=int, default=[3, 40, 80])
    options = parser.parse_args()
    print("| model | layers | operations | `lint` | load and first call |\n| --- | ---: | ---: | ---: | ---: |")
    for name in options.models:
        for layers in options.layers:
            settings = MODELS[name] | {"layers": layers}
            cells = (
                _run_in_subprocess(step, name, settings)
                for step in (count_instructions, measure_lint, measure_first_call)
            )
            print(f"| {name} | {layers} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
