"""Plans for gathering from and scattering to the argmax position of each window."""

import math
from typing import Any, NamedTuple

import numpy as np

from voxwin.plans.elements import get_accumulator_dtype, is_half
from voxwin.plans.grids import build_grid, ceil_div, choose_even_tile, pad_to_grid_rank, round_up
from voxwin.plans.layouts import compute_dense_strides
from voxwin.plans.machine import CACHE_LINE, Machine
from voxwin.plans.plan import SCRATCH_LIMIT, Plan, Scratch, cached
from voxwin.runtime.isa import get_element_type, kernels
from voxwin.runtime.memory import Array
from voxwin.shapes import Axis, Bins

Routing = kernels.Routing

CYCLES_PER_WINDOW, CYCLES_PER_POSITION = 3, 1 / 4
MIN_INNER_CHANNELS = 4
CLEARED_L3_RATIO = 16  # the multiple of the L3 size cleared at once, so that memset bypasses it
# The target length of a segment in scratch: in positions per window if every window is scanned,
# else in window extents.
POSITIONS_PER_SCANNED_WINDOW, EXTENTS_PER_SEGMENT = 32, 5


class ScatterGatherCall(NamedTuple):
    """One call, between a source of ``position_count`` positions and one value per window."""

    action: str  # "gather", "assign", "accumulate" or "keep_first"
    planes: tuple[int, int]
    position_count: int
    windows: int
    axes: tuple[Axis | Bins, ...]  # if known: an ``Axis`` bounds each window's argmax
    src_dtype: np.dtype
    value_dtype: np.dtype
    channels_last: bool

    @property
    def has_disjoint_windows(self) -> bool:
        """Whether no two windows can have the same argmax."""
        is_disjoint = [isinstance(axis, Axis) and axis.extent <= axis.stride for axis in self.axes]
        return self.windows == 1 or (bool(is_disjoint) and all(is_disjoint))

    @property
    def first_axis(self) -> Axis | None:
        axis = self.axes[0] if self.axes else None
        return axis if isinstance(axis, Axis) and axis.size else None


