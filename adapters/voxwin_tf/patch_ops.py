"""Patch extraction (unfold) and its transpose (fold)."""

import math
from collections.abc import Sized
from typing import Any

import tensorflow as tf

from voxwin import dtypes, shapes
from voxwin.blending import resolve_weights
from voxwin.ops import Patches, decompositions
from voxwin.shapes import PerAxis, Shape
from voxwin_tf import arguments
from voxwin_tf.arguments import DataLayout, TensorLike, as_tensor, disable_autograph, ensure_rank
from voxwin_tf.backend_ops import BACKEND_OPS
from voxwin_tf.deferred import DeferredParams, get_dims, get_relaxed_dims
from voxwin_tf.dispatch import apply_op


@disable_autograph
def extract_patches(
    images: TensorLike,
    sizes: Any,
    strides: Any,
    rates: Any,
    padding: Any,
    name: str | None = None,
    *,
    data_format: str | None = None,
    border: str = "zeros",
) -> tf.Tensor:
    """Extract the ``K`` positions of every window, in 1-D to 3-D: ``(N, *grid, K*C)``.

    A channels-first ``data_format`` gives ``(N, C*K, *grid)``, in PyTorch's order.
    """
    with tf.name_scope(name or "extract_patches"):
        x, layout = arguments.resolve_layout(
            "images", _as_copyable_tensor("images", images), data_format
        )
        window_options = _parse_window_options(layout, sizes, strides, rates, padding)

        def build_params(shape: Shape) -> Patches:
            return Patches.from_geometry(
                shapes.unfold_info(shape, **window_options, allow_empty=True), border=border
            )

        return apply_op(DeferredParams(build_params, get_relaxed_dims(x)), "unfold", x)


@disable_autograph
def extract_volume_patches(
    input: TensorLike,
    ksizes: Any,
    strides: Any,
    padding: Any,
    name: str | None = None,
    *,
    rates: Any = None,
    data_format: str | None = "NDHWC",
    border: str = "zeros",
) -> tf.Tensor:
    """:func:`extract_patches` in 3-D."""
    options = {"data_format": arguments.resolve_data_format(3, data_format), "border": border}
    return extract_patches(input, ksizes, strides, rates, padding, name, **options)


@disable_autograph
def fold(
    patches: TensorLike,
    output_size: Any,
    sizes: Any,
    strides: Any,
    rates: Any,
    padding: Any,
    name: str | None = None,
    *,
    data_format: str | None = None,
    border: str = "zeros",
    reduce: str = "sum",
    weights: TensorLike = None,
) -> tf.Tensor:
    """Fold the result of :func:`extract_patches` into the spatial sizes ``output_size``.

    The patch grid may be flattened to one axis. Overlaps are summed, or averaged with
    ``reduce="mean"``. ``weights`` (``"gaussian"``, ``"hann"``, or an array or tensor of the
    window's shape) selects a weighted mean. Uncovered elements are 0.
    """
    with tf.name_scope(name or "fold"):
        patches = as_tensor("patches", patches)
        is_averaged = (
            shapes.check_choice("reduce", reduce, ("sum", "mean")) == "mean" or weights is not None
        )
        compute_dtype, result_dtype = dtypes.get_fold_dtypes(
            arguments.get_numpy_dtype(patches), is_averaged
        )
        layout, output_size = _resolve_fold_layout(patches, output_size, data_format)
        if patches.shape.rank != 3:
            patches = ensure_rank("patches", patches, layout.rank + 2)
        window_options = _parse_window_options(layout, sizes, strides, rates, padding)

        def build_params(shape: Shape, output_size: Shape) -> Patches:
            info = shapes.fold_info(shape, output_size, **window_options)
            return Patches.from_geometry(info, flat=len(shape) == 3, border=border)

        params = DeferredParams(build_params, get_relaxed_dims(patches), output_size)
        if is_averaged:
            return tf.cast(
                _blend_patches(build_params, params, tf.cast(patches, compute_dtype), weights),
                result_dtype,
            )
        return apply_op(params, "fold", tf.cast(patches, result_dtype))


@disable_autograph
def images2neibs(
    x: TensorLike, neib_shape: PerAxis, neib_step: PerAxis | None = None, mode: str = "valid"
) -> tf.Tensor:
    """Theano's patches: ``(N, C, H, W)`` to a row for each image, channel and window."""
    with tf.name_scope("images2neibs"):
        x = ensure_rank("x", _as_copyable_tensor("x", x), 4)
        patches = apply_op(
            _make_neibs_params(get_relaxed_dims(x), neib_shape, neib_step, mode), "unfold", x
        )
        *grid, taps = get_dims(patches)
        return tf.reshape(patches, [math.prod(grid), taps])


