"""The tuning thresholds that the `torch` back end uses when it generates code.

Those that the generated code reads at run time are in `common/runtime/heuristics.py`, since standalone source copies
them.
"""

# The variant for small graphs

MIN_SMALL_GRAPH_EDGES, MAX_SMALL_GRAPH_EDGES = 32, 256
"""The bounds on the edge count below which the variant runs. It is dropped under the minimum; the maximum is a cap."""
MIN_SAVED_CALL_SHARE = 0.25
"""The share of the operator calls that the variant must save."""
CALL_COST, ELEMENT_COST = 2**18, 16
"""The cost of one call, and of one element of an op other than a matmul, in multiply-adds of a matmul."""

# Rewrites

MIN_SEGMENT_MATMUL_WEIGHTS = 64
"""From this element count of one matrix, `x @ W[type]` runs as one matmul for each type."""
MAX_REORDERED_FACTORS = 16
MAX_INPLACE_SEARCH_DEPTH = 3
"""The levels of operands that are searched for the other users of a temporary before it is overwritten."""

# Source text

MAX_INLINED_CHARACTERS = 48
MAX_SIZE_EXPRESSION_CHARACTERS = 40
"""Longer arithmetic on row counts uses tensors instead of Python numbers."""
