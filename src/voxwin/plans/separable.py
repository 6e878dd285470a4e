"""Plans for the three axis passes over a (z, y, x) box: their order, tile and scratch."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from voxwin.plans.axis import AxisPass, Method, build_windows_spec
from voxwin.plans.grids import choose_even_tile
from voxwin.plans.machine import Machine
from voxwin.plans.plan import Tables
from voxwin.runtime.isa import kernels

Access = kernels.Access

MIN_OUTPUTS_PER_HALO = 6  # in a tile, where tiles recompute their halos
# Bytes of a tile's source, as multiples of the L1 size.
ROW_L1_RATIO, STRIP_L1_RATIO, CHUNK_L1_RATIO, TILE_L1_RATIO = 1 / 2, 3, 3, 4
MAX_PREFETCH_L1_RATIO = 6
STREAMED_L3_RATIO = 2  # a source above this multiple of the L3 size streams from memory
MAX_STREAMS = 9
MIN_LOADED_VECTORS = 4  # per contiguous run


def should_fuse_passes(outer: AxisPass, inner: AxisPass) -> bool:
    """Whether one pass over the taps of two axes costs no more than a pass over each."""
    if outer.uses_van_herk or outer.weights is not None:
        return False
    if inner.weights is not None:
        return outer.is_unit
    return outer.taps * inner.cost <= (outer.taps + 1) * inner.advance + inner.cost + 1


class Separable(NamedTuple):
    """The passes along z, y and x, over pixels of ``pixel_bytes`` bytes."""

    passes: tuple[AxisPass, ...]
    pixel_bytes: int
    loads: bool  # The source is not read in place.
    x_method: int
    pairs: bool
    separate_z: bool
    only_x: bool
    machine: Machine

    @staticmethod
    def from_passes(
        passes: Sequence[AxisPass],
        pixel_bytes: int,
        compute_dtype: np.dtype,
        loads: bool,
        machine: Machine,
    ) -> Separable:
        z, y, x = passes
        loads = loads or x.transposed or any(each.load_axis for each in passes)
        x_method, separate_z = (
            x.choose_method_along_rows(pixel_bytes, compute_dtype, machine),
            not should_fuse_passes(z, y),
        )
        if loads and not x.transposed and not z.is_unit:
            # A fused pass loads whole windows, including the positions that dilation skips.
            run = max(pixel_bytes, MIN_LOADED_VECTORS * machine.vector)
            separate_z |= (
                z.is_dilated or z.taps * y.count_sources(1) * run > CHUNK_L1_RATIO * machine.l1
            )
        only_x = z.is_unit and y.is_unit and x_method != Method.UNCHANGED
        only_x &= x_method != Method.SHIFTS or x.shifts_in_place or x.transposed
        pairs = x_method == Method.SHIFTS and x.can_reduce_pairs(pixel_bytes, compute_dtype)
        return Separable(
            tuple(passes), pixel_bytes, loads, x_method, pairs, separate_z, only_x, machine
        )

    def choose_access(self, tile: Sequence[int]) -> int:
        if not self.loads:
            return int(Access.IN_PLACE)
        fits = (
            math.prod(self.count_sources(tile)) * self.pixel_bytes
            <= TILE_L1_RATIO * self.machine.l1
        )
        return int(Access.LOADED_WHOLE if fits or self.passes[2].transposed else Access.IN_CHUNKS)

    def choose_tile(self, task_bytes: int) -> tuple[list[int], float]:
        """Return a tile of cache-sized strips, wide relative to their halos, and its bytes."""
        l1, tile, size = self.machine.l1, [1] * 3, float(self.pixel_bytes)
        for i, budget in (
            (2, ROW_L1_RATIO * l1),
            (1, min(task_bytes, STRIP_L1_RATIO * l1)),
            (0, task_bytes),
        ):
            each = self.passes[i]
            repeats_halo = each.transposed or each.uses_van_herk or i == 2 or self.loads
            repeats_halo |= i == 1 and self.separate_z
            halo = each.count_sources(1) / each.advance - 1 if repeats_halo else 0
            skips_rows = i == 1 and not self.separate_z and not self.loads
            size *= 1 if skips_rows else max(each.advance, 1)
            tile[i] = choose_even_tile(
                each.outputs, int(max(budget / size, MIN_OUTPUTS_PER_HALO * halo))
            )
            size *= tile[i] * (max(each.advance, 1) if skips_rows else 1)
        return tile, size

    def plan_prefetch(self, plane: int, total: int) -> dict[str, int]:
        """Prefetching for the unpooled side, of ``total`` bytes in planes ``plane`` apart."""
        (z, y, x), l1 = self.passes, self.machine.l1
        # Prefetch the next output plane's source if it fits in cache, else a strip or two.
        prefetch_distance = 0 if z.is_unit else int(max(z.advance, 1) * plane)
        prefetch_distance = (
            prefetch_distance if l1 < prefetch_distance <= MAX_PREFETCH_L1_RATIO * l1 else l1
        )
        is_streamed = total > STREAMED_L3_RATIO * self.machine.l3
        if self.loads:
            return {
                "prefetch_offset": 0,
                "single_vector": False,
                "dst_prefetch_offset": prefetch_distance * (x.transposed and is_streamed),
            }
        few_lines = not self.separate_z and z.taps > 1 and z.taps * y.taps <= MAX_STREAMS
        is_row_by_row = is_streamed and few_lines
        return {
            "prefetch_offset": prefetch_distance,
            "single_vector": is_row_by_row,
            "dst_prefetch_offset": 0,
        }

    def count_sources(self, tile: Sequence[int]) -> list[int]:
        return [each.count_sources(size) for each, size in zip(self.passes, tile, strict=True)]

    def get_loaded_shape(self, tile: Sequence[int]) -> list[int]:
        """The largest box loaded at once: what the first pass reads for a chunk of columns."""
        z = self.passes[0]
        planes, rows, width = self.count_sources(tile)
        if self.choose_access(tile) == Access.LOADED_WHOLE:
            return [planes, rows, width]
        budget = CHUNK_L1_RATIO * self.machine.l1 // self.pixel_bytes
        min_width = max(MIN_LOADED_VECTORS * self.machine.vector // self.pixel_bytes, 1)
        if self.only_x:
            return [1, rows, width]
        if not self.separate_z:
            return [
                z.taps,
                rows,
                choose_even_tile(width or 1, max(budget // (z.taps * rows or 1), min_width)),
            ]
        columns = max(budget // (planes or 1), min_width)
        return [
            planes,
            choose_even_tile(rows or 1, columns // (width or 1)),
            choose_even_tile(width or 1, columns),
        ]

    def build_spec(
        self,
        tile: Sequence[int],
        streaming: dict[str, int],
        tables: Tables,
        allocate: Callable[[int], dict[str, int]],
        allocate_values: Callable[[int], dict[str, int]],
    ) -> dict[str, Any]:
        """The kernels' ``SeparablePlan``, without its reducer."""
        (z, y, x), pixel_bytes, x_method = self.passes, self.pixel_bytes, self.x_method
        _, rows, width = self.count_sources(tile)
        row = (
            x.get_padded_row_length(tile[2]) * pixel_bytes
            if x_method == Method.SHIFTS
            else width * pixel_bytes
        )
        pitch = self.machine.round_up_to_vector(max(row, 1))
        strip = pitch * (rows if x.transposed else tile[1])
        length = (tile[2] if x.transposed else width) * pixel_bytes
        methods = z.choose_method_across_rows(), y.choose_method_across_rows(), x_method
        spans = {Method.SPANS: tile[2], Method.VAN_HERK: tile[2], Method.SPLATS: width}
        counts = tile[0], tile[1] * (not self.only_x), spans.get(x_method, 0)
        lines = rows * length, length, pixel_bytes
        axes = [
            {
                "windows": build_windows_spec(each.axis, each.transposed),
                "method": methods[i],
                "weights": -1 if each.weights is None else each.weights,
                "row_pitch": pitch,
                "spans": allocate(counts[i] * kernels.SPAN_BYTES),
                "running": allocate_values((methods[i] == Method.VAN_HERK) * lines[i]),
                "partial": allocate_values((methods[i] == Method.SHIFTS) * strip),
                "pairs": self.pairs,
                "halved": allocate_values((i == 2 and self.pairs) * strip),
            }
            for i, each in enumerate(self.passes)
        ]
        loaded_shape, access = self.get_loaded_shape(tile), self.choose_access(tile)
        holds_planes = z.uses_van_herk or access == Access.IN_CHUNKS
        fills_rows = x_method != Method.UNCHANGED and not self.only_x
        if x.transposed:
            fills_rows = x_method == Method.SHIFTS
        return {
            "axes": axes,
            "src": {
                "access": access,
                "borders": [each.build_border_map(tables) for each in self.passes],
                "chunk_rows": loaded_shape[1],
                "chunk_columns": loaded_shape[2],
                "loaded": allocate_values(
                    self.loads * loaded_shape[0] * loaded_shape[1] * loaded_shape[2] * pixel_bytes
                ),
            },
            "streaming": streaming,
            "separate_z": self.separate_z,
            "holds_planes": holds_planes,
            "only_x": self.only_x,
            "planes": allocate_values(
                self.separate_z * lines[0] * (tile[0] if holds_planes else 1)
            ),
            "rows": allocate_values(fills_rows * strip),
        }
