"""The definition of an op, and how a call is checked and run."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from voxwin import primitives, shapes
from voxwin.dtypes import DType, OpDTypes
from voxwin.ops.params import OpParams
from voxwin.runtime import memory
from voxwin.runtime.isa import get_element_type, kernels
from voxwin.runtime.memory import Array
from voxwin.runtime.threads import ThreadSettings
from voxwin.shapes import Shape

# A reshape that only splits axes, then a permutation. None skips that step.
type View = tuple[Shape | None, tuple[int, ...] | None]

INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)


class Role(NamedTuple):
    """An operand or result of an op. Its rules take the params and the first operand's shape."""

    name: str
    side: str  # "src", which windows slide over; "dst", a position per window; "weight", "bias"...
    shape: Callable[[Any, Shape], Shape]
    view: Callable[[Any, Shape], View]  # as the primitives index it
    channel_axis: Callable[[Any], int]  # the axis that a convolution's groups divide
    holds_indices: bool = False
    optional: bool = False
    # A result's dtype, from the params and the op's dtypes. Defaults to their result_dtype.
    dtype: Callable[[Any, OpDTypes], DType] | None = None


class Result(NamedTuple):
    """The metadata of one result of a call."""

    role: Role
    shape: Shape
    dtype: DType


class Backend(NamedTuple):
    """The framework ops that a derivative needs, besides arithmetic and indexing with ``None``."""

    apply: Callable[..., Any]  # (op name, *tensors) with the same params: one result or several
    zeros_like: Callable[[Any], Any]
    # Casts a tensor to the dtype of another. Only the norms mix dtypes.
    cast: Callable[[Any, Any], Any] = lambda tensor, like: tensor


class Derivative(NamedTuple):
    """An op's derivatives, in terms of the ops of its family.

    ``gradients(backend, params, saved, grads, needs_input_grad)`` takes a gradient per result, not
    all ``None``, and a bool per operand. It returns a gradient or ``None`` per operand.
    ``tangents(backend, params, saved, tangents)`` takes a tangent or ``None`` per operand, not all
    ``None``, and returns one or ``None`` per result. Indices and statistics have neither.
    """

    saved: tuple[int, ...]
    gradients: Callable[[Backend, Any, Sequence[Any], Sequence[Any], Sequence[bool]], Sequence[Any]]
    tangents: Callable[[Backend, Any, Sequence[Any], Sequence[Any]], Sequence[Any]]


class VmapCall(NamedTuple):
    """A single call that computes all the problems of a ``vmap``.

    The mapped axis is merged, as the outer part, into the listed axis of each operand and result.
    An unmapped operand is repeated, unless its axis is ``None``.
    """

    params: OpParams
    operand_axes: tuple[int | None, ...]
    result_axes: tuple[int, ...]


type Allocate = Callable[[Role, Shape, DType], tuple[Any, Array]]


def allocate_array(role: Role, shape: Shape, dtype: DType) -> tuple[Array, Array]:
    array = memory.empty(shape, dtype)
    return array, array


