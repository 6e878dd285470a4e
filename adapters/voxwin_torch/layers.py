"""``torch.nn``'s layers on voxwin's kernels. Each is a subclass of its native class.

Pickles name these classes by this module's path, so it and their names must not change. An
extension's default is a class attribute: a converted or unpickled layer needs no new state.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.utils.parametrize import type_before_parametrizations

from voxwin import ops, shapes
from voxwin.ops import METHODS
from voxwin.shapes import Bins, Padding, PerAxis
from voxwin_torch import arguments, functional, fx, layer_fallback, private
from voxwin_torch.arguments import Convolution, Window, expand_tuple


class Layer(nn.Module):
    """The base class of voxwin's layers."""

    _operation: str
    _rank: int | None = None
    _extensions: tuple[str, ...] = ()
    _adopted = False  # Set by ``convert``; allows fallback to the native op.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not private.is_fx_tracing():
            return super().__call__(*args, **kwargs)
        layer_class = type_before_parametrizations(self)
        if layer_class.__module__ != __name__:  # Subclasses are traced through, as in torch.nn.
            return super().__call__(*args, **kwargs)
        if hasattr(nn, layer_class.__name__) and self.is_native():
            fx.reject_class_matching_passes()
        with fx.as_leaf(self):
            return super().__call__(*args, **kwargs)

    def is_native(self) -> bool:
        """Whether the native class gives the same result for this layer's arguments."""
        return not self._get_extension_options()

    _uses_native_fallback = layer_fallback.should_fall_back

    def _estimate_op_params(self, shape: shapes.Shape) -> ops.OpParams:
        """Params with the cost of a call on ``shape``. The default is one pass over the input."""
        return ops.Resampling(shapes.make_adaptive_axes(shape[2:], 1))

    def _get_functional_op(self) -> Any:
        return getattr(functional, f"{self._operation}{self._rank}d")

    def _set_extension_options(self, **values: Any) -> None:
        for name, value in values.items():
            default = getattr(type(self), name)
            if type(value) is not type(default) or value != default:
                setattr(self, name, value)

    def _get_extension_options(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in self._extensions if name in vars(self)}

    def extra_repr(self) -> str:
        extensions = [f"{name}={value!r}" for name, value in self._get_extension_options().items()]
        return ", ".join([super().extra_repr(), *extensions])

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            "torch.jit.script cannot compile voxwin's layers: call voxwin_torch.revert(model) "
            "first, or use torch.export or torch.jit.trace"
        )


def get_pad_widths(conv: Any) -> list[int]:
    """A convolution's padding, as ``torch.nn.functional.pad`` takes it."""
    window = Window(conv.kernel_size, conv.stride, conv.padding, conv.dilation)
    return arguments.get_pad_widths(window.get_axes([None] * len(conv.kernel_size)))


class _Convolution(Layer):
    _rank: int
    _extensions = ("method",)
    method = "auto"
    kernel_size: Any
    stride: Any
    padding: Any
    dilation: Any
    transposed: bool
    in_channels: int
    out_channels: int
    groups: int
    padding_mode: Any

    def _set_padding_and_method(self, padding: Padding, padding_mode: str, method: str) -> None:
        """Set the arguments that the native constructor would reject."""
        self.padding, self.padding_mode = expand_tuple(padding, self._rank), padding_mode
        self._set_extension_options(method=shapes.check_choice("method", method, METHODS))
        arguments.parse_padding_mode(padding_mode)
        # After ``revert``, the native class reads this for its padding modes.
        setattr(self, private.PAD_WIDTHS, get_pad_widths(self))

    def _get_conv_arguments(self, output_padding: Any) -> Convolution:
        args = (self.stride, self.padding, output_padding, self.dilation)
        return Convolution(self.transposed, *args, self.groups, self.padding_mode)

    def is_native(self) -> bool:
        return self._get_conv_arguments(self.output_padding).is_native()

    def _estimate_op_params(self, shape: shapes.Shape) -> ops.OpParams:
        sizes = (self.in_channels, self.out_channels)[:: 1 if self.transposed else -1]
        weight_shape = (sizes[0], sizes[1] // self.groups, *self.kernel_size)
        info = self._get_conv_arguments(self.output_padding).get_geometry(shape, weight_shape)
        return ops.Convolution.from_geometry(info, method=self.method)


class _Conv(_Convolution):
    _operation = "conv"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        method: str = "auto",
    ) -> None:
        native_base: Any = super()
        sizes = (in_channels, out_channels, kernel_size)
        native_base.__init__(*sizes, stride, 0, dilation, groups, bias, device=device, dtype=dtype)
        self._set_padding_and_method(padding, padding_mode, method)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)  # type: ignore[arg-type]

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._uses_native_fallback(input):
            return super()._conv_forward(input, weight, bias)  # type: ignore[misc]
        args = (self.stride, self.padding, self.dilation, self.groups)
        return self._get_functional_op()(
            input, weight, bias, *args, padding_mode=self.padding_mode, method=self.method
        )


