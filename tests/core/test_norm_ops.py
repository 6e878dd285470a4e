"""The normalization ops: derivatives, dtypes and numerical edge cases."""

import itertools

import ml_dtypes
import numpy as np
import pointwise_reference as reference
import pytest
from core.operations import assert_close, assert_same

from voxwin import ops
from voxwin.ops import TABLE, Normalization
from voxwin.runtime.threads import ThreadSettings
from voxwin.shapes import Bins

AXES = (Bins(3, 1), Bins(5, 1))
PARAMS = [
    Normalization(AXES, 6, 2, eps=0.1),
    Normalization(AXES, 6, 6, True, channels_last=True),
    Normalization((), 6, 6, True),
]
NORM_OPS = [op for op in TABLE.values() if op.params_type is Normalization]
each_op = pytest.mark.parametrize("op", NORM_OPS, ids=lambda op: op.name)
each_params = pytest.mark.parametrize("params", PARAMS)
each_kind = pytest.mark.parametrize(("groups", "across_batch"), [(6, False), (2, False), (6, True)])
each_layout = pytest.mark.parametrize("channels_last", [False, True])


def make_backend(params):
    def apply(name, *operands):
        results = TABLE[name].run(params, operands)
        return results[0] if len(results) == 1 else results

    return ops.Backend(apply, np.zeros_like, lambda array, like: array.astype(like.dtype))


def draw_operands(rng, op, params, dtype=np.float64):
    operands = [rng.normal(size=role.shape(params, (4,))) for role in op.operands]
    if "given" in op.name:
        operands[-1] = 0.5 + operands[-1] ** 2
    return recompute_statistics(op, params, [array.astype(dtype) for array in operands])


def recompute_statistics(op, params, operands):
    if op.operands[-1].name != "rstd":
        return operands
    saved = TABLE["norm_with_statistics"].run(params, [operands[1], None, None])[1::2]
    return [*operands[:-2], *saved]


def list_subsets(items):
    return [c for n in range(1, len(items) + 1) for c in itertools.combinations(items, n)]


def get_differentiable_indices(roles):
    return [i for i, role in enumerate(roles) if role.side != "statistic"]


@each_params
@each_op
@pytest.mark.parametrize("has_optional", [True, False])
def test_derivatives_match_finite_differences(rng, op, params, has_optional):
    pairs = zip(draw_operands(rng, op, params), op.operands, strict=True)
    operands = [a if has_optional or not role.optional else None for a, role in pairs]
    results = op.run(params, operands)
    context = make_backend(params), params, [(*operands, *results)[i] for i in op.derivative.saved]
    for perturbed in list_subsets(
        [i for i in get_differentiable_indices(op.operands) if operands[i] is not None]
    ):
        directions = [
            rng.normal(size=a.shape) if i in perturbed else None for i, a in enumerate(operands)
        ]
        shifted = [
            [a if d is None else a + h * d for a, d in zip(operands, directions, strict=True)]
            for h in (1e-6, -1e-6)
        ]
        after, before = (op.run(params, recompute_statistics(op, params, m)) for m in shifted)
        slopes = [(a - b) / 2e-6 for a, b in zip(after, before, strict=True)]
        tangents = op.derivative.tangents(*context, directions)
        assert len(tangents) == len(results)
        for i in get_differentiable_indices(op.results):
            np.testing.assert_allclose(tangents[i], slopes[i], 1e-6, 1e-6, strict=True)
        for used in list_subsets(get_differentiable_indices(op.results)):
            grads = [rng.normal(size=r.shape) if i in used else None for i, r in enumerate(results)]
            gradients = op.derivative.gradients(
                *context, grads, [direction is not None for direction in directions]
            )
            present = [i for i, gradient in enumerate(gradients) if gradient is not None]
            assert len(gradients) == len(operands) and set(present) <= set(perturbed)
            total = sum(np.vdot(gradients[i], directions[i]) for i in present)
            expected = sum(np.vdot(grads[i], slopes[i]) for i in used)
            assert total == pytest.approx(expected, 1e-6, 1e-6)


