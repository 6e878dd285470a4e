"""Operators against the fastest baseline, in PyTorch, TensorFlow and NumPy."""

import contextlib
import timeit
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks import operator_implementations
from benchmarks.cases import TARGETS, Case
from benchmarks.report import Row
from benchmarks.timing import measure_median_ms

OURS = ("voxwin", "voxwin CL")
BASELINES = ("PyTorch", "PyTorch CL", "TF", "ORT")


def run_benchmark(cases: Iterable[Case]) -> Iterator[Row]:
    for case in cases:
        arrays = operator_implementations.generate_inputs(case)
        implementations = _build_checked_implementations(case, arrays)
        floor = operator_implementations.bind_memory_floor(
            arrays[0], implementations["voxwin"].forward().numel()
        )
        forward = measure_median_ms({name: c.forward for name, c in implementations.items()})
        forward["floor"] = 1000 * min(timeit.repeat(floor, number=1, repeat=20))
        step = measure_median_ms({name: c.step for name, c in implementations.items() if c.step})
        step["floor"] = 2 * forward["floor"]
        backend = operator_implementations.get_pytorch_backend(case, arrays)
        for mode, times, target in zip(
            ("forward", "step"), (forward, step), TARGETS[case.kind], strict=True
        ):
            ours, baseline = (
                min(set(names) & set(times), key=times.get) for names in (OURS, BASELINES)
            )
            extra = {
                "drop-in": times["PyTorch"] / times["voxwin"],
                "drop-in CL": times["PyTorch CL"] / times["voxwin CL"],
                "in TF": times["TF"] / times["voxwin TF"] if "TF" in times else None,
                "NumPy ms": times.get("voxwin NumPy"),
                "over floor": times[ours] / times["floor"],
                "PyTorch backend": backend,
            }
            yield Row(
                case.kind,
                str(case),
                mode,
                times[ours],
                baseline,
                times[baseline],
                target,
                extra,
                times,
            )


def _build_checked_implementations(
    case: Case, arrays: list[np.ndarray]
) -> dict[str, operator_implementations.Implementation]:
    """Every implementation that can run ``case``, after checking its values."""
    implementations = {
        name + (" CL" if channels_last else ""): operator_implementations.bind_pytorch(
            case, arrays, name == "voxwin", channels_last
        )
        for name in ("voxwin", "PyTorch")
        for channels_last in (False, True)
    }
    implementations["voxwin NumPy"] = operator_implementations.bind_numpy(case, arrays)
    if case.op != "unfold" and case.dtype == "float32":
        implementations["ORT"] = operator_implementations.bind_onnx_runtime(case, arrays)
    expected = implementations["PyTorch"].step()
    for name, implementation in implementations.items():
        _check_results(
            f"{name}: {case}",
            implementation.step() if implementation.step else [implementation.forward()],
            expected,
        )
    implementations["voxwin TF"] = operator_implementations.bind_tensorflow(case, arrays, ours=True)
    # TensorFlow has no kernel, or no gradient, for some groups.
    with contextlib.suppress(tf.errors.OpError, ValueError):
        native = operator_implementations.bind_tensorflow(case, arrays, ours=False)
        implementations["TF"] = native._replace(step=None)
        native.step()
        implementations["TF"] = native
    if "TF" in implementations:
        _check_results(
            f"voxwin TF: {case}",
            [implementations["voxwin TF"].forward()],
            [implementations["TF"].forward()],
        )
    return implementations


def _check_results(label: str, results: Any, expected: Any) -> None:
    for result, reference in zip(results, expected, strict=False):
        reference = np.asarray(reference)
        error = (
            np.abs(np.asarray(result).reshape(reference.shape) - reference).max()
            / np.abs(reference).max()
        )
        if not error < 1e-4:
            raise AssertionError(
                f"{label} has an error of {error:.1e} relative to the largest value"
            )
