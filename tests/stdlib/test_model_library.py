"""Tests that every model in specs/models is proved symmetric, agrees across the back ends, and trains."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import mpcompile
from mpcompile.analysis.driver import analyze_program
from mpcompile.export.input_conversion import get_onnx_inputs, get_program_arguments
from mpcompile.export.sample_inputs import generate_sample_inputs
from tests.support.backends import build_standalone_module
from tests.support.model_library import CASES, DEFAULT_SIZE, MODEL_FILES, build_small_model


def sample_arguments(model, sizes):
    """Returns random inputs for `model` on multigraphs of `sizes` nodes: for the interpreter, and as call arguments.

    The graphs are directed, and have self-loops and isolated nodes.
    """
    program = model._blueprint.program
    feed = generate_sample_inputs(program, sizes, 2.5, np.random.default_rng(len(sizes)), int_bound=DEFAULT_SIZE)
    arrays = get_program_arguments(program, feed)
    return feed, {key: torch.tensor(x) if isinstance(x, np.ndarray) else x for key, x in arrays.items()}


def run_model(model, arguments):
    """Returns the outputs of `model` on `arguments` as a list, with a fixed random seed."""
    torch.manual_seed(1)
    result = model(**arguments)
    return list(result) if isinstance(result, tuple) else [result]


def compute_loss(results):
    """Returns the summed mean squared errors of the tensors in `results` against fixed targets."""
    return sum((y - torch.arange(y.numel()).sin().view_as(y)).square().mean() for y in results)


def assert_close_scaled(actual, expected):
    """Asserts that the tensors in `actual` and `expected` agree to float32 precision, relative to their maxima."""
    assert len(actual) == len(expected)
    for x, y in zip(actual, expected, strict=True):
        torch.testing.assert_close(x, y, rtol=0, atol=1e-4 * max(float(y.detach().abs().max()), 1))


@pytest.mark.parametrize("name", MODEL_FILES)
def test_lints_clean_and_names_its_source(name):
    text = MODEL_FILES[name].read_text(encoding="utf-8")
    assert mpcompile.lint(MODEL_FILES[name]) == []
    assert "@allow" not in text
    assert text.startswith("# ") and "(20" in text.split("\n\n")[0]


@pytest.mark.parametrize(("name", "settings"), CASES)
def test_model_is_proved_trains_and_agrees_across_back_ends(name, settings, tmp_path):
    model, eager = build_small_model(name, settings, "auto"), build_small_model(name, settings, "torch")
    analysis = analyze_program(model._blueprint.program)
    assert analysis.proved and not analysis.diagnostics
    standalone, (_, arguments) = build_standalone_module(eager), sample_arguments(model, [7, 1, 9, 5])

    results = []
    for module in (eager, model, standalone):
        actual = run_model(module, arguments)
        compute_loss(actual).backward()
        gradients = dict(module.named_parameters())
        results.append([*actual, *(gradients[key].grad for key, _ in eager.named_parameters())])
    assert_close_scaled(results[1], results[0])
    assert_close_scaled(results[2], results[0])

    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(8):
        optimizer.zero_grad()
        compute_loss(run_model(model, arguments)).backward()
        optimizer.step()
    assert compute_loss(run_model(model, arguments)) < compute_loss(run_model(eager, arguments))

    for module in (eager, standalone):
        module.load_state_dict(model.state_dict())
    program = model._blueprint.program
    mpcompile.export_onnx(model, path := tmp_path / "model.onnx", inputs=[x.name for x in program.inputs if x.default])
    exported, session = onnx.load(path), onnxruntime.InferenceSession(path)
    for sizes in ([6, 8], [1]):
        feed, arguments = sample_arguments(model, sizes)
        with torch.no_grad():
            expected, *others = (run_model(module.eval(), arguments) for module in (eager, model, standalone))
        arrays = get_onnx_inputs(exported, program, feed)
        for actual in (*others, [torch.from_numpy(y) for y in session.run(None, arrays)]):
            assert_close_scaled(actual, expected)
