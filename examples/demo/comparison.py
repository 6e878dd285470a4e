"""Times the same computation with a framework's native ops and with voxwin's."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Timed(NamedTuple):
    seconds: float
    result: np.ndarray


class Comparison(NamedTuple):
    name: str
    native: float
    voxwin: float
    difference: float


def time_call(function: Callable[[], Any], repeats: int = 1) -> Timed:
    """The median time of ``function``. With three ``repeats`` or more, that excludes a warm-up."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return Timed(statistics.median(times), np.asarray(result))


def compare_results(name: str, native: Timed, ours: Timed) -> Comparison:
    difference = np.abs(ours.result - native.result).max() / np.abs(native.result).max()
    return Comparison(name, native.seconds, ours.seconds, difference)


def print_table(rows: list[Comparison]) -> None:
    print(f"\n{'':52}{'native':>10}{'voxwin':>10}{'speed-up':>10}{'difference':>12}")
    for name, native, ours, difference in rows:
        print(f"{name:52}{native:8.3f} s{ours:8.3f} s{native / ours:9.1f}x{difference:12.1e}")
    print("A difference is the largest one, over the largest native value. For training it is that")
    print("of the loss curves, which drift apart as every step builds on the last one's rounding.")
    print("In Keras they differ more: TensorFlow's 3-D max pool sends its gradient to every tied")
    print("maximum, and voxwin's to the first.")
