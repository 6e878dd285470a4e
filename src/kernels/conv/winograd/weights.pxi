# Packs, transforms and measures the weights of a Winograd call. Nothing is kept between calls, so
# a changed weight is always seen.
#
# They are transformed once and stored. With few blocks, each task instead transforms its own
# weights on the fly, one slice of the input channels at a time, so that they stay in its cache.

from libc.math cimport sqrt

# A lower bound on weight magnitudes, so that an input whose transform overflows is detected.
cdef double MIN_SCALE = 1e-18

cdef struct WeightPlan:
    Grid grid  # (groups, input channels of a group), to prepare
    isize out_channels  # of a group
    isize part  # output channels per task
    isize taps
    bint flipped  # for the input gradient
    bint has_blank_taps  # zeros that pad the phases of a stride
    bint on_the_fly
    # input channels that are transformed together; on the fly, a channel slice
    isize channels_per_chunk
    isize packed_row
    isize point
    isize part_pitch
    double min_tap_sum  # below which even constant data would fail the error check
    # In the workspace for every group, or on the fly in scratch for one slice.
    ScratchRegion packed  # (input channel, tap, packed row)
    ScratchRegion magnitudes  # (input channel + 1, taps + 1)
    ScratchRegion scales  # (input channel): the magnitude of each input channel's weights
    ScratchRegion min_taps  # (tap): each tap's minimum fraction of that magnitude
    ScratchRegion transformed  # (group, part, point, weight matrix)

cdef struct WeightSource:
    WeightPlan* plan
    Blocking* blocking
    View view  # (groups, input channels, z, y, x, output channels)
    char* matrices
    char* workspace

cdef struct Weights:
    # The weights of one group, or of one channel slice.
    WeightSource* src
    isize group
    Span in_channels
    Span out_channels
    char* packed
    double* magnitudes
    char* scales
    char* min_taps


cdef inline char* get_group_buffer(char* memory, ScratchRegion region, isize index,
                                   isize group_count) noexcept nogil:
    return memory + region.offset + region.size // group_count * index


cdef Weights make_weights(WeightSource* src, char* memory, isize group, Span in_channels,
                          Span out_channels) noexcept nogil:
    cdef WeightPlan* plan = src.plan
    cdef isize group_count = 1 if plan.on_the_fly else plan.grid.extent[0], i = group % group_count
    return Weights(src, group, in_channels, out_channels,
                   get_group_buffer(memory, plan.packed, i, group_count),
                   <double*>get_group_buffer(memory, plan.magnitudes, i, group_count),
                   get_group_buffer(memory, plan.scales, i, group_count),
                   get_group_buffer(memory, plan.min_taps, i, group_count))


cdef inline Weights get_stored_weights(WeightSource* src, isize group) noexcept nogil:
    return make_weights(src, src.workspace, group, Span(0, src.plan.grid.extent[1]),
                        Span(0, src.plan.out_channels))


cdef Weights get_weight_slice(WeightSource* src, isize group, isize first, Span out_channels,
                              char* scratch) noexcept nogil:
    """The packed and measured weights from input channel `first`. Stored weights are one slice."""
    cdef WeightPlan* plan = src.plan
    if not plan.on_the_fly:
        return get_stored_weights(src, group)
    cdef Span in_channels = Span(first, min(plan.channels_per_chunk, plan.grid.extent[1] - first))
    cdef Weights w = make_weights(src, scratch, group, in_channels, out_channels)
    pack_channels(&w, in_channels)
    set_scales(&w)
    return w


cdef bint store_weights(WeightSource* src, ThreadPool pool) except -1:
    """Transform and store all weights, and return whether every group reaches `min_tap_sum`."""
    cdef Weights w
    cdef isize group
    parallel_for(prepare_channels, src, count_tiles(&src.plan.grid), pool)
    for group in range(src.plan.grid.extent[0]):
        w = get_stored_weights(src, group)
        if not set_scales(&w) >= src.plan.min_tap_sum:
            return False
    return True


cdef inline char* get_packed_address(Weights* w, isize channel, isize out_channel) noexcept nogil:
    return (w.packed + (channel - w.in_channels.first) * w.src.plan.taps * w.src.plan.packed_row
            + (out_channel - w.out_channels.first) * w.src.blocking.itemsize)


