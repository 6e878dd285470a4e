# Sums single outputs of a Winograd block directly: probes that measure its error, and outputs that
# fail the check. The sums accumulate over slices of the input channels.

cdef struct RepairPlan:
    ScratchRegion input_steps
    ScratchRegion weight_steps
    ScratchRegion a_rows
    ScratchRegion c_rows
    ScratchRegion input  # the probes' windows, or a depth slice of the input

cdef struct Repair:
    RepairPlan* plan
    TileBlock* b
    ErrorMaps* maps
    Inputs* src
    isize first_input  # the group's first channel
    Span out_channels


cdef Gemm start_direct_sums(Repair* r, Weights* w, isize* pitches) noexcept nogil:
    """The GEMM over windows with `pitches`. It skips zero-padded taps, since 0 * NaN is NaN."""
    cdef char* scratch = r.b.scratch
    cdef isize processed = 0, i, count, input_offset, weight_offset
    cdef isize input_strides[4]
    cdef isize weights[5]
    cdef PackedSegment segment
    cdef Gemm p = make_gemm()
    input_strides[:] = [r.b.blocking.itemsize, pitches[0], pitches[1], pitches[2]]
    get_packed_strides(weights, w)
    p.a = scratch + r.plan.input.offset
    p.b, p.c = get_packed_address(w, w.in_channels.first, r.out_channels.first), scratch
    p.a_rows = <isize*>(scratch + r.plan.a_rows.offset)
    p.c_rows = <isize*>(scratch + r.plan.c_rows.offset)
    p.a_steps = <isize*>(scratch + r.plan.input_steps.offset)
    p.b_steps = <isize*>(scratch + r.plan.weight_steps.offset)
    p.width = round_up_to_vector(r.out_channels.count * r.b.blocking.itemsize)
    p.accumulates = w.in_channels.first > 0
    while processed < w.in_channels.count:
        segment = get_packed_segment(w, w.in_channels.first + processed,
                                     w.in_channels.count - processed)
        count = list_offsets(p.a_steps + p.depth, segment.view.shape, input_strides, 4)
        list_offsets(p.b_steps + p.depth, segment.view.shape, weights, 4)
        input_offset = processed * input_strides[0] + compute_offset(segment.first_tap,
                                                                     input_strides + 1, 3)
        weight_offset = processed * weights[0] + compute_offset(segment.first_tap, weights + 1, 3)
        for i in range(p.depth, p.depth + count if input_offset else 0):
            p.a_steps[i] += input_offset
            p.b_steps[i] += weight_offset
        p.depth += count
        processed += segment.view.shape[0]
    return p


cdef void load_windows(Repair* r, Weights* w, isize depth_slice, isize* low, isize* high, char* dst,
                       isize* pitches) noexcept nogil:
    """Load the input windows of a depth slice's outputs from `low` to `high`."""
    cdef Span channels = Span(r.first_input + w.in_channels.first, w.in_channels.count)
    cdef Region region = get_depth_slice_region(r.b, depth_slice, channels, True)
    cdef isize i
    for i in range(3):
        region.start[5 + i] += low[i]
        region.size[5 + i] = high[i] - low[i] + r.b.blocking.axes[i].window
    load_region(r.b, &r.b.blocking.input, r.src, &region, dst, pitches)


cdef void sum_probes(Repair* r, Weights* w, isize* offsets, isize count, char* dst) noexcept nogil:
    """Sum the `count` outputs at `offsets` directly, and store them consecutively in `dst`."""
    cdef WinogradAxis* axes = r.b.blocking.axes
    cdef isize pixel_bytes = r.b.blocking.input.pixel_bytes, depth_slice, i
    cdef isize pitches[3]
    cdef isize position[3]
    pitches[:] = [axes[1].window * axes[2].window * pixel_bytes, axes[2].window * pixel_bytes,
                  pixel_bytes]
    cdef Gemm p = start_direct_sums(r, w, pitches)
    for i in range(count):
        p.a_rows[i] = i * axes[0].window * pitches[0]
        p.c_rows[i] = i * r.b.blocking.output.pixel_bytes
        depth_slice = unravel_offset(position, r.b, r.maps, offsets[i])
        load_windows(r, w, depth_slice, position, position, p.a + p.a_rows[i], pitches)
    p.rows, p.c = count, dst
    run_gemm(&p, r.b.blocking.type)


cdef void recompute_outputs(Repair* r, Weights* w, isize* offsets, isize count) noexcept nogil:
    """Replace the outputs at `offsets`, which are sorted, one depth slice at a time."""
    cdef Staging* s = &r.b.blocking.input
    cdef isize* end = offsets + count
    cdef isize depth_slice, axis
    cdef isize pitches[3]
    cdef isize position[3]
    cdef isize low[3]
    cdef isize high[3]
    pitches[:] = [s.slice_pitch, s.row, s.pixel_bytes]
    cdef Gemm p = start_direct_sums(r, w, pitches)
    while offsets != end:
        depth_slice, p.rows = unravel_offset(low, r.b, r.maps, offsets[0]), 0
        high = low
        while offsets != end and unravel_offset(position, r.b, r.maps, offsets[0]) == depth_slice:
            for axis in range(3):
                low[axis] = min(low[axis], position[axis])
                high[axis] = max(high[axis], position[axis])
            p.a_rows[p.rows] = compute_offset(position, pitches, 3)
            p.c_rows[p.rows] = get_output_address(r.b, r.maps, offsets[0]) - p.c
            p.rows, offsets = p.rows + 1, offsets + 1
        load_windows(r, w, depth_slice, low, high, p.a + compute_offset(low, pitches, 3), pitches)
        run_gemm(&p, r.b.blocking.type)
