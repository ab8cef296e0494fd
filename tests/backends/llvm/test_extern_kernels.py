"""Tests the CPU's extern kernels: large matmuls, attention over pairs, and fallbacks to PyTorch."""

import math
import threading

import pytest
import torch

import mpcompile
from mpcompile.backends.llvm import attention, extern_kernels, jit, runtime_kernels
from mpcompile.backends.llvm.contractions import Contraction
from mpcompile.ir import make
from tests.support import op_cases as c

CPU_FEATURES = {"host": None, "avx": "+avx,+sse2", "neon": "+neon"}


@pytest.fixture(params=CPU_FEATURES)
def cpu_features(request, monkeypatch):
    """Makes the JIT use the vector widths of the host, of AVX and of NEON in turn."""
    if features := CPU_FEATURES[request.param]:
        monkeypatch.setattr(jit, "get_host_features", lambda: jit.parse_cpu_features(features))


def make_strided_tensor(*shape, dtype):
    """Returns a tensor of `shape` with a random axis order in memory and possibly gaps between elements.

    Its elements are small integers, so sums are exact.
    """
    order, step = torch.randperm(len(shape)).tolist(), int(torch.randint(1, 3, ()))
    x = torch.randint(-9, 10, [*(shape[axis] for axis in order), step], dtype=dtype)[..., 0]
    return x.permute([order.index(axis) for axis in range(len(shape))])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("counts", [[0, 0, 0], [1, 0, 0], [50, 0, 75]])
def test_contractions_match_einsum(counts, dtype, cpu_features):
    sizes, counts = {"i": 300, "o": 401, "h": 3, "c": 2, "k": 17, "z": 0, "u": 1}, torch.tensor(counts)
    row_types, row_count = torch.repeat_interleave(counts), int(counts.sum())
    table, one_hot_types = make("table_rows", size=3), torch.nn.functional.one_hot(row_types, 3).double()
    for spec in (
        "i,oi->o",
        "hi,hik->hk",
        "ci,ik->kc",
        "ci,hik->hck",
        "kh,hck->hc",
        "i,k->ki",
        "z,zk->k",
        "i,iu->u",
        "k,k->",
    ):
        left, right, out = spec.replace("->", ",").split(",")
        shapes = [tuple(sizes[x] for x in subscripts) for subscripts in (left, right, out)]
        x, w, g = c.make_input("x", c.N, *shapes[0]), c.make_param("w", *shapes[1]), c.make_input("g", c.N, *shapes[2])
        ws, n = c.make_input("ws", table, *shapes[1]), c.make_input("n", table)
        xs, gs = (make_strided_tensor(row_count, *shapes[i], dtype=dtype) for i in (0, 2))
        matrices, one = make_strided_tensor(3, *shapes[1], dtype=dtype), make_strided_tensor(*shapes[0], dtype=dtype)
        gradient_spec = f"{left},{out}->{right}"
        cases = [
            (make("contract", x, w, spec=spec), [xs, matrices[1]], f"N{left},{right}->N{out}"),
            (make("contract", c.make_param("v", *shapes[0]), w, spec=spec), [one, matrices[1]], spec),
            (make("total_product", x, g, spec=gradient_spec), [xs, gs], f"N{left},N{out}->{right}"),
            (
                make("kind_product", x, ws, n, spec=spec, shape=shapes[2]),
                [xs, matrices, counts],
                f"NT,N{left},T{right}->N{out}",
            ),
            (
                make("kind_total", x, g, n, spec=gradient_spec, shape=shapes[1]),
                [xs, gs, counts],
                f"NT,N{left},N{out}->T{right}",
            ),
        ]
        for y, arrays, formula in cases:
            expected = torch.einsum(formula, *[one_hot_types] * (len(arrays) - 2), *(x.double() for x in arrays[:2]))
            multiply = Contraction(y)
            assert torch.equal(multiply(*arrays).double(), expected), formula
            arrays[0].neg_()
            assert torch.equal(multiply(*arrays).double(), -expected), formula


@pytest.mark.parametrize("nodes", [0, 20, 250])
def test_large_stacked_weights_match_the_eager_backend(nodes):
    """With so few nodes, some degrees do not occur."""
    conv, eager = (mpcompile.load("std.conv", backend=x).MFConv(130, 140, 6).double() for x in ("auto", "torch"))
    eager.load_state_dict(conv.state_dict())
    x, edges = torch.randn(nodes, 130).double().requires_grad_(), torch.randint(max(nodes, 1), (2, nodes))
    results = [[y := f(x, edges), *torch.autograd.grad(y.sin().sum(), [x, *f.parameters()])] for f in (conv, eager)]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("nodes", [20, 250])
def test_equal_gradients_do_not_share_memory(nodes):
    text = "model M {\n input x: node[700]\n param u: [700, 400] = glorot\n param v: [700, 400] = glorot\n"
    model, x = mpcompile.loads(text + "output y = x @ (u + v)\n}").M(), torch.randn(nodes, 700)
    by_u, by_v = torch.autograd.grad(model(x).sum(), [model.u, model.v])
    by_u.zero_()
    torch.testing.assert_close(by_v, x.sum(0)[:, None].expand(-1, 400), rtol=0, atol=1e-4)


def run_fused_attention(g, q, k, v, batch):
    """Returns the output of the attention kernel, and its gradients for the cotangent `g`."""
    csr = runtime_kernels.build_csr(batch, 9)
    return attention.attend(q, k, v, batch, csr), attention.attend_gradient(g, q, k, v, batch, csr)


@pytest.mark.parametrize(("dtype", "keys", "values"), [(torch.float32, 5, 35), (torch.float64, 16, 1)])
def test_fused_attention_matches_dense_attention(dtype, keys, values, cpu_features):
    """The nodes of the graphs are interleaved. One graph has a NaN, and in another all scores of a query are -inf."""
    batch = torch.repeat_interleave(torch.tensor([70, 0, 1, 32, 33, 5, 2]))[torch.randperm(143)]
    g, q, k, v = (torch.randn(143, 2, width, dtype=dtype) for width in (values, keys, keys, values))
    operands = [x.double().requires_grad_() for x in (q.clone(), k.clone(), v.clone())]
    scores = torch.einsum("ihd,jhd->hij", *operands[:2]).masked_fill(batch[:, None] != batch, -math.inf)
    out = torch.einsum("hij,jhe->ihe", scores.softmax(-1), operands[2])
    expected = out, torch.cat(torch.autograd.grad(out, operands, g.double()), -1)
    k[batch == 5], q[batch == 6], k[batch == 6] = math.nan, -math.inf, 1
    actual = run_fused_attention(g, q, k, v, batch)
    for x, y in zip(actual, expected, strict=True):
        torch.testing.assert_close(x[batch < 5].double(), y[batch < 5], rtol=0, atol=300 * torch.finfo(dtype).eps)
    assert actual[0][batch == 5].isnan().all() and not actual[0][batch == 6].any()
    assert [len(x) for x in run_fused_attention(*(x[:0] for x in (g, q, k, v, batch)))] == [0, 0]


def test_single_thread_limit_is_thread_local_and_restored():
    def record_thread_counts():
        other = threading.Thread(target=lambda: actual.append(torch.get_num_threads()))
        other.start()
        other.join()
        actual.append(torch.get_num_threads())
        raise KeyError

    actual, before = [], torch.get_num_threads()
    with pytest.raises(KeyError):
        extern_kernels.run_single_threaded(record_thread_counts)
    assert [*actual, torch.get_num_threads()] == [before, 1, before]
