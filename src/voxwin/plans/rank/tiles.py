"""The descriptor of a rank filter call, and the layout of its padded tiles."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from voxwin.plans.layouts import compute_dense_strides
from voxwin.runtime.memory import Array
from voxwin.shapes import Axis

AXES = range(5)


class RankCall(NamedTuple):
    """One call over (n, c, z, y, x). A window on n or c has no padding and no masked elements."""

    axes: tuple[Axis, ...]
    footprint: bytes | None  # a bool for each tap, or None for all
    order: tuple[int, ...]  # of the axes in a tile, from the innermost out
    dtype: np.dtype
    rank: int  # or one of the kernels' Statistic
    borders: tuple[str | None, ...]  # of z, y and x. None ignores the padding.
    is_masked: bool = False
    skips_nan: bool = False

    @property
    def windows(self) -> list[int]:
        return [axis.window for axis in self.axes]

    @property
    def counts(self) -> list[int]:
        return [axis.count for axis in self.axes]

    @property
    def taps(self) -> int:
        return math.prod(self.windows) if self.footprint is None else self.footprint.count(1)

    @property
    def has_masked_elements(self) -> bool:
        ignored = [a for a, b in zip(self.axes[2:], self.borders, strict=True) if b is None]
        overhang = [a.before > 0 or a.get_span(0, a.count)[1] > a.size for a in ignored]
        return self.is_masked or self.skips_nan or any(overhang)

    def get_footprint_mask(self) -> Array:
        """The footprint as an array."""
        if self.footprint is None:
            return np.ones(self.windows, bool)
        return np.frombuffer(self.footprint, bool).reshape(self.windows)


class RankTileLayout(NamedTuple):
    """A tile, in bytes. An axis is loaded as one run of positions, or unfolded as a run per tap."""

    outputs: list[int]
    unfolded: list[bool]
    lengths: list[int]  # of the runs
    strides: list[int]  # along them
    steps: list[int]  # from output to output
    tap_steps: list[int]
    size: int

    def compute_offsets(self, footprint: Array) -> Array:
        """The byte offset of each tap of ``footprint`` from its output's position."""
        return np.argwhere(footprint) @ np.array(self.tap_steps, np.intp)


class MethodPlan(NamedTuple):
    """The method-specific part of a plan."""

    spec: dict[str, Any]
    subtile: Sequence[int]  # the outputs that the method computes at once
    result_steps: Sequence[int]
    result_bytes: int


def build_tile_layout(
    call: RankCall, outputs: list[int], keeps_strides: bool = False
) -> RankTileLayout:
    """Use the smaller form of each axis. Outputs are adjacent unless ``keeps_strides``."""
    spans = [(n - 1) * a.stride + a.extent for a, n in zip(call.axes, outputs, strict=True)]
    unfolded = [
        span > n * a.window or (a.stride > 1 and not keeps_strides)
        for a, n, span in zip(call.axes, outputs, spans, strict=True)
    ]
    lengths = [outputs[i] if unfolded[i] else spans[i] for i in AXES]
    taps = [call.axes[i].window if unfolded[i] else 1 for i in AXES]
    order = [*call.order, *[5 + i for i in call.order]]
    strides = compute_dense_strides(lengths + taps, order, call.dtype.itemsize)
    steps = [strides[i] * (1 if unfolded[i] else call.axes[i].stride) for i in AXES]
    tap_steps = [
        strides[5 + i] if unfolded[i] else strides[i] * call.axes[i].dilation for i in AXES
    ]
    size = math.prod(lengths + taps) * call.dtype.itemsize
    return RankTileLayout(outputs, unfolded, lengths, strides[:5], steps, tap_steps, size)


def get_dense_result_layout(call: RankCall, outputs: list[int]) -> tuple[list[int], int]:
    """The steps and the size of a tile's results."""
    itemsize = call.dtype.itemsize
    return compute_dense_strides(outputs, call.order, itemsize), math.prod(outputs) * itemsize
