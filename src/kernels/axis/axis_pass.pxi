# An axis pass reduces one axis of a tile by sum, weighted sum, maximum or minimum.
#
# It treats a tile as lines of pixels, each `pixel_bytes` contiguous bytes: one element if
# channels-first, or else a run of channels. It ignores padding. An axis with a border has none,
# since the border is loaded with the tile.

cpdef enum AxisMethod:
    # No pass; window by window; overlapping windows that share partial results; or, for adjacent
    # narrow pixels, shifted copies of a padded row or, when transposed, broadcasts.
    UNCHANGED, SPANS, VAN_HERK, SHIFTS, SPLATS

cdef struct Reducer:
    # Parameters shared by all passes over one tile.
    int op  # A pass that has weights makes a sum a weighted one.
    int type
    isize itemsize
    isize pixel_bytes
    uint64_t identity
    isize index_gap  # from each value in scratch to its index, or 0 without indices
    ScratchRegion vectors

cdef struct AxisPlan:
    AxisWindows windows
    int method
    isize weights  # offset in the call's weights, or -1
    isize row_pitch
    ScratchRegion spans
    ScratchRegion running  # for VAN_HERK
    ScratchRegion partial  # for SHIFTS
    bint pairs  # SHIFTS may reduce adjacent floats in pairs.
    ScratchRegion halved  # for `pairs`

cdef struct AxisPass:
    # One task's part of an axis.
    AxisPlan* plan
    Reducer* reducer
    char* weights  # or NULL
    char* scratch
    InterruptPoller* poller
    Span outputs
    Span reach
    # of each output, relative to `reach`; for SPLATS, of each input, relative to `outputs`
    Span* spans


cdef AxisPass start_pass(AxisPlan* plan, Reducer* reducer, char* weights, Span outputs,
                         char* scratch, InterruptPoller* poller) noexcept nogil:
    cdef AxisWindows* windows = &plan.windows
    cdef Span reach = get_input_span(windows, outputs.first, outputs.first + outputs.count,
                                     windows.transposed)
    cdef Span* spans = <Span*>(scratch + plan.spans.offset)
    cdef isize i
    if plan.method == SPLATS:
        for i in range(reach.count):
            spans[i] = intersect_spans(get_window_span(windows, reach.first + i, False), outputs)
    elif plan.spans.size:
        for i in range(outputs.count):
            spans[i] = get_window_span(windows, outputs.first + i, windows.transposed)
            spans[i].first -= reach.first
    weights = weights + plan.weights if plan.weights >= 0 else NULL
    return AxisPass(plan, reducer, weights, scratch, poller, outputs, reach, spans)


cdef inline Reduction make_reduction(AxisPass* a, char* src, isize pitch, isize rows,
                                     isize length) noexcept nogil:
    """A `Reduction` over `rows` rows. The caller sets `dst`, and the pass sets the taps."""
    return Reduction(NULL, 0, src, pitch, NULL, 0, rows, length, 0, 0, 1, 0, a.weights,
                     <char*>&a.reducer.identity, a.reducer.index_gap, NULL, Streaming(0, False, 0))
