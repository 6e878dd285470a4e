# The microkernel of dense convolution, an indirect GEMM: c[row] (+)= sum of a[row, k] * b[k].
#
# Rows of b and c are runs of vectors. An element of a is broadcast. Rows and steps are tables of
# offsets, so a window is read in place and no patch matrix is built. A block of c stays in
# registers during the loop over k.

cdef enum:
    MAX_BLOCK_VECTORS = REGISTERS // 8  # vectors in a row of the block
    DEPTH_CHUNK = 160  # keeps a panel of b in the L1 cache, and sums in two levels

cdef struct Gemm:
    char* a
    isize* a_rows
    isize* a_steps
    char* b
    isize* b_steps
    char* c
    isize* c_rows
    isize rows
    isize run  # rows of a are evenly spaced within each run of this length
    isize depth
    isize chunk  # maximum steps per partial sum
    isize width  # bytes in a row of c; those of b are whole vectors
    isize next_b  # the offset of the b that will be used next
    bint accumulates
    char* bias  # the epilogue's first step, or NULL
    isize channel  # of c's first row or column
    bint rows_are_channels

cdef struct Panel:
    isize column
    isize step
    isize depth
    isize prefetch_offset
    bint accumulates
    bint finishes


cdef inline Gemm make_gemm() noexcept nogil:
    """A GEMM that overwrites c and has no epilogue."""
    cdef Gemm p
    memset(&p, 0, sizeof(p))
    p.run, p.chunk = 1, DEPTH_CHUNK
    return p


