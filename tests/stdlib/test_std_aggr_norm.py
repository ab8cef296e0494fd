"""Tests `std.aggr` and `std.norm` against PyG.

With MPCOMPILE_EXHAUSTIVE=1, every case runs on both back ends and in ONNX.
"""

import inspect
from functools import cache

import pytest
import torch
import torch_geometric.nn as pyg

import mpcompile
from mpcompile.elaborate import read_module
from tests.support.aggr_norm_cases import AGGREGATIONS, CASES_BY_LIBRARY, NORMS, ORDER_DEPENDENT, AggrNormInputs
from tests.support.backends import OnnxModel, assert_values, make_floats
from tests.support.conv_inputs import generate_edge_index
from tests.support.pyg_comparison import (
    EXHAUSTIVE,
    assert_initialization_matches,
    assert_tensors_close,
    run_forward_backward,
)

pytestmark = pytest.mark.filterwarnings("error::mpcompile.SpecWarning")

CASES = [*AGGREGATIONS, *NORMS]
FIRST_CASES = {case.name: case for case in reversed(CASES)}
LIBRARY_BY_LAYER = {case.name: name for name, table in CASES_BY_LIBRARY.items() for case in table}
NEIGHBOUR_SPEC = "model M(aggr) {{\n input x: node[4]\n {} aggregate a = aggr(x[src])\n output a }}"
ALLOW_ANNOTATION = '@allow("order-dependent")\n'


@cache
def load_library(name, backend="torch", allow=()):
    return mpcompile.load(name, backend=backend, allow=allow)


def build_layer(case, backend="torch"):
    return case.build(
        load_library(LIBRARY_BY_LAYER[case.name], backend, ("order-dependent",) * (case.name in ORDER_DEPENDENT))
    )


def make_test_param(case, *rest):
    """Returns a pytest parameter for `case` and `rest`, whose id numbers the cases of each layer."""
    occurrence = [x for x in CASES if x.name == case.name].index(case)
    return pytest.param(case, *rest, id="-".join([case.name, str(occurrence), *rest]))


def select_test_params(cases):
    """Returns pytest parameters for the first of `cases` of each layer, or for all in an exhaustive run."""
    return [make_test_param(case) for case in cases if EXHAUSTIVE or case is FIRST_CASES[case.name]]


def select_backends(case):
    """Returns the back ends for `case`: kernels for a layer's first case, else eager; both if exhaustive."""
    return ["auto", "torch"] if EXHAUSTIVE else ["auto" if case is FIRST_CASES[case.name] else "torch"]


def build_reference_and_layer(case, backend="torch"):
    """Returns PyG's layer and the compiled layer for `case`, with equal weights.

    Every weight is perturbed, since PyG initialises many to 0 or 1. Layers with dropout are in evaluation mode.
    """
    reference, compiled = case.build(), build_layer(case, backend)
    with torch.no_grad():
        for x in reference.parameters():
            x += 0.3 * torch.randn_like(x)
    compiled.load_state_dict(reference.state_dict())
    return (layer.train("dropout" not in case.kwargs) for layer in (reference, compiled))


@pytest.mark.parametrize(
    ("case", "name"), [make_test_param(case, name) for case in CASES for name in select_backends(case)]
)
def test_outputs_and_gradients_match_pyg(case, name):
    reference, compiled = build_reference_and_layer(case, name)
    inputs = AggrNormInputs(case, [5, 2, 7] if case in NORMS else [5, 0, 1, 7, 2, 0])
    frozen = {key: x for key, x in reference.double().named_parameters() if not x.requires_grad}
    for training in (True, False) if case in NORMS else (compiled.training,):
        expected = run_forward_backward(reference.train(training), inputs, torch.float64) | frozen
        assert_tensors_close(run_forward_backward(compiled.train(training), inputs, torch.float32), expected)


@pytest.mark.parametrize("case", select_test_params(CASES))
def test_onnx_matches_pyg_at_other_sizes(case):
    reference, compiled = (layer.eval() for layer in build_reference_and_layer(case))
    shapes = {name: [4] for name, _ in compiled._blueprint.open_inputs}
    session = OnnxModel(compiled, inputs=["p"] * ("p=" in case.inputs), shapes=shapes).session
    for sizes in ([3], [2, 9, 0, 4]):
        inputs = AggrNormInputs(case, sizes)
        batch = inputs.tensors.get("index", torch.zeros(sum(sizes), dtype=torch.long))
        available = {"batch": batch, "num_graphs": torch.tensor(len(sizes)), "p": torch.tensor(3.0)} | inputs.tensors
        [actual] = session.run(None, {x.name: available[x.name].numpy() for x in session.get_inputs()})
        assert_tensors_close(
            {"out": torch.from_numpy(actual)}, {"out": inputs.call_layer(reference, inputs.tensors)[0]}
        )


@pytest.mark.parametrize("case", select_test_params(AGGREGATIONS))
def test_aggregation_over_neighbours_matches_pyg(case):
    if case.name == "SetTransformerAggregation":
        case = next(x for x in AGGREGATIONS if x.kwargs.get("num_encoder_blocks") == 0)
    reference, compiled = (layer.eval() for layer in build_reference_and_layer(case))
    model = mpcompile.loads(NEIGHBOUR_SPEC.format(ALLOW_ANNOTATION * (case.name in ORDER_DEPENDENT))).M(compiled).eval()
    x, edges = torch.randn(9, 4), generate_edge_index(9, 9, repeated_loops=True)
    inputs = AggrNormInputs(case, edges[1].bincount(minlength=9).tolist())
    messages = x[edges[0, edges[1].argsort(stable=True)]]
    assert_tensors_close(
        {"out": model(x, edges)}, {"out": inputs.call_layer(reference, inputs.tensors | {"x": messages})[0]}
    )


