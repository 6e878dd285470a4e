# Winograd's weight gradient: the forward pass transposed, with the tiles as the summed axis.
#
# Each row of points is transformed back to taps as soon as it is summed, so the whole transformed
# weight is never stored. As in the direct method, a task sums a block of channels over one split of
# the tiles.

cdef struct WinogradGradientPlan:
    Grid grid  # (splits, groups, input channels of a group, output channels of a group)
    Blocking blocking
    double min_square
    ScratchRegion sums  # a weight matrix for each tap
    ScratchRegion energies[2]

cdef struct WinogradGradientJob:
    WinogradGradientPlan plan
    char* matrices
    Inputs src
    Inputs dy
    View out  # (splits, output channels, input channels of a group, z, y, x)
    double* energies  # one for each task
    InterruptState* interrupt


def pack_winograd_gradient_plan(WinogradGradientPlan plan):
    return pack_bytes(&plan, sizeof(plan))


def run_winograd_weight_gradient(plan, tables, matrices, src, dy, out, energies, ThreadPool pool):
    """`energies` receives the sum of (x * dy) squared, with which the rounding error scales."""
    cdef WinogradGradientJob job
    unpack_plan(&job.plan, sizeof(job.plan), plan)
    _segments = read_inputs(&job.src, src, tables), read_inputs(&job.dy, dy, tables)
    job.matrices = get_address(matrices)
    job.out, job.interrupt = make_numeric_view(out, 0, True), &pool.interrupt
    job.energies = <double*>get_address(energies)
    parallel_for(run_winograd_gradient_task, &job, count_tiles(&job.plan.grid), pool)


cdef void run_winograd_gradient_task(void* context, isize task, char* scratch) noexcept nogil:
    cdef WinogradGradientJob* job = <WinogradGradientJob*>context
    cdef WinogradGradientPlan* plan = &job.plan
    cdef Tile tile = get_tile(&plan.grid, task)
    cdef Span blocks = get_partition(count_tiles(&plan.blocking.blocks), tile.start[0],
                                     plan.grid.extent[0])
    cdef Span in_channels = Span(tile.start[1] * plan.grid.extent[2] + tile.start[2], tile.size[2])
    cdef Span out_channels = Span(tile.start[1] * plan.grid.extent[3] + tile.start[3], tile.size[3])
    cdef TileBlock b = make_tile_block(&plan.blocking, job.matrices, scratch)
    cdef isize i
    cdef double energy = 0, squares
    for i in range(blocks.count):
        if is_interrupted(job.interrupt):
            return
        select_block(&b, blocks.first + i, 0)
        squares = load_block(&b, plan, &plan.blocking.input, &job.src, in_channels, FROM_INPUT)
        squares *= load_block(&b, plan, &plan.blocking.output, &job.dy, out_channels, FROM_VALUES)
        energy += squares * b.slice_count * b.size[0] * b.size[1]
        sum_points(&b, &tile)
        add_taps(&b, scratch + plan.sums.offset, in_channels.count, i == 0)
    write_taps(job, &tile, out_channels.first, scratch + plan.sums.offset)
    job.energies[task] = energy


cdef double load_block(TileBlock* b, WinogradGradientPlan* plan, Staging* s, Inputs* src,
                       Span channels, int kind) noexcept nogil:
    """Load a block and transform it along z. Return its largest channel's mean square."""
    cdef char* energies = b.scratch + plan.energies[kind != FROM_INPUT].offset
    cdef isize itemsize = b.blocking.itemsize, count = 0, depth_slice, row, z
    cdef Region region
    cdef char* data
    memset(energies, 0, s.pixel_bytes)
    for depth_slice in range(b.slice_count):
        region = load_depth_slice(b, s, src, depth_slice, channels, kind == FROM_INPUT)
        data = get_depth_slice(b, s, depth_slice)
        count += region.size[5] * region.size[6] * region.size[7]
        for row in range(region.size[6]):
            for z in range(region.size[5]):
                if itemsize == 4:
                    add_squares(<vf32*>energies, data + z * s.plane, region.size[7], s.pixel_bytes)
                else:
                    add_squares(<vf64*>energies, data + z * s.plane, region.size[7], s.pixel_bytes)
            transform_z(b, s, kind, data, 1)
            data += s.row
    cdef double largest = 0, energy
    for z in range(channels.count):
        energy = get_real(energies + z * itemsize, itemsize)
        largest = max(largest, energy) if energy == energy else INFINITY
    return largest / count + plan.min_square


