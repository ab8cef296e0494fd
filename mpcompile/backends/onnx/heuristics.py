"""The tuning thresholds of ONNX export, measured on onnxruntime. A width is the element count of one row."""

from dataclasses import dataclass

# Variants


@dataclass(frozen=True)
class Blocking:
    """The sizes by which a CPU model selects a variant. The model compares them with its inputs, in `If` nodes."""

    block_elements: int = 2**19
    """The element count of a block's widest value."""
    small_graph_rows: int = 300
    """With fewer nodes and edges than this in total, segment sums are products with an incidence matrix."""
    cached_elements: int = 2**21
    """While the widest value on edges has fewer elements than this, it is computed without blocks."""


BLOCKING = Blocking()
ELL_BUILD_COST, ELL_READ_COST = 16_000, 3000
"""The fixed costs of building an ELL table and of reading it, in floats that could be scattered in that time."""
MIN_ESTIMATED_WIDTH = 16
"""A narrower value counts as this wide when an element count is converted to a row count."""
MAX_COPIED_WEIGHTS = 2**18
"""A parameter of at most this many elements is copied into each variant's subgraph."""

# Blocks

MAX_NARROW_WIDTH = 4
"""Values of up to this width may be materialised for all edges. Scattering them is cheaper than grouping the edges."""
MAX_RECOMPUTED_PRODUCTS = 2
"""The number of matmuls on edges that may be recomputed rather than stored."""
STORE_COST, LOAD_COST, OPERATOR_COST = 3, 1, 48
"""The cost per element of storing a block's result and of loading its input, and the cost per row of one operator."""
BLOCK_ELEMENTS_PER_WEIGHT, MAX_BLOCK_GROWTH = 16, 4
"""Weights are repacked in each block, so a block grows with their element count, by at most this factor."""
MIN_ATTENTION_BLOCK_QUERIES = 64
MAX_KNN_BLOCK_ELEMENTS, MAX_KNN_BLOCK_ROWS = 2**22, 128
MAX_SEQUENCE_LENGTH = 256
"""`SequenceInsert` copies its sequence, so a longer one is built in chunks."""

# Grouping rows by segment

ROW_GROUPING_ROUNDS, SEGMENT_GROUPING_ROUNDS, ELL_GROUPING_ROUNDS = 4, 2, 2
"""The scatter rounds that run before the rows that still collide are sorted."""
UNCONDITIONAL_GROUPING_ROUNDS = 2
"""The last rounds have too few rows to justify the `If` that selects `MaxUnpool`."""
MAX_LEVELWISE_ELL_DEPTH = 10
"""Up to this depth, filling an ELL table with one scatter for each level costs less than grouping."""

# Operator selection

MAX_PLAIN_REDUCE_WIDTH = 16
"""Up to this width, a `Reduce` operator is fast enough, unless it is a sum along the first axis."""
MIN_OUTER_PRODUCT_RATIO = 4
"""A sum of products becomes a matmul if they are this many times wider than both of their factors."""
MIN_SEGMENT_MATMUL_WIDTH = 64
"""From this width, a matmul for each segment costs less than weighting each row."""
MIN_DECOMPOSED_SOFTPLUS_WIDTH = 16
"""From this width, ten vectorised operators cost a small graph less than one `Softplus`."""
SHORT_AXIS_SIZES = range(4, 33)
"""Broadcasting along a last axis of such a size is slower than a matmul with ones."""
MAX_MATRIX_TYPES = {"gpu": 32, "cpu": 512}
"""With more types, `x @ W[type]` on nodes would mostly compute pairs of a node and a type that no edge uses."""
MIN_FLOAT16_WIDTH = 8
"""A narrower product gains nothing from float16, and its operands may be coordinates."""
MAX_UNROLLED_GPU_ROUNDS = 16
"""A shortest-path relaxation with more rounds than this stays a `Loop` on a GPU."""
