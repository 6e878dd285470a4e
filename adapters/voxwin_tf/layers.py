"""Keras layers that run on voxwin's kernels.

A layer with a native counterpart subclasses it and has its name, arguments, weights and config.
Saved models refer to each class as ``voxwin>Name``, so class names must not change.
"""

from collections.abc import Callable
from typing import Any, Self

import keras
import tensorflow as tf

from voxwin import shapes
from voxwin.arguments import check_unmasked
from voxwin.ops import METHODS
from voxwin_tf import arguments, conv_ops, norm_ops, patch_ops, placement, pool_ops, resize_ops
from voxwin_tf.arguments import DataLayout, disable_autograph
from voxwin_tf.deferred import get_dims
from voxwin_tf.private import BaseDepthwiseConv, BasePooling

_register_layer = keras.saving.register_keras_serializable("voxwin")


def _get_data_format(layer: keras.Layer, inputs: tf.Tensor) -> str:
    return DataLayout(len(inputs.shape) - 2, layer.data_format == "channels_last").data_format


class OnKernels(keras.Layer):
    """Base of all voxwin layers. It rejects inputs that Keras would silently mishandle."""

    converted = False  # set by `convert`; enables fallback to the native op where it is faster

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        arguments.check_backend()
        return super().__new__(cls, *args, **kwargs)

    @disable_autograph
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            arguments.check_not_keras_2(value)
            check_unmasked("inputs", value)
        with placement.set_preference(placement.FASTER if self.converted else placement.KERNELS):
            return super().__call__(*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | ({"converted": True} if self.converted else {})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        layer = super().from_config({k: v for k, v in config.items() if k != "converted"})
        if config.get("converted"):
            layer.converted = True
        return layer


class Convolving(OnKernels):
    """Base of the convolution layers. ``method="direct"`` disables the fast algorithms."""

    method = "auto"

    def __init__(self, *args: Any, method: str = "auto", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.method = shapes.check_choice("method", method, METHODS)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | ({} if self.method == "auto" else {"method": self.method})

    def _convolve(
        self, function: Callable[..., Any], inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        geometry = self.strides, self.padding, _get_data_format(self, inputs), self.dilation_rate
        return function(inputs, *args, *geometry, method=self.method, **kwargs)

    def _convolve_with_epilogue(
        self, function: Callable[..., Any], inputs: Any, *args: Any
    ) -> tf.Tensor:
        bias = self.bias if self.use_bias else None
        return self._convolve(function, inputs, *args, bias=bias, activation=self.activation)


class _Conv(Convolving):
    def convolution_op(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return self._convolve(conv_ops.convolution, inputs, kernel)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        if getattr(self.convolution_op, "__func__", None) is not _Conv.convolution_op:
            return super().call(inputs)  # Keras calls the override, then adds the bias
        return self._convolve_with_epilogue(conv_ops.convolution, inputs, self.kernel)


class _ConvTranspose(Convolving):
    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        shape = self.compute_output_shape(get_dims(inputs))
        return self._convolve_with_epilogue(conv_ops.conv_transpose, inputs, self.kernel, shape)


class _DepthwiseConv(Convolving):
    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return self._convolve_with_epilogue(conv_ops.depthwise_conv, inputs, self.kernel)


class _SeparableConv(Convolving):
    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        kernels = self.depthwise_kernel, self.pointwise_kernel
        return self._convolve_with_epilogue(conv_ops.separable_conv, inputs, *kernels)


class Pooling(OnKernels):
    """Base of the sliding-window pools, which also take ``border`` and ``skip_nan``."""

    border: str | None = None
    skip_nan = False

    def __init__(
        self, *args: Any, border: str | None = None, skip_nan: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        if border is not None:
            self.border = shapes.check_choice("border", border, shapes.BORDERS)
        if skip_nan:
            self.skip_nan = True

    def extensions(self) -> dict[str, Any]:
        """Return the non-default arguments that the native layer lacks."""
        options = {"border": self.border, "skip_nan": self.skip_nan}
        return {name: value for name, value in options.items() if value}

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self.extensions()

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        kind = "AVG" if self.pool_mode == "average" else self.pool_mode.upper()
        geometry = self.strides, self.padding, _get_data_format(self, inputs)
        return pool_ops.pool(inputs, self.pool_size, kind, *geometry, **self.extensions())


class _ExtraPooling(Pooling, BasePooling):
    """A pooling type that Keras lacks, with the arguments of Keras's max pooling."""

    _kind: tuple[int, str]

    def __init__(
        self,
        pool_size: Any = 2,
        strides: Any = None,
        padding: str = "valid",
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(pool_size, strides, *self._kind, padding, data_format, **kwargs)


class _AdaptiveMaxPooling(OnKernels):
    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return pool_ops.adaptive_max_pool(inputs, self.output_size, _get_data_format(self, inputs))


class _AdaptiveAveragePooling(OnKernels):
    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return pool_ops.adaptive_avg_pool(inputs, self.output_size, _get_data_format(self, inputs))


class _GlobalMaxPooling(OnKernels):
    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return pool_ops.global_max_pool(inputs, _get_data_format(self, inputs), self.keepdims)


class _GlobalAveragePooling(OnKernels):
    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        if not inputs.dtype.is_floating:
            return super().call(inputs)
        return pool_ops.global_avg_pool(inputs, _get_data_format(self, inputs), self.keepdims)


class _UpSampling(OnKernels):
    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        if get_fallback_reason(self) or not inputs.dtype.is_floating or 0 in inputs.shape:
            return super().call(inputs)
        data_format = _get_data_format(self, inputs) if hasattr(self, "data_format") else None
        method = getattr(self, "interpolation", "nearest")
        return resize_ops.upsample(inputs, self.size, method, data_format)


class _Patches(OnKernels):
    """Base of the layers that take the arguments of a patch function."""

    def __init__(self, options: dict[str, Any], data_format: str | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        formats = ("channels_last", "channels_first")
        data_format = data_format or keras.config.image_data_format()
        self.data_format = shapes.check_choice("data_format", data_format, formats)
        # The closure hides the lists in `options` from Keras and TensorFlow attribute tracking.
        self._options = lambda: options

    def compute_output_shape(self, input_shape: shapes.Shape) -> shapes.Shape:
        traced = tf.function(disable_autograph(self.call)).get_concrete_function(
            tf.TensorSpec(input_shape)
        )
        return tuple(traced.output_shapes)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self._options() | {"data_format": self.data_format}


@_register_layer
class ExtractPatches(_Patches):
    """:func:`voxwin_tf.extract_patches` as a layer. The strides default to the sizes."""

    def __init__(
        self,
        sizes: Any,
        strides: Any = None,
        rates: Any = 1,
        padding: Any = "valid",
        data_format: str | None = None,
        border: str = "zeros",
        **kwargs: Any,
    ) -> None:
        strides = sizes if strides is None else strides
        options = dict(sizes=sizes, strides=strides, rates=rates, padding=padding, border=border)
        super().__init__(options, data_format, **kwargs)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        data_format = _get_data_format(self, inputs)
        return patch_ops.extract_patches(inputs, **self._options(), data_format=data_format)


@_register_layer
class Fold(_Patches):
    """:func:`voxwin_tf.fold` as a layer. The strides default to the sizes."""

    def __init__(
        self,
        output_size: tuple[int, ...],
        sizes: Any,
        strides: Any = None,
        rates: Any = 1,
        padding: Any = "valid",
        data_format: str | None = None,
        border: str = "zeros",
        reduce: str = "sum",
        weights: Any = None,
        **kwargs: Any,
    ) -> None:
        strides = sizes if strides is None else strides
        options = dict(sizes=sizes, strides=strides, rates=rates, padding=padding, border=border)
        options |= dict(output_size=output_size, reduce=reduce, weights=weights)
        super().__init__(options, data_format, **kwargs)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        size = self._options()["output_size"]
        rank = len(inputs.shape) - 2 if isinstance(size, int) else len(size)
        data_format = DataLayout(rank, self.data_format == "channels_last").data_format
        return patch_ops.fold(inputs, **self._options(), data_format=data_format)


@_register_layer
class DepthwiseConv3D(_DepthwiseConv, BaseDepthwiseConv):
    """Depthwise convolution of volumes, with the arguments of ``DepthwiseConv2D``."""

    def __init__(
        self,
        kernel_size: Any,
        strides: Any = 1,
        padding: str = "valid",
        depth_multiplier: int = 1,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(3, depth_multiplier, kernel_size, strides, padding, *args, **kwargs)


@_register_layer
class GlobalAveragePooling1D(_GlobalAveragePooling, keras.layers.GlobalAveragePooling1D):
    def call(self, inputs: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        if mask is not None:
            return keras.layers.GlobalAveragePooling1D.call(self, inputs, mask)
        return super().call(inputs)


@_register_layer
class BatchNormalization(OnKernels, keras.layers.BatchNormalization):
    def call(self, inputs: tf.Tensor, training: Any = None, mask: Any = None) -> tf.Tensor:
        if mask is not None or get_fallback_reason(self) or not inputs.dtype.is_floating:
            return super().call(inputs, training, mask)
        moving_variables = self.moving_mean, self.moving_variance
        is_training = training and self.trainable
        gamma, beta, *old_statistics = _cast_weights(
            inputs, self.gamma, self.beta, *moving_variables
        )
        mean, variance = (None, None) if is_training else old_statistics
        y, *new_statistics = norm_ops.batch_norm(
            inputs, gamma, beta, mean, variance, self.epsilon, self.axis
        )
        if is_training:
            for variable, old, new in zip(
                moving_variables, old_statistics, new_statistics, strict=True
            ):
                variable.assign(old * self.momentum + new * (1.0 - self.momentum))
        return tf.cast(y, self.compute_dtype)


@_register_layer
class GroupNormalization(OnKernels, keras.layers.GroupNormalization):
    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        if get_fallback_reason(self) or not inputs.dtype.is_floating:
            return super().call(inputs)
        gamma, beta = _cast_weights(inputs, self.gamma, self.beta)
        y = norm_ops.group_norm(inputs, self.groups, gamma, beta, self.epsilon, self.axis)
        return tf.cast(y, self.compute_dtype)


def get_fallback_reason(layer: keras.Layer) -> str | None:
    """Return the reason why a native or voxwin layer's options need the native code, if any."""
    if isinstance(layer, keras.layers.BatchNormalization):
        if layer.synchronized:
            return "its statistics are synchronized between replicas"
        if getattr(layer, "renorm", False):
            return "it uses batch renormalization"
    if isinstance(layer, keras.layers.GroupNormalization) and layer.input_spec:
        rank = layer.input_spec.ndim
        if rank < 2 or layer.axis % rank not in (1, rank - 1):
            return "its channels are on neither the second axis nor the last"
    if getattr(layer, "interpolation", "nearest") not in ("nearest", "bilinear"):
        return f"its interpolation is {layer.interpolation!r}"
    return None


def _cast_weights(inputs: tf.Tensor, *weights: Any) -> list[Any]:
    """Cast a norm's ``weights`` to the compute dtype of ``inputs``."""
    dtype = arguments.get_compute_dtype(inputs).name
    return [None if weight is None else keras.ops.cast(weight, dtype) for weight in weights]


def _define_layer(name: str, *bases: type, **attributes: Any) -> Any:
    return _register_layer(type(name, bases, {"__module__": __name__, **attributes}))


def _subclass_native(mixin: type, name: str, ranks: tuple[int, ...] = (1, 2, 3)) -> list[Any]:
    """Define a subclass of ``mixin`` and the native layer for each of ``ranks``."""
    names = [name.format(rank) for rank in ranks]
    return [
        _define_layer(class_name, mixin, getattr(keras.layers, class_name)) for class_name in names
    ]


def _define_extra_pools(kind: str) -> list[Any]:
    return [
        _define_layer(f"{kind.title()}Pooling{n}D", _ExtraPooling, _kind=(n, kind))
        for n in (1, 2, 3)
    ]


Conv1D, Conv2D, Conv3D = _subclass_native(_Conv, "Conv{}D")
Conv1DTranspose, Conv2DTranspose, Conv3DTranspose = _subclass_native(
    _ConvTranspose, "Conv{}DTranspose"
)
DepthwiseConv1D, DepthwiseConv2D = _subclass_native(_DepthwiseConv, "DepthwiseConv{}D", (1, 2))
SeparableConv1D, SeparableConv2D = _subclass_native(_SeparableConv, "SeparableConv{}D", (1, 2))
MaxPooling1D, MaxPooling2D, MaxPooling3D = _subclass_native(Pooling, "MaxPooling{}D")
AveragePooling1D, AveragePooling2D, AveragePooling3D = _subclass_native(
    Pooling, "AveragePooling{}D"
)
AdaptiveMaxPooling1D, AdaptiveMaxPooling2D, AdaptiveMaxPooling3D = _subclass_native(
    _AdaptiveMaxPooling, "AdaptiveMaxPooling{}D"
)
AdaptiveAveragePooling1D, AdaptiveAveragePooling2D, AdaptiveAveragePooling3D = _subclass_native(
    _AdaptiveAveragePooling, "AdaptiveAveragePooling{}D"
)
GlobalMaxPooling1D, GlobalMaxPooling2D, GlobalMaxPooling3D = _subclass_native(
    _GlobalMaxPooling, "GlobalMaxPooling{}D"
)
GlobalAveragePooling2D, GlobalAveragePooling3D = _subclass_native(
    _GlobalAveragePooling, "GlobalAveragePooling{}D", (2, 3)
)
UpSampling1D, UpSampling2D, UpSampling3D = _subclass_native(_UpSampling, "UpSampling{}D")
MinPooling1D, MinPooling2D, MinPooling3D = _define_extra_pools("min")
MedianPooling1D, MedianPooling2D, MedianPooling3D = _define_extra_pools("median")
ModePooling1D, ModePooling2D, ModePooling3D = _define_extra_pools("mode")
MaxPool1D, MaxPool2D, MaxPool3D = MaxPooling1D, MaxPooling2D, MaxPooling3D
AvgPool1D, AvgPool2D, AvgPool3D = AveragePooling1D, AveragePooling2D, AveragePooling3D
