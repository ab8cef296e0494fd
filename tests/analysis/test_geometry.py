"""Tests the rotation, reflection and translation checks, comparing each result with the reference interpreter."""

import pytest

from tests.support.linting import elaborate_last_model, find_broken_symmetries, get_counterexample, list_analysis_errors


def make_model_spec(body):
    statements = body.replace("; ", "\n")
    return f"""
    aggregator running_mean(m) {{
      fold x in m with n = 0, mu = 0 {{
        let n = n + 1
        let mu = mu + (x - mu) / n
      }}
      return mu
    }}
    aggregator largest(m) {{
      fold x in m with top = -inf {{
        let top = maximum(top, x)
      }}
      return top
    }}
    aggregator centre_of_mass(p, w) = sum(w * p) / sum(w)
    model M {{
      input pos: node point[3]
      input vel: node vector[3]
      input v: node vector[4, 3]
      input h: node[4]
      param w: [4] = normal(1)
      param w3: [3] = normal(1)
      param mix: [4, 4] = glorot
      param lin = Linear(4, 4)
      param free = Linear(4, 4, bias = false)
      message d = pos[src] - pos[dst]
      aggregate u = sum(d)
      {statements}
    }}"""


PROVED = {
    "coordinates written out": "output y = u[0] ** 2 + u[1] * u[1] + u[2] ** 2",
    "points written out": "message y = sum([(pos[src][i] - pos[dst][i]) ** 2 for i in range(3)]); output y",
    "split and stacked": "let a, b, c = split(u, 3); output y: node vector[3] = concat([2 * a, 2 * b, 2 * c])",
    "point pair angle": "message y = atan2(norm(cross(vel[src], d)), dot(vel[src], d)); output y",
    "cross of cross": "output y: node vector[3] = cross(cross(u, vel), u)",
    "cross over channels": "output y: node vector[4, 3] = cross(cross(v, mix @ v), v)",
    "size of a volume": "let s = dot(cross(u, vel), v[0]); output y = abs(s) + s ** 2 + cos(s) + tanh(s) * s",
    "volume times axial vector": "let n = cross(u, vel); output y: node vector[3] = dot(n, v[0]) * n",
    "mirrored pair": "let s = dot(cross(u, vel), v[0]); output y = relu(lin(s * w)) + relu(lin(-s * w))",
    "cosine of a dihedral": "let n = cross(u, vel); output y = cos(2 * atan2(dot(n, v[0]), dot(u, v[0])))",
    "outer product": "let t = u[:, None] * vel[None, :]; output y: node vector[3] = t @ u + transpose(t) @ vel",
    "frobenius norm": "aggregate t = sum(d[:, None] * d[None, :]); output y = sum(t * t, axis = [0, 1])",
    "trace": "let t = u[:, None] * vel[None, :]; output y = sum(t * eye(3), axis = [0, 1])",
    "trace written out": "let t = u[:, None] * vel[None, :]; output y = t[0, 0] + t[1, 1] + t[2, 2]",
    "traceless": "let q = u[:, None] * u[None, :] - dot(u, u) * eye(3) / 3; output y: node vector[3] = (q @ q) @ vel",
    "gram matrix": "output y = lin(v @ transpose(v))",
    "three channels": "let t = v[:3]; output y: node vector[3, 3] = tanh(norm(t))[:, None] * t",
    "space first": "output y: node vector[4, 3] = transpose(free(transpose(v)) * sigmoid(lin(h))[None, :])",
    "layer norm": "output y: node vector[4, 3] = v / sqrt(mean(v ** 2, axis = [0, 1]) + 1e-5) * w[:, None]",
    "centred channels": "output y: node vector[4, 3] = v - mean(v, axis = 0, keepdims = true)",
    "heads": "let t = reshape(v, [2, 2, 3]); output y: node vector[4, 3] = reshape(t * h[:2][:, None, None], [4, 3])",
    "flattened": "aggregate f = sum(flatten(v)[src] * norm(d)); output y: node vector[4, 3] = reshape(f, [4, 3])",
    "flattened norm": "output y = norm(flatten(v)) + dot(flatten(v), flatten(mix @ v))",
    "packed": "aggregate p = mean(concat([h[src], d])); output y = p[:4] * norm(p[4:])",
    "stacked": "output y: node vector[3] = w[:2] @ stack([u, vel]) + concat([v, u[None, :]], axis = 0)[4]",
    "constant scales": "output y: node vector[4, 3] = v * linspace(0, 1, 4)[:, None]",
    "unit vector": "output y: node vector[3] = where(norm(u) > 0, u / norm(u), 0) + normalize(vel)",
    "vector neuron": "let k = mix @ v; output y: node vector[4, 3] = where((dot(v, k) > 0)[:, None], v, v - k)",
    "starts at zero": "update t = zeros(4, 3); output y: node vector[4, 3] = mix @ t * h[:, None] + v",
    "dropped gate": "output y: node vector[4, 3] = dropout(h, 0.5)[:, None] * v",
    "variance": "aggregate y = sum(var(pos[src]), axis = -1); output y",
    "centred": "readout c = mean(pos); output y = norm(pos - c)",
    "centred on edges": "readout c = mean(pos); message y = norm(pos[src] - c); output y",
    "centroid": "readout c = mean(pos); output c: graph point[3]",
    "sum over count": "readout c = sum(pos) / count(pos); output y: node vector[3] = pos - c",
    "centre of mass": "let m = exp(h[0]) + 1; readout c = sum(m * pos) / sum(m); output y: node vector[3] = pos - c",
    "centre by aggregator": "readout c = centre_of_mass(pos, exp(h[0])); output y: node vector[3] = pos - c",
    "normalised weights": (
        "message s over self_loops(edges) = exp(h[src][0]) + 1; aggregate y = sum(s / sum(s) * pos[src]); "
        "output y: node point[3]"
    ),
    "laplacian": "aggregate y = sum(pos[src]) - degree(edges) * pos; output y: node vector[3]",
    "midpoint": "message y = (pos[src] + pos[dst]) / 2; output y: edge point[3]",
    "tenths": "message y = 0.1 * pos[src] + (1 - 0.1) * pos[dst]; output y: edge point[3]",
    "gated": "message g = tanh(h[src][0]); message y = g * pos[src] + (1 - g) * pos[dst]; output y: edge point[3]",
    "mean or self": "aggregate y = mean(pos[src], empty = pos); output y: node point[3]",
    "guarded mean": "aggregate c = mean(pos[src]); output y: node point[3] = where(degree(edges) == 0, pos, c)",
    "mean inside its set": "message y = pos[src] - mean(pos[src]); output y: edge vector[3]",
    "attention heads": (
        "aggregate y over pairs = sum(softmax(h[src])[:, None] * pos[src][None, :]); output y: node point[4, 3]"
    ),
    "softmax over anchors": "output y: node point[3] = softmax(h, axis = 0) @ (pos[None, :] + v)",
    "nearest": "let near = knn(pos, 2); aggregate y over near = max(norm(pos[src] - pos[dst])); output y; output near",
    "near in both": "output y = degree(radius(concat([pos, h]), 3))",
    "opposite": "message y = opposite(d) + d; output y: edge vector[3]",
    "gradient by offsets": "readout e = sum(tanh(norm(d))); output y: edge vector[3] = grad(e, d)",
    "second gradient": "let f = grad(dot(u, u) ** 2, pos); output y: node vector[3] = grad(dot(f, f), pos)",
    "fold of vectors": "aggregate y = running_mean(d); output y: node vector[3]",
    "fold of lengths": "aggregate y = largest(norm(d)); output y",
    "batch norm of lengths": "param bn = BatchNorm(4); output y = bn(norm(v))",
    "detached point under a gradient": (
        "message e = pos[src] - detach(pos[dst]); output y: node vector[3] = grad(dot(e, e), pos)"
    ),
    "detached weights": "message y = norm(h[src][0] * pos[src] - detach(h[src][0] * pos[dst])); output y",
    "periodic torsion": (
        "let phi = atan2(dot(cross(u, vel), v[0]), dot(u, v[0])); "
        "output y: node vector[3] = grad(cos(phi) + cos(3 * phi), vel)"
    ),
    **{
        f"scores of {score}": (
            f"message r over pairs = norm(pos[src] - pos[dst]); aggregate y = sum(softmax({score}) * pos[src]); "
            "output y: node point[3]"
        )
        for score in ("log(1 + r)", "log(1.5 + cos(r))", "log(clamp(1 - r, 1e-6))", "-1 / (r * r + 0.1)")
    },
    "dead violation": "let bad = relu(pos); output y = norm(u)",
}

