# Large windows that overlap: sliding histograms, after Perreault and Hebert.
#
# A footprint is a section that is repeated along a run of columns; a footprint that is not a box
# has a run of one. Each column keeps the histogram of its section, and advances one row by counting
# the elements that enter and leave. A window advances by adding one column and subtracting another.
#
# A histogram has 256 levels, in groups of a vector's lanes. Its counts are cumulative within each
# group and, in further vectors, over the groups, so two comparisons find a rank's level. An 8-bit
# key is its own level. Wider keys are sorted and split into 256 equal buckets, and the result is
# found by scanning its bucket, skipping the elements outside the window.

cpdef enum:
    LEVELS = 256
    MISSING_LEVEL = 256  # in a separate group
    NAN_LEVEL = 257
    SMALL_BUCKET = 24  # A full scan of it costs less than a mispredicted early exit.

cdef struct HistogramPlan:
    # Offsets and steps are in elements, except those of the results.
    isize element_count
    isize count_bytes
    Span section
    Span entering  # relative to the new row; `leaving` has the same count
    Span leaving
    isize rows
    isize row_step
    isize result_row_step
    isize columns
    isize column_step
    isize result_column_step
    isize run
    isize stride  # in columns
    ScratchRegion levels
    ScratchRegion entries
    # for each offset from an output, from -element_count on, whether it is a tap
    ScratchRegion inside
    ScratchRegion ramps
    ScratchRegion counts  # of the window, and then of each column

cdef struct Buckets:
    uint64_t* entries
    isize count
    isize size


cdef inline isize count_histogram_vectors(isize lanes) noexcept nogil:
    return LEVELS // lanes + 1 + ceil_div(LEVELS // lanes, lanes)


