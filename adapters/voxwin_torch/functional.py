"""``torch.nn.functional``'s convolutions, pools, patches, norms and upsampling, on voxwin.

Names, arguments and defaults are PyTorch's; extensions are keyword-only. Everywhere, ``padding``
may also be a ``(before, after)`` pair for each axis, or a name such as ``"same"``.
"""

import functools
import inspect
import math
import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from voxwin import shapes
from voxwin.ops import PoolMask
from voxwin.shapes import Padding, PerAxis
from voxwin_torch import (
    arguments,
    blending,
    call_params,
    dispatch,
    lowering,
    norms,
    operators,
    private,
)
from voxwin_torch.arguments import Adaptive, Convolution, Window, check_tensor
from voxwin_torch.bridge import Call, call_fork_safe
from voxwin_torch.dispatch import Request
from voxwin_torch.errors import as_runtime_error

type OutputSize = int | Sequence[int | None]


def _make_public[**Parameters](
    front_end: Callable[Parameters, Request], rank: int | None = None
) -> Callable[Parameters, Tensor]:
    """Create the public function that executes the request that ``front_end`` returns.

    Tensor subclasses, modes and ``torch.fx`` see one call, as for a native function. With a spatial
    ``rank``, an unbatched input gets a batch axis before ``front_end`` sees it.
    """
    build_request: Any = front_end

    @functools.wraps(front_end)
    def public(input: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            # A weight subclass gets the native op, unless the weight is an FX proxy.
            relevant_args = (
                (input, *args, *kwargs.values()) if private.is_fx_tracing() else (input,)
            )
            if has_torch_function(relevant_args):
                return handle_torch_function(public, relevant_args, input, *args, **kwargs)
        try:
            check_tensor("input", input)
            x = input if rank is None else arguments.as_batch(input, rank)
            if torch.jit.is_tracing():
                # Checks read traced sizes as numbers. Results use them only as tensors.
                with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
                    request = build_request(x, *args, **kwargs)
                    out = dispatch.resolve_request(request)()
            else:
                request = build_request(x, *args, **kwargs)
                out = dispatch.resolve_request(request)()
        except (ValueError, TypeError) as error:
            raise as_runtime_error(error) from None
        out = out if request.postprocess is None else request.postprocess(out)
        return out if x is input else _squeeze_batch(out)

    public.__signature__ = inspect.signature(front_end).replace(return_annotation=Tensor)  # type: ignore[attr-defined]
    return cast(Callable[Parameters, Tensor], public)


def _make_rank_variants[**Parameters](
    name: str, front_end: Callable[Parameters, Request]
) -> list[Callable[Parameters, Any]]:
    """The 1-D, 2-D and 3-D variants of a function."""
    variants = [_make_public(front_end, rank) for rank in (1, 2, 3)]
    for rank, variant in enumerate(variants, 1):
        variant.__name__ = variant.__qualname__ = f"{name}{rank}d"
    return variants


def _squeeze_batch(out: Any) -> Any:
    return (out[0].squeeze(0), out[1].squeeze(0)) if isinstance(out, tuple) else out.squeeze(0)


def _get_values(out: Any) -> Tensor:
    return out[0] if isinstance(out, tuple) else out


def _autocast(tensor: Any, dtype: torch.dtype) -> Any:
    eligible = tensor is not None and tensor.is_floating_point() and tensor.dtype != torch.float64
    return call_fork_safe(tensor.to, dtype) if eligible else tensor


def _autocast_to_float32(x: Tensor) -> Tensor:
    """For the native ops that CPU autocast runs in float32: most 3-D pools, and unpooling."""
    return _autocast(x, torch.float32) if x.is_cpu and torch.is_autocast_enabled("cpu") else x


def _request_conv(x: Tensor, weight: Tensor, bias: Any, conv_args: Convolution) -> Request:
    check_tensor("weight", weight)
    if bias is not None:
        check_tensor("bias", bias)
    if x.is_quantized:
        raise TypeError(
            "input is quantized, but this convolution is not: PyTorch quantizes only its own "
            "layer classes, so call voxwin_torch.revert(model) first"
        )
    tensors = x, weight, bias
    if torch.is_autocast_enabled("cpu") and dispatch.can_use_kernels(*tensors):
        tensors = tuple([_autocast(t, torch.get_autocast_dtype("cpu")) for t in tensors])
    op_name: str | None = "conv_input" if conv_args.transposed else "conv"
    if x.dtype not in arguments.FLOAT_DTYPES and dispatch.can_use_kernels(*tensors):
        check_tensor("input", x, arguments.CONV_DTYPES)
        call_params.build_conv(*tensors, conv_args)  # validates the arguments
        op_name = None
    return Request(tensors, (conv_args,), lowering.convolve, op_name, call_params.build_conv)


def _request_select(
    x: Tensor, window: Window | Adaptive, kind: str, return_indices: bool
) -> Request:
    check_tensor("input", x, arguments.LABEL_DTYPES if kind == "mode" else arguments.ORDERED_DTYPES)
    if x.dim() == 5 and (not return_indices or isinstance(window, Adaptive)):
        x = _autocast_to_float32(x)
    index_use = (
        "returned" if return_indices else "saved" if operators.is_differentiated(x) else "unused"
    )
    op_name = "select" if index_use == "unused" else "select_with_indices"
    postprocess = _get_values if index_use == "saved" else None
    return Request(
        (x,),
        (window, kind, index_use),
        lowering.select,
        op_name,
        call_params.build_select,
        postprocess,
    )


def _request_average(
    x: Tensor, window: Window | Adaptive, include_pad: bool, divisor: Any
) -> Request:
    check_tensor("input", x, arguments.FLOAT_DTYPES + (torch.int64,) * isinstance(window, Window))
    x = _autocast_to_float32(x) if x.dim() == 5 else x
    if isinstance(window, Window) and window.skip_nan and x.is_floating_point():
        return Request((x,), (window, include_pad, divisor), _compute_nanmean)
    op_name = None if x.dtype == torch.int64 else "average"
    return Request(
        (x,), (window, include_pad, divisor), lowering.average, op_name, call_params.build_average
    )


def _mask_nans(x: Tensor, window: Window, border: str | None) -> PoolMask:
    """The mask of the NaN elements of ``x``."""
    compute_dtype = torch.promote_types(x.dtype, torch.float32)

    def sum_windows(values: Tensor, border: str | None) -> Tensor:
        return dispatch.resolve_request(
            _request_average(values.to(compute_dtype), Window(*window[:6], border), True, 1)
        )()

    return PoolMask(
        x.isnan(), border, sum_windows, lambda y, where, value: y.masked_fill(where, value)
    )


def _compute_nanmean(x: Tensor, window: Window, include_pad: bool, divisor: Any) -> Tensor:
    nan_mask = _mask_nans(x, window, window.border or ("zeros" if include_pad else None))
    return nan_mask.mean(x, arguments.parse_divisor(divisor)).to(x.dtype)


def _compute_lp_norm(x: Tensor, window: Window, power: float) -> Tensor:
    if abs(power) == math.inf:
        return _get_values(
            dispatch.resolve_request(
                _request_select(x.abs(), window, "max" if power > 0 else "min", False)
            )()
        )
    if not window.skip_nan:
        return _compute_root_of_sum(x.pow(power), window, power)
    nan_mask = _mask_nans(x, window, window.border)
    powers = nan_mask.zero_masked(x.masked_fill(nan_mask.mask, 1).pow(power))
    return nan_mask.fill_empty_with_nan(_compute_root_of_sum(powers, Window(*window[:7]), power))


def _compute_root_of_sum(powers: Tensor, window: Window, power: float) -> Tensor:
    mean = dispatch.resolve_request(_request_average(powers, window, True, None))()
    tap_count = math.prod(arguments.expand_tuple(window.kernel_size, powers.dim() - 2))
    # The same value, but with a gradient of 0 at 0, where the root's is infinite.
    return (mean.sign() * mean.abs().relu() * tap_count).pow(1.0 / power)


def _request_patches(
    builder: Callable[..., Call], x: Tensor, *args: Any, postprocess: Any = None
) -> Request:
    """Extract patches with another framework's arguments and element order."""

    def run_lowered(*_: Any) -> Tensor:
        return lowering.extract_patches(x, builder(x, *args).params)

    return Request((x,), args, run_lowered, "unfold", builder, postprocess)


def _fold_neibs(neibs: Tensor, *args: Any) -> Tensor:
    use_kernels = dispatch.can_use_kernels(neibs)
    call = (
        dispatch.call_cached(call_params.build_neibs2images, (neibs,), args)
        if use_kernels
        else call_params.build_neibs2images(neibs, *args)
    )
    patches = neibs.reshape(args[1][0], *call.params.get_layout()[0])
    if use_kernels:
        return operators.bind_op("fold", call, (patches,))()
    return lowering.fold_patches(patches, call.params)


def _conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    method: str = "auto",
) -> Request:
    """Convolution. ``method="direct"`` rules out the algorithms that save multiplications."""
    conv_args = Convolution(False, stride, padding, 0, dilation, groups, padding_mode, method)
    return _request_conv(input, weight, bias, conv_args)


