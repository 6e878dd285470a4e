"""Builds a ``Call`` from an ATen op's arguments, or returns None to fall back to the native op.

A call falls back if the rule in ``ops.fallback`` says so, or if the native op might reject it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from voxwin import ops, shapes
from voxwin.ops.fallback import get_fallback_reason
from voxwin_torch import call_params, private
from voxwin_torch.arguments import FLOAT_DTYPES, Adaptive, Convolution, Window, as_batch
from voxwin_torch.bridge import NUMPY_DTYPES, Call
from voxwin_torch.call_params import require

Builder = Callable[..., Any]


def with_fallback(builder: Builder) -> Callable[..., Call | None]:
    """Wrap ``builder`` to return None if it raises or the fallback rule applies."""

    try_build = call_params.none_on_error(builder)

    @functools.wraps(builder)
    def build_or_fall_back(x: Tensor, *args: Any) -> Call | None:
        call = try_build(x, *args) if x.dtype in FLOAT_DTYPES and x.numel() else None
        if call is None:
            return None
        shape: Any = x.shape
        if x.dim() < len(call.params.axes) + 2:  # An unbatched input has no memory format.
            if x.dim() == 4 and call_params.is_channels_last(x):  # PyTorch may read a 2-D format.
                return None
            shape, call = (1, *shape), Call(call.params)
        # For batch and instance norm, args[-2:] is (use_input_stats, eps).
        given_stats = isinstance(call.params, ops.Normalization) and args[-2] is False
        return (
            None
            if get_fallback_reason(call.params, shape, NUMPY_DTYPES[x.dtype], given_stats)
            else call
        )

    return build_or_fall_back


def _require_like(tensor: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> None:
    require(tensor.dtype == dtype and tensor.shape == tuple(shape))


def _build_conv(x: Tensor, weight: Tensor, bias: Any, method: str, *args: Any) -> Call:
    stride, padding, dilation, transposed, output_padding, groups = args
    private.check_convolution(x, weight, bias, *args)
    require(weight.numel() and (transposed or not any(output_padding)))
    conv_args = transposed, stride, padding, output_padding, dilation, groups
    call = call_params.build_conv(x, weight, bias, Convolution(*conv_args, "zeros", method))
    channels_last = call.src_last if transposed else call.dst_last
    # The native op returns both gradients in the result's layout.
    return Call(call.params, channels_last, channels_last, channels_last)


build_conv = with_fallback(_build_conv)


@with_fallback
def build_conv_backward(x: Tensor, weight: Tensor, dy: Tensor, method: str, *args: Any) -> Call:
    call = _build_conv(x, weight, None, method, *args)
    result = ops.TABLE["conv_input" if args[3] else "conv"].results[0]
    _require_like(dy, x.dtype, result.shape(call.params, x.shape))
    return call


def _build_max_window(
    x: Tensor, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
) -> Window:
    window = Window(size, stride, padding, dilation, ceil)
    require(window.is_native_pool(x.dim() - 2))
    # A larger dilation can skip every element, and the native op then returns an invalid index.
    require(all([axis.dilation <= axis.size for axis in window.get_axes(x.shape[2:])]))
    return window


def build_max_pool(x: Tensor, rank: int, *args: Any) -> Call:
    x = as_batch(x, rank)
    return call_params.build_select(x, _build_max_window(x, *args), "max", "returned")


@with_fallback
def build_max_values(x: Tensor, rank: int, saved: bool, *args: Any) -> Call:
    x = as_batch(x, rank)
    return call_params.build_select(
        x, _build_max_window(x, *args), "max", "saved" if saved else "unused"
    )


def _build_adaptive(x: Tensor, rank: int, output_size: Sequence[int]) -> Adaptive:
    require(len(output_size) == rank and min(output_size) > 0)
    return Adaptive(output_size)


def build_adaptive_max_pool(x: Tensor, rank: int, output_size: Sequence[int]) -> Call:
    return call_params.build_select(
        as_batch(x, rank), _build_adaptive(x, rank, output_size), "max", "returned"
    )


def build_adaptive_avg_pool(x: Tensor, rank: int, output_size: Sequence[int]) -> Call:
    return call_params.build_average(
        as_batch(x, rank), _build_adaptive(x, rank, output_size), False, None
    )


def build_avg_pool(
    x: Tensor,
    rank: int,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Call:
    x, window = as_batch(x, rank), Window(size, stride, padding, 1, ceil)
    require(window.is_native_average(x.shape[2:], divisor) and (rank == 2 or x.itemsize > 2))
    return call_params.build_average(x, window, count_include_pad, divisor)


@with_fallback
def build_pool_backward(x: Tensor, dy: Tensor, rank: int, forward: Builder, *args: Any) -> Call:
    """``args`` is empty for an adaptive pool, whose ``output_size`` comes from ``dy``."""
    call = forward(x, rank, *(args or [dy.shape[-rank:]]))
    _require_like(dy, x.dtype, [*x.shape[:-rank], *[axis.count for axis in call.params.axes]])
    return call._replace(src_last=call.dst_last)


def build_max_backward(x: Tensor, dy: Tensor, indices: Tensor, *args: Any) -> Call | None:
    call = build_pool_backward(x, dy, *args)
    valid = call and indices.dtype == torch.int64 and indices.shape == dy.shape
    return call._replace(params=call.params.allow_any_index()) if call and valid else None


@with_fallback
def build_unpool(y: Tensor, indices: Tensor, rank: int, sizes: Sequence[int], *window: Any) -> Call:
    """Only the 3-D op has a stride and a padding, which it validates but does not use."""
    _require_like(indices, torch.int64, y.shape)
    require(len(sizes) == rank and min(sizes) > 0)
    require(all([len(arg) == 3 for arg in window]) and (rank == 2 or min(window[0]) > 0))
    y = as_batch(y, rank)
    return call_params.build_unpool_from_axes(
        y, tuple(map(shapes.Bins, sizes, y.shape[2:], strict=True))
    )


build_batch_norm = with_fallback(call_params.build_batch_norm)
build_instance_norm = with_fallback(call_params.build_instance_norm)


@with_fallback
def build_batch_norm_backward(x: Tensor, dy: Tensor, weight: Any, *args: Any) -> Call | None:
    _require_like(dy, x.dtype, x.shape)
    require(args[0] is not None)
    call = call_params.build_batch_norm(x, weight, None, *args)
    return call and call._replace(src_last=call_params.has_channels_last_format(x))


def _build_group_norm(x: Tensor, weight: Any, bias: Any, *args: Any) -> Call | None:
    *sizes, groups, eps = args
    require(sizes == [*x.shape[:2], math.prod(x.shape[2:])])
    return call_params.build_group_norm(x, weight, bias, groups, eps)


build_group_norm = with_fallback(_build_group_norm)


@with_fallback
def build_group_norm_backward(
    x: Tensor, dy: Tensor, weight: Any, mean: Any, rstd: Any, *args: Any
) -> Any:
    _require_like(dy, x.dtype, x.shape)
    dtype = mean.dtype if weight is None else weight.dtype
    for statistic in mean, rstd:
        _require_like(statistic, dtype, (len(x), args[3]))
    require(dtype == x.dtype or (dtype == torch.float32 and x.itemsize == 2))
    return _build_group_norm(x, weight, None, *args, 1.0)  # The gradient does not read eps.


def _parse_upsample_args(mode: str, rank: int, args: Sequence[Any]) -> tuple[bool, Sequence[Any]]:
    """``align_corners``, which only the linear ops have, and a factor or None for each axis."""
    align_corners, *scales = args if mode == "linear" else (False, *args)
    return align_corners, [*scales, *[None] * (rank - len(scales))]


@with_fallback
def build_upsample(x: Tensor, mode: str, counts: Sequence[int], *args: Any) -> Call:
    return call_params.build_resample(
        x, counts, mode, *_parse_upsample_args(mode, len(counts), args)
    )


@with_fallback
def build_upsample_backward(dy: Tensor, mode: str, counts: Any, shape: Any, *args: Any) -> Call:
    require(len(shape) == dy.dim() and min(shape) > 0 and [*shape[:2], *counts] == [*dy.shape])
    call = call_params.build_resample(
        dy, counts, mode, *_parse_upsample_args(mode, len(counts), args)
    )
    # The native gradient always rounds like the vectorized forward kernel.
    params = call.params._replace(
        axes=tuple(map(shapes.Bins, shape[2:], counts, strict=True)), vectorized=True
    )
    return Call(params, call.dst_last and (dy.dim() == 4 or mode == "linear"))
