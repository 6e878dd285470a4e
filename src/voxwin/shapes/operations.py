"""The shape rule of each operation."""

import math
from collections.abc import Sequence

from voxwin.shapes.geometry import (
    Axis,
    Bins,
    Geometry,
    Padding,
    PerAxis,
    Shape,
    Size,
    are_known_to_differ,
    multiply_sizes,
    split_shape,
)
from voxwin.shapes.sliding import ROUNDINGS, resolve_axes, resolve_transposed_axes
from voxwin.shapes.validation import (
    check_choice,
    check_images,
    check_integer,
    check_per_axis,
    expand_per_axis,
    is_sequence,
)

AUTO_PADS = ("valid", "same_upper", "same_lower")


def pool_info(
    input_shape: Sequence[Size],
    window: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    rounding: str = "floor",
    channels_last: bool = False,
    allow_empty: bool = False,
) -> Geometry:
    """The geometry of pooling. The stride defaults to the window."""
    batch, channels, sizes = split_shape(input_shape, channels_last)
    step = window if stride is None else stride
    axes = resolve_axes(sizes, window, step, padding, dilation, rounding, allow_empty)
    return Geometry(batch, channels, channels, 1, axes, channels_last)


def make_adaptive_axes(
    sizes: Sequence[Size], output_size: int | Sequence[int | None]
) -> tuple[Bins, ...]:
    """The bins of adaptive pooling. An output size of ``None`` keeps that axis."""
    axes = []
    for i, count in enumerate(expand_per_axis("output_size", output_size, len(sizes))):
        if isinstance(sizes[i], int) and sizes[i] == 0:
            raise ValueError(f"adaptive pooling needs elements on axis {i}, but its size is 0")
        count = sizes[i] if count is None else check_integer(f"output_size on axis {i}", count, 0)
        axes.append(Bins(sizes[i], count))
    return tuple(axes)


def infer_unpool_sizes(
    dst_sizes: Sequence[Size],
    window: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
) -> Shape:
    """The default spatial sizes of unpooling: those of the pool's transpose."""
    step = window if stride is None else stride
    return tuple(
        [
            axis.size
            for axis in resolve_transposed_axes(dst_sizes, window, step, padding, dilation, 0)
        ]
    )


def make_unpool_axes(
    dst_sizes: Sequence[Size],
    window: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    output_size: Sequence[Size] | None = None,
) -> tuple[Bins, ...]:
    """Each axis's size before and after pooling, which must agree under some rounding mode."""
    if output_size is None:
        output_size = infer_unpool_sizes(dst_sizes, window, stride, padding, dilation)
    else:
        static_sizes = [size if isinstance(size, int) else None for size in output_size]
        args = window, window if stride is None else stride, padding, dilation
        pooled = [
            resolve_axes(static_sizes, *args, rounding, allow_empty=True) for rounding in ROUNDINGS
        ]
        for i, count in enumerate(dst_sizes):
            if all([are_known_to_differ(count, axes[i].count) for axes in pooled]):
                raise ValueError(
                    f"output_size {output_size[i]} on axis {i} pools to {pooled[0][i].count} "
                    f"elements, but the input has {count}"
                )
    return tuple([Bins(size, count) for size, count in zip(output_size, dst_sizes, strict=True)])


def conv_info(
    input_shape: Sequence[Size],
    weight_shape: Sequence[Size],
    stride: PerAxis = 1,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    groups: int = 1,
    rounding: str = "floor",
    channels_last: bool = False,
    allow_empty: bool = False,
) -> Geometry:
    """The geometry of a convolution whose weight is ``(out, in / groups, *window)``."""
    batch, channels, sizes = split_shape(input_shape, channels_last)
    groups = check_integer("groups", groups)
    out_channels, expected, window = _split_weight_shape(weight_shape, input_shape, groups)
    if are_known_to_differ(channels, expected):
        raise ValueError(
            f"x has {channels} channels, but weight {tuple(weight_shape)} "
            f"with groups={groups} expects {expected}"
        )
    axes = resolve_axes(sizes, window, stride, padding, dilation, rounding, allow_empty)
    channels = expected if channels is None else channels
    return Geometry(batch, channels, out_channels, groups, axes, channels_last)