cdef inline char* get_transformed_address(Weights* w, isize out_channel) noexcept nogil:
    cdef WeightPlan* plan = w.src.plan
    cdef isize part = w.group * ceil_div(plan.out_channels, plan.part) + out_channel // plan.part
    return w.src.workspace + plan.transformed.offset + part * plan.part_pitch


cdef void start_weight_transform(TileBlock* b, Weights* w, Span channels,
                                 isize out_channel) noexcept nogil:
    """Transform one part of the output channels along z."""
    cdef WeightPlan* plan = w.src.plan
    cdef isize row = plan.packed_row, out_channels = min(plan.part, plan.out_channels - out_channel)
    cdef Lines lines = Lines(get_packed_address(w, channels.first, out_channel),
                             plan.taps // b.blocking.axes[0].window * row, row, plan.taps * row)
    transform_weights_z(b, FROM_VALUES, lines, channels.count,
                        round_up_to_vector(out_channels * b.blocking.itemsize))


cdef void prepare_channels(void* context, isize task, char* scratch) noexcept nogil:
    cdef WeightSource* src = <WeightSource*>context
    cdef WeightPlan* plan = src.plan
    cdef Tile tile = get_tile(&plan.grid, task)
    cdef TileBlock b = make_tile_block(src.blocking, src.matrices, scratch)
    cdef Weights w = get_stored_weights(src, tile.start[0])
    cdef isize stop = tile.start[1] + tile.size[1], step = plan.channels_per_chunk, i, j, first
    pack_channels(&w, Span(tile.start[1], tile.size[1]))
    for i in range(ceil_div(tile.size[1], step)):
        first = tile.start[1] + i * step
        for j in range(ceil_div(plan.out_channels, plan.part)):
            store_points(&b, &w, Span(first, min(step, stop - first)), j * plan.part)


cdef void store_points(TileBlock* b, Weights* w, Span channels, isize out_channel) noexcept nogil:
    cdef WinogradAxis* axes = b.blocking.axes
    cdef char* dst = (get_transformed_address(w, out_channel)
                      + channels.first * b.blocking.weights.row)
    cdef isize point = w.src.plan.point, z, y
    start_weight_transform(b, w, channels, out_channel)
    for z in range(axes[0].points):
        transform_weights_y(b, FROM_VALUES, z, channels.count)
        for y in range(axes[1].points):
            transform_weights_x(b, FROM_VALUES, y, channels.count, dst, point)
            dst += axes[2].points * point


cdef struct PackedSegment:
    # Input channels that share a phase of the stride, with that phase's taps.
    View view  # (input channel, z, y, x, output channel)
    isize first_tap[3]  # index among the packed taps


cdef PackedSegment get_packed_segment(Weights* w, isize first, isize count) noexcept nogil:
    cdef Blocking* blocking = w.src.blocking
    cdef View* weights = &w.src.view
    cdef PhaseSegment segment = get_first_segment(blocking, &blocking.input, first, count)
    cdef PackedSegment result
    cdef View* view = &result.view
    cdef isize i
    view[0] = make_strided_view(weights.data, weights.type, 5, weights.shape + 1,
                                weights.strides + 1)
    view.shape[0], view.shape[4] = segment.channels.count, w.out_channels.count
    if blocking.out_phases > 1:
        split_phase(segment.phase, blocking, w.group)
    view.data += select_phase_taps(view.shape + 1, view.strides + 1, blocking, segment.phase)
    view.data += (w.group // blocking.out_phases * weights.strides[0] + segment.channels.first
                  * weights.strides[1] + w.out_channels.first * weights.strides[5])
    for i in range(3):
        result.first_tap[i] = w.src.plan.flipped * (blocking.axes[i].window - view.shape[1 + i])
    return result


cdef inline void get_packed_strides(isize* strides, Weights* w) noexcept nogil:
    """Set `strides` for the packed (input channel, z, y, x, output channel) layout."""
    cdef Blocking* blocking = w.src.blocking
    cdef isize i
    strides[4], strides[3] = blocking.itemsize, w.src.plan.packed_row
    for i in reversed(range(3)):
        strides[i] = strides[i + 1] * blocking.axes[i].window


cdef void pack_channels(Weights* w, Span channels) noexcept nogil:
    """Copy some input channels' weights into rows of whole vectors, and measure them."""
    cdef WeightPlan* plan = w.src.plan
    cdef int type = w.src.blocking.type
    cdef isize row = plan.packed_row, taps = plan.taps, processed = 0, i
    cdef char* start = get_packed_address(w, channels.first, w.out_channels.first)
    cdef double* magnitudes = w.magnitudes + (channels.first - w.in_channels.first) * (taps + 1)
    cdef isize strides[5]
    cdef PackedSegment segment
    cdef View dst
    get_packed_strides(strides, w)
    if row > w.out_channels.count * get_itemsize(type) or plan.has_blank_taps:
        memset(start, 0, channels.count * strides[0])
    for i in range(1, 4 if plan.flipped else 1):
        strides[i] = -strides[i]
    while processed < channels.count:
        segment = get_packed_segment(w, channels.first + processed, channels.count - processed)
        dst = make_strided_view(start + processed * strides[0] + plan.flipped * (taps - 1) * row,
                                type, 5, segment.view.shape, strides)
        convert_view(&dst, &segment.view)
        processed += dst.shape[0]
    for i in range(channels.count):
        if type == F32:
            measure_weights(<vf32*>start, row, taps, w.out_channels.count, magnitudes)
        else:
            measure_weights(<vf64*>start, row, taps, w.out_channels.count, magnitudes)
        start, magnitudes = start + strides[0], magnitudes + taps + 1


cdef inline void measure_weights(real* rows, isize row, isize taps, isize out_channels,
                                 double* magnitudes) noexcept nogil:
    """Each tap's mean magnitude over the output channels, then the largest channel's RMS."""
    cdef isize lanes = VECTOR // lane_size(rows), first, tap, v
    cdef real totals[MAX_LANES]
    cdef real total, other, value, largest = fill(rows, 0)
    cdef double inverse_count = 1.0 / out_channels
    for first in range(ceil_div(taps, lanes)):
        for tap in range(lanes):
            totals[tap] = fill(rows, 0)
        for v in range(row // VECTOR):
            for tap in range(lanes):
                if first * lanes + tap < taps:
                    value = absolute(add_offset(rows, (first * lanes + tap) * row)[v])
                    totals[tap] = totals[tap] + value
        total = sum_each_row(totals)
        for tap in range(min(lanes, taps - first * lanes)):
            magnitudes[first * lanes + tap] = get_lane(total, tap) * inverse_count
    for v in range(row // VECTOR):
        total = fill(rows, 0)
        other = total
        for tap in range(taps):
            value = add_offset(rows, tap * row)[v]
            total, other = other, total + value * value
        largest = max_ignore_nan(largest, total + other)
    magnitudes[taps] = sqrt(reduce_max(largest) / taps)


cdef double set_scales(Weights* w) noexcept nogil:
    """Set `scales`, which are 0 for an all-zero channel, and `min_taps`. Return sum(min_taps)."""
    cdef isize taps = w.src.plan.taps, itemsize = w.src.blocking.itemsize, channel, tap
    cdef double* minimum = w.magnitudes + w.in_channels.count * (taps + 1)
    cdef double* magnitudes
    cdef double scale, total
    memset(w.scales, 0, w.src.blocking.input.pixel_bytes)
    for tap in range(taps):
        minimum[tap] = 1
    for channel in range(w.in_channels.count):
        magnitudes = w.magnitudes + channel * (taps + 1)
        scale, total = max(magnitudes[taps], MIN_SCALE), 0
        for tap in range(taps):
            total += magnitudes[tap]
        if total:
            set_real(w.scales + channel * itemsize, scale, itemsize)
            scale = 1 / scale
            for tap in range(taps):
                minimum[tap] = min(minimum[tap], magnitudes[tap] * scale if scale else 0)
    total = 0
    for tap in range(taps):
        set_real(w.min_taps + tap * itemsize, minimum[tap], itemsize)
        total += minimum[tap]
    return total


cdef bint has_zero(char* values, isize count, isize itemsize) noexcept nogil:
    cdef isize i
    for i in range(count):
        if get_real(values + i * itemsize, itemsize) == 0:
            return True
    return False
