"""Tests that rounding decides no tie on symmetric inputs, and that no discrete op hides a non-finite coordinate."""

import math

import numpy as np
import pytest
import torch

from mpcompile.ir import InterpreterInputs, make
from mpcompile.ir import build as b
from mpcompile.ir.interpret import evaluate_values
from tests.support.backends import BACKENDS, TORCH_BACKENDS, Backend, assert_values, make_edge_index, make_floats
from tests.support.paths import ROOT

ANGLES = torch.arange(6, dtype=torch.float64) * math.pi / 3
RING = torch.stack([ANGLES.cos(), ANGLES.sin(), 0 * ANGLES], 1)
BENZENE = torch.cat([1.39 * RING, 2.48 * RING])
LATTICE = 2.5 * torch.cartesian_prod(*[torch.arange(4, dtype=torch.float64)] * 3)
DISTANCES = "input pos: node point[3]\nmessage r over pairs = norm(pos[src] - pos[dst])\n"


def generate_rigid_motions(points, dtype, count=8):
    """Yields `points` after each of `count` motions that are computed in `dtype`, with the motion's matrix."""
    generator = torch.Generator().manual_seed(0)
    for index in range(count):
        matrix = torch.linalg.qr(torch.randn(3, 3, generator=generator, dtype=dtype))[0]
        yield points.to(dtype) @ matrix + 3 * index * torch.randn(3, generator=generator, dtype=dtype), matrix


def get_float_types(backend):
    return [torch.float32] if backend == "onnx" else [torch.float32, torch.float64]


def count_within(points, squared_cutoff):
    """Returns the number of other points at a squared distance below the cutoff, for exactly representable points."""
    return ((points[:, None] - points).square().sum(-1) < squared_cutoff).sum(1) - 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_neighbors_of_symmetric_points_are_invariant_to_rigid_motions(backend):
    model = Backend(backend).build("""
        input pos: node point[3]
        output nearest = float(degree(knn(pos, 2)))
        output within = float(degree(radius(pos, 5)))""")
    for dtype in get_float_types(backend):
        for pos, _ in generate_rigid_motions(LATTICE, dtype):
            nearest, within = model(pos)
            assert_values(nearest, count_within(LATTICE, 7))
            assert_values(within, count_within(LATTICE, 25))
        for pos, _ in generate_rigid_motions(BENZENE, dtype):
            assert_values(model(pos)[0], [3] * 12)


@pytest.mark.parametrize("backend", ["kernels", "onnx"])
def test_centred_points_keep_the_tolerance_of_their_offset(backend):
    model = Backend(backend).build("""
        input pos: node point[3]
        readout centre = mean(pos)
        output nearest = float(degree(knn(pos - centre, 2)))
        output within = float(degree(radius(pos - centre, 5)))""")
    for pos, _ in generate_rigid_motions(LATTICE + 1000, torch.float32):
        nearest, within = model(pos)
        assert_values(nearest, count_within(LATTICE, 7))
        assert_values(within, count_within(LATTICE, 25))


def test_the_interpreter_has_the_same_ties():
    pos = make("input", b.nodes(), name="pos", dtype="float", shape=(3,))
    degrees = [b.count(b.dst(x)) for x in (make("knn", pos, k=2), make("radius", pos, r=5.0))]
    for points, _ in generate_rigid_motions(LATTICE, torch.float64, 3):
        nearest, within = evaluate_values(degrees, InterpreterInputs({"node": 64}, inputs={"pos": points.numpy()}))
        np.testing.assert_array_equal(nearest, count_within(LATTICE, 7))
        np.testing.assert_array_equal(within, count_within(LATTICE, 25))


@pytest.mark.parametrize("backend", BACKENDS)
def test_distances_that_differ_by_more_than_rounding_do_not_tie(backend):
    text = "input pos: node point[1]\noutput a = degree(knn(pos, 1))\noutput b = degree(radius(pos, 1))"
    model = Backend(backend).build(text)
    for dtype in get_float_types(backend):
        gap = 1e-5 if dtype == torch.float32 else 1e-13
        nearest, within = model(torch.tensor([[0], [1], [gap - 1]], dtype=dtype))
        assert (nearest.tolist(), within.tolist()) == ([1, 1, 1], [1, 0, 1])


def test_features_that_differ_by_the_order_of_a_sum_tie():
    model = Backend("kernels").build("""
        input x: node[4]
        aggregate h over edges = sum(x[src])
        output y = degree(knn(h, 1))""")
    generator = torch.Generator().manual_seed(0)
    x, edge_index = torch.randn(8, 4, generator=generator), torch.cartesian_prod(torch.arange(4), torch.arange(4, 8)).T
    for _ in range(10):
        assert model(x, edge_index[:, torch.randperm(16, generator=generator)]).tolist() == [3] * 8


