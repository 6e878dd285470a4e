"""Per-position weights that suppress seams between overlapping patches."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from voxwin import dtypes, shapes
from voxwin.arguments import as_array
from voxwin.runtime.memory import Array

# A volume's corner is in only one patch, so its weight must not underflow to zero.
_MIN_WEIGHT = 1e-12


def gaussian_weights(window: int | Sequence[int], sigma: float = 0.125) -> Array:
    """A Gaussian of shape ``window`` with maximum 1. ``sigma`` is a fraction of each axis."""
    if not sigma > 0:
        raise ValueError(f"sigma must be positive, got {sigma}")
    exponents = [0.5 * ((centers - 0.5) / sigma) ** 2 for centers in _compute_centers(window)]
    return _compute_outer_product(np.exp(exponent.min() - exponent) for exponent in exponents)


def hann_weights(window: int | Sequence[int]) -> Array:
    """A raised cosine of shape ``window``, sampled at element centers so that no edge is zero."""
    return _compute_outer_product(
        np.sin(np.pi * centers) ** 2 for centers in _compute_centers(window)
    )


_WEIGHT_FUNCTIONS = {"gaussian": gaussian_weights, "hann": hann_weights}


def resolve_weights(weights: ArrayLike | str, window: tuple[int, ...]) -> Array:
    """Convert a name or an array to checked float64 weights of shape ``window``, with maximum 1."""
    if isinstance(weights, str):
        weights = _WEIGHT_FUNCTIONS[
            shapes.check_choice("weights", weights, tuple(_WEIGHT_FUNCTIONS))
        ](window)
    weights = as_array("weights", weights)
    dtypes.get_float_dtypes("weights", weights.dtype)
    if weights.shape != window:
        raise ValueError(f"weights must have the window's shape {window}, got {weights.shape}")
    weights = weights.astype(np.float64)
    low, high = weights.min(), weights.max()
    if not (low >= 0 and 0 < high < np.inf):
        raise ValueError(
            f"weights must be finite, not negative and not all zero, got min {low}, max {high}"
        )
    return weights / high


def _compute_centers(window: int | Sequence[int]) -> list[Array]:
    sizes = shapes.check_per_axis("window", window, np.size(window))
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"window must have 1 to 3 axes, got {sizes}")
    return [(np.arange(size) + 0.5) / size for size in sizes]


def _compute_outer_product(profiles: Iterable[Array]) -> Array:
    weights = functools.reduce(np.multiply.outer, profiles)
    return np.maximum(weights, _MIN_WEIGHT).astype(np.float32)
