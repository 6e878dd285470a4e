"""The calls and the network that the generic tests run."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import voxwin_torch as vt
import voxwin_torch.functional as VF
from torch import nn


class Case(NamedTuple):
    call: Callable
    shapes: list

    def make_inputs(self, dtype=torch.float64, device="cpu", requires_grad=True):
        tensors = [torch.randn(shape, dtype=torch.float64) for shape in self.shapes]
        return [t.to(device, dtype).requires_grad_(requires_grad) for t in tensors]


def pool_then_unpool(x, **options):
    values, indices = VF.max_pool2d(x, 2, 2, return_indices=True, **options)
    return VF.max_unpool2d(values, indices, 2, 2, output_size=x.shape, **options)


SIGNAL, IMAGE, VOLUME = (2, 2, 7), (2, 2, 5, 4), (1, 2, 3, 4, 3)
ASYMMETRIC_PADDING = ((0, 2), (1, 0))

CASES = {
    "conv1d causal": Case(
        lambda x, w: VF.conv1d(x, w, padding="causal", dilation=2), [SIGNAL, (3, 2, 2)]
    ),
    "conv2d grouped": Case(
        lambda x, w, b: VF.conv2d(x, w, b, 2, 1, groups=2), [IMAGE, (4, 1, 3, 2), (4,)]
    ),
    "conv2d same reflect": Case(
        lambda x, w, b: VF.conv2d(x, w, b, 2, "same", padding_mode="reflect"),
        [IMAGE, (1, 2, 3, 3), (1,)],
    ),
    "conv3d": Case(lambda x, w, b: VF.conv3d(x, w, b, 1, 1), [VOLUME, (1, 2, 3, 3, 3), (1,)]),
    "conv_transpose1d symmetric": Case(
        lambda x, w, b: VF.conv_transpose1d(x, w, b, 2, "same", padding_mode="symmetric"),
        [SIGNAL, (2, 3, 3), (3,)],
    ),
    "conv_transpose2d": Case(
        lambda x, w, b: VF.conv_transpose2d(x, w, b, 2, 1, 1, 2), [IMAGE, (2, 1, 2, 2), (2,)]
    ),
    "max_pool3d": Case(lambda x: VF.max_pool3d(x, 2, ceil_mode=True), [VOLUME]),
    "max_pool2d same": Case(lambda x: VF.max_pool2d(x, 3, 2, "same"), [IMAGE]),
    "min_pool1d unbatched": Case(lambda x: VF.min_pool1d(x, 3, 1, dilation=2), [SIGNAL[1:]]),
    "median_pool2d": Case(lambda x: VF.median_pool2d(x, 3, 1, ASYMMETRIC_PADDING), [IMAGE]),
    "avg_pool3d": Case(lambda x: VF.avg_pool3d(x, 2, 1, 1, count_include_pad=False), [VOLUME]),
    "avg_pool2d dilated": Case(
        lambda x: VF.avg_pool2d(x, 2, 2, ASYMMETRIC_PADDING, dilation=2, rounding="round"), [IMAGE]
    ),
    "median_pool1d edge": Case(
        lambda x: VF.median_pool1d(x, 3, 1, 1, border="edge", skip_nan=True), [SIGNAL]
    ),
    "avg_pool2d wrap": Case(
        lambda x: VF.avg_pool2d(x, 3, 2, 1, border="wrap", skip_nan=True), [IMAGE]
    ),
    "lp_pool2d": Case(lambda x: VF.lp_pool2d(x, 2, 2), [IMAGE]),
    "adaptive_max_pool2d": Case(lambda x: VF.adaptive_max_pool2d(x, (3, 2)), [IMAGE]),
    "adaptive_avg_pool1d": Case(lambda x: VF.adaptive_avg_pool1d(x, 3), [SIGNAL]),
    "global_max_pool": Case(VF.global_max_pool, [IMAGE]),
    "global_avg_pool": Case(VF.global_avg_pool, [VOLUME]),
    "max_unpool2d": Case(pool_then_unpool, [IMAGE]),
    "max_unpool2d uneven": Case(lambda x: pool_then_unpool(x, padding=ASYMMETRIC_PADDING), [IMAGE]),
    "max_unpool1d overlapping": Case(
        lambda x: VF.max_unpool1d(*VF.max_pool1d(x, 3, 1, return_indices=True), 3, 1), [SIGNAL]
    ),
    "unfold 2-D": Case(lambda x: VF.unfold(x, 2, stride=2), [IMAGE]),
    "unfold 3-D circular": Case(
        lambda x: VF.unfold(x, (2, 1, 2), 1, "same", 2, padding_mode="circular"), [VOLUME]
    ),
    "fold 2-D": Case(lambda p: VF.fold(p, (3, 4), 2), [(2, 8, 6)]),
    "fold 1-D weighted": Case(
        lambda p: VF.fold(p, (5,), 3, 1, 1, padding_mode="replicate", weights="hann"), [(2, 6, 5)]
    ),
    "images2neibs": Case(lambda x: VF.images2neibs(x, 3, 2, "wrap_centered"), [IMAGE]),
    "neibs2images": Case(lambda p: VF.neibs2images(p, 2, IMAGE, "ignore_borders"), [(16, 4)]),
    "extract_image_patches": Case(
        lambda x: VF.extract_image_patches(x, 2, 2, (2, 1), "same_lower"), [IMAGE]
    ),
    "bias_add": Case(VF.bias_add, [VOLUME, (2,)]),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def run_with_gradients(call, inputs):
    """The output, and the gradients of a fixed projection of it."""
    out = call(*inputs)
    projection = torch.arange(out.numel()).cos().view(out.shape).to(out)
    return out, *torch.autograd.grad(out, inputs, projection)


def to_channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), nn.ReLU(inplace=True))
        self.down = nn.Sequential(
            nn.MaxPool3d(2),
            nn.Conv3d(4, 8, 3, padding=1, padding_mode="replicate"),
            nn.Tanh(),
            nn.AvgPool3d(3, 1, 1),
        )
        self.up = nn.ConvTranspose3d(8, 4, 2, 2)
        self.context = nn.AdaptiveAvgPool3d(1)
        self.head = nn.Conv3d(8, 2, 1)

    def forward(self, x):
        skip = self.stem(x)
        up = self.up(self.down(skip))
        return self.head(torch.cat([skip, up + self.context(up)], 1))


def make_native_and_converted():
    """Two U-Nets with equal weights."""
    native, converted = UNet(), vt.convert(UNet())
    converted.load_state_dict(native.state_dict())
    return native, converted


class Extensions(nn.Module):
    """Layers with no native form, whose padding depends on the input's size."""

    def __init__(self):
        super().__init__()
        self.conv = vt.Conv2d(1, 2, 3, 2, "same", padding_mode="symmetric")
        self.others = nn.ModuleList(
            [
                vt.ConvTranspose2d(1, 2, 3, 2, "same"),
                vt.MedianPool2d(3, 2, "same_lower"),
                vt.AvgPool2d(2, 1, ASYMMETRIC_PADDING, dilation=2),
            ]
        )

    def forward(self, x):
        options = {"padding": "same", "stride": 2, "padding_mode": "circular"}
        blend = VF.fold(VF.unfold(x, 3, **options), x.shape[2:], 3, weights="gaussian", **options)
        outs = [self.conv(x), blend, *[layer(x) for layer in self.others]]
        return torch.cat([out.flatten(1) for out in outs], 1)


def assert_same_training_step(model, other, x, **tolerances):
    steps = []
    for network in (model, other):
        out = network(x)
        steps.append((out, *torch.autograd.grad(out.square().mean(), list(network.parameters()))))
    torch.testing.assert_close(*steps, **tolerances)
