"""Checks the proved symmetries of an accepted spec on its compiled module, in float32, on inputs with exact ties."""

import inspect
import itertools
from typing import NamedTuple

import torch

from tests.fuzz.symmetry_specs import OPTIONAL_INPUTS
from tests.support.backends import Backend, OnnxModel

TOLERANCE = 1e-3
"""Relative to 1 plus the largest output magnitude."""
_VECTOR_INPUTS = ("vel", "dirs", "field")


def _make_geometries():
    angles = torch.arange(6, dtype=torch.float64) * torch.pi / 3
    ring = torch.stack([angles.cos(), angles.sin(), 0 * angles], 1)
    return {
        "lattice": torch.tensor(list(itertools.product(range(3), range(2), range(2))), dtype=torch.float64),
        "ring": ring,
        "planar molecule": torch.cat([ring, 2 * ring]),
    }


GEOMETRIES = _make_geometries()
"""Point sets by name, whose bonds have length 1."""


def make_inputs(geometry, generator):
    """Returns float64 arguments by name. The vectors of the planar molecule lie in its plane."""
    pos = GEOMETRIES[geometry]
    shapes = {"h": [3], "lowest": [1], "vel": [3], "dirs": [3, 3]} | {name: [3] for name in OPTIONAL_INPUTS}
    inputs = {name: torch.randn(len(pos), *x, generator=generator, dtype=torch.float64) for name, x in shapes.items()}
    for name in _VECTOR_INPUTS * (geometry == "planar molecule"):
        inputs[name][..., 2] = 0
    return inputs | {"pos": pos, "edge_index": ((torch.cdist(pos, pos) - 1).abs() < 1e-6).nonzero().T}


class Transformation(NamedTuple):
    """A permutation of the nodes and edges, combined with an orthogonal matrix and a translation."""

    node_order: torch.Tensor
    edge_order: torch.Tensor
    matrix: torch.Tensor
    translation: torch.Tensor

    def apply_to_rows(self, x, geometric_type):
        x = x[self.node_order]
        return (
            x @ self.matrix + self.translation * (geometric_type == "point")
            if geometric_type in ("point", "vector")
            else x
        )

    def apply_to_inputs(self, inputs):
        geometric_types = {"pos": "point", **dict.fromkeys(_VECTOR_INPUTS, "vector")}
        transformed = {
            name: self.apply_to_rows(x, geometric_types.get(name)) for name, x in inputs.items() if name != "edge_index"
        }
        return transformed | {"edge_index": self.node_order.argsort()[inputs["edge_index"][:, self.edge_order]]}


def sample_transformation(inputs, generator, renumber=True):
    """Returns a random rigid motion, which is a reflection half of the time, and a random renumbering."""
    counts = len(inputs["pos"]), inputs["edge_index"].shape[1]
    orders = [torch.randperm(n, generator=generator) if renumber else torch.arange(n) for n in counts]
    matrix, triangle = torch.linalg.qr(torch.randn(3, 3, generator=generator, dtype=torch.float64))
    return Transformation(*orders, matrix * triangle.diag().sign(), torch.randn(3, generator=generator).double())


def run_model(model, inputs, dtype=torch.float32):
    """Returns the output of `model` on `inputs`, cast to float64. Every call samples the same dropout masks."""
    names = inspect.signature(model.forward).parameters
    arguments = {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items() if name in names}
    torch.manual_seed(0)
    with torch.no_grad():
        return model(**arguments).double()


def measure_error(expected, actual):
    """Returns the largest relative difference among the elements that are finite in both."""
    defined = expected.isfinite() & actual.isfinite()
    return float((expected - actual)[defined].abs().max() / (1 + expected[defined].abs().max())) if defined.any() else 0


