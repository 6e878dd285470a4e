"""The operator cases: a fixed table, and random cases of the same kinds."""

import math
import random
from collections.abc import Iterator
from typing import NamedTuple

# Each kind's target speedup over the fastest baseline: forward, and a training step.
TARGETS = {
    "3x3x3": (3.5, 3),
    "3x3": (2, 2),
    "deep, few positions": (1.3, 1.3),
    "few channels": (1.5, 2),
    "depthwise": (1, 4),
    "other dense": (1, 1),
    "transposed": (1.5, 1.5),
    "float64": (3, 3),
    "strided pool": (1.2, 2),
    "stride-1 pool": (3, 10),
    "patches": (2, 2),
}


class Case(NamedTuple):
    """``shape`` is (N, C, *spatial). Odd windows are padded by half."""

    kind: str
    op: str
    shape: tuple[int, ...]
    window: int
    stride: int = 1
    out_channels: int = 0
    groups: int = 1

    @property
    def rank(self) -> int:
        return len(self.shape) - 2

    @property
    def pad(self) -> int:
        return self.window // 2 * (self.window % 2)

    @property
    def dtype(self) -> str:
        return "float64" if self.kind == "float64" else "float32"

    @property
    def weight_shape(self) -> tuple[int, ...]:
        channels = (self.out_channels, self.shape[1] // self.groups)
        return channels[:: -1 if self.op == "conv_transpose" else 1] + (self.window,) * self.rank

    def __str__(self) -> str:
        to = f" to {self.out_channels}" if self.out_channels else ""
        groups = f" g{self.groups}" if self.groups > 1 else ""
        return (
            f"{self.op} {'x'.join(map(str, self.shape))}{to} k{self.window} s{self.stride}{groups}"
        )


FIXED = [
    Case("3x3x3", "conv", (1, 32, 64, 64, 64), 3, 1, 32),
    Case("3x3x3", "conv", (2, 64, 32, 32, 32), 3, 1, 64),
    Case("3x3x3", "conv", (1, 128, 16, 16, 16), 3, 1, 128),
    Case("3x3", "conv", (8, 64, 56, 56), 3, 1, 64),
    Case("3x3", "conv", (1, 128, 128, 128), 3, 1, 128),
    Case("deep, few positions", "conv", (1, 256, 8, 8, 8), 3, 1, 256),
    Case("deep, few positions", "conv", (8, 256, 14, 14), 3, 1, 256),
    Case("few channels", "conv", (1, 1, 96, 96, 96), 3, 1, 16),
    Case("few channels", "conv", (1, 16, 64, 64, 64), 3, 1, 16),
    Case("few channels", "conv", (1, 1, 96, 96, 96), 5, 1, 1),
    Case("depthwise", "conv", (1, 32, 48, 48, 48), 3, 1, 32, 32),
    Case("depthwise", "conv", (8, 96, 56, 56), 7, 1, 96, 96),
    Case("other dense", "conv", (1, 32, 48, 48, 48), 3, 2, 64),
    Case("other dense", "conv", (8, 3, 224, 224), 7, 2, 64),
    Case("other dense", "conv", (8, 256, 56, 56), 1, 1, 64),
    Case("other dense", "conv", (4, 64, 8000), 5, 1, 64),
    Case("transposed", "conv_transpose", (1, 64, 32, 32, 32), 2, 2, 32),
    Case("float64", "conv", (1, 16, 32, 32, 32), 3, 1, 16),
    Case("strided pool", "max_pool", (2, 32, 64, 64, 64), 2, 2),
    Case("strided pool", "max_pool", (2, 64, 16, 56, 56), 3, 2),
    Case("strided pool", "avg_pool", (2, 32, 64, 64, 64), 2, 2),
    Case("strided pool", "avg_pool", (2, 64, 16, 56, 56), 3, 2),
    Case("stride-1 pool", "max_pool", (1, 1, 128, 128, 128), 3),
    Case("stride-1 pool", "max_pool", (1, 4, 64, 64, 64), 7),
    Case("stride-1 pool", "avg_pool", (1, 1, 128, 128, 128), 3),
    Case("stride-1 pool", "avg_pool", (1, 4, 64, 64, 64), 7),
    Case("patches", "unfold", (8, 64, 56, 56), 3),
    Case("patches", "unfold", (32, 3, 224, 224), 16, 16),
    Case("patches", "unfold", (1, 8, 48, 48, 48), 3),
]


def generate_cases(seed: int, count: int) -> Iterator[Case]:
    """Random cases of each kind in turn, with odd sizes and channel counts that fill no vector."""
    rng = random.Random(seed)
    for i in range(count):
        yield _generate_case(rng, list(TARGETS)[i % len(TARGETS)])


def _generate_case(rng: random.Random, kind: str) -> Case:
    choose = rng.choice

    def generate_shape(channels: int, rank: int, min_size: int, elements: float) -> tuple[int, ...]:
        batch = choose([1, 1, 2] if rank == 3 else [1, 2, 4, 8])
        side = (elements * 8 ** -rng.random() / batch / channels) ** (1 / rank)
        sizes = [max(round(side * rng.uniform(0.7, 1.4)), min_size) for _ in range(rank)]
        return batch, channels, *sizes

    wide, rank = [32, 40, 48, 64, 72, 96, 128], choose([1, 2, 2, 3, 3])
    if kind == "3x3x3":
        return Case(kind, "conv", generate_shape(choose(wide), 3, 16, 6e6), 3, 1, choose(wide))
    if kind == "3x3":
        return Case(
            kind,
            "conv",
            generate_shape(choose(wide[3:]), 2, 24, 4e6),
            3,
            1,
            choose([*wide[3:], 192]),
        )
    if kind == "deep, few positions":
        channels = choose([192, 256, 320, 512])
        return Case(kind, "conv", generate_shape(channels, choose([2, 3]), 4, 4e5), 3, 1, channels)
    if kind == "few channels":
        channels, out_channels = choose([1, 2, 3, 4, 8, 16]), choose([1, 4, 8, 16, 24])
        input_shape = generate_shape(
            channels, choose([2, 3]), 16, 8e6 * channels / max(channels, out_channels, 8)
        )
        return Case(kind, "conv", input_shape, choose([3, 3, 5]), 1, out_channels)
    if kind == "depthwise":
        channels = choose([24, *wide, 144])
        input_shape = generate_shape(channels, choose([2, 3]), 7, 4e6)
        return Case(
            kind, "conv", input_shape, choose([3, 3, 5, 7]), choose([1, 1, 2]), channels, channels
        )
    if kind == "other dense":
        window, stride = choose(
            [(1, 1), (1, 2), (3, 2), (2, 2), (5, 2), (3 if rank == 1 else 4, 1 if rank == 1 else 4)]
        )
        input_shape = generate_shape(choose([24, *wide]), rank, 7, 3e6)
        return Case(
            kind, "conv", input_shape, window, stride, choose([24, *wide]), choose([1, 1, 1, 2])
        )
    if kind == "transposed":
        return Case(
            kind,
            "conv_transpose",
            generate_shape(choose(wide), choose([2, 3]), 4, 1e6),
            2,
            2,
            choose([16, 24, *wide[:4]]),
        )
    if kind == "float64":
        return Case(
            kind, "conv", generate_shape(choose([8, 16, 24]), 3, 16, 5e5), 3, 1, choose([8, 16, 24])
        )
    op = choose(["max_pool", "avg_pool"])
    if kind == "strided pool":
        return Case(
            kind,
            op,
            generate_shape(choose([3, 24, *wide]), choose([2, 3, 3]), 8, 2e7),
            choose([2, 3]),
            2,
        )
    if kind == "stride-1 pool":
        return Case(kind, op, generate_shape(choose([1, 2, 3, 4]), 3, 16, 3e6), choose([3, 5, 7]))
    rank, (window, stride) = (
        choose([2, 3]),
        choose([(3, 1), (3, 2), (5, 1), (4, 4), (8, 8), (8, 4)]),
    )
    elements = 2e7 / math.pow(window / stride, rank)
    return Case(
        kind, "unfold", generate_shape(choose([1, 3, 8, 24]), rank, 16, elements), window, stride
    )