REFUTED = {
    "relu": ("rotation", "output y: node vector[3] = relu(u)"),
    "one coordinate": ("rotation", "output y = u[0]"),
    "two coordinates": ("rotation", "output y = u[0] ** 2 + u[1] ** 2"),
    "swapped coordinates": ("rotation", "output y: node vector[3] = stack([u[1], u[0], u[2]])"),
    "sum of coordinates": ("rotation", "output y = sum(u, axis = 0)"),
    "cubes": ("rotation", "output y = sum(u ** 3, axis = 0)"),
    "fourth powers": ("rotation", "output y = dot(u * u, u * u)"),
    "weighted norm": ("rotation", "output y = dot(w3 * u, u)"),
    "stretched": ("rotation", "output y: node vector[3] = u * [1, 1, 2]"),
    "gravity": ("rotation", "output y: node vector[3] = vel + [0, 0, -9.8]"),
    "bias over channels": ("rotation", "output y: node vector[4, 3] = transpose(lin(transpose(v)))"),
    "wrong axis": ("rotation", "output y: node vector[3, 3] = transpose(v[:3])"),
    "scrambled reshape": ("rotation", "output y: node vector[4, 3] = transpose(reshape(v, [3, 4]))"),
    "max": ("rotation", "aggregate y = max(d); output y: node vector[3]"),
    "median": ("rotation", "aggregate y = median(d); output y: node vector[3]"),
    "max by fold": ("rotation", "aggregate y = largest(d); output y: node vector[3]"),
    "infinity norm": ("rotation", "output y = norm(u, p = inf)"),
    "undeclared vector": ("rotation", "output u"),
    "declared scalar": ("rotation", "output y: node vector[3] = h[:3]"),
    "near along an axis": ("rotation", "output y = degree(knn(pos[:2], 1))"),
    "gradient of a vector": ("rotation", "output y: node vector[3] = grad(u * norm(u), pos)"),
    "half detached": ("rotation", "output y: node vector[3] = grad(u[0] * detach(u[0]) + u[1] ** 2 + u[2] ** 2, pos)"),
    "axial vector": ("reflection", "output y: node vector[3] = cross(u, vel)"),
    "mixed parity": ("reflection", "output y = norm(cross(u, vel) + v[0])"),
    "volume in a network": ("reflection", "output y = relu(lin(dot(cross(u, vel), v[0]) * w))"),
    "dihedral": ("reflection", "output y = atan2(dot(cross(u, vel), v[0]), dot(u, v[0]))"),
    "edges by handedness": ("reflection", "output y = degree(filter(edges, dot(cross(vel[src], d), vel[dst]) > 0.1))"),
    "norm of a point": ("translation", "output y = norm(pos)"),
    "point as vector": ("translation", "output y: node vector[3] = pos"),
    "vector as point": ("translation", "output y: node point[3] = u"),
    "scaled point": ("translation", "output y: node point[3] = sigmoid(h[0]) * pos"),
    "sum of points": ("translation", "aggregate y over self_loops(edges) = sum(pos[src]); output y: node point[3]"),
    "attention without loops": (
        "translation",
        "aggregate y = sum(softmax(norm(d)) * pos[src]); output y: node point[3]",
    ),
    "masked attention": (
        "translation",
        "aggregate y over pairs = sum(softmax(where(h[src][0] > h[dst][0], 0, -inf)) * pos[src]); "
        "output y: node point[3]",
    ),
    "masked by a logarithm": (
        "translation",
        "aggregate y over pairs = sum(softmax(log(relu(h[src][0] - h[dst][0]))) * pos[src]); output y: node point[3]",
    ),
    "mean minus self": ("translation", "aggregate y = mean(pos[src]) - pos; output y: node vector[3]"),
    "weights of other sets": (
        "translation",
        "message s over self_loops(edges) = softmax(h[src][0]); aggregate y over reverse(self_loops(edges)) = "
        "sum(carry(s) * pos[src]); output y: node point[3]",
    ),
    "mean of radius": ("translation", "aggregate y over radius(pos, 1) = mean(pos[src]); output y: node point[3]"),
    "near after scaling": ("translation", "output y = degree(radius(pos * h[0], 4))"),
    "detached weighted point": (
        "translation",
        "message g = tanh(h[src][0]); message e = g * pos[src] - detach(g * pos[dst]); output y = grad(dot(e, e), g)",
    ),
    "detached gate": (
        "translation",
        "let g = sigmoid(h[0]); output y = grad(dot(g * pos + (1 - detach(g)) * pos - pos + vel, vel), h)",
    ),
}


