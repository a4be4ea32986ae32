/* The kernels that differ by instruction set. */
#ifndef TDI_KERNEL_SIMD_ISA_H
#define TDI_KERNEL_SIMD_ISA_H

#include "base/dtype.h"

enum { TDI_CACHE_LINE = 64 };

/* The conversions that programs do in bulk. Others go through kernel/copy/cast.c's wide types. */
#define TDI_FAST_CASTS(X)                                                                          \
    X(f32_to_f16, TDICT_FLOAT32, TDICT_FLOAT16)                                                    \
    X(f16_to_f32, TDICT_FLOAT16, TDICT_FLOAT32)                                                    \
    X(f32_to_bf16, TDICT_FLOAT32, TDICT_BFLOAT16)                                                  \
    X(bf16_to_f32, TDICT_BFLOAT16, TDICT_FLOAT32)                                                  \
    X(f32_to_f64, TDICT_FLOAT32, TDICT_FLOAT64)                                                    \
    X(f64_to_f32, TDICT_FLOAT64, TDICT_FLOAT32)                                                    \
    X(u8_to_f32, TDICT_UINT8, TDICT_FLOAT32)                                                       \
    X(i32_to_f32, TDICT_INT32, TDICT_FLOAT32)

/* Contiguous, and not necessarily aligned. */
typedef void tdi_cast_fn(char *dst, const char *src, int64_t count);

typedef struct tdi_simd {
    const char *name;
    bool (*supported)(void);
    /* Write whole, aligned cache lines past the cache. Call `fence` before others may read them. */
    void (*stream_copy)(char *dst, const char *src, int64_t lines);
    void (*stream_fill)(char *dst, const char line[TDI_CACHE_LINE], int64_t lines);
    void (*fence)(void);
#define TDI_CAST_MEMBER(name, from, to) tdi_cast_fn *name;
    TDI_FAST_CASTS(TDI_CAST_MEMBER)
} tdi_simd;

#define TDI_CAST_INITIALIZER(name, from, to) .name = (name),

/* Define a vector cast from a statement that converts `lanes` elements at `src` into `dst`. */
#define TDI_VECTOR_CAST(name, from_size, to_size, lanes, ...)                                      \
    static TARGET void name(char *dst, const char *src, int64_t count)                             \
    {                                                                                              \
        for (; count >= (lanes); count -= (lanes)) {                                               \
            __VA_ARGS__;                                                                           \
            src += (size_t)(from_size) * (lanes);                                                  \
            dst += (size_t)(to_size) * (lanes);                                                    \
        }                                                                                          \
        tdi_isa_portable.name(dst, src, count);                                                    \
    }

extern const tdi_simd tdi_isa_portable, tdi_isa_avx2, tdi_isa_avx512, tdi_isa_neon;

const tdi_simd *tdi_isa_current(void);

/* The kernels whose `stream_` members to use: the current ones, unless others are faster here. */
const tdi_simd *tdi_isa_for_streaming(void);

#endif
