"""Dask array handling shared by the lazy pools, convolutions and filters."""

from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np

from voxwin import dtypes
from voxwin.arguments import as_array_or_masked, is_lazy_array, is_masked, read_corner
from voxwin.runtime import threads


def as_dask(x: Any) -> da.Array:
    """Convert ``x`` to a Dask array of known sizes, with no empty chunk unless it is empty."""
    if not is_lazy_array(x):
        x = as_array_or_masked(x)
    lazy = da.asanyarray(x)
    if is_lazy_array(x) and not getattr(x, "chunks", None):
        dtype = read_corner(x).dtype
        lazy = lazy if dtype == lazy.dtype else map_blocks(np.asanyarray, lazy, dtype)
    if np.isnan(lazy.shape).any():
        raise ValueError(f"x has unknown sizes {lazy.shape}: call x.compute_chunk_sizes() first")
    if 0 in lazy.shape:
        return da.empty(lazy.shape, dtype=lazy.dtype, chunks=-1)
    # Dask's own slicing and broadcasting mishandle chunks of size 0, which filtering leaves.
    return lazy.rechunk([tuple(filter(None, sizes)) for sizes in lazy.chunks], method="tasks")


def map_blocks(
    task: Callable[..., Any],
    x: da.Array,
    dtype: dtypes.DType,
    *args: Any,
    masked: bool = True,
    **kwargs: Any,
) -> da.Array:
    """``da.map_blocks``. With ``masked``, the result's meta is a masked array if that of x is."""
    xp: Any = np.ma if masked and is_masked(da.utils.meta_from_array(x)) else np
    meta = xp.empty((0,) * x.ndim, dtype)
    return da.map_blocks(task, x, *args, dtype=dtype, meta=meta, **kwargs)


def make_thread_settings(block_count: int) -> threads.ThreadSettings:
    """Divide the threads among ``block_count`` blocks, which Dask runs concurrently."""
    return threads.ThreadSettings(max(threads.get_num_threads() // block_count, 1))
