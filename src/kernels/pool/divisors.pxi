# The division in average pooling. A window's divisor is the product of one factor per axis.

cdef struct Divisors:
    bint count_padding
    isize constant  # or 0 to count each window's taps
    ScratchRegion along_x  # the factor for each element of a row of windows


cdef inline isize count_window_taps(AxisWindows* a, isize i, bint count_padding) noexcept nogil:
    """This axis's factor of window `i`'s divisor. Positions past the padding never count."""
    cdef isize padded_extent = a.size + a.after + a.before - i * a.stride
    if i * a.stride >= a.before and padded_extent - a.after > (a.window - 1) * a.dilation >= 0:
        return a.window
    if count_padding and a.window:
        return min(a.window, ceil_div(max(padded_extent, 0), a.dilation))
    return get_window_span(a, i, False).count


cdef void set_divisors(Divisors* d, AxisPass* x) noexcept nogil:
    cdef AxisWindows* a = &x.plan.windows
    cdef Span windows = x.reach if a.transposed else x.outputs
    cdef char* row = x.scratch + d.along_x.offset
    cdef isize pixel_bytes = x.reducer.pixel_bytes, itemsize = x.reducer.itemsize, tap_count, i = 0
    if d.constant:
        return
    fill_factors(row, windows.count * pixel_bytes, a.window, itemsize)
    while i < windows.count:
        tap_count = count_window_taps(a, windows.first + i, d.count_padding)
        if tap_count == a.window != 0:
            # Full windows are consecutive: skip to the first that the end of the axis clips.
            i = max(i + 1,
                    (a.size + a.before - (tap_count - 1) * a.dilation) // a.stride - windows.first)
        else:
            fill_factors(row + i * pixel_bytes, pixel_bytes, max(tap_count, 1), itemsize)
            i += 1


cdef inline void fill_factors(char* dst, isize size, double value, isize itemsize) noexcept nogil:
    cdef isize i
    for i in range(ceil_div(size, VECTOR)):
        if itemsize == 4:
            store(<vf32*>dst + i, <vf32>fill(<vf32*>dst, value), size - i * VECTOR)
        else:
            store(<vf64*>dst + i, <vf64>fill(<vf64*>dst, value), size - i * VECTOR)


cdef void divide_rows(Divisors* d, AxisPass* axes, char* dst, char* sums, Step rows, isize z,
                      isize y, isize length) noexcept nogil:
    """Divide rows of window sums, starting at (`z`, `y`)."""
    cdef char* factors = NULL if d.constant else axes.scratch + d.along_x.offset
    cdef isize z_tap_count = 1, tap_count = d.constant, row
    if factors:
        z_tap_count = count_window_taps(&axes[0].plan.windows, z, d.count_padding)
    elif rows.dst == rows.src == length:
        rows.size, length = 1, length * rows.size
    for row in range(rows.size):
        if factors:
            tap_count = max(z_tap_count * count_window_taps(&axes[1].plan.windows, y + row,
                                                            d.count_padding), 1)
        if axes.reducer.itemsize == 4:
            divide_row(<vf32*>dst, <vf32*>sums, <vf32*>factors, tap_count, length)
        else:
            divide_row(<vf64*>dst, <vf64*>sums, <vf64*>factors, tap_count, length)
        dst, sums = dst + rows.dst, sums + rows.src


cdef inline void divide_row(real* dst, real* sums, real* factors, double tap_count,
                            isize size) noexcept nogil:
    cdef real divisor = fill(sums, tap_count)
    cdef isize full_count = size // VECTOR, remainder = size % VECTOR, i
    for i in range(full_count):
        dst[i] = sums[i] / (factors[i] * divisor if factors else divisor)
    if remainder:
        if factors:
            divisor = divisor * load(factors + full_count, remainder)
        store(dst + full_count, load(sums + full_count, remainder) / divisor, remainder)
