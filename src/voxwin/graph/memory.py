"""Assigns each buffer its offset in an arena, and allocates the arena that schedules share."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from voxwin.graph.buffers import Buffer
from voxwin.graph.steps import Step
from voxwin.plans.layouts import compute_dense_strides
from voxwin.runtime import memory
from voxwin.runtime.memory import ALIGNMENT, Array

# The size of the last arena, and a weak reference to its memory.
_last_arena: tuple[int, Any] = (0, lambda: None)


def allocate_arena(size: int) -> Array:
    """Return at least ``size`` bytes for one call, from the caching allocator.

    The allocator matches sizes exactly. While it caches a larger arena, that size is requested
    instead, so that all schedules share one block.
    """
    global _last_arena
    last_size, block = _last_arena
    if block() is not None:
        size = max(size, last_size)
    arena = memory.empty((size,), np.uint8)
    _last_arena = size, weakref.ref(arena.base)
    return arena


class Placement(NamedTuple):
    """The offset and strides of an array in the arena, in bytes."""

    offset: int
    strides: tuple[int, ...]


@dataclass(eq=False)
class _Block:
    """An allocation that is live from step ``first`` to step ``last``."""

    size: int
    first: int
    last: int
    offset: int = 0


class ArenaLayout:
    """The ``placements`` of the steps' buffers in an arena of ``size`` bytes.

    ``aliases`` maps each buffer that is written in place to the first owner of its memory.
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        last_read = {
            p: i for i, step in enumerate(steps) for b in step.get_inputs() for p in b.parts
        }
        self.aliases: dict[Buffer, Buffer] = {}
        blocks: dict[Buffer, _Block] = {}
        for i, step in enumerate(steps):
            for buffer in [buffer for buffer in step.get_outputs() if buffer.in_arena]:
                expiring = [b for b in step.get_inplace_candidates() if last_read.get(b) == i]
                if buffer is step.out and (reused := _find_inplace_operand(step, expiring)):
                    self.aliases[buffer] = self.aliases.get(reused, reused)
                    blocks[buffer] = blocks[reused]
                elif buffer not in blocks:
                    group = buffer.concat_group or [buffer]
                    size = -(-sum([part.nbytes for part in group]) // ALIGNMENT) * ALIGNMENT
                    blocks |= dict.fromkeys(group, _Block(size, i, i))
                blocks[buffer].last = max(blocks[buffer].last, last_read.get(buffer, i))
        self.size = _assign_offsets(list(dict.fromkeys(blocks.values())))
        spans = [buffer for step in steps for buffer in step.get_inputs() if buffer.spans]
        self.placements = {
            buffer: _compute_placement(buffer, blocks[buffer.parts[0]].offset)
            for buffer in (*blocks, *spans)
            if buffer not in self.aliases
        }


def _find_inplace_operand(step: Step, expiring: Sequence[Buffer]) -> Buffer | None:
    """Return a buffer of ``expiring`` that has the output's layout and that the step reads once."""
    inputs = list(step.get_inputs())
    for buffer in expiring:
        if buffer.has_same_layout(step.out) and inputs.count(buffer) == 1:
            return buffer
    return None


def _assign_offsets(blocks: list[_Block]) -> int:
    """Give each block, largest first, the lowest offset that is free for its whole lifetime."""
    blocks.sort(key=lambda block: -block.size)
    for i, block in enumerate(blocks):
        conflicts = [b for b in blocks[:i] if b.first <= block.last and block.first <= b.last]
        for other in sorted(conflicts, key=lambda other: other.offset):
            if other.offset >= block.offset + block.size:
                break
            block.offset = max(block.offset, other.offset + other.size)
    return max([block.offset + block.size for block in blocks], default=0)


def _compute_placement(buffer: Buffer, offset: int) -> Placement:
    shape, itemsize = list(buffer.shape), buffer.dtype.itemsize
    if group := buffer.concat_group:
        widths = [part.shape[1] for part in group]
        shape[1] = sum(widths)
        offset = offset + itemsize * sum(widths[: group.index(buffer.parts[0])])
    axes = list(reversed(range(len(shape))))
    order = [1, *axes[:-2], 0] if buffer.channels_last else axes
    return Placement(offset, tuple(compute_dense_strides(shape, order, itemsize)))
