# Unfold and fold. The planner partitions each axis's (tap, window) plane into blocks that read
# either the image linearly or padding. One block per axis forms a box for `move_box`, so borders
# need no code here. Tile loads use the same function.

cdef struct Block:
    isize tap
    isize taps
    isize first  # window
    isize count
    isize src  # the position that the first tap of the first window reads, or -1 for padding
    isize slope

cdef struct AxisMap:
    isize blocks  # offset in the plan's tables
    isize block_count
    isize window
    isize stride
    isize dilation

cdef struct Region:
    # A slice of the patches, (n, c, taps, windows). For a fold, image positions replace windows.
    isize start[VIEW_RANK]
    isize size[VIEW_RANK]


cdef Region get_tile_region(Tile* tile, AxisMap* maps) noexcept nogil:
    cdef Region region
    cdef isize i
    for i in range(2):
        region.start[i], region.size[i] = tile.start[i], tile.size[i]
    for i in range(3):
        region.start[Z + i], region.size[Z + i] = 0, maps[i].window
        region.start[5 + i], region.size[5 + i] = tile.start[Z + i], tile.size[Z + i]
    return region


cdef inline bint clip_block(Block* block, AxisMap* axis, Region* region, isize i,
                            bint folding) noexcept nogil:
    """Clip `block` to `region`, and return whether it is nonempty."""
    cdef isize start = region.start[5 + i], stop = start + region.size[5 + i]
    cdef isize skipped_taps = max(region.start[Z + i] - block.tap, 0), skipped = 0, kept
    if not folding:
        skipped, kept = max(start - block.first, 0), stop - block.first
    elif block.src < 0:
        return False
    elif block.taps > 1:
        kept = block.count  # The planner allows these only on an axis that it does not tile.
    elif block.slope == 0:
        kept = block.count if start <= block.src < stop else 0
    else:
        start, stop = start - block.src, stop - block.src
        if block.slope < 0:
            start, stop = 1 - stop, 1 - start
        skipped, kept = ceil_div(max(start, 0), axis.stride), ceil_div(max(stop, 0), axis.stride)
    block.taps = (min(block.taps, region.start[Z + i] + region.size[Z + i] - block.tap)
                  - skipped_taps)
    block.count = min(block.count, kept) - skipped
    block.tap += skipped_taps
    block.first += skipped
    block.src += block.slope * (skipped * axis.stride + skipped_taps * axis.dilation)
    return block.taps > 0 and block.count > 0


cdef struct Transfer:
    View* image
    char* patches  # the region's first element; for a fold, that of its first sample and channel
    isize* strides
    int type  # of the patches, to which unfolding converts. Folding converts to float32.
    AxisMap* maps
    isize* tables
    char* padding  # the padding value
    bint folding
    isize add_as  # or COPY
    isize parts  # lanes per element


ctypedef void (*BoxMover)(Transfer* t, Region* region, Block* blocks) noexcept nogil

cdef isize[3] NO_REPEATS = [1, 1, 1]


cdef void transfer_region(Transfer* t, Region* region) noexcept nogil:
    for_each_box(t, region, transfer_box)


cdef void for_each_box(Transfer* t, Region* region, BoxMover mover) noexcept nogil:
    cdef Block selected[3]
    for_each_block(t, region, mover, selected, 0)


cdef void for_each_block(Transfer* t, Region* region, BoxMover mover, Block* selected,
                         isize axis) noexcept nogil:
    cdef Block* blocks = <Block*>(t.tables + t.maps[axis].blocks)
    cdef isize i
    for i in range(t.maps[axis].block_count):
        selected[axis] = blocks[i]
        if clip_block(&selected[axis], &t.maps[axis], region, axis, t.folding):
            if axis < 2:
                for_each_block(t, region, mover, selected, axis + 1)
            else:
                mover(t, region, selected)


cdef inline bint is_padding(Block* blocks) noexcept nogil:
    return min(blocks[0].src, blocks[1].src, blocks[2].src) < 0


cdef inline Box make_spatial_box(Transfer* t, Region* region, Block* blocks, isize* spacing,
                                 char** image, char** patches) noexcept nogil:
    """The image-to-patches box for windows `spacing` apart. Sets both start addresses."""
    cdef isize is_unpadded = not is_padding(blocks), i, pitch, first
    cdef Box box
    box.rank = 0
    image[0] = t.image.data + compute_offset(region.start, t.image.strides, 2)
    patches[0] = t.patches
    for i in range(3):
        first = blocks[i].first - (0 if t.folding else region.start[5 + i])
        image[0] += blocks[i].src * t.image.strides[Z + i] * is_unpadded
        patches[0] += (blocks[i].tap - region.start[Z + i]) * t.strides[Z + i]
        patches[0] += first * t.strides[5 + i]
        pitch = t.image.strides[Z + i] * blocks[i].slope * is_unpadded
        add_step(&box, blocks[i].taps, t.strides[Z + i], pitch * t.maps[i].dilation)
        add_step(&box, blocks[i].count, t.strides[5 + i] * spacing[i], pitch * t.maps[i].stride)
    return box


