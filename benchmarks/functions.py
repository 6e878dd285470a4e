"""Every public function in its NumPy, PyTorch and TensorFlow form, on random arguments."""

import math
import random
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf
import torch

import voxwin

FLOATS = ("float32", "float32", "float32", "float64", "float16", "bfloat16")
ORDERED = (*FLOATS, "uint8", "int8", "int16", "int32", "int64", "bool")
COPIED = (*ORDERED, "complex64")
SUMMED = (*FLOATS, "int64", "complex64")


def _make_min_pool(rank: int) -> Callable[..., Any]:
    def flip(x: torch.Tensor) -> torch.Tensor:
        return -x if x.is_floating_point() else ~x

    return lambda x, *extra_args: flip(
        getattr(torch.nn.functional, f"max_pool{rank}d")(flip(x), *extra_args)
    )


# The frameworks' native ops, under voxwin's names. A missing function has no baseline.
NATIVE_PYTORCH = types.SimpleNamespace(
    **vars(torch.nn.functional),
    **{f"min_pool{rank}d": _make_min_pool(rank) for rank in (1, 2, 3)},
    global_max_pool=lambda x: x.amax(tuple(range(2, x.ndim))),
    global_avg_pool=lambda x: x.mean(tuple(range(2, x.ndim))),
    bias_add=lambda x, bias: x + bias.reshape(-1, *[1] * (x.ndim - 2)),
)
NATIVE_TENSORFLOW = types.SimpleNamespace(
    **{name: getattr(tf.nn, name) for name in dir(tf.nn) if not name.startswith("_")},
    extract_patches=tf.image.extract_patches,
    extract_volume_patches=tf.extract_volume_patches,
    global_max_pool=lambda x: tf.reduce_max(x, list(range(1, x.ndim - 1))),
    global_avg_pool=lambda x: tf.reduce_mean(x, list(range(1, x.ndim - 1))),
)


class RandomArguments:
    """About ``element_count`` input elements. Sizes are odd, so every library pads alike."""

    def __init__(self, rng: random.Random, element_count: float, channels_last: bool) -> None:
        self.choose, self.rng, self.element_count, self.channels_last = (
            rng.choice,
            rng,
            element_count,
            channels_last,
        )
        self.rank = self.choose([1, 2, 2, 3, 3])
        self.channels = self.choose([1, 3, 8, 20, 32, 48, 64, 100, 256])
        self.window, self.stride = self.choose([(2, 2), (3, 1), (3, 2), (3, 3), (4, 4), (5, 1)])

    @property
    def pad(self) -> int:
        return self.window // 2 * (self.window % 2) * (self.stride < 3)

    @property
    def padding(self) -> str:
        return "SAME" if self.pad else "VALID"

    @property
    def geometry(self) -> tuple[int, int, int]:
        return self.window, self.stride, self.pad

    def generate_shape(self, growth: float = 1) -> tuple[int, ...]:
        """A random input shape, for a function whose output is ``growth`` times its input."""
        batch = self.choose([1, 1, 2] if self.rank == 3 else [1, 2, 4, 8])
        side = (self.element_count / max(growth, 1) / batch / self.channels) ** (1 / self.rank)
        sizes = [max(round(side * self.rng.uniform(0.7, 1.4)), 5) | 1 for _ in range(self.rank)]
        return batch, self.channels, *sizes

    def get_ranked_function(self, functional: Any, name: str) -> Any:
        return getattr(functional, f"{name}{self.rank}d")

    def __str__(self) -> str:
        return f"k{self.window} s{self.stride}"


class Calls(NamedTuple):
    """Shapes are (N, C, *spatial). A framework's call takes voxwin's or the native namespace."""

    label: str
    shapes: list[tuple[int, ...]]
    dtypes: tuple[str, ...]
    numpy: Callable[..., Any]
    pytorch: Callable[..., Any]
    tensorflow: Callable[..., Any]
    # Converts the random NumPy array into the function's inputs.
    prepare: Callable[..., Any] | None = None
    has_one_layout: bool = False


