# Ranks, medians and modes. A task loads a tile with its padding, encodes it as keys, and passes its
# parts to one method: lines to a sorting network, planes to histograms, or windows to bisection.
#
# Every tile has full size. The last on an axis overlaps the previous one, and stores only the
# outputs that it owns.

cpdef enum RankMethod:
    NETWORK, HISTOGRAMS, BISECTION

cdef struct RankPlan:
    Grid grid
    Grid parts  # of a tile
    Grid slices  # of the taps, which are loaded separately
    AxisMap maps[3]
    AxisWindows axes[3]
    Region loaded  # by the first tile
    isize advances[5]  # of that region, for each output
    isize strides[VIEW_RANK]  # of the region, in the tile
    isize steps[5]  # from output to output, in the tile
    isize tap_steps[3]
    isize result_steps[5]
    isize size  # of the tile, excluding the padding for vector overruns
    int method
    isize taps
    isize rank
    int64_t empty
    KeyFormat format
    uint64_t padding_flag
    ScratchRegion keys
    ScratchRegion flags  # or empty
    ScratchRegion results

cdef struct RankJob:
    RankPlan plan
    NetworkPlan network
    HistogramPlan histograms
    ScratchRegion entries
    Input src
    Input flags
    View out
    View indices
    InterruptState* interrupt


def run_ranks(plan, tables, src, uint64_t padding, missing, out, indices, ThreadPool pool):
    """`missing` has the itemsize of `src`, and is nonzero at the elements to ignore."""
    cdef RankJob job
    job.plan, job.interrupt = plan["common"], &pool.interrupt
    if job.plan.method == NETWORK:
        job.network = plan["method"]
    elif job.plan.method == HISTOGRAMS:
        job.histograms = plan["method"]
    else:
        job.entries = plan["method"]
    job.src = Input(make_view(src), <isize*>get_address(tables), padding)
    job.flags = Input(job.src.view, job.src.tables, job.plan.padding_flag)
    if missing is None:
        job.flags.view.data = <char*>ZERO
        memset(job.flags.view.strides, 0, sizeof(job.flags.view.strides))
    else:
        job.flags.view = make_view(missing)
    job.out, job.indices.data = make_view(out, 1, True), NULL
    if indices is not None:
        job.indices = make_view(indices, 1, True)
    parallel_for(run_rank_task, &job, count_tiles(&job.plan.grid), pool)


cdef void run_rank_task(void* context, isize task, char* scratch) noexcept nogil:
    cdef RankJob* job = <RankJob*>context
    cdef RankPlan* plan = &job.plan
    cdef Tile owned = get_tile(&plan.grid, task)
    cdef Region region = plan.loaded
    cdef InterruptPoller poller = InterruptPoller(job.interrupt, 0)
    cdef Keys k = Keys(scratch + plan.keys.offset, scratch + plan.results.offset, job.out.itemsize,
                       plan.flags.offset - plan.keys.offset if plan.flags.size else 0, False,
                       plan.taps, plan.rank, plan.empty, job.src.tables, scratch, &poller)
    cdef isize overlap[5]
    cdef isize i
    cdef char* dst
    for i in range(5):
        overlap[i] = plan.grid.tile[i] - owned.size[i]
        region.start[i if i < Z else i + 3] = (owned.start[i] - overlap[i]) * plan.advances[i]
    for i in range(count_tiles(&plan.slices)):
        if i and is_interrupted(job.interrupt):
            return
        select_tap_slice(&region, &plan.slices, i)
        dst = k.data + compute_offset(&region.start[Z], &plan.strides[Z], 3)
        load_tile(&job.src, plan.maps, &region, dst, plan.strides, job.src.view.type)
        if k.flags_offset:
            load_tile(&job.flags, plan.maps, &region, dst + k.flags_offset, plan.strides,
                      job.flags.view.type)
    if k.itemsize == 1:
        rank_keys(<vi8*>k.data, job, &k, &owned, overlap)
    elif k.itemsize == 2:
        rank_keys(<vi16*>k.data, job, &k, &owned, overlap)
    elif k.itemsize == 4:
        rank_keys(<vi32*>k.data, job, &k, &owned, overlap)
    else:
        rank_keys(<vi64*>k.data, job, &k, &owned, overlap)


