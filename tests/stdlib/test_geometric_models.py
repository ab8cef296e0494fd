"""Tests that SchNet, EGNN and PaiNN are proved symmetric, are equivariant when run, train, and export with forces."""

import numpy as np
import onnxruntime
import pytest
import torch

import mpcompile
from mpcompile.analysis import analyze_program
from tests.support.linting import elaborate_last_model
from tests.support.paths import ROOT

MODEL_DIRECTORY = ROOT / "specs/models"
SMALL_SIZES = {"hidden": 8, "layers": 2}


def build_model(name, backend="torch"):
    torch.manual_seed(0)
    return getattr(mpcompile.load(MODEL_DIRECTORY / f"{name.lower()}.mp", backend=backend), name)(**SMALL_SIZES)


def make_molecule_batch(name, dtype=torch.float32):
    """Returns the arguments of the model `name` for three graphs, of which the second is a single atom."""
    generator = torch.Generator().manual_seed(1)
    batch = torch.tensor([0] * 5 + [1] + [2] * 4)
    data = {"pos": 1.5 * torch.randn(10, 3, generator=generator, dtype=dtype), "batch": batch, "num_graphs": 3}
    if name == "EGNN":
        linked = (batch[:, None] == batch) & ~torch.eye(10, dtype=torch.bool)
        return data | {"x": torch.randn(10, 16, generator=generator, dtype=dtype), "edge_index": linked.nonzero().T}
    return data | {"z": torch.randint(1, 9, (10,), generator=generator)}


@pytest.mark.parametrize("name", ["schnet", "egnn", "painn"])
def test_symmetries_are_proved_without_suppressions(name):
    analysis = analyze_program(elaborate_last_model((MODEL_DIRECTORY / f"{name}.mp").read_text("utf-8")))
    assert (analysis.diagnostics, analysis.suppressed_errors) == ((), ())
    assert {claim.name for claim in analysis.proved} == {
        "permutation",
        "batch",
        "rotation",
        "reflection",
        "translation",
    }


@pytest.mark.parametrize("name", ["SchNet", "EGNN", "PaiNN"])
def test_outputs_are_equivariant_under_an_improper_rigid_motion(name):
    model, data = build_model(name).double(), make_molecule_batch(name, torch.float64)
    matrix = torch.linalg.qr(torch.randn(3, 3, dtype=torch.float64))[0]
    matrix, shift = -matrix * torch.linalg.det(matrix), torch.tensor([3.0, -1, 2], dtype=torch.float64)
    (invariant, spatial), transformed = model(**data), model(**data | {"pos": data["pos"] @ matrix + shift})
    torch.testing.assert_close(transformed[0], invariant)
    torch.testing.assert_close(transformed[1], spatial @ matrix + shift * (name == "EGNN"))


@pytest.mark.parametrize("name", ["SchNet", "PaiNN"])
def test_forces_are_the_gradient_of_the_energy(name):
    model, data = build_model(name).double(), make_molecule_batch(name, torch.float64)
    energy, forces = model(**data | {"pos": data["pos"].requires_grad_()})
    assert forces.abs().max() > 1e-4
    torch.testing.assert_close(forces, -torch.autograd.grad(energy.sum(), data["pos"])[0])


@pytest.mark.parametrize("name", ["SchNet", "EGNN", "PaiNN"])
def test_trains_on_both_outputs(name):
    model, data = build_model(name), make_molecule_batch(name)
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(25):
        optimizer.zero_grad()
        invariant, spatial = model(**data)
        loss = (invariant - 1).square().mean() + (spatial - 0.5 * data["pos"]).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize("name", ["SchNet", "EGNN", "PaiNN"])
def test_kernels_and_onnx_agree_with_pytorch(name, tmp_path):
    model, data = build_model(name, "auto").eval(), make_molecule_batch(name)
    mpcompile.export_onnx(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    with torch.no_grad():
        expected, generated = build_model(name).eval()(**data), model(**data)
    exported = session.run(None, {x.name: np.asarray(data[x.name]) for x in session.get_inputs()})
    for reference, *others in zip(expected, generated, exported, strict=True):
        for other in others:
            np.testing.assert_allclose(other, reference, rtol=1e-4, atol=1e-5)
