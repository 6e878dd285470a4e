/* Vector types and one-line operations, for GCC and Clang. The target flags choose the width.
 *
 * The macros take any of the vector types. A mask has its operands' type, with all bits set in
 * the lanes where it holds. Vectors may be unaligned.
 */
#include <stdint.h>
#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(__AVX512BW__)
#define VX_BYTES 64
#define VX_X86(f) _mm512_##f
#define VX_WORDS(f, n) f(0, n), f(1, n), f(2, n), f(3, n), f(4, n), f(5, n), f(6, n), f(7, n), \
    f(8, n), f(9, n), f(10, n), f(11, n), f(12, n), f(13, n), f(14, n), f(15, n)
#elif defined(__AVX2__)
#define VX_BYTES 32
#define VX_X86(f) _mm256_##f
#define VX_WORDS(f, n) f(0, n), f(1, n), f(2, n), f(3, n), f(4, n), f(5, n), f(6, n), f(7, n)
#else
#define VX_BYTES 16
#define VX_X86(f) _mm_##f
#define VX_WORDS(f, n) f(0, n), f(1, n), f(2, n), f(3, n)
#endif

#if defined(__AVX512BW__) || defined(__aarch64__)
#define VX_REGISTERS 32
#else
#define VX_REGISTERS 16
#endif

#define VX_OF(bytes) __attribute__((vector_size(bytes), aligned(1), may_alias))
typedef float vf32 VX_OF(VX_BYTES);
typedef double vf64 VX_OF(VX_BYTES);
typedef int8_t vi8 VX_OF(VX_BYTES);
typedef int16_t vi16 VX_OF(VX_BYTES);
typedef int32_t vi32 VX_OF(VX_BYTES);
typedef int64_t vi64 VX_OF(VX_BYTES);
typedef uint8_t vu8 VX_OF(VX_BYTES);
typedef uint16_t vu16 VX_OF(VX_BYTES);
typedef uint32_t vu32 VX_OF(VX_BYTES);
typedef uint64_t vu64 VX_OF(VX_BYTES);
typedef long long vx_bits __attribute__((vector_size(VX_BYTES)));

/* Single elements. */
#define vx_lane(v, i) ((v)[i])
#define vx_set_lane(v, i, value) ((v)[i] = (value))
#define vx_lane_bytes(p) ((intptr_t)sizeof((*(p))[0]))
#define vx_scalar(p) \
    (((struct __attribute__((packed, may_alias)) { __typeof__((*(p))[0]) item; } *)(p))->item)
#define vx_store_scalar(p, value) (vx_scalar(p) = (value))
#define vx_fill(p, value) ((__typeof__((*(p))[0]))(value) - (__typeof__(*(p))){0})
#define vx_splat(p) vx_fill(p, vx_scalar(p))

/* Masks and bits. */
#define vx_as(v, x) ((__typeof__(v))(x))
#define vx_ints(v) ((__typeof__((v) < (v)))(v))
#define vx_less(a, b) vx_as(a, (a) < (b))
#define vx_equal(a, b) vx_as(a, (a) == (b))
#define vx_not_equal(a, b) vx_as(a, (a) != (b))
#define vx_and(a, b) vx_as(a, vx_ints(a) & vx_ints(b))
#define vx_or(a, b) vx_as(a, vx_ints(a) | vx_ints(b))
#define vx_xor(a, b) vx_as(a, vx_ints(a) ^ vx_ints(b))
#define vx_not(a) vx_as(a, ~vx_ints(a))
#define vx_select(mask, a, b) vx_as(a, (vx_ints(mask) & vx_ints(a)) | (~vx_ints(mask) & vx_ints(b)))
#define vx_abs(v) vx_as(v, vx_ints(v) & ~vx_ints(-(__typeof__(v)){0}))
#if defined(__AVX512BW__)
#define vx_any(v) (_mm512_test_epi64_mask((vx_bits)(v), (vx_bits)(v)) != 0)
#elif defined(__AVX2__)
#define vx_any(v) (!_mm256_testz_si256((vx_bits)(v), (vx_bits)(v)))
#else
#define vx_any(v) ((((vu64)(v))[0] | ((vu64)(v))[1]) != 0)
#endif

