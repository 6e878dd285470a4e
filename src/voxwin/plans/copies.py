"""Plans for layout and dtype conversions, standalone pointwise passes, and the tile store."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from voxwin.plans.grids import build_grid, count_tiles, fill_tile, round_up
from voxwin.plans.layouts import compute_dense_strides, get_inner_to_outer_axes, pad_to_rank3
from voxwin.plans.machine import CACHE_LINE, Machine
from voxwin.plans.patches import build_axis_map
from voxwin.plans.plan import Plan, Scratch, Tables, cached
from voxwin.runtime.isa import get_element_type, kernels
from voxwin.shapes import Axis

BYTES_COPIED_PER_CYCLE = 8
MIN_READ_BYTES = 4 * CACHE_LINE


def build_copy_grid(
    shape: Sequence[int],
    strides: Sequence[int],
    itemsize: int,
    machine: Machine,
    read_axis: int = -1,
) -> dict[str, list[int]]:
    """The task grid of a copy into an array with ``strides``.

    If ``read_axis``, the source's innermost axis, is given, tiles span whole cache lines along it.
    """
    order = sorted(range(len(shape)), key=lambda axis: abs(strides[axis]))
    element_count = machine.choose_task_bytes(math.prod(shape) * itemsize) // itemsize
    tile = fill_tile(shape, order, element_count)
    if read_axis >= 0 and tile[read_axis] < (
        run := min(shape[read_axis], MIN_READ_BYTES // itemsize)
    ):
        tile = fill_tile(shape, [axis for axis in order if axis != read_axis], element_count // run)
        tile[read_axis] = run
    return build_grid(shape, tile)


@cached
def plan_copy(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    itemsize: int,
    read_axis: int,
    machine: Machine,
) -> Plan:
    cycles = math.prod(shape) * itemsize / BYTES_COPIED_PER_CYCLE
    return Plan(build_copy_grid(shape, strides, itemsize, machine, read_axis), None, cycles)


@cached
def plan_partial_sum_reduction(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    itemsize: int,
    operand_count: int,
    machine: Machine,
) -> Plan:
    """Plan the sum of ``operand_count`` arrays into an array with ``shape`` and ``strides``."""
    cycles = operand_count * math.prod(shape) * itemsize / BYTES_COPIED_PER_CYCLE
    return Plan(build_copy_grid(shape, strides, operand_count * itemsize, machine), None, cycles)


def build_output_spec(
    channels: int, tasks: Sequence[int], itemsize: int, regions: Sequence[Scratch], machine: Machine
) -> dict[str, Any]:
    """Allocate the store's bias and partial moments in ``regions``, the scratch and the workspace.

    ``tasks`` is the number of tasks that compute moments, then the maximum samples and channels
    that one task stores.
    """
    (count, samples, task_channels), (scratch, workspace), sizes = (
        tasks,
        regions,
        kernels.PARTIAL_MOMENTS,
    )
    partial_moment_bytes = sizes["header_bytes"] + samples * task_channels * sizes["moments_bytes"]
    padded_channels = bool(count) * round_up(task_channels, machine.count_lanes(4))
    return {
        "bias": workspace.allocate(channels * itemsize + machine.vector),
        "moments": {
            "samples": samples,
            "channels": task_channels,
            "partials": workspace.allocate(count * partial_moment_bytes),
            "pivots": scratch.allocate(padded_channels * itemsize),
            "deviations": scratch.allocate(padded_channels * sizes["sum_bytes"]),
            "squares": scratch.allocate(padded_channels * sizes["sum_bytes"]),
        },
    }


@cached
def plan_pointwise_pass(
    shape: tuple[int, ...],
    channels_last: bool,
    compute_dtype: np.dtype,
    computes_moments: bool,
    machine: Machine,
) -> Plan:
    """Plan a pass that writes an (N, C, *spatial) result through tiles of ``compute_dtype``."""
    extents, order = (
        [*shape[:2], *pad_to_rank3(shape[2:], 1)],
        get_inner_to_outer_axes(channels_last),
    )
    itemsize, tables, regions = (
        compute_dtype.itemsize,
        Tables(),
        (Scratch(machine), Scratch(machine)),
    )
    # One thread merges all tiles' partial moments, so tiles that compute them are larger.
    tile = fill_tile(
        extents, order, (machine.l2 // 8 if computes_moments else machine.l1) // itemsize
    )
    strides = compute_dense_strides(tile, order, itemsize)
    tasks = computes_moments * count_tiles(extents, tile), *tile[:2]
    spec = {
        "grid": build_grid(extents, tile),
        "type": get_element_type(compute_dtype),
        "maps": [build_axis_map(tables, Axis(n, 1, 1, 1, 0, 0, n), "zeros") for n in extents[2:]],
        "strides": [*strides[:2], 0, 0, 0, *strides[2:]],
        "tile": regions[0].allocate(math.prod(tile) * itemsize),
        "output": build_output_spec(shape[1], tasks, itemsize, regions, machine),
    }
    cycles = math.prod(shape) * itemsize / BYTES_COPIED_PER_CYCLE
    return Plan(kernels.pack_pass_plan(spec), tables.to_array(), cycles, *regions)
