"""Index arithmetic on a padded axis, for operations that run one chunk at a time."""

from typing import Any

import numpy as np

from voxwin.runtime.memory import Array
from voxwin.shapes import Axis, get_border_period, get_border_runs


def make_dim_index(dim: int, index: Any) -> tuple[Any, ...]:
    """Return the index tuple that applies ``index`` to dimension ``dim``."""
    return (*[slice(None)] * dim, index)


def make_pad_axis(axis: Axis) -> Axis:
    """Return an axis with a window of 1, which copies ``axis`` with its padding."""
    padded_size = axis.before + axis.size + axis.after
    return Axis(axis.size, 1, 1, 1, axis.before, axis.after, padded_size)


def make_prepadded_axis(axis: Axis) -> Axis:
    """Return the windows of ``axis`` over an input that already includes the padding."""
    padded_size = axis.before + axis.size + axis.after
    return Axis(padded_size, axis.window, axis.stride, axis.dilation, 0, 0, axis.count)


def compute_overhang(axis: Axis) -> int:
    """Return how far the last window extends past the padding because of rounding up."""
    return max(axis.get_span(0, axis.count)[1] - axis.size - axis.after, 0)


def make_span_axis(axis: Axis, start: int, stop: int) -> Axis:
    """Return windows ``start`` to ``stop`` over an input that is their span, with padding."""
    first, last = axis.get_span(start, stop)
    return axis._replace(size=last - first, before=0, after=0, count=stop - start)


def clip_windows(axis: Axis, start: int, stop: int) -> tuple[int, int, Axis]:
    """Return the input range that windows ``start`` to ``stop`` read, and their axis over it.

    Window ``start`` must not begin past the last input position.
    """
    first, last = axis.get_span(start, stop)
    low, high = max(first, 0), min(max(last, 1), axis.size)  # non-empty even if all padding
    before, after = low - first, min(max(last - high, 0), axis.after)
    return low, high, axis._replace(size=high - low, before=before, after=after, count=stop - start)


def find_overlapping_windows(axis: Axis, first: int, last: int) -> tuple[int, int, Axis]:
    """Return a window range, and its axis over input positions ``first`` to ``last``.

    The range includes every window that reads those positions.
    """
    start, stop = axis.get_window_range(first, last)
    start = min(start, (first + axis.before) // axis.stride, axis.count - 1)  # begins by first
    low, high = axis.get_span(start, stop)
    before, after = first - low, max(high - last, 0)
    return (
        start,
        stop,
        axis._replace(size=last - first, before=before, after=after, count=stop - start),
    )


def restrict_windows(axis: Axis, start: int, stop: int, border: str) -> Axis:
    """Return windows ``start`` to ``stop`` over the full input and its ``border``."""
    first, last = axis.get_span(start, stop)
    period = get_border_period(axis.size, border)
    before = -first % period if period and first > 0 else -first
    after = max(last - first - before - axis.size, 0)
    return axis._replace(before=before, after=after, count=stop - start)


def make_border_slices(size: int, first: int, last: int, border: str) -> list[slice]:
    """Return input slices for padded positions ``first`` to ``last`` of a periodic border."""
    result = []
    for start, stop, source, slope in get_border_runs(size, first, last, border):
        end = source + slope * (stop - start)
        result.append(slice(source, end if end >= 0 else None, slope))
    return result


def add_span(out: Array, dim: int, first: int, values: Array, border: str) -> None:
    """Add ``values``, which begin at padded position ``first``, to their sources in ``out``."""
    runs = get_border_runs(out.shape[dim], first, first + values.shape[dim], border)
    for start, stop, source, slope in runs:
        if source >= 0:
            run = values[make_dim_index(dim, slice(start - first, stop - first))]
            if slope == 0:
                run = run.sum(axis=dim, keepdims=True)
            elif slope < 0:
                run, source = np.flip(run, dim), source - run.shape[dim] + 1
            out[make_dim_index(dim, slice(source, source + run.shape[dim]))] += run
