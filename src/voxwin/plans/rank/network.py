"""Plans for selection networks."""

import math
from typing import Any

import numpy as np

from voxwin.plans.grids import ceil_div, fill_tile, round_up
from voxwin.plans.machine import Machine
from voxwin.plans.plan import Scratch, Tables
from voxwin.plans.rank.sorting_network import Network, Wire, build_network
from voxwin.plans.rank.tiles import AXES, MethodPlan, RankCall, RankTileLayout, build_tile_layout
from voxwin.runtime.isa import kernels

KIND = kernels.RankMethod.NETWORK
BLOCK, MAX_BLOCKS = kernels.NETWORK_BLOCK_BYTES, 4
MAX_TAPS = 1024
LONG_LINE = 8 * BLOCK
CYCLES_PER_COMPARATOR = 2.5  # of two vectors


def choose_tile(call: RankCall, machine: Machine) -> tuple[float, RankTileLayout] | None:
    """The cycles per output and the tile; or None if the method does not apply."""
    itemsize, taps = call.dtype.itemsize, call.taps
    # A lane counts a mode's run length, and a window's unmasked elements.
    max_lane_count = (
        127 if call.rank == kernels.Statistic.MODE else 255 if call.has_masked_elements else 0
    )
    if taps > MAX_TAPS or (itemsize == 1 and 0 < max_lane_count < taps):
        return None
    element_count = max(machine.l1 // (2 if taps < 16 else 1) // itemsize, 1)
    layout = build_tile_layout(call, fill_tile(call.counts, call.order, element_count))
    while layout.size > machine.l2 // 2 and element_count * itemsize > BLOCK:
        element_count //= 2
        layout = build_tile_layout(call, fill_tile(call.counts, call.order, element_count))
    subtile, line = _choose_line(call, layout)
    shares_columns = _choose_column_axis(call, layout) is not None and not call.has_masked_elements
    comparators = taps * math.log2(taps) ** 2 * (0.09 if shares_columns else 0.18) + taps
    vectors = round_up(line, BLOCK) / machine.vector / math.prod(subtile)
    return comparators * CYCLES_PER_COMPARATOR * vectors, layout


def plan_method(
    call: RankCall,
    layout: RankTileLayout,
    keys: int,
    tables: Tables,
    scratch: Scratch,
    machine: Machine,
) -> MethodPlan:
    """``keys`` is the tile's offset in scratch."""
    footprint, across = call.get_footprint_mask(), _choose_column_axis(call, layout)
    offsets = layout.compute_offsets(footprint)
    columns = 0 * offsets if across is None else np.argwhere(footprint)[:, across]
    shift = 0 if across is None else layout.tap_steps[across]
    row_offsets, rows = np.unique(offsets - columns * shift, return_inverse=True)
    statistics = {kernels.Statistic.MODE: None, kernels.Statistic.MEDIAN: (call.taps - 1) // 2}
    rank = statistics.get(call.rank, call.rank)
    unmasked = build_network(tuple(sorted(zip(columns.tolist(), rows.tolist(), strict=True))), rank)
    masked = Network([], [], 0)
    if call.has_masked_elements:
        masked = build_network(tuple([(0, row) for row in range(call.taps)]), rank, True)
    wire_bytes = max(
        each.slots * _count_blocks(each, machine) * BLOCK for each in (unmasked, masked)
    )
    wires = scratch.allocate(wire_bytes + BLOCK)

    def build_network_spec(network: Network, overlap: int) -> dict[str, Any]:
        pitch = _count_blocks(network, machine) * BLOCK

        def get_slot_offset(slot: int | None) -> int:
            return -1 if slot is None else wires["offset"] + slot * pitch

        def encode_wire(wire: Wire) -> int:
            if wire[0] < 0:
                return 2 * (keys + int(row_offsets[-1 - wire[0]]) + wire[1] * shift) + 1
            return 2 * (get_slot_offset(wire[0]) + wire[1] * shift)

        steps = [
            (encode_wire(a), encode_wire(b), get_slot_offset(low), get_slot_offset(high))
            for a, b, low, high in network[0]
        ]
        finals = tables.add(map(encode_wire, network.finals))
        return {
            "comparators": {"first": tables.add_rows(steps), "count": len(steps)},
            "output_wires": {"first": finals, "count": len(network.finals) // 2},
            "blocks": pitch // BLOCK,
            "advance": pitch - overlap,
        }

    subtile, line = _choose_line(call, layout)
    spec = {
        "line": line,
        "taps": tables.add(offsets.tolist()),
        "unmasked": build_network_spec(unmasked, int(columns.max()) * shift),
        "masked": build_network_spec(masked, 0),
        "copies": wires,
        "valid_counts": scratch.allocate(MAX_BLOCKS * BLOCK),
    }
    steps, size = list(layout.steps), round_up(line, BLOCK) + 2 * BLOCK
    for i in call.order:
        if subtile[i] < layout.outputs[i]:
            steps[i], size = size, size * layout.outputs[i]
    return MethodPlan(spec, subtile, steps, size)


def _choose_line(call: RankCall, layout: RankTileLayout) -> tuple[list[int], int]:
    """The outputs of a line, and its bytes. Its lanes continue through the padding between rows."""
    subtile, line = [1 for _ in AXES], call.dtype.itemsize
    for i in call.order:
        if line < LONG_LINE:
            subtile[i], line = layout.outputs[i], line + (layout.outputs[i] - 1) * layout.steps[i]
    return subtile, line


def _choose_column_axis(call: RankCall, layout: RankTileLayout) -> int | None:
    """The axis along which windows share their sorted columns."""
    for i in call.order:
        reach = (call.axes[i].window - 1) * layout.tap_steps[i]
        if not layout.unfolded[i] and 0 < reach <= BLOCK // 2:
            return i
    return None


def _count_blocks(network: Network, machine: Machine) -> int:
    return min(ceil_div(machine.l1 // 2, BLOCK * max(network.slots, 1)), MAX_BLOCKS)