def measure_float32_noise(model, inputs, generator):
    """Returns the largest float32 error of `model` relative to float64, near `inputs` but away from their ties.

    No symmetry can hold more precisely than this error.
    """
    errors = []
    for _ in range(4):
        transformed = sample_transformation(inputs, generator).apply_to_inputs(inputs)
        transformed["pos"] = transformed["pos"] + 0.01 * torch.randn(transformed["pos"].shape, generator=generator)
        errors.append(measure_error(run_model(model, transformed, torch.float64), run_model(model, transformed)))
    return max(errors)


def _compare_calls(model, geometric_type, inputs, generator, has_dropout):
    """Yields the name of each transformation under which `model` must be equivariant, with the measured error."""
    absent = {name: x for name, x in inputs.items() if name not in OPTIONAL_INPUTS}
    calls = {"": inputs}
    if OPTIONAL_INPUTS.keys() & inspect.signature(model.forward).parameters.keys():
        defaults = {name: inputs.get(default, 0 * inputs[name]) for name, (*_, default) in OPTIONAL_INPUTS.items()}
        yield "passing the defaults", measure_error(run_model(model, absent), run_model(model, absent | defaults))
        calls[" with absent inputs"] = absent
    for label, arguments in calls.items():
        expected = run_model(model, arguments)
        for _ in range(2):
            transformation = sample_transformation(arguments, generator, renumber=not (model.training and has_dropout))
            actual = run_model(model, transformation.apply_to_inputs(arguments))
            yield (
                f"a motion and a renumbering{label}",
                measure_error(transformation.apply_to_rows(expected, geometric_type), actual),
            )


def find_violations(text, program, seed, backend="torch"):
    """Returns a description of each transformation under which the compiled model of `text` is not equivariant."""
    generator, violations = torch.Generator().manual_seed(seed), set()
    torch.manual_seed(seed)
    model, geometric_type = Backend(backend).build(text), program.outputs[0].geometric_type
    has_modes = any(x.op == "phase" for x in program.instructions)
    has_dropout = any(x.op == "dropout" and x.attrs["p"] > 1e-6 for x in program.instructions)
    has_buffers = any(p.update for p in program.parameters)
    for geometry in GEOMETRIES:
        inputs, errors = make_inputs(geometry, generator), {}
        if has_modes and not has_dropout and not has_buffers:
            errors["the mode"] = measure_error(run_model(model.eval(), inputs), run_model(model.train(), inputs))
        for training in (False, True)[: 1 + has_modes]:
            comparisons = [
                *errors.items(),
                *_compare_calls(model.train(training), geometric_type, inputs, generator, has_dropout),
            ]
            if candidates := [(name, error) for name, error in comparisons if error > TOLERANCE]:
                noise = measure_float32_noise(model, inputs, generator)
                violations |= {f"{name} on the {geometry}" for name, error in candidates if error > 10 * noise}
    return violations


def find_bipartite_violations(text, program, seed):
    """Returns a description of each violated equivalence for the layer `text` of `generate_bipartite_spec`.

    The layer is called with one tensor for both node sets, with a tensor for each, and with None for the destinations.
    """
    generator, model = torch.Generator().manual_seed(seed), Backend("torch").build(text)
    inputs = {name: x for name, x in make_inputs("ring", generator).items() if name in ("h", "pos", "edge_index")}
    expected = run_model(model, inputs)
    errors = {"passing both sides": measure_error(expected, run_model(model, inputs | {"h_dst": inputs["h"].clone()}))}
    errors["the export"] = measure_error(expected, OnnxModel(model, inputs=[])(**inputs).double())
    transformation = sample_transformation(inputs, generator)
    try:
        before, after = (
            model(**x | {"pos": (x["pos"], None)}) for x in (inputs, transformation.apply_to_inputs(inputs))
        )
        errors["a motion of (pos, None)"] = measure_error(
            transformation.apply_to_rows(before, program.outputs[0].geometric_type), after
        )
    except ValueError as error:
        assert "pos_dst" in str(error)
    return {name for name, error in errors.items() if error > TOLERANCE}
