"""Random values, layouts and windows. Sizes cluster around the widths of vectors and tiles."""

import math

import numpy as np

from voxwin import shapes

WIDTHS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 40, 63, 64, 65, 80, 129]
INTEGERS = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]
FLOATS = ["f4", "f4", "f8"]


def choose(rng, options):
    return options[rng.integers(len(options))]


def draw_values(rng, shape, dtype):
    """Some arrays have few distinct values, so that ties and extremes are common."""
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        if rng.random() < 0.5:
            return rng.choice(np.array([info.min, 0, 1, info.max], dtype), shape)
        return rng.integers(info.min, info.max, shape, dtype, endpoint=True)
    if dtype.kind == "b":
        return rng.random(shape) < rng.random()
    values = rng.standard_normal(shape)
    return (values + 1j * values[..., ::-1] if dtype.kind == "c" else values).astype(dtype)


def insert_specials(rng, values):
    if values.dtype.kind == "f" and rng.random() < 0.5:
        specials = rng.choice([np.nan, np.inf, -np.inf, -np.inf, 0.0, -0.0], values.shape)
        is_special = rng.random(values.shape) < choose(rng, [0.01, 0.1, 0.9])
        return np.where(is_special, specials, values.round()).astype(values.dtype)
    return values


def randomize_storage(rng, values, channels_last):
    """A read-only copy of ``values``: usually dense, otherwise in an irregular memory layout."""
    kind = choose(rng, ["dense"] * 8 + ["fortran", "flipped", "strided", "unaligned"])
    order = shapes.join_shape(0, 1, range(2, values.ndim), channels_last)
    storage = values.transpose(order).copy(order="F" if kind == "fortran" else "C")
    if kind == "flipped":
        storage = np.flip(np.flip(storage).copy())
    elif kind == "strided":
        storage = np.repeat(storage, 2, axis=-1)[..., ::2]
    elif kind == "unaligned":
        storage = np.frombuffer(b"\0" + storage.tobytes(), storage.dtype, offset=1).reshape(
            storage.shape
        )
    return randomize_unit_strides(rng, storage, writeable=False).transpose(np.argsort(order))


def randomize_unit_strides(rng, array, writeable=True):
    """An axis of size 1 may have any stride, and in PyTorch's tensors it often does."""
    sizes = zip(array.shape, array.strides, strict=True)
    strides = [stride if size > 1 else choose(rng, [stride, 0, 8, 4096]) for size, stride in sizes]
    return np.lib.stride_tricks.as_strided(array, strides=strides, writeable=writeable)


def draw_axes(rng, max_taps, rounding="floor", is_typical=False):
    """Axes with at most ``max_taps`` taps, summed over all windows."""
    while True:
        rank = rng.integers(1, 4)
        sizes = [choose(rng, WIDTHS if i == rank - 1 else WIDTHS[:14]) for i in range(rank)]
        if rank == 1:
            sizes[0] *= choose(rng, [1, 5])
        windows = [1, 3, 3, 3, 3, 2, 4, 5, 7] + ([] if is_typical else [1, 2, 11, 13, 21, 37])
        window = [choose(rng, windows if is_typical else [*windows, size]) for size in sizes]
        stride = [
            choose(rng, [1, 1, 2, 3][: (k + 1) // 2 + 1])
            if is_typical
            else choose(rng, [1, 1, 1, 2, 2, 3, 5, k])
            for k in window
        ]
        dilation = [choose(rng, [1, 1, 1, 1, 2, 3]) for _ in sizes]
        padding = choose(rng, [0, "same", "half", "full", rng.integers(0, 6, (rank, 2)).tolist()])
        if not is_typical and rng.random() < 0.05:
            window, dilation, padding = sizes, 1, 0
        axes = shapes.resolve_axes(
            sizes, window, stride, padding, dilation, rounding, allow_empty=True
        )
        tap_count = math.prod(max(axis.count * axis.window, axis.size) for axis in axes)
        if all(axis.count for axis in axes) and tap_count <= max_taps:
            return axes


def draw_layouts(rng):
    channels_last = rng.random() < 0.5
    return channels_last, channels_last ^ (rng.random() < 0.15)


def assert_close(actual, expected, min_scale=0):
    """Finite values match within the accuracy rule's tolerance, and non-finite ones exactly."""
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=min_scale)
    tolerance = 1e-5 if actual.dtype == np.float32 else 1e-12
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
