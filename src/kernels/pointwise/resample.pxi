# Nearest and linear resampling and their transposes: a sparse matrix along each axis.
#
# A row is the last axis, with its channels if they come last. A task writes its tile's rows in
# memory order, one band at a time, and buffers only that band's blended rows, which spreads the
# arithmetic evenly among the reads and writes. If `src` has far fewer rows than the output, they
# are instead all resampled along the last axis first, and then blended into the output.

cdef struct AxisMatrix:
    # Offsets in the tables.
    isize spans  # for each tile along the axis, the positions that it reads
    isize starts
    isize entries

cdef struct ResamplePlan:
    Grid grid
    int type  # the compute type
    bint copies  # each position has one tap, so elements are only copied
    bint blends  # rows are blended or converted first, instead of being read in place
    bint permutes
    bint channels_last
    bint merges  # the last two axes are dense, and are flattened into one
    AxisMatrix matrices[3]
    TapRule rule  # of the last axis, if it is too long to store its matrix
    # tiles from the second on that reuse the second's part of that matrix, in the tables
    isize periodic_tiles
    bint applies_rule  # `rule` is evaluated for each row, and no taps are listed
    ScratchRegion listed[2]  # a tile's part of that matrix: the starts and the taps
    ScratchRegion permuted[3]  # and as terms: the starts, the terms and their permutations
    isize pitch  # between blended rows
    ScratchRegion blended
    ScratchRegion intermediate  # rows of `src` at the output's length, if they are blended last
    # Empty unless that array's rows are not dense.
    ScratchRegion loaded
    ScratchRegion stored

cdef struct ResampleJob:
    ResamplePlan* plan
    isize* tables
    View src
    View out

RESAMPLED_BAND = BAND_ROWS


def pack_resample_plan(ResamplePlan plan):
    return (<char*>&plan)[:sizeof(ResamplePlan)]


def resample(bytes plan, tables, src, out, ThreadPool pool):
    cdef ResampleJob job = ResampleJob(<ResamplePlan*><char*>plan, <isize*>get_address(tables),
                                       make_numeric_view(src), make_numeric_view(out, 1, True))
    if job.plan.merges:
        job.src.shape[X] *= job.src.shape[Y]
        job.out.shape[X] *= job.out.shape[Y]
        job.src.shape[Y] = job.out.shape[Y] = 1
    parallel_for(run_resample_task, &job, count_tiles(&job.plan.grid), pool)


cdef View make_dense_tile(ResamplePlan* plan, char* data, isize* sizes) noexcept nogil:
    cdef View tile = make_strided_view(data, plan.type, GRID_RANK, sizes, sizes)
    cdef isize[5] first = [X, Y, Z, C, N], last = [C, X, Y, Z, N]
    cdef isize pitch = tile.itemsize, axis, i
    for i in range(5):
        axis = last[i] if plan.channels_last else first[i]
        tile.strides[axis], pitch = pitch, pitch * sizes[axis]
    return tile


cdef void run_resample_task(void* context, isize task, char* scratch) noexcept nogil:
    cdef ResampleJob* job = <ResampleJob*>context
    cdef ResamplePlan* plan = job.plan
    cdef Tile tile = get_tile(&plan.grid, task), src_tile = tile, sizes
    cdef View out = slice_view(&job.out, GRID_RANK, tile.start, tile.size), result = out
    cdef View src, intermediate
    cdef Epilogue empty_epilogue = make_empty_epilogue()
    cdef Span* span
    cdef isize axis
    for axis in range(Z, X + 1):
        span = <Span*>(job.tables + plan.matrices[axis - Z].spans)
        span += tile.start[axis] // plan.grid.tile[axis]
        src_tile.start[axis], src_tile.size[axis] = span.first, span.count
    src = slice_view(&job.src, GRID_RANK, src_tile.start, src_tile.size)
    if plan.loaded.size:
        src = make_dense_tile(plan, scratch + plan.loaded.offset, src_tile.size)
        load_unpadded_tile(&job.src, &src_tile, src.data, src.strides, plan.type)
    if plan.stored.size:
        result = make_dense_tile(plan, scratch + plan.stored.offset, tile.size)
    if plan.intermediate.size:
        sizes = src_tile
        sizes.size[X] = tile.size[X]
        intermediate = make_dense_tile(plan, scratch + plan.intermediate.offset, sizes.size)
        resample_rows(job, &intermediate, &src, &tile, &src_tile, scratch)
        blend_tile(job, &result, &intermediate, &tile, &src_tile)
    else:
        resample_rows(job, &result, &src, &tile, &src_tile, scratch)
    if plan.stored.size:
        store_tile(&out, &result, &empty_epilogue, tile.start[C])


cdef inline RowTaps get_row_taps(ResampleJob* job, View* src, isize axis,
                                 isize position) noexcept nogil:
    cdef AxisMatrix* matrix = job.plan.matrices + (axis - Z)
    cdef isize* start = job.tables + matrix.starts + position
    return RowTaps(<Tap*>(job.tables + matrix.entries) + start[0], start[1] - start[0],
                   src.strides[axis])


