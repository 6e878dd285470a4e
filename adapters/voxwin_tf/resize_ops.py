"""Nearest and linear resampling of one to three axes."""

from typing import Any

import tensorflow as tf

from voxwin import shapes
from voxwin.ops import Resampling
from voxwin.shapes import Bins, Shape
from voxwin_tf import arguments
from voxwin_tf.arguments import DataLayout, TensorLike, as_tensor, disable_autograph
from voxwin_tf.deferred import DeferredParams, get_dims
from voxwin_tf.dispatch import apply_op

_METHODS = ("nearest", "linear", "bilinear", "trilinear")


@disable_autograph
def upsample(
    input: TensorLike,
    factors: Any,
    method: str = "nearest",
    data_format: str | None = None,
    name: str | None = None,
) -> tf.Tensor:
    """Enlarge the spatial axes by integer ``factors``, like Keras's upsampling layers."""
    with tf.name_scope(name or "upsample"):
        x, layout, sizes = _prepare_input(input, method, data_format)
        factors = layout.parse_per_axis("factors", factors)

        def build_params(sizes: Shape) -> Resampling:
            return Resampling.from_factors(
                sizes, factors, method != "nearest", layout.channels_last
            )

        return apply_op(DeferredParams(build_params, sizes), "resample", x)


@disable_autograph
def resize(
    input: TensorLike,
    size: Any,
    method: str = "linear",
    data_format: str | None = None,
    name: str | None = None,
    *,
    align_corners: bool = False,
) -> tf.Tensor:
    """``tf.image.resize`` without antialiasing, at any rank, and in the input's dtype."""
    with tf.name_scope(name or "resize"):
        x, layout, sizes = _prepare_input(input, method, data_format)
        mode = "nearest-exact" if method == "nearest" else "linear"

        def build_params(sizes: Shape, output_sizes: Shape) -> Resampling:
            axes = tuple(map(Bins, sizes, output_sizes, strict=True))
            return Resampling(axes, mode, bool(align_corners), channels_last=layout.channels_last)

        output_sizes = arguments.parse_sizes("size", size, layout.rank, minimum=1)
        return apply_op(DeferredParams(build_params, sizes, output_sizes), "resample", x)


def _prepare_input(
    value: TensorLike, method: str, data_format: str | None
) -> tuple[tf.Tensor, DataLayout, Shape]:
    x = as_tensor("input", value)
    if shapes.check_choice("method", method, _METHODS) != "nearest" or x.dtype.is_complex:
        arguments.check_float("input", x)
    x, layout = arguments.resolve_layout("input", x, data_format)
    return x, layout, shapes.split_shape(get_dims(x), layout.channels_last)[2]
