"""Generic tests that run on every op in ``ops.TABLE``."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from core.operations import assert_close, assert_same

from voxwin import ops, primitives, shapes
from voxwin.ops import (
    TABLE,
    Averaging,
    Broadcast,
    Convolution,
    Patches,
    Resampling,
    Selection,
    periodic,
)
from voxwin.shapes import Bins

AXES = shapes.resolve_axes((5, 6), (2, 3), (1, 2), 1)
PARAMS = [
    Convolution(AXES, 4, 6, 2, "reflect"),
    Convolution(AXES, 4, 6, 2, channels_last=True, window_first=True),
    Selection(AXES, "min", long_indices=False),
    Selection((Bins(2, 2), Bins(3, 3)), channels_last=True),
    Selection(AXES, "median", border="wrap", skip_nan=True),
    Averaging(AXES, True),
    Averaging(AXES, border="reflect"),
    Averaging((Bins(5, 2),), divisor=3, channels_last=True),
    *[Patches(AXES, 4, order, border="wrap") for order in ops.PATCH_ORDERS],
    Patches(AXES, 4, "tensorflow", flat=True, channels_last=True),
    Broadcast((Bins(2, 1), Bins(4, 4))),
    Resampling((Bins(5, 8), Bins(6, 4)), "linear", scales=(1.7, 0.7)),
    Resampling((Bins(5, 8),), "nearest-exact", channels_last=True),
]
CALLS = [(op, o) for op in TABLE.values() for o in PARAMS if isinstance(o, op.params_type)]
DIFFERENTIABLE = [(op, o) for op, o in CALLS if op.derivative]


def parametrize_calls(calls):
    return pytest.mark.parametrize(("op", "params"), calls, ids=[op.name for op, _ in calls])


def draw_operands(rng, op, params, dtype=np.float64):
    first_shape, operands = (2, 4, 4, 4), []
    for role in op.operands:
        shape = role.shape(params, first_shape)
        first_shape = first_shape if operands else shape
        if not role.holds_indices:
            operands.append(rng.normal(size=shape).astype(dtype))
        elif isinstance(params.axes[0], Bins):
            operands.append(rng.integers(-1, 6, shape))
        else:
            src = draw_operands(rng, TABLE["select"], params)
            operands.append(TABLE["select_with_indices"].run(params, src)[1])
    return operands


def make_backend(params):
    def apply(name, *operands):
        results = TABLE[name].run(params, operands)
        return results[0] if len(results) == 1 else results

    return ops.Backend(apply, np.zeros_like)


def test_every_op_has_a_test_call():
    norms = {op.name for op in TABLE.values() if op.params_type is ops.Normalization}
    assert {op.name for op, _ in CALLS} == set(TABLE) - norms  # norms have their own tests


@pytest.mark.parametrize("params", PARAMS)
def test_params_round_trip_through_flatten(params):
    flat = ops.flatten_params(params)
    assert repr(ops.unflatten_params(type(params), *flat)) == repr(params)
    for value, (_, kind) in zip(flat, ops.get_flat_fields(type(params)), strict=True):
        assert isinstance(value, {list[int]: list, tuple[float, ...]: tuple}.get(kind, kind))


@parametrize_calls(DIFFERENTIABLE)
def test_derivatives_match_finite_differences(rng, op, params):
    operands = draw_operands(rng, op, params)
    results = op.run(params, operands)
    saved = [(*operands, *results)[i] for i in op.derivative.saved]
    grads = [rng.normal(size=results[0].shape), *[None] * (len(results) - 1)]
    differentiable = [i for i, role in enumerate(op.operands) if not role.holds_indices]
    for count in range(1, len(differentiable) + 1):
        for perturbed in itertools.combinations(differentiable, count):
            needs_input_grad = [i in perturbed for i in range(len(operands))]
            directions = [rng.normal(size=a.shape) for a in operands]
            directions = [
                direction if w else None
                for direction, w in zip(directions, needs_input_grad, strict=True)
            ]
            pairs = list(zip(operands, directions, strict=True))
            after, before = (
                op.run(params, [a if d is None else a + h * d for a, d in pairs])[0]
                for h in (1e-7, -1e-7)
            )
            slope = (after - before) / 2e-7
            tangents = op.derivative.tangents(make_backend(params), params, saved, directions)
            assert len(tangents) == len(results)
            assert_close(tangents[0], slope, 1e-6)
            gradients = op.derivative.gradients(
                make_backend(params), params, saved, grads, needs_input_grad
            )
            assert [gradient is not None for gradient in gradients] == needs_input_grad
            total = sum(np.vdot(gradients[i], directions[i]) for i in perturbed)
            assert total == pytest.approx(np.vdot(grads[0], slope), abs=1e-5)


def test_unpool_gradient_flows_only_to_last_write():
    params = Selection((Bins(3, 4),))
    indices, op = np.array([[[1, 1, -1, 0]]]), TABLE["unpool"]
    assert op.run(params, (np.array([[[5, 6, 7, 8]]]), indices))[0].tolist() == [[[8, 6, 0]]]
    grads = [np.array([[[10.0, 20.0, 30.0]]])]
    gradients = op.derivative.gradients(
        make_backend(params), params, [indices], grads, [True, False]
    )
    assert gradients[0].tolist() == [[[0, 20, 0, 10]]]


@parametrize_calls(DIFFERENTIABLE)
def test_vmap_rule_matches_loop(rng, op, params):
    samples = [draw_operands(rng, op, params) for _ in range(3)]
    for is_mapped in list(itertools.product([False, True], repeat=len(op.operands)))[1:]:
        calls = [
            [sample[i] if m else samples[0][i] for i, m in enumerate(is_mapped)]
            for sample in samples
        ]
        batched_params, operand_axes, result_axes = op.plan_vmap(params, 3, is_mapped)
        merged = [
            parts[0] if axis is None else np.concatenate(parts, axis)
            for parts, axis in zip(zip(*calls, strict=True), operand_axes, strict=True)
        ]
        looped = zip(*[op.run(params, call) for call in calls], strict=True)
        for out, parts, axis in zip(
            op.run(batched_params, merged), looped, result_axes, strict=True
        ):
            assert_close(out, np.concatenate(parts, axis), 1e-12)


@parametrize_calls(CALLS)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_floats_are_rounded_once(rng, op, params, dtype):
    operands = draw_operands(rng, op, params, dtype)
    wide = [a.astype(np.float32) if a.dtype == dtype else a for a in operands]
    inferred = op.infer(params, [a.shape for a in operands], [a.dtype for a in operands])
    pairs = zip(op.run(params, operands), op.run(params, wide), strict=True)
    for (out, expected), result in zip(pairs, inferred, strict=True):
        assert (out.shape, out.dtype) == result[1:]
        assert_same(out, expected if result.role.holds_indices else expected.astype(dtype))


@parametrize_calls(CALLS)
def test_invalid_operands_raise_before_any_kernel_runs(rng, monkeypatch, op, params):
    operands = draw_operands(rng, op, params)
    op.run(params, operands)
    for name in primitives.__all__:
        monkeypatch.setattr(primitives, name, lambda *_: pytest.fail("a kernel ran"))
    for i, array in enumerate(operands):
        invalid_arrays = [array[None], array.ravel()[0], array.astype(object)]
        # The first operand determines the batch size, and in most families the channel count.
        spatial = [2] if op.name != "conv_bias" and array.ndim > 3 else []
        for axis in range(array.ndim) if i else spatial:
            invalid_arrays.append(np.repeat(array, 2, axis))
        if op.params_type is Convolution and len(operands) > 1:
            invalid_arrays.append(array.astype(np.float32))
        for invalid in invalid_arrays:
            with pytest.raises((TypeError, ValueError), match="must"):
                op.run(params, [*operands[:i], invalid, *operands[i + 1 :]])


def test_results_are_inferred_from_unknown_sizes():
    info = shapes.conv_info((None, None, 9, 4), (6, 4, 3, 3), channels_last=True)
    input_shapes, float32 = [info.input_shape, (3, 3, 4, 6), None], np.dtype(np.float32)
    params = Convolution.from_geometry(info, window_first=True)
    (result,) = TABLE["conv"].infer(params, input_shapes, [float32, float32, None])
    assert result[1:] == ((None, None, 7, 6), float32)


def test_conv_flops_equal_twice_outputs_times_filter_size():
    output_count = 2 * 6 * math.prod(axis.count for axis in AXES)
    for name in "conv", "conv_input", "conv_weight":
        assert TABLE[name].count_flops(PARAMS[0], (2,)) == 2 * output_count * 2 * 6


@pytest.mark.parametrize("border", shapes.BORDERS)
@pytest.mark.parametrize("size", [1, 2, 5])
def test_border_indices_match_numpy_pad(border, size):
    mode = {"mode": "constant", "constant_values": -1} if border == "zeros" else {"mode": border}
    indices = shapes.get_border_indices(np.arange(-13, size + 13), size, border, np.where)
    assert_same(indices, np.pad(np.arange(size), 13, **mode))


def test_is_causal_detects_causal_axes():
    def is_causal(sizes, window, padding):
        return shapes.is_causal(shapes.resolve_axes(sizes, window, 1, padding, 2))

    assert is_causal((9, 9), 3, "causal") and is_causal((9, 9), 3, [(4, 0), 2])
    assert is_causal((9,), 3, 0) and is_causal((1, 9), (1, 3), 0)
    assert not is_causal((9, 9), 3, "full") and not is_causal((9, 9, 9), (1, 3, 3), "same")


@pytest.mark.parametrize("border", ["wrap", "reflect", "symmetric"])
@pytest.mark.parametrize("name", ["conv", "conv_input", "conv_weight", "unfold", "fold"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_single_border_period_matches_full_padding(rng, monkeypatch, name, border, channels_last):
    op, axes = (
        TABLE[name],
        shapes.resolve_axes((3, 4), (2, 19), (2, 1), [(31, 26), (20, 13)], (3, 1)),
    )
    params = op.params_type(axes, *[2] * (1 + (op.params_type is Convolution)), border=border)
    params = params._replace(channels_last=channels_last)
    operands = draw_operands(rng, op, params)
    (expected,) = op.run(params, operands)
    monkeypatch.setattr(periodic, "_MAX_PERIODS", 1)
    monkeypatch.setattr(periodic, "reduce_to_one_period", periodic.reduce_to_one_period.__wrapped__)
    assert periodic.reduce_to_one_period(params, (1, 1, *[axis.count for axis in axes]))[0] != axes
    assert_close(op.run(params, operands)[0], expected, 1e-12)
