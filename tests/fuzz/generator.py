"""Generates the text of random well-typed specs.

A production is a function that appends statements to a `SpecBuilder`, or returns early if the builder lacks the values
that it needs. To cover a new feature, write one and give it a weight with `@production`.

Values stay of moderate magnitude and away from poles, and discontinuous choices (`where`, `filter`, `top_k`) depend
only on inputs, so that float32 results and finite differences can meet tight tolerances.
"""

import math
import random
import re
from typing import NamedTuple

NUM_KEYS = 3
"""The exclusive upper bound of int inputs."""
WIDTHS = (1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 33)
LARGE_WIDTHS = (2, 7, 16, 24, 33, 64, 64, 75, 75, 128, 130)
PRODUCTIONS = {}

PREAMBLE = """\
from std.aggr import Set2Set

fn soft(x) = x / (1 + abs(x))
aggregator power_mean(m, p = 2) = mean((m * m + 0.1) ** p) ** (1 / p)
aggregator spread(m) {
  fold x in m with lo = inf, hi = -inf {
    let lo = minimum(lo, x)
    let hi = maximum(hi, x)
  }
  return hi - lo
}
aggregator running_mean(m) {
  fold x in m with n = 0, average = 0 {
    let n = n + 1
    let average = average + (x - average) / n
  }
  return average
}
aggregator decayed(m) {
  fold x in m with state = 0 {
    let state = tanh(0.5 * state + x)
  }
  return state
}
layer Conv(d_in, d_out, aggr = sum) {
  input h: node[d_in]
  param lin = Linear(d_in, d_out)
  aggregate a over edges = aggr(lin(h[src] - 0.5 * h[dst]))
  output a
}
"""
ALLOWED_CODES = ("order-dependent", "unproven-fold", "tie-order")
"""The reference semantics defines the storage order, so the functions that depend on it are compared too."""


def is_wide(seed):
    """Returns whether the spec of `seed` takes its feature widths from `LARGE_WIDTHS`."""
    return seed % 16 == 13


class Operand(NamedTuple):
    """The text of an expression, with its domain and its shape per row."""

    text: str
    domain: str
    """`node`, `item`, `graph`, or the name of an edge set."""
    shape: tuple

    def __str__(self):
        return self.text


