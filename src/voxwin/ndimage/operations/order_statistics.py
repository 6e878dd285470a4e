"""Order-statistic filters over a footprint: minimum, maximum, rank and morphology."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from voxwin.ndimage.operations.windows import Filter, Settings, Window, cast_into, stage_output
from voxwin.plans.elements import FLOAT32, FLOAT64, get_extreme_value, is_float, is_half
from voxwin.primitives import rank_filter
from voxwin.primitives.filters import filter_footprint, filter_separable
from voxwin.runtime.memory import Array

BOX_ALIGNMENT = 16  # elements


def cast_scalar(value: float, dtype: np.dtype) -> Any:
    """Cast ``value`` as ``cast_into`` does, except that infinity saturates in an integer dtype."""
    if not is_float(dtype):
        if isinstance(value, float) and not -(2.0**63) <= value < 2.0**64:
            return get_extreme_value(dtype, value > 0)
        return np.array(int(value) % 256**dtype.itemsize, f"u{dtype.itemsize}").view(dtype)[()]
    with np.errstate(over="ignore"):
        return np.array(float(value)).astype(dtype)[()]


def _get_compute_dtype(x: Array) -> np.dtype:
    return FLOAT32 if is_half(x.dtype) else x.dtype


@dataclass(frozen=True, eq=False)
class Extremum(Filter):
    kind: str  # "max" or "min"
    footprint: Array | None  # None for a box
    cval: float

    def run(self, x: Array, out: Array, settings: Settings) -> None:
        dtype, cval = x.dtype, self.cval if self.reads_cval else 0
        if self.footprint is None and cval:
            # For a box, cval is compared uncast, and only the selected value is cast.
            low, high = get_extreme_value(dtype, False), get_extreme_value(dtype, True)
            cval = max(cval, low) if self.kind == "max" else min(cval, high)
            casts_match = out.dtype == dtype and low <= cval <= high
            if not casts_match and np.asarray(cast_scalar(cval, dtype)).item() != cval:
                dtype = FLOAT64
        with stage_output(out, dtype, x) as dst:
            self._select_extremum(x, dst, cast_scalar(cval, dtype), settings)

    def _select_extremum(self, x: Array, out: Array, fill: Any, settings: Settings) -> None:
        compute_dtype = _get_compute_dtype(out)
        if self.footprint is not None:
            args = self.footprint, None, self.make_axes(x), self.borders, fill
            filter_footprint(x, out, self.kind, *args, compute_dtype, settings)
            return
        windows = [_clamp_window(*pair) for pair in zip(self.windows, x.shape, strict=True)]
        fill_is_identity = fill == get_extreme_value(out.dtype, self.kind == "min")
        skips_border = all([_is_border_redundant(window, fill_is_identity) for window in windows])
        axes = [window.to_axis(size) for window, size in zip(windows, x.shape, strict=True)]
        box_args = [None] * x.ndim, axes, None if skips_border else self.borders, fill
        filter_separable(x, out, self.kind, *box_args, compute_dtype, settings)


def _clamp_window(window: Window, axis_size: int) -> Window:
    """Clamp each side of ``window`` to ``2 * axis_size``, beyond which every border repeats."""
    before, after = min(window.before, 2 * axis_size), min(window.after, 2 * axis_size)
    return Window(before + 1 + after, before, window.border)


def _is_border_redundant(window: Window, fill_is_identity: bool) -> bool:
    """Whether the border only repeats elements in the window, or a cval that is never selected."""
    skew = abs(window.before - window.after)
    by_border = {"edge": True, "symmetric": skew <= 1, "reflect": not skew, "wrap": False}
    return window.size == 1 or by_border.get(window.border, fill_is_identity)


@dataclass(frozen=True, eq=False)
class NonFlatMorphology(Filter):
    """The minimum or maximum of the input plus the float64 ``heights``.

    As in SciPy, the addition is in float64 for the first tap, and in x's dtype for the others.
    """

    kind: str
    footprint: Array
    heights: Array
    cval: float

    @np.errstate(invalid="ignore", over="ignore")
    def run(self, x: Array, out: Array, settings: Settings) -> None:
        x = x.view(np.uint8) if x.dtype == bool else x
        compute_dtype = _get_compute_dtype(x)
        heights = np.empty(self.heights.shape, compute_dtype)
        cast_into(heights, self.heights)
        fill = cast_scalar(self.cval, x.dtype)

        def run_footprint(dst: Array, footprint: Array, heights: Array) -> Array:
            args = footprint, heights, self.make_axes(x), self.borders, fill
            filter_footprint(x, dst, self.kind, *args, heights.dtype, settings)
            return dst

        first_tap = tuple(np.argwhere(self.footprint)[0])
        height = float(self.heights[first_tap])
        if is_float(compute_dtype):
            sums_match = (
                float(heights[first_tap]) == height and out.itemsize <= compute_dtype.itemsize
            )
            sums_match &= is_float(out.dtype) or compute_dtype == FLOAT64
        else:
            sums_match = height.is_integer() and compute_dtype.itemsize == 8
        if sums_match or not height:
            with stage_output(out, compute_dtype, x) as dst:
                run_footprint(dst, self.footprint, heights)
            return
        first_mask = np.zeros_like(self.footprint)
        first_mask[first_tap] = True
        best = run_footprint(np.empty_like(x, FLOAT64), first_mask, self.heights)
        cast_into(out, best)
        if self.footprint.sum() > 1:
            rest = run_footprint(
                np.empty_like(x, compute_dtype), self.footprint ^ first_mask, heights
            )
            use_rest = ((rest >= best) if self.kind == "max" else (rest <= best)) | (rest != rest)
            cast_into(converted := np.empty_like(out), rest)
            np.copyto(out, converted, where=use_rest)


@dataclass(frozen=True, eq=False)
class RankFilter(Filter):
    footprint: Array
    rank: int
    cval: float

    def run(self, x: Array, out: Array, settings: Settings) -> None:
        origin = [window.before - window.size // 2 for window in self.windows]
        args = self.footprint, self.rank, origin, self.borders, cast_scalar(self.cval, x.dtype)
        with stage_output(out, x.dtype, x) as dst:
            rank_filter(x, dst, *args, settings)


@dataclass(frozen=True, eq=False)
class BinaryMorphology(Filter):
    """Erosion ("min") or dilation ("max"), ``iterations`` times, or to convergence if 0."""

    kind: str
    footprint: Array
    border_value: bool
    iterations: int

    def get_halo(self, dim: int, axis_size: int) -> int:
        return super().get_halo(dim, axis_size) * (self.iterations or axis_size)

    def run(self, x: Array, out: Array, settings: Settings, mask: Array | None = None) -> None:
        """Only the elements where ``mask`` is true change."""
        x = x.astype(bool, copy=False)
        with stage_output(out, x.dtype, x) as dst:
            if self.iterations == 1 and mask is None:
                self._run_step(x, dst, settings)
                return
            if mask is not None:
                mask = np.not_equal(mask, 0, np.empty_like(dst))
            np.logical_or(x, False, dst)
            self._run_iterations(dst, mask, settings)

    def _run_step(self, x: Array, out: Array, settings: Settings) -> None:
        if self.footprint.any():
            footprint = None if self.footprint.all() else self.footprint
            Extremum(self.windows, self.kind, footprint, self.border_value).run(x, out, settings)
        else:
            out[...] = self.kind == "min"

    def _run_iterations(self, state: Array, mask: Array | None, settings: Settings) -> None:
        """In place. Each step covers only the previous step's changes plus the halo."""
        halo = [Filter.get_halo(self, dim, size) for dim, size in enumerate(state.shape)]
        box = tuple([slice(0, size) for size in state.shape])
        may_cycle = not self.footprint[tuple([window.before for window in self.windows])]
        checkpoint = None
        for step in range(self.iterations) if self.iterations else itertools.count():
            input_box = _expand_box(box, halo, state.shape)
            self._run_step(state[input_box], dst := np.empty_like(state[input_box]), settings)
            inner_box = [
                slice(a.start - b.start, a.stop - b.start)
                for a, b in zip(box, input_box, strict=True)
            ]
            changes = dst[tuple(inner_box)]
            changes ^= state[box]
            if mask is not None:
                changes &= mask[box]
            if not changes.any():
                return
            state[box] ^= changes
            box = _expand_box(_find_bounding_box(changes, box), halo, state.shape)
            if may_cycle and not self.iterations:
                if checkpoint is not None and np.array_equal(state, checkpoint):
                    raise ValueError(
                        "iterations is below 1, but with this structure the result never converges"
                    )
                checkpoint = state.copy() if step.bit_count() == 1 else checkpoint


def _expand_box(
    box: tuple[slice, ...], halo: list[int], shape: tuple[int, ...]
) -> tuple[slice, ...]:
    ranges = zip(box, halo, shape, strict=True)
    return tuple([slice(max(s.start - r, 0), min(s.stop + r, size)) for s, r, size in ranges])


def _find_bounding_box(changes: Array, box: tuple[slice, ...]) -> tuple[slice, ...]:
    """The bounding box of ``changes``, aligned to ``BOX_ALIGNMENT`` so that plans are reused."""
    ranges = list(box)
    for dim in sorted(range(changes.ndim), key=lambda i: -changes.strides[i]):
        others = tuple([i for i in range(changes.ndim) if i != dim])
        indices = box[dim].start + np.flatnonzero(changes.any(others))
        first, last = (indices[[0, -1]] // BOX_ALIGNMENT).tolist()
        ranges[dim] = slice(first * BOX_ALIGNMENT, (last + 1) * BOX_ALIGNMENT)
        changes = np.asarray(changes.any(dim, keepdims=True))
    return tuple(ranges)
