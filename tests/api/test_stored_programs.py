"""Programs that release 0.1.0 wrote with `torch.export.save` still load, run and train."""

import pytest
import torch

import mpcompile.api.operators  # noqa: F401
from tests.support.paths import ROOT

SAMPLES = ROOT / "tests" / "samples"


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_program_of_first_release_gives_stored_outputs_gradients_and_buffers(mode):
    """The model is `h = tanh(BatchNorm(sum(Linear(x[src]))))` with the readout `y = mean(h)`."""
    expected = torch.load(SAMPLES / "program-0.1.0-expected.pt")[mode]
    model = torch.export.load(SAMPLES / f"program-0.1.0-{mode}.pt2").module()
    x, edge_index, batch = expected["arguments"]

    outputs = model(x.requires_grad_(), edge_index, batch)
    (outputs.h.sin().sum() + outputs.y.square().sum()).backward()

    torch.testing.assert_close(list(outputs), expected["outputs"])
    gradients = {"x": x.grad} | {name: parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(gradients, expected["gradients"])
    torch.testing.assert_close(dict(model.named_buffers()), expected["buffers"])
