"""Parses PyTorch's window arguments into geometry, and tests whether native ops accept them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.masked import MaskedTensor

from voxwin import shapes
from voxwin.shapes import Axis, Bins, Geometry

NATIVE_BORDERS = {"zeros": "zeros", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_BORDERS = NATIVE_BORDERS | {name: name for name in shapes.BORDERS}

LINEAR_MODES = ("linear", "bilinear", "trilinear")
RESAMPLING_MODES = ("nearest", "nearest-exact", *LINEAR_MODES)

FLOAT_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_COMPLEX_DTYPES = (torch.complex32, torch.complex64, torch.complex128)
INDEX_DTYPES = (torch.int64, torch.int32)
CONV_DTYPES = (*FLOAT_DTYPES, *_INTEGER_DTYPES, *_COMPLEX_DTYPES)
LABEL_DTYPES = (*_INTEGER_DTYPES, torch.bool, torch.uint16, torch.uint32, torch.uint64)
ORDERED_DTYPES = (*FLOAT_DTYPES, *LABEL_DTYPES)
SUMMABLE_DTYPES = (*ORDERED_DTYPES, *_COMPLEX_DTYPES)


def check_tensor(name: str, value: Any, dtypes: Sequence[torch.dtype] = ()) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if isinstance(value, MaskedTensor):
        raise TypeError(f"{name} is masked: fill it first with to_tensor(value)")
    if dtypes and value.dtype not in dtypes and not value.is_quantized:
        names = ", ".join([str(dtype).removeprefix("torch.") for dtype in dtypes])
        raise TypeError(f"{name} must be one of {names}, got {value.dtype}")


def as_batch(x: Tensor, rank: int) -> Tensor:
    """Add a batch axis if ``x`` is unbatched."""
    if x.dim() not in (rank + 1, rank + 2):
        raise ValueError(
            f"input must have rank {rank + 2}, or {rank + 1} without a batch axis, "
            f"but has rank {x.dim()}: shape {tuple(x.shape)}"
        )
    return x if x.dim() == rank + 2 else x.unsqueeze(0)


def is_list(value: Any) -> bool:
    return isinstance(value, (tuple, list))


def expand_tuple(value: Any, rank: int) -> Any:
    """Expand ``value`` to ``rank`` entries. PyTorch repeats a length-1 list like an int."""
    if isinstance(value, str):
        return value
    if getattr(value, "ndim", 0) > 0:
        value = value.tolist()
    if not is_list(value):
        return (value,) * rank
    return tuple(value) * rank if len(value) == 1 else tuple(value)


def parse_padding_mode(padding_mode: str) -> str:
    """The core's name for a ``padding_mode``."""
    return _BORDERS[shapes.check_choice("padding_mode", padding_mode, tuple(_BORDERS))]


def parse_border(name: str | None) -> str | None:
    """The core's name for a pool's ``border``."""
    return None if name is None else _BORDERS[shapes.check_choice("border", name, tuple(_BORDERS))]


def parse_divisor(divisor_override: Any) -> int | None:
    if divisor_override is None:
        return None
    number = shapes.check_integer("divisor_override", divisor_override, -shapes.MAX_INT32)
    if number == 0:
        raise ValueError("divisor_override must not be 0")
    return number


def is_symmetric(padding: Any) -> bool:
    """Whether ``padding`` has one number per axis, the form that every native op accepts."""
    return not isinstance(padding, str) and not any(
        [is_list(pad) for pad in expand_tuple(padding, 1)]
    )


def get_pad_widths(axes: Sequence[Axis]) -> list[Any]:
    """The pads in the order of ``torch.nn.functional.pad``."""
    return [pad for axis in reversed(axes) for pad in (axis.before, axis.after)]


def infer_spatial_rank(value: Any, default: int) -> int:
    if not is_list(value):
        return default
    if not 1 <= len(value) <= 3:
        raise ValueError(f"a window or output_size must have 1 to 3 axes, got {tuple(value)}")
    return len(value)


def check_not_traced(*values: Any) -> None:
    """The geometry reads ``values`` as Python ints, which a trace would record as constants."""
    if not torch.jit.is_tracing():
        return
    for value in values:
        if is_list(value):
            check_not_traced(*value)
        elif isinstance(value, Tensor):
            raise RuntimeError(
                "torch.jit.trace would record size-dependent window arguments as constants; "
                "pass ints, or use PyTorch's own arguments and voxwin_torch.revert"
            )


def _expand_static(value: Any, rank: int) -> Any:
    check_not_traced(value)
    return expand_tuple(value, rank)


def check_sizes(name: str, sizes: Sequence[Any]) -> None:
    """``sizes`` may be symbolic or traced, so only concrete invalid values are rejected."""
    for i, size in enumerate(sizes):
        if size is None or isinstance(size, (int, float, str)):
            shapes.check_integer(f"{name} on axis {i}", size, 0)


def _parse_output_size(output_size: Any, rank: int) -> tuple[Any, ...]:
    if not is_list(output_size) or not rank <= len(output_size) <= rank + 2:
        raise ValueError(
            f"output_size must list {rank} spatial sizes or a whole shape, got {output_size}"
        )
    sizes = tuple(output_size)[-rank:]
    check_sizes("output_size", sizes)
    return sizes


