"""Pooling and unpooling, with the names and arguments of ``tf.nn``.

Every sliding pool also takes ``dilations`` and ``rounding``. It ignores the padding unless
``border`` defines the padding values, and ignores NaN if ``skip_nan`` is set.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from voxwin import shapes
from voxwin.ops import Patches, Selection
from voxwin.pooling import check_divisor, check_power
from voxwin.primitives import halos
from voxwin.shapes import Axis, Shape
from voxwin_tf import arguments
from voxwin_tf.arguments import (
    DataLayout,
    TensorLike,
    as_tensor,
    disable_autograph,
    ensure_rank,
    specialize_rank,
)
from voxwin_tf.deferred import DeferredParams, get_dims
from voxwin_tf.dispatch import apply_op
from voxwin_tf.windows import WindowSpec, prepare_pool_input


class WithArgmax(NamedTuple):
    """Pooled values, and the index of each in its flattened example or in the flattened batch."""

    output: tf.Tensor
    argmax: tf.Tensor


def _define_selection_pools(kind: str, summary: str) -> tuple[Any, Any]:
    """Define the pool function for ``kind``, and its variant that also returns the argmax."""

    def pool(
        input: TensorLike,
        ksize: Any,
        strides: Any,
        padding: Any,
        data_format: str | None = None,
        name: str | None = None,
        *,
        dilations: Any = None,
        rounding: str = "floor",
        border: str | None = None,
        skip_nan: bool = False,
    ) -> tf.Tensor:
        with tf.name_scope(name or pool.__name__):
            spec = WindowSpec.from_sliding(
                input, data_format, ksize, strides, padding, dilations, rounding
            )
            return apply_op(spec.make_selection_params(kind, border, skip_nan), "select", spec.x)

    def pool_with_argmax(
        input: TensorLike,
        ksize: Any,
        strides: Any,
        padding: Any,
        data_format: str | None = None,
        output_dtype: tf.DType = tf.int64,
        include_batch_in_index: bool = False,
        name: str | None = None,
        *,
        dilations: Any = None,
        rounding: str = "floor",
        border: str | None = None,
        skip_nan: bool = False,
    ) -> WithArgmax:
        with tf.name_scope(name or pool_with_argmax.__name__):
            spec = WindowSpec.from_sliding(
                input, data_format, ksize, strides, padding, dilations, rounding
            )
            params = spec.make_selection_params(kind, border, skip_nan)
            return _select_with_argmax(params, spec.x, output_dtype, include_batch_in_index)

    pool.__name__ = pool.__qualname__ = f"{kind}_pool"
    pool.__doc__ = f"{summary} of each window."
    pool_with_argmax.__name__ = pool_with_argmax.__qualname__ = f"{kind}_pool_with_arg{kind}"
    pool_with_argmax.__doc__ = f"{summary} of each window and its flat index, or -1 if none."
    return disable_autograph(pool), disable_autograph(pool_with_argmax)


max_pool, max_pool_with_argmax = _define_selection_pools("max", "The maximum")
min_pool, min_pool_with_argmin = _define_selection_pools("min", "The minimum")
median_pool, median_pool_with_argmedian = _define_selection_pools("median", "The (lower) median")
mode_pool, mode_pool_with_argmode = _define_selection_pools(
    "mode", "The (lowest) most frequent label"
)


@disable_autograph
def avg_pool(
    input: TensorLike,
    ksize: Any,
    strides: Any,
    padding: Any,
    data_format: str | None = None,
    name: str | None = None,
    *,
    dilations: Any = None,
    rounding: str = "floor",
    border: str | None = None,
    skip_nan: bool = False,
    count_include_pad: bool = False,
    divisor_override: int | None = None,
) -> tf.Tensor:
    """The mean of each window. ``divisor_override=1`` gives the sum."""
    with tf.name_scope(name or "avg_pool"):
        spec = WindowSpec.from_sliding(
            input, data_format, ksize, strides, padding, dilations, rounding
        )
        x, divisor = spec.x, check_divisor(divisor_override)
        if skip_nan:
            nan_mask = spec.make_nan_mask(border or ("zeros" if count_include_pad else None))
            return tf.cast(nan_mask.mean(x, divisor), x.dtype)
        return apply_op(
            spec.make_averaging_params(bool(count_include_pad), divisor, border), "average", x
        )


max_pool1d, max_pool2d, max_pool3d = [
    specialize_rank(max_pool, n, f"max_pool{n}d") for n in (1, 2, 3)
]
avg_pool1d, avg_pool2d, avg_pool3d = [
    specialize_rank(avg_pool, n, f"avg_pool{n}d") for n in (1, 2, 3)
]


@disable_autograph
def pool(
    input: TensorLike,
    window_shape: Any,
    pooling_type: str,
    strides: Any = None,
    padding: Any = "VALID",
    data_format: str | None = None,
    dilations: Any = None,
    name: str | None = None,
    **options: Any,
) -> tf.Tensor:
    """Pooling of the type ``"AVG"``, ``"MAX"``, ``"MIN"``, ``"MEDIAN"`` or ``"MODE"``."""
    pools = {
        "AVG": avg_pool,
        "MAX": max_pool,
        "MIN": min_pool,
        "MEDIAN": median_pool,
        "MODE": mode_pool,
    }
    pool_function = pools[shapes.check_choice("pooling_type", pooling_type, tuple(pools))]
    return pool_function(
        input, window_shape, strides, padding, data_format, name, dilations=dilations, **options
    )


@disable_autograph
def lp_pool(
    input: TensorLike,
    p: float,
    ksize: Any,
    strides: Any,
    padding: Any,
    data_format: str | None = None,
    name: str | None = None,
    *,
    dilations: Any = None,
    rounding: str = "floor",
    border: str | None = None,
    skip_nan: bool = False,
) -> tf.Tensor:
    """The norm ``sum(abs(x) ** p) ** (1 / p)`` of each window, for any positive ``p``."""
    with tf.name_scope(name or "lp_pool"):
        spec = WindowSpec.from_sliding(
            input, data_format, ksize, strides, padding, dilations, rounding
        )
        if not skip_nan:
            return _compute_lp_norm(spec, check_power(p), border)
        nan_mask = spec.make_nan_mask(border)
        return nan_mask.fill_empty_with_nan(
            _compute_lp_norm(spec._replace(x=nan_mask.zero_masked(spec.x)), check_power(p), border)
        )


@disable_autograph
def adaptive_max_pool(
    input: TensorLike, output_size: Any, data_format: str | None = None, name: str | None = None
) -> tf.Tensor:
    """Max pooling into ``output_size`` bins. A size of ``None`` keeps that axis."""
    with tf.name_scope(name or "adaptive_max_pool"):
        spec = WindowSpec.from_adaptive(input, data_format, output_size)
        return apply_op(spec.make_selection_params("max"), "select", spec.x)


@disable_autograph
def adaptive_max_pool_with_argmax(
    input: TensorLike,
    output_size: Any,
    data_format: str | None = None,
    output_dtype: tf.DType = tf.int64,
    include_batch_in_index: bool = False,
    name: str | None = None,
) -> WithArgmax:
    """:func:`adaptive_max_pool`, and the flat index of each maximum."""
    with tf.name_scope(name or "adaptive_max_pool_with_argmax"):
        spec = WindowSpec.from_adaptive(input, data_format, output_size)
        return _select_with_argmax(
            spec.make_selection_params("max"), spec.x, output_dtype, include_batch_in_index
        )


@disable_autograph
def adaptive_avg_pool(
    input: TensorLike, output_size: Any, data_format: str | None = None, name: str | None = None
) -> tf.Tensor:
    """Average pooling into ``output_size`` bins. A size of ``None`` keeps that axis."""
    with tf.name_scope(name or "adaptive_avg_pool"):
        spec = WindowSpec.from_adaptive(input, data_format, output_size)
        return apply_op(spec.make_averaging_params(), "average", spec.x)


@disable_autograph
def global_max_pool(
    input: TensorLike,
    data_format: str | None = None,
    keepdims: bool = False,
    name: str | None = None,
) -> tf.Tensor:
    """The maximum of each channel, as ``(N, C)`` unless ``keepdims``."""
    y = adaptive_max_pool(input, 1, data_format, name)
    return y if keepdims else _squeeze_spatial_axes(y, data_format)


@disable_autograph
def global_avg_pool(
    input: TensorLike,
    data_format: str | None = None,
    keepdims: bool = False,
    name: str | None = None,
) -> tf.Tensor:
    """The mean of each channel, as ``(N, C)`` unless ``keepdims``."""
    y = adaptive_avg_pool(input, 1, data_format, name)
    return y if keepdims else _squeeze_spatial_axes(y, data_format)


@disable_autograph
def max_unpool(
    input: TensorLike,
    argmax: TensorLike,
    ksize: Any,
    strides: Any,
    padding: Any,
    data_format: str | None = None,
    output_shape: Any = None,
    include_batch_in_index: bool = False,
    name: str | None = None,
    *,
    dilations: Any = None,
) -> tf.Tensor:
    """Scatter pooled values to their ``argmax`` indices in a tensor of zeros.

    Several input sizes pool to the same output size; ``output_shape`` selects the shape to restore.
    """
    with tf.name_scope(name or "max_unpool"):
        y, layout = prepare_pool_input(input, data_format)
        argmax, channels_last = as_tensor("argmax", argmax), layout.channels_last
        if not argmax.dtype.is_integer:
            raise TypeError(f"argmax must be integers, got {argmax.dtype.name}")
        if not argmax.shape.is_compatible_with(y.shape):
            raise ValueError(f"argmax must have the input's shape {y.shape}, got {argmax.shape}")
        batch, channels, dst_sizes = shapes.split_shape(get_dims(y), channels_last)
        geometry = layout.parse_window(ksize, strides, padding, dilations)
        if output_shape is None:
            shape = shapes.join_shape(
                batch, channels, shapes.infer_unpool_sizes(dst_sizes, *geometry), channels_last
            )
        else:
            shape = arguments.parse_sizes("output_shape", output_shape, layout.rank + 2)

        def build_params(pooled_shape: Shape, shape: Shape) -> Selection:
            *expected, dst_sizes = shapes.split_shape(pooled_shape, channels_last)
            *actual, sizes = shapes.split_shape(shape, channels_last)
            shapes.check_shape("output_shape's batch and channels", actual, tuple(expected))
            return Selection(
                shapes.make_unpool_axes(dst_sizes, *geometry, sizes), channels_last=channels_last
            )

        params = DeferredParams(build_params, get_dims(y), shape)
        start, stride, position_count = _compute_flat_offsets(
            shape, channels_last, include_batch_in_index
        )
        argmax = tf.cast(ensure_rank("argmax", argmax, layout.rank + 2), tf.int64)
        indices = (argmax - start) // stride
        is_valid = (
            (indices * stride + start == argmax) & (indices >= 0) & (indices < position_count)
        )
        # An index into another channel or example becomes -2, which the op rejects.
        sentinel = tf.cast(argmax == -1, tf.int64) - 2
        return apply_op(params, "unpool", y, tf.where(is_valid, indices, sentinel))


def _squeeze_spatial_axes(y: tf.Tensor, data_format: str | None) -> tf.Tensor:
    spatial = shapes.split_shape(
        range(y.shape.rank), DataLayout.from_format(data_format, y).channels_last
    )[2]
    return tf.squeeze(y, spatial)


def _compute_flat_offsets(
    shape: Shape, channels_last: bool, include_batch: bool
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Return each channel's flat start offset, the stride between positions, and their count."""
    batch, channels, sizes = shapes.split_shape(
        [tf.cast(n, tf.int64) for n in shape], channels_last
    )
    position_count, ones = math.prod(sizes), [1] * len(sizes)
    start = tf.reshape(tf.range(channels), shapes.join_shape(1, channels, ones, channels_last))
    stride = channels if channels_last else tf.ones_like(channels)
    if not channels_last:
        start *= position_count
    if include_batch:
        start += tf.reshape(tf.range(batch), [batch, 1, *ones]) * (position_count * channels)
    return start, stride, position_count


