#include "kernel/train/optimizer_step.h"

#include <math.h>
#include <string.h>

enum { AHEAD_BYTES = 2048 };

/* The hardware's own prefetcher stops at the end of each page. */
TDI_INLINE void fetch_ahead(const float *from)
{
    __builtin_prefetch((const char *)from + AHEAD_BYTES);
}

#define OWN(name) portable_##name
#define TARGET
#define WIDTH 1
#define FLOATS float
#define ROOT sqrtf
#define DOUBLES double
#define WIDEN(p) (*(p))
#include "kernel/train/optimizer_loops.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define OWN(name) avx2_##name
#define TARGET __attribute__((target("avx2")))
#define WIDTH 8
#define FLOATS __m256
#define ROOT _mm256_sqrt_ps
#define DOUBLES __m256d
#define WIDEN(p) _mm256_cvtps_pd(_mm_loadu_ps(p))
#include "kernel/train/optimizer_loops.h"

#define OWN(name) avx512_##name
#define TARGET __attribute__((target("avx512f")))
#define WIDTH 16
#define FLOATS __m512
#define ROOT _mm512_sqrt_ps
#define DOUBLES __m512d
#define WIDEN(p) _mm512_cvtps_pd(_mm256_loadu_ps(p))
#include "kernel/train/optimizer_loops.h"

#elif defined(__aarch64__)
#include <arm_neon.h>

#define OWN(name) neon_##name
#define TARGET
#define WIDTH 4
#define FLOATS float32x4_t
#define ROOT vsqrtq_f32
#define DOUBLES float64x2_t
#define WIDEN(p) vcvt_f64_f32(vld1_f32(p))
#include "kernel/train/optimizer_loops.h"
#endif

const tdi_descent *tdi_descent_for(const tdi_simd *isa)
{
#if defined(__x86_64__)
    if (isa == &tdi_isa_avx512)
        return &avx512_kernels;
    if (isa == &tdi_isa_avx2)
        return &avx2_kernels;
#elif defined(__aarch64__)
    if (isa == &tdi_isa_neon)
        return &neon_kernels;
#endif
    (void)isa;
    return &portable_kernels;
}
