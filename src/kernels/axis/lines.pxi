# Runs one `Reduction` of any size and type on the microkernels.

cdef enum:
    SUM_CHUNK = 128  # Longer sums are taken in levels, to bound their rounding error.
    RUN_VECTORS = 64
    MIN_RUN_TAPS = 3  # taps

RUN_BYTES = RUN_VECTORS * VECTOR


cdef inline void run_reduction(AxisPass* a, Reduction* r) noexcept nogil:
    if r.length <= 0:
        return
    if r.weights and r.taps:
        reduce_taps(r[0], a.reducer.type, SUM, a.poller)
    elif r.length == r.tap_step < VECTOR and r.outer_taps == 1:
        reduce_contiguous(a, r)
    elif r.taps * r.outer_taps > SUM_CHUNK:
        reduce_in_chunks(a, r[0])
    else:
        dispatch_reduction(a, r, False)


cdef void dispatch_reduction(AxisPass* a, Reduction* r, bint runs) noexcept nogil:
    cdef int type = a.reducer.type, op = a.reducer.op
    if poll_interrupt(a.poller, r.rows * (r.length + VECTOR) * r.taps * r.outer_taps):
        return
    if type == F32:
        run_typed_reduction(<vf32*>r.dst, r, op, runs)
    elif type == F64:
        run_typed_reduction(<vf64*>r.dst, r, op, runs)
    elif type == I8:
        run_typed_reduction(<vi8*>r.dst, r, op, runs)
    elif type == I16:
        run_typed_reduction(<vi16*>r.dst, r, op, runs)
    elif type == I32:
        run_typed_reduction(<vi32*>r.dst, r, op, runs)
    elif type == I64:
        run_typed_reduction(<vi64*>r.dst, r, op, runs)
    elif type == U8:
        run_typed_reduction(<vu8*>r.dst, r, op, runs)
    elif type == U16:
        run_typed_reduction(<vu16*>r.dst, r, op, runs)
    elif type == U32:
        run_typed_reduction(<vu32*>r.dst, r, op, runs)
    else:
        run_typed_reduction(<vu64*>r.dst, r, op, runs)


cdef inline void run_typed_reduction(vec* dst, Reduction* r, int op, bint runs) noexcept nogil:
    if runs:
        reduce_runs(dst, r, op)
    elif r.index_gap:
        compare_indexed_lines(dst, r, op)
    elif op != SUM:
        compare_lines(dst, r, op)
    elif vec is vf32 or vec is vf64:
        add_lines(dst, r)


cdef void reduce_in_chunks(AxisPass* a, Reduction r) noexcept nogil:
    """Three levels: taps in a chunk, chunks as a call's outer taps, and calls through `seed`."""
    cdef char* src = r.src
    cdef isize outer_taps = r.outer_taps, outer_tap_step = r.outer_tap_step, taps = r.taps
    cdef isize chunks = 1, outer_tap, processed
    while chunks * chunks * SUM_CHUNK < taps:
        chunks *= 2
    r.outer_tap_step = SUM_CHUNK * r.tap_step
    for outer_tap in range(outer_taps):
        processed = 0
        while processed < taps:
            r.src = src + outer_tap * outer_tap_step + processed * r.tap_step
            r.taps = min(taps - processed, <isize>SUM_CHUNK)
            r.outer_taps = min((taps - processed) // r.taps, chunks)
            dispatch_reduction(a, &r, False)
            r.seed, r.seed_pitch = r.dst, r.dst_pitch
            processed += r.taps * r.outer_taps


cdef void reduce_contiguous(AxisPass* a, Reduction* r) noexcept nogil:
    """The taps are adjacent pixels that are narrower than a vector."""
    cdef isize size = r.taps * r.length
    if (r.length == a.reducer.itemsize and not r.seed and size <= MAX_RUN_VECTORS * VECTOR
            and r.taps >= MIN_RUN_TAPS and r.rows * r.taps >= MAX_LANES):
        dispatch_reduction(a, r, True)
    elif size >= 2 * VECTOR:
        reduce_by_vectors(a, r)
    else:
        dispatch_reduction(a, r, False)


cdef void reduce_by_vectors(AxisPass* a, Reduction* r) noexcept nogil:
    """Reduce many narrow pixels one vector at a time, and then horizontally within that vector."""
    cdef isize width = 4 * VECTOR if r.taps * r.length >= 64 * VECTOR else VECTOR
    cdef isize pixel_count = width // r.length, rows = RUN_VECTORS * VECTOR // width, block
    cdef isize processed
    cdef Reduction wide = r[0], tail, horizontal = r[0]
    wide.dst = horizontal.src = a.scratch + a.reducer.vectors.offset
    wide.dst_pitch = wide.seed_pitch = horizontal.src_pitch = width
    wide.seed, wide.taps = NULL, r.taps // pixel_count
    wide.length = wide.tap_step = pixel_count * r.length
    # Hardware prefetch handles one long run.
    wide.streaming.prefetch_offset = horizontal.streaming.prefetch_offset = 0
    horizontal.taps, horizontal.origin = pixel_count, NULL
    for block in range(ceil_div(r.rows, rows)):
        processed = block * rows
        wide.rows = horizontal.rows = min(r.rows - processed, rows)
        wide.src = r.src + processed * r.src_pitch
        reduce_in_chunks(a, wide)
        tail = wide
        tail.src += wide.taps * wide.tap_step
        tail.seed, tail.taps, tail.length = wide.dst, 1, r.taps % pixel_count * r.length
        dispatch_reduction(a, &tail, False)
        horizontal.dst = r.dst + processed * r.dst_pitch
        horizontal.seed = r.seed + processed * r.seed_pitch if r.seed else NULL
        dispatch_reduction(a, &horizontal, r.length == a.reducer.itemsize and not r.seed)
