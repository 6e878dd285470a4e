# Winograd's forward pass and input gradient. A task sums one block of tiles over every slice of the
# input channels, checks its error, recomputes the outputs that fail, and only then stores it.

cdef struct WinogradPlan:
    Grid grid  # (groups, output channels of a group, blocks)
    Blocking blocking
    WeightPlan weights
    ErrorMaps maps
    RepairPlan repair
    ErrorCheckPlan error_check
    isize chunk  # input channels in one sum
    ScratchRegion totals  # of the channel slices so far
    OutputPlan output

cdef struct WinogradJob:
    WinogradPlan plan
    Inputs src
    WeightSource weights
    Output out
    char* x_weights
    isize repaired


def pack_winograd_plan(WinogradPlan plan):
    return pack_bytes(&plan, sizeof(plan))


def run_winograd(plan, tables, matrices, x_weights, src, weight, epilogue, out, ThreadPool pool):
    """Return the count of repaired outputs, or None if the weights fail `min_tap_sum`.

    On None, `out` is unchanged. `weight` is finite, and is (groups, input channels, z, y, x, output
    channels).
    """
    cdef WinogradJob job
    cdef WinogradPlan* p = &job.plan
    unpack_plan(p, sizeof(job.plan), plan)
    _segments = read_inputs(&job.src, src, tables)
    job.x_weights, job.repaired = get_address(x_weights), 0
    job.weights = WeightSource(&p.weights, &p.blocking, make_numeric_view(weight, 0),
                               get_address(matrices), pool.get_workspace())
    if not p.weights.on_the_fly and not store_weights(&job.weights, pool):
        return None
    job.out = make_output(out, epilogue, &p.output, p.blocking.type, pool)
    run_tasks(run_winograd_task, &job, count_tiles(&p.grid), &job.out, epilogue, pool)
    return job.repaired


cdef void run_winograd_task(void* context, isize task, char* scratch) noexcept nogil:
    cdef WinogradJob* job = <WinogradJob*>context
    cdef Tile tile = get_tile(&job.plan.grid, task)
    cdef TileBlock b = make_tile_block(&job.plan.blocking, job.weights.matrices, scratch)
    select_block(&b, tile.start[2], tile.start[0] % b.blocking.out_phases)
    if b.blocking.type == F32:
        convolve_block(<vf32*>(scratch + job.plan.error_check.probe_sums.offset), job, &b, &tile)
    else:
        convolve_block(<vf64*>(scratch + job.plan.error_check.probe_sums.offset), job, &b, &tile)
    store_block(job, &b, &tile, task)


cdef void convolve_block(real* probe_sums, WinogradJob* job, TileBlock* b,
                         Tile* tile) noexcept nogil:
    cdef WinogradPlan* plan = &job.plan
    cdef isize group = tile.start[0] // b.blocking.out_phases
    cdef isize in_channels = plan.weights.grid.extent[1]
    cdef isize first = 0, depth_slice
    cdef Span out_channels = Span(tile.start[1], tile.size[1])
    cdef ErrorCheck check = ErrorCheck(
        &plan.error_check,
        Repair(&plan.repair, b, &plan.maps, &job.src, group * in_channels, out_channels),
        job.out.epilogue.bias, group * plan.weights.out_channels + out_channels.first, True,
        <isize*>(b.scratch + plan.error_check.probe_offsets.offset), 0,
        <isize*>(b.scratch + plan.error_check.failures.offset), 0)
    cdef OutputRange outputs
    cdef Weights w
    while first < in_channels:
        w = get_weight_slice(&job.weights, tile.start[0], first, out_channels, b.scratch)
        load_channel_slice(<real*>w.scales, job, b,
                           Span(group * in_channels + first, w.in_channels.count))
        multiply_points(job, b, &w, out_channels)
        finish_channel_slice(<real*>job.x_weights, job, &w, &check)
        sum_probes(&check.repair, &w, check.probes, check.probe_count, <char*>probe_sums)
        first += w.in_channels.count
    for depth_slice in range(b.slice_count):
        if find_outputs(b, depth_slice, &outputs):
            check_depth_slice(probe_sums, &check, depth_slice, &outputs)
    first = 0
    while check.failure_count and first < in_channels:
        if w.in_channels.count < in_channels:
            w = get_weight_slice(&job.weights, tile.start[0], first, out_channels, b.scratch)
        recompute_outputs(&check.repair, &w, check.failures, check.failure_count)
        first += w.in_channels.count
    if check.failure_count:
        atomic_add(&job.repaired, check.failure_count)


