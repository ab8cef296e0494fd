"""Compares the outputs, gradients and initial parameters of a library layer with those of PyG."""

import os

import pytest
import torch

EXHAUSTIVE = bool(os.environ.get("MPCOMPILE_EXHAUSTIVE"))
KEYS_INITIALIZED_DIFFERENTLY = {"l2", "attn.fast_attn.projection_matrix"}
"""PyG leaves `l2` uninitialised, and makes the projection matrix orthogonal."""


def run_forward_backward(layer, inputs, dtype):
    """Runs `layer` on `inputs` in `dtype`, and returns a dict of its outputs, gradients and updated buffers.

    The gradients are those of a fixed linear combination of the outputs.
    """
    floats = {name: x.to(dtype).clone().requires_grad_() for name, x in inputs.tensors.items() if x.is_floating_point()}
    outputs = inputs.call_layer(layer, inputs.tensors | floats)
    loss = sum((y * torch.arange(y.numel()).view(y.shape).sin()).sum() for y in outputs)
    leaves = floats | {key: x for key, x in layer.named_parameters() if x.requires_grad}
    gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return dict(enumerate(outputs)) | dict(zip(leaves, gradients, strict=True)) | dict(layer.named_buffers())


def assert_tensors_close(actual, expected):
    """Asserts that the dicts `actual` and `expected` have equal keys, and tensors equal to 1e-4 of their magnitude."""
    assert actual.keys() == expected.keys()
    for key, reference in expected.items():
        tolerance = 1e-4 * max(1, float(reference.detach().abs().max()))
        torch.testing.assert_close(
            actual[key].double(), reference.double(), rtol=0, atol=tolerance, msg=lambda text, key=key: f"{key}: {text}"
        )


def assert_initialization_matches(case, compiled):
    """Asserts that each initial tensor of `compiled` has the mean and standard deviation of the reference of `case`."""

    def sample_states(layer):
        actual = [{key: x.double().clone() for key, x in layer().state_dict().items()} for _ in range(150)]
        return {
            key: torch.stack([state[key] for state in actual])
            for key in actual[0].keys() - KEYS_INITIALIZED_DIFFERENTLY
        }

    def reset_modules(layer):
        for module in layer.modules():
            getattr(module, "reset_parameters", lambda: None)()
        return layer

    actual = sample_states(lambda: compiled.reset_parameters() or compiled)
    takes_network = any(isinstance(x, torch.nn.Module) for x in (*case.args, *case.kwargs.values()))
    for key, reference in sample_states(lambda: reset_modules(case.build()) if takes_network else case.build()).items():
        deviation = float(reference.std())
        assert float(actual[key].std()) == pytest.approx(deviation, rel=0.2, abs=1e-6), key
        assert float(actual[key].mean()) == pytest.approx(float(reference.mean()), abs=0.4 * deviation + 1e-6), key
