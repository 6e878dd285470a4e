"""Pools and patches decomposed into indexing ops, for calls that no kernel or native op supports.

src and dst are channels-last. Internally they are flattened to (N, positions, C) and read through
an index table with an entry per window and tap. Sizes may be symbolic or traced, so no code
branches on a size. The framework's autodiff provides the derivatives.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from voxwin import shapes
from voxwin.ops.params import PATCH_ORDERS, Averaging, Patches, Selection
from voxwin.primitives import halos
from voxwin.shapes import Axis, Bins

NO_INDEX = -1


class BackendOps(NamedTuple):
    """The framework ops that the decompositions need, besides operators and slicing."""

    shape: Callable[[Any], Sequence[Any]]
    reshape: Callable[[Any, Sequence[Any]], Any]
    permute: Callable[[Any, list[int]], Any]
    broadcast: Callable[[Any, Sequence[Any]], Any]
    detach: Callable[[Any], Any]
    where: Callable[[Any, Any, Any], Any]  # (condition, array, array or number)
    long: Callable[[Any], Any]  # a size or a mask, as int64
    arange: Callable[[Any], Any]  # in int64
    # These act on axis 1 of (N, positions, C).
    prepend: Callable[[Any, Any], Any]  # (array, the value of a new first position)
    take: Callable[[Any, Any], Any]  # (array, indices of any shape)
    take_along_axis: Callable[[Any, Any], Any]  # (array, an index for each of (N, windows, C))
    scatter_add: Callable[[Any, Any, Any], Any]  # (array, target indices, target size)
    # These act on axis 2, the taps. The reductions drop it.
    sum: Callable[[Any], Any]
    max: Callable[[Any], Any]
    min: Callable[[Any], Any]
    sort_descending: Callable[[Any], Any]


def select(
    xp: BackendOps, params: Selection, src: Any, lowest: Any, highest: Any, zero: Any = 0
) -> tuple[Any, Any]:
    """Each window's selected value and its index. The three scalars are in the dtype of ``src``."""
    kind, is_float = params.kind, highest == math.inf
    skips_nan, identity = params.skip_nan and is_float, highest if kind == "min" else lowest
    x, windows = _apply_border(xp, flatten(xp, src), params, zero)
    values, indices = x, _make_indices(xp, x)
    if skips_nan:
        values, indices = xp.where(x == x, x, identity), xp.where(x == x, indices, NO_INDEX)
    # Max and min are separable; median and mode need the whole window.
    for axes in _split_into_passes(windows) if kind in ("max", "min") else [windows]:
        table = _build_index_table(xp, axes)
        taps = xp.detach(_gather_taps(xp, values, table, identity))
        candidates = _gather_taps(xp, indices, table, NO_INDEX)
        selected = _reduce_taps(xp, taps, candidates != NO_INDEX, kind, lowest)
        indices = _find_selected_indices(xp, taps, candidates, selected, is_float)
        values = take(xp, x, indices, identity)
    if skips_nan or kind == "median":  # these use another fill value for an empty window
        values = take(xp, x, indices, math.nan if skips_nan else highest)
    if params.border is not None:
        src_indices, _ = _apply_border(xp, _make_indices(xp, flatten(xp, src)), params, NO_INDEX)
        indices = take(xp, src_indices, indices, NO_INDEX)
    return reshape_to_dst(xp, values, params.axes), reshape_to_dst(xp, indices, params.axes)


def compute_average_terms(xp: BackendOps, params: Averaging, src: Any) -> tuple[Any, Any]:
    """Each window's sum, and its integer divisor: a scalar, or one per window."""
    sums, windows = _apply_border(xp, flatten(xp, src), params, 0)
    for axes in _split_into_passes(windows):
        sums = xp.sum(_gather_taps(xp, sums, _build_index_table(xp, axes), 0))
    sums = reshape_to_dst(xp, sums, params.axes)
    if params.divisor is not None:
        return sums, params.divisor
    counts = 1
    for i, axis in enumerate(windows):
        table = _build_index_table(
            xp, [halos.make_prepadded_axis(axis) if params.count_include_pad else axis]
        )
        axis_counts = xp.sum(xp.long(table[None] != NO_INDEX))
        counts = counts * xp.reshape(axis_counts, [axis.count, *[1] * (len(windows) - i)])
    return sums, xp.where(counts > 0, counts, 1)


