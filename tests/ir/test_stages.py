"""Tests the registration of ops by stage."""

from dataclasses import replace

import pytest

from mpcompile.backends import llvm, onnx, torch  # noqa: F401 (they define ops)
from mpcompile.ir import OPS, stages


def test_duplicate_name_is_rejected():
    original = OPS["gather"]
    with pytest.raises(ValueError, match="`torch` cannot define `gather`"):
        stages.TORCH.register_op(replace(original, category="row"))
    assert OPS["gather"] is original and "gather" not in stages.TORCH.ops


def test_stage_admits_the_ops_of_its_bases_only():
    assert all(map(stages.KERNEL.admits_op, ["gather", "attend", "argsort", "matmul"]))
    assert not any(map(stages.CORE.admits_op, ["attend", "argsort", "matmul"]))
    assert stages.TORCH.ops and not any(map(stages.ONNX.admits_op, stages.TORCH.ops))
