# Direct convolution whose lanes are neighboring positions, which share a broadcast weight. A
# planar tile is one line of vectors. Its sums keep its pitches, and the store drops the halo.

cdef inline isize get_contiguous_bytes(View* outputs, isize* steps) noexcept nogil:
    """The bytes of a tile's plane if it is contiguous in both the input tile and the output."""
    cdef isize run = steps[X], i
    for i in reversed(range(X + 1)):
        if i != C and outputs.shape[i] > 1:
            if steps[i] != run or outputs.strides[i] != run:
                return 0
            run *= outputs.shape[i]
    return run


cdef void run_positions_forward(void* context, isize task, char* scratch) noexcept nogil:
    cdef DirectJob* job = <DirectJob*>context
    cdef DirectPlan* plan = &job.plan
    cdef Tile tile = get_tile(&plan.grid, task)
    cdef Epilogue epilogue = start_tile(job, &tile, task, scratch)
    cdef char* src_data = load_groups(job, &tile, scratch)
    cdef View full_view = get_tile_outputs(job, &tile, Span(0, tile.size[C])), outputs, sums
    cdef isize run = (get_contiguous_bytes(&full_view, plan.input.steps) if plan.writes_in_place
                      else 0)
    cdef isize group, i
    cdef Phase* phase
    cdef Gemm p = make_gemm()
    p.a_rows = <isize*>(scratch + plan.a_rows.offset)
    p.c_rows = <isize*>(scratch + plan.c_rows.offset)
    p.rows = p.run = tile.size[5]
    p.width = run or count_flat_vectors(&plan.input, tile.size, get_itemsize(plan.type)) * VECTOR
    p.bias, p.rows_are_channels = job.out.epilogue.bias, True
    list_offsets(p.a_rows, &p.rows, &plan.out_channel_stride, 1)
    for i in range(plan.phase_count):
        phase = get_phase(job, i)
        outputs = select_phase(job, full_view, phase)
        if is_empty(&outputs):
            continue
        sums = get_sums_view(job, &outputs, run > 0, scratch)
        list_offsets(p.c_rows, &p.rows, &sums.strides[C], 1)
        p.depth, p.b_steps = phase.gemm.count * plan.in_channels, job.steps + phase.gemm.steps
        p.a_steps = p.b_steps + p.depth
        for group in range(tile.size[C]):
            p.a = get_group_weights(job, &tile, group)
            p.channel = get_first_channel(job, &tile, group)
            p.b = src_data + group * plan.in_channels * plan.input.strides[C]
            p.c = sums.data + group * p.rows * sums.strides[C]
            run_gemm(&p, plan.type)
        store_sums(&outputs, &sums, &epilogue, get_first_channel(job, &tile, 0))


cdef void run_positions_gradient(void* context, isize task, char* scratch) noexcept nogil:
    """A stencil with runs of one tap. dy has the input tile's pitches, with zeros on the halo."""
    cdef Split split = start_split(<GradientJob*>context, task, scratch)
    cdef GradientPlan* plan = &split.job.plan
    cdef isize dy_size = split.block.size[1] * split.block.size[3] * plan.dy_strides[C]
    cdef Stencil s
    clear_planes(&split)
    while True:
        memset(scratch + plan.dy.offset, 0, dy_size if split.tiles_done < split.tiles.count else 0)
        if not load_next_tile(&split, X):
            break
        s = make_stencil(&plan.input, split.input, &split.dy, X)
        s.sizes[:] = [1, 1, 1, count_flat_vectors(&plan.input, split.tile.size, split.dy.itemsize)]
        s.limits[2], s.advance[2] = s.sizes[3], 1
        s.width = s.src_strides[3] = s.output_strides[3] = VECTOR
        add_stencil_sums(&split, &s, split.block.size[3])
    reduce_lanes(&split)
    write_block(&split)
