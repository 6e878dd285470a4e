"""Random ``torch.nn.functional`` calls, some invalid, and their observable outcomes."""

import random

import torch
import torch.nn.functional as F
from torch.testing import assert_close

DTYPES = [torch.float32] * 3 + [torch.float64, torch.bfloat16, torch.float16]


def generate_tensor(rng, shape, dtype):
    """A random tensor, with distinct values if ``dtype`` allows, in a random common layout."""
    x = torch.randn(shape).to(dtype)
    layout = rng.choice(["first", "first", "last", "last", "sliced", "sliced last", "reversed"])
    if "sliced" in layout:
        x = torch.cat([x, x], 1 % x.dim())
    if "last" in layout and x.dim() > 2:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "reversed":
        order = list(range(x.dim()))[::-1]
        x = x.permute(order).contiguous().permute(order)
    return x[tuple(map(slice, shape))]


def generate_ints(rng, rank, low, high):
    return [rng.randint(low, high) for _ in range(rank)]


def generate_input(rng, rank, channels=None, allow_unbatched=True):
    batch = [] if allow_unbatched and rng.random() < 0.15 else [rng.choice([1, 2, 2, 3])]
    shape = [*batch, channels or rng.choice([1, 3, 4, 18]), *generate_ints(rng, rank, 1, 9)]
    return generate_tensor(rng, shape, rng.choice(DTYPES))


def generate_conv(rng):
    rank, groups, transposed = rng.randint(1, 3), rng.choice([1, 1, 2]), rng.random() < 0.4
    in_channels, out_channels = rng.choice([1, 3, 9]), rng.choice([1, 2, 17])
    x = generate_input(rng, rank, in_channels * groups)
    x = x.float() if x.itemsize == 2 else x  # oneDNN crashes on some 16-bit windows.
    channel_shape = (
        (in_channels * groups, out_channels) if transposed else (out_channels * groups, in_channels)
    )
    weight = generate_tensor(rng, [*channel_shape, *generate_ints(rng, rank, 1, 3)], x.dtype)
    bias = rng.choice(
        [None, torch.randn(out_channels * groups + (rng.random() < 0.05)).to(x.dtype)]
    )
    options = {
        "stride": generate_ints(rng, rank, 1, 2),
        "padding": generate_ints(rng, rank, 0, 2),
        "groups": groups,
    }
    options["dilation"] = rng.choice([1, 1, 2])
    if transposed:
        options["output_padding"] = rng.choice([0, 0, 0, 1])
    name = f"conv{'_transpose' * transposed}{rank}d"
    return lambda f, *tensors: getattr(f, name)(*tensors, **options), [x, weight, bias]


def generate_pool(rng):
    rank, kind = rng.randint(1, 3), rng.choice(["max", "avg"])
    options = {"return_indices": rng.random() < 0.5} if kind == "max" else {}
    if rng.random() < 0.3:
        kind, options["output_size"] = f"adaptive_{kind}", generate_ints(rng, rank, 1, 5)
    else:
        options |= {"kernel_size": generate_ints(rng, rank, 1, 4), "padding": rng.choice([0, 0, 1])}
        options |= {"stride": rng.choice([None, 1, 2, 3]), "ceil_mode": rng.random() < 0.4}
    if kind == "max":
        options["dilation"] = rng.choice([1, 1, 2])
    if kind == "avg":
        options["count_include_pad"] = rng.random() < 0.5
        options |= {"divisor_override": rng.choice([None, None, 3, 0])} if rank > 1 else {}
    return lambda f, x: getattr(f, f"{kind}_pool{rank}d")(x, **options), [generate_input(rng, rank)]


def generate_unpool(rng):
    rank = rng.randint(1, 3)
    y = generate_input(rng, rank)
    x = torch.randn(*y.shape[:-rank], *[2 * n for n in y.shape[-rank:]])
    indices = getattr(F, f"max_pool{rank}d")(x, 2, return_indices=True)[1]
    if rng.random() < 0.2:
        indices.view(-1)[0] = rng.choice([-1, -2, 10**6])
    return lambda f, y: getattr(f, f"max_unpool{rank}d")(y, indices, 2), [y]


