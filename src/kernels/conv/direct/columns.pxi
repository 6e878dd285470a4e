# Direct convolution as a stencil along y, whose lanes are neighboring columns that share a
# broadcast weight. Each output channel takes a separate pass over a planar tile.

cdef Stencil make_column_stencil(InputTile* layout, char* src_data, View* outputs) noexcept nogil:
    cdef Stencil s = make_stencil(layout, src_data, outputs, Y)
    s.width, s.sizes[2] = outputs.shape[X] * outputs.itemsize, 1
    return s


cdef void run_columns_forward(void* context, isize task, char* scratch) noexcept nogil:
    cdef DirectJob* job = <DirectJob*>context
    cdef DirectPlan* plan = &job.plan
    cdef Tile tile = get_tile(&plan.grid, task)
    cdef Epilogue epilogue = start_tile(job, &tile, task, scratch)
    cdef char* src_data = load_groups(job, &tile, scratch)
    cdef View full_view = get_tile_outputs(job, &tile, Span(0, tile.size[C])), outputs, sums
    cdef isize out_channels = tile.size[5], group, out, i
    cdef Stencil s
    for i in range(plan.phase_count):
        outputs = select_phase(job, full_view, get_phase(job, i))
        if is_empty(&outputs):
            continue
        sums = get_sums_view(job, &outputs, plan.writes_in_place, scratch)
        s = make_column_stencil(&plan.input, src_data, &sums)
        set_taps(&s, &get_phase(job, i).stencil, job.tables, plan.in_channels, plan.in_stride,
                 scratch + plan.lines.offset)
        s.bias = job.out.epilogue.bias
        for group in range(tile.size[C]):
            for out in range(out_channels):
                s.outputs = sums.data + (group * out_channels + out) * sums.strides[C]
                s.weights = get_group_weights(job, &tile, group) + out * plan.out_channel_stride
                s.channel = get_first_channel(job, &tile, group) + out
                run_stencil(&s, plan.type, False)
            s.src += plan.in_channels * plan.input.strides[C]
        store_sums(&outputs, &sums, &epilogue, get_first_channel(job, &tile, 0))


cdef void run_columns_gradient(void* context, isize task, char* scratch) noexcept nogil:
    cdef Split split = start_split(<GradientJob*>context, task, scratch)
    cdef Stencil s
    clear_planes(&split)
    while load_next_tile(&split, X):
        s = make_column_stencil(&split.job.plan.input, split.input, &split.dy)
        add_stencil_sums(&split, &s, split.block.size[3])
    reduce_lanes(&split)
    write_block(&split)
