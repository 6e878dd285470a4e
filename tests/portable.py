"""Test utilities that depend on the operating system: Linux, macOS or Windows."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import psutil
import pytest

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows has no fork")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits or affinity")


def get_peak_memory():
    """The peak resident set size of this process, in bytes."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


@contextlib.contextmanager
def expect_interrupt(delay):
    """Send SIGINT after ``delay`` seconds, and expect the block to raise ``KeyboardInterrupt``."""
    ended = threading.Event()

    def send_sigint():
        timeout = delay
        while not ended.wait(timeout):
            signal.raise_signal(signal.SIGINT)
            timeout = 1  # Resend, since Python drops an exception raised in a finalizer.

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    sender = threading.Thread(target=send_sigint)
    try:
        with pytest.raises(KeyboardInterrupt):
            sender.start()
            yield
    finally:
        ended.set()
        sender.join()
        signal.signal(signal.SIGINT, previous_handler)


def run_python(source, **environment):
    """Run ``source`` in a new interpreter, and return its stdout."""
    process = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        cwd=Path(__file__).parent,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout.strip()
