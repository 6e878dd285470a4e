# The packed input tile: the inputs that one tile of a direct convolution's outputs reads, loaded
# into scratch with their padding or read in place, and the microkernel setup for them.

cdef struct InputTile:
    AxisMap maps[3]
    isize advance[3]  # input positions between adjacent outputs
    isize reach[3]  # input positions spanned by one output's window
    isize strides[VIEW_RANK]
    isize steps[5]  # bytes from one output to the next; 0 for the channel axis
    bint in_place  # The input is read in place, with these strides,
    bint prefetches  # and is too large to be in cache.
    isize before[3]
    isize spacing
    ScratchRegion buffer

cdef struct StencilTaps:
    # Offsets and counts of a stencil's runs and lines in the plan's tables.
    isize runs
    isize run_count
    isize lines
    isize line_count


def pack_tap_run(TapRun run):
    return pack_words(&run, sizeof(run))


def pack_tap_line(TapLine line):
    return pack_words(&line, sizeof(line))


cdef char* load_input(InputTile* layout, Inputs* src, Tile* tile, Span channels, char* scratch,
                      int type) noexcept nogil:
    """Return the address of the tile's first input."""
    cdef Region region = get_tile_region(tile, layout.maps)
    cdef View* full_view = &src.plain.view
    cdef isize i
    region.start[C], region.size[C] = channels.first, channels.count
    for i in range(3):
        region.start[5 + i] *= layout.advance[i]
        region.size[5 + i] = (region.size[5 + i] - 1) * layout.advance[i] + layout.reach[i]
    if layout.in_place:
        return (full_view.data + compute_offset(region.start, full_view.strides, 2)
                + compute_offset(region.start + 5, full_view.strides + Z, 3))
    load_inputs(src, layout.maps, &region, scratch + layout.buffer.offset, layout.strides, type)
    return scratch + layout.buffer.offset


cdef inline isize list_positions(isize* table, isize* sizes, isize* strides) noexcept nogil:
    """The offsets of the (n, z, y, x) of a box that is given as (n, c, z, y, x)."""
    cdef isize box[5]
    box[:] = [sizes[N], 1, sizes[Z], sizes[Y], sizes[X]]
    return list_offsets(table, box, strides, 5)


cdef inline isize count_flat_vectors(InputTile* layout, isize* sizes,
                                     isize itemsize) noexcept nogil:
    """The vectors from a planar tile's first output to its last."""
    cdef isize last = 0, i
    for i in range(5):
        last += (sizes[i] - 1) * layout.steps[i]
    return ceil_div(last + itemsize, VECTOR)


cdef Stencil make_stencil(InputTile* layout, char* src_data, View* outputs,
                          isize sliding) noexcept nogil:
    """A stencil over a loaded tile that slides along Y or X, and whose lanes share weights."""
    cdef Stencil s
    cdef isize axis, i
    memset(&s, 0, sizeof(s))
    s.src, s.src_strides[0], s.outputs = src_data, layout.strides[N], outputs.data
    s.sizes[0], s.output_strides[0] = outputs.shape[N], outputs.strides[N]
    s.spacing, s.lanes_share_weights = layout.spacing, True
    for i in range(3):
        axis = 3 - i if i and sliding == Y else i
        s.sizes[1 + i], s.output_strides[1 + i] = outputs.shape[Z + axis], outputs.strides[Z + axis]
        s.advance[i], s.reach[i] = layout.advance[axis], layout.reach[axis]
        s.src_strides[1 + i] = layout.strides[5 + axis]
        s.limits[i] = (s.sizes[1 + i] - 1) * s.advance[i] + s.reach[i]
    s.channel_strides[0] = layout.strides[C]
    return s


cdef inline void set_taps(Stencil* s, StencilTaps* taps, isize* tables, isize channels,
                          isize weight_stride, char* lines) noexcept nogil:
    s.runs, s.run_count = <TapRun*>(tables + taps.runs), taps.run_count
    s.tap_lines, s.tap_line_count = <TapLine*>(tables + taps.lines), taps.line_count
    s.line_count, s.lines = taps.line_count * channels, <Line*>lines
    s.channel_strides[1] = weight_stride
