/* The kernels in plain C: the reference that the vector ones are tested against. */
#include "kernel/copy/half.h"
#include "kernel/simd/isa.h"

static bool supported(void)
{
    return true;
}

/* C has no store that goes past the cache. The next best is to prefetch each line early. */
enum { LINES_AHEAD = 32, BYTES_AHEAD = LINES_AHEAD * TDI_CACHE_LINE };

static void stream_copy(char *dst, const char *src, int64_t lines)
{
    for (; lines; lines--, dst += TDI_CACHE_LINE, src += TDI_CACHE_LINE) {
        if (lines > LINES_AHEAD) {
            __builtin_prefetch(src + BYTES_AHEAD);
            __builtin_prefetch(dst + BYTES_AHEAD, 1);
        }
        memcpy(dst, src, TDI_CACHE_LINE);
    }
}

static void stream_fill(char *dst, const char line[TDI_CACHE_LINE], int64_t lines)
{
    for (; lines; lines--, dst += TDI_CACHE_LINE) {
        if (lines > LINES_AHEAD)
            __builtin_prefetch(dst + BYTES_AHEAD, 1);
        memcpy(dst, line, TDI_CACHE_LINE);
    }
}

static void fence(void)
{
}

#define CAST(name, From, To, convert)                                                              \
    static void name(char *dst, const char *src, int64_t count)                                    \
    {                                                                                              \
        for (; count; count--, src += sizeof(From), dst += sizeof(To)) {                           \
            From from;                                                                             \
            memcpy(&from, src, sizeof from);                                                       \
            To to = convert(from);                                                                 \
            memcpy(dst, &to, sizeof to);                                                           \
        }                                                                                          \
    }

CAST(f32_to_f16, float, uint16_t, tdi_to_half)
CAST(f16_to_f32, uint16_t, float, tdi_from_half)
CAST(f32_to_bf16, float, uint16_t, tdi_to_bfloat)
CAST(bf16_to_f32, uint16_t, float, tdi_from_bfloat)
CAST(f32_to_f64, float, double, (double))
CAST(f64_to_f32, double, float, (float))
CAST(u8_to_f32, uint8_t, float, (float))
CAST(i32_to_f32, int32_t, float, (float))

const tdi_simd tdi_isa_portable = {.name = "portable",
                                   .supported = supported,
                                   .stream_copy = stream_copy,
                                   .stream_fill = stream_fill,
                                   .fence = fence,
                                   TDI_FAST_CASTS(TDI_CAST_INITIALIZER)};
