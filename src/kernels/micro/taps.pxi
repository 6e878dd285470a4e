# The microkernel for lines at listed offsets: their weighted sum, maximum or minimum, lane by lane.
#
# An offset that is not listed is never read, so a zero weight does not propagate NaN.

cdef inline vec add_wrapping(vec a, vec b) noexcept nogil:
    """Signed integers are added as unsigned ones, whose overflow is defined."""
    if vec is vi8:
        return <vec>(<vu8>a + <vu8>b)
    elif vec is vi16:
        return <vec>(<vu16>a + <vu16>b)
    elif vec is vi32:
        return <vec>(<vu32>a + <vu32>b)
    elif vec is vi64:
        return <vec>(<vu64>a + <vu64>b)
    else:
        return a + b


cdef inline void compare_block(vec* dst, vec* src, Reduction* r, int op, bint weighted, int vectors,
                               isize size) noexcept nogil:
    cdef TapList* taps = <TapList*>r.weights
    cdef ListedTap* entries = <ListedTap*>(taps + 1)
    cdef vec best[4]
    cdef vec value
    cdef vec* line = get_tap_line(src, entries, r)
    cdef isize i, v
    for v in range(vectors):
        best[v] = load(line + v, size)
        if weighted:
            best[v] = add_wrapping(best[v], <vec>splat(<vec*>&entries.weight))
    for i in range(1, taps.count):
        line = get_tap_line(src, entries + i, r)
        for v in range(vectors):
            value = load(line + v, size)
            pin_vector(value)
            if weighted:
                value = add_wrapping(value, <vec>splat(<vec*>&entries[i].weight))
            best[v] = combine_values(best[v], value, op)
    for v in range(vectors):
        store(dst + v, best[v], size)


cdef inline void reduce_tap_block(vec* dst, vec* src, Reduction* r, int op, int form,
                                  int level_limit, int vectors, isize size) noexcept nogil:
    """`form` is a `SumForm` for a sum, and otherwise whether there are weights."""
    if op != SUM:
        compare_block(dst, src, r, op, form, vectors, size)
    elif vec is vf32 or vec is vf64:
        sum_weighted_block(dst, src, r, form, level_limit, vectors, size)


cdef inline void reduce_each_tap_row(vec* dst, Reduction r, int op, int form,
                                     int level_limit) noexcept nogil:
    """A row's last block overlaps the previous one, since a narrower block would be no faster."""
    cdef vec* src = <vec*>r.src
    cdef isize _row, i, start
    for _row in range(r.rows):
        if r.length >= 4 * VECTOR:
            for i in range(ceil_div(r.length, 4 * VECTOR)):
                start = min(i * 4 * VECTOR, r.length - 4 * VECTOR)
                reduce_tap_block(add_offset(dst, start), add_offset(src, start), &r, op, form,
                                 level_limit, 4, VECTOR)
        elif r.length >= 2 * VECTOR:
            for i in range(ceil_div(r.length, 2 * VECTOR)):
                start = min(i * 2 * VECTOR, r.length - 2 * VECTOR)
                reduce_tap_block(add_offset(dst, start), add_offset(src, start), &r, op, form,
                                 level_limit, 2, VECTOR)
        else:
            for i in range(ceil_div(r.length, VECTOR)):
                reduce_tap_block(dst + i, src + i, &r, op, form, level_limit, 1,
                                 r.length - i * VECTOR)
        dst, src = add_offset(dst, r.dst_pitch), add_offset(src, r.src_pitch)


cdef inline void sum_weighted_rows(vec* dst, Reduction* r, int form) noexcept nogil:
    """Specialized for filters along one axis, whose groups have at most two taps."""
    if (<TapList*>r.weights).level_count <= 2:
        reduce_each_tap_row(dst, r[0], SUM, form, 2)
    else:
        reduce_each_tap_row(dst, r[0], SUM, form, GROUP_LEVELS)


cdef void reduce_tap_rows(vec* dst, Reduction* r, int op) noexcept nogil:
    cdef TapList* header = <TapList*>r.weights
    if op == SUM and header.form == PLAIN_SUM:
        sum_weighted_rows(dst, r, PLAIN_SUM)
    elif op == SUM and header.form == CENTERED_SUM:
        sum_weighted_rows(dst, r, CENTERED_SUM)
    elif op == SUM:
        sum_weighted_rows(dst, r, ANTISYMMETRIC_SUM)
    elif op == MAX and header.weighted:
        reduce_each_tap_row(dst, r[0], MAX, True, 0)
    elif op == MAX:
        reduce_each_tap_row(dst, r[0], MAX, False, 0)
    elif header.weighted:
        reduce_each_tap_row(dst, r[0], MIN, True, 0)
    else:
        reduce_each_tap_row(dst, r[0], MIN, False, 0)


cdef void reduce_tap_lines(Reduction* r, int type, int op) noexcept nogil:
    if type == F32:
        reduce_tap_rows(<vf32*>r.dst, r, op)
    elif type == F64:
        reduce_tap_rows(<vf64*>r.dst, r, op)
    elif type == I8:
        reduce_tap_rows(<vi8*>r.dst, r, op)
    elif type == I16:
        reduce_tap_rows(<vi16*>r.dst, r, op)
    elif type == I32:
        reduce_tap_rows(<vi32*>r.dst, r, op)
    elif type == I64:
        reduce_tap_rows(<vi64*>r.dst, r, op)
    elif type == U8:
        reduce_tap_rows(<vu8*>r.dst, r, op)
    elif type == U16:
        reduce_tap_rows(<vu16*>r.dst, r, op)
    elif type == U32:
        reduce_tap_rows(<vu32*>r.dst, r, op)
    else:
        reduce_tap_rows(<vu64*>r.dst, r, op)


cdef void reduce_taps(Reduction r, int type, int op, InterruptPoller* poller) noexcept nogil:
    """`r.weights` holds the `TapList`. There is no seed, and the results overlap no line."""
    cdef isize rows = r.rows, row_bytes = (r.length + VECTOR) * (<TapList*>r.weights).count
    cdef isize band = POLL_INTERVAL_BYTES // (row_bytes + 1) + 1
    while rows > 0 and not poll_interrupt(poller, min(band, rows) * row_bytes):
        r.rows = min(band, rows)
        rows -= r.rows
        reduce_merged_tap_lines(r, type, op)
        r.dst += r.rows * r.dst_pitch
        r.src += r.rows * r.src_pitch


cdef inline void reduce_merged_tap_lines(Reduction r, int type, int op) noexcept nogil:
    if r.dst_pitch == r.src_pitch == r.length:
        r.length, r.rows = r.length * r.rows, 1
    reduce_tap_lines(&r, type, op)
