# The tile store: applies the epilogue to finished sums and converts them to the output's type and
# layout.
#
# This is one pass if both sides have the same type and contiguous rows. Otherwise the epilogue is
# applied in place, in cache, and `convert_box` writes the result.

cdef struct OutputPlan:
    ScratchRegion bias  # in the workspace
    MomentsPlan moments

cdef struct Output:
    View view
    Epilogue epilogue
    MomentsPlan* moments  # or NULL
    char* workspace


cdef Output make_output(out, post_ops, OutputPlan* plan, int type, ThreadPool pool) except *:
    """Describe an (N, C, *spatial) output whose sums have element type `type`.

    `post_ops` is a bias, or (bias, pointwise, residual, moments). Each may be None.
    """
    cdef Output result = Output(make_numeric_view(out, 1, True), make_empty_epilogue(), NULL,
                                pool.get_workspace())
    cdef View values, biases
    bias = post_ops
    if isinstance(post_ops, tuple):
        bias, pointwise, residual, moments = post_ops
        result.epilogue.pointwise = parse_pointwise(pointwise)
        if residual is not None:
            result.epilogue.has_residual = True
            result.epilogue.residual = (<uintptr_t>get_address(residual)
                                        - <uintptr_t>result.view.data)
        if moments is not None:
            result.moments = &plan.moments
    if bias is not None:
        values = make_numeric_view(bias, 0)
        biases = make_strided_view(result.workspace + plan.bias.offset, type, 1, values.shape,
                                   values.strides)
        biases.strides[0] = biases.itemsize
        memset(biases.data, 0, plan.bias.size)
        convert_view(&biases, &values)
        result.epilogue.bias = biases.data
    return result


cdef int run_tasks(Task task, void* job, isize tasks, Output* out, post_ops,
                   ThreadPool pool) except -1:
    """Run the tasks that fill `out`, then merge its moments if `post_ops` requests them."""
    touch_planes(&out.view, pool)
    parallel_for(task, job, tasks, pool)
    return merge_partial_moments(out.moments, out.workspace, tasks,
                                 post_ops[3]) if out.moments else 0


cdef Epilogue make_task_epilogue(Output* out, isize task, isize sample, isize channel,
                                 char* scratch) noexcept nogil:
    """The epilogue for a task whose outputs start at `sample` and `channel`."""
    cdef Epilogue epilogue = out.epilogue
    epilogue.sample = sample
    if out.moments:
        epilogue.moments = get_partial_moments(out.moments, out.workspace, task)
        init_partial_moments(epilogue.moments,
                             PartialMoments(out.moments, scratch, sample, channel))
    return epilogue


cdef void store_tile(View* dst, View* sums, Epilogue* epilogue, isize channel) noexcept nogil:
    """Store (n, c, z, y, x) `sums` that start at `channel`. `sums` is clobbered.

    Either its channels or its columns must be contiguous.
    """
    if is_identity(epilogue) and not epilogue.moments:
        convert_view(dst, sums)
        return
    cdef ElementBox elements = get_first_sample_box(dst, sums, channel)
    cdef bint one_pass = dst.type == sums.type and has_contiguous_rows(&elements)
    cdef View finished = (dst if one_pass else sums)[0]
    cdef isize n
    if not count_elements(&elements.box):
        return
    if not one_pass:
        elements = get_first_sample_box(sums, sums, channel)
    for n in range(epilogue.sample, epilogue.sample + sums.shape[N]):
        if one_pass or not epilogue.has_residual:
            apply_epilogue(elements, epilogue, n)
        else:
            apply_with_residual(&finished, dst, epilogue, n, channel)
        finished.data = elements.dst = elements.dst + finished.strides[N]
        elements.src += sums.strides[N]
    if not one_pass:
        convert_view(dst, sums)
    if not epilogue.moments:
        return
    if dst.type != sums.type:
        # A norm subtracts the mean from the rounded values, so the moments must use those too.
        convert_view(sums, dst)
    finished = (dst if one_pass else sums)[0]
    for n in range(epilogue.sample, epilogue.sample + sums.shape[N]):
        accumulate_output_moments(&finished, epilogue.moments, n, channel)
        finished.data += finished.strides[N]


cdef inline ElementBox get_first_sample_box(View* dst, View* sums, isize channel) noexcept nogil:
    """The box from `sums` to `dst` for the first sample."""
    return ElementBox(dst.data, sums.data, sums.type,
                      make_box(3, sums.shape + Z, dst.strides + Z, sums.strides + Z),
                      Step(sums.shape[C], dst.strides[C], sums.strides[C]), channel)


cdef void apply_with_residual(View* sums, View* out, Epilogue* epilogue, isize sample,
                              isize channel) noexcept nogil:
    """Three passes over one sample, for a residual whose type or layout differs from `sums`."""
    cdef Epilogue partial_epilogue = epilogue[0]
    cdef Box box = make_box(4, sums.shape + C, sums.strides + C, out.strides + C)
    cdef char* residual = (out.data + partial_epilogue.residual
                           + (sample - partial_epilogue.sample) * out.strides[N])
    partial_epilogue.has_residual, partial_epilogue.pointwise.activation = False, IDENTITY
    apply_epilogue(get_first_sample_box(sums, sums, channel), &partial_epilogue, sample)
    if out.type == sums.type:
        move_box(sums.data, residual, &box, sums.itemsize, sums.type)
    else:
        add_converted(sums.data, residual, out.type, &box)
    partial_epilogue.bias, partial_epilogue.activation_only = NULL, True
    partial_epilogue.pointwise.activation = epilogue.pointwise.activation
    apply_epilogue(get_first_sample_box(sums, sums, channel), &partial_epilogue, sample)


cdef void accumulate_output_moments(View* v, PartialMoments* partial, isize sample,
                                    isize channel) noexcept nogil:
    cdef char* pivots = partial.scratch + partial.plan.pivots.offset
    cdef bint channel_lanes = (v.shape[X] > 1 and v.strides[X] != v.itemsize
                               or (v.shape[C] > 1 and v.strides[C] == v.itemsize))
    if v.type == F32:
        accumulate_tile_moments(<vf32*>pivots, partial, v, sample, channel, channel_lanes)
    else:
        accumulate_tile_moments(<vf64*>pivots, partial, v, sample, channel, channel_lanes)
