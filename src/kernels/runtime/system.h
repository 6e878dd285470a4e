/* Compiler hints, atomics, and CPU and OS queries. */
#include <stdint.h>

#if defined(__x86_64__)
#define VX_REGISTER "v"
#elif defined(__aarch64__)
#define VX_REGISTER "w"
#else
#define VX_REGISTER "m"
#endif

#define vx_prefetch(p) __builtin_prefetch(p, 0, 2)
/* Stops the compiler from splitting a pointer back into the terms of its sum. */
#define vx_pin_pointer(p) __asm__("" : "+r"(p))
/* Stops the compiler from holding an array in registers. */
#define vx_keep_in_memory(p) __asm__ volatile("" : : "r"(p) : "memory")
/* Stops the compiler from reusing a value's register for a sum, which it would then have to move back. */
#define vx_keep_alive(value) __asm__("" : : VX_REGISTER(value))
/* Stops the compiler from loading a vector again for each use, which is slow across cache lines. */
#define vx_pin_vector(value) __asm__("" : "+" VX_REGISTER(value))
/* Marks a loop as hot, so that register allocation favors it. */
#define vx_is_likely(test) __builtin_expect_with_probability(!!(test), 1, 0.995)

#define vx_atomic_add(p, n) __atomic_fetch_add(p, n, __ATOMIC_ACQ_REL)
#define vx_atomic_load(p) __atomic_load_n(p, __ATOMIC_ACQUIRE)
/* Faults a page in for writing, and changes nothing. */
#define vx_touch_page(p) (void)__atomic_fetch_or((volatile char *)(p), 0, __ATOMIC_RELAXED)

/* `__builtin_cpu_supports` needs a runtime library, and reports no features on Windows. */
#if defined(__x86_64__)
#include <cpuid.h>
#define vx_cpuid(leaf, subleaf, r) __get_cpuid_count(leaf, subleaf, (r), (r) + 1, (r) + 2, (r) + 3)
#define vx_read_xcr0() ({ uint32_t low_; __asm__ volatile("xgetbv" : "=a"(low_) : "c"(0) : "edx"); low_; })
#else
#define vx_cpuid(leaf, subleaf, r) 0
#define vx_read_xcr0() 0
#endif

#if defined(__APPLE__)
#include <sys/sysctl.h>
#define vx_darwin_has_avx512() ({ int flag_ = 0; size_t size_ = sizeof(flag_); \
    sysctlbyname("hw.optional.avx512f", &flag_, &size_, NULL, 0) == 0 && flag_; })
#else
#define vx_darwin_has_avx512() 0
#endif

#if defined(__linux__)
#include <sys/mman.h>
#define vx_advise_huge_pages(p, n) madvise(p, n, MADV_HUGEPAGE)
#else
#define vx_advise_huge_pages(p, n) 0
#endif
