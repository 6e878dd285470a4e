"""Plans for the weighted sum, maximum or minimum under any footprint."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from voxwin.plans.grids import build_grid, ceil_div, choose_even_tile, count_tiles
from voxwin.plans.halos import split_for_parallelism
from voxwin.plans.machine import Machine
from voxwin.plans.patches import build_axis_map
from voxwin.plans.plan import SCRATCH_LIMIT, Plan, Scratch, Tables
from voxwin.plans.sections import TILE, Part, Tap, split_footprint
from voxwin.plans.tap_groups import TapGroups
from voxwin.plans.taps import build_tap_table
from voxwin.runtime.isa import get_element_type, kernels
from voxwin.runtime.memory import Array
from voxwin.shapes import Axis, Shape

MAX_PIXEL_VECTORS = 4
ROW_L1_FRACTION, PLANE_L1_FRACTION, TILE_L2_FRACTION = 1 / 4, 1, 1 / 2
MIN_OUTPUTS_PER_HALO = (4, 4, 8)  # along z, y and x, while the scratch fits
LOAD_STORE_TAPS = 4  # the cost of loading and storing a position, in taps


class FootprintCall(NamedTuple):
    """One call on (N, C, z, y, x) arrays. Channels are tiled as pixels, so should be innermost."""

    planes: tuple[int, int]
    axes: tuple[Axis, ...]
    borders: tuple[str, ...]
    fill: int  # as bits
    op: str  # "sum", "max" or "min"
    footprint: bytes
    # Per footprint element: its index in ``groups`` for a sum, else its weight in
    # ``compute_dtype``.
    weights: bytes | None
    groups: TapGroups | None
    compute_dtype: np.dtype
    out_strides: Shape
    out_dtype: np.dtype


@functools.lru_cache(maxsize=64)  # A plan is as large as its footprint.
def plan_footprint(call: FootprintCall, machine: Machine) -> Plan:
    parts, itemsize = _build_parts(call), call.compute_dtype.itemsize
    extents = [*call.planes, *[axis.count for axis in call.axes]]
    halos = [axis.window - 1 for axis in call.axes]
    channels = choose_even_tile(extents[1], MAX_PIXEL_VECTORS * machine.count_lanes(itemsize))
    pixel_bytes = channels * itemsize
    taps = LOAD_STORE_TAPS + sum(len(part.taps) for part in parts.values())
    cycles = math.prod(extents) * taps / machine.count_lanes(itemsize)
    tile = _choose_tile(extents[2:], halos, pixel_bytes, len(parts), machine)
    volumes = count_tiles(extents[:2], (1, channels))
    tile = split_for_parallelism(extents[2:], tile, halos, volumes, cycles, machine)
    pitch = machine.round_up_to_vector((tile[2] + halos[2]) * pixel_bytes)
    plane = pitch * (tile[1] + halos[1])
    scratch, tables = Scratch(machine), Tables()
    loaded = scratch.allocate(plane * (tile[0] + halos[0]))
    starts, stages = {TILE: loaded["offset"]}, []
    for name, part in parts.items():
        halo = halos[1] * part.is_column
        result = scratch.allocate(pitch * (tile[1] + halo))
        starts[name] = result["offset"]
        table = _build_part_taps(call, part, starts, (plane, pitch, pixel_bytes))
        stages += [starts[name], halo, *table.tolist()]
    is_dense = (channels == 1 or call.out_strides[1] == itemsize) and call.out_strides[
        4
    ] == pixel_bytes
    spec = {
        "grid": build_grid(extents, [1, channels, *tile]),
        "borders": [
            build_axis_map(tables, axis._replace(window=1, count=axis.count + halo), border)
            for axis, halo, border in zip(call.axes, halos, call.borders, strict=True)
        ],
        "halos": halos,
        "op": kernels.Reduce[call.op.upper()],
        "type": get_element_type(call.compute_dtype),
        "fill": call.fill,
        "strides": [0, itemsize, 0, 0, 0, plane, pitch, pixel_bytes],
        "stages": tables.add(stages),
        "stage_count": len(parts),
        "stores": call.out_dtype != call.compute_dtype or not is_dense or channels < extents[1],
        "loaded": loaded,
        "result": result,
    }
    return Plan(kernels.pack_footprint_plan(spec), tables.to_array(), cycles, scratch)


def _build_parts(call: FootprintCall) -> dict[int, Part]:
    footprint = np.frombuffer(call.footprint, bool).reshape([axis.window for axis in call.axes])
    if call.weights is None:
        return split_footprint(footprint)
    return {0: Part([Tap(TILE, *index) for index in np.argwhere(footprint).tolist()])}


def _build_part_taps(
    call: FootprintCall, part: Part, starts: dict[int, int], pitches: Sequence[int]
) -> Array:
    taps = np.array(part.taps)
    offsets = taps[:, 1:] @ pitches + [starts[tap.part] for tap in part.taps]
    steps = taps[:, 0] == TILE
    if call.weights is None:
        return build_tap_table(offsets, steps, None, call.compute_dtype)
    if call.groups is None:
        return build_tap_table(
            offsets, steps, np.frombuffer(call.weights, call.compute_dtype), call.compute_dtype
        )
    offsets = offsets[np.frombuffer(call.weights, np.intp).argsort()]
    return build_tap_table(offsets, steps, call.groups.weights, call.compute_dtype, call.groups)


def _choose_tile(
    extents: Sequence[int], halos: Sequence[int], pixel_bytes: int, parts: int, machine: Machine
) -> list[int]:
    """Choose a tile whose planes stay in cache, yet are large relative to their halos."""
    task = machine.choose_task_bytes(
        math.prod(extents) * pixel_bytes, int(TILE_L2_FRACTION * machine.l2)
    )
    tile, size = [1] * 3, pixel_bytes
    for i, budget in (
        (2, ROW_L1_FRACTION * machine.l1),
        (1, PLANE_L1_FRACTION * machine.l1),
        (0, task),
    ):
        tile[i] = choose_even_tile(
            extents[i], max(int(budget / size), MIN_OUTPUTS_PER_HALO[i] * halos[i])
        )
        size *= tile[i]
    while max(tile) > 1:
        z, y, x = (size + halo for size, halo in zip(tile, halos, strict=True))
        if (z + parts) * y * machine.round_up_to_vector(x * pixel_bytes) <= SCRATCH_LIMIT // 4:
            break
        halo_overheads = [(halos[i] + 1) * MIN_OUTPUTS_PER_HALO[i] ** 2 / tile[i] for i in range(3)]
        # Tiles much smaller than their halos would save little scratch and repeat much work.
        splittable_axes = [i for i in range(3) if tile[i] > max(halos[i] // 4, 1)]
        if not splittable_axes:
            break
        axis = min(splittable_axes, key=halo_overheads.__getitem__)
        tile[axis] = ceil_div(tile[axis], 2)
    return tile
