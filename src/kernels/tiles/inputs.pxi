# A convolution's input as a channel concatenation of segments, each with optional upsampling and
# prologue. The tile load assembles them, and the padding stays zero.

cdef struct InputSegment:
    View view
    Span channels
    isize repeats[3]
    Epilogue prologue

cdef struct Inputs:
    Input plain  # the only array, or the first
    InputSegment* segments
    isize count  # 0 for a plain array

cdef struct SegmentTransfer:
    Transfer transfer
    InputSegment* segment


cdef object read_inputs(Inputs* inputs, value, tables):
    """Parse an array, or an (array, repeats, prologue) per segment. Keep the result alive."""
    if not isinstance(value, list):
        inputs[0] = Inputs(make_zero_padded_input(value, tables), NULL, 0)
        return None
    cdef bytearray buffer = bytearray(len(value) * sizeof(InputSegment))
    cdef InputSegment* segment = <InputSegment*><char*>buffer
    cdef isize first = 0
    inputs[0] = Inputs(make_zero_padded_input(value[0][0], tables), segment, len(value))
    for array, repeats, prologue in value:
        segment.view, segment.repeats = make_numeric_view(array), repeats
        segment.channels = Span(first, segment.view.shape[C])
        segment.prologue.pointwise = parse_pointwise(prologue)
        first, segment = first + segment.view.shape[C], segment + 1
    return buffer


cdef void load_inputs(Inputs* inputs, AxisMap* maps, Region* region, char* dst, isize* strides,
                      int type) noexcept nogil:
    if not inputs.count:
        load_tile(&inputs.plain, maps, region, dst, strides, type)
        return
    cdef Region segment_region = region[0]
    cdef isize start, stop, i
    cdef SegmentTransfer t
    for i in range(inputs.count):
        t.segment = inputs.segments + i
        start = max(region.start[C], t.segment.channels.first)
        stop = min(region.start[C] + region.size[C],
                   t.segment.channels.first + t.segment.channels.count)
        if start < stop:
            segment_region.start[C] = start - t.segment.channels.first
            segment_region.size[C] = stop - start
            t.transfer = Transfer(&t.segment.view, dst + (start - region.start[C]) * strides[C],
                                  strides, type, maps, inputs.plain.tables, <char*>ZERO, False,
                                  COPY, 1)
            for_each_box(&t.transfer, &segment_region, load_segment_box)


cdef void load_segment_box(Transfer* t, Region* region, Block* blocks) noexcept nogil:
    if is_padding(blocks):
        transfer_box(t, region, blocks)
    else:
        split_repeats(<SegmentTransfer*>t, region, blocks, 0)


cdef void split_repeats(SegmentTransfer* t, Region* region, Block* blocks,
                        isize axis) noexcept nogil:
    """Split an upsampled block into phases: every `repeats`-th window reads the array linearly."""
    if axis == 3:
        load_unpadded_box(&t.transfer, t.segment, region, blocks)
        return
    cdef isize repeats = t.segment.repeats[axis], tap, phase, position
    cdef Block block = blocks[axis]
    cdef AxisMap* a = &t.transfer.maps[axis]
    if repeats == 1:
        split_repeats(t, region, blocks, axis + 1)
        return
    for tap in range(block.taps):
        for phase in range(min(repeats, block.count)):
            position = block.src + block.slope * (tap * a.dilation + phase * a.stride)
            blocks[axis] = Block(block.tap + tap, 1, block.first + phase,
                                 ceil_div(block.count - phase, repeats), position // repeats,
                                 block.slope)
            split_repeats(t, region, blocks, axis + 1)
    blocks[axis] = block


cdef void load_unpadded_box(Transfer* t, InputSegment* segment, Region* region,
                            Block* blocks) noexcept nogil:
    cdef ElementBox elements, sample_box
    cdef isize n
    elements.box = make_spatial_box(t, region, blocks, segment.repeats, &elements.src,
                                    &elements.dst)
    elements.channels = Step(region.size[C], t.strides[C], segment.view.strides[C])
    elements.type, elements.first_channel = t.type, region.start[C]
    cdef bint has_prologue = not is_identity(&segment.prologue)
    cdef bint one_pass = (has_prologue and t.type == segment.view.type
                          and has_contiguous_rows(&elements))
    for n in range(region.start[N], region.start[N] + region.size[N]):
        sample_box = elements
        if not one_pass:
            add_step(&sample_box.box, elements.channels.size, elements.channels.dst,
                     elements.channels.src)
            convert_box(sample_box.dst, t.type, sample_box.src, segment.view.type, &sample_box.box)
            sample_box = make_in_place(elements)
        if has_prologue:
            apply_epilogue(sample_box, &segment.prologue, n)
        elements.dst = elements.dst + t.strides[N]
        elements.src = elements.src + segment.view.strides[N]


cdef ElementBox make_in_place(ElementBox elements) noexcept nogil:
    cdef isize i
    elements.src, elements.channels.src = elements.dst, elements.channels.dst
    for i in range(elements.box.rank):
        elements.box.steps[i].src = elements.box.steps[i].dst
    return elements
