"""Caches the fallback decisions of ``voxwin.ops.fallback`` for converted layers."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from voxwin.ops.fallback import get_fallback_reason
from voxwin_torch import bridge
from voxwin_torch.arguments import FLOAT_DTYPES

MAX_CACHE_ENTRIES = 1024  # per layer
_decisions: weakref.WeakKeyDictionary[nn.Module, dict[Any, bool]] = weakref.WeakKeyDictionary()


def should_fall_back(layer: Any, x: Any) -> bool:
    """Whether ``layer`` runs the native op on ``x``."""
    if not layer._adopted or is_compiling() or not isinstance(x, Tensor):
        return False
    if x.is_nested or torch.jit.is_tracing():
        return False
    dtype = x.dtype
    if torch.is_autocast_enabled("cpu") and dtype == torch.float32:
        dtype = torch.get_autocast_dtype("cpu")
    cache = _decisions.setdefault(layer, {})
    key = x.shape, dtype, layer.training, len(vars(layer))  # A new extension grows vars().
    if (decision := cache.get(key)) is None:
        if len(cache) >= MAX_CACHE_ENTRIES:
            cache.clear()
        decision = cache[key] = _decide_fallback(layer, x, dtype)
    return decision and not bridge.is_forked()


def _decide_fallback(layer: Any, x: Tensor, dtype: torch.dtype) -> bool:
    shape = (1, *x.shape) if x.dim() - 1 == layer._rank else tuple(x.shape)
    if dtype not in FLOAT_DTYPES or len(shape) < 2 or not layer.is_native():
        return False
    given_stats = not layer.training and getattr(layer, "running_mean", None) is not None
    try:
        return bool(
            get_fallback_reason(
                layer._estimate_op_params(shape), shape, bridge.NUMPY_DTYPES[dtype], given_stats
            )
        )
    except ValueError, TypeError:  # The call itself raises these.
        return False