def _select_with_argmax(
    params: DeferredParams, x: tf.Tensor, dtype: tf.DType, include_batch: bool
) -> WithArgmax:
    dtype = tf.as_dtype(dtype)
    if dtype not in (tf.int32, tf.int64):
        raise TypeError(f"output_dtype must be int32 or int64, got {dtype.name}")
    y, indices = apply_op(params, "select_with_indices", x)
    start, stride, _ = _compute_flat_offsets(
        get_dims(x), params.static.channels_last, include_batch
    )
    indices = tf.cast(indices, tf.int64)
    argmax = tf.where(indices < 0, indices, indices * stride + start)
    if dtype == tf.int32:
        message = "argmax exceeds the int32 range; use output_dtype=tf.int64"
        tf.debugging.assert_less_equal(argmax, tf.constant(dtype.max, tf.int64), message)
    argmax.set_shape(y.shape)
    return WithArgmax(y, tf.cast(argmax, dtype))


def _compute_power(x: tf.Tensor, p: float) -> tf.Tensor:
    """``x ** p``, with a gradient of 0 at 0, where it may otherwise be infinite."""
    if p in (1, 2):
        return x if p == 1 else tf.square(x)
    is_zero = x == 0
    return tf.where(is_zero, tf.zeros_like(x), tf.where(is_zero, tf.ones_like(x), x) ** p)


