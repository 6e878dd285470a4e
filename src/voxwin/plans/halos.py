"""Shrinks a filter's tiles, at the cost of more halo, when many cores would otherwise idle."""

import math
from collections.abc import Sequence

from voxwin.plans import costs
from voxwin.plans.grids import ceil_div, count_tiles
from voxwin.plans.machine import Machine

# The cost of a halo position along z, y and x, relative to an interior position. Shorter rows also
# use vectors and cache lines less efficiently.
HALO_COSTS = (0.25, 1, 2)
TARGET_TASKS_PER_CORE = 2


def split_for_parallelism(
    extents: Sequence[int],
    tile: Sequence[int],
    halos: Sequence[float],
    volumes: int,
    cycles: float,
    machine: Machine,
) -> list[int]:
    """The cheapest of a (z, y, x) ``tile`` and its halvings. All ``volumes`` take ``cycles``."""

    def estimate_cost(tile: Sequence[int]) -> float:
        sides = zip(HALO_COSTS, halos, tile, strict=True)
        redundancy = math.prod([1 + halo_cost * halo / size for halo_cost, halo, size in sides])
        return (
            redundancy * costs.count_effective_tasks(count_tasks(tile), machine) / count_tasks(tile)
        )

    def count_tasks(tile: Sequence[int]) -> int:
        return volumes * count_tiles(extents, tile)

    if cycles < costs.MIN_PARALLEL_CYCLES or not machine.has_many_cores:
        return list(tile)
    tiles, cores = [list(tile)], min(machine.cores, costs.MAX_TARGET_CORES)
    while max(tiles[-1]) > 1 and count_tasks(tiles[-1]) < TARGET_TASKS_PER_CORE * cores:
        tiles.append(halve_tile(tiles[-1], halos))
    return min(tiles, key=estimate_cost)


def halve_tile(tile: Sequence[int], halos: Sequence[float]) -> list[int]:
    """Halve the axis that adds the least halo overhead. ``halos`` are measured in outputs."""
    axis = min(
        (i for i in range(3) if tile[i] > 1), key=lambda i: (halos[i] + 1) / tile[i] * HALO_COSTS[i]
    )
    return [ceil_div(size, 2) if i == axis else size for i, size in enumerate(tile)]