@pytest.mark.parametrize("backend", BACKENDS)
def test_distance_comparisons_are_invariant_to_rigid_motions(backend):
    model = Backend(backend).build(f"""{DISTANCES}
        aggregate indicator = sum(float(r < 5)) - 1
        aggregate masked = sum(where(r * r >= 25 or src == dst, 0, 1.0))
        aggregate binned = sum(float(floor(r / 2.5) < 2)) - 1
        aggregate truncated = sum(float(int(r / 2.5) < 2)) - 1
        output filtered = float(degree(filter(pairs, r < 5 and src != dst)))
        output indicator
        output masked
        output binned
        output truncated""")
    for dtype in get_float_types(backend):
        for pos, _ in generate_rigid_motions(LATTICE, dtype):
            for counts in model(pos):
                assert_values(counts, count_within(LATTICE, 25))


@pytest.mark.parametrize("backend", BACKENDS)
def test_selections_by_distance_break_ties_by_value(backend):
    model = Backend(backend).build("""
        aggregator nearest_label(distances, labels) {
          fold r, label in distances, labels with best = inf, chosen = 0 {
            let chosen = where(r < best, label, where(r == best, maximum(chosen, label), chosen))
            let best = minimum(best, r)
          }
          return chosen
        }
        model M {
          input pos: node point[3]
          input label: node
          message r over filter(pairs, src != dst) = norm(pos[src] - pos[dst])
          aggregate ranked = top_k(label[src], 1, by = -r)[0]
          aggregate folded = nearest_label(r, label[src])
          output ranked
          output folded
        }""")
    for pos, _ in generate_rigid_motions(RING, torch.float32):
        for labels in model(pos, torch.arange(6.0)):
            assert_values(labels, [5, 2, 3, 4, 5, 4])


@pytest.mark.parametrize("backend", ["kernels", "onnx"])
def test_forces_at_a_non_differentiable_point_are_equivariant(backend):
    model = Backend(backend).build("""
        input pos: node point[3]
        input w: node
        message d over filter(pairs, src != dst) = pos[src] - pos[dst]
        aggregate shortest = min(norm(d))
        aggregate u = sum(w[src] * d)
        aggregate v = sum(w[src] ** 2 * d)
        aggregate volume = sum(abs(dot(cross(u[dst], v[dst]), d)))
        readout centre = mean(pos)
        readout imbalance = norm(sum(cos(norm(pos - centre)) * (pos - centre)))
        output forces: node vector[3] = grad(shortest + volume + imbalance, pos)""")
    w = torch.arange(6.0) / 6
    for pos, matrix in generate_rigid_motions(RING, torch.float32):
        assert_values(model(pos, w) @ matrix.T, RING)


@pytest.mark.parametrize("selection", ["max", "median"])
def test_sums_that_differ_by_their_order_share_a_gradient(selection):
    model = Backend("torch").build(f"""
        input w: edge
        aggregate total = sum(w)
        readout chosen = {selection}(total)
        output y = grad(chosen, total)""")
    edge_index = make_edge_index(*((0, receiver) for receiver in (0, 0, 0, 1, 1, 1)))
    assert_values(model(make_floats(100, 0.1, -100, 100, -100, 0.1), edge_index, num_nodes=2), [0.5, 0.5])


def test_tie_neither_bypasses_a_clamp_nor_selects_an_undefined_branch():
    model = Backend("torch").build("""
        input v: node vector[3]
        let c = dot(v, v)
        output a = sqrt(1 - clamp(c, max = 1) ** 2)
        output b = sqrt(1 - where(c > 1, 1, where(c < -1, -1, c)) ** 2)
        output d = sqrt(1 - where(abs(c) > 1, sign(c), c) ** 2)
        output e = where(c > 1, 0, sqrt(1 - c * c))""")
    for sine in model(make_floats([1 + 2**-23, 0, 0])):
        assert_values(sine, [0])


@pytest.mark.parametrize("backend", TORCH_BACKENDS)
def test_eigenvalues_are_exact_under_renumbering(backend):
    model = Backend(backend).build("""
        input x: node
        let v, values = laplacian_eigen(edges, 6)
        let u, normalized = laplacian_eigen(edges, 6, normalized = true)
        output values
        output normalized
        output projector = float(dot(float(values <= 1) * v, v) > 1 / 3) * x""")
    generator, ring = (
        torch.Generator().manual_seed(0),
        make_edge_index(*((i, (i + step) % 6) for i in range(6) for step in (1, 5))),
    )
    for dtype in get_float_types(backend):
        for _ in range(10):
            values, normalized, projector = model(
                torch.ones(6, dtype=dtype), torch.randperm(6, generator=generator)[ring]
            )
            assert values.tolist() == [[1, 1, 3, 3, 4, 0]]
            assert normalized.tolist() == [[0.5, 0.5, 1.5, 1.5, 2, 0]]
            assert not projector.any()


