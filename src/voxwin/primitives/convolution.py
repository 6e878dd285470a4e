"""The three forms of convolution. They accumulate in float32, or float64 for a float64 output."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from voxwin.plans import machine
from voxwin.plans.conv import ConvCall, ConvPlan, Operand, plan_convolution
from voxwin.plans.elements import get_accumulator_dtype
from voxwin.plans.layouts import find_dense_layouts, has_channels_last
from voxwin.plans.plan import cached
from voxwin.primitives import conv_executors, gradient_executors
from voxwin.primitives.fusion import (
    BoundCall,
    Epilogue,
    Source,
    compose_calls,
    copy_with_epilogue,
    make_kernel_operands,
)
from voxwin.runtime.memory import Array
from voxwin.runtime.threads import ThreadSettings
from voxwin.shapes import Axis, Shape

Axes = tuple[Axis, ...]
# An array's shape, strides and dtype.
ArrayMetadata = tuple[Shape, Shape, np.dtype]


def conv_plan(
    form: str,
    x: Array,
    weight: Array,
    y: Array,
    axes: Axes,
    groups: int = 1,
    border: str = "zeros",
    method: str = "auto",
) -> ConvPlan:
    """Plan the "forward" pass, or the "input" or "weight" gradient, of y = conv(x, weight).

    Only the arrays' shapes, strides and dtypes are read.
    """
    return _build_plan(
        form,
        (x.shape, x.strides, x.dtype),
        (weight.shape, weight.strides, weight.dtype),
        (y.shape, y.strides, y.dtype),
        (axes, groups, border, method, (False, False, False)),
        machine.HOST,
    )


@cached
def _build_plan(
    form: str,
    x: ArrayMetadata,
    weight: ArrayMetadata,
    y: ArrayMetadata,
    options: Any,
    host: machine.Machine,
) -> ConvPlan:
    (axes, groups, border, method, fusion_flags), (shape, strides, dtype) = options, weight
    has_prologue, has_epilogue, computes_moments = fusion_flags
    x_is_fused, y_is_fused = (
        (has_epilogue, has_prologue) if form == "input" else (has_prologue, has_epilogue)
    )
    compute_dtype = get_accumulator_dtype({"forward": y, "input": x, "weight": weight}[form][2])
    call = ConvCall(
        form=form,
        batch=x[0][0],
        groups=groups,
        x_channels=shape[1],
        y_channels=shape[0] // groups,
        axes=axes,
        border=border,
        itemsize=compute_dtype.itemsize,
        x=_describe_operand(*x, compute_dtype, x_is_fused),
        y=_describe_operand(*y, compute_dtype, y_is_fused),
        weight_strides=strides,
        weight_itemsize=dtype.itemsize,
        weight_has_compute_dtype=dtype == compute_dtype,
        machine=host,
        is_fused=has_prologue or has_epilogue,
        computes_moments=computes_moments,
    )
    return plan_convolution(call, method)


def _describe_operand(
    shape: Shape, strides: Shape, dtype: np.dtype, compute_dtype: np.dtype, is_fused: bool
) -> Operand:
    is_dense_channels_last = not is_fused and True in find_dense_layouts(
        shape, strides, dtype.itemsize
    )
    channels_last = has_channels_last(shape, strides)
    inner = 1 if channels_last else -1
    is_inner_contiguous = shape[inner] == 1 or strides[inner] == dtype.itemsize
    return Operand(
        channels_last,
        is_dense_channels_last,
        is_inner_contiguous and dtype == compute_dtype and not is_fused,
    )


def conv(
    x: Array,
    weight: Array,
    bias: Array | None,
    out: Array,
    axes: Axes,
    groups: int = 1,
    border: str = "zeros",
    method: str = "auto",
    settings: ThreadSettings | None = None,
) -> None:
    """Cross-correlate ``x`` with ``weight``, of shape (out, in / groups, *window)."""
    if out.size and weight.size:
        plan = conv_plan("forward", x, weight, out, axes, groups, border, method)
        conv_executors.EXECUTORS[type(plan)](plan, x, weight, bias, out, settings)
    else:
        _store_empty_sum(bias, out, settings)


def conv_input(
    dy: Array,
    weight: Array,
    bias: Array | None,
    out: Array,
    axes: Axes,
    groups: int = 1,
    border: str = "zeros",
    method: str = "auto",
    settings: ThreadSettings | None = None,
) -> None:
    """Compute the input gradient of ``conv``; with ``bias``, a transposed convolution."""
    if out.size and dy.size:
        plan = conv_plan("input", out, weight, dy, axes, groups, border, method)
        conv_executors.EXECUTORS[type(plan)](plan, dy, weight, bias, out, settings)
    else:
        _store_empty_sum(bias, out, settings)


def conv_weight(
    x: Array,
    dy: Array,
    out: Array,
    axes: Axes,
    groups: int = 1,
    border: str = "zeros",
    method: str = "auto",
    settings: ThreadSettings | None = None,
) -> None:
    """Compute the weight gradient of ``conv``."""
    if out.size and dy.size:
        plan = conv_plan("weight", x, out, dy, axes, groups, border, method)
        gradient_executors.execute_plan(plan, x, dy, out, settings)
    else:
        out.fill(0)


def fused_conv(
    sources: Sequence[Source],
    weight: Array,
    epilogue: Epilogue,
    out: Array,
    axes: Axes,
    groups: int = 1,
    border: str = "zeros",
    method: str = "auto",
    settings: ThreadSettings | None = None,
    transposed: bool = False,
) -> None:
    """Run ``conv``, or ``conv_input``, on the channel concatenation of ``sources``."""
    bind_conv(sources, weight, epilogue, out, axes, groups, border, method, settings, transposed)()


def bind_conv(
    sources: Sequence[Source],
    weight: Array,
    epilogue: Epilogue,
    out: Array,
    axes: Axes,
    groups: int,
    border: str,
    method: str,
    settings: ThreadSettings | None,
    transposed: bool,
) -> BoundCall:
    """Return a deferred ``fused_conv`` call. Only the post-op coefficients are read now."""
    kernel_source, kernel_epilogue, setup_calls = make_kernel_operands(
        sources, epilogue, out, settings
    )
    first_array = sources[0].array
    if not (out.size and weight.size and (first_array.size or not transposed)):
        return compose_calls(
            [*setup_calls, partial(_store_empty_sum, kernel_epilogue, out, settings)]
        )
    metadata = [(array.shape, array.strides, array.dtype) for array in (first_array, weight, out)]
    fusion_flags = (
        isinstance(kernel_source, list),
        isinstance(kernel_epilogue, tuple),
        epilogue.moments is not None,
    )
    if transposed:
        metadata.reverse()
    options = axes, groups, border, method, fusion_flags
    plan = _build_plan("input" if transposed else "forward", *metadata, options, machine.HOST)
    executor = conv_executors.EXECUTORS[type(plan)]
    return compose_calls(
        [
            *setup_calls,
            partial(executor, plan, kernel_source, weight, kernel_epilogue, out, settings),
        ]
    )


def _store_empty_sum(epilogue: Any, out: Array, settings: ThreadSettings | None) -> None:
    copy_with_epilogue(np.broadcast_to(np.float32(0), out.shape), epilogue, out, settings)
