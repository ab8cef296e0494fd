"""Generates random specs that are symmetric except for occasional mistakes.

Statements come from templates whose placeholders name a key of `VALUE_TYPES`. Channels, coordinates and eigenvectors
all have size 3, so a placeholder can be filled with the wrong type without a shape error, and occasionally it is. The
generator does not know whether the result is symmetric.
"""

import random
import re

VALUE_TYPES = {
    "s": "scalar", "z": "signed volume", "u": "single eigenvector",
    "f": "features", "v": "vector", "a": "axial vector", "p": "point",
    "e": "eigenvectors", "l": "function of eigenvalues", "q": "product of eigenvectors",
    "F": "matrix of features", "V": "channels of vectors", "T": "tensor", "E": "eigenvectors by channels",
}  # fmt: skip
SAME_SHAPE_TYPES = ["szu", "fvapelq", "FVTE"]
OUTPUT_ANNOTATIONS = {
    "v": ": node vector[3]",
    "a": ": node vector[3]",
    "p": ": node point[3]",
    "V": ": node vector[3, 3]",
}

ROW_TEMPLATES = """
s: dot({f}, {f}) | {f}[1] | tanh({s}) | {s} * {s} | max({f}, axis = 0) | maximum({s}, {s}) | relu({s}) | 2 + {s}
s: dot({v}, {v}) | norm({v}) | norm({a}) | {z} * {z} | abs({z}) | cos({z}) | {u} * {u} | {u} ** 2 | abs({u})
s: float(lowest[0] == 1) * abs({u})
s: sum({q}, axis = 0) | dot({e}, {e}) | norm({e}) | sum({T} * eye(3), axis = [0, 1]) | norm(flatten({V}))
s: {v}[0] ** 2 + {=}[1] ** 2 + {=}[2] ** 2 | exp({u}) + exp(-{=}) | sigmoid({z} + 1) * sigmoid(1 - {=})
s: float({s} > 0.37) | where({s} > 0.37, {s}, {s}) | {s} / (1 + {s} ** 2) | sigmoid({s}) ** 1.5 | float({s} == 0.37)
z: dot({a}, {v}) | {z} * {s} | tanh({z}) | {z} + {z} | {z} ** 3 | -{z}
u: {u} * {s} | sin({u}) | {u} - {u} | where({s} > 0.37, {u}, 0) | {u} / (1 + {s} ** 2)
f: lin({f}) | relu({f}) | {f} * {f} | {f} + {s} | w * {f} | norm({V}) | {F} @ {f} | softmax({f}, axis = 0)
f: maximum({f}, {f}) | float({f} == 0.37) | where({f} > 0.37, {f}, 0) | {f} ** 3 | {f} / 2
f: where({s} > 0.37, {f}, 0) | concat([{f}, h])[:3] | abs({f} + 1) | grad(dot({f}, h), h)
f: {V} @ {v} | stack([{s}, {s}, {s}]) | dropout({f}) | bn({f}) | {l} | max({F}, axis = 1) | {F}[0]
f: {f} / (2 + sin({f}))
v: {v} + {v} | {p} - {p} | {s} * {v} | -{v} | {f} @ {V} | {T} @ {v} | cross({a}, {v}) | {z} * {a} | {V}[2]
v: where({s} > 0.37, {v}, {v}) | {v} / (1 + norm({v})) | detach({v}) | 0 * {f} + {v}
v: grad({s} * dot({v}, {p} - {p}), {=}) | grad({s} + dot({v}, {v}), {=}) | grad({v} * {s} * {v}, {=})
v: stack([{v}[0], {=}[1], {=}[2]]) | sum({V}, axis = 0) | concat([{f}, {v}])[3:] | {v} * [2, 2, 2] | {v} ** 1
a: cross({v}, {v}) | {a} + {a} | {s} * {a} | {z} * {v}
p: {p} + {v} | ({p} + {p}) / 2 | 2 * {p} - {p} | {s} * {p} + (1 - {s}) * {p} | where({s} > 0.37, {p}, {p})
p: tanh(h[0]) * {p} + (1 - tanh(h[0])) * {p} | softmax({f}, axis = 0) @ stack([{p}, {p}, {p}])
e: {e} * {l} | {e} + {e} | {s} * {e} | {E} @ {f} | where({s} > 0.37, {e}, -{e}) | {e} / (1 + {l} ** 2)
e: grad({s} + dot({e}, {e}), {=})
l: exp(-{l}) | {l} * {l} | {l} + {s} | softmax({l}, axis = 0)
q: {e} * {e} | {e} ** 2 | {q} * {l} | {q} + {l} | {q} - {q} | sum({E} * {E}, axis = 1)
F: {V} @ transpose({V}) | {f}[:, None] * {f}[None, :] | tanh({F}) | transpose({F}) | transpose({E}) @ {E}
V: {f}[:, None] * {v}[None, :] | mix @ {V} | {F} @ {V} | {V} + {V} | stack([{v}, {v}, {v}]) | {V} * {f}[:, None]
V: reshape(flatten({V}) * {s}, [3, 3]) | transpose(free(transpose({V})))
T: {v}[:, None] * {v}[None, :] | {T} @ {T} | transpose({T}) | {T} + {s} * eye(3) | transpose({V}) @ {V}
E: {e}[:, None] * {f}[None, :] | free({E}) | {E} * {l}[:, None]
f: sum(tanh(lin({E})) + tanh(lin(-{=})), axis = 0)
l: float(values <= 1) * {l} | float(values > 2) * {l}
l: sum(float(values[:, None] == values[None, :]) * {q}[None, :], axis = 1)
"""
"""Row-wise templates by result type. `{=}` repeats the previous placeholder's value, and `{1}` the first one's."""

