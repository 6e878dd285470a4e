"""Lowers every op to native ops, for other devices, export and dtypes without a kernel.

A call that a native op accepts is forwarded with the caller's arguments, so it behaves as in the
native model. Extensions come from ``ops.decompositions``. Sizes may be symbolic or traced, so no
result depends on a branch over one. All tensors are batched.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxwin import shapes
from voxwin.ops import Averaging, Patches, Selection, decompositions
from voxwin.shapes import Axis
from voxwin_torch import arguments, call_params
from voxwin_torch.arguments import Adaptive, Convolution, Window, expand_tuple
from voxwin_torch.dispatch import is_exporting


def _create_backend_ops(like: Tensor) -> decompositions.BackendOps:
    """PyTorch's ops for ``voxwin.ops.decompositions``, on the device of ``like``."""

    def prepend(x: Tensor, fill: Any) -> Tensor:
        return torch.cat([x.new_full((x.shape[0], 1, x.shape[2]), fill), x], 1)

    def take(x: Tensor, positions: Tensor) -> Tensor:
        return x.index_select(1, positions.flatten()).view(x.shape[0], *positions.shape, x.shape[2])

    def add_at(x: Tensor, positions: Tensor, count: Any) -> Tensor:
        sums = x.new_zeros((x.shape[0], count, x.shape[2]))
        return sums.scatter_add(1, positions[:, None].expand_as(x), x)

    return decompositions.BackendOps(
        shape=lambda x: tuple(x.shape),
        reshape=torch.reshape,
        permute=torch.permute,
        broadcast=lambda x, shape: x.expand(shape),
        detach=torch.detach,
        where=torch.where,
        long=lambda value: value.long() if isinstance(value, Tensor) else value,
        arange=lambda stop: torch.arange(stop, device=like.device),
        prepend=prepend,
        take=take,
        take_along_axis=lambda x, indices: x.gather(1, indices),
        scatter_add=add_at,
        sum=lambda x: x.sum(2),
        max=lambda x: x.amax(2),
        min=lambda x: x.amin(2),
        sort_descending=lambda x: x.sort(2, descending=True).values,
    )


def _to_signed(x: Tensor) -> Tensor:
    """PyTorch supports few ops besides casts on uint16, uint32 and uint64."""
    return x.long() if x.dtype in (torch.uint16, torch.uint32, torch.uint64) else x


def _to_accumulator_dtype(x: Tensor) -> Tensor:
    """Cast ``x`` to the dtype in which it is summed."""
    return x.float() if x.is_floating_point() and x.dtype.itemsize == 2 else _to_signed(x)


def _to_channels_last(x: Tensor) -> Tensor:
    return _to_signed(x).movedim(1, x.dim() - 1)


def _to_channels_first(x: Tensor, dtype: torch.dtype) -> Tensor:
    last_axis = x.dim() - 1  # The older ONNX exporter would write -1 into its permutation.
    return x.movedim(last_axis, 1).contiguous().to(dtype)


def _get_native_op(name: str, x: Tensor) -> Any:
    return getattr(F, f"{name}{x.dim() - 2}d")


def _has_native_pool_dtype(x: Tensor) -> bool:
    """Whether native pooling supports the dtype of ``x`` on every device."""
    return x.is_floating_point() or x.is_quantized


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, conv_args: Convolution) -> Tensor:
    if conv_args.transposed:
        return _conv_transpose(x, weight, bias, conv_args)
    conv = _get_native_op("conv", x)
    if conv_args.is_native() and conv_args.padding_mode == "zeros":
        return conv(
            x,
            weight,
            bias,
            conv_args.stride,
            conv_args.padding,
            conv_args.dilation,
            conv_args.groups,
        )
    axes = conv_args.get_geometry(x.shape, weight.shape).axes
    padded = _pad(x, axes, arguments.parse_padding_mode(conv_args.padding_mode))
    return conv(padded, weight, bias, conv_args.stride, 0, conv_args.dilation, conv_args.groups)


