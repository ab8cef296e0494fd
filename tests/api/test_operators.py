"""`mpcompile::run` and `mpcompile::gradients` are pure functions of their arguments."""

import json
import weakref
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from mpcompile.api import operators
from tests.support.backends import Backend

SPEC = """
  input x: node[4]
  param lin = Linear(4, 3)
  param norm = BatchNorm(3)
  let z = lin(x)
  aggregate a = sum(softmax(z[src] * z[dst]) * z[src]) + max(z[src])
  output y = dropout(tanh(norm(a)), 0.5)
"""


@pytest.fixture(params=["kernels", "torch"])
def arguments(request):
    """Returns the arguments of `mpcompile::run` in a training step."""
    model, inputs = Backend(request.param).build(SPEC, training=True), (torch.randn(9, 4), torch.randint(9, (2, 30)))
    interpreter = torch.fx.Interpreter(make_fx(model)(inputs[0].requires_grad_(), inputs[1]), False)
    interpreter.run(*inputs)
    [node] = interpreter.graph.find_nodes(op="call_function", target=torch.ops.mpcompile.run.default)
    plan, tensors, counts, device, grad_indices = interpreter.fetch_args_kwargs_from_env(node)[0]
    tensors = [x.detach().clone().requires_grad_(i in grad_indices) for i, x in enumerate(tensors)]
    return plan, tensors, list(counts), device, list(grad_indices)


def get_gradient_arguments(arguments, tensors, buffer):
    plan, _, counts, _, grad_indices = arguments
    cotangent = torch.linspace(-1, 1, 27).view(9, 3).clone().requires_grad_()
    return plan, [*tensors, cotangent], counts, buffer, json.dumps([[grad_indices, [0]]])


def test_operators_pass_opcheck(arguments):
    torch.library.opcheck(operators.run, arguments)
    torch.library.opcheck(operators.run, (*arguments[:-1], []))
    buffer = operators.run(*arguments)[-1]
    torch.library.opcheck(operators.gradients, get_gradient_arguments(arguments, arguments[1], buffer))


@torch.no_grad()
def test_gradients_read_no_memory_of_the_forward_call(arguments):
    plan, tensors, *rest = arguments
    copies = [x.clone() for x in tensors]
    *outputs, buffer = operators.run(plan, copies, *rest)
    storages = [weakref.ref(x.untyped_storage()) for x in (*copies, *outputs)]
    for x in (*copies, *outputs):
        x.zero_()
    del x, copies, outputs
    assert not any(storage() is not None for storage in storages)

    # A copy of the buffer has no cached autograd graph, so its call repeats the forward pass.
    expected = operators.gradients(*get_gradient_arguments(arguments, tensors, buffer.clone()))
    transposed = [x.t().contiguous().t() for x in tensors]
    torch.testing.assert_close(operators.gradients(*get_gradient_arguments(arguments, transposed, buffer)), expected)


@torch.no_grad()
def test_gradients_read_intermediate_values_from_the_buffer(arguments):
    buffer = operators.run(*arguments)[-1]
    assert buffer.any()
    gradient_arguments = get_gradient_arguments(arguments, arguments[1], buffer)
    expected = operators.gradients(*gradient_arguments)[0]
    floats = buffer.view(torch.float32)
    floats[floats.abs() > 1e-3] *= 2
    assert not torch.allclose(operators.gradients(*gradient_arguments)[0], expected)


@pytest.mark.parametrize("backend_name", ["kernels", "torch"])
def test_exported_program_has_second_and_third_derivatives(backend_name):
    model = Backend(backend_name).build("input x: node[2]\naggregate a = sum(sin(x[src] * x[dst]))\noutput a")
    x, edge_index = torch.randn(5, 2, dtype=torch.float64, requires_grad=True), torch.randint(5, (2, 9))

    def compute_derivatives(module):
        results = [module(x, edge_index)]
        for _ in range(3):
            results += torch.autograd.grad(results[-1].cos().sum(), x, create_graph=True)
        return results

    exported = torch.export.export(model, (x, edge_index)).module()
    torch.testing.assert_close(compute_derivatives(exported), compute_derivatives(model))


def test_gradients_do_not_read_the_forward_calls_lookup_keys():
    """The eager back end stores an index of this many rows on its autograd nodes, outside the saved tensors."""
    model = Backend("torch").build("input k: node int\nparam table: [3, 4] = normal(1)\noutput y = table[k]")
    keys = torch.randint(3, (20_000,))
    calls = []
    with mock.patch.object(operators, "run", lambda *args: calls.append(args) or torch.ops.mpcompile.run(*args)):
        make_fx(model)(keys)
    plan, _, counts, device, grad_indices = calls[0]
    table, forward_keys = model.table.detach(), keys.clone()
    buffer = operators.run(plan, [forward_keys, table], counts, device, grad_indices)[-1]
    forward_keys.zero_()
    tensors = [keys, table, torch.ones(len(keys), 4)]
    [gradient] = operators.gradients(plan, tensors, counts, buffer, json.dumps([[grad_indices, [0]]]))
    assert gradient[:, 0].tolist() == keys.bincount().tolist()


def test_operators_run_in_inference_mode(arguments):
    plan, tensors, *rest = arguments
    with torch.no_grad():
        expected = operators.gradients(*get_gradient_arguments(arguments, tensors, operators.run(*arguments)[-1]))
    with torch.inference_mode():
        copies = [x.clone() for x in tensors]
        buffer = operators.run(plan, copies, *rest)[-1]
        for residual_buffer in (buffer, buffer.clone()):
            torch.testing.assert_close(
                operators.gradients(*get_gradient_arguments(arguments, copies, residual_buffer)), expected
            )
