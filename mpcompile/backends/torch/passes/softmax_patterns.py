"""The fusion pattern for the max shift of a softmax, over segments or over feature axes."""

from mpcompile.backends.torch.passes.match_context import MatchContext, define_ops, get_first_operand_type
from mpcompile.ir import Value, make
from mpcompile.ir import patterns as p
from mpcompile.transforms.rewriter import rule

define_ops("shift_segment_scores shift_axis_scores", get_first_operand_type)


@rule(p.sub())
def select_shift_scores(context: MatchContext, y: Value) -> Value | None:
    """Selects a call that may omit the max shift, if the shifted scores `y` and the shift have no other user."""
    softmax = context.softmaxes.get(y)
    if not (
        softmax
        and context.has_single_use(y)
        and context.has_single_use(softmax.shift)
        and softmax.scores.type == y.type
    ):
        return None
    scores = context.rewritten[softmax.scores]
    if softmax.index:
        return (
            make("shift_segment_scores", scores, context.make_segment_index(softmax.index))
            if context.has_single_use(softmax.maximum)
            else None
        )
    axes = tuple(axis + y.num_row_dims for axis in softmax.maximum.attrs["axes"])
    return make("shift_axis_scores", scores, axes=axes) if y.row_numel else None


RULES = (select_shift_scores,)
