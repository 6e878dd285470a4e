# Elementwise activations. Each propagates NaN, and evaluates its formula at infinities.

from libc.math cimport INFINITY, M_LOG2E, M_SQRT1_2, erfc

cpdef enum Activation:
    IDENTITY, RELU, RELU6, LEAKY_RELU, ELU, SILU, GELU, GELU_TANH, SIGMOID, TANH, HARDSWISH


cdef inline real make_constant(real* type_tag, double value) noexcept nogil:
    return fill(type_tag, value)


cdef inline real clamp(real x, double low, double high) noexcept nogil:
    x = select(less(x, make_constant(&x, low)), make_constant(&x, low), x)
    return select(less(make_constant(&x, high), x), make_constant(&x, high), x)


cdef inline double get_exp_limit(real* type_tag) noexcept nogil:
    """The bound on |x| within which exp(x) and exp(-x) are normal numbers."""
    return 87 if real is vf32 else 708


cdef inline real split_exp(real x, real* power) noexcept nogil:
    """exp(x) is power * (1 + result), where `power` is an integer power of 2."""
    cdef int fraction_bits = 23 if real is vf32 else 52, term_count = 7 if real is vf32 else 13, i
    # Adding `rounder` leaves the nearest integer, plus the exponent bias, in the lowest bits.
    cdef real rounder = make_constant(&x, 1.5 * (<uint64_t>1 << fraction_bits)
                                      + (127 if real is vf32 else 1023))
    x = clamp(x, -get_exp_limit(&x), get_exp_limit(&x))
    cdef real rounded = x * make_constant(&x, M_LOG2E) + rounder, exponent = rounded - rounder
    power[0] = shift_bits_left(rounded, fraction_bits)
    # log(2) in two parts, of which the first has exact multiples.
    x = (x - exponent * make_constant(&x, 0.693359375)
         - exponent * make_constant(&x, -2.1219444005469058e-4))
    cdef double factorial = 1
    for i in range(2, term_count + 1):
        factorial *= i
    cdef real series = make_constant(&x, 1 / factorial)
    for i in range(term_count, 1, -1):
        factorial /= i
        series = series * x + make_constant(&x, 1 / factorial)
    return series * x


cdef inline real compute_exp(real x) noexcept nogil:
    cdef real power, fraction = split_exp(x, &power)
    return select(less(make_constant(&x, get_exp_limit(&x)), x), make_constant(&x, INFINITY),
                  power * fraction + power)


cdef inline real compute_expm1(real x) noexcept nogil:
    cdef real power, fraction = split_exp(x, &power)
    return power * fraction + (power - make_constant(&x, 1))


cdef inline real divide_by_one_plus_exp(real numerator, real x) noexcept nogil:
    return numerator / (make_constant(&x, 1) + compute_exp(x))


cdef inline real compute_normal_cdf(real x) noexcept nogil:
    """In float32, by formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7."""
    cdef real magnitude = absolute(x), t, tail
    cdef int i
    if real is vf64:
        tail = x
        for i in range(VECTOR // 8):
            store_scalar(add_offset(&tail, 8 * i), erfc(-M_SQRT1_2 * get_lane(x, i)) / 2)
        return tail
    else:
        t = make_constant(&x, 1) / (make_constant(&x, 1)
                                    + magnitude * make_constant(&x, 0.3275911 * M_SQRT1_2))
        tail = t * make_constant(&x, 1.061405429 / 2) + make_constant(&x, -1.453152027 / 2)
        tail = t * tail + make_constant(&x, 1.421413741 / 2)
        tail = t * tail + make_constant(&x, -0.284496736 / 2)
        tail = t * tail + make_constant(&x, 0.254829592 / 2)
        # For |x| >= 12 the tail is set to zero, since a denormal would be slow to multiply.
        tail = bit_and(t * tail, less(magnitude, make_constant(&x, 12)))
        tail = tail * compute_exp(x * x * make_constant(&x, -0.5))
        return select(less(x, make_constant(&x, 0)), tail, make_constant(&x, 1) - tail)


cdef inline real apply_activation(real x, real slope, int activation) noexcept nogil:
    cdef real zero = fill(&x, 0), expm1_value
    if activation == IDENTITY:
        return x
    if activation == RELU:
        return select(less(x, zero), zero, x)
    if activation == LEAKY_RELU:
        return select(less(zero, x), x, x * slope)
    if activation == SILU:
        return divide_by_one_plus_exp(x, -x)
    if activation == RELU6:
        return clamp(x, 0, 6)
    if activation == HARDSWISH:
        return x * clamp(x + make_constant(&x, 3), 0, 6) * make_constant(&x, 1.0 / 6)
    if activation == GELU:
        return x * compute_normal_cdf(x)
    if activation == GELU_TANH:
        # The factors are -2 sqrt(2 / pi), and 0.044715 times that.
        return divide_by_one_plus_exp(x, x * (make_constant(&x, -1.5957691216057308)
                                              + x * x * make_constant(&x, -0.07135481627260025)))
    if activation == SIGMOID:
        return divide_by_one_plus_exp(make_constant(&x, 1), -x)
    if activation == ELU:
        expm1_value = slope * compute_expm1(x)
        return select(less(zero, x), x, expm1_value)
    expm1_value = compute_expm1(clamp(x + x, -40, 40))
    return expm1_value / (expm1_value + make_constant(&x, 2))
