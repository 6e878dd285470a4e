"""Plans for sum, maximum and minimum pooling, separable filters, and the transpose of the sum."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from voxwin.plans.elements import get_extreme_value, to_bits
from voxwin.plans.grids import build_grid, choose_even_tile, count_tiles
from voxwin.plans.halos import halve_tile, split_for_parallelism
from voxwin.plans.machine import Machine
from voxwin.plans.plan import SCRATCH_LIMIT, Plan, Scratch, Tables, cached
from voxwin.plans.pool.arrangement import Arrangement, PoolCall, arrange_axes
from voxwin.plans.pool.orders import TRANSPOSED_RUN_BYTES
from voxwin.plans.separable import Separable
from voxwin.runtime.isa import get_element_type, kernels
from voxwin.shapes import Axis

SOURCE, OUT, INDICES = range(3)
BUFFERED_L1_RATIO = 4  # the results that are stored at once, as a multiple of the L1 size
BYTES_PER_CYCLE, CYCLES_PER_ROW = 6, 40


@cached
def plan_pooling(call: PoolCall, machine: Machine) -> Plan:
    return _plan(call, call.planes[1], machine)


def _plan(call: PoolCall, max_pixel_size: int, machine: Machine) -> Plan:
    arranged = arrange_axes(call, max_pixel_size, machine)
    all_passes, itemsize = (
        [line.axis_pass for line in arranged.lines],
        arranged.compute_dtype.itemsize,
    )
    pixel_bytes = arranged.pixel_size * itemsize
    # The passes derive an index from its pixel's address.
    dense_axes = (2 if arranged.rows_are_signals else 3) if call.index_itemsize else 1
    in_place = call.source_dtype == arranged.compute_dtype and arranged.is_dense(
        SOURCE, itemsize, dense_axes
    )
    passes = Separable.from_passes(
        all_passes[2:], pixel_bytes, arranged.compute_dtype, not in_place, machine
    )
    total = math.prod([max(each.sources, each.outputs) for each in all_passes]) * pixel_bytes
    streams = arranged.pixel_size == 1 and not (passes.loads and passes.separate_z)
    task_bytes = machine.choose_task_bytes(total, machine.l2 if streams else None)
    tile, size = passes.choose_tile(task_bytes)
    if _stores_across_planes(call, arranged):
        out_itemsize = call.out_dtype.itemsize
        tile[0] = choose_even_tile(
            all_passes[2].outputs,
            TRANSPOSED_RUN_BYTES // out_itemsize,
            machine.count_lanes(out_itemsize),
        )
        tile[1] = choose_even_tile(
            all_passes[3].outputs, machine.l2 // 2 // (tile[0] * tile[2] * pixel_bytes)
        )
    channels = choose_even_tile(all_passes[1].outputs, int(task_bytes / size))
    samples = choose_even_tile(all_passes[0].outputs, int(task_bytes / size / channels))
    extents = [each.outputs for each in all_passes]
    cycles = total / BYTES_PER_CYCLE + CYCLES_PER_ROW * math.prod(extents[:4])
    halos = [each.count_sources(1) / each.advance - 1 for each in passes.passes]
    volumes = count_tiles(extents[:2], (samples, channels))
    tile = split_for_parallelism(
        extents[2:], tile, [max(each, 0) for each in halos], volumes, cycles, machine
    )
    while True:
        spec, tables, scratch = _build_spec(call, arranged, passes, tile)
        if scratch.size <= SCRATCH_LIMIT // 2 or max(tile) == 1:
            break
        tile = halve_tile(tile, halos)
    if scratch.size > SCRATCH_LIMIT and passes.loads and arranged.pixel_size > 1:
        return _plan(call, arranged.pixel_size // 2, machine)
    spec["grid"] = build_grid(extents, [samples, channels, *tile])
    return Plan(
        kernels.pack_pool_plan(spec),
        tables.to_array(),
        cycles * (2 if call.index_itemsize else 1),
        scratch,
    )


def _stores_across_planes(call: PoolCall, arranged: Arrangement) -> bool:
    """Whether the result's rows run along z, so that a tile must be deep and be stored at once."""
    z = arranged.lines[2]
    return z.axis_pass.outputs > 1 and abs(z.strides[OUT]) == call.out_dtype.itemsize


