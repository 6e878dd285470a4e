"""Random models with branches, shared tensors, in-place writes and ops that do not fuse."""

import random

import torch
import torch.nn.functional as F
from torch import nn


def add_in_place(x, other):
    x += other
    return x


def overwrite_channel(x, other):
    x[:, 0] = other[:, -1]
    return x


UNARY_OPS = [
    lambda x, _: x.relu_(),
    lambda x, _: F.leaky_relu(x, 0.2, True),
    lambda x, _: torch.tanh(x),
    lambda x, _: x * torch.sigmoid(x),
    lambda x, _: 0.5 * x - 1,
    lambda x, _: x.mul_(0.5),
    lambda x, _: x.clone(),
    lambda x, _: x.contiguous(),
    lambda x, _: F.dropout(x, 0.5, False),
    lambda x, _: x * x.mean(tuple(range(2, x.dim())), keepdim=True).sigmoid(),
    lambda x, _: F.pad(x, (1, 0)),
    lambda x, _: F.pad(x, (1, 1) * (x.dim() - 2), "replicate"),
    lambda x, _: x.softmax(1),
    lambda x, _: x.flip(-1),
    lambda x, _: x[:, :],
]
SAME_SPATIAL_SIZE_OPS = [
    lambda x, other: torch.cat([x, other], 1),
    lambda x, other: torch.cat((other, x, other), dim=1),
    lambda x, other: x * other[:, :1].sigmoid(),
    overwrite_channel,
]
SAME_SHAPE_OPS = [
    lambda x, other: x + other,
    lambda x, other: torch.add(other, x, alpha=2),
    lambda x, other: x - other,
    add_in_place,
]


class RandomModel(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        rng = random.Random(seed)
        rank = rng.choice([1, 2, 2, 3])
        self.shape = rng.choice([1, 2]), rng.choice([1, 4]), *rng.choices(range(5, 10), k=rank)
        self.layers, self.program = nn.ModuleList(), []
        values = [torch.randn(self.shape)]
        for _ in range(rng.randint(4, 14)):
            first = rng.choice([len(values) - 1] * 4 + [rng.randrange(len(values))])
            x, second = values[first], rng.randrange(len(values))
            choices = UNARY_OPS + SAME_SPATIAL_SIZE_OPS * 4 * (
                x.shape[2:] == values[second].shape[2:]
            )
            choices = choices + SAME_SHAPE_OPS * 8 * (x.shape == values[second].shape)
            if rng.random() < 0.55:
                self.layers.append(generate_layer(rng, x).eval())
                choices = [len(self.layers) - 1]
            step = rng.choice(choices), first, second
            self.program.append(step)
            with torch.no_grad():
                values.append(self.run_step(values, *step))
        self.output_indices = [-1, *rng.choices(range(len(values)), k=rng.choice([0, 1, 2]))]
        for name, tensor in self.state_dict().items():
            if tensor.dim() == 1:
                tensor.uniform_(0.5, 2) if "var" in name else tensor.normal_()

    def run_step(self, values, op, first, second):
        if isinstance(op, int):
            return self.layers[op](values[first])
        return op(values[first], values[second])

    def forward(self, x):
        values = [x]
        for step in self.program:
            values.append(self.run_step(values, *step))
        return [values[i] for i in self.output_indices]


def generate_layer(rng, x):
    def make_layer(name, *args, **kwargs):
        return getattr(nn, f"{name}{x.dim() - 2}d")(*args, **kwargs)

    choose, channels, out_channels = (
        rng.choice,
        x.shape[1],
        rng.choice([1, 4, 6, x.shape[1], x.shape[1]]),
    )
    mode = choose(["zeros", "zeros", "replicate", "circular"])
    choices = [
        *[
            lambda: make_layer(
                "Conv", channels, out_channels, 3, choose([1, 1, 2]), 1, padding_mode=mode
            )
        ]
        * 4,
        lambda: make_layer(
            "Conv", channels, channels, 3, padding="same", groups=channels, bias=False
        ),
        lambda: make_layer("BatchNorm", channels),
        lambda: make_layer("MaxPool", 3, choose([1, 2]), 1, ceil_mode=choose([True, False])),
        lambda: make_layer("AdaptiveAvgPool", choose([3, 4])),
        lambda: nn.PReLU(choose([1, channels])),
        lambda: choose([nn.ReLU6(), nn.ELU(0.5, True), nn.SiLU(), nn.GELU(), nn.Hardswish()]),
    ]
    if min(x.shape[2:]) > 2:
        choices += [
            *[lambda: make_layer("InstanceNorm", channels, 1e-2, affine=choose([True, False]))] * 2,
            lambda: nn.GroupNorm(choose([1, channels]), channels, 1e-2),
            lambda: make_layer("AvgPool", 2),
        ]
    if max(x.shape[2:]) < 8:
        linear = ["linear", "bilinear", "trilinear"][x.dim() - 3]
        choices += [
            lambda: make_layer("ConvTranspose", channels, out_channels, choose([2, 3]), 2),
            lambda: nn.Upsample(scale_factor=choose([2, 1.5]), mode=choose(["nearest", linear])),
        ]
    return choose(choices)()
