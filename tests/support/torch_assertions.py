"""Compares the derivatives of the `torch` back end with those of the IR's automatic differentiation."""

import torch

from mpcompile.backends.torch import compile_program
from mpcompile.ir import build as b
from mpcompile.ir.autodiff import build_gradients
from mpcompile.ir.interpret import evaluate_values
from tests.support.op_cases import assert_results_close, build_program, convert_to_arguments, op, sample_inputs


def assert_derivatives_match(root, graph, **arrays):
    """Asserts that the first two derivatives of `root` on `graph` are finite and match the interpreter.

    The first is the gradient of `sum(sin(root))`, and the second is the gradient of the same function of the first.
    `arrays` supplies inputs by name.
    """
    program = build_program([root]).specialize_mode(True)
    feed = sample_inputs(program, graph, **arrays)
    structure, seed, *tensors = convert_to_arguments(feed)
    leaves = [x.value for x in (*program.inputs, *program.parameters) if x.value.dtype == "float"]
    results, values = compile_program(program)(structure, seed, *tensors), program.roots
    for _ in range(2):
        values = build_gradients([op("sin", y) for y in values], [b.full(y.type, 1) for y in values], leaves)
        variables = [x for x in tensors if x.requires_grad]
        loss = sum(y.sin().sum() for y in results) + sum(x[..., None][..., :0].sum() for x in variables)
        results = torch.autograd.grad(loss, variables, create_graph=True)
        assert all(x.isfinite().all() for x in results)
        assert_results_close(results, evaluate_values(values, feed), 1e-7)
