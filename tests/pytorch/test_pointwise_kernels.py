"""The norm and resampling ops on NumPy arrays, compared with PyTorch's CPU kernels."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from voxwin.ops import TABLE, Normalization, Resampling
from voxwin.shapes import Bins

LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}
CASE_COUNT = 300


def uses_vectorized_kernel(x, counts):
    is_last = x.shape[1] > 3 and x.movedim(1, -1).is_contiguous()
    return {1: False, 2: is_last or sum(counts) <= 128, 3: is_last}[len(counts)]


def generate_resampling(rng, mode, dtype):
    """A tensor, the native call and params. One axis is long, as rounding error grows with size."""
    rank = int(rng.integers(1, 4))
    sizes = rng.permutation([rng.integers(1, rng.choice([12, 200])), *rng.integers(1, 4, rank - 1)])
    x = torch.from_numpy(rng.normal(size=(1, rng.choice([1, 4]), *sizes))).to(dtype)
    if rng.random() < 0.5:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    if rng.random() < 0.5:
        factors = rng.choice([0.3, 0.7, 1, 1.1, 1.5, 2, 2.1, 3, 10 / 3], rank)
        scales = tuple(np.where(factors * sizes < 1, 1, factors).tolist())
        arguments = {"scale_factor": scales}
    else:
        scales, arguments = (), {"size": [int(rng.integers(1, 3 * n + 2)) for n in sizes]}
    if mode == "linear":
        arguments["align_corners"] = bool(rng.random() < 0.5)

    def run_native(x):
        return F.interpolate(x, mode=LINEAR[rank] if mode == "linear" else mode, **arguments)

    counts = run_native(x).shape[2:]
    axes, aligned = (
        tuple(map(Bins, x.shape[2:], counts, strict=True)),
        arguments.get("align_corners", False),
    )
    return x, run_native, Resampling(axes, mode, aligned, scales, uses_vectorized_kernel(x, counts))


def compute_native_gradient(function, x, dy):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x), x, dy)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_resample_matches_native(rng, mode, dtype):
    for _ in range(CASE_COUNT):
        x, run_native, params = generate_resampling(rng, mode, dtype)
        (y,) = TABLE["resample"].run(params, [x.numpy()])
        np.testing.assert_array_equal(y, run_native(x), err_msg=str(params))
        # PyTorch's gradient always rounds as its vectorized kernel does.
        dy = y.round()
        (dx,) = TABLE["resample_transpose"].run(params._replace(vectorized=True), [dy])
        expected = compute_native_gradient(run_native, x, torch.from_numpy(dy))
        np.testing.assert_array_equal(dx, expected, err_msg=str(params))


def list_inexact_coordinates(params):
    """The source coordinates of the outputs, on the axes whose ratio is inexact.

    Their last bit depends on whether PyTorch was compiled to use a fused multiply-add.
    """
    inexact = [0.5]
    for (size, count), scale in itertools.zip_longest(params.axes, params.scales):
        if params.align_corners:
            ratio = (size - 1) / max(count - 1, 1)
            coordinates = np.arange(1, count) * ratio
        else:
            ratio = 1 / scale if scale else size / count
            coordinates = (np.arange(count) + 0.5) * ratio - 0.5
        inexact += list(coordinates) if ratio * 256 % 1 else []
    return np.array(inexact)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_linear_resample_and_inf_propagation_match_native(rng, dtype):
    tolerances = {"rtol": 0, "atol": 1e-5 if dtype == torch.float32 else 1e-12}
    for _ in range(CASE_COUNT):
        x, run_native, params = generate_resampling(rng, "linear", dtype)
        dy = torch.from_numpy(rng.normal(size=run_native(x).shape)).to(dtype)
        coordinates = list_inexact_coordinates(params)
        if dtype == torch.float32 and coordinates.max() > 16:  # One ulp then exceeds 1e-6.
            continue
        # At an integer coordinate, one ulp decides whether a weight is 0, and 0 * inf is NaN.
        for tensor in (x, dy) * bool(np.abs(coordinates - coordinates.round()).min() > 1e-4):
            tensor[torch.from_numpy(rng.random(tensor.shape) < 0.02)] = np.inf
        (y,) = TABLE["resample"].run(params, [x.numpy()])
        np.testing.assert_allclose(y, run_native(x), **tolerances, err_msg=str(params))
        (dx,) = TABLE["resample_transpose"].run(params, [dy.numpy()])
        np.testing.assert_allclose(
            dx, compute_native_gradient(run_native, x, dy), **tolerances, err_msg=str(params)
        )


MEAN, VARIANCE = torch.linspace(-1, 1, 6).double(), torch.linspace(1, 2, 6).double()
NORMS = {
    "batch": (6, True, lambda x, w, b: F.batch_norm(x, None, None, w, b, True)),
    "given": (6, True, lambda x, w, b: F.batch_norm(x, MEAN, VARIANCE, w, b)),
    "group": (2, False, lambda x, w, b: F.group_norm(x, 2, w, b)),
    "instance": (6, False, lambda x, w, b: F.instance_norm(x, None, None, w, b)),
}


@pytest.mark.parametrize("special_value", [0.0, np.nan, np.inf])
@pytest.mark.parametrize("operand_name", ["x", "weight", "bias", "dy"])
@pytest.mark.parametrize("kind", NORMS)
def test_norms_and_nan_propagation_match_native(rng, kind, operand_name, special_value):
    groups, across_batch, run_native = NORMS[kind]
    shapes = {"x": (3, 6, 4, 5), "weight": 6, "bias": 6, "dy": (3, 6, 4, 5)}
    arrays = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    arrays[operand_name].flat[4] = special_value
    x, weight, bias, dy = arrays.values()
    params = Normalization((Bins(4, 1), Bins(5, 1)), 6, groups, across_batch)
    if kind == "given":
        statistics = MEAN.numpy(), VARIANCE.numpy()
        results = TABLE["norm_given"].run(params, [x, weight, bias, *statistics])
        results += TABLE["norm_given_gradient"].run(params, [dy, x, weight, *statistics])
    else:
        y, mean, _, rstd = TABLE["norm_with_statistics"].run(params, [x, weight, bias])
        results = [y, *TABLE["norm_gradient"].run(params, [dy, x, weight, mean, rstd])]
    tensors = [torch.tensor(array, requires_grad=True) for array in (x, weight, bias)]
    y = run_native(*tensors)
    expected = [y.detach(), *torch.autograd.grad(y, tensors, torch.from_numpy(dy))]
    for actual, native in zip(results, map(np.asarray, expected), strict=True):
        is_finite = np.isfinite(native)
        np.testing.assert_array_equal(np.isfinite(actual), is_finite)
        np.testing.assert_allclose(actual[is_finite], native[is_finite], rtol=0, atol=1e-12)
