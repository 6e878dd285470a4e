"""Code common to Winograd's forms: blocks of tiles, and their transform stages in scratch."""

import math
from typing import Any

from voxwin.plans import costs
from voxwin.plans.conv.problem import Problem, format_shape
from voxwin.plans.conv.winograd.matrices import Tile, build_axis_matrices, compute_error_gain
from voxwin.plans.grids import build_grid, ceil_div, count_tiles, fill_tile
from voxwin.plans.machine import compute_padded_pitch
from voxwin.plans.patches import build_axis_map
from voxwin.plans.plan import Scratch, Tables
from voxwin.runtime.isa import kernels
from voxwin.runtime.memory import Array
from voxwin.shapes import Axis

STAGES = (("plane", "planes"), ("strip", "strips"), ("point", "points"))


class Tiling:
    """A problem divided into Winograd tiles."""

    def __init__(self, problem: Problem, axes: tuple[Tile, ...]) -> None:
        self.problem, self.axes, window = problem, axes, problem.window
        self.sizes = sizes = tuple([tile.outputs for tile in axes])
        self.points = [tile.points for tile in axes]
        self.gain = math.prod(map(compute_error_gain, axes))
        self.dilations = [axis.dilation if axis.window > 1 else 1 for axis in problem.axes]
        spans = zip(problem.counts, self.dilations, sizes, strict=True)
        self.counts = [ceil_div(count, dilation * size) for count, dilation, size in spans]
        # The steps between the positions of a tile, on the input side and the output side.
        strided = [d * s for d, s in zip(self.dilations, problem.strides, strict=True)]
        self.steps = (self.dilations, strided) if problem.transposed else (strided, self.dilations)
        # (dilation phases, depth slices, y tiles, x tiles)
        self.extents = [math.prod(self.dilations), problem.batch * self.counts[0], *self.counts[1:]]
        self.tiles = math.prod(self.extents)
        # The weight matrices that each of the z, y and x stages holds, and their total stores.
        z, y, x = self.points
        self.stage_matrices = [z * window[1] * window[2], y * window[2], x]
        self.matrix_stores = self.stage_matrices[0] + z * (self.stage_matrices[1] + y * x)

    def get_matrices(self) -> Array:
        return build_axis_matrices(self.axes, self.problem.itemsize)

    def count_positions(self, axis: int, tiles: int) -> int:
        """The number of input positions that ``tiles`` tiles cover along ``axis``."""
        outputs, window, stride = self.axes[axis]
        return (tiles * outputs - 1) * stride + window


