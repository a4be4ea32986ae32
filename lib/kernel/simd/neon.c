/* Streaming stores and casts for NEON. */
#include "kernel/copy/half.h"
#include "kernel/simd/isa.h"

#ifdef __aarch64__
#include <arm_neon.h>

#define TARGET

/* Everything is loaded and stored as bytes, which need no alignment. */
#define LOAD_64(type, p) vreinterpret_##type##_u8(vld1_u8((const uint8_t *)(p)))
#define LOAD_128(type, p) vreinterpretq_##type##_u8(vld1q_u8((const uint8_t *)(p)))
#define STORE_64(type, p, v) vst1_u8((uint8_t *)(p), vreinterpret_u8_##type(v))
#define STORE_128(type, p, v) vst1q_u8((uint8_t *)(p), vreinterpretq_u8_##type(v))

static bool supported(void)
{
    return true;
}

static inline void stream_line(char *dst, uint8x16x4_t line)
{
    __asm__ volatile("stnp %q1, %q2, [%0]\n\t"
                     "stnp %q3, %q4, [%0, #32]"
                     :
                     : "r"(dst), "w"(line.val[0]), "w"(line.val[1]), "w"(line.val[2]),
                       "w"(line.val[3])
                     : "memory");
}

static void stream_copy(char *dst, const char *src, int64_t lines)
{
    for (; lines; lines--, dst += TDI_CACHE_LINE, src += TDI_CACHE_LINE)
        stream_line(dst, vld1q_u8_x4((const uint8_t *)src));
}

static void stream_fill(char *dst, const char line[TDI_CACHE_LINE], int64_t lines)
{
    uint8x16x4_t value = vld1q_u8_x4((const uint8_t *)line);
    for (; lines; lines--, dst += TDI_CACHE_LINE)
        stream_line(dst, value);
}

static void fence(void)
{
    __asm__ volatile("dmb ishst" ::: "memory");
}

static uint16x4_t to_bfloat(float32x4_t values)
{
    uint32x4_t bits = vreinterpretq_u32_f32(values);
    uint32x4_t odd = vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1));
    uint16x4_t rounded = vaddhn_u32(bits, vaddq_u32(odd, vdupq_n_u32(0x7FFF)));
    return vbsl_u16(vmovn_u32(vceqq_f32(values, values)), rounded, vdup_n_u16(TDI_BFLOAT_NAN));
}

static void from_eight_bytes(char *dst, const char *src)
{
    uint16x8_t wide = vmovl_u8(vld1_u8((const uint8_t *)src));
    STORE_128(f32, dst, vcvtq_f32_u32(vmovl_u16(vget_low_u16(wide))));
    STORE_128(f32, dst + 16, vcvtq_f32_u32(vmovl_high_u16(wide)));
}

TDI_VECTOR_CAST(f32_to_f16, 4, 2, 4, STORE_64(f16, dst, vcvt_f16_f32(LOAD_128(f32, src))))
TDI_VECTOR_CAST(f16_to_f32, 2, 4, 4, STORE_128(f32, dst, vcvt_f32_f16(LOAD_64(f16, src))))
TDI_VECTOR_CAST(f32_to_bf16, 4, 2, 4, STORE_64(u16, dst, to_bfloat(LOAD_128(f32, src))))
TDI_VECTOR_CAST(bf16_to_f32, 2, 4, 4, STORE_128(u32, dst, vshll_n_u16(LOAD_64(u16, src), 16)))
TDI_VECTOR_CAST(f32_to_f64, 4, 8, 2, STORE_128(f64, dst, vcvt_f64_f32(LOAD_64(f32, src))))
TDI_VECTOR_CAST(f64_to_f32, 8, 4, 2, STORE_64(f32, dst, vcvt_f32_f64(LOAD_128(f64, src))))
TDI_VECTOR_CAST(u8_to_f32, 1, 4, 8, from_eight_bytes(dst, src))
TDI_VECTOR_CAST(i32_to_f32, 4, 4, 4, STORE_128(f32, dst, vcvtq_f32_s32(LOAD_128(s32, src))))

const tdi_simd tdi_isa_neon = {.name = "neon",
                               .supported = supported,
                               .stream_copy = stream_copy,
                               .stream_fill = stream_fill,
                               .fence = fence,
                               TDI_FAST_CASTS(TDI_CAST_INITIALIZER)};
#endif
