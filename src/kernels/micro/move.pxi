# Copies or adds one strided box onto another. Patches, layout changes and packing all use it.
#
# The axes are sorted so that the streamed side is traversed in memory order, and coalesced where
# possible. The innermost two run as vector rows, as register transposes, or element by element.

cdef enum:
    BOX_RANK = VIEW_RANK + 1
    COPY = OPAQUE  # an `add_as` value that means no addition

cdef enum:
    ROWS, BROADCASTS, EVEN_ELEMENTS, SQUARES, ELEMENTS

cdef enum:
    # Prefetch distances in bytes, which usually reach the next rows of a box.
    ROW_PREFETCH = 2048
    SQUARE_PREFETCH = 512

cdef struct Step:
    isize size
    isize dst
    isize src

cdef struct Box:
    isize rank
    Step steps[BOX_RANK]

cdef uint64_t[1] ZERO = [0]


cdef inline void add_step(Box* box, isize size, isize dst, isize src) noexcept nogil:
    if size != 1:
        box.steps[box.rank] = Step(size, dst, src)
        box.rank += 1


cdef Box make_box(isize rank, isize* sizes, isize* dst, isize* src) noexcept nogil:
    """A NULL `source` repeats one element."""
    cdef Box box
    cdef isize i
    box.rank = 0
    for i in range(rank):
        add_step(&box, sizes[i], dst[i], src[i] if src else 0)
    return box


cdef inline isize count_elements(Box* box) noexcept nogil:
    cdef isize count = 1, i
    for i in range(box.rank):
        count *= max(box.steps[i].size, 0)
    return count


cdef inline bint advance_box(Box* box, isize* counters, char** dst, char** src) noexcept nogil:
    """Step to the next index of `box`. After the last, wrap to the first and return False."""
    cdef isize i = box.rank - 1
    while i >= 0 and counters[i] == box.steps[i].size - 1:
        dst[0] -= counters[i] * box.steps[i].dst
        src[0] -= counters[i] * box.steps[i].src
        counters[i] = 0
        i -= 1
    if i < 0:
        return False
    counters[i] += 1
    dst[0] += box.steps[i].dst
    src[0] += box.steps[i].src
    return True


cdef void zero_box(char* dst, isize rank, isize* sizes, isize* strides,
                   isize itemsize) noexcept nogil:
    cdef Box box = make_box(rank, sizes, strides, NULL)
    sort_steps(&box, False)
    if box.rank == 1 and box.steps[0].dst == itemsize and box.steps[0].size > 0:
        memset(dst, 0, box.steps[0].size * itemsize)  # Avoids reading the cache lines.
    else:
        move_box(dst, <char*>ZERO, &box, itemsize, COPY)


cdef void copy_box(char* dst, isize* dst_strides, char* src, isize* src_strides, isize rank,
                   isize* sizes, isize itemsize) noexcept nogil:
    cdef Box box = make_box(rank, sizes, dst_strides, src_strides)
    move_box(dst, src, &box, itemsize, COPY)


