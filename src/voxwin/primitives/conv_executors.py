"""Executes each plan type for a forward pass or an input gradient.

A plan rejects unsupported weights before it writes anything, so every output is stored once.
``source`` and ``epilogue`` are in the format that ``make_kernel_operands`` returns.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from voxwin.plans.conv import ConvCall, ConvPlan
from voxwin.plans.conv.direct import DirectPlan
from voxwin.plans.conv.planner import plan_direct, plan_per_tap, plan_smaller_tiles
from voxwin.plans.conv.rewrites import (
    ChannelsLastRewrite,
    PadAndFoldRewrite,
    PerTapRewrite,
    StrideToChannelsRewrite,
)
from voxwin.plans.conv.weight_scan import plan_weight_scan
from voxwin.plans.conv.winograd import WinogradPlan
from voxwin.plans.elements import get_accumulator_dtype
from voxwin.plans.layouts import pad_to_rank3
from voxwin.primitives.copies import allocate_dense, convert_layout, copy, reuse_or_allocate
from voxwin.primitives.fusion import copy_with_epilogue
from voxwin.primitives.launch import launch_kernel
from voxwin.primitives.patches import fold
from voxwin.runtime.isa import kernels
from voxwin.runtime.memory import Array, view_channels_first
from voxwin.runtime.threads import ThreadSettings

Settings = ThreadSettings | None


def execute_plan(plan: ConvPlan, *arguments: Any) -> None:
    """The arguments are the source, weight, epilogue, output and thread settings."""
    EXECUTORS[type(plan)](plan, *arguments)


def _run_direct(
    plan: DirectPlan,
    source: Any,
    weight: Array,
    epilogue: Any,
    out: Array,
    settings: Settings,
) -> None:
    if plan.multiplies_padding and not _scan_weights(plan.call, weight, out, settings)[0]:
        execute_plan(plan_per_tap(plan.call), source, weight, epilogue, out, settings)
        return
    if plan.packs_groups_as_outputs is not None:
        weight = _view_by_group(plan.call, weight)
        weight = weight.swapaxes(0, 5) if plan.packs_groups_as_outputs else weight
    launch_kernel(kernels.run_direct, plan.kernel, settings, source, weight, epilogue, out)


def _run_winograd(
    plan: WinogradPlan, source: Any, weight: Array, epilogue: Any, out: Array, settings: Settings
) -> None:
    is_finite, has_zeros = _scan_weights(plan.call, weight, out, settings)
    grouped = _view_by_group(plan.call, weight)
    if not is_finite or kernels.is_structured(grouped, has_zeros):
        execute_plan(plan_direct(plan.call), source, weight, epilogue, out, settings)
    elif try_winograd(plan, source, grouped, epilogue, out, settings) is None:
        execute_plan(
            plan_smaller_tiles(plan.call, plan.gain), source, weight, epilogue, out, settings
        )


def try_winograd(
    plan: WinogradPlan, source: Any, weight: Array, epilogue: Any, out: Array, settings: Settings
) -> int | None:
    """Return the count of recomputed outputs, or None if weight magnitudes are too uneven."""
    arrays = plan.matrices, plan.row_weights, source, weight, epilogue, out
    recomputed_count: int | None = launch_kernel(
        kernels.run_winograd, plan.kernel, settings, *arrays
    )
    return recomputed_count


def _run_on_copies(
    plan: ChannelsLastRewrite,
    source: Any,
    weight: Array,
    epilogue: Any,
    out: Array,
    settings: Settings,
) -> None:
    compute_dtype = get_accumulator_dtype(out.dtype)
    source = convert_layout(source, True, settings, compute_dtype)
    result = reuse_or_allocate(out, True, compute_dtype)
    execute_plan(plan.inner, source, weight, epilogue, result, settings)
    if result is not out:
        copy(out, result, settings)


def _run_on_merged_pixels(
    plan: StrideToChannelsRewrite,
    dy: Any,
    weight: Array,
    epilogue: Any,
    out: Array,
    settings: Settings,
) -> None:
    count, weight = weight.shape[-1], convert_layout(weight, True, settings)
    bias = None if epilogue is None else np.tile(epilogue, count)
    execute_plan(
        plan.inner, dy, _merge_pixels(weight, count), bias, _merge_pixels(out, count), settings
    )


def _run_padded_then_fold(
    plan: PadAndFoldRewrite,
    dy: Any,
    weight: Array,
    epilogue: Any,
    out: Array,
    settings: Settings,
) -> None:
    call, compute_dtype = plan.inner.call, get_accumulator_dtype(out.dtype)
    shape = (*out.shape[:2], *[axis.size for axis in call.axes])
    padded = allocate_dense(shape, call.x.channels_last, compute_dtype)
    execute_plan(plan.inner, dy, weight, None, padded, settings)
    # An epilogue may read its residual from ``out``.
    sums = (
        out
        if out.dtype == compute_dtype and not plan.call.is_fused
        else np.empty_like(out, compute_dtype)
    )
    fold(
        _insert_unit_window(padded, len(call.axes)),
        sums,
        plan.get_fold_axes(),
        plan.call.border,
        settings,
    )
    if epilogue is not None or sums is not out:
        copy_with_epilogue(sums, epilogue, out, settings)


@np.errstate(invalid="ignore", over="ignore")
def _run_per_tap(
    plan: PerTapRewrite, dy: Any, weight: Array, epilogue: Any, out: Array, settings: Settings
) -> None:
    compute_dtype = get_accumulator_dtype(out.dtype)
    tap_output = allocate_dense(
        (*out.shape[:2], *[axis.count for axis in plan.call.axes]), False, compute_dtype
    )
    sums, folded = np.zeros_like(out, compute_dtype), np.empty_like(out, compute_dtype)
    for tap in np.ndindex(weight.shape[2:]):
        tap_weight = _insert_unit_window(weight[:, :, *tap], len(tap))
        execute_plan(plan.inner, dy, tap_weight, None, tap_output, settings)
        fold(
            _insert_unit_window(tap_output, len(tap)),
            folded,
            plan.get_fold_axes(tap),
            "zeros",
            settings,
        )
        sums += folded
    copy_with_epilogue(sums, epilogue, out, settings)


EXECUTORS: dict[type, Callable[..., None]] = {
    DirectPlan: _run_direct,
    WinogradPlan: _run_winograd,
    ChannelsLastRewrite: _run_on_copies,
    StrideToChannelsRewrite: _run_on_merged_pixels,
    PadAndFoldRewrite: _run_padded_then_fold,
    PerTapRewrite: _run_per_tap,
}


def _scan_weights(
    call: ConvCall, weight: Array, out: Array, settings: Settings
) -> tuple[bool, bool]:
    """Return whether every weight is finite, and whether any is zero."""
    plan = plan_weight_scan(
        weight.shape, weight.strides, get_accumulator_dtype(out.dtype), call.machine
    )
    flags: tuple[bool, bool] = launch_kernel(kernels.scan_weights, plan, settings, weight)
    return flags


def _view_by_group(call: ConvCall, weight: Array) -> Array:
    """View ``weight`` as (group, source channel, z, y, x, output channel)."""
    shape = call.groups, call.y_channels, call.x_channels, *pad_to_rank3(weight.shape[2:], 1)
    order = (0, 1, 3, 4, 5, 2) if call.form == "input" else (0, 2, 3, 4, 5, 1)
    return weight.reshape(shape).transpose(order)


def _merge_pixels(array: Array, count: int) -> Array:
    """View a dense channels-last ``array`` with ``count`` adjacent pixels along x as one pixel."""
    pixels = array.transpose(0, *range(2, array.ndim), 1)
    return view_channels_first(
        pixels.reshape(*pixels.shape[:-2], -1, count * pixels.shape[-1]), True
    )


def _insert_unit_window(array: Array, rank: int) -> Array:
    """View ``array`` with ``rank`` window axes of size 1 after its first two axes."""
    return array[:, :, *[None] * rank]
