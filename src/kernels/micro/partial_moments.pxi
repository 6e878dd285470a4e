# The moments of one task's outputs, per sample and channel. These partial moments are merged in
# task order, so the result is bitwise independent of thread scheduling.

cdef struct MomentsPlan:
    isize samples  # maximum per task
    isize channels
    ScratchRegion partials  # in the workspace, one for each task
    ScratchRegion pivots  # in scratch
    ScratchRegion deviations
    ScratchRegion squares

cdef struct PartialMoments:
    # A header, followed by a (sample, channel) array of `Moments`.
    MomentsPlan* plan
    char* scratch
    isize first_sample
    isize first_channel


cdef inline PartialMoments* get_partial_moments(MomentsPlan* plan, char* workspace,
                                                isize task) noexcept nogil:
    cdef isize size = sizeof(PartialMoments) + plan.samples * plan.channels * sizeof(Moments)
    return <PartialMoments*>(workspace + plan.partials.offset + task * size)


cdef inline Moments* get_channel_moments(PartialMoments* partial, isize sample,
                                         isize channel) noexcept nogil:
    return (<Moments*>(partial + 1) + (sample - partial.first_sample) * partial.plan.channels
            + channel - partial.first_channel)


cdef void init_partial_moments(PartialMoments* partial, PartialMoments header) noexcept nogil:
    partial[0] = header
    memset(partial + 1, 0, header.plan.samples * header.plan.channels * sizeof(Moments))


cdef inline void add_moments(Moments* total, Moments part) noexcept nogil:
    cdef Moments pair[2]
    pair[0], pair[1] = total[0], part
    total[0] = merge_moments(pair, 2, 1, 1) if total.count else part


cdef void accumulate_tile_moments(real* pivots, PartialMoments* partial, View* v, isize sample,
                                  isize channel, bint channel_lanes) noexcept nogil:
    """Add one sample, whose channels are contiguous if `channel_lanes`, or else its columns."""
    cdef MomentsPlan* plan = partial.plan
    cdef isize channels = v.shape[C], itemsize = v.itemsize, c, z
    cdef isize counters[BOX_RANK]
    cdef ChannelSums sums = ChannelSums(<double*>(partial.scratch + plan.deviations.offset),
                                        <double*>(partial.scratch + plan.squares.offset), NULL)
    cdef Box box = make_box(3, v.shape + Z, v.strides + Z, v.strides + Z)
    cdef double count = count_elements(&box)
    cdef int type = F32 if real is vf32 else F64
    cdef Runs runs
    cdef Step rows
    cdef char* unused = v.data
    memset(pivots, 0, plan.pivots.size)
    memset(sums.deviations, 0, plan.deviations.size)
    memset(sums.products, 0, plan.squares.size)
    memset(counters, 0, sizeof(counters))
    for c in range(channels):
        store_scalar(add_offset(pivots, c * itemsize),
                     load_scalar(<real*>(v.data + c * v.strides[C])))
    if channel_lanes:
        sort_steps(&box, False)
        rows = pop_step(&box, box.rank - 1)
        runs = Runs(v.data, 0, rows.dst, 0)
        while True:
            sum_columns(pivots, sums, runs, runs, rows.size, channels, type, False)
            if not advance_box(&box, counters, &runs.data, &unused):
                break
    for z in range(0 if channel_lanes else v.shape[Z]):
        runs = Runs(v.data + z * v.strides[Z], v.strides[Y], v.strides[C], 0)
        sum_planes(pivots, sums, runs, runs, v.shape[Y], channels, v.shape[X], type, False)
    for c in range(channels):
        add_moments(get_channel_moments(partial, sample, channel + c),
                    make_moments(get_real(<char*>pivots + c * itemsize, itemsize), count,
                                 sums.deviations[c] / count, sums.products[c]))


cdef int merge_partial_moments(MomentsPlan* plan, char* workspace, isize tasks, moments) except -1:
    """Write the means and variances into `moments`, which is float64 and (2, N, C)."""
    cdef View out = make_view(moments, 0, True)
    cdef isize samples = out.shape[1], channels = out.shape[2], task, n, c
    cdef bytearray buffer = bytearray(samples * channels * sizeof(Moments))
    cdef Moments* totals = <Moments*><char*>buffer
    cdef PartialMoments* partial
    cdef char* address
    for task in range(tasks):
        partial = get_partial_moments(plan, workspace, task)
        for n in range(partial.first_sample, min(partial.first_sample + plan.samples, samples)):
            for c in range(partial.first_channel,
                           min(partial.first_channel + plan.channels, channels)):
                if get_channel_moments(partial, n, c).count:
                    add_moments(totals + n * channels + c, get_channel_moments(partial, n, c)[0])
    for n in range(samples):
        for c in range(channels):
            address = out.data + n * out.strides[1] + c * out.strides[2]
            set_real(address, totals.mean, 8)
            set_real(address + out.strides[0], totals.squares / totals.count, 8)
            totals += 1
    return 0