def _build_spec(
    call: PoolCall, arranged: Arrangement, passes: Separable, tile: Sequence[int]
) -> tuple[dict[str, Any], Tables, Scratch]:
    """The kernel's plan, without its grid."""
    compute_dtype, pixel_bytes, tables = arranged.compute_dtype, passes.pixel_bytes, Tables()
    scratch, values = Scratch(passes.machine), []

    def allocate_values(size: int) -> dict[str, int]:
        values.append({"size": size})
        return values[-1]

    planes, rows, width = passes.count_sources(tile)
    length, divisor = tile[2] * pixel_bytes, call.divisor or _get_constant_divisor(call, passes)
    stores = call.out_dtype != compute_dtype or not arranged.is_dense(
        OUT, compute_dtype.itemsize, 1
    )
    stores |= call.index_itemsize > 0
    stores_indices = call.index_itemsize > 0 and not arranged.is_dense(
        INDICES, call.index_itemsize, 1
    )
    buffered_planes = (
        1
        if not stores
        else max(min(BUFFERED_L1_RATIO * passes.machine.l1 // (tile[1] * length), tile[0]), 1)
    )
    buffered_planes = tile[0] if _stores_across_planes(call, arranged) else buffered_planes
    identity = 0 if call.op == "sum" else get_extreme_value(call.out_dtype, call.op == "min")
    reducer = {
        "op": kernels.Reduce[call.op.upper()],
        "type": get_element_type(compute_dtype),
        "itemsize": compute_dtype.itemsize,
        "pixel_bytes": pixel_bytes,
        "identity": to_bits(identity, compute_dtype),
        "index_gap": 0,
        "vectors": allocate_values(kernels.RUN_BYTES),
    }
    size = math.prod(call.get_shape(False)) * compute_dtype.itemsize
    streaming = passes.plan_prefetch(
        arranged.get_strides(OUT if call.transposed else SOURCE)[2], size
    )
    streaming["dst_prefetch_offset"] *= not stores
    dtypes = call.source_dtype, call.out_dtype, np.dtype(f"i{call.index_itemsize or 8}")
    spec: dict[str, Any] = {
        "passes": {
            "reducer": reducer,
            **passes.build_spec(tile, streaming, tables, scratch.allocate, allocate_values),
        },
        "divisors": {
            "count_padding": call.count_padding,
            "constant": divisor,
            "along_x": scratch.allocate(
                0 if divisor else width * pixel_bytes if call.transposed else length
            ),
        },
        "index": _build_index_spec(call, arranged),
        **{
            name: {"type": get_element_type(dtypes[array]), "strides": arranged.get_strides(array)}
            for name, array in (("src", SOURCE), ("out", OUT), ("indices", INDICES))
        },
        "channels": arranged.channels,
        "stores": stores,
        "planes_per_store": buffered_planes,
        "stores_indices": stores_indices,
        "result": allocate_values((stores or divisor != 1) * buffered_planes * tile[1] * length),
        "result_indices": scratch.allocate(
            stores_indices
            * buffered_planes
            * tile[1]
            * tile[2]
            * arranged.pixel_size
            * call.index_itemsize
        ),
        "expanded": scratch.allocate(
            (call.transposed and not passes.only_x) * planes * rows * length
        ),
    }
    spec["passes"]["src"]["fill"] = call.fill
    start = scratch.size
    for region in values:
        region |= scratch.allocate(region["size"])
    if call.index_itemsize:
        reducer["index_gap"] = scratch.size - start
        for region in values:
            scratch.allocate(region["size"])
    return spec, tables, scratch


def _get_constant_divisor(call: PoolCall, passes: Separable) -> int:
    """The element count of every window, or 0 if the counts differ."""
    element_count = 1
    for axis in [each.axis for each in passes.passes]:
        if not isinstance(axis, Axis):
            return 0
        start, stop = axis.get_span(0, axis.count)
        if start < 0 and not call.count_padding:
            return 0
        if stop > axis.size + axis.after * call.count_padding:
            return 0
        element_count *= axis.window
    return element_count if element_count < 2**63 else 0


def _build_index_spec(call: PoolCall, arranged: Arrangement) -> dict[str, int]:
    pixel_size = arranged.pixel_size
    shift = (pixel_size & -pixel_size).bit_length() - 1
    return {
        "itemsize": call.index_itemsize,
        "row": arranged.rows_are_signals * arranged.lines[-1].axis_pass.sources * pixel_size,
        "shift": shift,
        "inverse": pow(pixel_size >> shift, -1, 2**64),
    }