def filters_info(
    input_shape: Sequence[Size],
    filters_shape: Sequence[Size],
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    channels_last: bool,
) -> Geometry:
    """The geometry of a convolution with TensorFlow's ``(*window, in / groups, out)`` filters.

    The window may be unknown. ``groups`` is inferred from the channel counts.
    """
    batch, channels, sizes = split_shape(input_shape, channels_last)
    *window, group_channels, out_channels = filters_shape
    groups = 1
    if are_known_to_differ(channels, group_channels):
        if not (group_channels and channels) or channels % group_channels:
            raise ValueError(
                f"input has {channels} channels, not a multiple of the {group_channels} "
                f"that filters {tuple(filters_shape)} takes"
            )
        groups = channels // group_channels
    if all([isinstance(taps, int) for taps in window]):
        axes = resolve_axes(sizes, window, stride, padding, dilation)
    else:  # Only "same" padding gives a window count without the window size.
        countable_sizes = sizes if str(padding).startswith("same") else [None] * len(sizes)
        static_window = [taps if isinstance(taps, int) else 1 for taps in window]
        parts = zip(
            resolve_axes(countable_sizes, static_window, stride, padding, dilation),
            sizes,
            window,
            strict=True,
        )
        axes = tuple([axis._replace(size=size, window=taps) for axis, size, taps in parts])
    channels = None if group_channels is None else channels
    return Geometry(batch, channels, out_channels, groups, axes, channels_last)


def conv_transpose_info(
    input_shape: Sequence[Size],
    weight_shape: Sequence[Size],
    stride: PerAxis = 1,
    padding: Padding = 0,
    *,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> Geometry:
    """The convolution that a transposed one reverses: its ``input_shape`` is the result's."""
    batch, channels, dst_sizes = split_shape(input_shape, channels_last)
    groups = check_integer("groups", groups)
    expected, result_channels, window = _split_weight_shape(weight_shape, input_shape, groups)
    if are_known_to_differ(channels, expected):
        raise ValueError(
            f"x has {channels} channels, but weight {tuple(weight_shape)} expects {expected}"
        )
    axes = resolve_transposed_axes(dst_sizes, window, stride, padding, dilation, output_padding)
    return Geometry(batch, result_channels, expected, groups, axes, channels_last)


def infer_output_padding(sizes: Sequence[Size], axes: Sequence[Axis]) -> list[Size]:
    """The ``output_padding`` that extends a transposed convolution's ``axes`` to ``sizes``."""
    output_pads = [size - axis.size for size, axis in zip(sizes, axes, strict=True)]
    for i, axis in enumerate(axes):
        if isinstance(output_pads[i], int) and not 0 <= output_pads[i] < axis.stride:
            raise ValueError(
                f"output_size on axis {i} must be from {axis.size} to "
                f"{axis.size + axis.stride - 1}, got {sizes[i]}"
            )
    return output_pads


def unfold_info(
    input_shape: Sequence[Size],
    window: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    channels_last: bool = False,
    allow_empty: bool = False,
) -> Geometry:
    """The geometry of patch extraction: one output channel per channel and tap."""
    batch, channels, sizes = split_shape(input_shape, channels_last)
    axes = resolve_axes(sizes, window, stride, padding, dilation, "floor", allow_empty)
    taps = math.prod([axis.window for axis in axes])
    return Geometry(batch, channels, multiply_sizes(channels, taps), 1, axes, channels_last)


def fold_info(
    patches_shape: Sequence[Size],
    output_size: Size | Sequence[Size],
    window: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    channels_last: bool = False,
) -> Geometry:
    """The unfold that a fold reverses: its ``input_shape`` is the result's.

    The spatial axes of ``patches_shape`` may be flattened into one.
    """
    batch, patch_channels, dst_sizes = split_shape(patches_shape, channels_last, "patches")
    if is_sequence(output_size):
        sizes = tuple(output_size)
    else:
        sizes = (output_size,) * (len(window) if is_sequence(window) else len(dst_sizes))  # type: ignore[arg-type]
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"output_size must have 1 to 3 axes, got {sizes}")
    for i, size in enumerate(sizes):
        if isinstance(size, (float, str)):
            raise TypeError(f"output_size on axis {i} must be an integer, got {size!r}")
        if isinstance(size, int) and size < 0:
            raise ValueError(f"output_size on axis {i} must be at least 0, got {size}")
    axes = resolve_axes(sizes, window, stride, padding, dilation)
    taps = math.prod([axis.window for axis in axes])
    if isinstance(patch_channels, int) and patch_channels % taps:
        raise ValueError(
            f"patches has {patch_channels} channels, not a multiple of the window's {taps} taps"
        )
    counts = tuple([axis.count for axis in axes])
    expected = (multiply_sizes(*counts),) if len(dst_sizes) == 1 else counts
    if len(dst_sizes) != len(expected) or any(
        are_known_to_differ(a, b) for a, b in zip(dst_sizes, expected, strict=True)
    ):
        raise ValueError(
            f"patches has a grid of {dst_sizes}, but output_size {sizes} needs {counts}"
        )
    return Geometry(
        batch,
        None if patch_channels is None else patch_channels // taps,
        patch_channels,
        1,
        axes,
        channels_last,
    )