/* Indices, held in the bits of any vector with 4- or 8-byte lanes. */
static const int32_t vx_iota32[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
static const int64_t vx_iota64[8] = {0, 1, 2, 3, 4, 5, 6, 7};
#define vx_iota(p) \
    (*(__typeof__(p))(vx_lane_bytes(p) == 4 ? (const void *)vx_iota32 : (const void *)vx_iota64))
#define vx_index_lane(v, i) (vx_ints(v)[i])
#define vx_index_add(v, n) vx_as(v, vx_ints(v) + (__typeof__(vx_ints(v)[0]))(n))
#define vx_shift_bits_left(v, n) vx_as(v, vx_lane_bytes(&(v)) == 4 \
    ? (vu8)((vu32)(v) << ((n) & 31)) : (vu8)((vu64)(v) << (n)))
#define vx_index_less(a, b) vx_as(a, vx_ints(a) < vx_ints(b))
#define vx_index_below(v, n) vx_index_less(v, vx_index_add(vx_xor(v, v), n))
#define vx_index_within(v, first, count) \
    vx_and(vx_not(vx_index_below(v, first)), vx_index_below(v, (first) + (count)))
#define vx_index_min(a, b) vx_select(vx_index_less(a, b), a, b)

/* The max or min of floats, where a NaN in either gives NaN. x86 gives the second operand. */
#if defined(__AVX512BW__)
#define VX_PICK_REAL(f, s, bits, type, a, b) (vu8)_mm512_mask_##f##_##s( \
    (type)(a), _mm512_cmp_##s##_mask((type)(a), (type)(a), _CMP_ORD_Q), (type)(a), (type)(b))