class SpecBuilder:
    """Accumulates the statements of a random model, and tracks the values and edge sets that they define."""

    def __init__(self, seed):
        self.rng, self.widths = random.Random(seed), LARGE_WIDTHS if is_wide(seed) else WIDTHS
        self.lines, self.values, self.name_count = [], [], 0
        self.endpoints = {"edges": ("node", "node")}
        self.carry_targets = {"edges"}
        """The edge sets that `carry` can reach from `edges`."""

    def choose(self, *options):
        return self.rng.choice(options)

    def flip_coin(self, p):
        """Returns True with probability `p`."""
        return self.rng.random() < p

    def choose_width(self):
        return self.choose(*self.widths)

    def make_name(self, prefix):
        self.name_count += 1
        return f"{prefix}{self.name_count}"

    def emit_line(self, line):
        self.lines.append(line)

    def add_input(self, name, domain, shape, default=""):
        self.emit_line(f"input {name}: {domain}{list(shape) or ''}{default}")
        self.values.append(Operand(name, "edges" if domain == "edge" else domain, shape))

    def add_param(self, declaration):
        """Emits a `param` statement with a new name followed by `declaration`, and returns the name."""
        name = self.make_name("p")
        self.emit_line(f"param {name}{declaration}")
        return name

    def add_weight(self, *shape):
        """Emits a uniformly initialised parameter of `shape`, and returns its name."""
        return self.add_param(f": {list(shape)} = uniform(-1, 1)")

    def add_value(self, domain, shape, text, statement=None):
        """Binds the expression `text` to a new name, and returns that name as an `Operand`.

        `statement` is the format string of the left-hand side. It defaults to `message` on an edge set, or else `let`.
        """
        name = self.make_name("v")
        statement = statement or (f"message {{}} over {domain}" if domain in self.endpoints else "let {}")
        self.emit_line(f"{statement.format(name)} = {text}")
        self.values.append(Operand(name, domain, tuple(shape)))
        return self.values[-1]

    def choose_value(self, *domains):
        """Returns a random value on one of `domains` or on any, preferring recent values; None if there is none."""
        candidates = [x for x in self.values if not domains or x.domain in domains]
        return self.rng.choices(candidates, [(i + 1) ** 2 for i in range(len(candidates))])[0] if candidates else None

    def choose_edge_set(self, within_nodes=False):
        """Returns the name of a random edge set. `within_nodes` excludes the bipartite ones."""
        names = [name for name, ends in self.endpoints.items() if not within_nodes or ends == ("node", "node")]
        return self.choose(*names)

    def choose_operand(self, domain):
        """Returns a random expression on `domain`: one of its values or, on edges, a gathered node value."""
        local_value = self.choose_value(domain)
        if domain in self.endpoints and (local_value is None or self.flip_coin(0.6)):
            side = self.choose(0, 0, 1)
            x = self.choose_value(self.endpoints[domain][side])
            return Operand(f"{x}[{('src', 'dst')[side]}]", domain, x.shape)
        return local_value

    def choose_message(self, edge_set):
        """Returns a random expression on `edge_set` that differs between the edges into one destination."""
        x = self.choose_value(self.endpoints[edge_set][0])
        local_value = self.choose_value(edge_set)
        if local_value and self.flip_coin(0.6):
            return Operand(
                f"({local_value} + {self.reshape(Operand(f'{x}[src]', edge_set, x.shape), local_value.shape)})",
                edge_set,
                local_value.shape,
            )
        return Operand(f"{x}[src]", edge_set, x.shape)

    def reshape(self, x, shape):
        """Returns the text of `x` converted to `shape`, through a new linear layer if the element counts differ."""
        if x.shape == tuple(shape):
            return x.text
        flat = f"reshape({x}, [{math.prod(x.shape)}])"
        if math.prod(x.shape) != math.prod(shape):
            flat = f"{self.add_param(f' = Linear({math.prod(x.shape)}, {math.prod(shape)})')}({flat})"
        return f"reshape({flat}, {list(shape)})"

    def flatten(self, x):
        return Operand(self.reshape(x, [math.prod(x.shape)]), x.domain, (math.prod(x.shape),))

    def choose_condition(self, domain):
        """Returns a boolean expression on `domain` that depends only on inputs, or None if `domain` has none."""
        if domain == "node":
            return self.choose("x[0] > 0", "kind == 1", "degree(edges) > 1")
        if self.endpoints.get(domain) == ("node", "node"):
            return self.choose("x[src][0] > 0", "x[src][0] < x[dst][0]", "src != dst", "kind[src] == kind[dst]")
        return None


def production(weight):
    """Returns a decorator that registers a production, to be sampled with the relative `weight`."""

    def register(rule):
        PRODUCTIONS[rule] = weight
        return rule

    return register


UNARY = (
    "tanh({})", "sigmoid({})", "relu({} + 0.013)", "leaky_relu({} + 0.013, 0.2)", "elu({} + 0.013)", "silu({})",
    "gelu({})", "softplus({})", "sin({})", "cos({})", "exp(tanh({}))", "log(1 + {} ** 2)", "sqrt(1 + {} ** 2)",
    "abs({} + 0.013)", "clamp({}, -0.51, 0.73)", "-{}", "soft({} + 0.013)", "(2 + sin({})) ** 1.5", "0.5 * {} - 0.25",
)  # fmt: skip
BINARY = (
    "{} + {}", "{} - {}", "tanh({}) * {}", "{} * sigmoid({})", "{} / (1 + {} ** 2)", "maximum({}, {} + 0.013)",
    "minimum({}, {} + 0.013)", "atan2({}, 2 + sin({}))",
)  # fmt: skip
REDUCERS = (
    "sum({0})", "sum({0})", "mean({0})", "mean({0})", "max({0})", "min({0})", "prod(cos({0}))", "var({0})",
    "logsumexp({0})", "sqrt(var({0}) + 0.1)", "std({0})", "sum(softmax({0}) * {0})", "mean(({0} - mean({0})) ** 2)",
    "sum({0}) / (1 + count({0}))", "max({0}, empty = -1)", "median({0})", "quantile({0}, 0.3)", "power_mean({0})",
    "spread({0})", "running_mean({0})", "decayed({0})", "sum({0} - max({0}))", "first({0})", "last({0})",
    "mean(cumsum({0}))", "sum({0} / (1 + position({0})))",
)  # fmt: skip