class Convolution(NamedTuple):
    """The arguments of a convolution, plain or transposed."""

    transposed: bool
    stride: Any
    padding: Any
    output_padding: Any
    dilation: Any
    groups: int
    padding_mode: str
    method: str = "auto"

    def is_native(self) -> bool:
        """Whether the native layer accepts these arguments."""
        if self.transposed:
            return self.padding_mode == "zeros" and is_symmetric(self.padding)
        if self.padding_mode not in NATIVE_BORDERS:
            return False
        if not isinstance(self.padding, str):
            return is_symmetric(self.padding)
        unstrided = all([stride == 1 for stride in expand_tuple(self.stride, 1)])
        return self.padding == "valid" or (self.padding == "same" and unstrided)

    def get_geometry(self, shape: Sequence[Any], weight_shape: Sequence[Any]) -> Geometry:
        """For a transposed convolution, the geometry of the corresponding forward convolution."""
        rank = len(shape) - 2
        stride, padding = _expand_static(self.stride, rank), _expand_static(self.padding, rank)
        options = {"dilation": _expand_static(self.dilation, rank), "groups": self.groups}
        if not self.transposed:
            return shapes.conv_info(shape, weight_shape, stride, padding, **options)
        options["output_padding"] = _expand_static(self.output_padding, rank)
        return shapes.conv_transpose_info(shape, weight_shape, stride, padding, **options)

    def compute_output_padding(
        self, y: Tensor, window: Sequence[int], output_size: Sequence[Any]
    ) -> list[Any]:
        """The output padding with which a transposed convolution gives ``output_size``."""
        rank = len(window)
        sizes = _parse_output_size(output_size, rank)
        unpadded = self._replace(groups=1, output_padding=0)
        min_axes = unpadded.get_geometry((1, 1, *y.shape[-rank:]), (1, 1, *window)).axes
        return shapes.infer_output_padding(sizes, min_axes)


class Window(NamedTuple):
    """The arguments of pooling, unfold or fold. An empty ``stride`` means ``kernel_size``."""

    kernel_size: Any
    stride: Any
    padding: Any
    dilation: Any
    ceil_mode: bool = False
    rounding: str | None = None
    border: str | None = None
    skip_nan: bool = False

    def get_stride(self) -> Any:
        missing = self.stride is None or (is_list(self.stride) and len(self.stride) == 0)
        return self.kernel_size if missing else self.stride

    def get_rounding(self) -> str:
        if self.rounding is None:
            return "ceil" if self.ceil_mode else "floor"
        if self.ceil_mode:
            raise ValueError(f"pass ceil_mode=True or rounding={self.rounding!r}, not both")
        return self.rounding

    def is_dilated(self) -> bool:
        return any([dilation != 1 for dilation in expand_tuple(self.dilation, 1)])

    def is_native_pool(self, rank: int) -> bool:
        """Whether native max pooling accepts these arguments."""
        if self.get_rounding() not in ("floor", "ceil") or not is_symmetric(self.padding):
            return False
        if self.border is not None or self.skip_nan:
            return False
        pairs = zip(
            expand_tuple(self.padding, rank), expand_tuple(self.kernel_size, rank), strict=False
        )
        return all([pad <= window // 2 for pad, window in pairs])

    def is_native_average(self, sizes: Sequence[Any], divisor: int | None) -> bool:
        rank = len(sizes)
        if self.is_dilated() or not self.is_native_pool(rank):
            return False
        if rank == 3:  # avg_pool3d rejects a window larger than the unpadded input.
            return all(
                [n >= k for n, k in zip(sizes, expand_tuple(self.kernel_size, 3), strict=False)]
            )
        return rank == 2 or divisor is None

    def expand_args(self, rank: int) -> tuple[Any, Any, Any, Any]:
        """The window, stride, padding and dilation, in the core's argument order and format."""
        window = shapes.check_per_axis("kernel_size", _expand_static(self.kernel_size, rank), rank)
        stride, padding = (
            _expand_static(self.get_stride(), rank),
            _expand_static(self.padding, rank),
        )
        return window, stride, padding, _expand_static(self.dilation, rank)

    def get_axes(self, sizes: Sequence[Any]) -> tuple[Axis, ...]:
        return shapes.resolve_axes(sizes, *self.expand_args(len(sizes)), self.get_rounding())

    def get_unpool_axes(self, dst_sizes: Sequence[Any], output_size: Any) -> tuple[Bins, ...]:
        """The output size of each axis, paired with its pooled size in ``dst_sizes``."""
        sizes = None if output_size is None else _parse_output_size(output_size, len(dst_sizes))
        return shapes.make_unpool_axes(dst_sizes, *self.expand_args(len(dst_sizes)), sizes)


class Adaptive(NamedTuple):
    """The argument of adaptive pooling."""

    output_size: Any
    border: None = None
    skip_nan: bool = False

    def get_axes(self, sizes: Sequence[Any]) -> tuple[Bins, ...]:
        return shapes.make_adaptive_axes(sizes, _expand_static(self.output_size, len(sizes)))