class _ConvTranspose(_Convolution):
    _operation = "conv_transpose"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: Padding = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PerAxis = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        method: str = "auto",
    ) -> None:
        native_base: Any = super()
        leading = (in_channels, out_channels, kernel_size, stride, 0, output_padding)
        native_base.__init__(*leading, groups, bias, dilation, device=device, dtype=dtype)
        self._set_padding_and_method(padding, padding_mode, method)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        if self._uses_native_fallback(input):
            return super().forward(input, output_size)
        output_padding: Any = self.output_padding
        if output_size is not None:
            output_padding = self._get_conv_arguments(0).compute_output_padding(
                input, self.kernel_size, output_size
            )
        args = (self.stride, self.padding, output_padding, self.groups, self.dilation)
        options = {"padding_mode": self.padding_mode, "method": self.method}
        return self._get_functional_op()(input, self.weight, self.bias, *args, **options)


class _Pool(Layer):
    _rank: int
    kernel_size: Any
    stride: Any
    padding: Any = 0
    dilation: Any = 1
    ceil_mode: bool
    rounding: str | None = None
    _op_params_type: Any = ops.Averaging
    border: str | None = None
    skip_nan = False

    def _set_border_and_skip_nan(self, border: str | None, skip_nan: bool) -> None:
        arguments.parse_border(border)
        self._set_extension_options(border=border, skip_nan=bool(skip_nan))

    def _get_pool_kwargs(self) -> dict[str, Any]:
        return {"rounding": self.rounding, "border": self.border, "skip_nan": self.skip_nan}

    def is_native(self) -> bool:
        return super().is_native() and self._get_pool_window().is_native_pool(self._rank)

    def _get_pool_window(self) -> Window:
        return Window(self.kernel_size, self.stride, self.padding, self.dilation)

    def _estimate_op_params(self, shape: shapes.Shape) -> ops.OpParams:
        return self._op_params_type(self._get_pool_window().get_axes(shape[2:]))


class _SelectPool(_Pool):
    _operation = "max_pool"
    _extensions = ("rounding", "border", "skip_nan")
    _op_params_type = ops.Selection
    return_indices: bool

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
        *,
        rounding: str | None = None,
        border: str | None = None,
        skip_nan: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation, return_indices, ceil_mode)
        self._set_extension_options(rounding=rounding)
        self._set_border_and_skip_nan(border, skip_nan)

    def forward(self, input: Tensor) -> Any:
        if self._uses_native_fallback(input):
            return super().forward(input)
        args = (self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)
        return self._get_functional_op()(
            input, *args, self.return_indices, **self._get_pool_kwargs()
        )


class _MinPool(_SelectPool, private.MaxPoolBase):
    _operation = "min_pool"


class _MedianPool(_SelectPool, private.MaxPoolBase):
    _operation = "median_pool"


class _ModePool(_SelectPool, private.MaxPoolBase):
    _operation = "mode_pool"


class _AvgPool(_Pool):
    _operation = "avg_pool"
    _extensions: tuple[str, ...] = ("dilation", "rounding", "border", "skip_nan")
    count_include_pad: bool
    divisor_override: int | None = None

    def __init__(
        self,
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
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode, count_include_pad)
        if isinstance(padding, str):  # The 1-D native class splits a string into characters.
            self.padding = padding
        self._set_extension_options(
            divisor_override=divisor_override, dilation=dilation, rounding=rounding
        )
        self._set_border_and_skip_nan(border, skip_nan)

    def forward(self, input: Tensor) -> Tensor:
        if self._uses_native_fallback(input):
            return super().forward(input)
        args = (self.kernel_size, self.stride, self.padding, self.ceil_mode)
        divisor = (self.count_include_pad, self.divisor_override)
        options = {"dilation": self.dilation, **self._get_pool_kwargs()}
        return self._get_functional_op()(input, *args, *divisor, **options)


class _LPPool(_Pool):
    _operation = "lp_pool"
    _extensions = ("padding", "dilation", "rounding", "border", "skip_nan")
    norm_type: float

    def __init__(
        self,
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
    ) -> None:
        super().__init__(norm_type, kernel_size, stride, ceil_mode)
        self._set_extension_options(padding=padding, dilation=dilation, rounding=rounding)
        self._set_border_and_skip_nan(border, skip_nan)

    def forward(self, input: Tensor) -> Tensor:
        if self._uses_native_fallback(input):
            return super().forward(input)
        args = (float(self.norm_type), self.kernel_size, self.stride, self.ceil_mode)
        options = {"padding": self.padding, "dilation": self.dilation, **self._get_pool_kwargs()}
        return self._get_functional_op()(input, *args, **options)


