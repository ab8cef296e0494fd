"""Checks whole specs in every ONNX variant against the reference interpreter.

Run `python -m tests.fuzz.onnx_specs --seeds 0:200 --models --layers [--large]`.
"""

import argparse
import multiprocessing
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import replace
from functools import cache, partial

import numpy as np
import onnx
import torch

import mpcompile
from mpcompile.backends import torch as eager_backend
from mpcompile.backends.onnx import build_model
from mpcompile.backends.onnx.bipartite import merge_bipartite_node_sets
from mpcompile.export import onnx as export
from mpcompile.export.input_conversion import get_onnx_inputs
from mpcompile.export.sample_inputs import add_sample_inputs, generate_sample_inputs
from mpcompile.export.verification import HALF_TOLERANCE, compute_torch_outputs
from mpcompile.ir.interpret import interpret_program
from tests.fuzz.compare import FuzzCase, assert_close_scaled
from tests.fuzz.generator import NUM_KEYS
from tests.support import aggr_norm_cases, conv_cases, conv_inputs, model_library
from tests.support.onnx_variants import VARIANTS, start_session

EDGE_COUNT, GRAPH_SIZES = 300_000, [150, 1, 90, 0, 60]
RUN_COUNT = 3
TOLERANCE = 2e-4
NARROW_SIZES = {"hidden": 8, "steps": 1}
"""Sizes for the large graph that are still wide enough to run in blocks."""
_SLOW_OPS = {"match", "rank", "fold", "scan"}
"""Ops that take the interpreter hours on a large graph, so float64 PyTorch is the reference, on uniform degrees."""
_LAYERS = {"std.conv": conv_cases.CASES, **aggr_norm_cases.CASES_BY_LIBRARY}


def build_fuzzed_program(seed):
    """Returns the evaluation-mode program and the weights of the fuzzed spec of `seed`."""
    case = FuzzCase(seed)
    return case.program.specialize_mode(False), case.weights


def build_model_program(name, settings, sizes=model_library.SMALL_SIZES):
    """Returns the evaluation-mode program and the weights of the library model `name`."""
    model = model_library.build_small_model(name, settings, "torch", sizes)
    return model._blueprint.program.specialize_mode(False), export._read_weights(model)


@cache
def _load_library(name):
    return mpcompile.load(name, backend="torch", allow=["order-dependent"])


def build_layer_program(library, case):
    """Returns the evaluation-mode program of the layer `case` of `library`, and weights perturbed away from 0 and 1."""
    torch.manual_seed(0)
    layer = case.build(_load_library(library))
    with torch.no_grad():
        for x in layer.parameters():
            x += 0.1 * torch.randn_like(x)
    blueprint, tensors = layer._blueprint, conv_inputs.ConvInputs(case, 9).tensors if library == "std.conv" else {}
    passed = [name for name in tensors if name in blueprint.binder.inputs] + ["x_dst"] * ("size" in case.inputs)
    shapes = {
        name: tensors[name].shape[num_row_dims:] if name in tensors else [4]
        for name, num_row_dims in blueprint.open_inputs
    }
    program = export._specialize_program(
        blueprint, passed, {name: x for name, x in shapes.items() if name in tensors or not tensors}
    )
    return merge_bipartite_node_sets(program, passed).specialize_mode(False), export._read_weights(layer)


def _has_slow_ops(program):
    return any(x.op in _SLOW_OPS for x in program.instructions)


def _make_weights_positive(feed):
    """Returns `feed` with edge weights and `lambda_max` of at least 0.5.

    Layers take square roots of weighted degrees, and near 0 those depend on the summation order.
    """
    positive = {name: 0.5 + abs(x) for name, x in feed.inputs.items() if name.endswith(("_weight", "lambda_max"))}
    return replace(feed, inputs=feed.inputs | positive)


