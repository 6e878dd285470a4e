# The table that lists the taps of a filter pass, as `voxwin.plans.taps` writes it.

cpdef enum SumForm:
    # The terms of a weighted sum: the values, their differences from a pivot, or the differences
    # within mirrored pairs. The last two cancel a constant offset before anything is rounded.
    PLAIN_SUM, CENTERED_SUM, ANTISYMMETRIC_SUM

cdef enum:
    GROUP_LEVELS = 16

cdef struct ListedTap:
    # The line is `offset + steps * tap_step` bytes from `src`.
    isize offset
    isize steps
    uint64_t weight  # as bits of the lines' type

cdef struct TapList:
    # Followed by `count` of `ListedTap`.
    isize count
    isize weighted  # A maximum or minimum then adds each weight to its line.
    # The other fields describe a sum, whose taps are listed in groups of mirror images.
    uint64_t total  # of the weights, as bits of the lines' type
    isize form
    isize pivot_start  # The pivot is the maximum over this group.
    isize pivot_stop
    isize level_count
    isize level_stops[GROUP_LEVELS]  # the index at which the groups of 2**level taps end

TAP_BYTES, TAP_LIST_BYTES, TAP_GROUP_LEVELS = sizeof(ListedTap), sizeof(TapList), GROUP_LEVELS


def pack_tap_list(TapList header):
    return pack_words(&header, sizeof(header))


cdef inline vec* get_tap_line(vec* src, ListedTap* tap, Reduction* r) noexcept nogil:
    return add_offset(src, tap.offset + tap.steps * r.tap_step)
