"""The other operations: drop-in calls against PyTorch, and tiny calls."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
import torch
import voxwin_tf
import voxwin_torch

from benchmarks.report import Row
from benchmarks.timing import measure_median_ms


def _measure_pair(
    kind: str,
    name: str,
    mode: str,
    ours: Callable[[], Any],
    baseline: str,
    baseline_call: Callable[[], Any],
    target: float | None,
) -> Row:
    times = measure_median_ms({"voxwin": ours, baseline: baseline_call})
    return Row(kind, name, mode, times["voxwin"], baseline, times[baseline], target, {}, times)


def _list_drop_in_calls() -> Iterator[tuple[str, list[torch.Tensor], dict[str, Any]]]:
    randn = torch.randn
    pooled, indices = torch.nn.functional.max_pool3d(
        randn(2, 24, 40, 44, 36), 2, return_indices=True
    )
    yield "max_unpool3d", [pooled, indices], {"kernel_size": 2}
    yield (
        "fold",
        [randn(4, 24 * 9, 50 * 46)],
        {"output_size": (50, 46), "kernel_size": 3, "padding": 1},
    )
    yield "fold", [randn(8, 3 * 256, 196)], {"output_size": 224, "kernel_size": 16, "stride": 16}
    yield "adaptive_avg_pool2d", [randn(16, 512, 7, 7)], {"output_size": 1}
    yield "adaptive_avg_pool2d", [randn(4, 96, 57, 61)], {"output_size": 7}
    yield "adaptive_avg_pool3d", [randn(2, 40, 33, 35, 37)], {"output_size": 1}
    yield "adaptive_max_pool3d", [randn(2, 24, 33, 35, 37)], {"output_size": 6}
    yield "adaptive_max_pool1d", [randn(16, 128, 500)], {"output_size": 1}
    yield "max_pool1d", [randn(8, 64, 4001)], {"kernel_size": 4}
    yield "avg_pool1d", [randn(8, 64, 4001)], {"kernel_size": 5, "stride": 2}
    yield "max_pool2d", [randn(8, 3, 227, 227)], {"kernel_size": 3, "stride": 2}
    yield "max_pool2d", [randn(16, 256, 13, 13)], {"kernel_size": 3, "stride": 2}
    yield "max_pool2d", [randn(2, 128, 20, 20)], {"kernel_size": 13, "stride": 1, "padding": 6}
    yield "max_pool2d", [(255 * torch.rand(8, 3, 250, 250)).byte()], {"kernel_size": 2}
    yield "lp_pool2d", [torch.rand(8, 40, 56, 56)], {"norm_type": 2, "kernel_size": 2}
    yield "conv2d", [randn(2, 96, 45, 45), randn(96, 96, 3, 3)], {"dilation": 6, "padding": 6}
    yield "conv2d", [randn(4, 128, 28, 28), randn(128, 4, 3, 3)], {"groups": 32, "padding": 1}
    yield "conv2d", [randn(1, 512, 7, 7), randn(2048, 512, 1, 1)], {}
    yield "conv2d", [randn(1, 1, 700, 600), randn(1, 1, 21, 21)], {}
    yield "conv2d", [randn(4, 3, 224, 224), randn(192, 3, 16, 16)], {"stride": 16}
    yield "conv3d", [randn(1, 48, 12, 60, 60), randn(48, 48, 1, 3, 3)], {"padding": (0, 1, 1)}
    yield "conv3d", [randn(1, 32, 60, 60, 60), randn(3, 32, 1, 1, 1)], {}
    yield "conv1d", [randn(1, 1, 160_000), randn(64, 1, 10)], {"stride": 5}
    yield (
        "conv_transpose2d",
        [randn(4, 128, 16, 16), randn(128, 64, 4, 4)],
        {"stride": 2, "padding": 1},
    )
    yield "conv_transpose1d", [randn(2, 128, 500), randn(128, 64, 16)], {"stride": 8, "padding": 4}


def benchmark_drop_ins() -> Iterator[Row]:
    torch.manual_seed(0)
    for name, inputs, arguments in _list_drop_in_calls():
        for layout in ("", " CL")[: 1 + (inputs[0].ndim > 3 and inputs[0].is_floating_point())]:
            tensors = [
                t.movedim(1, -1).contiguous().movedim(-1, 1) if layout else t for t in inputs
            ]
            ours, baseline_call = (
                functools.partial(getattr(functional, name), **arguments)
                for functional in (voxwin_torch.functional, torch.nn.functional)
            )
            expected = baseline_call(*tensors)
            torch.testing.assert_close(
                ours(*tensors), expected, rtol=0, atol=1e-4 * expected.max().item()
            )
            shapes = " ".join(
                "x".join(map(str, t.shape)) for t in tensors[: 1 + name.startswith("conv")]
            )
            label = f"{name} {shapes} {str(expected.dtype)[6:]}{layout}"
            modes = {"forward": lambda call, tensors=tensors: call(*tensors)}
            if expected.is_floating_point():
                modes["step"] = functools.partial(
                    _run_training_step, tensors=tensors, dy=torch.randn_like(expected)
                )
            for mode, run in modes.items():
                yield _measure_pair(
                    "drop-in",
                    label,
                    mode,
                    functools.partial(run, ours),
                    "PyTorch",
                    functools.partial(run, baseline_call),
                    1,
                )


def _run_training_step(
    call: Callable[..., Any], tensors: list[torch.Tensor], dy: torch.Tensor
) -> Any:
    inputs = [t.detach().requires_grad_(t.is_floating_point()) for t in tensors]
    return torch.autograd.grad(call(*inputs), [t for t in inputs if t.requires_grad], dy)


def benchmark_tiny_calls() -> Iterator[Row]:
    x, weight = torch.randn(1, 2, 6, 6), torch.randn(2, 2, 3, 3)
    for name, arguments in (("max_pool2d", (x, 2)), ("unfold", (x, 2)), ("conv2d", (x, weight))):
        calls = [
            functools.partial(getattr(f, name), *arguments)
            for f in (voxwin_torch.functional, torch.nn.functional)
        ]
        yield _measure_pair("tiny call", name, "forward", calls[0], "PyTorch", calls[1], None)
    x, weight = tf.random.normal((1, 6, 6, 2)), tf.random.normal((3, 3, 2, 2))
    for name, arguments in (
        ("max_pool2d", (x, 2, 2, "VALID")),
        ("conv2d", (x, weight, 1, "VALID")),
    ):
        calls = [
            functools.partial(tf.function(getattr(nn, name)), *arguments)
            for nn in (voxwin_tf, tf.nn)
        ]
        yield _measure_pair("tiny call", name, "forward", calls[0], "TF", calls[1], None)
