"""The ONNX code generation variants, and programs that are wide enough to run in blocks."""

import numpy as np
import onnxruntime

from mpcompile.backends.onnx.heuristics import Blocking
from mpcompile.ir import build as b
from mpcompile.ir import make
from mpcompile.ir.traversal import substitute_values, topological_sort
from tests.support import op_cases as c

VARIANTS = {
    "small": {},
    "tables": {"blocking": Blocking(small_graph_rows=0)},
    "blocks": {"blocking": Blocking(block_elements=100, small_graph_rows=0, cached_elements=0)},
    "gpu": {"target": "gpu"},
}
"""The options of `build_model` by variant. In `blocks`, tiny graphs have several blocks and segments that span them."""

WIDE, WIDE_EDGES, HEADS = (
    c.make_input("wide", c.N, 20),
    c.make_input("on_edges", c.E, 20),
    c.make_input("heads", c.N, 2, 5),
)
LONG = c.make_input("long", c.N, 64)
WIDE_SRC, WIDE_DST = b.gather(WIDE, c.SRC), b.gather(WIDE, c.DST)


def build_attention(edges):
    """Returns the dot-product attention weights over `edges`, and the weighted sum of the source features."""
    src, dst = b.src(edges), b.dst(edges)
    weights = make("softmax", b.collapse(b.gather(HEADS, src) * b.gather(HEADS, dst), "sum", [1], keepdims=True), dst)
    return weights, b.reduce(weights * b.gather(HEADS, src), dst)


def build_mean_deviation(x, index):
    """Returns the mean absolute deviation of `x` within each segment of `index`."""
    return make("mean", c.op("abs", x - b.gather(make("mean", x, index), index)), index)


def build_edge_state_layers(layer_count):
    """Returns the node and edge states after `layer_count` layers that update both."""
    state, h = WIDE_EDGES, WIDE
    for i in range(layer_count):
        state = c.op("tanh", b.contract(state + b.gather(h, c.SRC), c.make_param(f"w{i}", 20, 20) * 0.2, "a,ab->b"))
        h = b.reduce(state, c.DST)
    return [h, state]


def apply_linear(x, name, width):
    return b.contract(x, c.make_param(name, x.row_numel, width), "a,ab->b") + c.make_param(f"{name}_bias", width)


def count_same_code_edges(codes):
    """Returns, for each edge, the number of edges into its destination whose source has the same entry of `codes`."""
    key = b.lookup(b.const(codes), b.gather(c.NODE_TYPE, c.SRC), "codes")
    code = b.cast(b.equal(b.reshape(key, [1]), b.const(np.arange(4))), "float")
    return b.collapse(code * b.gather(b.reduce(code, c.DST), c.DST), "sum")


def _map_inputs_to_edges(roots):
    """Returns a substitution that gathers each node input of `roots` to the edges, at alternating endpoints."""
    inputs = [x for x in topological_sort(roots) if x.op == "input" and x.domain is c.N]
    return {x: b.gather(x, c.DST if i % 3 == 0 else c.SRC) for i, x in enumerate(inputs)}