def _conv_transpose(
    x: Tensor, weight: Tensor, bias: Tensor | None, conv_args: Convolution
) -> Tensor:
    conv, rest = _get_native_op("conv_transpose", x), (conv_args.groups, conv_args.dilation)
    if conv_args.is_native():
        return conv(
            x, weight, bias, conv_args.stride, conv_args.padding, conv_args.output_padding, *rest
        )
    out = conv(x, weight, None, conv_args.stride, 0, 0, *rest)
    # Treat each position of `out` as a one-tap patch, and fold the padding onto its source.
    pairs = zip(conv_args.get_geometry(x.shape, weight.shape).axes, out.shape[2:], strict=True)
    axes = tuple([Axis(a.size, 1, 1, 1, a.before, a.after, count) for a, count in pairs])
    out = fold_patches(
        out,
        Patches(axes, out.shape[1], border=arguments.parse_padding_mode(conv_args.padding_mode)),
    )
    if bias is None:
        return out
    return out + bias.to(out.dtype).view(shapes.get_bias_shape(out.shape, bias.shape))


def select(x: Tensor, window: Window | Adaptive, kind: str, index_use: str) -> Any:
    """Max, min, median or mode pooling. Also gives indices if ``index_use`` is "returned"."""
    return_indices = index_use == "returned"
    if _has_native_pool_dtype(x) and isinstance(window, Adaptive):
        return _get_native_op("adaptive_max_pool", x)(x, window.output_size, return_indices)
    if (
        _has_native_pool_dtype(x)
        and isinstance(window, Window)
        and window.is_native_pool(x.dim() - 2)
    ):
        if kind == "max":
            return _run_native_max_pool(x, window, return_indices)
        if kind == "min":
            values, indices = _run_native_max_pool(-x, window, True)
            return (-values, indices) if return_indices else -values
    params = Selection(
        window.get_axes(x.shape[2:]), kind, True, True, window.border, window.skip_nan
    )
    params.check()
    values, indices = _select_composed(x, params)
    values = _to_channels_first(values, x.dtype)
    return (values, _to_channels_first(indices, torch.int64)) if return_indices else values


def _select_composed(x: Tensor, params: Selection) -> tuple[Tensor, Tensor]:
    """Integers are compared as int64, which every device can do."""
    xp, keys = _create_backend_ops(x), _to_channels_last(x)
    if x.is_floating_point():
        return decompositions.select(xp, params, keys, -math.inf, math.inf)
    if x.dtype == torch.bool:
        return decompositions.select(xp, params, keys.long(), 0, 1)
    if x.dtype != torch.uint64:
        limits = torch.iinfo(x.dtype)
        return decompositions.select(xp, params, keys.long(), limits.min, limits.max)
    top_bit = -(2**63)  # Flipping it maps between uint64's order and int64's.
    values, indices = decompositions.select(xp, params, keys ^ top_bit, top_bit, ~top_bit, top_bit)
    return values ^ top_bit, indices


def _run_native_max_pool(x: Tensor, window: Window, return_indices: bool) -> Any:
    args = (window.kernel_size, window.get_stride(), window.padding, window.dilation)
    ceil_mode = window.get_rounding() == "ceil"
    return _get_native_op("max_pool", x)(
        x, *args, ceil_mode=ceil_mode, return_indices=return_indices
    )


def average(
    x: Tensor, window: Window | Adaptive, count_include_pad: bool, divisor: int | None
) -> Tensor:
    if isinstance(window, Adaptive):
        return _get_native_op("adaptive_avg_pool", x)(x, window.output_size)
    if _has_native_pool_dtype(x) and window.is_native_average(x.shape[2:], divisor):
        args = (
            window.kernel_size,
            window.get_stride(),
            window.padding,
            window.get_rounding() == "ceil",
        )
        override = () if divisor is None else (divisor,)
        return _get_native_op("avg_pool", x)(x, *args, count_include_pad, *override)
    divisor_args = bool(count_include_pad), arguments.parse_divisor(divisor)
    params = Averaging(window.get_axes(x.shape[2:]), *divisor_args, True, window.border)
    params.check()
    sums, divisors = decompositions.compute_average_terms(
        _create_backend_ops(x), params, _to_channels_last(_to_accumulator_dtype(x))
    )
    rounding = None if x.is_floating_point() else "trunc"
    return _to_channels_first(torch.div(sums, divisors, rounding_mode=rounding), x.dtype)


