"""Plans for Winograd's weight gradient."""

import math
from dataclasses import dataclass

import numpy as np

from voxwin.plans import costs
from voxwin.plans.conv.problem import ConvPlan
from voxwin.plans.conv.splits import choose_splits
from voxwin.plans.conv.winograd import accuracy
from voxwin.plans.conv.winograd.blocks import TileBlocks, Tiling
from voxwin.plans.conv.winograd.matrices import build_transforms
from voxwin.plans.grids import build_grid, count_tiles
from voxwin.plans.plan import Plan, Scratch, Tables, cached
from voxwin.runtime.isa import kernels
from voxwin.runtime.memory import Array


@dataclass(frozen=True, repr=False, slots=True)
class WinogradGradientPlan(ConvPlan):
    kernel: Plan
    splits: int
    channel_blocks: int
    matrices: Array
    tap_errors: Array  # the largest likely error per tap, if x times dy has an energy of 1


class WeightGradient(TileBlocks):
    def __init__(self, tiling: Tiling, block: int, in_channels: int, out_channels: int) -> None:
        super().__init__(tiling, block, in_channels, out_channels)
        problem, machine = self.problem, self.problem.machine
        # The strips and points of each side come to about half its planes.
        self.footprint = 1.6 * sum(self.planes) + 1.5 * self.weight_stages
        self.channel_blocks = problem.groups * count_tiles(
            [problem.in_channels, problem.out_channels], [in_channels, out_channels]
        )
        cycles = math.prod(tiling.points) * costs.estimate_gemm(
            in_channels, self.rows, problem.count_vectors(out_channels)
        )
        cycles += (
            self.estimate_weight_cost()
            + self.estimate_side_cost(True)
            + self.estimate_side_cost(False)
        )
        summing = cycles * self.blocks * self.channel_blocks

        def estimate_work(splits: int) -> float:
            tap = costs.WRITE_TAP if splits == 1 else costs.WRITE_PARTIAL_TAP
            return (
                summing
                + in_channels * out_channels * problem.taps * tap * self.channel_blocks * splits
            )

        cycles, self.splits = choose_splits(
            problem, self.channel_blocks, self.blocks, estimate_work
        )
        cycles += costs.estimate_serial(costs.WINOGRAD_GRADIENT_CALLS, machine)
        self.cycles = costs.WINOGRAD_SLOWDOWN * cycles

    def __str__(self) -> str:
        return f"{super().__str__()}, summed in {self.splits} splits"

    def build(self) -> WinogradGradientPlan:
        problem, tiling = self.problem, self.tiling
        tables, scratch = Tables(), Scratch(problem.machine)
        blocking = self.build_blocking(tables, scratch, self.in_channels, shares_planes=False)
        spec = {
            "grid": build_grid(
                [self.splits, problem.groups, problem.in_channels, problem.out_channels],
                [1, 1, self.in_channels, self.out_channels],
            ),
            "blocking": blocking,
            "min_square": accuracy.MIN_SQUARE[problem.itemsize],
            "sums": scratch.allocate(problem.taps * blocking["weights"]["matrix"]),
            "energies": [scratch.allocate(pixel_bytes) for pixel_bytes in self.pixel_bytes],
        }
        kernel = Plan(
            kernels.pack_winograd_gradient_plan(spec), tables.to_array(), self.cycles, scratch
        )
        axes = zip(tiling.sizes, problem.forward, strict=True)
        errors = _compute_tap_errors(
            tuple([(size, a.window, a.stride) for size, a in axes]), problem.itemsize
        )
        blocks = self.splits, self.channel_blocks
        return WinogradGradientPlan(
            problem.call, "winograd", str(self), kernel, *blocks, tiling.get_matrices(), errors
        )


@cached
def _compute_tap_errors(axes: tuple[tuple[int, int, int], ...], itemsize: int) -> Array:
    """``axes`` holds the (outputs, window, stride) of each axis."""
    z, y, x = np.ix_(
        *[
            build_transforms(size, -(-window // stride)).compute_tap_error().repeat(stride)[:window]
            for size, window, stride in axes
        ]
    )
    return np.asarray(
        accuracy.GRADIENT_RATIO * accuracy.ROUNDOFF[itemsize] * np.sqrt(z * y * x).ravel()
    )
