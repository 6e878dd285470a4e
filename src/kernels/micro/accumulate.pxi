# Add a strided box of numbers onto one of float32.

cdef void add_converted(char* dst, char* src, int src_type, Box* box) noexcept nogil:
    """`box` is clobbered. Rows that are contiguous in `src` are converted first."""
    cdef isize itemsize = get_itemsize(src_type), row = -1, i
    cdef isize counters[BOX_RANK]
    if not count_elements(box):
        return
    sort_steps(box, True)
    for i in range(box.rank):
        counters[i] = 0
        if box.steps[i].dst == sizeof(float) and box.steps[i].src == itemsize:
            row = i
    if row < 0 or (src_type != F16 and src_type != BF16):
        add_in_segments(dst, src, src_type, box)
        return
    cdef Step run = pop_step(box, row), rows = pop_step(box, box.rank - 1)
    while True:
        if src_type == F16:
            add_each_row(<vf32*>dst, src, F16, rows, run.size)
        else:
            add_each_row(<vf32*>dst, src, BF16, rows, run.size)
        if not advance_box(box, counters, &dst, &src):
            return


cdef inline void add_each_row(vf32* dst, char* src, int src_type, Step rows,
                              isize count) noexcept nogil:
    cdef isize full_count = count // FLOAT_LANES, remainder = count % FLOAT_LANES, _row, i
    cdef isize itemsize = get_itemsize(src_type)
    cdef vf32 value
    cdef vu8 tail
    for _row in range(rows.size):
        for i in range(full_count):
            prefetch(src + i * FLOAT_LANES * itemsize + ROW_PREFETCH)
            convert_vector(<char*>&value, F32, src + i * FLOAT_LANES * itemsize, src_type)
            store_or_add(dst + i, value, VECTOR, True)
        if remainder:
            tail = load(<vu8*>(src + full_count * FLOAT_LANES * itemsize), remainder * itemsize)
            convert_vector(<char*>&value, F32, <char*>&tail, src_type)
            store_or_add(dst + full_count, value, remainder * sizeof(float), True)
        dst, src = add_offset(dst, rows.dst), src + rows.src


cdef void add_in_segments(char* dst, char* src, int src_type, Box* box) noexcept nogil:
    """Halve `box`, whose steps are sorted by `src` stride, until it fits the buffer."""
    cdef isize split_axis = 0
    if count_elements(box) * <isize>sizeof(float) <= 8 * BUFFER_WORDS:
        add_buffered(dst, src, src_type, box)
        return
    while box.steps[split_axis].size == 1:
        split_axis += 1
    cdef Step step = box.steps[split_axis]
    cdef isize half = step.size // 2
    box.steps[split_axis].size = half
    add_in_segments(dst, src, src_type, box)
    box.steps[split_axis].size = step.size - half
    add_in_segments(dst + half * step.dst, src + half * step.src, src_type, box)
    box.steps[split_axis] = step


cdef void add_buffered(char* dst, char* src, int src_type, Box* box) noexcept nogil:
    cdef uint64_t buffer[BUFFER_WORDS]
    cdef isize pitch = sizeof(float), i
    cdef Box load_box, store_box
    load_box.rank = store_box.rank = 0
    for i in reversed(range(box.rank)):
        add_step(&load_box, box.steps[i].size, pitch, box.steps[i].src)
        add_step(&store_box, box.steps[i].size, box.steps[i].dst, pitch)
        pitch *= box.steps[i].size
    convert_box(<char*>buffer, F32, src, src_type, &load_box)
    move_box(dst, <char*>buffer, &store_box, sizeof(float), F32)
