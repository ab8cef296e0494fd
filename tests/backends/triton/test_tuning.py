"""Tests the GPU's autotuner, with a mock timer and kernels in Triton's interpreter."""

import itertools

import pytest
import torch

from mpcompile.ir import build as b
from tests.support import op_cases as c
from tests.support.kernel_assertions import assert_gradients_match, cast_to_float32
from tests.support.op_cases import DST, SRC, N, build_program, convert_to_arguments, make_input, op, sample_inputs

pytest.importorskip("triton")

from mpcompile.backends.triton import calibration, driver, heuristics, tuning
from tests.support.triton_assertions import HUB_GRAPH, is_loop_kernel

NEIGHBOR_SUM = build_program([b.reduce(b.gather(make_input("wide", N, 16), SRC), DST)])


@pytest.fixture
def timings(gpu, monkeypatch):
    """Returns a list that records the lane count of each timed loop kernel. The mock timer makes fewer lanes faster."""
    timed = []

    def measure_seconds(run):
        gpu.launch_counts.clear()
        run()
        timed.extend(function.constants[0] for function in filter(is_loop_kernel, gpu.launch_counts))
        return timed[-1] if any(map(is_loop_kernel, gpu.launch_counts)) else 1

    monkeypatch.setattr(heuristics, "MIN_TUNED_SIZE", 4)
    monkeypatch.setattr(gpu, "measure_seconds", measure_seconds)
    return timed


def get_chosen_lanes(gpu, new_process=False):
    """Runs `NEIGHBOR_SUM` and returns its kernel's lane count. `new_process` first clears the in-memory choices."""
    if new_process:
        tuning._choices.clear()
    run, (structure, seed, x) = (
        gpu.compile_program(NEIGHBOR_SUM),
        convert_to_arguments(sample_inputs(NEIGHBOR_SUM, HUB_GRAPH)),
    )
    first = run(structure, seed, x.detach().float())
    gpu.launch_counts.clear()
    assert torch.equal(first[0], run(structure, seed, x.detach().float())[0])
    [kernel] = filter(is_loop_kernel, gpu.launch_counts)
    return kernel.constants[0]


def test_the_fastest_configuration_is_chosen_once_and_cached_on_disk(gpu, timings, tmp_path):
    fastest = get_chosen_lanes(gpu)
    assert fastest == min(timings) < timings[0]
    timings.clear()
    assert get_chosen_lanes(gpu) == get_chosen_lanes(gpu, new_process=True) == fastest and not timings
    for file in tmp_path.iterdir():
        file.write_text("99")
    assert get_chosen_lanes(gpu, new_process=True) == fastest and timings


def test_each_device_and_size_class_is_tuned_separately(gpu, timings, monkeypatch):
    get_chosen_lanes(gpu)
    count = len(timings)
    monkeypatch.setattr(gpu, "get_name", lambda: "another device")
    get_chosen_lanes(gpu)
    assert len(timings) == 2 * count
    assert tuning.get_size_class(3) == 0 < tuning.get_size_class(10**5) < tuning.get_size_class(4 * 10**5)


def test_the_choice_is_static_with_deterministic_algorithms(gpu, timings):
    fastest = get_chosen_lanes(gpu)
    static = timings[0]
    timings.clear()
    torch.use_deterministic_algorithms(True)
    try:
        assert get_chosen_lanes(gpu) == static != fastest and not timings
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_capture_fixes_the_static_configuration_without_timing(gpu, timings, monkeypatch, tmp_path):
    with monkeypatch.context() as capturing:
        capturing.setattr(gpu, "is_capturing", lambda: True)
        static = get_chosen_lanes(gpu)
    assert get_chosen_lanes(gpu) == static and not timings and not list(tmp_path.iterdir())


@pytest.mark.parametrize("fault", ["spills", "shared_memory", "compile_error", "wrong_result"])
def test_a_faulty_configuration_is_never_chosen(gpu, timings, monkeypatch, tmp_path, fault):
    fastest, run_kernel = get_chosen_lanes(gpu), gpu.run_kernel

    def is_faulty(function):
        return is_loop_kernel(function) and function.constants[0] == fastest

    def load_kernel(function):
        if is_faulty(function) and fault == "compile_error":
            raise RuntimeError
        if is_faulty(function) and fault == "shared_memory":
            return None
        return driver.LoadedKernel(0, 0, 1024 * (is_faulty(function) and fault == "spills"))

    monkeypatch.setenv("MPCOMPILE_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(gpu, "load_kernel", load_kernel)
    if fault == "wrong_result":
        monkeypatch.setattr(gpu, "run_kernel", lambda f, *rest: is_faulty(f) or run_kernel(f, *rest))
    assert get_chosen_lanes(gpu, new_process=True) > fastest


def test_every_configuration_agrees_with_the_static_one(gpu, monkeypatch):
    """The last configuration of each task is the fastest, so the gradient check compares it with the reference too."""
    agreements, results_agree, clock = [], tuning._results_agree, itertools.count(1)
    monkeypatch.setattr(heuristics, "MIN_TUNED_SIZE", 4)
    monkeypatch.setattr(tuning, "_results_agree", lambda *x: agreements.append(results_agree(*x)) or agreements[-1])
    monkeypatch.setattr(gpu, "measure_seconds", lambda run: 0.5 ** next(clock))
    product = b.contract(
        op("sin", b.gather(make_input("wide", N, 70), SRC)), c.make_param("weight", 70, 72) / 8, "i,io->o"
    )
    program = build_program([b.reduce(op("sin", product + c.make_param("bias", 72)), DST)])
    assert_gradients_match(program, [sample_inputs(program, HUB_GRAPH)], 1, cast_to_float32, 2e-3)
    assert len(agreements) >= 15 and all(agreements)


@pytest.mark.parametrize(("library_seconds", "uses_cublas"), [(0.5, True), (0.9, False)])
def test_wide_products_go_to_cublas_where_it_is_clearly_faster(gpu, monkeypatch, library_seconds, uses_cublas):
    monkeypatch.setattr(calibration, "_ROW_COUNT", 4)
    monkeypatch.setattr(heuristics, "MAX_NARROW_WEIGHTS", 100)
    program = build_program(
        [op("sin", b.contract(make_input("wide", N, 12), c.make_param("weight", 12, 10), "i,io->o"))]
    )
    seconds = iter([1.0, library_seconds])
    monkeypatch.setattr(gpu, "measure_seconds", lambda run: next(seconds))
    assert_gradients_match(program, [sample_inputs(program, HUB_GRAPH)])
    gpu.launch_counts.clear()
    assert_gradients_match(program, [sample_inputs(program, HUB_GRAPH)])
    assert any(function.stages > 1 for function in gpu.launch_counts) is not uses_cublas
