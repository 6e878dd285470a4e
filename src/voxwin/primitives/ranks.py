"""Rank filters under any footprint, and median and mode pooling."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from voxwin import shapes
from voxwin.plans import machine
from voxwin.plans.elements import is_float, to_bits
from voxwin.plans.layouts import get_memory_order, pad_to_rank3
from voxwin.plans.rank.planner import plan_ranks
from voxwin.plans.rank.tiles import RankCall
from voxwin.primitives.launch import launch_kernel
from voxwin.runtime.isa import kernels
from voxwin.runtime.memory import Array
from voxwin.runtime.threads import ThreadSettings
from voxwin.shapes import Axis

STATISTICS = {"median": kernels.Statistic.MEDIAN, "mode": kernels.Statistic.MODE}


def rank_filter(
    x: Array,
    out: Array,
    footprint: Array,
    rank: int,
    origin: Sequence[int] | None = None,
    border: str | Sequence[str] = "zeros",
    fill: Any = 0,
    settings: ThreadSettings | None = None,
) -> None:
    """Select the value of 0-based ``rank`` under a bool ``footprint``; NaN propagates.

    The arrays are unbatched, with any number of axes. On each, tap ``j`` of output ``i`` reads
    input ``i + j - window // 2 - origin``. The border "zeros" pads with ``fill``.
    """
    if not out.size:
        return
    borders = [border] * x.ndim if isinstance(border, str) else border
    sizes = zip(x.shape, footprint.shape, origin or [0] * x.ndim, strict=True)
    axes = [Axis(n, k, 1, 1, k // 2 + o, (k - 1) // 2 - o, n) for n, k, o in sizes]
    # The kernels pad only their last three axes, so the axes with the most padding go last.
    order = sorted(range(x.ndim), key=lambda i: (axes[i].window, abs(axes[i].before)))
    x, out, footprint = [each.transpose(order) for each in (x, out, footprint)]
    for dim, i in enumerate(order[:-3]):
        x = _pad_axis(x, dim, axes[i], borders[i], fill)
    inner = pad_to_rank3([axes[i] for i in order[-3:]])
    target, out_region = out, tuple(map(slice, out.shape))
    if x.ndim > 5:
        target = np.empty((*x.shape[:-4], *out.shape[-4:]), out.dtype)
        expanded = np.zeros((*x.shape[:-4], *footprint.shape[-4:]), bool)
        expanded[tuple(map(slice, footprint.shape))] = footprint
        merged_window = (
            np.ravel_multi_index([k - 1 for k in footprint.shape[:-4]], x.shape[:-4]) + 1
        )
        footprint = expanded.reshape(-1, *expanded.shape[-4:])[:merged_window]
    x, result, footprint = map(_reshape_to_rank5, (x, target, footprint))
    outer = shapes.resolve_axes(x.shape[:2], footprint.shape[:2])
    call = RankCall(
        (*outer, *inner),
        None if footprint.all() else (footprint != 0).tobytes(),
        _choose_tile_order(x, result),
        x.dtype,
        int(rank),
        pad_to_rank3([borders[i] for i in order[-3:]], "zeros"),
    )
    padding = to_bits(fill, x.dtype) if "zeros" in borders else 0
    launch_kernel(
        kernels.run_ranks, plan_ranks(call, machine.HOST), settings, x, padding, None, result, None
    )
    if target is not out:
        out[...] = target[out_region]


def select_by_rank(
    x: Array,
    out: Array,
    indices: Array | None,
    axes: tuple[Any, ...],
    kind: str,
    settings: ThreadSettings | None,
    border: str | None = None,
    skip_nan: bool = False,
    missing: Array | None = None,
) -> None:
    """Window "median" or "mode", as in ``select``. Pass ``indices`` or ``border``, not both."""
    call = RankCall(
        (*map(shapes.make_unit_axis, x.shape[:2]), *pad_to_rank3(axes)),
        None,
        _choose_tile_order(x, out),
        x.dtype,
        STATISTICS[kind],
        (border,) * 3,
        missing is not None,
        skip_nan and is_float(x.dtype),
    )
    flags = None if missing is None else missing.astype(f"u{x.itemsize}")
    launch_kernel(
        kernels.run_ranks, plan_ranks(call, machine.HOST), settings, x, 0, flags, out, indices
    )


def _choose_tile_order(x: Array, out: Array) -> tuple[int, ...]:
    """Return the memory order of ``x`` with ``out``'s innermost axis second, for transposing."""
    src_order, dst_order = [
        get_memory_order(
            *[(*each[:2], *pad_to_rank3(each[2:], 1)) for each in (array.shape, array.strides)]
        )
        for array in (x, out)
    ]
    return tuple(dict.fromkeys([src_order[0], dst_order[0], *src_order]))


def _pad_axis(x: Array, dim: int, axis: Axis, border: str, fill: Any) -> Array:
    if not axis.before and not axis.after:
        return x
    positions = np.arange(*axis.get_span(0, axis.count))
    src_indices = shapes.get_border_indices(positions, axis.size, border, np.where)
    padded = x.take(src_indices, dim)
    if border == "zeros":
        np.moveaxis(padded, dim, 0)[src_indices < 0] = fill
    return padded


def _reshape_to_rank5(array: Array) -> Array:
    """Extra leading axes are merged into one, along which a footprint is sparse."""
    return (
        array.reshape(-1, *array.shape[-4:])
        if array.ndim > 5
        else array[(None,) * (5 - array.ndim)]
    )
