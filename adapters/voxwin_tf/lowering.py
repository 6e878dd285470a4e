"""Lowering of each op in ``ops.TABLE`` to native TensorFlow ops, for XLA, export and GPUs.

Each op has a function of the same name here or in ``norm_lowering``. It uses the equivalent native
op where one exists, and ``ops.decompositions`` for the other pools and for patches. The src and
dst tensors are channels-last, the only layout that every device supports. TensorFlow derives the
gradients.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from voxwin.ops import Convolution, Normalization, OpDef, Role, decompositions
from voxwin.ops.conv_activation import ConvActivationOp
from voxwin.shapes import Bins, Shape
from voxwin_tf import norm_lowering, private
from voxwin_tf.activations import Activation
from voxwin_tf.arguments import get_numpy_dtype, resolve_data_format
from voxwin_tf.backend_ops import BACKEND_OPS, arange, as_int64
from voxwin_tf.deferred import DeferredParams, get_dims


def infer_result_specs(
    op: OpDef, params: DeferredParams, operands: Sequence[Any]
) -> list[tf.TensorSpec]:
    """Validate the static shapes and dtypes of a call, and return the specs of its results."""
    operand_shapes = [None if x is None else tuple(x.shape) for x in operands]
    results = op.infer(params.static, operand_shapes, _get_dtypes(operands))
    return [tf.TensorSpec(result.shape, result.dtype) for result in results]


def lower_op(op: OpDef, params: DeferredParams, operands: Sequence[Any]) -> list[tf.Tensor]:
    specs, rank = infer_result_specs(op, params, operands), len(params.static.axes)
    keeps_dtype = op.params_type is Convolution  # native ops take int32 and are fast in 16 bits

    def permute_axes(role: Role, x: tf.Tensor, order: list[int]) -> tf.Tensor:
        keeps_layout = params.static.channels_last or role.side not in ("src", "dst")
        return x if keeps_layout else tf.transpose(x, order)

    order = [0, *range(2, rank + 2), 1]
    inputs = [permute_axes(role, x, order) for role, x in zip(op.operands, operands, strict=True)]
    if not keeps_dtype:
        compute_dtype = op.infer_dtypes(params.static, *_get_dtypes(operands)).compute_dtype
        inputs = [
            x if x is None or role.holds_indices else tf.cast(x, compute_dtype)
            for role, x in zip(op.operands, inputs, strict=True)
        ]
    functions = vars(norm_lowering) if op.params_type is Normalization else globals()
    outputs = tf.nest.flatten(functions[op.name](params, *inputs))
    if isinstance(op, ConvActivationOp):
        outputs = [Activation(op.activation, op.slope)(*outputs)]
    for i, (role, spec) in enumerate(zip(op.results, specs, strict=True)):
        y = permute_axes(role, outputs[i], [0, rank + 1, *range(1, rank + 1)])
        outputs[i] = y if keeps_dtype else tf.cast(y, spec.dtype)
        outputs[i].set_shape(spec.shape)
    return outputs


def conv(
    params: DeferredParams, x: tf.Tensor, filters: tf.Tensor, bias: tf.Tensor | None
) -> tf.Tensor:
    axes, groups, border = params.static.axes, params.static.groups, params.static.border
    strides, dilations = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    is_3d, padding = len(axes) == 3, params.native_padding
    is_depthwise = groups > 1 and filters.shape[-2] == 1 and not (is_3d and private.is_compiling())
    # Native ops take strides or dilations but not both, and the depthwise op needs equal strides.
    needs_subsampling = max(strides) > 1 and (
        max(dilations) > 1 or (is_depthwise and len({*strides}) > 1)
    )
    if padding is None or needs_subsampling or (is_depthwise and is_3d):
        x, padding = _pad_input(x, params, border), "VALID"
    native_strides = [1] * len(axes) if needs_subsampling else strides
    kwargs = {
        "padding": padding,
        "data_format": resolve_data_format(len(axes), None),
        "dilations": dilations,
    }
    native_conv = functools.partial(tf.nn.convolution, strides=native_strides, **kwargs)
    if is_depthwise:
        y = _convolve_depthwise(x, filters, groups, native_strides[0], padding, dilations)
    elif groups == 1 or private.is_compiling():
        y = native_conv(x, filters)
    else:  # outside XLA, a CPU has no grouped 3-D convolution and no grouped gradient
        y = tf.concat(
            list(
                map(
                    native_conv, tf.split(x, groups, -1), tf.split(filters, groups, -1), strict=True
                )
            ),
            -1,
        )
    if needs_subsampling:
        y = y[(slice(None), *[slice(None, None, step) for step in strides])]
    return y if bias is None else tf.nn.bias_add(y, bias)


def conv_input(
    params: DeferredParams, y: tf.Tensor, filters: tf.Tensor, bias: tf.Tensor | None
) -> tf.Tensor:
    resolved = params.resolve_symbolic()
    shape = _get_src_shape(resolved, y, resolved.channels)
    axes, rank = resolved.axes, len(resolved.axes)
    strides, data_format = [axis.stride for axis in axes], resolve_data_format(rank, None)
    is_dense = params.native_padding and resolved.groups == 1
    if is_dense and _has_native_geometry(params):
        padding = params.native_padding
        x = tf.nn.conv_transpose(y, filters, tf.stack(shape), strides, padding, data_format)
    elif is_dense and max(strides) == 1 and filters.shape.is_fully_defined():
        # Only some CPU builds support dilated conv_transpose, and exporters lack gradient ops.
        pads = [(a.extent - 1 - a.before, a.extent - 1 - a.after) for a in axes]
        flipped = tf.linalg.matrix_transpose(filters)
        for axis in range(rank):  # OpenVINO reverses one axis at a time
            flipped = tf.reverse(flipped, [axis])
        y, dilations = tf.pad(y, [(0, 0), *pads, (0, 0)]), [axis.dilation for axis in axes]
        x = tf.nn.convolution(y, flipped, 1, "VALID", data_format, dilations)
    else:
        x = _apply_transpose(lambda x: conv(params, x, filters, None), shape, y)
    return x if bias is None else tf.nn.bias_add(x, bias)


def conv_weight(params: DeferredParams, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    resolved = params.resolve_symbolic()
    window = [axis.window for axis in resolved.axes]
    shape = (*window, resolved.channels // resolved.groups, resolved.out_channels)
    return _apply_transpose(lambda filters: conv(params, x, filters, None), shape, y)


def conv_bias(params: DeferredParams, y: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(y, list(range(y.shape.rank - 1)))


def average(params: DeferredParams, x: tf.Tensor) -> tf.Tensor:
    if params.static.divisor is None and not params.static.count_include_pad:
        y = _try_native_pool(params, x, tf.nn.avg_pool, tf.reduce_mean)
        if y is not None:
            return y
    sums, divisors = decompositions.compute_average_terms(BACKEND_OPS, params.resolve_symbolic(), x)
    return sums / tf.cast(divisors, sums.dtype)


def spread(params: DeferredParams, y: tf.Tensor) -> tf.Tensor:
    return _apply_transpose(
        lambda x: average(params, x), _get_src_shape(params.resolve_symbolic(), y), y
    )


def select(params: DeferredParams, x: tf.Tensor) -> tf.Tensor:
    y = None
    if params.static.kind == "max" and x.dtype.is_floating and not params.static.skip_nan:
        y = _try_native_pool(params, x, tf.nn.max_pool, tf.reduce_max)
    return select_with_indices(params, x)[0] if y is None else y


def select_with_indices(params: DeferredParams, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    if x.dtype.is_floating:
        limits = -math.inf, math.inf
    else:
        limits = (0, 1) if x.dtype.is_bool else (x.dtype.min, x.dtype.max)
    return decompositions.select(BACKEND_OPS, params.resolve_symbolic(), _promote_dtype(x), *limits)


def gather(params: DeferredParams, x: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    x, indices = (
        decompositions.flatten(BACKEND_OPS, x),
        decompositions.flatten(BACKEND_OPS, as_int64(indices)),
    )
    return decompositions.reshape_to_dst(
        BACKEND_OPS, decompositions.take(BACKEND_OPS, x, indices, 0), params.resolve_symbolic().axes
    )


def scatter(params: DeferredParams, y: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    return _scatter_to_src(params.resolve_symbolic(), y, indices, tf.math.unsorted_segment_sum)


def survivors(params: DeferredParams, indices: tf.Tensor) -> tf.Tensor:
    # Use floats, since the ONNX exporter fails on an integer segment max.
    window_ids = tf.cast(tf.range(tf.size(indices, tf.int64)), tf.float64)
    window_ids = tf.reshape(window_ids, tf.shape(indices))
    last_writers = _scatter_to_src(
        params.resolve_symbolic(), window_ids, indices, tf.math.unsorted_segment_max
    )
    return tf.where(
        gather(params, last_writers, indices) == window_ids, indices, -tf.ones_like(indices)
    )


def unpool(params: DeferredParams, y: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    def scatter_update(values: tf.Tensor, targets: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        zeros = tf.zeros([count], values.dtype)
        return tf.tensor_scatter_nd_update(zeros, targets[:, None], values)

    # Keep invalid indices, so that the scatter raises an error.
    unique_indices = tf.where(indices < -1, indices, survivors(params, tf.maximum(indices, -1)))
    return _scatter_to_src(
        params.resolve_symbolic(), _promote_dtype(y), unique_indices, scatter_update
    )


def unfold(params: DeferredParams, x: tf.Tensor) -> tf.Tensor:
    # The native patch ops pad incorrectly in 3-D, and their gradients fail on large images.
    return decompositions.unfold(BACKEND_OPS, params.resolve_symbolic(), x)


def fold(params: DeferredParams, patches: tf.Tensor) -> tf.Tensor:
    return decompositions.fold(BACKEND_OPS, params.resolve_symbolic(), _promote_dtype(patches))


def resample(params: DeferredParams, x: tf.Tensor) -> tf.Tensor:
    resolved = params.resolve_symbolic()
    if resolved.mode == "repeat":
        y = tf.cast(x, tf.int32) if x.dtype == tf.uint16 else x  # tf.repeat lacks uint16
        for i, factor in enumerate(resolved.scales):
            y = tf.repeat(y, int(factor), i + 1)
        return y
    is_bilinear = (
        resolved.mode == "linear" and len(resolved.axes) == 2 and not resolved.align_corners
    )
    if is_bilinear and x.dtype == tf.float32:
        return tf.image.resize(x, [axis.count for axis in resolved.axes])
    return _interpolate_axes(resolved, x)


def resample_transpose(params: DeferredParams, y: tf.Tensor) -> tf.Tensor:
    resolved = params.resolve_symbolic()
    shape = _get_src_shape(resolved, y)
    if resolved.mode == "repeat":
        return _apply_transpose(lambda x: resample(params, x), shape, y)
    # XLA computes an incorrect gradient for the native bilinear op.
    return _apply_transpose(lambda x: _interpolate_axes(resolved, x), shape, y)


def _interpolate_axes(params: Any, x: tf.Tensor) -> tf.Tensor:
    is_linear = params.mode == "linear"
    coordinate_dtype = tf.float64 if is_linear and x.dtype == tf.float64 else tf.float32
    for i, axis in enumerate(params.axes):
        size, count, positions = [tf.cast(n, coordinate_dtype) for n in (*axis, arange(axis.count))]
        if params.align_corners:
            coordinates = positions * ((size - 1) / tf.maximum(count - 1, 1))
        else:
            coordinates = tf.maximum((positions + 0.5) * (size / count) - 0.5 * is_linear, 0)
        lower_index = tf.minimum(as_int64(coordinates), as_int64(axis.size) - 1)
        y = tf.gather(x, lower_index, axis=i + 1)
        if is_linear:
            upper = tf.gather(x, tf.minimum(lower_index + 1, as_int64(axis.size) - 1), axis=i + 1)
            fraction = tf.reshape(
                coordinates - tf.cast(lower_index, coordinate_dtype),
                [-1, *[1] * (len(params.axes) - i)],
            )
            y = y * (1 - fraction) + upper * fraction
        x = y
    return x


def _get_dtypes(operands: Sequence[Any]) -> list[Any]:
    return [None if x is None else get_numpy_dtype(x) for x in operands]


def _has_native_geometry(params: DeferredParams) -> bool:
    return bool(params.native_padding) and all(axis.dilation == 1 for axis in params.static.axes)


def _apply_transpose(linear: Callable[..., tf.Tensor], shape: Shape, y: tf.Tensor) -> tf.Tensor:
    """Apply to ``y`` the transpose of ``linear``, a linear function of a tensor of ``shape``."""
    zeros = tf.zeros(shape, y.dtype)
    if not tf.executing_eagerly():  # recording may be paused
        return tf.convert_to_tensor(tf.gradients(linear(zeros), zeros, y)[0])
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(zeros)
        forward = linear(zeros)
    return tf.convert_to_tensor(tape.gradient(forward, zeros, y))


def _convolve_depthwise(
    x: tf.Tensor, filters: tf.Tensor, groups: int, stride: int, padding: str, dilations: list[int]
) -> tf.Tensor:
    """The native op is 2-D only, so 1-D runs as a single row and 3-D as a batch of planes."""
    if len(dilations) == 1:
        y = _convolve_depthwise(x[:, None], filters[None], groups, stride, padding, [1, *dilations])
        return tf.squeeze(y, 1)
    *window, _, channels = get_dims(filters)
    if len(dilations) == 3:
        (batch, depth, *plane), partial_sums = get_dims(x), []
        count = (depth - (window[0] - 1) * dilations[0] - 1) // stride + 1
        for tap in range(window[0]):
            planes = tf.gather(x, tap * dilations[0] + tf.range(count) * stride, axis=1)
            planes = tf.reshape(planes, [batch * count, *plane])
            partial_sums.append(
                _convolve_depthwise(planes, filters[tap], groups, stride, padding, dilations[1:])
            )
        return tf.reshape(tf.add_n(partial_sums), [batch, count, *get_dims(partial_sums[0])[1:]])
    filters = tf.reshape(filters, [*window, groups, channels // groups])
    return tf.nn.depthwise_conv2d(x, filters, [1, stride, stride, 1], padding, dilations=dilations)


def _pad_input(x: tf.Tensor, params: DeferredParams, border: str) -> tf.Tensor:
    if None in (window := [axis.window for axis in params.static.axes]):
        raise ValueError(
            "filters must have known sizes for this convolution under XLA, in a SavedModel "
            f"or on a GPU, but its window is {window}"
        )
    axes = params.resolve_symbolic().axes
    if border == "zeros":
        return tf.pad(x, [(0, 0), *[(axis.before, axis.after) for axis in axes], (0, 0)])
    return decompositions.pad(BACKEND_OPS, x, axes, border)


def _try_native_pool(
    params: DeferredParams,
    x: tf.Tensor,
    pool: Callable[..., tf.Tensor],
    reduce: Callable[..., tf.Tensor],
) -> tf.Tensor | None:
    """Pool floats with the native op, or return ``None`` if none supports ``params``."""
    axes = params.static.axes
    if all(isinstance(axis, Bins) and axis.count == 1 for axis in axes):
        return reduce(x, list(range(1, len(axes) + 1)), keepdims=True)
    if (
        params.static.border
        or not _has_native_geometry(params)
        or (len(axes) == 3 and x.dtype != tf.float32)
    ):
        return None
    window, strides = [axis.window for axis in axes], [axis.stride for axis in axes]
    return pool(x, window, strides, params.native_padding, resolve_data_format(len(axes), None))


def _promote_dtype(x: tf.Tensor) -> tf.Tensor:
    """Cast ``x`` to a dtype that every device can add, compare and sort."""
    return tf.cast(x, tf.float32 if x.dtype.is_floating else tf.int32) if x.dtype.size < 4 else x


def _scatter_to_src(
    params: Any, y: tf.Tensor, indices: tf.Tensor, scatter_fn: Callable[..., Any]
) -> tf.Tensor:
    """Scatter ``y`` to the src shape with ``scatter_fn(values, flat_targets, count)``."""
    src_shape, indices = (
        _get_src_shape(params, y),
        decompositions.flatten(BACKEND_OPS, as_int64(indices)),
    )
    # Position 0 is a sentinel that receives the windows with index -1 (no valid element).
    shape = [as_int64(n) for n in (src_shape[0], math.prod(src_shape[1:-1]) + 1, src_shape[-1])]
    positions = arange(shape[0])[:, None, None] * shape[1] + indices + 1
    targets = tf.where(indices < -1, as_int64(-1), positions * shape[2] + arange(shape[2]))
    x = scatter_fn(tf.reshape(y, [-1]), tf.reshape(targets, [-1]), math.prod(shape))
    return tf.reshape(tf.reshape(x, shape)[:, 1:], src_shape)


def _get_src_shape(params: Any, y: tf.Tensor, channels: Any = None) -> Shape:
    """Return the src shape for the dst tensor ``y``. ``channels`` defaults to that of ``y``."""
    batch, *_, dst_channels = get_dims(y)
    return (
        batch,
        *[axis.size for axis in params.axes],
        dst_channels if channels is None else channels,
    )