class _MaxUnpool(_Pool):
    _operation = "max_unpool"
    _extensions = ("dilation",)

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        *,
        dilation: PerAxis = 1,
    ) -> None:
        super().__init__(kernel_size, stride)
        self.padding = expand_tuple(padding, self._rank)
        self._set_extension_options(dilation=dilation)

    _estimate_op_params = Layer._estimate_op_params

    def forward(
        self, input: Tensor, indices: Tensor, output_size: Sequence[int] | None = None
    ) -> Tensor:
        if self._uses_native_fallback(input):
            return super().forward(input, indices, output_size)
        args = (self.kernel_size, self.stride, self.padding, output_size)
        return self._get_functional_op()(input, indices, *args, dilation=self.dilation)


class _AdaptiveMaxPool(Layer):
    _operation = "adaptive_max_pool"

    def forward(self, input: Tensor) -> Any:
        if self._uses_native_fallback(input):
            return super().forward(input)
        return self._get_functional_op()(input, self.output_size, self.return_indices)


class _AdaptiveAvgPool(Layer):
    _operation = "adaptive_avg_pool"

    def forward(self, input: Tensor) -> Tensor:
        if self._uses_native_fallback(input):
            return super().forward(input)
        return self._get_functional_op()(input, self.output_size)


class Unfold(Layer, nn.Unfold):
    """:func:`voxwin_torch.functional.unfold` as a layer."""

    _rank = 2
    _extensions = ("padding_mode",)
    padding_mode = "zeros"

    def __init__(
        self,
        kernel_size: Any,
        dilation: Any = 1,
        padding: Any = 0,
        stride: Any = 1,
        *,
        padding_mode: str = "zeros",
    ) -> None:
        super().__init__(kernel_size, dilation, padding, stride)
        self._set_extension_options(padding_mode=padding_mode)

    def is_native(self) -> bool:
        is_2d = arguments.infer_spatial_rank(self.kernel_size, 2) == 2
        return super().is_native() and is_2d and arguments.is_symmetric(self.padding)

    def _estimate_op_params(self, shape: shapes.Shape) -> ops.OpParams:
        window = Window(self.kernel_size, self.stride, self.padding, self.dilation)
        return ops.Averaging(shapes.resolve_axes(shape[2:], *window.expand_args(2)))

    def forward(self, input: Tensor) -> Tensor:
        if self._uses_native_fallback(input):
            return super().forward(input)
        args = (self.kernel_size, self.dilation, self.padding, self.stride)
        return functional.unfold(input, *args, padding_mode=self.padding_mode)


class Fold(Layer, nn.Fold):
    """:func:`voxwin_torch.functional.fold` as a layer."""

    _rank = 1
    _extensions = ("padding_mode", "reduce", "weights")
    padding_mode = "zeros"
    reduce = "sum"

    def __init__(
        self,
        output_size: Any,
        kernel_size: Any,
        dilation: Any = 1,
        padding: Any = 0,
        stride: Any = 1,
        *,
        padding_mode: str = "zeros",
        reduce: str = "sum",
        weights: Tensor | str | None = None,
    ) -> None:
        super().__init__(output_size, kernel_size, dilation, padding, stride)
        self._set_extension_options(padding_mode=padding_mode, reduce=reduce)
        if isinstance(weights, Tensor) and not isinstance(weights, nn.Parameter):
            self.register_buffer("weights", weights, persistent=False)
        elif weights is not None:
            self.weights = weights

    def is_native(self) -> bool:
        is_2d = {
            arguments.infer_spatial_rank(v, 2) for v in (self.output_size, self.kernel_size)
        } == {2}
        has_no_extension = arguments.is_symmetric(self.padding) and not hasattr(self, "weights")
        return super().is_native() and is_2d and has_no_extension

    def forward(self, input: Tensor) -> Tensor:
        if self._uses_native_fallback(input):
            return super().forward(input)
        args = (self.output_size, self.kernel_size, self.dilation, self.padding, self.stride)
        weights = getattr(self, "weights", None)
        return functional.fold(
            input, *args, padding_mode=self.padding_mode, reduce=self.reduce, weights=weights
        )


class _Norm(Layer):
    momentum: Any
    running_mean: Any
    running_var: Any
    num_batches_tracked: Any
    _check_input_dim: Any

    def _estimate_op_params(self, shape: shapes.Shape) -> ops.OpParams:
        return ops.Normalization.from_shape(shape, getattr(self, "num_groups", None))

    def _get_functional_module(self, x: Tensor) -> Any:
        return F if self._uses_native_fallback(x) else functional