def _conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    padding_mode: str = "zeros",
    method: str = "auto",
) -> Request:
    """The transpose of a convolution. ``padding="same"`` multiplies each size by the stride."""
    conv_args = Convolution(
        True, stride, padding, output_padding, dilation, groups, padding_mode, method
    )
    return _request_conv(input, weight, bias, conv_args)


def _make_select_pools(kind: str, summary: str) -> list[Callable[..., Any]]:
    def pool(
        input: Tensor,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
        *,
        rounding: str | None = None,
        border: str | None = None,
        skip_nan: bool = False,
    ) -> Request:
        extensions = arguments.parse_border(border), bool(skip_nan)
        window = Window(kernel_size, stride, padding, dilation, ceil_mode, rounding, *extensions)
        return _request_select(input, window, kind, return_indices)

    pool.__doc__ = f"{summary} of each window. Padding is ignored unless it has a ``border``."
    return _make_rank_variants(f"{kind}_pool", pool)


def _avg_pool(
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: PerAxis = 1,
    rounding: str | None = None,
    border: str | None = None,
    skip_nan: bool = False,
) -> Request:
    """The mean of each window."""
    extensions = arguments.parse_border(border), bool(skip_nan)
    window = Window(kernel_size, stride, padding, dilation, ceil_mode, rounding, *extensions)
    return _request_average(input, window, count_include_pad, divisor_override)


