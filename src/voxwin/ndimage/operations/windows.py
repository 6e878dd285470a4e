"""The ``Filter`` base class, its per-axis windows, and output dtype conversion."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from voxwin.runtime.memory import Array
from voxwin.runtime.threads import ThreadSettings
from voxwin.shapes import Axis

Settings = ThreadSettings | None


class Window(NamedTuple):
    """``size`` taps, of which ``before`` precede the output position."""

    size: int
    before: int
    border: str  # "zeros" pads with the filter's cval

    @property
    def after(self) -> int:
        return self.size - 1 - self.before

    def to_axis(self, axis_size: int) -> Axis:
        return Axis(axis_size, self.size, 1, 1, self.before, self.after, axis_size)


UNIT_WINDOW = Window(1, 0, "edge")


@dataclass(frozen=True, eq=False)
class Filter:
    windows: tuple[Window, ...]

    def run(self, x: Array, out: Array, settings: Settings) -> None:
        raise NotImplementedError

    def get_halo(self, dim: int, axis_size: int) -> int:
        """The maximum distance along ``dim`` at which an input element affects an output."""
        return max(self.windows[dim].before, self.windows[dim].after)

    def add_unit_axis(self) -> Self:
        """Convert a 0-D filter to a 1-D one, for an array of one element."""
        changes: dict[str, Any] = {"windows": (UNIT_WINDOW,)}
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray):
                changes[name] = value[None]
            elif isinstance(value, Filter):
                changes[name] = value.add_unit_axis()
        return replace(self, **changes)

    def make_axes(self, x: Array) -> list[Axis]:
        return [window.to_axis(size) for window, size in zip(self.windows, x.shape, strict=True)]

    @property
    def borders(self) -> list[str]:
        return [window.border for window in self.windows]

    @property
    def reads_cval(self) -> bool:
        return any([window.border == "zeros" and window.size > 1 for window in self.windows])


@np.errstate(invalid="ignore", over="ignore")
def cast_into(out: Array, values: Array) -> None:
    """Cast as in C: integers truncate and wrap around, and a bool is cast through uint8."""
    if values.dtype.kind not in "biu" and out.dtype.kind in "biu":
        integers = values.astype(np.int64)
        if out.dtype.kind == "u" and out.itemsize == 8:
            integers = np.where(
                values < 2.0**63, integers.view(np.uint64), values.astype(np.uint64)
            )
        values = integers
    if out.dtype.kind == "b" and values.itemsize > 1:
        values = values.astype(np.uint8)
    np.copyto(out, values, "unsafe")


@contextlib.contextmanager
def stage_output(out: Array, dtype: np.dtype, like: Array) -> Iterator[Array]:
    """Yield ``out`` if it has ``dtype``, or else a temporary that is cast into it on exit."""
    buffer = out if out.dtype == dtype else np.empty_like(like, dtype)
    yield buffer
    if buffer is not out:
        cast_into(out, buffer)
