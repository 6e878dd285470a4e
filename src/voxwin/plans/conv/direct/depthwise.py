"""A stencil along x whose lanes are independent channels, the output channels of one group."""

from voxwin.plans.conv.direct.input_tile import InputTile, TileAxis
from voxwin.plans.conv.direct.stencil import (
    BAND,
    LONG_BLOCK,
    compute_spacing,
    estimate_stencil_cost,
)
from voxwin.plans.conv.direct.strategy import ChannelLaneStrategy
from voxwin.plans.conv.problem import Problem
from voxwin.plans.grids import choose_even_tile

# For a pixel that is read in place.
MAX_PIXEL_VECTORS = 64


class Depthwise(ChannelLaneStrategy):
    name = "depthwise"
    forward_is_gemm = False
    sliding_axis = 2
    channels_last = True

    def __init__(self, problem: Problem, axes: tuple[TileAxis, ...]) -> None:
        super().__init__(problem, axes)
        self.groups, self.out_channels, self.has_large_weights = 1, problem.groups, False
        self.weight_strides = [0, *problem.weight_strides[1:5], problem.weight_strides[0]]
        fills_vectors = problem.groups >= problem.lanes
        self.reads_in_place = self.may_read_in_place and fills_vectors and problem.border == "zeros"
        self.dy_in_place = problem.out.allows_direct_access
        self.spacing = compute_spacing(axes[2])
        self.units = [1, 1, BAND, self.spacing * LONG_BLOCK]

    @staticmethod
    def is_applicable(problem: Problem) -> bool:
        return problem.groups > 1 and problem.in_channels == problem.out_channels == 1

    def choose_forward_block(self) -> int:
        if not self.reads_in_place:
            return self.choose_channel_block(self.panel)
        lanes = self.problem.lanes
        return self.round_up_block(
            choose_even_tile(self.out_channels, MAX_PIXEL_VECTORS * lanes, lanes)
        )

    choose_gradient_block = choose_forward_block

    def round_up_block(self, channel_block: int) -> int:
        """When reading in place, the last channel block must also fill a vector."""
        while self.reads_in_place and 0 < self.out_channels % channel_block < self.problem.lanes:
            channel_block += self.problem.lanes
        return min(channel_block, self.out_channels)

    def count_tile_channels(self, in_channels: int, channel_block: int, group_block: int) -> int:
        return channel_block

    def estimate_forward_cost(self, tile: InputTile, channel_block: int, phases: int) -> float:
        return estimate_stencil_cost(tile, 2, self.get_typical_taps(), 1, channel_block, False)

    def estimate_gradient_cost(
        self, tile: InputTile, in_channels: int, channel_block: int
    ) -> float:
        return estimate_stencil_cost(tile, 2, self.get_typical_taps(), 1, channel_block, True)
