"""The extensions compared with the NumPy reference, on the kernels and in the lowering."""

import itertools
import math

import numpy as np
import pytest
import reference
import torch
import voxwin_torch.functional as VF
from pytorch.cases import each_case, run_with_gradients, to_channels_last
from torch.testing import assert_close

import voxwin
from voxwin import shapes

MODES = {"zeros": "zeros", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
MODES["symmetric"] = "symmetric"
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
each_rank = pytest.mark.parametrize("rank", [1, 2, 3])


def generate_windows(rng, rank, options):
    """Yield a random input and window for each form of ``padding`` and each of ``options``."""
    for name, option in itertools.product([*shapes.PADDINGS, "numbers", "pairs"], options):
        window, stride, dilation = (rng.integers(1, high, rank).tolist() for high in (5, 4, 3))
        random_padding = {
            "numbers": rng.integers(0, 4, rank),
            "pairs": rng.integers(0, 6, (rank, 2)),
        }
        padding = random_padding[name].tolist() if name in random_padding else name
        sizes = [int(rng.integers(1, 7))] * rank
        while not all(
            a.count
            for a in shapes.resolve_axes(sizes, window, stride, padding, dilation, "floor", True)
        ):
            sizes = [size + int(rng.integers(0, 3)) for size in sizes]
        x = torch.randn(2, 2, *sizes, dtype=torch.float64)
        x = to_channels_last(x) if rng.integers(2) else x
        yield x.requires_grad_(), (window, stride, padding, dilation), option


def assert_matches(out, expected, inputs=(), gradients=None):
    """Compare a result, and its gradients with ``gradients(upstream)``."""
    assert_close(out, torch.as_tensor(np.ascontiguousarray(expected)), equal_nan=True)
    if gradients:
        upstream = torch.randn_like(out)
        grads = torch.autograd.grad(out, inputs, upstream)
        for grad, expected_grad in zip(grads, gradients(upstream.numpy()), strict=True):
            assert_matches(grad, expected_grad)


def to_numpy(tensor):
    return tensor.detach().numpy()


@each_rank
def test_conv_and_conv_transpose_match_reference(rank, route, rng):
    for x, (window, stride, padding, dilation), mode in generate_windows(rng, rank, MODES):
        groups, method = int(rng.integers(1, 3)), str(rng.choice(["auto", "direct"]))
        w = torch.randn(4, 2 // groups, *window, dtype=torch.float64, requires_grad=True)
        b = torch.randn(4, dtype=torch.float64, requires_grad=True)
        options = {"dilation": dilation, "groups": groups, "padding_mode": mode, "method": method}
        reference_args = (
            shapes.resolve_axes(x.shape[2:], window, stride, padding, dilation),
            groups,
            MODES[mode],
        )
        y = getattr(VF, f"conv{rank}d")(x, w, b, stride, padding, **options)
        assert_matches(
            y,
            reference.conv(to_numpy(x), to_numpy(w), to_numpy(b), *reference_args),
            (x, w, b),
            lambda dy, x=x, w=w, reference_args=reference_args: (
                reference.conv_input(dy, to_numpy(w), None, *reference_args),
                reference.conv_weight(to_numpy(x), dy, *reference_args),
                dy.sum((0, *range(2, dy.ndim))),
            ),
        )
        named_same = isinstance(padding, str) and padding.startswith("same")
        output_padding = [0 if named_same else step - 1 for step in stride]
        axes = shapes.conv_transpose_info(
            y.shape,
            w.shape,
            stride,
            padding,
            output_padding=output_padding,
            dilation=dilation,
            groups=groups,
        ).axes
        transposed = getattr(VF, f"conv_transpose{rank}d")(
            y, w, b[:2], stride, padding, output_padding, **options
        )
        assert_matches(
            transposed,
            reference.conv_input(
                to_numpy(y), to_numpy(w), to_numpy(b)[:2], axes, *reference_args[1:]
            ),
        )


@each_rank
@pytest.mark.parametrize("kind", ["max", "min", "median"])
def test_selection_matches_reference_with_ties_nans_and_infinities(rank, kind, route, rng):
    for x, window_args, rounding in generate_windows(rng, rank, shapes.ROUNDINGS):
        choices = [-math.inf, -1, 0, 1, math.inf, math.nan]
        probabilities = rng.dirichlet([0.4] * 5).tolist()
        x.detach().copy_(
            torch.tensor(rng.choice(choices, x.shape, p=[*np.multiply(probabilities, 0.98), 0.02]))
        )
        axes = shapes.resolve_axes(x.shape[2:], *window_args, rounding)
        values, argmax = reference.select(to_numpy(x), axes, kind)
        if route == "lowered" and rounding in ("floor", "ceil") and (argmax < 0).any():
            window_args = (*window_args[:2], [(a.before, a.after) for a in axes], window_args[3])
            axes = shapes.resolve_axes(
                x.shape[2:], *window_args, rounding
            )  # Native indices are wrong here.
            values, argmax = reference.select(to_numpy(x), axes, kind)
        pool = getattr(VF, f"{kind}_pool{rank}d")
        assert_matches(pool(x, *window_args, return_indices=True, rounding=rounding)[1], argmax)
        assert_matches(pool(x.detach(), *window_args, rounding=rounding), values)
        assert_matches(
            pool(x, *window_args, rounding=rounding),
            values,
            [x],
            lambda dy, x=x, argmax=argmax: [reference.scatter(dy, argmax, x.shape[2:])],
        )


@each_rank
def test_avg_pool_matches_reference(rank, route, rng):
    divisor_options = [(False, None), (True, None), (True, 3), (False, -2)]
    for x, window_args, rounding in generate_windows(rng, rank, shapes.ROUNDINGS):
        axes, reference_args = (
            shapes.resolve_axes(x.shape[2:], *window_args, rounding),
            divisor_options[rng.integers(4)],
        )
        options = {"dilation": window_args[3], "rounding": rounding}
        assert_matches(
            getattr(VF, f"avg_pool{rank}d")(x, *window_args[:3], False, *reference_args, **options),
            reference.average(to_numpy(x), axes, *reference_args),
            [x],
            lambda dy, axes=axes, reference_args=reference_args: [
                reference.spread(dy, axes, *reference_args)
            ],
        )


@pytest.mark.parametrize("power", [1.5, 2, math.inf])
def test_lp_pool_supports_padding_and_dilation(power, route):
    x = torch.rand(2, 3, 7, 8, dtype=torch.float64)
    patches = VF.unfold(x, 3, 2, "same", 2).view(2, 3, 9, 4, 4)
    out = VF.lp_pool2d(x, power, 3, 2, padding="same", dilation=2)
    assert_close(out, torch.linalg.vector_norm(patches, power, 2))


def mask_repeated_indices(argmax):
    """The indices, with -1 for each that a later window repeats."""
    flat = argmax.reshape(*argmax.shape[:2], -1)
    repeated = np.triu(flat[..., :, None] == flat[..., None, :], 1).any(-1)
    return np.where(repeated, -1, flat).reshape(argmax.shape)


@each_rank
def test_max_unpool_restores_each_maximum(rank, route, rng):
    for x, (*window_args, dilation), ceil_mode in generate_windows(rng, rank, [False, True]):
        window_args[2] = [(0, 3)] * rank if isinstance(window_args[2], list) else window_args[2]
        axes = shapes.resolve_axes(
            x.shape[2:], *window_args, dilation, "ceil" if ceil_mode else "floor", True
        )
        if not all(axis.count for axis in axes):
            continue
        values, argmax = reference.select(to_numpy(x), axes, "max")
        y = torch.tensor(values, requires_grad=True)
        unpool = getattr(VF, f"max_unpool{rank}d")
        mask = reference.scatter(np.ones(y.shape), argmax, x.shape[2:]) > 0
        assert_matches(
            unpool(y, torch.tensor(argmax), *window_args, x.shape, dilation=dilation),
            np.where(mask, to_numpy(x), 0),
            [y],
            lambda dx, argmax=argmax: [reference.gather(dx, mask_repeated_indices(argmax))],
        )


@each_rank
def test_unfold_and_fold_match_reference(rank, route, rng):
    for x, (window, stride, padding, dilation), mode in generate_windows(rng, rank, MODES):
        axes = shapes.resolve_axes(x.shape[2:], window, stride, padding, dilation)
        window_args, expected = (
            (window, dilation, padding, stride),
            reference.unfold(to_numpy(x), axes, MODES[mode]),
        )
        patches = VF.unfold(x, *window_args, padding_mode=mode)
        assert_matches(patches, expected.reshape(2, 2 * math.prod(window), -1))
        other = torch.randn_like(patches)
        summed = reference.fold(other.numpy().reshape(expected.shape), axes, MODES[mode])
        assert_matches(VF.fold(other, x.shape[2:], *window_args, padding_mode=mode), summed)
        assert_matches(torch.autograd.grad(patches, x, other)[0], summed)


@each_rank
@pytest.mark.parametrize("weights", [None, "gaussian", "hann", "tensor"])
def test_weighted_fold_matches_numpy_api_and_inverts_unfold(rank, weights, route):
    x, window = torch.randn(2, 3, *[7, 5, 6][:rank]), (4, 3, 2)[:rank]
    weights = torch.rand(window) + 0.1 if weights == "tensor" else weights
    patches = VF.unfold(x, window, 1, "same", 2)
    options = {"reduce": "mean", "weights": weights}
    assert_close(VF.fold(patches, x.shape[2:], window, 1, "same", 2, **options), x)
    patches = torch.randn_like(patches)
    expected = voxwin.fold(patches.numpy(), x.shape[2:], window, 2, "same", **options)
    assert_matches(VF.fold(patches, x.shape[2:], window, 1, "same", 2, **options), expected)


def test_mean_fold_zeroes_uncovered_elements_and_promotes_integers(route):
    patches = torch.tensor([[[200, 100], [250, 50]]], dtype=torch.uint8)
    assert VF.fold(patches, (4,), 2, stride=2, reduce="mean").tolist() == [[[200, 250, 100, 50]]]
    assert VF.fold(patches, (3,), 2, reduce="mean").tolist() == [[[200, 175, 50]]]
    assert VF.fold(patches, (5,), 2, stride=3, reduce="mean").tolist() == [[[200, 250, 0, 100, 50]]]


def generate_random_bits(rng, dtype, shape):
    bits = torch.tensor(rng.integers(0, 256, (*shape[:-1], shape[-1] * dtype.itemsize), np.uint8))
    return bits > 127 if dtype == torch.bool else bits.view(dtype)


@pytest.mark.parametrize("dtype", [torch.bool, *INTEGERS, *UNSIGNED], ids=str)
def test_pools_preserve_bool_and_integer_dtypes(dtype, route, rng):
    x = generate_random_bits(rng, dtype, (2, 2, 5, 7))
    for kind, padding in itertools.product(["max", "min", "median"], [1, ((3, 0), (1, 1))]):
        values, argmax = reference.select(
            x.numpy(), shapes.resolve_axes((5, 7), 3, 2, padding), kind
        )
        out, indices = getattr(VF, f"{kind}_pool2d")(x, 3, 2, padding, return_indices=True)
        np.testing.assert_array_equal(out.numpy(), values, strict=True)
        assert_matches(indices, argmax)
    mask = reference.scatter(np.ones(argmax.shape), argmax, (5, 7)) > 0
    unpooled = VF.max_unpool2d(out, indices, 3, 2, padding, (5, 7))
    np.testing.assert_array_equal(unpooled.numpy(), x.numpy() * mask, strict=True)
    values = reference.select(x.numpy(), shapes.make_adaptive_axes((5, 7), (3, 9)), "max")[0]
    np.testing.assert_array_equal(VF.adaptive_max_pool2d(x, (3, 9)).numpy(), values, strict=True)


OTHER_FLOATS = [
    torch.float16,
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.complex64,
    torch.complex128,
]


@pytest.mark.parametrize("dtype", [torch.bool, *INTEGERS, *UNSIGNED, *OTHER_FLOATS], ids=str)
def test_unfold_copies_every_dtype_exactly(dtype, route, rng):
    x = generate_random_bits(rng, dtype, (1, 2, 3, 4, 5))
    if x.is_floating_point() or x.is_complex():
        x = torch.where(x != x, torch.ones((), dtype=dtype), x)
    out = VF.unfold(x, (2, 1, 1), stride=(2, 1, 1), padding=[(0, 1), 0, 0])
    raw_bytes = x.view(torch.uint8).numpy()
    expected = reference.unfold(
        raw_bytes, shapes.resolve_axes(raw_bytes.shape[2:], (2, 1, 1), (2, 1, 1), [(0, 1), 0, 0])
    )
    assert out.dtype == dtype
    assert out.view(torch.uint8).numpy().tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", [torch.bool, *INTEGERS, *UNSIGNED, torch.complex64], ids=str)
def test_fold_preserves_dtype(dtype, route):
    out = VF.fold(torch.ones(1, 2, 3, dtype=dtype), (4,), 2)
    assert out.dtype == dtype
    assert out.tolist() == torch.tensor([[[1, 2, 2, 1]]]).to(dtype).tolist()


@pytest.mark.parametrize("dtype", [torch.int64, torch.complex128], ids=str)
def test_conv_extensions_support_complex_and_integers(dtype):
    x, weight = torch.arange(1, 7).view(1, 1, 6).to(dtype), torch.ones(1, 1, 3, dtype=dtype)
    assert VF.conv1d(x, weight, None, 2, "same", padding_mode="circular").tolist() == [
        [[6, 12, 12]]
    ]
    assert VF.conv_transpose1d(x[..., :2], weight, None, 2, "same").tolist() == [[[1, 1, 3, 2]]]


@pytest.mark.parametrize("mode", shapes.NEIB_MODES)
def test_images2neibs_matches_the_numpy_api(mode, route):
    x = torch.randn(2, 3, 7, 9)
    assert_matches(VF.images2neibs(x, 3, 2, mode), voxwin.images2neibs(x.numpy(), 3, 2, mode))


def test_neibs2images_inverts_images2neibs(route):
    x = torch.randn(2, 3, 4, 7)
    out = VF.neibs2images(
        VF.images2neibs(x, 2, None, "ignore_borders"), 2, x.shape, "ignore_borders"
    )
    assert out[..., :6].equal(x[..., :6]) and not out[..., 6].any()


@pytest.mark.parametrize("auto_pad", shapes.AUTO_PADS)
@pytest.mark.parametrize("sizes", [(2, 3), (9, 2)])
def test_extract_image_patches_matches_the_numpy_api(auto_pad, sizes, route):
    x, args = torch.randn(2, 3, 7, 9), (sizes, (2, 1), (1, 2), auto_pad)
    assert_matches(
        VF.extract_image_patches(x, *args), voxwin.extract_image_patches(x.numpy(), *args)
    )


def test_bias_add_broadcasts_bias():
    x, bias = torch.randn(2, 3, 3), torch.randn(3)
    assert VF.bias_add(x, bias).equal(x + bias[:, None])
    assert VF.bias_add(x, bias, channels_last=True).equal(x + bias)
    assert VF.bias_add(x, x[:, :1]).equal(x + x[:, :1])


def test_global_pools_reduce_spatial_axes(route):
    x = torch.randn(2, 3, 4, 5)
    assert VF.global_max_pool(x).equal(x.amax((2, 3)))
    assert_close(VF.global_avg_pool(x, keepdim=True), x.mean((2, 3), keepdim=True))


@each_case
def test_results_are_independent_of_strides_and_inputs_are_unchanged(case):
    def make_strided(x):
        return torch.stack([x, x], -1)[..., 1]

    def reverse_axes(x):
        order = list(range(x.dim()))[::-1]
        return x.permute(order).contiguous().permute(order)

    def make_negative_view(x):
        return torch.complex(x, -x).conj().imag

    inputs = case.make_inputs()
    before = [x.detach().clone() for x in inputs]
    expected = run_with_gradients(case.call, inputs)
    for make_view in (make_strided, reverse_axes, make_negative_view):
        assert_close(run_with_gradients(case.call, [make_view(x) for x in inputs]), expected)
    broadcast = [x[..., :1].expand_as(x) for x in inputs]
    assert_close(case.call(*broadcast), case.call(*[x.contiguous() for x in broadcast]))
    assert_close(inputs, before, rtol=0, atol=0)


@each_case
def test_lowering_matches_kernels(case, force_lowering):
    inputs = case.make_inputs()
    expected = run_with_gradients(case.call, inputs)
    force_lowering()
    assert_close(run_with_gradients(case.call, inputs), expected)


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        (lambda x: VF.conv2d(x, torch.ones(4, 3, 2, 2), None, 2, "same"), (0, 4, 3, 3)),
        (lambda x: VF.median_pool2d(x, 2), (0, 3, 2, 3)),
        (lambda x: VF.avg_pool2d(x, 2, dilation=2), (0, 3, 2, 2)),
        (lambda x: VF.unfold(x, 2, padding="same"), (0, 12, 30)),
        (lambda x: VF.images2neibs(x, (5, 2)), (0, 10)),
    ],
)
def test_empty_batch_gives_correct_shapes(call, shape, route):
    x = torch.ones(0, 3, 5, 6, requires_grad=True)
    out, grad = run_with_gradients(call, [x])
    assert (out.shape, grad.shape) == (shape, x.shape)


def test_empty_batch_gives_zero_parameter_gradients():
    inputs = [torch.ones(shape, requires_grad=True) for shape in [(0, 2, 5), (3, 2, 2), (3,)]]
    _, _, weight, bias = run_with_gradients(VF.conv1d, inputs)
    assert weight.equal(torch.zeros(3, 2, 2)) and bias.equal(torch.zeros(3))
