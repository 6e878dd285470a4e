import collections
import subprocess
import sys

import pytest

from voxwin import graph, ops
from voxwin.ops import fallback

KernelCall = collections.namedtuple("KernelCall", "name params operands result_addresses settings")


@pytest.fixture(autouse=True)
def shipped_thresholds(monkeypatch):
    """Disables the fallback thresholds for small test inputs, and returns the shipped ones."""
    thresholds = fallback.MIN_WORK
    monkeypatch.setattr(fallback, "MIN_WORK", {})
    return thresholds


@pytest.fixture
def kernel_calls(monkeypatch):
    """The kernel calls, in order. A whole schedule is one call, named "fused"."""
    recorded, run, run_schedule = [], ops.OpDef.run, graph.Schedule.run

    def spy_on_schedule(schedule, inputs, outputs, settings=None):
        run_schedule(schedule, inputs, outputs, settings)
        recorded.append(
            KernelCall("fused", None, inputs, [y.ctypes.data for y in outputs], settings)
        )

    def spy_on_op(op, params, operands, allocate=ops.op_def.allocate_array, settings=None):
        addresses = []

        def spy_on_allocate(*spec):
            result, array = allocate(*spec)
            addresses.append(array.ctypes.data)
            return result, array

        results = run(op, params, operands, spy_on_allocate, settings)
        recorded.append(KernelCall(op.name, params, operands, addresses, settings))
        return results

    monkeypatch.setattr(ops.OpDef, "run", spy_on_op)
    monkeypatch.setattr(graph.Schedule, "run", spy_on_schedule)
    return recorded


@pytest.fixture
def pop_kernel_names(kernel_calls):
    """A function that returns the sorted names of the recorded kernel calls and clears them."""

    def pop_names():
        result = sorted(call.name for call in kernel_calls)
        kernel_calls.clear()
        return result

    return pop_names


@pytest.fixture
def run_python():
    """Runs ``code`` in a subprocess, where TensorFlow can still be configured."""
    return lambda code, *args: subprocess.run([sys.executable, "-c", code, *args], check=True)
