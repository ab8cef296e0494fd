"""Small IR programs that together cover every op, and edge-case graphs to run them on."""

import math
import zlib

import numpy as np
import torch

from mpcompile.ir import OPS, Init, InterpreterInputs, Parameter, Port, Program, Value, make
from mpcompile.ir import build as b
from mpcompile.ir.interpret import evaluate_values
from mpcompile.ir.ops.control_flow import make_block_arguments
from mpcompile.ir.ops.inputs import random
from mpcompile.ir.stages import CORE, LOWERED
from mpcompile.ir.traversal import topological_sort
from mpcompile.lowering.rules import EDGE_SET_RULES, VALUE_RULES
from mpcompile.runtime.structure import GraphStructure

N, E, G = b.nodes(), b.edges(), b.graphs()
SRC, DST, BATCH = b.src(E), b.dst(E), b.batch(N)


def make_input(name, domain, *shape, dtype="float"):
    """Returns an IR input with rows of `shape` on `domain`, or a uniform input if `domain` is None."""
    return make("input", *([domain] if domain else []), name=name, dtype=dtype, shape=shape)


def make_param(name, *shape):
    return make("param", name=name, dtype="float", shape=shape)


X, Y, CUBE, W, M = (
    make_input("x", N, 3),
    make_input("y", N, 3),
    make_input("cube", N, 2, 3),
    make_input("w", E),
    make_input("m", E, 3),
)
TIED, GRID = make_input("tied", E, 2), make_input("tied_points", N, 3)
NODE_TYPE, INTS = make_input("kind", N, dtype="int"), make_input("ints", E, 2, dtype="int")
WEIGHT, BIAS = make_param("lin.weight", 4, 3), make_param("lin.bias", 4)
LOOPED, PAIRS = make("self_loops", E), make("pairs", N)
VARIABLE = make("variable", Y, number=0)
op = b.pointwise


def build_edge_set_roots(edges):
    """Returns the edge set `edges` and a neighbour sum over it."""
    return [edges, b.reduce(b.gather(X, b.src(edges)), b.dst(edges))]


def build_subset_roots(edges):
    """Returns `build_edge_set_roots(edges)` and edge features gathered from the parent edge set of `edges`."""
    return [*build_edge_set_roots(edges), b.gather(M, make("origin", edges))]


def build_eigen_roots(normalized):
    """Returns the Laplacian eigenvalues, and the sign-invariant pairwise products of the eigenvectors."""
    vectors = make("eigenvectors", E, k=2, normalized=normalized)
    kernel = b.collapse(b.gather(vectors, b.src(PAIRS)) * b.gather(vectors, b.dst(PAIRS)), "sum")
    return [kernel, make("eigenvalues", E, G, k=2, normalized=normalized)]


def build_fold_roots():
    args = X, b.spread(b.const(0), N), M, make_param("decay", 3), W
    state, seen, m, decay, w = make_block_arguments(args)
    steps = op("tanh", state * decay + m * w + b.spread(decay, make("lane"))) / (seen + 1), seen + 1
    return [make("fold", DST, *args, steps=steps, state=state) for state in (0, 1)]


def build_scan_roots():
    state, m = make_block_arguments([M, TIED])
    step = op("sin", state) + b.collapse(m, "sum")
    return [make("scan", SRC, M, TIED, step=step, reverse=reverse) for reverse in (False, True)]


def build_contractions():
    matrix = make_input("matrix", N, 3, 2)
    return [
        b.contract(X, WEIGHT, "i,oi->o") + BIAS,
        b.contract(CUBE, b.transpose(WEIGHT, [1, 0]), "hi,io->ho"),
        b.contract(make_param("right", 3, 2), X, "io,i->o"),
        b.contract(WEIGHT, matrix, "oi,ij->oj"),
        b.contract(X, make_param("vector", 3), "i,i->"),
        b.contract(X, Y, "i,i->"),
        b.contract(make_param("heads", 2, 3), CUBE, "hi,hi->h"),
        b.contract(X, matrix, "i,io->o"),
        b.contract(CUBE, matrix, "ai,ib->ab"),
        b.contract(CUBE, matrix, "ai,ia->"),
        b.contract(CUBE, CUBE, "hi,hj->jhi"),
        b.contract(CUBE, make_param("per_head", 2, 3, 2), "hi,hio->ho"),
        b.contract(X, Y, "i,j->ij"),
        b.contract(WEIGHT, BIAS, "oi,o->i"),
        b.contract(W, M, ",i->i"),
    ]


