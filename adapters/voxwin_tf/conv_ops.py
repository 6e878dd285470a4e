"""Convolution and bias, with the names and arguments of ``tf.nn``.

The other forms take the keyword-only options of :func:`convolution`.
"""

import math
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from voxwin import shapes
from voxwin.ops import TABLE, Convolution
from voxwin.shapes import Shape
from voxwin_tf import activations, arguments, dispatch, lowering, private
from voxwin_tf.arguments import (
    DataLayout,
    TensorLike,
    as_tensor,
    disable_autograph,
    ensure_rank,
    resolve_data_format,
)
from voxwin_tf.deferred import DeferredParams, get_dims, get_relaxed_dims


@disable_autograph
def convolution(
    input: TensorLike,
    filters: TensorLike,
    strides: Any = None,
    padding: Any = "VALID",
    data_format: str | None = None,
    dilations: Any = None,
    name: str | None = None,
    *,
    bias: TensorLike = None,
    border: str = "zeros",
    method: str = "auto",
    activation: Any = None,
) -> tf.Tensor:
    """Cross-correlate ``input`` with ``filters`` of shape ``(*window, in / groups, out)``.

    ``bias`` and a common Keras ``activation`` are fused into the kernel. ``border`` selects the
    padding values, and ``method="direct"`` disables the fast algorithms.
    """
    with tf.name_scope(name or "convolution"):
        x, filters, bias, layout = _prepare_operands(input, filters, bias, data_format)
        batch_shape = None
        if (x.shape.rank or 0) > layout.rank + 2:
            shape, batch_rank = get_dims(x), x.shape.rank - layout.rank - 1
            batch_shape = shape[:batch_rank]
            x = tf.reshape(x, [math.prod(shape[:batch_rank]), *shape[batch_rank:]])
        x = ensure_rank("input", x, layout.rank + 2)
        params = _make_params(
            get_relaxed_dims(x), filters, layout, strides, padding, dilations, border, method
        )
        y, activate = _apply_conv(params, "conv", activation, x, filters, bias)
        return activate(
            y if batch_shape is None else tf.reshape(y, [*batch_shape, *get_dims(y)[1:]])
        )


@disable_autograph
def conv_transpose(
    input: TensorLike,
    filters: TensorLike,
    output_shape: Any,
    strides: Any,
    padding: Any = "SAME",
    data_format: str | None = None,
    dilations: Any = None,
    name: str | None = None,
    *,
    bias: TensorLike = None,
    border: str = "zeros",
    method: str = "auto",
    activation: Any = None,
) -> tf.Tensor:
    """The transpose of :func:`convolution`; ``filters`` is ``(*window, out / groups, in)``."""
    with tf.name_scope(name or "conv_transpose"):
        y, filters, bias, layout = _prepare_operands(input, filters, bias, data_format)
        y = ensure_rank("input", y, layout.rank + 2)
        batch, *example_shape = arguments.parse_sizes(
            "output_shape", output_shape, layout.rank + 2, minimum=-1
        )
        if isinstance(batch, int) and batch >= 0 and y.shape[0] != batch:
            if y.shape[0] is not None:
                raise ValueError(f"output_shape has batch size {batch}, but input has {y.shape[0]}")
            y = tf.ensure_shape(y, [batch, *y.shape[1:]])
        shape = (None, *example_shape)
        params = _make_params(shape, filters, layout, strides, padding, dilations, border, method)
        x, activate = _apply_conv(params, "conv_input", activation, y, filters, bias)
        return activate(x)


@disable_autograph
def depthwise_conv(
    input: TensorLike,
    filter: TensorLike,
    strides: Any,
    padding: Any,
    data_format: str | None = None,
    dilations: Any = None,
    name: str | None = None,
    **options: Any,
) -> tf.Tensor:
    """Convolve each channel separately; ``filter`` is ``(*window, channels, multiplier)``."""
    x, filter, _, layout = _prepare_operands(input, filter, None, data_format)
    x = ensure_rank("input", x, layout.rank + 2)
    channels, expected = shapes.split_shape(x.shape, layout.channels_last)[1], filter.shape[-2]
    if None not in (channels, expected) and channels != expected:
        raise ValueError(
            f"input has {channels} channels, but filter {filter.shape} expects {expected}"
        )
    if channels is None:
        x = tf.ensure_shape(
            x, shapes.join_shape(None, expected, [None] * layout.rank, layout.channels_last)
        )
    *window, channels, multiplier = get_dims(filter)
    grouped = tf.reshape(filter, [*window, 1, channels * multiplier])
    name = name or "depthwise"
    return convolution(x, grouped, strides, padding, data_format, dilations, name, **options)


@disable_autograph
def separable_conv(
    input: TensorLike,
    depthwise_filter: TensorLike,
    pointwise_filter: TensorLike,
    strides: Any,
    padding: Any,
    data_format: str | None = None,
    dilations: Any = None,
    name: str | None = None,
    *,
    bias: TensorLike = None,
    border: str = "zeros",
    method: str = "auto",
    activation: Any = None,
) -> tf.Tensor:
    """:func:`depthwise_conv`, followed by a pointwise convolution."""
    with tf.name_scope(name or "separable_conv"):
        pointwise = as_tensor("pointwise_filter", pointwise_filter, getattr(input, "dtype", None))
        if pointwise.shape.rank and set(pointwise.shape[:-2]) - {1, None}:
            raise ValueError(f"pointwise_filter must have a window of 1, got {pointwise.shape}")
        options = {"border": border, "method": method}
        x = depthwise_conv(
            input, depthwise_filter, strides, padding, data_format, dilations, **options
        )
        epilogue = {"bias": bias, "activation": activation}
        return convolution(x, pointwise, data_format=data_format, method=method, **epilogue)


