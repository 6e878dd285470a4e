"""Shared by batch, instance and group norm: operands, and the running statistics update."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from voxwin.ops import Normalization
from voxwin_torch import operators
from voxwin_torch.bridge import Call


def merge_trailing_axes(x: Tensor) -> Tensor:
    """Flatten the trailing axes of ``x``, so that it has at most three spatial axes."""
    return x if x.dim() <= 5 else x.flatten(4)


def get_parameter_dtype(x: Tensor, *parameters: Tensor | None) -> torch.dtype:
    """The dtype of the first parameter or statistic, which may be float32 for 16-bit ``x``."""
    for parameter in parameters:
        if parameter is not None:
            return parameter.dtype
    return x.dtype


def are_constant(mean: Tensor | None, variance: Tensor | None) -> bool:
    """Whether the running statistics are not differentiated. Otherwise the native op decides."""
    return mean is None or not operators.is_differentiated(mean, variance)


def apply_norm(
    call: Call, operands: Sequence[Any], use_input_stats: bool, momentum: float
) -> Tensor:
    """Differentiable norm of ``operands``: input, weight, bias, running mean and variance.

    The running statistics are updated if ``use_input_stats``.
    """
    x, weight, bias, mean, variance = operands
    tensors = merge_trailing_axes(x), weight, bias
    if not use_input_stats:
        y = operators.bind_op("norm_given", call, (*tensors, mean, variance))()
    elif mean is None and not operators.is_differentiated(*tensors):
        y = operators.bind_op("norm", call, tensors)()
    else:
        y, *batch_stats, _ = operators.bind_op("norm_with_statistics", call, tensors)()
        if mean is not None:
            update_running_stats(call.params, x, (mean, variance), batch_stats, momentum)
    return y if x.dim() <= 5 else y.view(x.shape)


def update_running_stats(
    params: Normalization, x: Tensor, running: Any, batch_stats: Sequence[Tensor], momentum: float
) -> None:
    """Update the running mean and variance from ``batch_stats``, with Bessel's correction."""
    element_count = math.prod(x.shape[2:]) * (x.shape[0] if params.across_batch else 1)
    for old, new, factor in zip(
        running, batch_stats, (1, element_count / (element_count - 1)), strict=True
    ):
        new = (new if params.across_batch else new.mean(0)) * (momentum * factor)
        if torch.compiler.is_compiling():
            old.copy_(new.add(old, alpha=1 - momentum))
        else:  # Like the native op, bump no version counter, so that saved graphs stay valid.
            torch.add(new, old.data, alpha=1 - momentum, out=old.data)
