"""Lets Dynamo trace ``torch.jit.isinstance(x, Tensor)``, which scriptable networks call.

Without this, it breaks the graph at each skip connection of MONAI's U-Nets.
"""

import contextlib
from typing import Any

import torch

from voxwin_torch import private


def _is_instance(obj: Any, target_type: Any) -> Any:
    if target_type is torch.Tensor:
        return isinstance(obj, torch.Tensor)
    return private.is_script_instance(obj, target_type)


def register_polyfills() -> None:
    # Only an optimization: a PyTorch release may lack the function or already substitute it.
    with contextlib.suppress(AttributeError, ValueError):
        private.drop_tracing_rule(torch.jit.isinstance)
        torch.compiler.substitute_in_graph(torch.jit.isinstance)(_is_instance)
