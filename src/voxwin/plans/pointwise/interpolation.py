"""The source positions and weights of each resampled position."""

from typing import Any, NamedTuple

import numpy as np

from voxwin.runtime.isa import kernels
from voxwin.runtime.memory import Array
from voxwin.shapes import Bins


class Interpolation(NamedTuple):
    """The fields of ``ops.Resampling`` that determine the source positions."""

    mode: str
    align_corners: bool
    scales: tuple[float, ...]
    vectorized: bool


class Taps(NamedTuple):
    """A sparse matrix along one axis in COO form, sorted by destination position."""

    dst_indices: Array
    src_indices: Array
    weights: Array

    def transpose(self) -> Taps:
        order = np.argsort(self.src_indices, kind="stable")
        return Taps(self.src_indices[order], self.dst_indices[order], self.weights[order])

    def compute_kronecker_product(self, inner: Taps, dst_size: int, src_size: int) -> Taps:
        """Merge this axis with the next, ``inner``, of sizes ``dst_size`` and ``src_size``."""
        positions = np.add.outer(self.dst_indices * dst_size, inner.dst_indices).ravel()
        order = np.argsort(positions, kind="stable")
        sources = np.add.outer(self.src_indices * src_size, inner.src_indices).ravel()
        return Taps(
            positions[order], sources[order], np.outer(self.weights, inner.weights).ravel()[order]
        )


def build_tap_rule(
    axis: Bins,
    scale: float,
    interpolation: Interpolation,
    precision: np.dtype,
    transposed: bool = False,
) -> dict[str, Any]:
    """The kernels' ``TapRule``. ``scale`` is the requested scale factor, or 0."""
    is_linear, sampling = interpolation.mode == "linear", kernels.Sampling
    is_double = bool(precision == np.float64 and (is_linear or not interpolation.vectorized))
    float_type: Any = np.float64 if is_double else np.float32
    with np.errstate(all="ignore"):
        step = (
            float_type(1 / scale) if scale > 0 else float_type(axis.size) / float_type(axis.count)
        )
    if interpolation.mode == "nearest-exact":
        kind = sampling.NEAREST_IN_DOUBLE if interpolation.vectorized else sampling.NEAREST_CENTER
    elif axis.size == axis.count and (is_linear or interpolation.vectorized):
        kind, step = sampling.SAME_INDEX, 1
    elif not is_linear:
        is_doubled = interpolation.vectorized and axis.count == 2 * axis.size
        kind, step = (sampling.HALF_INDEX, 0.5) if is_doubled else (sampling.FROM_CORNER, step)
    elif interpolation.align_corners:
        kind = sampling.FROM_CORNER
        step = float_type(axis.size - 1) / float_type(axis.count - 1) if axis.count > 1 else 0
    else:
        kind = sampling.FROM_CENTER
    flags = {"is_double": is_double, "is_linear": is_linear, "transposed": transposed}
    itemsize = 8 if precision == np.float64 else 4
    return {**axis._asdict(), "sampling": kind, "step": float(step), "itemsize": itemsize, **flags}


def compute_resampling_taps(
    axis: Bins, scale: float, interpolation: Interpolation, compute_dtype: np.dtype
) -> Taps:
    """``scale`` is the requested scale factor, or 0."""
    rule = build_tap_rule(axis, scale, interpolation, compute_dtype)
    taps_per_output, positions = 1 + rule["is_linear"], np.arange(axis.count)
    taps = np.empty((axis.count * taps_per_output, 2), np.intp)
    if taps.size:
        kernels.list_resampling_taps(rule, 0, np.empty(axis.count + 1, np.intp), taps)
    weights = taps.view(f"f{rule['itemsize']}")[:, 8 // rule["itemsize"]]
    return Taps(positions.repeat(taps_per_output), taps[:, 0], weights)