def _lp_pool(
    input: Tensor,
    norm_type: float,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    ceil_mode: bool = False,
    *,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    rounding: str | None = None,
    border: str | None = None,
    skip_nan: bool = False,
) -> Request:
    """``sum(x ** p) ** (1 / p)`` over each window, as PyTorch defines it."""
    if isinstance(norm_type, bool) or not isinstance(norm_type, numbers.Real):
        raise TypeError(f"norm_type must be a number, got {norm_type!r}")
    if norm_type == 0:
        raise ValueError("norm_type must not be 0")
    extensions = arguments.parse_border(border), bool(skip_nan)
    window = Window(kernel_size, stride, padding, dilation, ceil_mode, rounding, *extensions)
    return Request((input,), (window, norm_type), _compute_lp_norm)


def _adaptive_max_pool(
    input: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Request:
    """Max pooling into ``output_size`` bins. A size of ``None`` keeps that axis."""
    return _request_select(input, Adaptive(output_size), "max", return_indices)


def _adaptive_avg_pool(input: Tensor, output_size: OutputSize) -> Request:
    """Average pooling into ``output_size`` bins. A size of ``None`` keeps that axis."""
    return _request_average(input, Adaptive(output_size), False, None)


def _max_unpool(
    input: Tensor,
    indices: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    output_size: Sequence[int] | None = None,
    *,
    dilation: PerAxis = 1,
) -> Request:
    """Scatter pooled values to their ``indices`` in a tensor of zeros."""
    window = Window(kernel_size, stride, padding, dilation)
    check_tensor("input", input, arguments.ORDERED_DTYPES)
    check_tensor("indices", indices, arguments.INDEX_DTYPES)
    indices = indices.unsqueeze(0) if indices.dim() < input.dim() else indices
    shapes.check_shape("indices", indices.shape, tuple(input.shape))
    tensors = _autocast_to_float32(input), indices
    return Request(
        tensors, (window, output_size), lowering.unpool, "unpool", call_params.build_unpool
    )


conv1d, conv2d, conv3d = _make_rank_variants("conv", _conv)
conv_transpose1d, conv_transpose2d, conv_transpose3d = _make_rank_variants(
    "conv_transpose", _conv_transpose
)
max_pool1d, max_pool2d, max_pool3d = _make_select_pools("max", "The maximum")
min_pool1d, min_pool2d, min_pool3d = _make_select_pools("min", "The minimum")
median_pool1d, median_pool2d, median_pool3d = _make_select_pools("median", "The lower median")
mode_pool1d, mode_pool2d, mode_pool3d = _make_select_pools("mode", "The lowest mode")
avg_pool1d, avg_pool2d, avg_pool3d = _make_rank_variants("avg_pool", _avg_pool)
lp_pool1d, lp_pool2d, lp_pool3d = _make_rank_variants("lp_pool", _lp_pool)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = _make_rank_variants(
    "adaptive_max_pool", _adaptive_max_pool
)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = _make_rank_variants(
    "adaptive_avg_pool", _adaptive_avg_pool
)
max_unpool1d, max_unpool2d, max_unpool3d = _make_rank_variants("max_unpool", _max_unpool)


@_make_public
def global_max_pool(input: Tensor, *, keepdim: bool = False) -> Request:
    """The maximum of each channel of a batch, as ``(N, C)`` unless ``keepdim``."""
    shapes.split_shape(input.shape, False, "input")
    request = _request_select(input, Adaptive(1), "max", False)
    return (
        request
        if keepdim
        else request._replace(postprocess=lambda out: _get_values(out).flatten(1))
    )


@_make_public
def global_avg_pool(input: Tensor, *, keepdim: bool = False) -> Request:
    """The mean of each channel of a batch, as ``(N, C)`` unless ``keepdim``."""
    shapes.split_shape(input.shape, False, "input")
    request = _request_average(input, Adaptive(1), False, None)
    return request if keepdim else request._replace(postprocess=lambda out: out.flatten(1))


@_make_public
def unfold(
    input: Tensor,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: Padding = 0,
    stride: PerAxis = 1,
    *,
    padding_mode: str = "zeros",
) -> Request:
    """Extract each window's ``K`` elements per channel, as ``(N, C*K, L)``.

    ``kernel_size`` has an entry for each spatial axis. An int means 2-D, or 3-D for a 5-D input.
    """
    rank = arguments.infer_spatial_rank(kernel_size, default=3 if input.dim() == 5 else 2)
    window = Window(kernel_size, stride, padding, dilation)
    x = arguments.as_batch(input, rank)
    postprocess = None if x is input else _squeeze_batch
    return Request(
        (x,),
        (window, padding_mode),
        lowering.unfold,
        "unfold",
        call_params.build_unfold,
        postprocess,
    )


@functools.partial(_make_public, rank=1)
def fold(
    input: Tensor,
    output_size: PerAxis,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: Padding = 0,
    stride: PerAxis = 1,
    *,
    padding_mode: str = "zeros",
    reduce: str = "sum",
    weights: Tensor | str | None = None,
) -> Request:
    """Combine :func:`unfold`'s patches. Overlaps are summed, or averaged by ``reduce="mean"``.

    ``weights`` (``"gaussian"``, ``"hann"`` or a tensor of the window's shape) makes it a weighted
    mean. ``output_size`` or ``kernel_size`` has an entry for each spatial axis; ints mean 2-D.
    """
    rank = arguments.infer_spatial_rank(
        output_size, default=arguments.infer_spatial_rank(kernel_size, 2)
    )
    window = Window(kernel_size, stride, padding, dilation)
    args = window, arguments.expand_tuple(output_size, rank), padding_mode

    def request_sum(columns: Tensor) -> Request:
        check_tensor("input", columns, arguments.SUMMABLE_DTYPES)
        return Request((columns,), args, lowering.fold, "fold", call_params.build_fold)

    if shapes.check_choice("reduce", reduce, ("sum", "mean")) == "sum" and weights is None:
        return request_sum(input)
    return Request(
        (input,), (weights, window.expand_args(rank)[0], request_sum), blending.blend_patches
    )


@_make_public
def images2neibs(
    input: Tensor, neib_shape: PerAxis, neib_step: PerAxis | None = None, mode: str = "valid"
) -> Request:
    """Theano's patches: ``(N, C, H, W)`` to a row for each image, channel and window."""
    args = neib_shape, neib_step, mode
    return _request_patches(
        call_params.build_images2neibs, input, *args, postprocess=lambda out: out.flatten(0, 2)
    )


@_make_public
def neibs2images(
    input: Tensor, neib_shape: PerAxis, original_shape: Sequence[int], mode: str = "valid"
) -> Request:
    """Undo :func:`images2neibs` with its default step. Elements that it dropped are 0."""
    check_tensor("input", input, arguments.SUMMABLE_DTYPES)
    return Request((input,), (neib_shape, original_shape, mode), _fold_neibs)


@_make_public
def extract_image_patches(
    input: Tensor, sizes: PerAxis, strides: PerAxis, rates: PerAxis, auto_pad: str
) -> Request:
    """OpenVINO's patches: ``(N, C, H, W)`` to ``(N, kh*kw*C, oh, ow)``."""
    return _request_patches(call_params.build_image_patches, input, sizes, strides, rates, auto_pad)


@_make_public
def bias_add(input: Tensor, bias: Tensor, *, channels_last: bool = False) -> Request:
    """Add a 1-D bias along the channel axis, or broadcast one of the input's rank.

    ``channels_last`` says that the channel axis is the last of the shape, and not axis 1.
    """
    check_tensor("bias", bias)
    reshaped = bias.reshape(shapes.get_bias_shape(input.shape, bias.shape, channels_last))
    return Request((input, reshaped), (), torch.add)


def _request_norm(
    builder: Callable[..., Call | None],
    run_native: Callable[..., Tensor],
    tensors: tuple[Any, ...],
    args: tuple[Any, ...],
    use_input_stats: bool = True,
    momentum: float = 0.0,
) -> Request:
    """``tensors`` are the input, the weight, the bias and any running statistics."""
    for tensor in tensors[1:]:
        if tensor is not None:
            check_tensor("a parameter or statistic", tensor)
    operands = (*tensors, None, None)[:5]
    if not norms.are_constant(*operands[3:]):
        return Request(tensors, args, run_native)

    def run_kernel(call: Call) -> Tensor:
        return norms.apply_norm(call, operands, use_input_stats, momentum)

    return Request(
        tensors,
        args,
        run_native,
        "norm" if use_input_stats else "norm_given",
        builder,
        run=run_kernel,
    )


@_make_public
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Request:
    """Normalize each channel across the batch, or by the running statistics."""
    vectors, args = (weight, bias, running_mean, running_var), (training, eps)

    def run_native(*_: Any) -> Tensor:
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)

    return _request_norm(
        call_params.build_batch_norm, run_native, (input, *vectors), args, training, momentum
    )


@_make_public
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Request:
    """Normalize each channel of each sample."""
    running = running_mean, running_var

    def run_native(*_: Any) -> Tensor:
        return F.instance_norm(input, *running, weight, bias, use_input_stats, momentum, eps)

    tensors = input, weight, bias, *running
    return _request_norm(
        call_params.build_instance_norm,
        run_native,
        tensors,
        (use_input_stats, eps),
        use_input_stats,
        momentum,
    )


@_make_public
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Request:
    """Normalize each group of channels of each sample."""

    def run_native(*_: Any) -> Tensor:
        return F.group_norm(input, num_groups, weight, bias, eps)

    return _request_norm(
        call_params.build_group_norm, run_native, (input, weight, bias), (num_groups, eps)
    )


@_make_public
def interpolate(
    input: Tensor,
    size: PerAxis | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Request:
    """Resample floats in a nearest or linear mode. Other calls fall back to PyTorch."""
    args = size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    return Request((input,), args, F.interpolate, "resample", call_params.build_interpolate)
