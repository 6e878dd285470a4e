"""Pooling and unpooling on NumPy arrays.

An array with as many axes as a tuple ``window`` (or ``output_size``) is an unbatched signal, image
or volume. An index is a flat position within one channel's spatial axes, or -1 for none.

Padding is ignored unless ``border`` is set. Masked elements are ignored, as is NaN with
``skip_nan``.
"""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from voxwin import shapes
from voxwin.arguments import as_array, as_array_or_masked, cache_shape_rule, is_unbatched
from voxwin.ops import TABLE, Selection
from voxwin.ops.array_pools import (
    PoolSpec,
    SelectionResult,
    run_average_pool,
    run_lp_pool,
    run_op,
    run_selection_pool,
)
from voxwin.runtime.memory import Array
from voxwin.shapes import Padding, PerAxis, Shape

type OutputSize = int | Sequence[int | None]


def _make_selection_pool(kind: str, summary: str) -> Callable[..., SelectionResult]:
    def pool(
        x: ArrayLike,
        window: PerAxis,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        *,
        dilation: PerAxis = 1,
        rounding: str = "floor",
        border: str | None = None,
        skip_nan: bool = False,
        channels_last: bool = False,
        return_indices: bool = False,
    ) -> SelectionResult:
        x = as_array_or_masked(x)
        args = window, stride, padding, dilation, rounding, border, skip_nan, channels_last
        return run_selection_pool(x, make_pool_spec(x.shape, *args), kind, return_indices)

    pool.__name__ = pool.__qualname__ = f"{kind}_pool"
    pool.__doc__ = f"{summary} The stride defaults to the window."
    return pool


max_pool = _make_selection_pool("max", "The maximum of each window.")
min_pool = _make_selection_pool("min", "The minimum of each window.")
median_pool = _make_selection_pool(
    "median", "The median of each window, the lower for an even count."
)
mode_pool = _make_selection_pool(
    "mode", "The most frequent label of each window, the lowest on a tie."
)


def avg_pool(
    x: ArrayLike,
    window: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    rounding: str = "floor",
    border: str | None = None,
    skip_nan: bool = False,
    channels_last: bool = False,
    count_include_pad: bool = False,
    divisor_override: int | None = None,
) -> Array:
    """The mean of each window. ``divisor_override=1`` gives the sum."""
    x = as_array_or_masked(x)
    args = window, stride, padding, dilation, rounding, border, skip_nan, channels_last
    spec = make_pool_spec(x.shape, *args)
    return run_average_pool(x, spec, count_include_pad, check_divisor(divisor_override))


def lp_pool(
    x: ArrayLike,
    p: float,
    window: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    rounding: str = "floor",
    border: str | None = None,
    skip_nan: bool = False,
    channels_last: bool = False,
) -> Array:
    """The norm ``sum(abs(x) ** p) ** (1 / p)`` of each window, for any positive ``p``."""
    x = as_array_or_masked(x)
    args = window, stride, padding, dilation, rounding, border, skip_nan, channels_last
    spec = make_pool_spec(x.shape, *args)
    return run_lp_pool(x, spec, check_power(p))


def adaptive_max_pool(
    x: ArrayLike,
    output_size: OutputSize,
    *,
    channels_last: bool = False,
    return_indices: bool = False,
) -> SelectionResult:
    """Max pooling into ``output_size`` bins. A size of ``None`` keeps that axis."""
    x = as_array_or_masked(x)
    axes = _make_bins(x.shape, output_size, channels_last)
    return run_selection_pool(x, PoolSpec(axes, channels_last), "max", return_indices)


def adaptive_avg_pool(
    x: ArrayLike, output_size: OutputSize, *, channels_last: bool = False
) -> Array:
    """Average pooling into ``output_size`` bins. A size of ``None`` keeps that axis."""
    x = as_array_or_masked(x)
    return run_average_pool(
        x, PoolSpec(_make_bins(x.shape, output_size, channels_last), channels_last)
    )