def _choose_any_operand(spec):
    """Returns a random expression on a random domain of `spec`."""
    return spec.choose_operand(spec.choose_edge_set() if spec.flip_coin(0.4) else spec.choose_value().domain)


@production(6)
def add_unary_op(spec):
    x = _choose_any_operand(spec)
    spec.add_value(x.domain, x.shape, spec.choose(*UNARY).format(x))


@production(8)
def add_binary_op(spec):
    x = _choose_any_operand(spec)
    y = spec.choose_operand(spec.choose(x.domain, x.domain, x.domain, "graph")) or x
    other = spec.reshape(y, spec.choose(x.shape, x.shape, ())) if spec.flip_coin(0.85) else spec.add_weight(*x.shape)
    spec.add_value(x.domain, x.shape, spec.choose(*BINARY).format(x, other))


@production(4)
def add_dense_layer(spec):
    x, n = spec.flatten(_choose_any_operand(spec)), spec.choose_width()
    [m] = x.shape
    match spec.choose("Linear", "Linear", "MLP", "matrix", "joined"):
        case "Linear":
            text = f"{spec.add_param(f' = Linear({m}, {n}, bias = {spec.choose(*BOOLEANS)})')}({x})"
        case "MLP":
            layer = spec.add_param(f" = MLP([{m}, {spec.choose_width()}, {n}], act = {spec.choose(*ACTIVATIONS)})")
            text = f"{layer}({x})"
        case "matrix":
            text = f"{x} @ {spec.add_weight(m, n)} / {math.sqrt(m):.2f}"
        case _:
            y = spec.flatten(spec.choose_operand(x.domain))
            text = f"{spec.add_param(f' = Linear({m + y.shape[0]}, {n})')}(concat([{x}, {y}]))"
    spec.add_value(x.domain, (n,), text)


BOOLEANS = ("true", "false")
ACTIVATIONS = ("tanh", "silu", "relu")


@production(3)
def add_feature_op(spec):
    x = _choose_any_operand(spec)
    if not x.shape:
        return spec.add_value(x.domain, (2,), f"stack([{x}, sin({x})])")
    first, *rest = x.shape
    start, stop = sorted(spec.rng.sample(range(first + 1), 2))
    shape, text = spec.choose(
        ((stop - start, *rest), f"{x}[{start}:{stop}]"),
        (rest, f"{x}[{start}]"),
        (rest, f"{spec.choose('mean', 'max', 'min', 'logsumexp', 'var')}({x}, axis = 0)"),
        (x.shape, f"softmax({x}, axis = -1)"),
        (x.shape[:-1], f"tanh(dot({x}, cos({x})))"),
        (x.shape[:-1], f"norm({x} + 0.013)"),
        (x.shape[::-1], f"transpose({x})" if len(x.shape) == 2 else x.text),
        ((*x.shape[:-1], 2), f"take({x}, [0, {x.shape[-1] - 1}])"),
    )
    return spec.add_value(x.domain, shape, text)


@production(2)
def add_per_row_matmul(spec):
    x, m, n = _choose_any_operand(spec), spec.choose(2, 3, 4), spec.choose(1, 3, 5)
    spec.add_value(
        x.domain, (n,), f"{spec.reshape(x, [m])} @ tanh({spec.reshape(spec.choose_operand(x.domain), [m, n])})"
    )


@production(2)
def add_select(spec):
    x = _choose_any_operand(spec)
    if test := spec.choose_condition(x.domain):
        spec.add_value(x.domain, x.shape, f"where({test}, {x}, {spec.reshape(spec.choose_operand(x.domain), x.shape)})")


@production(1)
def add_guarded_branch(spec):
    """Adds a `where` whose unselected branch is NaN for some rows."""
    spec.add_value("node", (), "where(x[0] > 0.2, log(x[0]), x[0])")


@production(12)
def add_aggregation(spec):
    edge_set = spec.choose_edge_set()
    x = spec.choose_message(edge_set)
    text = spec.choose(*REDUCERS).format(x)
    spec.add_value(spec.endpoints[edge_set][1], x.shape, text, f"aggregate {{}} over {edge_set}")


