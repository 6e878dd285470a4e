# Applies an epilogue or a prologue to the elements of one sample, in place or out of place.

cdef struct ElementBox:
    # A box whose `src` and `dst` have the same type. `box` excludes the `channels` step.
    char* dst
    char* src
    int type
    Box box
    Step channels
    isize first_channel


cdef inline bint has_channel_lanes(ElementBox* elements) noexcept nogil:
    cdef isize itemsize = get_itemsize(elements.type)
    return (elements.channels.size > 1
            and elements.channels.dst == elements.channels.src == itemsize)


cdef bint has_contiguous_rows(ElementBox* elements) noexcept nogil:
    """Whether `src` and `dst` are contiguous along a common axis. Sorts the box's steps."""
    cdef Box* box = &elements.box
    cdef isize itemsize = get_itemsize(elements.type)
    sort_steps(box, False)
    return has_channel_lanes(elements) or (box.rank and box.steps[box.rank - 1].dst
                                           == box.steps[box.rank - 1].src == itemsize)


cdef void apply_epilogue(ElementBox elements, Epilogue* epilogue, isize sample) noexcept nogil:
    """A box without contiguous rows is processed one element at a time."""
    cdef isize counters[BOX_RANK]
    cdef Box* box = &elements.box
    cdef Epilogue local = epilogue[0]
    cdef bint is_dense = has_contiguous_rows(&elements)
    cdef bint channel_lanes = has_channel_lanes(&elements)
    cdef isize count = elements.channels.size, first = elements.first_channel, c
    if not channel_lanes:
        count = pop_step(box, box.rank - 1 if is_dense else -1).size
    cdef Step rows = pop_step(box, box.rank - 1)
    memset(counters, 0, sizeof(counters))
    if local.pointwise.coefficients:
        local.pointwise.coefficients += sample * local.pointwise.sample_pitch
    for c in range(first, first + (1 if channel_lanes else elements.channels.size)):
        while True:
            if elements.type == F32:
                dispatch_epilogue_rows(<vf32*>elements.dst, <vf32*>elements.src, rows, count,
                                       &local, c, channel_lanes)
            else:
                dispatch_epilogue_rows(<vf64*>elements.dst, <vf64*>elements.src, rows, count,
                                       &local, c, channel_lanes)
            if not advance_box(box, counters, &elements.dst, &elements.src):
                break
        elements.dst = elements.dst + elements.channels.dst
        elements.src = elements.src + elements.channels.src


cdef void dispatch_epilogue_rows(real* dst, real* src, Step rows, isize count, Epilogue* epilogue,
                                 isize channel, bint channel_lanes) noexcept nogil:
    """Specialized for a bias alone, and for ReLU and leaky ReLU with channel lanes."""
    cdef int activation = epilogue.pointwise.activation
    cdef bint is_common = real is vf32 and channel_lanes and not epilogue.pointwise.opcode_count
    if not epilogue.pointwise.coefficients and channel_lanes:
        apply_epilogue_rows(dst, src, rows, count, epilogue[0], channel, True, False, IDENTITY,
                            False)
    elif not epilogue.pointwise.coefficients:
        apply_epilogue_rows(dst, src, rows, count, epilogue[0], channel, False, False, IDENTITY,
                            False)
    elif is_common and activation == LEAKY_RELU:
        apply_epilogue_rows(dst, src, rows, count, epilogue[0], channel, True, True, LEAKY_RELU,
                            False)
    elif is_common and activation == RELU:
        apply_epilogue_rows(dst, src, rows, count, epilogue[0], channel, True, True, RELU, False)
    else:
        apply_epilogue_rows(dst, src, rows, count, epilogue[0], channel, channel_lanes, True,
                            activation, True)


cdef inline void apply_epilogue_rows(real* dst, real* src, Step rows, isize count,
                                     Epilogue epilogue, isize channel, bint channel_lanes,
                                     bint has_coefficients, int activation,
                                     bint has_arithmetic) noexcept nogil:
    cdef isize lanes = VECTOR // lane_size(dst), size = count * lane_size(dst), _row, v
    cdef isize full_count = size // VECTOR, remainder = size % VECTOR
    cdef isize prefetch_row_count = ceil_div(ROW_PREFETCH, size) if size < ROW_PREFETCH else 0
    cdef Step prefetch_step = Step(0, prefetch_row_count * rows.dst or ROW_PREFETCH,
                                   prefetch_row_count * rows.src or ROW_PREFETCH)
    for _row in range(rows.size):
        for v in range(full_count):
            apply_epilogue_vector(dst + v, src + v, VECTOR, prefetch_step, &epilogue,
                                  channel + channel_lanes * v * lanes, channel_lanes,
                                  has_coefficients, activation, has_arithmetic)
        if remainder:
            apply_epilogue_vector(dst + full_count, src + full_count, remainder, prefetch_step,
                                  &epilogue, channel + channel_lanes * full_count * lanes,
                                  channel_lanes, has_coefficients, activation, has_arithmetic)
        dst, src = add_offset(dst, rows.dst), add_offset(src, rows.src)


cdef inline void apply_epilogue_vector(real* dst, real* src, isize size, Step prefetch_step,
                                       Epilogue* epilogue, isize channel, bint channel_lanes,
                                       bint has_coefficients, int activation,
                                       bint has_arithmetic) noexcept nogil:
    cdef real value = load(src, size)
    cdef real coefficients[4]
    cdef int i
    add_bias(&value, 1, 1, epilogue.bias, channel, channel_lanes)
    if has_coefficients:
        for i in range(4):
            coefficients[i] = load_channel_values(
                <real*>(epilogue.pointwise.coefficients + i * epilogue.pointwise.coefficient_pitch),
                channel, channel_lanes)
        if not epilogue.activation_only:
            value = ((value - coefficients[<int>CENTER]) * coefficients[<int>SCALE]
                     + coefficients[<int>SHIFT])
            if has_arithmetic:
                value = apply_arithmetic(value, &epilogue.pointwise, channel, channel_lanes)
        if epilogue.has_residual:
            value = value + load(add_offset(dst, epilogue.residual), size)
            prefetch(<char*>dst + epilogue.residual + prefetch_step.dst)
        value = apply_activation(value, coefficients[<int>SLOPE], activation)
        prefetch(<char*>src + prefetch_step.src)
    store(dst, value, size)
    prefetch(<char*>dst + prefetch_step.dst)