def sample_large_inputs(program, rng):
    """Returns inputs for `program` on `EDGE_COUNT` unsorted edges, with heavy-tailed degrees and isolated nodes."""
    feed = generate_sample_inputs(program, GRAPH_SIZES, 4, rng, NUM_KEYS)
    edges = {}
    for name, edge_index in feed.edges.items():
        weights = rng.pareto(1.0, edge_index.shape[1]) if not _has_slow_ops(program) else np.ones(edge_index.shape[1])
        edges[name] = edge_index[:, rng.choice(len(weights), EDGE_COUNT // len(feed.edges), p=weights / weights.sum())]
    return add_sample_inputs(program, replace(feed, edges=edges), rng, NUM_KEYS)


def check_small_graphs(program, weights, provider="cpu", variants=VARIANTS):
    """Asserts that `program` with `weights` matches the interpreter on three small batches, in each of `variants`."""
    rng = np.random.default_rng(0)
    graphs = [([6, 1, 0, 9], 4), ([3], 0), ([0], 0)]
    feeds = [replace(generate_sample_inputs(program, *graph, rng, NUM_KEYS), parameters=weights) for graph in graphs]
    feeds = list(map(_make_weights_positive, feeds))
    expected = [interpret_program(program, feed).values() for feed in feeds]
    for variant, options in variants.items():
        model = build_model(program, weights, **options)
        onnx.checker.check_model(model, full_check=True)
        session, tolerance = start_session(model, provider), HALF_TOLERANCE if options.get("float16") else TOLERANCE
        for feed, outputs in zip(feeds, expected, strict=True):
            for actual, y in zip(session.run(None, get_onnx_inputs(model, program, feed)), outputs, strict=True):
                assert_close_scaled(actual, y, tolerance, f"{variant}, {sum(feed.num_nodes.values())} nodes")


def check_large_graph(program, weights, provider="cpu", variants=VARIANTS):
    """Asserts that `program` with `weights` matches the reference on a large graph, and is deterministic on the CPU.

    Sums of 100,000 terms accumulate rounding error, so the tolerance grows by PyTorch's float32 error on that graph.
    """
    feed = _make_weights_positive(replace(sample_large_inputs(program, np.random.default_rng(0)), parameters=weights))
    run_in_torch = partial(compute_torch_outputs, program, eager_backend.compile_program(program), feed)
    expected = (
        run_in_torch(torch.float64) if _has_slow_ops(program) else list(interpret_program(program, feed).values())
    )
    run_in_float32 = cache(partial(run_in_torch, torch.float32))
    for variant, options in ((variant, options) for variant, options in variants.items() if "blocking" not in options):
        model = build_model(program, weights, **options)
        session, inputs = start_session(model, provider), get_onnx_inputs(model, program, feed)
        runs = [session.run(None, inputs) for _ in range(RUN_COUNT)]
        if provider == "cpu":
            np.testing.assert_equal(runs[1:], runs[:-1])
        for i, y in enumerate(expected):
            tolerance, scale = HALF_TOLERANCE if options.get("float16") else TOLERANCE, np.abs(y).max(initial=1)
            for actual in (run[i] for run in runs):
                if actual.shape != y.shape or not np.allclose(actual, y, rtol=0, atol=tolerance * scale):
                    assert_close_scaled(
                        actual, y, tolerance + 4 * np.abs(run_in_float32()[i] - y).max(initial=0) / scale, variant
                    )


def _list_builders(options):
    """Returns the functions that build the programs selected by the command-line `options`, by case name."""
    cases = {f"seed {seed}": partial(build_fuzzed_program, seed) for seed in range(*map(int, options.seeds.split(":")))}
    for name, settings in (case.values for case in model_library.CASES if options.models):
        sizes = model_library.SMALL_SIZES | NARROW_SIZES if options.large else model_library.SMALL_SIZES
        cases["-".join([name, *settings.values()])] = partial(build_model_program, name, settings, sizes)
    for library, layer_cases in _LAYERS.items() if options.layers else ():
        for i, case in enumerate(layer_cases):
            occurrence = [x.name for x in layer_cases[:i]].count(case.name)
            if not (occurrence and options.large):
                cases[f"{case.name}-{occurrence}"] = partial(build_layer_program, library, case)
    return {name: build for name, build in cases.items() if not options.only or name in options.only}


def _run_case(options, name):
    """Checks the case `name`, and returns its formatted traceback, or None if it passes."""
    variants = {**VARIANTS, "half": {"target": "gpu", "float16": True}}
    check, start = check_large_graph if options.large else check_small_graphs, time.process_time()
    try:
        check(
            *_list_builders(options)[name](),
            options.provider,
            {variant: variants[variant] for variant in options.forms},
        )
    except Exception:
        return traceback.format_exc(limit=-1)
    print(f"{name}: passed in {time.process_time() - start:.1f} s", flush=True)
    return None


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz.onnx_specs", description=__doc__)
    parser.add_argument("--seeds", default="0:0", metavar="A:B", help="fuzzed specs, from A up to B")
    parser.add_argument("--models", action="store_true", help="every model in specs/models")
    parser.add_argument("--layers", action="store_true", help="std.conv, std.aggr and std.norm")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="of those, just these")
    parser.add_argument(
        "--large", action="store_true", help=f"on {EDGE_COUNT:,} edges with 2 threads, {RUN_COUNT} times"
    )
    parser.add_argument("--forms", nargs="+", choices=[*VARIANTS, "half"], default=list(VARIANTS))
    parser.add_argument("--provider", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="how many specs to check at once")
    options, failed = parser.parse_args(), []
    torch.set_num_threads(1)  # A forked process cannot use a pool that its parent has started.
    start = "spawn" if options.provider == "cuda" else "fork"  # The imports leave CUDA unusable after a fork.
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context(start)) as pool:
        jobs = {pool.submit(_run_case, options, name): name for name in _list_builders(options)}
        for job in (job for job in as_completed(jobs) if job.result()):
            failed.append(jobs[job])
            print(f"{jobs[job]}: FAILED\n{job.result()}", flush=True)
    print(f"{len(jobs) - len(failed)} of {len(jobs)} specs passed; failed: {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
