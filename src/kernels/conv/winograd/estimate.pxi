# Estimates the rounding error of each Winograd output, which scales with its tile's largest inputs.
#
# Each input position gets one magnitude: the sum of its channels' absolute values, each scaled by
# the magnitude of its weights. Two maps are derived from that single-channel map: the variance of
# each output's error, in squared roundoffs, and a lower bound on its conv(|x|, |w|). NaN, infinity
# and overflow propagate through both.

cdef enum:
    LINE_LEAD = 128  # bytes of zeros before a line, which cover the previous tile

cdef struct ErrorMaps:
    # Maps are (depth slice, z, y, x). An output's offset is that of its window's first position.
    isize row  # bytes, with a tile or more of zeros at the end
    isize plane
    isize slice_pitch
    isize tap_offsets  # offset in the plan's tables
    double min_square  # prevents the square of a tiny magnitude from underflowing
    ScratchRegion magnitudes
    ScratchRegion variances
    ScratchRegion bounds
    ScratchRegion z_variances
    ScratchRegion line

cdef struct MaxVariances:
    # The largest finite variance in each lane of a depth slice's rows, and its map offset.
    double variances[MAX_LANES]
    isize offsets[MAX_LANES]


cdef inline char* get_map(TileBlock* b, ErrorMaps* maps, ScratchRegion region,
                          isize depth_slice) noexcept nogil:
    return b.scratch + region.offset + depth_slice * maps.slice_pitch


cdef inline isize get_row_offset(TileBlock* b, ErrorMaps* maps, isize z, isize y) noexcept nogil:
    """The map offset of a row of outputs, within its depth slice."""
    return z * b.blocking.axes[0].advance * maps.plane + y * b.blocking.axes[1].advance * maps.row


cdef inline isize get_row_extent(TileBlock* b, isize outputs) noexcept nogil:
    return (outputs - 1) * b.blocking.axes[2].advance + 1