BLOCK_CASES = {
    "wide_reductions": [
        b.fill_empty_segments(b.reduce(WIDE_SRC * WIDE_EDGES, c.DST, reduction_type), c.DST)
        for reduction_type in c.REDUCTION_TYPES
    ],
    "wide_extremum_alone": [b.reduce(WIDE_EDGES, c.SRC, "min"), b.reduce(c.op("softplus", WIDE_SRC), c.DST)],
    "wide_attention": [*build_attention(c.LOOPED), build_attention(c.E)[1]],
    "dense_attention": [build_attention(c.PAIRS)[1]],
    "several_rounds": [
        build_mean_deviation(WIDE_SRC + WIDE_DST, c.DST),
        build_mean_deviation(WIDE, c.BATCH),
        build_mean_deviation(WIDE_EDGES, b.batch(c.E)),
    ],
    "weighted_long_rows": [
        b.reduce(b.narrow(WIDE_EDGES, 0, 0, 1) * b.gather(LONG, c.SRC), c.DST),
        b.reduce(b.gather(LONG, c.DST) * b.narrow(WIDE_EDGES, 0, 1, 2), c.SRC),
    ],
    "extrema_with_defaults": [
        b.fill_empty_segments(b.reduce(WIDE_SRC, c.DST, "min"), c.DST, c.make_param("default", 20)),
        b.fill_empty_segments(b.reduce(WIDE_EDGES + c.make_param("bias", 20), c.DST, "max"), c.DST),
        b.fill_empty_segments(b.reduce(b.gather(WIDE, b.src(c.LOOPED)), b.dst(c.LOOPED), "max"), b.dst(c.LOOPED)),
    ],
    "edge_scores": [b.collapse(WIDE_SRC * WIDE_DST, "sum"), c.op("tanh", WIDE_SRC - WIDE_DST)],
}
WIDE_CASES = {
    **BLOCK_CASES,
    "receivers_alone": [b.reduce(b.concat([WIDE_DST, c.M, c.BIAS]), c.DST, "max"), b.reduce(WIDE_DST, c.DST, "prod")],
    "outer_products": [
        b.reduce(b.reshape(b.narrow(WIDE_EDGES, 0, 0, 8), [8, 1]) * b.reshape(WIDE_SRC, [1, 20]), c.DST)
    ],
    "wide_ints": [
        b.fill_empty_segments(b.reduce(b.cast(WIDE_SRC * 2, "int"), c.DST, reduction_type), c.DST)
        for reduction_type in ("sum", "max")
    ],
    "carried_loops": [
        b.reduce(b.reduce(WIDE_EDGES, make("place", c.LOOPED)), b.src(c.LOOPED), "min"),
        b.count(b.batch(c.LOOPED)),
    ],
    "looped_attention": [build_attention(c.LOOPED)[1], build_attention(make("self_loops", make("reverse", c.E)))[1]],
    "added_sums": [WIDE + b.reduce(WIDE_SRC, c.DST), b.reduce(WIDE_EDGES, c.DST) + b.reduce(WIDE_EDGES, c.SRC)],
    "peaks_of_empty_sets": [make("peak", WIDE_SRC, c.DST) + 1],
    "hops": c.CASES["distance"],
    "edge_states": build_edge_state_layers(5),
    "matrix_per_kind": [
        b.contract(WIDE_SRC, b.lookup(c.make_param("w", 4, 20, 6), b.gather(c.NODE_TYPE, c.DST), "w"), "a,ab->b")
    ],
    "counts_by_kind": [count_same_code_edges(np.arange(4)), count_same_code_edges(np.array([0, 1, 1, 3]))],
    "biased_extrema": [
        b.fill_empty_segments(b.reduce(apply_linear(WIDE_SRC * WIDE_EDGES, "a", 40), c.DST, "max"), c.DST, 2)
    ],
    "maps_in_a_row": [
        apply_linear(apply_linear(b.concat([WIDE, c.X, b.collapse(WIDE, "sum", keepdims=True) * WIDE]), "a", 6), "b", 5)
    ],
    "widening_maps": [b.reduce(c.op("gelu", apply_linear(x, "a", 24)), c.DST) for x in (WIDE_SRC, WIDE_EDGES)],
    "guarded_sums": [b.fill_empty_segments(b.reduce(WIDE_SRC, c.DST) * 2 + n, c.DST) + WIDE for n in (0, 1)],
    "products_in_blocks": [
        b.reduce(x, c.DST, "max")
        for x in substitute_values(
            [x for x in c.build_contractions() + c.build_random_contractions(40) if x.domain],
            _map_inputs_to_edges(c.build_contractions() + c.build_random_contractions(40)),
        )
    ],
}
CASES = c.CASES | WIDE_CASES


def start_session(model, provider="cpu"):
    """Returns an onnxruntime session of `model` on `provider`. TF32, which has three decimal digits, is disabled."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 2, 2 if provider == "cpu" else 3
    name, settings = {"cpu": ("CPUExecutionProvider", {}), "cuda": ("CUDAExecutionProvider", {"use_tf32": 0})}[provider]
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, [(name, settings)])
    assert name in session.get_providers()
    return session
