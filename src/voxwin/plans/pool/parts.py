"""Splits a large global pool into parts, which run in parallel and are loaded one at a time."""

import math

from voxwin.plans.grids import ceil_div, fill_tile
from voxwin.plans.layouts import has_channels_last
from voxwin.plans.machine import Machine
from voxwin.plans.plan import cached
from voxwin.plans.pool.arrangement import MAX_ROW_L2_RATIO, is_global_window
from voxwin.shapes import Axis, Bins, Shape

MIN_POSITIONS = 32  # per part, so that the partial results are small relative to the input
WIDENED_ITEMSIZE = 4  # narrower dtypes are widened to this


@cached
def split_global_pool(
    shape: Shape, strides: Shape, itemsize: int, axes: tuple[Axis | Bins, ...], machine: Machine
) -> tuple[Axis, ...] | None:
    """Windows that partition an (N, C, *spatial) array in row-major order; None if not faster."""
    if not all(map(is_global_window, axes)):
        return None
    sizes, pixel_size = shape[2:], shape[1] if has_channels_last(shape, strides) else 1
    pixel_bytes = max(itemsize, WIDENED_ITEMSIZE) * pixel_size
    tasks, size = shape[0] * shape[1] // pixel_size, pixel_bytes * math.prod(sizes)
    if size <= (MAX_ROW_L2_RATIO * machine.l2 if tasks >= machine.cores else machine.l2 // 2):
        return None
    # A narrow type may be loaded, and should then stay in cache. Others stream best in long parts.
    max_bytes = machine.l2 // 8 if itemsize < WIDENED_ITEMSIZE else MAX_ROW_L2_RATIO * machine.l2
    positions = max(
        machine.choose_task_bytes(tasks * size, max_bytes) // pixel_bytes, MIN_POSITIONS
    )
    if positions >= math.prod(sizes):
        return None
    tile = fill_tile(sizes, reversed(range(len(sizes))), positions)
    return tuple([Axis(n, k, k, 1, 0, 0, ceil_div(n, k)) for n, k in zip(sizes, tile, strict=True)])
