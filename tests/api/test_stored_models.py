"""Models and a graph that were pickled by release 0.1.0 load, and reproduce their stored results."""

import gzip
import io

import pytest
import torch

from tests.support.backends import assert_values
from tests.support.paths import ROOT


@pytest.fixture
def stored():
    data = gzip.decompress((ROOT / "tests" / "samples" / "models-0.1.0.pt.gz").read_bytes())
    return torch.load(io.BytesIO(data), weights_only=False)


def test_stored_models_keep_their_keys_and_results(stored):
    for name, model in stored["models"].items():
        assert list(model.state_dict()) == stored["keys"][name]
        assert_values(model(stored["x"], stored["graph"]), stored["expected"][name], 1e-5)


def test_a_stored_lazy_model_takes_its_sizes_from_a_state_dict(stored):
    stored["lazy"].load_state_dict(stored["models"]["settled"].state_dict())
    assert_values(stored["lazy"](stored["x"], stored["graph"].edge_index), stored["expected"]["settled"], 1e-5)
