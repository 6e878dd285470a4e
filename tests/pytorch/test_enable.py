"""``enable()`` gives the native kernels' values, dtypes, layouts and errors."""

import concurrent.futures
import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import voxwin_torch as vt
import voxwin_torch.functional as VF
from portable import needs_fork
from pytorch.cases import assert_same_training_step, to_channels_last
from pytorch.random_calls import (
    CALL_GENERATORS,
    assert_same_outcome,
    capture_outcome,
    generate_call,
    generate_norm,
    generate_upsample,
)
from torch import nn
from torch.testing import assert_close

from voxwin.ops import fallback


@pytest.fixture(autouse=True)
def disable_on_teardown():
    yield
    vt.disable()


class Padded(nn.Conv3d):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.conv3d(F.pad(x, [1] * 6), self.weight, self.bias)


def make_network():
    return nn.Sequential(
        Padded(2, 4, 3),
        nn.InstanceNorm3d(4, affine=True, track_running_stats=True),
        nn.MaxPool3d(2),
        nn.GroupNorm(2, 4),
        nn.Upsample(scale_factor=2.0, mode="trilinear"),
        nn.Tanh(),
        nn.BatchNorm3d(4),
        nn.ConvTranspose3d(4, 2, 2, 2),
        nn.AvgPool3d(2),
    ).double()


def make_volume(*batch):
    return torch.randn(*batch, 2, 2, 4, 6, 4, dtype=torch.float64)


@pytest.mark.parametrize("generator", CALL_GENERATORS)
def test_enable_matches_native_on_random_calls(generator):
    ran = left = 0
    for seed in range(150):
        call = generate_call(generator, seed)
        expected = capture_outcome(*call)
        with vt.enable():
            assert_same_outcome(capture_outcome(*call), expected)
        ran += vt.call_counts().ran > 0
        left += vt.call_counts().left > 0 and not isinstance(expected, Exception)
    assert ran > 90 and left < 6


@pytest.mark.parametrize("generator", [generate_norm, generate_upsample])
def test_functional_matches_native_on_random_calls(generator):
    for seed in range(150):
        call = generate_call(generator, seed)
        actual, expected = capture_outcome(*call, VF), capture_outcome(*call)
        if isinstance(expected, Exception):
            assert isinstance(actual, type(expected)) and str(actual) == str(expected)
        elif generator is generate_norm or "linear" in str(call[0].__closure__[0].cell_contents):
            assert_same_outcome(actual, expected, gradient_layouts=False)
        else:  # In edge cases the native gradient is not the transpose of its forward pass.
            assert_same_outcome((actual[0], []), (expected[0], []))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layout", [torch.clone, to_channels_last])
def test_enable_matches_native_on_16_bit_convolutions(dtype, layout):
    tensors = [layout(torch.randn(2, 8, 6, 6, 6).to(dtype)), torch.randn(8, 8, 3, 3, 3).to(dtype)]
    for name in "conv3d", "conv_transpose3d":
        call = lambda f, *operands, name=name: getattr(f, name)(*operands), tensors, [True, True]
        expected = capture_outcome(*call)
        with vt.enable():
            assert_same_outcome(capture_outcome(*call), expected)
        assert vt.call_counts() == (2, 0)


@pytest.mark.parametrize("training", [True, False])
def test_enable_matches_native_training_step(training):
    model, x = make_network().train(training), make_volume()
    clone = copy.deepcopy(model)
    classes = [type(module) for module in model.modules()]

    def run_step(model):
        y = model(x)
        gradients = torch.autograd.grad(y.square().sum(), model.parameters(), create_graph=True)
        second = torch.autograd.grad(gradients[0].square().sum(), model[0].weight)
        return y, gradients, second, model.state_dict()

    expected = run_step(clone)
    with vt.enable():
        assert_close(run_step(model), expected, rtol=1e-7, atol=1e-6)
        assert [type(module) for module in model.modules()] == classes
    assert vt.call_counts().ran >= 16 and not vt.call_counts().left


def run_in_thread(model, x):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(model, x).result()


def wrap_torchscript(capture):
    def run(model, x):
        if torch.__version__ >= "2.16":
            pytest.skip("this PyTorch has no TorchScript")
        return capture(model, x)(x)

    return run