def test_a_rational_eigenvalue_equals_its_literal():
    text = "input x: node\nlet v, values = laplacian_eigen(edges, 5, normalized = true)\noutput y = x * (values == 1.2)"
    complete = make_edge_index(*((i, j) for i in range(6) for j in range(6) if i != j))
    assert Backend("torch").build(text)(torch.ones(6, dtype=torch.float64), complete).all()


@pytest.mark.parametrize("backend", TORCH_BACKENDS)
def test_omitted_receiver_points_do_not_default_to_the_origin(backend):
    inputs = "nodes a, b\ninput edges: a -> b\ninput pos: a point[3]\ninput pos_dst: b point[3] = pos\n"
    total = "aggregate y = sum(norm(pos[src] - pos_dst[dst]))\n"
    pos, edge_index = make_floats([1, 0, 0], [0, 0, 0]), make_edge_index((0, 1), (1, 0))
    with pytest.raises(ValueError, match="the points `pos_dst` have no neutral value"):
        Backend(backend).build(f"{inputs}{total}output y")((pos, None), edge_index)
    flagged = f"{inputs}input has_pos_dst: bool = true\n{total}output guarded = where(has_pos_dst, y, 7)\noutput y"
    guarded, unguarded = Backend(backend).build(flagged)((pos, None), edge_index)
    assert_values(guarded, [7, 7])
    assert unguarded.isnan().all()


@pytest.mark.parametrize("backend", TORCH_BACKENDS)
def test_points_are_not_substituted_for_plain_features(backend):
    text = "nodes a, b\ninput edges: a -> b\ninput pos: a point[3]\ninput h: b[3]\n"
    model = Backend(backend).build(f"{text}aggregate y = sum(norm(pos[src] - mean(pos[src])) * h[dst])\noutput y")
    with pytest.raises(TypeError, match="`h`"):
        model(torch.eye(3), make_edge_index((0, 1)))


def make_two_graphs(coordinate):
    """Returns the points and the batch of two triangles, the first of which has `coordinate` in its first point."""
    pos = torch.eye(3).repeat(2, 1)
    pos[0, 0] = coordinate
    return pos, torch.tensor([0, 0, 0, 1, 1, 1])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_non_finite_coordinate_reaches_the_outputs_of_its_graph(backend):
    model = Backend(backend).build(f"""{DISTANCES}
        aggregate masked = sum(where(r < 2, 1.0, 0.0))
        aggregate ranked = top_k(float(src == dst), 1, by = -r)[0]
        output within = float(degree(radius(pos, 2)))
        output nearest = float(degree(knn(pos, 1)))
        output filtered = float(degree(filter(pairs, r < 2)))
        output masked
        output ranked""")
    for coordinate in (math.nan, math.inf):
        pos, batch = make_two_graphs(coordinate)
        for y, expected in zip(model(pos, batch), (2, 2, 3, 3, 1), strict=True):
            assert_values(y, [math.nan] * 3 + [expected] * 3)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("output", ["degree(knn(pos, 1))", "degree(radius(pos, 2)) > 0", "radius(pos, 2)"])
def test_a_non_finite_coordinate_raises_for_an_output_without_nan(backend, output):
    model = Backend(backend).build(f"input pos: node[3]\noutput y = {output}")
    assert model(*make_two_graphs(1)).numel() in (6, 24)
    with pytest.raises(Exception if backend == "onnx" else ValueError, match="`y` depends on a coordinate that is NaN"):
        model(*make_two_graphs(math.nan))


def test_a_diverged_simulation_has_no_finite_energy_or_force():
    model = Backend("kernels").load(ROOT / "specs/models/schnet.mp").SchNet(8, 1)
    energy, forces = model(torch.ones(6, dtype=torch.int64), *make_two_graphs(math.nan))
    assert energy.isnan().tolist() == [True, False]
    assert forces.isnan().all(1).tolist() == forces.isnan().any(1).tolist() == [True] * 3 + [False] * 3


def test_masked_coordinate_and_undefined_operand_keep_their_semantics():
    model = Backend("torch").build("""
        input pos: node point[3]
        input is_valid: node bool
        message r = norm(pos[src] - pos[dst])
        aggregate masked = sum(where(is_valid[src] and is_valid[dst] and r < 2, 1.0, 0.0))
        aggregate undefined = sum(float(r / r > 0.5))
        output masked
        output undefined""")
    edge_index, is_valid = make_edge_index((0, 1), (1, 1), (2, 1)), torch.tensor([False, True, True])
    masked, undefined = model(make_two_graphs(math.nan)[0][:3], edge_index, is_valid)
    assert_values(masked, [0, 2, 0])
    assert undefined.isnan().all()
    assert_values(model(torch.eye(3), edge_index, is_valid)[1], [0, 2, 0])
