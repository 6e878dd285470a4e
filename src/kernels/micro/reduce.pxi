# The microkernel of the axis passes: the sum, maximum or minimum of evenly spaced lines,
# lane by lane.
#
# With indices, each scratch value has its index `index_gap` bytes after it. Lines in index order
# take one pass. Otherwise a second pass compares indices, so that the axes can be reduced in any
# order and the result is still the first extreme element, or the last NaN.

cpdef enum Reduce:
    SUM, MAX, MIN

cdef enum:
    NO_INDICES, IN_ORDER, ANY_ORDER

cdef struct Streaming:
    # How to read and write lines that are not in cache.
    isize prefetch_offset  # overlaps memory access with later passes; 0 disables it
    bint single_vector  # load one vector per line at a time, which keeps more streams in flight
    isize dst_prefetch_offset  # 0 disables it

cdef struct Reduction:
    char* dst
    isize dst_pitch
    char* src
    isize src_pitch
    char* seed  # initial values to include in the reduction, or NULL
    isize seed_pitch
    isize rows
    isize length
    isize taps
    isize tap_step
    isize outer_taps  # a second, outer loop over taps
    isize outer_tap_step
    char* weights  # a `TapList`, which `reduce_taps` uses instead of these taps; or NULL
    char* identity
    isize index_gap
    char* origin  # the address of index 0, if indices are derived from addresses
    Streaming streaming

cdef struct ReductionVariant:
    # Parameters that inlining makes compile-time constants.
    int op
    int indices
    int stride  # 2 if the taps are neighboring elements, and every other window is kept
    int vectors
    isize size  # of each vector


cdef inline isize get_index_sentinel(isize itemsize) noexcept nogil:
    """Greater than any valid index, so that a valid element takes precedence over tied padding."""
    return (<uint64_t>1 << (8 * itemsize - 1)) - 1


cdef inline vec combine_values(vec best, vec value, int op) noexcept nogil:
    """Propagates a NaN in either operand."""
    if op == SUM:
        return best + value
    elif vec is vf32 or vec is vf64:
        if op == MAX:
            return max_or_nan(value, best)
        return min_or_nan(value, best)
    elif op == MAX:
        return int_max(best, value)
    else:
        return int_min(best, value)


cdef inline vec update_argmax(vec argmax, vec best, vec value, vec index) noexcept nogil:
    """Keep the first index whose value is `best`. In NaN lanes, inverted bits select the last."""
    cdef vec zero = fill(&best, 0), sentinel = index_add(zero, get_index_sentinel(lane_size(&best)))
    index = select(bit_or(equal(value, best), not_equal(value, value)),
                   bit_xor(index, not_equal(best, best)), sentinel)
    return index_min(argmax, index)


cdef inline vec read_tap(vec* line, isize tap, isize taps, ReductionVariant f) noexcept nogil:
    """With a stride of 2, `line` is the even tap's line, and a pair of taps shares its loads."""
    cdef isize span = 2 * f.size - lane_size(line) * (tap | 1 >= taps)
    if f.stride == 1:
        return load(line, f.size)
    cdef vec low = load(line, span), high = load(line + 1, max(span - VECTOR, 0))
    if lane_size(line) == 8 and tap & 1:
        return select_odd_words(low, high, 2)
    if lane_size(line) == 8:
        return select_even_words(low, high, 2)
    if tap & 1:
        return select_odd_words(low, high, 1)
    return select_even_words(low, high, 1)


cdef inline vec read_indices(vec* line, isize tap, Reduction* r, ReductionVariant f) noexcept nogil:
    if not r.origin:
        return read_tap(add_offset(line, r.index_gap), tap, r.taps, f)
    cdef isize first = <size_t>(<char*>line - r.origin) // lane_size(line)
    cdef vec lanes = iota(line)
    if f.stride == 2:
        lanes, first = double_indices(lanes), first + (tap & 1)
    return index_add(lanes, first)


cdef inline vec double_indices(vec indices) noexcept nogil:
    cdef vu32 words = (<vu32*>&indices)[0] << 1
    return (<vec*>&words)[0]


cdef inline vec* get_line(vec* src, isize outer_tap, isize tap, isize v, Reduction* r,
                          ReductionVariant f) noexcept nogil:
    return add_offset(src,
                      outer_tap * r.outer_tap_step + (tap & -f.stride) * r.tap_step) + v * f.stride


