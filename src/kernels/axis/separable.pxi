# The three passes of a separable window over a (z, y, x) box, one plane of outputs at a time.
#
# The z and y passes combine whole rows, so they vectorize in any layout. They run on the larger
# side, which minimizes the rows for the slower pass along x.

cdef struct SeparablePlan:
    Reducer reducer
    AxisPlan axes[3]
    SourcePlan src
    bint separate_z  # Otherwise the y pass reduces the taps along z as well.
    bint holds_planes  # The z pass computes all of the tile's planes at once.
    bint only_x  # There is no z or y pass, and no copy replaces them.
    Streaming streaming  # of the first pass, and for the transpose of the last
    ScratchRegion planes  # output of the z pass
    ScratchRegion rows  # output of the y pass

cdef struct Separable:
    SeparablePlan* plan
    char* scratch
    AxisPass axes[3]
    Source src
    InputBlock block  # input of the z and y passes, unless `loads`
    bint loads
    isize width  # of `block`, in pixels


cdef void start_passes(Separable* s, SeparablePlan* plan, Tile* tile, char* weights, char* scratch,
                       InterruptPoller* poller) noexcept nogil:
    cdef isize i
    s.plan, s.scratch, s.src.plan = plan, scratch, &plan.src
    for i in range(3):
        s.axes[i] = start_pass(&plan.axes[i], &plan.reducer, weights,
                               Span(tile.start[Z + i], tile.size[Z + i]), scratch, poller)


cdef void start_image(Separable* s) noexcept nogil:
    """Set up the input for the image that `s.src` currently views."""
    s.loads, s.width = s.plan.src.access == IN_CHUNKS, s.axes[2].reach.count
    if s.plan.src.access == IN_PLACE:
        s.block = get_in_place_block(&s.src, s.axes)
    elif s.plan.src.access == LOADED_WHOLE:
        s.block = load_chunk(&s.src, s.axes, Span(0, s.axes[0].reach.count),
                             Span(0, s.axes[1].reach.count), Span(0, s.width))


cdef void reduce_plane(Separable* s, char* dst, isize dst_pitch, isize z) noexcept nogil:
    """All three passes for the tile's plane z."""
    cdef AxisPass* x = &s.axes[2]
    cdef isize rows = s.axes[1].outputs.count
    cdef Reduction x_reduction = make_reduction(x, s.scratch + s.plan.rows.offset, x.plan.row_pitch,
                                                rows, 0)
    cdef InputBlock block
    x_reduction.dst, x_reduction.dst_pitch = dst, dst_pitch
    if s.plan.only_x:
        block = get_input_block(s, Span(z, 1), Span(0, rows), Span(0, s.width))
        x_reduction.src = block.data
        x_reduction.src_pitch, x_reduction.origin = block.row, block.origin
        x_reduction.streaming = s.plan.streaming
    elif x.plan.method == UNCHANGED:
        reduce_zy(s, dst, dst_pitch, z)
    else:
        reduce_zy(s, x_reduction.src + pad_rows(x, x_reduction.src, rows), x.plan.row_pitch, z)
    reduce_x(x, &x_reduction)


cdef inline InputBlock get_input_block(Separable* s, Span z, Span y, Span x) noexcept nogil:
    if s.loads:
        return load_chunk(&s.src, s.axes, z, y, x)
    cdef InputBlock block = s.block
    block.data += z.first * block.plane + y.first * block.row + x.first * s.plan.reducer.pixel_bytes
    return block


cdef void reduce_zy(Separable* s, char* dst, isize dst_pitch, isize z) noexcept nogil:
    """The z and y passes for the tile's plane z."""
    cdef AxisPass* y = &s.axes[1]
    cdef isize pixel_bytes = s.plan.reducer.pixel_bytes, length = s.width * pixel_bytes
    cdef isize plane = y.reach.count * length
    cdef isize chunk = s.plan.src.chunk_columns if s.loads else max(s.width, 1), i
    cdef Span z_span = s.axes[0].spans[z], outputs = Span(0, y.outputs.count), x
    cdef Reduction r
    cdef InputBlock block
    if s.plan.separate_z:
        r = make_reduction(y, s.scratch + s.plan.planes.offset, length, 1, length)
        if not s.plan.holds_planes:
            reduce_z(s, Span(z, 1))
        elif z == 0:
            reduce_z(s, Span(0, s.axes[0].outputs.count))
        r.dst, r.src = dst, r.src + s.plan.holds_planes * z * plane
        r.streaming.dst_prefetch_offset = s.plan.streaming.dst_prefetch_offset
        sweep_spans(y, &r, dst_pitch, length, outputs)
        return
    for i in range(ceil_div(s.width, chunk)):
        x = get_segment(s.width, i, chunk)
        block = get_input_block(s, z_span, Span(0, y.reach.count), x)
        r = make_reduction(y, block.data, block.row, 1, x.count * pixel_bytes)
        r.dst, r.origin, r.streaming = dst + x.first * pixel_bytes, block.origin, s.plan.streaming
        r.outer_taps, r.outer_tap_step = z_span.count, s.axes[0].plan.windows.step * block.plane
        sweep_spans(y, &r, dst_pitch, block.row, outputs)


cdef void reduce_z(Separable* s, Span outputs) noexcept nogil:
    """The z pass."""
    cdef isize pixel_bytes = s.plan.reducer.pixel_bytes, height = s.axes[1].reach.count
    cdef isize length = s.width * pixel_bytes
    cdef isize rows = s.plan.src.chunk_rows if s.loads else max(height, 1), i, j
    cdef isize chunk = s.plan.src.chunk_columns if s.loads else max(s.width, 1)
    cdef Span y, x
    cdef Reduction r
    cdef InputBlock block
    for i in range(ceil_div(height, rows)):
        for j in range(ceil_div(s.width, chunk)):
            y, x = get_segment(height, i, rows), get_segment(s.width, j, chunk)
            block = get_input_block(s, Span(0, s.axes[0].reach.count), y, x)
            r = make_reduction(&s.axes[0], block.data, block.row, y.count, x.count * pixel_bytes)
            r.dst = s.scratch + s.plan.planes.offset + y.first * length + x.first * pixel_bytes
            r.dst_pitch, r.origin, r.streaming = length, block.origin, s.plan.streaming
            r.streaming.dst_prefetch_offset = 0
            sweep_spans(&s.axes[0], &r, height * length, block.plane, outputs)


cdef void reduce_x(AxisPass* x, Reduction* r) noexcept nogil:
    """The pass along x."""
    if x.plan.method == SHIFTS and r.rows:
        reduce_shifts(x, r)
    elif x.plan.method == SPLATS:
        scatter_splats(x, r)
    elif x.plan.method == SPANS or x.plan.method == VAN_HERK:
        sweep_pixels(x, r)
