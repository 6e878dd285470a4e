"""Randomized calls of voxwin.ndimage match SciPy."""

import inspect

import dask.array as da
import numpy as np
import pytest
from scipy import ndimage as scipy_ndimage

from voxwin import ndimage

NAMES = [name for name in ndimage.__all__ if name != "generate_binary_structure"]
WEIGHTED = ("corr", "conv", "gauss", "uniform", "sobel", "prewitt", "laplace")
MODES = ["reflect", "constant", "nearest", "mirror", "wrap"]
ALIASES = {"reflect": "grid-mirror", "constant": "grid-constant", "wrap": "grid-wrap"}
DTYPES = ["f4", "f4", "f8", "u1", "i1", "u2", "i2", "i4", "u4", "i8", "u8", "?"]
WIDE_UNSIGNED = ["u4", "u8", ">u4", ">u8"]


def choose_random(rng, options):
    return options[rng.integers(len(options))]


def generate_input(rng, name):
    rank = choose_random(rng, [1, 2, 2, 3, 3, 3, 4, 5])
    shape = rng.integers(2, [0, 300, 40, 14, 7, 5][rank], rank)
    if rng.random() < 0.2:
        shape[rng.integers(rank)] = choose_random(rng, [1, 70])
    dtype = np.dtype(choose_random(rng, DTYPES + ["c8", "c16"] * name.startswith(WEIGHTED)))
    # Adding structure must not wrap unsigned values, where SciPy's casts round or are undefined.
    x = rng.uniform(20 if dtype in WIDE_UNSIGNED else -100 * (dtype.kind != "u"), 100, shape)
    if dtype.kind == "b" or name.startswith("binary"):
        x = x * (rng.random(shape) < choose_random(rng, [0.05, 0.5, 0.95]))
    x = (x + 1j * rng.permuted(x) if dtype.kind == "c" else x).astype(dtype)
    order = rng.permutation(rank)
    layouts = [x, x, x.T.copy().T, x.transpose(order).copy().transpose(np.argsort(order))]
    layouts += [np.flip(np.flip(x).copy()), x.astype(dtype.newbyteorder()), x.repeat(2, 0)[::2]]
    x = choose_random(rng, layouts)
    x.flags.writeable = False
    return x