def unfold(xp: BackendOps, params: Patches, src: Any) -> Any:
    """Extract patches in ``params.order``."""
    table = _build_index_table(xp, params.axes, params.border)
    return as_patches(xp, params, _gather_taps(xp, flatten(xp, src), table, 0))


def as_patches(xp: BackendOps, params: Patches, taps: Any) -> Any:
    """Rearrange ``taps``, of shape (N, window, tap, C), into ``params.order``."""
    order = ["ngkc".index(letter) for letter in "n" + PATCH_ORDERS[params.order]]
    return xp.reshape(xp.permute(taps, order), [xp.shape(taps)[0], *params.get_layout()[0]])


def fold(xp: BackendOps, params: Patches, patches: Any) -> Any:
    """Scatter-add ``patches``, stored in ``params.order``, to their src positions."""
    order, src_sizes = "n" + PATCH_ORDERS[params.order], [axis.size for axis in params.axes]
    batch, channels = xp.shape(patches)[0], params.channels
    window_count = math.prod([axis.count for axis in params.axes])
    tap_count = math.prod([axis.window for axis in params.axes])
    sizes = {"n": batch, "g": window_count, "k": tap_count, "c": channels}
    terms = xp.reshape(patches, [sizes[letter] for letter in order])
    terms = xp.permute(terms, [order.index(letter) for letter in "ngkc"])
    terms = xp.reshape(terms, [batch, window_count * tap_count, channels])
    targets = xp.reshape(
        _build_index_table(xp, params.axes, params.border), [window_count * tap_count]
    )
    src = xp.scatter_add(terms, targets + 1, math.prod(src_sizes) + 1)[:, 1:]  # index 0 is padding
    return xp.reshape(src, [batch, *src_sizes, channels])


def pad(xp: BackendOps, src: Any, axes: Sequence[Axis], border: str) -> Any:
    """Pad ``src`` as ``axes`` and ``border`` specify."""
    pad_axes = [halos.make_pad_axis(axis) for axis in axes]
    padded = _gather_taps(xp, flatten(xp, src), _build_index_table(xp, pad_axes, border)[:, 0], 0)
    return reshape_to_dst(xp, padded, pad_axes)


def flatten(xp: BackendOps, x: Any) -> Any:
    """Reshape (N, *spatial, C) to (N, positions, C)."""
    batch, *sizes, channels = xp.shape(x)
    return xp.reshape(x, [batch, math.prod(sizes), channels])


def reshape_to_dst(xp: BackendOps, flat: Any, axes: Sequence[Any]) -> Any:
    batch, _, channels = xp.shape(flat)
    return xp.reshape(flat, [batch, *[axis.count for axis in axes], channels])


def take(xp: BackendOps, flat: Any, indices: Any, fill: Any) -> Any:
    """Gather from (N, positions, C) at (N, window, C) ``indices``; ``NO_INDEX`` gives ``fill``."""
    return xp.take_along_axis(xp.prepend(flat, fill), indices + 1)


def _gather_taps(xp: BackendOps, flat: Any, table: Any, fill: Any) -> Any:
    """Gather from ``flat`` at a ``table`` that all channels share, giving (N, window, tap, C)."""
    return xp.take(xp.prepend(flat, fill), table + 1)


