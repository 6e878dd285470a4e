# The input of a tile's first pass. It is read in place if its type and layout allow. Otherwise the
# tile load copies it, whole or in chunks, and also generates the borders.

cpdef enum Access:
    IN_PLACE, LOADED_WHOLE, IN_CHUNKS

cdef struct SourcePlan:
    int access
    AxisMap borders[3]  # whose windows are the positions of the padded axes
    uint64_t fill  # bit pattern of the constant for border="zeros"
    isize chunk_rows  # maximum per load
    isize chunk_columns
    ScratchRegion loaded

cdef struct InputBlock:
    char* data
    isize plane  # pitch
    isize row  # pitch
    char* origin  # as in a `Reduction`

cdef struct Source:
    SourcePlan* plan
    Input input  # one image, with the channels of one pixel


cdef inline InputBlock get_in_place_block(Source* src, AxisPass* axes) noexcept nogil:
    """The block starts at the first position that the passes read."""
    cdef View* v = &src.input.view
    cdef isize start = (axes[0].reach.first * v.strides[Z] + axes[1].reach.first * v.strides[Y]
                        + axes[2].reach.first * v.strides[X])
    return InputBlock(v.data + start, v.strides[Z], v.strides[Y], v.data)


cdef InputBlock load_chunk(Source* src, AxisPass* axes, Span z, Span y, Span x) noexcept nogil:
    """`z`, `y` and `x` are relative to the first position that the passes read."""
    cdef Reducer* reducer = axes.reducer
    cdef isize row = x.count * reducer.pixel_bytes
    cdef isize height = axes[1].plan.windows.size, width = axes[2].plan.windows.size
    cdef InputBlock block = InputBlock(axes.scratch + src.plan.loaded.offset, y.count * row, row,
                                       NULL)
    cdef Region region
    cdef isize strides[VIEW_RANK]
    region.start[:] = [0, 0, 0, 0, 0, axes[0].reach.first + z.first, axes[1].reach.first + y.first,
                       axes[2].reach.first + x.first]
    region.size[:] = [1, src.input.view.shape[C], 1, 1, 1, z.count, y.count, x.count]
    strides[:] = [0, reducer.itemsize, 0, 0, 0, block.plane, row, reducer.pixel_bytes]
    if poll_interrupt(axes.poller, z.count * block.plane):
        return block
    src.input.padding = src.plan.fill
    load_tile(&src.input, src.plan.borders, &region, block.data, strides, reducer.type)
    if not reducer.index_gap:
        return block
    if ((y.count == 1 or x.count == width)
            and (z.count == 1 or (x.count == width and y.count == height))):
        # The chunk is a contiguous range of a dense image, so indices follow from addresses.
        block.origin = (block.data - reducer.pixel_bytes
                        * ((region.start[5] * height + region.start[6]) * width + region.start[7]))
    elif reducer.itemsize == 4:
        write_element_indices(<vu32*>(block.data + reducer.index_gap), axes, &region.start[5],
                              &region.size[5])
    else:
        write_element_indices(<vu64*>(block.data + reducer.index_gap), axes, &region.start[5],
                              &region.size[5])
    return block


cdef inline void write_element_indices(integral* dst, AxisPass* axes, isize* start,
                                       isize* sizes) noexcept nogil:
    """Write each element's flat index in a dense image."""
    cdef isize itemsize = lane_size(dst), channels = axes.reducer.pixel_bytes // itemsize, z, y, i
    cdef isize first
    cdef isize height = axes[1].plan.windows.size, width = axes[2].plan.windows.size
    cdef isize rows = sizes[1], length = sizes[2] * axes.reducer.pixel_bytes
    cdef integral indices
    if sizes[2] == width:
        rows, length = 1, rows * length
    for z in range(start[0], start[0] + sizes[0]):
        for y in range(start[1], start[1] + rows):
            first = ((z * height + y) * width + start[2]) * channels
            indices = index_add(iota(dst), first)
            for i in range(ceil_div(length, VECTOR)):
                store(dst + i, indices, length - i * VECTOR)
                indices = indices + <integral>fill(dst, VECTOR // itemsize)
            dst = add_offset(dst, length)
