"""Plans for Winograd's forward pass and input gradient."""

import math
from dataclasses import dataclass
from typing import Any

from voxwin.plans import costs
from voxwin.plans.conv.direct.input_tile import compute_outer_sums
from voxwin.plans.conv.problem import ConvPlan
from voxwin.plans.conv.winograd import accuracy
from voxwin.plans.conv.winograd.blocks import TileBlocks, Tiling
from voxwin.plans.conv.winograd.matrices import MAX_POINTS, compute_row_error_weights
from voxwin.plans.copies import build_output_spec
from voxwin.plans.grids import build_grid, ceil_div, choose_even_tile, round_up
from voxwin.plans.machine import CACHE_LINE, KB, compute_padded_pitch
from voxwin.plans.plan import Plan, Scratch, Tables
from voxwin.runtime.isa import kernels
from voxwin.runtime.memory import Array

# The input channels whose weights one task pre-transforms, and the bytes of a matrix that it
# transforms at a time.
PREPARED_CHANNELS, MIN_PREPARED_CHANNELS, TRANSFORMED_BYTES = 64, 4, KB
# Pre-transformed weights stay cached if they fit in this fraction of L2 with a block's planes.
CACHED_L2_FRACTION = 0.75


@dataclass(frozen=True, repr=False, slots=True)
class WinogradPlan(ConvPlan):
    kernel: Plan
    matrices: Array
    row_weights: Array
    gain: float


