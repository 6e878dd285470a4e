"""The steps of a schedule. Each makes one pass over its data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from voxwin import ops, primitives
from voxwin.graph.buffers import Arrays, Buffer
from voxwin.graph.post_ops import PostOps
from voxwin.plans.pointwise.norms import Statistics
from voxwin.primitives.fusion import BoundCall, Epilogue, Source
from voxwin.runtime.threads import ThreadSettings
from voxwin.shapes import Axis

Settings = ThreadSettings | None


class Segment(NamedTuple):
    """A range of a value's channels, with what a load applies to them."""

    buffer: Buffer
    post_ops: PostOps = PostOps()
    repeats: tuple[int, ...] = ()

    @property
    def is_identity(self) -> bool:
        return not self.post_ops and not self.repeats

    def __str__(self) -> str:
        upsampled = [f"upsample {format_shape(self.repeats)}"] if self.repeats else []
        return " > ".join([str(self.buffer), *self.post_ops.get_labels(), *upsampled])


@dataclass(eq=False, kw_only=True)
class Step:
    """``reason`` explains why the step is a separate pass. It is empty for a convolution."""

    out: Buffer
    name: str = ""
    reason: str = ""

    def get_inputs(self) -> Iterator[Buffer]:
        raise NotImplementedError

    def get_outputs(self) -> list[Buffer]:
        return [self.out]

    def get_inplace_candidates(self) -> list[Buffer]:
        """Return the operands that ``out`` may alias: each element is read before its write."""
        return []

    def bind(self, arrays: Arrays, settings: Settings) -> BoundCall:
        """Return the step as a deferred call. This is called before any step has run."""
        return self._bind_early(arrays, settings) or partial(self.run, arrays, settings)

    def _bind_early(self, arrays: Arrays, settings: Settings) -> BoundCall | None:
        return None

    def run(self, arrays: Arrays, settings: Settings) -> None:
        raise NotImplementedError


@dataclass(eq=False, kw_only=True)
class FusedStep(Step):
    """A load and a store, with an optional convolution between them."""

    segments: Sequence[Segment]
    conv: ops.Convolution | None = None
    transposed: bool = False
    weight: Buffer | None = None
    bias: Buffer | None = None
    post_ops: PostOps = field(default_factory=PostOps)  # the residual precedes the activation
    residual: Buffer | None = None
    moments: Buffer | None = None

    def get_inputs(self) -> Iterator[Buffer]:
        for segment in self.segments:
            yield from (segment.buffer, *segment.post_ops.get_inputs())
        yield from filter(
            None, (self.weight, self.bias, self.residual, *self.post_ops.get_inputs())
        )

    def get_outputs(self) -> list[Buffer]:
        return [self.out, self.moments] if self.moments else [self.out]

    def get_inplace_candidates(self) -> list[Buffer]:
        copied, residual = [self.segments[0].buffer] if self.conv is None else [], self.residual
        if residual is None:
            return copied
        # A residual in another layout is first copied to the result.
        return [*copied, residual] if residual.has_same_layout(self.out) else []

    @cached_property
    def _has_computed_coefficients(self) -> bool:
        op_lists = [self.post_ops, *[segment.post_ops for segment in self.segments]]
        return any(post_ops.has_computed_coefficients for post_ops in op_lists)

    def _bind_early(self, arrays: Arrays, settings: Settings) -> BoundCall | None:
        return None if self._has_computed_coefficients else self._bind_kernel(arrays, settings)

    def run(self, arrays: Arrays, settings: Settings) -> None:
        self._bind_kernel(arrays, settings)()

    def _bind_kernel(self, arrays: Arrays, settings: Settings) -> BoundCall:
        sources = [
            Source(arrays[buffer], post_ops.make_pointwise(arrays), repeats)
            for buffer, post_ops, repeats in self.segments
        ]
        get: Any = arrays.get
        pointwise, out, conv = self.post_ops.make_pointwise(arrays), arrays[self.out], self.conv
        epilogue = Epilogue(get(self.bias), pointwise, get(self.residual), get(self.moments))
        if conv is None:
            return primitives.bind_copy(sources, epilogue, out, settings)
        options = conv.axes, conv.groups, conv.border, conv.method, settings, self.transposed
        return primitives.bind_conv(sources, get(self.weight), epilogue, out, *options)

    def __str__(self) -> str:
        load_labels = ", ".join(map(str, self.segments))
        store_labels = ["bias"] * bool(self.bias) + self.post_ops.get_labels()
        if self.residual:
            store_labels.insert(
                len(store_labels) - self.post_ops.has_activation, f"add {self.residual}"
            )
        store_labels += ["statistics"] * bool(self.moments)
        if self.conv is None:
            return " > ".join([f"copy({load_labels})", *store_labels])
        kind = "conv_transpose" if self.transposed else "conv"
        groups = f" groups {self.conv.groups}" * (self.conv.groups > 1)
        return " > ".join(
            [f"{kind} {_format_window(self.conv.axes)}{groups}({load_labels})", *store_labels]
        )


