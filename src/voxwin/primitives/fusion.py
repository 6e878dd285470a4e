"""Prologues and epilogues of a kernel's tile loads and stores, and a copy that applies them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from voxwin.plans import machine
from voxwin.plans.copies import plan_pointwise_pass
from voxwin.plans.elements import get_accumulator_dtype
from voxwin.plans.layouts import has_channels_last, pad_to_rank3
from voxwin.primitives.copies import copy
from voxwin.primitives.launch import launch_kernel
from voxwin.runtime.isa import kernels
from voxwin.runtime.memory import Array
from voxwin.runtime.threads import ThreadSettings

_ACTIVATIONS = {code.name.lower(): int(code) for code in kernels.Activation}
ACTIVATIONS = tuple(_ACTIVATIONS)
_CENTER, _SCALE, _SHIFT, _SLOPE, _FIRST_OPERAND = map(int, kernels.Coefficient)
_OPCODES = {code.name.removeprefix("OP_").lower(): int(code) for code in kernels.ArithmeticOp}

# A scalar, or an array of shape (C,) or (N, C).
type Coefficient = float | Array
# A deferred call whose operands and plan are already resolved.
type BoundCall = Callable[[], Any]


class DeferredStatistics(NamedTuple):
    """A norm's statistics, which are read only when a bound call runs."""

    moments: tuple[Array, ...]  # as epilogues write them, one per concatenated part
    group_size: int  # channels per statistic
    across_batch: bool
    eps: float
    first_channel: int = 0  # the first concatenated channel that the coefficients apply to


class Pointwise(NamedTuple):
    """``activation(arithmetic((x - center) * scale + shift))``.

    ``arithmetic`` lists operations, "add", "multiply" or "divide", each with its second operand.

    With ``statistics``, their mean is the center and their standard deviation divides the scale.
    """

    center: Coefficient = 0
    scale: Coefficient = 1
    shift: Coefficient = -0.0  # Adding it preserves the sign of a zero.
    activation: str = "identity"
    slope: Coefficient = 0  # of a leaky ReLU, or an ELU's alpha
    statistics: DeferredStatistics | None = None
    arithmetic: tuple[tuple[str, Coefficient], ...] = ()


class Source(NamedTuple):
    """A range of a call's input channels. The prologue does not apply to zero padding."""

    array: Array
    prologue: Pointwise | None = None
    repeats: tuple[int, ...] = ()  # the nearest-neighbor upsampling factor of each axis


class Epilogue(NamedTuple):
    """The bias, then ``pointwise`` with the residual added before its activation."""

    bias: Array | None = None
    pointwise: Pointwise | None = None
    residual: Array | None = None  # It may be the output itself.
    # Float64, (2, N, C). Receives the mean and biased variance of each output channel.
    moments: Array | None = None


def bind_copy(
    sources: Sequence[Source], epilogue: Epilogue, out: Array, settings: ThreadSettings | None
) -> BoundCall:
    """Return a deferred call that concatenates ``sources`` along the channels into ``out``.

    ``out`` may be the only source. Only the post-op coefficients are read now.
    """
    kernel_source, kernel_epilogue, setup_calls = make_kernel_operands(
        sources, epilogue, out, settings
    )
    return compose_calls(
        [*setup_calls, _bind_load_store(kernel_source, kernel_epilogue, out, settings)]
    )


def add_bias(
    x: Array, bias: Array | None, out: Array, settings: ThreadSettings | None = None
) -> None:
    """Add a per-channel ``bias``. ``out`` has a float dtype, and may be ``x`` itself."""
    copy_with_epilogue(x, bias, out, settings)


def copy_with_epilogue(
    source: Any, epilogue: Any, out: Array, settings: ThreadSettings | None
) -> None:
    """``source`` and ``epilogue`` are in the format that ``make_kernel_operands`` returns."""
    _bind_load_store(source, epilogue, out, settings)()


def compose_calls(calls: Sequence[BoundCall]) -> BoundCall:
    return calls[0] if len(calls) == 1 else lambda: [call() for call in calls]


def make_kernel_operands(
    sources: Sequence[Source], epilogue: Epilogue, out: Array, settings: ThreadSettings | None
) -> tuple[Any, Any, list[BoundCall]]:
    """Return the source and epilogue in the kernels' format, and the setup calls to run first.

    The source is an array or a list of segments. The epilogue is a bias array, None or a tuple.
    """
    (bias, pointwise, residual, moments), (array, prologue, repeats) = epilogue, sources[0]
    compute_dtype, setup_calls = get_accumulator_dtype(out.dtype), list[BoundCall]()
    if residual is not None and (residual.strides != out.strides or residual.dtype != out.dtype):
        # Each output is read before it is written, so ``out`` can stage the residual.
        if out.size:
            if array.ctypes.data == out.ctypes.data:
                setup_calls.append(partial(copy, saved := np.empty_like(array), array, settings))
                array, sources = saved, [Source(saved, prologue, repeats), *sources[1:]]
            setup_calls.append(partial(copy, out, residual, settings))
        residual = out
    kernel_source: Any = array
    if len(sources) > 1 or prologue or max(repeats, default=1) > 1:
        kernel_source = [
            (
                array,
                pad_to_rank3(repeats, 1),
                prologue and _pack_coefficients(prologue, array, compute_dtype, setup_calls),
            )
            for array, prologue, repeats in sources
        ]
    if pointwise is None and residual is None:
        return kernel_source, bias if moments is None else (bias, None, None, moments), setup_calls
    coefficients = _pack_coefficients(pointwise or Pointwise(), out, compute_dtype, setup_calls)
    return kernel_source, (bias, coefficients, residual, moments), setup_calls


def _bind_load_store(
    source: Any, epilogue: Any, out: Array, settings: ThreadSettings | None
) -> BoundCall:
    moments = epilogue[3] if isinstance(epilogue, tuple) else None
    if not out.size:
        return lambda: moments is None or moments.fill(0)
    layout = has_channels_last(out.shape, out.strides), get_accumulator_dtype(out.dtype)
    plan = plan_pointwise_pass(out.shape, *layout, moments is not None, machine.HOST)
    return partial(launch_kernel, kernels.load_and_store, plan, settings, source, epilogue, out)


def _pack_coefficients(
    pointwise: Pointwise, array: Array, compute_dtype: np.dtype, setup_calls: list[BoundCall]
) -> tuple[Array, int, bytes]:
    """If the coefficients depend on deferred statistics, append a call to ``setup_calls``."""
    center, scale, shift, activation, slope, statistics, arithmetic = pointwise
    operands = [operand for _, operand in arithmetic]
    is_batch_invariant = not statistics and all(
        [getattr(each, "ndim", 0) < 2 for each in (center, scale, shift, slope, *operands)]
    )
    samples, channels = array.shape[:2]
    lane_padding = machine.HOST.count_lanes(compute_dtype.itemsize)
    shape = (
        1 if is_batch_invariant else samples,
        _FIRST_OPERAND + len(operands),
        channels + lane_padding,
    )
    buffer = np.zeros(shape, compute_dtype)
    coefficients = buffer[..., :channels]
    coefficients[:, _CENTER], coefficients[:, _SCALE] = center, scale
    coefficients[:, _SHIFT], coefficients[:, _SLOPE] = shift, slope
    for index, operand in enumerate(operands, _FIRST_OPERAND):
        coefficients[:, index] = operand
    if statistics:
        setup_calls.append(
            partial(kernels.standardize, buffer, *statistics, statistics.first_channel + channels)
        )
    return buffer, _ACTIVATIONS[activation], bytes([_OPCODES[op] for op, _ in arithmetic])
