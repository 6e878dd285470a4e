"""Process-level behavior: imports, threads, forks and memory."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from core.operations import OPERATIONS, assert_same, run_operation
from portable import needs_fork, run_python

import voxwin

TESTS_DIRECTORY = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def restore_threads():
    threads = voxwin.get_num_threads()
    yield
    voxwin.set_num_threads(threads)


@pytest.fixture
def x(rng):
    """Large enough to run on multiple threads."""
    return rng.standard_normal((4, 4, 128, 130), np.float32)


def test_importing_loads_no_framework():
    loaded = run_python("""
        import sys, numpy, voxwin
        voxwin.map_patches(lambda p: voxwin.max_pool(p, 1), numpy.ones((1, 1, 8), "e"), 4)
        print(*sys.modules)
    """).split()
    assert not {"torch", "tensorflow", "keras", "dask", "scipy"} & set(loaded)


def test_missing_dask_error_names_the_extra():
    message = run_python("""
        import sys
        sys.modules["dask"] = None
        try:
            import voxwin.dask
        except ImportError as error:
            print(error)
    """)
    assert "voxwin[dask]" in message


def test_main_module_reports_isa_and_thread_count():
    report = run_python(
        "import runpy; runpy.run_module('voxwin', None, '__main__')", OMP_NUM_THREADS="7"
    )
    assert voxwin.runtime.isa.NAME in report
    assert "7" in report.split()


@pytest.mark.parametrize("name", OPERATIONS)
def test_results_are_independent_of_thread_count(x, name):
    voxwin.set_num_threads(1)
    serial = run_operation(name, x)
    for threads in 2, 5:
        voxwin.set_num_threads(threads)
        assert_same(run_operation(name, x), serial)


def test_concurrent_calls_match_serial_calls(x):
    voxwin.set_num_threads(2)
    inputs = [x[: 1 + i % 4, :, 8 * i :] for i in range(8)]
    barrier = threading.Barrier(8)

    def run_all(x):
        return [run_operation(name, x) for name in OPERATIONS]

    def run_after_barrier(x):
        barrier.wait()
        return run_all(x)

    with ThreadPoolExecutor(8) as pool:
        for x, results in zip(inputs, pool.map(run_after_barrier, inputs), strict=True):
            for actual, expected in zip(results, run_all(x), strict=True):
                assert_same(actual, expected)


@pytest.mark.parametrize(
    "name", ["conv", "conv_transpose", "max_pool", "median_pool", "avg_pool", "unfold", "fold"]
)
def test_the_gil_is_released(name):
    x = np.ones((4, 4, 256, 256), np.float32)
    started, interrupted = threading.Event(), threading.Event()
    run_operation(name, x)  # plan first: that may release the GIL inside NumPy

    def run_until_interrupted():
        started.set()
        deadline = time.monotonic() + 5
        while not interrupted.is_set() and time.monotonic() < deadline:
            run_operation(name, x)
        return interrupted.is_set()

    # With no forced GIL switch, this thread resumes only if a call releases the GIL.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(run_until_interrupted)
            started.wait()
            interrupted.set()
    finally:
        sys.setswitchinterval(interval)
    assert future.result()


@needs_fork
def test_child_forked_after_threaded_call_does_not_deadlock():
    status = run_python("""
        import os, signal, numpy as np, voxwin
        from core.operations import OPERATIONS, run_operation
        voxwin.set_num_threads(4)
        x = np.random.default_rng(0).standard_normal((4, 4, 128, 130), np.float32)
        before = {name: run_operation(name, x) for name in OPERATIONS}
        child = os.fork()
        if child == 0:
            signal.alarm(60)
            matches = (np.array_equal(run_operation(name, x), before[name]) for name in OPERATIONS)
            os._exit(not all(matches))
        print(os.waitpid(child, 0)[1])
    """)
    assert status == "0"


@needs_fork
def test_idle_workers_cause_no_fork_warning():
    source = """
        import os, warnings, numpy as np, voxwin
        voxwin.set_num_threads(2)
        voxwin.max_pool(np.ones((4, 4, 256, 256)), 3, 1)
        with warnings.catch_warnings(record=True, action="always") as caught:
            if not os.fork():
                os._exit(0)
        print(len(caught), os.wait()[1])
    """
    assert run_python(source, OPENBLAS_NUM_THREADS="1") == "0 0"


def test_memory_is_stable_over_calls_with_changing_shapes():
    growth = run_python("""
        import functools, itertools, numpy as np, psutil
        # Shrink bounded caches so that they fill early. Unbounded ones stay unbounded.
        lru_cache = functools.lru_cache
        functools.lru_cache = lambda maxsize=128, typed=False: lru_cache(
            min(maxsize, 256) if isinstance(maxsize, int) else maxsize, typed
        )
        from core.operations import OPERATIONS, run_operation
        x = np.ones((9, 4, 60, 60), np.float32)
        shapes = list(itertools.product(range(1, 10), range(4, 61, 2), range(4, 61, 2)))
        order = np.random.default_rng(0)
        def measure_rss_after(calls):
            for name in itertools.islice(itertools.cycle(OPERATIONS), calls):
                n, h, w = shapes[order.integers(len(shapes))]
                run_operation(name, x[:n, :, :h, :w])
            return psutil.Process().memory_info().rss
        baseline_rss = measure_rss_after(6000)  # the caches reach their bounds
        print(measure_rss_after(10_000) - baseline_rss)
    """)
    assert int(growth) < 4 * 2**20


def test_convolution_scratch_does_not_grow_with_the_volume():
    extra_bytes = run_python("""
        import numpy as np, voxwin
        from portable import get_peak_memory
        voxwin.set_num_threads(2)
        x, weight = np.ones((1, 4, 128, 128, 128), "f"), np.ones((4, 4, 3, 3, 3), "f")
        before = get_peak_memory()
        out = voxwin.conv(x, weight, None, 1, 1)
        print(get_peak_memory() - before - out.nbytes)
    """)
    assert int(extra_bytes) < 2 * 16 * 2**20


REJECTED_CALLS = [
    "voxwin.max_pool(x, 2**62)",
    "voxwin.avg_pool(x, 2**40, 1, 'same')",
    "voxwin.max_pool(x, 2, 1, 2**40)",
    "voxwin.min_pool(x, 2, 2**64)",
    "voxwin.median_pool(x, 2**20, 1, 'same', dilation=2**20)",
    "voxwin.median_pool(x, 2**30, 1, 'same', border='wrap')",
    "voxwin.avg_pool(x, 1, 1, 2**30)",
    "voxwin.adaptive_avg_pool(x, 2**20)",
    "voxwin.max_unpool(x, np.zeros(x.shape, int), 2**20)",
    "voxwin.unfold(x, 2**20, 1, 'same')",
    "voxwin.unfold(x, 2**31 - 1, 1, 'full')",
    "voxwin.fold(x[..., :1, :1, :1], 2**30, 1, 2**30, weights='hann')",
    "voxwin.conv(x, x, None, 1, 2**40)",
    "voxwin.conv(x, x, None, 1, 2**12, border='wrap')",
    "voxwin.conv_transpose(x, x, None, 2**20)",
    "voxwin.images2neibs(x[0], 2**20 + 1, 1, 'half')",
    "voxwin.map_patches(abs, x, 2**20)",
    "voxwin.map_patches(abs, x, 2**30, weights='gaussian')",
    "voxwin.max_pool(np.broadcast_to(x[..., :1, :1, :1], (1, 1, 2**20, 2**20, 2**20)), 2)",
]
# Huge arguments whose result is small: each must be True.
ACCEPTED_CALLS = [
    "(voxwin.max_pool(x, 2**30, 1, 'same') == 1).all()",
    "(voxwin.median_pool(x, 2**30, 1, 'same') == 1).all()",
    "(voxwin.avg_pool(x, 2**30, 1, 'same') == 1).all()",
    "np.allclose(voxwin.lp_pool(x, 3, 2**30, 1, 'same'), 4)",
    "voxwin.max_pool(x, 1, 2**30, 2**30).max() == 1",
    "voxwin.unfold(x, 2, 1, 'same', dilation=2**30, border='wrap').all()",
    "voxwin.fold(np.ones((1, 8, 64), 'f2'), (4, 4, 4), 2, 1, 'causal', dilation=2**30).sum() == 64",
    "voxwin.conv(x, x[..., :3, :3, :3], None, 1, 'same', dilation=2**29).sum() == 64",
    "voxwin.conv(x, x, None, 2**30, 2**30).sum() == 64",
    "voxwin.conv(x[0, :, :1, 0], x[0, :, :1, 0], None, 1, 10**7, border='wrap') == 4",
    "voxwin.conv(x[0, :, :1, 0], x[0, :, :1, 0], None, 99, 10**8, border='reflect') == 4",
    "voxwin.conv_plan(x[0, :, :1, 0], x[0, :, :1, 0], 1, 10**8, border='wrap').method == 'direct'",
    "voxwin.unfold(x[0, 0, 0, 0], (2,), 1, 5 * 10**6, border='symmetric')",
    "voxwin.unfold(x[0, 0, 0, 0], (5 * 10**6,), 1, 'same', border='wrap')",
    "voxwin.fold(np.ones((1, 10**7 + 4), 'u1'), 4, (1,), 1, 5 * 10**6, border='wrap') == 2500001",
    "voxwin.fold(np.ones((1, 2**21 + 1), 'u1'), 1, (1,), 2**9, 2**29, border='wrap') > 2**21",
    "voxwin.map_patches(abs, x[0, 0, 0, 0], (5 * 10**6,), border='reflect') == 1",
]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
@pytest.mark.parametrize("call", REJECTED_CALLS + ACCEPTED_CALLS)
def test_huge_sizes_take_under_a_second_and_little_memory(call):
    outcome, seconds = run_python(f"""
        import resource, time, numpy as np, psutil, voxwin
        x = np.ones((1, 1, 4, 4, 4), np.float32)
        voxwin.set_num_threads(2)
        cap = psutil.Process().memory_info().vms + 2**30
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        start = time.process_time()
        try:
            outcome = np.all({call})
        except (ValueError, MemoryError):
            outcome = "rejected"
        print(outcome, time.process_time() - start)
    """).split()
    assert outcome == ("rejected" if call in REJECTED_CALLS else "True")
    assert float(seconds) < 1


@pytest.mark.parametrize("depth", [160, pytest.param(4096, marks=pytest.mark.slow)])
def test_zarr_example_matches_in_memory_result(depth):
    script = TESTS_DIRECTORY.parent / "examples" / "larger_than_memory.py"
    process = subprocess.run(
        [sys.executable, script, f"--depth={depth}"], capture_output=True, text=True
    )
    assert "matches the result computed in memory" in process.stdout, process.stderr
