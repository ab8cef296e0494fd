"""Trains each combination of task, implementation and seed that has no saved result, then prints all results."""

import argparse
import os
import statistics
from pathlib import Path

import torch

from benchmarks.accuracy import citations, molecules, relations
from benchmarks.accuracy.task import Task

TASKS = {
    "gcn": citations.GCN,
    "gat": citations.GAT,
    "gin": molecules.GIN,
    "dmpnn": molecules.DIRECTED_MPNN,
    "graphgps": molecules.GRAPH_GPS,
    "mpnn": molecules.MPNN,
    "schnet": molecules.SCHNET,
    "rgcn": relations.RGCN,
}
IMPLEMENTATIONS = ("mpcompile", "pyg")


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    add = parser.add_argument
    add("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    add("--contenders", nargs="+", choices=IMPLEMENTATIONS, default=IMPLEMENTATIONS)
    add("--seeds", nargs="+", type=int, help="override each task's seeds")
    add("--data", type=Path, default=os.environ.get("MPCOMPILE_DATA"), help="directory of .npz files ($MPCOMPILE_DATA)")
    add("--results", type=Path, default=Path("build/accuracy"), help="directory of saved results (%(default)s)")
    options = parser.parse_args()
    if options.data is None:
        parser.error("name the directory that holds the data sets, with --data or MPCOMPILE_DATA")
    for name in options.tasks:
        if not (options.data / TASKS[name].file).is_file():
            parser.error(f"{name} needs {options.data / TASKS[name].file}")
    return options


def _load_or_compute_result(name: str, implementation: str, seed: int, options: argparse.Namespace) -> float:
    """Returns the saved test metric of the task `name`, after training and saving it if necessary."""
    result_path = options.results / f"{name}-{implementation}-{seed}.txt"
    if not result_path.exists():
        result = TASKS[name].train_and_evaluate(implementation, options.data, seed)
        result_path.write_text(f"{result}\n")
        print(f"{name}, {implementation}, seed {seed}: {result:.4g}", flush=True)
    return float(result_path.read_text())


def _format_mean_and_deviation(task: Task, results: list[float]) -> str:
    parts = [statistics.mean(results)] if results else []
    parts += [statistics.stdev(results)] if len(results) > 1 else []
    return " ± ".join(f"{x:.{task.digits}f}" for x in parts)


def main() -> None:
    options = _parse_options()
    options.results.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)  # The results must not depend on the number of cores.
    table = [["task", "metric", "seeds", *options.contenders], ["---"] * (3 + len(options.contenders))]
    for name in options.tasks:
        task = TASKS[name]
        seeds = options.seeds or range(task.seeds)
        result_columns = [
            [_load_or_compute_result(name, x, seed, options) for seed in seeds if x in task.implementations]
            for x in options.contenders
        ]
        table.append(
            [
                task.title,
                task.metric,
                str(len(seeds)),
                *(_format_mean_and_deviation(task, results) for results in result_columns),
            ]
        )
    print("\n".join(f"| {' | '.join(row)} |" for row in table))


if __name__ == "__main__":
    main()
