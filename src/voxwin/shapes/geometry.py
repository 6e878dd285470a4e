"""One axis of a sliding window, a whole operation's geometry, and arithmetic on sizes."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

type Size = Any
type Shape = tuple[Size, ...]
type PerAxis = int | Sequence[int]
type Padding = str | int | Sequence[int | Sequence[int]]


class Axis(NamedTuple):
    """A window sliding along an axis of ``size`` elements, with ``count`` output positions."""

    size: Size
    window: int
    stride: int
    dilation: int
    before: Size
    after: Size
    count: Size

    @property
    def extent(self) -> int:
        """The number of elements from a window's first tap to its last, inclusive."""
        return (self.window - 1) * self.dilation + 1

    @property
    def is_causal(self) -> bool:
        """Whether the window has several taps and is padded to end at its output position."""
        return self.before == self.extent - 1 > 0 and self.after == 0

    def get_span(self, start: int, stop: int) -> tuple[int, int]:
        """The src range of windows ``start`` to ``stop``. Padding is outside ``[0, size)``."""
        first = start * self.stride - self.before
        last = first + (stop - start - 1) * self.stride + (self.window - 1) * self.dilation
        return first, last + 1

    def get_window_range(self, start: int, stop: int) -> tuple[int, int]:
        """The range of windows that overlap src positions ``start`` to ``stop``."""
        first = min(max((start + self.before - self.extent) // self.stride + 1, 0), self.count)
        return first, max(min((stop - 1 + self.before) // self.stride + 1, self.count), first)


class Bins(NamedTuple):
    """Adaptive pooling's uneven windows: bin ``i`` overlaps ``[i, i + 1) * size / count``."""

    size: Size
    count: Size

    def get_span(self, start: int, stop: int) -> tuple[int, int]:
        """The src range of bins ``start`` to ``stop``."""
        return start * self.size // self.count, -(-stop * self.size // self.count)


def make_unit_axis(size: Size) -> Axis:
    """A window of size 1, which is the identity on an axis of ``size``."""
    return Axis(size, 1, 1, 1, 0, 0, size)


UNIT_AXIS = make_unit_axis(1)


class Geometry(NamedTuple):
    """One sliding-window operation, described in its forward direction."""

    batch: Size
    channels: Size
    out_channels: Size
    groups: int
    axes: tuple[Axis, ...]
    channels_last: bool

    @property
    def sizes(self) -> Shape:
        return tuple([axis.size for axis in self.axes])

    @property
    def window(self) -> tuple[int, ...]:
        return tuple([axis.window for axis in self.axes])

    @property
    def grid(self) -> Shape:
        return tuple([axis.count for axis in self.axes])

    @property
    def pads(self) -> tuple[tuple[Size, Size], ...]:
        return tuple([(axis.before, axis.after) for axis in self.axes])

    @property
    def input_shape(self) -> Shape:
        return join_shape(self.batch, self.channels, self.sizes, self.channels_last)

    @property
    def output_shape(self) -> Shape:
        return join_shape(self.batch, self.out_channels, self.grid, self.channels_last)


def is_causal(axes: Sequence[Axis]) -> bool:
    """Whether no input may affect an earlier output: an axis is causal, or the data is 1-D.

    A 1-D signal is often padded by the caller, so ``axes`` may not show that it is causal.
    """
    return any(axis.is_causal for axis in axes) or sum(axis.size > 1 for axis in axes) <= 1


def join_shape(batch: Size, channels: Size, spatial: Iterable[Size], channels_last: bool) -> Shape:
    """The shape of an array in the given layout."""
    return (batch, *spatial, channels) if channels_last else (batch, channels, *spatial)


def split_shape(
    shape: Sequence[Size], channels_last: bool, name: str = "x"
) -> tuple[Size, Size, Shape]:
    """The batch, channels and spatial sizes of an array in the given layout."""
    shape = tuple(shape)
    if not 3 <= len(shape) <= 5:
        layout = "(N, *spatial, C)" if channels_last else "(N, C, *spatial)"
        raise ValueError(
            f"{name} must be {layout} with 1 to 3 spatial axes, "
            f"but has rank {len(shape)}: shape {shape}"
        )
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise ValueError(f"{name} has a negative size: shape {shape}")
    return (shape[0], shape[-1], shape[1:-1]) if channels_last else (shape[0], shape[1], shape[2:])


def compute_dense_strides(
    shape: Sequence[int], order: Sequence[int], itemsize: int = 1
) -> tuple[int, ...]:
    """The strides of a dense array whose axes are in ``order``, outermost first."""
    strides, step = [0] * len(shape), itemsize
    for axis in reversed(order):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def multiply_sizes(*sizes: Size) -> Size:
    """The product of ``sizes``, or ``None`` if any is unknown."""
    return None if any(size is None for size in sizes) else math.prod(sizes)


def clamp_nonnegative(value: Size) -> Size:
    return (value + abs(value)) // 2


def are_known_to_differ(a: Size, b: Size) -> bool:
    return isinstance(a, int) and isinstance(b, int) and a != b
