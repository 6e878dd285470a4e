"""Kernels run on the calling thread's stack, which may be as small as musl's default."""

import subprocess
import sys
from pathlib import Path


def test_kernels_fit_a_stack_of_128_kib():
    script = """
import threading, concurrent.futures, kernel_cases
threading.stack_size(128 * 1024)
with concurrent.futures.ThreadPoolExecutor(1) as pool:
    list(pool.map(kernel_cases.check_seed, range(100)))
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], check=True)
