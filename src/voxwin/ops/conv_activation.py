"""Ops for a convolution with a fused activation."""

import dataclasses
import functools
from typing import Any

from voxwin import primitives
from voxwin.ops.op_def import Derivative, OpDef
from voxwin.ops.params import Convolution
from voxwin.primitives.fusion import Epilogue, Pointwise, Source
from voxwin.runtime.threads import ThreadSettings


@dataclasses.dataclass(frozen=True, eq=False)
class ConvActivationOp(OpDef):
    """``conv`` or ``conv_input``, followed by one of the primitives' activations."""

    activation: str = "identity"
    slope: float = 0.0


def fuse_activation(
    op: OpDef, activation: str, slope: float, derivative: Derivative
) -> ConvActivationOp:
    """Fuse ``activation`` into ``op``. ``derivative`` is an argument as it needs native ops."""
    kernel = functools.partial(_run_kernel, op.name, Pointwise(activation=activation, slope=slope))
    fields: dict[str, Any] = vars(op) | {"kernel": kernel, "derivative": derivative}
    return ConvActivationOp(**fields, activation=activation, slope=slope)


def _run_kernel(
    name: str,
    pointwise: Pointwise,
    params: Convolution,
    settings: ThreadSettings | None,
    *arrays: Any,
) -> None:
    x, weight, bias, out = arrays

    args = params.axes, params.groups, params.border, params.method, settings, name == "conv_input"
    primitives.fused_conv([Source(x)], weight, Epilogue(bias, pointwise), out, *args)
