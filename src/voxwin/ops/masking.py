"""Averages that skip masked elements, built from sums for any framework's autodiff."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple


class PoolMask(NamedTuple):
    """The elements that a pool ignores, and the framework ops that it needs."""

    mask: Any  # True for each ignored element
    border: str | None
    sum_windows: Callable[[Any, str | None], Any]  # (floats or bools, border): a float per window
    masked_fill: Callable[[Any, Any, float], Any]  # (array, where, value)

    def count_unmasked(self) -> Any:
        """The number of unmasked elements in each window."""
        if self.border != "zeros":
            return self.sum_windows(~self.mask, self.border)
        # Zero padding counts as unmasked.
        window_sizes = self.sum_windows(self.mask | ~self.mask, "edge")
        return window_sizes - self.sum_windows(self.mask, "zeros")

    def zero_masked(self, x: Any) -> Any:
        return self.masked_fill(x, self.mask, 0)

    def mean(self, x: Any, divisor: int | None) -> Any:
        """The mean, or the sum over ``divisor``. An empty window gives NaN and no gradient."""
        counts = self.count_unmasked()
        is_empty, total = counts == 0, self.sum_windows(self.zero_masked(x), self.border)
        return self.masked_fill(
            total / (divisor or self.masked_fill(counts, is_empty, 1)), is_empty, math.nan
        )

    def fill_empty_with_nan(self, pooled: Any) -> Any:
        """Set ``pooled`` to NaN for each window whose elements are all masked."""
        return self.masked_fill(pooled, self.count_unmasked() == 0, math.nan)