cdef inline char* get_row_origin(View* src, Tile* src_tile, isize n, isize c) noexcept nogil:
    """The address of the row with index 0 on both outer axes, which may be outside the tile."""
    return (src.data + n * src.strides[N] + c * src.strides[C] - src_tile.start[Z] * src.strides[Z]
            - src_tile.start[Y] * src.strides[Y])


cdef RowMatrix make_row_matrix(ResampleJob* job, Tile* tile, isize pixel_size, bint is_periodic,
                               char* scratch) noexcept nogil:
    cdef ResamplePlan* plan = job.plan
    cdef RowMatrix matrix = RowMatrix(job.tables + plan.matrices[2].starts, job.tables
                                      + plan.matrices[2].entries, pixel_size, tile.size[X], 0)
    cdef isize itemsize = max(get_itemsize(plan.type), 4), first = tile.start[X]
    cdef ScratchRegion* regions = plan.permuted
    if is_periodic or plan.applies_rule:
        return matrix
    if not plan.listed[0].size:
        matrix.starts += first * pixel_size * itemsize // VECTOR if plan.permutes else first
        return matrix
    matrix.starts = <isize*>(scratch + plan.listed[0].offset)
    matrix.entries = scratch + plan.listed[1].offset
    list_taps(&plan.rule, Span(first, matrix.count), matrix.starts, <Tap*>matrix.entries)
    if plan.permutes:
        list_terms(matrix, itemsize, <isize*>(scratch + regions[0].offset),
                   <Term*>(scratch + regions[1].offset),
                   <Permutation*>(scratch + regions[2].offset))
        matrix.starts = <isize*>(scratch + regions[0].offset)
        matrix.entries = scratch + regions[1].offset
    return matrix


