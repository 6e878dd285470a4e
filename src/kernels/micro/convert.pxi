# Copies a strided box with type conversion: any number to float32 or float64, and float32 to a
# 16-bit float. Either float also converts to an integer of up to 32 bits, which truncates and wraps
# around; a float32 must then fit an int32. The storage type is the source type when converting to
# float32 or float64, and otherwise the destination type.
#
# Rows that are contiguous on both sides are converted in vectors. Any other box is split into
# segments that pass through a buffer in the L1 cache, so that `move_box` does the reordering.

cdef enum:
    FLOAT_LANES = VECTOR // 4
    BUFFER_WORDS = 2048

ctypedef fused scalar:
    int32_t
    uint32_t
    int64_t
    uint64_t
    float
    double


cdef void convert_box(char* dst, int dst_type, char* src, int src_type, Box* box) noexcept nogil:
    """`box` is clobbered."""
    cdef isize dst_itemsize = get_itemsize(dst_type), src_itemsize = get_itemsize(src_type)
    cdef isize row = -1, i
    cdef isize counters[BOX_RANK]
    if dst_type == src_type:
        move_box(dst, src, box, dst_itemsize, COPY)
        return
    if not count_elements(box):
        return
    sort_steps(box, False)
    for i in range(box.rank):
        counters[i] = 0
        if box.steps[i].dst == dst_itemsize and box.steps[i].src == src_itemsize:
            row = i
    if row < 0 < box.rank:
        convert_in_segments(dst, dst_type, src, src_type, box)
        return
    cdef Step run = pop_step(box, row), rows = pop_step(box, box.rank - 1)
    while True:
        convert_rows(dst, dst_type, src, src_type, rows, run.size)
        if not advance_box(box, counters, &dst, &src):
            return


cdef void convert_in_segments(char* dst, int dst_type, char* src, int src_type,
                              Box* box) noexcept nogil:
    """Halve `box` until it fits the buffer, splitting each side's contiguous axis last."""
    cdef isize dst_itemsize = get_itemsize(dst_type), src_itemsize = get_itemsize(src_type)
    cdef isize split_axis = 0, i
    cdef Step* steps = box.steps
    if count_elements(box) * max(dst_itemsize, src_itemsize) <= 8 * BUFFER_WORDS:
        convert_buffered(dst, dst_type, src, src_type, box)
        return
    for i in range(box.rank):
        if steps[i].size > 1 and steps[i].dst != dst_itemsize and steps[i].src != src_itemsize:
            split_axis = i
            break
        if steps[i].size > steps[split_axis].size:
            split_axis = i
    cdef Step step = steps[split_axis]
    cdef isize half = step.size // 2
    if half > FLOAT_LANES:
        half -= half % FLOAT_LANES
    steps[split_axis].size = half
    convert_in_segments(dst, dst_type, src, src_type, box)
    steps[split_axis].size = step.size - half
    convert_in_segments(dst + half * step.dst, dst_type, src + half * step.src, src_type, box)
    steps[split_axis] = step


cdef void convert_buffered(char* dst, int dst_type, char* src, int src_type,
                           Box* box) noexcept nogil:
    """Floats transpose faster, so the buffer holds floats if the storage side is contiguous."""
    cdef uint64_t buffer[BUFFER_WORDS]
    cdef bint widens = dst_type == F32 or dst_type == F64
    cdef isize storage_itemsize = get_itemsize(src_type if widens else dst_type), row = -1, i
    cdef Box ordered = box[0], load_box, store_box
    sort_steps(&ordered, widens)
    for i in range(ordered.rank):
        if (ordered.steps[i].src if widens else ordered.steps[i].dst) == storage_itemsize:
            row = i
    cdef int type = dst_type if widens == (row >= 0) else src_type
    if row < 0:
        sort_steps(&ordered, not widens)
        row = ordered.rank - 1
    cdef isize pitch = get_itemsize(type)
    cdef Step step
    load_box.rank = store_box.rank = 0
    while ordered.rank:
        step = pop_step(&ordered, row)
        add_step(&load_box, step.size, pitch, step.src)
        add_step(&store_box, step.size, step.dst, pitch)
        pitch, row = pitch * step.size, ordered.rank - 1
    convert_box(<char*>buffer, type, src, src_type, &load_box)
    convert_box(dst, dst_type, <char*>buffer, type, &store_box)


cdef void convert_rows(char* dst, int dst_type, char* src, int src_type, Step rows,
                       isize count) noexcept nogil:
    """Specialized for the 16-bit floats, which are the most common."""
    if dst_type == F32 and src_type == BF16:
        convert_each_row(dst, F32, src, BF16, rows, count)
    elif dst_type == F32 and src_type == F16:
        convert_each_row(dst, F32, src, F16, rows, count)
    elif dst_type == BF16 and src_type == F32:
        convert_each_row(dst, BF16, src, F32, rows, count)
    elif dst_type == F16 and src_type == F32:
        convert_each_row(dst, F16, src, F32, rows, count)
    elif dst_type != F32 and dst_type != F64:
        convert_each_row(dst, dst_type, src, F32 if src_type == F32 else F64, rows, count)
    else:
        convert_each_row(dst, F32 if dst_type == F32 else F64, src, src_type, rows, count)


