/* Streaming stores and casts for AVX-512. */
#include "kernel/copy/half.h"
#include "kernel/simd/isa.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx512f")))
#define LOAD_256(p) _mm256_loadu_si256((const void *)(p))
#define STORE_256(p, v) _mm256_storeu_si256((void *)(p), v)

static bool supported(void)
{
    return __builtin_cpu_supports("avx512f");
}

static TARGET void stream_copy(char *dst, const char *src, int64_t lines)
{
    for (; lines; lines--, dst += TDI_CACHE_LINE, src += TDI_CACHE_LINE)
        _mm512_stream_si512((void *)dst, _mm512_loadu_si512(src));
}

static TARGET void stream_fill(char *dst, const char line[TDI_CACHE_LINE], int64_t lines)
{
    __m512i value = _mm512_loadu_si512(line);
    for (; lines; lines--, dst += TDI_CACHE_LINE)
        _mm512_stream_si512((void *)dst, value);
}

static void fence(void)
{
    _mm_sfence();
}

/* AVX512_BF16 has an instruction for this, but it flushes subnormals to zero. */
static TARGET __m256i to_bfloat(__m512 values)
{
    __m512i bits = _mm512_castps_si512(values);
    __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
    __m512i rounded = _mm512_add_epi32(bits, _mm512_add_epi32(odd, _mm512_set1_epi32(0x7FFF)));
    __mmask16 is_nan = _mm512_cmp_ps_mask(values, values, _CMP_UNORD_Q);
    return _mm512_cvtepi32_epi16(_mm512_mask_blend_epi32(is_nan, _mm512_srli_epi32(rounded, 16),
                                                         _mm512_set1_epi32(TDI_BFLOAT_NAN)));
}

static TARGET __m512 from_bytes(const char *src)
{
    return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)src)));
}

TDI_VECTOR_CAST(f32_to_f16, 4, 2, 16,
                STORE_256(dst, _mm512_maskz_cvtps_ph(0xFFFF, _mm512_loadu_ps(src),
                                                     _MM_FROUND_TO_NEAREST_INT)))
TDI_VECTOR_CAST(f16_to_f32, 2, 4, 16, _mm512_storeu_ps(dst, _mm512_cvtph_ps(LOAD_256(src))))
TDI_VECTOR_CAST(f32_to_bf16, 4, 2, 16, STORE_256(dst, to_bfloat(_mm512_loadu_ps(src))))
TDI_VECTOR_CAST(bf16_to_f32, 2, 4, 16,
                _mm512_storeu_si512(dst,
                                    _mm512_slli_epi32(_mm512_cvtepu16_epi32(LOAD_256(src)), 16)))
TDI_VECTOR_CAST(f32_to_f64, 4, 8, 8,
                _mm512_storeu_pd(dst, _mm512_cvtps_pd(_mm256_loadu_ps((const void *)src))))
TDI_VECTOR_CAST(f64_to_f32, 8, 4, 8,
                _mm256_storeu_ps((void *)dst, _mm512_cvtpd_ps(_mm512_loadu_pd(src))))
TDI_VECTOR_CAST(u8_to_f32, 1, 4, 16, _mm512_storeu_ps(dst, from_bytes(src)))
TDI_VECTOR_CAST(i32_to_f32, 4, 4, 16,
                _mm512_storeu_ps(dst, _mm512_cvtepi32_ps(_mm512_loadu_si512(src))))

const tdi_simd tdi_isa_avx512 = {.name = "avx512",
                                 .supported = supported,
                                 .stream_copy = stream_copy,
                                 .stream_fill = stream_fill,
                                 .fence = fence,
                                 TDI_FAST_CASTS(TDI_CAST_INITIALIZER)};
#endif
