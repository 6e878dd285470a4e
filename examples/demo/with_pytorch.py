"""Training and segmentation in PyTorch, with native layers, converted ones and a fused network."""

import copy
from functools import partial
from typing import NamedTuple

import brain
import numpy as np
import torch
import voxwin_torch
from comparison import Comparison, compare_results, time_call
from torch import nn
from tqdm import tqdm
from voxwin_torch import functional

import voxwin

# At 1 mm, three overlapping patches cover each axis of the brain.
WINDOW = (56, 68, 60)
STRIDE = (49, 61, 52)


class Run(NamedTuple):
    comparisons: list[Comparison]
    losses: dict[str, np.ndarray]
    labels: np.ndarray


def build_block(channels: int, width: int) -> nn.Sequential:
    layers = []
    for inputs in channels, width:
        layers += [nn.Conv3d(inputs, width, 3, padding=1), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.encode = build_block(1, width)
        self.coarse = nn.Sequential(
            nn.MaxPool3d(2),
            build_block(width, 2 * width),
            nn.ConvTranspose3d(2 * width, width, 2, 2),
        )
        self.decode = nn.Sequential(
            build_block(2 * width, width), nn.Conv3d(width, len(brain.CLASSES), 1)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        fine = self.encode(x)
        return self.decode(torch.cat([fine, self.coarse(fine)], 1))


def train_model(model: nn.Module, batches: list, name: str | None) -> list[float]:
    optimizer = torch.optim.Adam(model.parameters(), 6e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    losses = []
    for images, labels in tqdm(batches, f"Training, {name}", unit="step", disable=name is None):
        scores = model(torch.from_numpy(images)[:, None])
        loss = nn.functional.cross_entropy(scores, torch.from_numpy(labels))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses


@torch.no_grad()
def segment_by_folding(model: nn.Module, volume: torch.Tensor) -> torch.Tensor:
    """Extract every patch, run ``model`` on each, and blend the scores."""
    geometry = {"kernel_size": WINDOW, "stride": STRIDE, "padding": "same"}
    patches = functional.unfold(volume, **geometry)[0].T.reshape(-1, 1, *WINDOW)
    scores = torch.cat([model(batch) for batch in tqdm(patches.split(2), unit="batch")])
    return functional.fold(scores.flatten(1).T[None], volume.shape[2:], weights="hann", **geometry)


@torch.no_grad()
def segment_by_mapping(model: nn.Module, volume: torch.Tensor) -> torch.Tensor:
    """Like ``segment_by_folding`` in one call, which holds one batch of patches at a time."""
    return voxwin.map_patches(
        model, volume, WINDOW, STRIDE, batch_size=2, weights="hann", progress=True
    )


def run_comparisons(scan: brain.Scan, batches: list) -> Run:
    torch.manual_seed(0)
    native_model = UNet()
    models = {
        "native PyTorch": native_model,
        "voxwin": voxwin_torch.convert(copy.deepcopy(native_model)),
    }
    for model in models.values():  # PyTorch's first step loads modules that later ones share
        train_model(copy.deepcopy(model), batches[:1], None)
    trained = {
        name: time_call(partial(train_model, model, batches, name))
        for name, model in models.items()
    }
    comparisons = [compare_results(f"PyTorch U-Net: train {len(batches)} steps", *trained.values())]

    native_model.load_state_dict(models["voxwin"].state_dict())
    volume = torch.from_numpy(scan.t1)[None, None]
    for method, segment in (
        ("unfold and fold", segment_by_folding),
        ("map_patches", segment_by_mapping),
    ):
        print(f"Segmenting through {method}, with native layers and then converted ones")
        native, ours = (
            time_call(partial(segment, model.eval(), volume)) for model in models.values()
        )
        comparisons.append(
            compare_results(f"PyTorch U-Net: segment through {method}", native, ours)
        )
    print("Segmenting through map_patches with the network fused, compiling included")
    fused = torch.compile(native_model, backend="voxwin", dynamic=False)
    fastest = time_call(partial(segment_by_mapping, fused, volume))
    comparisons.append(
        compare_results("PyTorch U-Net: the same, compiled and fused", native, fastest)
    )
    losses = {name: each.result for name, each in trained.items()}
    return Run(comparisons, losses, ours.result[0].argmax(0))