DERIVATIVE_TEMPLATES = """
f: dropout({f}, 1e-9) | by_mode({f}, {=}) | detach({f}) * {f}
v: dropout({s}, 1e-9) * {v} | {s} * ({p} + {v}) - detach({1} * {p}) | {s} * ({p} + {v}) - {1} * {p}
s: abs(atan2({z}, {s} - 0.37)) | cos(2 * atan2({z}, {s} - 0.37)) | cos(0.5 * atan2({z}, {s} - 0.37)) | sign({z}) ** 2
"""
"""Templates that have the value of another expression, but not its derivative."""
ROW_TEMPLATES += DERIVATIVE_TEMPLATES.lstrip()

REDUCTION_TEMPLATES = """
s: count({s}) | logsumexp({s}) | sum({s}) | std({s}) | max(norm({p} - {p})) | sum(dot({e}, {e})) | median({s})
s: sum({u} * {u}) | sum(var({v}), axis = 0) | mean(dot({v}, {v})) | prod(tanh({s}))
f: sum({f}) | mean({f}) | max({f}) | min({f}) | median({f}) | var({f}) | sum(softmax({f}) * {f}) | FOLD({f})
z: sum({z}) | mean({z} * {s})
u: sum({u}) | mean({u}) | running_mean({u})
v: sum({v}) | mean({p} - {p}) | sum(softmax({s}) * {v}) | running_mean({v}) | sum({s} * ({p} - mean({p})))
a: sum(cross({v}, {v}))
p: mean({p}) | sum(softmax({s}) * {p}) | sum(sigmoid({s}) * {p}) / sum(sigmoid({s})) | sum({p}) / maximum(count(), 1)
e: sum({e}) | mean({s} * {e}) | running_mean({e})
l: max({l})
q: sum({e} * {e})
V: sum({V}) | sum({f}[:, None] * ({p} - {p})[None, :])
E: sum({E})
f: coupled_sum(tanh({f}), tanh({f})) | most_confident(20 * {f})
p: sum(softmax(log(1 + cos(pi * clamp({s}, 0, 1)))) * {p}) | sum(softmax(log(1 + maximum({s}, -1))) * {p})
p: sum(softmax(log(1 + {s} ** 2)) * {p})
"""

DISTANCE_TEMPLATES = """
s: sum(float(D < 2) * H[0]) | sum(where(D <= 1, H[0], 0)) | sum(floor(D) * H[0]) | top_k(H[0], 1, by = -D)[0] | max(D)
"""
"""Templates that are discontinuous or non-differentiable at a distance that occurs in the lattices and rings."""

ORDER_TEMPLATES = """
s: first(H[0]) | last(H[0]) | float(argmax(H[0])) | float(argmin(H[1])) | sum(cumsum(H[0]) * H[1])
s: sum(position(H) * H[0])
s: best(H) | first_best(H) | sum(H[0] * ID) | float(max(ID)) | sum(where(ID == 0, H[0], 1))
f: sequence(H, 2)[1] | sort_by(H, H[0], 1)[0] | top_k(H, 2, by = H[0])[1] | quantile(H, 0.25) | top_k(H, 1)[0]
"""
"""Templates that are discontinuous at a tie. They read the input directly, so that rounding cannot break the tie."""

