"""The PyTorch networks, each with its input's shape."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from dynamic_network_architectures.architectures import unet
from monai.networks import nets
from torch import nn


class Network(NamedTuple):
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]


def build_nnunet(
    kind: type = unet.PlainConvUNet, blocks: Any = 2, decoder: int = 2, flat: int = 0
) -> Any:
    """nnU-Net's architecture. The first ``flat`` stages are in-plane, as for thick slices."""
    return kind(
        1,
        5,
        [32, 64, 128, 256, 320],
        nn.Conv3d,
        [(1, 3, 3)] * flat + [(3, 3, 3)] * (5 - flat),
        [(1, 1, 1)] + [(1, 2, 2)] * flat + [(2, 2, 2)] * (4 - flat),
        blocks,
        8,
        decoder,
        conv_bias=True,
        norm_op=nn.InstanceNorm3d,
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
    )


class CausalConv3d(nn.Conv3d):
    """Reads no later frame. A subclass with its own padding, as video models have."""

    def __init__(self, channels: int, out_channels: int) -> None:
        super().__init__(channels, out_channels, 3)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(nn.functional.pad(x, (1, 1, 1, 1, 2, 0)))


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def build_video_decoder() -> nn.Module:
    def build_unit(channels: int, out_channels: int) -> list[nn.Module]:
        return [nn.GroupNorm(32, channels), nn.SiLU(), CausalConv3d(channels, out_channels)]

    layers: list[nn.Module] = [CausalConv3d(16, 256)]
    for width, scale in ((256, (2, 2, 2)), (128, (1, 2, 2))):
        layers.append(Residual(*build_unit(width, width), *build_unit(width, width)))
        layers += [nn.Upsample(scale_factor=scale), CausalConv3d(width, width // 2)]
    return nn.Sequential(*layers, *build_unit(64, 3))


def build_resnet18(rank: int, channels: int, **options: Any) -> nn.Module:
    return nets.resnet18(spatial_dims=rank, n_input_channels=channels, num_classes=2, **options)


VOLUME, IMAGES = (1, 1, 64, 64, 64), (8, 3, 224, 224)

# The targets are geometric means over these.
TUNED = {
    "nnU-Net": Network(build_nnunet, (1, 1, 96, 96, 96)),
    "nnU-Net ResEnc": Network(
        lambda: build_nnunet(unet.ResidualEncoderUNet, [1, 3, 4, 6, 6], 1), VOLUME
    ),
    "SegResNet": Network(lambda: nets.SegResNet(3, init_filters=32, in_channels=1), VOLUME),
    "BasicUNet": Network(lambda: nets.BasicUNet(3, 1, 2), VOLUME),
    "ResNet-18 3-D": Network(lambda: build_resnet18(3, 1), VOLUME),
}
OTHERS = {
    "Anisotropic nnU-Net": Network(lambda: build_nnunet(flat=2), (1, 1, 12, 128, 112)),
    "Attention U-Net": Network(
        lambda: nets.AttentionUnet(3, 1, 2, (24, 48, 96), (2, 2)), (1, 1, 56, 48, 72)
    ),
    "DenseNet-121 3-D": Network(lambda: nets.DenseNet121(3, 1, 2), VOLUME),
    "Video decoder": Network(build_video_decoder, (1, 16, 3, 16, 20)),
    "ResNet-18 2-D": Network(lambda: build_resnet18(2, 3, conv1_t_stride=2), IMAGES),
    "EfficientNet-B0": Network(
        lambda: nets.EfficientNetBN("efficientnet-b0", pretrained=False, num_classes=2), IMAGES
    ),
    "U-Net 2-D": Network(lambda: nets.BasicUNet(2, 3, 2), (1, 3, 384, 512)),
    "ResNet-18 1-D": Network(lambda: build_resnet18(1, 12, conv1_t_stride=2), (8, 12, 5000)),
}
NETWORKS = TUNED | OTHERS
