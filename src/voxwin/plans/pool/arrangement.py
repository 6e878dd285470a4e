"""Maps a pool's arrays onto the axis passes: the compute dtype, the layout and the axis order."""

import math
from typing import NamedTuple

import numpy as np

from voxwin.plans.axis import AxisPass
from voxwin.plans.elements import FLOAT32, FLOAT64, get_accumulator_dtype, is_half
from voxwin.plans.grids import ceil_div, choose_even_tile
from voxwin.plans.layouts import find_dense_layouts, has_channels_last
from voxwin.plans.machine import Machine
from voxwin.plans.separable import should_fuse_passes
from voxwin.runtime.isa import kernels
from voxwin.shapes import MAX_INT32, Axis, Bins, Shape, make_unit_axis

MAX_INT32_OFFSETS = MAX_INT32  # the range of a 32-bit lane
# In vectors. Planes up to SMALL_PLANE are pooled channels-last, in pixels of CHANNEL_BLOCK. Planes
# of half that size use two blocks.
SMALL_ROW, SMALL_PLANE, CHANNEL_BLOCK = 4, 32, 4
WIDE_PIXEL = 2  # vectors
MAX_ROW_L2_RATIO = 2  # A window along x is loaded whole.
ROWS_SHARING_BINS = 8


class PoolCall(NamedTuple):
    """One call on (N, C, *spatial) arrays. If ``transposed``, the source is the pooled side."""

    planes: tuple[int, int]
    axes: tuple[Axis | Bins, ...]
    source_strides: Shape
    source_dtype: np.dtype
    out_strides: Shape
    out_dtype: np.dtype
    op: str  # "sum", "max" or "min"
    transposed: bool = False
    count_padding: bool = False
    divisor: int = 1  # 0 to divide by each window's element count
    border: str | tuple[str, ...] | None = None  # or one for each axis; None ignores the padding
    weighted: tuple[bool, ...] = ()  # for each axis of a sum with a border
    index_strides: Shape = ()
    index_itemsize: int = 0
    fill: int = 0  # the bits of the padding value for the border "zeros"
    compute_dtype: np.dtype | None = None  # by default, derived from out_dtype

    def get_shape(self, pooled: bool) -> Shape:
        return (*self.planes, *[axis.count if pooled else axis.size for axis in self.axes])


class ArrangedAxis(NamedTuple):
    """An axis of the arrangement, with its strides in the source, the output and the indices."""

    axis_pass: AxisPass
    strides: tuple[int, ...]


class Arrangement(NamedTuple):
    """Two outer axes, the three axes of the passes, and the channels per pixel."""

    lines: list[ArrangedAxis]
    compute_dtype: np.dtype
    pixel_size: int
    channel_strides: tuple[int, ...]
    channels: int  # along the second axis and within its pixels
    rows_are_signals: bool  # y represents the channels or the batch, which indices exclude

    def get_strides(self, array: int) -> list[int]:
        return [*[line.strides[array] for line in self.lines], self.channel_strides[array]]

    def is_dense(self, array: int, itemsize: int, axes: int) -> bool:
        """Whether the pixels and the innermost ``axes`` axes of ``array`` are contiguous."""
        passes = [line.axis_pass for line in self.lines[-axes:]]
        sizes = [each.outputs if array else each.sources for each in passes]
        steps = self.get_strides(array)[-1 - axes :]
        for size, step in zip([self.pixel_size, *sizes[::-1]], steps[::-1], strict=True):
            if size > 1 and step != itemsize:
                return False
            itemsize *= size
        return self.channels % self.pixel_size == 0


def is_global_window(axis: Axis | Bins) -> bool:
    """Whether ``axis`` has a single window that covers exactly its positions."""
    if isinstance(axis, Bins):
        return bool(axis.count == 1)
    return axis.count == 1 and axis.before == 0 and axis.window == axis.extent == axis.size


def arrange_axes(call: PoolCall, max_pixel_size: int, machine: Machine) -> Arrangement:
    batch, channels = call.planes
    compute_dtype = _choose_compute_dtype(call)
    pixel_size = min(_choose_pixel_size(call, compute_dtype.itemsize, machine), max_pixel_size)
    pixel_bytes, index_strides = (
        pixel_size * compute_dtype.itemsize,
        call.index_strides or call.out_strides,
    )
    strides = list(zip(call.source_strides, call.out_strides, index_strides, strict=True))

    def make_outer_axis(size: int, steps: tuple[int, ...]) -> ArrangedAxis:
        return ArrangedAxis(AxisPass(make_unit_axis(size), call.transposed), steps)

    samples, unit = make_outer_axis(batch, strides[0]), make_outer_axis(1, (0, 0, 0))
    blocks = make_outer_axis(
        ceil_div(channels, pixel_size), tuple([pixel_size * step for step in strides[1]])
    )
    lines = [ArrangedAxis(*pair) for pair in zip(_build_passes(call), strides[2:], strict=True)]
    max_window = MAX_ROW_L2_RATIO * machine.l2 // pixel_bytes
    while len(lines) > 1 and (merged := _merge_axes(lines[-2], lines[-1], max_window)):
        lines[-2:] = [merged]
    # Indices count from the start of the first row, in lanes that may have only 32 bits.
    elements = batch * (channels + pixel_size) * lines[-1].axis_pass.sources
    signals = len(lines) == 1 and not (call.index_itemsize and elements >= MAX_INT32_OFFSETS)
    if signals and pixel_size == 1 < channels:
        lines, channels = [samples, unit, unit, blocks, *lines], 1
    elif signals:
        lines = [unit, blocks, unit, samples, *lines]
    elif (
        len(lines) == 2
        and pixel_bytes >= WIDE_PIXEL * machine.vector
        and _is_one_pass_cheaper(*lines)
    ):
        lines = [samples, blocks, *lines, unit]
    else:
        lines = [samples, blocks, *[unit] * (3 - len(lines)), *lines]
    return Arrangement(lines, compute_dtype, pixel_size, strides[1], channels, signals)