cdef void resample_rows(ResampleJob* job, View* dst, View* src, Tile* tile, Tile* src_tile,
                        char* scratch) noexcept nogil:
    """Resample along the last axis, after the outer axes unless `plan.intermediate` is used."""
    cdef ResamplePlan* plan = job.plan
    cdef isize pixel_size = dst.shape[C] if plan.channels_last else 1
    cdef isize itemsize = get_itemsize(plan.type)
    cdef isize skipped = src_tile.start[X] * pixel_size, n, c, z, y, filled = 0
    cdef Tap local[2]
    cdef Blend row = Blend(NULL, NULL, RowTaps(&local[0], 1, src.strides[Z]),
                           RowTaps(&local[1], 1, src.strides[Y]), src_tile.size[X] * pixel_size)
    cdef bint is_periodic = 0 < tile.start[X] // plan.grid.tile[X] <= plan.periodic_tiles
    cdef RowMatrix matrix = make_row_matrix(job, tile, pixel_size, is_periodic, scratch)
    cdef RowBand band
    cdef char* image
    if is_periodic:
        skipped = (<Span*>(job.tables + plan.matrices[2].spans))[1].first * pixel_size
    matrix.stop = skipped + row.count + (VECTOR // itemsize if plan.blends else 0)
    for z in range(2):
        set_real(local[z].weight, 1, itemsize)
    for n in range(dst.shape[N]):
        for c in range(dst.shape[C] // pixel_size):
            row.src, image = get_row_origin(src, src_tile, n, c), dst.data + n * dst.strides[N]
            for z in range(dst.shape[Z]):
                for y in range(dst.shape[Y]):
                    if plan.intermediate.size:
                        local[0].position, local[1].position = (src_tile.start[Z] + z,
                                                                src_tile.start[Y] + y)
                    else:
                        row.z = get_row_taps(job, src, Z, tile.start[Z] + z)
                        row.y = get_row_taps(job, src, Y, tile.start[Y] + y)
                    if plan.blends:
                        row.dst = scratch + plan.blended.offset + filled * plan.pitch
                        blend_into_scratch(row, src.type)
                    else:
                        row.dst = (row.src + row.z.taps.position * row.z.pitch
                                   + row.y.taps.position * row.y.pitch)
                    band.src[filled] = row.dst - skipped * itemsize
                    band.dst[filled] = (image + c * dst.strides[C] + z * dst.strides[Z]
                                        + y * dst.strides[Y])
                    if plan.applies_rule:
                        resample_unlisted(&plan.rule, band.dst[0],
                                          Span(tile.start[X], matrix.count), band.src[0],
                                          Span(src_tile.start[X], src_tile.size[X]))
                        continue
                    filled += 1
                    if filled == BAND_ROWS:
                        resample_band(plan, &band, BAND_ROWS, &matrix, dst.type)
                        filled = 0
    for y in range(filled):
        band.src[0], band.dst[0] = band.src[y], band.dst[y]
        resample_band(plan, &band, 1, &matrix, dst.type)


cdef inline void blend_into_scratch(Blend row, int type) noexcept nogil:
    if type == F32:
        blend_by_counts(row, F32)
    elif type == BF16:
        blend_by_counts(row, BF16)
    elif type == F16:
        blend_rows(<vf32*>NULL, row, F32, F16, False)
    else:
        blend_rows(<vf64*>NULL, row, F64, F64, False)


cdef inline void blend_by_counts(Blend row, int type) noexcept nogil:
    """Doubling and its transpose get unrolled loops."""
    if row.z.count == 1 and row.y.count == 2:
        blend_rows(<vf32*>NULL, specialize_counts(row, 1, 2), F32, type, False)
    elif row.y.count == 4:
        blend_rows(<vf32*>NULL, specialize_counts(row, row.z.count, 4), F32, type, False)
    else:
        blend_rows(<vf32*>NULL, row, F32, type, False)


cdef void blend_tile(ResampleJob* job, View* dst, View* src, Tile* tile,
                     Tile* src_tile) noexcept nogil:
    """Resample along the outer axes, from rows that have their final length."""
    if dst.type == F32:
        blend_planes(<vf32*>NULL, job, dst, src, tile, src_tile, F32)
    elif dst.type == BF16:
        blend_planes(<vf32*>NULL, job, dst, src, tile, src_tile, BF16)
    elif dst.type == F16:
        blend_planes(<vf32*>NULL, job, dst, src, tile, src_tile, F16)
    else:
        blend_planes(<vf64*>NULL, job, dst, src, tile, src_tile, F64)


cdef inline void blend_planes(real* type_tag, ResampleJob* job, View* dst, View* src, Tile* tile,
                              Tile* src_tile, int type) noexcept nogil:
    cdef isize pixel_size = dst.shape[C] if job.plan.channels_last else 1, n, c, z, y
    cdef isize* starts = job.tables + job.plan.matrices[1].starts + tile.start[Y]
    cdef isize height = dst.shape[Y], pitch = dst.strides[Y]
    cdef Blend row
    row.count = dst.shape[X] * pixel_size
    for n in range(dst.shape[N]):
        for c in range(dst.shape[C] // pixel_size):
            row.src = get_row_origin(src, src_tile, n, c)
            for z in range(dst.shape[Z]):
                row.dst = dst.data + n * dst.strides[N] + c * dst.strides[C] + z * dst.strides[Z]
                row.z = get_row_taps(job, src, Z, tile.start[Z] + z)
                row.y = get_row_taps(job, src, Y, tile.start[Y])
                for y in range(height):
                    row.y.count = starts[y + 1] - starts[y]
                    if row.y.count == row.z.count == 2:
                        blend_rows(type_tag, specialize_counts(row, 2, 2), type,
                                   get_float_type(lane_size(type_tag)), True)
                    elif row.y.count == 2 and row.z.count == 1:
                        blend_rows(type_tag, specialize_counts(row, 1, 2), type,
                                   get_float_type(lane_size(type_tag)), True)
                    else:
                        blend_rows(type_tag, row, type, get_float_type(lane_size(type_tag)), True)
                    row.dst, row.y.taps = row.dst + pitch, row.y.taps + row.y.count


cdef inline Blend specialize_counts(Blend row, isize z, isize y) noexcept nogil:
    """Set the tap counts to values that inlining makes compile-time constants."""
    row.z.count, row.y.count = z, y
    return row


cdef void resample_band(ResamplePlan* plan, RowBand* band, int rows, RowMatrix* matrix,
                        int type) noexcept nogil:
    """Resample a full band or one row. The output rows have element type `type`."""
    if plan.copies and not plan.permutes:
        gather_pixels(band, rows, matrix[0], get_itemsize(type))
    elif type == U8:
        resample_last_axis(<vf32*>NULL, band, rows, matrix[0], U8, True, True)
    elif type == U16:
        resample_last_axis(<vf32*>NULL, band, rows, matrix[0], U16, True, True)
    elif type == U32:
        resample_last_axis(<vf32*>NULL, band, rows, matrix[0], U32, True, True)
    elif type == U64:
        resample_last_axis(<vf64*>NULL, band, rows, matrix[0], U64, True, True)
    elif type == F32:
        resample_last_axis(<vf32*>NULL, band, rows, matrix[0], F32, plan.permutes, False)
    elif type == BF16:
        resample_last_axis(<vf32*>NULL, band, rows, matrix[0], BF16, plan.permutes, False)
    elif type == F16:
        resample_last_axis(<vf32*>NULL, band, rows, matrix[0], F16, plan.permutes, False)
    else:
        resample_last_axis(<vf64*>NULL, band, rows, matrix[0], F64, plan.permutes, False)


cdef inline void resample_last_axis(real* type_tag, RowBand* band, int rows, RowMatrix matrix,
                                    int type, bint permutes, bint copies) noexcept nogil:
    # A copy that no store can alias. A struct copy would stall on the stores that filled `band`.
    cdef RowBand local
    cdef int r
    for r in range(BAND_ROWS):
        local.dst[r], local.src[r] = band.dst[r], band.src[r]
    if permutes and rows == 1:
        permute_pixels(type_tag, local, 1, matrix, type, copies)
    elif permutes:
        permute_pixels(type_tag, local, BAND_ROWS, matrix, type, copies)
    elif rows == 1:
        interpolate_pixels(type_tag, local, 1, matrix, type)
    else:
        interpolate_pixels(type_tag, local, BAND_ROWS, matrix, type)
