"""The PyTorch array backend of ``voxwin.map_patches``."""

import copy
import sys
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from voxwin.arguments import check_unmasked
from voxwin.runtime.memory import Array
from voxwin.runtime.threads import ThreadSettings
from voxwin.shapes import Shape
from voxwin.tiling.library import Library
from voxwin_torch import bridge, private


class TensorLibrary(Library):
    xp = torch
    is_numpy = False

    def __init__(self, x: Tensor) -> None:
        self.x = x

    def convert_array(self, name: str, value: Any) -> Tensor:
        check_unmasked(name, value)
        # A MetaTensor would copy its metadata for every slice.
        return value.as_tensor() if _is_meta_tensor(value) else torch.as_tensor(value)

    def get_common_dtype(self, arrays: Sequence[Tensor]) -> torch.dtype:
        return arrays[0].dtype

    def empty(self, shape: Shape, dtype: torch.dtype, like: Tensor) -> Tensor:
        if private.are_plain([like]) and not _is_tracked(like):
            return bridge.allocate_tensor(shape, tuple(range(len(shape))), dtype, like.device)
        return torch.empty(shape, dtype=dtype, device=like.device)

    def copy(self, dst: Tensor, src: Tensor) -> None:
        dst.copy_(src)

    def to_numpy(self, array: Tensor) -> Array:
        array = array.to(torch.complex64) if array.dtype == torch.complex32 else array
        return bridge.as_numpy(array.detach().cpu().resolve_conj().resolve_neg())

    def get_kernel_arrays(self, sums: Any, results: Any) -> tuple[Array, Array] | None:
        if not isinstance(sums, Tensor):
            return sums, results
        if not private.are_plain([sums, results]) or any(map(_is_tracked, (sums, results))):
            return None
        torch.autograd.graph.increment_version(sums)
        return bridge.as_numpy(sums), self.to_numpy(results)

    def get_thread_settings(self) -> ThreadSettings:
        return bridge.get_thread_settings()

    def attach_metadata(
        self, output: Any, scales: Sequence[Fraction], is_preallocated: bool
    ) -> Any:
        x: Any = self.x
        if not _is_meta_tensor(x) or (is_preallocated and not _is_meta_tensor(output)):
            return output
        output = output if is_preallocated else output.as_subclass(type(x))
        vars(output).update(copy.deepcopy(vars(x)))
        if any(scale != 1 for scale in scales):
            output.meta["affine"] = x.affine @ _compute_voxel_transform(x.affine, scales)
        return output


def _is_meta_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("monai.data"), "MetaTensor", ()))


def _is_tracked(tensor: Tensor) -> bool:
    """Whether autograd or a trace must record the ops on ``tensor``."""
    needs_gradient = tensor.requires_grad and torch.is_grad_enabled()
    has_tangent = private.is_forward_ad_on() and forward_ad.unpack_dual(tensor).tangent is not None
    return needs_gradient or has_tangent or torch.jit.is_tracing()


def _compute_voxel_transform(affine: Tensor, scales: Sequence[Fraction]) -> Tensor:
    """The affine from output to input voxel indices. Both grids share their outer corner."""
    matrix = torch.eye(affine.shape[-1], dtype=affine.dtype, device=affine.device)
    for axis, scale in enumerate(scales[: len(matrix) - 1]):
        matrix[axis, axis], matrix[axis, -1] = float(1 / scale), float((1 / scale - 1) / 2)
    return matrix
