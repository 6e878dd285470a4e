"""Conversion of TensorFlow's layout, stride and padding arguments for ``voxwin.shapes``."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
import tensorflow as tf

from voxwin import dtypes, shapes
from voxwin.arguments import as_array, check_unmasked
from voxwin.shapes import Padding, Shape
from voxwin_tf import private

type TensorLike = Any

_FORMATS = ("NWC", "NCW", "NHWC", "NCHW", "NDHWC", "NCDHW")


def disable_autograph[F: Callable[..., Any]](function: F) -> F:
    """Skip AutoGraph: no code here branches on a tensor, and converting it takes seconds."""
    return tf.autograph.experimental.do_not_convert(function)


def as_tensor(name: str, value: TensorLike, dtype_hint: tf.DType | None = None) -> tf.Tensor:
    if isinstance(value, tf.Tensor):
        return value
    check_not_keras_2(value)
    if hasattr(value, "__array__") and not tf.is_tensor(value):
        value = as_array(name, value)
        value = value if value.dtype.isnative else value.astype(value.dtype.newbyteorder())
    check_unmasked(name, value)
    return tf.convert_to_tensor(value, dtype_hint=dtype_hint)


def check_backend() -> None:
    """Reject other Keras backends, whose tensors would convert but lose their gradients."""
    import keras  # keras.config.set_backend replaces the module

    if (backend := keras.config.backend()) != "tensorflow":
        raise ValueError(
            f"voxwin_tf needs Keras's 'tensorflow' backend, not {backend!r}: "
            "set KERAS_BACKEND=tensorflow before importing Keras"
        )


def check_not_keras_2(value: Any) -> None:
    if any(base.__module__.startswith("tf_keras.") for base in type(value).__mro__):
        raise TypeError(
            f"voxwin_tf needs Keras 3, but this {type(value).__name__} is from tf_keras, which is "
            "Keras 2. Build the model with `import keras`, not with tf_keras, nor with tf.keras "
            "under TF_USE_LEGACY_KERAS."
        )


def check_model(model: Any) -> None:
    import keras

    check_not_keras_2(model)
    if not isinstance(model, keras.Layer):
        raise TypeError(f"model must be a Keras model or layer, got {type(model).__name__}")


def get_numpy_dtype(x: tf.Tensor) -> np.dtype[Any]:
    return np.dtype(x.dtype.as_numpy_dtype)


def get_compute_dtype(x: tf.Tensor) -> tf.DType:
    """Return the dtype in which sums of ``x`` are accumulated."""
    return tf.as_dtype(dtypes.get_float_dtypes("input", get_numpy_dtype(x)).compute_dtype)


def check_float(name: str, x: tf.Tensor) -> None:
    if not x.dtype.is_floating:
        raise TypeError(f"{name} must be a float tensor, got {x.dtype.name}")


def ensure_rank(name: str, x: tf.Tensor, rank: int) -> tf.Tensor:
    if x.shape.rank is None:
        return tf.ensure_shape(x, [None] * rank)
    if x.shape.rank != rank:
        raise ValueError(f"{name} must have rank {rank}, but has rank {x.shape.rank}: {x.shape}")
    return x


def parse_sizes(name: str, value: Any, length: int, minimum: int = 0) -> Shape:
    """Convert a tensor, or a sequence of ints and scalar tensors, to the form of ``get_dims``."""
    if tf.is_tensor(value):
        value = as_tensor(name, value)
        if not value.shape.is_compatible_with([length]):
            raise ValueError(f"{name} must have {length} entries, but has shape {value.shape}")
        if not tf.executing_eagerly() and value.dtype.is_integer:
            static_sizes = private.get_static_sizes(value).with_rank(length)
            value = [value[i] if size is None else size for i, size in enumerate(static_sizes)]
    if not hasattr(value, "__len__"):
        raise TypeError(f"{name} must be {length} sizes, got {value!r}")
    if len(value) != length:
        raise ValueError(f"{name} must have {length} entries, got {value}")
    return tuple([_parse_size(f"{name} on axis {i}", value[i], minimum) for i in range(length)])


def _parse_size(name: str, value: Any, minimum: int) -> Any:
    if tf.is_tensor(value):
        static_value = tf.get_static_value(as_tensor(name, value))
        if static_value is None and value.dtype.is_integer:
            return tf.cast(value, tf.int32)
        value = value.dtype if static_value is None else static_value.tolist()
    return shapes.check_integer(name, value, minimum)


class DataLayout(NamedTuple):
    """A parsed ``data_format``: the spatial rank and the position of the channel axis."""

    rank: int
    channels_last: bool

    @classmethod
    def from_format(cls, data_format: str | None, x: tf.Tensor) -> DataLayout:
        """Parse ``data_format``. The default is channels-last at the rank of ``x``, or NHWC."""
        if data_format is not None:
            shapes.check_choice("data_format", data_format, _FORMATS)
            return cls(len(data_format) - 2, data_format.endswith("C"))
        if x.shape.rank is None:
            return cls(2, True)
        return cls(len(shapes.split_shape(x.shape, True, "input")[2]), True)

    @property
    def data_format(self) -> str:
        return _FORMATS[2 * self.rank - 1 - self.channels_last]

    def parse_per_axis(self, name: str, value: Any) -> tuple[int, ...]:
        """Expand ``value`` of length 1, ``rank`` or ``rank + 2`` to one int per spatial axis."""
        if value is None:
            value = 1
        elif np.ndim(value) == 1 and len(value) == 1:
            value = value[0]
        elif np.ndim(value) == 1 and len(value) == self.rank + 2:
            value = self._extract_spatial(
                name, shapes.check_per_axis(name, value, self.rank + 2), 1
            )
        return shapes.check_per_axis(name, value, self.rank)

    def parse_padding(self, value: Any) -> Padding:
        """Parse a case-insensitive name, a pair per axis, or a ``voxwin.shapes`` padding."""
        if isinstance(value, str):
            return shapes.check_choice("padding", value.lower(), shapes.PADDINGS)
        if not isinstance(value, list | tuple | np.ndarray):
            return shapes.check_integer("padding", value, 0)
        pads = [tuple(pad) if np.ndim(pad) else (pad, pad) for pad in value]
        return (
            self._extract_spatial("padding", pads, (0, 0)) if len(pads) == self.rank + 2 else pads
        )

    def parse_window(
        self, ksize: Any, strides: Any, padding: Any, dilations: Any
    ) -> tuple[Any, Any, Any, Any]:
        """Return a pool's arguments in the order and form that ``voxwin.shapes`` takes."""
        ksize = self.parse_per_axis("ksize", ksize)
        strides = self.parse_per_axis("strides", strides)
        return (
            ksize,
            strides,
            self.parse_padding(padding),
            self.parse_per_axis("dilations", dilations),
        )

    def _extract_spatial(self, name: str, values: Any, expected: Any) -> Shape:
        batch, channels, spatial = shapes.split_shape(values, self.channels_last)
        if batch != expected or channels != expected:
            raise ValueError(
                f"{name} must be {expected} on the batch and channel axes of {self.data_format}, "
                f"got {batch} and {channels} in {tuple(values)}"
            )
        return spatial


