"""Replaces `(x - mean) / sqrt(variance + eps)` over the rows or the last axes with one PyTorch normalisation call."""

from functools import cached_property
from typing import NamedTuple

from mpcompile.backends.torch.op_emitters import find_nan_safe_values
from mpcompile.ir import Value, make
from mpcompile.ir import patterns as p
from mpcompile.ir.composites import match_normalization
from mpcompile.ir.stages import TORCH
from mpcompile.ir.traversal import topological_sort
from mpcompile.ir.value import Op
from mpcompile.transforms.pass_manager import make_rewrite_pass
from mpcompile.transforms.rewriter import InstructionSelector, rule

_EPSILON_RANGE = (1e-30, 1e30)
"""With an epsilon in this range, no float type takes the root of 0 or of an infinity."""

# layer_norm(x, *affine; axes, eps). batch_norm(x, *affine; eps) is a tuple that `norm_output` and `statistic` index.
# frozen_batch_norm(x, mean, variance, *affine; eps).
for _name in ("layer_norm", "batch_norm", "frozen_batch_norm", "norm_output"):
    TORCH.register_op(Op(_name, lambda x, *affine, **attrs: x.type, None, category="structure"))
TORCH.register_op(Op("statistic", lambda norm, number: norm.type.replace(domain=None), None, category="structure"))


class _NormMatch(NamedTuple):
    value: Value
    """The fused op, whose operands are not yet rewritten."""
    statistics: tuple[Value, ...] = ()
    """The mean and the sum of squared deviations, if the fused op returns them too."""


def _match_norm(y: Value) -> _NormMatch | None:
    """Returns the fused op that computes `y`, or None unless `y` is a normalisation with a supported epsilon."""
    norm = match_normalization(y)
    if not norm or not _EPSILON_RANGE[0] < norm.epsilon < _EPSILON_RANGE[1]:
        return None
    if norm.statistics == "parameters":
        return _NormMatch(make("frozen_batch_norm", norm.x, norm.mean, norm.variance, eps=norm.epsilon))
    if norm.statistics == "rows":
        return _NormMatch(make("batch_norm", norm.x, eps=norm.epsilon), (norm.mean, norm.variance.args[0]))
    return _NormMatch(make("layer_norm", norm.x, axes=y.shape[-norm.axis_count :], eps=norm.epsilon))


def _fuse_affine(selector: InstructionSelector, y: Value, norm: Value) -> tuple[Value, Value]:
    """Fuses into `norm` the weight and then the bias that are applied to its result `y`, as far as they exist.

    Returns the last value that was fused, and the new op that computes it.
    """
    for op in ("mul", "add"):
        user = selector.users[y][0] if selector.has_single_use(y) else y
        if user.op != op or user.args[0] is not y or user.args[1].op != "param":
            break
        if user.args[1].shape != norm.attrs.get("axes", y.shape):
            break
        y, norm = user, norm.with_operands(*norm.args, user.args[1])
    return y, norm


def _find_norm_results(selector: InstructionSelector) -> dict[Value, tuple[Value, int]]:
    """Returns, for each value that a normalisation call computes, that call and the number of its result."""
    nan_safe_values, matches = find_nan_safe_values(selector.order), {}
    for y in selector.order:
        if y not in nan_safe_values and (norm := _match_norm(y)):
            affine_result, value = _fuse_affine(selector, y, norm.value)
            matches[affine_result] = norm._replace(value=value)
    differentiable = set(
        topological_sort(
            selector.roots,
            get_operands=lambda y: matches[y].value.args if y in matches else y.args * (y.op != "detach"),
        )
    )
    # Statistics that need no gradient, since they only update buffers, are read from the same call.
    results = {y: (norm.value, 0) for y, norm in matches.items()}
    results |= {
        y: (norm.value, i)
        for norm in matches.values()
        for i, y in enumerate(norm.statistics, 1)
        if y not in differentiable
    }
    return results


class _NormSelector(InstructionSelector):
    @cached_property
    def norm_results(self) -> dict[Value, tuple[Value, int]]:
        return _find_norm_results(self)


@rule(p.op(["div", "mul", "add", "total"]))
def _select_norm_result(selector: _NormSelector, y: Value) -> Value | None:
    if y not in selector.norm_results:
        return None
    old, number = selector.norm_results[y]
    new = old.with_operands(selector.rewritten[old.args[0]], *old.args[1:])
    if new.op != "batch_norm":
        return new
    return make("statistic", new, number=number) if number else make("norm_output", new)


FUSE_NORMS = make_rewrite_pass("fuse-norms", TORCH, [_select_norm_result], _NormSelector)