cdef void store_block(WinogradJob* job, TileBlock* b, Tile* tile, isize task) noexcept nogil:
    cdef isize group = tile.start[0] // b.blocking.out_phases, depth_slice
    cdef Span channels = Span(group * job.plan.weights.out_channels + tile.start[1], tile.size[1])
    cdef Epilogue epilogue = make_task_epilogue(&job.out, task, b.first_slice // b.blocking.z_tiles,
                                                channels.first, b.scratch)
    cdef OutputRange outputs
    for depth_slice in range(b.slice_count):
        if find_outputs(b, depth_slice, &outputs):
            store_depth_slice(b, &job.out.view, &epilogue, depth_slice, channels, &outputs)


cdef inline void load_channel_slice(real* scales, WinogradJob* job, TileBlock* b,
                                    Span channels) noexcept nogil:
    """Load the input, compute its magnitudes and transform it along z."""
    cdef Staging* src = &b.blocking.input
    cdef bint has_dead_channels = has_zero(<char*>scales, channels.count, b.blocking.itemsize)
    cdef isize depth_slice, row
    cdef Region region
    for depth_slice in range(b.slice_count):
        region = load_depth_slice(b, src, &job.src, depth_slice, channels, True)
        for row in range(region.size[6]):
            if has_dead_channels:
                zero_dead_channels(scales, b, get_depth_slice(b, src, depth_slice) + row * src.row,
                                   &region)
            compute_row_magnitudes(scales, b, &job.plan.maps, depth_slice, row, channels.count)
            transform_z(b, src, FROM_INPUT, get_depth_slice(b, src, depth_slice) + row * src.row, 1)


cdef void zero_dead_channels(real* scales, TileBlock* b, char* row, Region* region) noexcept nogil:
    """Multiply inputs whose weights are all zero by zero, as direct sums do, to avoid overflow."""
    cdef Staging* s = &b.blocking.input
    cdef real zero = fill(scales, 0), factor
    cdef isize v, z, x
    for v in range(ceil_div(region.size[C] * b.blocking.itemsize, VECTOR)):
        factor = bit_and(<real>fill(scales, 1), not_equal(scales[v], zero))
        for z in range(region.size[5] if any_lane(equal(factor, zero)) else 0):
            for x in range(region.size[7]):
                (<real*>(row + z * s.plane + x * s.pixel_bytes))[v] *= factor


cdef void multiply_points(WinogradJob* job, TileBlock* b, Weights* w,
                          Span out_channels) noexcept nogil:
    cdef WeightPlan* plan = &job.plan.weights
    cdef Staging* src = &b.blocking.input
    cdef Staging* result = &b.blocking.output
    cdef WeightStaging* weights = &b.blocking.weights
    cdef isize itemsize = b.blocking.itemsize, z, y, x
    cdef Gemm p = make_gemm()
    p.rows, p.depth = b.slice_count * b.size[0] * b.size[1], w.in_channels.count
    p.a_rows = make_offset_table(b, 0, p.rows, src.pixel_bytes)
    p.c_rows = make_offset_table(b, 1, p.rows, result.pixel_bytes)
    p.a_steps = make_offset_table(b, 2, p.depth, itemsize)
    p.b_steps = make_offset_table(b, 3, p.depth, weights.row)
    p.width, p.run = round_up_to_vector(out_channels.count * itemsize), p.rows
    p.next_b, p.chunk = plan.point, job.plan.chunk
    if plan.on_the_fly:
        start_weight_transform(b, w, w.in_channels, out_channels.first)
    else:
        p.b = get_transformed_address(w, out_channels.first)
    for z in range(b.blocking.axes[0].points):
        if plan.on_the_fly:
            transform_weights_y(b, FROM_VALUES, z, p.depth)
        transform_y(b, src, FROM_INPUT, z)
        for y in range(b.blocking.axes[1].points):
            if plan.on_the_fly:
                p.b = b.scratch + weights.points.offset
                transform_weights_x(b, FROM_VALUES, y, p.depth, p.b, plan.point)
            transform_x(b, src, FROM_INPUT, y)
            for x in range(b.blocking.axes[2].points):
                p.a = b.scratch + src.points.offset + x * src.point
                p.c = b.scratch + result.points.offset + x * result.point
                run_gemm(&p, b.blocking.type)
                p.b += plan.point
            transform_x(b, result, TO_VALUES, y)
        transform_y(b, result, TO_VALUES, z)


