# Depthwise convolution as a stencil along x, whose lanes are independent channels. They count as
# the output channels of one group. Dense channels-last input is read in place, even with padding.

cdef Stencil make_depthwise_stencil(InputTile* layout, View* src, char* src_data, Tile* tile,
                                    View* outputs) noexcept nogil:
    cdef Stencil s = make_stencil(layout, src_data, outputs, X)
    cdef isize i
    s.width, s.lanes_share_weights = outputs.shape[C] * outputs.itemsize, False
    s.prefetches = layout.prefetches
    for i in range(3 if layout.in_place else 0):
        s.first[i] = tile.start[Z + i] * layout.advance[i] - layout.before[i]
        s.src -= tile.start[Z + i] * layout.advance[i] * src.strides[Z + i]
        s.limits[i] = src.shape[Z + i]
    return s


cdef void run_depthwise_forward(void* context, isize task, char* scratch) noexcept nogil:
    cdef DirectJob* job = <DirectJob*>context
    cdef DirectPlan* plan = &job.plan
    cdef Tile tile = get_tile(&plan.grid, task)
    cdef Epilogue epilogue = start_tile(job, &tile, task, scratch)
    cdef char* src_data = load_input(&plan.input, &job.src, &tile,
                                     Span(tile.start[5], tile.size[5]), scratch, plan.type)
    cdef View outputs = get_tile_outputs(job, &tile, Span(0, 1)), part
    cdef View sums = get_sums_view(job, &outputs, plan.writes_in_place, scratch)
    cdef Stencil s
    cdef isize i
    for i in range(plan.phase_count):
        part = select_phase(job, sums, get_phase(job, i))
        s = make_depthwise_stencil(&plan.input, &job.src.plain.view, src_data, &tile, &part)
        set_taps(&s, &get_phase(job, i).stencil, job.tables, 1, 0, scratch + plan.lines.offset)
        s.weights, s.channel = get_group_weights(job, &tile, 0), tile.start[5]
        s.bias = job.out.epilogue.bias
        run_stencil(&s, plan.type, False)
    store_sums(&outputs, &sums, &epilogue, tile.start[5])


cdef void run_depthwise_gradient(void* context, isize task, char* scratch) noexcept nogil:
    cdef Split split = start_split(<GradientJob*>context, task, scratch)
    cdef Stencil s
    split.channels = Span(split.block.start[3], split.block.size[3])
    while load_next_tile(&split, C):
        s = make_depthwise_stencil(&split.job.plan.input, &split.job.src.plain.view, split.input,
                                   &split.tile, &split.dy)
        add_stencil_sums(&split, &s, 1)
    write_block(&split)
