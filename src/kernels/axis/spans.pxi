# The input positions that each output of one axis covers, computed per tile so that a long signal
# needs no table. Padding is excluded. When transposed, the outputs are positions and cover windows.

cdef struct AxisWindows:
    isize size
    isize window  # 0 for adaptive bins
    isize stride
    isize dilation
    isize before
    isize after
    isize count
    isize step  # between the positions of one span
    bint transposed

SPAN_BYTES = sizeof(Span)


cdef inline Span get_input_span(AxisWindows* a, isize start, isize stop,
                                bint transposed) noexcept nogil:
    """The range of inputs that outputs `start` to `stop` may read."""
    cdef isize extent = (a.window - 1) * a.dilation + 1, first, end
    cdef isize limit = a.count if transposed else a.size
    if a.window == 0:
        end = a.size if transposed else a.count
        first, end = start * limit // end, ceil_div(stop * limit, end)
    elif transposed:
        first = ceil_div(max(start + a.before - extent + 1, 0), a.stride)
        end = (stop - 1 + a.before) // a.stride + 1
    else:
        first, end = start * a.stride - a.before, (stop - 1) * a.stride - a.before + extent
    first = min(max(first, 0), limit)
    return Span(first, max(min(end, limit) - first, 0))


cdef inline Span get_window_span(AxisWindows* a, isize i, bint transposed) noexcept nogil:
    cdef Span span = get_input_span(a, i, i + 1, transposed)
    cdef isize end = span.first + span.count
    if a.dilation == 1:
        return span
    if transposed:
        while span.first < end and (i + a.before - span.first * a.stride) % a.dilation:
            span.first += 1
        return Span(span.first, ceil_div(end - span.first, a.step))
    span.first += (a.dilation - (span.first + a.before - i * a.stride) % a.dilation) % a.dilation
    return Span(span.first, ceil_div(max(end - span.first, 0), a.dilation))


cdef inline Span intersect_spans(Span span, Span bounds) noexcept nogil:
    """The part of `span` inside `bounds`, relative to `bounds.first`."""
    cdef isize first = max(span.first - bounds.first, 0)
    return Span(first, max(min(span.first + span.count - bounds.first, bounds.count) - first, 0))


cdef inline Span get_segment(isize total, isize index, isize size) noexcept nogil:
    """Segment `index` of `total`, split into segments of `size`."""
    return Span(index * size, min(size, total - index * size))
