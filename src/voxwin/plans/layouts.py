"""The strides of (N, C, *spatial) arrays, in bytes."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from voxwin.plans.plan import cached
from voxwin.shapes import UNIT_AXIS, join_shape


def pad_to_rank3(values: Sequence[Any], unit: Any = UNIT_AXIS) -> tuple[Any, ...]:
    """Pad ``values`` to three axes by prepending ``unit``."""
    return (unit,) * (3 - len(values)) + tuple(values)


def compute_dense_strides(sizes: Sequence[int], order: Iterable[int], itemsize: int) -> list[int]:
    """Dense strides, with the axes of ``order`` from the innermost out."""
    strides = [0] * len(sizes)
    for axis in order:
        strides[axis] = itemsize
        itemsize *= sizes[axis]
    return strides


def get_inner_to_outer_axes(channels_last: bool) -> tuple[int, ...]:
    """The axes of (n, c, z, y, x) from the innermost out."""
    return (1, 4, 3, 2, 0) if channels_last else (4, 3, 2, 1, 0)


@cached
def get_memory_order(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """The axes from the innermost out. Broadcast axes and axes of size 1 come last."""
    steps = [abs(step) * (size > 1) or math.inf for size, step in zip(shape, strides, strict=True)]
    return tuple(sorted(reversed(range(len(shape))), key=steps.__getitem__))


def has_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether an (N, C, *spatial) array's channel stride is smaller than its spatial strides."""
    spatial = [abs(step) for size, step in zip(shape[2:], strides[2:], strict=True) if size > 1]
    return shape[1] > 1 and all(abs(strides[1]) < step for step in spatial)


@cached
def find_dense_layouts(
    shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int
) -> tuple[bool, ...]:
    """The values of ``channels_last`` for which an (N, C, *spatial) array is C-contiguous."""
    layouts = []
    for channels_last in (False, True)[: 1 + (shape[1] > 1)]:
        order = join_shape(0, 1, range(2, len(shape)), channels_last)
        dense = compute_dense_strides(shape, reversed(order), itemsize)
        if all(shape[i] == 1 or strides[i] == dense[i] for i in order):
            layouts.append(channels_last)
    return tuple(layouts)
