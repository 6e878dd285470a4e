# The stages of Winograd convolution in any rank. An axis with a window of 1 has one point.
#
# A task runs every stage on a block of tiles in its own scratch, channels-last regardless of the
# arrays' layout. The axes nest depth-first, so only the z transform of the whole block is ever
# stored: one z point is expanded along y, one y point along x, and that row of points is
# multiplied and transformed back while it is in the L1 cache. Each stage's result overwrites its
# input stage. Adjacent tiles share their z and y transforms.
#
# A block consists of depth slices (one sample and one z tile each) of y by x tiles. A dilated
# convolution is an undilated one on each phase of its dilation. A strided one has stride 1 over the
# phases of its stride: they count as more input channels or, when transposed, as more groups. Only
# a split tile keeps its stride.

cpdef enum Matrix:
    INPUT_MATRIX, TAP_MATRIX, OUTPUT_MATRIX, ERROR_MATRIX

cdef enum:
    MATRICES = ERROR_MATRIX + 1

cdef struct WinogradAxis:
    isize window
    isize tile
    isize points
    isize advance  # input positions between adjacent outputs: 2 in a split tile
    isize dilation
    isize stride  # whose phases count as channels
    isize out_step  # the dilation, or a transposed stride
    isize out_before  # positions of the first step that precede the output
    isize count  # of outputs

cdef struct Staging:
    # The scratch layout of one operand.
    AxisMap maps[3]
    isize phases  # of a stride, concatenated within a pixel
    isize channels  # of a group, in one phase
    isize pixel_bytes  # a multiple of the vector size
    ScratchRegion planes  # (z point, depth slice, row, pixel)
    isize plane
    isize slice_pitch
    isize row
    ScratchRegion strips  # (y point, tile row, pixel)
    isize strip
    ScratchRegion points  # (x point, tile, pixel)
    isize point

cdef struct WeightStaging:
    # The scratch layout of weights. A matrix has one row of output channels per input channel.
    isize row
    isize matrix
    ScratchRegion planes  # (z point, y tap, x tap)
    ScratchRegion strips  # (y point, x tap)
    ScratchRegion points  # (x point)

cdef struct Blocking:
    WinogradAxis axes[3]
    Grid blocks  # (phases, depth slices, y tiles, x tiles)
    isize z_tiles
    isize out_phases
    int type
    isize itemsize
    Staging input
    Staging output
    WeightStaging weights
    ScratchRegion lists[4]  # the GEMM's tables

cdef struct TileBlock:
    Blocking* blocking
    char* matrices
    char* scratch
    isize phase[3]
    isize out_offset[3]
    isize first_slice
    isize slice_count
    isize start[2]  # y and x, in tiles
    isize size[2]

cdef struct PhaseSegment:
    # Staged channels that belong to one phase of the stride.
    Span channels
    isize phase[3]


cdef inline void split_phase(isize* phase, Blocking* blocking, isize index) noexcept nogil:
    cdef isize i
    for i in reversed(range(3)):
        phase[i] = index % blocking.axes[i].stride
        index //= blocking.axes[i].stride


