"""The op definitions for norms and resampling."""

import functools
from collections.abc import Callable
from typing import Any

from voxwin import dtypes, primitives
from voxwin.dtypes import DType, OpDTypes
from voxwin.ops import norm_derivatives, roles
from voxwin.ops.derivatives import make_linear_derivative
from voxwin.ops.op_def import Derivative, OpDef, Role
from voxwin.ops.params import Normalization, Resampling
from voxwin.plans.pointwise.interpolation import Interpolation
from voxwin.plans.pointwise.norms import Statistics
from voxwin.runtime.memory import Array
from voxwin.runtime.threads import ThreadSettings
from voxwin.shapes import Shape

Settings = ThreadSettings | None


def _get_statistic_shape(params: Normalization, first_shape: Shape) -> Shape:
    return (params.groups,) if params.across_batch else (first_shape[0], params.groups)


def _get_compute_dtype(params: Any, types: OpDTypes) -> DType:
    return types.compute_dtype


X = roles.INPUT
DY = X._replace(name="dy")
WEIGHT, BIAS = roles.INPUT_BIAS._replace(name="weight"), roles.INPUT_BIAS
DWEIGHT, DBIAS = (role._replace(dtype=_get_compute_dtype) for role in (WEIGHT, BIAS))
MEAN = roles.BIAS._replace(
    name="mean",
    side="statistic",
    shape=_get_statistic_shape,
    channel_axis=lambda params: int(not params.across_batch),
    dtype=_get_compute_dtype,
)
VARIANCE, RSTD = MEAN._replace(name="variance"), MEAN._replace(name="rstd")
GIVEN_STATS = MEAN._replace(optional=True), VARIANCE


def _check_float(name: str, dtype: DType) -> OpDTypes:
    if dtype.kind in "biu":
        raise TypeError(f"{name} must be a float, got {dtype}")
    return dtypes.get_float_dtypes(name, dtype)


def _infer_norm_dtypes(
    operands: tuple[Role, ...], params: Normalization, *operand_dtypes: DType | None
) -> OpDTypes:
    """Check a norm's dtypes. Parameters and statistics may be float32 with 16-bit data."""
    present = [(r, d) for r, d in zip(operands, operand_dtypes, strict=True) if d is not None]
    types = _check_float(operands[0].name, present[0][1])
    for role, dtype in present:
        allowed = {types.result_dtype} if role.side == "src" else {*types}
        if _check_float(role.name, dtype).result_dtype not in allowed:
            names = " or ".join(sorted(map(str, allowed)))
            raise TypeError(f"{role.name} must be {names}, got {dtype}")
    return types


def _scale_groups(params: Normalization, factor: Any) -> Normalization:
    return params._replace(channels=params.channels * factor, groups=params.groups * factor)


def _define_norm_op(
    name: str,
    operands: tuple[Role, ...],
    results: tuple[Role, ...],
    kernel: Callable[..., None],
    derivative: Derivative,
) -> OpDef:
    rules = functools.partial(_infer_norm_dtypes, operands), kernel, derivative, _scale_groups
    return OpDef(name, Normalization, operands, results, *rules, mixes_samples=True)


def _run_norm(
    params: Normalization, settings: Settings, x: Array, weight: Array, bias: Array, *results: Any
) -> None:
    statistics = Statistics(params.groups, params.across_batch, False)
    primitives.normalize(
        x, weight, bias, results[0], results[1:] or (None,) * 3, statistics, params.eps, settings
    )


def _run_norm_given(params: Normalization, settings: Settings, *arrays: Any) -> None:
    x, weight, bias, mean, variance, out = arrays
    statistics = Statistics(params.groups, params.across_batch, True)
    primitives.normalize(
        x, weight, bias, out, (mean, variance, None), statistics, params.eps, settings
    )


def _run_group_mean(params: Normalization, settings: Settings, x: Array, out: Array) -> None:
    primitives.compute_group_mean(
        x, out, Statistics(params.groups, params.across_batch, False), settings
    )


def _define_gradient_op(name: str, given_stats: bool, has_dx: bool) -> OpDef:
    def run_kernel(
        params: Normalization, settings: Settings, dy: Array, x: Array, *rest: Any
    ) -> None:
        arrays: Any = rest if has_dx else (None, *rest[:2], None, *rest[2:])
        weight, mean, var_or_rstd, *out = arrays
        statistics = Statistics(params.groups, params.across_batch, given_stats)
        primitives.compute_norm_gradient(
            dy, x, weight, mean, var_or_rstd, out, statistics, params.eps, settings
        )

    operands = (DY, X, *[WEIGHT] * has_dx, *(GIVEN_STATS if given_stats else (MEAN, RSTD)))
    results = (*[X] * has_dx, DWEIGHT, DBIAS)
    derivative = norm_derivatives.make_gradient_derivative(given_stats, has_dx)
    return _define_norm_op(name, operands, results, run_kernel, derivative)


def _define_forward_op(
    name: str, input_stats: tuple[Role, ...], output_stats: tuple[Role, ...]
) -> OpDef:
    kernel = _run_norm_given if input_stats else _run_norm
    rules = kernel, norm_derivatives.make_forward_derivative(name)
    return _define_norm_op(name, (X, WEIGHT, BIAS, *input_stats), (X, *output_stats), *rules)


def _infer_resample_dtypes(params: Resampling, x: DType) -> OpDTypes:
    if params.mode == "linear":
        return _check_float("x", x)
    return OpDTypes(dtypes.get_copy_dtype("x", x), dtypes.get_copy_dtype("x", x))


def _define_resample_op(
    name: str, transpose: str, op_roles: tuple[Role, Role], infer_dtypes: Any
) -> OpDef:
    def run_kernel(params: Resampling, settings: Settings, x: Array, out: Array) -> None:
        interpolation = Interpolation(
            params.mode, params.align_corners, params.scales, params.vectorized
        )
        getattr(primitives, name)(x, out, interpolation, settings)

    rules = infer_dtypes, run_kernel, make_linear_derivative(name, transpose)
    return OpDef(name, Resampling, op_roles[:1], op_roles[1:], *rules)


OPS = [
    _define_forward_op("norm", (), ()),
    _define_forward_op("norm_with_statistics", (), (MEAN, VARIANCE, RSTD)),
    _define_forward_op("norm_given", GIVEN_STATS, ()),
    _define_gradient_op("norm_gradient", given_stats=False, has_dx=True),
    _define_gradient_op("norm_parameter_gradient", given_stats=False, has_dx=False),
    _define_gradient_op("norm_given_gradient", given_stats=True, has_dx=True),
    _define_gradient_op("norm_given_parameter_gradient", given_stats=True, has_dx=False),
    # Returns, for each element, the mean that normalizes it. Second derivatives need it.
    _define_norm_op(
        "norm_mean", (X,), (X,), _run_group_mean, make_linear_derivative("norm_mean", "norm_mean")
    ),
    _define_resample_op(
        "resample", "resample_transpose", (roles.SRC, roles.DST), _infer_resample_dtypes
    ),
    _define_resample_op(
        "resample_transpose",
        "resample",
        (roles.DST, roles.SRC),
        lambda p, y: _check_float("x", y),
    ),
]
