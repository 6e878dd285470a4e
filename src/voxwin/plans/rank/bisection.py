"""Plans for per-window bisection, which ranks each window independently."""

import math

from voxwin.plans.grids import fill_tile
from voxwin.plans.layouts import compute_dense_strides
from voxwin.plans.machine import Machine
from voxwin.plans.plan import Scratch, Tables
from voxwin.plans.rank.tiles import (
    AXES,
    MethodPlan,
    RankCall,
    RankTileLayout,
    get_dense_result_layout,
)
from voxwin.runtime.isa import kernels

KIND = kernels.RankMethod.BISECTION
CYCLES_PER_SORTED_TAP, CYCLES_PER_LOADED_ROW = 20, 6


def choose_tile(call: RankCall, machine: Machine) -> tuple[float, RankTileLayout] | None:
    """The cycles per output and the tile; or None if the method does not apply."""
    if call.footprint is not None or call.windows[:2] != [1, 1]:
        return None
    itemsize, pitch = (
        call.dtype.itemsize,
        machine.round_up_to_vector(call.taps * call.dtype.itemsize),
    )
    tile = fill_tile(call.counts, call.order, max(machine.l2 // 8 // pitch, 1))
    steps = compute_dense_strides(tile, call.order, pitch)
    tap_steps = compute_dense_strides(call.windows, call.order, itemsize)
    layout = RankTileLayout(
        tile, [i > 1 for i in AXES], tile, steps, steps, tap_steps, pitch * math.prod(tile)
    )
    rows = call.taps / call.windows[call.order[0]]
    cycles = 8 * itemsize * (pitch / machine.vector + machine.count_lanes(itemsize) + 10)
    if call.rank == kernels.Statistic.MODE:
        cycles = call.taps * CYCLES_PER_SORTED_TAP
    return cycles + min(rows * CYCLES_PER_LOADED_ROW, call.taps), layout


def plan_method(
    call: RankCall,
    layout: RankTileLayout,
    keys: int,
    tables: Tables,
    scratch: Scratch,
    machine: Machine,
) -> MethodPlan:
    entries = scratch.allocate(16 * call.taps * (call.rank == kernels.Statistic.MODE))
    return MethodPlan(entries, [1 for _ in AXES], *get_dense_result_layout(call, layout.outputs))