class TileBlocks:
    """Blocks of about ``block`` tiles, of ``in_channels`` by ``out_channels`` each."""

    def __init__(self, tiling: Tiling, block: int, in_channels: int, out_channels: int) -> None:
        self.tiling, self.problem, self.in_channels, self.out_channels = (
            tiling,
            tiling.problem,
            in_channels,
            out_channels,
        )
        problem, sizes = self.problem, tiling.sizes
        self.block = _, depth_slices, y_tiles, x_tiles = fill_tile(tiling.extents, (3, 2, 1), block)
        self.blocks = count_tiles(tiling.extents, self.block)
        self.rows = tiling.tiles / self.blocks
        # The rows and columns of a depth slice, and the bytes per pixel, on each side.
        self.result = rows, columns = y_tiles * sizes[1], x_tiles * sizes[2]
        self.halo = tiling.count_positions(1, y_tiles), tiling.count_positions(2, x_tiles)
        self.pixel_bytes = [
            problem.machine.round_up_to_vector(n * problem.itemsize)
            for n in (in_channels, out_channels)
        ]
        planes = tiling.points[0] * depth_slices
        self.planes = (
            planes * self.halo[0] * self.halo[1] * self.pixel_bytes[0],
            planes * rows * columns * self.pixel_bytes[1],
        )
        self.weight_stages = sum(tiling.stage_matrices) * in_channels * self.pixel_bytes[1]

    def __str__(self) -> str:
        tiles = " ".join(str(tile) for tile in self.tiling.axes if tile.window > 1)
        phases = math.prod(self.problem.strides)
        tiles += f" on {phases} phases of the stride" * (phases > 1)
        return f"winograd {tiles}, blocks of {format_shape(self.block[1:])} tiles"

    def estimate_side_cost(self, is_input: bool) -> float:
        """The cycles to move and transform the input or the output side of a block."""
        problem, tiling, (_, _, y_tiles, x_tiles) = self.problem, self.tiling, self.block
        rows, columns = self.halo if is_input else self.result
        channels, operand = (
            (self.in_channels, problem.source) if is_input else (self.out_channels, problem.out)
        )
        (z, y, x), vectors = tiling.points, problem.count_vectors(channels)
        stores = z * (rows * columns * (z > 1) + y_tiles * y * (columns + x_tiles * x))
        positions = (z if is_input else tiling.sizes[0]) * rows * columns
        run = min(channels, problem.in_channels // problem.source_phases) if is_input else channels
        step = tiling.steps[not is_input][2]
        shape = (run,) if operand.channels_last else (columns, run, step)
        moving = costs.estimate_move(positions * channels, problem.lanes, *shape)
        if step > 1 and not (operand.channels_last or is_input):
            moving *= 2  # Each phase makes its own pass over the output's cache lines.
        error_check = positions * (costs.ERROR_CHECK_POSITION + vectors)
        transforming = (
            stores * vectors * costs.estimate_transform_store(self.planes[0], problem.machine)
        )
        # Each phase of a stride is loaded separately.
        starting = costs.DEPTH_SLICE_CALL * (problem.source_phases if is_input else 1)
        return self.rows / (y_tiles * x_tiles) * (transforming + moving + error_check + starting)

    def estimate_weight_cost(self) -> float:
        """The cycles to transform a channel block's weights between taps and points."""
        vectors = (
            self.tiling.matrix_stores
            * self.in_channels
            * self.problem.count_vectors(self.out_channels)
        )
        return vectors * costs.estimate_transform_store(
            self.weight_stages / 2, self.problem.machine
        )

    def build_blocking(
        self, tables: Tables, scratch: Scratch, weight_rows: int, shares_planes: bool
    ) -> dict[str, Any]:
        problem, tiling = self.problem, self.tiling
        source, result = self._plan_stages(scratch, shares_planes)
        source["phases"], source["maps"], result["maps"] = problem.source_phases, [], []
        axes = []
        for i, (axis, forward) in enumerate(zip(problem.axes, problem.forward, strict=True)):
            size, window, step, out_step = (
                tiling.sizes[i],
                problem.window[i],
                *[s[i] for s in tiling.steps],
            )
            # Tap p of these unfolds is phase p of the dilation or the stride.
            columns = tiling.counts[i] * size
            reads = Axis(
                axis.size,
                step,
                step,
                1,
                axis.before,
                0,
                tiling.count_positions(i, tiling.counts[i]),
            )
            writes = Axis(axis.count, out_step, out_step, 1, 0, 0, columns)
            source["maps"].append(build_axis_map(tables, reads, problem.border, per_tap=True))
            result["maps"].append(build_axis_map(tables, writes, "zeros", per_tap=True))
            axes.append(
                {
                    "window": window,
                    "tile": size,
                    "points": tiling.points[i],
                    "dilation": tiling.dilations[i],
                    "advance": tiling.axes[i].stride,
                    "stride": problem.strides[i],
                    "out_step": out_step,
                    "out_before": forward.before % forward.stride * problem.transposed,
                    "count": forward.size if problem.transposed else forward.count,
                }
            )
        matrix = compute_padded_pitch(weight_rows * result["pixel_bytes"])
        weights: dict[str, Any] = {"row": result["pixel_bytes"], "matrix": matrix}
        for (_, name), count in zip(STAGES, tiling.stage_matrices, strict=True):
            weights[name] = scratch.allocate(count * matrix)
        longest = kernels.INDEX_BYTES * max(math.prod(self.block), self.in_channels)
        return {
            "axes": axes,
            "blocks": build_grid(tiling.extents, self.block),
            "z_tiles": tiling.counts[0],
            "out_phases": problem.out_phases,
            "type": problem.type,
            "itemsize": problem.itemsize,
            "input": source,
            "output": result,
            "weights": weights,
            "lists": [scratch.allocate(longest) for _ in range(4)],
        }

    def _plan_stages(self, scratch: Scratch, shares_planes: bool) -> list[dict[str, Any]]:
        """The pitches and regions of the input side and the output side."""
        problem, (_, depth_slices, y_tiles, x_tiles) = self.problem, self.block
        sides: list[dict[str, Any]] = []
        for (rows, columns), pixel_bytes in zip(
            (self.halo, self.result), self.pixel_bytes, strict=True
        ):
            row = compute_padded_pitch(columns * pixel_bytes)
            sides.append(
                {
                    "phases": 1,
                    "channels": problem.in_channels // problem.source_phases,
                    "pixel_bytes": pixel_bytes,
                    "row": row,
                    "slice_pitch": rows * row,
                    "plane": compute_padded_pitch(depth_slices * rows * row),
                    "strip": compute_padded_pitch(depth_slices * y_tiles * row),
                    "point": compute_padded_pitch(depth_slices * y_tiles * x_tiles * pixel_bytes),
                }
            )
        for (pitch, name), count in zip(STAGES, self.tiling.points, strict=True):
            for group in [sides] if shares_planes and pitch != "point" else [sides[:1], sides[1:]]:
                size = max(side[pitch] for side in group)
                region = scratch.allocate(count * size)
                for side in group:
                    side[pitch], side[name] = size, region
        return sides
