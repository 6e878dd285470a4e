"""The op table. Only its ops call the primitives."""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from voxwin import dtypes, primitives, shapes
from voxwin.dtypes import DType, OpDTypes
from voxwin.ops import derivatives, pointwise, roles
from voxwin.ops.derivatives import make_linear_derivative
from voxwin.ops.op_def import OpDef, get_signature
from voxwin.ops.params import (
    Averaging,
    Broadcast,
    Convolution,
    Patches,
    Selection,
)
from voxwin.ops.periodic import reduce_to_one_period, run_on_one_period
from voxwin.ops.roles import DST, INDICES, INPUT, MASK, OUTPUT, PATCHES, SRC, WEIGHT
from voxwin.plans.conv import ConvPlan
from voxwin.runtime.memory import Array
from voxwin.runtime.threads import ThreadSettings
from voxwin.shapes import Bins, Shape

Settings = ThreadSettings | None


def _infer_float_dtypes(params: Any, x: DType, *others: DType) -> OpDTypes:
    return dtypes.get_float_dtypes("x", x)


def _infer_select_dtypes(params: Selection, x: DType, *mask: DType) -> OpDTypes:
    return (
        dtypes.get_mode_dtypes("x", x)
        if params.kind == "mode"
        else dtypes.get_selection_dtypes("x", x)
    )


def _infer_gather_dtypes(params: Selection, x: DType, *indices: DType) -> OpDTypes:
    dtype = dtypes.get_selection_dtypes("x", x).result_dtype
    return OpDTypes(dtype, dtype)


def _infer_copy_dtypes(params: Patches, x: DType) -> OpDTypes:
    return OpDTypes(dtypes.get_copy_dtype("x", x), dtypes.get_copy_dtype("x", x))


def _infer_fold_dtypes(params: Patches, patches: DType) -> OpDTypes:
    """Keep the dtype, so integers wrap and bool is a logical or. Disjoint patches are copied."""
    dtype = dtypes.get_copy_dtype("patches", patches)
    is_disjoint = params.border == "zeros" and all(a.extent <= a.stride for a in params.axes)
    return (
        OpDTypes(dtype, dtype)
        if is_disjoint or dtype.kind in "biu"
        else dtypes.get_fold_dtypes(patches, False)
    )


def _infer_conv_dtypes(params: Convolution, *operand_dtypes: DType | None) -> OpDTypes:
    present = [dtype for dtype in operand_dtypes if dtype is not None]
    if not params.promotes and len(set(present)) > 1:
        names = ", ".join(map(str, present))
        raise TypeError(f"the operands of a convolution must have one dtype, got {names}")
    return dtypes.get_conv_dtypes(*present)


def _scale_groups(params: Convolution, factor: Any) -> Convolution:
    return params._replace(
        channels=params.channels * factor,
        out_channels=params.out_channels * factor,
        groups=params.groups * factor,
    )


def _count_conv_flops(params: Convolution, first_shape: Shape) -> Any:
    channel_pairs = params.channels // params.groups * params.out_channels
    tap_count = math.prod([axis.count * axis.window for axis in params.axes])
    return 2 * first_shape[0] * channel_pairs * tap_count


def _define_conv_op(name: str, operands: tuple[Any, ...], result: Any) -> OpDef:
    dst_index = [role.side for role in (*operands, result)].index("dst")

    def run_kernel(params: Convolution, settings: Settings, *arrays: Array | None) -> None:
        primitive = getattr(primitives, name)
        args = params.groups, params.border, params.method, settings
        if params.border == "zeros":
            primitive(*arrays, params.axes, *args)
        else:
            run_on_one_period(
                lambda axes, *a: primitive(*a, axes, *args), params, arrays, dst_index
            )

    derivative = derivatives.make_conv_derivative(name)
    rules = _infer_conv_dtypes, run_kernel, derivative, _scale_groups, _count_conv_flops
    return OpDef(name, Convolution, operands, (result,), *rules)


