"""A training step and a sparse input for tests of the CPU kernels."""

import torch

from tests.support.kernel_assertions import cast_to_float32
from tests.support.op_cases import convert_to_arguments


def run_training_step(run, feed):
    """Calls the executable `run` on `feed` in float32, and returns its outputs and the first output's gradients."""
    structure, seed, *tensors = convert_to_arguments(feed)
    tensors = cast_to_float32(tensors)
    results = run(structure, seed, *tensors)
    leaves = [x for x in tensors if x.requires_grad]
    return [*results, *torch.autograd.grad(results[0], leaves, results[0].detach(), materialize_grads=True)]


def make_sparse_matrix(row_count, width):
    """Returns a random matrix of 3% density, with an empty row, a run of adjacent nonzeros and some dense rows."""
    x = torch.randn(row_count, width) * (torch.rand(row_count, width) < 0.03)
    x[1], x[2, -11:], x[200:203] = 0, 1.5, torch.randn(3, width)
    return x
