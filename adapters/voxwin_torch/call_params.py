"""Builds a ``Call`` from PyTorch's arguments, with the memory formats of the native op."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from voxwin import ops, shapes
from voxwin_torch import arguments, private
from voxwin_torch.arguments import Adaptive, Convolution, Window
from voxwin_torch.bridge import Call


def is_channels_last(x: Tensor) -> bool:
    return _has_channels_last_strides(x.shape, x.stride())


def _has_channels_last_strides(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether PyTorch reads these strides as channels-last: they grow from C through W to N."""
    min_stride = strides[1]
    for axis in (1, *range(len(sizes) - 1, 1, -1)):
        if strides[axis] < min_stride or min_stride == 0:
            return False
        min_stride = strides[axis] * sizes[axis]
    return bool(strides[0] >= min_stride and min_stride != strides[1])


def _is_channels_last_operand(x: Tensor) -> bool:
    """``is_channels_last`` for a convolution, which views a 1-D operand as 2-D with height 1."""
    if x.dim() != 3:
        return is_channels_last(x)
    (batch, channels, length), strides = x.shape, x.stride()
    row_strides = (*strides[:2], length * strides[2], strides[2])
    return _has_channels_last_strides((batch, channels, 1, length), row_strides)


def build_conv(x: Tensor, weight: Tensor, bias: Tensor | None, conv_args: Convolution) -> Call:
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.dtype != x.dtype:
            raise TypeError(f"{name} is {tensor.dtype}, but input is {x.dtype}")
    info, border = (
        conv_args.get_geometry(x.shape, weight.shape),
        arguments.parse_padding_mode(conv_args.padding_mode),
    )
    params = ops.Convolution.from_geometry(info, border=border, method=conv_args.method)
    params.check()
    input_last = is_channels_last(x)
    # The native op makes its input contiguous in 1-D and with circular padding.
    keeps_strides = (x.dim() > 3 or x.is_contiguous()) and conv_args.padding_mode != "circular"
    weight_last = _is_channels_last_operand(weight)
    result_last = weight_last or (keeps_strides and _is_channels_last_operand(x))
    # Only oneDNN preserves the layout in 3-D. User code may rely on either layout.
    if result_last and x.dim() == 5 and not torch.compiler.is_compiling():
        result_last = private.keeps_channels_last(x, weight, params, conv_args.transposed)
    if conv_args.transposed:
        return Call(params, result_last, input_last, weight_last)
    return Call(params, input_last, result_last, weight_last)


def build_select(x: Tensor, window: Window | Adaptive, kind: str, indices: str) -> Call:
    """``indices`` are "returned", "saved" for a derivative, or "unused"."""
    axes, channels_last = window.get_axes(x.shape[2:]), is_channels_last(x)
    if isinstance(window, Adaptive):
        keeps_layout = x.dim() < 5
    else:
        keeps_layout = x.dim() > 3 or indices != "unused"
    long_indices = indices == "returned" or ops.needs_long_indices(axes)
    params = ops.Selection(axes, kind, False, long_indices, window.border, window.skip_nan)
    params.check()
    return Call(params, channels_last, channels_last and keeps_layout)


def build_average(x: Tensor, window: Window | Adaptive, include_pad: bool, divisor: Any) -> Call:
    divisor_args = bool(include_pad), arguments.parse_divisor(divisor)
    params = ops.Averaging(window.get_axes(x.shape[2:]), *divisor_args, border=window.border)
    params.check()
    channels_last = is_channels_last(x)
    return Call(params, channels_last, channels_last and x.dim() < 5)


def build_unpool(y: Tensor, indices: Tensor, window: Window, output_size: Any) -> Call:
    return build_unpool_from_axes(y, window.get_unpool_axes(y.shape[2:], output_size))


def build_unpool_from_axes(y: Tensor, axes: tuple[shapes.Bins, ...]) -> Call:
    channels_last = is_channels_last(y)
    return Call(ops.Selection(axes), channels_last and y.dim() == 4, channels_last)


def _build_patches(info: shapes.Geometry, border: str, order: str) -> Call:
    params = ops.Patches.from_geometry(info, order, flat=order == "pytorch", border=border)
    params.check()
    return Call(params)


def build_unfold(x: Tensor, window: Window, padding_mode: str) -> Call:
    *args, dilation = window.expand_args(x.dim() - 2)
    info = shapes.unfold_info(x.shape, *args, dilation=dilation)
    return _build_patches(info, arguments.parse_padding_mode(padding_mode), "pytorch")


def build_fold(columns: Tensor, window: Window, sizes: Sequence[int], padding_mode: str) -> Call:
    arguments.check_sizes("output_size", sizes)
    *args, dilation = window.expand_args(len(sizes))
    info = shapes.fold_info(columns.shape, sizes, *args, dilation=dilation)
    return _build_patches(info, arguments.parse_padding_mode(padding_mode), "pytorch")


def build_images2neibs(x: Tensor, neib_shape: Any, neib_step: Any, mode: str) -> Call:
    arguments.check_not_traced(neib_shape, neib_step)
    return _build_patches(*shapes.neibs_info(x.shape, neib_shape, neib_step, mode), "theano")


def build_neibs2images(
    neibs: Tensor, neib_shape: Any, original_shape: Sequence[int], mode: str
) -> Call:
    arguments.check_not_traced(neib_shape)
    arguments.check_sizes("original_shape", original_shape)
    info = shapes.images_info(neibs.shape, neib_shape, original_shape, mode, "input")
    return _build_patches(info, "zeros", "theano")