@disable_autograph
def conv1d(
    input: TensorLike,
    filters: TensorLike,
    stride: Any,
    padding: Any,
    data_format: str | None = "NWC",
    dilations: Any = None,
    name: str | None = None,
    **options: Any,
) -> tf.Tensor:
    """:func:`convolution` in 1-D."""
    data_format = resolve_data_format(
        1, {"NHWC": "NWC", "NCHW": "NCW"}.get(data_format or "", data_format)
    )
    return convolution(input, filters, stride, padding, data_format, dilations, name, **options)


conv2d = arguments.specialize_rank(convolution, 2, "conv2d")
conv3d = arguments.specialize_rank(convolution, 3, "conv3d")
conv1d_transpose = arguments.specialize_rank(conv_transpose, 1, "conv1d_transpose")
conv2d_transpose = arguments.specialize_rank(conv_transpose, 2, "conv2d_transpose")
conv3d_transpose = arguments.specialize_rank(conv_transpose, 3, "conv3d_transpose")
depthwise_conv1d = arguments.specialize_rank(depthwise_conv, 1, "depthwise_conv1d")
depthwise_conv2d = arguments.specialize_rank(depthwise_conv, 2, "depthwise_conv2d")
depthwise_conv3d = arguments.specialize_rank(depthwise_conv, 3, "depthwise_conv3d")
separable_conv2d = arguments.specialize_rank(separable_conv, 2, "separable_conv2d")


@disable_autograph
def bias_add(
    value: TensorLike, bias: TensorLike, data_format: str | None = None, name: str | None = None
) -> tf.Tensor:
    """Add a 1-D ``bias`` along the channel axis, or broadcast one that has the value's rank."""
    with tf.name_scope(name or "bias_add"):
        x = as_tensor("value", value)
        bias = _as_matching_tensor("bias", bias, x)
        channels_last = data_format is None or not data_format.startswith("NC")
        if channels_last and data_format and not (data_format[0] == "N" and data_format[-1] == "C"):
            raise ValueError(f"data_format must be 'N...C' or 'NC...', got {data_format!r}")
        if bias.shape.rank is None or x.shape.rank is None or x.shape.rank > 5:
            return tf.nn.bias_add(x, bias, data_format)
        shapes.get_bias_shape(tuple(x.shape), tuple(bias.shape), channels_last)
        return x + tf.reshape(
            bias, shapes.get_bias_shape(get_dims(x), get_dims(bias), channels_last)
        )


def _apply_conv(
    params: DeferredParams, name: str, activation: Any, *operands: Any
) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    """Return the result of the op ``name``, and the activation that remains to be applied."""
    activation = activation if callable(activation) else keras.activations.get(activation)
    if not operands[0].dtype.is_floating:
        return lowering.lower_op(TABLE[name], params, operands)[0], activation
    matched = activations.match_activation(activation)
    # Keras losses recover the logits of a native sigmoid, for numerical stability.
    can_fuse = (
        matched and matched.name not in ("identity", "sigmoid") and params.static.border == "zeros"
    )
    if (
        matched and can_fuse and not matched.has_gradient_from_output
    ):  # backward would redo the conv
        can_fuse = not any(x is not None and private.is_watched(x) for x in operands)
    if matched and can_fuse:
        op = activations.get_activated_op(name, matched)
        return dispatch.apply_op(params, op, *operands), keras.activations.linear
    return dispatch.apply_op(params, name, *operands), activation


def _as_matching_tensor(name: str, value: TensorLike, x: tf.Tensor) -> tf.Tensor:
    value = as_tensor(name, value, x.dtype)
    if value.dtype != x.dtype:
        raise TypeError(f"{name} is {value.dtype.name}, but input is {x.dtype.name}")
    return value


def _prepare_operands(
    x: TensorLike, filters: TensorLike, bias: TensorLike, data_format: str | None
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor | None, DataLayout]:
    x = as_tensor("input", x, filters.dtype if tf.is_tensor(filters) else None)
    filters = _as_matching_tensor("filters", filters, x)
    layout = DataLayout.from_format(data_format, filters if filters.shape.rank in (3, 4, 5) else x)
    # The native op accepts int32 below 3-D, with a wraparound that no float kernel reproduces.
    if x.dtype != tf.int32 or layout.rank == 3:
        arguments.check_float("input", x)
    if bias is not None:
        bias = ensure_rank("bias", _as_matching_tensor("bias", bias, x), 1)
    return x, ensure_rank("filters", filters, layout.rank + 2), bias, layout


def _make_params(
    shape: Shape,
    filters: tf.Tensor,
    layout: DataLayout,
    strides: Any,
    padding: Any,
    dilations: Any,
    border: str,
    method: str,
) -> DeferredParams:
    strides = layout.parse_per_axis("strides", strides)
    dilations = layout.parse_per_axis("dilations", dilations)
    padding, channels_last = layout.parse_padding(padding), layout.channels_last

    def build_params(shape: Shape, filters_shape: Shape) -> Convolution:
        info = shapes.filters_info(shape, filters_shape, strides, padding, dilations, channels_last)
        return Convolution.from_geometry(info, border=border, method=method, window_first=True)

    native_padding = arguments.get_native_padding(padding) if border == "zeros" else None
    return DeferredParams(build_params, shape, get_dims(filters), native_padding=native_padding)
