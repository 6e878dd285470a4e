"""A network as a front end describes it. Every operation is checked as it is added."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from voxwin import dtypes, ops, shapes
from voxwin.dtypes import DType
from voxwin.primitives.fusion import ACTIVATIONS
from voxwin.shapes import Axis, Shape

__all__ = ["ACTIVATIONS", "ARITHMETIC", "Network", "Value"]

ARITHMETIC = ("add", "subtract", "multiply", "divide")
_TABLE_OPS = ("conv", "conv_input", "norm", "norm_given", "select", "average", "resample")
_FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")


@dataclass(frozen=True, eq=False)
class Value:
    """An array in a network, and the op that produces it."""

    shape: Shape
    dtype: DType
    op: str
    operands: tuple[Any, ...] = ()  # values, numbers, and None for those that are absent
    params: Any = None
    name: str = ""


class Network:
    """Each method adds one op and returns its result. ``name`` is for the printed schedule."""

    def __init__(self) -> None:
        self.inputs: list[Value] = []
        self.values: dict[Value, None] = {}  # a set, in insertion order

    def add_input(self, shape: Sequence[int], dtype: DTypeLike, name: str = "") -> Value:
        """Declare an input. ``Schedule.run`` takes the inputs in the order of declaration."""
        sizes = tuple([shapes.check_integer(f"shape[{i}]", size) for i, size in enumerate(shape)])
        name = name or f"in{len(self.inputs)}"
        self.inputs.append(
            self._add_value(sizes, _check_float_dtype(dtype), "input", (), None, name)
        )
        return self.inputs[-1]

    def apply(self, op: str, params: Any, *operands: Value | None, name: str = "") -> Value:
        """Add an op of ``ops.TABLE``, with ``None`` for each absent operand.

        ``op`` is ``conv``, ``conv_input``, ``norm``, ``norm_given``, ``select``, ``average`` or
        ``resample``. The result has the first operand's dtype, and 16-bit floats mix with
        float32.
        """
        operation = ops.TABLE[shapes.check_choice("op", op, _TABLE_OPS)]
        if not isinstance(params, operation.params_type):
            raise TypeError(f"{op} needs {operation.params_type.__name__} params, got {params}")
        op_params: Any = params
        if op_params.channels_last or getattr(params, "window_first", False):
            raise ValueError(f"params must be channels-first, got {params}; pass transposed views")
        if len(operands) != len(operation.operands):
            raise TypeError(f"{op} takes {len(operation.operands)} operands, got {len(operands)}")
        x = _check_rank(operands[0])
        _get_compute_dtype([operand for operand in operands if operand])
        shapes.check_axes(op_params.axes)
        operand_shapes = [operand.shape if operand else None for operand in operands]
        (result,) = operation.infer(
            op_params, operand_shapes, [x.dtype if each else None for each in operands]
        )
        if op == "conv" and x.op == "pad" and (padded := _fuse_padding(op_params, *x.params)):
            op_params, operands = padded, (x.operands[0], *operands[1:])
        if getattr(op_params, "border", None) not in (None, "zeros"):
            _check_padding(op_params.axes, op_params.border)
        return self._add_value(result.shape, x.dtype, op, operands, op_params, name)

    def activate(self, x: Value, kind: str, slope: float | Value = 0.0, name: str = "") -> Value:
        """``kind`` is one of ``ACTIVATIONS``. ``slope`` is ``leaky_relu``'s, or ``elu``'s alpha.

        For PReLU, ``slope`` is a value with one element, or one per channel.
        """
        if shapes.check_choice("activation", kind, ACTIVATIONS) == "identity":
            return x
        _check_rank(x)
        if isinstance(slope, Value):
            _get_compute_dtype([x, slope])
            if slope.shape not in ((), (1,), (x.shape[1],)):
                raise ValueError(f"slope must have 1 or {x.shape[1]} elements, got {slope.shape}")
        return self._add_value(
            x.shape, x.dtype, "activate", (x, _normalize_operand(slope)), kind, name
        )

    def combine(self, op: str, a: Value | float, b: Value | float, name: str = "") -> Value:
        """``op`` is one of ``ARITHMETIC``, broadcast as in NumPy. Mixed floats give float32."""
        values = [operand for operand in (a, b) if isinstance(operand, Value)]
        shape = np.broadcast_shapes(*[value.shape for value in values])
        if not 3 <= len(shape) <= 5:
            raise ValueError(f"the result must have 1 to 3 spatial axes, got shape {shape}")
        compute_dtype = _get_compute_dtype(values)
        operand_dtypes = {value.dtype for value in values}
        operands = (_normalize_operand(a), _normalize_operand(b))
        dtype = operand_dtypes.pop() if len(operand_dtypes) == 1 else compute_dtype
        return self._add_value(
            shape, dtype, shapes.check_choice("op", op, ARITHMETIC), operands, None, name
        )

    def concatenate(self, parts: Sequence[Value], name: str = "") -> Value:
        """Concatenate ``parts`` along the channels. Mixed floats give float32."""
        if not parts:
            raise ValueError("parts must not be empty")
        batch, _, *spatial_shape = _check_rank(parts[0]).shape
        for part in parts:
            shapes.check_shape("each part", part.shape, (batch, None, *spatial_shape))
        compute_dtype, operand_dtypes = _get_compute_dtype(parts), {part.dtype for part in parts}
        shape = batch, sum([part.shape[1] for part in parts]), *spatial_shape
        dtype = operand_dtypes.pop() if len(operand_dtypes) == 1 else compute_dtype
        return self._add_value(shape, dtype, "concatenate", tuple(parts), None, name)

    def pad(
        self, x: Value, widths: Sequence[tuple[int, int]], border: str = "zeros", name: str = ""
    ) -> Value:
        """``widths`` is (before, after) per spatial axis. ``border`` is in ``shapes.BORDERS``."""
        sizes = _check_rank(x).shape[2:]
        if len(widths) != len(sizes):
            raise ValueError(f"widths must have {len(sizes)} pairs, got {widths}")
        pairs = [
            [shapes.check_integer("each width", width, 0) for width in pair] for pair in widths
        ]
        axes = tuple(
            Axis(size, 1, 1, 1, before, after, before + size + after)
            for size, (before, after) in zip(sizes, pairs, strict=True)
        )
        shapes.check_axes(axes)
        if shapes.check_border(border, axes) != "zeros":
            _check_padding(axes, border)
        shape = (*x.shape[:2], *[axis.count for axis in axes])
        return (
            x
            if shape == x.shape
            else self._add_value(shape, x.dtype, "pad", (x,), (axes, border), name)
        )

    def cast(self, x: Value, dtype: DTypeLike) -> Value:
        """Set the dtype in which ``x`` is materialized. It is rounded only when it is stored."""
        if (resolved := _check_float_dtype(dtype)) == x.dtype:
            return x
        cast = self._add_value(_check_rank(x).shape, resolved, "cast", (x,), None, "")
        _get_compute_dtype([x, cast])
        return cast

    def _add_value(self, shape: Shape, *fields: Any) -> Value:
        value = Value(tuple(shape), *fields)
        if 0 in shape:
            raise ValueError(f"shape must not contain 0, got {shape}")
        if any(isinstance(each, Value) and each not in self.values for each in value.operands):
            raise ValueError(f"an operand of {value.op} belongs to another network")
        self.values[value] = None
        return value


def _check_float_dtype(dtype: DTypeLike) -> DType:
    resolved = np.dtype(dtype)
    if resolved.name not in _FLOAT_DTYPES or not resolved.isnative:
        raise TypeError(f"dtype must be one of {', '.join(_FLOAT_DTYPES)}, got {resolved}")
    return resolved


def _check_rank(x: Value | None) -> Value:
    if x is None or not 3 <= len(x.shape) <= 5:
        raise ValueError(f"data must have 1 to 3 spatial axes, got shape {x and x.shape}")
    return x


def _normalize_operand(operand: Value | float) -> Value | float:
    return operand if isinstance(operand, Value) else float(operand)


def _get_compute_dtype(values: Sequence[Value]) -> DType:
    compute_dtypes = {
        dtypes.get_float_dtypes("an operand", value.dtype).compute_dtype for value in values
    }
    if len(compute_dtypes) > 1:
        names = [value.dtype.name for value in values]
        raise TypeError(f"float64 does not mix with other floats, got dtypes {names}")
    return compute_dtypes.pop()


def _check_padding(axes: Sequence[Axis], border: str) -> None:
    for dim, axis in enumerate(axes):
        if (padding := max(axis.before, axis.after)) > axis.size:
            raise ValueError(f"{padding=} exceeds size={axis.size} on axis {dim} for {border=}")


def _fuse_padding(
    conv: ops.Convolution, pads: Sequence[Axis], border: str
) -> ops.Convolution | None:
    """Return ``conv`` with ``pads`` folded into its padding, or None if that is impossible."""
    conv_padding = [width for axis in conv.axes for width in (axis.before, axis.after)]
    overhangs = any(axis.get_span(0, axis.count)[1] > axis.size + axis.after for axis in conv.axes)
    if (
        min(conv_padding) < 0
        or overhangs
        or (any(conv_padding) and not conv.border == border == "zeros")
    ):
        return None
    axes = tuple(map(_add_padding, conv.axes, pads, strict=True))
    shapes.check_axes(axes)
    return conv._replace(axes=axes, border=border)


def _add_padding(axis: Axis, pad: Axis) -> Axis:
    widened = axis._replace(
        size=pad.size, before=axis.before + pad.before, after=axis.after + pad.after
    )
    # Fusing a pad must not rule out the fast methods, as a causal axis does. No window reads this.
    return widened._replace(after=1) if widened.is_causal and not axis.is_causal else widened