#elif defined(__x86_64__)
#define VX_PICK_REAL(f, s, bits, type, a, b) \
    ((vu8)VX_X86(f##_##s)((type)(a), (type)(b)) | (vu8)vx_not_equal(a, a))
#elif defined(__aarch64__)
#define VX_PICK_REAL(f, s, bits, type, a, b) (vu8)v##f##q_f##bits((type)(a), (type)(b))
#else
#define VX_PICK_REAL(f, s, bits, type, a, b) (vu8)vx_or(vx_compare_##f(b, a), vx_not_equal(a, a))
#endif
#define vx_compare_max(a, b) vx_select(vx_less(a, b), b, a)
#define vx_compare_min(a, b) vx_select(vx_less(b, a), b, a)
#define vx_or_nan(f, a, b) vx_as(a, vx_lane_bytes(&(a)) == 4 \
    ? VX_PICK_REAL(f, ps, 32, vf32, a, b) : VX_PICK_REAL(f, pd, 64, vf64, a, b))
#define vx_max_or_nan(a, b) vx_or_nan(max, a, b)
#define vx_min_or_nan(a, b) vx_or_nan(min, a, b)

/* The max or min of integers. */
#define vx_is_signed(v) ((__typeof__((v)[0]))-1 < 0)
#if defined(__AVX2__)
#define VX_PICK_INT(f, bits, lanes, a, b) (vu8)(vx_is_signed(a) \
    ? VX_X86(f##_epi##bits)((vx_bits)(a), (vx_bits)(b)) : VX_X86(f##_epu##bits)((vx_bits)(a), (vx_bits)(b)))
#elif defined(__aarch64__)
#define VX_PICK_INT(f, bits, lanes, a, b) (vx_is_signed(a) \
    ? (vu8)v##f##q_s##bits((int##bits##x##lanes##_t)(a), (int##bits##x##lanes##_t)(b)) \
    : (vu8)v##f##q_u##bits((uint##bits##x##lanes##_t)(a), (uint##bits##x##lanes##_t)(b)))
#else
#define VX_PICK_INT(f, bits, lanes, a, b) (vu8)vx_compare_##f(a, b)
#endif
#if defined(__AVX512BW__)
#define VX_PICK_LONG(f, a, b) VX_PICK_INT(f, 64, 2, a, b)
#else
#define VX_PICK_LONG(f, a, b) (vu8)vx_compare_##f(a, b)
#endif
#define vx_int_pick(f, a, b) vx_as(a, vx_lane_bytes(&(a)) == 1 ? VX_PICK_INT(f, 8, 16, a, b) \
    : vx_lane_bytes(&(a)) == 2 ? VX_PICK_INT(f, 16, 8, a, b) \
    : vx_lane_bytes(&(a)) == 4 ? VX_PICK_INT(f, 32, 4, a, b) : VX_PICK_LONG(f, a, b))
#define vx_int_max(a, b) vx_int_pick(max, a, b)
#define vx_int_min(a, b) vx_int_pick(min, a, b)

/* The index of a mask's first set byte, or the vector size if none is set. */
#define vx_first_bit(bits, none) ((bits) ? __builtin_ctzll(bits) : (none))
#if defined(__AVX512BW__)
#define vx_first_set_byte(mask) vx_first_bit(_mm512_movepi8_mask((vx_bits)(mask)), 64)
#elif defined(__x86_64__)
#define vx_first_set_byte(mask) \
    __builtin_ctzll((uint32_t)VX_X86(movemask_epi8)((vx_bits)(mask)) | 1ULL << VX_BYTES)
#else
#define vx_first_set_byte(mask) \
    (vx_first_bit(((vu64)(mask))[0], 64 + vx_first_bit(((vu64)(mask))[1], 64)) / 8)
#endif

/* The first `n` bytes of a vector, fewer than all, where the CPU has masks for its lanes. A load
 * leaves the rest zero. */
#if defined(__AVX512BW__)
#define vx_has_masks(p) 1
#define vx_load_masked(p, n) vx_as(*(p), _mm512_maskz_loadu_epi8((1ULL << (n)) - 1, p))
#define vx_store_masked(p, v, n) _mm512_mask_storeu_epi8(p, (1ULL << (n)) - 1, (__m512i)(v))
#elif defined(__AVX2__)
#define vx_has_masks(p) (vx_lane_bytes(p) >= 4)
#define vx_word_mask(n) ((__m256i)(*(vi32 *)vx_iota32 < (int32_t)((n) / 4)))
#define vx_load_masked(p, n) vx_as(*(p), _mm256_maskload_epi32((int *)(p), vx_word_mask(n)))
#define vx_store_masked(p, v, n) _mm256_maskstore_epi32((int *)(p), vx_word_mask(n), (__m256i)(v))
#else
#define vx_has_masks(p) 0
#define vx_load_masked(p, n) (*(p))
#define vx_store_masked(p, v, n) (void)0
#endif

/* The two halves of a transpose step: a and b swap alternate blocks of `n` 4-byte words. */
#if defined(__clang__)
#define vx_words(a, b, ...) vx_as(a, __builtin_shufflevector((vf32)(a), (vf32)(b), __VA_ARGS__))
#else
#define vx_words(a, b, ...) vx_as(a, __builtin_shuffle((vf32)(a), (vf32)(b), (vi32){__VA_ARGS__}))
#endif
#define VX_LOW(i, n) ((i) & (n) ? VX_BYTES / 4 + (i) - (n) : (i))
#define VX_HIGH(i, n) ((VX_LOW(i, n) + (n)) % (VX_BYTES / 2))
#define vx_swap_blocks_low(a, b, n) vx_words(a, b, VX_WORDS(VX_LOW, n))
#define vx_swap_blocks_high(a, b, n) vx_words(a, b, VX_WORDS(VX_HIGH, n))

/* The 4-byte words of v selected by the low bits of `lanes`. */
#if defined(__AVX512BW__)
#define vx_permute(v, lanes) vx_as(v, _mm512_permutexvar_epi32((__m512i)(lanes), (__m512i)(v)))
#elif defined(__AVX2__)
#define vx_permute(v, lanes) vx_as(v, _mm256_permutevar8x32_epi32((__m256i)(v), (__m256i)(lanes)))
#elif defined(__aarch64__)
#define vx_permute(v, lanes) \
    vx_as(v, vqtbl1q_u8((vu8)(v), (vu8)(((vu32)(lanes) & 3) * 0x04040404 + 0x03020100)))
#else
#define vx_permute(v, n) ((vi32){(v)[(n)[0] & 3], (v)[(n)[1] & 3], (v)[(n)[2] & 3], (v)[(n)[3] & 3]})
#endif

/* The even or odd lanes of a and then b. */
#define VX_EVEN(i, n) ((i) / (n) * 2 * (n) + (i) % (n))
#define vx_even_words(a, b, n) vx_words(a, b, VX_WORDS(VX_EVEN, n))
#define VX_ODD(i, n) ((VX_EVEN(i, n) + (n)) % (VX_BYTES / 2))
#define vx_odd_words(a, b, n) vx_words(a, b, VX_WORDS(VX_ODD, n))
typedef uint8_t vx_half8 VX_OF(VX_BYTES / 2);
typedef uint16_t vx_half16 VX_OF(VX_BYTES / 2);
#define vx_store_even8(p, v) (*(vx_half8 *)(p) = __builtin_convertvector((vu16)(v), vx_half8))
#define vx_store_even16(p, v) (*(vx_half16 *)(p) = __builtin_convertvector((vu32)(v), vx_half16))

/* Converts VX_BYTES / 4 elements between pointers to any two scalar types. Clang
 * lowers a vector's alignment only in a typedef. */
#define VX_LANES_AT(p, name) typedef __typeof__(*(p)) name VX_OF(VX_BYTES / 4 * sizeof(*(p)))
#define vx_convert(to, from) ({ VX_LANES_AT(to, to_); VX_LANES_AT(from, from_); \
    *(to_ *)(to) = __builtin_convertvector(*(from_ *)(from), to_); })

