# An axis pass along rows of narrow pixels, where a vector holds adjacent outputs.

cdef enum:
    MAX_SHIFTS = 8  # A longer window is reduced in several steps, which overwrite the rows.

MAX_SHIFTS_PER_STEP = MAX_SHIFTS


cdef isize pad_rows(AxisPass* a, char* first_row, isize rows) noexcept nogil:
    """Fill the padding of each row with the identity. Return the offset of the unpadded data."""
    cdef AxisWindows* w = &a.plan.windows
    cdef isize pixel_bytes = a.reducer.pixel_bytes, size = a.reach.count * pixel_bytes, lead
    if a.plan.method != SHIFTS:
        return 0
    cdef Reduction r = make_reduction(a, first_row, 0, rows, a.plan.row_pitch)
    r.dst, r.dst_pitch = first_row, a.plan.row_pitch
    if w.transposed:
        lead = a.reach.first * w.stride - (a.outputs.first + w.before - (w.window - 1) * w.dilation)
    else:
        lead = a.reach.first - (a.outputs.first * w.stride - w.before)
    lead = lead * pixel_bytes if size else 0
    if not w.transposed:
        r.length = lead
        run_reduction(a, &r)
        r.dst += lead + size
        r.length = get_shift_length(a) + (w.window - 1) * w.dilation * pixel_bytes - lead - size
    run_reduction(a, &r)
    return lead


cdef inline isize get_shift_stride(AxisPass* a) noexcept nogil:
    return 1 if a.plan.windows.transposed else a.plan.windows.stride


cdef inline isize get_shift_length(AxisPass* a) noexcept nogil:
    return ((a.outputs.count - 1) * get_shift_stride(a) + 1) * a.reducer.pixel_bytes


cdef void reduce_shifts(AxisPass* a, Reduction* r) noexcept nogil:
    """Reduce at every position of the padded rows, then subsample by the stride. Clobbers `r`."""
    cdef isize stride = get_shift_stride(a), count = a.outputs.count, gap = r.index_gap
    cdef isize dst_pitch = r.dst_pitch
    cdef char* dst = r.dst
    cdef char* partial = a.scratch + a.plan.partial.offset
    r.taps, r.tap_step = a.plan.windows.window, a.plan.windows.dilation * a.reducer.pixel_bytes
    if a.plan.pairs:
        stride = reduce_pairs(a, r, stride)
        if not stride:
            return
    r.length = ((count - 1) * stride + 1) * a.reducer.pixel_bytes
    if not r.weights:
        shorten_window(a, r)
    if stride > 1:
        r.dst, r.dst_pitch = partial, a.plan.row_pitch
    run_reduction(a, r)
    if stride > 1:
        subsample_rows(a, dst, dst_pitch, partial, r.rows, stride)
        if gap:
            subsample_rows(a, dst + gap, dst_pitch, partial + gap, r.rows, stride)


cdef isize reduce_pairs(AxisPass* a, Reduction* r, isize stride) noexcept nogil:
    """Halve the rows while `stride` is even. Return the remaining stride, or 0 if finished."""
    cdef isize taps = r.taps, dst_pitch = r.dst_pitch
    cdef char* dst = r.dst
    while stride % 2 == 0 and (stride == 2 and taps <= MAX_SHIFTS or taps % 2 == 0):
        stride //= 2
        if stride == 1 and taps <= MAX_SHIFTS:
            r.dst, r.dst_pitch, r.taps, taps, stride = dst, dst_pitch, taps, 1, 0
        else:
            r.dst, r.dst_pitch, r.taps = a.scratch + a.plan.halved.offset, a.plan.row_pitch, 2
            taps //= 2
        r.length = ((a.outputs.count - 1) * (stride or 1) + taps) * a.reducer.itemsize
        if a.reducer.itemsize == 4:
            reduce_stride2(<vf32*>r.dst, r, a.reducer.op)
        else:
            reduce_stride2(<vf64*>r.dst, r, a.reducer.op)
        r.src, r.src_pitch, r.origin = r.dst, r.dst_pitch, NULL
        r.streaming.prefetch_offset = 0
        if not stride:
            break
    r.dst, r.dst_pitch, r.taps = dst, dst_pitch, taps
    return stride


cdef inline void shorten_window(AxisPass* a, Reduction* r) noexcept nogil:
    """Decompose a long window's tap count in base 4.

    Each digit's taps go to a partial result, and the rows are then replaced by their reductions
    over four taps.
    """
    cdef Reduction inner
    while r.taps > MAX_SHIFTS:
        r.seed_pitch = a.plan.row_pitch
        inner = r[0]
        inner.dst, inner.dst_pitch = a.scratch + a.plan.partial.offset, a.plan.row_pitch
        inner.taps = r.taps % 4
        if inner.taps:
            run_reduction(a, &inner)
            r.seed = inner.dst
            r.src += inner.taps * r.tap_step
        r.taps //= 4
        inner.dst = inner.src = r.src
        inner.seed, inner.taps, inner.length = NULL, 4, r.length + (r.taps - 1) * 4 * r.tap_step
        run_reduction(a, &inner)
        r.tap_step *= 4


cdef void subsample_rows(AxisPass* a, char* dst, isize dst_pitch, char* src, isize rows,
                         isize stride) noexcept nogil:
    cdef isize count = a.outputs.count, pitch = a.plan.row_pitch
    # Taking every other element is a vector move, so an even stride halves in place.
    while stride > 2 and stride % 2 == 0 and a.reducer.pixel_bytes == a.reducer.itemsize:
        stride //= 2
        copy_pixels(a.reducer, src, Step(rows, pitch, pitch), src, (count - 1) * stride + 1, 1, 2)
    copy_pixels(a.reducer, dst, Step(rows, dst_pitch, pitch), src, count, 1, stride)


cdef void copy_pixels(Reducer* reducer, char* dst, Step rows, char* src, isize count,
                      isize dst_stride, isize src_stride) noexcept nogil:
    cdef isize pixel_bytes = reducer.pixel_bytes, itemsize = reducer.itemsize
    cdef Box box
    box.rank = 0
    add_step(&box, rows.size, rows.dst, rows.src)
    add_step(&box, count, dst_stride * pixel_bytes, src_stride * pixel_bytes)
    add_step(&box, pixel_bytes // itemsize, itemsize, itemsize)
    move_box(dst, src, &box, itemsize, COPY)
