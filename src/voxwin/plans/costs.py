"""The cost model of convolution. `make bench ARGS=plans` measures how well it chooses.

Costs are cycles of a core that issues two vector multiply-adds a cycle. Only their ratios matter.
"""

import math

from voxwin.plans.grids import ceil_div, round_up
from voxwin.plans.machine import Machine
from voxwin.runtime.isa import kernels

# One more Python call into NumPy or the kernels.
CALL = 12_000
# A call of fewer cycles runs on one thread.
MIN_PARALLEL_CYCLES = 10 * CALL
# Serial work idles every core, but a plan also serves a process that may use only a few of them.
MAX_IDLE_CORES = 8
# With many cores the last task may run on a slow one; the others wait this fraction of a task.
STRAGGLER = 0.75
# A container may allow only a few cores. So a plan's cost is a geometric mean of its latency and
# its total work, which has WORK_WEIGHT, and it does no extra work to occupy over MAX_TARGET_CORES.
WORK_WEIGHT, MAX_TARGET_CORES = 0.4, 16
MULTIPLY_ADD = 0.5

# GEMM. A step one vector wide is bound by its broadcasts, and a short block by FMA latency.
GEMM_CALL, GEMM_STORE = 80, 2
GEMM_MULTIPLY_ADD, GEMM_NARROW_MULTIPLY_ADD, GEMM_LATENCY = 0.52, 0.6, 4
GEMM_LOAD, GEMM_UNALIGNED_LOAD = 1.1, 2
GEMM_BLOCK_ROWS, GEMM_NARROW_BLOCK_ROWS = 4, 8

# Stencil: the cost per call, row, block, and so on.
STENCIL_CALL, STENCIL_ROW, STENCIL_FIND_LINE = 100, 30, 6
STENCIL_BLOCK, STENCIL_STORE, STENCIL_LINE = 10, 2, 6
STENCIL_MULTIPLY_ADD, STENCIL_LOAD = 0.55, 1.4
STENCIL_GRADIENT_LINE, STENCIL_GRADIENT_TAP = 4, 2

# Moves.
MOVE_VECTOR, MOVE_ROW, MOVE_ELEMENT, MOVE_SCATTERED_ELEMENT = 2, 4, 1.5, 6
TRANSPOSE_VECTOR = 5
LOAD_CALL, IN_PLACE_SETUP_CALL = 500, 200
# Slowdowns for data in main memory, since the costs above were measured in cache.
PIXELS_FROM_MEMORY, TRANSPOSE_TO_MEMORY = 1.5, 1.4
# Slowdown for an input tile that is streamed repeatedly from beyond L2.
TILE_OUT_OF_CACHE = 1.25
BYTES_PACKED_PER_CYCLE, UNCACHED_BYTES_PACKED_PER_CYCLE = 6, 3
# The weight gradient: clearing and adding a vector of sums, writing a weight, and adding a lane.
SUM_VECTOR, WRITE_WEIGHT, ADD_LANE = 3, 0.5, 2
# Adding a weight's partial sum, which another core wrote, to its total.
ADD_PARTIAL_SUM = 0.5
# Reading dy in place, as a fraction of the cost of copying it.
DY_IN_PLACE = 1 / 3

# Winograd. It stalls on memory more than the other terms model, which matters only in near ties.
WINOGRAD_SLOWDOWN = 1.1
# Split tiles only copy their odd points, and the direct strategies load a stride slowly.
SPLIT_SLOWDOWN = 0.85
WINOGRAD_CALLS, WINOGRAD_GRADIENT_CALLS = 8, 14
WINOGRAD_MIN_CYCLES = 4 * CALL
TRANSFORM_STORE, TRANSFORM_STORE_PER_L2, MAX_L2_MULTIPLE = 2.5, 1.5, 2.5
DEPTH_SLICE_CALL, CHANNEL_SLICE_CALL, ERROR_CHECK_POSITION, PROBE_STEP = 1500, 3000, 2, 4
# Per vector of pre-transformed weights: computing it, and fetching it from L3 or from memory.
STORE_WEIGHTS, FETCH_FROM_L3, FETCH_FROM_MEMORY = 4, 4, 8
# The fraction of a fetch that multiplications do not hide, and the cost of a store in fetches.
EXPOSED_FETCH, FETCHES_TO_STORE = 0.25, 3
WRITE_TAP, WRITE_PARTIAL_TAP = 0.6, 2