def _sum_channels(params: Convolution, settings: Settings, x: Array, out: Array) -> None:
    compute_dtype = dtypes.get_float_dtypes("x", x.dtype).compute_dtype
    sums = np.zeros((*x.shape[:2], *[1] * (x.ndim - 2)), compute_dtype)
    if x.size:
        primitives.average(x, sums, tuple([Bins(n, 1) for n in x.shape[2:]]), False, 1, settings)
    with np.errstate(over="ignore", invalid="ignore"):
        out[...] = sums.reshape(x.shape[:2]).sum(axis=0, dtype=np.float64)


def _run_average(params: Averaging, settings: Settings, x: Array, out: Array) -> None:
    primitives.average(
        x, out, params.axes, params.count_include_pad, params.divisor, settings, params.border
    )


def _run_spread(params: Averaging, settings: Settings, y: Array, out: Array) -> None:
    primitives.spread(
        y, out, params.axes, params.count_include_pad, params.divisor, settings, params.border
    )


def _run_select(
    params: Selection, settings: Settings, x: Array, out: Array, indices: Array | None = None
) -> None:
    primitives.select(
        x, out, indices, params.axes, params.kind, settings, params.border, params.skip_nan
    )


def _run_masked_select(
    params: Selection,
    settings: Settings,
    x: Array,
    mask: Array,
    out: Array,
    indices: Array | None = None,
) -> None:
    primitives.select(
        x, out, indices, params.axes, params.kind, settings, params.border, params.skip_nan, mask
    )


def _run_scatter(
    params: Selection, settings: Settings, y: Array, indices: Array, out: Array
) -> None:
    primitives.scatter(y, indices, out, None if params.border else params.axes, True, settings)


def _find_last_writes(params: Selection, settings: Settings, indices: Array, out: Array) -> None:
    primitives.mask_overwritten_indices(
        indices, out, math.prod([axis.size for axis in params.axes]), settings
    )


def _run_unfold(params: Patches, settings: Settings, x: Array, patches: Array) -> None:
    if x.itemsize > 16:  # complex long double is too wide to move as one value
        _run_unfold(params, settings, x.real, patches.real)
        _run_unfold(params, settings, x.imag, patches.imag)
    elif params.border == "zeros":
        primitives.unfold(x, patches, params.axes, params.border, settings)
    else:
        run_on_one_period(
            lambda axes, a, b: primitives.unfold(a, b, axes, params.border, settings),
            params,
            (x, patches),
            1,
        )


def _run_fold(params: Patches, settings: Settings, patches: Array, out: Array) -> None:
    if params.border == "zeros":
        primitives.fold(patches, out, params.axes, params.border, settings)
    else:
        run_on_one_period(
            lambda axes, a, b: primitives.fold(a, b, axes, params.border, settings),
            params,
            (patches, out),
            0,
        )


def _add_bias(params: Broadcast, settings: Settings, x: Array, bias: Array, out: Array) -> None:
    """``bias`` varies along at most one axis, which is treated as the channel axis."""
    axis = int(np.argmax(bias.shape))
    new_axes = (None,) * max(3 - x.ndim, 0)
    x, out = (np.moveaxis(array[new_axes], len(new_axes) + axis, 1) for array in (x, out))
    primitives.add_bias(x, bias.ravel(), out, settings)