cdef void transfer_box(Transfer* t, Region* region, Block* blocks) noexcept nogil:
    cdef bint folding = t.folding, converts = t.type != t.image.type
    cdef isize is_unpadded = not is_padding(blocks)
    cdef isize itemsize = get_itemsize(t.type) if converts else t.image.itemsize // t.parts, i
    cdef char* image
    cdef char* patches
    cdef Box box = make_spatial_box(t, region, blocks, NO_REPEATS, &image, &patches)
    for i in range(2):
        add_step(&box, region.size[i], t.strides[i], t.image.strides[i] * is_unpadded)
    add_step(&box, t.parts, itemsize, itemsize * is_unpadded)
    if folding:
        for i in range(box.rank):
            box.steps[i].dst, box.steps[i].src = box.steps[i].src, box.steps[i].dst
        if converts:
            add_converted(image, patches, t.type, &box)
        else:
            move_box(image, patches, &box, itemsize, t.add_as)
    elif converts and is_unpadded:
        convert_box(patches, t.type, image, t.image.type, &box)
    else:
        move_box(patches, image if is_unpadded else t.padding, &box, itemsize, COPY)


cdef inline void select_tap_slice(Region* region, Grid* taps, isize slice) noexcept nogil:
    """Restrict `region` to one slice of a window that is too large to copy at once."""
    cdef Tile selected = get_tile(taps, slice)
    cdef isize i
    for i in range(3):
        region.start[Z + i], region.size[Z + i] = selected.start[i], selected.size[i]


cdef struct PatchPlan:
    Grid grid
    Grid taps
    AxisMap maps[3]
    bint folding
    bint clears  # Some output positions of a fold are accumulated, or are in no window.
    isize add_as
    isize parts
    ScratchRegion sums  # float32, for a fold into a narrower type; or empty
    isize sum_strides[GRID_RANK]

cdef struct PatchJob:
    PatchPlan plan
    isize* tables
    View image
    View patches
    InterruptState* interrupt


def pack_patch_plan(PatchPlan plan):
    return (<char*>&plan)[:sizeof(PatchPlan)]


def run_patches(bytes plan, tables, image, patches, ThreadPool pool):
    """Unfold `image`, or fold into it if `plan.folding`."""
    cdef PatchJob job
    memcpy(&job.plan, <char*>plan, sizeof(PatchPlan))
    job.tables, job.interrupt = <isize*>get_address(tables), &pool.interrupt
    job.image = make_view(image, 1, job.plan.folding)
    job.patches = make_view(patches, 2, not job.plan.folding)
    parallel_for(run_patch_task, &job, count_tiles(&job.plan.grid), pool)


cdef void run_patch_task(void* context, isize task, char* scratch) noexcept nogil:
    cdef PatchJob* job = <PatchJob*>context
    cdef PatchPlan* plan = &job.plan
    cdef Tile tile = get_tile(&plan.grid, task)
    cdef Region region = get_tile_region(&tile, plan.maps)
    cdef View out, sums, image = job.image
    cdef Transfer t = Transfer(&image, NULL, &job.patches.strides[0], job.patches.type,
                               &plan.maps[0], job.tables, <char*>ZERO, plan.folding, plan.add_as,
                               plan.parts)
    cdef isize i
    if plan.folding:
        out = sums = slice_view(&job.image, 5, tile.start, tile.size)
    if plan.sums.size:
        image = sums = make_strided_view(scratch + plan.sums.offset, F32, 5, tile.size,
                                         plan.sum_strides)
        image.data -= compute_offset(tile.start, plan.sum_strides, 5)
    if plan.clears:
        sums.shape[5], sums.strides[5] = plan.parts, sums.itemsize // plan.parts
        zero_box(sums.data, 6, sums.shape, sums.strides, sums.strides[5])
    for i in range(count_tiles(&plan.taps)):
        if i and is_interrupted(job.interrupt):
            return
        select_tap_slice(&region, &plan.taps, i)
        t.patches = job.patches.data + compute_offset(region.start, t.strides,
                                                      5 if plan.folding else VIEW_RANK)
        transfer_region(&t, &region)
    if plan.sums.size:
        convert_view(&out, &sums)
