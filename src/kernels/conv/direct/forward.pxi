# Code shared by the direct strategies, forward and transposed. A task sums one tile of outputs,
# either directly into the output or in scratch, from which it is stored.
#
# A transposed convolution is a stride-1 one for each phase of its stride, each with its own taps.
# The tile then counts steps of the stride, and the phases interleave in the output.

cdef struct GemmTaps:
    isize count
    isize offsets  # in the plan's tables: each tap's offset in the input tile, then in the weights
    isize steps  # in the workspace: both offsets for each (channel, tap)

cdef struct Phase:
    isize offset[3]
    GemmTaps gemm
    StencilTaps stencil

cdef struct Packing:
    # Weights copied to the workspace, in rows of whole vectors.
    bint packs  # or they are read in place
    Grid grid
    isize strides[GRID_RANK]
    ScratchRegion weights

cdef struct DirectPlan:
    Grid grid  # (n, groups, z, y, x, output channels of a group)
    int strategy
    int type
    InputTile input
    Packing packing
    isize in_channels  # of a group
    isize out_stride[3]
    isize phases  # offset in the plan's tables
    isize phase_count
    isize group_stride  # in the weights
    isize in_stride
    isize out_channel_stride
    bint taps_inside  # A GEMM steps through a channel's taps before the next channel.
    bint writes_in_place
    isize sum_strides[5]
    ScratchRegion sums
    ScratchRegion a_rows
    ScratchRegion c_rows
    ScratchRegion lines
    ScratchRegion steps  # in the workspace
    OutputPlan output

cdef struct DirectJob:
    DirectPlan plan
    Inputs src
    isize* tables
    Output out
    char* weight
    isize* steps


def pack_direct_plan(DirectPlan plan):
    return pack_bytes(&plan, sizeof(plan))


def pack_phase(Phase phase):
    return pack_words(&phase, sizeof(phase))


cdef char* pack_weights(DirectPlan* plan, weight, ThreadPool pool) except NULL:
    """`weight` is (groups, input channels, z, y, x, output channels)."""
    cdef Packing* packing = &plan.packing
    cdef View dst = make_strided_view(pool.get_workspace() + packing.weights.offset, plan.type,
                                      GRID_RANK, packing.grid.extent, packing.strides)
    cdef CopyJob job = CopyJob(packing.grid, dst, make_numeric_view(weight, 0))
    if dst.shape[5] * dst.itemsize % VECTOR:
        memset(dst.data, 0, packing.weights.size)
    parallel_for(run_copy_task, &job, count_tiles(&job.grid), pool)
    return dst.data


cdef void list_steps(DirectJob* job) noexcept nogil:
    """Computed per call, since these offsets would be larger than the rest of the plan."""
    cdef DirectPlan* plan = &job.plan
    cdef isize channels = plan.in_channels, i, side, tap, channel, stride
    cdef GemmTaps* taps
    cdef isize* offsets
    cdef isize* steps
    for i in range(plan.phase_count):
        taps = &get_phase(job, i).gemm
        for side in range(2):
            offsets = job.tables + taps.offsets + side * taps.count
            steps = job.steps + taps.steps + side * taps.count * channels
            stride = plan.in_stride if side else plan.input.strides[C]
            if plan.taps_inside:
                for channel in range(channels):
                    for tap in range(taps.count):
                        steps[channel * taps.count + tap] = channel * stride + offsets[tap]
            else:
                for tap in range(taps.count):
                    for channel in range(channels):
                        steps[tap * channels + channel] = channel * stride + offsets[tap]


cdef inline Phase* get_phase(DirectJob* job, isize index) noexcept nogil:
    return <Phase*>(job.tables + job.plan.phases) + index


cdef inline isize get_first_channel(DirectJob* job, Tile* tile, isize group) noexcept nogil:
    return (tile.start[C] + group) * job.plan.grid.extent[5] + tile.start[5]


cdef inline char* get_group_weights(DirectJob* job, Tile* tile, isize group) noexcept nogil:
    return (job.weight + (tile.start[C] + group) * job.plan.group_stride
            + tile.start[5] * job.plan.out_channel_stride)


cdef inline char* load_groups(DirectJob* job, Tile* tile, char* scratch) noexcept nogil:
    cdef isize in_channels = job.plan.in_channels
    return load_input(&job.plan.input, &job.src, tile,
                      Span(tile.start[C] * in_channels, tile.size[C] * in_channels), scratch,
                      job.plan.type)


cdef View get_tile_outputs(DirectJob* job, Tile* tile, Span groups) noexcept nogil:
    """The tile's outputs in some of its groups, over every phase."""
    cdef Tile box = tile[0]
    cdef isize i
    box.start[C] = get_first_channel(job, tile, groups.first)
    box.size[C] = groups.count * tile.size[5]
    for i in range(Z, X + 1):
        box.start[i] *= job.plan.out_stride[i - Z]
        box.size[i] = min(tile.size[i] * job.plan.out_stride[i - Z],
                          job.out.view.shape[i] - box.start[i])
    return slice_view(&job.out.view, 5, box.start, box.size)


cdef View select_phase(DirectJob* job, View outputs, Phase* phase) noexcept nogil:
    cdef isize stride, i
    for i in range(3):
        stride = job.plan.out_stride[i]
        outputs.data += phase.offset[i] * outputs.strides[Z + i]
        outputs.shape[Z + i] = ceil_div(max(outputs.shape[Z + i] - phase.offset[i], 0), stride)
        outputs.strides[Z + i] *= stride
    return outputs


cdef inline bint is_empty(View* v) noexcept nogil:
    return not (v.shape[Z] and v.shape[Y] and v.shape[X])


cdef inline View get_sums_view(DirectJob* job, View* outputs, bint in_place,
                               char* scratch) noexcept nogil:
    if in_place:
        return outputs[0]
    return make_strided_view(scratch + job.plan.sums.offset, job.plan.type, 5, outputs.shape,
                             job.plan.sum_strides)


cdef inline Epilogue start_tile(DirectJob* job, Tile* tile, isize task,
                                char* scratch) noexcept nogil:
    """The post-ops that remain after the microkernel has added the bias in registers."""
    cdef Epilogue epilogue = make_task_epilogue(&job.out, task, tile.start[N],
                                                get_first_channel(job, tile, 0), scratch)
    epilogue.bias = NULL
    return epilogue


cdef inline void store_sums(View* outputs, View* sums, Epilogue* epilogue,
                            isize channel) noexcept nogil:
    """Store sums from scratch. Sums that were computed in the output are already final."""
    if sums.data != outputs.data:
        store_tile(outputs, sums, epilogue, channel)
