"""Each implementation that runs a PyTorch network."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.networks import measurement, models
from benchmarks.networks.measurement import BFLOAT16, FLOAT32, GRADIENT, Implementation

EAGER = ("pytorch", "pytorch-cl", "enable", "enable-cl", "convert", "convert-cl")
IMPLEMENTATIONS = {
    "inference": (*EAGER, "fused", "inductor", "ort", "openvino", "openvino-bf16"),
    "training": EAGER,
    "autocast": EAGER,
}


def prepare_files(network: str, directory: Path) -> None:
    """Store the weights, the input, the native results and an export, for every implementation."""
    torch.manual_seed(0)
    model, x = models.NETWORKS[network].build(), torch.randn(models.NETWORKS[network].shape)
    # Batch norms take the input's statistics, without which a deep network's activations vanish.
    if norms := [module for module in model.modules() if hasattr(module, "momentum")]:
        for norm in norms:
            norm.momentum = 1
        torch.no_grad()(model)(x)
    torch.save(model.eval().state_dict(), directory / "weights.pt")
    np.save(directory / "input.npy", x)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), directory / "model.onnx", input_names=["x"], dynamo=False)
    for mode in ("inference", "training"):
        np.save(directory / f"{mode}.npy", _bind_step(model, x, mode)())


def build_implementation(
    network: str, name: str, mode: str, directory: Path, threads: int
) -> Implementation:
    x = np.load(directory / "input.npy")
    if name == "ort":
        return Implementation(_bind_onnx_runtime(directory / "model.onnx", x, threads), FLOAT32)
    if name.startswith("openvino"):
        precision, tolerance = ("bf16", BFLOAT16) if name.endswith("bf16") else ("f32", FLOAT32)
        return Implementation(
            _bind_openvino(directory / "model.onnx", x, threads, precision), tolerance
        )

    torch.set_num_threads(threads)
    with torch.device("meta"):  # Initializing weights would take longer than most calls.
        model = models.NETWORKS[network].build()
    model.load_state_dict(torch.load(directory / "weights.pt"), assign=True)
    tensor = torch.tensor(x)
    if name.endswith("-cl"):
        layout = torch.channels_last_3d if x.ndim == 5 else torch.channels_last
        model, tensor = model.to(memory_format=layout), tensor.to(memory_format=layout)
    tolerance = {"inference": FLOAT32, "training": GRADIENT, "autocast": BFLOAT16}[mode]
    if name == "inductor":
        from torch._inductor import config

        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(directory.absolute() / "inductor")
        config.freezing = True
        model = torch.compile(model)
    if name.startswith(("pytorch", "inductor")):
        return Implementation(_bind_step(model, tensor, mode), tolerance)

    from voxwin.ops import fallback

    # Converted layers count no calls, so wrap the fallback rule before they import it.
    decisions = measurement.count_dispatch_decisions(fallback, "get_fallback_reason")
    import voxwin_torch

    if name == "fused":
        from voxwin_torch.compiler import backend

        model = torch.compile(model, backend=backend)
    elif name.startswith("enable"):
        voxwin_torch.enable()
    else:
        return Implementation(
            _bind_step(voxwin_torch.convert(model), tensor, mode), tolerance, decisions
        )
    return Implementation(_bind_step(model, tensor, mode), tolerance, voxwin_torch.call_counts)


def _bind_step(model: torch.nn.Module, x: torch.Tensor, mode: str) -> Callable[[], Any]:
    model.train(mode == "training")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def infer() -> torch.Tensor:
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=mode == "autocast"):
            return model(x)

    def train() -> np.ndarray:
        torch.manual_seed(0)  # For dropout.
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        return measurement.sample_gradients(
            p.grad.numpy() for p in model.parameters() if p.grad is not None
        )

    return train if mode == "training" else infer


def _bind_onnx_runtime(export: Path, x: np.ndarray, threads: int) -> Callable[[], Any]:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(export, options)
    return lambda: session.run(None, {"x": x})[0]


def _bind_openvino(export: Path, x: np.ndarray, threads: int, precision: str) -> Callable[[], Any]:
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    compiled = openvino.Core().compile_model(export, "CPU", settings)
    return lambda: compiled(x)[0]