cdef inline isize unravel_offset(isize* position, TileBlock* b, ErrorMaps* maps,
                                 isize offset) noexcept nogil:
    """Set `position` to the (z, y, x) of `offset`, and return its depth slice."""
    position[0], position[1] = (offset % maps.slice_pitch // maps.plane,
                                offset % maps.plane // maps.row)
    position[2] = offset % maps.row // b.blocking.itemsize
    return offset // maps.slice_pitch


cdef char* get_output_address(TileBlock* b, ErrorMaps* maps, isize offset) noexcept nogil:
    cdef Staging* s = &b.blocking.output
    cdef isize position[3]
    cdef char* depth_slice = get_depth_slice(b, s, unravel_offset(position, b, maps, offset))
    cdef isize i
    for i in range(3):
        position[i] >>= b.blocking.axes[i].advance - 1
    return depth_slice + position[0] * s.plane + position[1] * s.row + position[2] * s.pixel_bytes


cdef inline void add_magnitudes(real* sums, real* pixels, isize step, real scale, isize count,
                                isize byte_count) noexcept nogil:
    cdef real magnitude
    cdef isize i
    for i in range(VECTOR // lane_size(sums)):
        if i < count:
            pin_pointer(pixels)
            magnitude = load(pixels, byte_count)
            sums[i] = sums[i] + <real>absolute(magnitude) * scale
            pixels = add_offset(pixels, step)


cdef inline void compute_row_magnitudes(real* scales, TileBlock* b, ErrorMaps* maps,
                                        isize depth_slice, isize row,
                                        isize channels) noexcept nogil:
    cdef Staging* s = &b.blocking.input
    cdef isize itemsize = lane_size(scales), lanes = VECTOR // itemsize
    cdef isize count = count_row_positions(b, FROM_INPUT)
    cdef isize pixel_bytes = s.pixel_bytes, z, x, i, v, byte_count
    cdef real sums[MAX_LANES]
    cdef real* pixels
    cdef real* dst
    for z in range(b.blocking.axes[0].points):
        dst = add_offset(<real*>get_map(b, maps, maps.magnitudes, depth_slice),
                         z * maps.plane + row * maps.row)
        for x in range(maps.row // VECTOR):
            pixels = <real*>(get_depth_slice(b, s, depth_slice) + z * s.plane + row * s.row
                             + x * lanes * pixel_bytes)
            if x * lanes >= count:
                dst[x] = fill(dst, 0)
                continue
            for i in range(lanes):
                sums[i] = fill(dst, 0)
            for v in range(ceil_div(channels * itemsize, VECTOR)):
                byte_count = channels * itemsize - v * VECTOR
                if byte_count >= VECTOR and (x + 1) * lanes <= count:
                    add_magnitudes(sums, pixels + v, pixel_bytes, scales[v], lanes, VECTOR)
                else:
                    add_magnitudes(sums, pixels + v, pixel_bytes, scales[v], count - x * lanes,
                                   byte_count)
            dst[x] = sum_each_row(sums)


cdef inline real compute_weighted_sum(real* src, isize step, real* weights,
                                      isize count) noexcept nogil:
    cdef real total = fill(src, 0)
    cdef isize i
    for i in range(count):
        total = (total + add_offset(src, i * step)[0]
                 * <real>splat(add_offset(weights, i * lane_size(src))))
    return total


cdef inline void propagate_error_z(real* magnitudes, TileBlock* b, ErrorMaps* maps) noexcept nogil:
    """Compute the contribution of the squared magnitudes to the error of each z output."""
    cdef WinogradAxis* axes = b.blocking.axes
    cdef isize rows = count_tile_positions(&axes[1], b.size[0], True), v, z
    cdef real squares[MAX_POINTS]
    cdef real magnitude, zero = fill(magnitudes, 0), minimum = fill(magnitudes, maps.min_square)
    cdef real* weights = <real*>get_matrix(b, 0, ERROR_MATRIX)
    for v in range(rows * maps.row // VECTOR):
        for z in range(axes[0].points):
            magnitude = add_offset(magnitudes, z * maps.plane)[v]
            squares[z] = magnitude * magnitude + <real>bit_and(minimum, not_equal(magnitude, zero))
        for z in range(axes[0].tile):
            (<real*>(b.scratch + maps.z_variances.offset
                     + z * maps.plane))[v] = compute_weighted_sum(squares, VECTOR,
                                                                  add_offset(weights, z * MAX_POINTS
                                                                             * lane_size(weights)),
                                                                  axes[0].points)


cdef void estimate_slice_error(real* x_weights, TileBlock* b, ErrorMaps* maps, Weights* w,
                               isize* tap_offsets, isize depth_slice, isize* sizes,
                               MaxVariances* max_variances) noexcept nogil:
    """Add one channel slice to the variances and bounds. `x_weights` is (offset along x, row)."""
    cdef WinogradAxis* axes = b.blocking.axes
    cdef isize itemsize = lane_size(x_weights), lanes = VECTOR // itemsize, z, y, v, i, offset
    cdef isize taps = w.src.plan.taps, span = get_tile_step(&axes[2], True)
    cdef isize row_extent = get_row_extent(b, sizes[2])
    cdef bint is_first = w.in_channels.first == 0
    cdef real* magnitudes = <real*>get_map(b, maps, maps.magnitudes, depth_slice)
    cdef real* variances = <real*>get_map(b, maps, maps.variances, depth_slice)
    cdef real* bounds = <real*>get_map(b, maps, maps.bounds, depth_slice)
    cdef real* line = <real*>(b.scratch + maps.line.offset + LINE_LEAD)
    cdef real* min_taps = <real*>w.min_taps
    cdef real* rows
    cdef real zero = fill(line, 0), infinity = fill(line, INFINITY)
    cdef real largest = zero, max_offsets = zero, variance, bound, is_larger
    cdef real has_output = bit_and(<real>iota(line), index_add(zero, axes[2].advance - 1))
    has_output = index_less(has_output, index_add(zero, 1))
    propagate_error_z(magnitudes, b, maps)
    memset(b.scratch + maps.line.offset, 0, LINE_LEAD)
    for z in range(sizes[0]):
        for y in range(sizes[1]):
            i = y % axes[1].tile
            rows = <real*>(b.scratch + maps.z_variances.offset + z * maps.plane
                           + get_row_offset(b, maps, 0, y - i))
            for v in range(maps.row // VECTOR):
                line[v] = compute_weighted_sum(rows + v, maps.row,
                                               <real*>(get_matrix(b, 1, ERROR_MATRIX)
                                                       + i * MAX_POINTS * itemsize), axes[1].points)
            for v in range(ceil_div(row_extent, lanes)):
                offset = get_row_offset(b, maps, z, y) + v * VECTOR
                variance = zero if is_first else add_offset(variances, offset)[0]
                bound = zero if is_first else add_offset(bounds, offset)[0]
                for i in range(axes[2].points + span - 1):
                    variance += (add_offset(x_weights, i * maps.row)[v]
                                 * add_offset(line + v, (i + 1 - span) * itemsize)[0])
                for i in range(taps):
                    bound += (add_offset(magnitudes, offset + tap_offsets[i])[0]
                              * <real>splat(add_offset(min_taps, i * itemsize)))
                variance = bit_and(bit_and(variance, has_output),
                                   index_less(iota(line), index_add(zero, row_extent - v * lanes)))
                add_offset(variances, offset)[0], add_offset(bounds, offset)[0] = variance, bound
                is_larger = bit_and(less(largest, variance), less(variance, infinity))
                largest = select(is_larger, variance, largest)
                max_offsets = select(is_larger, index_add(iota(line), offset // itemsize),
                                     max_offsets)
    for i in range(lanes):
        max_variances.variances[i] = get_lane(largest, i)
        max_variances.offsets[i] = (depth_slice * maps.slice_pitch
                                    + get_index_lane(max_offsets, i) * itemsize)