cdef PhaseSegment get_first_segment(Blocking* blocking, Staging* s, isize first,
                                    isize count) noexcept nogil:
    cdef PhaseSegment segment
    segment.channels = Span(first, count)
    segment.phase[:] = [0, 0, 0]
    if s.phases > 1:
        split_phase(segment.phase, blocking, first // s.channels)
        segment.channels = Span(first // (s.phases * s.channels) * s.channels + first % s.channels,
                                min(count, s.channels - first % s.channels))
    return segment


cdef inline isize select_phase_taps(isize* sizes, isize* strides, Blocking* blocking,
                                    isize* phase) noexcept nogil:
    """Restrict a weight's (z, y, x) to the taps of `phase`, and return the first tap's offset."""
    cdef isize offset = compute_offset(phase, strides, 3), i
    for i in range(3):
        sizes[i] = ceil_div(sizes[i] - phase[i], blocking.axes[i].stride)
        strides[i] *= blocking.axes[i].stride
    return offset


cdef inline char* get_matrix(TileBlock* b, isize axis, int matrix) noexcept nogil:
    return b.matrices + (axis * MATRICES + matrix) * MAX_POINTS * MAX_POINTS * b.blocking.itemsize


cdef inline TileBlock make_tile_block(Blocking* blocking, char* matrices,
                                      char* scratch) noexcept nogil:
    cdef TileBlock b
    memset(&b, 0, sizeof(b))
    b.blocking, b.matrices, b.scratch = blocking, matrices, scratch
    return b


cdef void select_block(TileBlock* b, isize index, isize out_phase) noexcept nogil:
    cdef Tile tile = get_tile(&b.blocking.blocks, index)
    cdef isize phase = tile.start[0], i
    split_phase(b.out_offset, b.blocking, out_phase)
    for i in range(3):
        b.phase[i] = phase % b.blocking.axes[i].dilation
        b.out_offset[i] += b.phase[i] - b.blocking.axes[i].out_before
        phase //= b.blocking.axes[i].dilation
    b.first_slice, b.slice_count = tile.start[1], tile.size[1]
    for i in range(2):
        b.start[i], b.size[i] = tile.start[2 + i], tile.size[2 + i]


cdef inline isize get_tile_step(WinogradAxis* a, bint of_input) noexcept nogil:
    """The positions between the starts of adjacent tiles."""
    return a.tile * a.advance if of_input else a.tile


cdef inline isize count_tile_positions(WinogradAxis* a, isize tiles, bint of_input) noexcept nogil:
    return (tiles - 1) * get_tile_step(a, of_input) + (a.points if of_input else a.tile)


cdef Region get_depth_slice_region(TileBlock* b, isize depth_slice, Span channels,
                                   bint with_halo) noexcept nogil:
    """The region of one depth slice of the block, in the coordinates of its phase."""
    cdef Region region
    cdef WinogradAxis* a
    cdef isize i, span
    depth_slice += b.first_slice
    region.start[N], region.size[N] = depth_slice // b.blocking.z_tiles, 1
    region.start[C], region.size[C] = channels.first, channels.count
    for i in range(3):
        a = &b.blocking.axes[i]
        region.start[Z + i], region.size[Z + i] = b.phase[i], 1
        span = get_tile_step(a, with_halo)
        region.start[5 + i] = span * (b.start[i - 1] if i else depth_slice % b.blocking.z_tiles)
        region.size[5 + i] = count_tile_positions(a, b.size[i - 1] if i else 1, with_halo)
    return region


cdef inline char* get_depth_slice(TileBlock* b, Staging* s, isize depth_slice) noexcept nogil:
    return b.scratch + s.planes.offset + depth_slice * s.slice_pitch


cdef void load_region(TileBlock* b, Staging* s, Inputs* src, Region* region, char* dst,
                      isize* pitches) noexcept nogil:
    """Load `region` channels-last, with its planes, rows and pixels `pitches` apart."""
    cdef isize itemsize = b.blocking.itemsize, processed = 0, i
    cdef isize strides[VIEW_RANK]
    strides[:] = [0, itemsize, 0, 0, 0, pitches[0], pitches[1], pitches[2]]
    cdef Region part = region[0]
    cdef PhaseSegment segment
    while processed < region.size[C]:
        segment = get_first_segment(b.blocking, s, region.start[C] + processed,
                                    region.size[C] - processed)
        part.start[C], part.size[C] = segment.channels.first, segment.channels.count
        for i in range(3):
            part.start[Z + i] = region.start[Z + i] + segment.phase[i]
        load_inputs(src, s.maps, &part, dst + processed * itemsize, strides, b.blocking.type)
        processed += segment.channels.count


cdef Region load_depth_slice(TileBlock* b, Staging* s, Inputs* src, isize depth_slice,
                             Span channels, bint with_halo) noexcept nogil:
    cdef Region region = get_depth_slice_region(b, depth_slice, channels, with_halo)
    cdef isize pitches[3]
    pitches[:] = [s.plane, s.row, s.pixel_bytes]
    load_region(b, s, src, &region, get_depth_slice(b, s, depth_slice), pitches)
    return region


cdef inline isize count_row_positions(TileBlock* b, int kind) noexcept nogil:
    return count_tile_positions(&b.blocking.axes[2], b.size[1], kind == FROM_INPUT)


cdef inline void transform_axis(TileBlock* b, isize axis, int kind, int matrix, Lines values,
                                Lines points, isize outer, isize inner,
                                isize length) noexcept nogil:
    cdef WinogradAxis* a = &b.blocking.axes[axis]
    if kind == FROM_INPUT:
        matrix = INPUT_MATRIX
    elif kind == TO_VALUES:
        values, points = points, values
    run_transform(Transform(kind, a.points, a.window if matrix == TAP_MATRIX else a.tile,
                            get_matrix(b, axis, matrix)), points, values, outer, inner, length,
                  b.blocking.itemsize)


cdef void transform_z(TileBlock* b, Staging* s, int kind, char* start, isize rows) noexcept nogil:
    cdef Lines lines = Lines(start, s.plane, s.row, 0)
    transform_axis(b, 0, kind, OUTPUT_MATRIX, lines, lines, rows, 1,
                   count_row_positions(b, kind) * s.pixel_bytes)


cdef void transform_y(TileBlock* b, Staging* s, int kind, isize z_point) noexcept nogil:
    cdef Lines pixels = Lines(b.scratch + s.planes.offset + z_point * s.plane, s.row, s.slice_pitch,
                              get_tile_step(&b.blocking.axes[1], kind == FROM_INPUT) * s.row)
    cdef Lines points = Lines(b.scratch + s.strips.offset, s.strip, b.size[0] * s.row, s.row)
    transform_axis(b, 1, kind, OUTPUT_MATRIX, pixels, points, b.slice_count, b.size[0],
                   count_row_positions(b, kind) * s.pixel_bytes)


cdef void transform_x(TileBlock* b, Staging* s, int kind, isize y_point) noexcept nogil:
    cdef Lines pixels = Lines(b.scratch + s.strips.offset + y_point * s.strip, s.pixel_bytes, s.row,
                              get_tile_step(&b.blocking.axes[2],
                                            kind == FROM_INPUT) * s.pixel_bytes)
    cdef Lines points = Lines(b.scratch + s.points.offset, s.point, b.size[1] * s.pixel_bytes,
                              s.pixel_bytes)
    transform_axis(b, 2, kind, OUTPUT_MATRIX, pixels, points, b.slice_count * b.size[0], b.size[1],
                   s.pixel_bytes)


cdef void transform_weights_z(TileBlock* b, int kind, Lines taps, isize channels,
                              isize length) noexcept nogil:
    """The strides of `taps` are those of the z tap, the tap within a plane, and the channel."""
    cdef WeightStaging* w = &b.blocking.weights
    cdef isize plane = b.blocking.axes[1].window * b.blocking.axes[2].window
    transform_axis(b, 0, kind, TAP_MATRIX, taps,
                   Lines(b.scratch + w.planes.offset, plane * w.matrix, w.matrix, w.row), plane,
                   channels, length)


cdef void transform_weights_y(TileBlock* b, int kind, isize z_point, isize channels) noexcept nogil:
    cdef WeightStaging* w = &b.blocking.weights
    cdef isize taps = b.blocking.axes[2].window, strip = taps * w.matrix
    cdef char* plane = b.scratch + w.planes.offset + z_point * b.blocking.axes[1].window * strip
    transform_axis(b, 1, kind, TAP_MATRIX, Lines(plane, strip, w.matrix, 0),
                   Lines(b.scratch + w.strips.offset, strip, w.matrix, 0), taps, 1,
                   channels * w.row)


cdef void transform_weights_x(TileBlock* b, int kind, isize y_point, isize channels, char* points,
                              isize pitch) noexcept nogil:
    cdef WeightStaging* w = &b.blocking.weights
    cdef char* strip = b.scratch + w.strips.offset + y_point * b.blocking.axes[2].window * w.matrix
    transform_axis(b, 2, kind, TAP_MATRIX, Lines(strip, w.matrix, 0, 0), Lines(points, pitch, 0, 0),
                   1, 1, channels * w.row)


cdef inline isize* make_offset_table(TileBlock* b, isize table_index, isize count,
                                     isize stride) noexcept nogil:
    cdef isize* table = <isize*>(b.scratch + b.blocking.lists[table_index].offset)
    list_offsets(table, &count, &stride, 1)
    return table