def unpool(y: Tensor, indices: Tensor, window: Window, output_size: Any) -> Tensor:
    is_native = (
        y.is_floating_point() and not window.is_dilated() and window.is_native_pool(y.dim() - 2)
    )
    # The native op gives overwritten elements a gradient, so it is used only for export.
    if is_native and is_exporting() and not torch.jit.is_tracing():
        args = [
            expand_tuple(value, y.dim() - 2) for value in (window.kernel_size, window.get_stride())
        ]
        padding = expand_tuple(window.padding, y.dim() - 2)
        sizes = None if output_size is None else list(output_size[2 - y.dim() :])
        return _get_native_op("max_unpool", y)(y, indices.long(), *args, padding, sizes)
    sizes = [axis.size for axis in window.get_unpool_axes(y.shape[2:], output_size)]
    # Each position reads the last window that indexes it. Position 0 collects the -1 indices.
    positions = indices.flatten(2).long() + 1
    windows = torch.arange(positions.shape[2], device=y.device).expand_as(positions)
    last_window = positions.new_full((*y.shape[:2], math.prod(sizes) + 1), decompositions.NO_INDEX)
    last_window = last_window.scatter_reduce(2, positions, windows, "amax")[..., 1:]
    out = decompositions.take(
        _create_backend_ops(y), _to_channels_last(y.flatten(2)), _to_channels_last(last_window), 0
    )
    return _to_channels_first(out, y.dtype).view(*y.shape[:2], *sizes)


def unfold(x: Tensor, window: Window, padding_mode: str) -> Tensor:
    if _is_native_patch_call(x, x.dim() - 2, window, padding_mode):
        return F.unfold(x, *_get_native_patch_args(window))
    return extract_patches(x, call_params.build_unfold(x, window, padding_mode).params)


def fold(columns: Tensor, window: Window, sizes: Sequence[Any], padding_mode: str) -> Tensor:
    if _is_native_patch_call(columns, len(sizes), window, padding_mode):
        return F.fold(columns, tuple(sizes), *_get_native_patch_args(window))
    return fold_patches(
        columns, call_params.build_fold(columns, window, sizes, padding_mode).params
    )


def _is_native_patch_call(x: Tensor, rank: int, window: Window, padding_mode: str) -> bool:
    has_no_extension = padding_mode == "zeros" and arguments.is_symmetric(window.padding)
    return has_no_extension and rank == 2 and x.is_floating_point() and x.dtype.itemsize > 1


def _get_native_patch_args(window: Window) -> list[Any]:
    args = (window.kernel_size, window.dilation, window.padding, window.get_stride())
    return [expand_tuple(value, 2) for value in args]


def extract_patches(x: Tensor, params: Patches) -> Tensor:
    """Extract patches in the order that ``params`` specifies."""
    return (
        decompositions.unfold(_create_backend_ops(x), params, _to_channels_last(x))
        .contiguous()
        .to(x.dtype)
    )


def fold_patches(patches: Tensor, params: Patches) -> Tensor:
    """Sum ``patches``, in the order that ``params`` specifies, into their source positions."""
    terms = _to_accumulator_dtype(patches)
    return _to_channels_first(
        decompositions.fold(_create_backend_ops(patches), params, terms), patches.dtype
    )


def _pad(x: Tensor, axes: Sequence[Axis], border: str) -> Tensor:
    pads = arguments.get_pad_widths(axes)
    if border == "zeros":
        return F.pad(x, pads)
    modes = [mode for mode, name in arguments.NATIVE_BORDERS.items() if name == border]
    # Native modes reflect or wrap only once. Half the extent bounds size-dependent padding.
    widths = [max(a.before, a.after) if isinstance(a.after, int) else a.extent // 2 for a in axes]
    if modes and all([width < axis.size for width, axis in zip(widths, axes, strict=True)]):
        return F.pad(x, pads, modes[0])
    return _to_channels_first(
        decompositions.pad(_create_backend_ops(x), _to_channels_last(x), axes, border), x.dtype
    )
