# Adds a batch of weighted patches onto the array in which they overlap.
#
# Patches arrive in row-major order, so along each axis a patch has positions that no earlier patch
# covers and positions that no later patch covers. The first patch on a position writes it, and the
# last divides it by its total weight, so the array needs no zeroing pass and no final pass. A task
# owns a tile of the array, with all channels, and processes the patches in order. The tile stays in
# cache between patches, and the weights between channels.

cdef enum:
    BLEND_SUMS, BLEND_VALUES, BLEND_FACTORS, BLEND_DIVISORS

cdef struct BlendPlan:
    isize tile[5]
    int type  # of the sums
    bint channels_last
    ScratchRegion staged[4]  # for each of the four operands that has another type or layout
    ScratchRegion coverage

cdef struct BlendJob:
    BlendPlan plan
    Grid grid  # over the box that the batch covers
    isize corner[5]  # of that box
    isize origin[5]  # of `total`, which may be part of the array
    isize* starts[5]  # of the patches along each axis, and then the axis's size
    isize* start_indices  # each patch's index into `starts`, per axis
    View total
    View patches
    View weights
    isize is_uncovered

cdef struct Overlap:
    # The intersection of a patch and a tile, with its offsets in the patch and in `total`.
    isize in_patch[5]
    isize in_total[5]
    isize size[5]
    isize initialized[5]  # positions per axis that an earlier patch covers
    isize final[5]  # positions per axis that no later patch covers

cdef struct BlendedRows:
    char* data[4]
    isize pitch[4]
    isize prefetch_offset[4]  # Rows are short, so the same range of the next channel is prefetched.
    isize count
    isize size
    isize initialized  # as in an `Overlap`, in bytes
    isize final


def blend_patches(plan, tables, total, origin, patches, weights, starts, start_indices,
                  ThreadPool pool):
    """Return whether every finished position has a nonzero total weight."""
    cdef BlendJob job
    cdef isize axis, i, start, end
    job.plan, job.origin, job.start_indices = plan, origin, <isize*>get_address(start_indices)
    job.total = make_numeric_view(total, 1, True)
    job.patches, job.weights = make_numeric_view(patches), make_view(weights)
    job.grid.extent[5] = job.grid.tile[5] = 1
    job.is_uncovered = 0
    for axis in range(5):
        job.starts[axis] = <isize*>get_address(starts[axis])
        job.corner[axis], end = job.origin[axis] + job.total.shape[axis], 0
        for i in range(job.patches.shape[N]):
            start = job.starts[axis][job.start_indices[5 * i + axis]]
            job.corner[axis] = min(job.corner[axis], start)
            end = max(end, start + job.weights.shape[axis])
        end = min(end, job.origin[axis] + job.total.shape[axis])
        job.grid.extent[axis], job.grid.tile[axis] = end - job.corner[axis], job.plan.tile[axis]
    parallel_for(run_blend_task, &job, count_tiles(&job.grid), pool)
    return not job.is_uncovered


cdef void run_blend_task(void* context, isize task, char* scratch) noexcept nogil:
    cdef BlendJob* job = <BlendJob*>context
    cdef Tile tile = get_tile(&job.grid, task)
    cdef Overlap overlap
    cdef View parts[4]
    cdef View sums
    cdef isize i, k
    for i in range(job.patches.shape[N]):
        if not find_overlap(job, &tile, job.start_indices + 5 * i, &overlap):
            continue
        parts[BLEND_SUMS] = sums = slice_view(&job.total, 5, overlap.in_total, overlap.size)
        parts[BLEND_FACTORS] = slice_view(&job.weights, 5, overlap.in_patch, overlap.size)
        parts[BLEND_DIVISORS] = sum_coverage(job, job.start_indices + 5 * i, &overlap, scratch)
        overlap.in_patch[N] = i
        parts[BLEND_VALUES] = slice_view(&job.patches, 5, overlap.in_patch, overlap.size)
        for k in range(4):
            parts[k] = ensure_dense_rows(&job.plan, parts + k, scratch + job.plan.staged[k].offset)
        if job.plan.type == F32:
            add_weighted(<vf32*>NULL, &job.plan, &overlap, parts)
        else:
            add_weighted(<vf64*>NULL, &job.plan, &overlap, parts)
        if parts[BLEND_SUMS].data != sums.data:
            convert_view(&sums, parts + BLEND_SUMS)


