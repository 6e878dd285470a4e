"""Lazy pooling and convolution on Dask arrays, with the arguments and results of the NumPy API.

Each axis is split at its chunk boundaries. An output block gets exactly the elements that its
windows read, from whichever chunks hold them, and the part of the padding that it overlaps.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from voxwin import convolution, dtypes, pooling, shapes
from voxwin.arguments import as_array, as_array_or_masked, is_masked
from voxwin.ops import TABLE, Convolution, OpDef, array_pools
from voxwin.ops.array_pools import PoolSpec
from voxwin.primitives import halos
from voxwin.runtime import threads
from voxwin.runtime.memory import Array
from voxwin.shapes import Axis, Padding, PerAxis

try:
    import dask.array as da
except ImportError as error:
    raise ImportError("voxwin.dask needs Dask: pip install 'voxwin[dask]'") from error

from voxwin.dask import chunking

__all__ = [
    "avg_pool",
    "conv",
    "conv_transpose",
    "lp_pool",
    "max_pool",
    "median_pool",
    "min_pool",
    "mode_pool",
]


class _Segment(NamedTuple):
    """One output chunk along one axis: ``length`` elements, computed from ``input_slices``."""

    input_slices: tuple[slice, ...]
    axis: Axis
    length: int


def _make_selection_pool(kind: str) -> Callable[..., Any]:
    def pool(
        x: ArrayLike,
        window: PerAxis,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        *,
        dilation: PerAxis = 1,
        rounding: str = "floor",
        border: str | None = None,
        skip_nan: bool = False,
        channels_last: bool = False,
        return_indices: bool = False,
    ) -> Any:
        lazy = chunking.as_dask(x)
        args = window, stride, padding, dilation, rounding, border, skip_nan, channels_last
        spec = pooling.make_pool_spec(lazy.shape, *args)
        dtype = (dtypes.get_mode_dtypes if kind == "mode" else dtypes.get_selection_dtypes)(
            "x", lazy.dtype
        ).result_dtype
        select = functools.partial(
            array_pools.run_selection_pool, kind=kind, return_indices=return_indices
        )
        if not return_indices:
            return _map_pool(select, lazy, spec, dtype)
        paired = _map_pool(select, lazy, spec, _make_pair_dtype(dtype), _select_block)
        values = chunking.map_blocks(lambda pairs: pairs["value"], paired, dtype)
        indices = chunking.map_blocks(
            lambda pairs: np.asarray(pairs["index"]), paired, np.dtype(np.int64), masked=False
        )
        return values, indices

    pool.__name__ = pool.__qualname__ = f"{kind}_pool"
    pool.__doc__ = f"A lazy :func:`voxwin.{kind}_pool`."
    return pool


max_pool = _make_selection_pool("max")
min_pool = _make_selection_pool("min")
median_pool = _make_selection_pool("median")
mode_pool = _make_selection_pool("mode")


def avg_pool(
    x: ArrayLike,
    window: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    rounding: str = "floor",
    border: str | None = None,
    skip_nan: bool = False,
    channels_last: bool = False,
    count_include_pad: bool = False,
    divisor_override: int | None = None,
) -> da.Array:
    """A lazy :func:`voxwin.avg_pool`."""
    lazy = chunking.as_dask(x)
    args = window, stride, padding, dilation, rounding, border, skip_nan, channels_last
    spec = pooling.make_pool_spec(lazy.shape, *args)
    divisor = pooling.check_divisor(divisor_override)
    average = functools.partial(
        array_pools.run_average_pool, count_include_pad=count_include_pad, divisor=divisor
    )
    return _map_pool(average, lazy, spec, dtypes.get_float_dtypes("x", lazy.dtype).result_dtype)


def lp_pool(
    x: ArrayLike,
    p: float,
    window: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    rounding: str = "floor",
    border: str | None = None,
    skip_nan: bool = False,
    channels_last: bool = False,
) -> da.Array:
    """A lazy :func:`voxwin.lp_pool`."""
    lazy = chunking.as_dask(x)
    args = window, stride, padding, dilation, rounding, border, skip_nan, channels_last
    spec = pooling.make_pool_spec(lazy.shape, *args)
    norm = functools.partial(array_pools.run_lp_pool, p=pooling.check_power(p))
    return _map_pool(norm, lazy, spec, dtypes.get_float_dtypes("x", lazy.dtype).result_dtype)


def conv(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    groups: int = 1,
    border: str = "zeros",
    channels_last: bool = False,
    method: str = "auto",
) -> da.Array:
    """A lazy :func:`voxwin.conv`. ``weight`` and ``bias`` are held in memory."""
    lazy, weight = chunking.as_dask(x), as_array("weight", weight)
    args = stride, padding, dilation, groups, border, channels_last, method
    params = convolution.make_conv_params(lazy.shape, weight.shape, *args)
    return _map_conv(TABLE["conv"], params, lazy, weight, bias)


def conv_transpose(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    *,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
    method: str = "auto",
) -> da.Array:
    """A lazy :func:`voxwin.conv_transpose`. ``weight`` and ``bias`` are held in memory."""
    lazy, weight = chunking.as_dask(x), as_array("weight", weight)
    args = stride, padding, output_padding, dilation, groups, channels_last, method
    params = convolution.make_conv_transpose_params(lazy.shape, weight.shape, *args)
    return _map_conv(TABLE["conv_input"], params, lazy, weight, bias)


def _map_pool(
    pool: Callable[..., Any],
    x: da.Array,
    spec: PoolSpec,
    dtype: dtypes.DType,
    run: Callable[..., Array] | None = None,
) -> da.Array:
    axes, border = spec.axes, spec.border or "zeros"
    dims = range(x.ndim) if x.ndim == len(axes) else _get_spatial_dims(x.ndim, spec.channels_last)
    segments = {
        dim: _split_axis(axis, x.chunks[dim], border) for dim, axis in zip(dims, axes, strict=True)
    }
    run = functools.partial(run or _pool_block, pool=pool, spec=spec)
    return _map_segments(run, x, segments, list(x.chunks), dtype)


def _map_conv(
    op: OpDef, params: Convolution, x: da.Array, weight: Array, bias: ArrayLike | None
) -> da.Array:
    bias = None if bias is None else as_array("bias", bias)
    metadata = [(None, None) if a is None else (a.shape, a.dtype) for a in (x, weight, bias)]
    (result,) = op.infer(params, *zip(*metadata, strict=True))
    channel_dim = x.ndim - 1 if params.channels_last else 1
    x = x.rechunk({channel_dim: -1}, method="tasks")
    chunks = list(x.chunks)
    chunks[channel_dim] = (result.shape[channel_dim],)
    split_forward = functools.partial(_split_axis, border=params.border)
    split_axis = split_forward if op.name == "conv" else _split_transposed_axis
    dims = _get_spatial_dims(x.ndim, params.channels_last)
    segments = {
        dim: split_axis(axis, x.chunks[dim]) for dim, axis in zip(dims, params.axes, strict=True)
    }
    # A block's axes do not show whether the whole call is causal.
    method = "direct" if shapes.is_causal(params.axes) else params.method
    # Copy the weights now, and add them to the graph once instead of once per block.
    constants = [da.from_array(a.copy(), -1) for a in (weight, bias) if a is not None]
    run = functools.partial(_convolve_block, op.name, params._replace(method=method))
    return _map_segments(run, x, segments, chunks, result.dtype, *constants, masked=False)


def _get_spatial_dims(rank: int, channels_last: bool) -> Sequence[int]:
    return shapes.split_shape(range(rank), channels_last)[2]


def _split_axis(axis: Axis, chunks: Sequence[int], border: str) -> list[_Segment]:
    """Assign each window to the chunk in which it would start without padding."""
    boundaries = [-(-edge // axis.stride) for edge in itertools.accumulate(chunks[:-1])]
    # Windows that start past the end of the axis join the previous block, so none is empty.
    boundaries = [c for c in boundaries if axis.get_span(c, c + 1)[0] < axis.size]
    return [
        _make_segment(axis, start, stop, border)
        for start, stop in _split_range(boundaries, axis.count)
    ]


def _make_segment(axis: Axis, start: int, stop: int, border: str) -> _Segment:
    first, last = axis.get_span(start, stop)
    if not shapes.get_border_period(axis.size, border):
        low, high, local_axis = halos.clip_windows(axis, start, stop)
        input_slices = [slice(low, high)]
    elif last - first < axis.size or last > axis.size + axis.after:
        last = min(last, axis.size + axis.after)  # what rounding adds is not padding
        input_slices = halos.make_border_slices(axis.size, first, last, border)
        local_axis = halos.make_span_axis(axis, start, stop)._replace(size=last - first)
    else:  # the kernel applies the border, for any number of periods
        input_slices, local_axis = (
            [slice(0, axis.size)],
            halos.restrict_windows(axis, start, stop, border),
        )
    return _Segment(tuple(input_slices), local_axis, stop - start)


def _split_transposed_axis(axis: Axis, chunks: Sequence[int]) -> list[_Segment]:
    boundaries = [edge * axis.stride for edge in itertools.accumulate(chunks[:-1])]
    segments = []
    for first, last in _split_range(boundaries, axis.size):
        start, stop, local_axis = halos.find_overlapping_windows(axis, first, last)
        segments.append(_Segment((slice(start, stop),), local_axis, last - first))
    return segments


def _split_range(boundaries: list[int], length: int) -> list[tuple[int, int]]:
    edges = [0, *sorted({boundary for boundary in boundaries if 0 < boundary < length}), length]
    return list(itertools.pairwise(edges))


def _map_segments(
    run: Callable[..., Array],
    x: da.Array,
    segments: dict[int, list[_Segment]],
    chunks: list[Any],
    dtype: dtypes.DType,
    *args: Any,
    masked: bool = True,
) -> da.Array:
    """Call ``run(block, block_segments, settings, *args)`` for each output block."""
    for dim, axis_segments in segments.items():
        chunks[dim] = tuple([segment.length for segment in axis_segments])
        spans = [
            da.concatenate([x[halos.make_dim_index(dim, c)] for c in segment.input_slices], dim)
            for segment in axis_segments
        ]
        x = da.concatenate([span.rechunk({dim: -1}, method="tasks") for span in spans], dim)
    task = functools.partial(_run_block, run, segments, math.prod(x.numblocks))
    return chunking.map_blocks(task, x, dtype, *args, masked=masked, chunks=tuple(chunks))


def _run_block(
    run: Callable[..., Array],
    segments: dict[int, list[_Segment]],
    block_count: int,
    block: Array,
    *args: Any,
    block_id: tuple[int, ...],
) -> Array:
    block_segments = [axis_segments[block_id[dim]] for dim, axis_segments in segments.items()]
    return run(
        as_array_or_masked(block), block_segments, chunking.make_thread_settings(block_count), *args
    )


def _get_axes(segments: list[_Segment]) -> tuple[Axis, ...]:
    return tuple([segment.axis for segment in segments])


def _pool_block(
    block: Array,
    segments: list[_Segment],
    settings: threads.ThreadSettings,
    pool: Callable[..., Any],
    spec: PoolSpec,
) -> Any:
    return pool(block, spec._replace(axes=_get_axes(segments), settings=settings))


def _select_block(
    block: Array,
    segments: list[_Segment],
    settings: threads.ThreadSettings,
    pool: Callable[..., tuple[Array, Array]],
    spec: PoolSpec,
) -> Array:
    """Return the selected values, paired with their flat indices in the whole array."""
    values, local_indices = _pool_block(block, segments, settings, pool, spec)
    out = np.empty(values.shape, _make_pair_dtype(values.dtype))
    out["value"], out["index"] = values, -1
    is_valid, sizes = local_indices >= 0, [axis.size for axis in spec.axes]
    coordinates = np.unravel_index(
        local_indices[is_valid], [segment.axis.size for segment in segments]
    )
    global_coordinates = [
        np.concatenate([np.arange(*span.indices(size)) for span in segment.input_slices])[
            coordinate
        ]
        for coordinate, segment, size in zip(coordinates, segments, sizes, strict=True)
    ]
    out["index"][is_valid] = np.ravel_multi_index(global_coordinates, sizes)
    if is_masked(values):
        mask: Any = np.zeros(out.shape, np.ma.make_mask_descr(out.dtype))
        mask["value"] = np.ma.getmaskarray(values)
        return np.ma.MaskedArray(out, mask)
    return out


def _make_pair_dtype(dtype: dtypes.DType) -> dtypes.DType:
    return np.dtype([("value", dtype), ("index", np.int64)], align=True)


def _convolve_block(
    name: str,
    params: Convolution,
    block: Array,
    segments: list[_Segment],
    settings: threads.ThreadSettings,
    weight: Array,
    bias: Array | None = None,
) -> Array:
    params = params._replace(axes=_get_axes(segments))
    return TABLE[name].run(params, (as_array("x", block), weight, bias), settings=settings)[0]
