"""Generates random networks with branches, shared values and odd sizes, and their references."""

import math

import numpy as np
import reference

from voxwin import graph, ops, shapes
from voxwin.primitives.copies import allocate_dense
from voxwin.shapes import Bins

PAD_MODES = {"zeros": "constant"}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


ACTIVATIONS = {
    "relu": lambda x, _: np.maximum(x, 0),
    "relu6": lambda x, _: np.clip(x, 0, 6),
    "leaky_relu": lambda x, slope: np.where(x > 0, x, x * slope),
    "elu": lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    "silu": lambda x, _: x * sigmoid(x),
    "gelu": lambda x, _: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x, _: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "sigmoid": lambda x, _: sigmoid(x),
    "tanh": lambda x, _: np.tanh(x),
    "hardswish": lambda x, _: x * np.clip(x + 3, 0, 6) / 6,
}


class NetworkBuilder:
    """A network with an array for each of its inputs. Each method adds a layer."""

    def __init__(self, seed=0, dtype=np.float32):
        self.rng, self.dtype = np.random.default_rng(seed), dtype
        self.net, self.arrays = graph.Network(), []

    def choose(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def add_random_input(self, *shape, scale=1.0, min_magnitude=None):
        array = self.rng.standard_normal(shape) * scale
        array = np.array(array if min_magnitude is None else abs(array) + min_magnitude, self.dtype)
        self.arrays.append(self.choose(array, np.array(array, order="F")))
        return self.net.add_input(shape, self.dtype)

    def conv(self, x, channels=None, window=3, stride=1, padding="same", groups=1, bias=True):
        channels, window = channels or x.shape[1], (window,) * (len(x.shape) - 2)
        depth = x.shape[1] // groups
        weight = self.add_random_input(
            channels, depth, *window, scale=(depth * math.prod(window)) ** -0.5
        )
        info = shapes.conv_info(x.shape, weight.shape, stride, padding, groups=groups)
        bias = self.add_random_input(channels) if bias else None
        return self.net.apply("conv", ops.Convolution.from_geometry(info), x, weight, bias)

    def conv_transpose(self, x, channels, window=2):
        weight = self.add_random_input(
            x.shape[1], channels, *[window] * (len(x.shape) - 2), scale=0.3
        )
        params = ops.Convolution.from_geometry(shapes.conv_transpose_info(x.shape, weight.shape, 2))
        return self.net.apply("conv_input", params, x, weight, self.add_random_input(channels))

    def norm(self, x, groups=None, across_batch=False, precomputed=False, affine=True):
        channels, axes = x.shape[1], tuple(Bins(size, 1) for size in x.shape[2:])
        params = ops.Normalization(
            axes, channels, groups or channels, across_batch or precomputed, 1e-2
        )
        operands = [self.add_random_input(channels) if affine else None for _ in range(2)]
        operands += (
            [self.add_random_input(channels), self.add_random_input(channels, min_magnitude=0.5)]
            if precomputed
            else []
        )
        return self.net.apply("norm_given" if precomputed else "norm", params, x, *operands)

    def pool(self, x, kind="max", window=2, stride=2):
        axes = shapes.resolve_axes(x.shape[2:], window, stride, "same", 1, "floor")
        if kind == "avg":
            return self.net.apply("average", ops.Averaging(axes), x)
        return self.net.apply("select", ops.Selection(axes, kind), x)

    def resample(self, x, sizes, mode="nearest"):
        axes = tuple(map(Bins, x.shape[2:], sizes, strict=True))
        return self.net.apply("resample", ops.Resampling(axes, mode), x)

    def relu(self, x):
        return self.net.activate(x, "relu")

    def add(self, a, b):
        return self.net.combine("add", a, b)

    def resample_like(self, x, like):
        """Resample ``x`` to the spatial shape of ``like``."""
        if x.shape[2:] == like.shape[2:]:
            return x
        return self.resample(x, like.shape[2:], self.choose("nearest", "nearest-exact", "linear"))

    def add_random_layer(self, x, other):
        choose, net, (batch, channels, *spatial_shape) = self.choose, self.net, x.shape
        is_small, width = math.prod(spatial_shape) < 150, choose(1, 3, 4, 8, 17, channels)
        divisors = [count for count in range(1, channels + 1) if channels % count == 0]
        match choose(
            *["conv", "norm", "activate"] * 3,
            *["add", "cat"] * 2,
            *["pool", "up", "pad", "arithmetic"],
        ):
            case "conv":
                groups = choose(1, 1, 1, choose(*divisors))
                width = width if groups == 1 else groups
                return self.conv(
                    x, width, choose(1, 2, 3), choose(1, 1, 2), "same", groups, choose(0, 1)
                )
            case "norm":
                kind = choose(
                    {}, {"groups": choose(*divisors)}, {"precomputed": 1}, {"across_batch": True}
                )
                return self.norm(x, **kind, affine=choose(True, True, False))
            case "activate" if choose(0, 0, 0, 1):
                return net.activate(x, "leaky_relu", self.add_random_input(choose(1, channels)))
            case "activate":
                return net.activate(x, choose(*ACTIVATIONS), choose(0.01, 0.7, -0.5))
            case "add":
                other = self.resample_like(other, x)
                other = other if other.shape == x.shape else self.conv(other, channels, 1)
                return self.add(*choose((x, other), (other, x)))
            case "cat" if channels + other.shape[1] < 40:
                parts = [
                    x,
                    self.resample_like(other, x),
                    *[self.conv(x, 2) for _ in range(choose(0, 1))],
                ]
                return net.concatenate(choose(parts, parts[::-1]))
            case "up" if is_small and choose(0, 1):
                return self.conv_transpose(x, width, choose(2, 3))
            case "up" if is_small:
                return self.resample(x, [size * choose(1, 2, 2) for size in spatial_shape])
            case "pad" if is_small:
                widths = [(choose(0, 1), choose(0, 1)) for _ in spatial_shape]
                x = net.pad(x, widths, choose("zeros", *shapes.BORDERS))
                return choose(x, self.conv(x, width, 2 - (1 in x.shape[2:]), 1, choose(0, 1)))
            case "arithmetic":
                ones = (1,) * len(spatial_shape)
                shape = choose(
                    (), (channels, *ones), (batch, channels, *ones), (batch, 1, *spatial_shape)
                )
                op = choose(*graph.ARITHMETIC)
                gate = self.add_random_input(*shape, min_magnitude=0.5)
                if op != "divide" and choose(0, 1):
                    gate = net.activate(self.conv(x, choose(1, channels), 1), "sigmoid")
                return net.combine(
                    op, *choose((x, gate), (x, 1.5), (gate, x)[:: 1 - 2 * (op == "divide")])
                )
        return self.pool(x, choose("max", "max", "min", "avg"), choose(2, 3), choose(1, 2))

    def compute_unfused(self, results):
        """Compute the reference results in float64, one op at a time."""
        computed = {
            v: a.astype(np.float64) for v, a in zip(self.net.inputs, self.arrays, strict=True)
        }
        with np.errstate(all="ignore"):
            for value in self.net.values:
                if value not in computed:
                    operands = [computed.get(operand, operand) for operand in value.operands]
                    computed[value] = compute_reference(value.op, value.params, *operands)
        return [computed[result] for result in results]

    def compute_fused(self, results, schedule=None):
        outputs = [allocate_dense(v.shape, self.choose(False, True), v.dtype) for v in results]
        for out in outputs:
            out.fill(np.nan)
        (schedule or graph.Schedule(self.net, results)).run(self.arrays, outputs)
        return outputs


def compute_reference(op, params, x, *rest):
    match op:
        case "conv" | "conv_input":
            return getattr(reference, op)(x, *rest, params.axes, params.groups, params.border)
        case "norm" | "norm_given":
            return ops.TABLE[op].run(params, [x, *rest])[0]
        case "select" | "average" | "resample":
            return ops.TABLE[op].run(params, [x])[0]
        case "activate":
            slope = rest[0] if np.ndim(rest[0]) == 0 else rest[0].reshape(-1, *[1] * (x.ndim - 2))
            return ACTIVATIONS[params](x, slope)
        case "concatenate":
            return np.concatenate([x, *rest], 1)
        case "pad":
            widths = [(0, 0), (0, 0), *[(axis.before, axis.after) for axis in params[0]]]
            return np.pad(x, widths, PAD_MODES.get(params[1], params[1]))
        case "cast":
            return x
    return getattr(np, op)(x, *rest)


def generate_network(seed):
    """Return a builder and the values to compute."""
    builder = NetworkBuilder(seed, [np.float32, np.float32, np.float64][seed % 3])
    spatial_shape = builder.rng.integers(
        3, builder.choose(8, 12), builder.choose(1, 2, 2, 3)
    ).tolist()
    values = [
        builder.add_random_input(builder.choose(1, 2), builder.choose(1, 3, 8, 16), *spatial_shape)
    ]
    for _ in range(builder.rng.integers(2, 16)):
        values.append(
            builder.add_random_layer(
                builder.choose(*[values[-1]] * 4, builder.choose(*values)), builder.choose(*values)
            )
        )
    return builder, [
        values[-1],
        *[builder.choose(*values) for _ in range(builder.choose(0, 0, 1, 2))],
    ]
