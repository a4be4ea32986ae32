#include "kernel/copy/cast.h"

#include "kernel/copy/half.h"
#include "kernel/copy/truncate.h"

#include <float.h>
#include <math.h>

#define LOAD(into, Type, from, convert)                                                            \
    for (int k = 0; k < count; k++) {                                                              \
        Type item;                                                                                 \
        memcpy(&item, (from) + k * stride, sizeof item);                                           \
        (into)[k] = convert(item);                                                                 \
    }                                                                                              \
    return

static void load_reals(double *into, tdict_dtype dtype, const char *src, int64_t stride, int count)
{
    switch (dtype) {
    case TDICT_FLOAT16:
        LOAD(into, uint16_t, src, tdi_from_half);
    case TDICT_BFLOAT16:
        LOAD(into, uint16_t, src, tdi_from_bfloat);
    case TDICT_FLOAT32:
        LOAD(into, float, src, (double));
    default:
        LOAD(into, double, src, (double));
    }
}

static void load_integers(int64_t *into, tdict_dtype dtype, const char *src, int64_t stride,
                          int count)
{
    switch (dtype) {
    case TDICT_BOOL:
        LOAD(into, uint8_t, src, (bool));
    case TDICT_UINT8:
        LOAD(into, uint8_t, src, (int64_t));
    case TDICT_UINT16:
        LOAD(into, uint16_t, src, (int64_t));
    case TDICT_UINT32:
        LOAD(into, uint32_t, src, (int64_t));
    case TDICT_INT8:
        LOAD(into, int8_t, src, (int64_t));
    case TDICT_INT16:
        LOAD(into, int16_t, src, (int64_t));
    case TDICT_INT32:
        LOAD(into, int32_t, src, (int64_t));
    default:
        LOAD(into, int64_t, src, (int64_t));
    }
}

void tdi_widen(tdi_wide *wide, tdict_dtype dtype, const char *src, int64_t stride, int count)
{
    wide->family = tdi_family_of(dtype);
    if (wide->family == TDI_COMPLEX) {
        tdict_dtype part = tdi_real_dtype(dtype);
        load_reals(wide->real, part, src, stride, count);
        load_reals(wide->imaginary, part, src + tdi_item_size(part), stride, count);
    } else if (wide->family == TDI_FLOAT) {
        load_reals(wide->real, dtype, src, stride, count);
    } else {
        load_integers(wide->i, dtype, src, stride, count);
        wide->family = dtype == TDICT_UINT64 ? TDI_UNSIGNED : TDI_SIGNED;
    }
}

#define STORE_EACH(Type, value)                                                                    \
    for (int k = 0; k < count; k++) {                                                              \
        Type item = (Type)(value);                                                                 \
        memcpy(dst + k * stride, &item, sizeof item);                                              \
    }

#define STORE(Type, of_integer, of_real)                                                           \
    if (wide->family == TDI_SIGNED)                                                                \
        STORE_EACH(Type, of_integer(wide->i[k]))                                                   \
    else if (wide->family == TDI_UNSIGNED)                                                         \
        STORE_EACH(Type, of_integer(wide->u[k]))                                                   \
    else                                                                                           \
        STORE_EACH(Type, of_real(wide->real[k]))                                                   \
    return

#define AS_IS(value) (value)
#define TO_HALF(value) tdi_to_half((float)(value))
#define TO_BFLOAT(value) tdi_to_bfloat((float)(value))
#define IS_TRUE(value) ((value) != 0 || (wide->family == TDI_COMPLEX && wide->imaginary[k] != 0))

static void store_real_parts(const tdi_wide *wide, tdict_dtype dtype, char *dst, int64_t stride,
                             int count)
{
    switch (dtype) {
    case TDICT_BOOL:
        STORE(uint8_t, IS_TRUE, IS_TRUE);
    case TDICT_UINT8:
    case TDICT_INT8:
        STORE(uint8_t, AS_IS, tdi_truncate_64);
    case TDICT_UINT16:
    case TDICT_INT16:
        STORE(uint16_t, AS_IS, tdi_truncate_32);
    case TDICT_UINT32:
        STORE(uint32_t, AS_IS, tdi_truncate_64);
    case TDICT_INT32:
        STORE(uint32_t, AS_IS, tdi_truncate_32);
    case TDICT_UINT64:
        STORE(uint64_t, AS_IS, tdi_truncate_u64);
    case TDICT_INT64:
        STORE(uint64_t, AS_IS, tdi_truncate_64);
    case TDICT_FLOAT16:
        STORE(uint16_t, TO_HALF, TO_HALF);
    case TDICT_BFLOAT16:
        STORE(uint16_t, TO_BFLOAT, TO_BFLOAT);
    case TDICT_FLOAT32:
        STORE(float, AS_IS, AS_IS);
    default:
        STORE(double, AS_IS, AS_IS);
    }
}

