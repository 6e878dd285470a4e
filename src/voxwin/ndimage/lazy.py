"""Filters on Dask arrays: each block is filtered with a halo from its neighbors."""

import functools
from typing import Any

import dask.array as da
import numpy as np

from voxwin.arguments import as_array
from voxwin.dask.chunking import as_dask, make_thread_settings
from voxwin.ndimage import arrays
from voxwin.ndimage.operations import Filter
from voxwin.runtime.memory import Array


def apply_lazily(op: Filter, dtype: np.dtype, target: Array | None, *operands: Any) -> Any:
    """Return a lazy result, or compute it into ``target`` if that is given."""
    x = as_dask(operands[0])
    depths = {dim: op.get_halo(dim, size) for dim, size in enumerate(x.shape)}
    x = x.rechunk({dim: -1 for dim, depth in depths.items() if 2 * depth >= x.shape[dim]})
    depths = {dim: depth * (x.numblocks[dim] > 1) for dim, depth in depths.items()}
    # An edge block pads itself, except for a wrapped border, which needs the opposite edge.
    boundaries = {
        dim: "periodic" if w.border == "wrap" else "none" for dim, w in enumerate(op.windows)
    }
    checked = [
        operand.map_blocks(functools.partial(as_array, name), meta=_make_meta(x, operand.dtype))
        for name, operand in zip(("input", "mask"), (x, *map(as_dask, operands[1:])), strict=False)
    ]
    result = da.map_overlap(
        functools.partial(_run_block, op, dtype, x.npartitions),
        *[operand.rechunk(x.chunks) for operand in checked],
        depth=depths,
        boundary=boundaries,
        meta=_make_meta(x, dtype),
    )
    if target is None:
        return result
    # The blocks may be views of target, so compute all of them before writing.
    target[...] = result.compute()
    return target


def _make_meta(x: da.Array, dtype: np.dtype) -> Array:
    return np.empty((0,) * x.ndim, dtype)


def _run_block(op: Filter, dtype: np.dtype, block_count: int, *operands: Array) -> Array:
    return arrays.run_filter(op, dtype, None, make_thread_settings(block_count), *operands)
