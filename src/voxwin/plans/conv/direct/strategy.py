"""The interface of a direct strategy, and base classes for strategies with similar tiles."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from voxwin.plans import costs
from voxwin.plans.conv.direct.input_tile import InputTile, TileAxis, grow_tile
from voxwin.plans.conv.direct.stencil import Taps
from voxwin.plans.conv.problem import Problem
from voxwin.plans.grids import choose_even_tile
from voxwin.plans.layouts import compute_dense_strides
from voxwin.plans.machine import compute_padded_pitch
from voxwin.plans.plan import SCRATCH_LIMIT
from voxwin.runtime.isa import kernels

# Outputs per tile. Below MIN_OUTPUTS, the input tile may exceed L2.
MIN_OUTPUTS, TARGET_OUTPUTS, MAX_OUTPUTS = 64, 128, 4096
# The output channel block of a forward task in bytes, and of a planar weight gradient in channels.
MAX_BLOCK_BYTES, PLANAR_GRADIENT_BLOCK = 2048, 16
# A planar tile may also exceed L2 if its positions with halo are this multiple of those without.
WIDE_HALO = 3
PLANAR_GROUPS = 4


class Strategy(ABC):
    """An algorithm on one layout of the input tile, for all three forms."""

    name: ClassVar[str]
    is_planar: ClassVar[bool]  # The lanes are spatial positions, not channels.
    forward_is_gemm: ClassVar[bool]  # or a stencil
    gradient_is_gemm: ClassVar[bool] = False
    sliding_axis: ClassVar[int | None] = None  # of its stencil

    # Whether the source is read, the output written and dy read in place.
    reads_in_place = False
    writes_in_place: bool
    dy_in_place: bool
    channels_last = False  # the layout of the input tile
    spacing = 1

    def __init__(self, problem: Problem, axes: tuple[TileAxis, ...]) -> None:
        self.problem, self.machine, self.axes = problem, problem.machine, axes
        self.groups, self.out_channels = problem.groups, problem.out_channels
        self.weight_strides = problem.weight_strides
        self.has_large_weights = problem.weights * problem.itemsize > self.machine.l2 // 4
        self.panel = self.machine.vector * kernels.GEMM_WIDTH
        # A tile's (n, z, y, x) sizes are multiples of these where possible.
        self.units = [1, 1, 1, 1]

    @staticmethod
    @abstractmethod
    def is_applicable(problem: Problem) -> bool:
        """Whether the strategy is a candidate for ``problem``."""

    @abstractmethod
    def estimate_forward_cost(self, tile: InputTile, channel_block: int, phases: int) -> float:
        """The cycles for one phase of ``tile`` and ``channel_block`` outputs of one group."""

    @abstractmethod
    def estimate_gradient_cost(
        self, tile: InputTile, in_channels: int, channel_block: int
    ) -> float:
        """The cycles to accumulate ``tile`` into a block of one group's weight gradient."""

    @abstractmethod
    def get_sum_bytes(self, channel_block: int, group_block: int, phases: int) -> int:
        """The scratch bytes of the accumulators for each output of a tile."""

    @abstractmethod
    def estimate_store_cost(self, tile: InputTile, channel_block: int, group_block: int) -> float:
        """The cycles to store one phase of ``tile`` from scratch."""

    @abstractmethod
    def get_sum_layout(
        self, tile: InputTile, channels: int, spans: Sequence[int]
    ) -> tuple[Any, int]:
        """The (n, c, z, y, x) strides and size of sums or dy, at ``spans`` positions a step."""

    @abstractmethod
    def get_gradient_sum_strides(self, rows: int, channel_block: int) -> list[int]:
        """A weight gradient's strides between groups, output channels and (channel, tap) rows."""

    def choose_forward_block(self) -> int:
        """The number of a group's output channels per task."""
        return self.choose_channel_block(MAX_BLOCK_BYTES)

    def choose_gradient_block(self) -> int:
        return self.choose_channel_block(2 * self.panel)

    def round_up_block(self, channel_block: int) -> int:
        """The smallest supported block from ``channel_block``, a whole number of vectors."""
        return channel_block

    def choose_channel_block(self, max_bytes: int) -> int:
        problem = self.problem
        return min(
            choose_even_tile(self.out_channels, max_bytes // problem.itemsize, problem.lanes),
            self.out_channels,
        )

    def count_tile_channels(self, in_channels: int, channel_block: int, group_block: int) -> int:
        return group_block * in_channels

    def choose_group_block(self) -> int:
        """The groups per task: enough to fill the cache lines of a channels-last array."""
        problem = self.problem
        is_channels_last = problem.source.channels_last or problem.out.channels_last
        target_channels = 2 * problem.lanes if is_channels_last else PLANAR_GROUPS
        return choose_even_tile(
            self.groups, target_channels // min(problem.in_channels, self.out_channels)
        )

    def choose_tile(
        self, channels: int, sum_bytes: int, target_outputs: int = TARGET_OUTPUTS
    ) -> InputTile:
        """Choose a tile that stays in L2 together with ``sum_bytes`` for each output."""
        problem, l2, pixel_bytes = self.problem, self.machine.l2, channels * self.problem.itemsize
        budget = min(4 * l2, SCRATCH_LIMIT // 4)
        tiles = self.machine.cores * (4 if self.machine.has_many_cores else 2)
        max_outputs = max(
            min(l2 // 4 // sum_bytes, MAX_OUTPUTS, problem.positions // tiles), target_outputs
        )
        max_outputs = min(max(max_outputs, math.prod(self.units)), max(budget // sum_bytes, 1))
        outputs = grow_tile(problem, self.axes, l2 // 2 // pixel_bytes, max_outputs, self.units)
        if math.prod(outputs) < min(MIN_OUTPUTS, problem.positions):
            reduced_outputs = min(max_outputs, TARGET_OUTPUTS)
            outputs = grow_tile(
                problem, self.axes, budget // pixel_bytes, reduced_outputs, self.units
            )
        # With few output channels, reloading a wide halo costs more than the arithmetic.
        sizes = zip(self.axes, outputs[1:], strict=True)
        if (
            self.is_planar
            and math.prod([a.count_positions(n) / (n * a.advance) for a, n in sizes]) > WIDE_HALO
        ):
            larger = grow_tile(problem, self.axes, 3 * l2 // pixel_bytes, max_outputs, self.units)
            outputs = max(outputs, larger, key=math.prod)
        layout = self.channels_last, self.reads_in_place
        return InputTile(problem, self.axes, outputs, channels, *layout)

    def estimate_transfer_cost(self, tile: InputTile, channels: int, step: int = 1) -> float:
        """The cycles to move ``tile`` between scratch and the array on the output side."""
        problem, row = self.problem, tile.outputs[3]
        elements, is_channels_last = math.prod(tile.outputs) * channels, problem.out.channels_last
        if self.is_planar == is_channels_last and self.groups * self.out_channels > 1:
            return costs.TRANSPOSE_TO_MEMORY * costs.estimate_move(
                elements, problem.lanes, row, channels
            )
        return costs.estimate_move(
            elements, problem.lanes, channels if is_channels_last else row, step=step
        )

    def get_typical_taps(self) -> list[Taps]:
        return [phases[len(phases) // 2].taps for phases in self.problem.phases]


class ChannelLaneStrategy(Strategy):
    """The lanes are channels, and the accumulators of a pixel are contiguous."""

    is_planar = False

    def __init__(self, problem: Problem, axes: tuple[TileAxis, ...]) -> None:
        super().__init__(problem, axes)
        self.writes_in_place = problem.out.channels_last and problem.out.allows_direct_access
        source = problem.source
        self.may_read_in_place = source.is_dense_channels_last and source.allows_direct_access
        self.may_read_in_place &= not any(axis.runs for axis in axes)

    def get_sum_bytes(self, channel_block: int, group_block: int, phases: int) -> int:
        return self.machine.round_up_to_vector(channel_block * self.problem.itemsize * phases)

    def estimate_store_cost(self, tile: InputTile, channel_block: int, group_block: int) -> float:
        return (
            0
            if self.writes_in_place
            else group_block * self.estimate_transfer_cost(tile, channel_block)
        )

    def get_sum_layout(
        self, tile: InputTile, channels: int, spans: Sequence[int]
    ) -> tuple[Any, int]:
        itemsize, (samples, *sizes) = self.problem.itemsize, tile.outputs
        shape = [samples, 1, *[size * span for size, span in zip(sizes, spans, strict=True)]]
        strides = compute_dense_strides(
            shape, (4, 3, 2, 0), self.machine.round_up_to_vector(channels * itemsize)
        )
        strides[1] = itemsize
        # A group's last vector may extend past the pixel.
        return strides, strides[0] * samples + self.machine.vector

    def get_gradient_sum_strides(self, rows: int, channel_block: int) -> list[int]:
        row = self.machine.round_up_to_vector(channel_block * self.problem.itemsize)
        return [rows * row, self.problem.itemsize, row]


class SpatialLaneStrategy(Strategy):
    """The lanes are adjacent outputs, and accumulators use the input tile's plane pitches."""

    is_planar = True

    def choose_gradient_block(self) -> int:
        return choose_even_tile(self.out_channels, PLANAR_GRADIENT_BLOCK)

    def get_sum_bytes(self, channel_block: int, group_block: int, phases: int) -> int:
        return channel_block * self.problem.itemsize * group_block

    def estimate_store_cost(self, tile: InputTile, channel_block: int, group_block: int) -> float:
        # The phases of a stride along x are stored an element at a time.
        is_scattered = self.problem.out_stride[2] > 1 and not self.problem.out.channels_last
        return self.estimate_transfer_cost(
            tile, channel_block * group_block, 3 if is_scattered else 1
        )

    def get_sum_layout(
        self, tile: InputTile, channels: int, spans: Sequence[int]
    ) -> tuple[Any, int]:
        plane = compute_padded_pitch(tile.flat_vectors * self.machine.vector)
        return [tile.steps[0], plane, *tile.steps[2:]], channels * plane

    def get_gradient_sum_strides(self, rows: int, channel_block: int) -> list[int]:
        vector = self.machine.vector
        return [channel_block * rows * vector, rows * vector, vector]
