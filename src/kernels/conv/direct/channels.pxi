# Direct convolution as an indirect GEMM whose lanes are output channels, which share a broadcast
# input. The phases of a tile interleave before they are stored.

cdef void run_channels_forward(void* context, isize task, char* scratch) noexcept nogil:
    cdef DirectJob* job = <DirectJob*>context
    cdef DirectPlan* plan = &job.plan
    cdef Tile tile = get_tile(&plan.grid, task)
    cdef Epilogue epilogue = start_tile(job, &tile, task, scratch)
    cdef char* src_data = load_groups(job, &tile, scratch)
    cdef isize width = tile.size[5] * get_itemsize(plan.type), group, i
    cdef View outputs, sums, part
    cdef Phase* phase
    cdef Gemm p = make_gemm()
    p.a_rows = <isize*>(scratch + plan.a_rows.offset)
    p.c_rows = <isize*>(scratch + plan.c_rows.offset)
    p.width = width if plan.writes_in_place else round_up_to_vector(width)
    p.bias = job.out.epilogue.bias
    for group in range(tile.size[C]):
        outputs = get_tile_outputs(job, &tile, Span(group, 1))
        sums = get_sums_view(job, &outputs, plan.writes_in_place, scratch)
        p.a = src_data + group * plan.in_channels * plan.input.strides[C]
        p.b, p.channel = get_group_weights(job, &tile, group), get_first_channel(job, &tile, group)
        for i in range(plan.phase_count):
            phase = get_phase(job, i)
            part = select_phase(job, sums, phase)
            if is_empty(&part):
                continue
            p.rows, p.run = list_positions(p.a_rows, part.shape, plan.input.steps), part.shape[X]
            list_positions(p.c_rows, part.shape, part.strides)
            p.c, p.depth = part.data, phase.gemm.count * plan.in_channels
            p.a_steps = job.steps + phase.gemm.steps
            p.b_steps = p.a_steps + p.depth
            run_gemm(&p, plan.type)
        store_sums(&outputs, &sums, &epilogue, p.channel)


cdef void run_channels_gradient(void* context, isize task, char* scratch) noexcept nogil:
    cdef Split split = start_split(<GradientJob*>context, task, scratch)
    cdef GradientPlan* plan = &split.job.plan
    cdef isize* tap_offsets = split.job.tables + plan.tap_offsets
    cdef isize in_channels = split.block.size[2], out_channels = split.block.size[3]
    cdef isize itemsize = get_itemsize(plan.type)
    cdef isize channel_step = plan.input.strides[C], group, tap, channel, row
    cdef bint channels_inside = channel_step == itemsize
    cdef Gemm p = make_gemm()
    p.a_rows = <isize*>(scratch + plan.a_rows.offset)
    p.c_rows = <isize*>(scratch + plan.c_rows.offset)
    p.a_steps = <isize*>(scratch + plan.a_steps.offset)
    p.b_steps = <isize*>(scratch + plan.b_steps.offset)
    p.rows, p.run = in_channels * plan.taps, in_channels if channels_inside else 1
    p.width = round_up_to_vector(out_channels * itemsize)
    # Rows follow the tile's order, so that a block of them reads few cache lines.
    for tap in range(plan.taps):
        for channel in range(in_channels):
            row = tap * in_channels + channel if channels_inside else channel * plan.taps + tap
            p.a_rows[row] = tap_offsets[tap] + channel * channel_step
            p.c_rows[row] = (channel * plan.taps + tap) * plan.sum_strides[2]
    while load_next_tile(&split, C):
        p.depth = list_positions(p.a_steps, split.tile.size, plan.input.steps)
        list_positions(p.b_steps, split.tile.size, split.dy.strides)
        for group in range(split.block.size[1]):
            p.a = split.input + group * in_channels * channel_step
            p.b = split.dy.data + group * out_channels * split.dy.strides[C]
            p.c = scratch + plan.sums.offset + group * plan.sum_strides[0]
            run_gemm(&p, plan.type)
        p.accumulates = True
    write_block(&split)
