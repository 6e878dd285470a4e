"""The operator table: each entry expresses one operation in every framework's API.

All callables take and return channels-first arrays, as the NumPy API does. ``pytorch`` receives a
``functional`` module and ``tensorflow`` a :class:`TensorFlowOps`, native or voxwin's.
"""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pointwise_reference
import reference
import tensorflow as tf

import voxwin
from voxwin import shapes

BATCH = 2
TORCH_MODES = {"wrap": "circular", "edge": "replicate"}


class Operator(NamedTuple):
    inputs: list[tuple[int, ...]]
    reference: Callable  # (*arrays) -> the output
    gradients: Callable  # (dy, *arrays) -> a gradient for each input
    numpy: Callable | None  # The NumPy API has no norms or upsampling.
    pytorch: Callable
    tensorflow: Callable


class Window(NamedTuple):
    sizes: tuple[int, ...]
    window: tuple[int, ...]
    stride: int = 1
    padding: object = 0
    dilation: int = 1
    rounding: str = "floor"

    @property
    def rank(self):
        return len(self.sizes)

    @property
    def axes(self):
        return shapes.resolve_axes(*self)

    @property
    def dst_sizes(self):
        return tuple(axis.count for axis in self.axes)

    def get_nondefaults(self, **names):
        """The options that differ from their defaults, which a native op may not accept."""
        changed = {k: v for k, v in names.items() if getattr(self, k) != self._field_defaults[k]}
        return {name: getattr(self, field) for field, name in changed.items()}