/* Uses up `wide`. */
static void narrow(tdi_wide *wide, tdict_dtype dtype, char *dst, int64_t stride, int count)
{
    if (tdi_family_of(dtype) != TDI_COMPLEX) {
        store_real_parts(wide, dtype, dst, stride, count);
        return;
    }
    tdict_dtype part = tdi_real_dtype(dtype);
    store_real_parts(wide, part, dst, stride, count);
    for (int k = 0; k < count; k++)
        wide->real[k] = wide->family == TDI_COMPLEX ? wide->imaginary[k] : 0;
    wide->family = TDI_FLOAT;
    store_real_parts(wide, part, dst + tdi_item_size(part), stride, count);
}

void tdi_cast(tdict_dtype to, char *dst, int64_t dst_stride, tdict_dtype from, const char *src,
              int64_t src_stride, int64_t count)
{
    tdi_wide wide;
    for (int64_t done = 0; done < count; done += TDI_WIDE_COUNT) {
        int block = (int)TDI_MIN(count - done, TDI_WIDE_COUNT);
        tdi_widen(&wide, from, src + done * src_stride, src_stride, block);
        narrow(&wide, to, dst + done * dst_stride, dst_stride, block);
    }
}

tdi_cast_fn *tdi_fast_cast(const tdi_simd *isa, tdict_dtype to, tdict_dtype from)
{
#define MATCH(name, its_from, its_to)                                                              \
    if (from == (its_from) && to == (its_to))                                                      \
        return isa->name;
    TDI_FAST_CASTS(MATCH)
    return NULL;
}

tdict_status tdi_scalar_check(tdict_scalar value)
{
    if (value.dtype != TDICT_INT64 && value.dtype != TDICT_UINT64 && value.dtype != TDICT_FLOAT64 &&
        value.dtype != TDICT_COMPLEX128)
        return tdi_fail(TDICT_E_ARG, "not a scalar; make one with tdict_int() or tdict_real()");
    return TDICT_OK;
}

/* Wide enough for every int64 and uint64 on the supported machines. */
static long double real_part(tdict_scalar value)
{
    if (value.dtype == TDICT_INT64)
        return value.as.i;
    return value.dtype == TDICT_UINT64 ? (long double)value.as.u : value.as.f[0];
}

static bool can_hold(tdict_dtype dtype, long double value)
{
    long double span = 2.0L * (1ull << (8 * TDI_MIN(tdi_item_size(dtype), 8) - 1));
    long double magnitude = value < 0 ? -value : value;
    switch (tdi_family_of(dtype)) {
    case TDI_BOOLEAN:
        return true;
    case TDI_UNSIGNED: /* negative values wrap, as in PyTorch */
        return magnitude < span;
    case TDI_SIGNED:
        return value > -span / 2 - 1 && value < span / 2;
    case TDI_FLOAT:
        return !isfinite(value) || dtype == TDICT_FLOAT64 ||
               magnitude <= (dtype == TDICT_FLOAT16 ? 65504 : FLT_MAX);
    case TDI_COMPLEX:
        return can_hold(tdi_real_dtype(dtype), value);
    default:
        return value == 0;
    }
}

tdict_status tdi_scalar_encode(tdict_scalar value, tdict_dtype dtype, char item[TDI_MAX_ITEM_BYTES])
{
    long double real = real_part(value);
    double imaginary = value.dtype == TDICT_COMPLEX128 ? value.as.f[1] : 0;
    tdi_family family = tdi_family_of(dtype);
    bool has_imaginary = family == TDI_COMPLEX || family == TDI_BOOLEAN;
    if (imaginary != 0 && !(has_imaginary && can_hold(dtype, imaginary)))
        return tdi_fail(TDICT_E_DTYPE, "%s cannot hold the imaginary part %g",
                        tdict_dtype_name(dtype), imaginary);
    if (!can_hold(dtype, real))
        return tdi_fail(TDICT_E_DTYPE, "%s cannot be filled with %.20Lg%s", tdict_dtype_name(dtype),
                        real, family == TDI_STORAGE_ONLY ? ": it is storage only" : "");
    memset(item, 0, TDI_MAX_ITEM_BYTES);
    if (family != TDI_STORAGE_ONLY)
        tdi_cast(dtype, item, 0, value.dtype, (const char *)&value.as, 0, 1);
    return TDICT_OK;
}

void tdi_convert(tdict_dtype to, char *dst, tdict_dtype from, const char *src, int64_t count)
{
    tdi_cast_fn *fast = tdi_fast_cast(tdi_isa_current(), to, from);
    if (to == from)
        memcpy(dst, src, (size_t)(count * tdi_item_size(to)));
    else if (fast)
        fast(dst, src, count);
    else
        tdi_cast(to, dst, tdi_item_size(to), from, src, tdi_item_size(from), count);
}
