# Sum, maximum and minimum pooling, separable filters, and the transpose of the sum: the axis passes
# on each image of a tile, and then the division, the indices and the store.
#
# The planner arranges every array as (outer, outer, z, y, x, channel of a pixel). Results are
# written directly to the output if it has the passes' type and layout.

cdef enum:
    PIXEL_AXIS = 5

cdef struct ArrayLayout:
    int type
    isize strides[6]

cdef struct PoolPlan:
    Grid grid
    SeparablePlan passes
    Divisors divisors
    IndexPlan index
    ArrayLayout src
    ArrayLayout out
    ArrayLayout indices
    isize channels  # summed over the pixels along the second axis; the last may have fewer
    bint stores  # Results pass through scratch.
    bint stores_indices
    isize planes_per_store
    ScratchRegion result
    ScratchRegion result_indices
    ScratchRegion expanded  # for the transpose, the output of the x pass

cdef struct PoolJob:
    PoolPlan plan
    isize* tables
    char* src
    char* weights
    char* out
    char* indices
    InterruptState* interrupt


def pack_pool_plan(PoolPlan plan):
    return (<char*>&plan)[:sizeof(PoolPlan)]


def run_pooling(bytes plan, tables, src, weights, out, indices, ThreadPool pool):
    cdef PoolJob job
    memcpy(&job.plan, <char*>plan, sizeof(PoolPlan))
    job.tables = <isize*>get_address(tables)
    job.src, job.weights = get_address(src), get_address(weights)
    job.out, job.indices, job.interrupt = make_view(out, 0, True).data, NULL, &pool.interrupt
    if indices is not None:
        job.indices = make_view(indices, 0, True).data
    parallel_for(run_pool_task, &job, count_tiles(&job.plan.grid), pool)


cdef void run_pool_task(void* context, isize task, char* scratch) noexcept nogil:
    cdef PoolJob* job = <PoolJob*>context
    cdef PoolPlan* plan = &job.plan
    cdef Tile tile = get_tile(&plan.grid, task), image = tile
    cdef InterruptPoller poller = InterruptPoller(job.interrupt, 0)
    cdef isize pixel_channels = plan.passes.reducer.pixel_bytes // plan.passes.reducer.itemsize, n
    cdef isize c
    cdef Separable s
    cdef View* src = &s.src.input.view
    start_passes(&s, &plan.passes, &tile, job.weights, scratch, &poller)
    set_divisors(&plan.divisors, &s.axes[2])
    s.src.input = Input(make_image_view(&plan.src, NULL, &tile), job.tables, 0)
    for n in range(tile.start[N], tile.start[N] + tile.size[N]):
        for c in range(tile.start[C], tile.start[C] + tile.size[C]):
            image.start[N], image.start[C] = n, c
            src.shape[C] = image.size[PIXEL_AXIS] = min(pixel_channels,
                                                        plan.channels - c * pixel_channels)
            src.data = job.src + compute_offset(image.start, plan.src.strides, 2)
            start_image(&s)
            if plan.passes.axes[2].windows.transposed and not plan.passes.only_x:
                expand_planes(plan, &s)
            pool_image(job, &s, image)


cdef inline View make_image_view(ArrayLayout* array, char* data, Tile* tile) noexcept nogil:
    """One image of a tile as (1, channel, z, y, x)."""
    cdef isize sizes[5]
    cdef isize strides[5]
    sizes[:] = [1, tile.size[PIXEL_AXIS], tile.size[Z], tile.size[Y], tile.size[X]]
    strides[:] = [0, array.strides[PIXEL_AXIS], array.strides[Z], array.strides[Y],
                  array.strides[X]]
    return make_strided_view(data, array.type, 5, sizes, strides)


cdef void store_planes(ArrayLayout* array, char* data, char* result, int type, isize pixel_channels,
                       Tile* tile) noexcept nogil:
    """Store dense planes from scratch, whose pixels have a pitch of `pixel_channels` channels."""
    cdef View dst = make_image_view(array, data + compute_offset(tile.start, array.strides, 5),
                                    tile)
    cdef View planes = dst
    cdef Epilogue empty_epilogue = make_empty_epilogue()
    planes.data, planes.type, planes.itemsize = result, type, get_itemsize(type)
    planes.strides[C], planes.strides[X] = planes.itemsize, pixel_channels * planes.itemsize
    planes.strides[Y] = planes.shape[X] * planes.strides[X]
    planes.strides[Z] = planes.shape[Y] * planes.strides[Y]
    store_tile(&dst, &planes, &empty_epilogue, 0)


