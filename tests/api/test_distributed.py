"""Training on two ranks over loopback gives the same weights as training in one process."""

import os
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import mpcompile
from tests.support.paths import ROOT

TASKS = ("molecules", "seeds")
RANK_SCRIPT = """
import sys, torch, torch.distributed as dist, distributed
dist.init_process_group("gloo")
for task in sys.argv[1:3]:
    options = distributed.parse_options([f"{task}.npz", "--task", task, *sys.argv[3:]])
    dist.barrier()  # The kernel cache is empty, so both ranks now compile the same kernels.
    torch.save(distributed.train_model(options, "cpu").state_dict(), f"{task}{dist.get_rank()}.pt")
dist.destroy_process_group()
"""
# Batch statistics and dropout differ from rank to rank, so the comparison runs in evaluation mode.
OPTIONS = ["--epochs", "2", "--batch-size", "8", "--eval-mode"]


@pytest.fixture
def single_process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def write_data(directory):
    rings = torch.arange(24 * 5)
    edges = torch.stack([rings, rings // 5 * 5 + (rings + 1) % 5])
    files = {
        "molecules": {"edge_index": edges, "edge_attr": torch.ones(120, 1), "ptr": torch.arange(0, 121, 5)},
        "seeds": {"edge_index": torch.randint(120, (2, 150)), "train_mask": torch.arange(120) % 5 == 0},
    }
    for (task, arrays), labels in zip(files.items(), (24, 120), strict=True):
        np.savez(directory / task, x=torch.randn(120, 4), y=torch.randint(2, (labels,)), **arrays)


def test_two_ranks_match_one_process(tmp_path, monkeypatch, single_process_group):
    write_data(tmp_path)
    (tmp_path / "rank.py").write_text(RANK_SCRIPT)
    paths = os.pathsep.join([str(ROOT / "examples"), str(ROOT)])
    environment = {**os.environ, "MPCOMPILE_CACHE": str(tmp_path / "cache"), "PYTHONPATH": paths}
    loopback = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *loopback, "--nproc-per-node", "2"]
    subprocess.run([*torchrun, "rank.py", *TASKS, *OPTIONS], cwd=tmp_path, env=environment, check=True, timeout=300)
    assert any((tmp_path / "cache").iterdir())

    monkeypatch.syspath_prepend(ROOT / "examples")
    example = runpy.run_path(str(ROOT / "examples" / "distributed.py"))
    for task in TASKS:
        arguments = [str(tmp_path / f"{task}.npz"), "--task", task, *OPTIONS]
        single_process, untrained = (
            example["train_model"](example["parse_options"](arguments + extra_arguments), "cpu").state_dict()
            for extra_arguments in ([], ["--epochs", "0"])
        )
        first, second = (torch.load(tmp_path / f"{task}{rank}.pt") for rank in (0, 1))
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        torch.testing.assert_close(first, single_process)
        assert max((single_process[key] - untrained[key]).abs().max() for key in single_process) > 1e-3


def test_ddp_supports_buffers_and_unused_parameters(single_process_group):
    conv = mpcompile.load("std.conv").GATConv(4, 3, edge_dim=2)
    norm = mpcompile.load("std.prelude").BatchNorm(3)
    first, second = DistributedDataParallel(conv, find_unused_parameters=True), DistributedDataParallel(norm)
    for _ in range(2):
        second(first(torch.randn(5, 4), torch.randint(5, (2, 9)))).sin().sum().backward()
    assert (conv.lin_edge.weight.grad, norm.num_batches_tracked) == (None, 2)
    assert conv.lin.weight.grad.any()
