# Cython declarations for the headers. Vectors are declared as scalars, so `a * b + c` compiles.
# Macros are declared to return `char`, which Cython assigns to any type without a cast.

from libc.stdint cimport (int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t,
                          uintptr_t)
from libc.stdlib cimport llabs
from libc.string cimport memcpy, memset

ctypedef Py_ssize_t isize

cdef extern from "vectors.h" nogil:
    enum:
        VECTOR "VX_BYTES"
        REGISTERS "VX_REGISTERS"
        HAS_HALVES "VX_HAS_HALVES"

    ctypedef float vf32
    ctypedef double vf64
    ctypedef signed char vi8
    ctypedef short vi16
    ctypedef int vi32
    ctypedef long long vi64
    ctypedef unsigned char vu8
    ctypedef unsigned short vu16
    ctypedef unsigned int vu32
    ctypedef unsigned long long vu64

    double get_lane "vx_lane"(...)
    void set_lane "vx_set_lane"(...)
    isize lane_size "vx_lane_bytes"(...)
    char load_scalar "vx_scalar"(...)
    void store_scalar "vx_store_scalar"(...)
    char fill "vx_fill"(...)
    char splat "vx_splat"(...)

    char less "vx_less"(...)
    char equal "vx_equal"(...)
    char not_equal "vx_not_equal"(...)
    char bit_and "vx_and"(...)
    char bit_or "vx_or"(...)
    char bit_xor "vx_xor"(...)
    char bit_not "vx_not"(...)
    char select "vx_select"(...)
    char absolute "vx_abs"(...)
    bint any_lane "vx_any"(...)

    char iota "vx_iota"(...)
    isize get_index_lane "vx_index_lane"(...)
    char index_add "vx_index_add"(...)
    char shift_bits_left "vx_shift_bits_left"(...)
    char index_less "vx_index_less"(...)
    char index_min "vx_index_min"(...)
    char index_within "vx_index_within"(...)
    char max_or_nan "vx_max_or_nan"(...)
    char min_or_nan "vx_min_or_nan"(...)
    char int_max "vx_int_max"(...)
    char int_min "vx_int_min"(...)
    isize find_first_set_byte "vx_first_set_byte"(...)

    bint has_masks "vx_has_masks"(...)
    char load_masked "vx_load_masked"(...)
    void store_masked "vx_store_masked"(...)
    char swap_blocks_low "vx_swap_blocks_low"(...)
    char swap_blocks_high "vx_swap_blocks_high"(...)
    char permute "vx_permute"(...)
    char select_even_words "vx_even_words"(...)
    char select_odd_words "vx_odd_words"(...)
    void store_even8 "vx_store_even8"(...)
    void store_even16 "vx_store_even16"(...)
    void convert_lanes "vx_convert"(...)
    char load_shorts "vx_load_shorts"(...)
    char load_halves "vx_load_halves"(...)
    void store_halves "vx_store_halves"(...)

cdef extern from "system.h" nogil:
    void prefetch "vx_prefetch"(char* get_address)
    void pin_pointer "vx_pin_pointer"(...)
    void keep_in_memory "vx_keep_in_memory"(...)
    bint is_likely "vx_is_likely"(isize test)
    void pin_vector "vx_pin_vector"(...)
    void keep_alive "vx_keep_alive"(...)
    isize atomic_add "vx_atomic_add"(isize* counter, isize amount)
    isize atomic_load "vx_atomic_load"(isize* counter)
    void touch_page "vx_touch_page"(char* get_address)
    bint query_cpuid "vx_cpuid"(unsigned int leaf, unsigned int subleaf, unsigned int* registers)
    uint32_t read_xcr0 "vx_read_xcr0"()
    bint darwin_has_avx512 "vx_darwin_has_avx512"()
    int advise_huge_pages "vx_advise_huge_pages"(void* start, size_t size)

ctypedef fused real:
    vf32
    vf64

ctypedef fused integral:
    vi8
    vi16
    vi32
    vi64
    vu32
    vu64

ctypedef fused vec:
    vf32
    vf64
    vi8
    vi16
    vi32
    vi64
    vu8
    vu16
    vu32
    vu64

cdef enum:
    MAX_LANES = 16  # of 4 bytes or more


cdef inline vec* add_offset(vec* p, isize offset) noexcept nogil:
    """Offsets and strides are in bytes everywhere, as NumPy's are."""
    return <vec*>(<char*>p + offset)


cdef inline real max_ignore_nan(real a, real b) noexcept nogil:
    """Elementwise maximum that ignores a NaN in `b`."""
    return select(less(a, b), b, a)


cdef inline double reduce_add(real v) noexcept nogil:
    cdef double total = 0
    cdef int i
    for i in range(VECTOR // lane_size(&v)):
        total += get_lane(v, i)
    return total


cdef inline double reduce_max(real v) noexcept nogil:
    cdef double best = get_lane(v, 0)
    cdef int i
    for i in range(1, VECTOR // lane_size(&v)):
        best = max(best, get_lane(v, i))
    return best


cdef inline void swap_blocks(vec* a, vec* b, isize size) noexcept nogil:
    """One step of a transpose: a's odd blocks of `size` bytes swap with b's even ones."""
    cdef vec x = a[0], y = b[0]
    if size == 4:
        a[0] = swap_blocks_low(x, y, 1)
        b[0] = swap_blocks_high(x, y, 1)
    elif size == 8:
        a[0] = swap_blocks_low(x, y, 2)
        b[0] = swap_blocks_high(x, y, 2)
    elif size == 16:
        a[0] = swap_blocks_low(x, y, 4)
        b[0] = swap_blocks_high(x, y, 4)
    else:
        a[0] = swap_blocks_low(x, y, 8)
        b[0] = swap_blocks_high(x, y, 8)


cdef inline void transpose(vec* rows) noexcept nogil:
    """Transpose a square of 4- or 8-byte lanes in registers."""
    cdef int lanes = VECTOR // lane_size(rows), step, i
    for step in range(4):
        for i in range(MAX_LANES):
            if i < lanes and (1 << step) < lanes and not i & (1 << step):
                swap_blocks(&rows[i], &rows[i + (1 << step)], lane_size(rows) << step)


cdef inline real sum_each_row(real* rows) noexcept nogil:
    """Return the row sums of a square matrix as one vector. `rows` is clobbered."""
    cdef int lanes = VECTOR // lane_size(rows), step, i
    for step in range(4):
        for i in range(MAX_LANES):
            if i < lanes and (1 << step) < lanes and not i & ((2 << step) - 1):
                swap_blocks(&rows[i], &rows[i + (1 << step)], lane_size(rows) << step)
                rows[i] = rows[i] + rows[i + (1 << step)]
    return rows[0]


cdef inline isize round_up_to_vector(isize size) noexcept nogil:
    return (size + VECTOR - 1) // VECTOR * VECTOR


cdef inline isize ceil_div(isize a, isize b) noexcept nogil:
    """For a >= 0."""
    return (a + b - 1) // b
