# One pass over a weight, before any output is written, to find values that exclude a method.

cdef struct WeightScanPlan:
    Grid grid
    int type
    isize strides[GRID_RANK]
    ScratchRegion tile

cdef struct WeightScanJob:
    WeightScanPlan plan
    View weight
    isize tiles_with_zeros
    isize tiles_not_finite


def pack_weight_scan_plan(WeightScanPlan plan):
    return pack_bytes(&plan, sizeof(plan))


def scan_weights(plan, tables, weight, ThreadPool pool):
    """Return whether every weight is finite, and whether any is zero."""
    cdef WeightScanJob job
    unpack_plan(&job.plan, sizeof(job.plan), plan)
    job.weight, job.tiles_with_zeros, job.tiles_not_finite = make_numeric_view(weight, 0), 0, 0
    parallel_for(run_weight_scan_task, &job, count_tiles(&job.plan.grid), pool)
    return job.tiles_not_finite == 0, job.tiles_with_zeros > 0


cdef void run_weight_scan_task(void* context, isize task, char* scratch) noexcept nogil:
    cdef WeightScanJob* job = <WeightScanJob*>context
    cdef Tile tile = get_tile(&job.plan.grid, task)
    cdef View part = slice_view(&job.weight, GRID_RANK, tile.start, tile.size)
    cdef Box box = make_box(GRID_RANK, tile.size, job.plan.strides, part.strides)
    sort_steps(&box, False)
    # Only a tile's outermost axis can be partial, so the tile is dense in scratch.
    if part.type != job.plan.type or box.rank != 1 or box.steps[0].src != part.itemsize:
        part = load_unpadded_tile(&job.weight, &tile, scratch + job.plan.tile.offset,
                                  job.plan.strides, job.plan.type)
    if part.type == F32:
        scan_values(<vf32*>part.data, count_elements(&box), job)
    else:
        scan_values(<vf64*>part.data, count_elements(&box), job)


cdef inline void scan_values(real* values, isize count, WeightScanJob* job) noexcept nogil:
    cdef isize lanes = VECTOR // lane_size(values), remainder = count % lanes, i
    cdef real zero = fill(values, 0), zeros = zero, differences = zero, value
    for i in range(count // lanes):
        zeros = bit_or(zeros, equal(values[i], zero))
        differences = bit_or(differences, values[i] - values[i])
    if remainder:
        value = load(values + count // lanes, remainder * lane_size(values))
        differences = bit_or(differences, value - value)
        zeros = bit_or(zeros, bit_and(equal(value, zero),
                                      index_less(iota(values), index_add(zero, remainder))))
    if any_lane(zeros):
        atomic_add(&job.tiles_with_zeros, 1)
    if any_lane(not_equal(differences, differences)):
        atomic_add(&job.tiles_not_finite, 1)