cdef inline void multiply_block(real* c, Gemm* p, Panel* panel, isize row, isize prefetch_offset,
                                int rows, int vectors, bint uniform) noexcept nogil:
    """Integer registers hold at most 8 row addresses. `uniform` rows need only a pitch."""
    cdef real sums[16 * 4]
    cdef real b[4]
    cdef char* a[8]
    cdef char* row_group
    cdef real* line
    cdef real scale
    cdef isize* a_steps = p.a_steps + panel.step + panel.depth
    cdef isize* b_steps = p.b_steps + panel.step + panel.depth
    cdef real* b_start = <real*>p.b + panel.column
    cdef char* b_next = <char*>b_start + prefetch_offset
    cdef isize pitch = p.a_rows[row + 1] - p.a_rows[row] if uniform else 0
    cdef isize k = -panel.depth, i, v, step
    for i in range(rows):
        if i == 0 or not uniform:
            a[i] = p.a + p.a_rows[row + i]
            pin_pointer(a[i])
        for v in range(vectors):
            sums[4 * i + v] = fill(c, 0)
    pin_pointer(b_start)
    pin_pointer(b_next)
    while is_likely(k):
        step = b_steps[k]
        if uniform or rows <= 6:
            prefetch(b_next + step)
        for v in range(vectors):
            b[v] = add_offset(b_start, step)[v]
        step = a_steps[k]
        for i in range(rows):
            if uniform and i % 3 == 0:
                row_group = row_group + 3 * pitch if i else a[0] + step
                pin_pointer(row_group)
            scale = splat(<real*>(row_group + i % 3 * pitch if uniform else a[i] + step))
            for v in range(vectors):
                sums[4 * i + v] += scale * b[v]
        k += 1
    cdef isize* c_rows = p.c_rows + row
    cdef isize last = p.width - (panel.column + vectors - 1) * VECTOR
    c += panel.column
    if panel.accumulates:
        for i in range(rows):
            line = add_offset(c, c_rows[i])
            for v in range(vectors):
                sums[4 * i + v] += load(line + v, VECTOR if v < vectors - 1 else last)
    if panel.finishes and p.rows_are_channels:
        for i in range(rows):
            add_bias(sums + 4 * i, vectors, 1, p.bias, p.channel + row + i, False)
    elif panel.finishes:
        for v in range(vectors):
            add_bias(sums + v, rows, 4, p.bias,
                     p.channel + (panel.column + v) * VECTOR // lane_size(c), True)
    if last >= VECTOR:
        for i in range(rows):
            line = add_offset(c, c_rows[i])
            for v in range(vectors):
                line[v] = sums[4 * i + v]
        return
    for i in range(rows):
        line = add_offset(c, c_rows[i])
        for v in range(vectors):
            store(line + v, sums[4 * i + v], VECTOR if v < vectors - 1 else last)


cdef inline void multiply_panel(real* c, Gemm* p, Panel* panel, int vectors) noexcept nogil:
    cdef int max_block_rows = (REGISTERS - vectors - 1) // vectors
    cdef int max_rows = min(8 if vectors == 1 else 6, max_block_rows)
    cdef int max_uniform_rows = min(16, max_block_rows // 4 * 4)
    cdef isize row = 0, block = 0, run_end = 0, remaining, prefetch_offset
    while row < p.rows:
        remaining = p.rows - row
        while run_end <= row and max_uniform_rows > max_rows:
            run_end += p.run
        # The first blocks each prefetch one column of the next panel of b.
        prefetch_offset = panel.prefetch_offset + block * VECTOR if block < vectors else 0
        block += 1
        if max_uniform_rows > max_rows and run_end - row >= max_uniform_rows:
            multiply_block(c, p, panel, row, prefetch_offset, max_uniform_rows, vectors, True)
            row += max_uniform_rows
        elif max_uniform_rows > 8 and run_end - row >= 8:
            multiply_block(c, p, panel, row, prefetch_offset, 8, vectors, True)
            row += 8
        elif remaining >= max_rows and not (max_rows == 6 and remaining == 8):
            multiply_block(c, p, panel, row, prefetch_offset, max_rows, vectors, False)
            row += max_rows
        elif remaining >= 4:
            multiply_block(c, p, panel, row, prefetch_offset, 4, vectors, False)
            row += 4
        elif remaining == 3:
            multiply_block(c, p, panel, row, prefetch_offset, 3, vectors, False)
            row += 3
        elif remaining == 2:
            multiply_block(c, p, panel, row, prefetch_offset, 2, vectors, False)
            row += 2
        else:
            multiply_block(c, p, panel, row, prefetch_offset, 1, vectors, False)
            row += 1


# One function per width, since a combined function would spill registers in its inner loops.
cdef void multiply_by_one(real* c, Gemm* p, Panel* panel) noexcept nogil:
    multiply_panel(c, p, panel, 1)


cdef void multiply_by_two(real* c, Gemm* p, Panel* panel) noexcept nogil:
    multiply_panel(c, p, panel, 2)


cdef void multiply_by_three(real* c, Gemm* p, Panel* panel) noexcept nogil:
    multiply_panel(c, p, panel, 3)


cdef void multiply_by_four(real* c, Gemm* p, Panel* panel) noexcept nogil:
    multiply_panel(c, p, panel, 4)


cdef void run_typed_gemm(real* c, Gemm* p) noexcept nogil:
    cdef isize chunks = max(ceil_div(p.depth, p.chunk), 1), chunk, remaining, vectors
    cdef Panel panel
    panel.column = 0
    while panel.column * VECTOR < p.width:
        remaining = ceil_div(p.width, VECTOR) - panel.column
        vectors = min(remaining, MAX_BLOCK_VECTORS - (MAX_BLOCK_VECTORS == 4 and remaining == 5))
        panel.step, panel.accumulates = 0, p.accumulates
        for chunk in range(chunks):
            panel.depth = p.depth if chunks == 1 else p.depth * (chunk + 1) // chunks - panel.step
            panel.prefetch_offset = (vectors * VECTOR if remaining > vectors
                                     else p.next_b - panel.column * VECTOR)
            panel.finishes = chunk + 1 == chunks and p.bias
            if chunk + 1 < chunks:
                panel.prefetch_offset = p.b_steps[panel.step + panel.depth] - p.b_steps[panel.step]
            elif chunk:
                panel.prefetch_offset += p.b_steps[0] - p.b_steps[panel.step]
            if vectors == 1:
                multiply_by_one(c, p, &panel)
            elif vectors == 2 or MAX_BLOCK_VECTORS == 2:
                multiply_by_two(c, p, &panel)
            elif vectors == 3:
                multiply_by_three(c, p, &panel)
            else:
                multiply_by_four(c, p, &panel)
            panel.step += panel.depth
            panel.accumulates = True
        panel.column += vectors


cdef inline void run_gemm(Gemm* p, int type) noexcept nogil:
    if type == F32:
        run_typed_gemm(<vf32*>p.c, p)
    else:
        run_typed_gemm(<vf64*>p.c, p)


cdef isize list_offsets(isize* table, isize* sizes, isize* strides, isize rank) noexcept nogil:
    """Write the offset of each index of a box in row-major order, and return the count."""
    cdef isize count = 1, axis, i, j
    cdef vi64* first = <vi64*>table
    cdef vi64 shift
    table[0] = 0
    for axis in reversed(range(rank)):
        for i in range(1, sizes[axis]):
            if 8 * count < VECTOR:
                for j in range(count):
                    table[i * count + j] = table[j] + i * strides[axis]
                continue
            shift = fill(first, i * strides[axis])
            for j in range(8 * count // VECTOR):
                add_offset(first, 8 * i * count)[j] = first[j] + shift
            j = 8 * count - VECTOR
            add_offset(first, 8 * i * count + j)[0] = add_offset(first, j)[0] + shift
        count *= sizes[axis]
    return count
