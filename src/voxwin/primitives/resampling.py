"""Nearest and linear resampling, to the sizes of ``out``."""

import numpy as np

from voxwin.plans import machine
from voxwin.plans.pointwise.interpolation import Interpolation
from voxwin.plans.pointwise.resampling import plan_resample
from voxwin.primitives.launch import launch_kernel
from voxwin.runtime.isa import kernels
from voxwin.runtime.memory import Array
from voxwin.runtime.threads import ThreadSettings

_UINT_DTYPES = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


def resample(
    x: Array, out: Array, interpolation: Interpolation, settings: ThreadSettings | None = None
) -> None:
    """The nearest modes copy any dtype."""
    if interpolation.mode == "linear":
        _run_resample(x, out, interpolation, False, x.dtype, settings)
    elif x.itemsize in _UINT_DTYPES:
        uint_dtype = _UINT_DTYPES[x.itemsize]
        _run_resample(
            x.view(uint_dtype), out.view(uint_dtype), interpolation, False, x.dtype, settings
        )
    else:
        words, out_words = x[..., None].view(_UINT_DTYPES[8]), out[..., None].view(_UINT_DTYPES[8])
        for i in range(words.shape[-1]):
            _run_resample(words[..., i], out_words[..., i], interpolation, False, x.dtype, settings)


def resample_transpose(
    y: Array, out: Array, interpolation: Interpolation, settings: ThreadSettings | None = None
) -> None:
    """Write to each element of ``out`` the weighted sum of the ``y`` elements that read it."""
    _run_resample(y, out, interpolation, True, y.dtype, settings)


def _run_resample(
    source: Array,
    out: Array,
    interpolation: Interpolation,
    transposed: bool,
    precision: np.dtype,
    settings: ThreadSettings | None,
) -> None:
    if not source.size:
        out.fill(0)
    elif out.size:
        metadata = (source.shape, source.strides, source.dtype), (out.shape, out.strides, out.dtype)
        plan = plan_resample(*metadata, interpolation, transposed, precision, machine.HOST)
        launch_kernel(kernels.resample, plan, settings, source, out)
