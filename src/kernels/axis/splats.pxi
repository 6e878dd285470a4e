# The transpose of a sum along rows of single elements, where few windows overlap a vector of
# outputs. Each window's value is broadcast, and added in the lanes that the window covers.

cdef void scatter_splats(AxisPass* a, Reduction* r) noexcept nogil:
    if a.reducer.itemsize == 4:
        splat_rows(<vf32*>r.dst, a, r)
    else:
        splat_rows(<vf64*>r.dst, a, r)


cdef inline void splat_rows(real* dst, AxisPass* a, Reduction* r) noexcept nogil:
    cdef isize row = 0
    while row + 4 <= r.rows:
        splat_block(add_offset(dst, row * r.dst_pitch), <real*>(r.src + row * r.src_pitch), a, r, 4)
        row += 4
    while row < r.rows:
        splat_block(add_offset(dst, row * r.dst_pitch), <real*>(r.src + row * r.src_pitch), a, r, 1)
        row += 1


cdef inline void splat_block(real* dst, real* src, AxisPass* a, Reduction* r,
                             int rows) noexcept nogil:
    cdef isize itemsize = lane_size(dst), lanes = VECTOR // itemsize
    cdef isize size = a.outputs.count * itemsize
    cdef isize windows = a.reach.count, first = 0, dst_pitch = r.dst_pitch, pitch = r.src_pitch
    cdef isize i, window, row
    cdef Span* spans = a.spans
    cdef real sums[4]
    cdef real zero = fill(dst, 0), positions, covered
    for i in range(ceil_div(size, VECTOR)):
        while first < windows and spans[first].first + spans[first].count <= i * lanes:
            first += 1
        for row in range(rows):
            sums[row] = zero
        positions = index_add(iota(dst), i * lanes)
        window = first
        while window < windows and spans[window].first < (i + 1) * lanes:
            covered = index_within(positions, spans[window].first, spans[window].count)
            for row in range(rows):
                sums[row] = select(covered, sums[row]
                                   + <real>splat(add_offset(src, row * pitch + window * itemsize)),
                                   sums[row])
            window += 1
        for row in range(rows):
            store(add_offset(dst, row * dst_pitch) + i, sums[row], size - i * VECTOR)