# Rewrites: the Python calls that each kind adds, and copying one weight in NumPy.
CHANNELS_LAST_COPY_CALLS, STRIDE_TO_CHANNELS_CALLS, COPY_WEIGHT = 6, 2, 2


def estimate_serial(calls: float, machine: Machine) -> float:
    return calls * CALL * min(machine.cores, MAX_IDLE_CORES)


def estimate_parallel(cycles: float, tasks: int, machine: Machine) -> float:
    """Total cycles, including those of cores that idle during the last round of tasks."""
    if cycles < MIN_PARALLEL_CYCLES:
        return cycles * min(machine.cores, MAX_IDLE_CORES)
    return cycles * count_effective_tasks(tasks, machine) / tasks


def count_effective_tasks(tasks: int, machine: Machine) -> float:
    """``tasks`` equal tasks, plus the tasks that idle cores could have run meanwhile."""
    occupied: float = round_up(tasks, machine.cores)
    if not machine.has_many_cores:
        return occupied
    if machine.cores > MAX_TARGET_CORES:
        occupied = max(tasks, MAX_TARGET_CORES)
    occupied += STRAGGLER * min(machine.cores, MAX_TARGET_CORES)
    return math.pow(occupied, 1 - WORK_WEIGHT) * math.pow(tasks, WORK_WEIGHT)


def estimate_gemm(rows: int, depth: float, vectors: int, aligned: bool = True) -> float:
    """The cycles of one GEMM microkernel call."""
    width = min(vectors, GEMM_BLOCK_ROWS)
    if vectors == 1:
        blocks, rest = divmod(rows, GEMM_NARROW_BLOCK_ROWS)
        step = blocks * GEMM_NARROW_BLOCK_ROWS * GEMM_NARROW_MULTIPLY_ADD
    else:
        blocks, rest = divmod(rows, GEMM_BLOCK_ROWS)
        step = blocks * GEMM_BLOCK_ROWS * GEMM_MULTIPLY_ADD * width
    load = GEMM_LOAD if aligned else GEMM_UNALIGNED_LOAD
    remainder_cost = max(GEMM_LATENCY, GEMM_MULTIPLY_ADD * rest * width, load * width)
    step += ceil_div(rest, GEMM_BLOCK_ROWS) * remainder_cost
    return vectors / width * depth * step + GEMM_STORE * rows * vectors + GEMM_CALL


def estimate_stencil(
    rows: int, outputs: int, spacing: int, lines: int, runs: list[int], vectors: int, gradient: bool
) -> float:
    """The cycles of one stencil microkernel call: ``rows`` of ``outputs`` on the sliding axis."""
    short_block, long_block = kernels.STENCIL["short_block"], kernels.STENCIL["long_block"]
    outputs = ceil_div(outputs, spacing)
    blocks = ceil_div(outputs, long_block)
    size = (
        short_block
        if outputs <= short_block
        else long_block
        if blocks == 1
        else max(outputs / blocks + 1, short_block)
    )
    line = 0.0
    for taps in runs:
        line += max(STENCIL_MULTIPLY_ADD * size * taps, STENCIL_LOAD * (size + taps)) + STENCIL_LINE
        line += gradient * (STENCIL_GRADIENT_LINE + STENCIL_GRADIENT_TAP * taps)
    row = spacing * blocks * vectors * (lines * line + STENCIL_STORE * size + STENCIL_BLOCK)
    return rows * (row + STENCIL_FIND_LINE * lines * len(runs) + STENCIL_ROW) + STENCIL_CALL


def estimate_move(elements: float, lanes: int, run: int, across: int = 0, step: int = 1) -> float:
    """The cycles to copy rows of ``run`` elements, ``step`` apart, transposing ``across`` rows."""
    if across and step > 1:
        return MOVE_SCATTERED_ELEMENT * elements
    if step > 2:
        return MOVE_ELEMENT * elements
    if not across:
        return elements * (MOVE_VECTOR * step * ceil_div(run, lanes) + MOVE_ROW) / run
    vectors = lanes * ceil_div(run, lanes) * ceil_div(across, lanes)
    return elements * min(TRANSPOSE_VECTOR * vectors / (run * across), MOVE_ELEMENT)


def estimate_transform_store(working_set: float, machine: Machine) -> float:
    """The cycles per vector that a Winograd transform stores, for ``working_set`` bytes of data."""
    return TRANSFORM_STORE + TRANSFORM_STORE_PER_L2 * min(working_set / machine.l2, MAX_L2_MULTIPLE)
