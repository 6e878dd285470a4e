# The source positions and weights of each resampled position. The plan lists them for a short axis,
# and each task lists its own part of a long axis.
#
# Rounding decides which element a source coordinate near a boundary selects, so the arithmetic here
# matches PyTorch's CPU kernels, operation for operation and in the same precision.

from libc.math cimport fma as fused_multiply_add

cpdef enum Sampling:
    # How output index i maps to a source coordinate.
    SAME_INDEX, HALF_INDEX, FROM_CORNER, FROM_CENTER, NEAREST_CENTER, NEAREST_IN_DOUBLE

cdef struct TapRule:
    isize size  # of the forward operation's source
    isize count  # and of its output
    int sampling
    double step
    bint is_double
    bint is_linear
    bint transposed
    isize itemsize  # of a weight

cdef struct SourceCoordinate:
    isize indices[2]  # equal, unless two positions are blended
    double fraction


cdef inline double round_to_precision(TapRule* rule, double value) noexcept nogil:
    return value if rule.is_double else <float>value


cdef inline SourceCoordinate get_source_coordinate(TapRule* rule, isize index) noexcept nogil:
    cdef double position = round_to_precision(rule, index), single
    cdef SourceCoordinate coordinate
    if rule.sampling == SAME_INDEX or rule.sampling == HALF_INDEX:
        coordinate.indices[0] = coordinate.indices[1] = index >> (rule.sampling == HALF_INDEX)
        coordinate.fraction = 0
        return coordinate
    if rule.sampling == FROM_CORNER:
        position = round_to_precision(rule, position * rule.step)
    elif rule.sampling == NEAREST_IN_DOUBLE:
        position = (index + 0.5) * rule.step
    else:
        if rule.is_double:
            position = fused_multiply_add(position + 0.5, rule.step, -0.5)
        else:
            position = <float>(<float>(position + 0.5) * rule.step - 0.5)
        position = max(position, 0) + (0.5 if rule.sampling == NEAREST_CENTER else 0)
    single = <float>position
    coordinate.indices[0] = <isize>single if single < rule.size - 1 else rule.size - 1
    coordinate.indices[1] = min(coordinate.indices[0] + rule.is_linear, rule.size - 1)
    coordinate.fraction = min(max(position - round_to_precision(rule, coordinate.indices[0]), 0), 1)
    return coordinate


cdef isize find_first_reader(TapRule* rule, int tap, isize position) noexcept nogil:
    """The first output for which tap `tap` reads `position` or a later position."""
    cdef isize low = 0, high = rule.count, middle
    cdef SourceCoordinate coordinate
    while low < high:
        middle = (low + high) // 2
        coordinate = get_source_coordinate(rule, middle)
        if coordinate.indices[tap] < position:
            low = middle + 1
        else:
            high = middle
    return low


cdef Span get_source_span(TapRule* rule, Span dst_span) noexcept nogil:
    """The source positions that `dst_span` reads; one arbitrary position if it has no taps."""
    cdef isize first, last, end = dst_span.first + dst_span.count
    if rule.transposed:
        first = min(find_first_reader(rule, 1, dst_span.first), rule.count - 1)
        last = max(find_first_reader(rule, 0, end) - 1, first)
    else:
        first = get_source_coordinate(rule, dst_span.first).indices[0]
        last = get_source_coordinate(rule, end - 1).indices[1]
    return Span(first, last - first + 1)


cdef inline void set_tap(TapRule* rule, Tap* tap, isize position, SourceCoordinate* coordinate,
                         int tap_index) noexcept nogil:
    """A tap of weight 0 is kept, since it propagates a NaN or an infinity."""
    cdef double weight = (coordinate.fraction if tap_index
                          else round_to_precision(rule, 1 - coordinate.fraction))
    tap.position = position
    set_real(tap.weight, weight if rule.is_linear else 1, rule.itemsize)


cdef void list_taps(TapRule* rule_pointer, Span dst_span, isize* starts, Tap* taps) noexcept nogil:
    """Write `taps`, and in `starts` each position's first tap followed by the tap count."""
    cdef TapRule rule = rule_pointer[0]
    cdef isize tap_count = 1 + rule.is_linear, total = 0, is_second_pass, i, k, position
    cdef Span src_span = get_source_span(&rule, dst_span)
    cdef SourceCoordinate coordinate
    if not rule.transposed:
        for i in range(dst_span.count):
            coordinate, starts[i] = get_source_coordinate(&rule, dst_span.first + i), i * tap_count
            for k in range(tap_count):
                set_tap(&rule, taps + i * tap_count + k, coordinate.indices[k], &coordinate, k)
        starts[dst_span.count] = dst_span.count * tap_count
        return
    # A counting sort, in which the entries of `starts` are offset by one position.
    memset(starts, 0, (dst_span.count + 1) * sizeof(isize))
    for is_second_pass in range(2):
        for i in range(src_span.first, src_span.first + src_span.count):
            coordinate = get_source_coordinate(&rule, i)
            for k in range(tap_count):
                position = coordinate.indices[k] - dst_span.first
                if 0 <= position < dst_span.count:
                    if is_second_pass:
                        set_tap(&rule, taps + starts[position + 1], i, &coordinate, k)
                    starts[position + 1] += 1
        for i in range(0 if is_second_pass else dst_span.count):
            starts[i + 1], total = total, total + starts[i + 1]


