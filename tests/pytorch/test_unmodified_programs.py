"""Programs behave under ``enable()``, ``fuse_calls()`` and the backend as without voxwin."""

import contextlib
import copy
import os
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import voxwin_torch as vt
from portable import needs_linux, run_python
from pytorch.cases import to_channels_last
from pytorch.random_calls import get_significant_strides
from pytorch.random_models import RandomModel
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def run_fused(function, *args):
    with torch.no_grad():
        return torch.compile(function, backend="voxwin")(*args)


def standardize(conv, x):
    return conv((x - x.mean()) / (x.std() + 1e-8))


def rescale(conv, x):
    low, high = x.amin((2, 3, 4), keepdim=True), x.amax((2, 3, 4), keepdim=True)
    return conv((x - low) / (high - low + 1e-8))


@pytest.mark.parametrize(
    "expression",
    [
        standardize,
        rescale,
        lambda conv, x: torch.sigmoid((conv(x) - 0.5) / 0.0),
        lambda conv, x: conv((x / 3 + 1000 / 3) * 1e8),
        lambda conv, x: conv(x * 1e-30 * 1e-30 * 1e30 * 1e30),
        lambda conv, x: conv((x + 1000) / 1e-42),
        lambda conv, x: conv(F.instance_norm(x) * 1e30 + 1),
    ],
)
def test_fused_arithmetic_is_accurate_on_constant_patch(expression):
    conv, x = nn.Conv3d(1, 4, 3), torch.full((1, 1, 8, 8, 8), -1000.0)
    expected = expression(copy.deepcopy(conv).double(), x.double()).float()
    unfused = expression(conv, x)
    error = (run_fused(expression, conv, x) - expected).abs().max()
    assert error <= (unfused - expected).abs().max() * 1.001 + 1e-6


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.activation = nn.Conv2d(2, 2, 3), nn.ReLU()

    def forward(self, x):
        return self.activation(self.conv(x))


HOOK_REGISTRARS = {
    "network": lambda model, hook: model.register_forward_hook(hook),
    "layer": lambda model, hook: model.conv.register_forward_hook(hook),
    "layer, before": lambda model, hook: model.activation.register_forward_pre_hook(hook),
    "global": lambda model, hook: nn.modules.module.register_module_forward_hook(hook),
    "global, before": lambda model, hook: nn.modules.module.register_module_forward_pre_hook(hook),
}


@pytest.mark.parametrize("is_second_instance", [False, True])
@pytest.mark.parametrize("name", HOOK_REGISTRARS)
@torch.no_grad()
def test_fuse_calls_sees_added_and_removed_hook(name, is_second_instance):
    def list_hook_calls():
        model, x, calls = Network(), torch.randn(1, 2, 8, 8), []
        model(x)
        model = Network() if is_second_instance else model
        with HOOK_REGISTRARS[name](model, lambda module, *_: calls.append(type(module))):
            model(x)
        model(x)
        return calls

    expected = list_hook_calls()
    with vt.fuse_calls():
        assert list_hook_calls() == expected != []


@pytest.mark.parametrize("owner", [lambda model: model, lambda model: model.activation])
@torch.no_grad()
def test_fuse_calls_sees_replaced_forward(owner):
    model, x = Network(), torch.randn(1, 2, 8, 8)
    with vt.fuse_calls():
        model(x)
        owner(model).forward = torch.neg
        result = model(x)
    assert_close(result, model(x))


@torch.no_grad()
def test_fuse_calls_preserves_numpy_calls_and_rng_streams():
    class Noisy(Network):
        def forward(self, x):
            noise = torch.from_numpy(np.random.rand(6) + np.linspace(0, 1, 6)) + random.random()
            return super().forward(x) + noise + torch.rand(6)

    def run_twice():
        for seed in np.random.seed, random.seed, torch.manual_seed:
            seed(3)
        return model(x), model(x)

    model, x = Noisy(), torch.randn(1, 2, 8, 8)
    expected = run_twice()
    with vt.fuse_calls():
        assert_close(run_twice(), expected, rtol=0, atol=1e-5)


