import subprocess
import sys

import numpy as np
import pytest
import torch
import voxwin_torch as vt
import voxwin_torch.functional as VF
from pytorch.cases import each_case

X, W = torch.ones(1, 2, 5, 5), torch.ones(4, 2, 3, 3)
INDICES = torch.zeros(1, 2, 5, 5, dtype=torch.int64)
PATCHES = torch.ones(1, 8, 16)

VALUE_ERROR_CASES = [
    (lambda: VF.conv3d(X[0], W), "rank 5, or 4 without a batch axis, but has rank 3"),
    (lambda: VF.conv2d(X, W[0]), "weight must have x's rank 4"),
    (lambda: VF.conv2d(X, W[:, :1]), "2 channels.*expects 1"),
    (lambda: VF.conv2d(X, W, groups=3), "groups=3 does not divide the 4"),
    (lambda: VF.conv2d(X, W, torch.ones(3)), r"bias must have shape \(4,\)"),
    (lambda: VF.conv2d(X, W, stride=(1, 0)), "stride on axis 1 must be at least 1, got 0"),
    (lambda: VF.conv2d(X, W, dilation=3), "axis 0 spans 7 elements, more than the input's 5"),
    (lambda: VF.conv2d(X, W, padding="sane"), "padding must be one of"),
    (lambda: VF.conv2d(X, W, padding_mode="mirror"), "padding_mode must be one of"),
    (lambda: VF.conv2d(X, W, method="fft"), "method must be one of"),
    (lambda: VF.conv_transpose2d(X, W[:2], output_padding=1), "output_padding on axis 0"),
    (lambda: VF.max_pool2d(X, -1), "kernel_size on axis 0 must be at least 1, got -1"),
    (lambda: VF.max_pool2d(X, 2**62, padding="same"), "kernel_size on axis 0 must be at most"),
    (lambda: VF.max_pool2d(X, (2, 2, 2)), "kernel_size has 3 entries for 2"),
    (lambda: VF.max_pool2d(X, 2, padding=2**40), "padding on axis 0 must be at most"),
    (lambda: VF.max_pool2d(X, 2, ceil_mode=True, rounding="round"), "not both"),
    (lambda: VF.avg_pool2d(X, 2, rounding="up"), "rounding must be one of"),
    (lambda: VF.avg_pool2d(X, 2, divisor_override=0), "divisor_override must not be 0"),
    (lambda: VF.lp_pool2d(X, 0, 2), "norm_type must not be 0"),
    (lambda: VF.adaptive_avg_pool2d(X, -1), "output_size on axis 0"),
    (lambda: VF.global_avg_pool(X[0, 0]), "input must be .* but has rank 2"),
    (lambda: VF.max_unpool2d(X, INDICES[..., 1:], 2), r"indices must have shape \(1, 2, 5, 5\)"),
    (lambda: VF.max_unpool2d(X, INDICES + 100, 2), "indices"),
    (lambda: VF.max_unpool2d(X, INDICES, 2, output_size=(10, 12)), "12 on axis 1 pools to 6"),
    (lambda: VF.unfold(X, (2,) * 4), "1 to 3 axes"),
    (lambda: VF.fold(PATCHES, 6, 2), r"grid of \(16,\)"),
    (lambda: VF.fold(PATCHES[:, 1:], 5, 2, weights="hann"), "7 channels"),
    (lambda: VF.fold(PATCHES, 5, 2, reduce="max"), "reduce must be one of"),
    (lambda: VF.fold(PATCHES, 5, 2, weights=torch.ones(4)), r"window's shape \(2, 2\)"),
    (lambda: VF.fold(PATCHES, 5, 2, weights=-torch.ones(2, 2)), "not negative"),
    (lambda: VF.images2neibs(X, 2), "must tile axis 0"),
    (lambda: VF.neibs2images(X[0, 0], 2, (1, 1, 4, 4)), r"must have shape \(4, 4\)"),
    (lambda: VF.extract_image_patches(X, 2, 1, 1, "same"), "auto_pad must be one of"),
    (lambda: VF.bias_add(X, torch.ones(5)), "size 5 on axis 1"),
    (lambda: vt.Conv2d(1, 1, 3, padding="sane"), "padding must be one of"),
    (lambda: vt.Conv2d(1, 1, 3, padding_mode="mirror"), "padding_mode must be one of"),
    (lambda: vt.convert(torch.nn.ReLU(), method="fft"), "method must be one of"),
]
TYPE_ERROR_CASES = [
    (lambda: VF.conv2d(np.ones(3), W), "input must be a tensor, got ndarray"),
    (lambda: VF.conv2d(X, None), "weight must be a tensor"),
    (lambda: VF.conv2d(X, W.double()), "weight is torch.float64, but input is torch.float32"),
    (lambda: VF.conv2d(X > 0, W > 0), "got torch.bool"),
    (lambda: VF.max_pool2d(X.cfloat(), 2), "got torch.complex64"),
    (lambda: VF.avg_pool2d(X.byte(), 2), "got torch.uint8"),
    (lambda: VF.lp_pool2d(X, "2", 2), "norm_type must be a number"),
    (lambda: VF.max_unpool2d(X, X, 2), "indices must be one of int64, int32"),
    (lambda: VF.max_unpool2d(X, INDICES, 2, output_size=(10.0, 10)), "output_size on axis 0"),
    (lambda: VF.fold(PATCHES, (5.0, 5), 2), "output_size on axis 0 must be an integer"),
    (lambda: VF.neibs2images(torch.ones(4, 4), 2, (1, 1, 4.0, 4)), "original_shape on axis 2"),
    (lambda: vt.convert({}), "model must be a torch.nn.Module, got dict"),
]


