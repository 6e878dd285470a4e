"""The decision whether a call runs on voxwin's kernels or on native TensorFlow ops."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from voxwin.graph import Value
from voxwin.ops import Convolution, fallback
from voxwin_tf import private
from voxwin_tf.arguments import get_numpy_dtype

Operands = Sequence[tf.Tensor | None]

# Dispatch preferences: always the kernels, whichever is faster, or always the native op.
KERNELS, FASTER, NATIVE = range(3)
# Multipliers on the fallback threshold for a call from a graph. A native convolution fuses its bias
# and activation, and a native norm needs many passes to compute its statistics.
GRAPH_CALL_MULTIPLIERS = {"conv": 400, "conv_input": 400, "norm_with_statistics": 2}
DEFAULT_GRAPH_CALL_MULTIPLIER = 64
# Threshold multipliers for a fused partition, and for each convolution in it.
PARTITION_MULTIPLIER, CONV_STEP_MULTIPLIER = 200, 4
# The assumed value of an unknown batch size under a gradient tape: the default of `fit`.
TRAINING_BATCH_SIZE = 32

_preference = contextvars.ContextVar("preference", default=KERNELS)


@contextlib.contextmanager
def set_preference(preference: int) -> Iterator[None]:
    """Set the preference within the scope. An outer ``NATIVE`` overrides inner preferences."""
    token = _preference.set(max(preference, _preference.get()))
    try:
        yield
    finally:
        _preference.reset(token)


def needs_native_ops(operands: Operands) -> bool:
    """Whether the call is for XLA, a SavedModel or a device other than the CPU."""
    if _preference.get() == NATIVE:
        return True
    if tf.executing_eagerly():
        is_off_cpu = any(x is not None and "device:CPU:" not in x.device for x in operands)
        return is_off_cpu or private.get_eager_device_type() not in (None, "CPU")
    if private.is_compiling() or private.is_saving():
        return True
    if requested := tf.DeviceSpec.from_string(tf.no_op().device).device_type:
        return requested != "CPU"
    # A graph is placed after it is traced, and TensorFlow prefers any other device to the CPU.
    return any(device.device_type != "CPU" for device in tf.config.get_visible_devices())


def is_native_faster(name: str, params: Any, operands: Operands) -> bool:
    """Whether a converted layer should fall back to the native op for this call of ``name``."""
    if _preference.get() != FASTER:
        return False
    x: Any = operands[0]
    is_eager = tf.executing_eagerly()
    # An eager call is already in Python, and native ops give an empty batch the wrong shape.
    if (is_eager and x.dtype.size != 2) or 0 in x.shape:
        return False
    batch, *example_shape = x.shape
    if None in example_shape or any(None in axis for axis in params.axes):
        return fallback.has_matrix_units(x.dtype) and isinstance(params, Convolution)
    if batch is None:
        is_training = any(t is not None and private.is_watched(t) for t in operands)
        batch = TRAINING_BATCH_SIZE if is_training else 1
    shape = (batch, *example_shape)
    multiplier = 0 if is_eager else GRAPH_CALL_MULTIPLIERS.get(name, DEFAULT_GRAPH_CALL_MULTIPLIER)
    threshold = multiplier * fallback.MIN_WORK.get(type(params), 0)
    is_below_threshold = fallback.estimate_work(params, shape) < threshold
    return is_below_threshold or bool(
        fallback.get_fallback_reason(params, shape, get_numpy_dtype(x))
    )


def choose_partition_preference(convolutions: Sequence[Value]) -> int:
    """Return a converted model's preference for a partition. ``FASTER`` decides per layer."""
    macs = {y: fallback.estimate_work(y.params, y.shape) for y in convolutions}
    min_macs, total_macs = fallback.MIN_WORK.get(Convolution, 0), sum(macs.values())
    if total_macs < min_macs * (PARTITION_MULTIPLIER + CONV_STEP_MULTIPLIER * len(macs)):
        return FASTER
    conv_params = {y: y.params._replace(channels_last=True) for y in macs if macs[y] >= min_macs}
    native_convs = [
        y
        for y, params in conv_params.items()
        if fallback.get_fallback_reason(params, y.shape, y.dtype)
    ]
    return NATIVE if 2 * sum([macs[y] for y in native_convs]) > total_macs else KERNELS