def build_random_contractions(count):
    """Returns `count` contractions with random subscripts and domains, and the row sum of each that has a domain."""
    rng, sizes, roots = np.random.default_rng(0), {"a": 2, "b": 2, "c": 3, "d": 1}, []
    for i in range(count):
        occurrences = {letter: rng.choice(["", "lr", "lo", "ro", "lro"]) for letter in sizes}
        groups = ["".join(c for c in rng.permutation(list(sizes)) if side in occurrences[c]) for side in "lro"]
        u, v = (
            make_input(f"{side}{i}", rng.choice([N, N, None]), *map(sizes.get, axes))
            for side, axes in zip("uv", groups[:2], strict=True)
        )
        product = b.contract(u, v, "{},{}->{}".format(*groups))
        roots += [product, b.total(product)] if product.domain else [product]
    return roots


def build_tensor_op_roots():
    return [
        b.reshape(CUBE, [6]),
        b.reshape(W, [1]),
        b.reshape(make_param("one", 1), []),
        b.transpose(CUBE, [1, 0]),
        b.broadcast(X, (2, 3)),
        b.narrow(CUBE, 1, 1, 3),
        b.reshape(b.narrow(X, 0, 1, 1), [2, 0]),
        b.concat([X, BIAS]),
        b.concat([X > 0, Y > 0]),
        *(
            b.collapse(CUBE, reduction_type, axes)
            for reduction_type in ("sum", "prod", "max", "min")
            for axes in ([0], [0, 1])
        ),
        *(
            b.collapse(x, reduction_type)
            for reduction_type in ("sum", "prod", "max", "min")
            for x in (INTS, TIED, b.narrow(X, 0, 0, 0))
        ),
    ]


def build_arithmetic_roots():
    positive, first, second = X * X + 0.5, b.narrow(TIED, 0, 0, 1), b.narrow(TIED, 0, 1, 2)
    return [
        -X + Y - 2 * X / (Y * Y + 1),
        op("pow", positive, Y),
        op("pow", 2.0, X),
        op("pow", X, 3),
        op("pow", positive, -0.5),
        *(op("pow", op("abs", TIED), p) for p in (0, 0.5, 1.5, make_param("one", 1) * 0 + 0.5)),
        op("sqrt", op("abs", TIED)),
        op("log", positive),
        op("atan2", first, second + 0.5),
        op("maximum", first, second),
        op("minimum", first, 0),
        op("detach", X) * X,
        b.where(X > Y, X, 0),
        op("exp", b.where(X > Y, X, -1e300)),
        b.select(X > 0, 1.0, math.inf) > 2,
    ]


def build_integer_roots():
    first, second = b.narrow(INTS, 0, 0, 1), b.narrow(INTS, 0, 1, 2)
    return [
        *(op(name, first, other) for name in ("floordiv", "maximum", "minimum", "mul") for other in (second, -2, 0)),
        op("abs", -INTS) + 2**40,
        b.select(first <= second, first > 0, ~(second > 0) | b.equal(first, 1) & (second < 2)),
        b.cast(X * 3, "int"),
        b.cast(TIED, "bool"),
        b.cast(X > 0, "float"),
        b.select(X > 0, 1, 2),
    ]


UNARY = ("abs", "floor", "exp", "sin", "cos", "tanh", "sigmoid", "softplus", "erf", "relu", "silu", "gelu")
REDUCTION_TYPES = ("sum", "prod", "max", "min")

