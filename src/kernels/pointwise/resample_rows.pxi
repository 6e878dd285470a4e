# The two steps that compute a row of a resampled array: blend the source rows that it lies between,
# and resample a row along its length.
#
# Pixels that fill a vector are weighted in place. With narrower pixels, each output vector is a sum
# of terms, each a permutation of one source vector.

cdef enum:
    BLENDED_VECTORS = 4  # that share the load of a tap
    BAND_ROWS = 4  # that share the loads of the taps and terms along them
    # Larger than for a copy, since several rows are processed at once.
    BLEND_PREFETCH = 4 * ROW_PREFETCH
    BAND_PREFETCH = 2 * ROW_PREFETCH

cdef struct Tap:
    isize position
    char weight[8]  # in the compute type

cdef struct RowTaps:
    # Along one of the outer axes.
    Tap* taps
    isize count
    isize pitch

cdef struct Blend:
    char* dst
    char* src
    RowTaps z
    RowTaps y
    isize count  # elements

cdef struct Permutation:
    vi32 lanes  # for each 4-byte lane the source's lane, or -1 for none
    vu8 weights

cdef struct Term:
    isize offset  # of the source vector in its row, in elements
    isize permutation  # byte offset from this term

cdef struct RowBand:
    char* dst[BAND_ROWS]
    char* src[BAND_ROWS]  # the address of each row's position 0

cdef struct RowMatrix:
    # The part of the last axis's matrix that a tile needs.
    isize* starts  # for each position its first tap, or for each vector its first term
    void* entries
    isize pixel_size  # elements
    isize count  # output positions
    isize stop  # exclusive bound on the source elements that may be read


cdef inline void blend_rows(real* type_tag, Blend row, int dst_type, int src_type,
                            bint is_output) noexcept nogil:
    """Blend from scratch to the output if `is_output`, or else from the input to scratch."""
    cdef isize lanes = count_lanes(type_tag), block_size = BLENDED_VECTORS * lanes
    cdef isize remaining = row.count
    while remaining >= block_size:
        blend_vectors(type_tag, row, dst_type, src_type, is_output, BLENDED_VECTORS, lanes)
        row.dst += block_size * get_itemsize(dst_type)
        row.src += block_size * get_itemsize(src_type)
        remaining -= block_size
    if remaining > 3 * lanes:
        blend_vectors(type_tag, row, dst_type, src_type, is_output, 4, remaining - 3 * lanes)
    elif remaining > 2 * lanes:
        blend_vectors(type_tag, row, dst_type, src_type, is_output, 3, remaining - 2 * lanes)
    elif remaining > lanes:
        blend_vectors(type_tag, row, dst_type, src_type, is_output, 2, remaining - lanes)
    elif remaining:
        blend_vectors(type_tag, row, dst_type, src_type, is_output, 1, remaining)


cdef inline void blend_vectors(real* type_tag, Blend row, int dst_type, int src_type,
                               bint is_output, int vectors, isize last) noexcept nogil:
    """The last vector has `last` elements, but is written whole to scratch."""
    cdef real totals[BLENDED_VECTORS]
    cdef real outer, weight
    cdef isize lanes = count_lanes(type_tag), step = lanes * get_itemsize(src_type), i, j, count
    cdef char* address
    cdef int v
    for v in range(vectors):
        totals[v] = fill(type_tag, 0)
    for i in range(row.z.count):
        outer = splat(<real*>row.z.taps[i].weight)
        for j in range(row.y.count):
            weight = splat(<real*>row.y.taps[j].weight)
            weight = weight * outer
            address = (row.src + row.z.taps[i].position * row.z.pitch
                       + row.y.taps[j].position * row.y.pitch)
            for v in range(vectors):
                count = lanes if v < vectors - 1 else last
                totals[v] = totals[v] + weight * load_as(type_tag, address + v * step, count,
                                                         src_type)
                if not is_output:
                    prefetch(address + v * step + BLEND_PREFETCH)
    for v in range(vectors):
        address, weight = row.dst + v * lanes * get_itemsize(dst_type), totals[v]
        store_as(address, weight, last if is_output and v == vectors - 1 else lanes, dst_type)
        if is_output:
            prefetch(address + BLEND_PREFETCH)


cdef inline void gather_pixels(RowBand* band, int rows, RowMatrix matrix,
                               isize itemsize) noexcept nogil:
    cdef Tap* taps = <Tap*>matrix.entries + matrix.starts[0]
    cdef isize size = matrix.pixel_size * itemsize, full_count = size // VECTOR
    cdef isize remainder = size % VECTOR, i, v
    cdef vu8* dst
    cdef vu8* pixel
    cdef int r
    for r in range(rows):
        dst = <vu8*>band.dst[r]
        for i in range(matrix.count):
            pixel = <vu8*>(band.src[r] + taps[i].position * size)
            for v in range(full_count):
                dst[v] = pixel[v]
                prefetch_pair(<char*>(dst + v) + ROW_PREFETCH, <char*>(pixel + v) + ROW_PREFETCH,
                              True)
            if remainder:
                store(dst + full_count, load(pixel + full_count, remainder), remainder)
                prefetch(<char*>(dst + full_count) + ROW_PREFETCH)
            dst = add_offset(dst, size)


