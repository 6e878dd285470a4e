"""Reading batches of patches from an array in memory or on disk."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from voxwin import dtypes, shapes
from voxwin.arguments import as_array, is_lazy_array, is_tensor, is_unbatched
from voxwin.primitives import halos
from voxwin.runtime.memory import Array
from voxwin.shapes import PerAxis
from voxwin.tiling.layout import Crop, PatchLayout, PatchSpec
from voxwin.tiling.library import Library, load_library


class _Span(NamedTuple):
    """A slice of a window along one axis, and the input slice that fills it."""

    in_window: slice
    in_input: slice
    gather_indices: Array | None = None  # relative to in_input; only for a border


class Source:
    """The input and its default patch layout, which downscaled results may realign."""

    def __init__(
        self,
        x: Any,
        window: PerAxis,
        stride: PerAxis | None,
        crop: Crop | None,
        border: str,
        channels_last: bool,
    ) -> None:
        self.original, self.library = x, Library()
        if is_tensor(x):
            self.library = load_library("torch")(x)
            x = self.library.convert_array("x", x)
        else:
            # Zarr, HDF5 and NIfTI arrays stay on disk: they are only ever sliced.
            x = x if is_lazy_array(x) else as_array("x", x)
            dtypes.get_copy_dtype("x", x.dtype)
        self.x, self.channels_last = x, channels_last
        self.border = shapes.check_choice("border", border, shapes.BORDERS)
        self.is_unbatched = is_unbatched(len(x.shape), window)
        shape = shapes.join_shape(1, 1, x.shape, channels_last) if self.is_unbatched else x.shape
        self.sample_count, self.channels, sizes = shapes.split_shape(shape, channels_last)
        self.spec = PatchSpec(sizes, window, stride, crop)
        self.layout = self.spec.make_layout(self.sample_count)

    def read_batch(self, layout: PatchLayout, indices: Array) -> Any:
        """Return a newly allocated batch, which ``fn`` may modify or retain."""
        batch = self._allocate_batch(len(indices), self.x) if not len(indices) else None
        for i, (sample, *corner) in enumerate(layout.get_corners(indices)):
            axis_spans = [self._compute_spans(axis, start) for axis, start in enumerate(corner)]
            for part, spans in enumerate(itertools.product(*axis_spans)):
                block = self.x[self._make_index(sample, [span.in_input for span in spans])]
                block = self.library.convert_array("x", block)
                # Use the slice's dtype: a scaled file declares the dtype of its stored integers.
                if batch is None:
                    batch = self._allocate_batch(len(indices), block)
                elif block.dtype != batch.dtype:
                    batch = batch.astype(self.library.get_common_dtype([batch, block]), copy=False)
                for dim, span in enumerate(spans, not (self.is_unbatched or self.channels_last)):
                    if span.gather_indices is not None:
                        block = block[halos.make_dim_index(dim, span.gather_indices)]
                if part == 0 and self.border == "zeros" and block.shape != batch.shape[1:]:
                    batch[i] = 0
                index = self._make_index(i, [span.in_window for span in spans])
                self.library.copy(batch[(i, *index) if self.is_unbatched else index], block)
        return batch

    def _make_index(self, sample: int, slices: list[slice]) -> tuple[Any, ...]:
        if self.is_unbatched:
            return tuple(slices)
        return shapes.join_shape(sample, slice(None), slices, self.channels_last)

    def _allocate_batch(self, count: int, like: Any) -> Any:
        window = self.spec.shape
        shape = shapes.join_shape(count, self.channels, window, self.channels_last)
        dtype = self.library.get_common_dtype([like])
        return self.library.empty((count, *window) if self.is_unbatched else shape, dtype, self.x)

    def _compute_spans(self, axis: int, start: int) -> list[_Span]:
        """Each border is a separate span, since a wrapped one reads the opposite end."""
        size, first = self.spec.sizes[axis], start - self.spec.crops[axis][0]
        last = first + self.spec.shape[axis]
        low, high = max(first, 0), min(last, size)
        spans = [_Span(slice(low - first, high - first), slice(low, high))]
        for begin, end in (first, low), (high, last):
            if begin < end and self.border != "zeros":
                indices = shapes.get_border_indices(
                    np.arange(begin, end), size, self.border, np.where
                )
                in_input = slice(int(indices.min()), int(indices.max()) + 1)
                spans.append(
                    _Span(slice(begin - first, end - first), in_input, indices - in_input.start)
                )
        return spans
