"""Dtype conversions match NumPy bitwise, in any layout."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from fuzz.generators import INTEGERS, WIDTHS, choose, draw_layouts, draw_values, randomize_storage
from fuzz.harness import GuardedAllocator

from voxwin import primitives

HALF_TYPES = [np.float16, ml_dtypes.bfloat16]
DTYPE_PAIRS = [
    *itertools.product([*INTEGERS, "?", *HALF_TYPES, "f4", "f8"], ["f4", "f8"]),
    *itertools.product(["f4"], HALF_TYPES),
]
FLOAT16, FLOAT32 = np.dtype(np.float16), np.dtype(np.float32)
ALL_FLOAT16 = np.arange(2**16, dtype=np.uint16).view(FLOAT16)


def check_cast(values, dtype):
    with np.errstate(over="ignore", invalid="ignore"):
        expected = values.astype(dtype)
        actual, is_nan = primitives.cast(values, dtype), np.isnan(expected)
        np.testing.assert_array_equal(np.isnan(actual), is_nan)
    assert actual[~is_nan].tobytes() == expected[~is_nan].tobytes()


def test_cast_widens_every_float16():
    check_cast(ALL_FLOAT16, FLOAT32)


def test_cast_to_float16_rounds_to_nearest_even(rng):
    finite = np.append(np.arange(0x7C00, dtype=np.uint16).view(FLOAT16).astype(FLOAT32), 65536)
    ties = ((finite[:-1] + finite[1:]) / 2).astype(FLOAT32)
    near_ties = [ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), finite.astype(FLOAT32)]
    random_bits = rng.integers(0, 2**32, 200_000, np.uint32).view(FLOAT32)
    for values in (*near_ties, random_bits, np.float32([np.inf, np.nan, 3e38, 1e-45])):
        check_cast(values, FLOAT16)
        check_cast(-values, FLOAT16)


def test_cast_to_and_from_bfloat16_matches_ml_dtypes():
    all_bfloat16 = ALL_FLOAT16.view(ml_dtypes.bfloat16)
    check_cast(all_bfloat16, FLOAT32)
    for low_bits in (0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF):
        check_cast(
            (np.arange(2**16, dtype=np.uint32) << 16 | low_bits).view(FLOAT32), all_bfloat16.dtype
        )


@pytest.mark.parametrize("size", [1, 3, 4, 7, 15, 16, 17, 33])
def test_cast_supports_any_size_and_strides(size, rng):
    values = rng.standard_normal((3, size, 2)).transpose(1, 2, 0)[::-1]
    check_cast(values.astype(FLOAT16), FLOAT32)
    check_cast(values.astype(FLOAT32)[..., ::2], FLOAT16)


def draw_array(rng, dtype, channels_last):
    sizes = [choose(rng, WIDTHS[: choose(rng, [4, 21])]) for _ in range(rng.integers(2, 4))]
    return randomize_storage(
        rng, draw_values(rng, (choose(rng, [1, 2]), *sizes), dtype), channels_last
    )


@pytest.mark.parametrize("source, target", DTYPE_PAIRS)
def test_copy_converts_every_dtype_pair_in_any_layout(source, target, rng):
    for _ in range(30):
        source_last, out_last = rng.random(2) < 0.5
        x = draw_array(rng, source, source_last)
        with GuardedAllocator(rng) as arrays:
            out = primitives.copy(arrays.allocate(x.shape, target, out_last), x, None)
        assert out.tobytes() == x.astype(target).tobytes()


@pytest.mark.parametrize(
    "source, target", [("i2", "f4"), ("f8", "f8"), *[(t, t) for t in HALF_TYPES]]
)
def test_add_bias_adds_once_and_rounds_once(source, target, rng):
    for _ in range(40):
        source_last, out_last = draw_layouts(rng)
        x = draw_array(rng, source, source_last)
        bias, compute_dtype = draw_values(rng, x.shape[1], target), "f8" if target == "f8" else "f4"
        with GuardedAllocator(rng) as arrays:
            primitives.add_bias(x, bias, out := arrays.allocate(x.shape, target, out_last))
        expected = x.astype(compute_dtype) + bias.astype(compute_dtype).reshape(
            -1, *[1] * (x.ndim - 2)
        )
        assert out.tobytes() == expected.astype(target).tobytes()


def test_in_place_copy_adds_residual_of_other_layout(rng):
    x = rng.standard_normal((2, 5, 7), np.float32)
    residual = np.asfortranarray(rng.standard_normal(x.shape, np.float32))
    expected = x + residual
    primitives.bind_copy([primitives.Source(x)], primitives.Epilogue(residual=residual), x, None)()
    np.testing.assert_array_equal(x, expected)