def generate_norm(rng):
    kind, channels = rng.choice(["batch", "instance", "group"]), rng.choice([1, 4, 6, 18])
    x = generate_input(rng, rng.choice([0, 1, 2, 2, 3, 3, 4]), channels, allow_unbatched=False)
    dtype = rng.choice([x.dtype, x.dtype, torch.float32])
    weight, bias = [rng.choice([None, *[torch.randn(channels).to(dtype)] * 3]) for _ in range(2)]
    if kind == "group":
        groups = rng.choice([1, 2, channels])
        bias = None if weight is None else bias  # PyTorch cannot differentiate only a bias.
        return lambda f, x, *vectors: f.group_norm(x, groups, *vectors, 0.1), [x, weight, bias]
    running = rng.choice([[], *[torch.rand(2, channels).to(dtype)] * 3])
    training = rng.random() < 0.6

    def call(f, x, *vectors):
        statistics = [statistic.clone() for statistic in running]
        function = getattr(f, f"{kind}_norm")
        return function(x, *(statistics or [None] * 2), *vectors, training, 0.3, 0.1), *statistics

    return call, [x, weight, bias]


def generate_upsample(rng):
    rank = rng.randint(1, 3)
    mode = rng.choice(["nearest", "nearest-exact", ["", "bi", "tri"][rank - 1] + "linear"])
    options = {"mode": mode, "align_corners": rng.random() < 0.5 if "linear" in mode else None}
    if rng.random() < 0.5:
        options["size"] = rng.choice([generate_ints(rng, rank, 1, 14), 7])
    else:
        options["scale_factor"] = rng.choice([2, 0.6, [rng.choice([1, 1.5, 2.1])] * rank])
        options["recompute_scale_factor"] = rng.choice([None, None, True])
    return lambda f, x: f.interpolate(x, **options), [
        generate_input(rng, rank, allow_unbatched=False)
    ]


CALL_GENERATORS = [generate_conv, generate_pool, generate_unpool, generate_norm, generate_upsample]


def generate_call(generator, seed):
    """A call that takes a ``functional`` module and tensors, the tensors, and ``needs_grad``."""
    torch.manual_seed(seed)
    rng = random.Random(seed)
    call, tensors = generator(rng)
    needs_grad = [tensor is not None and rng.random() < 0.8 for tensor in tensors]
    if generator is generate_norm and not tensors[0].is_contiguous():
        needs_grad[0] = any(needs_grad)  # Otherwise the native channels-last group norm crashes.
    return call, tensors, needs_grad


def capture_outcome(call, tensors, needs_grad, functional=F):
    """The results and then the gradients, or the error."""
    pairs = zip(tensors, needs_grad, strict=True)
    tensors = [t if t is None else t.detach().requires_grad_(w) for t, w in pairs]
    try:
        out = call(functional, *tensors)
        results = list(out) if isinstance(out, tuple) else [out]
        if not any(needs_grad):
            return results, []
        dy = results[0].detach().clone()
        dy.copy_(torch.arange(dy.numel()).mul(0.7).cos().view(dy.shape))
        leaves = [t for t in tensors if t is not None and t.requires_grad]
        return results, torch.autograd.grad(results[0], leaves, dy)
    except (RuntimeError, ValueError, IndexError) as error:
        return error


def get_significant_strides(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def assert_same_outcome(actual, expected, gradient_layouts=True):
    if isinstance(expected, Exception) or isinstance(actual, Exception):
        assert repr(actual) == repr(expected)
        return
    # Native ops round 16-bit floats after each step, and voxwin rounds once.
    tolerance = {2: 6e-2, 4: 2e-5, 8: 1e-11}[expected[0][0].itemsize]
    for part, has_layout in enumerate((True, gradient_layouts)):
        for i, (a, b) in enumerate(zip(actual[part], expected[part], strict=True)):
            scale = max(b.detach().nan_to_num(0, 0, 0).abs().max().item(), 1) if b.numel() else 1
            atol = tolerance * scale if b.is_floating_point() else 0
            assert_close(a, b, rtol=0, atol=atol, equal_nan=True)
            assert get_significant_strides(a) == get_significant_strides(b) or not has_layout, (
                f"layout of {part, i}"
            )
