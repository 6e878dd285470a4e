"""A stencil along y whose lanes are adjacent columns.

It suits filters, channels-first depthwise layers and layers with few output channels.
"""

from voxwin.plans.conv.direct.input_tile import InputTile, TileAxis
from voxwin.plans.conv.direct.stencil import LONG_BLOCK, compute_spacing, estimate_stencil_cost
from voxwin.plans.conv.direct.strategy import SpatialLaneStrategy
from voxwin.plans.conv.problem import Problem

MIN_ROWS, MAX_OUTPUT_CHANNELS = 3, 32


class Columns(SpatialLaneStrategy):
    name = "columns"
    forward_is_gemm = False
    sliding_axis = 1

    def __init__(self, problem: Problem, axes: tuple[TileAxis, ...]) -> None:
        super().__init__(problem, axes)
        has_rows = not problem.out.channels_last and problem.out_stride[2] == 1
        self.writes_in_place = has_rows and problem.out.allows_direct_access
        self.dy_in_place = problem.out.allows_direct_access
        self.spacing = compute_spacing(axes[1])
        self.units = [1, 1, self.spacing * LONG_BLOCK, problem.lanes]

    @staticmethod
    def is_applicable(problem: Problem) -> bool:
        has_overlap = problem.counts[1] >= MIN_ROWS and problem.window[1] > 1
        return has_overlap and problem.out_channels <= MAX_OUTPUT_CHANNELS

    def estimate_forward_cost(self, tile: InputTile, channel_block: int, phases: int) -> float:
        taps, in_channels = self.get_typical_taps(), self.problem.in_channels
        return channel_block * estimate_stencil_cost(
            tile, 1, taps, in_channels, tile.outputs[3], False
        )

    def estimate_gradient_cost(
        self, tile: InputTile, in_channels: int, channel_block: int
    ) -> float:
        return channel_block * estimate_stencil_cost(
            tile, 1, self.get_typical_taps(), in_channels, tile.outputs[3], True
        )

    def estimate_store_cost(self, tile: InputTile, channel_block: int, group_block: int) -> float:
        return (
            0
            if self.writes_in_place
            else super().estimate_store_cost(tile, channel_block, group_block)
        )