def build_image_patches(x: Tensor, sizes: Any, strides: Any, rates: Any, auto_pad: str) -> Call:
    arguments.check_not_traced(sizes, strides, rates)
    info = shapes.image_patches_info(x.shape, sizes, strides, rates, auto_pad)
    return _build_patches(info, "zeros", "openvino")


def require(condition: Any) -> None:
    """For calls without extensions: failure falls back to the native op, which reports errors."""
    if not condition:
        raise ValueError("unsupported arguments; the call falls back to the native op")


def none_on_error(builder: Callable[..., Call]) -> Callable[..., Call | None]:
    """Wrap ``builder`` to return None instead of raising."""

    def try_build(*args: Any) -> Call | None:
        try:
            return builder(*args)
        except ValueError, TypeError, RuntimeError, IndexError:
            return None

    return try_build


def has_channels_last_format(x: Tensor) -> bool:
    """Whether PyTorch suggests a channels-last memory format, which needs rank 4 or 5."""
    return x.dim() in (4, 5) and is_channels_last(x)


def _build_norm(
    x: Tensor,
    vectors: Sequence[Any],
    groups: int,
    across_batch: bool,
    eps: float,
    channels_last: bool,
) -> Call:
    require(x.dim() > 1 and x.dtype in arguments.FLOAT_DTYPES and x.numel() > 0 and eps > 0)
    present = [vector for vector in vectors if vector is not None]
    for vector in present:
        require(vector.shape == x.shape[1:2] and vector.dtype == present[0].dtype)
        require(vector.dtype == x.dtype or (vector.dtype, x.dtype.itemsize) == (torch.float32, 2))
    shape = x.shape if x.dim() <= 5 else (*x.shape[:4], math.prod(x.shape[4:]))
    return Call(ops.Normalization.from_shape(shape, groups, across_batch, eps), channels_last)


def _require_statistics(
    mean: Any, variance: Any, use_input_stats: bool, element_count: int
) -> None:
    require((mean is None) == (variance is None))
    require(element_count > 1 if use_input_stats else mean is not None)


@none_on_error
def build_batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *args: Any
) -> Call:
    training, eps = args
    require(x.dim() > 1)
    _require_statistics(mean, variance, training, x.shape[0] * math.prod(x.shape[2:]))
    is_dense_last = x.dim() in (4, 5) and x.movedim(1, -1).is_contiguous()
    channels_last = (is_dense_last or has_channels_last_format(x)) and not x.is_contiguous()
    return _build_norm(x, (weight, bias, mean, variance), x.shape[1], True, eps, channels_last)


@none_on_error
def build_instance_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *args: Any
) -> Call:
    """The native result is contiguous for any input layout."""
    use_input_stats, eps = args
    require(x.dim() > 2)
    _require_statistics(mean, variance, use_input_stats, math.prod(x.shape[2:]))
    vectors = weight, bias, mean, variance
    return _build_norm(x, vectors, x.shape[1], not use_input_stats, eps, False)


@none_on_error
def build_group_norm(x: Tensor, weight: Any, bias: Any, groups: int, eps: float) -> Call:
    require(x.dim() > 1 and type(groups) is int and groups > 0 and x.shape[1] % groups == 0)
    require(x.numel() > groups)  # PyTorch rejects one element per group at batch size 1.
    return _build_norm(x, (weight, bias), groups, False, eps, has_channels_last_format(x))


def build_resample(
    x: Tensor, counts: Sequence[int], mode: str, align_corners: bool, scales: Sequence[Any]
) -> Call:
    """``scales`` has a factor or None for each axis."""
    require(x.dim() == len(counts) + 2 and x.dtype in arguments.FLOAT_DTYPES and x.numel() > 0)
    require(all([count > 0 for count in counts]))
    require(all([scale is None or 0 < scale < math.inf for scale in scales]))
    # PyTorch has two kernels for the nearest modes, which round differently.
    is_dense_last = x.dim() > 3 and x.shape[1] > 3 and x.movedim(1, -1).is_contiguous()
    vectorized = bool(mode == "linear" or is_dense_last or (x.dim() == 4 and sum(counts) <= 128))
    axes = tuple([shapes.Bins(n, count) for n, count in zip(x.shape[2:], counts, strict=True)])
    factors, channels_last = (
        tuple([float(scale or 0) for scale in scales]),
        has_channels_last_format(x),
    )
    return Call(
        ops.Resampling(axes, mode, align_corners, factors, vectorized), channels_last, channels_last
    )


@none_on_error
def build_interpolate(
    x: Tensor, size: Any, factor: Any, mode: str, align_corners: Any, recompute: Any, antialias: Any
) -> Call:
    """The arguments of ``interpolate``."""
    rank, is_linear = x.dim() - 2, mode in arguments.LINEAR_MODES
    require(1 <= rank <= 3 and (size is None) != (factor is None) and not antialias)
    require(mode in ("nearest", "nearest-exact", arguments.LINEAR_MODES[rank - 1]))
    require(align_corners is None or (is_linear and isinstance(align_corners, bool)))
    values = size if factor is None else factor
    values = list(values) if arguments.is_list(values) else [values] * rank
    if factor is None:
        require(not recompute and all([isinstance(n, (int, torch.SymInt)) for n in values]))
        counts = values
    else:
        require(len(values) == rank and all([isinstance(f, (int, float)) for f in values]))
        require(all([0 < f < shapes.MAX_INT32 for f in values]))
        pairs = zip(x.shape[2:], values, strict=True)
        counts = [n * int(f) if int(f) == f else torch.sym_int(n * f) for n, f in pairs]
    scales = [None] * rank if factor is None or recompute else values
    return build_resample(x, counts, "linear" if is_linear else mode, bool(align_corners), scales)