def test_norms_inside_a_spec():
    text = """
    from std.norm import GraphNorm, PairNorm
    model M {
      input x: node[4]
      param norm = GraphNorm(4) as ""
      output y = PairNorm()(norm(x))
    }"""
    x, batch = torch.randn(6, 4), torch.tensor([1, 0, 1, 0, 0, 1])
    assert_values(mpcompile.loads(text).M()(x, batch), pyg.PairNorm()(pyg.GraphNorm(4)(x, batch), batch).detach())


@pytest.mark.parametrize("case", select_test_params(CASES))
def test_initialization_matches_pyg(case):
    assert_initialization_matches(case, build_layer(case))


def test_the_libraries_cover_all_pyg_layers():
    unsupported = {"Aggregation", "LCMAggregation", "PatchTransformerAggregation"}
    assert set(load_library("std.aggr")) == set(pyg.aggr.__all__) - unsupported == {case.name for case in AGGREGATIONS}
    assert set(load_library("std.norm")) >= set(pyg.norm.__all__) == {case.name for case in NORMS}


@pytest.mark.parametrize("name", sorted(FIRST_CASES))
def test_arguments_and_defaults_match_pyg(name):
    module = read_module(LIBRARY_BY_LAYER[name])
    declared = (module.imports | module.declarations)[name].syntax.parameters
    compiled = [(x.name.name, x.default.value if x.default else inspect.Parameter.empty) for x in declared]
    reference = inspect.signature(getattr(pyg, name)).parameters.values()
    reference = [(x.name, x.default) for x in reference if x.kind is x.POSITIONAL_OR_KEYWORD and x.name != "device"]
    assert compiled[: len(reference)] == reference


@pytest.mark.parametrize("name", ORDER_DEPENDENT)
def test_order_dependent_aggregations_are_rejected_unless_allowed(name):
    with pytest.raises(mpcompile.SpecError, match="order-dependent"):
        FIRST_CASES[name].build(load_library("std.aggr"))
    with pytest.raises(mpcompile.SpecError, match="order-dependent"):
        mpcompile.loads(NEIGHBOUR_SPEC.format("")).M(build_layer(FIRST_CASES[name]))


@pytest.mark.parametrize(
    ("name", "args", "option", "value"),
    [
        ("LSTMAggregation", (4, 3), "bidirectional", True),
        ("Set2Set", (4, 2), "dropout", 0.5),
        ("MultiAggregation", (["sum", "max"],), "mode_kwargs", {"mode_kwargs": 1}),
        ("SoftmaxAggregation", (), "channels", 4),
        ("BatchNorm", (4,), "track_running_stats", False),
        ("DiffGroupNorm", (4, 2), "track_running_stats", False),
        ("HeteroBatchNorm", (4, 2), "track_running_stats", False),
        ("HeteroBatchNorm", (4, 2), "momentum", None),
        ("GraphNorm", (4,), "device", "cpu"),
    ],
)
def test_an_unsupported_option_is_rejected_by_name(name, args, option, value):
    with pytest.raises(mpcompile.SpecError) as caught:
        load_library(LIBRARY_BY_LAYER[name])[name](*args, **{option: value})
    assert f"`{option}`" in caught.value.diagnostics[0].message


def test_pyg_segment_arguments_are_accepted():
    total, x = load_library("std.aggr").SumAggregation(), make_floats([1], [2], [4])
    index, ptr = torch.tensor([0, 0, 2]), torch.tensor([0, 2, 2, 3, 3])
    calls = [
        total(x, index, dim_size=4),
        total(x, index, None, 4, -2),
        total(x, index, 4),
        total(x, batch=index, num_graphs=4),
        total(x=x, index=index, ptr=ptr, dim=0),
        total(x, ptr=ptr),
        total(x, None, ptr),
    ]
    for actual in calls:
        assert_values(actual, [[3], [0], [4], [0]])
    assert_values(total(x), [[7]])
    with pytest.raises(ValueError, match="`dim` cannot be 1"):
        total(x, index, dim=1)
    with pytest.raises(ValueError, match="`ptr` must start at 0"):
        total(x, ptr=ptr.flip(0))


def test_known_pyg_bugs_are_not_reproduced():
    aggr = load_library("std.aggr", "auto")
    assert_values(aggr.StdAggregation()(make_floats([10000, 0], [10001, 0.006])), [[0.5, 0.003]], 1e-6)
    for x in (make_floats([1, 5], [2, 5]), make_floats([2, 5], [1, 5])):
        assert_values(aggr.SortAggregation(1)(x), [[2, 5]])
    x, index = torch.randn(5, 4), torch.tensor([0, 1, 0, 1, 1])
    pool = aggr.SetTransformerAggregation(4, 2, heads=2)
    assert_values(pool(x.where(index[:, None] == 0, torch.nan), index)[:1], pool(x[index == 0]).detach())


def test_batch_norm_takes_a_single_row_as_pyg_does():
    reference, compiled = (
        layer_class(4, allow_single_element=True) for layer_class in (pyg.BatchNorm, load_library("std.norm").BatchNorm)
    )
    for x in (torch.randn(5, 4), torch.randn(1, 4)):
        assert_values(compiled(x), reference(x).detach())
    assert_tensors_close(compiled.state_dict(), reference.state_dict())
