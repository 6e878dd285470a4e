# Partial vector loads and stores, which access only the first `size` bytes.
#
# Without masks, as on NEON, they use 8-byte words and then 4, 2 and 1 bytes. A `memcpy` would be a
# call, which spills every live vector.

cdef inline uint64_t load_tail(char* end, isize size, isize itemsize) noexcept nogil:
    """The `size % 8` bytes before `end`."""
    cdef uint64_t word = 0, fragment
    if itemsize < 2 and size & 1:
        end -= 1
        word = load_scalar(<vu8*>end)
    if itemsize < 4 and size & 2:
        end -= 2
        fragment = load_scalar(<vu16*>end)
        word = word << 16 | fragment
    if size & 4:
        fragment = load_scalar(<vu32*>(end - 4))
        word = word << 32 | fragment
    return word


cdef inline void store_tail(char* start, uint64_t word, isize size, isize itemsize) noexcept nogil:
    if size & 4:
        store_scalar(<vu32*>start, word)
        start, word = start + 4, word >> 32
    if itemsize < 4 and size & 2:
        store_scalar(<vu16*>start, word)
        start, word = start + 2, word >> 16
    if itemsize < 2 and size & 1:
        store_scalar(<vu8*>start, word)


cdef inline vec load(vec* p, isize size) noexcept nogil:
    """Load a full vector, or `size` bytes and zeros in the remaining lanes."""
    if size >= VECTOR:
        return p[0]
    if has_masks(p):
        return load_masked(p, size)
    cdef uint64_t tail = load_tail(<char*>p + size, size, lane_size(p)), word
    cdef vu64 words = fill(<vu64*>p, 0)
    cdef isize i
    for i in range(VECTOR // 8):
        word = tail if 8 * i <= size else 0
        if 8 * i + 8 <= size:
            word = load_scalar(add_offset(<vu64*>p, 8 * i))
        set_lane(words, i, word)
    return (<vec*>&words)[0]


cdef inline void store(vec* p, vec value, isize size) noexcept nogil:
    cdef vu64 words = (<vu64*>&value)[0]
    cdef uint64_t tail = get_index_lane(words, 0)
    cdef isize i
    if size >= VECTOR:
        p[0] = value
    elif has_masks(p):
        store_masked(p, value, size)
    else:
        for i in range(1, VECTOR // 8):
            if 8 * i <= size:
                store_scalar(add_offset(<vu64*>p, 8 * i - 8), tail)
                tail = get_index_lane(words, i)
        store_tail(<char*>p + (size & -8), tail, size, lane_size(p))
