"""Native ops between voxwin's layers, whose cost is dominated by allocating the result.

PyTorch still computes them, through their ``out=`` variants, into memory from the caching
allocator. The first call with each signature runs unchanged and records the result's metadata.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from voxwin.runtime import allocator
from voxwin_torch import private
from voxwin_torch.arguments import FLOAT_DTYPES
from voxwin_torch.dispatch import call_cached
from voxwin_torch.storages import empty_strided


def _wrap_out_variant(name: str, overload: str) -> Callable[..., Tensor]:
    """Wrap the out variant ``overload`` of op ``name``, whose output argument is also so named."""
    op = getattr(getattr(torch.ops.aten, name), overload)
    return lambda result, *args, **kwargs: op(*args, **kwargs, **{overload: result})


_ACTIVATIONS = ("leaky_relu", "elu", "silu", "gelu")  # ReLU is clamp_min.
_FORWARD = ("cat", "replication_pad3d", "clamp_min", *_ACTIVATIONS)
_BACKWARD = [f"{name}_backward" for name in ("threshold", *_ACTIVATIONS)]
OUT_VARIANTS = {name: _wrap_out_variant(name, "out") for name in _FORWARD}
OUT_VARIANTS |= {name: _wrap_out_variant(name, "grad_input") for name in _BACKWARD}

MIN_NUMEL = allocator.MIN_BLOCK_BYTES // 4


def _create_cache_entry(*_: Any) -> list[Any]:
    return []


def make_override(name: str) -> Callable[..., Tensor]:
    """The op's CPU kernel, which takes the key set first."""
    native_kernel = torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed
    out_variant, is_cat = OUT_VARIANTS[name], name == "cat"

    @private.disable_dynamo
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Tensor:
        first = args[0][0] if is_cat and args[0] else args[0]
        if not isinstance(first, Tensor) or first.numel() < MIN_NUMEL or first.dim() < 3:
            return native_kernel(keyset, *args, **kwargs)
        if first.dtype not in FLOAT_DTYPES:  # Integers promote to the current default dtype.
            return native_kernel(keyset, *args, **kwargs)
        tensors = tuple(args[0] if is_cat else [a for a in args if isinstance(a, Tensor)])
        other_args = [a for a in args[is_cat:] if not isinstance(a, Tensor)]
        metadata = call_cached(_create_cache_entry, tensors, (name, other_args, kwargs))
        if metadata:
            return out_variant(empty_strided(*metadata[0]), *args, **kwargs)
        allocator.reserve_bytes(
            sum([tensor.nbytes for tensor in tensors]) if is_cat else first.nbytes
        )
        out = native_kernel(keyset, *args, **kwargs)
        if out.dtype in FLOAT_DTYPES and out.untyped_storage().nbytes() == out.nbytes:
            metadata.append((out.shape, out.stride(), out.dtype))
        return out

    return kernel
