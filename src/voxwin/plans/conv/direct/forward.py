"""Plans for a direct strategy's forward pass or input gradient."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from voxwin.plans import costs
from voxwin.plans.conv.direct.input_tile import compute_outer_sums
from voxwin.plans.conv.direct.stencil import NO_STENCIL, build_stencil_taps, get_line_bytes
from voxwin.plans.conv.direct.strategy import TARGET_OUTPUTS, Strategy
from voxwin.plans.conv.problem import ConvPlan, format_shape
from voxwin.plans.copies import build_copy_grid, build_output_spec
from voxwin.plans.grids import build_grid, ceil_div, count_tiles, round_up
from voxwin.plans.layouts import compute_dense_strides
from voxwin.plans.machine import compute_padded_pitch
from voxwin.plans.plan import Plan, Scratch, Tables
from voxwin.runtime.isa import kernels

MIN_TILES_PER_CORE = 4
SMALL_TILES = (TARGET_OUTPUTS, 32)  # in outputs


@dataclass(frozen=True, repr=False, slots=True)
class DirectPlan(ConvPlan):
    kernel: Plan
    # If the kernel packs the weight, its axes are (group, source channel, z, y, x, output channel).
    packs_groups_as_outputs: bool | None
    multiplies_padding: bool  # An input gradient has no real padding, so inf * 0 would spread NaN.


def list_forward_options(strategy: Strategy) -> Iterator[Forward]:
    """Yield the default option and, if it has too few tasks for many cores, finer ones."""
    yield (default := Forward(strategy))
    machine, panel = strategy.machine, strategy.panel // strategy.problem.itemsize
    if machine.has_many_cores and default.tasks < MIN_TILES_PER_CORE * machine.cores:
        channel_blocks = {default.channel_block}
        if default.group_block == 1:
            channel_blocks |= {
                min(default.channel_block, strategy.round_up_block(n)) for n in (panel, panel // 2)
            }
        for outputs, channel_block in itertools.product(SMALL_TILES, sorted(channel_blocks)):
            yield Forward(strategy, outputs, channel_block)


class Forward:
    def __init__(
        self, strategy: Strategy, outputs: int = TARGET_OUTPUTS, max_channel_block: int = 0
    ) -> None:
        """Tiles may shrink to about ``outputs``, and tasks to ``max_channel_block`` channels."""
        self.strategy, problem, machine = strategy, strategy.problem, strategy.machine
        phases = math.prod(map(len, problem.phases))
        channel_block = strategy.choose_forward_block()
        self.group_block = group_block = (
            strategy.choose_group_block() if channel_block == strategy.out_channels else 1
        )
        channels = strategy.count_tile_channels(problem.in_channels, channel_block, group_block)
        self.tile = tile = strategy.choose_tile(
            channels, strategy.get_sum_bytes(channel_block, group_block, phases), outputs
        )
        extents = [problem.batch, *problem.counts, strategy.groups]
        tiles = count_tiles(extents, [*tile.outputs, group_block])
        if max_channel_block:
            channel_block = min(channel_block, max_channel_block)
        elif (
            tiles < MIN_TILES_PER_CORE * machine.cores
            and group_block == 1
            and strategy.has_large_weights
        ):
            # Too few tiles for all cores: split the output channels between them instead.
            channel_blocks = (
                machine.cores // math.gcd(tiles, machine.cores) * (1 + (tiles < machine.cores))
            )
            channel_block = min(
                channel_block,
                round_up(
                    ceil_div(strategy.out_channels, channel_blocks),
                    strategy.panel // problem.itemsize,
                ),
            )
        self.channel_block, self.tasks = (
            channel_block,
            (tasks := tiles * ceil_div(strategy.out_channels, channel_block)),
        )
        phase = group_block * strategy.estimate_forward_cost(tile, channel_block, phases)
        phase += strategy.estimate_store_cost(tile, channel_block, group_block)
        if machine.has_many_cores and strategy.has_large_weights:
            # Every tile fetches its weights from a cache that all the cores share.
            fetched = (
                group_block
                * problem.in_channels
                * problem.taps
                * channel_block
                / problem.lanes
                / phases
            )
            phase += costs.EXPOSED_FETCH * costs.FETCH_FROM_MEMORY * fetched
        self.cycles = costs.estimate_parallel(
            (phase * phases + tile.estimate_load_cost()) * tasks, tasks, machine
        )
        # A planar strategy broadcasts each weight from its original address.
        has_rows = (
            strategy.weight_strides[5] == problem.itemsize
            and strategy.out_channels % problem.lanes == 0
        )
        self.packs = not (
            problem.call.weight_has_compute_dtype and (strategy.is_planar or has_rows)
        )
        if self.packs:
            rate = (
                costs.UNCACHED_BYTES_PACKED_PER_CYCLE
                if strategy.has_large_weights
                else costs.BYTES_PACKED_PER_CYCLE
            )
            self.cycles += costs.CALL / 4 + problem.weights * problem.itemsize / rate

    def __str__(self) -> str:
        tile = format_shape(self.tile.outputs)
        return f"direct, vectors along {self.strategy.name}, tiles of {tile} outputs"

    def build(self) -> DirectPlan:
        strategy, tile, problem = self.strategy, self.tile, self.strategy.problem
        machine, index = strategy.machine, kernels.INDEX_BYTES
        tables, scratch, workspace = Tables(), Scratch(machine), Scratch(machine)
        steps = zip(problem.window, problem.weight_strides[2:5], strict=True)
        taps_inside = any(n > 1 and abs(step) < abs(problem.weight_strides[1]) for n, step in steps)
        packing = self._plan_packing(workspace, taps_inside)
        weight = packing["strides"] if self.packs else strategy.weight_strides
        phases = self._plan_phases(tables, weight[2:5])
        spans = list(map(len, problem.phases))
        channels = self.channel_block * (self.group_block if strategy.is_planar else 1)
        sum_strides, sums = strategy.get_sum_layout(tile, channels, spans)
        rows = strategy.forward_is_gemm * (
            self.channel_block if strategy.is_planar else math.prod(tile.outputs)
        )
        lines = problem.in_channels * max(phase["stencil"]["line_count"] for phase in phases)
        depth = problem.in_channels * sum(phase["gemm"]["count"] for phase in phases)
        tasks = (
            problem.call.computes_moments * self.tasks,
            tile.outputs[0],
            self.group_block * self.channel_block,
        )
        spec = {
            "grid": build_grid(
                [problem.batch, strategy.groups, *problem.counts, strategy.out_channels],
                [tile.outputs[0], self.group_block, *tile.outputs[1:], self.channel_block],
            ),
            "strategy": kernels.Strategy[strategy.name.upper()],
            "type": problem.type,
            "input": tile.build_spec(tables, scratch, strategy.spacing),
            "packing": packing,
            "in_channels": problem.in_channels,
            "out_stride": problem.out_stride,
            "phases": tables.add_rows(map(kernels.pack_phase, phases)),
            "phase_count": len(phases),
            "group_stride": weight[0],
            "in_stride": weight[1],
            "out_channel_stride": weight[5],
            "taps_inside": taps_inside,
            "writes_in_place": strategy.writes_in_place,
            "sum_strides": sum_strides,
            "sums": scratch.allocate(sums),
            "a_rows": scratch.allocate(index * rows),
            "c_rows": scratch.allocate(index * rows),
            "lines": scratch.allocate(get_line_bytes(lines)),
            "output": build_output_spec(
                problem.groups * problem.out_channels,
                tasks,
                problem.itemsize,
                (scratch, workspace),
                machine,
            ),
            "steps": workspace.allocate(2 * index * depth),
        }
        kernel = Plan(
            kernels.pack_direct_plan(spec), tables.to_array(), self.cycles, scratch, workspace
        )
        packs = strategy.out_channels != problem.out_channels if self.packs else None
        multiplies_padding = problem.transposed and problem.reads_padding
        return DirectPlan(problem.call, "direct", str(self), kernel, packs, multiplies_padding)

    def _plan_packing(self, workspace: Scratch, taps_inside: bool) -> dict[str, Any]:
        """Weights as (group, input channel, z, y, x, output channel), in rows of whole vectors."""
        strategy, problem = self.strategy, self.strategy.problem
        row = strategy.out_channels * problem.itemsize
        if not strategy.is_planar:
            row = (
                compute_padded_pitch(row)
                if row > strategy.panel
                else strategy.machine.round_up_to_vector(row)
            )
        shape = (strategy.groups, problem.in_channels, *problem.window, strategy.out_channels)
        order = (4, 3, 2, 1, 0) if taps_inside else (1, 4, 3, 2, 0)
        strides = [*compute_dense_strides(shape, order, row)[:5], problem.itemsize]
        return {
            "packs": self.packs,
            "grid": build_copy_grid(shape, strides, problem.itemsize, strategy.machine),
            "strides": strides,
            "weights": workspace.allocate(self.packs * math.prod(shape[:5]) * row),
        }

    def _plan_phases(self, tables: Tables, tap_strides: Sequence[int]) -> list[dict[str, Any]]:
        strategy, problem = self.strategy, self.strategy.problem
        phases, step_count = [], 0
        for phase in itertools.product(*problem.phases):
            taps = [axis.taps for axis in phase]
            gemm, stencil = {"count": 0, "offsets": 0, "steps": 0}, NO_STENCIL
            if strategy.forward_is_gemm:
                input_offsets = self.tile.compute_tap_offsets(
                    [[tap for _, tap in pairs] for pairs in taps]
                )
                steps = zip(taps, tap_strides, strict=True)
                weights = compute_outer_sums(
                    [tap * step for tap, _ in pairs] for pairs, step in steps
                )
                gemm = {
                    "count": len(input_offsets),
                    "offsets": tables.add(input_offsets + weights),
                    "steps": step_count,
                }
                step_count += 2 * len(input_offsets) * problem.in_channels
            else:
                stencil = build_stencil_taps(
                    tables, self.tile, strategy.sliding_axis, taps, tap_strides
                )
            phases.append({"offset": [a.offset for a in phase], "gemm": gemm, "stencil": stencil})
        return phases
