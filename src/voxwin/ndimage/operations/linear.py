"""Weighted filters. They accumulate in floating point and cast once, at the end."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from voxwin.ndimage.operations.windows import UNIT_WINDOW, Filter, Settings, cast_into, stage_output
from voxwin.plans.elements import FLOAT32, FLOAT64, is_float
from voxwin.plans.tap_groups import group_taps
from voxwin.primitives.filters import filter_footprint, filter_separable
from voxwin.runtime.memory import Array

FLOAT32_MAX_INT, FLOAT64_MAX_INT = 2**24, 2**53  # all integers up to these are exact
ROUNDING_STEPS = 8  # rounding errors budgeted for a float32 sum that must be accurate to 1
FLOAT32_RANGE = 1e30  # of weights and cval, with a margin below float32's range
# By accumulator itemsize: the max tap count, summed over axes, to run a mean as a weighted sum.
MAX_WEIGHTED_TAPS = {4: 150, 8: 256}


@dataclass(frozen=True, eq=False)
class Linear(Filter):
    """A filter with real weights, on real or complex input."""

    cval: complex

    def list_weights(self) -> Iterable[Array]:
        """The weights of each pass."""
        raise NotImplementedError

    def apply_weights(
        self, x: Array, out: Array, compute_dtype: np.dtype, settings: Settings
    ) -> None:
        """``x`` is real, and ``out`` has a dtype that the kernels can store."""
        raise NotImplementedError

    def select_compute_dtype(self, x: np.dtype, out: np.dtype) -> np.dtype:
        if max(x.itemsize, out.itemsize) > 4 or not abs(self.cval) < FLOAT32_RANGE:
            return FLOAT64
        gain = 1.0
        for weights in self.list_weights():
            magnitudes = np.abs(weights[weights != 0])
            low, high = magnitudes.min(initial=1), magnitudes.max(initial=1)
            if not 1 / FLOAT32_RANGE < low <= high < FLOAT32_RANGE:
                return FLOAT64
            gain *= max(float(magnitudes.sum()), 1)
        if is_float(x):
            return FLOAT32 if is_float(out) else FLOAT64
        max_magnitude = max(256**x.itemsize, abs(self.cval)) * gain
        return FLOAT32 if max_magnitude * ROUNDING_STEPS <= FLOAT32_MAX_INT else FLOAT64

    def run(self, x: Array, out: Array, settings: Settings) -> None:
        if x.dtype.kind == "c":
            replace(self, cval=self.cval.real).run(x.real, out.real, settings)
            replace(self, cval=self.cval.imag).run(x.imag, out.imag, settings)
        elif out.dtype.kind == "c":
            self.run(x, out.real, settings)
            out.imag = 0
        elif not all([weights.any() for weights in self.list_weights()]):
            out[...] = 0
        elif offset := self._find_removable_offset(x):
            replace(self, cval=self.cval - offset).run(x - offset, out, settings)
        elif out.dtype.kind in "iu" and out.itemsize == 8:
            self._run_int64(x, out, settings)
        else:
            dst_dtype = np.dtype(np.uint8) if out.dtype == bool else out.dtype
            with stage_output(out, dst_dtype, x) as dst:
                self.apply_weights(x, dst, self.select_compute_dtype(x.dtype, out.dtype), settings)

    def _find_removable_offset(self, x: Array) -> int:
        """An offset to subtract so that 64-bit integers fit float64, if the weights sum to 0."""
        if x.dtype.kind not in "iu" or x.itemsize < 8:
            return 0
        if all([group_taps(weights).total for weights in self.list_weights()]):
            return 0
        low, high = int(x.min()), int(x.max())
        return low if high - low <= FLOAT64_MAX_INT < max(high, -low) else 0

    def _run_int64(self, x: Array, out: Array, settings: Settings) -> None:
        """Integers beyond float64's exact range have their low bits filtered separately."""
        low = None
        if x.dtype.kind in "iu" and max(int(x.max()), -int(x.min())) > FLOAT64_MAX_INT:
            low = np.where((x > FLOAT64_MAX_INT) | (x < -FLOAT64_MAX_INT), x & 2047, 0)
            x = x - low
        with stage_output(out, FLOAT64, x) as dst:
            self.apply_weights(x, dst, FLOAT64, settings)
        if low is not None:
            low_result = np.empty_like(out)
            replace(self, cval=0.0).run(low, low_result, settings)
            out += low_result


@dataclass(frozen=True, eq=False)
class Separable(Linear):
    passes: tuple[tuple[int, Array], ...]  # (axis, weights) pairs

    def list_weights(self) -> Iterable[Array]:
        return [weights for _, weights in self.passes]

    def apply_weights(
        self, x: Array, out: Array, compute_dtype: np.dtype, settings: Settings
    ) -> None:
        weights = [dict(self.passes).get(dim) for dim in range(x.ndim)]
        windows = [
            UNIT_WINDOW if w is None else window
            for w, window in zip(weights, self.windows, strict=True)
        ]
        axes = [window.to_axis(size) for window, size in zip(windows, x.shape, strict=True)]
        filter_separable(
            x, out, "sum", weights, axes, self.borders, self.cval, compute_dtype, settings
        )


