"""Which calls fall back to the framework's native op."""

import ml_dtypes
import numpy as np
import pytest

from voxwin import ops, shapes
from voxwin.ops import fallback
from voxwin.shapes import Bins

BFLOAT16, FLOAT16, FLOAT32 = map(np.dtype, (ml_dtypes.bfloat16, np.float16, np.float32))


def get_conv_fallback_reason(window, dtype, groups=1, method="auto", size=24):
    shape = (1, 64, size, size, size)
    info = shapes.conv_info(shape, (64, 64 // groups, *[window] * 3), 1, "same", groups=groups)
    return fallback.get_fallback_reason(
        ops.Convolution.from_geometry(info, method=method), shape, dtype
    )


def test_only_short_calls_fall_back_in_float32(monkeypatch):
    monkeypatch.setattr(fallback, "get_cpu_flags", lambda: {"amx_bf16", "avx512_bf16"})
    assert "too short" in get_conv_fallback_reason(
        1, FLOAT32, size=2
    ) and not get_conv_fallback_reason(1, FLOAT32)
    for size in 4, 256:
        windows, bins = shapes.resolve_axes((size, size), 2, 2), (Bins(size, 1),) * 2
        for params in (
            ops.Selection(windows),
            ops.Averaging(bins),
            ops.Normalization(bins, 16, 4),
            ops.Resampling((Bins(1, size),) * 2),
        ):
            assert bool(fallback.get_fallback_reason(params, (1, 16, size, size), BFLOAT16)) == (
                size == 4
            )


@pytest.mark.parametrize("flags", [set(), {"avx512_bf16"}, {"avx512_bf16", "amx_bf16"}])
def test_16_bit_conv_fallback_depends_on_cpu_flags(monkeypatch, flags):
    monkeypatch.setattr(fallback, "get_cpu_flags", lambda: flags)
    assert bool(get_conv_fallback_reason(3, BFLOAT16)) == ("amx_bf16" in flags)
    assert bool(get_conv_fallback_reason(1, BFLOAT16)) == bool(flags)
    assert bool(get_conv_fallback_reason(3, BFLOAT16, method="direct")) == bool(flags)
    assert bool(get_conv_fallback_reason(1, BFLOAT16, size=64)) == ("amx_bf16" in flags)
    assert not get_conv_fallback_reason(3, BFLOAT16, groups=64) and not get_conv_fallback_reason(
        1, FLOAT16
    )
