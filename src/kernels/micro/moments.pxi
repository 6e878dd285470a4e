# Per-channel sums over a tile, and the partial moments from which a norm's statistics are merged.
#
# Elements are summed in float64, as deviations from a pivot within their range. This avoids
# cancellation far from zero and overflow of float32 squares, and a constant channel's mean is
# exact.

cdef enum:
    DOUBLE_LANES = VECTOR // 8
    SUMMED_ROWS = 8  # per load and store of the sums

cdef struct Runs:
    # Contiguous runs of elements, along two axes.
    char* data
    isize outer
    isize inner
    isize prefetch_offset  # in bytes

cdef struct ChannelSums:
    # Arrays with one spare vector each. A deviation is paired with a gradient, or else with itself.
    double* deviations
    double* products
    double* paired

cdef struct Moments:
    # Of a subset of one channel's elements.
    double count
    double mean
    double squares  # of their deviations from that mean


cdef inline Moments make_moments(double pivot, double count, double shift,
                                 double squares) noexcept nogil:
    """`shift` is the mean deviation from `pivot`, and `squares` the sum of squared deviations."""
    squares -= count * shift * shift
    return Moments(count, pivot + shift, 0 if squares < 0 else squares)


cdef inline Moments merge_moments(Moments* partials, isize parts, isize pitch,
                                  isize channels) noexcept nogil:
    """Merge `parts` rows of `channels` partial moments, with rows `pitch` entries apart."""
    cdef Moments merged = Moments(0, 0, 0)
    cdef Moments* partial
    cdef double shift = 0, delta
    cdef isize part, c
    if parts == channels == 1:
        return partials[0]
    for part in range(parts):
        for c in range(channels):
            partial = partials + part * pitch + c
            merged.count += partial.count
            shift += partial.count * (partial.mean - partials.mean)
    merged.mean = partials.mean + shift / merged.count
    for part in range(parts):
        for c in range(channels):
            partial = partials + part * pitch + c
            delta = partial.mean - merged.mean
            merged.squares += partial.squares + partial.count * delta * delta
    return merged


cdef inline void convert_to_doubles(vf64* halves, real value) noexcept nogil:
    if real is vf32:
        convert_lanes(<double*>halves, <float*>&value)
    else:
        halves[0] = value