@dataclass(frozen=True, eq=False)
class Correlation(Linear):
    weights: Array

    def list_weights(self) -> Iterable[Array]:
        return [self.weights]

    def apply_weights(
        self, x: Array, out: Array, compute_dtype: np.dtype, settings: Settings
    ) -> None:
        args = self.weights != 0, self.weights, self.make_axes(x), self.borders, self.cval
        filter_footprint(x, out, "sum", *args, compute_dtype, settings)


@dataclass(frozen=True, eq=False)
class Mean(Linear):
    """A running sum's cost is independent of the size, but constant regions must stay exact."""

    def list_weights(self) -> Iterable[Array]:
        return []

    def apply_weights(
        self, x: Array, out: Array, compute_dtype: np.dtype, settings: Settings
    ) -> None:
        sizes, is_integer = [window.size for window in self.windows], not is_float(x.dtype)

        def run_separable(
            dst: Array, op: str, weights: Sequence[Array | None], compute_dtype: np.dtype
        ) -> Array:
            args = weights, self.make_axes(x), self.borders, self.cval
            filter_separable(x, dst, op, *args, compute_dtype, settings)
            return dst

        no_weights = [None] * x.ndim
        max_magnitude = max(256**x.itemsize, abs(self.cval)) * math.prod(sizes)
        has_exact_sums = is_integer and max_magnitude <= FLOAT64_MAX_INT
        if has_exact_sums and not (self.reads_cval and self.cval.real % 1):
            sum_dtype = compute_dtype if max_magnitude <= FLOAT32_MAX_INT else FLOAT64
            run_separable(out, "mean", no_weights, sum_dtype)
        elif sum(sizes) <= MAX_WEIGHTED_TAPS[compute_dtype.itemsize] and not has_exact_sums:
            weights = [np.full(k, 1 / k) if k > 1 else None for k in sizes]
            run_separable(out, "sum", weights, compute_dtype)
        elif compute_dtype == FLOAT32 and not is_integer:
            run_separable(out, "mean", no_weights, FLOAT64)
        else:
            mean, bound = self._average_symmetrically(x, settings), np.empty_like(x, FLOAT64)
            np.maximum(mean, run_separable(bound, "min", no_weights, FLOAT64), out=mean)
            np.minimum(mean, run_separable(bound, "max", no_weights, FLOAT64), out=mean)
            cast_into(out, mean)

    @np.errstate(invalid="ignore", over="ignore")
    def _average_symmetrically(self, x: Array, settings: Settings) -> Array:
        """A running sum's rounding depends on its direction, so each axis is summed both ways."""
        count, no_weights = 1, [None] * x.ndim
        for dim, window in enumerate(self.windows):
            if window.size == 1:
                continue
            sums = []
            for source, before in (x, window.before), (np.flip(x, dim), window.after):
                axes = [UNIT_WINDOW.to_axis(size) for size in x.shape]
                axes[dim] = window._replace(before=before).to_axis(x.shape[dim])
                sums.append(np.empty_like(x, FLOAT64))
                args = no_weights, axes, self.borders, self.cval * count, FLOAT64
                filter_separable(source, sums[-1], "sum", *args, settings)
            x, count = np.add(sums[0], np.flip(sums[1], dim), out=sums[0]), 2 * window.size * count
        return x / count


@dataclass(frozen=True, eq=False)
class ComplexWeights(Filter):
    real: Linear
    imag: Linear

    @np.errstate(invalid="ignore", over="ignore")
    def run(self, x: Array, out: Array, settings: Settings) -> None:
        self.real.run(x, out, settings)
        imag_result = np.empty_like(out)
        self.imag.run(x, imag_result, settings)
        out.real -= imag_result.imag
        out.imag += imag_result.real


@dataclass(frozen=True, eq=False)
class CombinedFilter(Filter):
    """The sum of ``terms``, or with ``is_magnitude`` the square root of their sum of squares."""

    terms: tuple[Linear, ...]
    is_magnitude: bool

    def get_halo(self, dim: int, axis_size: int) -> int:
        # No single halo works if only some of the terms wrap around.
        if len({term.windows[dim].border == "wrap" for term in self.terms}) > 1:
            return axis_size
        return max([term.get_halo(dim, axis_size) for term in self.terms])

    @np.errstate(invalid="ignore", over="ignore")
    def run(self, x: Array, out: Array, settings: Settings) -> None:
        dtypes = x.real.dtype, out.real.dtype
        compute_dtype = np.result_type(*[term.select_compute_dtype(*dtypes) for term in self.terms])
        if x.dtype.kind == "c":
            compute_dtype = np.result_type(compute_dtype, np.complex64)
        with stage_output(out, compute_dtype, x) as total:
            buffer = np.empty_like(total)
            for i, term in enumerate(self.terms):
                dst = buffer if i else total
                term.run(x, dst, settings)
                if self.is_magnitude:
                    dst *= dst
                if i:
                    total += buffer
            if self.is_magnitude:
                np.sqrt(total, total)