cdef inline void rank_keys(integral* elements, RankJob* job, Keys* k, Tile* owned,
                           isize* overlap) noexcept nogil:
    cdef RankPlan* plan = &job.plan
    cdef Buckets buckets
    cdef Keys part
    cdef Tile first
    cdef isize i, offset
    encode_keys(elements, plan.size, &plan.format, k)
    if plan.method == HISTOGRAMS:
        buckets = assign_levels(&job.histograms, k[0])
    for i in range(count_tiles(&plan.parts)):
        first, part = get_tile(&plan.parts, i), k[0]
        offset = compute_offset(first.start, plan.steps, 5)
        part.results += compute_offset(first.start, plan.result_steps, 5)
        if plan.method == HISTOGRAMS:
            rank_plane(&job.histograms, buckets, &part, offset // k.itemsize)
            continue
        part.data += offset
        if plan.method == NETWORK:
            rank_by_network(elements, &job.network, part)
        elif k.rank == MODE:
            store_scalar(<integral*>part.results,
                         find_mode_by_sorting(&part, <uint64_t*>(k.scratch + job.entries.offset)))
        else:
            store_scalar(<integral*>part.results, bisect_rank(<integral*>part.data, &part))
    part = k[0]
    part.data += compute_offset(overlap, plan.steps, 5)
    part.results += compute_offset(overlap, plan.result_steps, 5)
    if job.indices.data:
        write_rank_indices(job, part, owned)
    if not poll_interrupt(k.poller, 0):
        decode_keys(<integral*>k.results, plan.results.size, &plan.format)
        copy_box(get_element_address(&job.out, owned.start), job.out.strides, part.results,
                 plan.result_steps, 5, owned.size, k.itemsize)


cdef void rank_plane(HistogramPlan* plan, Buckets buckets, Keys* k, isize origin) noexcept nogil:
    cdef char* counts = k.scratch + plan.counts.offset
    if plan.count_bytes == 2:
        rank_by_histograms(<vi16*>counts, plan[0], buckets, k[0], origin)
    else:
        rank_by_histograms(<vi32*>counts, plan[0], buckets, k[0], origin)


cdef void write_rank_indices(RankJob* job, Keys k, Tile* owned) noexcept nogil:
    cdef isize tile_position[5]
    cdef isize position[5]
    cdef isize axis
    cdef int64_t result
    tile_position[:] = [0, 0, 0, 0, 0]
    while not poll_interrupt(k.poller, k.taps * VECTOR):
        for axis in range(5):
            position[axis] = owned.start[axis] + tile_position[axis]
        result = get_key(k.results + compute_offset(tile_position, job.plan.result_steps, 5),
                         k.itemsize)
        set_index(get_element_address(&job.indices, position),
                  find_result_index(&job.plan, &k,
                                    k.data + compute_offset(tile_position, job.plan.steps, 5),
                                    result, position + Z), job.indices.itemsize)
        axis = X
        while tile_position[axis] == owned.size[axis] - 1:
            if not axis:
                return
            tile_position[axis] = 0
            axis -= 1
        tile_position[axis] += 1


cdef inline isize find_result_index(RankPlan* plan, Keys* k, char* elements, int64_t result,
                                    isize* position) noexcept nogil:
    """The index of the first unmasked element equal to `result`, or of the last if it is NaN."""
    cdef AxisWindows* axes = plan.axes
    cdef bint is_float = plan.format.float_mask != 0
    cdef bint is_nan = is_float and result == get_max_key(k.itemsize)
    # The two zeros have the keys -1 and 0.
    cdef int64_t equivalent_key = -1 - result if is_float and -1 <= result <= 0 else result, key
    cdef isize tap[3]
    cdef isize index = -1, z, y, x, axis
    cdef char* element
    for z in range(axes[0].window):
        for y in range(axes[1].window):
            element = elements + z * plan.tap_steps[0] + y * plan.tap_steps[1]
            for x in range(axes[2].window):
                key = get_key(element, k.itemsize)
                if (key == result or key == equivalent_key) and not is_missing(k, element):
                    tap[:], index = [z, y, x], 0
                    for axis in range(3):
                        index = (index * axes[axis].size + position[axis] * axes[axis].stride
                                 + tap[axis] * axes[axis].dilation - axes[axis].before)
                    if not is_nan:
                        return index
                element += plan.tap_steps[2]
    return index