cdef inline void finish_channel_slice(real* x_weights, WinogradJob* job, Weights* w,
                                      ErrorCheck* check) noexcept nogil:
    """Transform along z and estimate the error. Keep the sum for the next channel slice, if any."""
    cdef WinogradPlan* plan = &job.plan
    cdef TileBlock* b = check.repair.b
    cdef Staging* result = &b.blocking.output
    cdef isize in_channels = plan.weights.grid.extent[1], itemsize = b.blocking.itemsize
    cdef isize depth_slice, z
    cdef isize rows = b.size[0] * b.blocking.axes[1].tile
    cdef OutputRange outputs
    cdef MaxVariances max_variances
    cdef char* sums
    cdef char* totals
    check.all_taps_nonzero &= not has_zero(w.min_taps, plan.weights.taps, itemsize)
    for depth_slice in range(b.slice_count):
        if not find_outputs(b, depth_slice, &outputs):
            continue
        transform_z(b, result, TO_VALUES, get_depth_slice(b, result, depth_slice), rows)
        estimate_slice_error(x_weights, b, &plan.maps, w, job.src.plain.tables
                             + plan.maps.tap_offsets, depth_slice, outputs.stop, &max_variances)
        if w.in_channels.first == 0:
            choose_probes(check, &max_variances, VECTOR // itemsize)
        for z in range(outputs.stop[0] if w.in_channels.count < in_channels else 0):
            sums = get_depth_slice(b, result, depth_slice) + z * result.plane
            totals = (b.scratch + plan.totals.offset
                      + (z * b.slice_count + depth_slice) * result.slice_pitch)
            if w.in_channels.first + w.in_channels.count == in_channels:
                add_reals(sums, totals, rows * result.row, itemsize)
            elif w.in_channels.first:
                add_reals(totals, sums, rows * result.row, itemsize)
            else:
                memcpy(totals, sums, rows * result.row)


cdef bint find_outputs(TileBlock* b, isize depth_slice, OutputRange* outputs) noexcept nogil:
    """Set `outputs` to the in-bounds range of a depth slice, and return whether it is nonempty."""
    cdef Region region = get_depth_slice_region(b, depth_slice, Span(0, 0), False)
    cdef WinogradAxis* a
    cdef isize i, count
    for i in range(3):
        a = &b.blocking.axes[i]
        count = ceil_div(max(a.count - b.out_offset[i], 0), a.out_step)
        outputs.first[i] = b.out_offset[i] < 0 and region.start[5 + i] == 0
        outputs.stop[i] = min(region.size[5 + i], count - region.start[5 + i])
        if outputs.stop[i] <= outputs.first[i]:
            return False
    return True


cdef void store_depth_slice(TileBlock* b, View* out, Epilogue* epilogue, isize depth_slice,
                            Span channels, OutputRange* outputs) noexcept nogil:
    cdef Staging* s = &b.blocking.output
    cdef Region region = get_depth_slice_region(b, depth_slice, channels, False)
    cdef isize strides[5]
    cdef isize i, step
    strides[:] = [0, b.blocking.itemsize, s.plane, s.row, s.pixel_bytes]
    for i in range(3):
        step = b.blocking.axes[i].out_step
        region.start[Z + i] = b.out_offset[i] + (region.start[5 + i] + outputs.first[i]) * step
        region.size[Z + i] = outputs.stop[i] - outputs.first[i]
    cdef View dst = slice_view(out, 5, region.start, region.size)
    cdef View sums = make_strided_view(get_depth_slice(b, s, depth_slice)
                                       + compute_offset(outputs.first, strides + Z, 3),
                                       b.blocking.type, 5, region.size, strides)
    for i in range(3):
        dst.strides[Z + i] *= b.blocking.axes[i].out_step
    epilogue.sample = region.start[N]
    store_tile(&dst, &sums, epilogue, channels.first)
