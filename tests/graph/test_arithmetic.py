"""Fused arithmetic rounds like the unfused expression, on inputs where reordering would not."""

import ml_dtypes
import numpy as np
import pytest
from fuzz_networks import NetworkBuilder

from voxwin import graph

OPERANDS = [0.0, -0.0, 1.0, 255.0, -1000.0, 1e-8, 1e-42, 3e38, np.inf, 0.1]


def run_schedule(builder, result):
    out = np.empty(result.shape, result.dtype)
    graph.Schedule(builder.net, [result]).run(builder.arrays, [out])
    return out


@pytest.mark.parametrize("seed", range(200))
@np.errstate(all="ignore")
def test_fused_arithmetic_is_bitwise_equal_to_numpy(seed):
    rng, builder = np.random.default_rng(seed), NetworkBuilder()
    y = builder.add_random_input(2, 3, 5, 19)
    builder.arrays[0][...] = rng.choice(OPERANDS, y.shape)
    expected = builder.arrays[0].copy()
    for op in rng.choice(graph.ARITHMETIC, rng.integers(1, 6)).tolist():
        operand = array = float(rng.choice(OPERANDS))
        if rng.random() < 0.5:
            operand = builder.add_random_input(
                rng.choice([1, 2]).item(), rng.choice([1, 3]).item(), 1, 1
            )
            array = builder.arrays[-1]
            array[...] = rng.choice(OPERANDS, array.shape)
        y, expected = builder.net.combine(op, y, operand), getattr(np, op)(expected, array)
    np.testing.assert_array_equal(run_schedule(builder, y), expected, strict=True)


def test_max_pool_propagates_nan_from_arithmetic_after_norm():
    builder = NetworkBuilder()
    x = builder.add_random_input(1, 1, 2, 2)
    builder.arrays[0][...] = [[-1, 0], [0, 1]]
    y = builder.norm(x)
    for parameter, value in zip(builder.arrays[1:], (1, 0), strict=False):
        parameter[...] = value
    y = builder.pool(builder.net.combine("divide", y, 0.0))
    assert np.isnan(run_schedule(builder, y)).all()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_norm_of_constant_16_bit_input_equals_bias(dtype):
    builder = NetworkBuilder(dtype=dtype)
    x = builder.add_random_input(1, 3, 6, 7)
    builder.arrays[0][...] = -1000
    y = builder.norm(builder.conv(x, 4, 1))
    expected = np.broadcast_to(builder.arrays[-1][:, None, None], y.shape)
    np.testing.assert_array_equal(run_schedule(builder, y), expected)
