"""Tests the receptive field against the reference interpreter, on subgraphs and on perturbed graphs."""

from dataclasses import replace

import numpy as np
import pytest

from mpcompile.analysis.receptive import Step, receptive_field
from mpcompile.elaborate import Instance, Source, instantiate, load_module
from mpcompile.ir import InterpreterInputs
from mpcompile.ir.interpret import interpret_program
from mpcompile.ir.structure_requirements import find_structure_requirements
from tests.fuzz.generator import generate_spec

IN, OUT = Step("edges", True), Step("edges", False)
SUM = "aggregate h = sum(h[src])\n"
GCN = "let l = self_loops(edges)\nlet d = degree(l)\naggregate h over l = sum(h[src] / sqrt(d[src] * d[dst]))\n"
BOUNDED = {
    "no edges": ("let h = tanh(h)", 0, 0, []),
    "two sums": (SUM * 2, 2, 2, [IN]),
    "own degree": ("let h = h * degree(edges)", 1, 0, [IN]),
    "gcn": (GCN, 2, 1, [IN]),
    "two gcn": (GCN * 2, 3, 2, [IN]),
    "attention": ("aggregate h = sum(softmax(h[src] * h[dst]) * h[src])", 1, 1, [IN]),
    "reversed": ("aggregate h over reverse(edges) = sum(h[src])", 1, 1, [OUT]),
    "sender's out-degree": (
        "let d = degree(reverse(edges))\naggregate h over edges = sum(h[src] / d[src])",
        2,
        1,
        [OUT, IN],
    ),
    "filter": (SUM + "message k = h[src] > 0\naggregate h over filter(edges, k) = count()", 2, 2, [IN]),
    "carry": ("message v over self_loops(edges) = carry(w, 1)\naggregate h = sum(v * h[src])", 1, 1, [IN]),
    "opposite": ("aggregate h = sum(opposite(w) * h[src])", 2, 1, [IN]),
    "random walk": ("let h = h * random_walk(edges, 3)[2]", 3, 0, [OUT]),
    "loop test": ("aggregate h = sum(where(src == dst, 0, h[src]))", 1, 1, [IN]),
    "batch norm": ("param norm = BatchNorm(1)\nlet h = norm(h[None])[0]\n" + SUM, 1, 1, [IN]),
    "gradient": ("aggregate a = sum(h[src])\nreadout e = sum(a * a)\nlet h = grad(e, h)", 2, 2, [OUT, IN]),
    "edge output": (SUM + "message h = h[src] * h[dst]", 1, 1, [IN]),
    "weights as output": ("message h = softmax(h[src])", 1, 1, [IN]),
    "default": ("input s: node = float(degree(edges))\naggregate h = sum(s[src] * h[src])", 2, 1, [IN]),
}
UNBOUNDED = {
    "a readout": "readout g = mean(h)\nlet h = h - g",
    "`pairs`": "aggregate h over pairs = sum(h[src])",
    "`radius`": "aggregate h over radius(h, 1) = sum(h[src])",
    "`knn`": "aggregate h over knn(h, 2) = sum(h[src])",
    "`laplacian_eigen`": "let v, values = laplacian_eigen(edges, 1)\nlet h = dot(v, v)",
    "`node_id`": "let h = h * node_id",
    "`src` and `dst`": "aggregate h = sum(h[src] * src)",
}


def elaborate_model(text):
    return instantiate(Instance(load_module(Source("spec.mp", text)), "M"))


def elaborate_body(body):
    return elaborate_model(f"model M {{\ninput h: node\ninput w: edge\n{body}\noutput y = h\n}}")


def generate_sparse_inputs(program, rng, node_count=24):
    """Returns inputs on a ring with short chords, self-loops and duplicate edges.

    A few hops cover only a part of this graph.
    """
    senders = rng.integers(node_count, size=int(2.2 * node_count))
    edges = np.stack([senders, (senders + rng.choice([-2, -1, -1, 0, 1, 1, 2], len(senders))) % node_count])
    row_shapes = {"nodes": (node_count,), "edges": (len(senders),), "graphs": (1,), None: ()}
    required_inputs = [x.value for x in program.inputs if not x.default and x.value.dtype != "domain"]
    shapes = {x: row_shapes[x.domain and x.domain.op] + x.shape for x in required_inputs}
    inputs = {
        x.attrs["name"]: rng.normal(size=s) if x.dtype == "float" else rng.integers(2, size=s)
        for x, s in shapes.items()
    }
    edge_sets = ["edges", *(x.name for x in program.inputs if x.value.dtype == "domain")]
    weights = {p.key: rng.uniform(0.2, 1, p.value.shape) for p in program.parameters}
    return InterpreterInputs(
        dict.fromkeys(["node", *find_structure_requirements(program).node_sets], node_count),
        dict.fromkeys(edge_sets, edges),
        inputs,
        weights,
    )


def compute_neighborhood(feed, seeds, steps, hops):
    """Returns masks of the nodes and of the edges that are within `hops` of `seeds` along `steps`."""
    edges = feed.edges["edges"]
    node_mask, edge_mask = np.isin(np.arange(feed.num_nodes["node"]), seeds), np.zeros(edges.shape[1], bool)
    for _ in range(hops):
        for step in steps:
            edge_mask |= node_mask[edges[int(step.incoming)]]
        node_mask[edges[:, edge_mask].ravel()] = True
    return node_mask, edge_mask


