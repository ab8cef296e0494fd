"""Times ONNX files in onnxruntime's CPU provider."""

import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from benchmarks.onnx import exports
from benchmarks.speed.cases import CASES, Case
from benchmarks.speed.graphs import Sample
from benchmarks.speed.measure import TOLERANCE, measure_median_time, measure_peak_resident_memory

THREADS = 2
_PROFILED_RUNS = 5
_ROUND_COUNT, _ROUND_SECONDS = 15, 0.02
Arrays = dict[str, np.ndarray]
Result = dict[str, Any]


def make_input_arrays(case: Case, sample: Sample) -> Arrays:
    inputs = {name: np.ascontiguousarray(x.numpy()) for name, x in exports.make_input_tensors(case, sample).items()}
    return inputs | {"num_graphs": np.array(sample.num_graphs)}


def compute_relative_error(actual: np.ndarray, expected: np.ndarray, exact: bool) -> float:
    """Returns the L2 error of `actual` relative to `expected`, or 1 if their shapes differ.

    Unless `exact` is set, the median row error replaces the error of every row.
    """
    if actual.shape != expected.shape:
        return 1.0
    row_errors = np.linalg.norm(actual - expected, axis=1)
    return float(
        np.linalg.norm(row_errors if exact else np.full_like(row_errors, np.median(row_errors)))
        / np.linalg.norm(expected)
    )


def make_mismatch_result(error: float) -> Result:
    return {"failed": "wrong", "detail": f"relative error {error:.2g}"}


def make_session_options(path: Path, profiled: bool) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 4
    options.enable_profiling, options.profile_file_prefix = profiled, str(path.with_name("profile"))
    return options


def read_profile(session: Any) -> list[dict[str, Any]]:
    """Ends the profiling of `session`, deletes the trace file and returns its operator events."""
    trace = Path(session.end_profiling())
    events = [event for event in json.loads(trace.read_text()) if "op_name" in event["args"]]
    trace.unlink()
    return events


def measure_or_report_failure(path: Path, measure: Callable[[Path], Result]) -> Result:
    """Returns `measure(path)`, or a result with "failed" and "detail" if the export or the measurement failed."""
    if not path.exists():
        return {"failed": "no export", "detail": path.with_suffix(".failed").read_text()[:300]}
    try:
        return measure(path)
    except Exception as error:
        is_out_of_memory = isinstance(error, MemoryError) or "alloc" in str(error)
        return {"failed": "out of memory" if is_out_of_memory else "fails to run", "detail": str(error)[:300]}


def _start_session(
    case: Case, samples: Sequence[Arrays], path: Path, profiled: bool = False, per_session_threads: bool = True
) -> tuple[Any, list[Arrays]]:
    """Returns an inference session for `path`, and `samples` restricted to the inputs that it takes."""
    options = make_session_options(path, profiled)
    options.use_per_session_threads = per_session_threads
    # A memory pattern allocates new pages in the second call, which is the only timed call of a slow model.
    options.enable_mem_pattern = not case.is_large
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return session, [{x.name: sample[x.name] for x in session.get_inputs()} for sample in samples]


def _measure_matmul_time(case: Case, samples: Sequence[Arrays], path: Path) -> float:
    """Returns the seconds that one call spends in matmuls. The profiler adds a few microseconds to each."""
    session, feeds = _start_session(case, samples, path, profiled=True)
    for _ in range(_PROFILED_RUNS):
        session.run(None, feeds[0])
    durations = defaultdict(list)
    for event in read_profile(session):
        if event["args"]["op_name"].endswith(("MatMul", "Gemm")):
            durations[event["name"]].append(event["dur"] / 1e6)
    return float(sum(np.median(np.reshape(x, (_PROFILED_RUNS, -1)).sum(1)) for x in durations.values()))


def _measure_file(case: Case, path: Path) -> Result:
    """Returns the time, peak memory and error of the model at `path`, or a failure if its outputs are incorrect."""
    samples = [make_input_arrays(case, g) for g in case.samples]
    session, feeds = _start_session(case, samples, path)
    with np.load(path.with_name(exports.EXPECTED_FILE)) as file:
        expected = list(file.values())
    outputs: list[np.ndarray] = []
    memory = measure_peak_resident_memory(
        lambda: outputs.extend(session.run(None, feed)[0] for feed in feeds[: len(expected)])
    )
    error = float(
        np.max([compute_relative_error(*pair, case.model.exact) for pair in zip(outputs, expected, strict=True)])
    )
    if not error <= TOLERANCE:
        return make_mismatch_result(error)
    for feed in feeds[1:]:
        session.run(None, feed)
    feed_cycle = itertools.cycle(feeds)
    seconds = measure_median_time(lambda: session.run(None, next(feed_cycle)), 0.4 if case.is_large else _ROUND_SECONDS)
    result = {"seconds": seconds, "memory": memory, "error": error}
    profiled = path.stem == exports.MPCOMPILE and not case.is_large
    return result | ({"products": _measure_matmul_time(case, samples, path)} if profiled else {})


def time_interleaved(key: str, paths: Sequence[Path]) -> list[float]:
    """Returns the median seconds per call of each model in `paths`, on the case `key`.

    The models run in short interleaved rounds on one thread pool, so that drift in the machine's speed affects all.
    """
    onnxruntime.set_global_thread_pool_sizes(THREADS, 1)
    onnxruntime.set_default_logger_severity(3)
    samples = [make_input_arrays(CASES[key], g) for g in CASES[key].samples]

    def make_step(session: Any, feeds: list[Arrays]) -> Callable[[], object]:
        for feed in feeds:
            session.run(None, feed)
        feed_cycle = itertools.cycle(feeds)
        return lambda: session.run(None, next(feed_cycle))

    steps = [make_step(*_start_session(CASES[key], samples, path, per_session_threads=False)) for path in paths]
    return np.median(
        [[measure_median_time(step, _ROUND_SECONDS, 2) for step in steps] for _ in range(_ROUND_COUNT)], 0
    ).tolist()


def measure_on_cpu(key: str, path: Path) -> Result:
    """Returns the median time per call of the model at `path`, and the growth of resident memory in its first calls."""
    return measure_or_report_failure(path, partial(_measure_file, CASES[key]))
