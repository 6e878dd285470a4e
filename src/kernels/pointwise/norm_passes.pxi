# A norm's two passes over a tile: one sums each channel, and one applies the affine step.
#
# A dense array is used in place. Any other is staged through the L1 cache, one block at a time.
# With channels last, `repeat` pixels form one row, so that few channels still fill the vectors, and
# each array of per-channel values is repeated to match.

cdef enum:
    NORM_X, NORM_DY, NORM_OUT

cdef struct NormBlocks:
    int type  # the compute type
    int storage_type  # the type that blocks hold
    bint channels_last
    bint has_short_runs  # a tile has few elements from each of many samples
    isize repeat
    isize block[GRID_RANK]
    isize strides[GRID_RANK]  # of a block in scratch
    ScratchRegion staged[3]  # empty for an array that is used in place

cdef struct NormPass:
    NormBlocks* blocks
    View* arrays
    char* scratch


cdef inline Grid get_block_grid(NormPass* norm_pass, Tile* tile) noexcept nogil:
    cdef Grid grid
    memcpy(grid.extent, tile.size, sizeof(grid.extent))
    memcpy(grid.tile, norm_pass.blocks.block, sizeof(grid.tile))
    return grid


cdef inline Tile get_block(Grid* grid, isize index, Tile* tile) noexcept nogil:
    cdef Tile block = get_tile(grid, index)
    cdef isize axis
    for axis in range(GRID_RANK):
        block.start[axis] += tile.start[axis]
    return block


cdef inline Runs get_block_runs(NormPass* norm_pass, int array_index, Tile* block) noexcept nogil:
    """The memory of a block, staged if needed: samples, then channels or rows of pixels."""
    cdef NormBlocks* blocks = norm_pass.blocks
    cdef View* array = norm_pass.arrays + array_index
    cdef Runs runs = Runs(get_element_address(array, block.start), array.strides[N],
                          array.strides[C], 0)
    cdef isize pitch = array.shape[C] * array.itemsize
    if blocks.staged[array_index].size:
        runs = Runs(norm_pass.scratch + blocks.staged[array_index].offset, blocks.strides[N],
                    blocks.strides[C], 0)
        pitch = blocks.strides[X]
        if array_index != NORM_OUT:
            load_unpadded_tile(array, block, runs.data, blocks.strides, blocks.storage_type)
    if blocks.channels_last:
        runs.inner = blocks.repeat * pitch
        runs.prefetch_offset = SUMMED_ROWS * runs.inner
    else:
        runs.prefetch_offset = (blocks.block[N] * runs.outer if blocks.has_short_runs
                                else ROW_PREFETCH)
    return runs


cdef inline Runs offset_runs(Runs runs, isize outer, isize inner) noexcept nogil:
    runs.data += outer * runs.outer + inner * runs.inner
    return runs


cdef inline isize count_positions(Tile* tile) noexcept nogil:
    return tile.size[Z] * tile.size[Y] * tile.size[X]


cdef inline void repeat_channels(char* values, isize size, isize repeat) noexcept nogil:
    cdef isize processed = size
    while processed < size * repeat:
        memcpy(values + processed, values, min(processed, size * repeat - processed))
        processed *= 2


cdef void sum_channels(NormPass* norm_pass, Tile* tile, char* pivots, ChannelSums sums,
                       bint paired) noexcept nogil:
    """Sum the deviations of x, and their squares or, if `paired`, their products with dy."""
    cdef NormBlocks* blocks = norm_pass.blocks
    cdef isize itemsize = get_itemsize(blocks.type), channels = tile.size[C], i, c, k
    cdef double* arrays[3]
    cdef Grid grid = get_block_grid(norm_pass, tile)
    cdef Tile block
    cdef Runs x, dy
    cdef ChannelSums local
    arrays[0], arrays[1], arrays[2] = sums.deviations, sums.products, sums.paired
    repeat_channels(pivots, channels * itemsize, blocks.repeat)
    for k in range(2 + paired):
        memset(arrays[k], 0, channels * blocks.repeat * sizeof(double) + 2 * VECTOR)
    for i in range(count_tiles(&grid)):
        block = get_block(&grid, i, tile)
        x = get_block_runs(norm_pass, NORM_X, &block)
        dy = get_block_runs(norm_pass, NORM_DY, &block) if paired else x
        c = block.start[C] - tile.start[C]
        local = ChannelSums(arrays[0] + c, arrays[1] + c, arrays[2] + c)
        if blocks.storage_type == F64:
            sum_block(<vf64*>(pivots + c * itemsize), local, x, dy, blocks, &block, F64, paired)
        elif blocks.storage_type == F32:
            sum_block(<vf32*>(pivots + c * itemsize), local, x, dy, blocks, &block, F32, paired)
        elif blocks.storage_type == F16:
            sum_block(<vf32*>(pivots + c * itemsize), local, x, dy, blocks, &block, F16, paired)
        else:
            sum_block(<vf32*>(pivots + c * itemsize), local, x, dy, blocks, &block, BF16, paired)
    for k in range(2 + paired):
        for i in range(1, blocks.repeat):
            for c in range(channels):
                arrays[k][c] += arrays[k][i * channels + c]