CASES = {
    "arithmetic": build_arithmetic_roots(),
    "integers": build_integer_roots(),
    "activations": [*(op(name, X) for name in UNARY), op("leaky_relu", X, slope=0.2), op("elu", X, alpha=1.5)],
    "features": build_tensor_op_roots(),
    "products": build_contractions(),
    "random_products": build_random_contractions(40),
    "totals": [
        *(b.total(x) for x in build_contractions()[1:] if x.domain),
        b.total(INTS),
        b.total(X) / make("size", N),
    ],
    "reductions": [
        b.fill_empty_segments(b.reduce(x, DST, reduction_type), DST)
        for reduction_type in REDUCTION_TYPES
        for x in (M, TIED, INTS, W)
    ],
    "empty_sets": [b.reduce(M, DST, reduction_type) for reduction_type in REDUCTION_TYPES],
    "readouts": [
        make("mean", X, BATCH),
        b.reduce(M, b.batch(E)),
        b.count(BATCH),
        b.gather(make_input("u", G, 2), BATCH),
    ],
    "attention": [make("softmax", M, DST), make("softmax", W, SRC), make("peak", M, DST)],
    "lookups": [
        b.lookup(WEIGHT, NODE_TYPE, "table"),
        make("as_table", b.reduce(X, b.lookup(WEIGHT, NODE_TYPE, "t").args[1])),
    ],
    "numbering": [make("ids", E), make("position", DST, function="position"), b.spread(BIAS, E)],
    "self_loops": [*build_edge_set_roots(LOOPED), b.reduce(M, make("place", LOOPED))],
    "reverse": [
        *build_subset_roots(make("reverse", E)),
        *build_edge_set_roots(make("self_loops", make("reverse", LOOPED))),
    ],
    "filter": [*build_subset_roots(make("filter", W > 0)), E],
    "sample": build_subset_roots(make("sample", E, k=2, site=1)),
    "random": [make("phase", make("dropout", CUBE, p=0.4, site=2), CUBE), random(None, (2,), 3), random(E, (), 4)],
    "pairs": build_edge_set_roots(PAIRS),
    "radius": [
        *build_edge_set_roots(make("radius", X, r=1.7)),
        *(make("radius", GRID, r=r) for r in (0.0, 1.0, 1.5, math.inf)),
    ],
    "knn": [*build_edge_set_roots(make("knn", X, k=2)), *(make("knn", GRID, k=k) for k in (0, 1, 3, 50))],
    "match": [make("match", M, SRC, DST, DST, SRC), make("match", INTS, SRC, DST, b.src(PAIRS), b.dst(PAIRS))],
    "rank": [make("rank", TIED, DST), make("rank", X, BATCH)],
    "kth": [make("kth", x, k, DST) for x in (TIED, W) for k in (NODE_TYPE - 1, op("floordiv", b.count(DST), 2))],
    "distance": [make("distance", edges, PAIRS, limit=limit) for edges, limit in ((E, 0), (E, 2), (LOOPED, 40))],
    "random_walk": [X, *(make("random_walk", E, k=k) for k in (1, 4, 5))],
    "eigen": [X, *build_eigen_roots(False), *build_eigen_roots(True)],
    "fold": build_fold_roots(),
    "scan": build_scan_roots(),
    "grad": [make("grad", b.reduce(op("sin", b.gather(x, SRC) * M), DST, "max"), x) for x in (X, VARIABLE)],
}


def generate_multigraph(sizes, degree, seed):
    """Returns a shuffled batch of graphs with `sizes` nodes, with self-loops, duplicate edges and isolated nodes.

    `degree` is the mean in-degree.
    """
    rng = np.random.default_rng(seed)
    batch = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    parts = [rng.choice(np.flatnonzero(batch == g)[: max(n - 1, 1)], (2, n * degree)) for g, n in enumerate(sizes) if n]
    edges = rng.permutation(np.hstack([np.zeros((2, 0), int), *parts]), axis=1)
    return InterpreterInputs(
        {"node": len(batch)}, {"edges": edges}, batch={"node": batch}, num_graphs=len(sizes), seed=2**31 - seed
    )


GRAPHS = {
    "batch": generate_multigraph([6, 0, 1, 9, 4, 0], 3, 1),
    "sparse": generate_multigraph([14], 1, 2),
    "one_loop": generate_multigraph([1], 1, 3),
    "no_edges": generate_multigraph([2, 1], 0, 4),
    "no_nodes": generate_multigraph([0], 0, 5),
    "no_graphs": generate_multigraph([], 0, 6),
}