@cached
def plan_scatter_gather(call: ScatterGatherCall, machine: Machine) -> Plan:
    (batch, channels), action = call.planes, Routing[call.action.upper()]
    compute_dtype = (
        get_accumulator_dtype(call.src_dtype) if action == Routing.ACCUMULATE else call.src_dtype
    )
    if (
        compute_dtype != call.src_dtype == call.value_dtype
        and is_half(call.src_dtype)
        and call.has_disjoint_windows
    ):
        action, compute_dtype = Routing.ADD_ONCE, call.src_dtype
    itemsize, in_scratch = (
        compute_dtype.itemsize,
        compute_dtype != call.src_dtype or action == Routing.KEEP_FIRST,
    )
    plane = (
        max(call.position_count, call.windows) * itemsize * (channels if call.channels_last else 1)
    )
    task_bytes = machine.choose_task_bytes(
        batch * channels * max(call.position_count, call.windows) * itemsize
    )
    planes_per_task = max(task_bytes // plane, 1)
    tile = (
        [planes_per_task, channels]
        if call.channels_last
        else [max(planes_per_task // channels, 1), planes_per_task]
    )
    tile = [min(tile[0], batch), min(tile[1], channels)]
    line = CACHE_LINE // call.value_dtype.itemsize
    segments: list[Any] = [[(0, call.windows, 0, call.position_count)]]
    if action == Routing.GATHER:
        step = choose_even_tile(call.windows, call.windows * task_bytes // plane)
        starts = range(0, call.windows, step)
        segments = [[(i, min(step, call.windows - i), 0, call.position_count)] for i in starts]
    elif in_scratch and plane > task_bytes:
        if (
            not call.first_axis
            and tile[1] * itemsize * POSITIONS_PER_SCANNED_WINDOW * call.windows > machine.l3
        ):
            tile[1] = min(tile[1], line)
        segments = _build_bounded_segments(call, tile[1] * itemsize, task_bytes, machine)
    elif call.first_axis and plane > task_bytes:
        segments = _build_long_segments(call, call.first_axis, task_bytes / plane, machine)
    # With one segment for a large source, only cache lines of channels can run in parallel.
    if call.channels_last and plane > task_bytes and batch * len(segments) < machine.cores:
        tile[1] = min(tile[1], max(line, channels // 4))
    steps, scratch = len(segments[0]), Scratch(machine)
    window_block = max(machine.l2 // 4 // (math.prod(tile) * itemsize), 1)

    def allocate_region(positions: int) -> dict[str, Any]:
        sizes, order = [*tile, positions], (1, 2, 0) if call.channels_last else (2, 1, 0)
        strides = pad_to_grid_rank(compute_dense_strides(sizes, order, itemsize), 0)
        return {"region": scratch.allocate(math.prod(sizes) * itemsize), "strides": strides}

    converts = action == Routing.ACCUMULATE and call.value_dtype != compute_dtype
    spec = {
        "grid": build_grid([batch, channels, len(segments) * steps], [*tile, steps]),
        "action": action,
        "type": get_element_type(compute_dtype),
        "positions": call.position_count,
        "channels_inside": call.channels_last and channels >= MIN_INNER_CHANNELS,
        "windows_per_chunk": window_block,
        "positions_per_chunk": max(
            CLEARED_L3_RATIO * machine.l3 // (math.prod(tile) * itemsize), 1
        ),
        "values": allocate_region(converts * min(window_block, call.windows)),
        "sums": allocate_region(in_scratch * int(segments[0][0][3])),
    }
    cycles = (
        batch
        * channels
        * (CYCLES_PER_WINDOW * call.windows + CYCLES_PER_POSITION * call.position_count)
    )
    return Plan(kernels.pack_argmax_plan(spec), np.array(segments, np.intp), cycles, scratch)


def _build_bounded_segments(
    call: ScatterGatherCall, pixel_bytes: int, task_bytes: int, machine: Machine
) -> list[Any]:
    """Segments of one step that fit in scratch. Without an axis, each scans every window."""
    axis, max_length = call.first_axis, max(min(SCRATCH_LIMIT // 2, machine.l3) // pixel_bytes, 1)
    if not axis:
        length = choose_even_tile(
            call.position_count,
            min(
                max(task_bytes // pixel_bytes, POSITIONS_PER_SCANNED_WINDOW * call.windows),
                max_length,
            ),
        )
        starts = range(0, call.position_count, length)
        return [[(0, call.windows, i, min(length, call.position_count - i))] for i in starts]
    positions, windows = call.position_count // axis.size, call.windows // axis.count
    cached_slices = min(machine.l2 // pixel_bytes // positions, EXTENTS_PER_SEGMENT * axis.extent)
    slices = round_up(
        max(task_bytes // pixel_bytes // positions, cached_slices, 2 * axis.extent), axis.stride
    )
    length, segments = min(slices * positions, max_length), []
    for start in range(0, call.position_count, length):
        stop = min(start + length, call.position_count)
        first, end = axis.get_window_range(start // positions, ceil_div(stop, positions))
        segments.append([(first * windows, (end - first) * windows, start, stop - start)])
    return segments


def _build_long_segments(
    call: ScatterGatherCall, axis: Axis, task_fraction: float, machine: Machine
) -> list[Array]:
    """Windows on a segment boundary are scanned twice, so segments are as long as possible."""
    plane_count = call.planes[0] * (1 if call.channels_last else call.planes[1])
    target_length = max(axis.size * plane_count // (2 * machine.cores), 2 * axis.extent)
    length = choose_even_tile(axis.size, target_length, axis.stride)
    step = round_up(max(int(axis.size * task_fraction), 1), axis.stride)
    scale = np.repeat([call.windows // axis.count, call.position_count // axis.size], 2)
    return [
        _build_steps(axis, start, length, step) * scale for start in range(0, axis.size, length)
    ]


def _build_steps(axis: Axis, start: int, length: int, step: int) -> Array:
    """(first window, windows, first position, positions) per step. No window ends past its step."""
    stop = min(start + length, axis.size)
    first, end = axis.get_window_range(start, stop)
    position_edges = np.minimum(start + step * np.arange(ceil_div(length, step) + 1), stop)
    window_edges = ((position_edges + axis.before - axis.extent) // axis.stride + 1).clip(
        first, end
    )
    window_edges[position_edges == stop] = end
    edges = window_edges[:-1], np.diff(window_edges), position_edges[:-1], np.diff(position_edges)
    return np.stack(edges, axis=1)
