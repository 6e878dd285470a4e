"""Mean and weighted fold: the folded patches divided by the folded weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from voxwin.blending import resolve_weights
from voxwin_torch import arguments, bridge, private
from voxwin_torch.dispatch import Request, resolve_request


def blend_patches(
    columns: Tensor, weights: Any, shape: tuple[int, ...], fold: Callable[[Tensor], Request]
) -> Tensor:
    """``shape`` is the window shape, and ``fold`` builds the request that sums patches."""
    compute_dtype, real_dtype = bridge.get_mean_dtypes(columns.dtype)
    result_dtype = (
        columns.dtype if columns.is_floating_point() or columns.is_complex() else compute_dtype
    )
    columns = columns.to(compute_dtype)
    if weights is None:
        factors = torch.ones(shape, dtype=real_dtype, device=columns.device).view(1, -1, 1)
    else:
        factors = _prepare_weights(weights, shape).to(columns.device, real_dtype).reshape(1, -1, 1)
        if columns.shape[1] % factors.shape[1] == 0:  # Otherwise fold reports the mismatch.
            columns = columns * factors.repeat(1, columns.shape[1] // factors.shape[1], 1)
    total = resolve_request(fold(columns))()
    coverage = resolve_request(fold(factors.expand(-1, -1, columns.shape[2])))()
    return (total / coverage.masked_fill(coverage == 0, 1)).to(result_dtype)


def _prepare_weights(weights: Tensor | str, shape: tuple[int, ...]) -> Tensor:
    if isinstance(weights, str):
        return _create_named_weights(weights, shape)
    arguments.check_tensor("weights", weights)
    if tuple(weights.shape) != shape:
        raise ValueError(
            f"weights must have the window's shape {shape}, got {tuple(weights.shape)}"
        )
    is_traced = torch.compiler.is_compiling() or private.are_transforms_active()
    if not is_traced and private.are_plain([weights]):
        resolve_weights(bridge.as_numpy(weights.detach().double()), shape)
    return weights


def _create_named_weights(name: str, shape: tuple[int, ...]) -> Tensor:
    if not torch.compiler.is_compiling():
        return torch.from_numpy(resolve_weights(name, shape))
    # Graph constants must be Python numbers, so take the outer product of 1-D profiles.
    min_weight, profiles = _compute_profiles(name, shape)
    weights = torch.ones((), dtype=torch.float64, device="cpu")
    for profile in profiles:
        weights = weights[..., None] * weights.new_tensor(profile)
    return weights.clamp(min=min_weight)


@private.assume_constant_result
def _compute_profiles(name: str, shape: tuple[int, ...]) -> tuple[float, list[list[float]]]:
    """The minimum of the named weights, and their 1-D profile along each axis."""
    min_weight = float(resolve_weights(name, shape).min())
    return min_weight, [resolve_weights(name, (size,)).tolist() for size in shape]
