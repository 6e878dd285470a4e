"""Plans for unfold and fold, and the axis maps through which every kernel reads its borders."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from voxwin.plans.elements import is_half
from voxwin.plans.grids import build_grid, ceil_div, fill_tile, pad_to_grid_rank
from voxwin.plans.layouts import compute_dense_strides, get_inner_to_outer_axes, pad_to_rank3
from voxwin.plans.machine import CACHE_LINE, Machine
from voxwin.plans.plan import Plan, Scratch, Tables, cached
from voxwin.runtime.isa import get_element_type, kernels
from voxwin.shapes import Axis, get_border_run

BYTES_MOVED_PER_CYCLE = 12
MIN_RUN_BYTES = 4 * CACHE_LINE


class Block(NamedTuple):
    """A range of taps of a range of windows. Mirrors the kernels' struct."""

    tap: int
    taps: int
    first: int
    windows: int
    source: int
    slope: int


def build_axis_map(
    tables: Tables, axis: Axis, border: str, per_tap: bool = False
) -> dict[str, int]:
    """Split the axis's (tap, window) plane into blocks whose source index is affine."""
    blocks = list(_split_into_blocks(axis, border, per_tap))
    return {
        "blocks": tables.add_rows(blocks),
        "block_count": len(blocks),
        "window": axis.window,
        "stride": axis.stride,
        "dilation": axis.dilation,
    }


def _split_into_blocks(axis: Axis, border: str, per_tap: bool) -> Iterator[Block]:
    size, window, stride, dilation, before, _, count = axis
    first = min(max(ceil_div(before, stride), 0), count)
    stop = max(min((size + before - axis.extent) // stride + 1, count), first)
    if per_tap or window <= count - (stop - first):
        for tap in range(window):
            for i, length, *read in _split_into_runs(
                size, tap * dilation - before, stride, count, border
            ):
                yield Block(tap, 1, i, length, *read)
        return
    yield Block(0, window, first, stop - first, first * stride - before, 1)
    for i in (*range(first), *range(stop, count)):
        for tap, length, *read in _split_into_runs(
            size, i * stride - before, dilation, window, border
        ):
            yield Block(tap, length, i, 1, *read)


def _split_into_runs(
    size: int, position: int, step: int, count: int, border: str
) -> Iterator[tuple[int, ...]]:
    """Split ``count`` reads, ``step`` apart, into (first, length, source, slope)."""
    done = 0
    while done < count:
        run_length, source, slope = get_border_run(size, position + done * step, border)
        length = min(ceil_div(run_length, step), count - done)
        yield done, length, source, slope
        done += length


def build_tap_slices(
    axes: Sequence[Axis], tap_bytes: int, machine: Machine
) -> dict[str, list[int]]:
    """Split a window into slices that are copied quickly enough for a task to poll for Ctrl-C."""
    windows, taps = [axis.window for axis in axes], machine.l3 // max(tap_bytes, CACHE_LINE)
    return build_grid(windows, fill_tile(windows, (2, 1, 0), taps))


@cached
def plan_patches(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: np.dtype,
    axes: tuple[Axis, ...],
    border: str,
    folding: bool,
    machine: Machine,
) -> Plan:
    """``shape`` and ``strides`` describe the (N, C, *window, *output) patches."""
    rank, itemsize = len(axes), dtype.itemsize
    steps = [abs(step) if size > 1 else math.inf for size, step in zip(shape, strides, strict=True)]
    grid_step = min(steps[2 + rank :])
    channels_last, taps_inside = steps[1] < grid_step, min(steps[2 : 2 + rank]) < grid_step
    axes = pad_to_rank3(axes)
    adds = folding and (border != "zeros" or any(a.extent > a.stride and a.count > 1 for a in axes))
    widens = adds and (dtype.kind == "b" or is_half(dtype))
    sum_itemsize = 4 if widens else itemsize
    total = math.prod(shape) * itemsize
    extents = [*shape[:2], *[axis.size if folding else axis.count for axis in axes]]
    bytes_per_element = total / math.prod(extents)
    element_count = int(
        machine.choose_task_bytes(total, 2 * machine.l2 if folding else None) / bytes_per_element
    )
    # A fold's tile stays in cache while every tap is added, and no tile splits a cache line.
    element_count = max(
        min(element_count, machine.l2 // 4 // sum_itemsize),
        1 if taps_inside else MIN_RUN_BYTES // itemsize,
    )
    tile = fill_tile(extents, get_inner_to_outer_axes(channels_last), element_count)
    tables = Tables()
    maps = []
    for i, axis in enumerate(axes):
        is_split = folding and tile[2 + i] < extents[2 + i]
        whole_rows = not taps_inside and i == 2 and axis.stride == 1 and axis.window <= axis.count
        maps.append(
            build_axis_map(tables, axis, border, is_split or (whole_rows and axis.before > 0))
        )
    covers = all(
        a.dilation == 1 and a.window == a.stride and 0 <= a.before <= a.count * a.stride - a.size
        for a in axes
    )
    lane_dtype = np.dtype(dtype.char.lower()) if dtype.kind == "c" else dtype
    scratch = Scratch(machine)
    spec = {
        "grid": build_grid(extents, tile),
        "taps": build_tap_slices(
            axes, int(math.prod(tile) * bytes_per_element / math.prod(shape[2 : 2 + rank])), machine
        ),
        "maps": maps,
        "folding": folding,
        "clears": adds or (folding and not covers),
        "add_as": get_element_type(lane_dtype) if adds else kernels.Element.OPAQUE,
        "parts": itemsize // (lane_dtype.itemsize if adds else math.gcd(itemsize, 8)),
        "sums": scratch.allocate(widens * math.prod(tile) * sum_itemsize),
        "sum_strides": pad_to_grid_rank(
            compute_dense_strides(tile, get_inner_to_outer_axes(channels_last), sum_itemsize), 0
        ),
    }
    return Plan(
        kernels.pack_patch_plan(spec), tables.to_array(), total / BYTES_MOVED_PER_CYCLE, scratch
    )