def _choose_compute_dtype(call: PoolCall) -> np.dtype:
    dtype = call.out_dtype
    if call.compute_dtype is not None:
        return call.compute_dtype
    if call.op == "sum":
        return get_accumulator_dtype(dtype)
    # Each value lane has an index lane of equal width, which counts the elements of a sample.
    if call.index_itemsize and math.prod(call.get_shape(False)[1:]) >= MAX_INT32_OFFSETS:
        return dtype if dtype.itemsize == 8 else FLOAT64
    return FLOAT32 if is_half(dtype) or (call.index_itemsize and dtype.itemsize < 4) else dtype


def _build_passes(call: PoolCall) -> list[AxisPass]:
    passes, weights = [], 0
    for i, axis in enumerate(call.axes):
        if isinstance(axis, Bins) and axis.size % axis.count == 0:
            width = axis.size // axis.count
            axis = Axis(axis.size, width, width, 1, 0, 0, axis.count)
        border = call.border[i] if isinstance(call.border, tuple) else call.border
        if border is None or isinstance(axis, Bins):
            passes.append(AxisPass(axis, call.transposed))
        elif call.weighted and call.weighted[i]:
            passes.append(AxisPass.from_bordered_axis(axis, border, weights))
            weights += kernels.TAP_LIST_BYTES + axis.window * kernels.TAP_BYTES
        else:
            passes.append(AxisPass.from_bordered_axis(axis, border))
    return passes


def _merge_axes(y: ArrangedAxis, x: ArrangedAxis, max_window: int) -> ArrangedAxis | None:
    """Merge y and x if non-overlapping windows cover whole, evenly spaced rows."""
    if any(
        each.transposed or each.load_axis or each.weights is not None
        for each in (y.axis_pass, x.axis_pass)
    ):
        return None
    rows, width = y.axis_pass.axis, x.axis_pass.sources
    if (
        not isinstance(rows, Axis)
        or not is_global_window(x.axis_pass.axis)
        or rows.before
        or rows.after
    ):
        return None
    if not is_global_window(rows) and not 1 < rows.window == rows.extent == rows.stride:
        return None
    if rows.size > 1 and width > 1 and y.strides[0] != width * x.strides[0]:
        return None
    window = rows.window * width
    if window > max_window:
        return None
    merged = AxisPass(Axis(rows.size * width, window, window, 1, 0, 0, rows.count))
    return ArrangedAxis(merged, ((x if width > 1 else y).strides[0], *y.strides[1:]))


def _is_one_pass_cheaper(y: ArrangedAxis, x: ArrangedAxis) -> bool:
    """Whether to treat wide pixels as rows, so that one pass reduces the taps of both axes."""
    overlapping = y.axis_pass.uses_van_herk or x.axis_pass.uses_van_herk
    return (
        not overlapping and should_fuse_passes(y.axis_pass, x.axis_pass) and x.axis_pass.outputs > 1
    )


def _choose_pixel_size(call: PoolCall, itemsize: int, machine: Machine) -> int:
    """The channels per pixel; 1 is channels-first. By default, the larger side's layout."""
    channels = call.planes[1]
    source, out = call.get_shape(call.transposed), call.get_shape(not call.transposed)
    layouts = out_layouts = find_dense_layouts(out, call.out_strides, call.out_dtype.itemsize)
    if not call.transposed and 2 * math.prod(out) <= math.prod(source):
        layouts = (
            find_dense_layouts(source, call.source_strides, call.source_dtype.itemsize) or layouts
        )
    if layouts[0] if len(layouts) == 1 else has_channels_last(source, call.source_strides):
        return channels
    if channels * itemsize < machine.vector or itemsize < 4:
        return 1
    # With one channel at a time, the store would revisit each cache line for every channel.
    if out_layouts == (True,) or _has_small_planes(call, itemsize, machine):
        lanes, plane = (
            machine.count_lanes(itemsize),
            math.prod([axis.size for axis in call.axes[-2:]]),
        )
        vectors = CHANNEL_BLOCK * (2 if 2 * plane <= SMALL_PLANE * lanes else 1)
        return min(choose_even_tile(channels, vectors * lanes, lanes), channels)
    return 1


def _has_small_planes(call: PoolCall, itemsize: int, machine: Machine) -> bool:
    """Whether rows fill so few vectors that transposing the planes is faster."""
    sizes, last = [axis.size for axis in call.axes], call.axes[-1]
    if all(map(is_global_window, call.axes)):
        return False
    if call.transposed and isinstance(last, Bins) and last.size % last.count:
        # Uneven bins are spread one position at a time, which is slow if few rows share a bin.
        rows = math.prod([axis.count for axis in call.axes[:-1]])
        if ROWS_SHARING_BINS * rows > math.prod(sizes[:-1]):
            return True
    lanes = machine.count_lanes(itemsize)
    return sizes[-1] <= SMALL_ROW * lanes and math.prod(sizes[-2:]) <= SMALL_PLANE * lanes
