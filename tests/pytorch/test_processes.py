"""Threads, forks, DataLoader workers and distributed training."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
import voxwin_torch.functional as VF
from portable import needs_fork
from pytorch import distributed
from pytorch.cases import CASES, run_with_gradients
from torch.testing import assert_close
from voxwin_torch import private

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def run_parallel_ops(x):
    """Large enough that the kernels, and PyTorch's ops between them, each use every thread."""
    weight = x[0, :, :3, :3].expand(8, 8, 3, 3)
    patches = VF.unfold(x, 2, stride=2)
    return [
        VF.conv2d(x, weight, padding=1),
        VF.conv_transpose2d(x, weight),
        VF.max_pool2d(x, 3, 1),
        VF.lp_pool2d(x, 2, 2),
        VF.fold(patches, x.shape[2:], 2, stride=2, weights="hann"),
        VF.bias_add(x, x[0, :, 0, 0]),
    ]


def run_children(method, function, *argument_lists):
    context = multiprocessing.get_context(method)
    children = [context.Process(target=function, args=args) for args in argument_lists]
    for process in children:
        process.start()
    for process in children:
        process.join(120)
        process.kill()
    assert [process.exitcode for process in children] == [0] * len(children)


def test_kernels_use_torch_thread_count(executed_ops):
    for threads in (1, 3):
        torch.set_num_threads(threads)
        VF.max_pool1d(torch.ones(1, 4), 2)
        assert executed_ops.pop()[2] == (threads, private.get_parallel_for())


def test_results_are_bitwise_equal_for_any_thread_count():
    x = torch.randn(2, 8, 96, 96)
    expected = run_parallel_ops(x)
    for threads in (1, 3):
        torch.set_num_threads(threads)
        assert_close(run_parallel_ops(x), expected, rtol=0, atol=0)


def test_concurrent_calls_match_serial_calls():
    jobs = [(case.call, case.make_inputs()) for case in CASES.values() for _ in range(3)]
    with ThreadPoolExecutor(8) as pool:
        concurrent_results = list(pool.map(run_with_gradients, *zip(*jobs, strict=True)))
    assert_close(concurrent_results, [run_with_gradients(*job) for job in jobs], rtol=0, atol=0)


@needs_fork
def test_forked_child_does_not_hang_after_parallel_ops():
    x = torch.randn(2, 8, 96, 96)
    expected, half = run_parallel_ops(x), x.half()
    pooled = VF.max_pool2d(half, 2)

    def run_child():
        outs = [*run_parallel_ops(x), VF.max_pool2d(half, 2)]
        for out, expected_out in zip(outs, [*expected, pooled], strict=True):
            np.testing.assert_array_equal(out.numpy(), expected_out.numpy())
        assert torch.get_num_threads() == 2

    run_children("fork", run_child, ())


@needs_fork
def test_dataloader_workers_match_main_process():
    images = torch.randn(4, 2, 8, 96, 96)
    expected = [run_parallel_ops(x) for x in images]
    loader = torch.utils.data.DataLoader(
        images,
        None,
        num_workers=2,
        collate_fn=run_parallel_ops,
        timeout=120,
        multiprocessing_context="fork",
    )
    assert_close(list(loader), expected, rtol=0, atol=0)


def test_distributed_data_parallel(tmp_path, monkeypatch):
    loopback = [
        name
        for name, addresses in psutil.net_if_addrs().items()
        if any(address.address == "127.0.0.1" for address in addresses)
    ]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback[0])
    store = str(tmp_path / "store")
    run_children("spawn", distributed.run_training_step, (0, store), (1, store))


def test_import_loads_no_other_framework_or_dynamo():
    script = (
        "import sys, torch, voxwin_torch;"
        "voxwin_torch.Conv1d(1, 1, 2)(torch.ones(1, 3)).sum().backward();"
        "assert not {'tensorflow', 'keras', 'torch._dynamo'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
