"""Batch, group and instance norm, of arrays with 0 to 3 spatial axes.

Statistics have shape (groups,) across the batch, and otherwise (N, groups). Statistics and
parameters may have any float dtype as inputs, and are float32 or float64 as outputs.
"""

from collections.abc import Sequence

import numpy as np

from voxwin.plans import machine
from voxwin.plans.pointwise.norms import Statistics, plan_norm
from voxwin.primitives.copies import copy
from voxwin.primitives.launch import launch_kernel
from voxwin.runtime.isa import kernels
from voxwin.runtime.memory import Array
from voxwin.runtime.threads import ThreadSettings


def normalize(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    out: Array | None,
    moments: Sequence[Array | None],
    statistics: Statistics,
    eps: float,
    settings: ThreadSettings | None = None,
) -> None:
    """``moments`` are the mean, the variance and ``1 / sqrt(variance + eps)``.

    Each that is not None is written, with zeros if ``x`` is empty. With precomputed statistics,
    the first two are inputs instead, and a mean of None is 0.
    """
    if not x.size:
        _fill_zeros(*([] if statistics.is_precomputed else moments))
        return
    if x.ndim == 2 and statistics.across_batch:
        x, out = x.T[None], _view_batch_as_spatial(out)
    out_layout = None if out is None else (out.strides, out.dtype)
    plan = plan_norm(x.shape, statistics, (x.strides, x.dtype), None, out_layout, machine.HOST)
    launch_kernel(kernels.normalize, plan, settings, eps, x, weight, bias, out, *moments)


def compute_norm_gradient(
    dy: Array,
    x: Array,
    weight: Array | None,
    mean: Array | None,
    variance_or_rstd: Array,
    gradients: Sequence[Array | None],
    statistics: Statistics,
    eps: float,
    settings: ThreadSettings | None = None,
) -> None:
    """Write ``gradients``: those of ``x``, ``weight`` and the bias.

    ``variance_or_rstd`` is the variance with precomputed statistics, and otherwise ``1 /
    sqrt(variance + eps)``.
    """
    dx, dweight, dbias = gradients
    if not x.size:
        _fill_zeros(dweight, dbias)
        return
    if x.ndim == 2 and statistics.across_batch:
        dy, x, dx = dy.T[None], x.T[None], _view_batch_as_spatial(dx)
    input_layouts = (x.strides, x.dtype), (dy.strides, dy.dtype)
    dx_layout = None if dx is None else (dx.strides, dx.dtype)
    plan = plan_norm(x.shape, statistics, *input_layouts, dx_layout, machine.HOST)
    arrays = dy, x, weight, mean, variance_or_rstd, dx, dweight, dbias
    launch_kernel(kernels.compute_norm_gradient, plan, settings, eps, *arrays)


def compute_group_mean(
    x: Array, out: Array, statistics: Statistics, settings: ThreadSettings | None = None
) -> None:
    """Write to each element of ``out`` the mean of ``x`` over its normalization group."""
    if x.size:
        mean = np.empty((1 if statistics.across_batch else len(x), statistics.groups))
        normalize(x, None, None, None, (mean, None, None), statistics, 0, settings)
        means = mean.repeat(x.shape[1] // statistics.groups, 1)
        means = means.astype(np.float64 if out.itemsize == 8 else np.float32)
        copy(out, np.broadcast_to(means[(..., *[None] * (x.ndim - 2))], x.shape), settings)


def _view_batch_as_spatial(array: Array | None) -> Array | None:
    return None if array is None else array.T[None]


def _fill_zeros(*arrays: Array | None) -> None:
    for array in arrays:
        if array is not None:
            array.fill(0)
