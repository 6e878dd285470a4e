"""Backend ops for ``ops.decompositions``, limited to what every device and exporter supports."""

from typing import Any

import tensorflow as tf

from voxwin.ops.decompositions import BackendOps
from voxwin_tf.deferred import get_dims


def as_int64(value: Any) -> tf.Tensor:
    return tf.cast(value, tf.int64) if tf.is_tensor(value) else tf.constant(value, tf.int64)


def arange(stop: Any) -> tf.Tensor:
    return tf.range(as_int64(stop))


def _prepend_fill(x: tf.Tensor, fill: Any) -> tf.Tensor:
    batch, _, channels = get_dims(x)
    value = tf.constant(fill, x.dtype) if fill else tf.zeros([], x.dtype)
    return tf.concat([tf.broadcast_to(value, [batch, 1, channels]), x], 1)


def _gather_per_channel(x: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    batch, position_count, channels = get_dims(x)
    flat = tf.reshape(x, [batch, position_count * channels])
    return tf.gather(flat, indices * as_int64(channels) + arange(channels), batch_dims=1)


def _scatter_add(x: tf.Tensor, indices: tf.Tensor, count: Any) -> tf.Tensor:
    sums = tf.math.unsorted_segment_sum(tf.transpose(x, [1, 0, 2]), indices, count)
    return tf.transpose(sums, [1, 0, 2])


BACKEND_OPS = BackendOps(
    shape=get_dims,
    reshape=tf.reshape,
    permute=tf.transpose,
    broadcast=tf.broadcast_to,
    detach=tf.stop_gradient,
    where=lambda condition, x, y: tf.where(condition, x, tf.convert_to_tensor(y, x.dtype)),
    long=as_int64,
    arange=arange,
    prepend=_prepend_fill,
    take=lambda x, indices: tf.gather(x, indices, axis=1),
    take_along_axis=_gather_per_channel,
    scatter_add=_scatter_add,
    sum=lambda x: tf.reduce_sum(x, 2),
    max=lambda x: tf.reduce_max(x, 2),
    min=lambda x: tf.reduce_min(x, 2),
    sort_descending=lambda x: tf.sort(x, 2, "DESCENDING"),
)
