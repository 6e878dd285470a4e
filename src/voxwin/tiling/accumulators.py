"""Accumulates results into an output, batch by batch.

The positions from one window's start to the next one's form a tile. No later window overlaps it, so
it is divided by its total weight immediately, and that total is never stored for the whole volume.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from voxwin import primitives, shapes
from voxwin.arguments import is_tensor
from voxwin.runtime.memory import Array
from voxwin.shapes import Shape
from voxwin.tiling.layout import PatchLayout
from voxwin.tiling.library import Library

_ZERO_WEIGHT_MESSAGE = "weights is zero at positions that no other patch covers"

# A tile's length, and its offset within each window that overlaps it.
type _Overlap = tuple[int, tuple[int, ...]]


class OutputAxes(NamedTuple):
    """Which axes an output has besides the spatial ones."""

    has_samples: bool
    has_channels: bool
    channels_last: bool

    def join(self, sample: Any, channels: Any, spatial: Sequence[Any]) -> tuple[Any, ...]:
        """Assemble a shape or an index in this axis order."""
        if not self.has_channels:
            return tuple(spatial)
        return shapes.join_shape(sample, channels, spatial, self.channels_last)[
            not self.has_samples :
        ]

    def get_spatial_shape(self, shape: Shape) -> Shape:
        """The spatial part of the shape of one sample."""
        if self.has_channels:
            shape = shape[:-1] if self.channels_last else shape[1:]
        return tuple(shape)

    def to_channels_first(self, array: Any, is_batch: bool = False) -> Any:
        """A view as (N, C, *spatial), of an output or of a batch of results."""
        array = array if is_batch or self.has_samples else array[None]
        if not self.has_channels:
            return array[:, None]
        if not self.channels_last:
            return array
        return array.movedim(-1, 1) if is_tensor(array) else np.moveaxis(array, -1, 1)


def _make_weights(weights: Array | None, window: Shape, dtype: np.dtype) -> Array:
    if weights is None:
        return np.broadcast_to(np.ones(window[-1], dtype), window)
    return np.ascontiguousarray(weights, dtype)


class Blender:
    """Runs the blend kernel on arrays in host memory."""

    def __init__(self, library: Library, layout: PatchLayout, weights: Array | None) -> None:
        self.library, self.starts = library, layout.starts
        self.get_weights = functools.cache(functools.partial(_make_weights, weights, layout.window))

    def add_batch(self, sums: Array, origin: Sequence[int], indices: Array, results: Array) -> None:
        weights, settings = self.get_weights(sums.real.dtype), self.library.get_thread_settings()
        if not primitives.blend(sums, origin, results, weights, self.starts, indices, settings):
            raise ValueError(_ZERO_WEIGHT_MESSAGE)


class Accumulator:
    """Accumulates in place into an in-memory output."""

    def __init__(
        self,
        library: Library,
        out: Any,
        axes: OutputAxes,
        layout: PatchLayout,
        weights: Array | None,
    ) -> None:
        self.library, self.axes, self.layout, self.weights = library, axes, layout, weights
        self.blender = Blender(library, layout, weights)
        self.sums = library.convert_array("out", out) if is_tensor(out) else np.asarray(out)
        self.weight_cache: dict[tuple[_Overlap, ...], Any] = {}

    def add_batch(self, indices: Array, results: Any) -> None:
        sums = self.axes.to_channels_first(self.sums)
        results = self.axes.to_channels_first(results, True)
        if is_tensor(results) and not is_tensor(sums):
            results = self.library.to_numpy(results)
        if arrays := self.library.get_kernel_arrays(sums, results):
            self.blender.add_batch(arrays[0], [0] * indices.shape[1], indices, arrays[1])
            return
        for (sample, *start_indices), result in zip(indices.tolist(), results, strict=True):
            self._add_with_library_ops(sums[sample], start_indices, result)

    def finish(self) -> None:
        """Nothing to flush: ``add_batch`` writes directly to the output."""

    def _add_with_library_ops(self, sums: Any, start_indices: list[int], result: Any) -> None:
        """The blend kernel in library ops, for other devices and results that need gradients."""
        window_slices, unwritten, tile, overlaps = [], [], [], []
        for starts, i, length in zip(
            self.layout.starts, start_indices, self.layout.window, strict=True
        ):
            start, end = starts[i : i + 2].tolist()
            overlapping = starts[starts.searchsorted(start - length, "right") : i + 1]
            window_slices.append(slice(start, start + length))
            unwritten.append(slice(int(starts[i - 1]) + length - start if i else 0, None))
            tile.append(slice(end - start))
            overlaps.append((end - start, tuple((start - overlapping).tolist())))
        covered = sums[(..., *window_slices)]
        if self.weights is not None:
            result = result * self._get_weight_sums(())
        covered[(..., *unwritten)] = 0
        covered += result[tuple(map(slice, covered.shape))]
        finished = covered[(..., *tile)]
        finished /= self._get_weight_sums(tuple(overlaps))

    def _get_weight_sums(self, overlaps: tuple[_Overlap, ...]) -> Any:
        """The total weight at each position of a tile, or the weights if ``overlaps`` is empty."""
        if overlaps not in self.weight_cache:
            weight_sums = _make_weights(self.weights, self.layout.window, np.dtype(float))
            for dim, (length, offsets) in enumerate(overlaps):
                moved = np.moveaxis(weight_sums, dim, 0)
                summed = np.zeros((length, *moved.shape[1:]))
                for offset in offsets:
                    summed[: len(moved) - offset] += moved[offset : offset + length]
                weight_sums = np.moveaxis(summed, 0, dim)
            if overlaps and not weight_sums.all():
                raise ValueError(_ZERO_WEIGHT_MESSAGE)
            like = self.sums.real
            self.weight_cache[overlaps] = self.library.xp.asarray(
                weight_sums, dtype=like.dtype, device=like.device
            )
        return self.weight_cache[overlaps]
