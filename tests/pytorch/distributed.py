"""One of two training processes, in a module that a spawned process can import."""

import datetime
import os
import warnings

import torch
import torch.distributed as dist
from pytorch.cases import make_native_and_converted


def run_training_step(rank, path):
    """Two ranks with half of the batch each must give the native full-batch gradients."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    (native, converted), x = make_native_and_converted(), torch.randn(2, 1, 6, 6, 6)
    native(x).square().mean().backward()
    store, timeout = dist.FileStore(path, 2), datetime.timedelta(seconds=100)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    model = torch.nn.parallel.DistributedDataParallel(converted)
    with warnings.catch_warnings(action="error"):  # such as one about the gradients' strides
        model(x[rank : rank + 1]).square().mean().backward()
    for parameter, expected in zip(model.parameters(), native.parameters(), strict=True):
        torch.testing.assert_close(parameter.grad, expected.grad)
    dist.destroy_process_group()
    # Gloo's threads may still acquire the GIL, which aborts during interpreter shutdown.
    os._exit(0)
