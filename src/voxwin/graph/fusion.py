"""Lowers a network to steps, in one traversal of its values.

Values are materialized lazily. A value is in one of two states:

- **Pending:** the output of a fused step that is not yet scheduled, and can take more post-ops.
- **Segments** of buffers, each with the post-ops and upsampling that a load will apply to it.

An op fuses into its producer's pending step if it can, and otherwise into its consumers' loads.
An op that can do neither becomes a separate pass.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from voxwin.graph import steps
from voxwin.graph.buffers import Buffer, concatenate_in_place
from voxwin.graph.network import ARITHMETIC, Network, Value
from voxwin.graph.post_ops import Activation, Arithmetic, Norm, PostOp
from voxwin.graph.steps import FusedStep, Segment, Step
from voxwin.ops import Resampling, Selection
from voxwin.plans.pointwise.interpolation import Interpolation, compute_resampling_taps
from voxwin.shapes import Axis

Segments = tuple[Segment, ...]

# From this count, segments share one allocation. Two stay separate, so each is freed separately.
MIN_MERGED_SEGMENTS = 3
_FLOAT64 = np.dtype(np.float64)


class Fusion:
    """``steps`` compute the buffers ``outputs`` from the buffers ``inputs``."""

    def __init__(self, network: Network, results: Sequence[Value]) -> None:
        self.steps: list[Step] = []
        self.inputs = [
            Buffer(v.shape, v.dtype, v.name, False, is_input=True) for v in network.inputs
        ]
        self.outputs = [Buffer(v.shape, v.dtype, f"out{i}", False) for i, v in enumerate(results)]
        self._states: dict[Value, FusedStep | Segments] = {
            value: (Segment(buffer),)
            for value, buffer in zip(network.inputs, self.inputs, strict=True)
        }
        self._writers: dict[Buffer, Step] = {}
        self._moments: dict[Buffer, Buffer] = {}
        self._results: dict[Value, list[Buffer]] = defaultdict(list)
        for value, buffer in zip(results, self.outputs, strict=True):
            self._results[value].append(buffer)
        self._users: dict[Value, list[Value]] = defaultdict(list)
        live = []
        for value in reversed(network.values):
            if self._users[value] or self._results[value]:
                live.append(value)
                for operand in filter(_is_value, value.operands):
                    self._users[operand].append(value)
        for value in reversed(live):
            if value.op != "input":
                rule = "arithmetic" if value.op in ARITHMETIC else value.op
                self._states[value] = getattr(self, f"_visit_{rule}")(value, *value.operands)
            self._finalize_value(value)

    def _finalize_value(self, value: Value) -> None:
        """Only a value with one user stays pending. Materialize it now if a user will need it."""
        for out in self._results[value]:
            step = self._states[value]
            if not isinstance(step, FusedStep):
                step = self._make_copy_step(value, "the result is stored for the caller")
            step.out = out
            self._states[value] = self._schedule_step(step)
        if len(users := self._users[value]) > 1:
            self._get_segments(value)
            for user in users:
                if _is_residual_sum(user) or user.op in ("average", "pad"):
                    self._materialize_value(value, f"{user.name or user.op} needs it stored")

    def _schedule_step(self, step: Step) -> Segments:
        self.steps.append(step)
        self._writers[step.out] = step
        return (Segment(step.out),)

    def _get_segments(self, value: Value) -> Segments:
        """Return ``value`` as the segments that a load reads, scheduling its pending step."""
        state = self._states[value]
        self._states[value] = segments = (
            self._schedule_step(state) if isinstance(state, FusedStep) else state
        )
        return segments

    def _make_copy_step(self, value: Value, reason: str) -> FusedStep:
        return FusedStep(
            out=_make_buffer(value),
            segments=self._get_segments(value),
            name=value.name,
            reason=reason,
        )

    def _materialize_value(self, value: Any, reason: str = "a parameter is computed") -> Any:
        """Return ``value`` as one buffer of its dtype. A number or None is returned unchanged."""
        if not _is_value(value):
            return value
        segments = _merge_segments(self._get_segments(value))
        if not _is_materialized(segments) or segments[0].buffer.dtype != value.dtype:
            segments = self._schedule_step(self._make_copy_step(value, reason))
        self._states[value] = segments
        return segments[0].buffer

    def _get_pending_step(self, value: Value) -> FusedStep | None:
        """Return the pending step that produces ``value``, if it has no activation yet."""
        state = self._states[value]
        return state if isinstance(state, FusedStep) and not state.post_ops.has_activation else None

    def _fuse_post_op(self, value: Value, x: Value, post_op: PostOp) -> FusedStep | Segments:
        step = self._get_pending_step(x)
        if step is None or (step.residual and not isinstance(post_op, Activation)):
            segments = self._get_segments(x)
            if not any(segment.post_ops.has_activation for segment in segments):
                return _append_post_op(segments, post_op)
            step = self._make_copy_step(x, "a load applies only one activation, last")
        step.post_ops, step.out = step.post_ops.with_post_op(post_op), _make_buffer(value)
        return step

    def _visit_conv(self, value: Value, x: Value, weight: Value, bias: Value | None) -> FusedStep:
        return FusedStep(
            out=_make_buffer(value),
            name=value.name,
            segments=self._get_segments(x),
            conv=value.params,
            transposed=value.op == "conv_input",
            weight=self._materialize_value(weight),
            bias=self._materialize_value(bias),
        )

    _visit_conv_input = _visit_conv

    def _visit_norm_given(
        self, value: Value, x: Value, *parameters: Value | None
    ) -> FusedStep | Segments:
        return self._fuse_post_op(
            value, x, Norm(value.params, *map(self._materialize_value, parameters))
        )

    def _visit_norm(
        self, value: Value, x: Value, weight: Value | None, bias: Value | None
    ) -> Segments:
        if any(segment.post_ops for segment in self._get_segments(x)):
            self._materialize_value(x, "a norm needs its statistics")
        segments = self._get_segments(x)  # Upsampling changes neither mean nor variance.
        moments = tuple(
            self._request_moments(part) for segment in segments for part in segment.buffer.parts
        )
        norm = Norm(
            value.params,
            self._materialize_value(weight),
            self._materialize_value(bias),
            moments=moments,
        )
        return _append_post_op(segments, norm)

    def _request_moments(self, buffer: Buffer) -> Buffer:
        if buffer not in self._moments:
            moments = Buffer((2, *buffer.shape[:2]), _FLOAT64, channels_last=False)
            self._moments[buffer] = moments
            if isinstance(writer := self._writers.get(buffer), FusedStep):
                writer.moments = moments
            else:
                reason = "no fused store writes this norm's input"
                self._schedule_step(steps.Moments(out=moments, source=buffer, reason=reason))
        return self._moments[buffer]

    def _visit_activate(self, value: Value, x: Value, slope: Value | float) -> FusedStep | Segments:
        activation = Activation(value.params, self._materialize_value(slope), x.shape[1])
        return self._fuse_post_op(value, x, activation)

    def _visit_cast(self, value: Value, x: Value) -> FusedStep | Segments:
        if isinstance(state := self._states[x], FusedStep):
            state.out = _make_buffer(value)
        return state

    def _visit_arithmetic(self, value: Value, a: Any, b: Any) -> FusedStep | Segments:
        if _is_residual_sum(value):
            return self._fuse_residual(value, a, b)
        for x, operand in [(a, b), (b, a)][: 1 + (value.op in ("add", "multiply"))]:
            shape = _get_per_channel_shape(operand, value)
            if shape is not None and _is_value(x) and x.shape == value.shape:
                post_op = Arithmetic(
                    value.op, self._materialize_value(operand), shape, value.shape[1]
                )
                return self._fuse_post_op(value, x, post_op)
        operands = [self._materialize_value(each, f"{value.op} needs it stored") for each in (a, b)]
        reason = "only sums and terms for whole channels fuse"
        step = steps.Broadcast(
            out=_make_buffer(value), name=value.name, op=value.op, operands=operands, reason=reason
        )
        return self._schedule_step(step)

    def _fuse_residual(self, value: Value, a: Value, b: Value) -> FusedStep:
        def score_operand(x: Value) -> int:
            """Prefer a pending store, which adds for free, then an unmaterialized operand."""
            state, step = self._states[x], self._get_pending_step(x)
            if step and not step.residual:
                return 2
            return int(not isinstance(state, FusedStep) and not _is_materialized(state))

        x, residual = (a, b) if score_operand(a) > score_operand(b) else (b, a)
        if not _is_materialized(self._get_segments(residual)):
            self._materialize_value(residual, "a residual is read as it is stored")
        step = self._get_pending_step(x)
        if step is None or step.residual:
            has_post_ops = any(segment.post_ops for segment in self._get_segments(x))
            cause = "follows a norm or an activation" if has_post_ops else "follows no open store"
            step = self._make_copy_step(x, f"the sum {cause}")
            step.name = value.name
        step.residual, step.out = self._get_segments(residual)[0].buffer, _make_buffer(value)
        return step

    def _visit_concatenate(self, value: Value, *parts: Value) -> Segments:
        segments = tuple(segment for part in parts for segment in self._get_segments(part))
        should_merge = sum(len(segment.buffer.parts) for segment in segments) >= MIN_MERGED_SEGMENTS
        return _merge_segments(segments) if should_merge else segments

    def _visit_pad(self, value: Value, x: Value) -> Segments:
        (axes, border), source = value.params, self._materialize_value(x, "pad needs it stored")
        reason = "no convolution's own padding can take it"
        step = steps.Pad(
            out=self._take_output_buffer(value),
            name=value.name,
            source=source,
            axes=axes,
            border=border,
            reason=reason,
        )
        return self._schedule_step(step)

    def _visit_resample(self, value: Value, x: Value) -> Segments:
        if not (factors := _get_integer_factors(value.params, value.dtype)):
            return self._schedule_op(value, x, "only nearest upsampling by whole factors fuses")
        upsampled = []
        for segment in self._get_segments(x):
            repeats = np.multiply(factors, segment.repeats or 1)
            upsampled.append(
                segment._replace(repeats=tuple(repeats.tolist()) * bool(max(repeats) > 1))
            )
        return tuple(upsampled)

    def _visit_select(self, value: Value, x: Value) -> Segments:
        (buffer, post_ops, repeats), *others = self._get_segments(x)
        if (
            others
            or repeats
            or not (post_ops.commutes_with_extrema and _is_plain_max(value.params))
        ):
            return self._schedule_op(value, x)
        step = steps.HoistedMaxPool(
            out=Buffer(value.shape, buffer.dtype),
            name=value.name,
            source=buffer,
            op=value.op,
            params=value.params,
            post_ops=post_ops,
            reason="pooling does not fuse",
        )
        self._schedule_step(step)
        return (Segment(step.out, post_ops),)

    def _schedule_op(
        self, value: Value, x: Value, reason: str = "pooling does not fuse"
    ) -> Segments:
        source = self._materialize_value(x, f"{value.name or value.op} needs it stored")
        step = steps.OpStep(
            out=self._take_output_buffer(value),
            name=value.name,
            source=source,
            op=value.op,
            params=value.params,
            reason=reason,
        )
        return self._schedule_step(step)

    _visit_average = _schedule_op

    def _take_output_buffer(self, value: Value) -> Buffer:
        """Return the output buffer for a step that computes ``value`` and is scheduled now."""
        return self._results[value].pop() if self._results[value] else _make_buffer(value)


def _is_value(operand: Any) -> bool:
    return isinstance(operand, Value)


def _make_buffer(value: Value) -> Buffer:
    return Buffer(value.shape, value.dtype)


def _is_materialized(segments: Segments) -> bool:
    return len(segments) == 1 and segments[0].is_identity


def _is_residual_sum(value: Value) -> bool:
    return value.op == "add" and all(
        _is_value(operand) and operand.shape == value.shape for operand in value.operands
    )


def _merge_segments(segments: Segments) -> Segments:
    """Merge ``segments`` into one, if their producers can write into one allocation."""
    if len(segments) > 1 and all(segment.is_identity for segment in segments):
        merged = concatenate_in_place([segment.buffer for segment in segments])
        return (Segment(merged),) if merged else segments
    return segments


def _append_post_op(segments: Segments, post_op: PostOp) -> Segments:
    extended, start = [], 0
    for segment in segments:
        stop = start + segment.buffer.shape[1]
        channels = slice(start, stop) if len(segments) > 1 else None
        extended.append(segment._replace(post_ops=segment.post_ops.with_post_op(post_op, channels)))
        start = stop
    return tuple(extended)


def _get_per_channel_shape(operand: Any, result: Value) -> tuple[int, ...] | None:
    """Return the shape of ``operand`` as (C,) or (N, C), or None if it varies spatially."""
    if not _is_value(operand):
        return ()
    missing_rank = len(result.shape) - len(operand.shape)
    batch, channels, *spatial_shape = (1,) * missing_rank + operand.shape
    if max(spatial_shape) > 1:
        return None
    return (batch, channels) if batch > 1 else (channels,)


def _get_integer_factors(params: Resampling, dtype: np.dtype) -> tuple[int, ...]:
    """Return each axis's integer factor for nearest upsampling, or () for other resampling."""
    if params.mode == "linear":
        return ()
    interpolation = Interpolation(
        params.mode, params.align_corners, params.scales, params.vectorized
    )
    for axis, scale in zip(params.axes, params.scales or (0.0,) * 3, strict=False):
        repeated = np.arange(axis.size).repeat(axis.count // axis.size)
        if not np.array_equal(
            compute_resampling_taps(axis, scale, interpolation, dtype).src_indices, repeated
        ):
            return ()
    return tuple([axis.count // axis.size for axis in params.axes])


def _is_plain_max(params: Selection) -> bool:
    """Whether it is max pooling in which every window covers an input element."""
    if params.kind != "max" or params.border or params.skip_nan:
        return False
    return all(
        not isinstance(axis, Axis)
        or (axis.dilation == 1 and axis.get_window_range(0, axis.size) == (0, axis.count))
        for axis in params.axes
    )