def get_histogram_bytes(count_bytes):
    return count_histogram_vectors(VECTOR // count_bytes) * VECTOR


cdef Buckets assign_levels(HistogramPlan* plan, Keys k) noexcept nogil:
    cdef uint16_t* levels = <uint16_t*>(k.scratch + plan.levels.offset)
    cdef char* inside = k.scratch + plan.inside.offset
    cdef Buckets b = Buckets(<uint64_t*>(k.scratch + plan.entries.offset), 0, 0)
    cdef isize element_count = plan.element_count, i, level
    if k.itemsize == 1:
        for i in range(element_count):
            levels[i] = MISSING_LEVEL if is_missing(&k, k.data + i) else <uint8_t>k.data[i] ^ 128
        return b
    for i in range(element_count if k.flags_offset or k.has_nan else 0):
        levels[i] = MISSING_LEVEL if is_missing(&k, k.data + i * k.itemsize) else NAN_LEVEL
    b.count = sort_elements(&k, element_count, b.entries)
    b.size = ceil_div(b.count, LEVELS)
    for level in range(LEVELS):
        for i in range(level * b.size, min((level + 1) * b.size, b.count)):
            levels[<uint32_t>b.entries[i]] = level
    memset(inside, 0, 2 * element_count)
    for level in range(plan.section.count):
        for i in range(plan.run):
            inside[element_count + k.tables[plan.section.first + level] + i * plan.column_step] = 1
    return b


cdef inline void rank_by_histograms(integral* counts, HistogramPlan plan, Buckets buckets, Keys k,
                                    isize origin) noexcept nogil:
    """Compute one plane of outputs, whose first is at element `origin` of the tile."""
    cdef isize lanes = VECTOR // lane_size(counts), size = count_histogram_vectors(lanes), row, i, v
    cdef integral* ramps = <integral*>(k.scratch + plan.ramps.offset)
    cdef integral* columns = counts + size
    cdef integral* window
    cdef uint16_t* levels
    cdef char* results
    cdef isize position, column, _step
    for i in range(lanes + 1):
        for v in range(lanes):
            store_scalar(add_offset(ramps + i, v * lane_size(counts)), v >= i)
    memset(columns, 0, plan.columns * size * VECTOR)
    for row in range(plan.rows):
        position, results = origin + row * plan.row_step, k.results + row * plan.result_row_step
        levels = <uint16_t*>(k.scratch + plan.levels.offset) + position
        for i in range(plan.entering.count if row else plan.section.count):
            if poll_interrupt(k.poller, plan.columns * 4 * VECTOR):
                return
            if row:
                update_columns(columns, ramps, &plan, levels + k.tables[plan.entering.first + i],
                               levels + k.tables[plan.leaving.first + i], True)
            else:
                update_columns(columns, ramps, &plan, levels + k.tables[plan.section.first + i],
                               NULL, False)
        if plan.run > 1:
            memcpy(counts, columns, size * VECTOR)
        for i in range(1, plan.run):
            for v in range(size):
                counts[v] += columns[i * size + v]
        column = 0
        while True:
            window = counts if plan.run > 1 else columns + column * size
            put_key(results, find_rank(window, &plan, &buckets, &k,
                                       position + column * plan.column_step), k.itemsize)
            if column + plan.stride + plan.run > plan.columns:
                break
            results += plan.result_column_step
            for _step in range(plan.stride):
                window = columns + column * size
                for v in range(size if plan.run > 1 else 0):
                    counts[v] += window[plan.run * size + v] - window[v]
                column += 1


cdef inline void update_columns(integral* columns, integral* ramps, HistogramPlan* plan,
                                uint16_t* entering, uint16_t* leaving, bint leave) noexcept nogil:
    """Add one element to each column and, if `leave`, remove one."""
    cdef size_t lanes = VECTOR // lane_size(columns), groups = LEVELS // lanes, new, old = 0
    cdef isize i, v, coarse = ceil_div(groups, lanes)
    cdef integral change
    for i in range(plan.columns):
        new = entering[i * plan.column_step]
        columns[new // lanes] += ramps[new % lanes]
        if leave:
            old = leaving[i * plan.column_step]
            columns[old // lanes] -= ramps[old % lanes]
        for v in range(coarse):
            change = ramps[get_ramp_index(new // lanes, v, lanes, coarse)]
            if leave:
                change -= ramps[get_ramp_index(old // lanes, v, lanes, coarse)]
            columns[groups + 1 + v] += change
        columns += count_histogram_vectors(lanes)


cdef inline isize get_ramp_index(isize group, isize v, isize lanes, isize coarse) noexcept nogil:
    return group if coarse == 1 else min(max(group - v * lanes, 0), lanes)


cdef inline int64_t find_rank(integral* window, HistogramPlan* plan, Buckets* buckets, Keys* k,
                              isize position) noexcept nogil:
    cdef isize width = lane_size(window), lanes = VECTOR // width, groups = LEVELS // lanes
    cdef integral* coarse = window + groups + 1
    cdef isize missing = load_scalar(window + groups), group = 0, rank, lane, v, below, through
    cdef integral target_rank
    if k.has_nan and count_before(window + groups, 2) != missing:
        return get_max_key(k.itemsize)
    if missing == k.taps:
        return k.empty
    rank = get_target_rank(k, k.taps - missing)
    target_rank = fill(window, rank)
    for v in range(ceil_div(groups, lanes)):
        group += find_first_set_byte(less(target_rank, coarse[v])) // width
    rank -= count_before(coarse, group)
    target_rank = fill(window, rank)
    lane = find_first_set_byte(less(target_rank, window[group])) // width
    if k.itemsize == 1:
        return group * lanes + lane - 128
    below = count_before(window + group, lane)
    through = load_scalar(add_offset(window + group, lane * width))
    return scan_bucket(buckets, group * lanes + lane, rank - below, through - below, k,
                       k.scratch + plan.inside.offset + plan.element_count - position)


cdef inline isize count_before(integral* counts, isize i) noexcept nogil:
    """Without a branch, which would be unpredictable."""
    cdef isize count = load_scalar(add_offset(counts, max(i - 1, 0) * lane_size(counts)))
    return count & -<isize>(i > 0)


cdef inline int64_t scan_bucket(Buckets* buckets, isize level, isize rank, isize count, Keys* k,
                                char* inside) noexcept nogil:
    """The key of rank `rank` among the window's `count` elements in bucket `level`."""
    cdef uint64_t* entry = buckets.entries + level * buckets.size
    cdef uint64_t* last = buckets.entries + min((level + 1) * buckets.size, buckets.count) - 1
    cdef isize step = 1, passed = 0, i
    if buckets.size <= SMALL_BUCKET:
        for i in range(last - entry):
            rank -= inside[<uint32_t>entry[i]]
            passed += rank >= 0
        return get_entry_key(k, entry[passed])
    if get_entry_key(k, entry[0]) == get_entry_key(k, last[0]):
        return get_entry_key(k, entry[0])
    if 2 * rank >= count:
        entry, step, rank = last, -1, count - 1 - rank
    rank -= inside[<uint32_t>entry[0]]
    while rank >= 0:
        entry += step
        rank -= inside[<uint32_t>entry[0]]
    return get_entry_key(k, entry[0])
