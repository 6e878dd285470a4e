# Gather from, and scatter to, argmax positions. Arrays are (n, c, flat position).
#
# A task owns a segment of `src` and scans the windows that can reach it, so no two threads write
# the same position. It proceeds in steps, so that a scatter writes to memory that was just zeroed.
# 16-bit floats that may share a position are summed in a float32 copy of the segment.

cpdef enum Routing:
    # ADD_ONCE adds 16-bit floats with distinct positions. KEEP_FIRST marks positions in scratch,
    # and outputs each window's index, or -1 if an earlier window had the same index.
    GATHER, ASSIGN, ACCUMULATE, ADD_ONCE, KEEP_FIRST

cdef enum:
    SPATIAL_AXIS = 2
    NEGATIVE_ZERO = 0x8000

cdef struct ScratchArray:
    # Part of an array in scratch, in the compute type. `region` is empty if it is not needed.
    ScratchRegion region
    isize strides[GRID_RANK]

cdef struct ArgmaxPlan:
    Grid grid  # (n, c, steps); a tile of steps is a segment
    int action
    int type  # of the sums
    isize positions
    bint channels_inside
    isize windows_per_chunk
    isize positions_per_chunk
    ScratchArray values
    ScratchArray sums

cdef struct Segment:
    Span windows
    Span positions  # for a step, those that no earlier step reaches

cdef struct ArgmaxJob:
    ArgmaxPlan plan
    Segment* steps
    View src
    View values
    View indices
    isize bad_indices
    InterruptState* interrupt

cdef struct IndexedViews:
    # Some windows of a tile, with the tile's planes of `src`.
    View src
    View values
    View indices
    Span owned


def pack_argmax_plan(ArgmaxPlan plan):
    return (<char*>&plan)[:sizeof(ArgmaxPlan)]


def transfer_at_indices(bytes plan, tables, src, values, indices, ThreadPool pool):
    """Return whether every index was in range."""
    cdef ArgmaxJob job
    memcpy(&job.plan, <char*>plan, sizeof(ArgmaxPlan))
    job.steps, job.bad_indices, job.interrupt = <Segment*>get_address(tables), 0, &pool.interrupt
    cdef bint writes_values = job.plan.action in (GATHER, KEEP_FIRST)
    if src is not None:
        job.src = make_view(src, 0, not writes_values)
    job.values, job.indices = make_view(values, 0, writes_values), make_view(indices, 0)
    parallel_for(run_argmax_task, &job, count_tiles(&job.plan.grid), pool)
    return job.bad_indices == 0


cdef void run_argmax_task(void* context, isize task, char* scratch) noexcept nogil:
    cdef ArgmaxJob* job = <ArgmaxJob*>context
    cdef ArgmaxPlan* plan = &job.plan
    cdef Tile tile = get_tile(&plan.grid, task)
    cdef Segment* steps = job.steps + tile.start[SPATIAL_AXIS]
    cdef isize count = tile.size[SPATIAL_AXIS], first = steps[0].positions.first, i
    cdef Span last = steps[count - 1].positions
    cdef InterruptPoller poller = InterruptPoller(job.interrupt, 0)
    cdef IndexedViews views
    views.owned = Span(first, last.first + last.count - first)
    tile.start[SPATIAL_AXIS], tile.size[SPATIAL_AXIS] = first, views.owned.count
    cdef View out, sums
    if plan.action != KEEP_FIRST:
        out = sums = slice_view(&job.src, 3, tile.start, tile.size)
    if plan.sums.region.size:
        sums = make_strided_view(scratch + plan.sums.region.offset, plan.type, 3, tile.size,
                                 plan.sums.strides)
    views.src = sums
    views.src.data -= first * sums.strides[SPATIAL_AXIS]
    for i in range(count):
        if plan.action != GATHER:
            zero_positions(views.src, steps[i].positions, plan.positions_per_chunk, &poller)
        transfer_windows(job, &views, tile, steps[i].windows, scratch, &poller)
    if plan.sums.region.size and plan.action != KEEP_FIRST:
        convert_view(&out, &sums)


cdef void zero_positions(View src, Span positions, isize chunk_size,
                         InterruptPoller* poller) noexcept nogil:
    cdef Span segment
    cdef isize i
    for i in range(ceil_div(positions.count, chunk_size)):
        segment = get_segment(positions.count, i, chunk_size)
        src.shape[SPATIAL_AXIS] = segment.count
        if poll_interrupt(poller, src.shape[N] * src.shape[C] * segment.count * src.itemsize):
            return
        zero_box(src.data + (positions.first + segment.first) * src.strides[SPATIAL_AXIS], 3,
                 src.shape, src.strides, src.itemsize)


