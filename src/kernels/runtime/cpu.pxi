# x86 feature detection. Other CPUs report none of these features.

import os

cdef enum:
    EAX, EBX, ECX, EDX

cdef enum:
    # XCR0 bits for the register state that the OS must save.
    YMM_STATE = 0x6
    ZMM_STATE = 0xe6
    TILE_STATE = 0x60000


cdef bint has_bit(unsigned int leaf, unsigned int subleaf, int register, int bit):
    cdef unsigned int registers[4]
    return query_cpuid(leaf, subleaf, registers) and registers[register] >> bit & 1


def add_lazy_state(uint32_t xcr0, str darwin_release):
    """macOS sets XCR0's ZMM bits only after a thread's first AVX-512 instruction.

    Before Darwin 21.3, returning from a signal handler could corrupt the mask registers.
    """
    if [int(field) for field in darwin_release.split(".")[:2]] >= [21, 3]:
        return xcr0 | ZMM_STATE
    return xcr0


def get_cpu_flags():
    """The features that both the CPU and the OS support, named as in /proc/cpuinfo."""
    cdef uint32_t xcr0 = read_xcr0() if has_bit(1, 0, ECX, 27) else 0
    if darwin_has_avx512():
        xcr0 = add_lazy_state(xcr0, os.uname().release)
    features = {
        "fma": (1, 0, ECX, 12, YMM_STATE),
        "f16c": (1, 0, ECX, 29, YMM_STATE),
        "avx2": (7, 0, EBX, 5, YMM_STATE),
        "avx512f": (7, 0, EBX, 16, ZMM_STATE),
        "avx512dq": (7, 0, EBX, 17, ZMM_STATE),
        "avx512bw": (7, 0, EBX, 30, ZMM_STATE),
        "avx512vl": (7, 0, EBX, 31, ZMM_STATE),
        "avx512_bf16": (7, 1, EAX, 5, ZMM_STATE),
        "amx_bf16": (7, 0, EDX, 22, TILE_STATE),
        "amx_fp16": (7, 1, EAX, 21, TILE_STATE),
    }
    return frozenset([name for name, (leaf, subleaf, register, bit, state) in features.items()
                      if xcr0 & state == state and has_bit(leaf, subleaf, register, bit)])


def supported_isas():
    """The builds that this CPU can run, best first."""
    required_flags = {"avx512": {"fma", "avx512f", "avx512dq", "avx512bw", "avx512vl"},
                      "avx2": {"fma", "f16c", "avx2"}, "baseline": set(), }
    flags = get_cpu_flags()
    return [isa for isa in required_flags if required_flags[isa] <= flags]