def test_fused_loop_frees_per_iteration_temporaries():
    conv, video = nn.Conv2d(3, 1, 3), torch.randint(255, (12, 3, 720, 720), dtype=torch.uint8)

    def filter_frames(video):
        return torch.cat([conv(frame.float() / 255) for frame in video.split(1)])

    compiled = torch.no_grad()(torch.compile(filter_frames, backend="voxwin"))
    assert_close(compiled(video), filter_frames(video))
    with torch.profiler.profile(profile_memory=True) as profile:
        compiled(video)
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    peak_bytes = np.cumsum([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).max()
    frame_bytes = video[0].numel() * 4
    assert frame_bytes < peak_bytes < 9 * frame_bytes  # The results and their copy take 8 frames.


def test_small_parameter_arithmetic_does_not_split_schedule():
    layers = [nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 3)) for _ in range(3)]
    assert vt.explain(nn.Sequential(*layers), torch.randn(1, 4, 12, 12)).count("Fused") == 1


@needs_linux
@pytest.mark.parametrize("limit, usage", [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_cached_memory_does_not_exceed_rlimit(limit, usage):
    source = f"""
        import psutil, resource, torch, voxwin_torch
        voxwin_torch.enable()
        x = torch.ones(1, 1, 1024, 1024)
        torch.nn.functional.interpolate(x, scale_factor=2)
        size = psutil.Process().memory_info().{usage} + 3 * 2**27
        resource.setrlimit(resource.{limit}, (size, size))
        torch.nn.functional.interpolate(x, scale_factor=8)
        print(torch.ones(2**26).nbytes, voxwin_torch.call_counts().ran)
    """
    assert run_python(source) == f"{2**28} 2"


CONTEXTS = {
    "none": contextlib.nullcontext,
    "enable": vt.enable,
    "flop counter": lambda: FlopCounterMode(display=False),
}


@pytest.mark.parametrize(
    "outer, forward, backward",
    [
        ("none", "enable", "none"),
        ("none", "none", "enable"),
        ("enable", "flop counter", "none"),
        ("enable", "none", "flop counter"),
    ],
)
@pytest.mark.parametrize("is_converted", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_checkpoint_recomputes_in_another_context(rank, is_converted, outer, forward, backward):
    names = {"Conv": (2, 4, 3), "InstanceNorm": (4, 1e-5, 0.1, True), "MaxPool": (2,)}
    names |= {"BatchNorm": (4,), "AvgPool": (2,)}
    layers = [getattr(nn, f"{name}{rank}d")(*args) for name, args in names.items()]
    model = nn.Sequential(*layers, nn.GroupNorm(2, 4), nn.Upsample(scale_factor=2)).double()
    x = torch.randn(2, 2, *[14] * rank, dtype=torch.float64, requires_grad=True)
    expected = torch.autograd.grad(model(x).sin().sum(), x)
    model = vt.convert(model) if is_converted else model
    with CONTEXTS[outer]():
        with CONTEXTS[forward]():
            loss = checkpoint(model, x, use_reentrant=False).sin().sum()
        with CONTEXTS[backward]():
            loss.backward()
    assert_close((x.grad,), expected)


def create_strided(shape, strides):
    return torch.empty_strided(shape, strides).normal_()


def normalize_batch(x):
    return F.batch_norm(x, torch.zeros(x.shape[1]), torch.ones(x.shape[1]))


LAYOUT_CASES = {
    "batch norm, transposed": lambda: (normalize_batch, torch.randn(2, 9, 4).transpose(1, 2)),
    "batch norm, odd batch stride": lambda: (
        normalize_batch,
        create_strided((1, 4, 5, 6), (4, 1, 24, 4)),
    ),
    "sum with a transposed operand": lambda: (
        lambda x: x.mT + F.max_pool2d(x, 1),
        torch.randn(2, 3, 6, 6),
    ),
    "replicate padding": lambda: (
        lambda x: F.conv2d(F.pad(x, [1] * 4, "replicate"), torch.ones(4, 3, 3, 3)),
        to_channels_last(torch.randn(2, 3, 6, 6)),
    ),
    "conv1d, one channel last": lambda: (
        F.conv1d,
        torch.randn(2, 30, 1).transpose(1, 2),
        torch.randn(4, 1, 3),
    ),
    "conv_transpose3d, last axis of 1": lambda: (
        lambda x, weight: F.conv_transpose3d(x, weight, stride=2),
        torch.randn(2, 4, 6, 6, 1),
        to_channels_last(torch.randn(4, 3, 2, 2, 2)),
    ),
    "conv_transpose3d, output padding of a stride": lambda: (
        lambda x, weight: F.conv_transpose3d(x, weight, dilation=2, output_padding=1),
        torch.randn(2, 4, 6, 6, 6),
        to_channels_last(torch.randn(4, 3, 2, 2, 2)),
    ),
}


@pytest.mark.parametrize("name", LAYOUT_CASES)
def test_result_strides_match_native(name):
    function, *args = LAYOUT_CASES[name]()
    expected = function(*args)
    with vt.enable():
        eager = function(*args)
    for result in eager, run_fused(function, *args):
        assert_close(result, expected)
        assert get_significant_strides(result) == get_significant_strides(expected)


@pytest.mark.parametrize("seed", range(400, 408))
@torch.no_grad()
def test_fused_model_strides_match_native_for_any_axis_order(seed):
    model = RandomModel(seed)
    order = random.Random(seed).sample(range(len(model.shape)), len(model.shape))
    x = torch.empty_permuted(model.shape, order).normal_()
    results, expected = run_fused(model, x.clone()), model(x.clone())
    assert list(map(get_significant_strides, results)) == list(
        map(get_significant_strides, expected)
    )


def test_layout_follows_the_onednn_setting():
    x, weight = to_channels_last(torch.randn(2, 4, 6, 6, 6)), torch.randn(4, 4, 3, 3, 3)
    for is_enabled in True, False:
        with torch.backends.mkldnn.flags(is_enabled, allow_tf32=None):
            expected = F.conv3d(x, weight)
            with vt.enable():
                assert F.conv3d(x, weight).stride() == expected.stride()


def test_integer_promotion_follows_the_default_dtype():
    x = torch.ones(1, 4, 256, 256, dtype=torch.int32)
    try:
        with vt.enable():
            for dtype in torch.float32, torch.float64, torch.float32:
                torch.set_default_dtype(dtype)
                assert x.clamp_min(0.1).dtype == x.clamp_min(0.1).dtype == dtype
    finally:
        torch.set_default_dtype(torch.float32)


@needs_linux
@pytest.mark.parametrize("imports", ["torch, voxwin", "voxwin, torch"])
def test_openmp_binding_does_not_limit_thread_count_or_worker_affinity(imports):
    source = f"""
        import os, numpy, {imports}
        list_threads = lambda: set(os.listdir("/proc/self/task"))
        print(voxwin.get_num_threads())
        voxwin.set_num_threads(2)
        own_cpus, before = os.sched_getaffinity(0), list_threads()
        voxwin.max_pool(numpy.ones((4, 4, 256, 256)), 3, 1)
        (worker,) = list_threads() - before
        print(len(os.sched_getaffinity(int(worker))), os.sched_getaffinity(0) == own_cpus)
    """
    expected = run_python("import voxwin; print(voxwin.get_num_threads())", OMP_NUM_THREADS="")
    output = run_python(source, OMP_PROC_BIND="true", OMP_NUM_THREADS="")
    assert output.split() == [expected, str(os.process_cpu_count()), "True"]
