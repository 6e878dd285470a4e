# Small windows: a sorting network, with one output per lane. The plan holds the network, and each
# comparator runs over a few vectors of a line, whose wires all stay in the L1 cache. Adjacent
# windows share their sorted columns: a comparator may read a wire at an offset.
#
# A wire's code is twice its scratch offset, plus one if it is a tap, which moves with the outputs.

cdef enum:
    NETWORK_BLOCK = 4  # vectors

NETWORK_BLOCK_BYTES = NETWORK_BLOCK * VECTOR

cdef struct Comparator:
    isize a
    isize b
    isize low  # an offset into scratch, or -1 if nothing reads it
    isize high

cdef struct Network:
    # A rank is the minimum of the maxima of pairs of wires; a mode reads all wires in order.
    Span comparators
    Span output_wires
    isize blocks  # of each wire
    isize advance  # bytes per wire that hold complete windows

cdef struct NetworkPlan:
    isize line  # in bytes
    isize taps  # start of their offsets in the tables
    Network unmasked
    Network masked  # for a tile with missing elements: it starts from a copy of each tap
    ScratchRegion copies
    ScratchRegion valid_counts


cdef inline char* get_wire(Keys* k, isize code, isize tap_offset) noexcept nogil:
    return k.scratch + (code >> 1) + (tap_offset if code & 1 else 0)


cdef inline void rank_by_network(integral* type_tag, NetworkPlan* plan, Keys k) noexcept nogil:
    cdef Network* network = &plan.masked if k.flags_offset else &plan.unmasked
    cdef Comparator* comparators = <Comparator*>(k.tables + network.comparators.first)
    cdef isize* output_wires = k.tables + network.output_wires.first
    cdef isize* taps = k.tables + plan.taps
    cdef integral* valid_count = <integral*>(k.scratch + plan.valid_counts.offset)
    cdef integral empty = fill(type_tag, k.empty), zero = fill(type_tag, 0)
    cdef integral* results
    cdef isize segment, processed, tap_offset, blocks, i
    for segment in range(ceil_div(plan.line, network.advance)):
        processed = segment * network.advance
        blocks = network.blocks - max(processed + network.advance - plan.line,
                                      0) // (NETWORK_BLOCK * VECTOR)
        if poll_interrupt(k.poller, network.comparators.count * blocks * NETWORK_BLOCK * VECTOR):
            return
        tap_offset, results = k.data + processed - k.scratch, <integral*>(k.results + processed)
        if k.flags_offset:
            fill_masked(<integral*>(k.scratch + plan.copies.offset), network.blocks, valid_count,
                        k.data + processed, taps, blocks, &k)
        for i in range(network.comparators.count):
            apply_comparator(<integral*>get_wire(&k, comparators[i].a, tap_offset),
                             <integral*>get_wire(&k, comparators[i].b, tap_offset), comparators[i],
                             k.scratch, blocks)
        for i in range(blocks):
            if k.rank == MODE:
                find_longest_run(results + i * NETWORK_BLOCK, valid_count + i * NETWORK_BLOCK,
                                 output_wires, &k, tap_offset, i * NETWORK_BLOCK)
            else:
                compute_min_of_maxima(results + i * NETWORK_BLOCK, output_wires,
                                      network.output_wires.count, &k, tap_offset, i * NETWORK_BLOCK)
        for i in range(blocks * NETWORK_BLOCK if k.flags_offset else 0):
            results[i] = select(equal(valid_count[i], zero), empty, results[i])
        for i in range(blocks * NETWORK_BLOCK if k.has_nan else 0):
            propagate_nan(results + i, <integral*>(k.data + processed) + i, taps, k.taps)


cdef inline void apply_comparator(integral* a, integral* b, Comparator e, char* scratch,
                                  isize blocks) noexcept nogil:
    cdef integral* low = <integral*>(scratch + e.low)
    cdef integral* high = <integral*>(scratch + e.high)
    if e.low < 0:
        compare_exchange_blocks(a, b, low, high, blocks, False, True)
    elif e.high < 0:
        compare_exchange_blocks(a, b, low, high, blocks, True, False)
    else:
        compare_exchange_blocks(a, b, low, high, blocks, True, True)


