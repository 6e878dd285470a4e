"""Unbatched arrays of any rank and memory order, as the kernels' (N, C, *spatial) views."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from voxwin import shapes
from voxwin.runtime.memory import Array
from voxwin.shapes import Axis

MIN_ROW_BYTES = 256  # A shorter unfiltered innermost axis is treated as the channel axis.
SLAB_BYTES = 32 * 2**20


def sort_axes_by_stride(array: Array) -> list[int]:
    """Return the axes in memory order, outermost first."""
    sizes, strides = array.shape, array.strides
    return sorted(range(array.ndim), key=lambda i: (sizes[i] > 1, -abs(strides[i])))


def iterate_volumes(
    x: Array, out: Array, filtered: Sequence[int]
) -> Iterator[tuple[Array, Array, list[int | None]]]:
    """Yield views of ``x`` and ``out``, and each spatial axis's dim in ``filtered``, or None."""
    order = sort_axes_by_stride(x)
    x, out = x.transpose(order), out.transpose(order)
    dims: list[int | None] = []
    sizes: list[int] = []
    previous = 0
    for i, dim in enumerate(order):
        if dim not in filtered and x.shape[i] == 1:
            continue
        is_mergeable = all([a.strides[previous] == a.strides[i] * a.shape[i] for a in (x, out)])
        if dim not in filtered and dims and dims[-1] is None and is_mergeable:
            sizes[-1] *= x.shape[i]
        else:
            dims.append(dim if dim in filtered else None)
            sizes.append(x.shape[i])
        previous = i
    is_short = len(filtered) == 3 or math.prod(sizes[-1:]) * x.itemsize < MIN_ROW_BYTES
    if not (dims and dims[-1] is None and is_short):
        dims, sizes = [*dims, None], [*sizes, 1]
    dims, sizes = [None] * 4 + dims, [1] * 4 + sizes
    *unfiltered, channels = [i for i, dim in enumerate(dims) if dim is None]
    outer = unfiltered[: len(unfiltered) - 3 + len(filtered)]
    spatial = [i for i in range(channels) if i not in outer]
    outer.sort(key=sizes.__getitem__)
    x, out = [a.reshape(sizes).transpose(*outer, channels, *spatial) for a in (x, out)]
    for index in np.ndindex(x.shape[:-5]):
        yield x[index], out[index], [dims[i] for i in spatial]


def filter_interleaved(
    run: Callable[..., None],
    x: Array,
    out: Array,
    windows: Sequence[Array | None],
    axes: Sequence[Axis],
    borders: Sequence[str],
    fill: Any,
) -> None:
    """Filter along one axis fewer, by interleaving one axis's window into another axis.

    ``run(x, out, windows, axes, borders)`` filters the interleaved array. ``windows`` are arrays
    of the window's shape.
    """
    filtered = sorted(
        [i for i in sort_axes_by_stride(x) if axes[i].window > 1], key=lambda i: axes[i][1]
    )
    order = [*filtered[:2], *[i for i in sort_axes_by_stride(x) if i not in filtered[:2]]]
    x, out, (a, b, *rest) = x.transpose(order), out.transpose(order), [axes[i] for i in order]
    outer_indices, inner_indices = [
        shapes.get_border_indices(
            np.arange(*axes[i].get_span(0, axes[i].count)), axes[i].size, borders[i], np.where
        )
        for i in order[:2]
    ]
    length, taps = len(inner_indices) * a.window, b.window * a.window
    interleaved_axis = Axis(length, taps, 1, 1, 0, taps - 1, length)
    shape = 1, taps, *[axis.window for axis in rest]
    arrays = [w if w is None else w.transpose(order).swapaxes(0, 1).reshape(shape) for w in windows]
    step = max(SLAB_BYTES // (x[0, 0].nbytes * length), 1)
    for start in range(0, a.size, step):
        count = min(step, a.size - start)
        rows = outer_indices[start + np.arange(count)[:, None, None] + np.arange(a.window)]
        interleaved = x[rows, inner_indices[:, None]]
        interleaved[(rows < 0) | (inner_indices[:, None] < 0)] = fill
        interleaved = interleaved.reshape(count, length, *x.shape[2:])
        result = np.empty_like(interleaved, out.dtype)
        run(
            interleaved,
            result,
            arrays,
            [shapes.make_unit_axis(count), interleaved_axis, *rest],
            [borders[i] for i in order],
        )
        out[start : start + count] = result[:, : b.size * a.window : a.window]
