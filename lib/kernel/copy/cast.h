/* Converting between any two dtypes, by way of a few wide types. */
#ifndef TDI_KERNEL_COPY_CAST_H
#define TDI_KERNEL_COPY_CAST_H

#include "kernel/simd/isa.h"

enum { TDI_WIDE_COUNT = 256 };

/* A block of values, each held exactly. */
typedef struct tdi_wide {
    tdi_family family; /* TDI_SIGNED, TDI_UNSIGNED (for uint64 alone), TDI_FLOAT or TDI_COMPLEX */
    union {
        int64_t i[TDI_WIDE_COUNT];
        uint64_t u[TDI_WIDE_COUNT];
        double real[TDI_WIDE_COUNT];
    };
    double imaginary[TDI_WIDE_COUNT];
} tdi_wide;

/* Strides are in bytes. Neither dtype may be storage-only. */
void tdi_widen(tdi_wide *wide, tdict_dtype dtype, const char *src, int64_t stride, int count);
void tdi_cast(tdict_dtype to, char *dst, int64_t dst_stride, tdict_dtype from, const char *src,
              int64_t src_stride, int64_t count);

/* The kernel for contiguous data, if there is one. */
tdi_cast_fn *tdi_fast_cast(const tdi_simd *isa, tdict_dtype to, tdict_dtype from);

/* Contiguous data, by that kernel if it can. */
TDI_SHARED void tdi_convert(tdict_dtype to, char *dst, tdict_dtype from, const char *src,
                            int64_t count);

/* One element of `dtype` for a fill. Refuses values that the dtype cannot hold. */
tdict_status tdi_scalar_encode(tdict_scalar value, tdict_dtype dtype,
                               char item[TDI_MAX_ITEM_BYTES]);
tdict_status tdi_scalar_check(tdict_scalar value);

#endif
