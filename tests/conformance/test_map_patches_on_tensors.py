"""``map_patches`` takes tensors although the core never imports PyTorch."""

import itertools

import numpy as np
import pytest
import torch
import zarr
from torch.autograd import forward_ad

import voxwin
from voxwin.tiling.accumulators import Accumulator


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("border", voxwin.shapes.BORDERS)
def test_tensor_results_match_numpy_results(rng, border, channels_last):
    def fn(patches):
        return patches.cumsum(1).cumsum(2).cumsum(3)

    x = rng.normal(size=(2, 3, 11, 3))
    options = {"weights": "gaussian", "border": border, "channels_last": channels_last}
    expected = torch.from_numpy(voxwin.map_patches(fn, x, 8, 3, **options))
    torch.testing.assert_close(voxwin.map_patches(fn, torch.tensor(x), 8, 3, **options), expected)


def test_gradients_reach_the_input_and_the_model():
    torch.manual_seed(0)
    x, weight = (
        torch.randn(s, dtype=torch.float64, requires_grad=True)
        for s in [(1, 1, 5, 7), (2, 1, 3, 3)]
    )

    def run_map_patches(x, weight):
        def model(patches):
            return torch.conv2d(patches, weight, padding=1).tanh()

        return voxwin.map_patches(model, x, 4, weights="hann")

    assert torch.autograd.gradcheck(run_map_patches, (x, weight), fast_mode=True)
    assert torch.autograd.gradgradcheck(run_map_patches, (x, weight), fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.bfloat16])
def test_narrow_results_blend_in_float32(dtype):
    x = torch.full((9, 10), 200).to(dtype)
    torch.testing.assert_close(voxwin.map_patches(torch.clone, x, (4, 4)), x.float())


def test_result_stays_on_the_input_device():
    out = voxwin.map_patches(torch.sin, torch.empty(1, 2, 9, device="meta"), 4, weights="hann")
    assert (out.shape, out.device.type) == ((1, 2, 9), "meta")


def test_out_may_be_a_tensor_or_a_memory_map(tmp_path):
    x = torch.arange(20.0)
    for out in torch.empty(20), np.lib.format.open_memmap(tmp_path / "out.npy", "w+", "f8", (20,)):
        assert voxwin.map_patches(torch.neg, x, (8,), out=out) is out
        assert out.tolist() == (-x).tolist()
    with pytest.raises(ValueError, match="out must not share memory"):
        voxwin.map_patches(torch.neg, x, (8,), out=x[:])


def test_out_aliasing_the_input_tensor_is_rejected(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "f8", (20,))
    x[:] = 1
    second_mapping = np.load(tmp_path / "x.npy", mmap_mode="r+")
    for source, out in [
        (torch.from_numpy(x[4:]), x[:16]),
        (torch.from_numpy(x), second_mapping),
        (torch.from_numpy(x), torch.from_numpy(second_mapping)),
    ]:
        with pytest.raises(ValueError, match="out must not share memory or a file with x"):
            voxwin.map_patches(torch.neg, source, (8,), out=out)
    tensor = torch.from_numpy(x)
    voxwin.map_patches(torch.neg, tensor[:10], (8,), out=tensor[10:])
    assert x.tolist() == [1] * 10 + [-1] * 10


def test_masked_fn_result_is_rejected():
    with pytest.raises(ValueError, match="fn's result has masked elements"):
        voxwin.map_patches(lambda p: np.ma.log(p.numpy()), torch.zeros(8), (4,))


@pytest.mark.parametrize("weights", [None, "gaussian"])
@pytest.mark.parametrize("border", ["zeros", "reflect"])
def test_blend_with_gradients_matches_the_kernel(weights, border):
    torch.manual_seed(0)
    x, conv, batches = torch.randn(2, 1, 3, 21), torch.nn.Conv2d(1, 3, 3), itertools.count()

    def model(patches):
        y = conv(patches).cumsum(3)
        return {"full": y, "half": y[..., ::2, ::2]}

    def alternate_grad_mode(patches):
        with torch.set_grad_enabled(next(batches) % 2 == 1):
            return model(patches)

    options = {"crop": 1, "weights": weights, "border": border, "batch_size": 3}
    with torch.no_grad():
        expected = voxwin.map_patches(model, x, 10, **options)
    for fn in model, alternate_grad_mode:
        out = voxwin.map_patches(fn, x, 10, **options)
        assert out["full"].requires_grad and out["half"].requires_grad
        torch.testing.assert_close(out, expected)


def test_forward_ad_and_func_grad_are_supported():
    def run_map_patches(x):
        return voxwin.map_patches(torch.square, x, (4,), weights="hann")

    x = torch.arange(11.0)
    with forward_ad.dual_level():
        dual = run_map_patches(forward_ad.make_dual(x, torch.ones(11)))
        torch.testing.assert_close(forward_ad.unpack_dual(dual).tangent, 2 * x)
    torch.testing.assert_close(torch.func.grad(lambda x: run_map_patches(x).sum())(x), 2 * x)


def test_plain_tensors_are_blended_by_the_kernel(monkeypatch):
    monkeypatch.setattr(
        Accumulator, "_add_with_library_ops", lambda *_: pytest.fail("PyTorch blended it")
    )
    x = torch.randn(1, 5, 9, 20)
    with torch.inference_mode():
        out = voxwin.map_patches(lambda p: p.to(memory_format=torch.channels_last), x, 6)
    torch.testing.assert_close(out, x)


def test_writing_out_increments_its_autograd_version():
    out, weight = torch.ones(8), torch.ones(8, requires_grad=True)
    loss = (out * weight).sum()
    voxwin.map_patches(torch.neg, torch.ones(8), (4,), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_model_results_are_written_to_a_zarr_output():
    x, model = torch.randn(1, 1, 9, 20), torch.nn.Conv2d(1, 2, 1)
    out = voxwin.map_patches(model, x, 6, out=zarr.zeros((1, 2, 9, 20), dtype="f4"))
    torch.testing.assert_close(torch.tensor(out[...]), model(x))
