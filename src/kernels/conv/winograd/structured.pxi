# Distinguishes structured weights from trained ones. Callers expect exact counts, zeros and signs
# from structured weights, which only direct sums give. Also, channels that share a window have
# correlated rounding errors, which leaves the error check's probes too few independent samples.
# Each search stops at its first counterexample, so trained weights cost a few reads per channel.

from libc.math cimport rint

cdef enum:
    GROUP_AXIS, IN_AXIS, TAP_AXIS, OUT_AXIS = 5

cdef enum:
    HAS_POSITIVE = 1
    HAS_NEGATIVE = 2
    HAS_FRACTION = 4
    ALL_TRAITS = 7
    COMPARED_WINDOWS = 8
    COMPARED_TAPS = 32

# The squared cosine between two windows that differ only by a factor and by rounding to 16 bits.
cdef double MIN_SQUARED_COSINE = 0.9999


def is_structured(weight, bint has_zeros):
    """Whether a filter is single-signed or integer, channels share a window, or taps are masked.

    `weight` is (groups, input channels, z, y, x, output channels). An all-zero channel does not
    count as a mask.
    """
    cdef View weights = make_numeric_view(weight, 0), group
    cdef bytearray live_in_channels = bytearray(weights.shape[IN_AXIS])
    cdef bytearray live_out_channels = bytearray(weights.shape[OUT_AXIS])
    cdef char* is_in_live = live_in_channels
    cdef char* is_out_live = live_out_channels
    cdef isize g, i
    cdef int traits
    for g in range(weights.shape[GROUP_AXIS]):
        group = select_index(weights, GROUP_AXIS, g)
        for i in range(group.shape[OUT_AXIS]):
            traits = find_traits(select_index(group, OUT_AXIS, i))
            if 0 < traits < ALL_TRAITS:
                return True
            is_out_live[i] = traits > 0
        if has_parallel_windows(&group, IN_AXIS) or has_parallel_windows(&group, OUT_AXIS):
            return True
        if has_zeros:
            for i in range(group.shape[IN_AXIS]):
                is_in_live[i] = not is_all_zero(select_index(group, IN_AXIS, i))
            if (has_masked_tap(&group, IN_AXIS, is_in_live)
                    or has_masked_tap(&group, OUT_AXIS, is_out_live)
                    or has_masked_pair(&group, is_in_live, is_out_live)):
                return True
    return False


cdef inline View select_index(View v, isize axis, isize index) noexcept nogil:
    v.data += index * v.strides[axis]
    v.shape[axis] = 1
    return v


cdef inline Box start_traversal(View* v, isize* counters) noexcept nogil:
    memset(counters, 0, BOX_RANK * sizeof(isize))
    return make_box(OUT_AXIS + 1, v.shape, v.strides, NULL)


cdef inline double read_value(char* p, int type) noexcept nogil:
    cdef double value
    if type == F32 or type == F64:
        return get_real(p, get_itemsize(type))
    convert_rows(<char*>&value, F64, p, type, Step(1, 0, 0), 1)
    return value


cdef bint has_parallel_windows(View* group, isize axis) noexcept nogil:
    """Whether many of the first channels on `axis` have windows that are scalar multiples."""
    cdef View window = select_index(select_index(group[0], IN_AXIS, 0), OUT_AXIS, 0)
    cdef isize count = min(group.shape[axis], <isize>COMPARED_WINDOWS), taps = 0, parallel_count = 0
    cdef isize i, j, k
    cdef isize counters[BOX_RANK]
    cdef Box box = start_traversal(&window, counters)
    cdef char* unused = window.data
    cdef double values[COMPARED_WINDOWS][COMPARED_TAPS]
    cdef double products[COMPARED_WINDOWS][COMPARED_WINDOWS]
    while taps < COMPARED_TAPS:
        for i in range(count):
            values[i][taps] = read_value(window.data + i * group.strides[axis], window.type)
        taps += 1
        if not advance_box(&box, counters, &window.data, &unused):
            break
    for i in range(count):
        for j in reversed(range(i + 1)):
            products[i][j] = 0
            for k in range(taps):
                products[i][j] += values[i][k] * values[j][k]
            parallel_count += (j < i and products[i][j] ** 2 > MIN_SQUARED_COSINE * products[i][i]
                               * products[j][j])
    return 2 * parallel_count >= count > 2


cdef int find_traits(View v) noexcept nogil:
    cdef isize counters[BOX_RANK]
    cdef Box box = start_traversal(&v, counters)
    cdef char* unused = v.data
    cdef int traits = 0
    cdef double value
    while True:
        value = read_value(v.data, v.type)
        traits |= ((value > 0) * HAS_POSITIVE | (value < 0) * HAS_NEGATIVE
                   | (value != rint(value)) * HAS_FRACTION)
        if traits == ALL_TRAITS or not advance_box(&box, counters, &v.data, &unused):
            return traits


cdef inline bint is_zero(char* p, isize itemsize) noexcept nogil:
    """For a float of any width."""
    if itemsize == 2:
        return not <int>load_scalar(<vu16*>p) & 0x7FFF
    return get_real(p, itemsize) == 0


cdef bint is_all_zero(View v) noexcept nogil:
    cdef isize counters[BOX_RANK]
    cdef Box box = start_traversal(&v, counters)
    cdef char* unused = v.data
    while is_zero(v.data, v.itemsize):
        if not advance_box(&box, counters, &v.data, &unused):
            return True
    return False


cdef bint has_masked_tap(View* group, isize axis, char* is_live) noexcept nogil:
    """Whether a nonzero channel on `axis` has a tap that is zero over the other channel axis."""
    cdef isize other = IN_AXIS + OUT_AXIS - axis, i
    cdef isize counters[BOX_RANK]
    cdef View taps = select_index(select_index(group[0], axis, 0), other, 0), line = taps
    cdef Box box = start_traversal(&taps, counters)
    cdef char* unused = group.data
    for i in range(TAP_AXIS, OUT_AXIS):
        line.shape[i] = 1
    line.shape[other] = group.shape[other]
    for i in range(group.shape[axis]):
        line.data = group.data + i * group.strides[axis]
        while is_live[i]:
            if is_zero(line.data, line.itemsize) and is_all_zero(line):
                return True
            if not advance_box(&box, counters, &line.data, &unused):
                break
    return False


cdef bint has_masked_pair(View* group, char* live_in_channels,
                          char* live_out_channels) noexcept nogil:
    cdef View pair = select_index(select_index(group[0], IN_AXIS, 0), OUT_AXIS, 0)
    cdef isize i, j
    for j in range(group.shape[OUT_AXIS]):
        for i in range(group.shape[IN_AXIS] if live_out_channels[j] else 0):
            pair.data = group.data + i * group.strides[IN_AXIS] + j * group.strides[OUT_AXIS]
            if live_in_channels[i] and is_zero(pair.data, pair.itemsize) and is_all_zero(pair):
                return True
    return False
