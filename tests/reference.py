"""NumPy reference for each primitive, one tap at a time. Arrays are (N, C, *spatial)."""

import numpy as np

from voxwin.shapes import Bins


def _compute_axis_indices(axis, border):
    """The src index that each (tap, window) reads along ``axis``, or -1 for padding."""
    if isinstance(axis, Bins):
        start, stop = (
            np.array([axis.get_span(i, i + 1) for i in range(axis.count)]).reshape(-1, 2).T
        )
        indices = start + np.arange(max(stop - start, default=1))[:, None]
        return np.where(indices < stop, indices, -1)
    padded_indices = np.add.outer(
        np.arange(axis.window) * axis.dilation, np.arange(axis.count) * axis.stride
    )
    pad = (axis.before, max(0, padded_indices.max(initial=0) + 1 - axis.before - axis.size))
    if border == "zeros":
        return np.pad(np.arange(axis.size), pad, constant_values=-1)[padded_indices]
    return np.pad(np.arange(axis.size), pad, mode=border)[padded_indices]


def compute_src_indices(axes, border="zeros"):
    """The flat spatial index that each (*tap, *window) reads, or -1 for padding."""
    rank = len(axes)
    flat, is_valid = 0, True
    for i, axis in enumerate(axes):
        source = _compute_axis_indices(axis, border)
        shape = [1] * (2 * rank)
        shape[i], shape[rank + i] = source.shape
        flat = flat * axis.size + source.reshape(shape)
        is_valid = is_valid & (source.reshape(shape) >= 0)
    return np.where(is_valid, flat, -1)


def _flatten_spatial(x):
    return x.reshape(*x.shape[:2], int(np.prod(x.shape[2:])))


def _compute_tap_indices(axes, border="zeros"):
    index = compute_src_indices(axes, border)
    return index.reshape(int(np.prod(index.shape[: len(axes)])), *index.shape[len(axes) :])


def _read_padded(x, index):
    return np.concatenate([_flatten_spatial(x), np.zeros((*x.shape[:2], 1), x.dtype)], axis=2)[
        :, :, index
    ]


def gather(x, indices):
    padded = np.concatenate([_flatten_spatial(x), np.zeros((*x.shape[:2], 1), x.dtype)], axis=2)
    return np.take_along_axis(padded, _flatten_spatial(indices), 2).reshape(indices.shape)


def scatter(values, indices, sizes):
    batch, channels = values.shape[:2]
    out = np.zeros((batch, channels, int(np.prod(sizes)) + 1), values.dtype)
    n, c = np.ogrid[:batch, :channels]
    index = _flatten_spatial(np.broadcast_to(indices, values.shape))
    np.add.at(out, (n[..., None], c[..., None], index), _flatten_spatial(values))
    return out[..., :-1].reshape(batch, channels, *sizes)


def drop_overwritten_indices(indices):
    result = _flatten_spatial(indices).copy()
    for row in result.reshape(-1, result.shape[2]):
        last = row.size - 1 - np.unique(row[::-1], return_index=True)[1]
        row[np.setdiff1d(np.arange(row.size), last)] = -1
    return result.reshape(indices.shape)


def unfold(x, axes, border="zeros"):
    """Patches as (N, C, *window, *dst_sizes)."""
    return _read_padded(x, compute_src_indices(axes, border))


def fold(patches, axes, border="zeros"):
    return scatter(patches, compute_src_indices(axes, border), [axis.size for axis in axes])


def select(x, axes, kind, border=None, skip_nan=False, missing=None):
    """The values and indices of "max", "min", "median" or "mode" pooling."""
    values, is_valid, index = _gather_taps(x, axes, border, skip_nan, missing)
    if x.dtype.kind == "f":
        low, high = x.dtype.type(-np.inf), x.dtype.type(np.inf)
    elif x.dtype.kind == "b":
        low, high = np.False_, np.True_
    else:
        low, high = x.dtype.type(np.iinfo(x.dtype).min), x.dtype.type(np.iinfo(x.dtype).max)
    count, ordered = is_valid.sum(axis=2, keepdims=True), np.where(is_valid, values, high)
    if kind == "max":
        selected = np.where(is_valid, values, low).max(axis=2, keepdims=True)
    elif kind == "mode":
        ordered, position = np.sort(ordered, axis=2), np.indices(is_valid.shape, sparse=True)[2]
        run_starts = np.where((ordered != np.roll(ordered, 1, 2)), position, 0)
        run_lengths = (position - np.maximum.accumulate(run_starts, axis=2)) * (position < count)
        selected = np.where(
            count, np.take_along_axis(ordered, run_lengths.argmax(2, keepdims=True), 2), low
        )
    else:
        rank = np.maximum(count - 1, 0) // 2 * (kind == "median")
        selected = np.take_along_axis(np.sort(ordered, axis=2), rank, 2)
    first = ((values == selected) & is_valid).argmax(axis=2)
    nans = (values != values) & is_valid
    last_nan = len(index) - 1 - nans[:, :, ::-1].argmax(axis=2)
    tap = np.where(nans.any(axis=2), last_nan, first)[:, :, None]
    selected_index = np.take_along_axis(np.where(is_valid, index, -1), tap, 2)[:, :, 0]
    if skip_nan and x.dtype.kind == "f":
        selected = np.where(count, selected, np.nan)
    return np.where(
        selected_index >= 0, gather(x, selected_index), selected[:, :, 0]
    ), selected_index


