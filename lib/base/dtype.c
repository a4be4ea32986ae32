#include "base/dtype.h"

#include "base/utf8.h"

#include <string.h>

const tdi_dtype_info tdi_dtypes[TDI_DTYPE_END] = {
    [0] = {"invalid", 1, TDI_STORAGE_ONLY},
    [TDICT_BOOL] = {"bool", 1, TDI_BOOLEAN},
    [TDICT_UINT8] = {"uint8", 1, TDI_UNSIGNED},
    [TDICT_UINT16] = {"uint16", 2, TDI_UNSIGNED},
    [TDICT_UINT32] = {"uint32", 4, TDI_UNSIGNED},
    [TDICT_UINT64] = {"uint64", 8, TDI_UNSIGNED},
    [TDICT_INT8] = {"int8", 1, TDI_SIGNED},
    [TDICT_INT16] = {"int16", 2, TDI_SIGNED},
    [TDICT_INT32] = {"int32", 4, TDI_SIGNED},
    [TDICT_INT64] = {"int64", 8, TDI_SIGNED},
    [TDICT_FLOAT16] = {"float16", 2, TDI_FLOAT},
    [TDICT_BFLOAT16] = {"bfloat16", 2, TDI_FLOAT},
    [TDICT_FLOAT32] = {"float32", 4, TDI_FLOAT},
    [TDICT_FLOAT64] = {"float64", 8, TDI_FLOAT},
    [TDICT_COMPLEX32] = {"complex32", 4, TDI_COMPLEX},
    [TDICT_COMPLEX64] = {"complex64", 8, TDI_COMPLEX},
    [TDICT_COMPLEX128] = {"complex128", 16, TDI_COMPLEX},
    [TDICT_FLOAT8_E4M3FN] = {"float8_e4m3fn", 1, TDI_STORAGE_ONLY},
    [TDICT_FLOAT8_E4M3FNUZ] = {"float8_e4m3fnuz", 1, TDI_STORAGE_ONLY},
    [TDICT_FLOAT8_E5M2] = {"float8_e5m2", 1, TDI_STORAGE_ONLY},
    [TDICT_FLOAT8_E5M2FNUZ] = {"float8_e5m2fnuz", 1, TDI_STORAGE_ONLY},
    [TDICT_FLOAT8_E8M0FNU] = {"float8_e8m0fnu", 1, TDI_STORAGE_ONLY},
    [TDICT_FLOAT4_E2M1FN_X2] = {"float4_e2m1fn_x2", 1, TDI_STORAGE_ONLY},
};

static bool is_dtype(tdict_dtype dtype)
{
    return dtype > 0 && (int)dtype < TDI_DTYPE_END;
}

size_t tdict_dtype_size(tdict_dtype dtype)
{
    return is_dtype(dtype) ? tdi_dtypes[dtype].size : 0;
}

const char *tdict_dtype_name(tdict_dtype dtype)
{
    return tdi_dtypes[is_dtype(dtype) ? dtype : 0].name;
}

tdict_status tdict_dtype_from_name(const char *name, tdict_dtype *out)
{
    TDI_REQUIRE(name);
    TDI_REQUIRE(out);
    for (int dtype = 1; dtype < TDI_DTYPE_END; dtype++) {
        if (*name == *tdi_dtypes[dtype].name && strcmp(name, tdi_dtypes[dtype].name) == 0) {
            *out = (tdict_dtype)dtype;
            return TDICT_OK;
        }
    }
    return tdi_fail(TDICT_E_DTYPE, "unknown dtype %s", TDI_QUOTE(name, strlen(name)));
}

tdict_status tdi_dtype_check(tdict_dtype dtype)
{
    return is_dtype(dtype) ? TDICT_OK : tdi_fail(TDICT_E_DTYPE, "%d is not a dtype", (int)dtype);
}

tdict_status tdi_dtype_check_cast(tdict_dtype to, tdict_dtype from)
{
    if (to != from &&
        (tdi_family_of(to) == TDI_STORAGE_ONLY || tdi_family_of(from) == TDI_STORAGE_ONLY))
        return tdi_fail(TDICT_E_DTYPE,
                        "cannot convert %s to %s: float8 and float4 are storage only",
                        tdict_dtype_name(from), tdict_dtype_name(to));
    return TDICT_OK;
}

/* The narrowest dtype of `family` with at least `size` bytes; 0 if there is none. */
static tdict_dtype at_least(tdi_family family, int64_t size)
{
    for (int dtype = 1; dtype < TDI_DTYPE_END; dtype++)
        if (tdi_dtypes[dtype].family == family && tdi_dtypes[dtype].size >= size)
            return (tdict_dtype)dtype;
    return 0;
}

tdict_status tdi_dtype_promote(tdict_dtype a, tdict_dtype b, tdict_dtype *out)
{
    TDI_TRY(tdi_dtype_check_cast(a, b));
    if (tdi_family_of(a) > tdi_family_of(b))
        TDI_SWAP(a, b);
    tdi_family low = tdi_family_of(a), high = tdi_family_of(b);
    int64_t need = 0; /* bytes that `a` takes in the family of `b` */
    if (low == high)
        need = tdi_item_size(a);
    else if ((low == TDI_UNSIGNED && high == TDI_SIGNED) || low == TDI_FLOAT)
        need = 2 * tdi_item_size(a);
    /* Neither 16-bit float holds the other. */
    if (a != b && need && (a == TDICT_BFLOAT16 || b == TDICT_BFLOAT16))
        need = TDI_MAX(need, high == TDI_COMPLEX ? 8 : 4);
    tdict_dtype result = need <= tdi_item_size(b) ? b : at_least(high, need);
    if (!result)
        return tdi_fail(TDICT_E_DTYPE, "no dtype holds both %s and %s", tdict_dtype_name(a),
                        tdict_dtype_name(b));
    *out = result;
    return TDICT_OK;
}
