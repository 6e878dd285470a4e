"""Aligned allocation of result arrays."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from voxwin.runtime import allocator

type Array = NDArray[Any]

ALIGNMENT = 64
HUGE_PAGE_BYTES = 2 * 2**20
# From this size malloc always uses mmap, so untouched alignment padding costs nothing.
MMAP_THRESHOLD = 32 * 2**20


class _NumpyBlock(allocator.Block):
    """Every view of an array, however it was derived, refers to the array that owns the memory."""

    def __init__(self, size: int) -> None:
        self.memory = np.empty(size, np.uint8)
        super().__init__(size)


def empty(shape: Sequence[int], dtype: DTypeLike) -> Array:
    """Return a C-contiguous array aligned to a cache line, for SIMD and TensorFlow."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    # Base pages at the two ends would take as long to fault in as a dozen huge pages.
    alignment = HUGE_PAGE_BYTES if size >= MMAP_THRESHOLD else ALIGNMENT
    size += 2 * alignment
    raw = (
        np.empty(size, np.uint8)
        if size < allocator.MIN_BLOCK_BYTES
        else allocator.allocate_block(_NumpyBlock, size)
    )
    address = ctypes.addressof(ctypes.c_char.from_buffer(raw))  # `raw.ctypes` takes 2 us
    return np.ndarray(shape, dtype, raw, -address % alignment)


def empty_like(array: Array, dtype: np.dtype) -> Array:
    """Return an uninitialized array with the shape and memory order of ``array``."""
    order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    return empty([array.shape[axis] for axis in order], dtype).transpose(np.argsort(order))


def view_channels_first(array: Array, channels_last: bool) -> Array:
    """View ``array`` as (N, C, *spatial), the order in which the primitives index."""
    return array.transpose(0, -1, *range(1, array.ndim - 1)) if channels_last else array
