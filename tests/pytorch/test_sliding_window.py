"""``map_patches`` compared with MONAI's sliding window and nnU-Net's weights."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from monai.data import MetaTensor, decollate_batch, list_data_collate
from monai.inferers import sliding_window_inference
from monai.transforms import Resize
from scipy import ndimage
from torch.testing import assert_close

import voxwin

AFFINE = torch.tensor([[0, 2, 0, 5], [-1, 0, 0, 7], [0, 0.5, 3, -9], [0, 0, 0, 1]]).double()


@pytest.fixture(scope="module")
def manual():
    page = (Path(__file__).parents[2] / "docs" / "large-volumes.md").read_text("utf-8")
    names = {"np": np}
    exec(re.search(r"(def bell.*?)\nvoxwin", page, re.DOTALL)[1], names)
    return names


@pytest.mark.parametrize("mode", ["constant", "gaussian"])
@pytest.mark.parametrize(
    ("shape", "window", "overlap"),
    [((2, 1, 23, 20, 31), (8, 11, 16), 0.5), ((1, 2, 50, 37), (32, 16), 0.25)],
)
def test_documented_weights_match_monai(manual, shape, window, overlap, mode):
    def model(patches):
        return patches.cumsum(2).cumsum(-1)

    torch.manual_seed(0)
    x, stride = torch.randn(shape), [int(n * (1 - overlap)) for n in window]
    weights = manual["monai_weights"](window) if mode == "gaussian" else None
    expected = sliding_window_inference(x, window, 4, model, overlap, mode)
    assert_close(voxwin.map_patches(model, x, window, stride, weights=weights), expected)


def test_scaled_outputs_match_monai(manual):
    def model(patches):
        y = patches.cumsum(2).cumsum(3)
        return {"down": y[..., ::2, ::2].clone(), "up": y.repeat_interleave(2, 3)}

    torch.manual_seed(0)
    x, weights = torch.randn(1, 2, 38, 26), manual["monai_weights"]((16, 16))
    out = voxwin.map_patches(model, x, 16, weights=weights, crop=0)
    for key, result in out.items():
        expected = sliding_window_inference(
            x, 16, 4, lambda p, key=key: model(p)[key], 0.5, "gaussian"
        )
        assert_close(result, expected)


@pytest.mark.parametrize("window", [(32, 40, 28), (17, 64)])
def test_documented_weights_match_nnunet(manual, window):
    """nnU-Net blurs a unit impulse with SciPy."""
    impulse = np.zeros(window)
    impulse[tuple(n // 2 for n in window)] = 1
    blurred = ndimage.gaussian_filter(impulse, np.divide(window, 8), mode="constant")
    expected = (10 * blurred / blurred.max()).astype(np.float16)
    expected[expected == 0] = expected[expected > 0].min()
    np.testing.assert_array_equal(manual["nnunet_weights"](window), expected)


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_map_patches_updates_meta_tensor_affine(needs_gradient):
    def model(patches):
        assert type(patches) is torch.Tensor
        return patches * gain, patches[:, :, ::2].repeat_interleave(3, 4) * gain

    gain = torch.ones((), requires_grad=needs_gradient)
    scans = [
        MetaTensor(torch.rand(1, 8, 10, 12), AFFINE * n, {"name": f"scan {n}"}) for n in (1, 2)
    ]
    x = list_data_collate(scans)
    same, scaled = voxwin.map_patches(model, x, 4, crop=0)
    assert type(same) is type(scaled) is MetaTensor
    assert same.requires_grad == needs_gradient
    assert_close(same.as_tensor(), x.as_tensor())
    assert same.affine.equal(x.affine)
    for scan, result in zip(scans, decollate_batch(scaled), strict=True):
        assert result.meta["name"] == scan.meta["name"]
        assert_close(result.affine, Resize(result.shape[1:])(scan).affine)
    same.affine[:], same.meta["name"][0] = 0, ""
    assert x.affine[0].equal(AFFINE) and x.meta["name"][0] == "scan 1"


def test_map_patches_copies_metadata_to_out():
    x, out = MetaTensor(torch.rand(1, 1, 5, 6, 7), AFFINE), MetaTensor(torch.empty(1, 1, 5, 6, 7))
    assert voxwin.map_patches(torch.neg, x, 4, out=out) is out
    assert out.affine.equal(AFFINE)
    assert_close(out.as_tensor(), -x.as_tensor())
