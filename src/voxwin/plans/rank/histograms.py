"""Plans for sliding histograms."""

import itertools
import math

import numpy as np

from voxwin.plans import costs
from voxwin.plans.grids import ceil_div, choose_even_tile, count_tiles
from voxwin.plans.machine import Machine
from voxwin.plans.plan import SCRATCH_LIMIT, Scratch, Tables
from voxwin.plans.rank.tiles import (
    AXES,
    MethodPlan,
    RankCall,
    RankTileLayout,
    build_tile_layout,
    get_dense_result_layout,
)
from voxwin.runtime.isa import kernels

KIND = kernels.RankMethod.HISTOGRAMS
# A tile's outputs along an axis, in windows.
TILE_SIDES = (1 / 16, 1 / 4, 1 / 2, 1, 1.5, 2, 3, 4, 8, 16)
BYTES_PER_SORTED_ELEMENT = 20
# In cycles.
LEVEL, SORT, COUNT, SEARCH, WALK, WALK_STEP, VECTOR_SUM = 2, 12, 2.5, 15, 30, 1.2, 1.5


def choose_tile(call: RankCall, machine: Machine) -> tuple[float, RankTileLayout] | None:
    """The cycles per output and the tile; or None if the method does not apply."""
    down, across = _choose_directions(call)
    if down is None or call.rank == kernels.Statistic.MODE:
        return None
    entering, choices = _compute_entering_fraction(call, down), {}
    for side, width in itertools.product(TILE_SIDES, TILE_SIDES if across is not None else [1]):
        tile = [1 for _ in AXES]
        for i, axis in enumerate(call.axes):
            if axis.window > 1:
                max_size = math.ceil((width if i == across else side) * axis.extent / axis.stride)
                tile[i] = choose_even_tile(axis.count, max_size)
        choices[tuple(tile)] = build_tile_layout(call, tile, True)
    fitting = [
        each for each in choices.values() if _get_scratch_bytes(call, each) < SCRATCH_LIMIT * 7 // 8
    ]
    if not fitting and call.footprint is None and call.windows[:2] == [1, 1]:
        return None
    fitting = fitting or [build_tile_layout(call, [1 for _ in AXES], True)]
    costs = [(_estimate_cycles(call, each, entering, machine), each) for each in fitting]
    return min(costs, key=lambda pair: pair[0])


def plan_method(
    call: RankCall,
    layout: RankTileLayout,
    keys: int,
    tables: Tables,
    scratch: Scratch,
    machine: Machine,
) -> MethodPlan:
    (down, across), itemsize = _choose_directions(call), call.dtype.itemsize
    assert down is not None
    run, stride, columns = _count_columns(call, layout)
    footprint = call.get_footprint_mask()
    if run > 1:
        footprint = footprint.take([0], across)
    section, row_step = (
        layout.compute_offsets(footprint) // itemsize,
        layout.steps[down] // itemsize,
    )
    previous = section - row_step
    entering, leaving = np.setdiff1d(section, previous), np.setdiff1d(previous, section)
    steps, size = get_dense_result_layout(call, layout.outputs)
    elements, counter_bytes, sorts = layout.size // itemsize, _get_counter_bytes(call), itemsize > 1
    spans = {"section": section, "entering": entering, "leaving": leaving}
    spec = {
        **{name: {"first": tables.add(s.tolist()), "count": len(s)} for name, s in spans.items()},
        "element_count": elements,
        "count_bytes": counter_bytes,
        "rows": layout.outputs[down],
        "row_step": row_step,
        "result_row_step": steps[down],
        "columns": columns,
        "column_step": 0 if across is None else layout.steps[across] // stride // itemsize,
        "result_column_step": 0 if across is None else steps[across],
        "run": run,
        "stride": stride,
        "levels": scratch.allocate(2 * elements),
        "entries": scratch.allocate(16 * elements * sorts),
        "inside": scratch.allocate(2 * elements * sorts),
        "ramps": scratch.allocate((machine.count_lanes(counter_bytes) + 1) * machine.vector),
        "counts": scratch.allocate((1 + columns) * kernels.get_histogram_bytes(counter_bytes)),
    }
    subtile = [n if i in (down, across) else 1 for i, n in enumerate(layout.outputs)]
    return MethodPlan(spec, subtile, steps, size)


def _choose_directions(call: RankCall) -> tuple[int | None, int | None]:
    """The axis along which sections slide, and the axis across the columns."""
    moving = [i for i in call.order if call.axes[i].window > 1]
    down = max(reversed(moving), key=lambda i: _compute_overlap(call, i), default=None)
    others = [i for i in moving if i != down]
    return down, max(others, key=lambda i: _compute_overlap(call, i), default=None)


def _compute_overlap(call: RankCall, i: int) -> float:
    """The number of windows along axis ``i`` that cover each position."""
    axis = call.axes[i]
    if axis.stride % axis.dilation:
        return 1
    return max(min(axis.extent / axis.stride, axis.count), 1)


def _compute_entering_fraction(call: RankCall, down: int) -> float:
    if call.footprint is None:
        return 1 / _compute_overlap(call, down)
    edges = np.diff(call.get_footprint_mask(), axis=down, prepend=False, append=False)
    return np.count_nonzero(edges) / 2 / call.taps


def _count_columns(call: RankCall, layout: RankTileLayout) -> tuple[int, int, int]:
    """The column counts per window, between consecutive windows, and per tile."""
    across = _choose_directions(call)[1]
    if across is None:
        return 1, 1, 1
    axis = call.axes[across]
    if call.footprint is None and axis.dilation == 1 and not layout.unfolded[across]:
        return axis.window, axis.stride, layout.lengths[across]
    return 1, 1, layout.outputs[across]


def _get_counter_bytes(call: RankCall) -> int:
    return 2 if call.taps < 2**15 else 4


def _get_scratch_bytes(call: RankCall, layout: RankTileLayout) -> int:
    itemsize = call.dtype.itemsize
    bytes_per_element = itemsize * (2 + call.has_masked_elements) + (
        BYTES_PER_SORTED_ELEMENT if itemsize > 1 else 2
    )
    histograms = _count_columns(call, layout)[2] * int(
        kernels.get_histogram_bytes(_get_counter_bytes(call))
    )
    return layout.size // itemsize * bytes_per_element + histograms


def _estimate_cycles(
    call: RankCall, layout: RankTileLayout, entering: float, machine: Machine
) -> float:
    (down, across), itemsize = _choose_directions(call), call.dtype.itemsize
    run, _, columns = _count_columns(call, layout)
    outputs, elements = math.prod(layout.outputs), layout.size // itemsize
    rows = layout.outputs[down or 0]
    planes = outputs // rows // (1 if across is None else layout.outputs[across])
    histogram = kernels.get_histogram_bytes(_get_counter_bytes(call))
    spill = 1 if columns * histogram <= machine.l1 else 1.3
    counted = call.taps / run * (1 + 2 * (rows - 1) * entering)
    sums = (rows if run > 1 else 1) * histogram / machine.vector
    cycles = planes * columns * spill * (counted * COUNT + sums * VECTOR_SUM)
    cycles += elements * LEVEL + outputs * SEARCH
    if itemsize > 1:
        cycles += elements * (SORT + itemsize) + outputs * (
            WALK + WALK_STEP * elements / kernels.LEVELS / 4
        )
    cycles *= 1 + 0.2 * ceil_div(_get_scratch_bytes(call, layout), machine.l2) ** 0.5
    tasks = costs.count_effective_tasks(count_tiles(call.counts, layout.outputs), machine)
    return float(cycles * tasks / math.prod(call.counts))
