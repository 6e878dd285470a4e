"""Chooses the cheapest method for a rank filter, and plans what all methods have in common."""

import functools
import math
from typing import Any

from voxwin.plans.axis import build_windows_spec
from voxwin.plans.elements import get_extreme_value, is_float, to_bits
from voxwin.plans.grids import build_grid, ceil_div
from voxwin.plans.machine import Machine
from voxwin.plans.patches import build_axis_map, build_tap_slices
from voxwin.plans.plan import Plan, Scratch, Tables
from voxwin.plans.rank import bisection, histograms, network
from voxwin.plans.rank.tiles import AXES, RankCall
from voxwin.runtime.isa import kernels
from voxwin.shapes import Axis

METHODS: tuple[Any, ...] = network, histograms, bisection
OVERREAD_BYTES = (network.MAX_BLOCKS + 1) * network.BLOCK  # past the end of a tile


# Few plans are cached, since their tables may be as large as a window.
@functools.lru_cache(maxsize=256)
def plan_ranks(call: RankCall, machine: Machine) -> Plan:
    trimmed_axes = [
        _trim_padding_taps(axis) if border is None else axis
        for axis, border in zip(call.axes[2:], call.borders, strict=True)
    ]
    call = call._replace(axes=(*call.axes[:2], *trimmed_axes))
    candidates = [
        (*candidate, each) for each in METHODS if (candidate := each.choose_tile(call, machine))
    ]
    cycles, layout, method = min(candidates, key=lambda candidate: candidate[0])
    tables, scratch = Tables(), Scratch(machine)
    keys = scratch.allocate(layout.size + OVERREAD_BYTES)
    flags = scratch.allocate((layout.size + OVERREAD_BYTES) * call.has_masked_elements)
    method_plan = method.plan_method(call, layout, keys["offset"], tables, scratch, machine)
    loaded = [a if layout.unfolded[i] else _to_pointwise_axis(a) for i, a in enumerate(call.axes)][
        2:
    ]
    taps, sign = [axis.window for axis in loaded], 1 << 8 * call.dtype.itemsize - 1
    has_float_dtype = is_float(call.dtype)
    common = {
        "grid": build_grid(call.counts, layout.outputs),
        "parts": build_grid(layout.outputs, method_plan.subtile),
        "slices": build_tap_slices(loaded, layout.size // math.prod(taps), machine),
        "maps": [
            build_axis_map(tables, a, b or "zeros")
            for a, b in zip(loaded, call.borders, strict=True)
        ],
        "axes": [build_windows_spec(axis) for axis in trimmed_axes],
        "loaded": {"start": [0] * 8, "size": [*layout.lengths[:2], *taps, *layout.lengths[2:]]},
        "advances": [1 if layout.unfolded[i] else call.axes[i].stride for i in AXES],
        "strides": [*layout.strides[:2], *layout.tap_steps[2:], *layout.strides[2:]],
        "steps": layout.steps,
        "tap_steps": layout.tap_steps[2:],
        "result_steps": method_plan.result_steps,
        "size": layout.size,
        "method": method.KIND,
        "taps": call.taps,
        "rank": call.rank,
        "empty": _get_empty_key(call),
        "format": {
            "float_mask": sign - 1 if has_float_dtype else 0,
            "infinity": to_bits(math.inf, call.dtype) if has_float_dtype else 0,
            "sign_flip": sign if call.dtype.kind in "ub" else 0,
            "skips_nan": call.skips_nan,
        },
        "padding_flag": None in call.borders,
        "keys": keys,
        "flags": flags,
        "results": scratch.allocate(machine.round_up_to_vector(method_plan.result_bytes)),
    }
    spec = {"common": common, "method": method_plan.spec}
    return Plan(spec, tables.to_array(), cycles * math.prod(call.counts), scratch)


def _to_pointwise_axis(axis: Axis) -> Axis:
    """An axis with a window of 1 over every position that the windows of ``axis`` cover."""
    first, stop = axis.get_span(0, axis.count)
    return axis._replace(window=1, stride=1, dilation=1, count=stop - first)


def _trim_padding_taps(axis: Axis) -> Axis:
    """``axis`` without the outer taps that read only padding."""
    first = max(ceil_div(axis.before - (axis.count - 1) * axis.stride, axis.dilation), 0)
    stop = min(ceil_div(axis.size + axis.before, axis.dilation), axis.window)
    if stop <= first:
        return axis._replace(window=1)
    return axis._replace(window=stop - first, before=axis.before - first * axis.dilation)


def _get_empty_key(call: RankCall) -> int:
    """NaN if ``skips_nan``; otherwise the lowest value for a mode, and the highest for a rank."""
    sign = 1 << 8 * call.dtype.itemsize - 1
    if call.skips_nan:
        return sign - 1
    if call.rank == kernels.Statistic.MODE:
        return -sign
    return to_bits(get_extreme_value(call.dtype, True), call.dtype) - sign * (
        call.dtype.kind in "ub"
    )
