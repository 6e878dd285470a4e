"""The padding and rounding rules, which give the number of windows along each axis."""

from collections.abc import Sequence

from voxwin.shapes.geometry import Axis, Bins, Padding, PerAxis, Size, clamp_nonnegative
from voxwin.shapes.validation import (
    MAX_INT32,
    check_choice,
    check_integer,
    check_per_axis,
    expand_per_axis,
    is_sequence,
)

PADDINGS = ("valid", "same", "same_upper", "same_lower", "half", "full", "causal")
ROUNDINGS = ("floor", "ceil", "ceil_keep", "round")


def resolve_axes(
    sizes: Sequence[Size],
    window: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    rounding: str = "floor",
    allow_empty: bool = False,
) -> tuple[Axis, ...]:
    """Resolve each spatial axis. A window that does not fit raises, unless ``allow_empty``."""
    rank = len(sizes)
    check_choice("rounding", rounding, ROUNDINGS)
    windows = check_per_axis("window", window, rank)
    strides = check_per_axis("stride", stride, rank)
    dilations = check_per_axis("dilation", dilation, rank)
    axes = []
    for i, pad in enumerate(_parse_padding(padding, rank)):
        size, step = sizes[i], strides[i]
        extent = check_integer(f"dilated window on axis {i}", (windows[i] - 1) * dilations[i] + 1)
        if isinstance(pad, str) and pad.startswith("same"):
            count = None if size is None else (size + step - 1) // step
            before, after = _compute_same_pads(pad, size, count, extent, step)
        else:
            before, after = _compute_fixed_pads(pad, extent)
            count = (
                None
                if size is None
                else _count_windows(size, extent, step, before, after, rounding)
            )
            if count is not None and allow_empty:
                count = clamp_nonnegative(count)
            elif isinstance(count, int) and count < 1:
                raise ValueError(
                    f"window on axis {i} spans {extent} elements, more than the input's {size} "
                    f"with padding ({before}, {after})"
                )
        axes.append(Axis(size, windows[i], step, dilations[i], before, after, count))
    return tuple(axes)


def check_axes(axes: Sequence[Axis | Bins]) -> None:
    """Check that the ``count`` windows of each static axis fit. Negative padding crops."""
    for i, axis in enumerate(axes):
        is_valid = min(axis.size, axis.count) >= 0
        if is_valid and isinstance(axis, Axis):
            steps = axis.window, axis.stride, axis.dilation, axis.extent
            count_args = axis.size, axis.extent, axis.stride, axis.before, axis.after
            is_valid = min(steps) >= 1 and max(*steps, axis.before, axis.after) <= MAX_INT32
            is_valid = is_valid and axis.count <= max(_count_windows(*count_args, "ceil_keep"), 0)
        if not is_valid:
            raise ValueError(f"axis {i} describes no possible window: {axis}")


def resolve_transposed_axes(
    dst_sizes: Sequence[Size],
    window: PerAxis,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    output_padding: PerAxis,
) -> tuple[Axis, ...]:
    """The axes whose counts are ``dst_sizes``. "same" multiplies each size by its stride."""
    rank = len(dst_sizes)
    output_pads = check_per_axis("output_padding", output_padding, rank, 0)
    axes = []
    for i, (axis, pad) in enumerate(
        zip(
            resolve_axes((None,) * rank, window, stride, padding, dilation),
            _parse_padding(padding, rank),
            strict=True,
        )
    ):
        count, before, after = dst_sizes[i], axis.before, axis.after
        if output_pads[i] >= max(axis.stride, axis.dilation):
            raise ValueError(
                f"output_padding on axis {i} must be less than the stride {axis.stride} "
                f"or the dilation {axis.dilation}, got {output_pads[i]}"
            )
        if isinstance(pad, str) and pad.startswith("same"):
            before, after = _compute_same_pads(pad, axis.stride, 1, axis.extent, axis.stride)
            overhang = output_pads[i]
        else:
            overhang = axis.extent - axis.stride - before - after + output_pads[i]
        size = None if count is None else count * axis.stride + overhang
        if isinstance(size, int) and (size < 1 or count < 1):
            raise ValueError(
                f"x has {count} elements on axis {i}, which leave no output with a window spanning "
                f"{axis.extent}, stride {axis.stride} and padding ({before}, {after})"
            )
        axes.append(Axis(size, axis.window, axis.stride, axis.dilation, before, after, count))
    return tuple(axes)


def _count_windows(
    size: Size, extent: int, stride: int, before: int, after: int, rounding: str
) -> Size:
    slack = {"floor": 0, "round": stride // 2}.get(rounding, stride - 1)
    last = (size + before + after - extent + slack) // stride
    if rounding == "ceil" and after + slack >= extent:
        overshoot = clamp_nonnegative(last * stride - (size + before) + 1)
        return last + clamp_nonnegative(1 - overshoot)
    return last + 1


def _compute_same_pads(
    name: str, size: Size, count: Size, extent: int, stride: int
) -> tuple[Size, Size]:
    if stride == 1 or extent == 1:
        total = extent - 1
    elif size is None:
        return None, None
    else:
        total = (count - 1) * stride + extent - size
        total = total if extent >= stride else clamp_nonnegative(total)
    half = total // 2
    return (total - half, half) if name == "same_lower" else (half, total - half)


def _compute_fixed_pads(pad: str | tuple[int, int], extent: int) -> tuple[int, int]:
    if not isinstance(pad, str):
        return pad
    half, full = extent // 2, extent - 1
    return {"valid": (0, 0), "half": (half, half), "full": (full, full), "causal": (full, 0)}[pad]


def _parse_padding(padding: Padding, rank: int) -> list[str | tuple[int, int]]:
    if isinstance(padding, str):
        return [check_choice("padding", padding, PADDINGS)] * rank
    pads: list[str | tuple[int, int]] = []
    for i, entry in enumerate(expand_per_axis("padding", padding, rank)):
        name = f"padding on axis {i}"
        pair = tuple(entry) if is_sequence(entry) else (entry, entry)
        if len(pair) != 2:
            raise ValueError(f"{name} must be an int or a (before, after) pair, got {pair}")
        pads.append((check_integer(name, pair[0], 0), check_integer(name, pair[1], 0)))
    return pads
