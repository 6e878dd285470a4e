"""Plans for batch, group and instance norm, and for their gradients."""

import math
from typing import Any, NamedTuple

import numpy as np

from voxwin.plans.grids import (
    build_grid,
    ceil_div,
    choose_even_tile,
    count_tiles,
    fill_tile,
    pad_to_grid_rank,
)
from voxwin.plans.layouts import (
    compute_dense_strides,
    get_inner_to_outer_axes,
    has_channels_last,
    pad_to_rank3,
)
from voxwin.plans.machine import Machine
from voxwin.plans.plan import Plan, Scratch, cached
from voxwin.runtime.isa import get_element_type, kernels

BYTES_PER_CYCLE = 16
CYCLES_PER_CHANNEL = 30  # to finalize its statistics and compute its affine coefficients
MIN_RUN_BYTES = 8192  # contiguous, when a tile has only some of the planes
MIN_PIXEL_BYTES = 2048  # when a tile has only some of the channels
MIN_POSITIONS = 256  # per channel of a tile, to amortize its partial moments
MAX_CHANNELS = 1024  # in a channels-last tile, so that their sums stay in cache
MIN_ROW_VECTORS, MAX_ROW_VECTORS = 4, 16  # when a row holds several pixels
MIN_UTILIZATION = 0.8  # the fraction of the cores that unsplit tiles must keep busy
DOUBLE_BYTES = 8

# An array's strides and dtype.
ArrayMetadata = tuple[tuple[int, ...], np.dtype]


class Statistics(NamedTuple):
    """Which elements share a mean and a variance, and whether those are precomputed."""

    groups: int
    across_batch: bool
    is_precomputed: bool


@cached
def plan_norm(
    shape: tuple[int, ...],
    statistics: Statistics,
    x: ArrayMetadata,
    dy: ArrayMetadata | None,
    out: ArrayMetadata | None,
    machine: Machine,
) -> Plan:
    """Plans the gradient if ``dy`` is given, and only the reductions if ``out`` is None."""
    compute_dtype = np.dtype(np.float64 if x[1].itemsize == DOUBLE_BYTES else np.float32)
    extents, group = [*shape[:2], *pad_to_rank3(shape[2:], 1)], shape[1] // statistics.groups
    channels_last = has_channels_last(shape, x[0])
    tiler = _Tiler(extents, group, channels_last, x[1].itemsize * (1 + bool(dy)), machine)
    tile, split = tiler.choose_tile(statistics)

    storage_dtype = x[1] if all(a[1] == x[1] for a in (dy, out) if a) else compute_dtype
    staged = [
        bool(a and not _is_in_place(shape, a, channels_last, storage_dtype)) for a in (x, dy, out)
    ]
    scratch, workspace = Scratch(machine), Scratch(machine)
    blocks = _plan_blocks(tile, tiler, statistics.across_batch, staged, storage_dtype, scratch)
    width, partial_bytes = tile[1] * blocks["repeat"], kernels.NORM_PARTIAL_BYTES
    rows = count_tiles(extents, tile) // ceil_div(shape[1], tile[1])
    count = statistics.groups * (1 if statistics.across_batch else shape[0])
    sums = shape[1] * (1 if split else rows) * bool(dy)
    doubles = {
        **dict.fromkeys(["weight", "bias"], shape[1]),
        **dict.fromkeys(["mean", "variance", "rstd", "mean_gradient", "mean_product"], count),
        **dict.fromkeys(["weight_sums", "bias_sums"], sums),
    }
    partials = (workspace, rows * shape[1]) if split else (scratch, tile[1])
    spec = {
        "grid": build_grid(extents, tile),
        "blocks": {"type": get_element_type(compute_dtype), **blocks},
        "group": group,
        "across_batch": statistics.across_batch,
        "uses_given_statistics": statistics.is_precomputed,
        "split": split,
        "sums": [scratch.allocate(width * DOUBLE_BYTES + 2 * machine.vector) for _ in range(3)],
        "affine": [
            scratch.allocate(width * compute_dtype.itemsize + machine.vector) for _ in range(5)
        ],
        "partials": partials[0].allocate(partials[1] * partial_bytes),
        **{name: workspace.allocate(size * DOUBLE_BYTES) for name, size in doubles.items()},
    }
    moved_bytes = (
        math.prod(shape) * compute_dtype.itemsize * (1 + bool(dy)) * (3 - statistics.is_precomputed)
    )
    cycles = moved_bytes / BYTES_PER_CYCLE + count * group * CYCLES_PER_CHANNEL
    return Plan(kernels.pack_norm_plan(spec), None, cycles, scratch, workspace)