cdef void add_reals(char* dst, char* src, isize size, isize itemsize) noexcept nogil:
    cdef Box box
    box.rank = 0
    add_step(&box, size // itemsize, itemsize, itemsize)
    move_box(dst, src, &box, itemsize, get_float_type(itemsize))


cdef void move_box(char* dst, char* src, Box* box, isize itemsize, isize add_as) noexcept nogil:
    """`itemsize` is 1, 2, 4 or 8. `box` is clobbered."""
    cdef Step inner, outer
    if not count_elements(box):
        return
    sort_steps(box, add_as != COPY)
    if add_as == COPY:
        itemsize = widen_elements(box, itemsize)
    cdef int method = choose_move_method(box, itemsize, &inner, &outer)
    if add_as == F32:
        traverse_box(<vf32*>dst, <vf32*>src, box, method, inner, outer, True)
    elif add_as == F64:
        traverse_box(<vf64*>dst, <vf64*>src, box, method, inner, outer, True)
    elif itemsize == 1:
        copy_or_add(<vu8*>dst, <vu8*>src, box, method, inner, outer, add_as != COPY)
    elif itemsize == 2:
        copy_or_add(<vu16*>dst, <vu16*>src, box, method, inner, outer, add_as != COPY)
    elif itemsize == 4:
        copy_or_add(<vu32*>dst, <vu32*>src, box, method, inner, outer, add_as != COPY)
    else:
        copy_or_add(<vu64*>dst, <vu64*>src, box, method, inner, outer, add_as != COPY)


cdef inline void sort_steps(Box* box, bint by_src) noexcept nogil:
    cdef Step* steps = box.steps
    cdef Step step
    cdef isize i, j, kept = 0
    for i in range(1, box.rank):
        step, j = steps[i], i
        while j and (llabs(steps[j - 1].src) < llabs(step.src) if by_src
                     else llabs(steps[j - 1].dst) < llabs(step.dst)):
            steps[j] = steps[j - 1]
            j -= 1
        steps[j] = step
    for i in range(box.rank):
        step = steps[i]
        if (kept and steps[kept - 1].dst == step.dst * step.size
                and steps[kept - 1].src == step.src * step.size):
            kept -= 1
            step.size *= steps[kept].size
        steps[kept] = step
        kept += 1
    box.rank = kept


cdef inline isize widen_elements(Box* box, isize itemsize) noexcept nogil:
    """Treat a contiguous run of 2, 4 or 8 bytes as one element. Return the new itemsize."""
    cdef isize i, size
    for i in range(box.rank):
        size = box.steps[i].size * itemsize
        if box.steps[i].dst == box.steps[i].src == itemsize and size in (2, 4, 8):
            pop_step(box, i)
            return size
    return itemsize


cdef inline Step pop_step(Box* box, isize index) noexcept nogil:
    if index < 0:
        return Step(1, 0, 0)
    cdef Step step = box.steps[index]
    cdef isize i
    box.rank -= 1
    for i in range(index, box.rank):
        box.steps[i] = box.steps[i + 1]
    return step


cdef inline int choose_move_method(Box* box, isize itemsize, Step* inner,
                                   Step* outer) noexcept nogil:
    """Pop the two innermost steps into `inner` and `outer`, and return the loop method."""
    cdef isize lanes = VECTOR // itemsize, writes = -1, reads = -1, first = box.rank - 1, i
    cdef Step* steps = box.steps
    cdef int method = ELEMENTS
    for i in range(box.rank):
        if steps[i].dst == itemsize and (writes < 0 or steps[writes].src != itemsize):
            writes = i
        if steps[i].src == itemsize and (reads < 0 or steps[i].size > steps[reads].size):
            reads = i
    if writes >= 0 and steps[writes].src == itemsize:
        method = ROWS
    elif writes >= 0 and steps[writes].src == 0:
        method = BROADCASTS
    elif writes >= 0 and steps[writes].src == 2 * itemsize and steps[writes].size >= 4:
        method = EVEN_ELEMENTS
    elif (writes >= 0 and reads >= 0
          and 4 * min(steps[writes].size, lanes) * min(steps[reads].size, lanes) >= lanes * lanes):
        inner[0] = pop_step(box, writes)
        outer[0] = pop_step(box, reads - (reads > writes))
        return SQUARES
    # A run too short to amortize its masks is copied element by element, along a longer axis.
    if method != ELEMENTS and (VECTOR == 64 or steps[writes].size >= 4):
        first = writes
    else:
        method = ELEMENTS
        for i in reversed(range(first)):
            if steps[first].size < 8 and steps[i].size > steps[first].size:
                first = i
    inner[0] = pop_step(box, first)
    outer[0] = pop_step(box, box.rank - 1)
    return method


cdef inline void copy_or_add(vec* dst, vec* src, Box* box, int method, Step inner, Step outer,
                             bint add) noexcept nogil:
    if add:
        traverse_box(dst, src, box, method, inner, outer, True)
    else:
        traverse_box(dst, src, box, method, inner, outer, False)


cdef inline void traverse_box(vec* dst, vec* src, Box* box, int method, Step inner, Step outer,
                              bint add) noexcept nogil:
    cdef isize counters[BOX_RANK]
    cdef isize lanes = VECTOR // lane_size(dst), i, band
    cdef Step banded = Step(1, 0, 0)
    cdef char* dst_data = <char*>dst
    cdef char* src_data = <char*>src
    # A transpose finishes one band of distant rows before the next, to limit the memory streams.
    cdef bint read_bands = llabs(inner.src) > llabs(outer.dst)
    if method == SQUARES:
        banded = inner if read_bands else outer
    for i in range(box.rank):
        counters[i] = 0
    for band in range(ceil_div(banded.size, lanes)):
        if method == SQUARES and read_bands:
            inner.size = min(lanes, banded.size - band * lanes)
        elif method == SQUARES:
            outer.size = min(lanes, banded.size - band * lanes)
        while True:
            if method != SQUARES:
                move_lines(<vec*>dst_data, <vec*>src_data, method, inner, outer, add)
            elif add:
                add_transposed_squares(<vec*>dst_data, <vec*>src_data, inner, outer)
            else:
                copy_squares(<vec*>dst_data, <vec*>src_data, inner, outer)
            if not advance_box(box, counters, &dst_data, &src_data):
                break
        dst_data, src_data = dst_data + lanes * banded.dst, src_data + lanes * banded.src


cdef inline void store_or_add(vec* dst, vec value, isize size, bint add) noexcept nogil:
    if add:
        value = value + load(dst, size)
    store(dst, value, size)


cdef inline void move_lines(vec* dst, vec* src, int method, Step inner, Step outer,
                            bint add) noexcept nogil:
    cdef isize size = inner.size * lane_size(dst), full_count = size // VECTOR
    cdef isize remainder = size % VECTOR
    cdef isize _row, i
    for _row in range(outer.size):
        if method == ROWS:
            for i in range(full_count):
                store_or_add(dst + i, src[i], VECTOR, add)
                prefetch(<char*>(src + i) + ROW_PREFETCH)
                prefetch(<char*>(dst + i) + ROW_PREFETCH)
            if remainder:
                store_or_add(dst + full_count, load(src + full_count, remainder), remainder, add)
                prefetch(<char*>(src + full_count) + ROW_PREFETCH)
                prefetch(<char*>(dst + full_count) + ROW_PREFETCH)
        elif method == BROADCASTS:
            for i in range(full_count + (remainder > 0)):
                store_or_add(dst + i, <vec>splat(src), size - i * VECTOR, add)
        elif method == EVEN_ELEMENTS:
            for i in range(full_count):
                store_or_add(dst + i, load_even_elements(src + 2 * i, VECTOR), VECTOR, add)
            if remainder:
                store_or_add(dst + full_count, load_even_elements(src + 2 * full_count, remainder),
                             remainder, add)
        elif add:
            for i in range(inner.size):
                store_scalar(add_offset(dst, i * inner.dst),
                             load_scalar(add_offset(dst, i * inner.dst))
                             + load_scalar(add_offset(src, i * inner.src)))
        else:
            for i in range(inner.size):
                store_scalar(add_offset(dst, i * inner.dst),
                             load_scalar(add_offset(src, i * inner.src)))
        dst, src = add_offset(dst, outer.dst), add_offset(src, outer.src)


cdef inline vec load_even_elements(vec* src, isize size) noexcept nogil:
    """Load `size` bytes of even-indexed elements, reading nothing past the last one."""
    cdef isize span = 2 * size - lane_size(src)
    cdef vec low = load(src, span), high = load(src + 1, max(span - VECTOR, 0)), both_halves
    if lane_size(src) == 8:
        return select_even_words(low, high, 2)
    if lane_size(src) == 4:
        return select_even_words(low, high, 1)
    if lane_size(src) == 2:
        store_even16(&both_halves, low)
        store_even16(add_offset(&both_halves, VECTOR // 2), high)
    else:
        store_even8(&both_halves, low)
        store_even8(add_offset(&both_halves, VECTOR // 2), high)
    return both_halves


# Not inlined into `move_box`, so that the transpose has all the registers.
cdef void copy_squares(vec* dst, vec* src, Step inner, Step outer) noexcept nogil:
    move_squares(dst, src, inner, outer, False)


cdef void add_transposed_squares(vec* dst, vec* src, Step inner, Step outer) noexcept nogil:
    move_squares(dst, src, inner, outer, True)


cdef inline void move_squares(vec* dst, vec* src, Step inner, Step outer, bint add) noexcept nogil:
    """`inner` is contiguous in `dst` and `outer` in `src`."""
    cdef isize itemsize = lane_size(dst), lanes = VECTOR // itemsize, i, j, reads, writes
    cdef vec* dst_data
    cdef vec* src_data
    for i in range(ceil_div(inner.size, lanes)):
        reads = inner.size - i * lanes
        for j in range(ceil_div(outer.size, lanes)):
            writes = outer.size - j * lanes
            dst_data = add_offset(dst, j * lanes * outer.dst) + i
            src_data = add_offset(src, i * lanes * inner.src) + j
            # The bit masks tell the compiler which dimensions are partial.
            if itemsize < 4:
                move_narrow_square(dst_data, outer.dst, src_data, inner.src, reads, writes, add)
            elif reads >= lanes and writes >= lanes:
                move_square(dst_data, outer.dst, src_data, inner.src, lanes, lanes, add)
            elif reads >= lanes and not add:
                move_square(dst_data, outer.dst, src_data, inner.src, lanes, writes & lanes - 1,
                            add)
            elif writes >= lanes and not add:
                move_square(dst_data, outer.dst, src_data, inner.src, reads & lanes - 1, lanes, add)
            else:
                move_square(dst_data, outer.dst, src_data, inner.src, reads, writes, add)


cdef inline void move_square(vec* dst, isize dst_pitch, vec* src, isize src_pitch, isize reads,
                             isize writes, bint add) noexcept nogil:
    cdef vec rows[MAX_LANES]
    cdef isize itemsize = lane_size(dst), i
    for i in range(min(VECTOR // itemsize, <isize>MAX_LANES)):
        rows[i] = fill(dst, 0)
        if i < reads:
            rows[i] = load(src, writes * itemsize)
            prefetch(<char*>src + SQUARE_PREFETCH)
            src = add_offset(src, src_pitch)
            pin_pointer(src)
    transpose(rows)
    for i in range(min(VECTOR // itemsize, <isize>MAX_LANES)):
        if i < writes:
            store_or_add(dst, rows[i], reads * itemsize, add)
            prefetch(<char*>dst + SQUARE_PREFETCH)
            dst = add_offset(dst, dst_pitch)
            pin_pointer(dst)


cdef inline void move_narrow_square(vec* dst, isize dst_pitch, vec* src, isize src_pitch,
                                    isize reads, isize writes, bint add) noexcept nogil:
    """Each column of two or four rows is packed into a word, and the words are transposed."""
    cdef vu32 lines[VECTOR]
    cdef vu32 rows[MAX_LANES]
    cdef isize itemsize = min(lane_size(dst), 2), parts = 4 // itemsize, i
    cdef int bits = 8 * itemsize, part, j
    cdef vu32 one_lane = fill(&rows[0], (1 << bits) - 1)
    for i in range(VECTOR // itemsize):
        lines[i] = fill(&rows[0], 0)
        if i < reads:
            (<vec*>lines)[i] = load(add_offset(src, i * src_pitch), writes * itemsize)
            prefetch(<char*>src + i * src_pitch + SQUARE_PREFETCH)
    for part in range(parts):
        for i in range(VECTOR // 4):
            rows[i] = fill(&rows[0], 0)
            for j in range(parts):
                rows[i] |= (lines[parts * i + j] >> part * bits & one_lane) << j * bits
        transpose(&rows[0])
        for i in range(VECTOR // 4):
            if parts * i + part < writes:
                store_or_add(add_offset(dst, (parts * i + part) * dst_pitch), (<vec*>rows)[i],
                             reads * itemsize, add)
