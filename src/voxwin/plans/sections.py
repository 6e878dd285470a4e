"""Splits a footprint into parts that a maximum or minimum reduces once and reads many times.

The parts are the distinct columns along z, and the distinct sections across x, which are made of
columns. Each starts from the largest part that it contains. A ball of radius 15 has 14,147
elements, and takes about 400 taps.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from voxwin.runtime.memory import Array

TILE = -1  # the part index that denotes the loaded tile
PART_COST = 3  # in taps
MAX_BASE_CANDIDATES = 64  # searched for the base part that another part extends


class Tap(NamedTuple):
    part: int
    z: int = 0
    y: int = 0
    x: int = 0


class Part(NamedTuple):
    taps: list[Tap]
    is_column: bool = False


def split_footprint(footprint: Array) -> dict[int, Part]:
    """Parts in dependency order. The last is the whole (z, y, x) ``footprint``."""
    depth, height, _ = footprint.shape
    sections = [_pack_bits(section) for section in footprint.T]

    def get_columns(section: int) -> list[int]:
        return [section >> y * depth & (1 << depth) - 1 for y in range(height)]

    parts: list[Part] = []
    column_parts: dict[int, int] = {}
    section_parts: dict[int, int] = {}
    for column, base in _find_nested_patterns(
        c for section in set(sections) for c in get_columns(section)
    ):
        taps = [Tap(TILE, z) for z in range(depth) if (column & ~base) >> z & 1]
        column_parts[column] = len(parts)
        parts.append(Part([Tap(column_parts[base]), *taps] if base else taps, True))
    for section, base in _find_nested_patterns(sections):
        pairs = enumerate(zip(get_columns(section), get_columns(base), strict=True))
        taps = [
            Tap(column_parts[column], y=y)
            for y, (column, base_column) in pairs
            if column != base_column
        ]
        section_parts[section] = len(parts)
        parts.append(Part([Tap(section_parts[base]), *taps] if base else taps))
    parts.append(Part([Tap(section_parts[each], x=x) for x, each in enumerate(sections) if each]))
    return _inline_cheap_parts(parts)


def _pack_bits(mask: Array) -> int:
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


def _find_nested_patterns(patterns: Iterable[int]) -> Iterator[tuple[int, int]]:
    """Yield each distinct bit set, smallest first, with its largest earlier subset or 0."""
    ordered = sorted(set(patterns) - {0}, key=lambda bits: (bits.bit_count(), bits))
    for i, pattern in enumerate(ordered):
        earlier = reversed(ordered[max(i - MAX_BASE_CANDIDATES, 0) : i])
        yield pattern, next((each for each in earlier if not each & ~pattern), 0)


def _inline_cheap_parts(parts: list[Part]) -> dict[int, Part]:
    """Inline the taps of each small or rarely read part into the parts that read it."""
    reads, kept = Counter[int](), {len(parts) - 1}
    for i, part in reversed(list(enumerate(parts))):
        if reads[i] * len(part.taps) > reads[i] + len(part.taps) + PART_COST:
            kept.add(i)
        for tap in part.taps:
            reads[tap.part] += 1 if i in kept else reads[i]
    inlined: list[Part] = []
    for part in parts:
        taps = []
        for tap in part.taps:
            if tap.part == TILE or tap.part in kept:
                taps.append(tap)
            else:
                taps += [t._replace(y=t.y + tap.y, x=tap.x) for t in inlined[tap.part].taps]
        inlined.append(part._replace(taps=list(dict.fromkeys(taps))))
    return {i: inlined[i] for i in sorted(kept)}
