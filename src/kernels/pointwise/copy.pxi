# A tile load followed by a tile store: layout and type conversions, and standalone post-ops.

cdef struct CopyJob:
    Grid grid
    View dst
    View src

cdef struct PassPlan:
    Grid grid
    int type  # of the tiles
    AxisMap maps[3]
    isize strides[VIEW_RANK]
    ScratchRegion tile
    OutputPlan output

cdef struct PassJob:
    PassPlan plan
    Inputs src
    Output out


def copy_array(grid, tables, dst, src, ThreadPool pool):
    """The arrays have one shape of up to six axes, and equal or convertible types."""
    cdef CopyJob job = CopyJob(grid, make_view(dst, 0, True), make_view(src, 0))
    parallel_for(run_copy_task, &job, count_tiles(&job.grid), pool)


cdef void run_copy_task(void* context, isize task, char* scratch) noexcept nogil:
    cdef CopyJob* job = <CopyJob*>context
    cdef Tile tile = get_tile(&job.grid, task)
    cdef View dst = slice_view(&job.dst, GRID_RANK, tile.start, tile.size)
    cdef View src = slice_view(&job.src, GRID_RANK, tile.start, tile.size)
    convert_view(&dst, &src)


def sum_terms(grid, tables, total, terms, ThreadPool pool):
    """Sum `terms` in order along their first axis, which `total` has with a size of one."""
    cdef CopyJob job = CopyJob(grid, make_numeric_view(total, 0, True), make_numeric_view(terms, 0))
    parallel_for(run_sum_task, &job, count_tiles(&job.grid), pool)


cdef void run_sum_task(void* context, isize task, char* scratch) noexcept nogil:
    cdef CopyJob* job = <CopyJob*>context
    cdef Tile tile = get_tile(&job.grid, task)
    cdef View dst = slice_view(&job.dst, GRID_RANK, tile.start, tile.size)
    cdef View term = slice_view(&job.src, GRID_RANK, tile.start, tile.size)
    cdef Box box
    cdef isize i
    for i in range(job.src.shape[0]):
        box = make_box(GRID_RANK, tile.size, dst.strides, term.strides)
        move_box(dst.data, term.data + i * term.strides[0], &box, dst.itemsize,
                 dst.type if i else <int>COPY)


def pack_pass_plan(PassPlan plan):
    return pack_bytes(&plan, sizeof(plan))


def load_and_store(plan, tables, src, epilogue, out, ThreadPool pool):
    cdef PassJob job
    unpack_plan(&job.plan, sizeof(job.plan), plan)
    _segments = read_inputs(&job.src, src, tables)
    job.out = make_output(out, epilogue, &job.plan.output, job.plan.type, pool)
    run_tasks(run_pass_task, &job, count_tiles(&job.plan.grid), &job.out, epilogue, pool)


cdef void run_pass_task(void* context, isize task, char* scratch) noexcept nogil:
    cdef PassJob* job = <PassJob*>context
    cdef PassPlan* plan = &job.plan
    cdef Tile tile = get_tile(&plan.grid, task)
    cdef Region region = get_tile_region(&tile, plan.maps)
    cdef Epilogue epilogue = make_task_epilogue(&job.out, task, tile.start[N], tile.start[C],
                                                scratch)
    cdef View dst = slice_view(&job.out.view, 5, tile.start, tile.size)
    cdef View sums = make_strided_view(scratch + plan.tile.offset, plan.type, 5, tile.size,
                                       plan.strides)
    memcpy(sums.strides + Z, plan.strides + 5, 3 * sizeof(isize))
    load_inputs(&job.src, plan.maps, &region, sums.data, plan.strides, plan.type)
    store_tile(&dst, &sums, &epilogue, tile.start[C])
