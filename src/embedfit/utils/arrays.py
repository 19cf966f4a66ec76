"""NumPy type aliases, operations on ragged arrays, and a union-find structure."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from itertools import count
from typing import Any, BinaryIO, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

IntArray = NDArray[np.integer[Any]]
FloatArray = NDArray[np.floating[Any]]
BoolArray = NDArray[np.bool_]
Indices = slice | IntArray


class Mask(Protocol):
    """A boolean matrix that is materialized only one block at a time."""

    def get_block(self, rows: Indices, columns: Indices, /) -> BoolArray: ...


def compute_offsets(lengths: ArrayLike) -> IntArray:
    """Return the start offset of each segment, followed by the total length."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def concatenate_ranges(starts: IntArray, ends: IntArray) -> IntArray:
    """Return the concatenation of `arange(start, end)` for each start and end."""
    lengths = ends - starts
    offsets = compute_offsets(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


def expand_segment_ids(lengths: IntArray) -> IntArray:
    """Return the segment index of each element, given the segments' lengths."""
    return np.repeat(np.arange(len(lengths)), lengths)


def deduplicate[T: Hashable](items: Collection[T]) -> tuple[list[T], IntArray]:
    """Return the distinct items in order of first appearance, and each item's index in that list."""
    index_by_item: dict[T, int] = defaultdict(count().__next__)
    inverse_indices = np.fromiter(map(index_by_item.__getitem__, items), np.int64, len(items))
    return list(index_by_item), inverse_indices


def normalize_rows(vectors: FloatArray) -> FloatArray:
    """Scale each row to unit L2 norm. A zero row stays zero."""
    norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    normalized: FloatArray = vectors / np.maximum(norms, 1e-12)[:, None]
    return normalized


def write_array(
    file: BinaryIO, shape: tuple[int, int], blocks: Iterable[FloatArray | IntArray], dtype: str = "<f4"
) -> None:
    """Write a .npy file, one block of rows at a time. Unlike `np.save`, this can write to a pipe."""
    np.lib.format.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": shape})
    file.writelines(np.ascontiguousarray(block, dtype).data for block in blocks)


class UnionFind:
    """Disjoint sets of the integers 0 to `size` - 1. The root of each set is its smallest item."""

    def __init__(self, size: int) -> None:
        self._parents = list(range(size))

    def find(self, item: int) -> int:
        """Return the root of the set that contains `item`."""
        parents = self._parents
        while parents[item] != item:
            parents[item] = parents[parents[item]]
            item = parents[item]
        return item

    def union(self, left: int, right: int) -> None:
        left_root = self.find(left)
        right_root = self.find(right)
        self._parents[max(left_root, right_root)] = min(left_root, right_root)

    def union_by_key(self, keyed_items: Iterable[tuple[int, Hashable]]) -> None:
        """Merge the sets of items that have equal keys. A key of None merges nothing."""
        first_item_by_key: dict[Hashable, int] = {}
        for item, key in keyed_items:
            if key is not None and (first_item := first_item_by_key.setdefault(key, item)) != item:
                self.union(item, first_item)

    def get_labels(self) -> IntArray:
        """Return the root of each item's set."""
        return np.array([self.find(item) for item in range(len(self._parents))], np.int64)
