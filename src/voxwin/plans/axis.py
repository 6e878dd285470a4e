"""Plans for an axis pass, which reduces one axis of a tile.

Costs count the lines that the microkernel reads or writes, and so are about cycles for one vector.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from voxwin.plans.grids import ceil_div
from voxwin.plans.machine import Machine
from voxwin.plans.patches import build_axis_map
from voxwin.plans.plan import Tables
from voxwin.runtime.isa import kernels
from voxwin.shapes import Axis, Bins, make_unit_axis

Method = kernels.AxisMethod

VAN_HERK_OVERHEAD = 8  # per output, in addition to reading every position twice
SPAN_OVERHEAD = 4  # per output of a pass along a row
ACROSS_VECTOR_COST = 2  # per position of a vector that is reduced horizontally
RUN_OVERHEAD = 5.5  # reducing a run's vector together with those of other runs
# Broadcasts per output. A long row has a long span table, and few rows to amortize it over.
MAX_SPLATS, MAX_LONG_ROW_SPLATS, LONG_ROW = 0.7, 0.6, 512
SHIFTS_OVERHEAD = 2  # copying into a padded row
BASE_FOUR_OVERHEAD, BASE_FOUR_COST_PER_BIT = 4, 2.5
HALVING_COST_PER_POSITION, SUBSAMPLING_COST = 0.1, 1.5  # subsampling by the stride
# A padded row may have at most MAX_PADDING_RATIO * size + MAX_EXTRA_PADDING positions.
MAX_PADDING_RATIO, MAX_EXTRA_PADDING = 4, 64


class AxisPass(NamedTuple):
    """An axis in the direction that the kernel runs it.

    The padding of ``axis`` is ignored. With a border, ``axis`` is the padded axis and ``load_axis``
    describes how it is loaded.
    """

    axis: Axis | Bins
    transposed: bool = False
    weights: int | None = None  # byte offset into the call's weight tables
    load_axis: Axis | None = None
    border: str = "zeros"

    @staticmethod
    def from_bordered_axis(axis: Axis, border: str, weights: int | None = None) -> AxisPass:
        """Positions that ``ceil`` adds beyond the padding are still ignored."""
        size = axis.before + axis.size + axis.after
        load_axis = Axis(axis.size, 1, 1, 1, axis.before, axis.after, size)
        padded = axis._replace(size=size, before=0, after=0)
        return AxisPass(
            padded, False, weights, load_axis if axis.before or axis.after else None, border
        )

    @property
    def sources(self) -> int:
        return int(self.axis.count if self.transposed else self.axis.size)

    @property
    def outputs(self) -> int:
        return int(self.axis.size if self.transposed else self.axis.count)

    @property
    def advance(self) -> float:
        """Source positions between consecutive outputs."""
        if isinstance(self.axis, Bins):
            return self.sources / self.outputs
        return 1 / self.axis.stride if self.transposed else self.axis.stride

    @property
    def taps(self) -> int:
        if isinstance(self.axis, Bins):
            return self.count_sources(1)
        return min(
            ceil_div(self.axis.window, self.axis.stride if self.transposed else 1), self.sources
        )

    @property
    def is_unit(self) -> bool:
        return self.axis == make_unit_axis(self.axis.size) and self.weights is None

    @property
    def is_dilated(self) -> bool:
        return isinstance(self.axis, Axis) and self.axis.extent > self.axis.window

    @property
    def shifts_in_place(self) -> bool:
        """Whether all windows lie inside the axis, and are reduced in one step."""
        (start, stop), axis = self.axis.get_span(0, self.axis.count), self.axis
        if not isinstance(axis, Axis) or start != 0 or stop > axis.size:
            return False
        return axis.window <= kernels.MAX_SHIFTS_PER_STEP or self.weights is not None

    @property
    def uses_van_herk(self) -> bool:
        """Whether the windows overlap enough for van Herk's algorithm."""
        is_unweighted_dense = (
            isinstance(self.axis, Axis) and self.axis.dilation == 1 and self.weights is None
        )
        return is_unweighted_dense and self.taps > 2 * self.advance + VAN_HERK_OVERHEAD

    @property
    def cost(self) -> float:
        """The cost per output."""
        return 2 * self.advance + VAN_HERK_OVERHEAD if self.uses_van_herk else self.taps

    def count_sources(self, outputs: int) -> int:
        """The maximum number of source positions that ``outputs`` consecutive outputs read."""
        if isinstance(self.axis, Bins):
            source_count = ceil_div(outputs * self.sources, self.outputs) + 1
        elif self.transposed:
            source_count = ceil_div(outputs + self.axis.extent - 1, self.axis.stride)
        else:
            source_count = (outputs - 1) * self.axis.stride + self.axis.extent
        return min(source_count, self.sources)

    def get_padded_row_length(self, outputs: int) -> int:
        """The number of positions that the shifts method reads for ``outputs`` outputs."""
        assert isinstance(self.axis, Axis)
        return (outputs - 1) * math.ceil(self.advance) + self.axis.extent

    def choose_method_across_rows(self) -> int:
        return int(Method.VAN_HERK if self.uses_van_herk else Method.SPANS)

    def can_reduce_pairs(self, pixel_bytes: int, compute_dtype: np.dtype) -> bool:
        """Whether the shifts method can halve a row by reducing adjacent pairs on load."""
        axis, is_scalar_float = (
            self.axis,
            compute_dtype.kind == "f" and pixel_bytes == compute_dtype.itemsize,
        )
        if (
            not is_scalar_float
            or self.transposed
            or self.weights is not None
            or isinstance(axis, Bins)
        ):
            return False
        is_short = axis.stride == 2 and axis.window <= kernels.MAX_SHIFTS_PER_STEP
        return not self.is_dilated and axis.stride % 2 == 0 and (is_short or axis.window % 2 == 0)

    def choose_method_along_rows(
        self, pixel_bytes: int, compute_dtype: np.dtype, machine: Machine
    ) -> int:
        """Choose the cheapest method for the innermost axis."""
        axis, itemsize, vectors = self.axis, compute_dtype.itemsize, pixel_bytes / machine.vector
        if self.is_unit:
            return int(Method.UNCHANGED)
        if self.transposed and pixel_bytes == itemsize and not self.is_dilated:
            max_splats = MAX_SPLATS if self.outputs < LONG_ROW else MAX_LONG_ROW_SPLATS
            is_sparse = self.advance + self.taps * vectors <= max_splats
            if is_sparse or (isinstance(axis, Bins) and self.advance <= 1):
                return int(Method.SPLATS)
        if isinstance(axis, Bins) or vectors >= 1:
            return self.choose_method_across_rows()
        if axis.extent > MAX_PADDING_RATIO * axis.size + MAX_EXTRA_PADDING:
            return self.choose_method_across_rows()
        passes, spans = float(axis.window), self.cost + SPAN_OVERHEAD
        if self.weights is None:
            passes = min(
                passes, BASE_FOUR_OVERHEAD + BASE_FOUR_COST_PER_BIT * math.log2(axis.window)
            )
            is_run = pixel_bytes == itemsize and not self.is_dilated and not self.transposed
            reduction_cost = RUN_OVERHEAD if is_run else ACROSS_VECTOR_COST / vectors
            spans = min(spans, self.taps * vectors + reduction_cost)
        shifts = math.ceil(self.advance) * vectors * (passes + SHIFTS_OVERHEAD)
        if self.can_reduce_pairs(pixel_bytes, compute_dtype):
            shifts /= 2
        elif axis.stride > 1:
            can_halve = axis.stride.bit_count() == 1 and pixel_bytes == itemsize
            shifts += HALVING_COST_PER_POSITION * axis.stride if can_halve else SUBSAMPLING_COST
        return int(Method.SHIFTS) if shifts < spans else self.choose_method_across_rows()

    def build_border_map(self, tables: Tables) -> dict[str, int]:
        """The axis map through which the tile load reads this axis."""
        return build_axis_map(tables, self.load_axis or make_unit_axis(self.sources), self.border)


def build_windows_spec(axis: Axis | Bins, transposed: bool = False) -> dict[str, Any]:
    """The kernels' ``AxisWindows``."""
    if isinstance(axis, Bins):
        axis = Axis(axis.size, 0, 1, 1, 0, 0, axis.count)
    step = axis.dilation // (math.gcd(axis.stride, axis.dilation) if transposed else 1)
    return {**axis._asdict(), "step": step, "transposed": transposed}
