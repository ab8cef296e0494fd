"""Tests the generated standalone PyTorch source against the reference interpreter."""

import copy
from dataclasses import replace

import pytest
import torch

import mpcompile
from mpcompile.backends.torch import generate_standalone_source
from mpcompile.ir import Binding, Init, Parameter, Port, Program, make
from mpcompile.ir import build as b
from mpcompile.ir.interpret import interpret_program
from tests.support import op_cases as c
from tests.support.op_cases import CASES, GRAPHS, assert_results_close, build_program, sample_inputs
from tests.support.standalone_modules import call_standalone, instantiate_standalone

SUM = b.reduce(b.gather(c.X, c.SRC), c.DST)
EDGES = torch.tensor([[0, 1], [1, 0]])


@pytest.mark.parametrize("case", CASES)
def test_results_match_the_interpreter_in_both_modes(case):
    program = build_program([*CASES[case], c.X])
    module = instantiate_standalone(program).double()
    for graph, training in zip(GRAPHS.values(), [True, False] * 3, strict=True):
        torch.manual_seed(0)
        feed = replace(sample_inputs(program, graph, training), seed=int(torch.randint(2**31, ())))
        torch.manual_seed(0)
        assert_results_close(call_standalone(module.train(training), feed), interpret_program(program, feed).values())


def test_reserved_and_colliding_names_are_escaped():
    keys = ["type", "to.lambda", "lins.0.weight", "training", "forward.x"]
    inputs = [c.make_input(name, c.N, 3) for name in ("compute_root", "torch", "class", "dtype", "ε")]
    terms = [c.op("sqrt", x) * c.make_param(key, 3) for x, key in zip(inputs, keys, strict=True)]
    root = c.op("relu", sum(terms))
    outputs = (Port("property", root), Port("count", -root), Port("if", root))
    bindings = tuple(
        Binding(name, "let", x, None) for name, x in zip(["len", "F", "if", "__1", "t1"], terms, strict=True)
    )
    module = instantiate_standalone(replace(build_program([root], "F"), outputs=outputs, bindings=bindings))
    assert sorted(module.state_dict()) == sorted(keys)
    module.load_state_dict(dict.fromkeys(keys, torch.ones(3)))
    x = torch.full((2, 3), 4.0)
    result = copy.deepcopy(module).double().eval()(compute_root=x, torch=x, class_=x, dtype=x, ε=x)
    assert [y.unique().item() for y in (result.property, result.count, result.if_)] == [10, -10, 10]
    assert list(result._asdict()) == ["property", "count", "if_"]


def test_initialisers_and_buffer_updates():
    mean, calls = c.make_param("norm.mean", 3), make("param", name="norm.calls", dtype="int", shape=())
    parameters = (
        Parameter("u", c.make_param("u", 1000), Init("uniform", (2.0, 3.0))),
        Parameter("n", c.make_param("n", 1000), Init("normal", (5.0,))),
        Parameter("norm.mean", mean, Init("constant", (1.0, 2.0, 3.0)), False, mean + b.total(c.X)),
        Parameter("norm.calls", calls, Init("constant", (0.0,)), False, calls + 1),
    )
    module = instantiate_standalone(Program("Norm", (Port("x", c.X),), parameters, (Port("y", c.X * mean),)))
    assert [name for name, _ in module.named_parameters()] == ["u", "n"]
    assert 2 <= module.u.min() < 2.1 < 2.9 < module.u.max() <= 3 and 4 < module.n.std() < 6
    x = torch.ones(2, 3, requires_grad=True)
    module(x).sum().backward()
    assert x.grad.tolist() == [[1, 2, 3]] * 2
    assert module.eval()(x).tolist() == [[3, 4, 5]] * 2
    assert (module.norm.mean.tolist(), module.norm.calls.item(), module.norm.calls.dtype) == ([3, 4, 5], 1, torch.int64)


def test_an_optional_input_takes_its_default():
    program = build_program([b.reduce(b.gather(c.X, c.SRC) * c.W, c.DST)])
    default = b.gather(b.cast(b.count(c.DST), "float"), c.SRC) + 1
    module = instantiate_standalone(replace(program, inputs=(Port("x", c.X), Port("w", c.W, default=default))))
    assert module(torch.ones(2, 3), EDGES)[:, 0].tolist() == [2, 2]
    assert module(torch.ones(2, 3), EDGES, torch.tensor([3.0, 5.0]))[:, 0].tolist() == [5, 3]


def test_bipartite_inputs_accept_pairs_and_size():
    senders, receivers = b.nodes("a"), b.nodes("b")
    x, y, edges = c.make_input("x", senders), c.make_input("y", receivers), b.edges("edges", senders, receivers)
    module = instantiate_standalone(build_program([b.reduce(b.gather(x, b.src(edges)), b.dst(edges)) + y]))
    assert module((torch.tensor([1.0, 2.0]), torch.ones(3)), EDGES).tolist() == [3, 2, 1]
    assert module(torch.tensor([1.0, 2.0]), EDGES).tolist() == [3, 3]
    module = instantiate_standalone(build_program([b.reduce(b.gather(x, b.src(edges)), b.dst(edges))]))
    assert module((torch.tensor([1.0, 2.0]), torch.ones(3)), EDGES).tolist() == [2, 1, 0]
    assert module(torch.tensor([1.0, 2.0]), EDGES, size=(2, 4)).tolist() == [2, 1, 0, 0]


