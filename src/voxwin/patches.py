"""Patch extraction and its transpose on NumPy arrays."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from voxwin import dtypes, shapes
from voxwin.arguments import as_array, cache_shape_rule, is_unbatched
from voxwin.blending import resolve_weights
from voxwin.ops import TABLE, Patches
from voxwin.primitives import halos
from voxwin.runtime.memory import Array, empty, view_channels_first
from voxwin.shapes import Axis, Geometry, Padding, PerAxis, Shape

# Elements per block, approximately, for patches that must first be weighted or promoted.
_BLOCK_SIZE = 2**19

_unfold_info = cache_shape_rule(shapes.unfold_info)
_neibs_info = cache_shape_rule(shapes.neibs_info)
_images_info = cache_shape_rule(shapes.images_info)
_image_patches_info = cache_shape_rule(shapes.image_patches_info)


def unfold(
    x: ArrayLike,
    window: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    border: str = "zeros",
    channels_last: bool = False,
) -> Array:
    """Extract the ``K`` elements of every window: ``(N, C*K, *grid)``, or ``(N, *grid, K*C)``.

    An array with as many axes as a tuple ``window`` gives ``(K, *grid)``, or ``(*grid, K)``.
    """
    x = as_array("x", x)
    unbatched = is_unbatched(x.ndim, window)
    if unbatched:
        x = x[None, ..., None] if channels_last else x[None, None]
    info = _unfold_info(
        x.shape, window, stride, padding, dilation=dilation, channels_last=channels_last
    )
    params = Patches.from_geometry(info, border=shapes.check_border(border, info.axes))
    (out,) = TABLE["unfold"].run(params, (x,))
    return out[0] if unbatched else out


def fold(
    patches: ArrayLike,
    output_size: PerAxis,
    window: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    border: str = "zeros",
    reduce: str = "sum",
    weights: ArrayLike | str | None = None,
    channels_last: bool = False,
) -> Array:
    """The transpose of :func:`unfold`. The grid axes of ``patches`` may be flattened into one.

    Overlaps are summed, or averaged with ``reduce="mean"``. ``weights`` (``"gaussian"``,
    ``"hann"`` or an array of the window's shape) selects a weighted mean. Uncovered elements are
    0.
    """
    patches = as_array("patches", patches)
    info, unbatched = _fold_info(
        patches.shape, output_size, window, stride, padding, dilation, channels_last
    )
    params = Patches.from_geometry(info, border=shapes.check_border(border, info.axes))
    is_mean = (
        shapes.check_choice("reduce", reduce, ("sum", "mean")) == "mean" or weights is not None
    )
    compute_dtype, result_dtype = dtypes.get_fold_dtypes(patches.dtype, is_mean)
    if weights is not None:
        weights = resolve_weights(weights, info.window).astype(np.finfo(compute_dtype).dtype)
    patches = patches.reshape(info.output_shape)
    if weights is None and patches.dtype == (compute_dtype if is_mean else result_dtype):
        (out,) = TABLE["fold"].run(params, (patches,))
    else:
        out = empty(info.input_shape, compute_dtype)
        _fold_in_blocks(params, patches, weights, out)
    if is_mean and out.size:
        target = view_channels_first(out, channels_last)
        target /= _compute_coverage(weights, info.axes, border, np.finfo(compute_dtype).dtype)
    with np.errstate(over="ignore"):
        out = out.astype(result_dtype, copy=False)
    return out.reshape(info.sizes) if unbatched else out


def images2neibs(
    x: ArrayLike, neib_shape: PerAxis, neib_step: PerAxis | None = None, mode: str = "valid"
) -> Array:
    """Theano's patches: ``(N, C, H, W)`` to a row for each image, channel and window."""
    x = as_array("x", x)
    info, border = _neibs_info(x.shape, neib_shape, neib_step, mode)
    (out,) = TABLE["unfold"].run(Patches.from_geometry(info, "theano", border=border), (x,))
    return out.reshape(shapes.get_neibs_shape(info))


def neibs2images(
    neibs: ArrayLike, neib_shape: PerAxis, original_shape: Sequence[int], mode: str = "valid"
) -> Array:
    """Invert :func:`images2neibs` with its default step. Elements that it dropped are 0."""
    neibs = as_array("neibs", neibs)
    shape = shapes.check_per_axis("original_shape", original_shape, 4, 0)
    info = _images_info(neibs.shape, neib_shape, shape, mode, "neibs")
    dtypes.get_copy_dtype("neibs", neibs.dtype)
    params = Patches.from_geometry(info, "theano")
    return TABLE["fold"].run(params, (neibs.reshape(info.batch, *params.get_layout()[0]),))[0]


def extract_image_patches(
    x: ArrayLike, sizes: PerAxis, strides: PerAxis, rates: PerAxis, auto_pad: str
) -> Array:
    """OpenVINO's patches: ``(N, C, H, W)`` to ``(N, kh*kw*C, oh, ow)``."""
    x = as_array("x", x)
    info = _image_patches_info(x.shape, sizes, strides, rates, auto_pad)
    return TABLE["unfold"].run(Patches.from_geometry(info, "openvino"), (x,))[0]


@cache_shape_rule
def _fold_info(
    shape: Shape,
    output_size: PerAxis,
    window: PerAxis,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    channels_last: bool,
) -> tuple[Geometry, bool]:
    """The geometry, and whether the patches come from an unbatched array."""
    rank = len(shape) - 1
    kwargs: dict[str, Any] = {"dilation": dilation, "channels_last": channels_last}
    if is_unbatched(rank, window):
        sizes = shapes.check_per_axis("output_size", output_size, rank, 0)
        batched_shape = shapes.join_shape(1, 1, sizes, channels_last)
        info = _unfold_info(batched_shape, window, stride, padding, **kwargs)
        # Batched 2-D patches with flattened positions also have rank 3, and take precedence.
        flat_shape = shapes.join_shape(1, info.out_channels, [math.prod(info.grid)], channels_last)
        if shape == info.output_shape[1:] and shape != flat_shape:
            return info, True
        if rank != 2:
            raise ValueError(
                f"patches of an unbatched array of size {sizes} must have shape "
                f"{info.output_shape[1:]}, got {shape}"
            )
    info = shapes.fold_info(shape, output_size, window, stride, padding, **kwargs)
    shapes.check_per_axis("output_size", info.sizes, len(info.axes), 0)
    return info, False


def _fold_in_blocks(params: Patches, patches: Array, weights: Array | None, out: Array) -> None:
    """Fold ``patches`` times ``weights`` in out's dtype, with no temporary of the patches' size."""
    outer_axis, dim = params.axes[0], 1 if params.channels_last else 2
    if weights is not None:
        patch_params = params._replace(axes=tuple([axis._replace(count=1) for axis in params.axes]))
        stored_shape, split_shape, order = patch_params.get_layout()
        factors = np.empty((1, *stored_shape), weights.dtype)
        factors.reshape(1, *split_shape).transpose(order)[...] = weights[
            (..., *[None] * weights.ndim)
        ]

    def prepare_block(block: Array) -> tuple[Array]:
        if weights is None:
            return (block.astype(out.dtype),)
        return (np.multiply(block, factors, dtype=out.dtype),)

    sample_size = math.prod(patches.shape[1:])
    if sample_size <= _BLOCK_SIZE:
        step = _BLOCK_SIZE // max(sample_size, 1)
        for n in range(0, len(out), step):
            (out[n : n + step],) = TABLE["fold"].run(params, prepare_block(patches[n : n + step]))
        return
    out[...] = 0
    step = max(_BLOCK_SIZE * outer_axis.count // sample_size, 1)
    for n in range(len(out)):
        for start in range(0, outer_axis.count, step):
            stop = min(start + step, outer_axis.count)
            first, last = outer_axis.get_span(start, stop)
            # A slab covers the windows' span, unless the whole axis is shorter.
            if last - first < outer_axis.size:
                axis = halos.make_span_axis(outer_axis, start, stop)
            else:
                first, axis = 0, halos.restrict_windows(outer_axis, start, stop, params.border)
            block_params = params._replace(axes=(axis, *params.axes[1:]))
            block = patches[n : n + 1][halos.make_dim_index(dim, slice(start, stop))]
            (slab,) = TABLE["fold"].run(block_params, prepare_block(block))
            halos.add_span(out[n : n + 1], dim, first, slab, params.border)


def _compute_coverage(
    weights: Array | None, axes: tuple[Axis, ...], border: str, dtype: dtypes.DType
) -> Array:
    """The total weight at each position, or 1 where it is 0."""
    if weights is None:  # a count is the product of the counts along each axis
        counts = [
            _compute_coverage(np.ones(axis.window, dtype), (axis,), border, dtype) for axis in axes
        ]
        return functools.reduce(np.multiply.outer, counts)
    dst_sizes = [axis.count for axis in axes]
    tiled_weights = np.broadcast_to(
        weights.reshape(-1, *[1] * len(axes)), (1, weights.size, *dst_sizes)
    )
    total = TABLE["fold"].run(Patches(axes, 1, border=border), (tiled_weights,))[0][0, 0]
    total[total == 0] = 1
    return total