def _build_index_table(xp: BackendOps, axes: Sequence[Any], border: str = "zeros") -> Any:
    """The flat src index of each (window, tap), or ``NO_INDEX``."""
    table = _build_axis_table(xp, axes[0], border)
    for axis in axes[1:]:
        outer = table[:, None, :, None]
        inner = _build_axis_table(xp, axis, border)[None, :, None, :]
        is_valid = (outer != NO_INDEX) & (inner != NO_INDEX)
        joined = xp.where(is_valid, outer * xp.long(axis.size) + inner, NO_INDEX)
        sizes = xp.shape(joined)
        table = xp.reshape(joined, [sizes[0] * sizes[1], sizes[2] * sizes[3]])
    return table


def _build_axis_table(xp: BackendOps, axis: Any, border: str) -> Any:
    size, windows = xp.long(axis.size), xp.arange(axis.count)[:, None]
    if isinstance(axis, Axis):
        positions = windows * axis.stride + xp.arange(axis.window) * axis.dilation
        return shapes.get_border_indices(positions - xp.long(axis.before), size, border, xp.where)
    start, stop = Bins(size, xp.long(axis.count)).get_span(windows, windows + 1)
    is_empty = isinstance(axis.count, int) and axis.count == 0
    indices = start + xp.arange(1 if is_empty else axis.size // axis.count + 2)
    return xp.where(indices < stop, indices, NO_INDEX)


def _split_into_passes(axes: Sequence[Any]) -> list[list[Any]]:
    """One pooling pass per axis, the last axis first, so that ties resolve in row-major order."""
    unpooled = [shapes.make_unit_axis(axis.size) for axis in axes]
    pooled = [shapes.make_unit_axis(axis.count) for axis in axes]
    return [[*unpooled[:i], axes[i], *pooled[i + 1 :]] for i in reversed(range(len(axes)))]


def _apply_border(xp: BackendOps, flat: Any, params: Any, zero: Any) -> tuple[Any, Sequence[Any]]:
    """Pad (N, positions, C) if ``params.border`` is set. Returns it and the axes to pool over."""
    if params.border is None:
        return flat, params.axes
    table = _build_index_table(
        xp, [halos.make_pad_axis(axis) for axis in params.axes], params.border
    )
    return _gather_taps(xp, flat, table[:, 0], zero), [
        halos.make_prepadded_axis(axis) for axis in params.axes
    ]


def _make_indices(xp: BackendOps, flat: Any) -> Any:
    """The position index of each element of (N, positions, C)."""
    shape = xp.shape(flat)
    return xp.broadcast(xp.arange(shape[1])[:, None], shape)


def _reduce_taps(xp: BackendOps, taps: Any, is_valid: Any, kind: str, lowest: Any) -> Any:
    """The value that each window selects. Taps outside ``is_valid`` hold the reduction identity."""
    if kind == "median":
        # The median's index is half the count, rounded down. LiteRT cannot divide int64.
        remainder = (
            xp.sum(xp.long(is_valid))[:, :, None] - 2 * xp.arange(xp.shape(taps)[2])[:, None]
        )
        is_median = (remainder == 0) | (remainder == 1)
        taps = xp.where(is_median, xp.sort_descending(taps), lowest)
    elif kind == "mode":
        pairs = (
            (taps[:, :, None] == taps[:, :, :, None])
            & is_valid[:, :, None]
            & is_valid[:, :, :, None]
        )
        frequencies = xp.sum(xp.long(pairs))
        taps = xp.where(
            frequencies == xp.max(frequencies)[:, :, None], taps, xp.max(taps)[:, :, None]
        )
    return xp.min(taps) if kind in ("min", "mode") else xp.max(taps)


def _find_selected_indices(
    xp: BackendOps, taps: Any, indices: Any, selected: Any, is_float: bool
) -> Any:
    """The index of each window's last NaN, else of its first tap equal to ``selected``, if any."""
    is_match = (taps == selected[:, :, None]) & (indices != NO_INDEX)
    first = xp.min(xp.where(is_match, indices, xp.max(indices)[:, :, None]))
    if not is_float:
        return first
    last_nan = xp.max(xp.where(taps != taps, indices, NO_INDEX))
    return xp.where(last_nan != NO_INDEX, last_nan, first)
