"""An index of segments with its cached counts and CSR form, which all operations on those segments share."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mpcompile.backends.common.runtime.heuristics import Heuristics
from mpcompile.backends.common.runtime.modes import is_traced
from mpcompile.backends.common.runtime.segment_reductions import segment_count, unsqueeze_like


class SegmentIndex:
    """An index that maps each row to one of `num_segments` segments, with a cache of the arrays derived from it."""

    recent_entries: Any = ()
    """The last few small indices, each as `(row_count, num_segments)` and its `get_shared_cache` result."""

    def __init__(self, index: Tensor, num_segments: int) -> None:
        self.index, self.num_segments = index, num_segments
        self.cache: Any = {}
        self.row_count = index.shape[0] if index.is_cpu and not is_traced() else -1
        """The length of the index, or -1 off the CPU and under tracing, where no branch may depend on it."""

    def get_counts(self) -> Tensor:
        """Returns the number of rows in each segment."""
        if "counts" not in self.cache:
            index, num_segments = self.index, self.num_segments
            self.cache["counts"] = (
                index.bincount(minlength=num_segments) if self.row_count > 0 else segment_count(index, num_segments)
            )
        return self.cache["counts"]

    def find_empty_segments(self) -> Tensor | None:
        """Returns the ids of the empty segments, or None if there are none."""
        if "empty" not in self.cache:
            counts = self.get_counts()
            self.cache["empty"] = (
                None if int(counts.count_nonzero()) == self.num_segments else (counts == 0).nonzero()[:, 0]
            )
        return self.cache["empty"]

    def get_int32_index(self) -> Tensor:
        """Returns the index as int32, for which PyTorch's `index_add_` adds rows sequentially and starts no threads."""
        if "int32_index" not in self.cache:
            self.cache["int32_index"] = self.index.int()
        return self.cache["int32_index"]

    def is_ascending(self) -> bool:
        """Returns whether the index is already sorted. Its first 16 entries usually show that it is not."""
        if "ascending" not in self.cache:
            head = self.index[:16].tolist()
            self.cache["ascending"] = head == sorted(head) and bool((self.index[1:] >= self.index[:-1]).all())
        return bool(self.cache["ascending"])

    def get_sort_keys(self) -> Tensor:
        """Returns a private copy of the index in the narrowest integer type that holds `num_segments`."""
        if "keys" not in self.cache:
            dtype = (
                torch.int16 if self.num_segments < 2**15 else torch.int32 if self.num_segments < 2**31 else torch.int64
            )
            self.cache["keys"] = self.index.to(dtype, copy=True)
        return self.cache["keys"]

    def get_shared_cache(self) -> Any:
        """Returns the cache that persists across calls for indices with this content.

        The content is recorded only once an index with the same row and segment counts has been seen before.
        """
        if "shared" not in self.cache:
            sizes = (self.row_count, self.num_segments)
            candidates = [entry for entry_sizes, entry in SegmentIndex.recent_entries if entry_sizes == sizes]
            matching_entry = next(
                (entry for entry in candidates if "keys" in entry and self.get_sort_keys().equal(entry["keys"])), None
            )
            self.cache["shared"] = matching_entry or {"uses": 0}
            if not matching_entry and self.row_count + self.num_segments < Heuristics.MAX_CACHED_INDEX_SIZE:
                self.cache["shared"] |= {"keys": self.get_sort_keys()} if candidates else {}
                SegmentIndex.recent_entries = (
                    (sizes, self.cache["shared"]),
                    *SegmentIndex.recent_entries[: Heuristics.MAX_CACHED_INDICES - 1],
                )
        return self.cache["shared"]

    def should_sort(self, requires_grad: bool) -> bool:
        """Counts one use of the index, and returns whether sorting it is profitable.

        A segment's rows are added in the same order either way, so the choice changes no result.
        """
        if self.row_count >= Heuristics.ALWAYS_SORTED_ROWS or (not requires_grad and self.is_ascending()):
            return True
        # Activation checkpointing installs these hooks, and its recomputation must run the same operators.
        if torch._C._autograd._top_saved_tensors_default_hooks(False):
            return False
        shared = self.get_shared_cache()
        shared["uses"] += 1
        return bool(shared["uses"] > Heuristics.MIN_USES_BEFORE_SORT)

    def get_csr(self) -> Any:
        """Returns the permutation that groups the rows by segment, and each segment's start offset in it."""
        shared, rows = self.cache if self.is_ascending() else self.get_shared_cache(), self.row_count
        if "csr" not in shared:
            if self.is_ascending():
                order = torch.arange(rows, device="cpu")
            elif Heuristics.MIN_RADIX_SORT_ROWS < rows < 2**15:  # PyTorch uses radix sort from 2**15 keys.
                order = F.pad(self.get_sort_keys(), (0, 2**15 - rows), value=self.num_segments).argsort(stable=True)[
                    :rows
                ]
            else:
                order = self.get_sort_keys().argsort(stable=True)
            shared["csr"] = order, self.get_counts().cumsum(0).sub_(self.get_counts())
        return shared["csr"]


def fill_empty_segments(x: Tensor, segments: SegmentIndex, fill_value: float = 0) -> Tensor:
    """Returns `x`, which has one row per segment, with `fill_value` in the rows of the empty `segments`."""
    if segments.row_count < 0:
        return torch.where(unsqueeze_like(segments.get_counts() > 0, x), x, fill_value)
    rows = segments.find_empty_segments()
    return x if rows is None else x.index_fill(0, rows, fill_value)


def guard_empty_segments(x: Tensor, segments: SegmentIndex) -> Tensor:
    """Returns `x` with zeros for the empty `segments` if autograd is enabled, and `x` itself otherwise.

    No result reads those rows, but a NaN in them would reach the gradients.
    """
    return fill_empty_segments(x, segments) if torch.is_grad_enabled() else x
