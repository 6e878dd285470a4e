# Code shared by the direct strategies for the weight gradient, which reduces over the outputs.
#
# The sum is split-K: a task sums one block of the weight over one split of the tiles. The plan
# fixes the splits and the caller adds them in order, so results do not depend on the thread count.

cdef struct GradientPlan:
    Grid grid  # (splits, groups, input channels of a group, output channels of a group)
    Grid tiles  # (n, 1, z, y, x)
    int strategy
    int type
    InputTile input
    bint dy_in_place  # if its lanes are contiguous
    isize taps
    isize tap_offsets  # in the plan's tables, for a GEMM
    StencilTaps stencil
    isize dy_strides[GRID_RANK]
    isize sum_strides[3]  # between groups, output channels and (input channel, tap) rows
    ScratchRegion dy
    ScratchRegion sums
    ScratchRegion tile_sums
    ScratchRegion lines
    ScratchRegion a_steps
    ScratchRegion b_steps
    ScratchRegion a_rows
    ScratchRegion c_rows

cdef struct GradientJob:
    GradientPlan plan
    Inputs src
    isize* tables
    View dy
    View out  # (splits, output channels, input channels of a group, z, y, x)
    InterruptState* interrupt

cdef struct Split:
    # A task's block of the weight, and its current tile.
    GradientJob* job
    char* scratch
    Tile block
    Span channels  # of the input
    Span tiles
    isize tiles_done
    Tile tile
    char* input
    View dy


def pack_gradient_plan(GradientPlan plan):
    return pack_bytes(&plan, sizeof(plan))


cdef Split start_split(GradientJob* job, isize task, char* scratch) noexcept nogil:
    cdef Grid* grid = &job.plan.grid
    cdef Split split
    cdef Tile block = get_tile(grid, task)
    split.job, split.scratch, split.block, split.tiles_done = job, scratch, block, 0
    split.channels = Span(block.start[1] * grid.extent[2] + block.start[2],
                          block.size[1] * block.size[2])
    split.tiles = get_partition(count_tiles(&job.plan.tiles), block.start[0], grid.extent[0])
    return split


cdef bint load_next_tile(Split* split, isize lane_axis) noexcept nogil:
    """Load the next tile of the input and of dy, or return False if there is none."""
    cdef GradientJob* job = split.job
    cdef GradientPlan* plan = &job.plan
    cdef Tile* tile = &split.tile
    if split.tiles_done == split.tiles.count or is_interrupted(job.interrupt):
        return False
    tile[0] = get_tile(&plan.tiles, split.tiles.first + split.tiles_done)
    split.tiles_done += 1
    split.input = load_input(&plan.input, &job.src, tile, split.channels, split.scratch, plan.type)
    tile.start[C] = split.block.start[1] * plan.grid.extent[3] + split.block.start[3]
    tile.size[C] = split.block.size[1] * split.block.size[3]
    if plan.dy_in_place and job.dy.strides[lane_axis] == job.dy.itemsize:
        split.dy = slice_view(&job.dy, 5, tile.start, tile.size)
    else:
        split.dy = load_unpadded_tile(&job.dy, tile, split.scratch + plan.dy.offset,
                                      plan.dy_strides, plan.type)
    return True


cdef void add_stencil_sums(Split* split, Stencil* s, isize out_channels) noexcept nogil:
    """Each tile has its own partial sum, which bounds the rounding error of a long split."""
    cdef GradientPlan* plan = &split.job.plan
    cdef isize groups = split.block.size[1], in_channels = split.block.size[2], group, out
    cdef isize size = groups * plan.sum_strides[0]
    cdef char* total = split.scratch + plan.sums.offset
    cdef char* sums = total if split.tiles_done == 1 else split.scratch + plan.tile_sums.offset
    set_taps(s, &plan.stencil, split.job.tables, in_channels, plan.taps * plan.sum_strides[2],
             split.scratch + plan.lines.offset)
    memset(sums, 0, size)
    for group in range(groups):
        for out in range(out_channels):
            s.outputs = split.dy.data + (group * out_channels + out) * split.dy.strides[C]
            s.weights = sums + group * plan.sum_strides[0] + out * plan.sum_strides[1]
            run_stencil(s, plan.type, True)
        s.src += in_channels * plan.input.strides[C]
    if sums != total:
        add_reals(total, sums, size, split.dy.itemsize)


cdef inline void clear_planes(Split* split) noexcept nogil:
    """Halo lanes are multiplied by a zero gradient, so they must not hold a stale NaN."""
    cdef ScratchRegion src_data = split.job.plan.input.buffer
    memset(split.scratch + src_data.offset, 0, src_data.size)


cdef void reduce_lanes(Split* split) noexcept nogil:
    """Reduce each vector of sums to one weight's gradient, when lanes held adjacent outputs."""
    cdef GradientPlan* plan = &split.job.plan
    cdef char* sums = split.scratch + plan.sums.offset
    cdef isize i
    for i in range(split.block.size[1] * plan.sum_strides[0] // VECTOR):
        if plan.type == F32:
            store_scalar(<vf32*>sums + i, reduce_add[vf32]((<vf32*>sums + i)[0]))
        else:
            store_scalar(<vf64*>sums + i, reduce_add[vf64]((<vf64*>sums + i)[0]))


cdef void write_block(Split* split) noexcept nogil:
    cdef GradientPlan* plan = &split.job.plan
    cdef View* out = &split.job.out
    cdef Tile* block = &split.block
    cdef isize out_channels = plan.grid.extent[3], row = plan.sum_strides[2]
    cdef isize sizes[6]
    cdef isize dst[6]
    cdef isize src[6]
    sizes[:] = [block.size[1], block.size[3], block.size[2], out.shape[3], out.shape[4],
                out.shape[5]]
    memcpy(dst, out.strides, sizeof(dst))
    dst[0] = out_channels * out.strides[1]
    src[:] = [plan.sum_strides[0], plan.sum_strides[1], row * plan.taps, row * sizes[4] * sizes[5],
              row * sizes[5], row]
    copy_box(out.data + block.start[0] * out.strides[0] + block.start[1] * dst[0]
             + block.start[3] * dst[1] + block.start[2] * dst[2], dst,
             split.scratch + plan.sums.offset, src, 6, sizes, out.itemsize)
