"""Results reuse the storages of freed ones, and stay ordinary tensors."""

import pytest
import torch
import torch.nn.functional as F
import voxwin_torch as vt
import voxwin_torch.functional as VF
from pytorch.cases import to_channels_last
from torch.testing import assert_close

import voxwin

SHAPE = (1, 4, 256, 256)


@pytest.fixture(autouse=True)
def release_cached_memory():
    voxwin.release_memory()


def allocate_result(value):
    return VF.max_pool2d(torch.full(SHAPE, float(value)), 1)


def test_freed_storage_is_reused_as_base_tensor():
    address = allocate_result(1).data_ptr()
    others = [torch.empty(SHAPE) for _ in range(4)]
    y = allocate_result(2)
    assert y.data_ptr() == address not in [other.data_ptr() for other in others]
    assert y._version == 0 and y._base is None and y.untyped_storage().nbytes() == y.nbytes
    del y
    assert voxwin.release_memory() == 2**20


HOLDERS = {
    "view": (lambda y: y[0, 1:], lambda view: view),
    "storage": (lambda y: y.untyped_storage(), lambda storage: torch.empty(0).set_(storage)),
    "slice of a storage": (lambda y: y.untyped_storage()[64:], lambda s: torch.empty(0).set_(s)),
    "DLPack": (torch.utils.dlpack.to_dlpack, torch.from_dlpack),
    "NumPy": (lambda y: y.numpy(), torch.from_numpy),
    "copy on write": (lambda y: y._lazy_clone(), lambda clone: clone),
    "graph": (
        lambda y: torch.ones((), requires_grad=True) * y,
        lambda out: out.grad_fn._saved_other,
    ),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_referenced_storage_is_not_reused(name):
    hold, read = HOLDERS[name]
    held = hold(allocate_result(1))
    later = [allocate_result(2) for _ in range(2)]
    assert (read(held) == 1).all() and (later[0] == 2).all()


@pytest.mark.parametrize(
    "change",
    [
        torch.Tensor.share_memory_,
        torch.Tensor.numpy,
        lambda y: y.resize_(2, *SHAPE),
        lambda y: y.untyped_storage().resize_(0),
    ],
)
def test_modified_storage_is_not_reused(change):
    change(allocate_result(1))
    y = allocate_result(2)
    assert not y.is_shared() and y.untyped_storage().nbytes() == y.nbytes
    assert (y.resize_(2, *SHAPE)[0] == 2).all()


OUT_VARIANT_CALLS = [
    F.relu,
    F.silu,
    lambda x: F.leaky_relu(x, 0.3),
    lambda x: F.elu(x, 2.0),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: torch.cat([x, x.contiguous().double()], 1),
    lambda x: torch.cat([x, x]),
    lambda x: F.pad(x[None], (1, 0, 0, 2, 0, 0), "replicate"),
]


@pytest.mark.parametrize("layout", [torch.clone, to_channels_last, lambda x: x.mT])
@pytest.mark.parametrize("call", OUT_VARIANT_CALLS)
def test_native_ops_use_caching_allocator_under_enable(call, layout):
    x = layout(torch.randn(SHAPE)).requires_grad_()

    def run_step():
        y = call(x)
        return y.detach(), *torch.autograd.grad(y, x, y.detach())

    expected = run_step()
    with vt.enable():
        for _ in range(3):
            assert_close(run_step(), expected, rtol=0, atol=0, check_stride=True)
    assert voxwin.release_memory() >= expected[0].nbytes
