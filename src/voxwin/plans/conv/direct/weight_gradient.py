"""Plans for a direct strategy's weight gradient."""

import math
from dataclasses import dataclass

from voxwin.plans import costs
from voxwin.plans.conv.direct.stencil import NO_STENCIL, build_stencil_taps, get_line_bytes
from voxwin.plans.conv.direct.strategy import Strategy
from voxwin.plans.conv.problem import ConvPlan, format_shape
from voxwin.plans.conv.splits import choose_splits
from voxwin.plans.grids import build_grid, choose_even_tile, count_tiles, pad_to_grid_rank
from voxwin.plans.layouts import compute_dense_strides
from voxwin.plans.plan import Plan, Scratch, Tables
from voxwin.runtime.isa import kernels


@dataclass(frozen=True, repr=False, slots=True)
class DirectGradientPlan(ConvPlan):
    kernel: Plan
    splits: int
    # A stencil multiplies inputs by the zeros that pad its blocks, which spreads a NaN.
    needs_finite_data: bool


class WeightGradient:
    def __init__(self, strategy: Strategy) -> None:
        self.strategy, problem, machine = strategy, strategy.problem, strategy.machine
        self.channel_block = channel_block = strategy.choose_gradient_block()
        # A block's accumulators stay within a quarter of L2.
        channel_sums, budget = (
            strategy.get_gradient_sum_strides(problem.taps, channel_block)[0],
            machine.l2 // 4,
        )
        whole_lines = problem.source.channels_last and channel_sums < budget // 4
        in_channels = choose_even_tile(
            problem.in_channels, budget // channel_sums, problem.lanes if whole_lines else 1
        )
        self.in_channels = in_channels = min(in_channels, problem.in_channels)
        is_whole = (
            in_channels == problem.in_channels
            and channel_block == strategy.out_channels
            and channel_sums <= budget
        )
        self.group_block = group_block = strategy.choose_group_block() if is_whole else 1
        channels = strategy.count_tile_channels(in_channels, channel_block, group_block)
        self.tile = tile = strategy.choose_tile(
            channels, group_block * channel_block * problem.itemsize
        )
        tiles = count_tiles([problem.batch, *problem.counts], tile.outputs)
        blocks = count_tiles(
            [strategy.groups, problem.in_channels, strategy.out_channels],
            [group_block, in_channels, channel_block],
        )
        cycles = strategy.estimate_gradient_cost(tile, in_channels, channel_block)
        if not strategy.gradient_is_gemm:
            cycles += costs.SUM_VECTOR * in_channels * channel_sums / machine.vector
        reads_in_place = strategy.dy_in_place and strategy.is_planar != problem.out.channels_last
        copying = strategy.estimate_transfer_cost(tile, group_block * channel_block)
        cycles = cycles * group_block + tile.estimate_load_cost()
        cycles += copying * (costs.DY_IN_PLACE if reads_in_place else 1)
        weight = costs.ADD_LANE * problem.lanes if strategy.is_planar else costs.WRITE_WEIGHT
        self.cycles, self.splits = choose_splits(
            problem, blocks, tiles, lambda n: cycles * tiles * blocks + problem.weights * n * weight
        )

    def __str__(self) -> str:
        return (
            f"direct, vectors along {self.strategy.name}, "
            f"tiles of {format_shape(self.tile.outputs)} outputs, summed in {self.splits} splits"
        )

    def build(self) -> DirectGradientPlan:
        strategy, tile, problem = self.strategy, self.tile, self.strategy.problem
        tables, scratch = Tables(), Scratch(strategy.machine)
        rows, outputs = self.in_channels * problem.taps, tile.outputs
        dy_strides, dy = strategy.get_sum_layout(
            tile, self.group_block * self.channel_block, (1, 1, 1)
        )
        sum_strides = strategy.get_gradient_sum_strides(rows, self.channel_block)
        sums, is_gemm = self.group_block * sum_strides[0], strategy.gradient_is_gemm
        stencil, offsets, index = NO_STENCIL, [], kernels.INDEX_BYTES * is_gemm
        if is_gemm:
            offsets = tile.compute_tap_offsets([range(size) for size in problem.window])
        else:
            steps = compute_dense_strides(problem.window, (2, 1, 0), sum_strides[2])
            taps = strategy.get_typical_taps()
            stencil = build_stencil_taps(tables, tile, strategy.sliding_axis, taps, steps)
        spec = {
            "grid": build_grid(
                [self.splits, strategy.groups, problem.in_channels, strategy.out_channels],
                [1, self.group_block, self.in_channels, self.channel_block],
            ),
            "tiles": build_grid([problem.batch, 1, *problem.counts], [outputs[0], 1, *outputs[1:]]),
            "strategy": kernels.Strategy[strategy.name.upper()],
            "type": problem.type,
            "input": tile.build_spec(tables, scratch, strategy.spacing),
            "dy_in_place": strategy.dy_in_place,
            "taps": problem.taps,
            "tap_offsets": tables.add(offsets),
            "stencil": stencil,
            "dy_strides": pad_to_grid_rank(dy_strides, 0),
            "sum_strides": sum_strides,
            "dy": scratch.allocate(dy),
            "sums": scratch.allocate(sums),
            "tile_sums": scratch.allocate(sums * (not is_gemm)),
            "lines": scratch.allocate(get_line_bytes(self.in_channels * stencil["line_count"])),
            "a_steps": scratch.allocate(index * math.prod(outputs)),
            "b_steps": scratch.allocate(index * math.prod(outputs)),
            "a_rows": scratch.allocate(index * rows),
            "c_rows": scratch.allocate(index * rows),
        }
        kernel = Plan(kernels.pack_gradient_plan(spec), tables.to_array(), self.cycles, scratch)
        return DirectGradientPlan(
            problem.call, "direct", str(self), kernel, self.splits, not is_gemm
        )
