# The affine step that normalizes an element once its channel's statistics are known:
#
#     y  = (x - center) * scale + shift
#     dx = (x - center) * scale * slope + dy * gain + shift
#
# The center is the mean rounded to the compute type, so the difference is exact far from zero, and
# the shift compensates for that rounding.

cdef struct Affine:
    # One value per channel in the compute type, then a spare vector.
    char* center
    char* scale
    char* shift
    char* slope
    char* gain


cdef inline double get_rounding_error(double mean, isize itemsize) noexcept nogil:
    """`mean` minus its rounded value, the center."""
    cdef double center = <float>mean if itemsize == 4 else mean
    return 0 if center == mean else mean - center


cdef inline void set_affine(Affine* affine, isize channel, isize itemsize, double mean,
                            double scale, double bias) noexcept nogil:
    cdef double rounding = get_rounding_error(mean, itemsize)
    set_real(affine.center + channel * itemsize, mean, itemsize)
    set_real(affine.scale + channel * itemsize, scale, itemsize)
    set_real(affine.shift + channel * itemsize, bias - rounding * scale if rounding else bias,
             itemsize)


cdef inline void load_affine(real* coefficients, Affine affine, isize channel, bint channel_lanes,
                             bint paired) noexcept nogil:
    cdef char* arrays[5]
    cdef real* coefficient
    cdef int k
    arrays[0], arrays[1], arrays[2] = affine.center, affine.scale, affine.shift
    arrays[3], arrays[4] = affine.slope, affine.gain
    for k in range(5 if paired else 3):
        coefficient = <real*>(arrays[k] + channel * lane_size(coefficients))
        coefficients[k] = coefficient[0] if channel_lanes else <real>splat(coefficient)


cdef inline real normalize_vector(real x, real* coefficients) noexcept nogil:
    return (x - coefficients[0]) * coefficients[1] + coefficients[2]


cdef inline void apply_affine_vector(real* coefficients, Runs dst, Runs x, Runs dy, isize v,
                                     isize count, int type, bint paired) noexcept nogil:
    cdef isize offset = v * count_lanes(coefficients) * get_itemsize(type)
    cdef real value = load_as(coefficients, x.data + offset, count, type), addend
    if paired:
        addend = load_as(coefficients, dy.data + offset, count,
                         type) * coefficients[4] + coefficients[2]
        value = (value - coefficients[0]) * coefficients[1] * coefficients[3] + addend
    else:
        value = normalize_vector(value, coefficients)
    store_as(dst.data + offset, value, count, type)
    prefetch_pair(x.data + offset + x.prefetch_offset, dy.data + offset + dy.prefetch_offset,
                  paired)
    prefetch(dst.data + offset + dst.prefetch_offset)


cdef inline void apply_affine_runs(real* type_tag, Affine affine, Runs dst, Runs x, Runs dy,
                                   isize runs, isize count, bint channel_lanes, int type,
                                   bint paired) noexcept nogil:
    """Each run on the inner axis is `count` channels, or `count` elements of one channel."""
    cdef real buffer[5]
    cdef real* coefficients = buffer
    cdef isize lanes = count_lanes(type_tag), full_count = count // lanes, run, v
    for run in range(runs):
        if not channel_lanes:
            load_affine(coefficients, affine, run, False, paired)
        for v in range(full_count):
            if channel_lanes:
                load_affine(coefficients, affine, v * lanes, True, paired)
            apply_affine_vector(coefficients, dst, x, dy, v, lanes, type, paired)
        if count % lanes:
            if channel_lanes:
                load_affine(coefficients, affine, full_count * lanes, True, paired)
            apply_affine_vector(coefficients, dst, x, dy, full_count, count % lanes, type, paired)
        dst.data, x.data, dy.data = dst.data + dst.inner, x.data + x.inner, dy.data + dy.inner