def _compute_lp_norm(spec: WindowSpec, p: float, border: str | None) -> tf.Tensor:
    x, sum_params = spec.x, spec.make_averaging_params(False, 1, border)
    magnitudes = tf.abs(tf.cast(x, arguments.get_compute_dtype(x)))
    max_params = spec.make_selection_params("max", border)
    tap_count = math.prod(axis.window for axis in sum_params.static.axes)

    def compute_max() -> tf.Tensor:
        window_max = apply_op(max_params, "select_with_indices", magnitudes)[0]
        return tf.where(window_max < 0, tf.zeros_like(window_max), window_max)

    def compute_unscaled() -> tf.Tensor:
        return _compute_power(apply_op(sum_params, "average", _compute_power(magnitudes, p)), 1 / p)

    def compute_scaled() -> tf.Tensor:
        """Slow path for powers outside the float range whose norm is representable."""
        window_max = tf.stop_gradient(compute_max())
        scale = tf.where(
            (window_max > 0) & tf.math.is_finite(window_max), window_max, tf.ones_like(window_max)
        )
        axis = -2 if spec.channels_last else 2
        scales = tf.expand_dims(scale, axis)
        shape = [*get_dims(scales)]
        shape[axis] = tap_count
        ratios = tf.reshape(_unfold_windows(spec._replace(x=magnitudes), border), shape) / scales
        return scale * _compute_power(tf.reduce_sum(_compute_power(ratios, p), axis), 1 / p)

    if p == math.inf:
        return tf.cast(compute_max(), x.dtype)
    limits = np.finfo(magnitudes.dtype.as_numpy_dtype)
    low, high = [
        bound ** min(1 / p, 1) for bound in (float(limits.tiny), float(limits.max) / tap_count)
    ]
    out_of_range = tf.reduce_any((magnitudes > high) | ((magnitudes < low) & (magnitudes > 0)))
    return tf.cast(tf.cond(out_of_range, compute_scaled, compute_unscaled), x.dtype)


def _unfold_windows(spec: WindowSpec, border: str | None) -> tf.Tensor:
    """Unfold each window. Pad with ``border`` first, since rounding appends zeros beyond it."""
    x, channels_last = spec.x, spec.channels_last
    order = "tensorflow" if channels_last else "pytorch"
    channels = shapes.split_shape(get_dims(x), channels_last)[1]

    def unfold_axes(x: tf.Tensor, transform_axis: Callable[[Axis], Axis], border: str) -> tf.Tensor:
        def build_patch_params(axes: Any, channel_shape: Shape) -> Patches:
            return Patches(
                tuple(map(transform_axis, axes)),
                channel_shape[0],
                order,
                False,
                border,
                channels_last,
            )

        return apply_op(spec.make_params(build_patch_params, (channels,)), "unfold", x)

    def make_padding_axis(axis: Axis) -> Axis:
        return shapes.make_unit_axis(None) if axis.size is None else halos.make_pad_axis(axis)

    def make_window_axis(axis: Axis) -> Axis:
        return axis if border is None or axis.size is None else halos.make_prepadded_axis(axis)

    return unfold_axes(
        x if border is None else unfold_axes(x, make_padding_axis, border),
        make_window_axis,
        "zeros",
    )