cdef inline void prefetch_vectors(char* start, isize prefetch_offset, int vectors) noexcept nogil:
    cdef isize v
    if prefetch_offset:
        for v in range(vectors):
            prefetch(start + prefetch_offset + v * VECTOR)


cdef inline void accumulate_line(vec* best, vec* argmax, vec* src, isize outer_tap, isize tap,
                                 Reduction* r, ReductionVariant f, bint is_first) noexcept nogil:
    cdef vec value, is_better
    cdef vec* line
    cdef isize v
    if f.stride == 1:
        prefetch_vectors(<char*>get_line(src, outer_tap, tap, 0, r, f), r.streaming.prefetch_offset,
                         f.vectors)
    for v in range(f.vectors):
        line = get_line(src, outer_tap, tap, v, r, f)
        value = read_tap(line, tap, r.taps, f)
        if is_first:
            best[v] = value
            if f.indices == IN_ORDER:
                argmax[v] = read_indices(line, tap, r, f)
        elif f.indices != IN_ORDER:
            best[v] = combine_values(best[v], value, f.op)
        else:
            if f.op == MAX:
                is_better = bit_or(less(best[v], value), not_equal(value, value))
            else:
                is_better = bit_or(less(value, best[v]), not_equal(value, value))
            best[v] = select(is_better, value, best[v])
            argmax[v] = select(is_better, read_indices(line, tap, r, f), argmax[v])


cdef inline void find_argmax(vec* argmax, vec* best, vec* src, vec* seed, Reduction* r,
                             ReductionVariant f) noexcept nogil:
    cdef isize outer_tap, tap, v
    cdef vec* line
    for outer_tap in range(r.outer_taps):
        for tap in range(r.taps):
            for v in range(f.vectors):
                line = get_line(src, outer_tap, tap, v, r, f)
                argmax[v] = update_argmax(argmax[v], best[v], read_tap(line, tap, r.taps, f),
                                          read_indices(line, tap, r, f))
    for v in range(f.vectors):
        if r.seed:
            argmax[v] = update_argmax(argmax[v], best[v], load(seed + v, f.size),
                                      load(add_offset(seed + v, r.index_gap), f.size))
        argmax[v] = bit_xor(argmax[v], not_equal(best[v], best[v]))


cdef inline void reduce_block(vec* dst, vec* src, vec* seed, Reduction* r, ReductionVariant f,
                              int vectors, isize size) noexcept nogil:
    cdef vec best[4]
    cdef vec partial_sums[4]
    cdef vec argmax[4]
    cdef vec zero = fill(dst, 0)
    cdef isize outer_tap, tap, v
    f.vectors, f.size = vectors, size
    for v in range(vectors):
        best[v] = splat(<vec*>r.identity)
        partial_sums[v] = zero
        argmax[v] = index_add(zero, get_index_sentinel(lane_size(dst)))
    if f.stride == 2:
        prefetch_vectors(<char*>src, r.streaming.prefetch_offset, 2)
    if r.outer_taps and r.taps:
        accumulate_line(best, argmax, src, 0, 0, r, f, True)
    for outer_tap in range(r.outer_taps):
        for tap in range(outer_tap == 0, r.taps):
            accumulate_line(best, argmax, src, outer_tap, tap, r, f, False)
        # Each outer tap has its own partial sum, which halves the digits that a long sum loses.
        for v in range(vectors if f.op == SUM else 0):
            partial_sums[v] = partial_sums[v] + best[v]
            best[v] = zero
    for v in range(vectors):
        if f.op == SUM:
            best[v] = partial_sums[v]
        if r.seed:
            best[v] = combine_values(best[v], load(seed + v, size), f.op)
    if f.indices == ANY_ORDER:
        find_argmax(argmax, best, src, seed, r, f)
    if f.op == SUM:
        prefetch_vectors(<char*>dst, r.streaming.dst_prefetch_offset, vectors)
    for v in range(vectors):
        store(dst + v, best[v], size)
        if f.indices:
            store(add_offset(dst + v, r.index_gap), argmax[v], size)


