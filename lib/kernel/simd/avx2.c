/* Streaming stores and casts for AVX2 with F16C. */
#include "kernel/copy/half.h"
#include "kernel/simd/isa.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,f16c")))
#define LOAD_128(p) _mm_loadu_si128((const void *)(p))
#define LOAD_256(p) _mm256_loadu_si256((const void *)(p))
#define LOAD_FLOATS(p) _mm256_loadu_ps((const void *)(p))
#define STORE_128(p, v) _mm_storeu_si128((void *)(p), v)
#define STORE_FLOATS(p, v) _mm256_storeu_ps((void *)(p), v)

static bool supported(void)
{
    unsigned eax, ebx, ecx, edx;
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) &&
           (ecx & bit_F16C);
}

static TARGET void stream_copy(char *dst, const char *src, int64_t lines)
{
    for (; lines; lines--, dst += TDI_CACHE_LINE, src += TDI_CACHE_LINE) {
        __m256i low = LOAD_256(src), high = LOAD_256(src + 32);
        _mm256_stream_si256((void *)dst, low);
        _mm256_stream_si256((void *)(dst + 32), high);
    }
}

static TARGET void stream_fill(char *dst, const char line[TDI_CACHE_LINE], int64_t lines)
{
    __m256i low = LOAD_256(line), high = LOAD_256(line + 32);
    for (; lines; lines--, dst += TDI_CACHE_LINE) {
        _mm256_stream_si256((void *)dst, low);
        _mm256_stream_si256((void *)(dst + 32), high);
    }
}

static void fence(void)
{
    _mm_sfence();
}

static TARGET __m128i to_bfloat(__m256 values)
{
    __m256i bits = _mm256_castps_si256(values);
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    __m256i rounded = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7FFF)));
    __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
    __m256i wide = _mm256_blendv_epi8(_mm256_srli_epi32(rounded, 16),
                                      _mm256_set1_epi32(TDI_BFLOAT_NAN), is_nan);
    return _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
}

TDI_VECTOR_CAST(f32_to_f16, 4, 2, 8,
                STORE_128(dst, _mm256_cvtps_ph(LOAD_FLOATS(src), _MM_FROUND_TO_NEAREST_INT)))
TDI_VECTOR_CAST(f16_to_f32, 2, 4, 8, STORE_FLOATS(dst, _mm256_cvtph_ps(LOAD_128(src))))
TDI_VECTOR_CAST(f32_to_bf16, 4, 2, 8, STORE_128(dst, to_bfloat(LOAD_FLOATS(src))))
TDI_VECTOR_CAST(bf16_to_f32, 2, 4, 8,
                _mm256_storeu_si256((void *)dst,
                                    _mm256_slli_epi32(_mm256_cvtepu16_epi32(LOAD_128(src)), 16)))
TDI_VECTOR_CAST(f32_to_f64, 4, 8, 4,
                _mm256_storeu_pd((void *)dst, _mm256_cvtps_pd(_mm_loadu_ps((const void *)src))))
TDI_VECTOR_CAST(f64_to_f32, 8, 4, 4,
                _mm_storeu_ps((void *)dst, _mm256_cvtpd_ps(_mm256_loadu_pd((const void *)src))))
TDI_VECTOR_CAST(
    u8_to_f32, 1, 4, 8,
    STORE_FLOATS(dst, _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)src)))))
TDI_VECTOR_CAST(i32_to_f32, 4, 4, 8, STORE_FLOATS(dst, _mm256_cvtepi32_ps(LOAD_256(src))))

const tdi_simd tdi_isa_avx2 = {.name = "avx2",
                               .supported = supported,
                               .stream_copy = stream_copy,
                               .stream_fill = stream_fill,
                               .fence = fence,
                               TDI_FAST_CASTS(TDI_CAST_INITIALIZER)};
#endif
