"""Split-K: the number of partial sums over which a weight gradient's tiles are distributed."""

import math
from collections.abc import Callable

from voxwin.plans import costs
from voxwin.plans.conv.problem import Problem
from voxwin.plans.grids import ceil_div
from voxwin.plans.machine import MB

# Splits are added for load balance down to MIN_SPLIT_TILES, and for accuracy above MAX_SPLIT_TILES.
TARGET_TASKS_PER_CORE, MAX_SPLITS_PER_CORE = 8, 4
MIN_SPLIT_TILES, MAX_SPLIT_TILES = 16, 256
# The limit on the total bytes of the partial sums.
PARTIAL_SUM_BYTES, MANY_CORE_PARTIAL_SUM_BYTES = 8 * MB, 32 * MB
TASKS_PER_CORE = (1, 2, 4, 8)


def choose_splits(
    problem: Problem, blocks: int, tiles: int, estimate_work: Callable[[int], float]
) -> tuple[float, int]:
    """Return (cycles, splits) for ``blocks`` of channels. ``estimate_work`` takes a split count."""
    machine, cores = problem.machine, problem.machine.cores
    budget = MANY_CORE_PARTIAL_SUM_BYTES if machine.has_many_cores else PARTIAL_SUM_BYTES
    max_splits = max(min(tiles, budget // (problem.weights * problem.itemsize)), 1)
    if not machine.has_many_cores:
        base_splits = (
            cores // math.gcd(blocks, cores) if blocks < TARGET_TASKS_PER_CORE * cores else 1
        )
        multiplier = min(tiles // (MIN_SPLIT_TILES * base_splits), MAX_SPLITS_PER_CORE)
        splits = min(
            base_splits * max(multiplier, tiles // (MAX_SPLIT_TILES * base_splits), 1), max_splits
        )
        return costs.estimate_parallel(estimate_work(splits), blocks * splits, machine), splits

    def estimate_cycles(splits: int) -> float:
        reduction = costs.ADD_PARTIAL_SUM * problem.weights * splits * (splits > 1)
        # The longest split determines the latency, as if all were that long.
        tasks = ceil_div(blocks * tiles, ceil_div(tiles, splits))
        return costs.estimate_parallel(estimate_work(splits), tasks, machine) + reduction

    min_splits = max(tiles // MAX_SPLIT_TILES, 1)
    choices = {min(max(each * cores // blocks, min_splits), max_splits) for each in TASKS_PER_CORE}
    return min((estimate_cycles(splits), splits) for splits in choices)
