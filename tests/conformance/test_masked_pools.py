"""Random pools with ``border`` or ``skip_nan``, and modes, in each framework and lowering."""

import numpy as np
import pytest
import reference
import tensorflow as tf
import torch
import voxwin_tf
import voxwin_torch.functional as VF
from conformance.operators import TensorFlowOps, Window
from fuzz.generators import choose
from voxwin_tf import private
from voxwin_torch import dispatch

import voxwin
from voxwin import shapes

CASE_COUNT = 10


def run_numpy(kind, x, w, dy, options):
    geometry = (2,) * (kind == "lp") + (w.window, w.stride, w.padding)
    pool = getattr(voxwin, f"{kind}_pool")
    return pool(x, *geometry, dilation=w.dilation, rounding=w.rounding, **options), None


def run_pytorch(kind, x, w, dy, options):
    x = torch.tensor(x, requires_grad=x.dtype.kind == "f")
    window = {"padding": w.padding, "dilation": w.dilation, "rounding": w.rounding}
    geometry = (2,) * (kind == "lp") + (w.window, w.stride)
    y = getattr(VF, f"{kind}_pool{w.rank}d")(x, *geometry, **window, **options)
    values = y[0] if options.get("return_indices") else y
    dx = torch.autograd.grad(values, x, torch.tensor(dy))[0].numpy() if x.requires_grad else None
    return y.detach().numpy() if values is y else [output.detach().numpy() for output in y], dx


def run_tensorflow(kind, x, w, dy, options):
    ops, x = TensorFlowOps(voxwin_tf, False), tf.constant(x)
    geometry = (2,) * (kind == "lp") + (list(w.window), w.stride, ops.convert_padding(w))
    options = options | {"dilations": w.dilation, "rounding": w.rounding}
    if options.pop("return_indices", False):
        pool = getattr(voxwin_tf, f"{kind}_pool_with_arg{kind}")
        y, indices = pool(x, *geometry, "NC" + "DHW"[3 - w.rank :], **options)
        return [y, np.where(indices < 0, -1, indices % np.prod(w.sizes))], None
    if not x.dtype.is_floating:
        return ops(f"{kind}_pool", x, *geometry, **options), None
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = ops(f"{kind}_pool", x, *geometry, **options)
    return y, tape.gradient(y, x, tf.constant(dy))


@pytest.fixture(
    params=[
        "numpy",
        "pytorch",
        "pytorch lowered",
        *[
            pytest.param(name, marks=pytest.mark.tensorflow)
            for name in ("tensorflow", "tensorflow lowered")
        ],
    ]
)
def run_pool(request, monkeypatch):
    if "lowered" in request.param:
        monkeypatch.setattr(private, "get_eager_device_type", lambda: "GPU")
        monkeypatch.setattr(dispatch, "can_use_kernels", lambda *tensors: False)
    return globals()[f"run_{request.param.split()[0]}"]


def draw_cases(rng, dtypes, roundings=shapes.ROUNDINGS):
    for _ in range(CASE_COUNT):
        rank = int(rng.integers(1, 4))
        sizes, window = [tuple(rng.integers(*span, rank).tolist()) for span in ((5, 8), (1, 4))]
        padding = choose(rng, ["same", rng.integers(0, 7, (rank, 2)).tolist()])
        steps = choose(rng, [1, 2, 3]), padding, choose(rng, [1, 2])
        w = Window(sizes, window, *steps, choose(rng, roundings))
        x = rng.integers(-2, 3, (2, 2, *sizes)).astype(choose(rng, dtypes))
        if x.dtype.kind == "f":
            x[rng.random(x.shape) < choose(rng, [0.03, 0.6])] = np.nan
        border = choose(rng, [None, None, *shapes.BORDERS])
        options = {"border": border, "skip_nan": border is None or rng.random() < 0.5}
        yield x, w, rng.standard_normal((2, 2, *w.dst_sizes)), options


def check_result(actual, expected, gradient):
    np.testing.assert_allclose(actual[0], expected, 1e-12, 1e-12)
    if actual[1] is not None:
        np.testing.assert_allclose(actual[1], gradient, 1e-12, 1e-12)


@pytest.mark.parametrize("kind", ["max", "min", "median", "mode"])
def test_selection_pools_match_reference(run_pool, kind, rng):
    for x, w, dy, options in draw_cases(rng, ["i2", "u8", "?", *["f8"] * 6 * (kind != "mode")]):
        if x.dtype.kind == "f":
            x[np.abs(x) == 2] *= np.inf
        values, expected_indices = reference.select(x, w.axes, kind, **options)
        gradient = reference.scatter(dy, expected_indices, w.sizes)
        check_result(run_pool(kind, x, w, dy, options), values, gradient)
        outputs, dx = run_pool(kind, x, w, dy, options | {"return_indices": True})
        check_result((outputs[0], dx), values, gradient)
        np.testing.assert_array_equal(outputs[0], values, strict=True)
        np.testing.assert_array_equal(outputs[1], expected_indices)


def test_avg_pool_matches_reference(run_pool, rng):
    for x, w, dy, options in draw_cases(rng, ["f8"]):
        include_pad = rng.random() < 0.3
        border = options["border"] or ("zeros" if include_pad else None)
        mean, gradient = reference.average_valid(x, w.axes, border, options["skip_nan"])
        actual = run_pool("avg", x, w, dy, options | {"count_include_pad": include_pad})
        is_empty = np.isnan(reference.average_valid(np.ones_like(x), w.axes, border)[0])
        check_result(actual, np.where(is_empty & (not options["skip_nan"]), 0, mean), gradient(dy))


def test_lp_pool_matches_reference(run_pool, rng):
    """Uses floor rounding, since PyTorch rescales a last window that overhangs the input."""
    for x, w, dy, options in draw_cases(rng, ["f8"], ["floor"]):
        x, border = x + 0.5, options["border"] or "zeros"
        filled, taps = np.nan_to_num(x), tuple(range(2, 2 + w.rank))
        patches = reference.unfold(filled, w.axes, border)
        norm = np.sqrt((patches**2).sum(taps))
        patch_gradients = np.expand_dims(dy / np.where(norm, norm, np.inf), taps) * patches
        if options["skip_nan"]:
            norm[np.isnan(reference.average_valid(x, w.axes, **options)[0])] = np.nan
        actual = run_pool("lp", x if options["skip_nan"] else filled, w, dy, options)
        check_result(actual, norm, reference.fold(patch_gradients, w.axes, border))


@pytest.mark.parametrize(
    "run_pool", ["numpy", pytest.param("tensorflow", marks=pytest.mark.tensorflow)], indirect=True
)
def test_lp_pool_is_finite_when_powers_overflow(run_pool):
    w, x = Window((3,), (3,), 2, [(2, 1)], 1, "ceil"), np.array([[[3e200, np.nan, 4e200]]])
    y, _ = run_pool("lp", x, w, np.ones((1, 1, 3)), {"border": "wrap", "skip_nan": True})
    np.testing.assert_allclose(y, [[[5e200, 5e200, 5e200]]])


def test_pool_errors_name_the_invalid_argument(run_pool):
    w, x = Window((4,), (2,), 1, 1), np.ones((1, 1, 4))
    for kind in "max", "median", "avg", "lp":
        with pytest.raises(ValueError, match="border must be one of"):
            run_pool(kind, x, w, None, {"border": "mirror"})
    with pytest.raises(TypeError, match=r"(x|input) must be .*bool.*got .*float64"):
        run_pool("mode", x, w, None, {})