cdef void pool_image(PoolJob* job, Separable* s, Tile tile) noexcept nogil:
    """Compute the tile's output planes, and store them `planes_per_store` at a time."""
    cdef PoolPlan* plan = &job.plan
    cdef Reducer* reducer = &plan.passes.reducer
    cdef isize planes = tile.size[Z], pixel_channels = reducer.pixel_bytes // reducer.itemsize, i, z
    cdef Span segment
    for i in range(ceil_div(planes, plan.planes_per_store)):
        segment = get_segment(planes, i, plan.planes_per_store)
        tile.size[Z] = segment.count
        for z in range(segment.count):
            compute_plane(job, s, &tile, segment.first + z, z)
        if poll_interrupt(s.axes[0].poller, 0):
            return
        if plan.stores:
            store_planes(&plan.out, job.out, s.scratch + plan.result.offset, reducer.type,
                         pixel_channels, &tile)
        if plan.stores_indices:
            store_planes(&plan.indices, job.indices, s.scratch + plan.result_indices.offset,
                         plan.indices.type, pixel_channels, &tile)
        tile.start[Z] += segment.count


cdef inline void compute_plane(PoolJob* job, Separable* s, Tile* tile, isize z,
                               isize buffered_planes) noexcept nogil:
    """Compute plane `z`, which follows `buffered_planes` planes that are not yet stored."""
    cdef PoolPlan* plan = &job.plan
    cdef Reducer* reducer = &plan.passes.reducer
    cdef isize rows = tile.size[Y], length = tile.size[X] * reducer.pixel_bytes, pitch = length
    cdef char* result = s.scratch + plan.result.offset + buffered_planes * rows * length
    cdef char* dst = result
    if not plan.stores:
        dst = (job.out + compute_offset(tile.start, plan.out.strides, 5)
               + buffered_planes * plan.out.strides[Z])
        pitch = plan.out.strides[Y]
    if plan.passes.axes[2].windows.transposed and plan.passes.only_x:
        expand_along_x(plan, s, dst, pitch, z)
    elif plan.passes.axes[2].windows.transposed:
        reduce_zy(s, dst, pitch, z)
    elif plan.divisors.constant == 1:
        reduce_plane(s, dst, pitch, z)
    else:
        reduce_plane(s, result, length, z)
        if not poll_interrupt(s.axes[0].poller, 0):
            divide_rows(&plan.divisors, s.axes, dst, result, Step(rows, pitch, length),
                        tile.start[Z] + buffered_planes, tile.start[Y], length)
    if not job.indices:
        return
    dst = job.indices + compute_offset(tile.start, plan.indices.strides, 5)
    dst, pitch = dst + buffered_planes * plan.indices.strides[Z], plan.indices.strides[Y]
    if plan.stores_indices:
        pitch = length // reducer.itemsize * plan.index.itemsize
        dst = s.scratch + plan.result_indices.offset + buffered_planes * rows * pitch
    write_indices(&plan.index, reducer, dst, result + reducer.index_gap, Step(rows, pitch, length),
                  tile.start[Y], length)


cdef void expand_planes(PoolPlan* plan, Separable* s) noexcept nogil:
    """For the transpose, the x pass runs first, on the smaller side, and feeds the other two."""
    cdef AxisPass* x = &s.axes[2]
    cdef isize length = x.outputs.count * x.reducer.pixel_bytes
    cdef isize plane = s.axes[1].reach.count * length, z
    cdef char* expanded = s.scratch + plan.expanded.offset
    for z in range(s.axes[0].reach.count):
        expand_along_x(plan, s, expanded + z * plane, length, z)
    if x.plan.method != UNCHANGED:
        s.block, s.width = InputBlock(expanded, plane, length, NULL), x.outputs.count


cdef void expand_along_x(PoolPlan* plan, Separable* s, char* dst, isize dst_pitch,
                         isize z) noexcept nogil:
    """Divide a loaded plane of windows in place, and run the x pass."""
    cdef AxisPass* x = &s.axes[2]
    cdef Span rows = s.axes[1].reach
    cdef isize row = s.block.row, pitch = x.plan.row_pitch
    cdef char* padded = s.scratch + plan.passes.rows.offset
    cdef Reduction x_reduction = make_reduction(x, s.block.data + z * s.block.plane, row,
                                                rows.count, 0)
    x_reduction.dst, x_reduction.dst_pitch = dst, dst_pitch
    if plan.divisors.constant != 1:
        divide_rows(&plan.divisors, s.axes, x_reduction.src, x_reduction.src,
                    Step(rows.count, row, row), s.axes[0].reach.first + z, rows.first, row)
    if x.plan.method == SHIFTS:
        copy_pixels(x.reducer, padded + pad_rows(x, padded, rows.count),
                    Step(rows.count, pitch, row), x_reduction.src, x.reach.count,
                    x.plan.windows.stride, 1)
        x_reduction.src, x_reduction.src_pitch = padded, pitch
    reduce_x(x, &x_reduction)
