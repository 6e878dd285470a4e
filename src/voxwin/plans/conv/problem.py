"""Descriptors of a convolution: the call, the problem that the kernels run, and the plan."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from voxwin.plans import costs
from voxwin.plans.grids import ceil_div
from voxwin.plans.layouts import pad_to_rank3
from voxwin.plans.machine import Machine
from voxwin.runtime.isa import kernels
from voxwin.shapes import Axis


class Operand(NamedTuple):
    """The memory layout of x or y."""

    channels_last: bool
    is_dense_channels_last: bool
    # Contiguous rows in the compute dtype, and no prologue or epilogue other than a bias.
    allows_direct_access: bool


class ConvCall(NamedTuple):
    """One call, in terms of the forward convolution. Channel counts are per group."""

    form: str
    batch: int
    groups: int
    x_channels: int
    y_channels: int
    axes: tuple[Axis, ...]
    border: str
    itemsize: int  # of the compute dtype
    x: Operand
    y: Operand
    weight_strides: tuple[int, ...]
    weight_itemsize: int
    weight_has_compute_dtype: bool
    machine: Machine
    # The source has several segments, or the epilogue is more than a bias and may compute moments.
    is_fused: bool = False
    computes_moments: bool = False


@dataclass(frozen=True, repr=False, slots=True)
class ConvPlan:
    """How one convolution runs. ``method`` is "direct" or "winograd"; print it for the details."""

    call: ConvCall
    method: str
    description: str

    def __repr__(self) -> str:
        return f"ConvPlan({self.call.form}: {self.description})"


class Option(Protocol):
    """A candidate plan. Estimating its cost is fast, and only the cheapest is built."""

    cycles: float

    def build(self) -> ConvPlan: ...


class Phase(NamedTuple):
    """The outputs at one offset within a stride, with their (weight tap, window tap) pairs."""

    offset: int
    taps: tuple[tuple[int, int], ...]


class Problem:
    """A call in the direction that it runs: the input gradient slides over y and writes x."""

    def __init__(self, call: ConvCall) -> None:
        self.call, self.machine, self.itemsize = call, call.machine, call.itemsize
        self.batch, self.groups, self.border = call.batch, call.groups, call.border
        self.lanes, self.transposed = call.machine.count_lanes(call.itemsize), call.form == "input"
        self.type = kernels.Element.F32 if call.itemsize == 4 else kernels.Element.F64
        self.forward = forward = pad_to_rank3(call.axes)
        self.window = [axis.window for axis in forward]
        self.taps = math.prod(self.window)
        out_step, in_step = call.weight_strides[:2]
        group_step = out_step * call.y_channels
        sides = [(call.x_channels, call.x, in_step), (call.y_channels, call.y, out_step)]
        if self.transposed:
            sides.reverse()
        (self.in_channels, self.source, in_step), (self.out_channels, self.out, out_step) = sides
        # (group, input channel, z, y, x, output channel)
        self.weight_strides = [
            group_step,
            in_step,
            *pad_to_rank3(call.weight_strides[2:], 0),
            out_step,
        ]
        self.out_stride = [axis.stride if self.transposed else 1 for axis in forward]
        self.axes: list[Axis] = []
        self.phases: list[list[Phase]] = []
        for axis in forward:
            sliding, phases = (
                _build_transposed_axis(axis) if self.transposed else _build_forward_axis(axis)
            )
            self.axes.append(sliding)
            self.phases.append(phases)
        self.counts = [axis.count for axis in self.axes]
        self.positions = self.batch * math.prod(self.counts)
        self.max_gain = math.inf  # of a Winograd tile's rounding error
        self.weights = self.groups * self.in_channels * self.out_channels * self.taps
        # The factors that ``to_polyphase`` has folded into the channels or groups.
        self.strides, self.source_phases, self.out_phases = [1, 1, 1], 1, 1

    @property
    def reads_padding(self) -> bool:
        spans = [(*axis.get_span(0, axis.count), axis.size) for axis in self.axes]
        return any(start < 0 or stop > size for start, stop, size in spans)

    @property
    def min_direct_cycles(self) -> float:
        """A lower bound for any direct strategy: the multiply-adds alone."""
        windows = self.batch * math.prod([axis.count for axis in self.forward])
        return costs.MULTIPLY_ADD * windows * self.weights / self.lanes

    def is_split(self, axis: Axis) -> bool:
        """Whether Winograd handles the outer taps of ``axis`` separately from the middle tap."""
        return self.call.form == "forward" and (axis.window, axis.stride) == (3, 2)

    def to_polyphase(self) -> Problem:
        """The equivalent problem with stride 1, except on split axes.

        The phases of a stride become input channels or, if transposed, groups.
        """
        phased = copy.copy(self)
        phased.strides = [1 if self.is_split(axis) else axis.stride for axis in self.forward]
        phased.out_stride = [1, 1, 1]
        phased.axes, phased.window = (
            list(self.axes),
            list(map(ceil_div, self.window, phased.strides, strict=True)),
        )
        for i, (axis, window) in enumerate(zip(self.forward, phased.window, strict=True)):
            if axis.stride > 1 and self.transposed:
                skipped, before = divmod(axis.before, axis.stride)
                count = ceil_div(axis.size + before, axis.stride)
                phased.axes[i] = Axis(axis.count, window, 1, 1, window - 1 - skipped, 0, count)
            elif phased.strides[i] > 1:
                phased.axes[i] = axis._replace(window=window, stride=1)
        phased.taps, phased.counts = math.prod(phased.window), [axis.count for axis in phased.axes]
        if self.transposed:
            phased.out_phases = math.prod(phased.strides)
        else:
            phased.source_phases = math.prod(phased.strides)
        phased.in_channels *= phased.source_phases
        phased.groups *= phased.out_phases
        return phased

    def count_vectors(self, elements: int) -> int:
        return ceil_div(elements, self.lanes)


def format_shape(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))


def _build_forward_axis(axis: Axis) -> tuple[Axis, list[Phase]]:
    return axis, [Phase(0, tuple((tap, tap) for tap in range(axis.window)))]


def _build_transposed_axis(axis: Axis) -> tuple[Axis, list[Phase]]:
    """Position ``q * stride + offset`` takes tap j from window ``q + shift``, if that divides."""
    shifts = [divmod(tap * axis.dilation - axis.before, axis.stride) for tap in range(axis.window)]
    latest = shifts[-1][0]
    dilation = math.gcd(*[latest - shift for shift, _ in shifts]) or 1
    taps: list[list[tuple[int, int]]] = [[] for _ in range(min(axis.stride, axis.size))]
    for tap, (shift, offset) in enumerate(shifts):
        if offset < len(taps):
            taps[offset].append((tap, (latest - shift) // dilation))
    window = (latest - shifts[0][0]) // dilation + 1
    sliding = Axis(axis.count, window, 1, dilation, latest, 0, ceil_div(axis.size, axis.stride))
    return sliding, [Phase(offset, tuple(pairs)) for offset, pairs in enumerate(taps)]