def build_program(roots, name="Case"):
    """Returns a `Program` whose outputs are `roots`, with the inputs and parameters that they read."""
    values = topological_sort(roots)
    return Program(
        name,
        tuple(Port(x.attrs["name"], x) for x in values if x.op == "input"),
        tuple(Parameter(x.attrs["name"], x, Init("normal", (1.0,))) for x in values if x.op == "param"),
        tuple(Port(f"out{i}", root) for i, root in enumerate(roots)),
    )


def _sample_array(x: Value, graph):
    """Returns a random array for the input or parameter `x` on `graph`, seeded by the name of `x`."""
    name = x.attrs["name"]
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    shape = (evaluate_values([x.domain], graph)[0].size, *x.shape) if x.domain else x.shape
    if name == "kind":
        return rng.integers(0, 4, shape)
    if x.dtype == "int" or name.startswith("tied"):
        return rng.integers(-1, 3, shape).astype(b.NUMPY_TYPES[x.dtype])
    return rng.normal(size=shape).astype(np.float32).astype(float)


def sample_inputs(program, graph, training=True, **arrays):
    """Returns interpreter inputs for `program` on `graph`. Values are random unless `arrays` supplies them by name."""

    def sample_arrays(values):
        names = {x.attrs["name"]: x for x in values if x.dtype != "domain"}
        return {
            name: np.array(arrays[name]) if name in arrays else _sample_array(x, graph) for name, x in names.items()
        }

    inputs, parameters = (
        sample_arrays(x.value for x in program.inputs),
        sample_arrays(x.value for x in program.parameters),
    )
    return InterpreterInputs(
        graph.num_nodes, graph.edges, inputs, parameters, graph.batch, graph.num_graphs, training, graph.seed
    )


def convert_to_arguments(feed):
    """Returns `feed` as the arguments of an executable: the graph structure, seed, inputs and parameters."""
    edges = {name: torch.tensor(x, dtype=torch.int64) for name, x in feed.edges.items()}
    batch = {name: torch.tensor(feed.get_batch(name)) for name in feed.num_nodes}
    tensors = [torch.tensor(x) for x in (*feed.inputs.values(), *feed.parameters.values())]
    structure = GraphStructure(dict(feed.num_nodes), edges, batch, feed.num_graphs)
    return structure, feed.seed, *(x.requires_grad_(x.is_floating_point()) for x in tensors)


def assert_results_close(results, expected, tolerance=1e-9):
    """Asserts that `results` have the shapes, dtype classes and values of `expected`. Only floats get `tolerance`."""
    for i, (actual, reference) in enumerate(zip(results, expected, strict=True)):
        actual = actual.detach().numpy() if isinstance(actual, torch.Tensor) else np.asarray(actual)
        assert (actual.shape, actual.dtype.kind) == (reference.shape, reference.dtype.kind), f"result {i}"
        if reference.dtype.kind == "f":
            np.testing.assert_allclose(actual, reference, rtol=tolerance, atol=tolerance, err_msg=f"result {i}")
        else:
            np.testing.assert_array_equal(actual, reference, err_msg=f"result {i}")


NON_FINITE_CASES = ["reductions", "attention", "kth", "rank", "activations", "features", "arithmetic"]


def inject_non_finite_values(feed):
    """Overwrites every third element of each float input of `feed` with NaN, an infinity or 1, and returns `feed`."""
    rng = np.random.default_rng(0)
    for array in (x for x in feed.inputs.values() if x.dtype == float):
        array.flat[::3] = rng.choice([np.nan, np.inf, -np.inf, 1], array.size)[::3]
    return feed


def list_ops_to_emit(retained_ops):
    """Returns the names of the ops that a back end needs an emitter for if it does not decompose `retained_ops`.

    These are the ops that can remain after lowering, except for those whose values the caller supplies.
    """
    defined = {*CORE.ops, *LOWERED.ops}
    removed = {name for name, x in OPS.items() if x.decomposition and name not in retained_ops} | {
        *EDGE_SET_RULES,
        *VALUE_RULES,
        "phase",
    }
    removed |= {"kind_product", "kind_total"}  # Only a back end that runs the pass `segment-matmuls` encounters them.
    return defined - (removed - {"gather", "reduce"}) - {"input", "param", "nodes", "graphs", "batch", "slot", "lane"}
