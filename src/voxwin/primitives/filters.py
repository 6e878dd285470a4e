"""Separable filters, and filters under any footprint.

They take unbatched arrays of any rank, with an axis and a border for each dimension, and produce
one output per element. The border "zeros" extends the input with ``fill``. Elements are converted
to ``compute_dtype``, a float or their own dtype, and results are converted from it as by
``copy``.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from voxwin.plans import machine
from voxwin.plans.elements import FLOAT32, to_bits
from voxwin.plans.footprints import FootprintCall, plan_footprint
from voxwin.plans.pool.arrangement import PoolCall
from voxwin.plans.pool.windows import plan_pooling
from voxwin.plans.tap_groups import TapGroups, group_taps
from voxwin.plans.taps import build_line_table
from voxwin.primitives.launch import launch_kernel
from voxwin.primitives.volumes import filter_interleaved, iterate_volumes, sort_axes_by_stride
from voxwin.runtime import memory
from voxwin.runtime.isa import kernels
from voxwin.runtime.memory import Array
from voxwin.runtime.threads import ThreadSettings
from voxwin.shapes import Axis, make_unit_axis

# Fused passes recompute a later axis's halo. Above these limits, separate kernel calls are cheaper.
MAX_FUSED_WINDOW, MAX_RECOMPUTE_FACTOR = 48, 3


def filter_separable(
    x: Array,
    out: Array,
    op: str,
    weights: Sequence[Array | None],
    axes: Sequence[Axis],
    borders: Sequence[str] | None,
    fill: Any,
    compute_dtype: np.dtype,
    settings: ThreadSettings | None = None,
) -> None:
    """Compute the "mean", "max" or "min" of a box, or its "sum" with 1-D ``weights`` per axis.

    If ``borders`` is None, the padding is ignored.
    """
    groups = _group_passes(x, weights, axes, bool(borders))
    # Only a mean's sums need the wider float, not its intermediate results.
    intermediate_dtype = (
        x.dtype if op == "mean" and x.dtype == out.dtype == FLOAT32 else compute_dtype
    )
    for group in groups:
        result = out if group is groups[-1] else memory.empty_like(x, intermediate_dtype)
        for source, target, dims in iterate_volumes(x, result, group):
            vectors = _select_dims(weights, dims, None)
            volume_borders = borders and _select_dims(borders, dims, "edge")
            volume_axes = _get_volume_axes(source, axes, dims)
            if vectors[-1] is not None and len(group) > 1 and source.shape[1] == 1:
                last, vector = _align_to_vectors(volume_axes[-1], vectors[-1], compute_dtype)
                volume_axes, vectors = (*volume_axes[:-1], last), (*vectors[:-1], vector)
            _run_passes(
                source,
                target,
                op,
                vectors,
                volume_axes,
                volume_borders,
                fill,
                compute_dtype,
                settings,
            )
        x = result
        for dim in group if op == "sum" and fill else ():
            fill = _filter_constant(fill, weights[dim], axes[dim].window, compute_dtype)


def _group_passes(
    x: Array, weights: Sequence[Array | None], axes: Sequence[Axis], has_borders: bool
) -> list[list[int]]:
    """Return the axes of each kernel call. In a call, passes run from the outermost axis."""
    dims = [
        dim for dim in sort_axes_by_stride(x) if axes[dim].window > 1 or weights[dim] is not None
    ]
    first = _find_first_pass([weights[dim] for dim in dims])
    groups: list[list[int]] = [[]]
    recompute_factor = 1.0
    for dim in dims[first:] + dims[:first]:
        recompute_factor *= 1 + (axes[dim].window - 1) / axes[dim].size if groups[-1] else 1
        is_long = axes[dim].window > MAX_FUSED_WINDOW or recompute_factor > MAX_RECOMPUTE_FACTOR
        if groups[-1] and (len(groups[-1]) == 3 or dim == dims[0] or (has_borders and is_long)):
            groups.append([])
            recompute_factor = 1
        groups[-1].append(dim)
    return groups


def _find_first_pass(vectors: Sequence[Array | None]) -> int:
    """Put a derivative first, since smoothing would round at the magnitude of a DC offset."""
    passes = [(group_taps(each), i) for i, each in enumerate(vectors) if each is not None]
    return min([(abs(each.total), i) for each, i in passes if each.is_derivative] or [(0, 0)])[1]


@np.errstate(over="ignore", invalid="ignore")
def _filter_constant(
    value: Any, weights: Array | None, window: int, compute_dtype: np.dtype
) -> Any:
    """Return a pass's output on a region of constant ``value``, rounded as in the kernel."""
    if weights is None:
        return value * window
    if not math.isfinite(value):
        return (weights[weights != 0] * value).sum()
    return compute_dtype.type(value) * compute_dtype.type(group_taps(weights).total)