@each_op
@pytest.mark.parametrize("half_dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_16_bit_floats_are_rounded_once_and_keep_their_dtype(rng, op, half_dtype, is_mixed):
    params = PARAMS[0]
    operands = draw_operands(rng, op, params, half_dtype)
    wide = [array.astype(np.float32) for array in operands]
    if is_mixed:
        sides = [role.side for role in op.operands]
        operands = [w if s != "src" else a for a, w, s in zip(operands, wide, sides, strict=True)]
    results = op.run(params, operands)
    for role, out, expected in zip(op.results, results, op.run(params, wide), strict=True):
        assert_same(out, expected.astype(half_dtype) if role.side == "src" else expected)
    context = make_backend(params), params, [(*operands, *results)[i] for i in op.derivative.saved]
    gradients = op.derivative.gradients(*context, results, [True] * len(operands))
    for i in get_differentiable_indices(op.operands):
        assert gradients[i].dtype == operands[i].dtype
    tangents = op.derivative.tangents(*context, operands)
    for i in get_differentiable_indices(op.results):
        assert tangents[i].dtype == results[i].dtype


@each_params
@each_op
def test_vmap_rule_matches_loop(rng, op, params):
    calls = [draw_operands(rng, op, params) for _ in range(3)]
    is_mapped = [i == 0 for i in range(len(op.operands))]
    batched_params, operand_axes, result_axes = op.plan_vmap(params, 3, is_mapped)
    merged = list(map(np.concatenate, zip(*calls, strict=True), operand_axes, strict=True))
    looped = zip(*[op.run(params, call) for call in calls], strict=True)
    for out, parts, axis in zip(op.run(batched_params, merged), looped, result_axes, strict=True):
        assert_close(out, np.concatenate(parts, axis), 1e-12)


@each_op
def test_invalid_operands_raise(rng, op):
    operands = draw_operands(rng, op, PARAMS[0])
    for i, array in enumerate(operands):
        invalid_arrays = [array[None], array.repeat(2, -1), array.astype(object), array.astype(int)]
        for invalid in invalid_arrays + [array.astype(np.float32)] * (i > 0):
            with pytest.raises((TypeError, ValueError), match="must"):
                op.run(PARAMS[0], [*operands[:i], invalid, *operands[i + 1 :]])
    for groups in 0, 4, -2:
        with pytest.raises(ValueError, match="does not divide"):
            op.run(PARAMS[0]._replace(groups=groups), operands)


@each_op
def test_big_endian_operands_match_native_byte_order(rng, op):
    operands = draw_operands(rng, op, PARAMS[0])
    swapped = [array.astype(">f8") for array in operands]
    for pair in zip(op.run(PARAMS[0], swapped), op.run(PARAMS[0], operands), strict=True):
        assert_same(*pair)


@each_op
@pytest.mark.parametrize("shape", [(0, 6, 5), (2, 6, 0)])
@each_kind
def test_empty_input_gives_zeros(op, shape, groups, across_batch):
    params = Normalization((Bins(shape[2], 1),), 6, groups, across_batch)
    operands = [np.ones(role.shape(params, shape)) for role in op.operands]
    for role, out in zip(op.results, op.run(params, operands), strict=True):
        assert_same(out, np.zeros(role.shape(params, shape)))


@each_params
def test_params_round_trip_through_flatten(params):
    assert ops.unflatten_params(Normalization, *ops.flatten_params(params)) == params


def run_forward_backward(x, dy, groups, across_batch, channels_last, threads=2, eps=1e-5):
    """Return y, dx, dweight and dbias, for a weight of 2 and a bias of 0.3."""
    if channels_last:
        x, dy = (np.ascontiguousarray(np.moveaxis(a, 1, -1)) for a in (x, dy))
    axes, settings = (Bins(x.shape[2 - channels_last], 1),), ThreadSettings(threads)
    params = Normalization(axes, 6, groups, across_batch, eps, channels_last)
    weight, bias = np.full(6, 2, x.dtype), np.full(6, 0.3, x.dtype)
    forward, backward = TABLE["norm_with_statistics"], TABLE["norm_gradient"]
    y, mean, _, rstd = forward.run(params, [x, weight, bias], settings=settings)
    dx, *sums = backward.run(params, [dy, x, weight, mean, rstd], settings=settings)
    return [np.moveaxis(a, -1, 1) if channels_last else a for a in (y, dx)] + sums


@each_kind
@each_layout
@pytest.mark.parametrize(
    ("center", "std", "first", "dtype"),
    [
        (1000, 0.1, 1000, "f4"),
        (1e30, 1e29, 0, "f4"),
        (0, 1e-25, 0, "f4"),
        (1000, 0.1, 0, "f4"),
        (0, 1, 1e6, "f8"),
    ],
)
def test_norm_is_accurate_at_any_scale(
    rng, groups, across_batch, channels_last, center, std, first, dtype
):
    x = rng.normal(center, std, (2, 6, 30_001)).astype(dtype)
    x[..., 0], dy, weight = first, rng.normal(size=x.shape).astype(dtype), np.full(6, 2.0)
    moments = reference.compute_moments(x, groups, across_batch)
    expected_outputs = [reference.normalize(x, weight, np.full(6, 0.3), *moments, 0)]
    expected_outputs += reference.compute_norm_gradients(dy, x, weight, *moments, 0, False)
    outputs = run_forward_backward(x, dy, groups, across_batch, channels_last, eps=0)
    for actual, expected in zip(outputs, expected_outputs, strict=True):
        assert_close(actual, expected, 5e-7 if dtype == "f4" else 1e-13)


@each_kind
@each_layout
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("eps", [1e-5, 0])
def test_norm_of_constant_channel_equals_bias(groups, across_batch, channels_last, dtype, eps):
    x = np.full((3, 6, 20_003), 1234.567, dtype)
    assert_same(
        run_forward_backward(x, x, groups, across_batch, channels_last, eps=eps)[0],
        np.full_like(x, 0.3),
    )


@each_kind
@each_layout
def test_norm_is_independent_of_thread_count(rng, groups, across_batch, channels_last):
    x, dy = rng.normal(size=(2, 3, 6, 20_003))
    serial, parallel = (
        run_forward_backward(x, dy, groups, across_batch, channels_last, n) for n in (1, 5)
    )
    for pair in zip(serial, parallel, strict=True):
        assert_same(*pair)


@each_layout
@pytest.mark.parametrize("size", [7, 20_003])
def test_norm_samples_are_independent(rng, channels_last, size):
    x, dy = rng.normal(size=(2, 3, 6, size))
    before = run_forward_backward(x, dy, 2, False, channels_last)
    x[0, :, 0], x[2], dy[2] = 1e9, np.nan, np.inf
    for old, new in zip(
        before[:2], run_forward_backward(x, dy, 2, False, channels_last), strict=False
    ):
        assert_same(new[1], old[1])
