"""Plans for nearest and linear resampling, and for their transposes."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from voxwin.plans.grids import build_grid, ceil_div, choose_even_tile, fill_tile
from voxwin.plans.layouts import has_channels_last, pad_to_rank3
from voxwin.plans.machine import Machine, compute_padded_pitch
from voxwin.plans.plan import Plan, Scratch
from voxwin.plans.pointwise.interpolation import (
    Interpolation,
    Taps,
    build_tap_rule,
    compute_resampling_taps,
)
from voxwin.plans.pointwise.permutations import WORD, build_permutation_terms, get_term_bytes
from voxwin.runtime.isa import get_element_type, kernels
from voxwin.runtime.memory import Array
from voxwin.shapes import Bins

N, C, Z, Y, X = range(5)
BYTES_PER_CYCLE = 8
SHORT_ROW_VECTORS = 4  # such a row takes no longer to compute than to set up
MAX_MERGED_ROWS = 64
X_FIRST_ROW_RATIO = 3  # the ratio of output to source rows from which x is resampled first
MIN_DEPTH = 8  # source planes in a tile that is split along z, since adjacent tiles overlap
LONG_AXIS = 4096
# The matrix of a longer row is not cached: each task computes the taps that it needs on the fly.
MAX_CACHED_ROW = 2**15
ON_THE_FLY_ELEMENTS = 2048  # in one task's part of such a row
MAX_PERIODIC_FACTOR = 16  # the largest scale factor whose tiles share one tap table
MAX_EXACT_SIZE = 2**22  # up to this size, float32 represents every pixel center exactly
MIN_PERMUTED_ROWS = 8  # to amortize a task's conversion of its taps into permutations

UNIT = Taps(np.zeros(1, np.intp), np.zeros(1, np.intp), np.ones(1))

# An array's shape, strides and dtype.
ArrayMetadata = tuple[tuple[int, ...], tuple[int, ...], np.dtype]


class _Problem(NamedTuple):
    """The (n, c, z, y, x) source and output sizes, and the matrices along z, y and x."""

    src_extents: list[int]
    extents: list[int]
    matrices: list[Taps]
    pixel_size: int  # elements per position: the channel count if channels-last, else 1
    itemsize: int

    def merge_last_axes(self) -> _Problem:
        """The problem with y and x flattened into one axis."""
        (z, y, x), both_sizes = self.matrices, (self.src_extents, self.extents)
        src_extents, extents = ([*sizes[:Y], 1, sizes[Y] * sizes[X]] for sizes in both_sizes)
        plane = y.compute_kronecker_product(x, self.extents[X], self.src_extents[X])
        return self._replace(src_extents=src_extents, extents=extents, matrices=[z, UNIT, plane])


def plan_resample(source: ArrayMetadata, out: ArrayMetadata, *rest: Any) -> Plan:
    """Tables grow with the axis sizes, so few plans with long axes are cached."""
    is_long = max(source[0][2:] + out[0][2:]) > LONG_AXIS
    return (_plan_long if is_long else _plan_short)(source, out, *rest)


def _plan(
    source: ArrayMetadata,
    out: ArrayMetadata,
    interpolation: Interpolation,
    transposed: bool,
    precision: np.dtype,
    machine: Machine,
) -> Plan:
    """Positions are computed as for data of the dtype ``precision``."""
    copies = interpolation.mode != "linear" and not transposed
    compute_dtype = out[2] if copies else np.dtype(f"f{max(out[2].itemsize, WORD)}")
    channels_last = has_channels_last(*(source if transposed else out)[:2])
    src_extents, extents = (
        [*shape[:2], *pad_to_rank3(shape[2:], 1)] for shape, _, _ in (source, out)
    )
    both_sizes = (out[0][2:], source[0][2:]) if transposed else (source[0][2:], out[0][2:])
    axes = list(
        zip(map(Bins, *both_sizes, strict=True), interpolation.scales or [0] * 3, strict=False)
    )
    rule = build_tap_rule(*axes[-1], interpolation, precision, transposed)
    on_the_fly = max(src_extents[X], extents[X]) > MAX_CACHED_ROW
    matrices = [
        compute_resampling_taps(axis, scale, interpolation, precision)
        for axis, scale in axes[: len(axes) - on_the_fly]
    ]
    matrices = [m.transpose() if transposed else m for m in matrices]
    matrices = list(pad_to_rank3(matrices + [UNIT] * on_the_fly, UNIT))
    problem = _Problem(
        src_extents, extents, matrices, extents[C] if channels_last else 1, compute_dtype.itemsize
    )

    is_periodic = on_the_fly and _is_periodic(rule)
    permutes = problem.pixel_size * problem.itemsize < machine.vector and (
        not on_the_fly or is_periodic or _should_permute(problem)
    )
    applies_rule = (
        on_the_fly
        and not permutes
        and problem.pixel_size == 1
        and problem.itemsize == out[2].itemsize == WORD
    )
    merges = permutes and not on_the_fly and _should_merge(problem, source, out, machine)
    problem = problem.merge_last_axes() if merges else problem
    is_x_first = not copies and _should_resample_x_first(problem, machine)
    has_outer_taps = any(taps is not UNIT for taps in problem.matrices[:2])
    blends = not copies and ((has_outer_taps and not is_x_first) or source[2] != compute_dtype)

    tile, scratch = _choose_tile(problem, permutes, on_the_fly, machine), Scratch(machine)
    spans = list(
        map(_compute_spans, problem.matrices[:2], problem.extents[Z:X], tile[Z:X], strict=True)
    )
    spans.append(
        _compute_spans_from_rule(rule, extents[X], tile[X])
        if on_the_fly
        else _compute_spans(problem.matrices[2], problem.extents[X], tile[X])
    )
    box = [*tile[:Z], *[int(each[:, 1].max()) for each in spans]]
    max_taps = 2 * (box if transposed else tile)[X]
    # Positions near the ends of an axis have different taps, and the last tile may be short.
    periodic_tiles = (
        max(len(spans[2]) - 3, 0) if is_periodic and tile[X] % (2 * MAX_PERIODIC_FACTOR) == 0 else 0
    )
    tables: list[Array] = []
    for axis, taps, axis_spans in zip((Z, Y, X), problem.matrices, spans, strict=True):
        if on_the_fly and axis == X:
            starts, entries = _compute_taps_from_rule(
                rule, tile[X] if periodic_tiles else 0, max_taps
            )
        else:
            starts, entries = _build_tap_table(taps, problem.extents[axis], problem.itemsize)
        if permutes and axis == X:
            starts, entries = build_permutation_terms(
                starts, entries, problem.pixel_size, problem.itemsize, machine
            )
        tables += axis_spans.ravel(), starts, entries.ravel()
    offsets = np.cumsum([0, *map(len, tables[:-1])]).reshape(3, 3).tolist()

    loads, stores = (not _has_dense_rows(array, channels_last) for array in (source, out))
    pitch = compute_padded_pitch(box[X] * problem.pixel_size * problem.itemsize + machine.vector)
    rows = min(
        math.prod((box if is_x_first else tile)[:X]) // problem.pixel_size, kernels.RESAMPLED_BAND
    )
    tap_list_bytes = [(tile[X] + 1) * kernels.INDEX_BYTES, 2 * max_taps * kernels.INDEX_BYTES]
    permutation_bytes = get_term_bytes(
        tile[X], max_taps, problem.pixel_size, problem.itemsize, machine
    )
    spec = {
        "grid": build_grid(problem.extents, tile),
        "type": get_element_type(compute_dtype),
        "copies": copies,
        "blends": blends,
        "permutes": permutes,
        "channels_last": channels_last,
        "merges": merges,
        "matrices": [{"spans": a, "starts": b, "entries": c} for a, b, c in offsets],
        "rule": rule,
        "periodic_tiles": periodic_tiles,
        "applies_rule": applies_rule,
        "listed": [scratch.allocate(size * on_the_fly) for size in tap_list_bytes],
        "permuted": [scratch.allocate(size * on_the_fly * permutes) for size in permutation_bytes],
        "pitch": pitch,
        "blended": scratch.allocate(rows * pitch * blends),
        "intermediate": scratch.allocate(
            math.prod(box[:X]) * tile[X] * problem.itemsize * is_x_first
        ),
        "loaded": scratch.allocate(math.prod(box) * problem.itemsize * loads),
        "stored": scratch.allocate(math.prod(tile) * problem.itemsize * stores),
    }
    cycles = (math.prod(src_extents) + math.prod(extents)) * problem.itemsize / BYTES_PER_CYCLE
    return Plan(kernels.pack_resample_plan(spec), np.concatenate(tables), cycles, scratch)


_plan_short, _plan_long = functools.lru_cache(1024)(_plan), functools.lru_cache(16)(_plan)


def _has_dense_rows(array: ArrayMetadata, channels_last: bool) -> bool:
    """Whether the last axis is dense, together with the channels if ``channels_last``."""
    shape, strides, dtype = array
    steps = {C: 1, -1: shape[C]} if channels_last else {-1: 1}
    return all(shape[i] == 1 or strides[i] == step * dtype.itemsize for i, step in steps.items())


def _count_row_vectors(problem: _Problem, machine: Machine) -> float:
    return (
        max(problem.src_extents[X], problem.extents[X])
        * problem.pixel_size
        / machine.count_lanes(max(problem.itemsize, WORD))
    )


def _is_periodic(rule: dict[str, Any]) -> bool:
    """Whether the factor is a power of two, so that no position along the row is rounded."""
    step, size, count = rule["step"], rule["size"], rule["count"]
    is_exact = math.frexp(step)[0] == 0.5 and max(size, count) <= MAX_EXACT_SIZE
    return is_exact and max(step, 1 / step) <= MAX_PERIODIC_FACTOR and count == size // step


def _should_permute(problem: _Problem) -> bool:
    """Whether there are enough long rows, and few enough taps per vector, to use permutations."""
    has_few_taps = (
        problem.src_extents[X] * problem.pixel_size <= problem.extents[X] * ON_THE_FLY_ELEMENTS // 8
    )
    return has_few_taps and math.prod(problem.extents[:X]) >= MIN_PERMUTED_ROWS * problem.pixel_size


def _should_merge(
    problem: _Problem, source: ArrayMetadata, out: ArrayMetadata, machine: Machine
) -> bool:
    """Whether the last two axes are dense, and the rows are short even counting all their taps."""
    _, y, x = problem.matrices
    taps = max(y.src_indices.size * x.src_indices.size / math.prod(problem.extents[Y:]), 1)
    has_short_rows = (
        y is not UNIT and taps * _count_row_vectors(problem, machine) < SHORT_ROW_VECTORS
    )
    return has_short_rows and all(
        shape[-1] > 1 and shape[-2] <= MAX_MERGED_ROWS and strides[-2] == shape[-1] * strides[-1]
        for shape, strides, _ in (source, out)
    )


def _should_resample_x_first(problem: _Problem, machine: Machine) -> bool:
    """The pass along x is the more expensive, but memory idles while it runs separately."""
    growth = math.prod(problem.extents[Z:X]) / math.prod(problem.src_extents[Z:X])
    return growth >= X_FIRST_ROW_RATIO or (
        growth > 1 and _count_row_vectors(problem, machine) <= SHORT_ROW_VECTORS
    )


def _choose_tile(
    problem: _Problem, permutes: bool, on_the_fly: bool, machine: Machine
) -> list[int]:
    """Choose consecutive rows whose source planes stay in cache until their last use."""
    src_extents, extents, band = problem.src_extents, problem.extents, kernels.RESAMPLED_BAND
    # The larger of the output and the source along each axis.
    size = math.prod(map(max, src_extents, extents, strict=True)) * problem.itemsize
    pixel_count = (
        math.prod(extents)
        // problem.pixel_size
        * machine.choose_task_bytes(size, machine.l2)
        // size
    )
    blended = (
        2
        * machine.l1
        * extents[X]
        // (band * src_extents[X] * problem.pixel_size * problem.itemsize)
    )
    if on_the_fly:
        blended = min(
            blended,
            ON_THE_FLY_ELEMENTS
            * extents[X]
            // max(src_extents[X], extents[X])
            // problem.pixel_size,
        )
    # Align each tile to a vector, and to the period of the taps.
    step = (2 * MAX_PERIODIC_FACTOR if on_the_fly else machine.count_lanes(WORD)) if permutes else 1
    width = min(choose_even_tile(extents[X], min(blended, pixel_count // band), step), extents[X])
    rows = max(pixel_count // width, band)
    depth = min(ceil_div(MIN_DEPTH * extents[Z], src_extents[Z]), extents[Z], math.isqrt(rows))
    height = choose_even_tile(extents[Y], rows // depth)
    n, c, z = fill_tile(
        [extents[N], extents[C] // problem.pixel_size, extents[Z]], (Z, C, N), rows // height
    )
    return [n, c * problem.pixel_size, z, height, width]


def _compute_spans(taps: Taps, extent: int, tile: int) -> Array:
    """Each tile's first source position and source count. A tile without taps reads any one."""
    starts = np.searchsorted(taps.dst_indices, np.arange(0, extent, tile))
    read = np.append(taps.src_indices, taps.src_indices[-1])
    first, last = np.minimum.reduceat(read, starts), np.maximum.reduceat(read, starts)
    return np.stack([first, last - first + 1], 1)


def _compute_spans_from_rule(rule: dict[str, Any], extent: int, tile: int) -> Array:
    """Like :func:`_compute_spans`, for an axis whose taps are computed on the fly."""
    spans = np.empty((ceil_div(extent, tile), 2), np.intp)
    kernels.list_resampling_spans(rule, tile, spans)
    return spans


def _compute_taps_from_rule(rule: dict[str, Any], tile: int, max_taps: int) -> tuple[Array, Array]:
    """The taps of the second tile, in the format of :func:`_build_tap_table`."""
    starts, taps = np.zeros(tile + 1, np.intp), np.zeros((max_taps, 2), np.intp)
    if tile:
        kernels.list_resampling_taps(rule, tile, starts, taps)
    return starts, taps[: starts[-1]]


def _build_tap_table(taps: Taps, extent: int, itemsize: int) -> tuple[Array, Array]:
    """The index of each output position's first ``Tap``, and the taps."""
    weights = taps.weights.astype("f8") if itemsize == 8 else taps.weights.astype("f4").repeat(2)
    starts = np.bincount(taps.dst_indices + 1, minlength=extent + 1).cumsum()
    return starts, np.stack([taps.src_indices, weights.view(np.intp)], 1)
