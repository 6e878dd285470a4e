# Converts an argmax offset from the passes, in elements of a dense image, to a spatial index.

cdef struct IndexPlan:
    isize itemsize  # of the result
    isize row  # the elements between rows that are separate signals, or 0
    # (offset - channel) divides exactly by the channel count, using a shift and a modular inverse.
    int shift
    uint64_t inverse


cdef void write_indices(IndexPlan* plan, Reducer* reducer, char* dst, char* offsets, Step rows,
                        isize y, isize length) noexcept nogil:
    """Convert rows of argmax offsets, starting at row `y`."""
    cdef isize row
    if (not plan.row and rows.src == length
            and rows.dst * reducer.itemsize == length * plan.itemsize):
        rows.size, length = 1, length * rows.size
    for row in range(rows.size):
        if reducer.itemsize == 4:
            write_index_row(plan, dst, <vu32*>offsets, length, reducer.pixel_bytes,
                            (y + row) * plan.row)
        else:
            write_index_row(plan, dst, <vu64*>offsets, length, reducer.pixel_bytes,
                            (y + row) * plan.row)
        dst, offsets = dst + rows.dst, offsets + rows.src


cdef inline void write_index_row(IndexPlan* plan, char* dst, integral* offsets, isize size,
                                 isize pixel_bytes, isize base) noexcept nogil:
    cdef isize itemsize = lane_size(offsets), run = pixel_bytes if pixel_bytes > itemsize else size
    cdef isize processed = 0, j, part
    cdef isize dst_itemsize = plan.itemsize
    cdef int shift = plan.shift
    cdef integral sentinel = fill(offsets, get_index_sentinel(itemsize))
    cdef integral excess = fill(offsets, base), index
    cdef integral factor = fill(offsets, plan.inverse)
    while processed < size:
        for j in range(ceil_div(run, VECTOR)):
            part = min(run - j * VECTOR, VECTOR)
            if pixel_bytes > itemsize:
                excess = index_add(iota(offsets), base + j * VECTOR // itemsize)
            index = load(add_offset(offsets, processed) + j, part)
            index = bit_or(((index - excess) >> shift) * factor, equal(index, sentinel))
            store_indices(dst, dst_itemsize, index, part // itemsize)
            dst += part // itemsize * dst_itemsize
        processed += run


cdef inline void store_indices(char* dst, isize itemsize, integral indices,
                               isize count) noexcept nogil:
    cdef vi64 wide[2]
    cdef int32_t* words = <int32_t*>&indices
    cdef isize i
    if itemsize == lane_size(&indices):
        store(<integral*>dst, indices, count * itemsize)
    elif itemsize == 8:
        convert_lanes(<int64_t*>wide, words)
        store(<vi64*>dst, wide[0], count * itemsize)
        store(<vi64*>dst + 1, wide[1], max(count * itemsize - VECTOR, 0))
    else:
        for i in range(count):
            set_index(dst + i * itemsize, get_index_lane(indices, i), itemsize)
