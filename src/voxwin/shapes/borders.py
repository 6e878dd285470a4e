"""Which element each border mode repeats at a position outside the array."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from voxwin.shapes.geometry import Axis, Size
from voxwin.shapes.validation import check_choice

BORDERS = ("zeros", "wrap", "reflect", "symmetric", "edge")


def check_border(border: str, axes: Sequence[Axis]) -> str:
    """Return ``border`` after checking that it is valid and has elements to repeat."""
    if check_choice("border", border, BORDERS) != "zeros":
        for i, axis in enumerate(axes):
            if isinstance(axis.size, int) and axis.size == 0:
                raise ValueError(f"border {border!r} needs elements on axis {i}, but its size is 0")
    return border


def get_border_period(size: int, border: str) -> int:
    """The period of a padded axis in elements, or 0 if it is not periodic."""
    return {"wrap": size, "symmetric": 2 * size, "reflect": max(2 * size - 2, 1)}.get(border, 0)


def get_border_indices(positions: Any, size: Size, border: str, where: Callable[..., Any]) -> Any:
    """The source index of each position on a padded axis, or -1 for zero padding.

    ``positions`` is an integer array of any library, and ``where`` is that library's function.
    """
    zeros = positions * 0
    sizes = zeros + size  # exporters support modulo by an array, but not by a symbolic size
    if border == "zeros":
        return where((positions >= 0) & (positions < sizes), positions, zeros - 1)
    if border == "edge":
        return where(positions < 0, zeros, where(positions < sizes, positions, sizes - 1))
    if border == "wrap":
        return positions % sizes
    repeats_edge = int(border == "symmetric")
    period = where(sizes + repeats_edge > 1, 2 * (sizes - 1 + repeats_edge), sizes)
    offsets = positions % period
    return where(offsets < sizes, offsets, period - repeats_edge - offsets)


def get_border_run(size: int, position: int, border: str) -> tuple[int, int, int]:
    """The run of a padded axis that starts at ``position``, as ``(length, source, step)``.

    For ``i < length``, ``position + i`` has the source index ``source + step * i``. A source of -1
    means zero padding.
    """
    if 0 <= position < size:
        return size - position, position, 1
    if border in ("zeros", "edge") or size == 1:
        source = -1 if border == "zeros" else min(max(position, 0), size - 1)
        return (-position if position < 0 else sys.maxsize), source, 0
    if border == "wrap":
        return size - position % size, position % size, 1
    half_period = size - 1 if border == "reflect" else size
    reflections, offset = divmod(position, half_period)
    return (
        (half_period - offset, size - 1 - offset, -1)
        if reflections % 2
        else (half_period - offset, offset, 1)
    )


def get_border_runs(
    size: int, start: int, stop: int, border: str
) -> list[tuple[int, int, int, int]]:
    """Positions ``start`` to ``stop`` of a padded axis, as ``(start, stop, source, step)`` runs."""
    runs = []
    while start < stop:
        length, source, step = get_border_run(size, start, border)
        runs.append((start, min(start + length, stop), source, step))
        start += length
    return runs