def resolve_layout(
    name: str, x: tf.Tensor, data_format: str | None
) -> tuple[tf.Tensor, DataLayout]:
    """Return ``x``, checked against the rank of ``data_format``, and its layout."""
    layout = DataLayout.from_format(data_format, x)
    return ensure_rank(name, x, layout.rank + 2), layout


def resolve_data_format(rank: int, data_format: str | None) -> str:
    """Check that ``data_format`` has ``rank`` spatial axes. The default is channels-last."""
    formats = _FORMATS[2 * rank - 2 : 2 * rank]
    return (
        formats[0]
        if data_format is None
        else shapes.check_choice("data_format", data_format, formats)
    )


def specialize_rank[F: Callable[..., Any]](function: F, rank: int, name: str) -> F:
    """Restrict ``function`` to ``rank`` spatial axes, as ``conv2d`` restricts ``convolution``."""
    signature = inspect.signature(function)
    index = list(signature.parameters).index("data_format")

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if len(args) > index:
            args = (*args[:index], resolve_data_format(rank, args[index]), *args[index + 1 :])
        else:
            kwargs["data_format"] = resolve_data_format(rank, kwargs.get("data_format"))
        return function(*args, **kwargs)

    wrapper.__name__ = wrapper.__qualname__ = name
    return cast(F, disable_autograph(wrapper))


def get_native_padding(padding: Padding, rounding: str = "floor") -> str | None:
    """Return TensorFlow's name for ``padding``, or ``None`` if it has none."""
    if padding in ("same", "same_upper"):
        return "SAME"
    return "VALID" if padding == "valid" and rounding == "floor" else None
