"""Winograd's matrices for one axis, and how much they amplify rounding error."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.polynomial import polynomial

from voxwin.plans.plan import cached
from voxwin.runtime.isa import kernels
from voxwin.runtime.memory import Array

MAX_POINTS: int = kernels.WINOGRAD["max_points"]
# Each p stands for +p and -p; 0 and infinity are always points. These are exact in binary, and
# close to the pairs with the least error.
PAIRS = {4: (1.0,), 6: (43 / 64, 1.5), 8: (0.5, 1.0, 2.0)}


class Transforms(NamedTuple):
    """F(outputs, window). The three matrices have a row for each point."""

    outputs: int
    window: int
    from_inputs: Array
    from_taps: Array
    from_outputs: Array

    def compute_tap_error(self) -> Array:
        """The error variance of each weight gradient tap, for x and dy of magnitude 1."""
        sizes = np.square(self.from_inputs).sum(axis=1) * np.square(self.from_outputs).sum(axis=1)
        return np.asarray(sizes @ np.square(self.from_taps))


@functools.cache
def build_transforms(outputs: int, window: int) -> Transforms:
    """The Toom-Cook construction. Input rows are monic, and the tap rows carry their scales."""
    if window == 1:
        return Transforms(1, 1, *np.ones((3, 1, 1)))
    size = outputs + window - 1
    points = [0.0, *[sign * p for p in PAIRS[size] for sign in (1, -1)]]
    inputs, taps, results = (
        np.zeros((size, size)),
        np.zeros((size, window)),
        np.zeros((size, outputs)),
    )
    for row, point in enumerate(points):
        inputs[row, :-1] = polynomial.polyfromroots([p for p in points if p != point])
        taps[row] = point ** np.arange(window) / polynomial.polyval(point, inputs[row])
        results[row] = point ** np.arange(outputs)
    inputs[-1] = polynomial.polyfromroots(points)
    taps[-1, -1] = results[-1, -1] = 1
    return Transforms(outputs, window, inputs, taps, results)


class Tile(NamedTuple):
    """The outputs of one transform along an axis. With a ``stride`` of 2 the tile is split."""

    outputs: int
    window: int
    stride: int = 1

    @property
    def points(self) -> int:
        """Also the number of input positions that the tile covers."""
        return (self.outputs - 1) * self.stride + self.window

    def build_transforms(self) -> Transforms:
        return build_transforms(self.outputs, -(-self.window // self.stride))

    def __str__(self) -> str:
        return f"F({self.outputs},{self.window})" + " split" * (self.stride > 1)


@functools.cache
def compute_output_error(tile: Tile) -> Array:
    """The (output, input) error variance from an input of magnitude 1, in units of roundoff."""
    _, _, from_inputs, from_taps, from_outputs = tile.build_transforms()
    taps = np.square(from_taps).sum(axis=1, keepdims=True)
    errors = np.zeros((tile.outputs, tile.points))
    errors[:, :: tile.stride] = np.square(from_outputs).T @ (taps * np.square(from_inputs))
    if tile.stride > 1:
        errors[:, 1::2] = np.eye(tile.outputs)
    return errors


@functools.cache
def compute_error_gain(tile: Tile) -> float:
    """The ratio of the worst output's error to that of a direct sum."""
    return float(np.sqrt(compute_output_error(tile).sum(axis=1).max() / tile.window))


@functools.cache
def list_tiles(window: int, stride: int) -> list[Tile]:
    if stride > 1 or window == 1:
        return [Tile(window, window, stride)]
    return [Tile(points - window + 1, window) for points in PAIRS if points > window]


@functools.cache
def build_axis_matrices(tiles: tuple[Tile, ...], itemsize: int) -> Array:
    """The kernels' matrices for each axis."""
    names = kernels.Matrix
    matrices = np.zeros((len(tiles), len(names), MAX_POINTS, MAX_POINTS), f"f{itemsize}")
    for axis, tile in zip(matrices, tiles, strict=True):
        t = tile.build_transforms()
        for name, matrix in (
            (names.INPUT_MATRIX, t.from_inputs),
            (names.TAP_MATRIX, t.from_taps),
            (names.OUTPUT_MATRIX, t.from_outputs),
            (names.ERROR_MATRIX, compute_output_error(tile)),
        ):
            axis[name, : matrix.shape[0], : matrix.shape[1]] = matrix
    return matrices


@cached
def compute_row_error_weights(tile: Tile, length: int, itemsize: int) -> Array:
    """For each offset along a row of ``length``, that input's weight in each output's error."""
    span = tile.outputs * tile.stride
    offsets = np.arange(length) % span
    padded = np.pad(compute_output_error(tile), ((0, 0), (span - 1, span)))
    weights = padded[offsets // tile.stride, offsets + np.arange(tile.points + span - 1)[:, None]]
    return np.ascontiguousarray(weights, f"f{itemsize}")
