"""Tests that a new domain runs on every back end with only an op definition and a lowering rule."""

import numpy as np
import pytest

from mpcompile.backends import llvm, torch
from mpcompile.ir import OPS, IRError, make
from mpcompile.ir import build as b
from mpcompile.ir.domain import get_lineage, make_derived_type, make_edge_set_type
from mpcompile.ir.interpret import interpret_program
from mpcompile.ir.interpreter_inputs import DomainValue
from mpcompile.ir.stages import CORE
from mpcompile.ir.structure_requirements import find_structure_requirements
from mpcompile.ir.value import Op
from mpcompile.lowering import arrays, rules
from tests.support import onnx_assertions
from tests.support.op_cases import (
    GRAPHS,
    E,
    M,
    N,
    X,
    assert_results_close,
    build_program,
    convert_to_arguments,
    sample_inputs,
)


def evaluate_node_subset(feed, y, mask):
    return DomainValue(int(mask.sum()), origin=np.flatnonzero(mask))


def evaluate_edge_paths(feed, y, rows):
    edges = np.stack(np.nonzero(rows.edges[0][:, None] == rows.edges[1])[::-1])
    return DomainValue(edges.shape[1], edges)


def lower_edge_paths(y, edges):
    receivers, senders = arrays.join_segment_rows(edges.dst, edges.src)
    return arrays.Edges(senders, receivers)


@pytest.fixture
def new_domains(monkeypatch):
    for op in (
        Op(
            "node_subset",
            lambda mask: make_derived_type(mask.row_domain, "subset"),
            evaluate_node_subset,
            category="structure",
        ),
        Op("edge_paths", lambda edges: make_edge_set_type(edges, edges), evaluate_edge_paths, category="structure"),
    ):
        monkeypatch.setitem(OPS, op.name, op)
        monkeypatch.setitem(CORE.ops, op.name, op)
    monkeypatch.setitem(rules.VALUE_RULES, "node_subset", lambda y, mask: make("subset", mask))
    monkeypatch.setitem(rules.EDGE_SET_RULES, "edge_paths", lower_edge_paths)


def sum_neighbors(x, edge_set):
    return b.reduce(b.pointwise("tanh", b.gather(x, b.src(edge_set))), b.dst(edge_set))


def build_node_subset_roots():
    subset = make("node_subset", b.collapse(X, "sum") > 0)
    origin = make("origin", subset)
    mixed = sum_neighbors(b.gather(X, origin), make("pairs", subset))
    return [b.reduce(mixed, origin), b.reduce(mixed, b.batch(subset))]


def build_edge_path_roots():
    paths = make("edge_paths", E)
    return [sum_neighbors(M, paths), b.reduce(b.gather(M, b.src(paths)), b.batch(paths))]


@pytest.mark.parametrize("build_roots", [build_node_subset_roots, build_edge_path_roots])
@pytest.mark.parametrize("backend_name", ["llvm", "torch", "onnx"])
def test_new_domain_runs(new_domains, build_roots, backend_name):
    program = build_program(build_roots())
    feeds = [sample_inputs(program, GRAPHS[name]) for name in ("batch", "no_edges")]
    assert (find_structure_requirements(program).node_sets, find_structure_requirements(program).batch) == (
        ("node",),
        ("node",),
    )
    assert all(output.any() for output in interpret_program(program, feeds[0]).values())
    if backend_name == "onnx":
        onnx_assertions.assert_matches_interpreter(program, feeds)
    else:
        run = {"llvm": llvm, "torch": torch}[backend_name].compile_program(program)
        for feed in feeds:
            assert_results_close(run(*convert_to_arguments(feed)), interpret_program(program, feed).values())


def test_derived_edge_set_records_its_parent_and_endpoints():
    edges = b.edges("writes", b.nodes("author"), b.nodes("paper"))
    sampled = make("sample", make("reverse", edges), k=2, site=0)
    assert [x.info.derivation for x in get_lineage(sampled)] == ["subset", "reversal", None]
    assert sampled.endpoints == edges.endpoints[::-1]
    assert (edges.info.is_input, sampled.info.is_input) == (True, False)


def test_ops_reject_domains_of_another_category():
    for op, operands in [("pairs", [E]), ("reverse", [N]), ("origin", [E]), ("filter", [b.collapse(X, "sum") > 0])]:
        with pytest.raises(IRError):
            make(op, *operands)