def filter_footprint(
    x: Array,
    out: Array,
    op: str,
    footprint: Array,
    weights: Array | None,
    axes: Sequence[Axis],
    borders: Sequence[str],
    fill: Any,
    compute_dtype: np.dtype,
    settings: ThreadSettings | None = None,
) -> None:
    """Compute the "sum", "max" or "min" of the elements under a non-empty ``footprint``.

    "sum" multiplies them by float64 ``weights``. "max" and "min" add the optional ``weights``,
    which are in ``compute_dtype``.
    """
    groups = None
    if op == "sum" and weights is not None:
        # The taps are grouped first, since merging axes would hide their symmetries.
        groups, weights = group_taps(weights), np.zeros(weights.shape, np.intp)
        weights.flat[groups.indices] = np.arange(len(groups.indices))
    _sweep_footprint(
        x, out, op, footprint, weights, groups, axes, borders, fill, compute_dtype, settings
    )


def _sweep_footprint(
    x: Array,
    out: Array,
    op: str,
    footprint: Array,
    weights: Array | None,
    groups: TapGroups | None,
    axes: Sequence[Axis],
    borders: Sequence[str],
    fill: Any,
    compute_dtype: np.dtype,
    settings: ThreadSettings | None,
) -> None:
    filtered = [dim for dim, axis in enumerate(axes) if axis.window > 1]
    if len(filtered) > 3:

        def run_sweep(x: Array, out: Array, windows: Any, axes: Any, borders: Any) -> None:
            _sweep_footprint(
                x,
                out,
                op,
                windows[0],
                windows[1],
                groups,
                axes,
                borders,
                fill,
                compute_dtype,
                settings,
            )

        x = x.astype(compute_dtype, copy=False)
        filter_interleaved(run_sweep, x, out, (footprint, weights), axes, borders, fill)
        return
    order = sort_axes_by_stride(x)
    covered = footprint.transpose(order) != 0
    values = None if weights is None else weights.transpose(order)[covered].tobytes()
    for source, target, dims in iterate_volumes(x, out, filtered):
        geometry = (
            source.shape[:2],
            _get_volume_axes(source, axes, dims),
            _select_dims(borders, dims, "edge"),
        )
        params = to_bits(fill, compute_dtype), op, covered.tobytes(), values, groups, compute_dtype
        fields: tuple[Any, ...] = *geometry, *params, target.strides, out.dtype
        plan = plan_footprint(FootprintCall(*fields), machine.HOST)
        launch_kernel(kernels.run_footprint, plan, settings, source, target)


def _run_passes(
    x: Array,
    out: Array,
    op: str,
    weights: Sequence[Array | None],
    axes: tuple[Axis, ...],
    border: Any,
    fill: Any,
    compute_dtype: np.dtype,
    settings: ThreadSettings | None,
) -> None:
    tables = [build_line_table(each, compute_dtype) for each in weights if each is not None]
    call = PoolCall(
        *(x.shape[:2], axes, x.strides, x.dtype, out.strides, out.dtype),
        op="sum" if op == "mean" else op,
        divisor=math.prod([axis.window for axis in axes]) if op == "mean" else 1,
        border=border,
        weighted=tuple([each is not None for each in weights]),
        fill=to_bits(fill, compute_dtype),
        compute_dtype=compute_dtype,
    )
    packed = np.concatenate(tables) if tables else None
    launch_kernel(
        kernels.run_pooling, plan_pooling(call, machine.HOST), settings, x, packed, out, None
    )


def _align_to_vectors(axis: Axis, weights: Array, compute_dtype: np.dtype) -> tuple[Axis, Array]:
    """Append zero weights, which cost nothing, until each padded row is vector-aligned."""
    extra = -(axis.size + axis.window - 1) % machine.HOST.count_lanes(compute_dtype.itemsize)
    extended = axis._replace(window=axis.window + extra, after=axis.after + extra)
    return extended, np.append(weights, np.zeros(extra))


def _select_dims(
    values: Sequence[Any], dims: Sequence[int | None], default: Any
) -> tuple[Any, ...]:
    return tuple([default if dim is None else values[dim] for dim in dims])


def _get_volume_axes(
    volume: Array, axes: Sequence[Axis], dims: Sequence[int | None]
) -> tuple[Axis, ...]:
    pairs = zip(dims, volume.shape[2:], strict=True)
    return tuple([make_unit_axis(size) if dim is None else axes[dim] for dim, size in pairs])
