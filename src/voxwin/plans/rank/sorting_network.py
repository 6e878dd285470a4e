"""Builds selection networks from Batcher's odd-even merges.

Taps are grouped in columns. Columns that repeat an earlier pattern are not sorted again: they reuse
the earlier wires, shifted by the column distance.
"""

import functools
from typing import NamedTuple

# A wire is a slot and a shift in columns. Slot -1 - i stands for the taps of row i.
Wire = tuple[int, int]
Tap = tuple[int, int]  # its column and its row


class Network(NamedTuple):
    comparators: list[tuple[Wire, Wire, int | None, int | None]]  # with the min and max slots
    finals: list[Wire]
    slots: int


class _Builder:
    """Comparator ``i`` writes two new slots: ``2 * i`` and ``2 * i + 1``."""

    def __init__(self) -> None:
        self.comparators: list[tuple[Wire, Wire]] = []
        self._sorted: dict[tuple[Tap, ...], list[Wire]] = {}

    def sort(self, taps: tuple[Tap, ...]) -> list[Wire]:
        if len(taps) < 2:
            return [(-1 - row, column) for column, row in taps]
        first = taps[0][0]
        pattern = tuple([(column - first, row) for column, row in taps])
        if pattern not in self._sorted:
            self._sorted[pattern] = self.merge(*self.sort_parts(pattern))
        return [(slot, shift + first) for slot, shift in self._sorted[pattern]]

    def sort_parts(self, taps: tuple[Tap, ...]) -> tuple[list[Wire], list[Wire]]:
        """The first part has a power of two of columns, so that its halves have one pattern."""
        split_index = len(taps) // 2
        if span := taps[-1][0] - taps[0][0]:
            stop = taps[0][0] + (1 << span.bit_length() - 1)
            split_index = sum([column < stop for column, _ in taps])
        return self.sort(taps[:split_index]), self.sort(taps[split_index:])

    def merge(self, a: list[Wire], b: list[Wire]) -> list[Wire]:
        if not a or not b:
            return a + b
        if len(a) == len(b) == 1:
            return self.add_comparator(a[0], b[0])
        evens, odds = self.merge(a[::2], b[::2]), self.merge(a[1::2], b[1::2])
        pairs = min(len(odds), len(evens) - 1)
        middle = [wire for i in range(pairs) for wire in self.add_comparator(odds[i], evens[i + 1])]
        return [evens[0], *middle, *odds[pairs:], *evens[pairs + 1 :]]

    def add_comparator(self, a: Wire, b: Wire) -> list[Wire]:
        self.comparators.append((a, b))
        return [(2 * len(self.comparators) - 2, 0), (2 * len(self.comparators) - 1, 0)]


@functools.lru_cache(maxsize=64)
def build_network(taps: tuple[Tap, ...], rank: int | None, from_copies: bool = False) -> Network:
    """Build a network whose ``finals`` are pairs; the minimum of their maxima has ``rank``.

    If ``rank`` is None, they are all taps in sorted order. With ``from_copies``, row i is read from
    slot i, which may be overwritten.
    """
    builder = _Builder()
    if rank is None:
        finals = builder.sort(taps)
    else:
        a, b = builder.sort_parts(taps)
        finals = []
        for i in range(max(rank + 1 - len(b), 0), min(rank + 1, len(a)) + 1):
            last_wires = a[:i][-1:] + b[: rank + 1 - i][-1:]
            finals += last_wires[0], last_wires[-1]
    return _allocate_slots(builder.comparators, finals, len(taps) if from_copies else 0)


def _allocate_slots(
    comparators: list[tuple[Wire, Wire]], finals: list[Wire], copies: int
) -> Network:
    """Remove dead comparators, and reuse each slot after its last reader."""
    last_reader = {slot: len(comparators) for slot, _ in finals}
    needed = []
    for i in reversed(range(len(comparators))):
        if 2 * i in last_reader or 2 * i + 1 in last_reader:
            needed.append(i)
            for slot, _ in comparators[i]:
                last_reader.setdefault(slot, i)
    slot_map = {-1 - row: row for row in range(copies)}
    free: list[int] = []
    kept, slots = [], copies
    for i in reversed(needed):
        a, b = [(slot_map.get(slot, slot), shift) for slot, shift in comparators[i]]
        free += {slot_map[s] for s, _ in comparators[i] if s in slot_map and last_reader[s] == i}
        for slot in 2 * i, 2 * i + 1:
            if slot in last_reader:
                slot_map[slot], slots = (free.pop(), slots) if free else (slots, slots + 1)
        kept.append((a, b, slot_map.get(2 * i), slot_map.get(2 * i + 1)))
    return Network(kept, [(slot_map.get(slot, slot), shift) for slot, shift in finals], slots)
