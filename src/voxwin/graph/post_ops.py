"""The per-channel post-ops that a load or a store applies, and their coefficients in a call.

A post-op list is any number of norms and arithmetic ops, followed by at most one activation. Its
coefficients are read on every call. No two ops are folded into one: expanding ``(x - m) / s``
would cancel catastrophically where ``s`` is small. A norm that computes its statistics is
first in its list, and a kernel inserts those statistics into the coefficients last.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from voxwin.graph.buffers import Arrays, Buffer
from voxwin.ops import Normalization
from voxwin.primitives.fusion import DeferredStatistics, Pointwise

# "add", "multiply" or "divide", and a number or an array of shape (C,) or (N, C).
type ArithmeticStep = tuple[str, Any]

_NON_DECREASING = ("relu", "relu6", "leaky_relu", "elu", "sigmoid", "tanh")


class Norm(NamedTuple):
    """A norm with precomputed statistics, or else with the ``moments`` of its input's channels."""

    params: Normalization
    weight: Buffer | None
    bias: Buffer | None
    mean: Buffer | None = None
    variance: Buffer | None = None
    moments: tuple[Buffer, ...] = ()  # one for each part of a concatenation

    def get_inputs(self) -> list[Buffer]:
        return [each for each in (*self[1:5], *self.moments) if each]

    def read_coefficients(self, arrays: Arrays) -> tuple[Any, Any, Any]:
        """Return the center, scale and shift, excluding statistics that come from ``moments``."""
        params, weight, bias, mean_buffer, variance_buffer, _ = self
        scale, shift = arrays[weight] if weight else 1, arrays[bias] if bias else 0
        if variance_buffer is None:
            return 0, scale, shift
        mean, variance = arrays[mean_buffer] if mean_buffer else None, arrays[variance_buffer]
        deviation = np.sqrt(np.add(variance, params.eps, dtype=np.float64))
        if not params.eps:
            deviation[deviation == 0] = np.inf  # as in the unfused norm ops
        if (group_size := params.channels // params.groups) > 1:
            deviation = deviation.repeat(group_size, -1)
            mean = None if mean is None else mean.repeat(group_size, -1)
        return 0 if mean is None else mean, scale / deviation, shift

    def get_statistics(self, arrays: Arrays, channels: slice | None) -> DeferredStatistics:
        params, moments = self.params, tuple([arrays[part] for part in self.moments])
        group_size = params.channels // params.groups
        first_channel = channels.start if channels else 0
        return DeferredStatistics(
            moments, group_size, params.across_batch, params.eps, first_channel
        )

    def __str__(self) -> str:
        if self.params.across_batch:
            return "batch_norm"
        return "instance_norm" if self.params.groups == self.params.channels else "group_norm"


class Arithmetic(NamedTuple):
    """A binary op with a scalar, or with an array that is constant within each channel."""

    op: str
    operand: Buffer | float
    shape: tuple[int, ...] = ()  # the array's, as (C,) or (N, C), where C may be 1
    channels: int = 1

    def get_inputs(self) -> list[Buffer]:
        return [self.operand] if isinstance(self.operand, Buffer) else []

    def read_step(self, arrays: Arrays) -> ArithmeticStep:
        coefficient = _read_per_channel(self.operand, arrays, self.shape, self.channels)
        return ("add", -coefficient) if self.op == "subtract" else (self.op, coefficient)

    def __str__(self) -> str:
        return f"{self.op} {self.operand}"


class Activation(NamedTuple):
    kind: str
    slope: Buffer | float
    channels: int

    def get_inputs(self) -> list[Buffer]:
        return [self.slope] if isinstance(self.slope, Buffer) else []

    def __str__(self) -> str:
        return "prelu" if self.get_inputs() else self.kind


type PostOp = Norm | Arithmetic | Activation


class PostOps(NamedTuple):
    """Post-ops in order, each with the range of its channels that applies, or None for all."""

    entries: tuple[tuple[Any, slice | None], ...] = ()

    def __bool__(self) -> bool:
        return bool(self.entries)

    def with_post_op(self, post_op: PostOp, channels: slice | None = None) -> PostOps:
        return PostOps((*self.entries, (post_op, channels)))

    @property
    def has_activation(self) -> bool:
        return bool(self.entries) and isinstance(self.entries[-1][0], Activation)

    @property
    def commutes_with_extrema(self) -> bool:
        """Whether the post-ops are monotonic within each channel, and create no NaN.

        A norm that computes its statistics leaves no infinity for a scale of 0 to multiply.
        Further arithmetic could turn an element other than the extremum into NaN, as in 0 / 0.
        """
        if len(self.entries) != 1 + self.has_activation:
            return False
        if not getattr(self.entries[0][0], "moments", None):
            return False
        last = self.entries[-1][0]
        if not self.has_activation:
            return True
        return last.kind in _NON_DECREASING and not last.get_inputs() and last.slope >= 0

    def get_inputs(self) -> Iterator[Buffer]:
        for post_op, _ in self.entries:
            yield from post_op.get_inputs()

    @property
    def has_computed_coefficients(self) -> bool:
        """Whether any coefficient is an intermediate result, other than a norm's statistics."""
        moments = getattr(self.entries[0][0], "moments", ()) if self.entries else ()
        return any(not (buffer.is_input or buffer in moments) for buffer in self.get_inputs())

    def get_labels(self) -> list[str]:
        return [str(post_op) for post_op, _ in self.entries]

    def make_pointwise(self, arrays: Arrays) -> Pointwise | None:
        if not self.entries:
            return None
        result = Pointwise()
        steps: list[ArithmeticStep] = []
        for index, (post_op, channels) in enumerate(self.entries):
            if isinstance(post_op, Activation):
                slope = _read_per_channel(post_op.slope, arrays, (-1,), post_op.channels)
                result = result._replace(
                    activation=post_op.kind, slope=_slice_channels(slope, channels)
                )
            elif isinstance(post_op, Arithmetic):
                op, coefficient = post_op.read_step(arrays)
                steps.append((op, _slice_channels(coefficient, channels)))
            else:
                center, scale, shift = [
                    _slice_channels(t, channels) for t in post_op.read_coefficients(arrays)
                ]
                if index:
                    steps += ("add", -center), ("multiply", scale), ("add", shift)
                else:
                    statistics = (
                        post_op.get_statistics(arrays, channels) if post_op.moments else None
                    )
                    result = Pointwise(center, scale, shift, statistics=statistics)
        if steps and not isinstance(self.entries[0][0], Norm):
            # With no shift, the leading affine map rounds exactly as these two steps would.
            center = -steps.pop(0)[1] if steps[0][0] == "add" else 0
            scale = steps.pop(0)[1] if steps and steps[0][0] == "multiply" else 1
            result = result._replace(center=center, scale=scale)
        return result._replace(arithmetic=tuple(steps)) if steps else result


def _read_per_channel(
    operand: Buffer | float, arrays: Arrays, shape: tuple[int, ...], channels: int
) -> Any:
    if not isinstance(operand, Buffer):
        return operand
    coefficient = arrays[operand].reshape(shape).astype(np.float64)
    return coefficient if coefficient.shape[-1] == channels else coefficient.repeat(channels, -1)


def _slice_channels(values: Any, channels: slice | None) -> Any:
    return values[..., channels] if channels and isinstance(values, np.ndarray) else values
