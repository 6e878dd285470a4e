"""Orders a filter's taps in groups of mirror images, which the kernel adds as balanced trees.

A flip of some axes that leaves the weights unchanged, or negates them all, maps each group onto
itself. A group is listed so that the flip XORs the indices within it, which only swaps operands.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from voxwin.runtime.isa import kernels
from voxwin.runtime.memory import Array
from voxwin.shapes import Shape

_EPSILON = np.finfo(np.float64).eps
# Normalized weights miss their total by a few roundings of the sum of their magnitudes.
TOTAL_TOLERANCE = 4 * _EPSILON
# Window functions are often symmetric only to this relative error.
SYMMETRY_TOLERANCE = 1e-13
# Weights are a derivative if their total is below this fraction of their magnitudes' sum.
MAX_DERIVATIVE_GAIN = 1 / 16


class TapGroups(NamedTuple):
    """The nonzero taps, from the smallest groups to the largest. Plan caches hash it."""

    index_bytes: bytes
    weight_bytes: bytes
    total: float
    form: int  # a ``SumForm``
    pivot: range  # the group with the largest weight
    level_stops: tuple[int, ...]  # where the groups of 1, 2, 4, ... taps end

    @property
    def indices(self) -> Array:
        """Indices into the flattened weights."""
        return np.frombuffer(self.index_bytes, np.intp)

    @property
    def weights(self) -> Array:
        return np.frombuffer(self.weight_bytes, np.float64)

    @property
    def is_derivative(self) -> bool:
        return bool(self.form != kernels.SumForm.PLAIN_SUM)


def sum_weights(weights: Array) -> float:
    """The sum of float64 ``weights``, snapped to an integer within rounding error, if any."""
    with np.errstate(over="ignore", invalid="ignore"):
        magnitude = float(np.abs(weights).sum())
        if not math.isfinite(magnitude):
            return float(weights.sum())
    total = math.fsum(weights.ravel().tolist())
    is_integer = abs(total - round(total)) <= TOTAL_TOLERANCE * magnitude
    return float(round(total)) if is_integer else total


def group_taps(weights: Array) -> TapGroups:
    """``weights`` is float64, of any rank, and has a nonzero element."""
    return _group_taps(weights.tobytes(), weights.shape)


@functools.lru_cache(maxsize=64)
@np.errstate(over="ignore", invalid="ignore")
def _group_taps(weight_bytes: bytes, shape: Shape) -> TapGroups:
    flat = np.frombuffer(weight_bytes)
    # Zeros at the ends, which pad a row to whole vectors, must not hide a symmetry.
    bounds = tuple([slice(each.min(), each.max() + 1) for each in flat.reshape(shape).nonzero()])
    indices = np.arange(flat.size).reshape(shape)[bounds].squeeze()
    weights = flat[indices]
    flips, is_antisymmetric = _find_symmetries(weights)
    levels = _split_by_group_size(indices, weights != 0, flips)
    order = np.concatenate([groups.ravel() for groups in levels])
    level_stops = tuple(itertools.accumulate([groups.size for groups in levels]))

    largest = int(np.abs(flat[order]).argmax())
    level = int(np.searchsorted(level_stops, largest, "right"))
    pivot_start = largest - (largest - level_stops[level]) % 2**level
    total = 0.0 if is_antisymmetric else sum_weights(flat)
    form = kernels.SumForm.PLAIN_SUM
    if is_antisymmetric:
        form = kernels.SumForm.ANTISYMMETRIC_SUM
    elif abs(total) < MAX_DERIVATIVE_GAIN * np.abs(flat).sum() < math.inf:
        form = kernels.SumForm.CENTERED_SUM
    pivot = range(pivot_start, pivot_start + 2**level)
    return TapGroups(order.tobytes(), flat[order].tobytes(), total, int(form), pivot, level_stops)


def _find_symmetries(weights: Array) -> tuple[list[tuple[int, ...]], bool]:
    """Independent flips, as tuples of axes, and whether the first negates the weights.

    No other flip in the list does.
    """
    if not np.isfinite(weights).all():
        return [], False
    tolerance = SYMMETRY_TOLERANCE * np.abs(weights)
    even: list[set[int]] = []
    odd: list[set[int]] = []
    generated = {frozenset[int]()}
    for count in range(1, weights.ndim + 1):
        for axes in map(set, itertools.combinations(range(weights.ndim), count)):
            if axes in generated or len(even) + len(odd) == kernels.TAP_GROUP_LEVELS - 1:
                continue
            flipped = np.flip(weights, tuple(axes))
            if (np.abs(flipped - weights) <= tolerance).all():
                even.append(axes)
            elif (np.abs(flipped + weights) <= tolerance).all():
                odd.append(axes)
            else:
                continue
            generated |= {each ^ axes for each in generated}
    flips = [*odd[:1], *even, *[axes ^ odd[0] for axes in odd[1:]]]
    return [tuple(axes) for axes in flips], bool(odd)


def _split_by_group_size(
    indices: Array, is_covered: Array, flips: list[tuple[int, ...]]
) -> list[Array]:
    """For each level, an array with a row of ``2**level`` indices for each group."""
    images = [indices]
    for axes in flips:
        images += [np.flip(image, axes) for image in images]
    orbits = np.stack([image[is_covered] for image in images], axis=-1).reshape(-1, len(images))
    orbits = orbits[orbits[:, 0] == orbits.min(axis=1)]
    # A tap on a mirror plane is its own image. Its first occurrences keep the XOR structure.
    ascending = orbits.argsort(axis=1, stable=True)
    is_new = np.diff(np.take_along_axis(orbits, ascending, 1), axis=1, prepend=-1) != 0
    is_first = np.empty_like(is_new)
    np.put_along_axis(is_first, ascending, is_new, 1)
    sizes = is_first.sum(axis=1)
    return [
        orbits[sizes == 2**level][is_first[sizes == 2**level]].reshape(-1, 2**level)
        for level in range(int(sizes.max()).bit_length())
    ]
