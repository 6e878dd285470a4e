"""CPU feature detection, compared with NumPy's."""

import pytest
from numpy._core._multiarray_umath import __cpu_features__ as numpy_features

from voxwin.runtime import isa


def test_cpu_flags_match_numpy():
    names = {"fma": "FMA3"} | {
        flag: flag.upper()
        for flag in ("f16c", "avx2", "avx512f", "avx512dq", "avx512bw", "avx512vl")
    }
    detected = isa.kernels.get_cpu_flags() & set(names)
    assert detected == {flag for flag, name in names.items() if numpy_features.get(name)}
    assert isa.SUPPORTED[-1] == "baseline"
    assert ("avx512" in isa.SUPPORTED) == bool(numpy_features.get("AVX512_SKX"))


@pytest.mark.parametrize(
    "darwin_release, expected", [("20.6.0", 0x7), ("21.2.0", 0x7), ("21.3.0", 0xE7), ("25.0", 0xE7)]
)
def test_lazy_avx512_state_is_added_from_darwin_21_3(darwin_release, expected):
    assert isa.kernels.add_lazy_state(0x7, darwin_release) == expected
