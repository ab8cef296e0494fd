"""Fuses dot-product attention over `pairs` into one op, which back ends run without materialising the pairs."""

from collections.abc import Sequence
from typing import Any

from mpcompile.ir import Type, Value, make
from mpcompile.ir import build as b
from mpcompile.ir import patterns as p
from mpcompile.ir.autodiff import build_gradients
from mpcompile.ir.ops.segment import make_shifted_exp
from mpcompile.ir.ops.tensor import get_concat_bounds
from mpcompile.ir.stages import OPTIMIZED
from mpcompile.ir.traversal import substitute_values
from mpcompile.ir.value import Op, require
from mpcompile.transforms.algebra import flatten_product, multiply_factors, strip_reshape
from mpcompile.transforms.rewriter import GreedyRewriter, rule

ATTENTION_OPS = ("attend", "attend_gradient")


def _infer_attend_type(q: Value, k: Value, v: Value, batch: Value) -> Type:
    require(q.type == k.type and len(q.shape) == len(v.shape) == 2, "attention is over [heads, width]")
    require(
        q.shape[0] == v.shape[0] and q.domain is v.domain is batch.row_domain, "attention is between a graph's nodes"
    )
    return v.type


def _decompose_attention(q: Value, k: Value, v: Value) -> Value:
    """Returns the attention of `q`, `k` and `v` as gathers and segment sums over the node pairs of each graph."""
    pairs = make("pairs", q.row_domain)
    src, dst = b.src(pairs), b.dst(pairs)
    weights = make_shifted_exp(b.collapse(b.gather(q, dst) * b.gather(k, src), "sum", [1], keepdims=True), dst)
    return b.reduce(weights * b.gather(v, src), dst) / b.replace_zero(b.reduce(weights, dst))


def _build_attention_gradients(g: Value, operands: Sequence[Value], nan_safe: bool) -> list[Value]:
    """Returns the cotangents of the `operands` q, k and v, for the cotangent `g` of their attention.

    Placeholders keep the three operands distinct when they are the same value.
    """
    placeholders = [
        make("input", x.row_domain, name=("attend", i), dtype="float", shape=x.shape) for i, x in enumerate(operands)
    ]
    return substitute_values(
        build_gradients([_decompose_attention(*placeholders)], [g], placeholders, nan_safe),
        dict(zip(placeholders, operands, strict=True)),
    )


def _differentiate_attend(context: Any, g: Value, y: Value, i: int) -> Value:
    if context.nan_safe:
        return _build_attention_gradients(g, y.args[:3], True)[i]
    return b.narrow(make("attend_gradient", g, *y.args), 1, *get_concat_bounds(b.concat(y.args[:3]))[i])


# attend(q, k, v, batch): for each head, the mean of v over a graph's nodes, weighted by softmax(q . k).
OPTIMIZED.register_op(
    Op(
        "attend",
        _infer_attend_type,
        None,
        _differentiate_attend,
        lambda y, *args: _decompose_attention(*args[:3]),
        category="set",
    )
)

# attend_gradient(g, q, k, v, batch): the cotangents of q, k and v, concatenated along the last axis.
OPTIMIZED.register_op(
    Op(
        "attend_gradient",
        lambda g, *args: b.concat(args[:3]).type,
        None,
        decomposition=lambda y, g, *args: b.concat(_build_attention_gradients(g, args[:3], False)),
        category="set",
    )
)


def _group_by_endpoint(parts: Sequence[Value], pairs: Value) -> dict[Value | None, list[Value]] | None:
    """Returns the node values that the factors `parts` gather, keyed by their endpoint index of `pairs`.

    Factors without a domain have the key None. Returns None if any other factor is not such a gather.
    """
    by_endpoint: dict[Value | None, list[Value]] = {b.src(pairs): [], b.dst(pairs): [], None: []}
    for x in parts:
        if x.domain and not (x.op == "gather" and x.args[1] in by_endpoint):
            return None
        by_endpoint[x.args[1] if x.domain else None].append(x.args[0] if x.domain else x)
    return by_endpoint


def _match_queries_and_keys(score: Value) -> tuple[Value, Value] | None:
    """Returns the scaled queries and the keys, as `[heads, width]`, if `score` is their dot product, else None."""
    pairs, parts = score.row_domain, flatten_product(score)
    pair_factors, scales = [strip_reshape(x) for x in parts if x.domain], [x for x in parts if not x.domain]
    if len(pair_factors) != 1 or pair_factors[0].op != "collapse" or pair_factors[0].row_numel != score.row_numel:
        return None
    product = pair_factors[0].args[0]
    by_endpoint = _group_by_endpoint(flatten_product(product), pairs)
    if pair_factors[0].attrs != {"kind": "sum", "axes": (len(product.shape) - 1,)} or not by_endpoint:
        return None
    queries, keys, constants = by_endpoint[b.dst(pairs)], by_endpoint[b.src(pairs)], by_endpoint[None]
    if not (queries and keys):
        return None
    shape = score.row_numel, product.shape[-1]
    q, k = (b.reshape(b.broadcast(multiply_factors(x), product.shape), shape) for x in (queries + constants, keys))
    return multiply_factors([q, *(b.reshape(b.broadcast(x, score.shape), (shape[0], 1)) for x in scales)]), k


_WEIGHTS = p.optional("reshape", p.softmax("_", "index"))


@rule(p.reduce("x", p.dst(p.capture("pairs", lambda edges: edges.info.is_complete)), kind="sum"))
def fuse_dense_attention(rewriter: GreedyRewriter, y: Value, x: Value, pairs: Value) -> Value | None:
    """Replaces a softmax-weighted sum `x` of sender values over the complete edge set `pairs` by `attend`."""
    parts, index = flatten_product(x), b.dst(pairs)
    weights = [f for f in parts if _WEIGHTS.match(f, index=index)]
    if len(weights) != 1 or not y.row_numel or rewriter.is_shared(strip_reshape(weights[0])):
        return None
    heads, by_endpoint = weights[0], _group_by_endpoint([f for f in parts if f is not weights[0]], pairs)
    operands = _match_queries_and_keys(strip_reshape(heads).args[0])
    per_head = heads.row_numel == 1 or b.with_rank(heads, len(y.shape)).shape == (*y.shape[:-1], 1)
    if not (by_endpoint and operands and per_head and by_endpoint[b.src(pairs)]):
        return None
    v = b.reshape(
        b.broadcast(multiply_factors(by_endpoint[b.src(pairs)]), y.shape),
        (heads.row_numel, y.row_numel // heads.row_numel),
    )
    attended = b.reshape(make("attend", *operands, v, b.batch(index.target)), y.shape)
    return multiply_factors([attended, *by_endpoint[index], *by_endpoint[None]])