class _BatchNorm(_Norm):
    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        momentum, running = self.momentum or 0.0, (self.running_mean, self.running_var)
        use_input_stats = self.training or (running[0] is None and running[1] is None)
        if self.training and not self.track_running_stats:
            running = None, None
        elif self.training and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:  # a cumulative average
                momentum = 1 / float(self.num_batches_tracked)
        args = *running, self.weight, self.bias, use_input_stats, momentum, self.eps
        return self._get_functional_module(input).batch_norm(input, *args)


class _InstanceNorm(_Norm):
    def _apply_instance_norm(self, input: Tensor) -> Tensor:
        vectors = self.running_mean, self.running_var, self.weight, self.bias
        args = self.training or not self.track_running_stats, self.momentum or 0.0, self.eps
        return self._get_functional_module(input).instance_norm(input, *vectors, *args)


class GroupNorm(_Norm, nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:
        args = self.num_groups, self.weight, self.bias, self.eps
        return self._get_functional_module(input).group_norm(input, *args)


class Upsample(Layer, nn.Upsample):
    def _estimate_op_params(self, shape: shapes.Shape) -> ops.OpParams:
        sizes, factors = shape[2:], expand_tuple(self.scale_factor, len(shape) - 2)
        counts = self.size or [int(n * f) for n, f in zip(sizes, factors, strict=True)]
        return ops.Resampling(
            tuple(map(Bins, sizes, expand_tuple(counts, len(sizes)), strict=True))
        )

    def forward(self, input: Tensor) -> Tensor:
        if self._uses_native_fallback(input):
            return super().forward(input)
        args = self.size, self.scale_factor, self.mode, self.align_corners
        return functional.interpolate(input, *args, self.recompute_scale_factor)


class Conv1d(_Conv, nn.Conv1d):
    _rank = 1


class Conv2d(_Conv, nn.Conv2d):
    _rank = 2


class Conv3d(_Conv, nn.Conv3d):
    _rank = 3


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):
    _rank = 1


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):
    _rank = 2


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):
    _rank = 3


class MaxPool1d(_SelectPool, nn.MaxPool1d):
    _rank = 1


class MaxPool2d(_SelectPool, nn.MaxPool2d):
    _rank = 2


class MaxPool3d(_SelectPool, nn.MaxPool3d):
    _rank = 3


class MinPool1d(_MinPool):
    _rank = 1


class MinPool2d(_MinPool):
    _rank = 2


class MinPool3d(_MinPool):
    _rank = 3


class MedianPool1d(_MedianPool):
    _rank = 1


class MedianPool2d(_MedianPool):
    _rank = 2


class MedianPool3d(_MedianPool):
    _rank = 3


class ModePool1d(_ModePool):
    _rank = 1


class ModePool2d(_ModePool):
    _rank = 2


class ModePool3d(_ModePool):
    _rank = 3


class AvgPool1d(_AvgPool, nn.AvgPool1d):
    _rank = 1
    _extensions = ("divisor_override", *_AvgPool._extensions)


class AvgPool2d(_AvgPool, nn.AvgPool2d):
    _rank = 2


class AvgPool3d(_AvgPool, nn.AvgPool3d):
    _rank = 3


class LPPool1d(_LPPool, nn.LPPool1d):
    _rank = 1


class LPPool2d(_LPPool, nn.LPPool2d):
    _rank = 2


class LPPool3d(_LPPool, nn.LPPool3d):
    _rank = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool, nn.AdaptiveMaxPool1d):
    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool, nn.AdaptiveMaxPool2d):
    _rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool, nn.AdaptiveMaxPool3d):
    _rank = 3


class AdaptiveAvgPool1d(_AdaptiveAvgPool, nn.AdaptiveAvgPool1d):
    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool, nn.AdaptiveAvgPool2d):
    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool, nn.AdaptiveAvgPool3d):
    _rank = 3


class MaxUnpool1d(_MaxUnpool, nn.MaxUnpool1d):
    _rank = 1


class MaxUnpool2d(_MaxUnpool, nn.MaxUnpool2d):
    _rank = 2


class MaxUnpool3d(_MaxUnpool, nn.MaxUnpool3d):
    _rank = 3


class BatchNorm1d(_BatchNorm, nn.BatchNorm1d):
    pass


class BatchNorm2d(_BatchNorm, nn.BatchNorm2d):
    pass


class BatchNorm3d(_BatchNorm, nn.BatchNorm3d):
    pass


class InstanceNorm1d(_InstanceNorm, nn.InstanceNorm1d):
    pass


class InstanceNorm2d(_InstanceNorm, nn.InstanceNorm2d):
    pass


class InstanceNorm3d(_InstanceNorm, nn.InstanceNorm3d):
    pass
