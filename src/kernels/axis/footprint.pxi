# The weighted sum, maximum or minimum under any footprint.
#
# A task loads its tile with the halo, and computes one output plane at a time. The plan lists the
# stages of a plane. The earlier stages reduce the footprint's columns along z and then its sections
# across x, once for all their occurrences, and their planes stay in cache for the last stage.

cdef struct FootprintPlan:
    Grid grid
    AxisMap borders[3]
    isize halos[3]
    int op
    int type
    uint64_t fill
    isize strides[VIEW_RANK]  # of the loaded tile, in `Region` axis order
    isize stages  # offset in the tables
    isize stage_count
    bint stores  # Results pass through scratch.
    ScratchRegion loaded
    ScratchRegion result

cdef struct FootprintStage:
    isize dst  # in scratch
    isize halo  # rows
    TapList taps

cdef struct FootprintJob:
    FootprintPlan plan
    Input src
    View out
    InterruptState* interrupt


def pack_footprint_plan(FootprintPlan plan):
    return pack_bytes(&plan, sizeof(FootprintPlan))


def run_footprint(bytes plan, tables, src, out, ThreadPool pool):
    cdef FootprintJob job
    unpack_plan(&job.plan, sizeof(FootprintPlan), plan)
    job.src = Input(make_numeric_view(src), <isize*>get_address(tables), job.plan.fill)
    job.out, job.interrupt = make_numeric_view(out, 1, True), &pool.interrupt
    parallel_for(run_footprint_task, &job, count_tiles(&job.plan.grid), pool)


cdef void run_footprint_task(void* context, isize task, char* scratch) noexcept nogil:
    cdef FootprintJob* job = <FootprintJob*>context
    cdef FootprintPlan* plan = &job.plan
    cdef Tile tile = get_tile(&plan.grid, task)
    cdef Region region = get_tile_region(&tile, plan.borders)
    cdef InterruptPoller poller = InterruptPoller(job.interrupt, 0)
    cdef View dst = slice_view(&job.out, 5, tile.start, tile.size), result
    cdef isize i, z
    for i in range(3):
        region.size[5 + i] += plan.halos[i]
    load_tile(&job.src, plan.borders, &region, scratch + plan.loaded.offset, plan.strides,
              plan.type)
    dst.shape[Z] = 1
    result = make_strided_view(scratch + plan.result.offset, plan.type, 5, dst.shape, dst.strides)
    result.strides[C], result.strides[Y] = plan.strides[C], plan.strides[6]
    result.strides[X] = plan.strides[7]
    for z in range(tile.size[Z]):
        run_stages(job, &result if plan.stores else &dst, scratch, z, &poller)
        if poll_interrupt(&poller, 0):
            return
        if plan.stores:
            convert_view(&dst, &result)
        dst.data += dst.strides[Z]


cdef void run_stages(FootprintJob* job, View* dst, char* scratch, isize z,
                     InterruptPoller* poller) noexcept nogil:
    """Only taps that read the loaded tile have a nonzero step, which offsets them to plane `z`."""
    cdef FootprintPlan* plan = &job.plan
    cdef FootprintStage* stage = <FootprintStage*>(job.src.tables + plan.stages)
    cdef Reduction r
    cdef isize i
    memset(&r, 0, sizeof(r))
    r.src, r.tap_step = scratch, z * plan.strides[5]
    r.src_pitch = r.dst_pitch = r.length = plan.strides[6]
    for i in range(plan.stage_count):
        r.dst = scratch + stage.dst
        r.rows, r.weights = dst.shape[Y] + stage.halo, <char*>&stage.taps
        if i == plan.stage_count - 1:
            r.dst, r.dst_pitch, r.length = dst.data, dst.strides[Y], dst.shape[X] * plan.strides[7]
        reduce_taps(r, plan.type, plan.op, poller)
        stage = <FootprintStage*>(<ListedTap*>(stage + 1) + stage.taps.count)
