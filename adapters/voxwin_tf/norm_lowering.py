"""Lowering of the norm ops to native ops. Data is channels-last, and operands share one dtype."""

from typing import Any

import tensorflow as tf

from voxwin_tf.deferred import DeferredParams, get_dims

type MaybeTensor = tf.Tensor | None


class _GroupLayout:
    """A view of (N, *spatial, C) against which statistics and parameters broadcast."""

    def __init__(self, params: DeferredParams) -> None:
        static = params.static
        self.rank = len(static.axes)
        self.group_count = static.groups
        self.across_batch = static.across_batch
        self.group_size = static.channels // max(static.groups, 1)
        # Single-channel groups get no extra axis, so batch norm emits the same ops as Keras.
        self.channel_shape = (
            [self.group_count] if self.group_size == 1 else [self.group_count, self.group_size]
        )
        self.position_axes = list(range(self.rank + 1))
        self.reduction_axes = self.position_axes[not self.across_batch :] + [self.rank + 2] * (
            self.group_size != 1
        )

    def split_channels(self, x: MaybeTensor) -> Any:
        """Split the channel axis of data or a parameter into (groups, channels per group)."""
        return (
            x
            if x is None or self.group_size == 1
            else tf.reshape(x, [*get_dims(x)[:-1], *self.channel_shape])
        )

    def merge_channels(self, x: tf.Tensor) -> tf.Tensor:
        return (
            x
            if self.group_size == 1
            else tf.reshape(x, [*get_dims(x)[:-2], self.group_count * self.group_size])
        )

    def expand_statistic(self, statistic: tf.Tensor) -> tf.Tensor:
        if not self.across_batch:
            statistic = tf.reshape(
                statistic, [get_dims(statistic)[0], *[1] * self.rank, self.group_count]
            )
        return statistic if self.group_size == 1 else tf.expand_dims(statistic, -1)

    def reduce_mean(self, x: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(x, self.reduction_axes, keepdims=True)

    def sum_per_channel(self, x: tf.Tensor) -> tf.Tensor:
        return self.merge_channels(tf.reduce_sum(x, self.position_axes))


def norm(params: DeferredParams, x: tf.Tensor, weight: MaybeTensor, bias: MaybeTensor) -> tf.Tensor:
    return norm_with_statistics(params, x, weight, bias)[0]


def norm_with_statistics(
    params: DeferredParams, x: tf.Tensor, weight: MaybeTensor, bias: MaybeTensor
) -> list[tf.Tensor]:
    groups = _GroupLayout(params)
    mean, variance = tf.nn.moments(groups.split_channels(x), groups.reduction_axes)
    y = _normalize(params, x, weight, bias, mean, variance, center_first=not groups.across_batch)
    return [y, mean, variance, tf.math.rsqrt(variance + params.static.eps)]


def norm_given(
    params: DeferredParams,
    x: tf.Tensor,
    weight: MaybeTensor,
    bias: MaybeTensor,
    mean: MaybeTensor,
    variance: Any,
) -> tf.Tensor:
    mean = tf.zeros_like(variance) if mean is None else mean
    return _normalize(params, x, weight, bias, mean, variance, center_first=False)


def norm_mean(params: DeferredParams, x: tf.Tensor) -> tf.Tensor:
    groups = _GroupLayout(params)
    x = groups.split_channels(x)
    return groups.merge_channels(tf.broadcast_to(groups.reduce_mean(x), tf.shape(x)))


def norm_gradient(
    params: DeferredParams, dy: tf.Tensor, x: tf.Tensor, weight: MaybeTensor, mean: Any, rstd: Any
) -> list[tf.Tensor]:
    groups = _GroupLayout(params)
    z = _standardize(groups, x, mean, rstd)
    g = groups.split_channels(dy if weight is None else dy * weight)
    dx = (g - groups.reduce_mean(g) - z * groups.reduce_mean(g * z)) * groups.expand_statistic(rstd)
    return [groups.merge_channels(dx), *_compute_parameter_gradients(groups, dy, z)]


def norm_parameter_gradient(
    params: DeferredParams, dy: tf.Tensor, x: tf.Tensor, mean: MaybeTensor, rstd: tf.Tensor
) -> list[tf.Tensor]:
    groups = _GroupLayout(params)
    return _compute_parameter_gradients(groups, dy, _standardize(groups, x, mean, rstd))


def norm_given_gradient(
    params: DeferredParams,
    dy: tf.Tensor,
    x: tf.Tensor,
    weight: MaybeTensor,
    mean: MaybeTensor,
    variance: Any,
) -> list[tf.Tensor]:
    dx = norm_given(params, dy, weight, None, None, variance)
    return [dx, *norm_given_parameter_gradient(params, dy, x, mean, variance)]


def norm_given_parameter_gradient(
    params: DeferredParams, dy: tf.Tensor, x: tf.Tensor, mean: MaybeTensor, variance: tf.Tensor
) -> list[tf.Tensor]:
    return norm_parameter_gradient(params, dy, x, mean, tf.math.rsqrt(variance + params.static.eps))


def _normalize(
    params: DeferredParams, x: tf.Tensor, *vectors: Any, center_first: bool
) -> tf.Tensor:
    """Keras's group norm subtracts the mean first; its batch norm folds the mean into the bias."""
    groups, eps = _GroupLayout(params), params.static.eps
    x, weight, bias = map(groups.split_channels, (x, *vectors[:2]))
    mean, variance = map(groups.expand_statistic, vectors[2:])
    if not center_first:
        return groups.merge_channels(
            tf.nn.batch_normalization(x, mean, variance, bias, weight, eps)
        )
    scale = tf.math.rsqrt(variance + eps)
    y = (x - mean) * (scale if weight is None else scale * weight)
    return groups.merge_channels(y if bias is None else y + bias)


def _standardize(
    groups: _GroupLayout, x: tf.Tensor, mean: MaybeTensor, rstd: tf.Tensor
) -> tf.Tensor:
    x = groups.split_channels(x)
    return (x if mean is None else x - groups.expand_statistic(mean)) * groups.expand_statistic(
        rstd
    )


def _compute_parameter_gradients(
    groups: _GroupLayout, dy: tf.Tensor, z: tf.Tensor
) -> list[tf.Tensor]:
    dy = groups.split_channels(dy)
    return [groups.sum_per_channel(dy * z), groups.sum_per_channel(dy)]