cdef inline void add_squares(real* sums, char* data, isize count, isize pixel_bytes) noexcept nogil:
    cdef real even, odd, value
    cdef isize v, i
    for v in range(pixel_bytes // VECTOR):
        even = sums[v]
        odd = fill(sums, 0)
        for i in range(count):
            value = (<real*>(data + i * pixel_bytes))[v]
            even, odd = odd, even + value * value
        sums[v] = even + odd


cdef void sum_points(TileBlock* b, Tile* tile) noexcept nogil:
    cdef Staging* src = &b.blocking.input
    cdef Staging* dy = &b.blocking.output
    cdef WeightStaging* w = &b.blocking.weights
    cdef isize itemsize = b.blocking.itemsize, z, y, x
    cdef Gemm p = make_gemm()
    p.rows, p.depth = tile.size[2], b.slice_count * b.size[0] * b.size[1]
    p.a_steps = make_offset_table(b, 0, p.depth, src.pixel_bytes)
    p.b_steps = make_offset_table(b, 1, p.depth, dy.pixel_bytes)
    p.a_rows = make_offset_table(b, 2, p.rows, itemsize)
    p.c_rows = make_offset_table(b, 3, p.rows, dy.pixel_bytes)
    p.width, p.run, p.next_b = round_up_to_vector(tile.size[3] * itemsize), p.rows, dy.point
    for z in range(b.blocking.axes[0].points):
        transform_y(b, src, FROM_INPUT, z)
        transform_y(b, dy, FROM_VALUES, z)
        for y in range(b.blocking.axes[1].points):
            transform_x(b, src, FROM_INPUT, y)
            transform_x(b, dy, FROM_VALUES, y)
            for x in range(b.blocking.axes[2].points):
                p.a = b.scratch + src.points.offset + x * src.point
                p.b = b.scratch + dy.points.offset + x * dy.point
                p.c = b.scratch + w.points.offset + x * w.matrix
                run_gemm(&p, b.blocking.type)
            transform_weights_x(b, TO_VALUES, y, p.rows, b.scratch + w.points.offset, w.matrix)
        transform_weights_y(b, TO_VALUES, z, p.rows)


cdef void add_taps(TileBlock* b, char* sums, isize channels, bint first) noexcept nogil:
    cdef WeightStaging* w = &b.blocking.weights
    cdef WinogradAxis* axes = b.blocking.axes
    cdef isize itemsize = b.blocking.itemsize, plane = axes[1].window * axes[2].window
    cdef char* taps = sums if first else b.scratch + w.planes.offset
    cdef Box box
    transform_weights_z(b, TO_VALUES, Lines(taps, plane * w.matrix, w.matrix, w.row), channels,
                        w.row)
    if not first:
        box.rank = 0
        add_step(&box, axes[0].window * plane, w.matrix, w.matrix)
        add_step(&box, channels * w.row // itemsize, itemsize, itemsize)
        move_box(sums, taps, &box, itemsize, b.blocking.type)


cdef void write_taps(WinogradGradientJob* job, Tile* tile, isize out_channel,
                     char* sums) noexcept nogil:
    cdef Blocking* blocking = &job.plan.blocking
    cdef WeightStaging* w = &blocking.weights
    cdef View* out = &job.out
    cdef isize row = blocking.axes[2].window * w.matrix, processed = 0, first_tap
    cdef isize sizes[5]
    cdef isize dst[5]
    cdef isize strides[5]
    cdef PhaseSegment segment
    strides[:] = [out.itemsize, w.row, blocking.axes[1].window * row, row, w.matrix]
    while processed < tile.size[2]:
        segment = get_first_segment(blocking, &blocking.input, tile.start[2] + processed,
                                    tile.size[2] - processed)
        sizes[:] = [tile.size[3], segment.channels.count, out.shape[3], out.shape[4], out.shape[5]]
        memcpy(dst, &out.strides[1], sizeof(dst))
        first_tap = select_phase_taps(&sizes[2], &dst[2], blocking, segment.phase)
        copy_box(out.data + tile.start[0] * out.strides[0] + out_channel * dst[0] + first_tap
                 + segment.channels.first * dst[1], dst, sums + processed * w.row, strides, 5,
                 sizes, out.itemsize)
        processed += segment.channels.count