cdef inline void interpolate_pixels(real* type_tag, RowBand band, int rows, RowMatrix matrix,
                                    int type) noexcept nogil:
    """The output rows have element type `type`."""
    cdef isize lanes = count_lanes(type_tag), full_count = matrix.pixel_size // lanes, i, v, count
    for i in range(matrix.count):
        count = matrix.starts[i + 1] - matrix.starts[i]
        for v in range(full_count):
            if count == 2:
                interpolate_column(type_tag, band, rows, matrix, i, 2, v * lanes, lanes, type)
            else:
                interpolate_column(type_tag, band, rows, matrix, i, count, v * lanes, lanes, type)
        if matrix.pixel_size % lanes:
            interpolate_column(type_tag, band, rows, matrix, i, count, full_count * lanes,
                               matrix.pixel_size % lanes, type)


cdef inline void interpolate_column(real* type_tag, RowBand band, int rows, RowMatrix matrix,
                                    isize position, isize tap_count, isize channel, isize count,
                                    int type) noexcept nogil:
    cdef real totals[BAND_ROWS]
    cdef Tap* taps = <Tap*>matrix.entries + matrix.starts[position]
    cdef isize itemsize = lane_size(type_tag), offset = 0, k
    cdef real weight
    cdef int r
    for r in range(rows):
        totals[r] = fill(type_tag, 0)
    for k in range(tap_count):
        weight = splat(<real*>taps[k].weight)
        offset = (taps[k].position * matrix.pixel_size + channel) * itemsize
        for r in range(rows):
            totals[r] = totals[r] + weight * load(<real*>(band.src[r] + offset), count * itemsize)
    prefetch_rows(band, rows, offset)
    store_column(<real*>totals, band, rows, position * matrix.pixel_size + channel, count, type)


cdef inline void prefetch_rows(RowBand band, int rows, isize offset) noexcept nogil:
    cdef int r
    for r in range(rows):
        prefetch(band.src[r] + offset + BAND_PREFETCH)


cdef inline void store_column(real* totals, RowBand band, int rows, isize element, isize count,
                              int type) noexcept nogil:
    cdef real value
    cdef int r
    for r in range(rows):
        value = totals[r]
        store_as(band.dst[r] + element * get_itemsize(type), value, count, type)
        prefetch(band.dst[r] + element * get_itemsize(type) + BAND_PREFETCH)


cdef inline void permute_pixels(real* type_tag, RowBand band, int rows, RowMatrix matrix, int type,
                                bint copies) noexcept nogil:
    """The output rows have element type `type`, and so do the input rows if `copies`."""
    cdef real totals[BAND_ROWS]
    cdef int src_type = type if copies else get_float_type(lane_size(type_tag)), r
    cdef isize lanes = count_lanes(type_tag), count = matrix.count * matrix.pixel_size, v, t
    cdef isize remaining = 0
    cdef Term* terms = <Term*>matrix.entries
    for v in range(ceil_div(count, lanes)):
        for r in range(rows):
            totals[r] = fill(type_tag, 0)
        for t in range(matrix.starts[v], matrix.starts[v + 1]):
            remaining = matrix.stop - terms[t].offset
            if remaining >= lanes:
                add_term(<real*>totals, band, rows, terms + t, lanes, src_type, copies)
            else:
                add_term(<real*>totals, band, rows, terms + t, remaining, src_type, copies)
        prefetch_rows(band, rows, (matrix.stop - remaining) * get_itemsize(src_type))
        store_column(<real*>totals, band, rows, v * lanes, count - v * lanes, type)


cdef inline void add_term(real* totals, RowBand band, int rows, Term* term, isize count, int type,
                          bint copies) noexcept nogil:
    cdef Permutation* permutation = <Permutation*>(<char*>term + term.permutation)
    cdef vi32 lanes = permutation.lanes, unused = less(lanes, splat_bits(0)), words
    cdef real value, weights = (<real*>&permutation.weights)[0]
    cdef int r
    for r in range(rows):
        value = load_as(totals, band.src[r] + term.offset * get_itemsize(type), count, type)
        words = (<vi32*>&value)[0]
        words = permute(words, lanes)
        words = words & ~unused
        value = (<real*>&words)[0]
        if copies:
            totals[r] = bit_or(totals[r], value)
        else:
            totals[r] = totals[r] + value * weights
