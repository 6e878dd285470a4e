"""With the shipped fallback thresholds, one network mixes voxwin's kernels with native ops."""

import contextlib
import copy

import pytest
import torch
import voxwin_torch as vt
from pytorch.cases import to_channels_last
from pytorch.random_calls import get_significant_strides
from torch import nn
from torch.testing import assert_close


def build_network():
    """The first layers are above the thresholds, and those after the pools are below."""
    return nn.Sequential(
        nn.Conv3d(2, 8, 3, padding=1),
        nn.InstanceNorm3d(8, affine=True),
        nn.SiLU(),
        nn.MaxPool3d(2),
        nn.AvgPool3d(4),
        nn.Conv3d(8, 4, 1),
        nn.GroupNorm(2, 4),
        nn.ConvTranspose3d(4, 4, 2, 2),
        nn.BatchNorm3d(4),
        nn.Upsample(scale_factor=3, mode="trilinear"),
    ).double()


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("prepare_input", [torch.clone, to_channels_last])
@pytest.mark.parametrize("route", ["enable", "convert", "compile"])
def test_network_matches_native(
    route, prepare_input, is_training, shipped_thresholds, executed_ops
):
    def run_step(function, model):
        with torch.set_grad_enabled(is_training):
            y = function(x)
        gradients = torch.autograd.grad(y.sin().sum(), model.parameters()) if is_training else ()
        return y, gradients, model.state_dict()

    torch.compiler.reset()
    model = build_network().train(is_training)
    native, x = copy.deepcopy(model), prepare_input(torch.randn(2, 2, 24, 24, 16).double())
    expected = run_step(native, native)
    function = vt.convert(model) if route == "convert" else model
    function = torch.compile(model, backend="voxwin") if route == "compile" else function
    with vt.enable() if route == "enable" else contextlib.nullcontext():
        result = run_step(function, model)
    assert_close(result, expected)
    assert get_significant_strides(result[0]) == get_significant_strides(expected[0])
    if is_training or route != "compile":  # A schedule takes layers of any size.
        channel_counts = {params.channels for name, params, _ in executed_ops if name == "conv"}
        assert channel_counts == {2}
