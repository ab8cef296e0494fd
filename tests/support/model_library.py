"""Small instances of the models in `specs/models`."""

import pytest
import torch

import mpcompile
from mpcompile.elaborate import read_module
from tests.support.paths import ROOT

MODEL_FILES = {path.stem: path for path in sorted((ROOT / "specs" / "models").glob("*.mp"))}
DEFAULT_SIZE = 3
SMALL_SIZES = {
    "hidden": 16,
    "d": 4,
    "layers": 2,
    "steps": 2,
    "basis": 4,
    "edge_types": DEFAULT_SIZE,
    "fanouts": [2, 1],
    "k": 4,
}
VARIANTS = [
    *(("readouts", {"pooling": name}) for name in ("sum", "mean", "max", "set2set", "sort")),
    ("gin_jk", {"jump": "max"}),
]
CASES = [
    pytest.param(name, settings, id="-".join([name, *settings.values()]))
    for name, settings in [*((name, {}) for name in MODEL_FILES), *VARIANTS]
]


def build_small_model(name, settings, backend, size_overrides=SMALL_SIZES):
    """Returns the seeded model of `specs/models/{name}.mp` with small sizes and the hyperparameters `settings`."""
    [model] = [x for x in read_module(MODEL_FILES[name]).declarations.values() if x.keyword == "model"]
    sizes = {
        x.name: size_overrides.get(x.name, DEFAULT_SIZE)
        for x in model.hyperparameters
        if x.required or x.name in size_overrides
    }
    torch.manual_seed(0)
    return mpcompile.load(MODEL_FILES[name], backend=backend)[model.name](**sizes, **settings)