class Forward(TileBlocks):
    """If ``channel_slice`` is nonzero, each block transforms its weights on the fly."""

    def __init__(self, tiling: Tiling, block: int, channel_block: int, channel_slice: int) -> None:
        problem, machine = tiling.problem, tiling.problem.machine
        super().__init__(tiling, block, channel_slice or problem.in_channels, channel_block)
        self.out_block_count, self.on_the_fly = (
            ceil_div(problem.out_channels, channel_block),
            channel_slice > 0,
        )
        points, vectors = math.prod(tiling.points), problem.count_vectors(channel_block)
        weights, copies = points * self.in_channels * vectors, self.out_block_count * problem.groups
        self.footprint = 3 * max(self.planes) + self.on_the_fly * 2 * self.weight_stages
        cycles = points * costs.estimate_gemm(round(self.rows), self.in_channels, vectors)
        packing = (
            problem.taps
            * problem.itemsize
            / costs.UNCACHED_BYTES_PACKED_PER_CYCLE
            * self.in_channels
            * channel_block
        )
        preparing = 0.0
        if self.on_the_fly:
            cycles += self.estimate_weight_cost() + packing + costs.CHANNEL_SLICE_CALL
        else:
            # Larger pre-transformed weights stream from slower memory, overlapped with the GEMM.
            stored = weights * copies * machine.vector
            fetch = costs.FETCH_FROM_L3 if stored < 1.25 * machine.l3 else costs.FETCH_FROM_MEMORY
            fetch *= stored + max(self.planes) >= CACHED_L2_FRACTION * machine.l2
            cycles = math.hypot(cycles, fetch * weights) + costs.EXPOSED_FETCH * fetch * weights
            storing = costs.STORE_WEIGHTS + costs.FETCHES_TO_STORE * fetch
            preparing = copies * (weights * storing + packing)
        cycles += self.estimate_side_cost(True) + self.estimate_side_cost(False)
        cycles += (
            costs.PROBE_STEP
            * problem.taps
            * self.in_channels
            * max(vectors / kernels.GEMM_WIDTH, 1)
        )
        self.tasks = tasks = self.blocks * copies
        cycles = costs.estimate_parallel(
            cycles * problem.in_channels / self.in_channels * tasks, tasks, machine
        )
        cycles += preparing + costs.estimate_serial(costs.WINOGRAD_CALLS, machine)
        is_split = any(tile.stride > 1 for tile in tiling.axes)
        # Loading dominates a split tile's time, and a partial vector costs as much as a full one.
        split_slowdown = (
            costs.SPLIT_SLOWDOWN * self.pixel_bytes[0] / (self.in_channels * problem.itemsize)
        )
        self.cycles = (split_slowdown if is_split else costs.WINOGRAD_SLOWDOWN) * cycles

    def __str__(self) -> str:
        return super().__str__() + ", transforming the weights on the fly" * self.on_the_fly

    def build(self) -> WinogradPlan:
        problem, tiling, machine = self.problem, self.tiling, self.problem.machine
        tables, scratch, workspace = Tables(), Scratch(machine), Scratch(machine)
        transform_channels = (
            self.in_channels
            if self.on_the_fly
            else max(TRANSFORMED_BYTES // self.pixel_bytes[1], 2)
        )
        blocking = self.build_blocking(tables, scratch, transform_channels, shares_planes=True)
        maps, depth_slices, index = (
            self._plan_maps(tables, scratch),
            self.block[1],
            kernels.INDEX_BYTES,
        )
        outputs = tiling.sizes[0] * math.prod(self.result)
        probes = min(ceil_div(outputs, accuracy.OUTPUTS_PER_PROBE), accuracy.MAX_PROBES)
        rows, steps = max(outputs, depth_slices * probes), self.in_channels * problem.taps
        windows = depth_slices * probes * problem.taps * self.pixel_bytes[0]
        totals = (
            tiling.sizes[0]
            * depth_slices
            * blocking["output"]["slice_pitch"]
            * (self.in_channels < problem.in_channels)
        )
        is_near_limit = tiling.gain > accuracy.GAIN_LIMIT[problem.itemsize] / 2
        roundoff = accuracy.ROUNDOFF[problem.itemsize]
        samples = min(ceil_div(depth_slices - 1, tiling.counts[0]) + 1, problem.batch)
        tasks = problem.call.computes_moments * self.tasks, samples, self.out_channels
        spec = {
            "grid": build_grid(
                [problem.groups, problem.out_channels, self.blocks], [1, self.out_channels, 1]
            ),
            "blocking": blocking,
            "weights": self._plan_weights(
                scratch if self.on_the_fly else workspace, transform_channels
            ),
            "maps": maps,
            "repair": {
                "input_steps": scratch.allocate(index * steps),
                "weight_steps": scratch.allocate(index * steps),
                "a_rows": scratch.allocate(index * rows),
                "c_rows": scratch.allocate(index * rows),
                "input": scratch.allocate(
                    max(tiling.points[0] * blocking["input"]["slice_pitch"], windows)
                ),
            },
            "error_check": {
                "probes": probes,
                "tolerance": accuracy.TOLERANCE[problem.itemsize] / roundoff,
                "local_tolerance": accuracy.LOCAL_TOLERANCE / roundoff,
                "max_to_typical_ratio": accuracy.MAX_TO_TYPICAL_RATIO,
                "min_ratio": accuracy.compute_min_ratio(problem.in_channels),
                "safety_factor": accuracy.CANCELLATION_SAFETY_FACTOR,
                "local_ratio": accuracy.LOCAL_RATIO,
                "roundoff": roundoff,
                "probe_offsets": scratch.allocate(index * depth_slices * probes),
                "probe_sums": scratch.allocate(depth_slices * probes * self.pixel_bytes[1]),
                "failures": scratch.allocate(index * depth_slices * outputs),
            },
            "chunk": accuracy.SHORT_CHUNK if is_near_limit else kernels.GEMM_CHUNK,
            "totals": scratch.allocate(totals),
            "output": build_output_spec(
                problem.groups * problem.out_channels,
                tasks,
                problem.itemsize,
                (scratch, workspace),
                machine,
            ),
        }
        kernel = Plan(
            kernels.pack_winograd_plan(spec), tables.to_array(), self.cycles, scratch, workspace
        )
        row = tiling.axes[2], maps["row"] // problem.itemsize, problem.itemsize
        matrices = tiling.get_matrices(), compute_row_error_weights(*row)
        return WinogradPlan(problem.call, "winograd", str(self), kernel, *matrices, tiling.gain)

    def _plan_weights(self, memory: Scratch, transform_channels: int) -> dict[str, Any]:
        problem, machine, taps = self.problem, self.problem.machine, self.problem.taps
        copies = 1 if self.on_the_fly else problem.groups
        row = (
            self.pixel_bytes[1]
            if self.on_the_fly
            else machine.round_up_to_vector(problem.out_channels * problem.itemsize)
        )
        task_channels = min(ceil_div(problem.in_channels, machine.cores), PREPARED_CHANNELS)
        prepared = choose_even_tile(problem.in_channels, task_channels, problem.lanes)
        if machine.has_many_cores:
            prepared = choose_even_tile(
                problem.in_channels, task_channels // 2, MIN_PREPARED_CHANNELS
            )
        point = compute_padded_pitch(self.in_channels * self.pixel_bytes[1])
        block_pitch = math.prod(self.tiling.points) * point
        error = (
            accuracy.MAX_TO_TYPICAL_RATIO
            * accuracy.LOCAL_RATIO
            * accuracy.ROUNDOFF[problem.itemsize]
        )
        constant_data_error = error * self.tiling.gain * math.sqrt(taps)

        def allocate_per_group(size: int) -> dict[str, int]:
            return memory.allocate(copies * round_up(size, CACHE_LINE))

        return {
            "grid": build_grid([problem.groups, problem.in_channels], [1, prepared]),
            "out_channels": problem.out_channels,
            "part": self.out_channels,
            "taps": taps,
            "flipped": problem.transposed,
            "has_blank_taps": any(
                axis.window % stride
                for axis, stride in zip(problem.forward, problem.strides, strict=True)
            ),
            "on_the_fly": self.on_the_fly,
            "channels_per_chunk": transform_channels,
            "packed_row": row,
            "point": point,
            "part_pitch": block_pitch,
            "min_tap_sum": accuracy.HEADROOM * constant_data_error / accuracy.LOCAL_TOLERANCE,
            "packed": allocate_per_group(self.in_channels * taps * row),
            "magnitudes": allocate_per_group(
                kernels.WINOGRAD["magnitude_bytes"] * (self.in_channels + 1) * (taps + 1)
            ),
            "scales": allocate_per_group(self.pixel_bytes[0]),
            "min_taps": allocate_per_group(taps * problem.itemsize),
            "transformed": allocate_per_group(
                self.out_block_count * block_pitch * (not self.on_the_fly)
            ),
        }

    def _plan_maps(self, tables: Tables, scratch: Scratch) -> dict[str, Any]:
        problem, tiling, machine = self.problem, self.tiling, self.problem.machine
        row = machine.round_up_to_vector((self.halo[1] + MAX_POINTS) * problem.itemsize)
        plane = self.halo[0] * row
        slice_bytes = tiling.points[0] * plane
        pitches = zip(problem.window, (plane, row, problem.itemsize), strict=True)
        # A row's last vector reads up to one tile past its end.
        overread_bytes = machine.round_up_to_vector(MAX_POINTS * problem.itemsize)
        return {
            "row": row,
            "plane": plane,
            "slice_pitch": slice_bytes,
            "tap_offsets": tables.add(
                compute_outer_sums(range(0, n * step, step) for n, step in pitches)
            ),
            "min_square": accuracy.MIN_SQUARE[problem.itemsize],
            "magnitudes": scratch.allocate(self.block[1] * slice_bytes + overread_bytes),
            "variances": scratch.allocate(self.block[1] * slice_bytes),
            "bounds": scratch.allocate(self.block[1] * slice_bytes),
            "z_variances": scratch.allocate(tiling.sizes[0] * plane),
            "line": scratch.allocate(kernels.WINOGRAD["line_lead"] + row + overread_bytes),
        }
