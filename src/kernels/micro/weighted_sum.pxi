# The weighted sum of listed lines, lane by lane.
#
# Taps that are mirror images form a group, which is added as a balanced tree and then multiplied
# once. Mirroring the data only swaps the operands of additions, so symmetric data gives symmetric
# results, bit for bit. If all values are equal, the result is that value times the sum of weights.
#
# Adding before multiplying can overflow, and subtracting an infinite pivot gives NaN. A lane whose
# result is not finite is therefore computed again from the individual products.

cdef enum:
    TAP_CHUNK = 128  # Longer sums are taken in two levels, to bound their rounding error.
    PRODUCTS = -1  # a pseudo-`SumForm`: each value is multiplied by its own weight


cdef void add_tree(real* result, real* src, ListedTap* group, isize group_size, real* pivot,
                   int form, Reduction* r, isize size) noexcept nogil:
    """The sum of a group of any size, for one vector."""
    cdef real left, right
    if group_size == 1:
        left = load(get_tap_line(src, group, r), size)
        if form == PRODUCTS:
            left = left * <real>splat(<real*>&group.weight)
            pin_vector(left)  # A fused multiply-add would round the two operands differently.
        result[0] = left - pivot[0] if form == CENTERED_SUM else left
        return
    add_tree(&left, src, group, group_size // 2, pivot, form, r, size)
    add_tree(&right, src, group + group_size // 2, group_size // 2, pivot, form, r, size)
    result[0] = left - right if form == ANTISYMMETRIC_SUM and group_size == 2 else left + right


cdef inline real add_small_tree(real** lines, isize v, int group_size, real pivot, int form,
                                isize size) noexcept nogil:
    """`add_tree` in registers, for a constant `group_size` of at most 8."""
    cdef real values[8]
    cdef int i
    for i in range(group_size):
        values[i] = load(lines[i] + v, size)
        if form == CENTERED_SUM:
            values[i] = values[i] - pivot
        elif group_size == 1:
            pin_vector(values[i])
    for i in range(group_size // 2):
        if form == ANTISYMMETRIC_SUM:
            values[i] = values[2 * i] - values[2 * i + 1]
        else:
            values[i] = values[2 * i] + values[2 * i + 1]
    for i in range(group_size // 4):
        values[i] = values[2 * i] + values[2 * i + 1]
    return values[0] + values[1] if group_size == 8 else values[0]


cdef inline void add_groups(real* totals, real* changes, real* pivots, real* src, isize start,
                            isize stop, isize group_size, bint is_small, int form, Reduction* r,
                            int vectors, isize size) noexcept nogil:
    """Add taps `start` to `stop`. `changes` becomes nonzero in lanes whose values differ."""
    cdef ListedTap* taps = <ListedTap*>(<TapList*>r.weights + 1)
    cdef real* lines[8]
    cdef real sums[4]
    cdef real flat_sums[4]
    cdef real weight, value, pivot, large_sum
    cdef isize chunk_stop, i, v
    for v in range(vectors):
        flat_sums[v] = pivots[v] * <real>fill(src, group_size)
    while start < stop:
        chunk_stop = min(start + TAP_CHUNK * group_size, stop)
        for v in range(vectors):
            sums[v] = fill(src, 0)
        while start < chunk_stop:
            weight = splat(<real*>&taps[start].weight)
            for i in range(group_size if is_small else 0):
                lines[i] = get_tap_line(src, taps + start + i, r)
            for v in range(vectors):
                pivot = pivots[v]
                if is_small:
                    value = add_small_tree(lines, v, group_size, pivots[v], form, size)
                else:
                    add_tree(&large_sum, src + v, taps + start, group_size, &pivot, form, r, size)
                    value = large_sum
                sums[v] = sums[v] + value * weight
                if form == PLAIN_SUM:
                    changes[v] = bit_or(changes[v], bit_xor(value, flat_sums[v]))
            start += group_size
        for v in range(vectors):
            totals[v] = totals[v] + sums[v]


cdef inline real is_nonzero(real bits) noexcept nogil:
    cdef real zero = fill(&bits, 0)
    return bit_or(index_less(bits, zero), index_less(zero, bits))


cdef inline void sum_weighted_block(real* dst, real* src, Reduction* r, int form, int level_limit,
                                    int vectors, isize size) noexcept nogil:
    """`level_limit` is a constant bound on `level_count`, which removes the unused loops."""
    cdef TapList* header = <TapList*>r.weights
    cdef ListedTap* taps = <ListedTap*>(header + 1)
    cdef isize* stops = header.level_stops
    cdef real totals[4]
    cdef real changes[4]
    cdef real pivots[4]
    cdef real zero = fill(dst, 0), total_weight = splat(<real*>&header.total), value, check = zero
    cdef real* line = get_tap_line(src, taps + header.pivot_start, r)
    cdef isize i, v
    for v in range(vectors):
        totals[v] = changes[v] = zero
        pivots[v] = zero if form == ANTISYMMETRIC_SUM else load(line + v, size)
    if form != ANTISYMMETRIC_SUM:
        for i in range(header.pivot_start + 1, header.pivot_stop):
            line = get_tap_line(src, taps + i, r)
            for v in range(vectors):
                pivots[v] = max_ignore_nan(pivots[v], load(line + v, size))
        add_groups(totals, changes, pivots, src, 0, stops[0], 1, True, form, r, vectors, size)
    add_groups(totals, changes, pivots, src, stops[0], stops[1], 2, True, form, r, vectors, size)
    if level_limit > 2:
        add_groups(totals, changes, pivots, src, stops[1], stops[2], 4, True, form, r, vectors,
                   size)
        add_groups(totals, changes, pivots, src, stops[2], stops[3], 8, True, form, r, vectors,
                   size)
        for i in range(4, header.level_count):
            add_groups(totals, changes, pivots, src, stops[i - 1], stops[i], <isize>1 << i, False,
                       form, r, vectors, size)
    for v in range(vectors):
        value = totals[v]
        if form == PLAIN_SUM:
            changes[v] = bit_or(changes[v], value - value)
            value = select(is_nonzero(changes[v]), value, zero + pivots[v] * total_weight)
        elif form == CENTERED_SUM:
            value = value + pivots[v] * total_weight
        check = check + value if v else value
        store(dst + v, value, size)
    if any_lane(check - check):
        for v in range(vectors):
            recompute_non_finite(dst + v, src + v, r, size)


cdef void recompute_non_finite(real* dst, real* src, Reduction* r, isize size) noexcept nogil:
    cdef TapList* header = <TapList*>r.weights
    cdef ListedTap* taps = <ListedTap*>(header + 1)
    cdef real stored = load(dst, size), first = load(get_tap_line(src, taps, r), size)
    cdef real total = fill(dst, 0), changes = first - first, value, group_sum
    cdef real pending = not_equal(stored - stored, total)
    cdef isize i, level
    for i in range(header.count):
        value = load(get_tap_line(src, taps + i, r), size)
        changes = bit_or(changes, bit_xor(value, first))
        # A NaN in the window has already given the right result, and masked regions are large.
        pending = bit_and(pending, equal(value, value))
        if not any_lane(pending):
            return
    i = 0
    for level in range(header.level_count):
        while i < header.level_stops[level]:
            add_tree(&group_sum, src, taps + i, <isize>1 << level, &first, PRODUCTS, r, size)
            total = total + group_sum
            i += <isize>1 << level
    value = select(is_nonzero(changes), total, first * <real>splat(<real*>&header.total))
    store(dst, <real>select(pending, value, stored), size)
