"""A planar tile as one line of vectors: for small groups, channels-first data and few outputs.

Forward it is a GEMM that broadcasts the weights, which it therefore need not pack.
"""

from voxwin.plans import costs
from voxwin.plans.conv.direct.input_tile import InputTile, TileAxis
from voxwin.plans.conv.direct.strategy import SpatialLaneStrategy
from voxwin.plans.conv.problem import Problem

# The fraction of L2 that a tile can occupy while the weights stream through.
TILE_L2_FRACTION = 0.39


class Positions(SpatialLaneStrategy):
    name = "positions"
    forward_is_gemm = True
    dy_in_place = False

    def __init__(self, problem: Problem, axes: tuple[TileAxis, ...]) -> None:
        super().__init__(problem, axes)
        # Applies to tiles whose plane has no halo, which the kernel checks.
        self.writes_in_place = problem.out.allows_direct_access and problem.out_stride == [1, 1, 1]

    @staticmethod
    def is_applicable(problem: Problem) -> bool:
        return True

    def estimate_forward_cost(self, tile: InputTile, channel_block: int, phases: int) -> float:
        depth = self.problem.in_channels * self.problem.taps / phases
        cycles = costs.estimate_gemm(channel_block, depth, tile.flat_vectors, aligned=False)
        return cycles * (
            costs.TILE_OUT_OF_CACHE if tile.size > TILE_L2_FRACTION * self.machine.l2 else 1
        )

    def estimate_gradient_cost(
        self, tile: InputTile, in_channels: int, channel_block: int
    ) -> float:
        return channel_block * costs.estimate_stencil(
            1, tile.flat_vectors, 1, in_channels * self.problem.taps, [1], 1, True
        )