cdef void resample_unlisted(TapRule* rule, char* dst, Span dst_span, char* src,
                            Span src_span) noexcept nogil:
    """Resample a row of 4-byte pixels, when there are too few rows to amortize a tap list."""
    cdef TapRule local = rule[0]
    if local.is_double:
        apply_rule(local, dst, dst_span, src, src_span)
    elif local.sampling == FROM_CENTER:
        apply_rule(specialize_float32(local, FROM_CENTER, True), dst, dst_span, src, src_span)
    elif local.sampling == FROM_CORNER and not local.is_linear:
        apply_rule(specialize_float32(local, FROM_CORNER, False), dst, dst_span, src, src_span)
    else:
        apply_rule(specialize_float32(local, local.sampling, local.is_linear), dst, dst_span, src,
                   src_span)


cdef inline TapRule specialize_float32(TapRule rule, int sampling, bint is_linear) noexcept nogil:
    """Set the rule's fields to values that inlining makes compile-time constants."""
    rule.is_double, rule.sampling, rule.is_linear = False, sampling, is_linear
    return rule


cdef inline void apply_rule(TapRule rule, char* dst, Span dst_span, char* src,
                            Span src_span) noexcept nogil:
    """`src` is the address of position 0."""
    cdef SourceCoordinate coordinate
    cdef float fraction, value, low, high, one = 1
    cdef isize i, position
    cdef int k
    if rule.transposed:
        memset(dst, 0, dst_span.count * 4)
        for i in range(src_span.first, src_span.first + src_span.count):
            coordinate = get_source_coordinate(&rule, i)
            value = load_scalar(<vf32*>(src + 4 * i))
            fraction = coordinate.fraction if rule.is_linear else 0
            for k in range(1 + rule.is_linear):
                position = coordinate.indices[k] - dst_span.first
                if 0 <= position < dst_span.count:
                    low = load_scalar(<vf32*>(dst + 4 * position))
                    store_scalar(<vf32*>(dst + 4 * position),
                                 low + value * (fraction if k else one - fraction))
        return
    for i in range(dst_span.count):
        coordinate = get_source_coordinate(&rule, dst_span.first + i)
        if rule.is_linear:
            low = load_scalar(<vf32*>(src + 4 * coordinate.indices[0]))
            high = load_scalar(<vf32*>(src + 4 * coordinate.indices[1]))
            fraction = coordinate.fraction
            store_scalar(<vf32*>(dst + 4 * i), low * (one - fraction) + high * fraction)
        else:
            memcpy(dst + 4 * i, src + 4 * coordinate.indices[0], 4)


cdef isize list_terms(RowMatrix row, isize itemsize, isize* starts, Term* terms,
                      Permutation* permutations) noexcept nogil:
    """Convert a row's taps to terms, and return their count. An 8-byte element has two lanes.

    Each output vector's sources are split into vectors, starting from the lowest. Taps of one lane
    that read the same source vector need one term each.
    """
    cdef Tap* taps = <Tap*>row.entries
    cdef int wide = itemsize == 8
    cdef isize lanes = FLOAT_LANES >> wide, elements = row.count * row.pixel_size, count = 0
    cdef isize position = 0, channel = 0, v, j, k, t, lowest, src_index, offset, word
    cdef isize first[FLOAT_LANES]
    cdef isize stop[FLOAT_LANES]
    cdef isize channels[FLOAT_LANES]
    for v in range(ceil_div(elements, lanes)):
        starts[v], lowest = count, -1
        for j in range(min(lanes, elements - v * lanes)):
            first[j], stop[j] = row.starts[position], row.starts[position + 1]
            channels[j], channel = channel, channel + 1
            for k in range(first[j], stop[j]):
                src_index = taps[k].position * row.pixel_size + channels[j]
                lowest = src_index if lowest < 0 else min(lowest, src_index)
            if channel == row.pixel_size:
                position, channel = position + 1, 0
        for j in range(min(lanes, elements - v * lanes)):
            t = starts[v]
            for k in range(first[j], stop[j]):
                src_index = taps[k].position * row.pixel_size + channels[j]
                offset = src_index - ((src_index - lowest) & (lanes - 1))
                while t < count and terms[t].offset != offset:
                    t += 1
                if t == count:
                    terms[t] = Term(offset, <char*>(permutations + t) - <char*>(terms + t))
                    permutations[t].lanes = splat_bits(-1)
                    memset(&permutations[t].weights, 0, VECTOR)
                    count += 1
                for word in range(1 + wide):
                    set_index(<char*>&permutations[t].lanes + 4 * ((j << wide) + word),
                              ((src_index - offset) << wide) + word, 4)
                    memcpy(<char*>&permutations[t].weights + 4 * ((j << wide) + word),
                           taps[k].weight + 4 * word, 4)
                t += 1
    starts[ceil_div(elements, lanes)] = count
    return count


def list_resampling_spans(TapRule rule, isize tile, spans):
    """Write to `spans` the source positions that each tile along an axis reads."""
    cdef Span* result = <Span*>get_address(spans)
    cdef isize extent = rule.size if rule.transposed else rule.count, i
    for i in range(ceil_div(extent, tile)):
        result[i] = get_source_span(&rule, Span(i * tile, min(tile, extent - i * tile)))


def list_resampling_taps(TapRule rule, isize first, starts, taps):
    list_taps(&rule, Span(first, len(starts) - 1), <isize*>get_address(starts),
              <Tap*>get_address(taps))


def list_resampling_terms(tap_starts, taps, isize pixel_size, isize itemsize, starts, terms,
                          permutations):
    cdef RowMatrix row = RowMatrix(<isize*>get_address(tap_starts), get_address(taps), pixel_size,
                                   len(tap_starts) - 1, 0)
    return list_terms(row, itemsize, <isize*>get_address(starts), <Term*>get_address(terms),
                      <Permutation*>get_address(permutations))
