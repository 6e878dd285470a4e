"""The arrays that a schedule's steps read and write."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from voxwin.dtypes import DType
from voxwin.runtime.memory import Array
from voxwin.shapes import Shape


@dataclass(eq=False)
class Buffer:
    """An input, an output, or an array in the arena. One step writes it."""

    shape: Shape
    dtype: DType
    name: str = ""
    in_arena: bool = True
    channels_last: bool = True  # applies only in the arena
    # The buffers, including this one, that are adjacent channel ranges of one allocation.
    concat_group: list[Buffer] = field(default_factory=list)
    # For a zero-copy concatenation: the members of ``concat_group`` that it spans.
    spans: tuple[Buffer, ...] = ()
    is_input: bool = False

    @property
    def parts(self) -> tuple[Buffer, ...]:
        return self.spans or (self,)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def has_same_layout(self, other: Buffer) -> bool:
        are_dense = all(each.in_arena and not each.concat_group for each in (self, other))
        return are_dense and (self.shape, self.dtype) == (other.shape, other.dtype)

    def __str__(self) -> str:
        return f"{self.spans[0]}..{self.spans[-1]}" if self.spans else self.name


type Arrays = dict[Buffer, Array]


def concatenate_in_place(buffers: Sequence[Buffer]) -> Buffer | None:
    """Make ``buffers`` adjacent and return their concatenation, or None if that is impossible."""
    parts = [part for buffer in buffers for part in buffer.parts]
    first = parts[0]
    if len(set(parts)) < len(parts) or any(not p.in_arena or p.dtype != first.dtype for p in parts):
        return None
    group = first.concat_group or [first]
    existing = group[group.index(first) :][: len(parts)]
    appended = parts[len(existing) :]
    if parts[: len(existing)] != existing or any(part.concat_group for part in appended):
        return None
    group += appended
    for part in parts:
        part.concat_group = group
    shape = first.shape[0], sum([part.shape[1] for part in parts]), *first.shape[2:]
    return Buffer(shape, first.dtype, concat_group=group, spans=tuple(parts))
