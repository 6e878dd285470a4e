"""Per-process call counters in a run's temporary directory, and the summary line."""

import contextlib
import ctypes
import mmap
import os
import shutil
import sys
import tempfile
from pathlib import Path

# Marker files that explain a run with no calls, in increasing priority.
STARTED, IMPORTED, ON_GPU, FAILED = "started", "imported", "on-gpu", "failed"
_REASONS = {
    STARTED: "the program never imported torch",
    IMPORTED: "the program made no convolution, pool, norm or upsampling on the CPU",
    ON_GPU: "the program ran on a GPU",
    FAILED: "it could not start",
}


class CallCounts(ctypes.Structure):
    """One process's call counts: ``ran`` on voxwin, and ``left`` to native PyTorch."""

    _fields_ = (("ran", ctypes.c_int64), ("left", ctypes.c_int64))


def create_counts(directory: Path) -> CallCounts:
    """Memory-map the counters to a file, so that they outlive a killed worker."""
    descriptor, _ = tempfile.mkstemp(".counts", dir=directory)
    with open(descriptor, "r+b", buffering=0) as file:
        file.write(bytes(CallCounts()))
        return CallCounts.from_buffer(mmap.mmap(descriptor, 0))


def write_marker(directory: Path, name: str, detail: str = "") -> None:
    with contextlib.suppress(OSError):  # This process may have outlived the run.
        (directory / name).write_text(" ".join(detail.split()), "utf-8", "replace")


def write_report(directory: Path) -> None:
    """Write the summary line to stderr and remove ``directory``, if it still exists."""
    if not directory.exists():
        return
    line = f"voxwin {_format_summary(directory)}\n"
    shutil.rmtree(directory, ignore_errors=True)
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    if sys.__stderr__:  # Otherwise stderr was closed at startup, and fd 2 may be any file.
        with contextlib.suppress(OSError):
            os.write(2, line.encode())


def _format_summary(directory: Path) -> str:
    buffers = [path.read_bytes() for path in directory.glob("*.counts")]
    counts = [CallCounts.from_buffer_copy(buffer) for buffer in buffers if buffer]
    ran, left = sum(count.ran for count in counts), sum(count.left for count in counts)
    if ran:
        process_count = sum(count.ran > 0 for count in counts)
        return (
            f"ran {_format_calls(ran)}"
            + (f" in {process_count} processes" if process_count > 1 else "")
            + (f", and left {left:,} to PyTorch" if left else "")
        )
    if left:
        calls = _format_calls(left)
        return f"ran no calls: it left {calls} to PyTorch, as too short or faster there"
    for name, reason in reversed(_REASONS.items()):
        if (directory / name).exists():
            detail = (directory / name).read_text("utf-8")
            return f"ran no calls: {reason}" + (f" ({detail})" if detail else "")
    return "ran no calls: Python did not load it, as happens under -E, -I or -S"


def _format_calls(count: int) -> str:
    return f"{count:,} call{'s' * (count != 1)}"
