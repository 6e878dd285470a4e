# Vector loads and stores that convert from or to the storage type. They serve kernels with so
# little arithmetic per element that a separate conversion pass would double the time.
#
# A type narrower than a lane is widened: 16-bit floats to float32, and unsigned integers as bits.

cdef inline isize count_lanes(real* type_tag) noexcept nogil:
    return VECTOR // lane_size(type_tag)


cdef inline real load_as(real* type_tag, char* src, isize count, int type) noexcept nogil:
    """Load a full vector, or `count` elements and zeros in the remaining lanes."""
    cdef vu8 part
    cdef vi16 shorts
    cdef vi32 words
    if get_itemsize(type) >= 4:
        return load(<real*>src, count * lane_size(type_tag))
    if count < FLOAT_LANES:
        part = load(<vu8*>src, count * get_itemsize(type))
        src = <char*>&part
    if type == U8:
        convert_lanes(<int16_t*>&shorts, <uint8_t*>src)
        src = <char*>&shorts
    words = load_shorts(src)
    if type == BF16:
        words = shift_to_high_half(words)
    elif type == F16:
        convert_vector(<char*>&words, F32, src, F16)
    return (<real*>&words)[0]


cdef inline void store_as(char* dst, real value, isize count, int type) noexcept nogil:
    cdef vu8 part = fill(<vu8*>dst, 0)
    if get_itemsize(type) >= 4:
        store(<real*>dst, value, count * lane_size(&value))
    elif count >= FLOAT_LANES:
        narrow_elements(dst, value, type)
    else:
        narrow_elements(<char*>&part, value, type)
        store(<vu8*>dst, part, count * get_itemsize(type))


cdef inline void narrow_elements(char* dst, real value, int type) noexcept nogil:
    cdef vu8 packed = fill(<vu8*>dst, 0)
    if type == U8:
        store_even16(&packed, value)
        store_even8(&packed, packed)
        memcpy(dst, &packed, FLOAT_LANES)
    elif type == U16:
        store_even16(dst, value)
    else:
        convert_vector(dst, BF16 if type == BF16 else F16, <char*>&value, F32)
