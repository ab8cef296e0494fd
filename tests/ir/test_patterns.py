"""Tests the pattern language of the rewriter."""

import pytest

from mpcompile.ir import build as b
from mpcompile.ir import make
from mpcompile.ir import patterns as p

X, Z = (make("input", b.nodes(), name=name, dtype="float", shape=(4,)) for name in "xz")
SRC, DST = b.src(b.edges()), b.dst(b.edges())


def test_captures_operands_and_checks_attributes():
    pattern = p.reduce(p.gather("x", "_").bind("message"), "index", kind="sum")
    match = pattern.match(b.reduce(b.gather(X, SRC), DST))
    assert vars(match) == {"x": X, "message": b.gather(X, SRC), "index": DST}
    assert pattern.match(b.reduce(b.gather(X, SRC), DST, "max")) is None


def test_repeated_or_bound_capture_matches_one_value():
    assert p.mul("x", "x").match(X * X)
    assert not p.mul("x", "x").match(X * Z)
    assert p.gather("_", "index").match(b.gather(X, SRC), index=SRC)
    assert not p.gather("_", "index").match(b.gather(X, SRC), index=DST)


def test_numbers_and_operators():
    pattern = 1 / ("x" - p.exp())
    assert pattern.match(1 / (X - b.pointwise("exp", Z))).x is X
    assert not pattern.match(2 / (X - b.pointwise("exp", Z)))
    assert not pattern.match(1 / (X + b.pointwise("exp", Z)))


def test_commutative_pattern_backtracks():
    pattern = p.commutative(p.mul("u", "v")) + "u"
    assert pattern.match(X * Z + Z).v is X
    assert not (p.mul("u", "v") + "u").match(X * Z + Z)


def test_optional_op_and_predicate():
    pattern = p.optional("reshape", p.input().require(lambda x: x.attrs["name"] == "x"))
    assert pattern.match(X) and pattern.match(b.reshape(X, (2, 2)))
    assert not pattern.match(Z)
    assert pattern.ops == {"reshape", "input"}


def test_unregistered_op_is_rejected():
    with pytest.raises(AttributeError, match="gahter"):
        p.gahter("x")
    with pytest.raises(ValueError, match="gahter"):
        p.op(["gather", "gahter"])
