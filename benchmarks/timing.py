"""The timing functions that every benchmark uses."""

import statistics
import time
from collections.abc import Callable, Mapping

ROUNDS = 3


def measure_median_ms(
    calls: Mapping[str, Callable[[], object]], seconds: float = 0.06
) -> dict[str, float]:
    """The median time of each call. Calls are interleaved, so that noise affects all equally."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for round_index in range(ROUNDS):
        for name, call in calls.items():
            if round_index == 0 or times[name][-1] < seconds:
                # Let the last library's idle threads stop spinning, and warm this one's caches.
                time.sleep(0.03)
                call()
            deadline = time.perf_counter() + seconds
            while (start := time.perf_counter()) < deadline:
                call()
                times[name].append(time.perf_counter() - start)
    return {name: 1000 * statistics.median(samples) for name, samples in times.items()}


def measure_isolated_ms(
    call: Callable[[], object], seconds: float = 1, max_repeats: int = 7
) -> float:
    """The median time of ``call``, which is warm and runs alone in its process."""
    times: list[float] = []
    while sum(times) < seconds and len(times) < max_repeats:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)
