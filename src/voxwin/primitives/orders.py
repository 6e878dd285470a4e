"""Runs a pooling function in the memory order of its input."""

from collections.abc import Callable
from typing import Any

import numpy as np

from voxwin.plans import machine
from voxwin.plans.layouts import get_memory_order
from voxwin.plans.pool.orders import choose_pooling_order, plan_transpose
from voxwin.primitives.copies import allocate_dense
from voxwin.primitives.launch import launch_kernel
from voxwin.runtime.isa import kernels
from voxwin.runtime.memory import Array
from voxwin.runtime.threads import ThreadSettings


def pool_in_memory_order(
    pool: Callable[..., None],
    x: Array,
    out: Array,
    axes: tuple[Any, ...],
) -> None:
    """Call ``pool(x, out, axes)``, which must not depend on the order of its axes."""
    if not x.size or not (reordering := choose_pooling_order(x.shape, x.strides, axes)):
        return pool(x, out, axes)
    pool(x.transpose(reordering[0]), out.transpose(reordering[0]), reordering[1])


def pool_in_row_major_order(
    pool: Callable[..., None],
    x: Array,
    out: Array,
    indices: Array,
    axes: tuple[Any, ...],
    settings: ThreadSettings | None,
) -> None:
    """Call ``pool(x, out, indices, axes)``, whose ties and indices follow the order of its axes."""
    if not x.size or not (reordering := choose_pooling_order(x.shape, x.strides, axes)):
        return pool(x, out, indices, axes)
    last = x.ndim - 1
    if reordering[0][1] == last and x.shape[1] == 1 and last > 2:
        # The last axis has no window, so it can be treated as the channel axis.
        pool(*[np.moveaxis(array[:, 0], -1, 1) for array in (x, out, indices)], axes[:-1])
        is_valid = indices >= 0
        np.multiply(indices, x.shape[-1], out=indices, where=is_valid)
        np.add(indices, np.arange(x.shape[-1], dtype=indices.dtype), out=indices, where=is_valid)
    elif _get_innermost_axis(x) not in (1, last):
        transposed = allocate_dense(x.shape, False, x.dtype)
        _copy_transposed(transposed, x, settings)
        pool(transposed, out, indices, axes)
    else:
        pool(x, out, indices, axes)


def _get_innermost_axis(array: Array) -> int:
    return get_memory_order(array.shape, array.strides)[0]


def _copy_transposed(dst: Array, src: Array, settings: ThreadSettings | None) -> None:
    plan = plan_transpose(dst.shape, dst.strides, src.strides, dst.itemsize, machine.HOST)
    launch_kernel(kernels.copy_array, plan, settings, dst, src)
