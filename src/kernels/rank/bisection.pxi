# Large windows with little overlap, processed one at a time with contiguous taps. A rank is found
# by bisection, one bit at a time, by counting the keys below a candidate. A mode is found by
# sorting.

cdef enum:
    VECTORS_PER_COUNT = 124  # fits a signed byte


cdef inline int64_t bisect_rank(integral* elements, Keys* k) noexcept nogil:
    cdef isize itemsize = lane_size(elements), size = k.taps * itemsize
    cdef isize vectors = ceil_div(size, VECTOR)
    cdef isize valid_count = k.taps, shift, i
    cdef int64_t top = get_max_key(itemsize), best = -top - 1, candidate
    cdef integral highest = fill(elements, top)
    for i in range(k.taps, vectors * VECTOR // itemsize):
        store_scalar(add_offset(elements, i * itemsize), top)
        if k.flags_offset:
            store_scalar(add_offset(elements, k.flags_offset + i * itemsize), 0)
    if k.has_nan and count_below(elements, vectors, top) < k.taps:
        return top
    if k.flags_offset:
        valid_count -= count_below(add_offset(elements, k.flags_offset), vectors, 0)
        for i in range(vectors):
            elements[i] |= add_offset(elements, k.flags_offset)[i] & highest
    if not valid_count:
        return k.empty
    for shift in reversed(range(8 * itemsize)):
        if poll_interrupt(k.poller, size):
            break
        candidate = <int64_t>(<uint64_t>best + (<uint64_t>1 << shift))
        if count_below(elements, vectors, candidate) <= get_target_rank(k, valid_count):
            best = candidate
    return best


cdef inline isize count_below(integral* keys, isize vectors, int64_t limit) noexcept nogil:
    cdef integral candidate = fill(keys, limit), counts, is_below
    cdef isize total = 0, segment, i
    for segment in range(ceil_div(vectors, VECTORS_PER_COUNT)):
        counts = fill(keys, 0)
        for i in range(segment * VECTORS_PER_COUNT,
                       min((segment + 1) * VECTORS_PER_COUNT, vectors)):
            is_below = less(keys[i], candidate)
            counts -= is_below
        for i in range(VECTOR // lane_size(keys)):
            total += get_index_lane(counts, i)
    return total


cdef int64_t find_mode_by_sorting(Keys* k, uint64_t* entries) noexcept nogil:
    cdef isize count, max_run = 0, run = 0, i
    cdef int64_t best = k.empty, last = 0, key
    if poll_interrupt(k.poller, k.taps * 4 * VECTOR):
        return best
    count = sort_elements(k, k.taps, entries)
    for i in range(count):
        key = get_entry_key(k, entries[i])
        run, last = run + 1 if key == last else 1, key
        if run > max_run:
            best, max_run = key, run
    return best