CALL_MODES = {
    "thread": run_in_thread,
    "inference mode": lambda model, x: torch.inference_mode()(model)(x),
    "vmap": lambda model, x: torch.vmap(model)(torch.stack([x, -x])),
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x.cos(),)),
    "forward mode": lambda model, x: torch.func.jacfwd(lambda s: model(s * x))(x.new_ones(())),
    "export": lambda model, x: torch.export.export(model, (x,)).module()(x),
    "compile": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True)(x),
    "script": wrap_torchscript(lambda model, x: torch.jit.script(model)),
    "trace": wrap_torchscript(lambda model, x: torch.jit.trace(model, x, check_trace=False)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("call_mode", CALL_MODES)
def test_enable_applies_in_every_call_mode(call_mode, executed_ops):
    model, x = make_network().eval(), make_volume()
    expected = CALL_MODES[call_mode](model, x)
    with vt.enable():
        assert_close(CALL_MODES[call_mode](model, x), expected)
    names = {name for name, *_ in executed_ops}
    assert names >= {"conv", "conv_input", "norm_given", "average"}
    assert "resample" in names or call_mode == "compile"  # which decomposes it


def test_contexts_nest_and_disable_restores_everything(executed_ops, recwarn):
    def get_method():
        executed_ops.clear()
        F.conv1d(torch.ones(1, 1, 4), torch.ones(1, 1, 2))
        return executed_ops[0][1].method if executed_ops else None

    def dump_dispatch_tables():
        return [torch._C._dispatch_dump(f"aten::{op}") for op in ("cat", "max_pool3d")]

    before = dump_dispatch_tables()
    with vt.enable():
        with vt.enable(method="direct"):
            assert get_method() == "direct"
        assert get_method() == "auto" and vt.call_counts() == (2, 0)
    assert get_method() is None
    vt.enable()
    with pytest.raises(ValueError, match="method must be one of"):
        vt.enable(method="fft")
    assert get_method() == "auto" and vt.call_counts() == (1, 0)
    vt.disable()
    vt.disable()
    assert get_method() is None and dump_dispatch_tables() == before and not recwarn


def test_instance_norm_reads_channels_last_in_place(executed_ops):
    x = to_channels_last(make_volume())
    with vt.enable(), torch.profiler.profile() as profile:
        assert F.instance_norm(x).is_contiguous()
    assert [name for name, *_ in executed_ops] == ["norm"]
    assert "aten::copy_" not in [event.name for event in profile.events()]


@pytest.mark.parametrize("route", ["enable", "functional"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_max_pool_backward_follows_modified_indices(route, dtype):
    x = torch.randn(1, 1, 1024, 1024).to(dtype).requires_grad_()
    if route == "enable":
        vt.enable()
    y, indices = (F if route == "enable" else VF).max_pool2d(x, 2, return_indices=True)
    indices.data.copy_(indices.flip(2) // 8)
    expected = indices.flatten().bincount(minlength=x.numel()).view(x.shape)
    assert_close(torch.autograd.grad(y.sum(), x, retain_graph=True)[0], expected.to(dtype))
    indices.data[..., 0] = x.numel()
    with pytest.raises((RuntimeError, ValueError), match="indices must be"):
        y.sum().backward()


@pytest.mark.parametrize("route", ["enable", "convert"])
def test_small_calls_and_native_bf16_fall_back(
    route, shipped_thresholds, executed_ops, monkeypatch
):
    monkeypatch.setattr(fallback, "get_cpu_flags", lambda: {"avx512_bf16"})
    model, pointwise = make_network(), nn.Conv3d(32, 32, 1)
    expected = copy.deepcopy(model)
    vt.enable() if route == "enable" else vt.convert(nn.ModuleList([model, pointwise]))
    assert_same_training_step(model, expected, make_volume(), rtol=0, atol=0)
    with torch.autocast("cpu"):
        pointwise(torch.ones(1, 32, 16, 16, 16))
    assert not executed_ops
    pointwise(torch.ones(1, 32, 16, 16, 16))
    vt.Conv1d(1, 1, 1)(torch.ones(1, 1))
    assert [name for name, *_ in executed_ops] == ["conv", "conv"]


@needs_fork
def test_enable_supports_fork_and_exits_without_warnings():
    script = """
import os, torch, voxwin_torch
voxwin_torch.enable()
x, layer = torch.ones(1, 16, 32, 32, 32), torch.nn.Conv3d(16, 16, 3)
expected = layer(x).detach().numpy()
if not os.fork():
    same = (layer(x).detach().numpy() == expected).all()
    os._exit(0 if same and voxwin_torch.call_counts().ran == 2 else 1)
assert os.wait()[1] == 0
"""
    # Python warns of PyTorch's own OpenMP threads, with or without voxwin.
    command = [sys.executable, "-W", "ignore:This process:DeprecationWarning", "-c", script]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (process.returncode, process.stderr) == (0, "")
