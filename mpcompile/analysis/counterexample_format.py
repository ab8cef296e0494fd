"""Compares and formats the arrays of a counterexample."""

import numpy as np

_MAX_PRINTED_ROWS = 4


def find_mismatches(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns a mask of the elements at which `first` and `second` differ by more than rounding error."""
    return ~np.isclose(np.asarray(first, float), np.asarray(second, float), rtol=1e-6, atol=1e-6, equal_nan=True)


def arrays_differ(first: np.ndarray, second: np.ndarray) -> bool:
    """Returns whether `first` and `second` differ in shape, or in any element by more than rounding error."""
    return np.shape(first) != np.shape(second) or bool(find_mismatches(first, second).any())


def format_array(array: np.ndarray, other: np.ndarray | None = None, max_rows: int = _MAX_PRINTED_ROWS) -> str:
    """Returns `array` as abbreviated text that includes an element at which it differs from `other`."""
    array = np.asarray(array)
    other = other if other is not None and np.shape(other) == array.shape else None
    if array.ndim == 0:
        needs_more_digits = (
            other is not None and arrays_differ(array, other) and f"{float(array):.4g}" == f"{float(other):.4g}"
        )
        number = f"{round(float(array), 12) + 0:.{9 if needs_more_digits or abs(float(array)) >= 1e4 else 4}g}"
        return str(array).lower() if array.dtype == bool else number
    printed_rows = list(range(len(array)))
    if len(printed_rows) > max_rows:
        differing_rows = [i for i in printed_rows if other is not None and arrays_differ(array[i], other[i])]
        printed_rows = sorted({0, 1, *differing_rows[:1]})
    texts = []
    for i, next_row in zip(printed_rows, [*printed_rows[1:], len(array)], strict=False):
        texts += [format_array(array[i], None if other is None else other[i]), *["…"] * (next_row > i + 1)]
    return f"[{', '.join(texts)}]"
