"""The packed input tile: the scratch layout of the positions that a tile of outputs reads."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from voxwin.plans import costs
from voxwin.plans.conv.problem import Problem
from voxwin.plans.grids import choose_even_tile
from voxwin.plans.layouts import compute_dense_strides, get_inner_to_outer_axes
from voxwin.plans.machine import CACHE_LINE, compute_padded_pitch
from voxwin.plans.patches import build_axis_map
from voxwin.plans.plan import Scratch, Tables
from voxwin.shapes import Axis

# One run per tap is a candidate if sharing positions saves little over TYPICAL_OUTPUTS outputs,
# relative to a planar tile without halo (PLANAR_HALO) or to one run per tap (SHARED_POSITIONS).
TYPICAL_OUTPUTS, PLANAR_HALO, SHARED_POSITIONS = 16, 1.2, 0.9
# Short rows stream badly from memory. The cost of starting a row, in pixels and in elements.
ROW_START_PIXELS, ROW_START_ELEMENTS = 16, 64
# Up to this size a tile's axis doubles. Above it, the size divides the axis evenly.
SMALL_TILE = 4


class TileAxis(NamedTuple):
    """The layout of one tile axis. With ``runs`` of 0, positions keep their source order.

    Otherwise tap j reads run ``j % runs``, which holds every stride-th position, so that adjacent
    outputs read adjacent positions.
    """

    axis: Axis
    runs: int
    advance: int  # positions between consecutive outputs
    reach: int  # positions that one output spans

    @staticmethod
    def from_axis(axis: Axis, runs: int) -> TileAxis:
        unsized = TileAxis(axis, runs, 1 if runs else axis.stride, 0)
        return TileAxis(*unsized[:3], unsized.locate_tap(axis.window - 1)[1] + 1)

    def locate_tap(self, tap: int) -> tuple[int, int]:
        """The run and the position that ``tap`` of the first output reads."""
        axis, runs = self.axis, self.runs
        if not runs:
            return 0, tap * axis.dilation
        return tap % runs, tap // runs * runs * axis.dilation // axis.stride

    def count_positions(self, outputs: int) -> int:
        return (outputs - 1) * self.advance + self.reach

    def to_unfold_axis(self) -> Axis:
        size, _, stride, dilation, before, after, count = self.axis
        stride = stride if self.runs else 1
        return Axis(
            size, self.runs or 1, stride, dilation, before, after, self.count_positions(count)
        )


class InputTile:
    """The input for ``outputs``, an (n, z, y, x), packed or in place in a channels-last source."""

    def __init__(
        self,
        problem: Problem,
        axes: Sequence[TileAxis],
        outputs: Sequence[int],
        channels: int,
        channels_last: bool,
        in_place: bool,
    ) -> None:
        self.problem, self.axes, self.outputs = problem, axes, list(outputs)
        self.channels, self.channels_last, self.in_place = channels, channels_last, in_place
        itemsize, vector = problem.itemsize, problem.machine.vector
        positions = [
            axis.count_positions(size) for axis, size in zip(axes, outputs[1:], strict=True)
        ]
        sizes = [outputs[0], channels, *[axis.runs or 1 for axis in axes], *positions]
        self.row, self.elements = positions[2], math.prod(sizes)
        pixel_bytes = channels * itemsize if channels_last else itemsize
        if pixel_bytes % (4 * CACHE_LINE) == 0:
            pixel_bytes = compute_padded_pitch(pixel_bytes)
        elif pixel_bytes > vector:
            pixel_bytes = problem.machine.round_up_to_vector(pixel_bytes)
        self.strides = compute_dense_strides(sizes, (7, 6, 5, 0, 4, 3, 2), pixel_bytes)
        block = self.strides[2] * sizes[2]
        self.strides[1] = itemsize if channels_last else compute_padded_pitch(block)
        # The last vector of an output row may read past the last position.
        self.size = (block if channels_last else channels * self.strides[1]) + vector
        if in_place:
            dense = compute_dense_strides(
                get_source_shape(problem), get_inner_to_outer_axes(True), itemsize
            )
            self.size, self.strides = 0, [*dense[:2], 0, 0, 0, *dense[2:]]
        self.steps = [self.strides[0], 0]
        self.steps += [a.advance * step for a, step in zip(axes, self.strides[5:], strict=True)]
        moves = zip([outputs[0], 1, *outputs[1:]], self.steps, strict=True)
        self.flat_vectors = sum([(size - 1) * step for size, step in moves]) // vector + 1

    def compute_tap_offsets(self, taps: Sequence[Iterable[int]]) -> list[int]:
        """The byte offset of each (z, y, x) combination of ``taps``."""
        return compute_outer_sums(
            [
                run * self.strides[2 + i] + position * self.strides[5 + i]
                for run, position in locations
            ]
            for i, locations in enumerate(
                [map(a.locate_tap, t) for a, t in zip(self.axes, taps, strict=True)]
            )
        )

    def estimate_load_cost(self) -> float:
        problem, lanes = self.problem, self.problem.lanes
        if self.in_place:
            return self.elements / lanes + costs.IN_PLACE_SETUP_CALL
        step = self.axes[2].axis.stride if self.axes[2].runs else 1
        if self.channels_last and problem.source.channels_last:
            pixel_bytes = problem.groups * problem.in_channels * problem.itemsize
            run = self.channels * (self.row if step == 1 and self.strides[7] == pixel_bytes else 1)
            cycles = (
                costs.PIXELS_FROM_MEMORY * step * costs.estimate_move(self.elements, lanes, run)
            )
        elif problem.source.channels_last:
            cycles = (1 + step / 2) * costs.estimate_move(
                self.elements, lanes, self.row, self.channels
            )
        else:
            across = self.channels * self.channels_last
            cycles = costs.estimate_move(self.elements, lanes, self.row, across, step)
        return cycles + costs.LOAD_CALL

    def build_spec(self, tables: Tables, scratch: Scratch, spacing: int) -> dict[str, Any]:
        problem = self.problem
        is_large = problem.batch * self.strides[0] > problem.machine.l3 // 2
        return {
            "maps": [
                build_axis_map(tables, axis.to_unfold_axis(), problem.border) for axis in self.axes
            ],
            "advance": [axis.advance for axis in self.axes],
            "reach": [axis.reach for axis in self.axes],
            "strides": self.strides,
            "steps": self.steps,
            "in_place": self.in_place,
            "prefetches": self.in_place and is_large,
            "before": [axis.axis.before for axis in self.axes],
            "spacing": spacing,
            "buffer": scratch.allocate(self.size),
        }


def get_source_shape(problem: Problem) -> list[int]:
    return [
        problem.batch,
        problem.groups * problem.in_channels,
        *[axis.size for axis in problem.axes],
    ]


def compute_outer_sums(lists: Iterable[Sequence[int]]) -> list[int]:
    """Every sum of one offset from each list, in row-major order."""
    sums = [0]
    for offsets in lists:
        sums = [total + offset for total in sums for offset in offsets]
    return sums


def list_axis_layouts(problem: Problem, planar: bool) -> Iterator[tuple[TileAxis, ...]]:
    """The candidate layouts of the three axes.

    In a ``planar`` tile the lanes are spatial, so adjacent outputs must read adjacent positions.
    """
    options = []
    for axis in problem.axes:
        min_runs = min(axis.window, axis.stride // math.gcd(axis.stride, axis.dilation))
        shared, outputs = (
            TileAxis.from_axis(axis, min_runs * planar),
            min(axis.count, TYPICAL_OUTPUTS),
        )
        max_positions = (PLANAR_HALO if planar else SHARED_POSITIONS * axis.window) * outputs
        is_wasteful = (
            shared.count_positions(outputs) > max_positions and axis.window * axis.stride > 1
        )
        has_alternative = is_wasteful and shared.runs != axis.window
        options.append(
            [shared, TileAxis.from_axis(axis, axis.window)] if has_alternative else [shared]
        )
    return itertools.product(*options)


def grow_tile(
    problem: Problem,
    axes: Sequence[TileAxis],
    max_positions: int,
    max_outputs: int,
    units: Sequence[int],
) -> list[int]:
    """The largest (n, z, y, x) within both limits. Prefers whole units, long rows, small halos."""
    extents = [problem.batch, *problem.counts]
    advances, reaches = [1, *[a.advance for a in axes]], [1, *[a.reach for a in axes]]
    halos = [reach / advance - 1 for advance, reach in zip(advances, reaches, strict=True)]
    is_channels_last = problem.source.channels_last and problem.out.channels_last
    halos[3] += ROW_START_PIXELS if is_channels_last else ROW_START_ELEMENTS
    tile, spans, outputs = [1, 1, 1, 1], list(reaches), 1
    positions = math.prod([axis.runs or 1 for axis in axes]) * math.prod(spans)
    # The priority of each axis that can still grow.
    priorities = {i: (units[i] > 1, halos[i]) for i in (3, 2, 1, 0) if extents[i] > 1}
    while priorities:
        i = max(priorities, key=priorities.__getitem__)
        size = max(2 * tile[i], units[i])
        if size > max(SMALL_TILE, units[i]):
            size = choose_even_tile(extents[i], size + 1, units[i])
        size = min(size, extents[i])
        span = (size - 1) * advances[i] + reaches[i]
        outputs, positions = outputs // tile[i] * size, positions // spans[i] * span
        if outputs > max_outputs or positions > max_positions or size == tile[i]:
            break
        tile[i], spans[i], priorities[i] = size, span, (size < units[i], halos[i] / size)
        if size == extents[i]:
            del priorities[i]
    return tile
