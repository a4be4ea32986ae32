#include "dict/write/lossless.h"

#include "dict/write/txn.h"
#include "kernel/copy/cast.h"

#include <float.h>
#include <math.h>

/* The binary digits of a real dtype, less its sign. */
static int digits_of(tdict_dtype dtype)
{
    switch (dtype) {
    case TDICT_BOOL:
        return 1;
    case TDICT_BFLOAT16:
        return 8;
    case TDICT_FLOAT16:
        return 11;
    case TDICT_FLOAT32:
        return FLT_MANT_DIG;
    case TDICT_FLOAT64:
        return DBL_MANT_DIG;
    default:
        return 8 * (int)tdi_item_size(dtype) - (tdi_family_of(dtype) == TDI_SIGNED);
    }
}

/* The least magnitude that rounds to infinity. bfloat16 counts as having the range of float32. */
static double limit_of(tdict_dtype dtype)
{
    return dtype == TDICT_FLOAT16 ? 65520 : dtype == TDICT_FLOAT64 ? INFINITY : 0x1.ffffffp127;
}

static bool holds_every(tdict_dtype to, tdict_dtype from)
{
    if (tdi_family_of(to) < tdi_family_of(from))
        return false;
    to = tdi_real_dtype(to);
    from = tdi_real_dtype(from);
    return tdi_family_of(from) == TDI_FLOAT ? limit_of(to) >= limit_of(from)
                                            : digits_of(to) >= digits_of(from);
}

static bool holds_integer(tdict_dtype dtype, uint64_t magnitude, bool negative)
{
    if (!magnitude)
        return true;
    if (tdi_family_of(dtype) == TDI_FLOAT)
        return !(magnitude >> __builtin_ctzll(magnitude) >> digits_of(dtype)) &&
               (double)magnitude < limit_of(dtype);
    if (negative && tdi_family_of(dtype) != TDI_SIGNED)
        return false;
    return magnitude - negative <= UINT64_MAX >> (64 - digits_of(dtype));
}

static bool holds_float(tdict_dtype dtype, double value)
{
    double magnitude = fabs(value);
    if (tdi_family_of(dtype) == TDI_FLOAT)
        return magnitude < limit_of(dtype) || !isfinite(value);
    return magnitude < 0x1p64 && (double)(uint64_t)magnitude == magnitude &&
           holds_integer(dtype, (uint64_t)magnitude, value < 0);
}

static tdict_status check_block(tdict_dtype dtype, const tdi_wide *wide, int count)
{
    const char *advice = "convert it first, or give the model another dtype";
    tdict_dtype part = tdi_real_dtype(dtype);
    for (int k = 0; k < count; k++) {
        if (wide->family == TDI_COMPLEX &&
            (part == dtype ? wide->imaginary[k] != 0 : !holds_float(part, wide->imaginary[k])))
            return tdi_fail(TDICT_E_DTYPE, "%s cannot hold the imaginary part %g; %s",
                            tdict_dtype_name(dtype), wide->imaginary[k], advice);
        bool is_float = wide->family >= TDI_FLOAT;
        bool negative = wide->family == TDI_SIGNED && wide->i[k] < 0;
        if (is_float ? holds_float(part, wide->real[k])
                     : holds_integer(part, negative ? -wide->u[k] : wide->u[k], negative))
            continue;
        long double value = is_float   ? wide->real[k]
                            : negative ? (long double)wide->i[k]
                                       : (long double)wide->u[k];
        return tdi_fail(TDICT_E_DTYPE, "%s cannot hold %.*Lg; %s", tdict_dtype_name(dtype),
                        is_float ? 9 : 20, value, advice);
    }
    return TDICT_OK;
}

/* Floats are in the order of their bits, so the sign of a difference compares them in vector code.
 * That matters for observations in float64, and for weights that are published in float16. */
#define ALL_BELOW(Float, Bits, items, limit)                                                       \
    __extension__({                                                                                \
        Float bound_ = (Float)(limit);                                                             \
        Bits item_, bits_, signs_ = (Bits) ~(Bits)0, magnitude_ = signs_ >> 1;                     \
        memcpy(&bits_, &bound_, sizeof bits_);                                                     \
        for (size_t k = 0; k < TDI_WIDE_COUNT; k++) {                                              \
            memcpy(&item_, (items) + k * sizeof item_, sizeof item_);                              \
            signs_ &= (item_ & magnitude_) - bits_;                                                \
        }                                                                                          \
        signs_ > magnitude_;                                                                       \
    })

/* A quick yes for a full block of adjacent floats; a no settles nothing. */
static bool plainly_fits(tdict_dtype to, tdict_dtype from, const char *items)
{
    if (tdi_family_of(to) != TDI_FLOAT)
        return false;
    if (from == TDICT_FLOAT64)
        return ALL_BELOW(double, uint64_t, items, limit_of(to));
    return from == TDICT_FLOAT32 && ALL_BELOW(float, uint32_t, items, limit_of(to));
}

static tdict_status check_line(tdict_dtype to, tdict_dtype from, const char *items,
                               const tdi_dim *line)
{
    int64_t stride = line->stride[TDI_SRC];
    for (int64_t done = 0; done < line->size; done += TDI_WIDE_COUNT) {
        int count = (int)TDI_MIN(line->size - done, TDI_WIDE_COUNT);
        if (count == TDI_WIDE_COUNT && stride == tdi_item_size(from) &&
            plainly_fits(to, from, items + done * stride))
            continue;
        tdi_wide wide;
        tdi_widen(&wide, from, items + done * stride, stride, count);
        TDI_TRY(check_block(to, &wide, count));
    }
    return TDICT_OK;
}

tdict_status tdi_check_lossless(tdict_dtype dtype, const tdi_leaf *leaf)
{
    if (holds_every(dtype, leaf->dtype))
        return TDICT_OK;
    TDI_AUTO_STORAGE tdi_storage *fetched = NULL;
    tdi_leaf on_host;
    if (leaf->device.type == TDICT_CUDA) {
        TDI_TRY(tdi_copy_to_heap(leaf, &fetched, &on_host));
        leaf = &on_host;
    }
    TDI_TXN(txn);
    tdi_job *job;
    TDI_TRY(tdi_txn_make_job(&txn, leaf, leaf, &job));
    tdi_job_simplify(job);
    const tdi_dim *line = &job->dim[job->rank - 1];
    for (int64_t at = 0, lines = tdi_job_elements(job) / line->size; at < lines; at++) {
        char *start[2];
        tdi_job_locate(job, at, start);
        TDI_TRY(check_line(dtype, leaf->dtype, start[TDI_SRC], line));
    }
    return TDICT_OK;
}