class _Tiler(NamedTuple):
    """Splits (n, c, z, y, x) into tiles of whole groups."""

    extents: list[int]
    group: int
    channels_last: bool
    itemsize: int  # bytes read per element
    machine: Machine

    def choose_tile(self, statistics: Statistics) -> tuple[list[int], bool]:
        """The tile, and whether a reduction is split across tiles."""
        machine, total = self.machine, math.prod(self.extents) * self.itemsize
        element_count = machine.choose_task_bytes(total) // self.itemsize
        unsplit_tile = self._choose_unsplit_tile(element_count, statistics.across_batch)
        tasks = count_tiles(self.extents, unsplit_tile)
        is_utilized = tasks >= MIN_UTILIZATION * machine.cores * ceil_div(tasks, machine.cores)
        # With one task each, fast cores would wait for slow ones.
        is_utilized &= tasks >= 2 * machine.cores or not machine.has_many_cores
        size = math.prod(unsplit_tile) * self.itemsize
        cache = machine.l2 // 2 if statistics.is_precomputed else machine.l3
        if size <= cache and (is_utilized or total <= machine.l2 // 4):
            return unsplit_tile, False
        if not statistics.is_precomputed:
            element_count = machine.choose_task_bytes(total, machine.l3 // 4) // self.itemsize
        split_tile = self._choose_split_tile(element_count, statistics.across_batch)
        if count_tiles(self.extents, split_tile) <= tasks:
            return unsplit_tile, False
        return split_tile, not statistics.is_precomputed

    def _choose_channel_step(self, across_batch: bool) -> int:
        """The minimum channels per tile, since memory is slow to read in short runs."""
        samples, channels, *spatial = self.extents
        if not self.channels_last:
            run = self.group * math.prod(spatial) * self.itemsize
            return min(self.group * ceil_div(MIN_RUN_BYTES, run), channels)
        size = (samples if across_batch else 1) * channels * math.prod(spatial) * self.itemsize
        min_channels = (
            ceil_div(MIN_PIXEL_BYTES, self.itemsize) if size <= self.machine.l3 else MAX_CHANNELS
        )
        step = math.lcm(self.group, self.machine.count_lanes(4))
        return min(choose_even_tile(channels, min_channels, step), channels)

    def _choose_unsplit_tile(self, element_count: int, across_batch: bool) -> list[int]:
        """A tile that contains every element of its reductions."""
        samples, channels, *spatial = self.extents
        step = self._choose_channel_step(across_batch)
        positions = (samples if across_batch else 1) * math.prod(spatial)
        max_count = min(element_count // positions, MAX_CHANNELS) // step * step
        width = min(choose_even_tile(channels, max(max_count, step), step), channels)
        if not across_batch:
            samples = choose_even_tile(samples, element_count // (positions * channels))
        return [samples, width, *spatial]

    def _choose_split_tile(self, element_count: int, across_batch: bool) -> list[int]:
        """A tile that is contiguous in memory."""
        samples, channels, *spatial = self.extents
        samples = samples if across_batch else 1
        if self.channels_last:
            width = self._choose_channel_step(across_batch)
            count = max(element_count // width, MIN_POSITIONS)
            tile = fill_tile([samples, 1, *spatial], get_inner_to_outer_axes(True), count)
            return [tile[0], width, *tile[2:]]
        groups = [samples, channels // self.group, *spatial]
        tile = fill_tile(groups, get_inner_to_outer_axes(False), element_count // self.group)
        return [tile[0], tile[1] * self.group, *tile[2:]]


def _is_in_place(
    shape: tuple[int, ...], array: ArrayMetadata, channels_last: bool, storage_dtype: np.dtype
) -> bool:
    """Whether ``array`` has ``storage_dtype`` and dense planes, or samples if channels-last."""
    (strides, dtype), spatial_axes = array, range(len(shape) - 1, 1, -1)
    order = [1, *spatial_axes] if channels_last else spatial_axes
    dense = compute_dense_strides(shape, order, storage_dtype.itemsize)
    return dtype == storage_dtype and all(shape[i] == 1 or strides[i] == dense[i] for i in order)


def _plan_blocks(
    tile: list[int],
    tiler: _Tiler,
    across_batch: bool,
    staged: list[bool],
    storage_dtype: np.dtype,
    scratch: Scratch,
) -> dict[str, Any]:
    machine, itemsize, order = (
        tiler.machine,
        storage_dtype.itemsize,
        get_inner_to_outer_axes(tiler.channels_last),
    )
    block = [tile[0] if across_batch else 1, *tile[1:]]
    if any(staged):
        element_count = machine.l1 // 2 // sum(staged) // itemsize
        block = fill_tile(block, order, max(element_count, tile[1] * tiler.channels_last))
    if not tiler.channels_last:
        block[0] = min(block[0], kernels.NORM_BAND)  # Each sample is a separate read stream.
    has_rows = tiler.channels_last and tile[1] == tiler.extents[1]
    return {
        "storage_type": get_element_type(storage_dtype),
        "channels_last": tiler.channels_last,
        "has_short_runs": tile[0] > block[0] > 1 and math.prod(tile[1:]) * itemsize < MIN_RUN_BYTES,
        "repeat": _choose_pixels_per_row(
            tile[1], math.prod(block[2:]), machine.count_lanes(max(itemsize, 4))
        )
        if has_rows
        else 1,
        "block": pad_to_grid_rank(block, 1),
        "strides": pad_to_grid_rank(compute_dense_strides(block, order, itemsize), 0),
        "staged": [scratch.allocate(math.prod(block) * itemsize * each) for each in staged],
    }


def _choose_pixels_per_row(channels: int, pixel_count: int, lanes: int) -> int:
    """The fewest pixels that fill vectors best and leave enough rows to amortize the setup."""
    max_count = max(min(MAX_ROW_VECTORS * lanes // channels, pixel_count // kernels.NORM_BAND), 1)

    def count_vectors_per_pixel(count: int) -> float:
        return max(ceil_div(count * channels, lanes), MIN_ROW_VECTORS) / count

    return min(range(1, max_count + 1), key=count_vectors_per_pixel)
