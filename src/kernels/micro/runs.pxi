# Reduces runs of neighboring elements to one element each, as global and adaptive pools do on
# channels-first data. Each run is reduced to a vector, and a square of those to one vector.

cdef enum:
    MAX_RUN_VECTORS = 512  # vectors, which bounds a sum's rounding error
    MIN_INDEX = MIN + 1  # a pseudo-op for reducing indices


cdef inline vec reduce_square(vec* rows, int op) noexcept nogil:
    """Word i of the result reduces the words of row i. The rows are clobbered."""
    cdef isize word = max(lane_size(rows), 4)
    cdef int count = VECTOR // word, step, i
    for step in range(4):
        for i in range(MAX_LANES):
            if i < count and (1 << step) < count and not i & ((2 << step) - 1):
                swap_blocks(&rows[i], &rows[i + (1 << step)], word << step)
                if op == MIN_INDEX:
                    rows[i] = index_min(rows[i], rows[i + (1 << step)])
                else:
                    rows[i] = combine_values(rows[i], rows[i + (1 << step)], op)
    return rows[0]


cdef inline vec reduce_run(vec* run, isize size, vec identity, vec in_tail, int op) noexcept nogil:
    cdef isize full_count = size // VECTOR, i = 0, v
    cdef vec best = select(in_tail, load(run + full_count, size % VECTOR), identity)
    cdef vec parts[4]
    if full_count >= 8:
        for v in range(4):
            parts[v] = identity
        while i + 4 <= full_count:
            for v in range(4):
                parts[v] = combine_values(parts[v], run[i + v], op)
            i += 4
        parts[0] = combine_values(combine_values(parts[0], parts[1], op),
                                  combine_values(parts[2], parts[3], op), op)
        best = combine_values(best, parts[0], op)
    while i < full_count:
        best = combine_values(best, run[i], op)
        i += 1
    return best


cdef inline vec find_in_run(vec* run, isize size, vec best, vec in_tail,
                            Reduction* r) noexcept nogil:
    """For each lane, the first index that holds `best`, the run's extreme value."""
    cdef isize full_count = size // VECTOR, i
    cdef vec zero = fill(run, 0), sentinel = index_add(zero, get_index_sentinel(lane_size(run)))
    cdef ReductionVariant f = ReductionVariant(MAX, ANY_ORDER, 1, 1, size % VECTOR)
    cdef vec argmax = update_argmax(sentinel, best, load(run + full_count, f.size),
                                    read_indices(run + full_count, 0, r, f))
    argmax = select(in_tail, argmax, sentinel)
    f.size = VECTOR
    for i in range(full_count):
        argmax = update_argmax(argmax, best, run[i], read_indices(run + i, 0, r, f))
    return argmax


cdef inline void store_words(vec* dst, isize pitch, vec words, isize count) noexcept nogil:
    """Store the first lane of each of `count` words."""
    cdef isize word = max(lane_size(dst), 4), i
    if pitch == word == lane_size(dst):
        store(dst, words, count * word)
    else:
        for i in range(count):
            store_scalar(add_offset(dst, i * pitch), load_scalar(add_offset(&words, i * word)))


cdef inline void reduce_each_run(vec* dst, Reduction r, int op) noexcept nogil:
    cdef isize itemsize = lane_size(dst), square = VECTOR // max(itemsize, 4)
    cdef isize size = r.taps * itemsize
    cdef isize block, count, i
    cdef vec rows[MAX_LANES]
    cdef vec identity = splat(<vec*>r.identity), zero = fill(dst, 0), ones = bit_not(zero), best
    cdef vec in_tail = load(&ones, size % VECTOR), argmax
    cdef vu32 words
    cdef vec* runs
    for i in range(square):
        rows[i] = identity
    for block in range(ceil_div(r.rows, square)):
        runs = <vec*>(r.src + block * square * r.src_pitch)
        count = min(r.rows - block * square, square)
        for i in range(count):
            rows[i] = reduce_run(add_offset(runs, i * r.src_pitch), size, identity, in_tail, op)
        best = reduce_square_copy(rows, op)
        for i in range(2):
            if itemsize < 4 >> i:
                words = (<vu32*>&best)[0] >> (16 >> <int>i)
                best = combine_values(best, (<vec*>&words)[0], op)
        store_words(dst, r.dst_pitch, best, count)
        if itemsize >= 4 and op != SUM and r.index_gap:
            for i in range(count):
                rows[i] = find_in_run(add_offset(runs, i * r.src_pitch), size,
                                      <vec>splat(add_offset(&best, i * itemsize)), in_tail, &r)
            argmax = reduce_square_copy(rows, MIN_INDEX)
            argmax = bit_xor(argmax, not_equal(best, best))
            store_words(add_offset(dst, r.index_gap), r.dst_pitch, argmax, count)
        dst = add_offset(dst, square * r.dst_pitch)


cdef inline vec reduce_square_copy(vec* rows, int op) noexcept nogil:
    """Copy `rows` first: the copy is never indexed by a variable, so it stays in registers."""
    cdef vec square[MAX_LANES]
    cdef isize i
    for i in range(VECTOR // max(lane_size(rows), 4)):
        square[i] = rows[i]
    return reduce_square(square, op)


cdef void reduce_runs(vec* dst, Reduction* r, int op) noexcept nogil:
    """The taps of each row are adjacent elements. There are no outer taps, seed or weights."""
    if (vec is vf32 or vec is vf64) and op == SUM:
        reduce_each_run(dst, r[0], SUM)
    elif op == MAX:
        reduce_each_run(dst, r[0], MAX)
    else:
        reduce_each_run(dst, r[0], MIN)
