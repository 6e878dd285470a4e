# A radix sort of key indices. An entry has an index in its low half, and in its high half the
# leading bits in which the keys differ. Entries that tie on those are sorted again by the rest.

cdef enum:
    MAX_INSERTION_SORT = 24
    MAX_DIGIT_BITS = 11


cdef inline int64_t get_entry_key(Keys* k, uint64_t entry) noexcept nogil:
    return get_key(k.data + <uint32_t>entry * k.itemsize, k.itemsize)


cdef isize sort_elements(Keys* k, isize element_count, uint64_t* entries) noexcept nogil:
    """Sort the valid elements and return their count. `entries` holds 2 * `element_count`."""
    cdef isize count = 0, i
    cdef int64_t nan = get_max_key(k.itemsize)
    for i in range(element_count):
        entries[count] = i
        count += not (is_missing(k, k.data + i * k.itemsize)
                      or (k.has_nan and get_entry_key(k, i) == nan))
    sort_entries(k[0], entries, entries + element_count, count)
    return count


cdef void sort_entries(Keys k, uint64_t* entries, uint64_t* buffer, isize count) noexcept nogil:
    cdef int64_t minimum = get_max_key(8), maximum = -minimum - 1, key
    cdef isize i, j, bits = 0
    cdef uint64_t entry
    if count <= MAX_INSERTION_SORT:
        for i in range(1, count):
            entry, j = entries[i], i
            while j and get_entry_key(&k, entries[j - 1]) > get_entry_key(&k, entry):
                entries[j] = entries[j - 1]
                j -= 1
            entries[j] = entry
        return
    for i in range(count):
        key = get_entry_key(&k, entries[i])
        minimum, maximum = min(minimum, key), max(maximum, key)
    while bits < 64 and (<uint64_t>maximum - <uint64_t>minimum) >> bits:
        bits += 1
    cdef isize dropped = max(bits - (32 if count >> MAX_DIGIT_BITS else 24), 0)
    for i in range(count):
        entry = (<uint64_t>get_entry_key(&k, entries[i]) - <uint64_t>minimum) >> dropped
        entries[i] = entry << 32 | <uint32_t>entries[i]
    sort_high_halves(entries, buffer, count, bits - dropped)
    i = 0
    while dropped and i < count:
        j = i + 1
        while j < count and entries[j] >> 32 == entries[i] >> 32:
            j += 1
        if j - i > 1:
            sort_entries(k, entries + i, buffer, j - i)
        i = j


cdef void sort_high_halves(uint64_t* entries, uint64_t* buffer, isize count,
                           isize bits) noexcept nogil:
    cdef isize passes = ceil_div(bits, MAX_DIGIT_BITS if count >> MAX_DIGIT_BITS else 8), i, p
    cdef isize digit
    cdef isize width = ceil_div(bits, max(passes, 1)), mask = (1 << width) - 1, shift
    cdef uint32_t starts[1 << MAX_DIGIT_BITS]
    cdef uint32_t total
    for p in range(passes):
        shift, total = 32 + p * width, 0
        memset(starts, 0, sizeof(uint32_t) << width)
        for i in range(count):
            starts[entries[i] >> shift & mask] += 1
        for digit in range(mask + 1):
            starts[digit], total = total, total + starts[digit]
        for i in range(count):
            digit = entries[i] >> shift & mask
            buffer[starts[digit]] = entries[i]
            starts[digit] += 1
        entries, buffer = buffer, entries
    if passes % 2:
        memcpy(buffer, entries, count * sizeof(uint64_t))
