"""Accumulates results into an on-disk output, in bounded memory."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from voxwin.plans.grids import ceil_div
from voxwin.runtime.memory import Array
from voxwin.shapes import Shape
from voxwin.tiling.accumulators import Blender, OutputAxes
from voxwin.tiling.layout import PatchLayout
from voxwin.tiling.library import Library
from voxwin.tiling.stores import get_chunk_shape

# Max bytes of output held in memory besides one chunk, unless a single result is larger.
SLAB_BYTES = 2**28


class SlabAccumulator:
    """Accumulates into an output that supports only slicing, through a sliding in-memory slab.

    The slab slides along the first axis on which it fits the budget. It spans the later axes in
    full, and one window of each earlier axis. It moves by whole chunks of the output, which a
    partial write would decode and re-encode. If it slides along a spatial axis other than the
    first, partial sums are spilled to the output.
    """

    def __init__(
        self,
        library: Library,
        out: Any,
        axes: OutputAxes,
        layout: PatchLayout,
        weights: Array | None,
    ) -> None:
        self.library, self.out, self.axes, self.layout = library, out, axes, layout
        self.blender = Blender(library, layout, weights)
        dtype = out.dtype.newbyteorder("=")
        channels = axes.to_channels_first(np.broadcast_to(0, out.shape)).shape[1]
        chunk_shape = get_chunk_shape(out)
        chunk_samples, _, *chunk_sizes = axes.to_channels_first(
            np.broadcast_to(0, chunk_shape)
        ).shape
        # The output's library holds a whole chunk in any case.
        budget = (SLAB_BYTES // dtype.itemsize + math.prod(chunk_shape)) // max(channels, 1)
        # From here on, axis 0 is the sample axis and the others are spatial.
        self.sizes = layout.sample_count, *layout.sizes
        self.axis, self.alignment, self.shape = _plan_slab(
            self.sizes, (1, *layout.window), (chunk_samples, *chunk_sizes), budget
        )
        self.slab = np.zeros(axes.join(self.shape[0], channels, self.shape[1:]), dtype)
        self.origin: list[int] = []  # the slab's offset in out; empty before the first batch

    def add_batch(self, indices: Array, results: Any) -> None:
        results = self.axes.to_channels_first(self.library.to_numpy(results), True)
        first = 0
        for origin, group in itertools.groupby(self.layout.get_corners(indices), self._find_origin):
            last = first + len(list(group))
            self._move_to(origin)
            sums = self.axes.to_channels_first(self._get_valid_view(0, None)[0])
            self.blender.add_batch(sums, self.origin, indices[first:last], results[first:last])
            first = last

    def finish(self) -> None:
        self._move_to([])

    def _find_origin(self, corner: list[int]) -> list[int]:
        start = corner[self.axis] - corner[self.axis] % self.alignment
        return [*corner[: self.axis], start, *[0] * len(corner[self.axis + 1 :])]

    def _move_to(self, origin: list[int]) -> None:
        if origin == self.origin:
            return
        axis, extent, retained_size = self.axis, self.shape[self.axis], 0
        if self.origin:
            slides = origin and origin[:axis] == self.origin[:axis]
            step = origin[axis] - self.origin[axis] if slides else extent
            evicted, index = self._get_valid_view(0, step)
            self.out[index] = evicted
            retained_size = extent - step
            # Shift in non-overlapping parts, since NumPy copies overlapping ones via a temporary.
            for first in range(0, retained_size, step):
                retained = self._slice_slab(first + step, first + 2 * step)
                self._slice_slab(first, min(first + step, retained_size))[...] = retained
        self.origin = origin
        if any(origin[1:axis]):
            loaded, index = self._get_valid_view(retained_size, None)
            loaded[...] = self.out[index]

    def _slice_slab(self, first: int, last: int) -> Array:
        ranges = [slice(None)] * len(self.shape)
        ranges[self.axis] = slice(first, last)
        return self.slab[self._make_index(ranges)]

    def _make_index(self, ranges: Sequence[slice]) -> tuple[slice, ...]:
        return self.axes.join(ranges[0], slice(None), ranges[1:])

    def _get_valid_view(self, first: int, last: int | None) -> tuple[Array, tuple[slice, ...]]:
        """The slab's in-bounds view in ``first:last`` of the sliding axis, and its index in out."""
        in_bounds = [
            range(min(extent, size - start))
            for extent, size, start in zip(self.shape, self.sizes, self.origin, strict=True)
        ]
        in_bounds[self.axis] = in_bounds[self.axis][first:last]
        in_slab = [slice(span.start, span.stop) for span in in_bounds]
        in_output = [
            slice(start + span.start, start + span.stop)
            for span, start in zip(in_bounds, self.origin, strict=True)
        ]
        return self.slab[self._make_index(in_slab)], self._make_index(in_output)


def _plan_slab(
    sizes: Shape, window: Shape, chunk_shape: Shape, budget: int
) -> tuple[int, int, Shape]:
    """Return the sliding axis, the step alignment, and a shape within ``budget`` elements."""
    window = tuple(map(min, window, sizes, strict=True))
    for axis, (size, chunk) in enumerate(zip(sizes, chunk_shape, strict=True)):
        before, after = window[:axis], sizes[axis + 1 :]
        max_extent = budget // max(math.prod((*before, *after)), 1)
        # Buffering whole samples helps only if a chunk spans several samples.
        is_useful = axis or min(chunk, size, max_extent) > 1
        if (is_useful and max_extent >= window[axis]) or not after:
            break
    max_alignment = chunk if max_extent >= size else max(max_extent - window[axis] + 1, 1)
    alignment = ceil_div(chunk, ceil_div(chunk, max_alignment))
    return axis, alignment, (*before, min(window[axis] + alignment - 1, size), *after)