cdef bint find_overlap(BlendJob* job, Tile* tile, isize* start_index,
                       Overlap* overlap) noexcept nogil:
    cdef isize axis, first, last, window, reach
    cdef isize* start
    for axis in range(5):
        start, window = job.starts[axis] + start_index[axis], job.weights.shape[axis]
        first = job.corner[axis] + tile.start[axis]
        first, last = max(first, start[0]), min(first + tile.size[axis], start[0] + window)
        if first >= last:
            return False
        overlap.in_patch[axis], overlap.in_total[axis] = first - start[0], first - job.origin[axis]
        overlap.size[axis] = last - first
        reach = (start - 1)[0] + window if start_index[axis] else 0
        overlap.initialized[axis] = max(min(reach, last) - first, 0)
        overlap.final[axis] = max(min(start[1], last) - first, 0)
    return True


cdef View ensure_dense_rows(BlendPlan* plan, View* part, char* buffer) noexcept nogil:
    """Return `part`, or a copy in `buffer`, with dense rows in the sums' type and layout."""
    cdef isize itemsize = get_itemsize(plan.type)
    cdef isize pixel_bytes = itemsize * (part.shape[C] if plan.channels_last else 1)
    cdef isize row = pixel_bytes * part.shape[X], plane = row * part.shape[Y]
    if part.type == plan.type and part.strides[X] == pixel_bytes:
        if pixel_bytes == itemsize or part.strides[C] == itemsize:
            return part[0]
    cdef isize[5] strides = [0, itemsize, plane, row, pixel_bytes]
    cdef View rows = make_strided_view(buffer, plan.type, 5, part.shape, strides)
    if not plan.channels_last:
        rows.strides[C] = plane * part.shape[Z]
    convert_view(&rows, part)
    return rows


cdef View sum_coverage(BlendJob* job, isize* start_index, Overlap* overlap,
                       char* scratch) noexcept nogil:
    """Sum the weights of all patches that cover the positions that this patch finishes."""
    cdef isize itemsize = get_itemsize(job.plan.type), row = itemsize * overlap.final[X], i, axis
    cdef isize[5] strides = [0, 0, row * overlap.final[Y], row, itemsize]
    cdef View total = make_strided_view(scratch + job.plan.coverage.offset, job.plan.type, 5,
                                        overlap.final, strides)
    cdef isize size = strides[Z] * overlap.final[Z]
    cdef isize lookback[5]
    cdef isize offset[5]
    cdef isize sizes[5]
    cdef Box box
    if not size:
        return total
    memset(total.data, 0, size)
    memset(lookback, 0, sizeof(lookback))
    axis = X
    while axis >= Z:
        for i in range(Z, X + 1):
            offset[i] = (overlap.in_patch[i] + job.starts[i][start_index[i]]
                         - job.starts[i][start_index[i] - lookback[i]])
            sizes[i] = min(overlap.final[i], job.weights.shape[i] - offset[i])
        box = make_box(3, sizes + Z, total.strides + Z, job.weights.strides + Z)
        move_box(total.data, job.weights.data + compute_offset(offset + Z, job.weights.strides + Z,
                                                               3), &box, itemsize, job.plan.type)
        axis = X
        while axis >= Z and (lookback[axis] == start_index[axis] or sizes[axis] <= 0):
            lookback[axis] = 0
            axis -= 1
        lookback[axis] += 1
    if (has_zero_element(<vf32*>total.data, size) if itemsize == 4
            else has_zero_element(<vf64*>total.data, size)):
        atomic_add(&job.is_uncovered, 1)
    return total


