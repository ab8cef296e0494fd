"""The tuning thresholds that generated code reads at run time, in a class so that standalone source can copy them."""


class Heuristics:
    """The sizes at which another PyTorch operator becomes faster on a CPU. A row count is the length of an index."""

    MIN_THREADED_ROWS = 2**7
    MIN_SORTED_ROWS, MIN_USES_BEFORE_SORT = 2**10, 12
    """An index of at least `MIN_SORTED_ROWS` rows is sorted once it has been used `MIN_USES_BEFORE_SORT` times."""
    ALWAYS_SORTED_ROWS = 2**14
    MIN_RADIX_SORT_ROWS = 6000
    """From this many rows, padding the keys to the size at which PyTorch sorts by radix saves time."""
    MAX_CACHED_INDICES, MAX_CACHED_INDEX_SIZE = 8, 2**17
    """The number of recent indices that are cached by content, and the limit on the rows plus the segments of each."""
    MAX_EDGE_ELEMENTS, EDGE_BLOCK_ELEMENTS = 2**20, 2**19
    """An edge value larger than `MAX_EDGE_ELEMENTS` is materialised at most in blocks of `EDGE_BLOCK_ELEMENTS`."""
    MAX_KNN_BLOCK_ELEMENTS, MAX_KNN_BLOCK_ROWS = 2**22, 128
    MIN_ROW_MAJOR_SCATTER_WIDTH = 16