@pytest.mark.parametrize("name", PROVED)
def test_equivariant_model_is_proved(name):
    program = elaborate_last_model(make_model_spec(PROVED[name]))
    assert list_analysis_errors(program) == []
    assert find_broken_symmetries(program) | find_broken_symmetries(program, training=True) == set()


@pytest.mark.parametrize("name", REFUTED)
def test_non_equivariant_model_gets_a_counterexample(name):
    code, body = REFUTED[name]
    errors = list_analysis_errors(elaborate_last_model(make_model_spec(body)))
    assert {error.code for error in errors} == {code}
    assert get_counterexample(errors[0])


@pytest.mark.parametrize(
    ("code", "body"),
    [
        ("rotation", "output y: node vector[3] = dropout(vel, 0.5)"),
        (
            "translation",
            "aggregate y over pairs = sum(dropout(softmax(h[src][0])) * pos[src]); output y: node point[3]",
        ),
    ],
)
def test_training_mode_is_checked(code, body):
    program = elaborate_last_model(make_model_spec(body))
    assert [error.code for error in list_analysis_errors(program)] == [code]
    assert (find_broken_symmetries(program), find_broken_symmetries(program, training=True)) == (set(), {code})


@pytest.mark.parametrize(
    "score",
    [
        "log(1 + cos(r))",
        "log(1 - tanh(r))",
        "log(maximum(r, 1) - 1)",
        "log(exp(-r * r))",
        "log(sigmoid(-r))",
        "dot(w, log(relu(h[src])))",
        "-1 / r",
        "-(r ** -6)",
    ],
)
def test_softmax_of_a_possibly_infinite_score_is_not_an_affine_combination(score):
    body = (
        f"message r over pairs = norm(pos[src] - pos[dst]); aggregate y over pairs = sum(softmax({score}) * pos[src])"
    )
    errors = list_analysis_errors(elaborate_last_model(make_model_spec(f"{body}; output y: node point[3]")))
    assert {error.code for error in errors} == {"translation"}


