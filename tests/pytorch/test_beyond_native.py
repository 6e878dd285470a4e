"""Calls that PyTorch rejects or computes incorrectly, with their expected results."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import voxwin_torch.functional as VF
from torch.testing import assert_close


def make_signal(*values):
    return torch.tensor([[values]], dtype=torch.float32)


def test_unfold_supports_3d(route):
    columns = VF.unfold(torch.arange(12.0).view(1, 1, 2, 2, 3), 2)[0].T
    assert columns.tolist() == [[0, 1, 3, 4, 6, 7, 9, 10], [1, 2, 4, 5, 7, 8, 10, 11]]


def test_fold_supports_1d_and_3d(route):
    assert VF.fold(torch.ones(1, 2, 3), (4,), 2).tolist() == [[[1, 2, 2, 1]]]
    assert VF.fold(torch.ones(1, 2, 3), (1, 4, 1), (1, 2, 1)).flatten().tolist() == [1, 2, 2, 1]


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8])
def test_unfold_supports_integers(dtype, route):
    out = VF.unfold(torch.arange(6, dtype=dtype).view(1, 1, 2, 3), 2)
    assert_close(out, torch.tensor([[[0, 1], [1, 2], [3, 4], [4, 5]]], dtype=dtype))


def test_fold_mean_inverts_unfold(route):
    patches = VF.unfold(make_signal(1, 2, 3, 4), (2,))
    assert VF.fold(patches, (4,), 2).equal(make_signal(1, 4, 6, 4))
    assert VF.fold(patches, (4,), 2, reduce="mean").equal(make_signal(1, 2, 3, 4))


def test_fold_result_has_exact_size_storage():
    out = VF.fold(torch.ones(1, 144, 4096), 64, 3, padding=1)
    assert out.untyped_storage().nbytes() == out.nbytes


def test_conv_supports_same_padding_with_stride(route):
    out = VF.conv1d(make_signal(1, 2, 3, 4, 5, 6), torch.ones(1, 1, 3), stride=2, padding="same")
    assert out.equal(make_signal(6, 12, 11))


def test_avg_pool_supports_same_padding(route):
    x = make_signal(10, 20)
    assert VF.avg_pool1d(x, 3, 2, "same", count_include_pad=False).equal(make_signal(15))
    assert VF.avg_pool1d(x, 3, 2, "same").equal(make_signal(10))


def test_avg_pool3d_accepts_window_larger_than_unpadded_input(route):
    out = VF.avg_pool3d(torch.ones(1, 1, 2, 2, 2), 3, 1, 1)
    assert_close(out, torch.full((1, 1, 2, 2, 2), 8 / 27))


def test_max_pool_window_in_padding_has_no_gradient():
    x = make_signal(1, 2, 3, 4).requires_grad_()
    # Its two taps read positions -1 and 5, and PyTorch reports index 5.
    out, indices = VF.max_pool1d(x, 2, 3, 1, 6, ceil_mode=True, return_indices=True)
    assert (out.item(), indices.item()) == (-math.inf, -1)
    assert not torch.autograd.grad(out, x, torch.ones_like(out))[0].any()
    assert not VF.max_unpool1d(out, indices, 2, 3, 1, (4,), dilation=6).any()


def test_max_unpool_repeated_index_gets_one_gradient(route):
    x = make_signal(1, 8, 2).requires_grad_()
    out = VF.max_unpool1d(*VF.max_pool1d(x, 2, 1, return_indices=True), 2, 1)
    assert out.equal(make_signal(0, 8, 0))
    assert torch.autograd.grad(out.sum(), x)[0].equal(make_signal(0, 1, 0))


def test_max_pool_ceil_mode_adds_no_window_past_input(route):
    out, indices = VF.max_pool1d(make_signal(1, 2, 3, 4), 3, 6, 1, 2, True, return_indices=True)
    assert (out.item(), indices.item()) == (4, 3)


def test_conv3d_allocates_no_im2col_buffer():
    script = """
import torch, voxwin_torch.functional as VF
from portable import get_peak_memory as peak
torch.set_num_threads(1)
x, weight = torch.ones(1, 4, 64, 64, 128), torch.ones(4, 4, 3, 3, 3)
VF.conv3d(x[..., :8, :8, :8], weight)
before = peak()
VF.conv3d(x, weight, padding=1)
assert peak() - before < x.nbytes + 20 * 2**20, peak() - before
"""
    tests = Path(__file__).parents[1]
    subprocess.run([sys.executable, "-c", script], cwd=tests, check=True, timeout=300)
