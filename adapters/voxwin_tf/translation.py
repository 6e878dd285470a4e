"""Translation of fusable Keras layers to operations of a ``graph.Network``."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from voxwin import graph, ops, shapes
from voxwin.graph import Value
from voxwin.runtime.memory import Array
from voxwin_tf import activations, layers, private
from voxwin_tf.layer_graph import Call, Cast, TensorRef, is_plain_inference

View = Callable[[Array], Array]

# Maps a layer's class name, without its rank, to the name of a `Translation` method.
_CONV_CONVERTERS = {
    "Conv": "add_conv",
    "ConvTranspose": "add_conv_transpose",
    "DepthwiseConv": "add_depthwise_conv",
    "SeparableConv": "add_separable_conv",
}
_LAYER_CONVERTERS = _CONV_CONVERTERS | {
    "Dense": "add_dense",
    "BatchNormalization": "add_batch_norm",
    "GroupNormalization": "add_group_norm",
    "MaxPooling": "add_pool",
    "AveragePooling": "add_pool",
    "GlobalMaxPooling": "add_global_pool",
    "GlobalAveragePooling": "add_global_pool",
    "UpSampling": "add_upsample",
    "ZeroPadding": "add_pad",
    "PReLU": "add_prelu",
    "Concatenate": "add_concatenate",
    **dict.fromkeys(["Add", "Subtract", "Multiply"], "add_arithmetic"),
    **dict.fromkeys(["Identity", "Dropout", "SpatialDropout"], "add_identity"),
    **dict.fromkeys(["GaussianNoise", "GaussianDropout", "AlphaDropout"], "add_identity"),
}
# Maps the operations that Python operators and `keras.ops` add to a model.
_OPERATION_CONVERTERS = {
    "Concatenate": "add_concatenate",
    **dict.fromkeys(["Add", "Subtract", "Multiply", "Divide", "TrueDivide"], "add_arithmetic"),
}
_FLOAT_DTYPES = {"float16", "bfloat16", "float32", "float64"}


def get_converter_name(operation: Any) -> str | None:
    """Return the ``Translation`` method name for a native or converted layer, not a subclass.

    A subclass may override the computation.
    """
    cls = type(operation)
    if isinstance(operation, Cast):
        return "add_identity"
    if activations.match_activation(operation):
        return "add_activation"
    if any(getattr(module, cls.__name__, None) is cls for module in (keras.layers, layers)):
        return _LAYER_CONVERTERS.get(_strip_rank(cls.__name__))
    return _OPERATION_CONVERTERS.get(cls.__name__) if private.is_keras_op(operation) else None


def is_convolution(operation: Any) -> bool:
    return get_converter_name(operation) in _CONV_CONVERTERS.values()


def is_training_dependent(operation: Any) -> bool:
    """Whether ``operation`` may behave differently with ``training=True``."""
    return isinstance(operation, keras.Layer) and get_converter_name(operation) in (
        None,
        "add_batch_norm",
        "add_identity",
    )


def has_builtin_activation(operation: Any) -> bool:
    """Whether ``operation`` is a fusable layer with a built-in activation."""
    is_conv_or_dense = is_convolution(operation) or get_converter_name(operation) == "add_dense"
    if not is_conv_or_dense or _describe_customization(operation):
        return False
    return operation.activation not in (None, keras.activations.linear)


def get_fallback_reason(call: Call, channels_last: bool) -> str | None:
    """Return the reason why ``call`` cannot join a network in this layout, or ``None``."""
    layer, converter = call.operation, get_converter_name(call.operation)
    if converter is None:
        return "the planner does not support it"
    if not is_plain_inference(call):
        return "it has a mask, an activity regularizer or training=True"
    if reason := _describe_customization(layer) or layers.get_fallback_reason(layer):
        return reason
    refs = [*call.inputs, *call.outputs]
    rank = len(call.outputs[0].shape)
    if not 3 <= rank <= 5 or any(len(ref.shape) != rank for ref in refs):
        return "its data does not have 1 to 3 spatial axes"
    dtypes = {ref.dtype for ref in refs} | {weight.dtype for weight in get_weights(layer)}
    if not dtypes <= _FLOAT_DTYPES or ("float64" in dtypes and len(dtypes) > 1):
        return f"its dtypes are {', '.join(sorted(dtypes))}"
    if not all(isinstance(x, TensorRef | int | float) for x in keras.tree.flatten(call.args)):
        return "an operand is a constant array"
    channel_axis = rank - 1 if channels_last else 1
    if _get_channel_axis(layer, converter, rank) not in (None, channel_axis):
        return "its channel axis differs from that of the convolutions"
    if converter == "add_prelu" and {
        n for i, n in enumerate(layer.alpha.shape, 1) if i != channel_axis
    } != {1}:
        return "its slope varies over the spatial axes"
    return None


def get_weights(operation: Any) -> list[Any]:
    return operation.weights if isinstance(operation, keras.Layer) else []


def _strip_rank(name: str) -> str:
    return name.replace("1D", "").replace("2D", "").replace("3D", "")


def _describe_customization(layer: Any) -> str | None:
    if not isinstance(layer, keras.Layer):
        return None
    if getattr(layer, "lora_enabled", False) or layer.quantization_mode:
        return "its weights are quantized or have a low-rank update"
    if isinstance(layer, layers.Pooling) and layer.extensions():
        return "it has options that Keras lacks"
    if {"call", "convolution_op"} & vars(layer).keys():
        return "its call or convolution_op was replaced on the instance"
    return None


def _get_channel_axis(layer: Any, converter: str, rank: int) -> int | None:
    """Return the channel axis of ``layer``, or ``None`` if it treats all axes alike."""
    if converter in ("add_batch_norm", "add_group_norm", "add_concatenate"):
        return -1 if layer.axis is None else layer.axis % rank
    if converter in ("add_activation", "add_arithmetic", "add_identity", "add_prelu"):
        return None
    return 1 if getattr(layer, "data_format", None) == "channels_first" else rank - 1


class Translation:
    """The ``network`` for ``calls``. Its inputs are the data, then views of ``weights``."""

    def __init__(
        self, inputs: dict[TensorRef, Array], calls: Sequence[Call], channels_last: bool
    ) -> None:
        self.network, self._channels_last = graph.Network(), channels_last
        self.weights: list[tuple[Any, View]] = []
        self.values = {ref: self.network.add_input(x.shape, x.dtype) for ref, x in inputs.items()}
        for call in calls:
            layer, self._name = call.operation, call.name
            operands = [self.values.get(x, x) for x in keras.tree.flatten(call.args)]
            if isinstance(layer, keras.Layer) and layer.autocast:
                operands = [self.network.cast(x, layer.compute_dtype) for x in operands]
            y = getattr(self, str(get_converter_name(layer)))(layer, *operands)
            dtype = (
                layer.dtype if isinstance(layer, Cast) else getattr(layer, "compute_dtype", None)
            )
            self.values[call.outputs[0]] = self.network.cast(y, dtype) if dtype else y

    def add_conv(self, layer: Any, x: Value) -> Value:
        weight = self._add_weight(layer.kernel, _transpose_filters)
        return self._add_spatial_conv(layer, x, weight, self._add_weight(layer.bias), layer.groups)

    def add_depthwise_conv(self, layer: Any, x: Value) -> Value:
        weight = self._add_weight(layer.kernel, _transpose_depthwise_filters)
        return self._add_spatial_conv(
            layer, x, weight, self._add_weight(layer.bias), layer.kernel.shape[-2]
        )

    def add_separable_conv(self, layer: Any, x: Value) -> Value:
        weight = self._add_weight(layer.depthwise_kernel, _transpose_depthwise_filters)
        x = self._add_spatial_conv(layer, x, weight, None, layer.depthwise_kernel.shape[-2])
        return self._add_pointwise_conv(
            layer, x, self._add_weight(layer.pointwise_kernel, _transpose_filters)
        )

    def add_dense(self, layer: Any, x: Value) -> Value:
        window = (..., *[None] * (len(x.shape) - 2))
        return self._add_pointwise_conv(
            layer, x, self._add_weight(layer.kernel, lambda w: w.T[window])
        )

    def add_conv_transpose(self, layer: Any, y: Value) -> Value:
        input_shape = shapes.join_shape(y.shape[0], y.shape[1], y.shape[2:], self._channels_last)
        sizes = shapes.split_shape(layer.compute_output_shape(input_shape), self._channels_last)[2]
        geometry = layer.kernel_size, layer.strides, layer.padding, layer.dilation_rate
        channels = layer.filters, layer.kernel.shape[-1]
        params = ops.Convolution(
            shapes.resolve_axes(sizes, *geometry), *channels, method=_get_conv_method(layer)
        )
        weights = self._add_weight(layer.kernel, _transpose_filters), self._add_weight(layer.bias)
        return self._add_op("conv_input", params, y, *weights)

    def add_batch_norm(self, layer: Any, x: Value) -> Value:
        weights = layer.gamma, layer.beta, layer.moving_mean, layer.moving_variance
        params = ops.Normalization.from_shape(x.shape, None, True, layer.epsilon)
        return self._add_op("norm_given", params, x, *map(self._add_weight, weights))

    def add_group_norm(self, layer: Any, x: Value) -> Value:
        params = ops.Normalization.from_shape(x.shape, layer.groups, False, layer.epsilon)
        return self._add_op(
            "norm", params, x, self._add_weight(layer.gamma), self._add_weight(layer.beta)
        )

    def add_pool(self, layer: Any, x: Value) -> Value:
        axes = shapes.resolve_axes(x.shape[2:], layer.pool_size, layer.strides, layer.padding)
        return self._add_reduction(layer.pool_mode == "max", axes, x)

    def add_global_pool(self, layer: Any, x: Value) -> Value:
        return self._add_reduction(
            "Max" in type(layer).__name__, shapes.resolve_axes(x.shape[2:], x.shape[2:]), x
        )

    def add_upsample(self, layer: Any, x: Value) -> Value:
        factors = shapes.check_per_axis("size", layer.size, len(x.shape) - 2)
        is_linear = getattr(layer, "interpolation", None) == "bilinear"
        return self._add_op(
            "resample", ops.Resampling.from_factors(x.shape[2:], factors, is_linear), x
        )

    def add_pad(self, layer: Any, x: Value) -> Value:
        widths = [layer.padding] if len(x.shape) == 3 else layer.padding
        return self.network.pad(x, widths, name=self._name)

    def add_activation(self, function: Any, x: Value) -> Value:
        activation: Any = activations.match_activation(function)
        return self.network.activate(x, activation.name, activation.slope, self._name)

    def add_prelu(self, layer: Any, x: Value) -> Value:
        slope = self._add_weight(layer.alpha, lambda alpha: alpha.reshape(-1))
        return self.network.activate(x, "leaky_relu", slope, self._name)

    def add_concatenate(self, layer: Any, *parts: Value) -> Value:
        return self.network.concatenate(parts, self._name)

    def add_arithmetic(self, layer: Any, *operands: Any) -> Value:
        kind = type(layer).__name__.lower().removeprefix("true")
        return functools.reduce(lambda a, b: self.network.combine(kind, a, b, self._name), operands)

    def add_identity(self, layer: Any, x: Value) -> Value:
        return x

    def _add_spatial_conv(
        self, layer: Any, x: Value, weight: Value, bias: Any, groups: int
    ) -> Value:
        geometry = x.shape, weight.shape, layer.strides, layer.padding
        info = shapes.conv_info(*geometry, dilation=layer.dilation_rate, groups=groups)
        return self._add_op(
            "conv",
            ops.Convolution.from_geometry(info, method=_get_conv_method(layer)),
            x,
            weight,
            bias,
        )

    def _add_pointwise_conv(self, layer: Any, x: Value, weight: Value) -> Value:
        params = ops.Convolution.from_geometry(shapes.conv_info(x.shape, weight.shape))
        return self._add_op("conv", params, x, weight, self._add_weight(layer.bias))

    def _add_reduction(self, is_max: bool, axes: Any, x: Value) -> Value:
        op_name, params_class = ("select", ops.Selection) if is_max else ("average", ops.Averaging)
        return self._add_op(op_name, params_class(axes), x)

    def _add_op(self, op_name: str, params: Any, *operands: Value | None) -> Value:
        return self.network.apply(op_name, params, *operands, name=self._name)

    def _add_weight(self, variable: Any, view: View = lambda array: array) -> Any:
        if variable is None:
            return None
        self.weights.append((variable, view))
        metadata = view(ops.make_meta_array(tuple(variable.shape), np.dtype(variable.dtype)))
        return self.network.add_input(metadata.shape, metadata.dtype, variable.name)


def _transpose_filters(kernel: Array) -> Array:
    return kernel.transpose(-1, -2, *range(kernel.ndim - 2))


def _transpose_depthwise_filters(kernel: Array) -> Array:
    return _transpose_filters(kernel.reshape(*kernel.shape[:-2], 1, -1))


def _get_conv_method(layer: Any) -> str:
    return getattr(layer, "method", "auto")
