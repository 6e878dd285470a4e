"""Patch positions in the input, and the positions of their results in an output."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from voxwin import shapes
from voxwin.runtime.memory import Array
from voxwin.shapes import PerAxis, Shape

type Crop = int | Sequence[int | tuple[int, int]]


class PatchLayout(NamedTuple):
    """Patches in row-major order. A patch index is (sample, index into ``starts`` per axis)."""

    sample_count: int
    window: Shape  # the extent that one result covers
    starts: tuple[Array, ...]  # per axis: the window starts, followed by the axis size

    @property
    def sizes(self) -> Shape:
        return tuple([int(starts[-1]) for starts in self.starts])

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self._get_grid_shape())

    def get_indices(self, first: int, max_count: int) -> Array:
        """The indices of up to ``max_count`` patches, one per row, from flat index ``first``."""
        flat_indices = np.arange(first, min(first + max_count, self.count))
        return np.stack(
            np.unravel_index(flat_indices, np.maximum(self._get_grid_shape(), 1)), axis=1
        )

    def get_corners(self, indices: Array) -> list[list[int]]:
        """The sample and the start coordinates of each patch."""
        coordinates = [starts[i] for starts, i in zip(self.starts, indices.T[1:], strict=True)]
        return np.stack([indices[:, 0], *coordinates], axis=1).tolist()

    def rescale(self, scales: Sequence[Fraction]) -> PatchLayout:
        """The same patches at another resolution. Output sizes are rounded up."""
        window = tuple([int(k * scale) for k, scale in zip(self.window, scales, strict=True)])
        starts = [
            -(-axis_starts * scale.numerator // scale.denominator)
            for axis_starts, scale in zip(self.starts, scales, strict=True)
        ]
        return PatchLayout(self.sample_count, window, tuple(starts))

    def _get_grid_shape(self) -> list[int]:
        return [self.sample_count, *[len(starts) - 1 for starts in self.starts]]


class PatchSpec:
    """The validated ``window``, ``stride`` and ``crop`` arguments."""

    def __init__(
        self, sizes: Shape, window: PerAxis, stride: PerAxis | None, crop: Crop | None
    ) -> None:
        self.sizes, self.is_crop_known = sizes, crop is not None
        self.shape = shapes.check_per_axis("window", window, len(sizes))
        self.strides = (
            None if stride is None else shapes.check_per_axis("stride", stride, len(sizes))
        )
        self.crops = _normalize_crop(0 if crop is None else crop, len(sizes))
        self.cropped_shape = tuple(
            [k - sum(ends) for k, ends in zip(self.shape, self.crops, strict=True)]
        )
        if min(self.cropped_shape) < 1:
            raise ValueError(f"crop {crop} leaves nothing of the window {self.shape}")

    def make_layout(
        self, sample_count: int, scales: Sequence[Sequence[Fraction]] = ()
    ) -> PatchLayout:
        """Align the windows so that they start at integer positions under each of ``scales``."""
        starts = []
        for axis, (size, cropped_size) in enumerate(
            zip(self.sizes, self.cropped_shape, strict=True)
        ):
            alignment = math.lcm(*[factors[axis].denominator for factors in scales])
            stride = (
                self.strides[axis]
                if self.strides
                else max(cropped_size // alignment // 2, 1) * alignment
            )
            if stride > cropped_size:
                raise ValueError(
                    f"stride {stride} on axis {axis} leaves gaps between results that cover "
                    f"{cropped_size}"
                )
            last = -(-max(size - cropped_size, 0) // alignment) * alignment
            if stride % alignment and stride < last:
                raise ValueError(
                    f"stride {stride} on axis {axis} must be a multiple of {alignment}, so that "
                    "fn's scaled results start at integer positions"
                )
            ends = [last, size] if size else [0]
            starts.append(np.concatenate([np.arange(0, last, stride), ends], dtype=np.intp))
        return PatchLayout(sample_count, self.cropped_shape, tuple(starts))

    def infer_scales(self, name: str, shape: Shape) -> tuple[Fraction, ...]:
        """The scale factors of a result with spatial ``shape``. Raises if they are ambiguous."""
        scales = tuple(map(Fraction, shape, self.cropped_shape, strict=True))
        if not all(scales):
            raise ValueError(f"{name} is empty: its spatial size is {shape}")
        if not self.is_crop_known and any(scale.denominator > 1 for scale in scales):
            deltas = [length - size for length, size in zip(self.shape, shape, strict=True)]
            ends = tuple([(n // 2, n - n // 2) if n % 2 else n // 2 for n in deltas])
            example = f", such as crop={ends}" if min(deltas) >= 0 else ""
            raise ValueError(
                f"{name} has size {shape} for a window of {self.shape}, and may be scaled or "
                f"cropped. Pass crop=0 if it is only scaled, or else the positions that fn "
                f"removes at each end of an axis{example}"
            )
        for scale, ends in zip(scales, self.crops, strict=True):
            # Such a ratio is much more likely a wrong crop than a network's scale factor.
            if any(ends) and 1 not in (scale.numerator, scale.denominator):
                raise ValueError(
                    f"{name} has size {shape}, but crop leaves {self.cropped_shape} of the "
                    "window. A cropped result must have that size, multiplied or divided by an "
                    "integer"
                )
        return scales


def _normalize_crop(crop: Any, rank: int) -> list[tuple[int, int]]:
    entries = list(crop) if np.iterable(crop) else [crop] * rank
    if len(entries) != rank:
        raise ValueError(f"crop has {len(entries)} entries for {rank} spatial axes: {crop}")
    crops = []
    for axis, entry in enumerate(entries):
        name, pair = f"crop on axis {axis}", tuple(entry) if np.iterable(entry) else (entry, entry)
        if len(pair) != 2:
            raise ValueError(f"{name} must be an int or a (before, after) pair, got {pair!r}")
        crops.append(
            (shapes.check_integer(name, pair[0], 0), shapes.check_integer(name, pair[1], 0))
        )
    return crops
