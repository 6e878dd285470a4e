"""Reference norms and resampling, computed in float64 or wider."""

import numpy as np


def split_groups(x, groups, across_batch):
    """``x`` reshaped to (N, groups, -1), and the axes that a statistic reduces."""
    return x.reshape(len(x), groups, -1), (0, 2) if across_batch else (2,)


def broadcast_channels(vector, x, default):
    return default if vector is None else widen(vector)[(..., *[None] * (x.ndim - 2))]


def widen(array):
    return array.astype(np.longdouble if array.dtype == np.float64 else np.float64)


def compute_moments(x, groups, across_batch):
    grouped, axes = split_groups(widen(x), groups, across_batch)
    return grouped.mean(axes), grouped.var(axes)


def standardize(x, mean, variance, eps):
    grouped = widen(x).reshape(len(x), mean.shape[-1], -1)
    return ((grouped - mean[..., None]) / np.sqrt(variance[..., None] + eps)).reshape(x.shape)


def normalize(x, weight, bias, mean, variance, eps):
    z = standardize(x, mean, variance, eps)
    return z * broadcast_channels(weight, x, 1) + broadcast_channels(bias, x, 0)


def compute_norm_gradients(dy, x, weight, mean, variance, eps, has_given_statistics):
    dy, z, reduced_axes = widen(dy), standardize(x, mean, variance, eps), (0, *range(2, x.ndim))
    g, axes = split_groups(dy * broadcast_channels(weight, x, 1), mean.shape[-1], mean.ndim == 1)
    if not has_given_statistics:
        grouped_z = z.reshape(g.shape)
        g = g - g.mean(axes, keepdims=True) - grouped_z * (g * grouped_z).mean(axes, keepdims=True)
    dx = (g / np.sqrt(variance[..., None] + eps)).reshape(x.shape)
    return dx, (dy * z).sum(reduced_axes), dy.sum(reduced_axes)


def resample(x, sizes, matrices):
    """Apply one sparse matrix (dst_index, src_index, weights) along each spatial axis."""
    for axis, (size, (dst_index, src_index, weights)) in enumerate(
        zip(sizes, matrices, strict=True), 2
    ):
        source = np.moveaxis(x, axis, -1)
        total = np.zeros((*source.shape[:-1], size))
        np.add.at(total, (..., dst_index), source[..., src_index].astype(np.float64) * weights)
        x = np.moveaxis(total, -1, axis)
    return x