EDGE_SETS = [
    *["edges"] * 3,
    *["self_loops(edges)", "reverse(edges)", "pairs", "reverse(self_loops(edges))", "knn(h, 2)"],
    *["filter(edges, {s}[src] > {s}[dst] + 0.37)", "filter(pairs, src != dst)", "radius({v}, 2.37)"],
    *[
        "radius({p}, 2.37)",
        "radius({e}, 0.77)",
        "radius({f}, 1.77)",
        "radius({f} * w + h, 1.77)",
        "radius({s} * {p}, 2.37)",
        "radius({p}, 2)",
        "knn({p}, 2)",
        "knn({p}, 4)",
        "knn({p} - pos, 2)",
        "filter(pairs, norm({p}[src] - {=}[dst]) < 2)",
    ],
]

FOLDS = [
    ("s = 0", "s = s + x * x", "s"),
    ("s = -inf", "s = maximum(s, x)", "s"),
    ("s = 0", "s = relu(s + x * x)", "s"),
    ("s = 0", "s = relu(s + x)", "s"),
    ("s = 0", "s = 0.5 * s + x", "s"),
    ("s = 0", "s = s + x - s * x", "s"),
    ("s = 0", "s = s * (1 + x[0]) + x", "s"),
    ("a = -inf, b = -inf", "b = maximum(b, minimum(a, x)); a = maximum(a, x)", "maximum(b, -9)"),
    ("a = 0, b = 0", "b = b + a * x; a = a + x", "b"),
    ("a = 0, b = 0", "b = b + a + x; a = a + x", "b"),
    ("a = -inf, z = 0", "m = maximum(a, x); z = z * exp(a - m) + exp(x - m); a = m", "z"),
]
_NAMED_FOLDS = {
    "running_mean": ("n = 0, s = 0", "n = n + 1; s = s + (x - s) / n", "s"),
    "first_best": ("k = -inf, s = 0", "s = where(x[0] > k, x[1], s); k = maximum(k, x[0])", "s"),
    "most_confident": ("s = -inf", "s = where(tanh(x) > tanh(s), x, s)", "s"),
    "best": (
        "k = -inf, s = -inf",
        "s = where(x[0] > k, x[1], where(x[0] == k, maximum(s, x[1]), s)); k = maximum(k, x[0])",
        "s",
    ),
}

_COUPLED_SUM = "aggregator coupled_sum(m, g) {\nfold x, c in m, g with s = 0 { let s = s + x + c * s * x }\nreturn s\n}"

_ENERGIES = {
    **dict.fromkeys("sz", "sin({0}) * {0}"),
    **dict.fromkeys("fl", "dot(sin({0}), {0})"),
    **dict.fromkeys("vae", "dot({0}, {0})"),
    **dict.fromkeys("FVTE", "sum({0} * {0}, axis = [0, 1])"),
    "u": "{0} * {0}",
    "q": "sum({0}, axis = 0)",
    "p": "dot({0} - pos, {0} - pos)",
}
"""For each value type, a smooth scalar that is invariant if its argument has that type."""
_GRADIENT_TYPES = {"p": "v", "l": "f"}
"""The type of the gradient, for the value types where it differs."""
OPTIONAL_INPUTS = {"bias": ("f", "node[3]", "0"), "offset": ("f", "node[3]", "0"), "skip": ("f", "node[3]", "h")}
OPTIONAL_INPUTS |= {"field": ("v", "node vector[3]", "0")}
"""The value type, the declared type and the default of each optional input."""

_ENDPOINTS = ("[src]", "[dst]")
_PARAMETERS = {
    "w": "param w: [3] = normal(1)",
    "mix": "param mix: [3, 3] = glorot",
    "lin": "param lin = Linear(3, 3)",
    "free": "param free = Linear(3, 3, bias = false)",
    "bn": "param bn = BatchNorm(3)",
}

