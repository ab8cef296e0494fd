"""Registers the shared fixtures, seeds PyTorch for each test, and verifies the IR after every pass."""

import pytest
import torch

from mpcompile.ir.verify import verify_pass_result
from mpcompile.transforms.pass_manager import observe_passes

pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.support.fixtures", "tests.support.command_line"]


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _verify_after_every_pass():
    with observe_passes(lambda completed, *programs: verify_pass_result(completed.name, completed.stage, *programs)):
        yield
