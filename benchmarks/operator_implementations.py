"""Each library's implementation of an operator case."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
import torch
import voxwin_tf
import voxwin_torch

import voxwin
from benchmarks.cases import Case

onnxruntime.disable_telemetry_events()


class Implementation(NamedTuple):
    """``step`` returns the output and every gradient."""

    forward: Callable[[], Any]
    step: Callable[[], Any] | None = None


def generate_inputs(case: Case) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    shapes = [case.shape, case.weight_shape] if case.out_channels else [case.shape]
    return [rng.standard_normal(shape, dtype=case.dtype) for shape in shapes]


def _generate_gradient(shape: Any, dtype: str) -> np.ndarray:
    return np.random.default_rng(1).standard_normal(tuple(shape), dtype=dtype)


def bind_pytorch(
    case: Case, arrays: list[np.ndarray], ours: bool, channels_last: bool
) -> Implementation:
    functional = voxwin_torch.functional if ours else torch.nn.functional
    tensors = [torch.from_numpy(array) for array in arrays]
    if channels_last:
        tensors = [t.movedim(1, -1).contiguous().movedim(-1, 1) for t in tensors]
    tensors = [t.clone().requires_grad_() for t in tensors]
    geometry = {"stride": case.stride, "padding": case.pad}
    if case.op == "unfold" and case.rank == 3 and not ours:
        call = functools.partial(_unfold_by_views, case=case)
    elif case.op == "unfold":
        call = functools.partial(
            functional.unfold, kernel_size=(case.window,) * case.rank, **geometry
        )
    else:
        rest = {"groups": case.groups} if case.out_channels else {"kernel_size": case.window}
        call = functools.partial(getattr(functional, f"{case.op}{case.rank}d"), **geometry, **rest)
    forward = torch.no_grad()(lambda: call(*tensors))
    dy = forward()
    dy.copy_(torch.from_numpy(_generate_gradient(dy.shape, case.dtype)))

    def step() -> Any:
        y = call(*tensors)
        return y.detach(), *torch.autograd.grad(y, tensors, dy)

    return Implementation(forward, step)


def _unfold_by_views(x: torch.Tensor, case: Case) -> torch.Tensor:
    x = torch.nn.functional.pad(x, (case.pad,) * 6)
    for axis in (2, 3, 4):
        x = x.unfold(axis, case.window, case.stride)
    return x.permute(0, 1, 5, 6, 7, 2, 3, 4).flatten(5).flatten(1, 4)


def bind_tensorflow(case: Case, arrays: list[np.ndarray], ours: bool) -> Implementation:
    nn = voxwin_tf if ours else tf.nn
    tensors = [tf.constant(np.moveaxis(arrays[0], 1, -1))]
    tensors += [tf.constant(w.transpose(*range(2, w.ndim), 1, 0)) for w in arrays[1:]]
    padding = "SAME" if case.pad else "VALID"
    window, strides = ([1, *[size] * case.rank, 1] for size in (case.window, case.stride))

    def call(x: Any, *weight: Any) -> Any:
        if case.op == "conv" and case.rank == 2 and case.groups == case.shape[1] > 1:
            return nn.depthwise_conv2d(x, tf.transpose(*weight, (0, 1, 3, 2)), strides, padding)
        if case.op == "conv":
            return nn.convolution(x, *weight, case.stride, padding)
        if case.op == "conv_transpose":
            sizes = [size * case.stride for size in case.shape[2:]]
            return nn.conv_transpose(
                x, *weight, [case.shape[0], *sizes, case.out_channels], strides, padding
            )
        if case.op != "unfold":
            return getattr(nn, case.op)(x, window, strides, padding)
        if case.rank == 3:
            return (voxwin_tf if ours else tf).extract_volume_patches(x, window, strides, padding)
        return (voxwin_tf if ours else tf.image).extract_patches(
            x, window, strides, [1] * 4, padding
        )

    @tf.function
    def step(dy: Any, *inputs: Any) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            y = call(*inputs)
        return y, *tape.gradient(y, inputs, dy)

    forward = functools.partial(tf.function(call), *tensors)
    dy = tf.constant(_generate_gradient(forward().shape, case.dtype))
    return Implementation(forward, functools.partial(step, dy, *tensors))


def bind_onnx_runtime(case: Case, arrays: list[np.ndarray]) -> Implementation:
    names = {
        "conv": "Conv",
        "conv_transpose": "ConvTranspose",
        "max_pool": "MaxPool",
        "avg_pool": "AveragePool",
    }
    extra = (
        {"group": case.groups}
        if case.out_channels
        else {"count_include_pad": 1}
        if case.op == "avg_pool"
        else {}
    )
    node = onnx.helper.make_node(
        names[case.op],
        ["x", "w"][: len(arrays)],
        ["y"],
        kernel_shape=[case.window] * case.rank,
        strides=[case.stride] * case.rank,
        pads=[case.pad] * 2 * case.rank,
        **extra,
    )
    x, y = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name, shape in (("x", case.shape), ("y", None))
    )
    graph = onnx.helper.make_graph(
        [node], "case", [x], [y], [onnx.numpy_helper.from_array(w, "w") for w in arrays[1:]]
    )
    model = onnx.helper.make_model(
        graph, ir_version=9, opset_imports=[onnx.helper.make_opsetid("", 17)]
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return Implementation(lambda: session.run(None, {"x": arrays[0]})[0])


def bind_numpy(case: Case, arrays: list[np.ndarray]) -> Implementation:
    extra = {"groups": case.groups} if case.out_channels else {"window": case.window}
    if case.op == "avg_pool":
        extra["count_include_pad"] = True
    return Implementation(
        functools.partial(
            getattr(voxwin, case.op), *arrays, stride=case.stride, padding=case.pad, **extra
        )
    )


def bind_memory_floor(x: np.ndarray, output_size: int) -> Callable[[], Any]:
    """Read the input once and fill a fresh output, on huge pages and every thread."""
    source = torch.from_numpy(x)
    return lambda: (source.sum(), torch.from_numpy(np.empty(output_size, x.dtype)).fill_(1))


def get_pytorch_backend(case: Case, arrays: list[np.ndarray]) -> str:
    if not case.out_channels:
        return "native"
    per_axis = [[value] * case.rank for value in (case.stride, case.pad, 1)]
    transposed = case.op == "conv_transpose"
    tensors = map(torch.from_numpy, arrays)
    return torch._C._select_conv_backend(
        *tensors, None, *per_axis, transposed, [0] * case.rank, case.groups
    ).name
