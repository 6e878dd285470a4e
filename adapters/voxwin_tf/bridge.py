"""Zero-copy execution of an op's kernel on the buffers of eager tensors."""

import functools
import math
import os
import types
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from voxwin.dtypes import DType
from voxwin.ops import OpDef, OpParams
from voxwin.runtime import memory, threads
from voxwin.runtime.memory import Array
from voxwin.shapes import MAX_INT32, Shape
from voxwin_tf import private

# Outputs of at least this size use TensorFlow's allocator. That costs an op, but pages are reused
# and the next op may run in place, so an activation needs no separate buffer.
_MIN_TF_ALLOCATION_BYTES = 2**22


def run_kernel(
    op: OpDef, params: OpParams, operands: Sequence[tf.Tensor | None]
) -> list[tf.Tensor]:
    arrays = [None if x is None else view_as_numpy(x) for x in operands]
    results = op.run(
        params, arrays, lambda role, *result: allocate_output(*result), get_thread_settings()
    )
    return [finalize() for finalize in results]


@functools.cache  # TensorFlow freezes the count when the first tensor is created
def _get_intra_op_thread_count() -> int:
    env_value = os.environ.get("TF_NUM_INTRAOP_THREADS", "")
    configured = tf.config.threading.get_intra_op_parallelism_threads()
    return configured or (int(env_value) if env_value.isdigit() else 0)


def get_thread_settings() -> threads.ThreadSettings:
    """Return voxwin's thread settings, capped by TensorFlow's intra-op thread count if set."""
    settings, limit = threads.get_default_settings(), _get_intra_op_thread_count()
    return threads.ThreadSettings(limit) if 0 < limit < settings.threads else settings


def view_as_numpy(x: tf.Tensor) -> Array:
    if x.dtype == tf.bfloat16:  # the buffer protocol has no format code for bfloat16
        return np.asarray(_bitcast(x, tf.uint16)).view(x.dtype.as_numpy_dtype)
    return np.asarray(x)


def _bitcast(x: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    if x.dtype == dtype:
        return x
    with tf.device("CPU"):
        return tf.bitcast(x, dtype)


def allocate_output(shape: Shape, dtype: DType) -> tuple[Callable[[], tf.Tensor], Array]:
    """Allocate an output. Return a callback that wraps it as a tensor once written, and a view."""
    if dtype.type.__name__.startswith("float8"):  # unsupported by DLPack and tf.bitcast
        array = memory.empty(shape, dtype)
        return lambda: tf.constant(array), array
    is_small = (
        math.prod(shape) * dtype.itemsize < _MIN_TF_ALLOCATION_BYTES and not private.is_debugging()
    )
    if is_small or max(shape) > MAX_INT32:
        array = memory.empty(shape, dtype)
        bits = array.view(np.uint16) if dtype.type.__name__ == "bfloat16" else array
        tensor = tf.experimental.dlpack.from_dlpack(bits.__dlpack__())  # converting would copy
    else:  # as bytes, since a debugger would check uninitialized floats
        byte_axis = [dtype.itemsize] * (dtype.itemsize > 1)
        with tf.device("CPU"):
            byte_dtype = tf.bool if dtype.kind == "b" else tf.uint8
            tensor = tf.raw_ops.Empty(shape=[*shape, *byte_axis], dtype=byte_dtype)
        view = np.asarray(tensor).reshape(-1)
        interface = {**view.__array_interface__, "data": (view.ctypes.data, False)}
        array = np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=view))
        array = array.view(dtype).reshape(shape)
    return lambda: _bitcast(tensor, tf.as_dtype(dtype)), array
