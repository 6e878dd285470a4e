"""PyTorch's own samples for these operators, in values and gradients."""

import pytest
import torch
import torch.nn.functional as F
import voxwin_torch as vt
import voxwin_torch.functional as VF
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db


def get_short_name(info):
    return info.name.removeprefix("nn.functional.")


INFOS = [i for i in op_db if i.name.startswith("nn.functional.") and hasattr(VF, get_short_name(i))]
SUPPORTED_MODES = ("nearest", "nearest-exact", "linear", "bilinear", "trilinear")
INFOS = [
    i for i in INFOS if get_short_name(i) != "interpolate" or i.variant_test_name in SUPPORTED_MODES
]
each_info = pytest.mark.parametrize("info", INFOS, ids=lambda info: info.formatted_name)


def run_sample(function, sample):
    out = function(sample.input, *sample.args, **sample.kwargs)
    values, *indices = out if isinstance(out, tuple) else (out,)
    if not values.requires_grad:
        return values, indices
    arguments = (sample.input, *sample.args, *sample.kwargs.values())
    leaves = [t for t in arguments if isinstance(t, torch.Tensor) and t.requires_grad]
    projection = torch.arange(values.numel()).cos().view(values.shape).to(values.dtype)
    return values, indices, torch.autograd.grad(values, leaves, projection)


def mask_last_writes(indices, info):
    flat = indices.flatten(-int(info.name[-2]))
    return ~(flat[..., :, None] == flat[..., None, :]).triu(1).any(-1).view(indices.shape)


def test_op_db_covers_every_operator():
    assert len({get_short_name(info) for info in INFOS}) == 26


@each_info
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_samples_match_native(info, dtype):
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=True))
    assert samples
    # Sample magnitudes reach 9, so partial sums in the hundreds cancel.
    is_float32_conv = dtype == torch.float32 and "conv" in info.name
    tolerances = {"rtol": 1e-5, "atol": 1e-3} if is_float32_conv else {}
    for sample in samples:
        actual, native = (
            run_sample(getattr(module, get_short_name(info)), sample) for module in (VF, F)
        )
        if "unpool" in info.name:  # PyTorch also gives a gradient to values that are overwritten.
            mask = mask_last_writes(
                sample.args[0] if sample.args else sample.kwargs["indices"], info
            )
            native = (*native[:2], (native[2][0] * mask,))
        assert_close(
            actual, native, **tolerances, msg=lambda text, s=sample: f"{text}\n{s.summary()}"
        )


@each_info
def test_other_supported_dtypes_match_native(info):
    for dtype in info.supported_dtypes("cpu") - {torch.float32, torch.float64}:
        for _, sample in zip(range(8), info.sample_inputs("cpu", dtype), strict=False):
            actual = run_sample(getattr(VF, get_short_name(info)), sample)
            if dtype not in (torch.float16, torch.bfloat16):
                assert_close(actual, run_sample(getattr(F, get_short_name(info)), sample))
                continue
            # Some native ops round after each step; voxwin rounds once.
            float64_sample = sample.transform(lambda t: t.double() if is_float(t) else t)
            values, indices = run_sample(getattr(F, get_short_name(info)), float64_sample)
            assert_close(actual, (values.to(dtype), indices))


@each_info
def test_enable_matches_native_samples_and_errors(info):
    if get_short_name(info) not in ("unfold", "fold"):
        for sample in list(info.sample_inputs("cpu", torch.float64, requires_grad=True))[::3]:
            native = run_sample(info.op, sample)
            with vt.enable():
                assert_close(run_sample(info.op, sample), native)
    for error_input in info.error_inputs("cpu") if info.error_inputs_func else ():
        sample = error_input.sample_input
        with vt.enable(), pytest.raises(error_input.error_type, match=error_input.error_regex):
            info.op(sample.input, *sample.args, **sample.kwargs)


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()
