"""Wrapped or mirrored padding is periodic, and so are the windows that extend far into it.

A plan lists every period of such a border. With thousands of periods, the kernel therefore gets
one period of the windows or taps: its result is tiled, or its operand is summed over the periods.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from voxwin.ops.params import Convolution, Patches
from voxwin.primitives.halos import make_dim_index
from voxwin.runtime.memory import Array
from voxwin.shapes import Axis, Shape, get_border_period

_MAX_PERIODS = 1024


@functools.lru_cache(maxsize=2**12)
def reduce_to_one_period(
    params: Convolution | Patches, shape: Shape
) -> tuple[tuple[Axis, ...], Shape]:
    """Reduce the axes and ``shape``, (N, C, *dst) or (N, C, *window, *dst), to one period."""
    axes, reduced_shape, rank = list(params.axes), list(shape), len(params.axes)
    for i, axis in enumerate(params.axes):
        period = get_border_period(axis.size, params.border)
        dims = [("count", axis.stride, i - rank), ("window", axis.dilation, 2 + i)]
        for field, step, dim in dims[: (len(shape) - 2) // rank] if period else []:
            index_period = period // math.gcd(period, step)
            if (
                shape[dim] > max(index_period, _MAX_PERIODS)
                and shape[dim] * step > _MAX_PERIODS * period
            ):
                reduced_shape[dim] = index_period
                axes[i] = axes[i]._replace(**{field: index_period}, before=axis.before % period)
    return tuple(axes), tuple(reduced_shape)


def run_on_one_period(
    kernel: Callable[..., None],
    params: Convolution | Patches,
    arrays: Sequence[Any],
    dst_index: int,
) -> None:
    """Call ``kernel(axes, *arrays)``. The last array is the result; dst is at ``dst_index``."""
    dst = arrays[dst_index]
    axes, shape = reduce_to_one_period(params, dst.shape)
    if shape == dst.shape:
        return kernel(axes, *arrays)
    is_result, reduced = dst_index == len(arrays) - 1, dst
    for dim, period in enumerate(shape):
        if period < dst.shape[dim]:
            reduced = (
                reduced[make_dim_index(dim, slice(period))]
                if is_result
                else _sum_periods(reduced, dim, period)
            )
    kernel(axes, *arrays[:dst_index], reduced, *arrays[dst_index + 1 :])
    if is_result:
        _tile_in_place(dst, list(reduced.shape))


def _sum_periods(array: Array, dim: int, period: int) -> Array:
    period_count, remainder = divmod(array.shape[dim], period)
    split_shape = (*array.shape[:dim], period_count, period, *array.shape[dim + 1 :])
    sum_dtype = (
        array.dtype if array.dtype.kind in "biu" else np.promote_types(array.dtype, np.float64)
    )
    with np.errstate(over="ignore", invalid="ignore"):
        total = (
            array[make_dim_index(dim, slice(period_count * period))]
            .reshape(split_shape)
            .sum(dim, sum_dtype)
        )
        total[make_dim_index(dim, slice(remainder))] += array[
            make_dim_index(dim, slice(period_count * period, None))
        ]
        return total.astype(array.dtype)


def _tile_in_place(array: Array, filled_shape: list[int]) -> None:
    """Tile ``array`` from its leading block of ``filled_shape``, doubling along each axis."""
    for dim, length in enumerate(array.shape):
        while filled_shape[dim] < length:
            offset, count = filled_shape[dim], min(filled_shape[dim], length - filled_shape[dim])
            block = array[
                tuple([slice(None if i == dim else n) for i, n in enumerate(filled_shape)])
            ]
            block[make_dim_index(dim, slice(offset, offset + count))] = block[
                make_dim_index(dim, slice(count))
            ]
            filled_shape[dim] += count
