"""The plan of the weight scan, a pass over a weight's values."""

import math

import numpy as np

from voxwin.plans.grids import build_grid, fill_tile, pad_to_grid_rank
from voxwin.plans.layouts import compute_dense_strides
from voxwin.plans.machine import Machine
from voxwin.plans.plan import Plan, Scratch, cached
from voxwin.runtime.isa import get_element_type, kernels

BYTES_READ_PER_CYCLE = 16


@cached
def plan_weight_scan(
    shape: tuple[int, ...], strides: tuple[int, ...], compute_dtype: np.dtype, machine: Machine
) -> Plan:
    order, itemsize = (
        sorted(range(len(shape)), key=lambda axis: abs(strides[axis])),
        compute_dtype.itemsize,
    )
    tile, scratch = fill_tile(shape, order, 2 * machine.l1 // itemsize), Scratch(machine)
    spec = {
        "grid": build_grid(shape, tile),
        "type": get_element_type(compute_dtype),
        "strides": pad_to_grid_rank(compute_dense_strides(tile, order, itemsize), 0),
        "tile": scratch.allocate(math.prod(tile) * itemsize),
    }
    cycles = math.prod(shape) * itemsize / BYTES_READ_PER_CYCLE
    return Plan(kernels.pack_weight_scan_plan(spec), None, cycles, scratch)
