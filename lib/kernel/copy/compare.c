#include "kernel/copy/compare.h"

#include "kernel/copy/cast.h"

#include <math.h>
#include <string.h>

static bool is_whole(const tdi_wide *wide)
{
    return wide->family < TDI_FLOAT;
}

/* long double holds every int64, uint64 and double exactly. */
static long double real_at(const tdi_wide *wide, int k)
{
    if (!is_whole(wide))
        return wide->real[k];
    return wide->family == TDI_SIGNED ? (long double)wide->i[k] : (long double)wide->u[k];
}

static long double imaginary_at(const tdi_wide *wide, int k)
{
    return wide->family == TDI_COMPLEX ? wide->imaginary[k] : 0;
}

static bool is_close(const tdi_wide *a, const tdi_wide *b, int k, const tdict_tolerance *tolerance)
{
    long double a_re = real_at(a, k), a_im = imaginary_at(a, k);
    long double b_re = real_at(b, k), b_im = imaginary_at(b, k);
    if (a_re == b_re && a_im == b_im)
        return true;
    bool a_nan = isunordered(a_re, a_im), b_nan = isunordered(b_re, b_im);
    if (a_nan || b_nan)
        return a_nan && b_nan && tolerance->equal_nan;
    long double distance = hypotl(a_re - b_re, a_im - b_im);
    return isfinite(distance) && distance <= tolerance->atol + tolerance->rtol * hypotl(b_re, b_im);
}

static bool blocks_agree(const tdi_wide *a, const tdi_wide *b, int count,
                         const tdict_tolerance *tolerance)
{
    bool alike = a->family == b->family && a->family != TDI_COMPLEX;
    for (int k = 0; k < count; k++) {
        if (alike && (is_whole(a) ? a->i[k] == b->i[k] : a->real[k] == b->real[k]))
            continue;
        if (!is_close(a, b, k, tolerance))
            return false;
    }
    return true;
}

static bool floats_are_equal(const char *a, const char *b)
{
    int unequal = 0;
    for (size_t at = 0; at < TDI_WIDE_COUNT * sizeof(float); at += sizeof(float)) {
        float left, right;
        memcpy(&left, a + at, sizeof left);
        memcpy(&right, b + at, sizeof right);
        unequal |= left != right;
    }
    return !unequal;
}

/* A quick yes for a full block of adjacent items of one dtype; a no settles nothing. */
static bool is_plainly_equal(tdict_dtype dtype, const char *a, const char *b)
{
    if (tdi_family_of(dtype) < TDI_FLOAT)
        return memcmp(a, b, (size_t)tdi_item_size(dtype) * TDI_WIDE_COUNT) == 0;
    return dtype == TDICT_FLOAT32 && floats_are_equal(a, b);
}

static bool lines_agree(const tdi_job *job, char *const start[2], const tdict_tolerance *tolerance)
{
    const tdi_dim *line = &job->dim[job->rank - 1];
    if (tdi_family_of(job->side[TDI_DST].dtype) == TDI_STORAGE_ONLY) {
        for (int64_t k = 0; k < line->size; k++)
            if (start[0][k * line->stride[0]] != start[1][k * line->stride[1]])
                return false;
        return true;
    }
    tdict_dtype dtype = job->side[TDI_DST].dtype;
    int64_t size = tdi_item_size(dtype);
    bool adjacent =
        job->side[TDI_SRC].dtype == dtype && line->stride[0] == size && line->stride[1] == size;
    tdi_wide wide[2];
    for (int64_t done = 0; done < line->size; done += TDI_WIDE_COUNT) {
        int count = (int)TDI_MIN(line->size - done, TDI_WIDE_COUNT);
        if (adjacent && count == TDI_WIDE_COUNT &&
            is_plainly_equal(dtype, start[0] + done * size, start[1] + done * size))
            continue;
        for (int s = 0; s < 2; s++)
            tdi_widen(&wide[s], job->side[s].dtype, start[s] + done * line->stride[s],
                      line->stride[s], count);
        if (!blocks_agree(&wide[TDI_DST], &wide[TDI_SRC], count, tolerance))
            return false;
    }
    return true;
}

bool tdi_job_sides_agree(const tdi_job *job, const tdict_tolerance *tolerance)
{
    int64_t lines = tdi_job_elements(job) / job->dim[job->rank - 1].size;
    for (int64_t line = 0; line < lines; line++) {
        char *start[2];
        tdi_job_locate(job, line, start);
        if (!lines_agree(job, start, tolerance))
            return false;
    }
    return true;
}