class TensorFlowOps(NamedTuple):
    """Calls a library's op in one data format, on channels-first tensors."""

    library: object
    channels_last: bool = True

    def __call__(self, name, x, *arguments, **options):
        layout = "".join(shapes.join_shape("N", "C", "DHW"[5 - x.shape.rank :], self.channels_last))
        y = getattr(self.library, name)(
            self.to_data_format(x), *arguments, data_format=layout, **options
        )
        order = [0, y.shape.rank - 1, *range(1, y.shape.rank - 1)]
        return tf.transpose(y, order) if self.channels_last else y

    def to_data_format(self, x):
        return tf.transpose(x, [0, *range(2, x.shape.rank), 1]) if self.channels_last else x

    def expand_spatial(self, spatial, other=1):
        return list(shapes.join_shape(other, other, spatial, self.channels_last))

    def convert_padding(self, w):
        if isinstance(w.padding, str) or w.padding == 0:
            return {0: "VALID", "same": "SAME"}.get(w.padding, w.padding)
        return self.expand_spatial([[axis.before, axis.after] for axis in w.axes], [0, 0])

    def reorder_patches(self, patches, major):
        """Swap channel and tap on axis 1 where they differ from PyTorch's order."""
        if not self.channels_last:
            return patches
        split = tf.reshape(patches, [BATCH, major, patches.shape[1] // major, -1])
        return tf.reshape(tf.transpose(split, [0, 2, 1, 3]), patches.shape)


def _extract_native_patches(x, sizes, strides, rates, padding, data_format):
    if data_format == "NHWC":
        return tf.image.extract_patches(x, sizes, strides, rates, padding)
    return tf.extract_volume_patches(x, sizes, strides, padding)


NATIVE_TENSORFLOW = SimpleNamespace(**vars(tf.nn), extract_patches=_extract_native_patches)


def _to_tensorflow_filters(weight):
    return tf.transpose(weight, [*range(2, weight.shape.rank), 1, 0])


def _compute_bias_gradient(dy):
    return dy.sum(axis=(0, *range(2, dy.ndim)))


def _get_border_options(border, name="border", aliases=None):
    return {} if border == "zeros" else {name: (aliases or {}).get(border, border)}


def make_conv(w, channels, out_channels, groups=1, border="zeros"):
    def tensorflow(ops, x, weight, bias):
        options = {"dilations": w.dilation, **_get_border_options(border)}
        y = ops(
            "convolution",
            x,
            _to_tensorflow_filters(weight),
            w.stride,
            ops.convert_padding(w),
            **options,
        )
        return ops("bias_add", y, bias)

    return Operator(
        [
            (BATCH, channels, *w.sizes),
            (out_channels, channels // groups, *w.window),
            (out_channels,),
        ],
        lambda *arrays: reference.conv(*arrays, w.axes, groups, border),
        lambda dy, x, weight, bias: [
            reference.conv_input(dy, weight, None, w.axes, groups, border),
            reference.conv_weight(x, dy, w.axes, groups, border),
            _compute_bias_gradient(dy),
        ],
        lambda *arrays: voxwin.conv(
            *arrays, w.stride, w.padding, dilation=w.dilation, groups=groups, border=border
        ),
        lambda f, *tensors: getattr(f, f"conv{w.rank}d")(
            *tensors,
            w.stride,
            w.padding,
            w.dilation,
            groups,
            **_get_border_options(border, "padding_mode", TORCH_MODES),
        ),
        tensorflow,
    )


def make_conv_transpose(w, channels, out_channels):
    """``w`` is the window of the forward convolution."""
    min_sizes = shapes.infer_unpool_sizes(w.dst_sizes, w.window, w.stride, w.padding, w.dilation)
    output_padding = [size - n for size, n in zip(w.sizes, min_sizes, strict=True)]

    def tensorflow(ops, x, weight, bias):
        shape = shapes.join_shape(BATCH, out_channels, w.sizes, ops.channels_last)
        arguments = _to_tensorflow_filters(weight), shape, w.stride, ops.convert_padding(w)
        return ops("bias_add", ops("conv_transpose", x, *arguments, dilations=w.dilation), bias)

    return Operator(
        [(BATCH, channels, *w.dst_sizes), (channels, out_channels, *w.window), (out_channels,)],
        lambda *arrays: reference.conv_input(*arrays, w.axes),
        lambda dy, x, weight, bias: [
            reference.conv(dy, weight, None, w.axes),
            reference.conv_weight(dy, x, w.axes),
            _compute_bias_gradient(dy),
        ],
        lambda *arrays: voxwin.conv_transpose(
            *arrays, w.stride, w.padding, output_padding=output_padding, dilation=w.dilation
        ),
        lambda f, *tensors: getattr(f, f"conv_transpose{w.rank}d")(
            *tensors, w.stride, w.padding, output_padding, 1, w.dilation
        ),
        tensorflow,
    )


def _make_selection_reference(axes, kind, **masking):
    sizes = [axis.size for axis in axes]
    return (
        lambda x: reference.select(x, axes, kind, **masking)[0],
        lambda dy, x: [reference.scatter(dy, reference.select(x, axes, kind, **masking)[1], sizes)],
    )


def _make_average_reference(axes, count_pad=False, **masking):
    if masking:
        return (
            lambda x: reference.average_valid(x, axes, **masking)[0],
            lambda dy, x: [reference.average_valid(x, axes, **masking)[1](dy)],
        )
    return (
        lambda x: reference.average(x, axes, count_pad),
        lambda dy, x: [reference.spread(dy, axes, count_pad)],
    )


def make_pool(w, channels, kind, count_pad=False, **masking):
    name, geometry = f"{kind}_pool", (w.window, w.stride, w.padding)
    options = {"count_include_pad": count_pad} if kind == "avg" else {}
    rounding = (
        {"ceil_mode": True} if w.rounding == "ceil" else w.get_nondefaults(rounding="rounding")
    )
    tf_options = w.get_nondefaults(dilation="dilations", rounding="rounding") | (
        options if count_pad else {}
    )
    options, tf_options = options | masking, tf_options | masking
    return Operator(
        [(BATCH, channels, *w.sizes)],
        *(
            _make_average_reference(w.axes, count_pad, **masking)
            if kind == "avg"
            else _make_selection_reference(w.axes, kind, **masking)
        ),
        lambda x: getattr(voxwin, name)(
            x, *geometry, dilation=w.dilation, rounding=w.rounding, **options
        ),
        lambda f, x: getattr(f, f"{name}{w.rank}d")(
            x, *geometry, **w.get_nondefaults(dilation="dilation"), **rounding, **options
        ),
        lambda ops, x: ops(name, x, list(w.window), w.stride, ops.convert_padding(w), **tf_options),
    )


def make_adaptive_pool(sizes, counts, channels, kind):
    name, bins = f"adaptive_{kind}_pool", shapes.make_adaptive_axes(sizes, counts)
    return Operator(
        [(BATCH, channels, *sizes)],
        *(
            _make_average_reference(bins)
            if kind == "avg"
            else _make_selection_reference(bins, kind)
        ),
        lambda x: getattr(voxwin, name)(x, counts),
        lambda f, x: getattr(f, f"{name}{len(sizes)}d")(x, counts),
        lambda ops, x: ops(name, x, counts),
    )


def make_l2_pool(w, channels):
    def compute_norm(x):
        return np.sqrt(reference.average(x**2, w.axes, divisor=1))

    return Operator(
        [(BATCH, channels, *w.sizes)],
        compute_norm,
        lambda dy, x: [x * reference.spread(dy / compute_norm(x), w.axes, divisor=1)],
        lambda x: voxwin.lp_pool(x, 2, w.window, w.stride),
        lambda f, x: getattr(f, f"lp_pool{w.rank}d")(x, 2, w.window, w.stride),
        lambda ops, x: ops("lp_pool", x, 2, list(w.window), w.stride, "VALID"),
    )


def make_unpool(w, channels):
    """Windows must tile the input, so that each maximum returns to its original index."""

    def compute_argmax_mask(x):
        indices = reference.select(x, w.axes, "max")[1]
        return reference.scatter(np.ones(indices.shape), indices, w.sizes)

    def pytorch(f, x):
        pooled = getattr(f, f"max_pool{w.rank}d")(x, w.window, return_indices=True)
        return getattr(f, f"max_unpool{w.rank}d")(*pooled, w.window)

    def pool_and_unpool(library, x, **layout):
        geometry = list(w.window), w.stride, "VALID"
        pooled = library.max_pool_with_argmax(x, *geometry, **layout)
        return library.max_unpool(*pooled, *geometry, **layout)

    def tensorflow(ops, x):
        library = SimpleNamespace(run=lambda x, **layout: pool_and_unpool(ops.library, x, **layout))
        return ops._replace(library=library)("run", x)

    return Operator(
        [(BATCH, channels, *w.sizes)],
        lambda x: x * compute_argmax_mask(x),
        lambda dy, x: [dy * compute_argmax_mask(x)],
        lambda x: voxwin.max_unpool(*voxwin.max_pool(x, w.window, return_indices=True), w.window),
        pytorch,
        tensorflow,
    )


def _get_patch_arguments(ops, w):
    per_axis = w.window, [w.stride] * w.rank, [w.dilation] * w.rank
    return *map(ops.expand_spatial, per_axis), ops.convert_padding(w)


def make_unfold(w, channels, border="zeros"):
    taps, geometry = math.prod(w.window), (w.window, w.dilation, w.padding, w.stride)
    shape, mode = (
        (BATCH, channels * taps, *w.dst_sizes),
        _get_border_options(border, "padding_mode", TORCH_MODES),
    )
    return Operator(
        [(BATCH, channels, *w.sizes)],
        lambda x: reference.unfold(x, w.axes, border).reshape(shape),
        lambda dy, x: [
            reference.fold(dy.reshape(BATCH, channels, *w.window, *w.dst_sizes), w.axes, border)
        ],
        lambda x: voxwin.unfold(
            x, w.window, w.stride, w.padding, dilation=w.dilation, border=border
        ),
        lambda f, x: f.unfold(x, *geometry, **mode).reshape(shape),
        lambda ops, x: ops.reorder_patches(
            ops("extract_patches", x, *_get_patch_arguments(ops, w), **_get_border_options(border)),
            taps,
        ),
    )


def make_fold(w, channels, **blend):
    shape, split = (
        (BATCH, channels * math.prod(w.window), *w.dst_sizes),
        (BATCH, channels, *w.window, *w.dst_sizes),
    )
    weights = voxwin.hann_weights(w.window) if "weights" in blend else np.ones(w.window)
    factors = np.broadcast_to(weights[(..., *[None] * w.rank)].astype(np.float64), split)
    total = reference.fold(factors, w.axes) if blend else 1
    return Operator(
        [shape],
        lambda x: reference.fold(x.reshape(split) * factors, w.axes) / total,
        lambda dy, x: [(reference.unfold(dy / total, w.axes) * factors).reshape(shape)],
        lambda x: voxwin.fold(
            x, w.sizes, w.window, w.stride, w.padding, dilation=w.dilation, **blend
        ),
        lambda f, x: f.fold(
            x.flatten(2), w.sizes, w.window, w.dilation, w.padding, w.stride, **blend
        ),
        lambda ops, x: ops(
            "fold",
            ops.reorder_patches(x, channels),
            w.sizes,
            *_get_patch_arguments(ops, w),
            **blend,
        ),
    )


def _make_patch_operator(name, w, channels, border, order, shape, *arguments):
    """An op with the same ``name`` in every API. ``order`` permutes the reference's axes."""
    split = (BATCH, channels, *w.window, *w.dst_sizes)
    permuted_shape = [split[i] for i in order]
    return Operator(
        [(BATCH, channels, *w.sizes)],
        lambda x: reference.unfold(x, w.axes, border).transpose(order).reshape(shape),
        lambda dy, x: [
            reference.fold(dy.reshape(permuted_shape).transpose(np.argsort(order)), w.axes, border)
        ],
        lambda x: getattr(voxwin, name)(x, *arguments),
        lambda f, x: getattr(f, name)(x, *arguments),
        lambda ops, x: getattr(ops.library, name)(x, *arguments),
    )


def make_neibs(mode, padding):
    w, border = Window((9, 17), (3, 5), 2, padding), "wrap" if mode == "wrap_centered" else "zeros"
    return _make_patch_operator(
        "images2neibs", w, 3, border, (0, 1, 4, 5, 2, 3), (-1, 15), w.window, 2, mode
    )


def make_image_patches(w):
    shape, arguments = (BATCH, -1, *w.dst_sizes), (w.window, w.stride, w.dilation, w.padding)
    return _make_patch_operator(
        "extract_image_patches", w, 3, "zeros", (0, 2, 3, 1, 4, 5), shape, *arguments
    )


EPS = 1e-3


def make_running_statistics(channels):
    """A running mean and variance that are exact in float32."""
    return np.arange(channels) / 8 - 1, np.arange(channels) / 4 + 0.5


def make_norm(kind, sizes, channels, groups=None):
    """``kind`` is "instance", "group", "batch", or "inference" (running statistics)."""
    is_inference = kind == "inference"

    def get_statistics(x):
        moments = pointwise_reference.compute_moments(x, groups or channels, kind == "batch")
        return make_running_statistics(channels) if is_inference else moments

    def pytorch(f, x, weight, bias):
        if kind == "group":
            return f.group_norm(x, groups, weight, bias, EPS)
        running = (
            map(x.new_tensor, make_running_statistics(channels)) if is_inference else (None, None)
        )
        function = f.instance_norm if kind == "instance" else f.batch_norm
        return function(x, *running, weight, bias, not is_inference, eps=EPS)

    def tensorflow(ops, x, weight, bias):
        def normalize(x, data_format):
            options = {"epsilon": EPS, "axis": data_format.index("C")}
            if kind in ("group", "instance"):
                return ops.library.group_norm(x, groups or -1, weight, bias, **options)
            moving = [
                tf.constant(statistic, x.dtype)
                for statistic in make_running_statistics(channels)
                if is_inference
            ]
            return ops.library.batch_norm(x, weight, bias, *moving, **options).output

        return ops._replace(library=SimpleNamespace(normalize=normalize))("normalize", x)

    return Operator(
        [(BATCH, channels, *sizes), (channels,), (channels,)],
        lambda x, *affine: pointwise_reference.normalize(
            x, *affine, *get_statistics(x), EPS
        ).astype(float),
        lambda dy, x, weight, bias: [
            gradient.astype(float)
            for gradient in pointwise_reference.compute_norm_gradients(
                dy, x, weight, *get_statistics(x), EPS, is_inference
            )
        ],
        None,
        pytorch,
        tensorflow,
    )


def make_upsample(mode, sizes, channels, factors):
    """Integer ``factors``, with half-pixel centers. ``mode`` is "nearest" or "linear"."""

    def build_matrix(size, factor):
        coordinates = (np.arange(size * factor) + 0.5) / factor - 0.5
        distances = np.abs(coordinates.clip(0, size - 1)[:, None] - np.arange(size))
        return (1 - distances).clip(0) if mode == "linear" else distances < 0.5

    def apply_matrices(x, matrices):
        for axis, matrix in enumerate(matrices, 2):
            x = np.moveaxis(np.tensordot(matrix, x, (1, axis)), 0, axis)
        return x

    matrices = list(map(build_matrix, sizes, factors, strict=True))
    name = ("", "bi", "tri")[len(sizes) - 1] * (mode == "linear") + mode
    return Operator(
        [(BATCH, channels, *sizes)],
        lambda x: apply_matrices(x, matrices),
        lambda dy, x: [apply_matrices(dy, [matrix.T for matrix in matrices])],
        None,
        lambda f, x: f.interpolate(x, scale_factor=factors, mode=name),
        lambda ops, x: ops("upsample", x, factors, mode),
    )


SIGNAL, IMAGE, VOLUME = (70,), (13, 20), (7, 10, 18)
ASYMMETRIC = ((2, 0), (1, 3), (0, 1))
BOTH, PYTORCH, TENSORFLOW, NEITHER = ("pytorch", "tensorflow"), ("pytorch",), ("tensorflow",), ()

# Each entry ends with the frameworks that have an equivalent native op.
OPERATORS = {
    "conv 1-D": (make_conv(Window(SIGNAL, (5,), 2), 3, 17), BOTH),
    "conv 1-D causal": (make_conv(Window(SIGNAL, (3,), 1, "causal", 4), 17, 3), NEITHER),
    "conv 2-D dilated": (make_conv(Window(IMAGE, (3, 2), 1, "same", 2), 4, 5), BOTH),
    "conv 2-D strided same": (make_conv(Window(IMAGE, (4, 3), 2, "same"), 3, 18), TENSORFLOW),
    "conv 2-D depthwise": (make_conv(Window(IMAGE, (5, 5), 1, 2), 18, 18, groups=18), PYTORCH),
    "conv 2-D reflect": (make_conv(Window(IMAGE, (3, 3), 1, 2), 3, 4, border="reflect"), NEITHER),
    "conv 3-D wide": (make_conv(Window((8, 9, 12), (3, 3, 3), 1, "same"), 32, 32), BOTH),
    "conv 3-D pointwise": (make_conv(Window(VOLUME, (1, 1, 1)), 20, 3), BOTH),
    "conv 3-D grouped": (make_conv(Window(VOLUME, (2, 3, 3), 2, 1), 6, 4, groups=2), PYTORCH),
    "conv 3-D wrap": (
        make_conv(Window(VOLUME, (3, 3, 3), 2, ASYMMETRIC), 1, 4, border="wrap"),
        NEITHER,
    ),
    "transposed 1-D": (make_conv_transpose(Window(SIGNAL, (4,), 3), 5, 3), BOTH),
    "transposed 2-D padded": (make_conv_transpose(Window(IMAGE, (3, 3), 2, 1, 2), 17, 3), PYTORCH),
    "transposed 2-D same": (
        make_conv_transpose(Window((12, 20), (3, 5), 2, "same"), 3, 4),
        TENSORFLOW,
    ),
    "transposed 3-D": (make_conv_transpose(Window(VOLUME, (2, 2, 2), 2), 18, 5), BOTH),
    "max 1-D": (make_pool(Window(SIGNAL, (3,), 2), 3, "max"), BOTH),
    "max 2-D same": (make_pool(Window(IMAGE, (3, 4), 2, "same"), 17, "max"), TENSORFLOW),
    "max 3-D": (make_pool(Window(VOLUME, (2, 2, 2), 2), 17, "max"), BOTH),
    "max 3-D dilated ceil": (
        make_pool(Window(VOLUME, (3, 2, 3), 2, 1, 2, "ceil"), 2, "max"),
        PYTORCH,
    ),
    "min 1-D long": (make_pool(Window(SIGNAL, (21,), 1, "same"), 2, "min"), NEITHER),
    "min 3-D round": (
        make_pool(Window(VOLUME, (3, 4, 2), 3, ASYMMETRIC, 1, "round"), 3, "min"),
        NEITHER,
    ),
    "median 2-D": (make_pool(Window(IMAGE, (2, 3), 2, "half"), 3, "median"), NEITHER),
    "median 3-D": (make_pool(Window(VOLUME, (3, 3, 3), 1, "same"), 1, "median"), NEITHER),
    "avg 1-D": (make_pool(Window(SIGNAL, (4,), 3), 3, "avg"), BOTH),
    "avg 2-D counting pads": (
        make_pool(Window(IMAGE, (3, 3), 2, 1, 1, "ceil"), 3, "avg", True),
        PYTORCH,
    ),
    "avg 3-D": (make_pool(Window(VOLUME, (2, 3, 2), 2), 17, "avg"), BOTH),
    "avg 3-D same": (make_pool(Window(VOLUME, (3, 3, 3), 2, "same"), 3, "avg"), TENSORFLOW),
    "avg 3-D dilated": (make_pool(Window(VOLUME, (2, 2, 3), 1, ASYMMETRIC, 2), 2, "avg"), NEITHER),
    "max 2-D wrap": (
        make_pool(Window(IMAGE, (3, 4), 2, 2, 1, "ceil"), 3, "max", border="wrap"),
        NEITHER,
    ),
    "min 1-D skip NaN": (make_pool(Window(SIGNAL, (4,), 1, 1), 3, "min", skip_nan=True), NEITHER),
    "median 3-D edge": (
        make_pool(Window(VOLUME, (3, 3, 3), 1, 1), 2, "median", border="edge"),
        NEITHER,
    ),
    "median 2-D skip NaN": (
        make_pool(Window(IMAGE, (5, 5), 1, 2), 2, "median", skip_nan=True),
        NEITHER,
    ),
    "avg 3-D reflect": (
        make_pool(Window(VOLUME, (2, 3, 3), 2, ASYMMETRIC), 2, "avg", border="reflect"),
        NEITHER,
    ),
    "avg 2-D skip NaN": (make_pool(Window(IMAGE, (3, 3), 1, 1), 3, "avg", skip_nan=True), NEITHER),
    "adaptive max 2-D": (make_adaptive_pool(IMAGE, (5, 7), 17, "max"), PYTORCH),
    "adaptive avg 3-D": (make_adaptive_pool(VOLUME, (3, 12, 1), 3, "avg"), PYTORCH),
    "l2 3-D": (make_l2_pool(Window(VOLUME, (2, 3, 3), 2), 3), PYTORCH),
    "unpool 1-D": (make_unpool(Window(SIGNAL, (5,), 5), 3), PYTORCH),
    "unpool 3-D": (make_unpool(Window((6, 10, 18), (2, 2, 2), 2), 17), PYTORCH),
    "unfold 1-D edge": (make_unfold(Window(SIGNAL, (4,), 3, "full"), 3, "edge"), NEITHER),
    "unfold 2-D": (make_unfold(Window(IMAGE, (3, 2), 2, 0, 2), 3), BOTH),
    "unfold 3-D same": (make_unfold(Window(VOLUME, (2, 3, 3), 2, "same"), 2), TENSORFLOW),
    "unfold 3-D symmetric": (
        make_unfold(Window(VOLUME, (2, 2, 3), 2, ASYMMETRIC), 2, "symmetric"),
        NEITHER,
    ),
    "fold 1-D mean": (make_fold(Window(SIGNAL, (8,), 3, "same"), 3, reduce="mean"), NEITHER),
    "fold 2-D": (make_fold(Window(IMAGE, (3, 2), 2, 1, 2), 3), PYTORCH),
    "fold 3-D weights": (
        make_fold(Window(VOLUME, (4, 4, 4), 3, "same"), 2, weights="hann"),
        NEITHER,
    ),
    "neibs valid": (make_neibs("valid", "valid"), NEITHER),
    "neibs ignore_borders": (make_neibs("ignore_borders", "valid"), NEITHER),
    "neibs half": (make_neibs("half", "half"), NEITHER),
    "neibs full": (make_neibs("full", "full"), NEITHER),
    "neibs wrap_centered": (make_neibs("wrap_centered", "half"), NEITHER),
    "OpenVINO patches": (make_image_patches(Window(IMAGE, (2, 3), 3, "same_lower", 2)), NEITHER),
    "batch norm 1-D": (make_norm("batch", SIGNAL, 3), PYTORCH),
    "batch norm 3-D": (make_norm("batch", VOLUME, 17), PYTORCH),
    "batch norm 2-D in inference": (make_norm("inference", IMAGE, 18), PYTORCH),
    "group norm 2-D": (make_norm("group", IMAGE, 18, groups=3), PYTORCH),
    "instance norm 3-D": (make_norm("instance", VOLUME, 5), PYTORCH),
    "nearest 1-D": (make_upsample("nearest", SIGNAL, 3, (3,)), PYTORCH),
    "nearest 3-D": (make_upsample("nearest", VOLUME, 17, (1, 2, 2)), PYTORCH),
    "linear 2-D": (make_upsample("linear", IMAGE, 17, (2, 4)), PYTORCH),
    "linear 3-D": (make_upsample("linear", VOLUME, 3, (2, 2, 2)), PYTORCH),
}
