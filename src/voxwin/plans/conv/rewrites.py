"""Plans that replace a call with an inner call, on rearranged arrays or one tap at a time.

Each ``get_inner_call`` returns that call, or None if the rewrite does not apply.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

from voxwin.plans import costs
from voxwin.plans.conv.problem import ConvCall, ConvPlan, Operand, Option
from voxwin.plans.layouts import compute_dense_strides
from voxwin.plans.plan import SCRATCH_LIMIT
from voxwin.shapes import Axis

CHANNELS_LAST = Operand(channels_last=True, is_dense_channels_last=True, allows_direct_access=True)
CHANNELS_FIRST = Operand(
    channels_last=False, is_dense_channels_last=False, allows_direct_access=True
)


@dataclass(frozen=True, repr=False, slots=True)
class Rewrite(ConvPlan):
    inner: ConvPlan
    label: ClassVar[str]

    @classmethod
    def wrap_plan(cls, call: ConvCall, inner: ConvPlan) -> Rewrite:
        return cls(call, inner.method, f"{inner.description}, {cls.label}", inner)

    @staticmethod
    def estimate_cost(call: ConvCall) -> float:
        """The cycles that the rewrite adds, if it is optional."""
        return 0


class RewriteOption:
    """An ``Option`` that wraps another in a rewrite."""

    def __init__(self, kind: type[Rewrite], call: ConvCall, inner: Option) -> None:
        self.kind, self.call, self.inner = kind, call, inner
        self.cycles = inner.cycles + kind.estimate_cost(call)

    def build(self) -> ConvPlan:
        return self.kind.wrap_plan(self.call, self.inner.build())


class ChannelsLastRewrite(Rewrite):
    """Transposing whole arrays is cheaper than transposing each row a few positions at a time."""

    label = "on channels-last copies"

    @staticmethod
    def get_inner_call(call: ConvCall) -> ConvCall | None:
        x, size = call.axes[-1], _count_transposed_elements(call) * call.itemsize
        applies = x.stride * x.dilation > 1 and 0 < size <= SCRATCH_LIMIT and not call.is_fused
        return call._replace(x=CHANNELS_LAST, y=CHANNELS_LAST) if applies else None

    @staticmethod
    def estimate_cost(call: ConvCall) -> float:
        lanes = call.machine.count_lanes(call.itemsize)
        copying = 2 * costs.estimate_move(_count_transposed_elements(call), lanes, lanes, lanes)
        return copying + costs.estimate_serial(costs.CHANNELS_LAST_COPY_CALLS, call.machine)


class StrideToChannelsRewrite(Rewrite):
    """Transposed windows that tile a row write adjacent pixels, which fill vectors together."""

    label = "with the stride folded into the channels"

    @staticmethod
    def get_inner_call(call: ConvCall) -> ConvCall | None:
        *others, x = call.axes
        tiles_row = x == Axis(x.count * x.stride, x.stride, x.stride, 1, 0, 0, x.count)
        is_supported = call.form == "input" and call.x.is_dense_channels_last and call.groups == 1
        if not (tiles_row and x.stride > 1 and is_supported):
            return None
        axes = (*others, _make_pointwise_axis(x.count))
        shape = (call.y_channels, call.x_channels * x.stride, *[axis.window for axis in axes])
        strides = compute_dense_strides(
            shape, (1, *range(len(shape) - 1, 1, -1), 0), call.weight_itemsize
        )
        return call._replace(x_channels=shape[1], axes=axes, weight_strides=tuple(strides))

    @staticmethod
    def estimate_cost(call: ConvCall) -> float:
        weights = call.x_channels * call.y_channels * math.prod([a.window for a in call.axes])
        return (
            costs.estimate_serial(costs.STRIDE_TO_CHANNELS_CALLS, call.machine)
            + costs.COPY_WEIGHT * weights
        )


class PadAndFoldRewrite(Rewrite):
    """Computes the padded input's gradient, and folds it onto the positions the border repeats."""

    label = "into the padding and then folded"

    @staticmethod
    def get_inner_call(call: ConvCall) -> ConvCall | None:
        if call.form != "input" or call.border == "zeros":
            return None
        axes = tuple([a._replace(size=_get_padded_size(a), before=0) for a in call.axes])
        x = CHANNELS_LAST if call.x.channels_last else CHANNELS_FIRST
        return call._replace(axes=axes, border="zeros", x=x, computes_moments=False)

    def get_fold_axes(self) -> tuple[Axis, ...]:
        return tuple(
            [Axis(a.size, 1, 1, 1, a.before, 0, _get_padded_size(a)) for a in self.call.axes]
        )


class PerTapRewrite(Rewrite):
    """An input gradient that multiplies no weight by the zeros around dy, and needs no halo."""

    label = "one tap at a time"

    @staticmethod
    def get_inner_call(call: ConvCall) -> ConvCall:
        return call._replace(
            axes=tuple([_make_pointwise_axis(axis.count) for axis in call.axes]),
            x=CHANNELS_FIRST,
            computes_moments=False,
        )

    def get_fold_axes(self, tap: tuple[int, ...]) -> tuple[Axis, ...]:
        taps = zip(self.call.axes, tap, strict=True)
        return tuple([a._replace(window=1, before=a.before - j * a.dilation) for a, j in taps])


def _make_pointwise_axis(size: int) -> Axis:
    return Axis(size, 1, 1, 1, 0, 0, size)


def _get_padded_size(axis: Axis) -> int:
    start, stop = axis.get_span(0, axis.count)
    return stop - start


def _count_transposed_elements(call: ConvCall) -> int:
    x = call.x_channels * math.prod([axis.size for axis in call.axes])
    y = call.y_channels * math.prod([axis.count for axis in call.axes])
    elements = x * (not call.x.channels_last) + y * (not call.y.channels_last)
    return int(elements * call.batch * call.groups)
