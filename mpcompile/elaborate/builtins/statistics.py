"""Defines the built-ins that compute statistics of the whole batch in training mode and update buffers."""

from dataclasses import replace
from typing import Any

from mpcompile.elaborate.builtins.registry import builtin
from mpcompile.elaborate.context import CallFrame
from mpcompile.elaborate.domains import align_operands
from mpcompile.elaborate.errors import ElaborationError
from mpcompile.elaborate.static_values import describe_value
from mpcompile.elaborate.type_checks import make_type_error, require_integer, require_number, to_float_tensor
from mpcompile.ir import Parameter, Value, make
from mpcompile.ir import build as b


def _require_batch_value(frame: CallFrame, value: Any, function: str) -> Value:
    """Returns `value` as a float tensor. Raises if it has no domain, or if the call is inside a fold."""
    x = to_float_tensor(value)
    if not x.domain:
        raise make_type_error(x, f"the argument of `{function}`", "a value on nodes, edges or graphs")
    if any(caller.set_context.keyword == "fold" for caller in frame.iterate_frames()):
        raise ElaborationError("placement", "a fold's body cannot take statistics of the batch")
    return x


def _require_buffer(frame: CallFrame, value: Any, statistic: Value, function: str) -> Parameter:
    """Returns the buffer that `value` refers to. Raises unless it is a buffer of the type of `statistic`."""
    buffer = (
        frame.context.parameters.get(value.attrs["name"]) if isinstance(value, Value) and value.op == "param" else None
    )
    if buffer is None or buffer.trainable or buffer.value.type != statistic.type:
        raise make_type_error(value, f"each statistic of `{function}`", f"a `buffer` of {describe_value(statistic)}")
    return buffer


def _get_latest_value(buffer: Parameter) -> Value:
    """Returns the value of `buffer` after the updates that were elaborated so far."""
    return buffer.update or buffer.value


def _write_buffer(frame: CallFrame, buffer: Parameter, update: Value, *operands: Value) -> None:
    """Sets the new value of `buffer` to `update`, unless the current submodule is in evaluation mode."""
    if frame.can_train:
        frame.record_location(update, _get_latest_value(buffer), *operands)
        frame.context.parameters[buffer.key] = replace(buffer, update=update)


def _compute_moving_average(buffer: Parameter, statistic: Value, rate: Value, is_valid: Value) -> Value:
    """Returns `buffer` moved toward `statistic` by `rate` where `is_valid` is true, and unchanged elsewhere."""
    return b.select(
        is_valid, (1 - rate) * _get_latest_value(buffer) + rate * b.detach(statistic), _get_latest_value(buffer)
    )


@builtin
def batch_norm(
    frame: CallFrame, x: Any, mean: Any, var: Any, steps: Any, momentum: Any = 0.1, eps: Any = 1e-5, min_rows: Any = 0
) -> Value:
    """Returns `x` standardised by the statistics of the batch in training mode, and updates the buffers.

    Evaluation mode, and a batch of fewer than `min_rows` rows, use the running statistics `mean` and `var`.
    """
    x, min_row_count = _require_batch_value(frame, x, "batch_norm"), require_integer(min_rows, "`min_rows`", 0)
    row_count = b.cast(make("size", x.row_domain), "float")
    batch_average = b.total(x) / b.pointwise("maximum", row_count, 1)
    squares = b.total((x - batch_average) * (x - batch_average))
    variance, unbiased = (squares / b.pointwise("maximum", n, 1) for n in (row_count, row_count - 1))
    means, variances = (_require_buffer(frame, statistic, batch_average, "batch_norm") for statistic in (mean, var))
    counter = _require_buffer(frame, steps, b.const(0), "batch_norm")
    rate = 1 / (_get_latest_value(counter) + 1) if momentum is None else b.const(require_number(momentum, "`momentum`"))
    _write_buffer(
        frame, means, _compute_moving_average(means, batch_average, rate, row_count >= max(min_row_count, 1)), x
    )
    _write_buffer(
        frame, variances, _compute_moving_average(variances, unbiased, rate, row_count >= max(min_row_count, 2)), x
    )
    _write_buffer(
        frame, counter, _get_latest_value(counter) + (b.cast(row_count >= min_row_count, "int") if min_row_count else 1)
    )
    if min_row_count:
        batch_average, variance = (
            b.select(row_count >= min_row_count, y, _get_latest_value(old))
            for y, old in ((batch_average, means), (variance, variances))
        )
    batch_average, variance = frame.select_by_mode(batch_average, mean), frame.select_by_mode(variance, var)
    return (x - batch_average) / b.pointwise("sqrt", variance + require_number(eps, "`eps`"))


@builtin
def batch_mean(frame: CallFrame, x: Any, running: Any, momentum: Any = 0.1, mask: Any = True) -> Value:
    """Returns the mean of `x` over the batch's rows where `mask` is true, and updates its average `running`.

    In evaluation mode it returns `running`.
    """
    x, mask = align_operands(frame, _require_batch_value(frame, x, "batch_mean"), to_float_tensor(mask) > 0)
    row_count = b.total(b.spread(b.cast(mask, "float"), x.row_domain))
    mean = b.total(b.select(mask, x, 0)) / b.pointwise("maximum", row_count, 1)
    buffer = _require_buffer(frame, running, mean, "batch_mean")
    _write_buffer(
        frame,
        buffer,
        _compute_moving_average(buffer, mean, b.const(require_number(momentum, "`momentum`")), row_count > 0),
        x,
        mask,
    )
    return frame.select_by_mode(mean, running)


@builtin
def by_mode(frame: CallFrame, training: Any, evaluation: Any) -> Value:
    """Returns `training` in training mode and `evaluation` otherwise, both broadcast to one type."""
    branches = align_operands(frame, to_float_tensor(training), to_float_tensor(evaluation))
    combined = branches[0] + branches[1]
    return frame.select_by_mode(*(b.expand_to(x, combined.shape, combined.domain) for x in branches))