cdef inline void add_deviations(vf64* sums, char* x, char* dy, real pivot, isize count, int type,
                                bint paired) noexcept nogil:
    """Add a vector, or `count` elements, to two vectors for each of the three sums."""
    cdef vf64 values[2]
    cdef vf64 pivots[2]
    cdef vf64 paired_values[2]
    cdef real value = load_as(&pivot, x, count, type), limit = fill(&pivot, 0)
    cdef int half
    if count < count_lanes(&pivot):
        limit = index_add(limit, count)
        value = select(index_less(iota(&pivot), limit), value, pivot)
    convert_to_doubles(values, value)
    convert_to_doubles(pivots, pivot)
    if paired:
        convert_to_doubles(paired_values, load_as(&pivot, dy, count, type))
    for half in range(count_lanes(&pivot) // DOUBLE_LANES):
        values[half] = values[half] - pivots[half]
        sums[half] = sums[half] + values[half]
        sums[2 + half] = sums[2 + half] + values[half] * (paired_values[half] if paired
                                                          else values[half])
        if paired:
            sums[4 + half] = sums[4 + half] + paired_values[half]


cdef inline void sum_planes(real* pivots, ChannelSums sums, Runs x, Runs dy, isize samples,
                            isize channels, isize count, int type, bint paired) noexcept nogil:
    """Each run is `count` elements of one channel. Samples are the outer axis."""
    cdef vf64 channel_sums[3][DOUBLE_LANES]
    cdef vf64 running[12]
    cdef vf64* totals[3]
    cdef isize lanes = count_lanes(pivots), step = lanes * get_itemsize(type), batch, c, channel, n
    cdef isize _pair
    cdef isize pairs = count // (2 * lanes), remainder = count % (2 * lanes)
    cdef char* values
    cdef char* paired_values
    cdef real pivot
    cdef int k
    totals[0], totals[1] = <vf64*>sums.deviations, <vf64*>sums.products
    totals[2] = <vf64*>sums.paired
    for batch in range(ceil_div(channels, DOUBLE_LANES)):
        for c in range(DOUBLE_LANES):
            channel = batch * DOUBLE_LANES + c
            for k in range(12):
                running[k] = fill(running, 0)
            for n in range(samples if channel < channels else 0):
                pivot = splat(add_offset(pivots, channel * lane_size(pivots)))
                values = x.data + n * x.outer + channel * x.inner
                paired_values = dy.data + n * dy.outer + channel * dy.inner
                for _pair in range(pairs):
                    for k in range(2):
                        add_deviations(running + 6 * k, values, paired_values, pivot, lanes, type,
                                       paired)
                        prefetch_pair(values + x.prefetch_offset,
                                      paired_values + dy.prefetch_offset, paired)
                        values, paired_values = values + step, paired_values + step
                for k in range(2):
                    if remainder > k * lanes:
                        add_deviations(running + 6 * k, values, paired_values, pivot,
                                       remainder - k * lanes, type, paired)
                        prefetch_pair(values + x.prefetch_offset,
                                      paired_values + dy.prefetch_offset, paired)
                        values, paired_values = values + step, paired_values + step
            for k in range(2 + paired):
                channel_sums[k][c] = (running[2 * k] + running[2 * k + 1]
                                      + (running[2 * k + 6] + running[2 * k + 7]))
        for k in range(2 + paired):
            totals[k][batch] = totals[k][batch] + sum_each_row(<vf64*>channel_sums[k])


cdef inline void prefetch_pair(char* x, char* dy, bint paired) noexcept nogil:
    prefetch(x)
    if paired:
        prefetch(dy)


cdef inline void sum_columns(real* pivots, ChannelSums sums, Runs x, Runs dy, isize rows,
                             isize count, int type, bint paired) noexcept nogil:
    """Each run is `count` channels. Rows are the inner axis."""
    cdef isize lanes = count_lanes(pivots), band, v, height
    for band in range(ceil_div(rows, SUMMED_ROWS)):
        height = min(<isize>SUMMED_ROWS, rows - band * SUMMED_ROWS)
        for v in range(count // lanes):
            sum_strip(pivots, sums, x, dy, v, height, lanes, type, paired)
        if count % lanes:
            sum_strip(pivots, sums, x, dy, count // lanes, height, count % lanes, type, paired)
        x.data += SUMMED_ROWS * x.inner
        dy.data += SUMMED_ROWS * dy.inner


cdef inline void sum_strip(real* pivots, ChannelSums sums, Runs x, Runs dy, isize v, isize rows,
                           isize count, int type, bint paired) noexcept nogil:
    cdef vf64 running[6]
    cdef vf64* totals[3]
    cdef char* values = x.data + v * count_lanes(pivots) * get_itemsize(type)
    cdef char* paired_values = dy.data + v * count_lanes(pivots) * get_itemsize(type)
    cdef real pivot = pivots[v]
    cdef int halves = count_lanes(pivots) // DOUBLE_LANES, k, half
    cdef isize _row
    totals[0], totals[1] = <vf64*>sums.deviations, <vf64*>sums.products
    totals[2] = <vf64*>sums.paired
    for k in range(2 + paired):
        for half in range(halves):
            running[2 * k + half] = totals[k][v * halves + half]
    for _row in range(rows):
        add_deviations(running, values, paired_values, pivot, count, type, paired)
        prefetch_pair(values + x.prefetch_offset, paired_values + dy.prefetch_offset, paired)
        values, paired_values = values + x.inner, paired_values + dy.inner
    for k in range(2 + paired):
        for half in range(halves):
            totals[k][v * halves + half] = running[2 * k + half]