_OPS = [
    _define_conv_op("conv", (INPUT, WEIGHT, roles.OUTPUT_BIAS), OUTPUT),
    _define_conv_op("conv_input", (OUTPUT, WEIGHT, roles.INPUT_BIAS), INPUT),
    _define_conv_op("conv_weight", (INPUT, OUTPUT._replace(name="y")), WEIGHT),
    # The sum of each channel of a convolution's result, transposed or not.
    OpDef(
        "conv_bias",
        Convolution,
        (roles.INPUT_OR_OUTPUT,),
        (roles.BIAS,),
        _infer_float_dtypes,
        _sum_channels,
        derivatives.CONV_BIAS,
        _scale_groups,
    ),
    OpDef(
        "average",
        Averaging,
        (SRC,),
        (DST,),
        _infer_float_dtypes,
        _run_average,
        make_linear_derivative("average", "spread"),
    ),
    OpDef(
        "spread",
        Averaging,
        (DST,),
        (SRC,),
        _infer_float_dtypes,
        _run_spread,
        make_linear_derivative("spread", "average"),
    ),
    OpDef(
        "select",
        Selection,
        (SRC,),
        (DST,),
        _infer_select_dtypes,
        _run_select,
        derivatives.SELECT,
    ),
    OpDef(
        "select_with_indices",
        Selection,
        (SRC,),
        (DST, roles.SELECTED_INDICES),
        _infer_select_dtypes,
        _run_select,
        derivatives.SELECT_WITH_INDICES,
    ),
    OpDef(
        "gather",
        Selection,
        (SRC, INDICES),
        (DST,),
        _infer_gather_dtypes,
        lambda p, s, x, indices, out: primitives.gather(x, indices, out, s),
        make_linear_derivative("gather", "scatter", indexed=True),
    ),
    # Adds the values that share an index.
    OpDef(
        "scatter",
        Selection,
        (DST, INDICES),
        (SRC,),
        _infer_float_dtypes,
        _run_scatter,
        make_linear_derivative("scatter", "gather", indexed=True),
    ),
    # Of the values that share an index, keeps the last in row-major order.
    OpDef(
        "unpool",
        Selection,
        (DST, INDICES),
        (SRC,),
        _infer_gather_dtypes,
        lambda p, s, y, indices, out: primitives.scatter(y, indices, out, None, False, s),
        derivatives.UNPOOL,
    ),
    # The indices that unpooling does not overwrite, and -1 for the rest.
    OpDef("survivors", Selection, (INDICES,), (INDICES,), _infer_gather_dtypes, _find_last_writes),
    OpDef(
        "unfold",
        Patches,
        (INPUT,),
        (PATCHES,),
        _infer_copy_dtypes,
        _run_unfold,
        make_linear_derivative("unfold", "fold"),
    ),
    OpDef(
        "fold",
        Patches,
        (PATCHES,),
        (INPUT,),
        _infer_fold_dtypes,
        _run_fold,
        make_linear_derivative("fold", "unfold"),
    ),
    # Only for the NumPy API: frameworks use their native addition and its derivative.
    OpDef(
        "bias_add",
        Broadcast,
        (roles.ADDEND, roles.BROADCAST_BIAS),
        (roles.ADDEND,),
        lambda p, x, bias: dtypes.get_conv_dtypes(x, x, bias),
        _add_bias,
    ),
]

TABLE = {op.name: op for op in (*_OPS, *pointwise.OPS)}

# The selection ops with a mask as their second operand, for NumPy's masked arrays.
MASKED_OPS = {
    name: OpDef(
        name,
        Selection,
        (SRC, MASK),
        TABLE[name].results,
        _infer_select_dtypes,
        _run_masked_select,
    )
    for name in ("select", "select_with_indices")
}


def get_conv_plan(params: Convolution, form: str, x: Array, weight: Array) -> ConvPlan:
    """The plan of ``conv`` into a new array, or of a gradient. Reads and allocates no data."""
    shapes.check_choice("form", form, ("forward", "input", "weight"))
    key = x.shape, x.dtype, weight.shape, weight.dtype, None, None
    (result,), views, staged = get_signature(TABLE["conv"], params, *key)
    arrays: list[Any] = [x, weight, None, make_meta_array(result.shape, result.dtype)]
    for i, dtype in staged:
        arrays[i] = make_meta_array(arrays[i].shape, dtype, arrays[i].strides)
    for i, _, order in views:
        arrays[i] = arrays[i].transpose(order)
    x, weight, _, y = arrays
    axes, reduced_shape = reduce_to_one_period(params, y.shape)
    args = axes, params.groups, params.border, params.method
    return primitives.conv_plan(form, x, weight, y[tuple(map(slice, reduced_shape))], *args)


def make_meta_array(shape: Shape, dtype: DType, like_strides: Shape | None = None) -> Array:
    """A dense array with no storage, never to be read. Its axis order follows ``like_strides``."""
    steps = like_strides or range(len(shape), 0, -1)
    order = sorted(range(len(shape)), key=lambda axis: -abs(steps[axis]))
    strides = shapes.compute_dense_strides(shape, order, dtype.itemsize)
    storage = np.empty(1, f"V{dtype.itemsize}")  # as_strided loses the dtypes of ml_dtypes
    return as_strided(storage, shape, strides, writeable=False).view(dtype)
