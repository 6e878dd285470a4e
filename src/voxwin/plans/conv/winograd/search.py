"""The Winograd options of a problem, and a fast search for the cheapest."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from voxwin import shapes
from voxwin.plans.conv.problem import Problem
from voxwin.plans.conv.winograd import accuracy
from voxwin.plans.conv.winograd.blocks import Tiling
from voxwin.plans.conv.winograd.forward import Forward
from voxwin.plans.conv.winograd.matrices import compute_error_gain, list_tiles
from voxwin.plans.conv.winograd.weight_gradient import WeightGradient
from voxwin.plans.grids import ceil_div, choose_even_tile
from voxwin.plans.plan import SCRATCH_LIMIT
from voxwin.runtime.isa import kernels

type Winograd = Forward | WeightGradient

# The transforms are amortized over channels, and the error check's probes average over them.
MIN_CHANNELS = 4
# Candidates for the tiles per block and the channels per task. A search starts from the first.
BLOCKS, ON_THE_FLY_BLOCKS, GRADIENT_BLOCKS = (32, 16, 64), (64, 32, 16), (64, 32, 128)
MAX_OUT_BLOCK, MAX_PER_CORE_OUT_BLOCK, CHANNEL_SLICES = 512, 256, (128, 64, 512)
GRADIENT_IN_BLOCKS, GRADIENT_OUT_BLOCKS = (64, 32, 128), (64, 128)
# Extra candidates on many cores, which give more tasks at the cost of more work.
SMALL_BLOCKS, NARROW_GRADIENT_OUT_BLOCKS = (16, 8), (32,)
# Weights are transformed on the fly for this many blocks or fewer.
MAX_ON_THE_FLY_BLOCKS = 8
# A search evaluates only the TILINGS_SEARCHED tilings with the fewest multiplications. Transforming
# a point's weights counts as multiplying WEIGHTS_AS_TILES more tiles.
TILINGS_SEARCHED, WEIGHTS_AS_TILES = 3, 16
MAX_FOOTPRINT = 0.8 * SCRATCH_LIMIT


class SearchSpace(NamedTuple):
    """Options as a function of a few independent choices."""

    make: Callable[..., Winograd]
    choices: Sequence[Sequence[Any]]


def list_options(problem: Problem) -> Iterator[Winograd]:
    """Every option that fits in scratch."""
    for make, choices in _list_search_spaces(problem, None):
        yield from filter(_fits_in_scratch, itertools.starmap(make, itertools.product(*choices)))


def find_cheapest(problem: Problem) -> list[Winograd]:
    """The best option of each search space, found by coordinate descent."""
    results = []
    for make, choices in _list_search_spaces(problem, TILINGS_SEARCHED):
        chosen = [values[0] for values in choices]
        best = make(*chosen)
        # On many cores, the best tile block and channel block depend on each other.
        for i in [*reversed(range(len(choices)))] * (1 + problem.machine.has_many_cores):
            for value in [each for each in choices[i] if each != chosen[i]]:
                option = make(*chosen[:i], value, *chosen[i + 1 :])
                if _get_sort_key(option) < _get_sort_key(best):
                    best, chosen[i] = option, value
        results += [best] * _fits_in_scratch(best)
    return results


def _fits_in_scratch(option: Winograd) -> bool:
    return option.footprint < MAX_FOOTPRINT


def _get_sort_key(option: Winograd) -> tuple[float, float]:
    return max(option.footprint, MAX_FOOTPRINT), option.cycles


def _is_applicable(problem: Problem) -> bool:
    # A tile mixes earlier inputs with later ones, which changes the last bits of earlier outputs.
    if problem.call.form != "weight" and shapes.is_causal(problem.forward):
        return False
    # With fewer than two taps per phase, the zero taps cost all that the transform saves.
    strided = [axis for axis in problem.forward if axis.stride > 1]
    return problem.taps > 1 and all(
        a.dilation == 1 and (a.window >= 2 * a.stride or problem.is_split(a)) for a in strided
    )


def _list_search_spaces(problem: Problem, max_tilings: int | None) -> Iterator[SearchSpace]:
    if not _is_applicable(problem):
        return
    problem = problem.to_polyphase()
    tilings = _list_tilings(problem, max_tilings)
    if min(problem.in_channels, problem.out_channels) < MIN_CHANNELS or not tilings:
        return

    def list_channel_blocks(channels: int, sizes: Sequence[int]) -> list[int]:
        return list({min(choose_even_tile(channels, n, problem.lanes), channels): 0 for n in sizes})

    def list_tile_blocks(sizes: Sequence[int]) -> list[int]:
        return list({min(size, max(tiling.tiles for tiling in tilings)): 0 for size in sizes})

    in_channels, out_channels, panel = (
        problem.in_channels,
        problem.out_channels,
        problem.lanes * kernels.GEMM_WIDTH,
    )
    has_many_cores = problem.machine.has_many_cores
    if problem.call.form == "weight":
        channels = (
            list_channel_blocks(in_channels, GRADIENT_IN_BLOCKS),
            list_channel_blocks(
                out_channels, GRADIENT_OUT_BLOCKS + NARROW_GRADIENT_OUT_BLOCKS * has_many_cores
            ),
        )
        sizes = list_tile_blocks(GRADIENT_BLOCKS + SMALL_BLOCKS * has_many_cores)
        yield SearchSpace(WeightGradient, (tilings, sizes, *channels))
        return
    per_core_block = max(min(out_channels // problem.machine.cores, MAX_PER_CORE_OUT_BLOCK), panel)
    out_blocks = list_channel_blocks(
        out_channels,
        (MAX_OUT_BLOCK, per_core_block) + (2 * panel, panel, panel // 2) * has_many_cores,
    )
    yield SearchSpace(
        Forward,
        (tilings, list_tile_blocks(BLOCKS + SMALL_BLOCKS * has_many_cores), out_blocks, [0]),
    )
    if small_tilings := [
        t for t in tilings if t.tiles <= MAX_ON_THE_FLY_BLOCKS * max(ON_THE_FLY_BLOCKS)
    ]:
        sizes = [
            n
            for n in list_tile_blocks(ON_THE_FLY_BLOCKS)
            if small_tilings[0].tiles <= MAX_ON_THE_FLY_BLOCKS * n
        ]
        out_blocks = list_channel_blocks(
            out_channels, (panel, panel // 2, 2 * panel) + (problem.lanes,) * has_many_cores
        )
        yield SearchSpace(
            Forward,
            (
                small_tilings,
                sizes or [max(ON_THE_FLY_BLOCKS)],
                out_blocks,
                list_channel_blocks(in_channels, CHANNEL_SLICES),
            ),
        )


def _list_tilings(problem: Problem, max_tilings: int | None) -> list[Tiling]:
    """The tilings within the error gain limit, with the fewest multiplications first."""
    per_axis = []
    for axis, window in zip(problem.axes, problem.window, strict=True):
        step = axis.dilation if window > 1 else 1
        per_axis.append(
            [
                (
                    tile,
                    compute_error_gain(tile),
                    tile.points,
                    step * ceil_div(axis.count, step * tile.outputs),
                )
                for tile in list_tiles(window, axis.stride)
            ]
        )
    ranked, limit = [], min(accuracy.GAIN_LIMIT[problem.itemsize], problem.max_gain)
    for z, y, x in itertools.product(*per_axis):
        if z[1] * y[1] * x[1] <= limit:
            tiles = problem.batch * z[3] * y[3] * x[3]
            # Of equal tilings, the one with the longest rows comes first.
            ranked.append((z[2] * y[2] * x[2] * (tiles + WEIGHTS_AS_TILES), (z[0], y[0], x[0])))
    return [Tiling(problem, axes) for _, axes in sorted(ranked)[:max_tilings]]