def global_max_pool(x: ArrayLike, *, channels_last: bool = False, keepdims: bool = False) -> Array:
    """The maximum of each channel, as ``(N, C)`` unless ``keepdims``."""
    out = adaptive_max_pool(x, 1, channels_last=channels_last)
    return out if keepdims else out.reshape(shapes.split_shape(out.shape, channels_last)[:2])


def global_avg_pool(x: ArrayLike, *, channels_last: bool = False, keepdims: bool = False) -> Array:
    """The mean of each channel, as ``(N, C)`` unless ``keepdims``."""
    out = adaptive_avg_pool(x, 1, channels_last=channels_last)
    return out if keepdims else out.reshape(shapes.split_shape(out.shape, channels_last)[:2])


def max_unpool(
    x: ArrayLike,
    indices: ArrayLike,
    window: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    output_size: PerAxis | None = None,
    channels_last: bool = False,
) -> Array:
    """Scatter the pooled values ``x`` to their ``indices`` in an array of zeros.

    Several input sizes pool to the same size; ``output_size`` gives the spatial sizes to restore.
    """
    x, indices = as_array("x", x), as_array("indices", indices)
    if indices.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, got {indices.dtype}")
    if indices.shape != x.shape:
        raise ValueError(f"indices must have x's shape {x.shape}, got {indices.shape}")
    axes = _make_unpool_axes(x.shape, window, stride, padding, dilation, output_size, channels_last)
    if not np.can_cast(indices.dtype, np.int64) and indices.max(initial=0) >= 2**63:
        raise ValueError(f"indices must lie within the output, got {indices.max()}")
    if indices.dtype != np.int32:
        indices = indices.astype(np.int64, copy=False)
    return run_op(TABLE["unpool"], Selection(axes, "max", bool(channels_last)), None, x, indices)[0]


@cache_shape_rule
def make_pool_spec(
    shape: Shape,
    window: PerAxis,
    stride: PerAxis | None,
    padding: Padding,
    dilation: PerAxis,
    rounding: str,
    border: str | None,
    skip_nan: bool,
    channels_last: bool,
) -> PoolSpec:
    batched_shape = (1, 1, *_get_spatial_sizes(shape, window, channels_last))
    info = shapes.pool_info(
        batched_shape, window, stride, padding, dilation=dilation, rounding=rounding
    )
    if border is not None:
        shapes.check_border(border, info.axes)
    return PoolSpec(info.axes, channels_last, border, skip_nan)


def check_divisor(divisor: int | None) -> int | None:
    return None if divisor is None else shapes.check_integer("divisor_override", divisor)


def check_power(p: float) -> float:
    if isinstance(p, bool) or not isinstance(p, numbers.Real):
        raise TypeError(f"p must be a number, got {p!r}")
    if not p > 0:
        raise ValueError(f"p must be positive, got {p}")
    return float(p)


@cache_shape_rule
def _make_bins(
    shape: Shape, output_size: OutputSize, channels_last: bool
) -> tuple[shapes.Bins, ...]:
    return shapes.make_adaptive_axes(
        _get_spatial_sizes(shape, output_size, channels_last), output_size
    )


@cache_shape_rule
def _make_unpool_axes(
    shape: Shape,
    window: PerAxis,
    stride: PerAxis | None,
    padding: Padding,
    dilation: PerAxis,
    output_size: PerAxis | None,
    channels_last: bool,
) -> tuple[shapes.Bins, ...]:
    dst_sizes = _get_spatial_sizes(shape, window, channels_last)
    if output_size is not None:
        output_size = shapes.check_per_axis("output_size", output_size, len(dst_sizes), 0)
    return shapes.make_unpool_axes(dst_sizes, window, stride, padding, dilation, output_size)


def _get_spatial_sizes(shape: Shape, window: Any, channels_last: bool) -> Shape:
    return (
        shape if is_unbatched(len(shape), window) else shapes.split_shape(shape, channels_last)[2]
    )
