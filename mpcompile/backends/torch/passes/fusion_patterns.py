"""Defines the pass that replaces groups of lowered ops with one faster call of PyTorch or of a runtime function."""

from mpcompile.backends.torch.passes import pointwise_patterns, segment_patterns, softmax_patterns
from mpcompile.backends.torch.passes.match_context import MatchContext
from mpcompile.ir.stages import TORCH
from mpcompile.transforms.pass_manager import make_rewrite_pass

SELECT_IDIOMS = make_rewrite_pass(
    "select-idioms", TORCH, [*segment_patterns.RULES, *softmax_patterns.RULES, *pointwise_patterns.RULES], MatchContext
)
