"""Pooling, and the transpose of the average.

``border`` determines the padding values as in ``unfold``. With ``None``, padding is ignored.
"""

import math
from typing import Any

import numpy as np

from voxwin import shapes
from voxwin.plans import machine
from voxwin.plans.elements import get_accumulator_dtype
from voxwin.plans.layouts import has_channels_last
from voxwin.plans.pool.arrangement import PoolCall, is_global_window
from voxwin.plans.pool.parts import split_global_pool
from voxwin.plans.pool.windows import plan_pooling
from voxwin.primitives import halos
from voxwin.primitives.copies import allocate_dense, copy
from voxwin.primitives.indexing import gather
from voxwin.primitives.launch import launch_kernel
from voxwin.primitives.orders import pool_in_memory_order, pool_in_row_major_order
from voxwin.primitives.patches import fold
from voxwin.runtime import memory
from voxwin.runtime.isa import kernels
from voxwin.runtime.memory import Array
from voxwin.runtime.threads import ThreadSettings
from voxwin.shapes import UNIT_AXIS, Axis, Bins

Axes = tuple[Axis | Bins, ...]


def reduce_extrema(
    x: Array,
    out: Array,
    indices: Array | None,
    axes: Axes,
    kind: str,
    settings: ThreadSettings | None = None,
    border: str | None = None,
) -> None:
    """Window "max" or "min", as in ``select``. Pass ``indices`` or ``border``, not both."""

    def run_pool(x: Array, out: Array, indices: Array | None, axes: Axes) -> None:
        if parts := split_global_pool(x.shape, x.strides, x.itemsize, axes, machine.HOST):
            _select_in_parts(x, out, indices, parts, kind, settings)
        else:
            reduce_windows(x, out, indices, axes, settings, kind, border=border)

    if indices is None:
        pool_in_memory_order(lambda x, out, axes: run_pool(x, out, None, axes), x, out, axes)
    else:
        pool_in_row_major_order(run_pool, x, out, indices, axes, settings)


def average(
    x: Array,
    out: Array,
    axes: Axes,
    count_include_pad: bool = False,
    divisor: int | None = None,
    settings: ThreadSettings | None = None,
    border: str | None = None,
) -> None:
    """Compute each window's mean, or its sum / ``divisor``, from any real dtype to any float."""

    def run_pool(x: Array, out: Array, axes: Axes) -> None:
        if parts := split_global_pool(x.shape, x.strides, x.itemsize, axes, machine.HOST):
            sums = _allocate_partials(x, parts, get_accumulator_dtype(out.dtype))
            reduce_windows(x, sums, None, parts, settings, "sum")
            average(
                sums,
                out,
                _make_global_axes(parts),
                False,
                divisor or math.prod(x.shape[2:]),
                settings,
            )
        else:
            params = count_include_pad, divisor or 0, border
            reduce_windows(x, out, None, axes, settings, "sum", False, *params)

    if out.size:
        pool_in_memory_order(run_pool, x, out, axes)


def spread(
    dy: Array,
    out: Array,
    axes: Axes,
    count_include_pad: bool = False,
    divisor: int | None = None,
    settings: ThreadSettings | None = None,
    border: str | None = None,
) -> None:
    """The transpose of ``average``."""
    if not dy.size or not out.size:
        out.fill(0)
    elif border == "zeros":
        spread(dy, out, axes, True, divisor, settings)
    elif border:
        _spread_over_border(dy, out, axes, divisor, settings, border)
    elif all(map(is_global_window, axes)):
        _spread_evenly(dy, out, divisor or math.prod(out.shape[2:]), settings)
    else:
        params = settings, "sum", True, count_include_pad, divisor or 0
        pool_in_memory_order(
            lambda y, x, axes: reduce_windows(y, x, None, axes, *params), dy, out, axes
        )


def reduce_windows(
    x: Array,
    out: Array,
    indices: Array | None,
    axes: Axes,
    settings: ThreadSettings | None,
    op: str,
    transposed: bool = False,
    count_padding: bool = False,
    divisor: int = 1,
    border: str | None = None,
) -> None:
    """Run the axis passes. The parameters after ``settings`` are fields of the pooling call."""
    arrays = x.shape[:2], axes, x.strides, x.dtype, out.strides, out.dtype
    index_layout = ((), 0) if indices is None else (indices.strides, indices.itemsize)
    call = PoolCall(*arrays, op, transposed, count_padding, divisor, border, (), *index_layout)
    launch_kernel(
        kernels.run_pooling, plan_pooling(call, machine.HOST), settings, x, None, out, indices
    )


def _spread_over_border(
    dy: Array,
    out: Array,
    axes: tuple[Any, ...],
    divisor: int | None,
    settings: ThreadSettings | None,
    border: str,
) -> None:
    padded, compute_dtype = (
        tuple(map(halos.make_prepadded_axis, axes)),
        get_accumulator_dtype(out.dtype),
    )
    shape = (*out.shape[:2], *[axis.size for axis in padded])
    padded_gradient = allocate_dense(
        shape, has_channels_last(out.shape, out.strides), compute_dtype
    )
    spread(dy, padded_gradient, padded, False, divisor, settings)
    patches = padded_gradient[(slice(None), slice(None), *[None] * len(axes))]
    sums = out if out.dtype == compute_dtype else np.empty_like(out, compute_dtype)
    fold(patches, sums, tuple(map(halos.make_pad_axis, axes)), border, settings)
    if sums is not out:
        copy(out, sums, settings)


def _spread_evenly(dy: Array, out: Array, divisor: int, settings: ThreadSettings | None) -> None:
    scaled = np.empty(dy.shape, out.dtype)
    reduce_windows(
        dy, scaled, None, (UNIT_AXIS,) * (dy.ndim - 2), settings, "sum", False, False, divisor
    )
    broadcast_strides = (*scaled.strides[:2], *[0] * (out.ndim - 2))
    copy(out, np.ndarray(out.shape, out.dtype, scaled, 0, broadcast_strides), settings)


def _select_in_parts(
    x: Array,
    out: Array,
    indices: Array | None,
    parts: tuple[Axis, ...],
    kind: str,
    settings: ThreadSettings | None,
) -> None:
    partials = _allocate_partials(x, parts, x.dtype)
    if indices is None:
        reduce_windows(x, partials, None, parts, settings, kind)
        reduce_extrema(partials, out, None, _make_global_axes(parts), kind, settings)
    else:
        partial_indices = _allocate_partials(x, parts, indices.dtype)
        part_indices = np.empty_like(indices)
        reduce_windows(x, partials, partial_indices, parts, settings, kind)
        reduce_extrema(partials, out, part_indices, _make_global_axes(parts), kind, settings)
        gather(partial_indices, part_indices, indices, settings)


def _allocate_partials(x: Array, parts: tuple[Axis, ...], dtype: np.dtype) -> Array:
    channels_last = has_channels_last(x.shape, x.strides)
    shape = shapes.join_shape(len(x), x.shape[1], [axis.count for axis in parts], channels_last)
    return memory.view_channels_first(memory.empty(shape, dtype), channels_last)


def _make_global_axes(parts: tuple[Axis, ...]) -> Axes:
    return tuple([Bins(axis.count, 1) for axis in parts])
