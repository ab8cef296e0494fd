"""The tuning thresholds of the GPU kernels. A width is the element count of one row, and a word has 32 bits."""

from mpcompile.backends.heuristics import GraphSizeLimit

# Variants

SMALL_GRAPH = GraphSizeLimit(nodes=20_000, edges=50_000, pairs=1_000_000)
"""A layer's values on the edges of such a graph fit in the L2 cache."""
MAX_LISTED_PAIRS, MAX_LISTED_PAIRS_PER_NODE = 2**25, 256
"""Up to these counts, a kernel over `pairs` is faster than fused attention, which launches once for each graph size."""
MAX_EDGE_PRODUCT_SHARE = 1 / 4
"""The fraction of the device's memory that the operands and results of matmuls on edges may take."""
ESTIMATED_NEIGHBORS = 64
"""The degree that this memory estimate assumes for a neighbour search."""

# Autotuning

MIN_TUNED_SIZE = 2**13
"""With fewer rows and edges than this, launches take longer than kernels, and the choice is static."""
MAX_SPILLED_BYTES = 256
"""A configuration that spills more than this for each thread is timed only if it is the static choice."""
MIN_TUNED_SPEEDUP = 1.03
"""A smaller gain over the static choice may be noise."""
MIN_CUBLAS_SPEEDUP = 1.25
"""cuBLAS must be this much faster, since it has no epilogue and its weight gradient needs a NaN-safe operand copy."""
MAX_NARROW_WEIGHTS = 128 * 128
"""Up to this weight count a matmul is memory-bound, so a fused epilogue gains more than cuBLAS could."""

# Load balancing

MAX_CSR_SCALAR_DEGREE, MAX_CSR_VECTOR_DEGREE, MAX_CHUNKS_PER_ROW = 32, 256, 1024
"""The maximum degree of a row for one lane and for one program, and the most programs that split a longer row."""
MAX_SMALL_CSR_ELEMENTS, MAX_SMALL_CSR_SCALAR_DEGREE = 2**16, 8
"""Up to this element count the slowest lane determines the run time, so the CSR-scalar degree limit is lower."""
MAX_UNBALANCED_ELEMENTS = 2**13
"""Up to this element count, load balancing takes longer than giving each short row a whole program."""
MAX_SCANNED_KEYS = 2**23
"""The total number of keys that the programs of the single-launch CSR construction may read."""

# Fused kernels

MAX_BLOCK_WIDTH = 4096
"""The maximum element count, with padding, that one lane holds of one value."""
ROW_WORDS, LIGHT_LOOP_WORDS, MAX_LOOP_WORDS, PRODUCT_WORDS = 32, 40, 128, 128
"""The register budgets of a thread for values. Addresses and the operands of `tl.dot` need the other registers."""
MAX_UNROLLED_OPS, MAX_UNROLLED_WORDS = 320, 48
"""Limits on an unrolled loop body: its ops, which cost compile time, and the words that a thread loads."""
MAX_TOTAL_WARPS, MAX_PARTIAL_SUMS, MIN_TOTAL_PROGRAMS = 8192, 2**22, 264
"""Limits on the grid of a kernel with global sums. They are constant, so the summation order is device-independent."""
MAX_UNIFORM_RESULTS = 24
"""The most values without a domain that one launch stores. It bounds that kernel's parameters and compile time."""

# Matmuls

MAX_UNTILED_WIDTH = 128
"""The widest matmul whose epilogue may combine the elements of a row."""
MAX_EPILOGUE_WORDS = 200
"""Tilings whose epilogue needs more words than this in each thread are tried last."""
MIN_CHUNK_ROWS = 128
"""The minimum number of rows that one program of a weight gradient sums."""
MIN_HALF_WIDTH = 16
"""The minimum width for bfloat16 gathers. A narrower row takes one or two memory sectors in float32 too."""
MAX_FUSED_FACTOR_WIDTH, MAX_FUSED_TOTAL_WIDTH = 256, 128 * 128
"""The widest rows of a matmul inside a fused kernel, and the largest result of a `total_matmul` there."""