@disable_autograph
def neibs2images(
    neibs: TensorLike, neib_shape: PerAxis, original_shape: Any, mode: str = "valid"
) -> tf.Tensor:
    """Invert :func:`images2neibs` with its default step. Elements that it dropped are 0."""
    with tf.name_scope("neibs2images"):
        neibs = ensure_rank("neibs", _as_copyable_tensor("neibs", neibs), 2)
        shape = arguments.parse_sizes("original_shape", original_shape, 4)
        static_shape = [size if isinstance(size, int) else None for size in shape]
        shapes.images_info(tuple(neibs.shape), neib_shape, static_shape, mode, "neibs")  # validates
        params = _make_neibs_params((None, *shape[1:]), neib_shape, None, mode)
        return apply_op(
            params,
            "fold",
            tf.reshape(neibs, [shape[0], *params.resolve_symbolic().get_layout()[0]]),
        )


@disable_autograph
def extract_image_patches(
    x: TensorLike, sizes: PerAxis, strides: PerAxis, rates: PerAxis, auto_pad: str
) -> tf.Tensor:
    """OpenVINO's patches: ``(N, C, H, W)`` to ``(N, kh*kw*C, oh, ow)``."""
    with tf.name_scope("extract_image_patches"):
        x = ensure_rank("x", _as_copyable_tensor("x", x), 4)

        def build_params(shape: Shape) -> Patches:
            info = shapes.image_patches_info(shape, sizes, strides, rates, auto_pad)
            return Patches.from_geometry(info, "openvino")

        return apply_op(DeferredParams(build_params, get_relaxed_dims(x)), "unfold", x)


def _as_copyable_tensor(name: str, value: TensorLike) -> tf.Tensor:
    x = as_tensor(name, value)
    dtypes.get_copy_dtype(name, arguments.get_numpy_dtype(x))
    return x


def _parse_window_options(
    layout: DataLayout, sizes: Any, strides: Any, rates: Any, padding: Any
) -> dict[str, Any]:
    return {
        "window": layout.parse_per_axis("sizes", sizes),
        "stride": layout.parse_per_axis("strides", strides),
        "padding": layout.parse_padding(padding),
        "dilation": layout.parse_per_axis("rates", rates),
        "channels_last": layout.channels_last,
    }


def _resolve_fold_layout(
    patches: tf.Tensor, output_size: Any, data_format: str | None
) -> tuple[DataLayout, Shape]:
    """Return the output layout and sizes. Flattened ``patches`` do not determine the rank."""
    if tf.is_tensor(output_size):
        is_sequence = output_size.shape.rank != 0
        count = output_size.shape.num_elements()
    else:
        is_sequence = isinstance(output_size, Sized)
        count = len(output_size) if is_sequence else None
    if data_format is None and is_sequence and count in (1, 2, 3):
        layout = DataLayout(count, True)
    else:
        layout = DataLayout.from_format(data_format, patches)
    output_size = output_size if is_sequence else [output_size] * layout.rank
    return layout, arguments.parse_sizes("output_size", output_size, layout.rank)


def _blend_patches(
    build_params: Any, params: DeferredParams, patches: tf.Tensor, weights: TensorLike
) -> tf.Tensor:
    """Return the fold of the weighted patches divided by the fold of the weights."""
    resolved, dtype = params.resolve_symbolic(), patches.dtype.real_dtype
    window = tuple([axis.window for axis in resolved.axes])
    tap_weights = (
        tf.ones(window, dtype) if weights is None else _prepare_weights(weights, window, dtype)
    )

    def tile_weights(axes: Any, channels: Any) -> tf.Tensor:
        shape = [1, math.prod(axis.count for axis in axes), math.prod(window), channels]
        tiled = tf.broadcast_to(tf.reshape(tap_weights, [-1, 1]), shape)
        return decompositions.as_patches(
            BACKEND_OPS, resolved._replace(axes=axes, channels=channels), tiled
        )

    if weights is not None:
        single_window_axes = [axis._replace(count=1) for axis in resolved.axes]
        patches *= tf.cast(tile_weights(single_window_axes, resolved.channels), patches.dtype)
    tiled, sizes = tile_weights(resolved.axes, 1), tuple([axis.size for axis in resolved.axes])
    coverage = apply_op(DeferredParams(build_params, get_relaxed_dims(tiled), sizes), "fold", tiled)
    coverage = tf.where(coverage == 0, tf.ones_like(coverage), coverage)
    return apply_op(params, "fold", patches) / tf.cast(coverage, patches.dtype)


def _prepare_weights(weights: TensorLike, window: tuple[int, ...], dtype: tf.DType) -> tf.Tensor:
    if not tf.is_tensor(weights):
        return tf.constant(resolve_weights(weights, window), dtype)
    weights = as_tensor("weights", weights)
    if tf.executing_eagerly():
        resolve_weights(weights.numpy(), window)
    elif not weights.shape.is_compatible_with(window):
        raise ValueError(f"weights must have the window's shape {window}, got {weights.shape}")
    return tf.ensure_shape(tf.cast(weights, dtype), window)


def _make_neibs_params(shape: Shape, *arguments: Any) -> DeferredParams:
    def build_params(shape: Shape) -> Patches:
        info, border = shapes.neibs_info(shape, *arguments)
        return Patches.from_geometry(info, "theano", border=border)

    return DeferredParams(build_params, shape)