cdef inline void convert_each_row(char* dst, int dst_type, char* src, int src_type, Step rows,
                                  isize count) noexcept nogil:
    cdef isize dst_itemsize = get_itemsize(dst_type), src_itemsize = get_itemsize(src_type), _row, i
    cdef isize full_count = count // FLOAT_LANES, remainder = count % FLOAT_LANES
    cdef vu8 inputs[2]
    cdef vu8 outputs[2]
    cdef vu8* tail
    outputs[1] = fill(outputs, 0)
    for _row in range(rows.size):
        for i in range(full_count):
            prefetch(src + i * FLOAT_LANES * src_itemsize + ROW_PREFETCH)
            prefetch(dst + i * FLOAT_LANES * dst_itemsize + ROW_PREFETCH)
            convert_vector(dst + i * FLOAT_LANES * dst_itemsize, dst_type,
                           src + i * FLOAT_LANES * src_itemsize, src_type)
        if remainder:
            tail = <vu8*>(src + full_count * FLOAT_LANES * src_itemsize)
            for i in range(1 + (src_itemsize == 8)):
                inputs[i] = load(tail + i, max(remainder * src_itemsize - i * VECTOR, 0))
            convert_vector(<char*>outputs, dst_type, <char*>inputs, src_type)
            tail = <vu8*>(dst + full_count * FLOAT_LANES * dst_itemsize)
            for i in range(1 + (dst_itemsize == 8)):
                store(tail + i, outputs[i], max(remainder * dst_itemsize - i * VECTOR, 0))
        dst, src = dst + rows.dst, src + rows.src


cdef inline void convert_vector(char* dst, int dst_type, char* src, int src_type) noexcept nogil:
    """Integers widen one size at a time, since GCC scalarizes wider conversions."""
    cdef vi32 words
    cdef vi16 shorts
    if dst_type != F32 and dst_type != F64:
        convert_from_real(dst, dst_type, src, src_type)
    elif src_type == F16 and HAS_HALVES:
        words = load_halves(src)
        convert_to_real(dst, dst_type, <float*>&words)
    elif src_type == F16 or src_type == BF16:
        words = load_shorts(src)
        words = widen_float16(words) if src_type == F16 else shift_to_high_half(words)
        convert_to_real(dst, dst_type, <float*>&words)
    elif get_itemsize(src_type) < 4:
        if src_type == I8:
            convert_lanes(<int16_t*>&shorts, <int8_t*>src)
        elif src_type == U8:
            convert_lanes(<int16_t*>&shorts, <uint8_t*>src)
        else:
            convert_lanes(<int16_t*>&shorts, <int16_t*>src)
        convert_lanes(<int32_t*>&words, <int16_t*>&shorts)
        if src_type == U16:
            words = words & splat_bits(0xFFFF)
        convert_to_real(dst, dst_type, <int32_t*>&words)
    elif src_type == F32:
        convert_to_real(dst, dst_type, <float*>src)
    elif src_type == F64:
        convert_to_real(dst, dst_type, <double*>src)
    elif src_type == I32:
        convert_to_real(dst, dst_type, <int32_t*>src)
    elif src_type == U32:
        convert_to_real(dst, dst_type, <uint32_t*>src)
    elif src_type == I64:
        convert_to_real(dst, dst_type, <int64_t*>src)
    else:
        convert_to_real(dst, dst_type, <uint64_t*>src)


cdef inline void convert_from_real(char* dst, int dst_type, char* src, int src_type) noexcept nogil:
    cdef vi32 words
    cdef vi16 shorts
    cdef int64_t longs[MAX_LANES]
    if dst_type == F16 or dst_type == BF16:
        if src_type == F32:
            words = (<vi32*>src)[0]
        else:
            convert_to_real(<char*>&words, F32, <double*>src)
        if dst_type == F16 and HAS_HALVES:
            store_halves(dst, words)
        else:
            words = narrow_float16(words) if dst_type == F16 else narrow_bfloat16(words)
            store_even16(dst, words)
        return
    if src_type == F32:
        convert_lanes(<int32_t*>&words, <float*>src)
    else:
        convert_lanes(<int64_t*>longs, <double*>src)
        convert_lanes(<int32_t*>&words, <int64_t*>longs)
    if get_itemsize(dst_type) == 4:
        (<vi32*>dst)[0] = words
    elif get_itemsize(dst_type) == 2:
        store_even16(dst, words)
    else:
        convert_lanes(<int16_t*>&shorts, <int32_t*>&words)
        convert_lanes(<int8_t*>dst, <int16_t*>&shorts)


cdef inline void convert_to_real(char* dst, int dst_type, scalar* src) noexcept nogil:
    if dst_type == F32:
        convert_lanes(<float*>dst, src)
    else:
        convert_lanes(<double*>dst, src)


cdef void convert_view(View* dst, View* src) noexcept nogil:
    """Copy `src.shape` elements. They may be opaque if both types are equal."""
    cdef Box box = make_box(VIEW_RANK, src.shape, dst.strides, src.strides)
    if dst.type == src.type:
        move_box(dst.data, src.data, &box, dst.itemsize, COPY)
    else:
        convert_box(dst.data, dst.type, src.data, src.type, &box)
