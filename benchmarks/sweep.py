"""Every function, dtype and layout, against the same call to the framework's native op."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import torch
import voxwin_tf
import voxwin_torch

from benchmarks.functions import (
    FUNCTIONS,
    NATIVE_PYTORCH,
    NATIVE_TENSORFLOW,
    Calls,
    RandomArguments,
)
from benchmarks.operator_implementations import Implementation
from benchmarks.report import Row
from benchmarks.timing import measure_median_ms

SMALL, LARGE = 6e4, 3e6
# What a native op raises for an unsupported rank, dtype or gradient.
UNSUPPORTED_ERRORS = (
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    tf.errors.OpError,
)
# (extra_ms, max_baseline_ms): a call may take extra_ms more than a native call of under
# max_baseline_ms.
OVERHEAD_LIMITS = {"NumPy": (0.025, 0.05), "PyTorch": (0.025, 0.05), "TF": (0.25, np.inf)}


def run_benchmark(seed: int, count: int, only: str) -> Iterator[Row]:
    """Cycles through the functions, each in both sizes and both layouts."""
    names = [name for name in FUNCTIONS if only in name]
    for i in range(count):
        name, round_index = names[i % len(names)], i // len(names)
        rng = random.Random(f"{seed} {name} {round_index}")
        arguments = RandomArguments(
            rng, SMALL if round_index % 4 > 1 else LARGE, channels_last=round_index % 2 == 1
        )
        calls = FUNCTIONS[name](arguments)
        yield from _measure_case(name, arguments, calls, rng.choice(calls.dtypes))


def _measure_case(name: str, arguments: RandomArguments, calls: Calls, dtype: str) -> Iterator[Row]:
    arrays = _generate_arrays(calls, dtype, arguments.channels_last)
    implementations = _build_checked_implementations(calls, arrays, arguments.channels_last)
    result = implementations["NumPy"].forward()
    others = {"copy": lambda: (arrays[0] if arrays[0].nbytes > result.nbytes else result).copy()}
    if arguments.element_count == LARGE and name != "neibs2images":
        tenfold = [a if a.shape in calls.shapes[1:] else np.concatenate([a] * 10) for a in arrays]
        others["tenfold"] = functools.partial(calls.numpy, *tenfold)
    forward = measure_median_ms(
        {key: c.forward for key, c in implementations.items()} | others, 0.01
    )
    step = measure_median_ms({key: c.step for key, c in implementations.items() if c.step}, 0.01)
    shape = "x".join(map(str, calls.shapes[0]))
    case = " ".join(
        f"{name} {shape} {calls.label} {dtype} {'CL' * arguments.channels_last}".split()
    )
    for mode, times in (("forward", forward), ("step", step)):
        native = [key for key in times if key.startswith("native")]
        for front_end in filter(times.__contains__, OVERHEAD_LIMITS):
            baselines = native if front_end == "NumPy" else {f"native {front_end}"} & set(native)
            baseline = min(baselines, key=times.__getitem__, default="copy")
            baseline_ms = times.get(baseline, 2 * forward["copy"])
            extra_ms, max_baseline_ms = OVERHEAD_LIMITS[front_end]
            target = baseline_ms / (baseline_ms + extra_ms) if baseline_ms < max_baseline_ms else 1
            growth = (
                times["tenfold"] / times[front_end]
                if front_end == "NumPy" and "tenfold" in times
                else None
            )
            target = None if baseline == "copy" else round(target, 2)
            extra = {"through": front_end, "10x input": growth}
            yield Row(
                name, case, mode, times[front_end], baseline, baseline_ms, target, extra, times
            )


def _generate_arrays(calls: Calls, dtype: str, channels_last: bool) -> list[np.ndarray]:
    rng, kind = np.random.default_rng(0), tf.as_dtype(dtype)
    arrays = [rng.standard_normal(shape, np.float32) for shape in calls.shapes]
    if kind.is_integer or kind.is_bool:
        arrays = [a > 1 if kind.is_bool else 20 * np.abs(a) for a in arrays]
    if channels_last:
        arrays[0] = np.moveaxis(arrays[0], 1, -1)
    arrays = [a.astype(kind.as_numpy_dtype, order="C") for a in arrays]
    return list(calls.prepare(arrays[0])) if calls.prepare else arrays


def _build_checked_implementations(
    calls: Calls, arrays: list[np.ndarray], channels_last: bool
) -> dict[str, Implementation]:
    implementations = {"NumPy": Implementation(functools.partial(calls.numpy, *arrays))}
    frameworks = [("PyTorch", _bind_pytorch, voxwin_torch.functional, NATIVE_PYTORCH)]
    # Native TensorFlow has no channels-first ops on a CPU.
    if channels_last or calls.has_one_layout:
        frameworks.append(("TF", _bind_tensorflow, voxwin_tf, NATIVE_TENSORFLOW))
    for front_end, bind, ours, native in frameworks:
        implementations[front_end] = bind(calls, ours, arrays, channels_last)
        with contextlib.suppress(*UNSUPPORTED_ERRORS):
            implementations[f"native {front_end}"] = bind(calls, native, arrays, channels_last)
        # Native ops accumulate 16-bit floats in 16 bits, which can lose all precision.
        if f"native {front_end}" in implementations and "float16" not in arrays[0].dtype.name:
            actual, expected = (
                _to_float64(implementations[key].forward())
                for key in (front_end, f"native {front_end}")
            )
            tolerance = 1e-4 * np.abs(expected).max()
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)
    return implementations


def _to_float64(result: Any) -> np.ndarray:
    return np.asarray(
        result.real.double() if torch.is_tensor(result) else tf.cast(result, "double")
    )


def _bind_pytorch(
    calls: Calls, functional: Any, arrays: list[np.ndarray], channels_last: bool
) -> Implementation:
    call: Callable[..., Any] = functools.partial(calls.pytorch, functional)
    tensors = []
    for a in arrays:
        tensor = torch.from_numpy(a.view(np.uint8)).view(getattr(torch, a.dtype.name))
        if channels_last and a.ndim > 2:
            is_weight = tensors and not calls.prepare
            tensor = (tensor.movedim(1, -1).contiguous() if is_weight else tensor).movedim(-1, 1)
        tensors.append(tensor.clone().requires_grad_(tensor.is_floating_point()))
    forward = torch.no_grad()(lambda: call(*tensors))
    dy, inputs = forward(), [tensor for tensor in tensors if tensor.requires_grad]
    if not inputs:
        return Implementation(forward)
    return Implementation(forward, lambda: torch.autograd.grad(call(*tensors), inputs, dy))


def _bind_tensorflow(
    calls: Calls, nn: Any, arrays: list[np.ndarray], channels_last: bool
) -> Implementation:
    call: Callable[..., Any] = functools.partial(calls.tensorflow, nn)
    if len(calls.shapes) > 1 and arrays[1].ndim > 1:
        arrays = [arrays[0], arrays[1].transpose(*range(2, arrays[1].ndim), 1, 0)]
    tensors = [tf.constant(a) for a in arrays]

    @tf.function
    def step(dy: Any, *inputs: Any) -> Any:
        floats = [tensor for tensor in inputs if tensor.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(floats)
            y = call(*inputs)
        return y, *tape.gradient(y, floats, dy)

    forward = functools.partial(tf.function(call), *tensors)
    dy = forward()
    with contextlib.suppress(*UNSUPPORTED_ERRORS * (nn is NATIVE_TENSORFLOW)):
        if dy.dtype.is_floating:
            step(dy, *tensors)
            return Implementation(forward, functools.partial(step, dy, *tensors))
    return Implementation(forward)