def build_conv_calls(args: RandomArguments, depthwise: bool = False) -> Calls:
    args.window, args.stride = args.choose(
        [(args.window, args.stride), (1, 1), (3, 1), (7, 1 + args.rank // 2)]
    )
    args.window = min(args.window, 5) if args.rank == 3 else args.window
    out_channels = args.channels if depthwise else args.choose([1, 4, 16, 24, 64, 96])
    groups = (
        out_channels
        if depthwise
        else args.choose([1, 1, 1, math.gcd(args.channels, out_channels, 4)])
    )
    dilation = args.choose([1, 1, 1, 2, 3]) if args.stride == 1 and args.pad else 1
    geometry = {
        "stride": args.stride,
        "padding": args.pad * dilation,
        "dilation": dilation,
        "groups": groups,
    }
    work = out_channels / groups * (args.window / args.stride) ** args.rank / 300
    shape = args.generate_shape(max(out_channels / args.channels / args.stride**args.rank, work))

    def call_tensorflow(f: Any, x: Any, w: Any) -> Any:
        if depthwise and args.rank == 2:
            strides, w = [1, args.stride, args.stride, 1], tf.transpose(w, (0, 1, 3, 2))
            return f.depthwise_conv2d(x, w, strides, args.padding, dilations=[dilation] * 2)
        return f.convolution(x, w, args.stride, args.padding, dilations=dilation)

    return Calls(
        f"to {out_channels} {args} d{dilation} g{groups}",
        [shape, (out_channels, args.channels // groups, *[args.window] * args.rank)],
        FLOATS,
        lambda x, w: voxwin.conv(x, w, **geometry, channels_last=args.channels_last),
        lambda f, x, w: args.get_ranked_function(f, "conv")(x, w, **geometry),
        call_tensorflow,
    )


def build_conv_transpose_calls(args: RandomArguments) -> Calls:
    args.window, args.stride = args.choose([(2, 2), (2, 2), (3, 2), (4, 2), (3, 1)])
    out_channels = args.choose([1, 3, 16, 24, 64])
    shape = args.generate_shape(
        max(
            out_channels / args.channels * args.stride**args.rank,
            out_channels * args.window**args.rank / 300,
        )
    )
    sizes = [(size - 1) * args.stride + args.window - 2 * args.pad for size in shape[2:]]
    return Calls(
        f"to {out_channels} {args}",
        [shape, (args.channels, out_channels, *[args.window] * args.rank)],
        FLOATS,
        lambda x, w: voxwin.conv_transpose(
            x, w, None, args.stride, args.pad, channels_last=args.channels_last
        ),
        lambda f, x, w: args.get_ranked_function(f, "conv_transpose")(
            x, w, None, args.stride, args.pad
        ),
        lambda f, x, w: f.conv_transpose(
            x, w, [shape[0], *sizes, out_channels], args.stride, args.padding
        ),
    )


def make_selection_builder(name: str) -> Callable[[RandomArguments], Calls]:
    return lambda args: Calls(
        str(args),
        [
            args.generate_shape(
                (args.window / args.stride) ** args.rank if name == "median_pool" else 1
            )
        ],
        ORDERED,
        lambda x: getattr(voxwin, name)(x, *args.geometry, channels_last=args.channels_last),
        lambda f, x: args.get_ranked_function(f, name)(x, *args.geometry),
        lambda f, x: getattr(f, name)(x, args.window, args.stride, args.padding),
    )


def build_avg_pool_calls(args: RandomArguments) -> Calls:
    return Calls(
        str(args),
        [args.generate_shape()],
        FLOATS,
        lambda x: voxwin.avg_pool(x, *args.geometry, channels_last=args.channels_last),
        lambda f, x: args.get_ranked_function(f, "avg_pool")(
            x, *args.geometry, count_include_pad=False
        ),
        lambda f, x: f.avg_pool(x, args.window, args.stride, args.padding),
    )


def build_lp_pool_calls(args: RandomArguments) -> Calls:
    return Calls(
        str(args),
        [args.generate_shape()],
        FLOATS,
        lambda x: voxwin.lp_pool(x, 2, args.window, args.stride, channels_last=args.channels_last),
        lambda f, x: args.get_ranked_function(f, "lp_pool")(x, 2, args.window, args.stride),
        lambda f, x: f.lp_pool(x, 2, args.window, args.stride, "VALID"),
    )


def make_adaptive_builder(name: str, dtypes: tuple[str, ...]) -> Callable[[RandomArguments], Calls]:
    return lambda args: Calls(
        f"to {args.window + args.stride}",
        [args.generate_shape()],
        dtypes,
        lambda x: getattr(voxwin, name)(
            x, args.window + args.stride, channels_last=args.channels_last
        ),
        lambda f, x: args.get_ranked_function(f, name)(x, args.window + args.stride),
        lambda f, x: getattr(f, name)(x, args.window + args.stride),
    )


def make_global_builder(name: str, dtypes: tuple[str, ...]) -> Callable[[RandomArguments], Calls]:
    def call(f: Any, x: Any) -> Any:
        return getattr(f, name)(x)

    return lambda args: Calls(
        "",
        [args.generate_shape()],
        dtypes,
        lambda x: getattr(voxwin, name)(x, channels_last=args.channels_last),
        call,
        call,
    )


def build_max_unpool_calls(args: RandomArguments) -> Calls:
    def call_tensorflow(f: Any, y: Any, indices: Any) -> Any:
        argmax = indices * args.channels + tf.range(args.channels, dtype=tf.int64)
        return f.max_unpool(y, argmax, args.window, args.window, "VALID")

    shape = args.generate_shape()
    return Calls(
        f"k{args.window}",
        [(*shape[:2], *[size // args.window * args.window for size in shape[2:]])],
        ORDERED,
        lambda y, indices: voxwin.max_unpool(
            y, indices, args.window, channels_last=args.channels_last
        ),
        lambda f, y, indices: args.get_ranked_function(f, "max_unpool")(y, indices, args.window),
        call_tensorflow,
        lambda x: voxwin.max_pool(
            x, args.window, channels_last=args.channels_last, return_indices=True
        ),
    )


def build_unfold_calls(args: RandomArguments) -> Calls:
    args.rank = max(args.rank, 2)
    window, strides = ([1, *[size] * args.rank, 1] for size in (args.window, args.stride))

    def call_tensorflow(f: Any, x: Any) -> Any:
        if args.rank == 3:
            return f.extract_volume_patches(x, window, strides, args.padding)
        return f.extract_patches(x, window, strides, [1] * 4, args.padding)

    return Calls(
        str(args),
        [args.generate_shape((args.window / args.stride) ** args.rank)],
        COPIED,
        lambda x: voxwin.unfold(x, *args.geometry, channels_last=args.channels_last),
        lambda f, x: f.unfold(x, (args.window,) * args.rank, 1, args.pad, args.stride),
        call_tensorflow,
    )


def build_fold_calls(args: RandomArguments) -> Calls:
    shape = args.generate_shape((args.window / args.stride) ** args.rank)
    window, strides, rates = ([1, *[size] * args.rank, 1] for size in (args.window, args.stride, 1))
    return Calls(
        str(args),
        [shape],
        SUMMED,
        lambda patches: voxwin.fold(
            patches, shape[2:], *args.geometry, channels_last=args.channels_last
        ),
        lambda f, patches: f.fold(
            patches.flatten(2), shape[2:], args.window, 1, args.pad, args.stride
        ),
        lambda f, patches: f.fold(patches, shape[2:], window, strides, rates, args.padding),
        lambda x: [voxwin.unfold(x, *args.geometry, channels_last=args.channels_last)],
    )


def _build_uniform_calls(
    args: RandomArguments, shape: tuple[int, ...], name: str, *extra_args: Any
) -> Calls:
    def call(f: Any, x: Any) -> Any:
        return getattr(f, name)(x, *extra_args)

    return Calls(str(args), [shape], COPIED, lambda x: call(voxwin, x), call, call, None, True)


def build_images2neibs_calls(args: RandomArguments) -> Calls:
    args.rank, args.channels_last = 2, False
    shape = args.generate_shape((args.window / args.stride) ** 2)
    return _build_uniform_calls(
        args, shape, "images2neibs", args.window, args.stride, "ignore_borders"
    )


def build_neibs2images_calls(args: RandomArguments) -> Calls:
    args.rank, args.channels_last, args.stride = 2, False, args.window
    shape = args.generate_shape()
    return _build_uniform_calls(
        args, shape, "neibs2images", args.window, shape, "ignore_borders"
    )._replace(
        dtypes=SUMMED,
        prepare=lambda x: [voxwin.images2neibs(x, args.window, None, "ignore_borders")],
    )


def build_extract_image_patches_calls(args: RandomArguments) -> Calls:
    args.rank, args.channels_last = 2, False
    shape = args.generate_shape((args.window / args.stride) ** 2)
    return _build_uniform_calls(
        args, shape, "extract_image_patches", args.window, args.stride, 1, "same_upper"
    )


def build_bias_add_calls(args: RandomArguments) -> Calls:
    def call(f: Any, x: Any, bias: Any) -> Any:
        return f.bias_add(x, bias)

    return Calls(
        "",
        [args.generate_shape(), (args.channels,)],
        FLOATS,
        lambda x, bias: voxwin.bias_add(x, bias, channels_last=args.channels_last),
        call,
        call,
    )


FUNCTIONS: dict[str, Callable[[RandomArguments], Calls]] = {
    "conv": build_conv_calls,
    "depthwise conv": lambda args: build_conv_calls(args, depthwise=True),
    "conv_transpose": build_conv_transpose_calls,
    **{name: make_selection_builder(name) for name in ("max_pool", "min_pool", "median_pool")},
    "avg_pool": build_avg_pool_calls,
    "lp_pool": build_lp_pool_calls,
    "adaptive_max_pool": make_adaptive_builder("adaptive_max_pool", ORDERED),
    "adaptive_avg_pool": make_adaptive_builder("adaptive_avg_pool", FLOATS),
    "global_max_pool": make_global_builder("global_max_pool", ORDERED),
    "global_avg_pool": make_global_builder("global_avg_pool", FLOATS),
    "max_unpool": build_max_unpool_calls,
    "unfold": build_unfold_calls,
    "fold": build_fold_calls,
    "images2neibs": build_images2neibs_calls,
    "neibs2images": build_neibs2images_calls,
    "extract_image_patches": build_extract_image_patches_calls,
    "bias_add": build_bias_add_calls,
}
