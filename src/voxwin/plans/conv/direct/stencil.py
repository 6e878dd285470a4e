"""The runs and lines of taps that the stencil microkernel takes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from voxwin.plans import costs
from voxwin.plans.conv.direct.input_tile import InputTile, TileAxis
from voxwin.plans.plan import Tables
from voxwin.runtime.isa import kernels

LONG_BLOCK: int = kernels.STENCIL["long_block"]
BAND: int = kernels.STENCIL["band"]
NO_STENCIL = {"runs": 0, "run_count": 0, "lines": 0, "line_count": 0}

# The (weight tap, window tap) pairs of one axis.
Taps = tuple[tuple[int, int], ...]


def compute_spacing(axis: TileAxis) -> int:
    """The minimum distance between outputs that share input positions."""
    first_taps = range(min(axis.axis.window, axis.runs + 2))
    gap = math.gcd(*[axis.locate_tap(tap)[1] for tap in first_taps])
    return gap // math.gcd(gap, axis.advance) or 1


@functools.lru_cache(maxsize=16)
def group_tap_runs(axis: TileAxis, taps: Taps) -> list[list[tuple[int, int]]]:
    """Group ``taps`` into runs whose positions are one block output apart."""
    step = compute_spacing(axis) * axis.advance
    runs: list[list[tuple[int, int]]] = []
    open_runs: dict[tuple[int, int], list[tuple[int, int]]] = {}
    for pair in sorted(taps, key=lambda pair: pair[1]):
        row, position = axis.locate_tap(pair[1])
        run = open_runs.pop((row, position), None)
        if run is None:
            runs.append(run := [])
        run.append(pair)
        if len(run) < kernels.STENCIL["max_taps"]:
            open_runs[row, position + step] = run
    return runs


def build_stencil_taps(
    tables: Tables,
    tile: InputTile,
    sliding: int | None,
    taps: Sequence[Taps],
    weight_strides: Sequence[int],
) -> dict[str, int]:
    """One channel's runs along the ``sliding`` axis, and its lines over the other axes."""
    runs: list[dict[str, Any]] = [
        {"taps": 1, "position": 0, "src": 0, "weight": 0, "weight_step": 0}
    ]
    # Each is (z position, y position, source offset, weight offset).
    lines = [(0, 0, 0, 0)]
    for i, (axis, step) in enumerate(zip(tile.axes, weight_strides, strict=True)):
        run_step = tile.strides[2 + i]
        if i == sliding:
            runs = []
            for run in group_tap_runs(axis, taps[i]):
                weight, (row, position) = run[0][0], axis.locate_tap(run[0][1])
                start = {"position": position, "src": row * run_step, "weight": weight * step}
                following = run[:2][-1][0] - weight
                runs.append({"taps": len(run), "weight_step": following * step, **start})
            continue
        axis_lines = []
        for weight, tap in taps[i]:
            row, position = axis.locate_tap(tap)
            line = [0, 0, row * run_step, weight * step]
            if sliding is None or i > sliding:
                line[2] += position * tile.strides[5 + i]
            else:
                line[i] = position
            axis_lines.append(line)
        lines = [(a + z, b + y, c + s, d + w) for a, b, c, d in lines for z, y, s, w in axis_lines]
    descriptors = ({"position": [z, y], "src": source, "weight": w} for z, y, source, w in lines)
    return {
        "runs": tables.add_rows(map(kernels.pack_tap_run, runs)),
        "run_count": len(runs),
        "lines": tables.add_rows(map(kernels.pack_tap_line, descriptors)),
        "line_count": len(lines),
    }


def get_line_bytes(lines: int) -> int:
    """The scratch bytes for the ``lines`` that a band of rows reads."""
    return int(BAND * kernels.STENCIL["line_bytes"] * lines)


def estimate_stencil_cost(
    tile: InputTile, sliding: int, taps: Sequence[Taps], channels: int, width: int, gradient: bool
) -> float:
    """The cycles of one stencil microkernel call, whose rows hold ``width`` elements."""
    axis = tile.axes[sliding]
    lines = channels * math.prod([len(taps[i]) for i in range(3) if i != sliding])
    runs = [len(run) for run in group_tap_runs(axis, taps[sliding])]
    rows, outputs = math.prod(tile.outputs[: 1 + sliding]), tile.outputs[1 + sliding]
    vectors = tile.problem.count_vectors(width)
    return costs.estimate_stencil(
        rows, outputs, compute_spacing(axis), lines, runs, vectors, gradient
    )
