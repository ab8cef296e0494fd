"""Compares the results and gradients of generated kernels with the reference interpreter."""

import torch

from mpcompile.backends.llvm import compile_program
from mpcompile.ir import build as b
from mpcompile.ir.autodiff import build_gradients
from mpcompile.ir.interpret import evaluate_values
from tests.support import op_cases as c
from tests.support.op_cases import assert_results_close, convert_to_arguments, op

LARGE_GRAPH = c.generate_multigraph([150, 1, 70], 5, 7)


def cast_to_float32(tensors):
    """Returns `tensors` with each floating-point tensor replaced by a float32 leaf that requires a gradient."""
    return [x.detach().float().requires_grad_() if x.is_floating_point() else x for x in tensors]


def assert_gradients_match(program, feeds, orders=1, convert=list, tolerance=1e-7):
    """Asserts that the kernels' outputs and first `orders` derivatives match the interpreter on each of `feeds`.

    The first derivative is the gradient of `sum(sin(outputs))`, and each further one is the gradient of the same
    function of the previous one. `convert` maps the list of input tensors before the call.
    """
    run = compile_program(program)
    leaves = [x.value for x in (*program.inputs, *program.parameters) if x.value.dtype == "float"]
    for feed in feeds:
        structure, seed, *tensors = convert_to_arguments(feed)
        tensors = convert(tensors)
        results, values = run(structure, seed, *tensors), program.roots
        assert_results_close(results, [getattr(x, "edges", x) for x in evaluate_values(values, feed)], tolerance)
        for order in range(orders):
            values = [op("sin", y) for y in values if y.dtype == "float"]
            values = build_gradients(values, [b.full(y.type, 1) for y in values], leaves)
            loss = sum(y.sin().sum() for y in results if y.is_floating_point())
            variables = [x for x in tensors if x.requires_grad]
            results = torch.autograd.grad(loss, variables, create_graph=order < orders - 1, materialize_grads=True)
            for actual, expected in zip(results, evaluate_values(values, feed), strict=True):
                assert_results_close(
                    [actual / (1 + abs(expected).max(initial=0))],
                    [expected / (1 + abs(expected).max(initial=0))],
                    tolerance,
                )