cdef void transfer_windows(ArgmaxJob* job, IndexedViews* views, Tile tile, Span windows,
                           char* scratch, InterruptPoller* poller) noexcept nogil:
    cdef ArgmaxPlan* plan = &job.plan
    cdef Span segment
    cdef isize i
    for i in range(ceil_div(windows.count, plan.windows_per_chunk)):
        segment = get_segment(windows.count, i, plan.windows_per_chunk)
        tile.start[SPATIAL_AXIS] = windows.first + segment.first
        tile.size[SPATIAL_AXIS] = segment.count
        # Each window may access a different cache line.
        if poll_interrupt(poller, tile.size[N] * tile.size[C] * segment.count * 64):
            return
        views.indices = slice_view(&job.indices, 3, tile.start, tile.size)
        if plan.values.region.size:
            views.values = load_unpadded_tile(&job.values, &tile,
                                              scratch + plan.values.region.offset,
                                              plan.values.strides, plan.type)
        else:
            views.values = slice_view(&job.values, 3, tile.start, tile.size)
        transfer_segment(job, views)


cdef void transfer_segment(ArgmaxJob* job, IndexedViews* views) noexcept nogil:
    cdef isize itemsize = views.src.itemsize
    cdef char* src = views.src.data
    if job.plan.action == KEEP_FIRST:
        dispatch_index_type(<vu8*>src, job, views, KEEP_FIRST)
    elif job.plan.action == ADD_ONCE:
        dispatch_index_type(<vu16*>src, job, views, ADD_ONCE)
    elif job.plan.action == ACCUMULATE and itemsize == 4:
        dispatch_index_type(<vf32*>src, job, views, ACCUMULATE)
    elif job.plan.action == ACCUMULATE:
        dispatch_index_type(<vf64*>src, job, views, ACCUMULATE)
    elif itemsize == 1:
        gather_or_assign(<vu8*>src, job, views)
    elif itemsize == 2:
        gather_or_assign(<vu16*>src, job, views)
    elif itemsize == 4:
        gather_or_assign(<vu32*>src, job, views)
    else:
        gather_or_assign(<vu64*>src, job, views)


cdef inline void gather_or_assign(vec* src, ArgmaxJob* job, IndexedViews* views) noexcept nogil:
    if job.plan.action == GATHER:
        dispatch_index_type(src, job, views, GATHER)
    else:
        dispatch_index_type(src, job, views, ASSIGN)


cdef inline void dispatch_index_type(vec* src, ArgmaxJob* job, IndexedViews* views,
                                     int action) noexcept nogil:
    if job.indices.itemsize == 4:
        transfer_by_index(src, job, views, action, 4)
    else:
        transfer_by_index(src, job, views, action, 8)


cdef inline void transfer_by_index(vec* src, ArgmaxJob* job, IndexedViews* views, int action,
                                   isize itemsize) noexcept nogil:
    cdef View* values = &views.values
    cdef isize inner = C if job.plan.channels_inside else SPATIAL_AXIS
    cdef isize outer = C + SPATIAL_AXIS - inner
    cdef isize count = values.shape[inner], position_count = job.plan.positions, n, i, j, index
    cdef isize position_step = views.src.strides[SPATIAL_AXIS]
    cdef isize plane_step = views.src.strides[C] if inner == C else 0
    cdef isize value_step = values.strides[inner], index_step = views.indices.strides[inner]
    cdef Span owned = views.owned
    cdef bint shares_windows = job.plan.sums.region.size and owned.count < position_count, is_owned
    cdef vec discarded = fill(src, 0)
    cdef uintptr_t discard_address = <uintptr_t>&discarded, address
    cdef vec* plane
    cdef vec* value
    cdef vec* element
    cdef char* indices
    for n in range(values.shape[N]):
        for i in range(values.shape[outer]):
            plane = add_offset(src, n * views.src.strides[N]
                               + (i * views.src.strides[C] if outer == C else 0))
            value = <vec*>(values.data + n * values.strides[N] + i * values.strides[outer])
            indices = (views.indices.data + n * views.indices.strides[N]
                       + i * views.indices.strides[outer])
            for j in range(count):
                index = get_index(indices + j * index_step, itemsize)
                is_owned = <size_t>index - <size_t>owned.first < <size_t>owned.count
                if (action == ACCUMULATE and shares_windows
                        and <size_t>index < <size_t>position_count):
                    # Branchless, since ownership is unpredictable at the edges of a short segment.
                    address = <uintptr_t>plane + j * plane_step + index * position_step
                    element = <vec*>(discard_address
                                     ^ ((discard_address ^ address) & -<uintptr_t>is_owned))
                    store_scalar(element, load_scalar(element) + load_scalar(value))
                elif is_owned:
                    element = add_offset(plane, j * plane_step + index * position_step)
                    if action == GATHER:
                        store_scalar(value, load_scalar(element))
                    elif action == ASSIGN:
                        store_scalar(element, load_scalar(value))
                    elif action == KEEP_FIRST:
                        set_index(<char*>value, index | -<isize>load_scalar(element), itemsize)
                        store_scalar(element, 1)
                    elif action == ADD_ONCE:
                        store_scalar(element, load_scalar(value)
                                     * (load_scalar(<vu16*>value) != NEGATIVE_ZERO))
                    else:
                        store_scalar(element, load_scalar(element) + load_scalar(value))
                elif index < -1 or index >= position_count:
                    atomic_add(&job.bad_indices, 1)
                elif action == GATHER:
                    store_scalar(value, 0)
                elif action == KEEP_FIRST and index < 0:
                    set_index(<char*>value, -1, itemsize)
                value = add_offset(value, value_step)
