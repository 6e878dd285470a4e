"""Dispatches a public function's request to the kernels or to its lowering."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxwin_torch import operators, private
from voxwin_torch.arguments import INDEX_DTYPES
from voxwin_torch.bridge import Call, call_fork_safe

CACHE_SIZE = 2**14
_cache: dict[Any, Call | None] = {}


class Request(NamedTuple):
    """A call as a kernel op and as a lowering.

    ``lowered`` and ``builder`` take ``(*tensors, *args)``. A None from ``builder`` lowers the call.
    """

    tensors: tuple[Any, ...]
    args: tuple[Any, ...]
    lowered: Callable[..., Any]  # computes the result from other ops
    op_name: str | None = None  # the key in ops.TABLE, if there is a kernel
    builder: Any = None  # builds the Call from the tensors' shapes, strides and dtypes only
    postprocess: Callable[[Any], Any] | None = None  # applied to the result of either path
    run: Callable[[Call], Any] | None = None  # replaces the op if the call needs more steps


def resolve_request(request: Request) -> Callable[[], Any]:
    """A callable that executes ``request``."""
    tensors, args, lowered, op_name, builder, _, run = request
    if (
        op_name is not None
        and can_use_kernels(*tensors)
        and (call := call_cached(builder, tensors, args))
    ):
        return (
            operators.bind_op(op_name, call, tensors)
            if run is None
            else partial(call_fork_safe, run, call)
        )
    return partial(call_fork_safe, lowered, *tensors, *args)


def can_use_kernels(x: Tensor, *others: Tensor | None) -> bool:
    """Whether the kernels preserve PyTorch's semantics for these operands."""
    if not x.is_cpu or x.layout != torch.strided or x.is_nested or x.is_quantized:
        return False
    for other in others:
        # A weight subclass, such as a quantized or sharded one, implements only native ops.
        if other is not None and not (
            other.is_cpu
            and (type(other) in (Tensor, torch.nn.Parameter) or other.dtype in INDEX_DTYPES)
        ):
            return False
    transformed = private.are_transforms_active()
    if torch.compiler.is_compiling():
        # A custom op has reverse-mode derivatives only, and none under torch.func.
        return not (transformed or private.is_forward_ad_on() or is_exporting())
    if type(x) is not Tensor and type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    return not torch.jit.is_tracing() and (not transformed or private.can_transform_functions())


@private.assume_constant_result
def is_exporting() -> bool:
    """Evaluated outside Dynamo, which always returns True up to PyTorch 2.11."""
    return torch.compiler.is_exporting()


def call_cached(
    builder: Callable[..., Any], tensors: tuple[Any, ...], args: tuple[Any, ...]
) -> Any:
    """Memoize ``builder(*tensors, *args)``, which may read only shapes, strides and dtypes."""
    if torch.compiler.is_compiling():
        return builder(*tensors, *args)
    # Key on the repr, which distinguishes 2.0 from 2 and admits unhashable lists.
    # The slice drops a leading named tuple's field names, which are slow to format.
    text = repr((args[0][:], *args[1:]) if hasattr(args[0], "_fields") else args)
    # PyTorch chooses a convolution's backend, and so its result's layout, by these two settings.
    key: tuple[Any, ...] = (builder, text, torch.get_num_threads(), private.is_onednn_enabled())
    for tensor in tensors:
        key += (None,) if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype)
    try:
        return _cache[key]
    except KeyError:
        pass
    if len(_cache) >= CACHE_SIZE:
        # FIFO eviction would miss on every call of a loop that is longer than the cache.
        for evicted_key in list(_cache)[::8]:
            _cache.pop(evicted_key, None)
    call = _cache[key] = builder(*tensors, *args)
    return call