def matches_on_subgraph(program, feed, full_outputs, row, field, rng):
    """Returns whether output `row` is unchanged on the renumbered subgraph that `field` selects.

    Noise is added to the node inputs beyond `field.feature_hops`.
    """
    [port], edges = program.outputs, feed.edges["edges"]
    on_edges = port.value.row_domain.op == "edges"
    seeds = edges[:, row] if on_edges else [row]
    node_mask, edge_mask = compute_neighborhood(feed, seeds, field.steps, field.hops)
    feature_mask, _ = compute_neighborhood(feed, seeds, field.steps, field.feature_hops)
    edge_mask[row] |= on_edges
    inputs = dict(feed.inputs)
    for x in (x for x in program.inputs if x.name in inputs and x.value.domain and x.value.row_domain.op != "graphs"):
        array = inputs[x.name].copy()
        if x.value.row_domain.op == "nodes" and x.value.dtype == "float":
            array[~feature_mask] += rng.normal(size=array[~feature_mask].shape)
        inputs[x.name] = array[node_mask if x.value.row_domain.op == "nodes" else edge_mask]
    renumbered = dict.fromkeys(feed.edges, (np.cumsum(node_mask) - 1)[edges[:, edge_mask]])
    subgraph_outputs = interpret_program(
        program,
        replace(feed, num_nodes=dict.fromkeys(feed.num_nodes, int(node_mask.sum())), edges=renumbered, inputs=inputs),
    )
    return np.allclose(
        subgraph_outputs[port.name][(edge_mask if on_edges else node_mask)[:row].sum()],
        full_outputs[port.name][row],
        equal_nan=True,
    )


def compare_rows_on_subgraphs(program, field, row_count=8, seed=0):
    """Returns the result of `matches_on_subgraph` for each of `row_count` random output rows."""
    rng = np.random.default_rng(seed)
    feed = generate_sparse_inputs(program, rng)
    full_outputs = interpret_program(program, feed)
    return [
        matches_on_subgraph(program, feed, full_outputs, row, field, rng) for row in rng.permutation(24)[:row_count]
    ]


@pytest.mark.parametrize("name", BOUNDED)
def test_the_receptive_field_determines_the_output(name):
    body, hops, feature_hops, steps = BOUNDED[name]
    field = receptive_field(program := elaborate_body(body))
    assert (field.hops, field.feature_hops, list(field.steps)) == (hops, feature_hops, steps)
    assert all(compare_rows_on_subgraphs(program, field))


@pytest.mark.parametrize("name", sorted(BOUNDED.keys() - {"no edges"}))
def test_the_hop_count_is_minimal(name):
    field = receptive_field(program := elaborate_body(BOUNDED[name][0]))
    assert not all(compare_rows_on_subgraphs(program, replace(field, local_hops=field.hops - 1), row_count=24))


@pytest.mark.parametrize("reason", UNBOUNDED)
def test_an_unbounded_field_reports_its_reason(reason):
    field = receptive_field(elaborate_body(UNBOUNDED[reason]))
    assert field.hops is None
    assert [x for x in field.reasons if x.startswith(reason)] == list(field.reasons)


def test_training_mode_has_a_separate_receptive_field():
    assert "BatchNorm" in receptive_field(elaborate_body(BOUNDED["batch norm"][0]), training=True).reasons[0]
    sampled = elaborate_body("aggregate h over sample(edges, 2) = mean(dropout(h[src], 0.5))")
    assert receptive_field(sampled, training=True).hops == 1
    # Whether an edge out of a seed is drawn depends on the other edges into its receiver.
    backwards = elaborate_body("aggregate h over reverse(sample(edges, 2)) = sum(h[src])")
    assert (receptive_field(backwards).hops, receptive_field(backwards, training=True).hops) == (1, 2)


def test_each_edge_set_is_named_and_queries_need_no_hop():
    field = receptive_field(
        elaborate_model("""model M {
          nodes user, item
          input xu: user
          input buys: user -> item
          input queries: user -> item
          aggregate a over buys = mean(xu[src])
          aggregate b over reverse(buys) = mean(a[src])
          message score over queries = b[src] * a[dst]
          output score
        }""")
    )
    assert (field.hops, field.steps) == (2, (Step("buys", False), Step("buys", True)))


def generate_bounded_programs(seed):
    """Yields (single-output program, field) for each node or edge output of a random spec with a bounded field."""
    program = elaborate_model(generate_spec(seed))
    for port in program.outputs:
        part = replace(program, outputs=(port,))
        if (
            port.value.domain
            and port.value.row_domain.op in ("nodes", "edges")
            and (field := receptive_field(part)).hops
        ):
            yield part, field


def test_the_receptive_field_determines_the_output_of_random_specs():
    parts = [(seed, *part) for seed in range(40) for part in generate_bounded_programs(seed)]
    assert len(parts) >= 10
    assert [seed for seed, program, field in parts if not all(compare_rows_on_subgraphs(program, field, 3, seed))] == []
