"""Convolution's error against PyTorch's, and the error check's cost, on synthetic and real data.

The scan is the MNI152 T1 template (McConnell Brain Imaging Centre, McGill) that nilearn ships.
"""

import functools
from collections.abc import Iterator

import torch
import voxwin_torch
from monai.networks import nets
from nilearn import datasets

from benchmarks.report import Row
from benchmarks.timing import measure_median_ms

CHANNELS, SIDE, STEPS = 32, 48, 30


def _crop_cube(volume) -> torch.Tensor:
    """An off-center cube of a 2 mm volume, about half of it background."""
    cube = volume[:SIDE, 30 : 30 + SIDE, 30 : 30 + SIDE]
    return torch.tensor(cube, dtype=torch.float32)[None, None]


def _capture_trained_layers(scan: torch.Tensor, labels: torch.Tensor) -> list[list[torch.Tensor]]:
    """The input, weight and output gradient of a U-Net's first and last wide layers."""
    model = voxwin_torch.convert(nets.BasicUNet(3, 1, 2))
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    layers = [model.conv_0.conv_1.conv, model.upcat_1.convs.conv_1.conv]
    captured = {}

    def capture_tensors(layer, inputs, output):
        captured[layer] = [inputs[0].detach().clone(), layer.weight.detach().clone()]
        output.register_hook(captured[layer].append)

    for layer in layers:
        layer.register_forward_hook(capture_tensors)
    for _ in range(STEPS):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(scan), labels).backward()
        optimizer.step()
    return [captured[layer] for layer in layers]


def _build_datasets() -> dict[str, list[torch.Tensor]]:
    torch.manual_seed(0)
    scan = _crop_cube(datasets.load_mni152_template().get_fdata()[::2, ::2, ::2])
    labels = _crop_cube(datasets.load_mni152_gm_template().get_fdata()[::2, ::2, ::2] > 0.5)[
        0
    ].long()
    # Spline resampling rings into the background, falling through many orders of magnitude.
    ringing = _crop_cube(datasets.load_mni152_template(2).get_fdata())
    x, dy = torch.randn(2, 1, CHANNELS, SIDE, SIDE, SIDE)
    weight = torch.randn(CHANNELS, CHANNELS, 3, 3, 3)
    features, rings = (torch.conv3d(v, weight[:, :1], padding=1).relu() for v in (scan, ringing))
    first, last = _capture_trained_layers(scan, labels)
    return {
        "normal": [x, weight, dy],
        "after ReLU": [x.relu(), weight, dy * (x.flip(1) > 0)],
        "scan, zero background": [features, weight, dy * (scan > 0)],
        "scan, ringing background": [rings, weight, dy * ringing],
        "training, first layer": first,
        "training, last layer": last,
    }


def _bind_conv_forms(conv3d, x, weight, dy):
    inputs = x.detach().requires_grad_(), weight.detach().requires_grad_()
    y = conv3d(*inputs, padding=1)
    gradient = functools.partial(torch.autograd.grad, y, grad_outputs=dy, retain_graph=True)
    return {
        "forward": lambda: conv3d(x, weight, padding=1),
        "input gradient": lambda: gradient(inputs[0])[0],
        "weight gradient": lambda: gradient(inputs[1])[0],
    }


def run_benchmark() -> Iterator[Row]:
    data, ours = _build_datasets(), voxwin_torch.functional.conv3d
    normal_calls = _bind_conv_forms(ours, *data["normal"])
    for name, tensors in data.items():
        implementations = {
            "voxwin": _bind_conv_forms(ours, *tensors),
            "PyTorch": _bind_conv_forms(torch.conv3d, *tensors),
        }
        exact = _bind_conv_forms(torch.conv3d, *[t.double() for t in tensors])
        for form, expected in ((form, call()) for form, call in exact.items()):
            calls = {key: forms[form] for key, forms in implementations.items()}
            extra = {
                f"{key} error": float((call() - expected).abs().max() / expected.abs().max())
                for key, call in calls.items()
            }
            times = measure_median_ms({**calls, "normal": normal_calls[form]}, seconds=0.15)
            extra["time over normal data"] = times["voxwin"] / times["normal"]
            yield Row(
                "accuracy",
                name,
                form,
                times["voxwin"],
                "PyTorch",
                times["PyTorch"],
                None,
                extra,
                times,
            )