def image_patches_info(
    input_shape: Sequence[Size], sizes: PerAxis, strides: PerAxis, rates: PerAxis, auto_pad: str
) -> Geometry:
    """The geometry of OpenVINO's ``ExtractImagePatches``."""
    check_images(input_shape)
    return unfold_info(
        input_shape,
        check_per_axis("sizes", sizes, 2),
        check_per_axis("strides", strides, 2),
        check_choice("auto_pad", auto_pad, AUTO_PADS),
        dilation=check_per_axis("rates", rates, 2),
        allow_empty=True,
    )


def get_bias_shape(
    input_shape: Sequence[Size], shape: Sequence[Size], channels_last: bool = False
) -> Shape:
    """The shape in which a bias broadcasts against x: a 1-D bias goes on the channel axis."""
    rank, broadcast_shape = len(input_shape), tuple(shape)
    if not 1 <= rank <= 5:
        raise ValueError(f"x must have rank 1 to 5, got shape {tuple(input_shape)}")
    if len(broadcast_shape) == 1:
        axis = rank - 1 if channels_last else min(1, rank - 1)
        broadcast_shape = (1,) * axis + broadcast_shape + (1,) * (rank - 1 - axis)
    elif len(broadcast_shape) != rank:
        raise ValueError(f"bias must have rank 1 or x's rank {rank}, got shape {broadcast_shape}")
    for i, size in enumerate(input_shape):
        if are_known_to_differ(broadcast_shape[i], size) and broadcast_shape[i] != 1:
            raise ValueError(f"bias has size {broadcast_shape[i]} on axis {i}, where x has {size}")
    return broadcast_shape


def get_norm_shape(shape: Shape, axis: int) -> tuple[Shape, bool]:
    """The shape in which a norm takes data with channels on ``axis``, and ``channels_last``.

    A norm takes a batch axis, a channel axis and at most three others, so axes may be merged or
    added. Otherwise this returns ``shape`` itself.
    """
    rank = len(shape)
    channels_last = axis == rank - 1 and axis > 0
    if 2 <= rank <= 5 and (channels_last or axis == 1):
        return shape, channels_last
    if channels_last:
        return (shape[0], math.prod(shape[1:-1]), shape[-1]), True
    return (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])), False


def _split_weight_shape(
    weight_shape: Sequence[Size], input_shape: Sequence[Size], groups: int
) -> tuple[Size, Size, Shape]:
    """A weight's leading channels, its other channels over all groups, and its window."""
    shape = tuple(weight_shape)
    if len(shape) != len(input_shape):
        raise ValueError(
            f"weight must have x's rank {len(input_shape)}, "
            f"but has rank {len(shape)}: shape {shape}"
        )
    if isinstance(shape[0], int) and shape[0] % groups:
        raise ValueError(
            f"groups={groups} does not divide the {shape[0]} channels on weight's axis 0"
        )
    return shape[0], multiply_sizes(shape[1], groups), shape[2:]
