"""Structured data and filters, whose rounding errors are correlated."""

import numpy as np

from fuzz.generators import choose


def draw_pattern(rng, sizes):
    """A checkerboard, grating, sinusoid, ramp or constant of spatial shape ``sizes``."""
    coordinates = np.indices(sizes)
    kind = choose(rng, ["checkerboard", "grating", "tone", "ramp", "plateau"])
    if kind == "checkerboard":
        return (-1.0) ** (coordinates // choose(rng, [1, 1, 2, 3])).sum(axis=0)
    if kind == "grating":
        return (-1.0) ** (coordinates[rng.integers(len(sizes))] // choose(rng, [1, 2]))
    if kind == "tone":
        periods = [choose(rng, [2, 3, 4, 5, 8, np.inf, rng.uniform(2, 9)]) for _ in sizes]
        return np.cos(
            sum(2 * np.pi * c / p for c, p in zip(coordinates, periods, strict=True)) + rng.random()
        )
    if kind == "ramp":
        return np.tensordot(rng.standard_normal(len(sizes)), coordinates, 1) + rng.standard_normal()
    return np.full(sizes, rng.standard_normal())


def draw_structured_data(rng, shape):
    """One pattern in every channel, with equal or random amplitudes."""
    amplitudes = choose(rng, [np.ones, rng.random, rng.standard_normal])(shape[:2])
    return np.multiply.outer(amplitudes, draw_pattern(rng, shape[2:])) * choose(
        rng, [1, 0.1, 1 / 3]
    )


def draw_shared_filter(rng, shape):
    """One mixed-sign window for every channel pair, so that rounding errors are correlated."""
    window = rng.standard_normal(shape[2:])
    if rng.random() < 0.5:  # a difference of Gaussians
        squares = sum((c - c.mean()) ** 2 for c in np.indices(shape[2:]))
        window = np.exp(-squares / rng.uniform(1, 4)) + 0.01 * window
    window = window - choose(rng, [1, 1, 0.9]) * window.mean()
    out_gains, in_gains = (choose(rng, [np.ones, rng.random])(count) for count in shape[:2])
    weight = np.multiply.outer(np.outer(out_gains, in_gains), window)
    if rng.random() < 0.5:  # alternate between two windows
        is_alternate = np.indices(shape[:2]).sum(axis=0) % choose(rng, [2, 3, 7]) == 0
        weight[is_alternate] = (
            np.flip(weight[is_alternate], -1) * -0.7 + 0.05 * weight[is_alternate].std() * window**2
        )
    return weight


def draw_structured_filter(rng, shape, kind=None):
    """Weights of one sign, or with whole taps or channel pairs masked out."""
    weight, (out_index, in_index) = rng.standard_normal(shape), np.indices(shape[:2])
    kind = kind or choose(rng, FILTER_KINDS)
    if kind == "box":
        weight[...] = 1 / np.prod(shape[1:])
    elif kind == "negative":
        weight = -np.abs(weight)
    elif kind == "diagonal box":
        weight[...] = 1 / np.prod(shape[2:])
        weight[out_index % shape[1] != in_index] = 0
    elif kind == "blocks":
        weight[2 * out_index // shape[0] != 2 * in_index // shape[1]] = 0
    elif kind == "one pair":
        weight[-1, -1] = 0
    elif kind == "raster mask":
        weight.reshape(*shape[:2], -1)[..., np.prod(shape[2:]) // 2 + 1 :] = 0
    elif kind == "one filter's tap":
        weight[(-1, slice(None), *[0] * (len(shape) - 2))] = 0
    return weight


FILTER_KINDS = [
    "box",
    "negative",
    "diagonal box",
    "blocks",
    "one pair",
    "raster mask",
    "one filter's tap",
]