/* 16-bit integers at an address, each in a 4-byte lane. GCC would widen them in two halves. */
#if defined(__AVX512BW__)
#define vx_load_shorts(p) ((vi32)_mm512_cvtepu16_epi32(_mm256_loadu_si256((void *)(p))))
#elif defined(__AVX2__)
#define vx_load_shorts(p) ((vi32)_mm256_cvtepu16_epi32(_mm_loadu_si128((void *)(p))))
#elif defined(__aarch64__)
#define vx_load_shorts(p) ((vi32)vmovl_u16(*(vx_half16 *)(p)))
#else
#define vx_load_shorts(p) __builtin_convertvector(*(vx_half16 *)(p), vi32)
#endif

/* float16 at an address, to and from a vector of floats, where the CPU has the instructions. */
#if defined(__AVX512BW__)
#define VX_HAS_HALVES 1
#define vx_load_halves(p) ((vi32)_mm512_cvtph_ps(_mm256_loadu_si256((void *)(p))))
#define vx_store_halves(p, v) _mm256_storeu_si256((void *)(p), _mm512_cvtps_ph((__m512)(v), 0))
#elif defined(__AVX2__) && defined(__F16C__)
#define VX_HAS_HALVES 1
#define vx_load_halves(p) ((vi32)_mm256_cvtph_ps(_mm_loadu_si128((void *)(p))))
#define vx_store_halves(p, v) _mm_storeu_si128((void *)(p), _mm256_cvtps_ph((__m256)(v), 0))
#elif defined(__aarch64__)
#define VX_HAS_HALVES 1
#define vx_load_halves(p) ((vi32)vcvt_f32_f16((float16x4_t)*(vx_half16 *)(p)))
#define vx_store_halves(p, v) (*(vx_half16 *)(p) = (vx_half16)vcvt_f16_f32((vf32)(v)))
#else
#define VX_HAS_HALVES 0
#define vx_load_halves(p) ((vi32){0})
#define vx_store_halves(p, v) (void)0
#endif
