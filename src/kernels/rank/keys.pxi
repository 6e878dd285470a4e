# Ranks are computed on keys: signed integers with the same width and sort order as the elements.
#
# A tile of keys includes its padding, so a tap is a fixed offset from an output's position. Every
# NaN has the highest key. Masked elements are flagged in a second tile of the same layout.

cpdef enum Statistic:
    # Special values of `rank`. Both ignore missing elements.
    MEDIAN = -1
    MODE = -2

cdef struct KeyFormat:
    uint64_t float_mask  # the bits that a negative value flips, or 0 for integers
    uint64_t infinity
    uint64_t sign_flip  # for unsigned types
    bint skips_nan

cdef struct Keys:
    # One task's tile, or the part of it from some output on.
    char* data
    char* results
    isize itemsize
    isize flags_offset  # from a key to its flag, or 0 if no element is missing
    bint has_nan
    isize taps
    isize rank  # or a Statistic
    int64_t empty  # the result for an empty window
    isize* tables
    char* scratch
    InterruptPoller* poller


cdef inline int64_t get_max_key(isize itemsize) noexcept nogil:
    return <int64_t>((<uint64_t>1 << 8 * itemsize - 1) - 1)


cdef inline int64_t get_key(char* p, isize itemsize) noexcept nogil:
    if itemsize == 1:
        return load_scalar(<vi8*>p)
    if itemsize == 2:
        return load_scalar(<vi16*>p)
    return get_index(p, itemsize)


cdef inline void put_key(char* p, int64_t key, isize itemsize) noexcept nogil:
    if itemsize == 1:
        store_scalar(<vi8*>p, key)
    elif itemsize == 2:
        store_scalar(<vi16*>p, key)
    else:
        set_index(p, key, itemsize)


cdef inline bint is_missing(Keys* k, char* element) noexcept nogil:
    return k.flags_offset and element[k.flags_offset]


cdef inline isize get_target_rank(Keys* k, isize valid_count) noexcept nogil:
    return (valid_count - 1) >> 1 if k.rank == MEDIAN else k.rank


cdef inline integral encode_key(integral bits, integral float_mask, integral flip) noexcept nogil:
    """This mapping is its own inverse."""
    cdef integral zero = fill(&bits, 0), negative = less(bits, zero)
    return bits ^ (negative & float_mask) ^ flip


cdef inline void encode_keys(integral* elements, isize size, KeyFormat* f, Keys* k) noexcept nogil:
    """Flags become masks, and a missing element's key is 0."""
    cdef integral float_mask = fill(elements, f.float_mask), flip = fill(elements, f.sign_flip)
    cdef integral infinity = fill(elements, f.infinity), zero = fill(elements, 0)
    cdef integral skipped = fill(elements, -<int>f.skips_nan), any_nan = zero, any_missing = zero
    cdef integral key, nan, missing
    cdef integral* flags = add_offset(elements, k.flags_offset)
    cdef bint is_float = f.float_mask != 0, is_flagged = k.flags_offset != 0
    cdef isize i
    for i in range(ceil_div(size, VECTOR) if is_float or is_flagged or f.sign_flip else 0):
        key = elements[i] ^ flip
        nan = zero
        if is_float:
            nan = less(infinity, key & float_mask)
            key = select(nan, float_mask, encode_key(key, float_mask, zero))
        if is_flagged:
            missing = not_equal(flags[i], zero)
            missing |= nan & skipped
            flags[i] = missing
            any_missing |= missing
            key &= ~missing
            nan &= ~missing
        elements[i] = key
        any_nan |= nan
    k.has_nan = any_lane(any_nan)
    if not any_lane(any_missing):
        k.flags_offset = 0


cdef inline void decode_keys(integral* keys, isize size, KeyFormat* f) noexcept nogil:
    cdef integral float_mask = fill(keys, f.float_mask), flip = fill(keys, f.sign_flip)
    cdef isize i
    for i in range(ceil_div(size, VECTOR) if f.float_mask or f.sign_flip else 0):
        keys[i] = encode_key(keys[i], float_mask, flip)