@pytest.mark.parametrize("energy", ["(abs(phi) - 1) ** 2", "cos(0.5 * phi)", "cos(h[0] * phi)"])
def test_an_even_function_of_an_angle_is_not_differentiable_at_pi(energy):
    angle = "let phi = atan2(dot(cross(u, vel), v[0]), dot(u, v[0]))"
    assert list_analysis_errors(elaborate_last_model(make_model_spec(f"{angle}; output y = {energy}"))) == []
    errors = list_analysis_errors(
        elaborate_last_model(make_model_spec(f"{angle}; output y: node vector[3] = grad({energy}, vel)"))
    )
    assert {error.code for error in errors} == {"reflection"}


@pytest.mark.parametrize(
    ("size", "output", "codes"),
    [
        (2, "y = dot(a, b)", []),
        (2, "y = a[0] * b[1] - a[1] * b[0]", ["reflection"]),
        (2, "y: node vector[2] = stack([-a[1], a[0]])", ["reflection"]),
        (1, "y = abs(a[0])", []),
        (1, "y = a[0]", ["reflection"]),
        (7, "y: node vector[7] = a * norm(b)", []),
    ],
)
def test_spaces_of_other_dimensions_are_checked(size, output, codes):
    program = elaborate_last_model(
        f"model M {{\ninput a: node vector[{size}]\ninput b: node vector[{size}]\noutput {output}\n}}"
    )
    assert [error.code for error in list_analysis_errors(program)] == codes
    assert find_broken_symmetries(program) == set(codes)


@pytest.mark.parametrize(("default", "codes"), [("0", []), ("[0, 0, 1]", ["rotation"])])
def test_the_default_of_an_optional_vector_is_checked(default, codes):
    text = f"model M {{\ninput a: node vector[3]\ninput b: node vector[3] = {default}\noutput y = dot(a, b)\n}}"
    assert [error.code for error in list_analysis_errors(elaborate_last_model(text))] == codes


def test_a_buffer_is_checked_like_an_output():
    text = make_model_spec("param bn = BatchNorm(3); let unread = bn(vel); output h")
    assert "rotation" in [error.code for error in list_analysis_errors(elaborate_last_model(text))]


def test_a_reflection_error_shows_the_cross_product():
    [error] = list_analysis_errors(
        elaborate_last_model(make_model_spec("let n = cross(u, vel); output y = dot(n, v[0])"))
    )
    [span] = [span for span, label in error.related if "handedness" in label]
    assert span.text.splitlines()[span.line - 1][span.column - 1 : span.end_column - 1] == "cross(u, vel)"
