"""An indirect GEMM whose lanes are output channels: for strided, 1x1 and transposed layers."""

import math

from voxwin.plans import costs
from voxwin.plans.conv.direct.input_tile import InputTile, TileAxis, get_source_shape
from voxwin.plans.conv.direct.strategy import ChannelLaneStrategy
from voxwin.plans.conv.problem import Problem


class Channels(ChannelLaneStrategy):
    name = "channels"
    forward_is_gemm = gradient_is_gemm = True

    def __init__(self, problem: Problem, axes: tuple[TileAxis, ...]) -> None:
        super().__init__(problem, axes)
        self.channels_last = problem.source.channels_last
        # The GEMM does not prefetch its input, so it would stall on one that is not in cache.
        is_cached = math.prod(get_source_shape(problem)) * problem.itemsize <= self.machine.l3
        is_inside = not (problem.reads_padding or any(axis.before for axis in problem.axes))
        self.reads_in_place = self.may_read_in_place and is_cached and is_inside
        self.dy_in_place = (
            problem.out.allows_direct_access and self.out_channels % problem.lanes == 0
        )

    @staticmethod
    def is_applicable(problem: Problem) -> bool:
        return problem.groups == 1 or problem.in_channels * problem.out_channels > 1

    def estimate_forward_cost(self, tile: InputTile, channel_block: int, phases: int) -> float:
        problem, outputs = self.problem, math.prod(tile.outputs)
        depth = problem.in_channels * problem.taps / phases
        return costs.estimate_gemm(outputs, depth, problem.count_vectors(channel_block)) + outputs

    def estimate_gradient_cost(
        self, tile: InputTile, in_channels: int, channel_block: int
    ) -> float:
        problem, outputs = self.problem, math.prod(tile.outputs)
        return (
            costs.estimate_gemm(
                in_channels * problem.taps, outputs, problem.count_vectors(channel_block)
            )
            + outputs
        )
