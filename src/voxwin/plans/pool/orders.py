"""The axis order in which a pool runs fastest, and a copy between two orders."""

import math

from voxwin.plans.copies import BYTES_COPIED_PER_CYCLE
from voxwin.plans.grids import build_grid, choose_even_tile, fill_tile
from voxwin.plans.layouts import get_memory_order
from voxwin.plans.machine import Machine
from voxwin.plans.plan import Plan, cached
from voxwin.shapes import Axis, Bins, Shape, make_unit_axis

MAX_CHANNELS = 128  # A longer axis without a window is better used as the row axis.
SHORT_ROW, MAX_FUSED_TAPS = 8, 9
TRANSPOSED_RUN_BYTES = 1024


@cached
def choose_pooling_order(
    shape: Shape, strides: Shape, axes: tuple[Axis | Bins, ...]
) -> tuple[tuple[int, ...], tuple[Axis | Bins, ...]] | None:
    """A faster (N, C, *spatial) order for an array, as a permutation and its axes; or None.

    Axes without a window can serve as the batch or the channels, and the rest follow memory order.
    """
    all_axes = (*map(make_unit_axis, shape[:2]), *axes)
    is_windowless = [
        axis in (make_unit_axis(axis.size), Bins(axis.size, axis.size)) for axis in all_axes
    ]
    order = list(get_memory_order(shape, strides)[::-1])
    if all(is_windowless) or any(
        n > 1 and not step for n, step in zip(shape, strides, strict=True)
    ):
        return None
    inner, spatial = order[-1], [i for i in order if i > 1 and shape[i] > 1]
    max_window = max([getattr(all_axes[i], "window", 1) for i in spatial if i != inner], default=1)
    makes_channels = is_windowless[inner] and (
        inner == 0 or (inner > 1 and shape[inner] <= MAX_CHANNELS)
    )
    if not is_windowless[inner] and shape[inner] <= SHORT_ROW and max_window > MAX_FUSED_TAPS:
        order.insert(0, order.pop())
    elif spatial == sorted(spatial) and not (spatial and makes_channels):
        return None
    windowless_axes = [i for i in order if is_windowless[i]]
    planes = windowless_axes[0], order[-1] if is_windowless[order[-1]] else windowless_axes[1]
    rest = [i for i in order if i not in planes]
    return (*planes, *rest), tuple([all_axes[i] for i in rest])


@cached
def plan_transpose(
    shape: Shape, dst_strides: Shape, src_strides: Shape, itemsize: int, machine: Machine
) -> Plan:
    """A copy whose tiles are long in both arrays' innermost axes."""
    reads, writes = get_memory_order(shape, src_strides), get_memory_order(shape, dst_strides)
    order = list(dict.fromkeys([writes[0], reads[0], *writes]))
    runs = [choose_even_tile(n, TRANSPOSED_RUN_BYTES // itemsize) for n in shape]
    tile = fill_tile(runs, order, machine.l2 // 4 // itemsize)
    return Plan(build_grid(shape, tile), None, math.prod(shape) * itemsize / BYTES_COPIED_PER_CYCLE)