@production(3)
def add_segment_normalization(spec):
    """Adds a message that is normalised by a reduction over the edges into its destination."""
    edge_set = spec.choose_edge_set()
    x = spec.choose_message(edge_set)
    spec.add_value(edge_set, x.shape, spec.choose("softmax({0})", "{0} - mean({0})", "tanh({0} - max({0}))").format(x))


@production(4)
def add_attention(spec):
    edge_set, heads, width = spec.choose_edge_set(), spec.choose(1, 2, 3, 8), spec.choose(1, 3, 4, 8)
    senders, receivers = spec.endpoints[edge_set]
    k, q = (
        spec.add_value(x, (heads, width), spec.reshape(spec.choose_value(x), [heads, width]))
        for x in (senders, receivers)
    )
    score = spec.choose(
        f"dot({q}[dst], {k}[src])", f"dot({spec.add_weight(heads, width)}, leaky_relu({k}[src] + {q}[dst] + 0.013))"
    )
    weights = spec.add_value(edge_set, (heads,), spec.choose("softmax({})", "dropout(softmax({}), 0.3)").format(score))
    spec.add_value(receivers, (heads, width), f"sum({weights}[:, None] * {k}[src])", f"aggregate {{}} over {edge_set}")


@production(1)
def add_top_k(spec):
    edge_set, k = spec.choose_edge_set(within_nodes=True), spec.choose(1, 2, 3)
    x = spec.flatten(spec.choose_value("node"))
    x = spec.add_value("node", x.shape, x)
    text = spec.choose(f"top_k({x}[src], {k}, by = x[src][0])", f"sequence({x}[src], {k})")
    spec.add_value("node", (k, *x.shape), text, f"aggregate {{}} over {edge_set}")


@production(3)
def add_readout(spec):
    x = spec.choose_value("node", "item", *spec.endpoints)
    spec.add_value("graph", x.shape, spec.choose(*REDUCERS).format(x), "readout {}")


@production(0.5)
def add_learned_readout(spec):
    x, n = spec.choose_value("node"), spec.choose(2, 3)
    spec.add_value("graph", (2 * n,), f"{spec.add_param(f' = Set2Set({n}, 2)')}({spec.reshape(x, [n])})", "readout {}")


@production(6)
def add_derived_edges(spec):
    base, name = spec.choose_edge_set(), spec.make_name("e")
    ends = spec.endpoints[base]
    options = [f"reverse({base})", f"sample({base}, {spec.choose(1, 2)})"]
    if ends == ("node", "node"):
        options += [f"self_loops({base})"] * 3 + [
            "filter",
            "pairs",
            "radius(pos, 1.1)",
            f"knn(pos, {spec.choose(1, 3)})",
        ]
    text = spec.choose(*options)
    if text == "filter":
        spec.emit_line(f"message {name}_keep over {base} = {spec.choose_condition(base)}")
        text = f"filter({base}, {name}_keep)"
    spec.emit_line(f"let {name} = {text}")
    spec.endpoints[name] = ends[::-1] if text.startswith("reverse") else ends
    if text == "pairs" or (base in spec.carry_targets and f"({base}" in text):
        spec.carry_targets.add(name)


@production(3)
def add_carry(spec):
    edge_set, x = spec.choose(*sorted(spec.carry_targets)), spec.choose_value("edges")
    spec.add_value(edge_set, x.shape, f"carry({x}{spec.choose('', ', fill = 1', ', fill = 0.5')})")


@production(1)
def add_opposite(spec):
    x = spec.choose_value(spec.choose_edge_set(within_nodes=True))
    if x:
        spec.add_value(x.domain, x.shape, f"{x} - 0.5 * opposite({x})")


@production(3)
def add_structural_feature(spec):
    edge_set, x = spec.choose_edge_set(within_nodes=True), spec.choose_value("node")
    match spec.choose("degree", "degree", "walk", "distance"):
        case "degree":
            degree = spec.add_value("node", (), f"1.0 + degree({edge_set})")
            spec.add_value(edge_set, x.shape, f"{x}[src] / sqrt({degree}[src] * {degree}[dst])")
        case "walk":
            spec.add_value("node", (3,), f"random_walk({edge_set}, 3)")
        case _:
            spec.endpoints["pairs"] = ("node", "node")
            spec.add_value("pairs", (), f"{spec.add_weight(4)}[distance({edge_set}, 2)]")


