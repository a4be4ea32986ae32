/* The sizes and families of dtypes, and the rules for casting and promoting them. */
#ifndef TDI_BASE_DTYPE_H
#define TDI_BASE_DTYPE_H

#include "base/error.h"

enum { TDI_DTYPE_END = TDICT_FLOAT4_E2M1FN_X2 + 1, TDI_MAX_ITEM_BYTES = 16 };

/* In order of promotion. */
typedef enum tdi_family {
    TDI_BOOLEAN,
    TDI_UNSIGNED,
    TDI_SIGNED,
    TDI_FLOAT,
    TDI_COMPLEX,
    TDI_STORAGE_ONLY
} tdi_family;

typedef struct tdi_dtype_info {
    const char *name;
    uint8_t size;
    tdi_family family;
} tdi_dtype_info;

/* Entry 0 serves non-tensor entries, whose strides count cells. */
extern const tdi_dtype_info tdi_dtypes[TDI_DTYPE_END];

static inline int64_t tdi_item_size(tdict_dtype dtype)
{
    return tdi_dtypes[dtype].size;
}

static inline tdi_family tdi_family_of(tdict_dtype dtype)
{
    return tdi_dtypes[dtype].family;
}

/* The size of an element, or of each half of a complex one. It is the unit of alignment and of byte
 * swapping. */
static inline int64_t tdi_word_size(tdict_dtype dtype)
{
    return tdi_item_size(dtype) / (tdi_family_of(dtype) == TDI_COMPLEX ? 2 : 1);
}

/* The dtype of such a word. */
static inline tdict_dtype tdi_real_dtype(tdict_dtype dtype)
{
    if (tdi_family_of(dtype) != TDI_COMPLEX)
        return dtype;
    if (dtype == TDICT_COMPLEX32)
        return TDICT_FLOAT16;
    return dtype == TDICT_COMPLEX64 ? TDICT_FLOAT32 : TDICT_FLOAT64;
}

static inline bool tdi_is_integer(tdict_dtype dtype)
{
    return tdi_family_of(dtype) == TDI_UNSIGNED || tdi_family_of(dtype) == TDI_SIGNED;
}

tdict_status tdi_dtype_check(tdict_dtype dtype);
tdict_status tdi_dtype_check_cast(tdict_dtype to, tdict_dtype from);

/* The dtype that holds both, by PyTorch's rules. */
tdict_status tdi_dtype_promote(tdict_dtype a, tdict_dtype b, tdict_dtype *out);

#endif
