"""Tests that every `int` result is exact in all 64 bits, in the interpreter and on every back end."""

from itertools import accumulate

import numpy as np
import pytest
import torch

from mpcompile.ir.serial import from_json, to_json
from tests.support import front_end
from tests.support.backends import assert_values, make_edge_index, make_floats
from tests.support.front_end import DST, NUM_NODES

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1
BIG = 2**61 + 1
TIMESTAMPS = [
    2**24 + 1,
    BIG,
    BIG,
    2**53 + 1,
    -BIG,
    INT64_MAX - 1,
    INT64_MAX - 1,
    3,
    INT64_MIN,
    3_000_000_001,
    -(2**44) - 1,
    -3,
]
SEGMENTS = [[t for t, node in zip(TIMESTAMPS, DST, strict=True) if node == i] for i in range(NUM_NODES)]
AGGREGATORS = """
aggregator alternating(t) {
  fold x in t with s = [1, -1], weight = 0.5, odd = false {
    let s = where(odd, s, x - s)
    let weight = weight * 0.5
    let odd = not odd
  }
  return s
}

aggregator latest(t) {
  fold x in t with s = -9223372036854775807 - int(ones(1))[0] { let s = where(x > s, x, s) }
  return s
}
"""


def wrap_int64(n):
    """Returns `n` wrapped to the range of a two's complement int64."""
    return (n - INT64_MIN) % 2**64 + INT64_MIN


def compute_alternating_fold(ts, s):
    """Returns the expected result of the aggregator `alternating` on the timestamps `ts`, from the state `s`."""
    for t in ts[::2]:
        s = wrap_int64(t - s)
    return s


def pad_to_three(ts):
    """Returns the first three elements of `ts`, padded with zeros."""
    return [*ts, 0, 0, 0][:3]


PER_SEGMENT = {
    "alternating(t)": lambda ts: [compute_alternating_fold(ts, s) if ts else 0 for s in (1, -1)],
    "latest(t)": lambda ts: max(ts, default=0),
    "sum(t)": lambda ts: wrap_int64(sum(ts)),
    "max(t)": lambda ts: max(ts, default=0),
    f"min(t, empty = {BIG})": lambda ts: min(ts, default=BIG),
    "last(t)": lambda ts: ts[-1] if ts else 0,
    "argmax(t)": lambda ts: ts.index(max(ts)) if ts else 0,
    "sequence(cumsum(t), 3)": lambda ts: pad_to_three(map(wrap_int64, accumulate(ts))),
    "top_k(t, 3)": lambda ts: pad_to_three(sorted(ts, reverse=True)),
    "sort_by(t, t, 3, descending = false)": lambda ts: pad_to_three(sorted(ts)),
}
PER_ELEMENT = {
    "t // 7 + t % 1000": lambda t: t // 7 + t % 1000,
    f"stack([maximum(t, {BIG}), minimum(t, 5), clamp(t, -{BIG}, {BIG})])": lambda t: [
        max(t, BIG),
        min(t, 5),
        min(max(t, -BIG), BIG),
    ],
    f"int(t == {BIG - 1}) + 2 * int(t < {BIG}) + abs(t + 1)": lambda t: wrap_int64(2 * (t < BIG) + abs(t + 1)),
    "t // (t % 5 - 3)": lambda t: wrap_int64(t // (t % 5 - 3)) if t % 5 != 3 else 0,
    "cumsum(stack([t, 1]), axis = 0)": lambda t: [t, t + 1],
    "top_k(stack([t, t, t + 1]), 4, axis = 0)": lambda t: [t + 1, t, t, 0],
    "take(stack([t, t + 1]), t % 2)": lambda t: t + t % 2,
    f"[{BIG}, 1][t % 2] + stored": lambda t: [[BIG, 1][t % 2] + n for n in (BIG, -1)],
}
ALLOW_ANNOTATION = '@allow("order-dependent", "tie-order", "unproven-fold")'
SPEC = "\n".join(
    [
        f"{AGGREGATORS}\nmodel M {{\ninput x: node\ninput t: edge int\nbuffer stored: int[2] = [{BIG}, -1]",
        *(f'{ALLOW_ANNOTATION}\naggregate y = {x}\noutput y as "a{i}"' for i, x in enumerate(PER_SEGMENT)),
        *(f'output y = {x} as "m{i}"' for i, x in enumerate(PER_ELEMENT)),
        "}",
    ]
)
EXPECTED = {x: [*map(f, SEGMENTS)] for x, f in PER_SEGMENT.items()} | {
    x: [*map(f, TIMESTAMPS)] for x, f in PER_ELEMENT.items()
}


def index_by_expression(outputs):
    """Returns `outputs` as lists, keyed by the expression that each one evaluates."""
    return {text: y.tolist() for text, y in zip(EXPECTED, outputs, strict=True)}


@pytest.mark.filterwarnings("ignore:overflow")
def test_ints_are_exact_in_the_interpreter():
    outputs = front_end.interpret_text(
        SPEC, {"stored": np.array([BIG, -1])}, x=np.zeros(NUM_NODES), t=np.array(TIMESTAMPS)
    )
    assert index_by_expression(outputs.values()) == EXPECTED


def test_ints_are_exact_on_each_back_end(backend):
    outputs = backend.build(SPEC)(
        x=torch.zeros(NUM_NODES), edge_index=torch.tensor(front_end.EDGES), t=torch.tensor(TIMESTAMPS)
    )
    assert index_by_expression(outputs) == EXPECTED


def test_an_initial_value_is_stored_exactly():
    [stored] = from_json(to_json(front_end.elaborate_text(SPEC))).parameters
    assert stored.init.numbers == (BIG, -1)


def test_a_float_state_has_its_gradient_beside_an_int_state(torch_backend):
    model = torch_backend.build(
        """
        aggregator weighted(m, t) {
          fold x, now in m, t with s = 0, before = 0 {
            let s = where(before > 0, s * (now - before), s) + x
            let before = now
          }
          return s
        }
        model M {
          input x: node
          input t: edge int
          aggregate a = weighted(x[src], t)
          output a
        }
        """,
        allow=["order-dependent", "unproven-fold"],
    )
    x = make_floats(1, 2, 3).requires_grad_()
    y = model(x, make_edge_index((0, 0), (1, 0), (2, 0)), torch.tensor([0, 2, 5]) + BIG)
    assert_values(y, [15, 0, 0])
    assert_values(torch.autograd.grad(y.sum(), x)[0], [6, 3, 1])