cdef inline void sum_block(real* pivots, ChannelSums sums, Runs x, Runs dy, NormBlocks* blocks,
                           Tile* block, int type, bint paired) noexcept nogil:
    cdef isize position_count = count_positions(block), channels = block.size[C], n, last, rows
    cdef isize count
    cdef isize full_count = position_count // blocks.repeat
    cdef isize remainder = position_count % blocks.repeat
    cdef Runs first, second
    if not blocks.channels_last and paired:
        sum_planes(pivots, sums, x, dy, block.size[N], channels, position_count, type, True)
    elif not blocks.channels_last:
        sum_planes(pivots, sums, x, dy, block.size[N], channels, position_count, type, False)
    for n in range(block.size[N] if blocks.channels_last else 0):
        for last in range(1 + (remainder > 0)):
            first = offset_runs(x, n, last * full_count)
            second = offset_runs(dy, n, last * full_count)
            rows = 1 if last else full_count
            count = (remainder if last else blocks.repeat) * channels
            if paired:
                sum_columns(pivots, sums, first, second, rows, count, type, True)
            else:
                sum_columns(pivots, sums, first, second, rows, count, type, False)


cdef void apply_affine(NormPass* norm_pass, Tile* tile, Affine affine, int src,
                       bint paired) noexcept nogil:
    """Apply `affine` to array `src` and, if `paired`, to dy."""
    cdef NormBlocks* blocks = norm_pass.blocks
    cdef isize itemsize = get_itemsize(blocks.type), i, c
    cdef char* arrays[5]
    cdef Grid grid = get_block_grid(norm_pass, tile)
    cdef Tile block
    cdef Runs x, dy, dst
    cdef View out, result
    cdef Affine local
    cdef Epilogue empty_epilogue = make_empty_epilogue()
    arrays[0], arrays[1], arrays[2] = affine.center, affine.scale, affine.shift
    arrays[3], arrays[4] = affine.slope, affine.gain
    for i in range(5 if paired else 3):
        repeat_channels(arrays[i], tile.size[C] * itemsize, blocks.repeat)
    for i in range(count_tiles(&grid)):
        block = get_block(&grid, i, tile)
        x, dst = get_block_runs(norm_pass, src, &block), get_block_runs(norm_pass, NORM_OUT, &block)
        dy = get_block_runs(norm_pass, NORM_DY, &block) if paired else x
        c = (block.start[C] - tile.start[C]) * itemsize
        local = Affine(arrays[0] + c, arrays[1] + c, arrays[2] + c, arrays[3] + c, arrays[4] + c)
        if blocks.storage_type == F64:
            apply_affine_block(<vf64*>NULL, local, dst, x, dy, blocks, &block, F64, paired)
        elif blocks.storage_type == F32:
            apply_affine_block(<vf32*>NULL, local, dst, x, dy, blocks, &block, F32, paired)
        elif blocks.storage_type == F16:
            apply_affine_block(<vf32*>NULL, local, dst, x, dy, blocks, &block, F16, paired)
        else:
            apply_affine_block(<vf32*>NULL, local, dst, x, dy, blocks, &block, BF16, paired)
        if blocks.staged[NORM_OUT].size:
            out = slice_view(norm_pass.arrays + NORM_OUT, GRID_RANK, block.start, block.size)
            result = make_strided_view(dst.data, blocks.storage_type, GRID_RANK, block.size,
                                       blocks.strides)
            store_tile(&out, &result, &empty_epilogue, block.start[C])


cdef inline void apply_affine_block(real* type_tag, Affine affine, Runs dst, Runs x, Runs dy,
                                    NormBlocks* blocks, Tile* block, int type,
                                    bint paired) noexcept nogil:
    cdef isize position_count = count_positions(block), channels = block.size[C], n, last, runs
    cdef isize count
    cdef isize full_count = position_count // blocks.repeat
    cdef isize remainder = position_count % blocks.repeat
    cdef bint channel_lanes = blocks.channels_last
    cdef Runs dst_runs, first, second
    for n in range(block.size[N]):
        for last in range(1 + (remainder > 0)):
            dst_runs = offset_runs(dst, n, last * full_count)
            first = offset_runs(x, n, last * full_count)
            second = offset_runs(dy, n, last * full_count)
            runs = 1 if last else full_count
            count = (remainder if last else blocks.repeat) * channels
            if channel_lanes and paired:
                apply_affine_runs(type_tag, affine, dst_runs, first, second, runs, count, True,
                                  type, True)
            elif channel_lanes:
                apply_affine_runs(type_tag, affine, dst_runs, first, second, runs, count, True,
                                  type, False)
            elif paired:
                apply_affine_runs(type_tag, affine, dst_runs, first, second, channels,
                                  position_count, False, type, True)
            else:
                apply_affine_runs(type_tag, affine, dst_runs, first, second, channels,
                                  position_count, False, type, False)
