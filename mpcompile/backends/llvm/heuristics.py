"""The tuning thresholds of the CPU kernels. Costs are counted in multiplications."""

from mpcompile.backends.heuristics import GraphSizeLimit

# Variants

SMALL_GRAPH = GraphSizeLimit(nodes=20_000, edges=100_000, pairs=300_000)
"""Values on the edges of such a graph stay in cache, so kernels store them instead of recomputing them."""
TINY_GRAPH = GraphSizeLimit(nodes=200, edges=1000)
MAX_TINY_GRAPH_WEIGHTS = 2**16
"""On a `TINY_GRAPH`, a fused kernel would spend longer packing a larger weight than multiplying by it."""

# Fusion

MAX_FUSED_WEIGHTS = 2**20
"""Up to this element count of a weight, a fused kernel on many rows is as fast as a separate matmul."""
MAX_FUSED_KERNELS = 4
"""The most kernels in one launch. Longer groups would be recompiled for each model depth; shorter ones repeat."""
MAX_FUSION_DISTANCE = 16
"""The number of steps by which a kernel may be delayed in order to fuse with a later one."""
MIN_UNSTACKED_WEIGHTS = 2**14
"""From this element count, copying a matrix into a stack takes longer than a separate launch for its edge type."""

# Threads

MIN_BLOCK_COST = 200_000
"""The minimum cost of a block of rows: about ten microseconds."""
MAX_BLOCK_COUNT = 256
BLOCK_COST_PER_PARTIAL_SUM = 256
"""The minimum cost of a block for each element of the partial sums that it must clear and add."""
MIN_THREAD_COST = 1_000_000
"""The cost of an extern kernel that justifies one more thread."""
NAN_SEARCH_ELEMENTS_PER_TASK = 2**16

# Loops over features

MAX_UNROLLED_VECTORS = 16
"""A loop nest over at most this many vectors is fully unrolled."""
VECTORS_PER_ITERATION = 8
"""The unroll factor of longer loop nests."""
MAX_ACCUMULATORS = 8
"""The independent accumulators of a reduction over features."""
ELEMENTARY_FUNCTION_REGISTERS = 5
"""The registers that one elementary function needs, which limits how many are interleaved."""
TRANSPOSE_TILE_WIDTH = 4
"""A transposition moves tiles of this width, so that both its loads and its stores are contiguous runs."""
MAX_SHUFFLED_VECTORS = 4
"""Lanes that lie within this many vectors are loaded at once and shuffled."""
PREFETCH_DISTANCE = 32
"""The number of edges ahead that a gathered row is prefetched into the L2 cache."""
MAX_PREFETCHED_LINES = 16

# Matmuls in fused kernels

TILE_ROW_MULTIPLE = 24
"""A multiple of most heights of a register block."""
TILE_ROW_COUNTS = (120, 48, TILE_ROW_MULTIPLE)
MAX_TILE_ELEMENTS = 100_000
"""A tile has the first of `TILE_ROW_COUNTS` for which its buffers have at most this many elements."""
MAX_REGISTER_BLOCK_ROWS = 8
ACCUMULATORS_PER_PREFETCH = 6
MIN_SPARSITY_RATIO = 5
"""A row is sparse if at most one in this many elements is not zero."""
BRANCHLESS_NONZEROS = 4
"""The number of positions that are extracted from a mask of nonzeros before its first branch."""

# Cache-blocked matmul and fused attention

GEMM_BLOCK_DEPTH = 256
"""The number of terms of a sum that are added in registers. It alone determines how a result rounds."""
GEMM_BLOCK_ROWS, GEMM_BLOCK_COLUMN_BYTES = 96, 1536
"""The blocks of A and B that share the L2 cache."""
GEMM_PANEL_VECTORS = 3
"""The width of a panel of B."""
GEMM_REMAINDER_ROWS = 2
"""At most this many trailing rows of A use a shorter microkernel."""
GEMM_TASKS_PER_THREAD = 2
GEMM_PACKING_COST = 16
"""The cost of copying one element."""
MAX_CACHED_GEMM_LAUNCHES = 64
ATTENTION_PANEL_VECTORS = 2

# Memory

MAX_STACK_BUFFER_BYTES = 1024
"""Larger buffers go to the thread's workspace, so that no feature count can overflow the stack."""
MIN_POOLED_BYTES = 64 << 10
"""The C library reuses smaller allocations well."""
MAX_FREE_POOL_BYTES = 256 << 20
"""The pool holds more only while as much is in use, and frees the excess before it allocates."""