cdef inline void reduce_each_row(vec* dst, Reduction r, int taps,
                                 ReductionVariant f) noexcept nogil:
    if taps:
        r.taps, r.outer_taps = taps, 1
    if taps or f.indices == IN_ORDER or f.stride == 2:
        r.seed = NULL
    if f.stride == 2:
        r.outer_taps, r.tap_step = 1, lane_size(dst)
    if (r.dst_pitch == r.length and r.src_pitch == f.stride * r.length
            and (not r.seed or r.seed_pitch == r.length)):
        r.length, r.rows = r.length * r.rows, 1
    cdef isize full_count = r.length // VECTOR, remainder = r.length % VECTOR, row = 0, start, i
    # Short rows are processed one vector column at a time, which avoids per-row block selection.
    cdef isize rows = r.rows if f.stride == 1 and full_count < 2 else 1
    cdef bint single_vector = f.stride == 2 or r.streaming.single_vector
    # Without masks, the last vector of a max or min overlaps the previous one to end with its row.
    # That would be incorrect for a row that is reduced in place.
    cdef bint steps_back = (not has_masks(dst) and f.op != SUM and not f.indices and f.stride == 1
                            and full_count and remainder and <char*>dst != r.src)
    while row < r.rows:
        i = 0
        while i + 4 <= full_count and not single_vector:
            reduce_column(dst, &r, f, Span(row, 1), i * VECTOR, 4, VECTOR)
            i += 4
        if full_count & 2 and not single_vector:
            reduce_column(dst, &r, f, Span(row, 1), i * VECTOR, 2, VECTOR)
            i += 2
        while i < full_count + steps_back:
            start = r.length - VECTOR if steps_back and i == full_count else i * VECTOR
            reduce_column(dst, &r, f, Span(row, rows), start, 1, VECTOR)
            i += 1
        if remainder and not steps_back:
            reduce_column(dst, &r, f, Span(row, rows), i * VECTOR, 1, remainder)
        row += rows


cdef inline void reduce_column(vec* dst, Reduction* r, ReductionVariant f, Span rows, isize start,
                               int vectors, isize size) noexcept nogil:
    cdef isize row
    cdef vec* seed
    for row in range(rows.first, rows.first + rows.count):
        seed = <vec*>(r.seed + row * r.seed_pitch + start) if r.seed else dst
        reduce_block(add_offset(dst, row * r.dst_pitch + start),
                     <vec*>(r.src + row * r.src_pitch + f.stride * start), seed, r, f, vectors,
                     size)


cdef inline void reduce_rows(vec* dst, Reduction* r, int op, int indices,
                             int stride) noexcept nogil:
    """Specialized for the most common types and windows, with the taps unrolled."""
    cdef bint is_common = vec is vf32 or vec is vu8 or vec is vi16
    cdef bint plain = is_common and r.outer_taps == 1 and not r.seed
    cdef ReductionVariant f = ReductionVariant(op, indices, stride, 0, 0)
    if plain and r.taps == 2:
        reduce_each_row(dst, r[0], 2, f)
    elif plain and r.taps == 3:
        reduce_each_row(dst, r[0], 3, f)
    else:
        reduce_each_row(dst, r[0], 0, f)


cdef inline void reduce_indexed(vec* dst, Reduction* r, int op, int stride) noexcept nogil:
    cdef bint in_order = (vec is vf32 or vec is vf64) and r.origin and not r.seed
    if in_order and op == MAX:
        reduce_rows(dst, r, MAX, IN_ORDER, stride)
    elif op == MAX:
        reduce_rows(dst, r, MAX, ANY_ORDER, stride)
    else:
        reduce_rows(dst, r, MIN, ANY_ORDER, stride)


cdef void add_lines(real* dst, Reduction* r) noexcept nogil:
    reduce_rows(dst, r, SUM, NO_INDICES, 1)


cdef void compare_lines(vec* dst, Reduction* r, int op) noexcept nogil:
    if op == MAX:
        reduce_rows(dst, r, MAX, NO_INDICES, 1)
    else:
        reduce_rows(dst, r, MIN, NO_INDICES, 1)


cdef void compare_indexed_lines(vec* dst, Reduction* r, int op) noexcept nogil:
    if lane_size(dst) >= 4:
        reduce_indexed(dst, r, op, 1)


cdef void reduce_stride2(real* dst, Reduction* r, int op) noexcept nogil:
    """Reduce every other window of adjacent elements. `r.length` is the output row length."""
    if op == SUM:
        reduce_rows(dst, r, SUM, NO_INDICES, 2)
    elif r.index_gap:
        reduce_indexed(dst, r, op, 2)
    elif op == MAX:
        reduce_rows(dst, r, MAX, NO_INDICES, 2)
    else:
        reduce_rows(dst, r, MIN, NO_INDICES, 2)