cdef inline void compare_exchange_blocks(integral* a, integral* b, integral* low, integral* high,
                                         isize blocks, bint keeps_low,
                                         bint keeps_high) noexcept nogil:
    cdef integral x, y
    cdef isize block, v, i
    for block in range(blocks):
        for v in range(NETWORK_BLOCK):
            i = block * NETWORK_BLOCK + v
            x, y = a[i], b[i]
            pin_vector(x)
            pin_vector(y)
            if keeps_low:
                low[i] = int_min(x, y)
            if keeps_high:
                high[i] = int_max(x, y)


cdef inline void compute_min_of_maxima(integral* results, isize* pairs, isize count, Keys* k,
                                       isize tap_offset, isize first) noexcept nogil:
    cdef integral best[NETWORK_BLOCK]
    cdef integral* a
    cdef integral* b
    cdef integral higher
    cdef isize i, v
    for v in range(NETWORK_BLOCK):
        best[v] = fill(results, get_max_key(lane_size(results)))
    for i in range(count):
        a = <integral*>get_wire(k, pairs[2 * i], tap_offset) + first
        b = <integral*>get_wire(k, pairs[2 * i + 1], tap_offset) + first
        for v in range(NETWORK_BLOCK):
            higher = int_max(a[v], b[v])
            best[v] = int_min(best[v], higher)
    for v in range(NETWORK_BLOCK):
        results[v] = best[v]


cdef inline void find_longest_run(integral* results, integral* valid_count, isize* wires, Keys* k,
                                  isize tap_offset, isize first) noexcept nogil:
    """The first of the longest runs in sorted wires. Missing elements come last."""
    cdef integral zero = fill(results, 0), one = fill(results, 1), same, longer
    cdef integral best[NETWORK_BLOCK]
    cdef integral max_run[NETWORK_BLOCK]
    cdef integral run[NETWORK_BLOCK]
    cdef integral* last = <integral*>get_wire(k, wires[0], tap_offset) + first
    cdef integral* keys
    cdef integral position = zero
    cdef isize i, v
    for v in range(NETWORK_BLOCK):
        best[v] = last[v]
        run[v] = max_run[v] = zero
    for i in range(1, k.taps):
        keys = <integral*>get_wire(k, wires[i], tap_offset) + first
        position += one
        for v in range(NETWORK_BLOCK):
            same = equal(keys[v], last[v])
            if k.flags_offset:
                same = bit_and(same, less(position, valid_count[v]))
            run[v] = (run[v] + one) & same
            longer = less(max_run[v], run[v])
            best[v] = select(longer, keys[v], best[v])
            max_run[v] = int_max(max_run[v], run[v])
        last = keys
    for v in range(NETWORK_BLOCK):
        results[v] = best[v]


cdef inline void fill_masked(integral* copies, isize pitch, integral* valid_count, char* elements,
                             isize* taps, isize blocks, Keys* k) noexcept nogil:
    """For a median, missing elements alternate between min and max, which keeps the middle rank."""
    cdef integral highest = fill(copies, get_max_key(lane_size(copies))), one = fill(copies, 1)
    cdef integral alternation = fill(copies, -<int>(k.rank != MODE)), filler, count, missing
    cdef integral first = highest
    cdef isize flags_offset = k.flags_offset, tap_count = k.taps, i, tap
    cdef integral* src
    if k.taps % 2:
        first ^= alternation
    for i in range(blocks * NETWORK_BLOCK):
        filler = first
        count = ~highest  # Starting from -128, a signed byte can count to 255.
        for tap in range(tap_count):
            src = <integral*>(elements + taps[tap]) + i
            missing = add_offset(src, flags_offset)[0]
            copies[tap * pitch * NETWORK_BLOCK + i] = src[0] | (missing & filler)
            filler ^= missing & alternation
            count += one + missing
        valid_count[i] = count ^ ~highest


cdef inline void propagate_nan(integral* result, integral* elements, isize* taps,
                               isize count) noexcept nogil:
    cdef integral nan = fill(elements, get_max_key(lane_size(elements))), maximum = result[0]
    cdef isize tap
    for tap in range(count):
        maximum = int_max(maximum, add_offset(elements, taps[tap])[0])
    result[0] = select(equal(maximum, nan), nan, result[0])