def build_layer_and_standalone(name, *args, **shapes):
    """Returns the layer `name` of `std.conv`, and an instance of its standalone source with the same weights."""
    model, namespace = getattr(mpcompile.load("std.conv", backend="torch"), name)(*args), {}
    exec(
        generate_standalone_source(
            model._blueprint.specialize_for_export((), shapes), model._blueprint.enumerate_absent_input_variants(shapes)
        ),
        namespace,
    )
    standalone = namespace[name]()
    standalone.load_state_dict(model.state_dict())
    return model, standalone


@pytest.mark.parametrize(
    ("name", "args", "shapes"),
    [("SAGEConv", [3, 4], {}), ("GATConv", [3, 4], {}), ("WLConvContinuous", [], {"x": [3]})],
)
def test_destination_features_may_be_shared_passed_or_none(name, args, shapes):
    (model, standalone), (x, y) = build_layer_and_standalone(name, *args, **shapes), torch.randn(2, 3, 3)
    edges = torch.tensor([[0, 1, 2], [1, 0, 0]])
    for arguments in (x, (x, y), (x, None)):
        torch.testing.assert_close(standalone(arguments, edges), model(arguments, edges))


def test_a_shape_may_depend_on_which_inputs_are_passed():
    (model, standalone), x = build_layer_and_standalone("PointNetConv", torch.nn.Linear(7, 2), x=[4]), torch.randn(2, 7)
    for arguments in ((x[:, :4], x[:, 4:], EDGES), (None, x, EDGES)):
        torch.testing.assert_close(standalone(*arguments), model(*arguments))


def test_autocast_changes_nothing_and_runs_a_subclass_once():
    _, standalone = build_layer_and_standalone("SAGEConv", 3, 4)

    class Doubled(type(standalone)):
        def forward(self, *args):
            return 2 * super().forward(*args)

    x, doubled = torch.randn(2, 3), Doubled()
    with torch.autocast("cpu"):
        cast = doubled(x, EDGES)
    assert torch.equal(cast, doubled(x, EDGES))


def test_half_precision_accumulates_in_float32():
    module = instantiate_standalone(build_program([SUM, make("mean", b.gather(c.X, c.SRC) * 40_000, c.DST)]))
    total, mean = module(torch.ones(1, 3, dtype=torch.float16), torch.zeros(2, 3000, dtype=torch.int32))
    assert (total.dtype, total[0, 0].item(), mean[0, 0].item()) == (torch.float16, 3000, 40_000)


def test_a_seed_is_drawn_only_when_it_is_used():
    module, state = instantiate_standalone(build_program(CASES["random"][:1])), torch.get_rng_state()
    module.eval()(torch.ones(2, 2, 3))
    assert torch.equal(state, torch.get_rng_state())
    assert not torch.equal(module.train()(torch.ones(20, 2, 3)), module(torch.ones(20, 2, 3)))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"edge_index": torch.tensor([[0, -1], [1, 0]])}, r"edge_index\[0, 1\] is -1"),
        ({"edge_index": torch.tensor([[0, 1], [2, 0]])}, r"edge_index\[1, 0\] is 2"),
        ({"edge_index": torch.zeros(3, 2).long()}, r"`edge_index` must have shape \[2, edges\]"),
        ({"edge_index": EDGES.float()}, "`edge_index` must hold integers"),
        ({"batch": torch.tensor([0, 1])}, "joins graphs 0 and 1"),
        ({"batch": torch.tensor([1, 1]), "num_graphs": 1}, r"batch\[0\] is 1"),
        ({"num_graphs": 2}, "`batch` is needed"),
        ({"batch": torch.tensor([0])}, "disagree on the number of rows"),
        ({"x": torch.ones(2, 1)}, r"`x` must have shape \[2, 3\], not \[2, 1\]"),
    ],
)
def test_bad_arguments_raise_clear_errors(overrides, message):
    with pytest.raises((IndexError, ValueError, TypeError), match=message):
        instantiate_standalone(build_program([b.reduce(SUM, c.BATCH)]))(
            **{"x": torch.ones(2, 3), "edge_index": EDGES, **overrides}
        )


def test_the_unselected_branch_adds_no_gradient():
    x = c.make_input("x", c.N, 3)
    branch = b.collapse(c.op("log", b.contract(x, c.WEIGHT, "i,oi->o") * b.collapse(x, "max")), "sum")
    module = instantiate_standalone(build_program([b.where(b.is_finite(b.collapse(x, "sum")), branch, 0)]))
    module.load_state_dict({"lin.weight": torch.ones(4, 3)})
    module(torch.tensor([[1.0, 1.0, 2.0], [torch.nan, 0.0, 0.0]])).sum().backward()
    assert module.lin.weight.grad.tolist() == [[0.25, 0.25, 0.5]] * 4