_FAMILIES = {
    "plain": ([], {}),
    "points": (
        ["input pos: node point[3]", "input vel: node vector[3]", "input dirs: node vector[3, 3]"],
        {"p": "pos", "v": "vel", "V": "dirs", "a": "cross(vel, dirs[0])", "z": "dot(cross(vel, dirs[0]), dirs[1])"},
    ),
    "spectrum": (
        ["let vectors, values = laplacian_eigen(edges, 3)", "input lowest: node eigenvector[1]"],
        {
            "e": "vectors",
            "l": "values",
            "u": "lowest[0]",
            "q": "vectors * vectors",
            "E": "vectors[:, None] * h[None, :]",
        },
    ),
}


def _parse_templates(table):
    """Returns the `(value type, template)` pairs of the multi-line string `table`."""
    rows = (line.split(": ", 1) for line in table.strip().splitlines())
    return [(value_type, template) for value_type, templates in rows for template in templates.split(" | ")]


def render_aggregator(name, states, steps, result):
    """Returns the text of an aggregator that folds `steps`, separated by semicolons, over `states`."""
    body = "\n".join(f"let {step}" for step in steps.split("; "))
    return f"aggregator {name}(m) {{\nfold x in m with {states} {{\n{body}\n}}\nreturn {result}\n}}"