def generate_options(rng, name, x):
    parameters, options, count = inspect.signature(getattr(ndimage, name)).parameters, {}, x.ndim

    def maybe_set(key, value, probability=0.4):
        if key in parameters and rng.random() < probability:
            options[key] = value

    def sample_per_axis(sample):
        if name.endswith("1d") or rng.random() < 0.3:
            return sample()
        return [sample() for _ in range(count)]

    maybe_set("axis", int(rng.integers(-x.ndim, x.ndim)), 0.8)
    is_flat = not name.startswith("grey") or rng.random() < 0.6
    is_flat |= x.dtype == bool and name.endswith("ing")  # SciPy's bools would hold 2 or 255.
    maybe_set(
        "axes", rng.permutation(x.ndim)[: rng.integers(1, x.ndim + 1)].tolist(), 0.4 * is_flat
    )
    count = 1 if name.endswith("1d") else len(options.get("axes", x.shape))
    if "sigma" in parameters:
        if "magnitude" in name:
            count = x.ndim
        options["sigma"] = sample_per_axis(
            lambda: choose_random(rng, [0.6, 1, 2.5, 9] + [0] * ("1d" not in name))
        )
        maybe_set("order", sample_per_axis(lambda: int(rng.integers(4))))
        maybe_set("truncate", 2.2)
        maybe_set("radius", int(rng.integers(1, 6)), 0.2)
        count = len(options.get("axes", x.shape))
    # SciPy misreads a border that reflects several times under a footprint.
    max_size = min([0, 40, 8, 6, 4, 3][count], 3 * min(x.shape))
    window = rng.integers(1, max_size + 1, count)
    if "axes" in options:
        window[:] = window[0] if options["axes"] != sorted(options["axes"]) else window
    footprint = rng.random(window) < choose_random(rng, [0.3, 0.8])
    footprint.flat[rng.integers(footprint.size)] = True
    if "weights" in parameters:
        imag = 1j * rng.normal(size=window) if rng.random() < 0.2 else 0
        options["weights"] = (rng.normal(size=window) + imag) * footprint
    elif name.startswith("binary"):
        maybe_set("structure", footprint, 0.8)
        window = window if "structure" in options else np.full(count, 3)
        maybe_set(
            "iterations", choose_random(rng, [2, 3] if "structure" in options else [2, 0, -1])
        )
        maybe_set("mask", rng.random(x.shape) < 0.7)
        maybe_set("border_value", 1)
        options["brute_force"] = True  # Otherwise SciPy may crash on a structure larger than x.
    elif "size" in parameters:
        maybe_set(
            "structure", rng.integers(-8, 9, window) / choose_random(rng, [1, 3]), 1 - is_flat
        )
        maybe_set("footprint", footprint, 0.6)
        if not {"footprint", "structure"} & set(options):
            options["size"] = window.item() if name.endswith("1d") else window.tolist()
        tap_count = footprint.sum() if "footprint" in options else footprint.size
        maybe_set("rank", int(rng.integers(-tap_count, tap_count)), 1)
        maybe_set("percentile", choose_random(rng, [0, 100, rng.uniform(-100, 100)]), 1)
    origin = [int(rng.integers(-(k // 2), (k + 1) // 2)) for k in window]
    maybe_set("origin", origin[0] if name.endswith("1d") else origin)
    is_separable = not {"weights", "footprint", "structure"} & set(options)
    is_separable &= not name.startswith(("median", "rank", "percentile"))
    maybe_set(
        "mode",
        sample_per_axis(lambda: choose_random(rng, MODES))
        if is_separable
        else choose_random(rng, MODES),
        0.9,
    )
    maybe_set("cval", choose_random(rng, [1] if x.dtype == bool else [3, 7.5]))
    maybe_set("cval", 30.5, x.dtype in WIDE_UNSIGNED and not is_flat)
    return options


def generate_call(name, seed):
    rng = np.random.default_rng([seed, NAMES.index(name)])
    x = generate_input(rng, name)
    return rng, x, generate_options(rng, name, x)


def filter_extended_input(name, x, options):
    """SciPy's result, but with ``cval`` around the input instead of around each pass's result.

    The filters are linear, so this is the result for ``x - cval`` with zeros around it, plus that
    for a constant.
    """
    cval, function = options.get("cval", 0), getattr(scipy_ndimage, name)
    if not cval or name.startswith(("corr", "conv", "uniform", "laplace")):
        return function(x, **options)
    options = options | {"cval": 0}
    if name == "gaussian_gradient_magnitude":
        dims, mode = options.pop("axes", range(x.ndim)), options.get("mode", "reflect")
        terms = [
            options | {"cval": cval, "mode": dim_mode, "order": np.eye(x.ndim, dtype=int)[dim]}
            for dim, dim_mode in zip(dims, np.broadcast_to(mode, len(dims)).tolist(), strict=True)
        ]
        return np.sqrt(sum(filter_extended_input("gaussian_filter", x, t) ** 2 for t in terms))
    constant = function(np.full_like(x, cval), **options | {"mode": "nearest"})
    return function(x - cval, **options) + constant


def assert_weighted_close(result, name, x, options):
    """SciPy rounds after each axis, so the reference is its float64 result."""
    upcast = x.astype(np.result_type(x, np.float64))
    expected = filter_extended_input(name, upcast, options)
    if result.dtype.kind in "fc":
        gain = max(np.abs(options.get("weights", 1)).sum(), np.abs(expected).max() / 100)
        tolerance = 2000 * np.finfo(result.dtype).eps * gain
        np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance)
    else:
        bounds = [np.trunc(expected + error).astype(np.int64) for error in (-0.01, 0.01)]
        bounds = [bound.astype(np.uint8) if result.dtype == bool else bound for bound in bounds]
        assert (
            (result == bounds[0].astype(result.dtype)) | (result == bounds[1].astype(result.dtype))
        ).all()


def run_scipy(name, x, **options):
    """SciPy's 1-D rank filter ignores zeros in a footprint, but its 2-D one does not."""
    if x.ndim == 1 and name.startswith(("median", "rank", "percentile")):
        return getattr(scipy_ndimage, name)(x[:, None], **options | {"axes": [0]})[:, 0]
    return getattr(scipy_ndimage, name)(x, **options)


@np.errstate(invalid="ignore")  # SciPy takes roots of squares that have wrapped around.
def check_call(name, seed):
    rng, x, options = generate_call(name, seed)
    output = choose_random(rng, [None, None, None, np.float64, np.float32, np.int32])
    if x.dtype.kind == "c" or np.iscomplexobj(options.get("weights")):
        output = output and np.complex128
    expected = run_scipy(name, x.astype(x.dtype.name), output=output, **options)
    aliased_options = dict(options)
    if isinstance(options.get("mode"), str) and rng.random() < 0.3:
        aliased_options["mode"] = ALIASES.get(options["mode"], options["mode"])
    result = getattr(ndimage, name)(x, output=output, **aliased_options)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    if name.startswith(WEIGHTED):
        assert_weighted_close(result, name, x, options)
    else:
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("name", NAMES)
def test_random_calls_match_scipy(name):
    for seed in range(40):
        check_call(name, seed)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_many_random_calls_match_scipy(name):
    for seed in range(40, 1000):
        check_call(name, seed)


@pytest.mark.parametrize("name", NAMES)
def test_dask_arrays_give_the_same_result_lazily(name):
    for seed in range(4):
        rng, x, options = generate_call(name, seed)
        x, function = np.ascontiguousarray(x), getattr(ndimage, name)
        chunks = [
            -(-size // choose_random(rng, [1, 2, 3] if x.ndim < 4 else [1, 1, 2]))
            for size in x.shape
        ]
        lazy, expected = function(da.from_array(x, chunks), **options), function(x, **options)
        assert isinstance(lazy, da.Array) and lazy.dtype == expected.dtype
        if name.startswith("uniform") and expected.dtype.kind in "fc":
            np.testing.assert_allclose(lazy.compute(), expected, atol=1e-12)
        else:
            np.testing.assert_array_equal(lazy.compute(), expected)


@pytest.mark.parametrize("modes", [("wrap", "reflect"), ("nearest", "wrap"), ("wrap", "wrap")])
@pytest.mark.parametrize("name", ["gaussian_laplace", "gaussian_gradient_magnitude", "laplace"])
def test_dask_terms_may_each_have_a_mode(name, modes, rng):
    x, options = rng.random((30, 40)), {"mode": modes} | ({} if name == "laplace" else {"sigma": 1})
    lazy = getattr(ndimage, name)(da.from_array(x, 10), **options)
    np.testing.assert_allclose(
        lazy.compute(), getattr(scipy_ndimage, name)(x, **options), atol=1e-12
    )


@pytest.mark.parametrize("name", ndimage.__all__)
def test_signatures_match_scipy(name):
    actual, reference = (
        inspect.signature(getattr(m, name)).parameters for m in (ndimage, scipy_ndimage)
    )
    expected = [(p.name, p.kind, p.default) for p in reference.values() if p.kind != p.VAR_KEYWORD]
    assert [(p.name, p.kind, p.default) for p in actual.values()][: len(expected)] == expected


def test_generate_binary_structure_matches_scipy():
    for rank, connectivity in np.ndindex(5, 6):
        result, expected = (
            m.generate_binary_structure(rank, connectivity) for m in (ndimage, scipy_ndimage)
        )
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("radius", [1, 2, 4])
@pytest.mark.parametrize("name", ["grey_erosion", "grey_closing", "binary_dilation"])
def test_morphology_with_a_ball_matches_scipy(name, radius):
    ball = np.square(np.indices([2 * radius + 1] * 3) - radius).sum(axis=0) <= radius**2
    x = np.random.default_rng(radius).random((21, 45, 37), np.float32)
    x, options = (x > 0.999, {"structure": ball}) if "binary" in name else (x, {"footprint": ball})
    result, expected = (getattr(m, name)(x, **options) for m in (ndimage, scipy_ndimage))
    np.testing.assert_array_equal(result, expected)


def test_masked_binary_dilation_matches_binary_propagation():
    mask = np.random.default_rng(0).random((150, 170)) < 0.65
    seed = np.zeros_like(mask)
    seed[70:74, 80:84] = True
    result = ndimage.binary_dilation(seed, iterations=0, mask=mask)
    np.testing.assert_array_equal(result, scipy_ndimage.binary_propagation(seed, mask=mask))


@pytest.mark.parametrize("dtype", ["u1", "i2", "i8", "f4", "f8"])
def test_uniform_filter_with_a_large_size_matches_scipy(dtype):
    x = np.random.default_rng(0).uniform(0, 100, (30, 500)).astype(dtype)
    options = {"size": (41, 333), "mode": ("constant", "wrap"), "cval": 5}
    assert_weighted_close(ndimage.uniform_filter(x, **options), "uniform_filter", x, options)
