"""The Keras activations that a kernel can fuse, with their native ops and gradients."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from voxwin.ops import TABLE, Backend, Derivative, OpDef
from voxwin.ops.conv_activation import fuse_activation


class Activation(NamedTuple):
    """An activation, by its kernel name. ``slope`` is leaky ReLU's slope or ELU's alpha."""

    name: str
    slope: float = 0.0

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        slope = (self.slope,) if self.name in ("leaky_relu", "elu") else ()
        return _NATIVE_FUNCTIONS[self.name](x, *slope)

    @property
    def has_gradient_from_output(self) -> bool:
        """Whether the gradient can be computed from the output, without the input."""
        by_slope = {"leaky_relu": self.slope >= 0, "elu": self.slope == 1}
        return by_slope.get(self.name, self.name in ("relu", "relu6", "tanh"))


_NATIVE_FUNCTIONS: dict[str, Any] = {
    "identity": keras.activations.linear,
    "relu": keras.activations.relu,
    "relu6": keras.activations.relu6,
    "leaky_relu": keras.activations.leaky_relu,
    "elu": keras.activations.elu,
    "silu": keras.activations.silu,
    "gelu": keras.activations.gelu,
    "sigmoid": keras.activations.sigmoid,
    "tanh": keras.activations.tanh,
    "hardswish": keras.activations.hard_silu,
}
_DEFAULT_SLOPES = {"leaky_relu": 0.2, "elu": 1.0}


def match_activation(function: Any) -> Activation | None:
    """Return the kernel equivalent of a Keras activation function or layer, or ``None``."""
    cls, layers = type(function), keras.layers
    if function is None:
        return Activation("identity")
    if cls is layers.Activation:
        return match_activation(function.activation)
    if cls is layers.LeakyReLU:
        return Activation("leaky_relu", float(function.negative_slope))
    if cls is layers.ELU:
        return Activation("elu", float(function.alpha))
    if cls is layers.ReLU and function.threshold == 0:
        if function.negative_slope == 0 and function.max_value in (None, 6):
            return Activation("relu" if function.max_value is None else "relu6")
        if function.max_value is None:
            return Activation("leaky_relu", float(function.negative_slope))
    for name, native_function in _NATIVE_FUNCTIONS.items():
        if function is native_function:
            return Activation(name, _DEFAULT_SLOPES.get(name, 0.0))
    return None


@functools.lru_cache(maxsize=256)
def get_activated_op(name: str, activation: Activation) -> OpDef:
    """Return the op ``name`` (``conv`` or ``conv_input``) with ``activation`` fused."""
    base_derivative: Any = TABLE[name].derivative

    def apply_jacobian(backend: Backend, saved: Sequence[Any], dy: tf.Tensor) -> tf.Tensor:
        if activation.has_gradient_from_output:
            return _compute_gradient_from_output(activation, dy, saved[2])
        preactivation = backend.apply(name, *saved)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(preactivation)
            y = activation(preactivation)
        return tape.gradient(y, preactivation, dy)

    derivative = Derivative(
        (0, 1, 3 if activation.has_gradient_from_output else 2),
        lambda backend, params, saved, grads, needs_input_grad: base_derivative.gradients(
            backend, params, saved[:2], [apply_jacobian(backend, saved, grads[0])], needs_input_grad
        ),
        lambda backend, params, saved, tangents: (
            apply_jacobian(
                backend, saved, base_derivative.tangents(backend, params, saved[:2], tangents)[0]
            ),
        ),
    )
    return fuse_activation(TABLE[name], *activation, derivative)


def _compute_gradient_from_output(activation: Activation, dy: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    if activation.name == "tanh":
        return tf.raw_ops.TanhGrad(y=y, dy=dy)
    if activation.name == "elu":
        return tf.raw_ops.EluGrad(gradients=dy, outputs=y)
    if activation.name == "leaky_relu":
        return tf.raw_ops.LeakyReluGrad(gradients=dy, features=y, alpha=activation.slope)
    gradient = tf.raw_ops.ReluGrad if activation.name == "relu" else tf.raw_ops.Relu6Grad
    return gradient(gradients=dy, features=y)
