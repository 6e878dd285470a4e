"""Checks an implementation's values, then measures its time and memory. Linux only."""

import ctypes
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.timing import measure_isolated_ms

# Tolerances: the largest error divided by the native model's largest value. A gradient also changes
# where rounding flips a ReLU or a maximum.
FLOAT32, BFLOAT16, GRADIENT = 1e-4, 0.2, 0.05


class Implementation(NamedTuple):
    """``call`` returns the output, or ``sample_gradients`` after a training step."""

    call: Callable[[], Any]
    tolerance: float
    # The calls so far that voxwin ran, and those that fell back to the framework.
    counts: Callable[[], tuple[int, int]] = lambda: (0, 0)


def count_dispatch_decisions(module: Any, function_name: str) -> Callable[[], tuple[int, int]]:
    """Count the results of ``function_name``, which is true when a call falls back."""
    original, decisions = getattr(module, function_name), [0, 0]

    def count_decision(*arguments: Any, **options: Any) -> Any:
        decision = original(*arguments, **options)
        decisions[bool(decision)] += 1
        return decision

    setattr(module, function_name, count_decision)
    return lambda: (decisions[0], decisions[1])


def sample_gradients(gradients: Iterable[Any]) -> np.ndarray:
    """The first filter of every weight, which is cheap to take in any layout."""
    return np.concatenate([np.ravel(gradient[:1]) for gradient in gradients])


def measure_implementation(implementation: Implementation, expected: Path) -> dict[str, Any]:
    ctypes.CDLL(None).malloc_trim(0)  # Otherwise the calls would reuse what the setup freed.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _read_memory_mb("VmRSS")
    start = time.perf_counter()
    values = implementation.call()
    first = time.perf_counter() - start
    peak = _read_memory_mb("VmHWM")
    run_count, fallback_count = implementation.counts()

    reference = np.load(expected)
    values = values.float() if hasattr(values, "float") else values  # NumPy has no bfloat16.
    error = float(np.abs(np.asarray(values) - reference).max() / np.abs(reference).max())
    if not error <= implementation.tolerance:
        return {"failed": f"error {error:.1e} exceeds tolerance {implementation.tolerance:g}"}
    del values, reference

    Path("/proc/self/clear_refs").write_text("5")
    result = {"ms": measure_isolated_ms(implementation.call), "first call s": first, "error": error}
    result["peak MB"] = max(peak, _read_memory_mb("VmHWM")) - before
    return result | (
        {"ran": run_count, "left": fallback_count} if run_count or fallback_count else {}
    )


def _read_memory_mb(field: str) -> float:
    """Without the pages of libraries, which a first call reads in."""
    sizes = dict(re.findall(r"(\w+):\s*(\d+) kB", Path("/proc/self/status").read_text()))
    return (int(sizes[field]) - int(sizes["RssFile"])) / 1024