def _gather_taps(x, axes, border, skip_nan, missing):
    """For each (N, C, tap, *window): its value, whether it is valid, and its src index or -1."""
    index = _compute_tap_indices(axes, border or "zeros")
    is_valid = index >= 0
    if border:
        is_valid = (
            _compute_tap_indices(
                [a._replace(size=a.before + a.size + a.after, before=0) for a in axes]
            )
            >= 0
        )
    is_masked = (x != x) & skip_nan | (False if missing is None else missing)
    return _read_padded(x, index), is_valid & ~_read_padded(is_masked, index), index


def average_valid(x, axes, border=None, skip_nan=False, missing=None):
    """The mean of each window's valid elements, and a function from ``dy`` to its gradient."""
    values, is_valid, index = _gather_taps(x.astype(np.float64), axes, border, skip_nan, missing)
    with np.errstate(invalid="ignore"):
        mean = np.where(is_valid, values, 0).sum(axis=2) / is_valid.sum(axis=2)
    weights = is_valid / np.maximum(is_valid.sum(axis=2, keepdims=True), 1)
    return mean, lambda dy: scatter(dy[:, :, None] * weights, index, x.shape[2:])


def _pad_input(x, axes, border):
    """The padded array, and equivalent unpadded axes over it."""
    pads = [(0, 0), (0, 0), *[(axis.before, axis.after) for axis in axes]]
    padded = np.pad(x, pads, mode="constant" if border == "zeros" else border)
    sizes = zip(axes, padded.shape[2:], strict=True)
    return padded, [axis._replace(size=size, before=0, after=0) for axis, size in sizes]


def pool_with_border(x, axes, kind, border):
    """The "max", "min" or "mean" of windows, including the padding that ``border`` defines."""
    x, axes = _pad_input(x, axes, border)
    return average(x, axes) if kind == "mean" else select(x, axes, kind)[0]


def _compute_divisors(axes, count_include_pad, divisor):
    if divisor is not None:
        return divisor
    if count_include_pad:
        axes = [
            a if isinstance(a, Bins) else a._replace(size=a.before + a.size + a.after, before=0)
            for a in axes
        ]
    return np.maximum((_compute_tap_indices(axes) >= 0).sum(axis=0), 1)


def average(x, axes, count_include_pad=False, divisor=None):
    total = _read_padded(x.astype(np.float64), _compute_tap_indices(axes)).sum(axis=2)
    return total / _compute_divisors(axes, count_include_pad, divisor)


def spread(dy, axes, count_include_pad=False, divisor=None):
    index = _compute_tap_indices(axes)
    contributions = dy.astype(np.float64) / _compute_divisors(axes, count_include_pad, divisor)
    contributions = np.broadcast_to(contributions[:, :, None], (*dy.shape[:2], *index.shape))
    return scatter(contributions, index, [axis.size for axis in axes])


def rank_filter(x, footprint, rank, origin, borders, fill):
    """``x`` has no batch or channel axis."""
    for i, (k, shift, border) in enumerate(zip(footprint.shape, origin, borders, strict=True)):
        pads = [(0, 0)] * x.ndim
        pads[i] = k // 2 + shift, (k - 1) // 2 - shift
        mode = (
            {"constant_values": np.array(fill, x.dtype)} if border == "zeros" else {"mode": border}
        )
        x = np.pad(x, pads, **mode)
    taps = np.sort(np.lib.stride_tricks.sliding_window_view(x, footprint.shape)[..., footprint])
    return np.where(taps[..., -1] != taps[..., -1], taps[..., -1], taps[..., rank])


def _split_groups(x, groups):
    return _flatten_spatial(x.astype(np.float64)).reshape(
        len(x), groups, x.shape[1] // groups, int(np.prod(x.shape[2:]))
    )


def _split_weight_taps(weight, groups):
    """The weight as (tap, group, out, in)."""
    flat = _flatten_spatial(weight.astype(np.float64))
    return np.moveaxis(flat.reshape(groups, len(flat) // groups, *flat.shape[1:]), -1, 0)


def _add_bias(y, bias):
    return y if bias is None else y + np.reshape(bias, (-1,) + (1,) * (y.ndim - 2))


@np.errstate(invalid="ignore")
def conv(x, weight, bias, axes, groups=1, border="zeros"):
    taps = zip(_split_weight_taps(weight, groups), _compute_tap_indices(axes, border), strict=True)
    y = sum(w @ _split_groups(_read_padded(x, index), groups) for w, index in taps)
    return _add_bias(y.reshape(len(x), len(weight), *[axis.count for axis in axes]), bias)


@np.errstate(invalid="ignore")
def conv_input(dy, weight, bias, axes, groups=1, border="zeros"):
    shape = (len(dy), weight.shape[1] * groups, *dy.shape[2:])
    sizes, grouped = [axis.size for axis in axes], _split_groups(dy, groups)
    taps = zip(_split_weight_taps(weight, groups), _compute_tap_indices(axes, border), strict=True)
    dx = sum(scatter((w.mT @ grouped).reshape(shape), index, sizes) for w, index in taps)
    return _add_bias(dx, bias)


@np.errstate(invalid="ignore")
def conv_weight(x, dy, axes, groups=1, border="zeros"):
    grouped = _split_groups(dy, groups)
    taps = [
        (grouped @ _split_groups(_read_padded(x, i), groups).mT).sum(axis=0)
        for i in _compute_tap_indices(axes, border)
    ]
    shape = (dy.shape[1], x.shape[1] // groups, *[axis.window for axis in axes])
    return np.stack(taps, axis=-1).reshape(shape)
