import copy

import pytest
import torch
import voxwin_torch as vt
from monai.data import MetaTensor
from monai.networks import nets
from pytorch.cases import assert_same_training_step, make_native_and_converted
from torch.testing import assert_close


@pytest.mark.parametrize(
    "build",
    [
        lambda: nets.BasicUNet(features=(2, 2, 2, 4, 4, 2)),
        lambda: nets.DynUNet(3, 1, 2, [3] * 3, [1, 2, 2], [2, 2], filters=[2, 4, 4]),
        lambda: nets.SegResNet(init_filters=2, norm="instance", blocks_down=(1, 1), blocks_up=(1,)),
        lambda: nets.ResNet("basic", [1] * 4, [2, 4, 4, 8], n_input_channels=1, num_classes=2),
    ],
    ids=["BasicUNet", "DynUNet", "SegResNet", "ResNet"],
)
def test_convert_covers_all_layers_of_monai_networks(build):
    native = build().double()
    converted = vt.convert(copy.deepcopy(native))
    assert not vt.report(converted).left
    assert_same_training_step(converted, native, torch.randn(1, 1, 16, 16, 32, dtype=torch.float64))


def test_meta_tensor_keeps_class_and_metadata():
    native, converted = make_native_and_converted()
    x = MetaTensor(torch.randn(1, 1, 6, 6, 6), affine=torch.eye(4) * 2)
    out = converted(x)
    assert type(out) is MetaTensor and out.affine.equal(x.affine)
    assert_close(out, native(x))
    assert type(out.grad_fn.next_functions[0][0]).__name__ == "VoxwinConvBackward"
    out.sum().backward()
    assert all(type(parameter.grad) is torch.Tensor for parameter in converted.parameters())