class _SpecWriter:
    """Accumulates the statements of a spec of `family`. A placeholder may get a wrong type with `mistake_rate`."""

    def __init__(self, rng, family, mistake_rate):
        self.rng, self.mistake_rate = rng, mistake_rate
        inputs, starts = _FAMILIES[family]
        self.lines, self.values = ["input h: node[3]", *inputs], []
        self.expressions = {}
        """The defining expression of each name."""
        self.messages = {}
        """The value type and the edge set of each named value on edges."""
        for value_type, text in [("f", "h"), ("s", "h[2]"), *self.rng.sample(list(starts.items()), len(starts))]:
            self.bind_value("update", value_type, text)

    def bind_value(self, statement, value_type, text):
        """Emits `statement` to bind `text` to a new name of `value_type`, and returns the name."""
        name = f"x{len(self.lines)}"
        self.lines.append(f"{statement} {name} = {text}")
        self.values.append((value_type, name))
        self.expressions[name] = text
        return name

    def add_optional_inputs(self):
        for name, (value_type, type, default) in OPTIONAL_INPUTS.items():
            if self.can_fill(f"{{{value_type}}}") and self.rng.random() < 0.7:
                self.lines.append(f"input {name}: {type} = {default}")
                self.bind_value("update", value_type, name)

    def name_messages(self, edges, text):
        """Returns `text` with each gathered value replaced by a new `message`, which `grad` can differentiate by."""
        value_types = {name: value_type for value_type, name in self.values}

        def add_message(match):
            name = f"m{len(self.lines)}"
            self.lines.append(f"message {name} over {edges} = {match[0]}")
            self.expressions[name], self.messages[name] = match[0], (value_types[match[1]], edges)
            return name

        return re.sub(r"(x\d+)\[(src|dst)]", add_message, text)

    def find_ancestors(self, name):
        """Returns `name` and the names that it is computed from, nearest first."""
        names = [name]
        for ancestor in names:
            names += [x for x in re.findall(r"\b[xgm]\d+", self.expressions[ancestor]) if x not in names]
        return names

    def add_gradient(self):
        """Differentiates the latest value, and often a second one, by any value that the first is computed from."""
        value_types = {name: value_type for value_type, name in self.values} | {
            name: x[0] for name, x in self.messages.items()
        }
        terms = [self.values[-1], *self.rng.sample(self.values, self.rng.randint(0, 2))]
        variable = self.rng.choice([name for name in self.find_ancestors(terms[0][1]) if name in value_types])
        energy = " + ".join(_ENERGIES[value_type].format(name) for value_type, name in terms)
        value_type, text = (
            _GRADIENT_TYPES.get(value_types[variable], value_types[variable]),
            f"grad({energy}, {variable})",
        )
        if variable in self.messages:
            self.add_reduction(self.messages[variable][1], value_type, f"sum(H[0] * {text})")
        else:
            self.bind_value("update", value_type, text)

    def can_fill(self, template):
        """Returns whether a value exists for the type of every placeholder in `template`."""
        return set(re.findall(r"{([a-zA-Z])}", template)) <= {value_type for value_type, _ in self.values}

    def fill_template(self, template, endpoints=("",)):
        """Returns `template` with its placeholders filled, and the list of the wrong types that were used.

        Successive placeholders take the suffixes in `endpoints` in rotation.
        """
        mistaken_types, chosen = [], []

        def fill_placeholder(match):
            if match[1] in "=1":
                return chosen[-1 if match[1] == "=" else 0]
            same_shape = next(value_types for value_types in SAME_SHAPE_TYPES if match[1] in value_types)
            allowed_types = same_shape if self.rng.random() < self.mistake_rate else match[1]
            options = [value for value in self.values if value[0] in allowed_types]
            value_type, name = options[-1] if self.rng.random() < 0.6 else self.rng.choice(options)
            mistaken_types.extend([value_type] * (value_type != match[1]))
            chosen.append(name + endpoints[len(chosen) % len(endpoints)])
            return chosen[-1]

        return re.sub(r"{(.)}", fill_placeholder, template), mistaken_types

    def choose_expression(self, table, endpoints=("",)):
        """Returns the value type and the text of a filled template from `table`, usually reading the latest value."""
        options = [entry for entry in _parse_templates(table) if self.can_fill(entry[1])]
        chained = [entry for entry in options if f"{{{self.values[-1][0]}}}" in entry[1]]
        value_type, template = self.rng.choice(chained if chained and self.rng.random() < 0.85 else options)
        text, mistaken_types = self.fill_template(template, endpoints)
        mistaken = [
            other
            for other in mistaken_types
            if any({value_type, other} <= set(value_types) for value_types in SAME_SHAPE_TYPES)
        ]
        return self.rng.choice([value_type, *mistaken]), text

    def add_reduction(self, edges, value_type, text):
        """Emits `text` as an `aggregate` over `edges`, or a `readout` if that is None, and binds it on the nodes."""
        name = f"g{len(self.lines)}"
        text = text.replace("H", "h[src]" if edges else "h").replace("ID", "src" if edges else "node_id")
        self.lines.append(f"aggregate {name} over {edges} = {text}" if edges else f"readout {name} = {text}")
        self.expressions[name] = text
        self.bind_value("update", value_type, name)

    def add_statement(self):
        statement_type = self.rng.choices(["update", "aggregate", "readout", "grad"], [6, 4, 1, 1])[0]
        table = ORDER_TEMPLATES if self.rng.random() < 0.15 else REDUCTION_TEMPLATES
        if statement_type == "grad":
            self.add_gradient()
        elif statement_type == "update":
            self.bind_value("update", *self.choose_expression(ROW_TEMPLATES))
        elif statement_type == "readout":
            self.add_reduction(None, *self.choose_expression(table))
        else:
            edges = self.fill_template(self.rng.choice([x for x in EDGE_SETS if self.can_fill(x)]))[0]
            if self.can_fill("{p}") and self.rng.random() < 0.1:
                value_type, text = self.choose_expression(DISTANCE_TEMPLATES)
                text = text.replace("D", self.fill_template("norm({p}[src] - {=}[dst])")[0])
            else:
                value_type, text = self.choose_expression(table, _ENDPOINTS)
            self.add_reduction(edges, value_type, self.name_messages(edges, text))

    def render_spec(self):
        """Returns the text of the spec, whose output is computed from the latest value."""
        value_type, name = self.values[-1]
        invariant_outputs = {
            "e": "dot({0}, vectors)",
            "q": "sum({0}, axis = 0)",
            "u": "{0} * lowest[0]",
            "T": "norm(flatten({0}))",
        }
        text = (
            invariant_outputs[value_type].format(name)
            if value_type in invariant_outputs and self.rng.random() < 0.8
            else name
        )
        body = "\n".join([*self.lines, f"output y{OUTPUT_ANNOTATIONS.get(value_type, '')} = {text}"])
        words = set(re.findall(r"\w+", body))
        folds = {"FOLD": self.rng.choice(FOLDS), **_NAMED_FOLDS}
        parts = [render_aggregator(name, *fold) for name, fold in folds.items() if name in words]
        parts += [_COUPLED_SUM] * ("coupled_sum" in words)
        return "\n".join([*parts, "model M {", *(x for name, x in _PARAMETERS.items() if name in words), body, "}"])


