# Winograd's transforms along one axis, for any tile with 4, 6 or 8 points.
#
# The points are 0, pairs of +p and -p, and infinity, in that order. The two rows of a pair share
# their even and odd halves, which halves the work. A transform may run in place.
#
# A window of 3 with a stride of 2 has a split tile of 7 points, for 3 outputs. Its outer taps slide
# over the even positions, as F(3,2). Its middle tap multiplies each odd position once,
# untransformed.

cdef enum:
    # Inputs to points (B'); values to points (G for taps, A for gradients); and back (A', G').
    FROM_INPUT, FROM_VALUES, TO_VALUES

cdef enum:
    MAX_POINTS = 8
    SPLIT_POINTS = 7

cdef struct Transform:
    int kind
    isize points
    isize values
    char* matrix  # MAX_POINTS square, a row for each point

cdef struct Lines:
    # One side of a transform: `point` is the stride along the axis, and the others are loop
    # strides.
    char* data
    isize point
    isize outer
    isize inner


cdef inline void transform_column(real* dst, isize dst_step, real* src, isize src_step, real* m,
                                  int kind, int points, isize values) noexcept nogil:
    cdef real v[MAX_POINTS]
    cdef real even, odd
    cdef int last = points - 1, i, j
    cdef bint is_input = kind == FROM_INPUT
    for i in range(points):
        v[i] = fill(dst, 0)
        if kind != FROM_VALUES or i < values:
            v[i] = add_offset(src, i * src_step)[0]
    if kind == TO_VALUES:
        for i in range(1, last, 2):
            v[i], v[i + 1] = v[i] + v[i + 1], v[i] - v[i + 1]
        for j in range(points):
            if j < values:
                even = m[MAX_POINTS + j] * v[1 + j % 2]
                for i in range(3, last, 2):
                    even = even + m[i * MAX_POINTS + j] * v[i + j % 2]
                if j == 0:
                    even = even + m[0] * v[0]
                if j == values - 1:
                    even = even + m[last * MAX_POINTS + j] * v[last]
                add_offset(dst, j * dst_step)[0] = even
        return
    # The rows of B' are monic, so their highest term needs no multiplication.
    for i in range(1, last, 2):
        even = v[last - 1] if is_input else m[i * MAX_POINTS] * v[0]
        odd = m[i * MAX_POINTS + 1] * v[1]
        for j in range(2, points):
            if j < (last - 1 if is_input else values):
                if j % 2:
                    odd = odd + m[i * MAX_POINTS + j] * v[j]
                else:
                    even = even + m[i * MAX_POINTS + j] * v[j]
        add_offset(dst, i * dst_step)[0], add_offset(dst,
                                                     (i + 1) * dst_step)[0] = even + odd, even - odd
    if is_input:
        even, odd = v[last - 1], v[last]
        for j in range(0, last - 1, 2):
            even, odd = even + m[j] * v[j], odd + m[j] * v[j + 1]
    else:
        even, odd = m[0] * v[0], v[1]
        for j in range(2, points):
            if j == values - 1:
                odd = v[j]
    dst[0], add_offset(dst, last * dst_step)[0] = even, odd


cdef inline void transform_split(real* dst, isize dst_step, real* src, isize src_step, real* m,
                                 int kind) noexcept nogil:
    cdef real odd[3]
    cdef real even[3]
    cdef int i
    for i in range(3):
        odd[i] = add_offset(src, (1 if kind == FROM_VALUES else 2 * i + 1) * src_step)[0]
    if kind == TO_VALUES:
        transform_column(<real*>even, VECTOR, src, 2 * src_step, m, kind, 4, 3)
        for i in range(3):
            add_offset(dst, i * dst_step)[0] = even[i] + odd[i]
        return
    transform_column(dst, 2 * dst_step, src, 2 * src_step, m, kind, 4, 2)
    for i in range(3 if dst != src else 0):
        add_offset(dst, (2 * i + 1) * dst_step)[0] = odd[i]


cdef inline void transform_lines(real* matrix, Lines dst, Lines src, isize* counts, int kind,
                                 int points, isize values) noexcept nogil:
    cdef real m[MAX_POINTS * MAX_POINTS]
    cdef isize outer = counts[0], inner = counts[1], vectors = counts[2], i, j, v
    cdef real* dst_line
    cdef real* src_line
    for i in range(points):
        for j in range(points):
            m[i * MAX_POINTS + j] = splat(add_offset(matrix,
                                                     (i * MAX_POINTS + j) * lane_size(matrix)))
    for i in range(outer):
        for j in range(inner):
            dst_line = <real*>(dst.data + i * dst.outer + j * dst.inner)
            src_line = <real*>(src.data + i * src.outer + j * src.inner)
            for v in range(vectors):
                if points == SPLIT_POINTS:
                    transform_split(dst_line + v, dst.point, src_line + v, src.point, m, kind)
                else:
                    transform_column(dst_line + v, dst.point, src_line + v, src.point, m, kind,
                                     points, values)


cdef inline void dispatch_tile_size(real* matrix, Transform* t, Lines dst, Lines src, isize* counts,
                                    int kind) noexcept nogil:
    """Specialized for the tiles of 3-wide windows."""
    cdef bint is_input = kind == FROM_INPUT
    if t.points == 6 and (is_input or t.values == 4):
        transform_lines(matrix, dst, src, counts, kind, 6, 4)
    elif t.points == 6 and t.values == 3:
        transform_lines(matrix, dst, src, counts, kind, 6, 3)
    elif t.points == 6:
        transform_lines(matrix, dst, src, counts, kind, 6, t.values)
    elif t.points == SPLIT_POINTS:
        transform_lines(matrix, dst, src, counts, kind, SPLIT_POINTS, 3)
    elif t.points == 4:
        transform_lines(matrix, dst, src, counts, kind, 4, t.values)
    else:
        transform_lines(matrix, dst, src, counts, kind, 8, t.values)


cdef void run_typed_transform(real* matrix, Transform* t, Lines dst, Lines src,
                              isize* counts) noexcept nogil:
    if t.kind == FROM_INPUT:
        dispatch_tile_size(matrix, t, dst, src, counts, FROM_INPUT)
    elif t.kind == FROM_VALUES:
        dispatch_tile_size(matrix, t, dst, src, counts, FROM_VALUES)
    else:
        dispatch_tile_size(matrix, t, dst, src, counts, TO_VALUES)


cdef void run_transform(Transform t, Lines dst, Lines src, isize outer, isize inner, isize length,
                        isize itemsize) noexcept nogil:
    """Transform `outer` by `inner` lines of `length` bytes, a whole number of vectors."""
    cdef isize counts[3]
    cdef isize i, j
    counts[:] = [outer, inner, length // VECTOR]
    if t.points > 1 and itemsize == 4:
        run_typed_transform(<vf32*>t.matrix, &t, dst, src, counts)
    elif t.points > 1:
        run_typed_transform(<vf64*>t.matrix, &t, dst, src, counts)
    elif dst.data != src.data:
        for i in range(outer):
            for j in range(inner):
                memcpy(dst.data + i * dst.outer + j * dst.inner,
                       src.data + i * src.outer + j * src.inner, length)
