"""Tensors on other devices run on native ops, and match the kernels' results."""

import copy

import pytest
import torch
import voxwin_torch.functional as VF
from pytorch.cases import (
    Extensions,
    assert_same_training_step,
    each_case,
    make_native_and_converted,
    run_with_gradients,
)
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def get_metadata(tensors):
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


@each_case
def test_meta_and_fake_tensors_get_correct_metadata(case):
    expected = get_metadata(run_with_gradients(case.call, case.make_inputs()))
    on_meta = run_with_gradients(case.call, case.make_inputs(device="meta"))
    assert get_metadata(on_meta) == expected and on_meta[0].is_meta
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert get_metadata(run_with_gradients(case.call, case.make_inputs())) == expected


def test_lowered_model_matches_native_exactly(force_lowering):
    force_lowering()
    assert_same_training_step(
        *make_native_and_converted(), torch.randn(2, 1, 6, 6, 6), rtol=0, atol=0
    )


@needs_cuda
@each_case
def test_cuda_values_and_gradients_match_cpu(case):
    inputs = case.make_inputs()
    on_gpu = run_with_gradients(case.call, [x.cuda() for x in inputs])
    assert all(tensor.is_cuda for tensor in on_gpu)
    assert_close(on_gpu, run_with_gradients(case.call, inputs), check_device=False)


@needs_cuda
@each_case
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_cuda_half_precision_matches_cpu(case, dtype):
    inputs, tolerance = case.make_inputs(dtype), 4 * torch.finfo(dtype).eps
    on_gpu = case.call(*[x.cuda() for x in inputs])
    assert_close(on_gpu.cpu(), case.call(*inputs), rtol=tolerance, atol=tolerance)


@needs_cuda
@pytest.mark.parametrize(
    "dtype",
    [torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int64, torch.uint64],
    ids=str,
)
def test_cuda_bool_and_integers_match_cpu(dtype):
    def run_calls(x):
        pooled = VF.min_pool2d(x, 3, 2, "same", return_indices=True)
        return [
            pooled,
            VF.max_unpool2d(*pooled, 3, 2, "same", x.shape),
            VF.max_pool2d(x, 2),
            VF.median_pool2d(x, 3, 1, 1),
            VF.adaptive_max_pool2d(x, 3),
            VF.fold(VF.unfold(x, 3, 1, 1), x.shape[2:], 3, 1, 1),
        ]

    x = torch.randint(-3, 4, (2, 2, 7, 6)).to(dtype)
    assert_close(run_calls(x.cuda()), run_calls(x), check_device=False)


@needs_cuda
@pytest.mark.parametrize("pool", [VF.max_pool3d, VF.min_pool3d, VF.median_pool3d])
def test_cuda_ties_nans_and_infinities_match_cpu(pool):
    weights = torch.tensor([20.0, 4, 4, 20, 1]).multinomial(840, True)
    x = torch.tensor([-torch.inf, 0, 1, torch.inf, torch.nan])[weights].view(2, 2, 5, 6, 7)
    on_cpu, on_gpu = (pool(t, 2, 1, "full", return_indices=True) for t in (x, x.cuda()))
    assert_close(on_gpu, on_cpu, equal_nan=True, check_device=False)


@needs_cuda
def test_converted_model_moves_to_cuda_and_back():
    native, converted = (model.double() for model in make_native_and_converted())
    x = torch.randn(2, 1, 8, 8, 8, dtype=torch.float64)
    assert_same_training_step(native.cuda(), converted.cuda(), x.cuda())
    compiled = torch.compile(converted, fullgraph=True, backend="aot_eager")
    assert_same_training_step(native, compiled, x.cuda())
    assert_same_training_step(native.cpu(), converted.cpu(), x)


@needs_cuda
def test_cuda_autocast_matches_native():
    native, converted = (model.cuda() for model in make_native_and_converted())
    x, extended = torch.randn(2, 1, 8, 8, 8, device="cuda"), Extensions().cuda()
    with torch.autocast("cuda"):
        assert_close(converted(x), native(x))
        assert extended.others[0](x[..., 0]).dtype == torch.float16


@needs_cuda
def test_cuda_extension_layers_match_cpu():
    model, x = Extensions().double(), torch.randn(2, 1, 9, 12, dtype=torch.float64)
    assert_close(copy.deepcopy(model).cuda()(x.cuda()).cpu(), model(x))
