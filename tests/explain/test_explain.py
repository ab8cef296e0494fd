"""Tests the report and the diagrams of `mpcompile explain`."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import mpcompile
from mpcompile.analysis import analyze_program
from mpcompile.analysis.multiplicity import CHANGES, UNKNOWN, analyze_aggregations
from mpcompile.analysis.weisfeiler_leman import check_1wl_bound
from mpcompile.explain.diagram import build_diagram
from mpcompile.explain.mermaid import render_mermaid
from mpcompile.explain.svg import render_svg
from mpcompile.ir import InterpreterInputs
from mpcompile.ir.interpret import interpret_program
from tests.support.linting import elaborate_last_model
from tests.support.paths import ROOT

pytestmark = pytest.mark.usefixtures("cli")
MODELS = ROOT / "specs" / "models"
AGGREGATORS = """
aggregator power_mean(m) = mean(m ** 2) ** 0.5
aggregator added(m) {
  fold x in m with s = 0 { let s = s + x }
  return s
}
"""
EFFECTS = {
    "sum(m)": 1,
    "count(m)": 1,
    "mean(m)": 0,
    "max(m)": 0,
    "std(m)": 0,
    "median(m)": 0,
    "power_mean(m)": 0,
    "added(m)": 1,
    "sum(softmax(m) * m)": 0,
    "mean(softmax(m) * m)": -1,
    "sum(m) / count(m)": 0,
    "sum(m) / maximum(count(m), 1)": 0,
    "sum(m) / sqrt(count(m))": 0.5,
    "sum(exp(m) * m) / sum(exp(m))": 0,
    "sum(m - mean(m) / 2)": 1,
    "prod(m)": CHANGES,
    "logsumexp(m)": CHANGES,
    "tanh(sum(m) / 10) + max(m)": CHANGES,
    "stack([sum(m), mean(m)])": CHANGES,
    "stack([sum(m), mean(m)])[1]": UNKNOWN,
    "log(sum(m)) - log(count(m))": UNKNOWN,
    "quantile(m, 0.3)": UNKNOWN,
}


@pytest.fixture
def explain(request):
    run = request.getfixturevalue("cli")
    return lambda arguments, status=0: run(f"explain {arguments}", status)


def elaborate_body(body):
    """Returns the program of a model with the node input `h`, the statements `body` and the output `a`."""
    return elaborate_last_model(f"{AGGREGATORS}model M {{\ninput h: node\n{body}\noutput a\n}}")


def run_with_repeated_messages(program, k):
    """Returns the first output row of `program` when node 0 receives three values, each repeated `k` times."""
    edges = np.stack([np.arange(3 * k), np.zeros(3 * k, int)])
    return interpret_program(
        program, InterpreterInputs({"node": 3 * k}, {"edges": edges}, {"h": np.tile([1.5, 0.5, 3], k)})
    )["a"][0]


@pytest.mark.parametrize("formula", EFFECTS)
@pytest.mark.parametrize("start", ["message m = h[src]\naggregate", "let m = h\nreadout"])
def test_multiplicity_analysis_matches_the_interpreter(start, formula):
    program = elaborate_body(f"{start} a = {formula}")
    [effect] = [x.effect for x in analyze_aggregations(program)]
    assert effect == EFFECTS[formula]
    once, thrice = run_with_repeated_messages(program, 1), run_with_repeated_messages(program, 3)
    if effect is CHANGES:
        assert not np.allclose(once, thrice)
    elif effect is not UNKNOWN:
        np.testing.assert_allclose(thrice, once * 3**effect)


@pytest.mark.parametrize(
    ("body", "effects"),
    [
        ("message α = softmax(h[src])\naggregate a = sum(α * h[src])", [0]),
        ("update d = float(degree(edges))\naggregate a = sum(h[src] / d[dst])", [0]),
        ("aggregate z = sum(exp(h[src]))\naggregate a = sum(exp(h[src]) * h[src] / z[dst])", [1, 0]),
        ("aggregate s = sum(h[src])\nupdate h = tanh(s)\naggregate a = h + mean(h[src] - h[dst])", [1, 0]),
        ("param f = MLP([1, 4, 1])\nreadout a = f(sum(h)[None])", [CHANGES]),
        ("aggregate s = sum(h[src])\nreadout a = mean(s)", [1, 0]),
        ("let d = degree(edges)\naggregate a over self_loops(edges) = sum(h[src]) / (d + 1)", [UNKNOWN]),
        ("aggregate z = sum(exp(h[src]))\nupdate r = 1 / z\naggregate a = sum(exp(h[src]) * r[dst])", [1, 0]),
    ],
)
def test_multiplicity_includes_earlier_edge_weights_but_not_node_states(body, effects):
    assert [x.effect for x in analyze_aggregations(elaborate_body(body))] == effects


@pytest.mark.parametrize(
    ("body", "holds"),
    [
        ("aggregate s = sum(h[src])\nreadout a = max(s)", True),
        ("aggregate a over pairs = sum(softmax(h[src] * h[dst]) * h[src])", True),
        ("let a = h * random_walk(edges, 3)[2]", False),
        ("message d = distance(edges, 3)\naggregate a = sum(d * h[src])", False),
        ("let a = h * random_walk(edges, 2)[1]", None),
        ("aggregate a = sum(opposite(h[src]))", None),
        ('@allow("node-identity")\nlet a = h * node_id', None),
    ],
)
def test_weisfeiler_leman_bound(body, holds):
    program = elaborate_body(body)
    assert check_1wl_bound(program, analyze_program(program)).holds is holds


def test_gcn_report_contents(explain):
    arguments = f"{MODELS / 'gcn.mp'} --set features=100 --set classes=7"
    report = json.loads(explain(f"{arguments} --format json"))
    assert ([x["name"] for x in report["proved"]], report["waived"], report["samples"]) == (
        ["permutation", "batch"],
        [],
        {},
    )
    assert report["parameters"]["trainable"] == 100 * 16 + 16 + 16 * 7 + 7
    assert [x["type"] for x in report["values"] if x["name"] == "m"] == [
        "self_loops(edges)[16]",
        "self_loops(edges)[7]",
    ]
    assert {(x["call"], x["over"]) for x in report["set_functions"]} == {
        (call, "self_loops(edges) into each node") for call in ("sum(m)", "degree(looped)")
    }
    assert report["receptive_field"]["evaluation"]["hops"] == 3
    costs, products = {x["per"]: x for x in report["operations"]}, 100 * 16 + 16 * 7
    per_edge = costs["edge of self_loops(edges)"]
    assert per_edge["written"] > products > 20 * per_edge["compiled"]
    assert costs["node"]["written"] < 100 < products < costs["node"]["compiled"]
    assert "the product with `conv1.lin.weight` runs per node, not per edge" in report["hoisted"]
    assert (sum(x["count"] for x in report["fusion"]["sweeps"]), report["fusion"]["widest_stored_per_edge"]) == (2, 0)
    assert "3 hops along incoming `edges`; node inputs come from 2 hops" in explain(arguments)


def test_error_blocks_the_report_and_suppressed_error_blocks_the_proofs(explain):
    assert "error[order-dependent]" in explain("first.mp", 1)
    text = explain("first.mp --allow order-dependent")
    assert "waived: order-dependent at first.mp:3" in text and "proved: " not in text
    assert text.startswith("M (with the samples d = 8)")


def test_error_requests_hyperparameters_when_no_sample_value_is_valid(explain):
    Path("big.mp").write_text("model M(d) {\n  require d > 99\n  input x: node[d]\n  output x\n}")
    assert "give --set d=VALUE" in explain("big.mp", 1)
    assert "node[100]" in explain("big.mp --set d=100")


@pytest.mark.parametrize("name", ["schnet", "graphgps", "link_predictor", "graphsage_sampled"])
def test_models_of_every_family_are_explained(explain, name):
    text = explain(str(MODELS / f"{name}.mp"))
    assert "proved: " in text and "sweep" in text


def test_explain_does_not_import_torch():
    script = (
        "import sys; from mpcompile.tools.cli import main; main(['explain', 'm.mp']); assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


def test_loop_is_drawn_once_with_a_back_edge():
    diagram = build_diagram(
        elaborate_body("for i in range(50) {\naggregate a = sum(h[src])\nupdate h = tanh(h + a)\n}")
    )
    assert [(box.title, box.type) for box in diagram.boxes] == [
        ("h", "node"),
        ("a ×50", "node"),
        ("h ×50", "node"),
        ("a", "node"),
    ]
    assert set(diagram.arrows) == {(0, 1), (0, 2), (1, 2), (2, 1), (2, 2), (1, 3)}


def test_diagrams_escape_source_text():
    markup = '"</text><script>&amp;`%%{x}`\x01"'
    diagram = build_diagram(elaborate_body(f"let end = h\nupdate a = end if {markup} == none else where(h < 0, h, -h)"))
    svg = ElementTree.fromstring(render_svg(diagram))
    assert {x.tag.rpartition("}")[2] for x in svg.iter()} == {"svg", "title", "rect", "text", "g", "path"}
    assert any(markup.replace("\x01", " ") in (x.text or "") for x in svg.iter())
    [line] = [line for line in render_mermaid(diagram).splitlines() if "script" in line]
    assert line.count('"') == 2 and not set("<>&`%{}") & set(line.replace("<br>", ""))


def test_notebook_svg_equals_explain_output(explain):
    svg = mpcompile.load(MODELS / "gat.mp").GAT(5, 3)._repr_svg_()
    assert explain(f"{MODELS / 'gat.mp'} --set features=5 --set classes=3 --format svg") == svg + "\n"
    texts = [x.text for x in ElementTree.fromstring(svg).iter()]
    assert {"message", "aggregate", "α", "node[8, 8]", "conv2: GATLayer"} <= set(texts)
