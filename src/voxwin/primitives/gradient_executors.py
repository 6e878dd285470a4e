"""Executes each plan type for a weight gradient, and recomputes it if an error check fails."""

import math

import numpy as np

from voxwin.plans import machine
from voxwin.plans.conv import ConvCall, ConvPlan
from voxwin.plans.conv.direct import DirectGradientPlan
from voxwin.plans.conv.planner import plan_diagonal_gradient, plan_direct, plan_gemm_gradient
from voxwin.plans.conv.rewrites import ChannelsLastRewrite
from voxwin.plans.conv.winograd import WinogradGradientPlan
from voxwin.plans.conv.winograd.accuracy import LOCAL_TOLERANCE, MAX_TO_PROBE_RATIO, TOLERANCE
from voxwin.plans.copies import plan_partial_sum_reduction
from voxwin.plans.elements import get_accumulator_dtype
from voxwin.primitives.copies import convert_layout, copy
from voxwin.primitives.launch import launch_kernel
from voxwin.runtime import memory
from voxwin.runtime.isa import kernels
from voxwin.runtime.memory import Array
from voxwin.runtime.threads import ThreadSettings

Settings = ThreadSettings | None

SAMPLE_COUNT = 61


def execute_plan(plan: ConvPlan, x: Array, dy: Array, out: Array, settings: Settings) -> None:
    compute_dtype = get_accumulator_dtype(out.dtype)
    sums = out if out.dtype == compute_dtype else np.empty_like(out, compute_dtype)
    total = sums[(slice(None), slice(None), *[None] * (5 - out.ndim))]
    if isinstance(plan, ChannelsLastRewrite):
        x = convert_layout(x, True, settings, compute_dtype)
        dy = convert_layout(dy, True, settings, compute_dtype)
        plan = plan.inner
    if isinstance(plan, WinogradGradientPlan) and not try_winograd(plan, x, dy, total, settings):
        plan = plan_direct(plan.call)
    if isinstance(plan, DirectGradientPlan):
        _run_direct(plan, x, dy, total, settings)
    if sums is not out:
        copy(out, sums, settings)


def _run_direct(plan: ConvPlan, x: Array, dy: Array, total: Array, settings: Settings) -> None:
    assert isinstance(plan, DirectGradientPlan)
    partials = _allocate_partials(total, plan.splits)
    launch_kernel(kernels.run_direct_weight_gradient, plan.kernel, settings, x, dy, partials)
    _reduce_partials(partials, total, settings)
    if plan.needs_finite_data and not np.isfinite(total).all():
        _run_direct(plan_gemm_gradient(plan.call), x, dy, total, settings)


def try_winograd(
    plan: WinogradGradientPlan, x: Array, dy: Array, total: Array, settings: Settings
) -> bool:
    """Fill ``total``, and return whether it passes the error checks."""
    if is_likely_integral(dy) and is_likely_integral(x):
        return False
    partials = _allocate_partials(total, plan.splits)
    energies = np.empty((plan.splits, plan.channel_blocks))
    launch_kernel(
        kernels.run_winograd_weight_gradient,
        plan.kernel,
        settings,
        plan.matrices,
        x,
        dy,
        partials,
        energies,
    )
    _reduce_partials(partials, total, settings)
    magnitude = math.sqrt(energies.sum(axis=0).max())
    # Above this magnitude a sum may have overflowed. NaN also fails the comparison.
    if not (magnitude < 1e30 and _is_accurate(total, plan.tap_errors * magnitude)):
        return False
    # Repeated tiles have correlated rounding errors, which grow faster than the estimate.
    return not (_has_repeated_values(x) or _has_repeated_values(dy)) or _is_close_to_direct(
        plan.call, x, dy, total, settings
    )


def _is_close_to_direct(
    call: ConvCall, x: Array, dy: Array, total: Array, settings: Settings
) -> bool:
    """Compare a few channel pairs with a direct depthwise computation of them."""
    plan = plan_diagonal_gradient(call)
    count = plan.call.groups
    direct = np.empty((count, 1, *total.shape[2:]), total.dtype)
    _run_direct(plan, x[:, :count], dy[:, :count], direct, settings)
    error = np.abs(total[range(count), range(count)] - direct[:, 0]).max()
    return bool(MAX_TO_PROBE_RATIO * error <= TOLERANCE[total.itemsize] * np.abs(direct).max())


def _has_repeated_values(array: Array) -> bool:
    """Whether most sampled nonzero elements of the first channel have duplicate magnitudes."""
    channel = array[0, 0]
    sample = channel.flat[:: channel.size // SAMPLE_COUNT | 1]
    magnitudes = np.abs(sample[sample != 0]).tolist()
    return 2 * len(set(magnitudes)) < len(magnitudes)


def _is_accurate(gradient: Array, error: Array) -> bool:
    """A tap's largest gradient, over any channels, is a lower bound on its sum of |x| |dy|."""
    for channels in (gradient[:16, :16], gradient):
        tap_maxima = np.abs(channels).max(axis=0).max(axis=0).ravel()
        # The estimate averages over a block, so it can understate an outlier by a small factor.
        tolerance = np.minimum(
            TOLERANCE[gradient.itemsize] * tap_maxima.max(), LOCAL_TOLERANCE / 4 * tap_maxima
        )
        if (error <= tolerance).all():
            return True
    return False


def is_likely_integral(array: Array) -> bool:
    """True for every integer-valued array, whose sums must be exact, and for few others."""
    sample = array.flat[:: array.size // SAMPLE_COUNT | 1]
    return bool((sample == np.rint(sample)).all())


def _allocate_partials(total: Array, count: int) -> Array:
    """Return ``count`` buffers for partial sums, each with the memory order of ``total``."""
    if count == 1:
        return total[None]
    buffer, strides = memory.empty((count * total.nbytes,), np.uint8), np.empty_like(total).strides
    return np.ndarray((count, *total.shape), total.dtype, buffer, 0, (total.nbytes, *strides))


def _reduce_partials(partials: Array, total: Array, settings: Settings) -> None:
    if len(partials) > 1:
        total = total[None]
        plan = plan_partial_sum_reduction(
            total.shape, total.strides, total.itemsize, len(partials), machine.HOST
        )
        launch_kernel(kernels.sum_terms, plan, settings, total, partials)
