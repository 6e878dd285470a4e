"""Running a function over overlapping patches of an array that may not fit in memory."""

import sys
from collections.abc import Callable
from typing import Any

from numpy.typing import ArrayLike

from voxwin import shapes
from voxwin.shapes import PerAxis
from voxwin.tiling.layout import Crop
from voxwin.tiling.outputs import Outputs
from voxwin.tiling.source import Source


def map_patches(
    fn: Callable[[Any], Any],
    x: Any,
    window: PerAxis,
    stride: PerAxis | None = None,
    *,
    batch_size: int = 4,
    weights: ArrayLike | str | None = None,
    crop: Crop | None = None,
    border: str = "zeros",
    channels_last: bool = False,
    out: Any = None,
    progress: bool = False,
) -> Any:
    """Run ``fn`` over overlapping patches of an array or a torch tensor and blend the results.

    ``fn`` maps ``(B, C, *window)``, in x's layout, to the same with any number of channels, or to
    a tuple, list or dict of such results. For an unbatched array it gets ``(B, *window)``, and may
    add a channel axis. ``stride`` defaults to half of the cropped window, and the last window of an
    axis is shifted back to end at the edge. Positions outside ``x`` are padded by ``border``.

    ``crop`` is the number of positions that ``fn`` removes at each end of an axis, and any other
    change of size is a change of scale. It is required unless each result's size is an integer
    multiple of ``window``: pass 0 for results that are only downscaled.

    The blend is a mean, weighted as in :func:`fold`, in float32 or wider. It goes to ``out`` if
    that is given, which may be memory-mapped, or a Zarr or HDF5 array, like ``x``.
    """
    from tqdm import tqdm  # slow to import, and only needed here

    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}")
    batch_size = shapes.check_integer("batch_size", batch_size)
    source = Source(x, window, stride, crop, border, channels_last)
    outputs = Outputs(source, weights, out)
    if source.library.is_numpy and _is_keras_model(fn):
        fn = fn.predict_on_batch  # type: ignore[attr-defined]
    with tqdm(total=source.layout.count, unit="patch", disable=not progress) as bar:
        # fn runs even with no patches, to get the results' structure, shapes and dtypes.
        indices = source.layout.get_indices(0, batch_size)
        results = fn(source.read_batch(source.layout, indices))
        layout = outputs.initialize(results, len(indices))
        corners = layout.get_corners(layout.get_indices(0, batch_size))
        if corners != source.layout.get_corners(indices):
            results = None  # Downscaled results realigned the windows, so rerun this batch.
        bar.total = layout.count
        for first in range(0, layout.count, batch_size):
            indices = layout.get_indices(first, batch_size)
            if results is None:
                results = fn(source.read_batch(layout, indices))
            outputs.add_batch(indices, results)
            results = None
            bar.update(len(indices))
    return outputs.finish()


def _is_keras_model(fn: Any) -> bool:
    return isinstance(fn, getattr(sys.modules.get("keras"), "Model", ()))
