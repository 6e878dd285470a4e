"""Convolution, its transpose and bias on NumPy arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from voxwin import dtypes, ops, shapes
from voxwin.arguments import as_array, cache_shape_rule, is_lazy_array, read_corner
from voxwin.ops import TABLE, Broadcast, Convolution
from voxwin.plans.conv import ConvPlan
from voxwin.runtime.memory import Array
from voxwin.shapes import Bins, Geometry, Padding, PerAxis, Shape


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
) -> Array:
    """Cross-correlate ``x`` with a ``weight`` of shape ``(out, in / groups, *window)``.

    ``border`` is the padding mode. ``method="direct"`` disables the fast algorithms.
    """
    x, weight = as_array("x", x), as_array("weight", weight)
    bias = None if bias is None else as_array("bias", bias)
    args = stride, padding, dilation, groups, border, channels_last, method
    params = make_conv_params(x.shape, weight.shape, *args)
    return TABLE["conv"].run(params, (x, weight, bias))[0]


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
) -> Array:
    """The transpose of :func:`conv`, with a ``weight`` of shape ``(in, out / groups, *window)``.

    ``padding="same"`` multiplies each size by its stride.
    """
    x, weight = as_array("x", x), as_array("weight", weight)
    bias = None if bias is None else as_array("bias", bias)
    args = stride, padding, output_padding, dilation, groups, channels_last, method
    params = make_conv_transpose_params(x.shape, weight.shape, *args)
    return TABLE["conv_input"].run(params, (x, weight, bias))[0]


def conv_plan(
    x: ArrayLike,
    weight: ArrayLike,
    stride: PerAxis = 1,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    groups: int = 1,
    border: str = "zeros",
    channels_last: bool = False,
    method: str = "auto",
    form: str = "forward",
) -> ConvPlan:
    """The printable plan that :func:`conv` would use. No element of ``x`` or ``weight`` is read.

    ``form="input"`` and ``form="weight"`` give the plans of its gradients.
    """
    x, weight = _as_meta_array(x), _as_meta_array(weight)
    args = stride, padding, dilation, groups, border, channels_last, method
    params = make_conv_params(x.shape, weight.shape, *args)
    if not weight.size:
        raise ValueError(f"weight has shape {weight.shape}, so there is nothing to plan")
    return ops.get_conv_plan(params, form, x, weight)


def bias_add(x: ArrayLike, bias: ArrayLike, *, channels_last: bool = False) -> Array:
    """Add a 1-D ``bias`` along the channel axis, or broadcast one that has x's rank."""
    x, bias = as_array("x", x), as_array("bias", bias)
    dtypes.get_copy_dtype("x", x.dtype)
    dtypes.get_copy_dtype("bias", bias.dtype)
    bias = bias.reshape(shapes.get_bias_shape(x.shape, bias.shape, channels_last))
    float_names = ("float64", "float32", "float16", "bfloat16")
    is_supported = (
        x.dtype == bias.dtype and x.dtype.name in float_names and bias.size == max(bias.shape)
    )
    # NumPy's addition has less overhead, and supports every mix of dtypes and shapes.
    if x.size < 2**16 or not is_supported:
        return x + bias
    return TABLE["bias_add"].run(
        Broadcast(tuple(map(Bins, x.shape, bias.shape, strict=True))), (x, bias)
    )[0]


@cache_shape_rule
def make_conv_params(
    shape: Shape,
    weight_shape: Shape,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
    border: str,
    channels_last: bool,
    method: str,
) -> Convolution:
    kwargs = {"dilation": dilation, "groups": groups, "channels_last": bool(channels_last)}
    return _make_params(
        shapes.conv_info, shape, weight_shape, stride, padding, border, method, kwargs
    )


@cache_shape_rule
def make_conv_transpose_params(
    shape: Shape,
    weight_shape: Shape,
    stride: PerAxis,
    padding: Padding,
    output_padding: PerAxis,
    dilation: PerAxis,
    groups: int,
    channels_last: bool,
    method: str,
) -> Convolution:
    rule = shapes.conv_transpose_info
    kwargs = {"dilation": dilation, "groups": groups, "channels_last": bool(channels_last)}
    kwargs["output_padding"] = output_padding
    return _make_params(rule, shape, weight_shape, stride, padding, "zeros", method, kwargs)


def _make_params(
    rule: Callable[..., Geometry],
    shape: Shape,
    weight_shape: Shape,
    stride: PerAxis,
    padding: Padding,
    border: str,
    method: str,
    kwargs: dict[str, Any],
) -> Convolution:
    try:
        info = rule(shape, weight_shape, stride, padding, **kwargs)
    except ValueError as error:
        raise ValueError(f"{error}{_format_unbatched_hint(shape, weight_shape, kwargs)}") from None
    params = Convolution.from_geometry(info, border=border, method=method, promotes=True)
    params.check()
    return params


def _format_unbatched_hint(shape: Shape, weight_shape: Shape, kwargs: dict[str, Any]) -> str:
    """The hint to add to an error if the shapes suggest an unbatched ``x``, or else ``""``."""
    rank, weight_rank = len(shape), len(weight_shape)
    # A volume and its filter have the rank of a batch of signals, but seldom matching channels.
    channels = shape[-1 if kwargs["channels_last"] else 1] if rank == weight_rank == 3 else None
    if channels is not None and "output_padding" in kwargs:
        is_unbatched = channels != weight_shape[0]
    elif channels is not None:
        is_unbatched = channels != weight_shape[1] * kwargs["groups"]
    else:
        is_unbatched = 1 <= rank <= 3 and weight_rank in (rank, rank + 2)
    if not is_unbatched:
        return ""
    x = "x[None, ..., None]" if kwargs["channels_last"] else "x[None, None]"
    weight = " and weight[None, None]" if rank == weight_rank else ""
    return (
        ". A convolution needs batch and channel axes: "
        f"if x is an unbatched {('signal', 'image', 'volume')[rank - 1]}, pass {x}{weight}"
    )


def _as_meta_array(value: Any) -> Array:
    """An array with the shape, strides and dtype of ``value``. A lazy ``value`` is not loaded."""
    if not is_lazy_array(value):
        return np.asarray(value)
    if getattr(value, "chunks", None):  # reading any element would load a whole chunk
        return ops.make_meta_array(tuple(value.shape), value.dtype)
    sample = read_corner(value)
    return ops.make_meta_array(tuple(value.shape), sample.dtype, sample.strides)
