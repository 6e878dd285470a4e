# Conversions between float32 and float16 or bfloat16, on bit patterns in 32-bit lanes. No float sum
# here depends on a denormal operand, so flushing denormals changes nothing.

cdef enum:
    FRACTION_SHIFT = 13  # float32's additional fraction bits
    EXPONENT_BIAS_DELTA = 112 << 23  # float32's bias minus float16's
    MIN_NORMAL = 113 << 23  # float16's, as a float32
    EXPONENT = 0xFF << 23


cdef inline vi32 splat_bits(int value) noexcept nogil:
    return fill(<vi32*>NULL, value)


cdef inline vi32 shift_to_high_half(vi32 half) noexcept nogil:
    cdef vu32 wide = (<vu32*>&half)[0] << 16
    return (<vi32*>&wide)[0]


cdef inline vi32 add_as_floats(vi32 a, vi32 b) noexcept nogil:
    cdef vf32 total = (<vf32*>&a)[0] + (<vf32*>&b)[0]
    return (<vi32*>&total)[0]


cdef inline vi32 widen_float16(vi32 half) noexcept nogil:
    cdef vi32 magnitude = half & splat_bits(0x7FFF)
    cdef vi32 wide = (magnitude << FRACTION_SHIFT) + splat_bits(EXPONENT_BIAS_DELTA)
    # A denormal equals its fraction at the minimum exponent, minus the implicit leading one.
    cdef vi32 denormal = add_as_floats(wide + splat_bits(1 << 23),
                                       splat_bits(MIN_NORMAL) | splat_bits(~0x7FFFFFFF))
    wide = select(less(magnitude, splat_bits(0x400)), denormal, wide)
    wide = select(less(magnitude, splat_bits(0x7C00)), wide, wide | splat_bits(EXPONENT))
    return wide | shift_to_high_half(half ^ magnitude)


cdef inline vi32 narrow_float16(vi32 wide) noexcept nogil:
    cdef vi32 magnitude = wide & splat_bits(0x7FFFFFFF)
    cdef vi32 overflow = splat_bits(EXPONENT_BIAS_DELTA + (31 << 23))
    cdef vi32 finite = index_min(magnitude, overflow), exponent = finite & splat_bits(EXPONENT)
    exponent = select(less(exponent, splat_bits(MIN_NORMAL)), splat_bits(MIN_NORMAL), exponent)
    # Adding a number whose ULP equals float16's leaves the rounded digits in the low bits.
    cdef vi32 coarse = exponent + splat_bits(FRACTION_SHIFT << 23)
    cdef vi32 half = add_as_floats(finite, coarse) - coarse
    half = half + ((exponent - splat_bits(MIN_NORMAL)) >> FRACTION_SHIFT)
    half = select(less(splat_bits(EXPONENT), magnitude), splat_bits(0x7E00), half)
    return half | ((wide >> 16) & splat_bits(0x8000))


cdef inline vi32 narrow_bfloat16(vi32 wide) noexcept nogil:
    """Every NaN becomes a quiet NaN of the same sign, which rounding leaves unchanged."""
    cdef vf32 value = (<vf32*>&wide)[0], is_nan = not_equal(value, value)
    cdef vi32 quiet = (wide & splat_bits(~0x7FFFFFFF)) | splat_bits(0x7FC00000)
    wide = select((<vi32*>&is_nan)[0], quiet, wide)
    cdef vu32 word = (<vu32*>&wide)[0], below_half = fill(&word, 0x7FFF), one = fill(&word, 1)
    word = (word + below_half + ((word >> 16) & one)) >> 16
    return (<vi32*>&word)[0]