@dataclass(eq=False, kw_only=True)
class UnaryStep(Step):
    source: Buffer

    def get_inputs(self) -> Iterator[Buffer]:
        yield self.source


@dataclass(eq=False, kw_only=True)
class OpStep(UnaryStep):
    """Pooling or resampling, run by its kernel in ``ops.TABLE``."""

    op: str
    params: Any

    def run(self, arrays: Arrays, settings: Settings) -> None:
        ops.TABLE[self.op].kernel(self.params, settings, arrays[self.source], arrays[self.out])

    def __str__(self) -> str:
        if self.op == "resample":
            return f"resample {self.params.mode}({self.source})"
        kind, axes = getattr(self.params, "kind", "avg"), self.params.axes
        window = _format_window(axes) if isinstance(axes[0], Axis) else "adaptive"
        return f"{kind}_pool {window}({self.source})"


@dataclass(eq=False, kw_only=True)
class HoistedMaxPool(OpStep):
    """Max pooling hoisted above its input's post-ops, which then apply to fewer elements.

    A negative scale reverses the order of a channel's elements, so that channel takes the
    minimum.
    """

    post_ops: PostOps

    def get_inputs(self) -> Iterator[Buffer]:
        yield from (self.source, *self.post_ops.get_inputs())

    def run(self, arrays: Arrays, settings: Settings) -> None:
        source, out, axes = arrays[self.source], arrays[self.out], self.params.axes
        primitives.select(source, out, None, axes, "max", settings)
        pointwise: Any = self.post_ops.make_pointwise(arrays)
        if (is_reversed := np.less(np.asarray(pointwise.scale, np.float64), 0)).any():
            minima = np.empty_like(out)
            primitives.select(source, minima, None, axes, "min", settings)
            channels = np.broadcast_to(is_reversed, out.shape[:2]).nonzero()
            out[channels] = minima[channels]

    def __str__(self) -> str:
        return f"{super().__str__()}, ahead of {' > '.join(self.post_ops.get_labels())}"


@dataclass(eq=False, kw_only=True)
class Moments(UnaryStep):
    """The mean and variance of each channel of an array that no fused store has written."""

    def run(self, arrays: Arrays, settings: Settings) -> None:
        source, (mean, variance) = arrays[self.source], arrays[self.out]
        statistics = Statistics(source.shape[1], False, False)
        primitives.normalize(
            source, None, None, None, (mean, variance, None), statistics, 0, settings
        )

    def __str__(self) -> str:
        return f"statistics({self.source})"


@dataclass(eq=False, kw_only=True)
class Pad(UnaryStep):
    axes: tuple[Axis, ...]
    border: str

    def run(self, arrays: Arrays, settings: Settings) -> None:
        patches = arrays[self.out][:, :, *[None] * len(self.axes)]
        primitives.unfold(arrays[self.source], patches, self.axes, self.border, settings)

    def __str__(self) -> str:
        return f"pad {self.border}({self.source})"


@dataclass(eq=False, kw_only=True)
class Broadcast(Step):
    """Arithmetic that is neither a residual nor constant over a channel, such as a gate."""

    op: str
    operands: Sequence[Buffer | float]

    def get_inputs(self) -> Iterator[Buffer]:
        return (operand for operand in self.operands if isinstance(operand, Buffer))

    def get_inplace_candidates(self) -> list[Buffer]:
        return list(self.get_inputs())

    def run(self, arrays: Arrays, settings: Settings) -> None:
        a, b = [arrays[each] if isinstance(each, Buffer) else each for each in self.operands]
        out = arrays[self.out]
        compute_dtype = np.float64 if out.itemsize == 8 else np.float32
        getattr(np, self.op)(a, b, out=out, dtype=compute_dtype, casting="unsafe")

    def __str__(self) -> str:
        return f"{self.op}({self.operands[0]}, {self.operands[1]})"


def format_shape(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))


def _format_window(axes: Sequence[Axis]) -> str:
    text = format_shape([axis.window for axis in axes])
    for field_name in ("stride", "dilation"):
        if max(steps := [getattr(axis, field_name) for axis in axes]) > 1:
            text += f" {field_name} {format_shape(steps)}"
    return text