@pytest.mark.parametrize(
    ("call", "message"), VALUE_ERROR_CASES, ids=[case[1] for case in VALUE_ERROR_CASES]
)
def test_invalid_value_raises_value_error(call, message):
    with pytest.raises(ValueError, match=message) as exc_info:
        call()
    assert isinstance(exc_info.value, RuntimeError) or "vt" in call.__code__.co_names


@pytest.mark.parametrize(
    ("call", "message"), TYPE_ERROR_CASES, ids=[case[1] for case in TYPE_ERROR_CASES]
)
def test_invalid_type_raises_type_error(call, message):
    with pytest.raises(TypeError, match=message) as exc_info:
        call()
    assert isinstance(exc_info.value, RuntimeError) or "vt" in call.__code__.co_names


@pytest.mark.parametrize("invalid", [1.0, True, (1, 1.0), [True, 1]])
def test_call_cache_distinguishes_equal_values_of_different_types(invalid):
    for valid in (1, (1, 1), [1, 1]):
        VF.max_pool2d(X, 2, valid)
    with pytest.raises(TypeError, match=r"stride on axis . must be an integer"):
        VF.max_pool2d(X, 2, invalid)


@pytest.mark.filterwarnings("ignore:.*MaskedTensor")
@each_case
def test_masked_inputs_are_rejected(case):
    inputs = case.make_inputs(requires_grad=False)
    for i, tensor in enumerate(inputs):
        for masked, message in [
            (torch.masked.masked_tensor(tensor, tensor > 0), "masked: fill"),
            (np.ma.masked_less(tensor.numpy(), 0), "must be a tensor, got MaskedArray"),
        ]:
            with pytest.raises(TypeError, match=message):
                case.call(*inputs[:i], masked, *inputs[i + 1 :])


@pytest.mark.filterwarnings("ignore:.*MaskedTensor")
def test_masked_indices_and_fold_weights_are_rejected():
    with pytest.raises(TypeError, match="indices is masked"):
        VF.max_unpool2d(X, torch.masked.masked_tensor(INDICES, INDICES > 0), 2)
    with pytest.raises(TypeError, match="weights is masked"):
        VF.fold(PATCHES, 5, 2, weights=torch.masked.masked_tensor(torch.eye(2), torch.eye(2) > 0))


def test_import_error_names_missing_extra():
    script = "import sys; sys.modules['torch'] = None; import voxwin_torch"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ImportError" in process.stderr and "voxwin[torch]" in process.stderr