cdef inline bint has_zero_element(real* values, isize size) noexcept nogil:
    cdef real zeros = fill(values, 0), zero_mask = zeros, last
    cdef isize i
    for i in range(size // VECTOR):
        zero_mask = bit_or(zero_mask, equal(values[i], zeros))
    last = load(values + size // VECTOR, size % VECTOR)
    for i in range(size % VECTOR // lane_size(values)):
        if get_lane(last, i) == 0:
            return True
    return any_lane(zero_mask)


cdef void add_weighted(real* type_tag, BlendPlan* plan, Overlap* overlap,
                       View* parts) noexcept nogil:
    """Each plane is split into bands of rows that need the same operations."""
    cdef isize pixel_bytes = parts[BLEND_SUMS].strides[X]
    cdef isize prefetch_axis = Y if plan.channels_last else C, k, _c
    cdef isize[5] start = [0, 0, 0, 0, 0]
    cdef isize* initialized = overlap.initialized
    cdef isize* final = overlap.final
    cdef isize end
    cdef BlendedRows rows
    rows.size = overlap.size[X] * pixel_bytes
    for k in range(4):
        rows.pitch[k] = parts[k].strides[Y]
        rows.prefetch_offset[k] = parts[k].strides[prefetch_axis]
    while start[Z] < overlap.size[Z]:
        rows.initialized, rows.final, end = initialized[X] * pixel_bytes, 0, overlap.size[Y]
        if start[Z] < initialized[Z]:
            rows.initialized = rows.size
        elif start[Y] < initialized[Y]:
            rows.initialized, end = rows.size, initialized[Y]
        if start[Z] < final[Z] and start[Y] < final[Y]:
            rows.final, end = final[X] * pixel_bytes, min(end, final[Y])
        rows.count = end - start[Y]
        for k in range(4):
            rows.data[k] = get_element_address(parts + k, start)
        for _c in range(1 if plan.channels_last else overlap.size[C]):
            add_weighted_rows(type_tag, rows)
            for k in range(4):
                rows.data[k] += parts[k].strides[C]
        start[Z], start[Y] = start[Z] + end // overlap.size[Y], end % overlap.size[Y]


cdef inline void add_weighted_rows(real* type_tag, BlendedRows rows) noexcept nogil:
    cdef real* sums = <real*>rows.data[BLEND_SUMS]
    cdef real* values = <real*>rows.data[BLEND_VALUES]
    cdef real* factors = <real*>rows.data[BLEND_FACTORS]
    cdef real* divisors = <real*>rows.data[BLEND_DIVISORS]
    cdef real total, divisor, zeros = fill(type_tag, 0), ones = fill(type_tag, 1)
    cdef isize _row, processed, remainder
    for _row in range(rows.count):
        processed = 0
        while processed < rows.size:
            remainder = rows.size - processed
            prefetch(<char*>sums + processed + rows.prefetch_offset[BLEND_SUMS])
            prefetch(<char*>values + processed + rows.prefetch_offset[BLEND_VALUES])
            total = load(add_offset(sums, processed),
                         rows.initialized - processed) if processed < rows.initialized else zeros
            total = total + load(add_offset(values, processed),
                                 remainder) * load(add_offset(factors, processed), remainder)
            if processed < rows.final:
                divisor = load(add_offset(divisors, processed), rows.final - processed)
                divisor = select(equal(divisor, zeros), ones, divisor)
                total = total / divisor
            store(add_offset(sums, processed), total, remainder)
            processed += VECTOR
        prefetch(<char*>sums + rows.size - 1 + rows.prefetch_offset[BLEND_SUMS])
        sums = add_offset(sums, rows.pitch[BLEND_SUMS])
        values = add_offset(values, rows.pitch[BLEND_VALUES])
        factors = add_offset(factors, rows.pitch[BLEND_FACTORS])
        divisors = add_offset(divisors, rows.pitch[BLEND_DIVISORS])