@dataclass(frozen=True, eq=False)
class OpDef:
    """An entry of the op table.

    ``infer_dtypes(params, *dtypes)`` checks the operands' dtypes. ``kernel(params, settings,
    *arrays)`` writes the results, which follow the operands in ``arrays``.
    """

    name: str
    params_type: type[OpParams]
    operands: tuple[Role, ...]
    results: tuple[Role, ...]
    infer_dtypes: Callable[..., OpDTypes]
    kernel: Callable[..., Any]
    derivative: Derivative | None = None
    # (params, factor): the params with factor times the groups, if the weights can be mapped.
    scale_groups: Callable[[Any, Any], OpParams] | None = None
    # Multiplications and additions, from the params and the first operand's shape.
    count_flops: Callable[[Any, Shape], Any] | None = None
    mixes_samples: bool = False  # if so, a mapped axis cannot be merged into the batch

    def infer(
        self, params: OpParams, input_shapes: Sequence[Shape | None], dtypes: Sequence[DType | None]
    ) -> tuple[Result, ...]:
        """Check the operands' shapes and dtypes, ``None`` if absent, and infer the results.

        Sizes that are unknown or symbolic are not compared.
        """
        params.check()
        first_shape = tuple(input_shapes[0] or ())
        for role, shape, dtype in zip(self.operands, input_shapes, dtypes, strict=True):
            if shape is None:
                if not role.optional:
                    raise TypeError(f"{self.name} needs {role.name}")
                continue
            if not first_shape:
                raise ValueError(f"{role.name} must have axes, but is a scalar")
            shapes.check_shape(role.name, shape, role.shape(params, first_shape))
            if role.holds_indices and dtype not in (INT32, INT64):
                raise TypeError(f"{role.name} must be int64 or int32, got {dtype}")
        types = self.infer_dtypes(params, *dtypes)
        return tuple(
            Result(
                r,
                r.shape(params, first_shape),
                r.dtype(params, types) if r.dtype else types.result_dtype,
            )
            for r in self.results
        )

    def run(
        self,
        params: OpParams,
        operands: Sequence[Array | None],
        allocate: Allocate = allocate_array,
        settings: ThreadSettings | None = None,
    ) -> list[Any]:
        """Check the operands and run the kernel. Returns item 0 of each ``allocate`` result."""
        key: list[Any] = []
        for array in operands:
            key += (None, None) if array is None else (array.shape, array.dtype)
        result_specs, views, staged = get_signature(self, params, *key)
        results, arrays = [], list[Any](operands)
        for role, shape, dtype in result_specs:
            result, array = allocate(role, shape, dtype)
            results.append(result)
            arrays.append(array)
        if staged:
            targets = arrays.copy()
            for i, dtype in staged:
                if i < len(operands):
                    arrays[i] = primitives.cast(arrays[i], dtype, settings)
                else:
                    arrays[i] = memory.empty_like(arrays[i], dtype)
            staged_arrays = arrays.copy()
        for i, split_shape, order in views:
            array = arrays[i].reshape(split_shape) if split_shape else arrays[i]
            arrays[i] = array.transpose(order) if order else array
        self.kernel(params, settings, *arrays)
        for i, _ in staged:
            if i >= len(operands):
                targets[i][...] = primitives.cast(staged_arrays[i], targets[i].dtype, settings)
        return results

    def plan_vmap(self, params: OpParams, size: Any, is_mapped: Sequence[bool]) -> VmapCall:
        """The call for a mapped axis of ``size`` on the operands flagged in ``is_mapped``."""
        is_parameter = [role.side in ("weight", "bias") for role in (*self.operands, *self.results)]
        # Merge into the batch, unless each problem has its own weight or bias, as input or result.
        is_per_problem = [*is_mapped, *[True] * len(self.results)]
        needs_groups = self.mixes_samples or any(
            a and b for a, b in zip(is_parameter, is_per_problem, strict=True)
        )
        if self.scale_groups is None or not needs_groups:
            axes = tuple(
                [None if is_shared else 0 for is_shared in is_parameter[: len(self.operands)]]
            )
            return VmapCall(params, axes, (0,) * len(self.results))
        return VmapCall(
            self.scale_groups(params, size),
            tuple([role.channel_axis(params) for role in self.operands]),
            tuple([role.channel_axis(params) for role in self.results]),
        )


class Signature(NamedTuple):
    """How ``run`` prepares the arrays of a checked call, by index in (*operands, *results)."""

    results: tuple[Result, ...]
    views: tuple[tuple[int, Shape | None, tuple[int, ...] | None], ...]
    staged: tuple[tuple[int, DType], ...]  # arrays that the kernel gets as copies in another dtype


@functools.lru_cache(maxsize=2**13)
def get_signature(op: OpDef, params: OpParams, *shapes_and_dtypes: Any) -> Signature:
    input_shapes, dtypes = shapes_and_dtypes[::2], shapes_and_dtypes[1::2]
    shapes.check_axes(params.axes)
    results = op.infer(params, input_shapes, dtypes)
    compute_dtype = op.infer_dtypes(params, *dtypes).compute_dtype
    roles = (*op.operands, *op.results)
    views, staged = [], []
    for i, dtype in enumerate((*dtypes, *[result.dtype for result in results])):
        if dtype is None:
            continue
        if any(view := roles[i].view(params, input_shapes[0])):
            views.append((i, *view))
        if (kernel_dtype := _get_kernel_dtype(dtype, compute_dtype)) != dtype:
            staged.append((i, kernel_dtype))
    return Signature(results, tuple(views), tuple(staged))


def _get_kernel_dtype(dtype: DType, compute_dtype: DType) -> DType:
    """The dtype in which a kernel with ``compute_dtype`` accepts an array of ``dtype``."""
    native = dtype if dtype.isnative else dtype.newbyteorder()
    return compute_dtype if get_element_type(native) == kernels.Element.OPAQUE else native
