"""Tiling of an iteration space into a task grid."""

import math
from collections.abc import Iterable, Sequence

from voxwin.runtime.isa import kernels


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def choose_even_tile(extent: int, max_size: int, multiple: int = 1) -> int:
    """The tile size that splits ``extent`` evenly into the fewest tiles of about ``max_size``."""
    return round_up(ceil_div(extent, ceil_div(extent, max(max_size, 1))), multiple)


def fill_tile(extents: Sequence[int], order: Iterable[int], element_count: int) -> list[int]:
    """A tile of about ``element_count`` elements that takes whole axes in ``order``."""
    tile = [1] * len(extents)
    for axis in order:
        tile[axis] = choose_even_tile(extents[axis], element_count)
        element_count //= extents[axis]
    return tile


def count_tiles(extents: Sequence[int], tile: Sequence[int]) -> int:
    return math.prod(map(ceil_div, extents, tile, strict=True))


def pad_to_grid_rank(values: Iterable[int], fill_value: int) -> list[int]:
    values = list(values)
    return values + [fill_value] * (kernels.GRID_AXES - len(values))


def build_grid(extents: Sequence[int], tile: Sequence[int]) -> dict[str, list[int]]:
    return {
        "extent": pad_to_grid_rank(extents, 1),
        "tile": pad_to_grid_rank(map(min, tile, extents, strict=True), 1),
    }
