"""The plan for accumulating a batch of overlapping patches into an array."""

import math

import numpy as np

from voxwin.plans.grids import choose_even_tile, fill_tile
from voxwin.plans.layouts import has_channels_last, pad_to_rank3
from voxwin.plans.machine import CACHE_LINE, Machine
from voxwin.plans.plan import Plan, Scratch, cached
from voxwin.runtime.isa import get_element_type
from voxwin.shapes import Shape

BYTES_BLENDED_PER_CYCLE = 4


@cached
def plan_blend(
    shape: Shape, strides: Shape, compute_dtype: np.dtype, batch: Shape, machine: Machine
) -> Plan:
    """``shape`` and ``strides`` describe the array, and ``batch`` is the shape of the patches."""
    itemsize, channels_last = compute_dtype.itemsize, has_channels_last(shape, strides)
    sizes, window = pad_to_rank3(shape[2:], 1), pad_to_rank3(batch[2:], 1)
    spans = [min(size, length * batch[0]) for size, length in zip(sizes, window, strict=True)]
    size = math.prod(batch) * itemsize
    element_count = machine.choose_task_bytes(size) // itemsize
    # An array in another order is still read and written in whole cache lines.
    steps = pad_to_rank3(strides[2:], 0)
    inner = min(range(3), key=lambda axis: (sizes[axis] == 1, abs(steps[axis])))
    line = min(CACHE_LINE // itemsize, spans[inner])
    channels = choose_even_tile(shape[1], element_count // line)
    spans[inner] = -(-spans[inner] // line)
    spatial_tile = fill_tile(spans, (2, 1, 0), element_count // line // channels)
    spatial_tile[inner] *= line
    tile, scratch = [1, channels, *spatial_tile], Scratch(machine)
    spec = {"tile": tile, "type": get_element_type(compute_dtype), "channels_last": channels_last}
    spec["staged"] = [scratch.allocate(math.prod(tile) * itemsize) for _ in range(4)]
    spec["coverage"] = scratch.allocate(math.prod(spatial_tile) * itemsize)
    return Plan(spec, None, size / BYTES_BLENDED_PER_CYCLE, scratch)
