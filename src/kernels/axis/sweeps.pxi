# An axis pass that reduces span by span, in as few microkernel calls as possible.

cdef void sweep_spans(AxisPass* a, Reduction* r, isize dst_step, isize src_step,
                      Span outputs) noexcept nogil:
    """Reduce each span's lines to one. Clobbers `r`. `outputs` is relative to `a.outputs`."""
    cdef AxisWindows* windows = &a.plan.windows
    cdef Span* spans = a.spans + outputs.first
    cdef char* dst = r.dst
    cdef char* src = r.src
    cdef bint one_row = r.rows == 1
    # Outputs `period` apart have spans of the same shape.
    cdef isize period = windows.stride if one_row and windows.transposed else 1
    cdef isize count = outputs.count, start, i, next_output, advance
    r.tap_step = windows.step * src_step
    if a.plan.method == VAN_HERK:
        sweep_overlapping(a, r, dst_step, spans, count)
        return
    for start in range(min(period, count)):
        i = start
        while i < count:
            r.dst, r.src = dst + i * dst_step, src + spans[i].first * src_step
            r.taps, next_output = spans[i].count, i + period
            if one_row:
                # Evenly spaced spans of one length become the rows of one call.
                advance = spans[next_output].first - spans[i].first if next_output < count else 0
                r.rows, r.dst_pitch, r.src_pitch = 1, period * dst_step, advance * src_step
                while (next_output < count and spans[next_output].count == r.taps
                       and spans[next_output].first == spans[i].first + r.rows * advance):
                    r.rows += 1
                    next_output += period
            run_reduction(a, r)
            i = next_output


cdef void sweep_overlapping(AxisPass* a, Reduction* r, isize dst_step, Span* spans,
                            isize count) noexcept nogil:
    """van Herk's scheme: spans that share a pivot are a suffix before it and a prefix after it.

    Nothing is ever subtracted, so a NaN or a huge value reaches only the windows that cover it.
    """
    cdef char* dst = r.dst
    cdef char* src = r.src
    cdef char* running = a.scratch + a.plan.running.offset
    cdef Reduction join = make_reduction(a, running, r.dst_pitch, r.rows, r.length)
    cdef isize first = 0, last, pivot, edge, i
    r.seed_pitch = join.seed_pitch = join.dst_pitch = r.dst_pitch
    join.taps = 1
    while first < count:
        pivot, last = spans[first].first + spans[first].count, first
        while last + 1 < count and spans[last + 1].first < pivot:
            last += 1
        r.seed, edge = NULL, pivot
        for i in range(last, first - 1, -1):
            r.dst, r.src = dst + i * dst_step, src + spans[i].first * r.tap_step
            r.taps, edge = edge - spans[i].first, spans[i].first
            run_reduction(a, r)
            r.seed = r.dst
        r.seed, r.dst, edge = NULL, running, pivot
        for i in range(first + 1, last + 1):
            r.src, r.taps = src + edge * r.tap_step, spans[i].first + spans[i].count - edge
            edge += r.taps
            run_reduction(a, r)
            r.seed = running
            join.dst = join.seed = dst + i * dst_step
            run_reduction(a, &join)
        first = last + 1


cdef void sweep_pixels(AxisPass* a, Reduction* r) noexcept nogil:
    """A pass along the rows of `r`, in which the taps are pixels."""
    cdef isize rows = r.rows, count = a.outputs.count, pixel_bytes = a.reducer.pixel_bytes, row
    cdef isize dst_pitch = r.dst_pitch, src_pitch = r.src_pitch
    cdef char* dst = r.dst
    cdef char* src = r.src
    # Adaptive bins are seldom evenly spaced, so a loop over rows would make many short calls.
    cdef bint uneven = a.plan.windows.window == 0 and pixel_bytes < VECTOR and 4 * rows > count
    r.length = pixel_bytes
    if a.plan.method == SPANS and (uneven or count == 1
                                   or (count <= rows and pixel_bytes < VECTOR)):
        sweep_spans(a, r, pixel_bytes, pixel_bytes, Span(0, count))
        return
    for row in range(rows):
        r.dst, r.src, r.rows = dst + row * dst_pitch, src + row * src_pitch, 1
        r.seed = NULL
        sweep_spans(a, r, pixel_bytes, pixel_bytes, Span(0, count))