@production(3)
def add_lookup(spec):
    domain, key = spec.choose(("node", "kind"), ("edges", "relation"), ("edges", "kind[src]"))
    x, n = spec.flatten(spec.choose_operand(domain)), spec.choose_width()
    match spec.choose("table", "matrix", "one_hot"):
        case "table":
            spec.add_value(domain, (n,), f"{spec.add_param(f' = Embedding({NUM_KEYS}, {n})')}({key})")
        case "matrix":
            spec.add_value(domain, (n,), f"tanh({x} @ {spec.add_weight(NUM_KEYS, x.shape[0], n)}[{key}])")
        case _:
            spec.add_value(domain, (NUM_KEYS,), f"float(one_hot({key}, {NUM_KEYS}))")


@production(2)
def add_dropout(spec):
    x = _choose_any_operand(spec)
    spec.add_value(x.domain, x.shape, f"dropout({x}, {spec.choose(0.1, 0.5)})")


@production(2)
def add_normalization(spec):
    x = spec.flatten(_choose_any_operand(spec))
    layer = spec.add_param(f" = {spec.choose('BatchNorm', 'LayerNorm')}({x.shape[0]}, eps = 0.1)")
    spec.add_value(x.domain, x.shape, f"{layer}({x})")


@production(1)
def add_recurrent_cell(spec):
    x, n = spec.flatten(_choose_any_operand(spec)), spec.choose(2, 5)
    spec.add_value(
        x.domain,
        (n,),
        f"{spec.add_param(f' = GRUCell({x.shape[0]}, {n})')}({x}, {spec.reshape(spec.choose_operand(x.domain), [n])})",
    )


@production(2)
def add_repeated_layer(spec):
    x, edge_set = spec.flatten(spec.choose_value("node")), spec.choose_edge_set(within_nodes=True)
    h = spec.add_value("node", x.shape, x)
    spec.emit_line(f"for round in range({spec.choose(1, 2)}) {{")
    conv = spec.add_param(f" = Conv({x.shape[0]}, {x.shape[0]}, aggr = {spec.choose('sum', 'mean', 'max')})")
    spec.emit_line(f"update {h} = tanh({h} + {conv}({h}, edges = {edge_set}))")
    spec.emit_line("}")


@production(0.7)
def add_forces(spec):
    """Adds the negative gradient of an energy with respect to `pos`."""
    edge_set = spec.choose_edge_set(within_nodes=True)
    energy = spec.make_name("energy")
    spec.emit_line(f"aggregate {energy} over {edge_set} = sum(cos(dot(pos[src] - pos[dst], {spec.add_weight(3)})))")
    spec.add_value("node", (3,), f"-grad({energy}, pos)")


def _add_inputs(spec):
    spec.add_input("x", "node", (spec.choose_width(),))
    spec.add_input("w", "edge", spec.choose((), (1,), (3,)), spec.choose("", "", " = 1"))
    spec.add_input("pos", "node", (3,))
    spec.emit_line("input kind: node int")
    spec.emit_line("input relation: edge int")
    if spec.flip_coin(0.2):
        spec.add_input("u", "graph", (2,))
    if spec.flip_coin(0.25):
        spec.emit_line("nodes item")
        spec.add_input("xi", "item", (spec.choose_width(),))
        spec.emit_line("input buys: node -> item")
        spec.endpoints["buys"] = ("node", "item")


def generate_spec(seed, steps=None):
    """Returns the text of the random spec of `seed`, with one model, `M`.

    `steps` truncates the model to that many productions, which gives a prefix of the same model.
    """
    spec = SpecBuilder(seed)
    _add_inputs(spec)
    length = spec.rng.randint(2, 9)
    for rule in spec.rng.choices(list(PRODUCTIONS), list(PRODUCTIONS.values()), k=length)[:steps]:
        rule(spec)
    body = "\n".join(spec.lines)
    unused = [x for x in spec.values if x.text.startswith("v") and len(re.findall(rf"\b{x}\b", body)) == 1]
    for x in dict.fromkeys([*unused, spec.values[-1]]):
        spec.emit_line(f"output out_{x} = {x}")
    if spec.flip_coin(0.2):
        spec.emit_line(f"output links = {spec.choose_edge_set()}")
    return PREAMBLE + "\nmodel M {\n" + "".join(f"  {line}\n" for line in spec.lines) + "}\n"