def generate_spec(seed):
    rng = random.Random(seed)
    writer = _SpecWriter(rng, rng.choice(["plain", *["points"] * 3, *["spectrum"] * 2]), rng.choice([0, 0.2, 0.7]))
    if rng.random() < 0.3:
        writer.add_optional_inputs()
    for _ in range(rng.choice([1, 2, 3, 4, 6])):
        writer.add_statement()
    if rng.random() < 0.35:
        if rng.random() < 0.4:
            writer.bind_value("update", *writer.choose_expression(DERIVATIVE_TEMPLATES))
        writer.add_gradient()
    return writer.render_spec()


def generate_bipartite_spec(seed):
    """Returns a random bipartite model whose destination inputs default to the source inputs."""
    rng = random.Random(seed)
    factors = [
        "dot(h[src], h_dst[dst])",
        "tanh(h[src][0] - h_dst[dst][1])",
        "norm(pos[src] - pos_dst[dst])",
        "h[src][2]",
    ]
    output = rng.choice([" = total", " = grad(total, h)", ": source vector[3] = grad(total, pos)"])
    return f"""model M {{
nodes source, target
input edges: source -> target
input h: source[3]
input h_dst: target[3] = h
input pos: source point[3]
input pos_dst: target point[3] = pos
aggregate total = {rng.choice(["sum", "mean", "logsumexp"])}({" * ".join(rng.sample(factors, 3))})
output y{output}
}}"""


def _enumerate_mistakes(template, value_types):
    """Yields `template`, and each variant in which all placeholders of one type take a same-shape type instead."""
    yield template
    for correct_type in dict.fromkeys(re.findall(r"{([a-zA-Z])}", template)):
        same_shape = next(group for group in SAME_SHAPE_TYPES if correct_type in group)
        yield from (
            template.replace(f"{{{correct_type}}}", f"{{{wrong_type}}}")
            for wrong_type in value_types
            if wrong_type in same_shape
        )


def generate_single_mistakes():
    """Yields a one-statement spec per template and mistake, so that each analysis rule has a failing input."""
    entries = [(ROW_TEMPLATES, *x) for x in _parse_templates(ROW_TEMPLATES)] + [
        (REDUCTION_TEMPLATES, *x) for x in _parse_templates(REDUCTION_TEMPLATES) + _parse_templates(ORDER_TEMPLATES)
    ]
    entries += [(REDUCTION_TEMPLATES, "f", "top_k(H, 1, by = {f}[0])[0]")]
    entries += [(ROW_TEMPLATES, "s", f"float(degree({x}))") for x in EDGE_SETS if x.startswith("radius")]
    for family, value_types in [("points", "vpzV"), ("spectrum", "equE")]:
        for table, value_type, template in entries:
            for mistake in dict.fromkeys(_enumerate_mistakes(template, value_types)):
                writer = _SpecWriter(random.Random(mistake), family, 0)
                if not writer.can_fill(mistake):
                    continue
                if table is ROW_TEMPLATES:
                    writer.bind_value("update", value_type, writer.fill_template(mistake)[0])
                else:
                    writer.add_reduction("edges", value_type, writer.fill_template(mistake, _ENDPOINTS)[0])
                yield writer.render_spec()


_STEP_TEMPLATES = ["{} + {}", "{} - {}", "{} * {}", "maximum({}, {})", "minimum({}, {})", "where({} > {}, {}, {})"]
_STEP_TEMPLATES += ["where({} == {}, {}, {})", "relu({})", "abs({})", "exp({})", "{} / ({} + 1)", "sqrt({})", "log({})"]
_STEP_TEMPLATES += ["tanh({})", "{} ** 2", "softplus({})"]


def generate_fold_spec(seed):
    """Returns a spec whose fold has a random body over one or two states."""
    rng = random.Random(seed)
    states = ["a", "b"][: rng.randint(1, 2)]

    def generate_expression(depth):
        if depth == 0 or rng.random() < 0.2:
            return rng.choice([*states, *states, "x", "x", rng.choice(["0", "1", "2"])])
        template = rng.choice(_STEP_TEMPLATES[: rng.choice([6, len(_STEP_TEMPLATES)])])
        return f"({template.format(*(generate_expression(depth - 1) for _ in range(template.count('{}'))))})"

    starts = ", ".join(f"{name} = {rng.choice(['0.0', '0.0', '1.0', '-inf', 'inf'])}" for name in states)
    steps = "; ".join(f"{name} = {generate_expression(rng.randint(1, 3))}" for name in states)
    return render_aggregator("f", starts, steps, "a") + "\nmodel M {\ninput w: edge\naggregate y = f(w)\noutput y\n}"
