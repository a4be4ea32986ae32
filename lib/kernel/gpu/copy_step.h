/* What one thread of a GPU does for a job. */
#ifndef TDI_KERNEL_GPU_COPY_STEP_H
#define TDI_KERNEL_GPU_COPY_STEP_H

#include "kernel/copy/half.h"
#include "kernel/copy/truncate.h"
#include "kernel/gpu/step.h"

#include <tdict/types.h>

enum { TDI_GPU_DIMS = TDICT_MAX_RANK + 2 };

/* A copy, fill or cast of any layout. Side 0 is the destination. All addresses are aligned. */
typedef struct tdi_gpu_job {
    char *data[2];
    const int64_t *pairs; /* if set, offsets for both sides, along a dim outside all the others */
    uint64_t steps;
    uint64_t item[2]; /* to fill with: one word, or two for a complex number */
    int32_t word[2];  /* bytes that are moved at once; in a cast, those of `dtype` */
    int32_t dtype[2]; /* of an element, or of each half of a complex one */
    bool is_complex[2];
    bool masked; /* a fill is only where the source is true */
    int32_t rank;
    /* If set, an index that is in the GPU's memory, for one side. */
    const int64_t *rows;
    int64_t row_bytes, row_count;
    int32_t indexed;
    tdi_gpu_fault *fault;
    struct {
        uint64_t size;
        int64_t stride[2], pick;
    } dim[TDI_GPU_DIMS]; /* innermost first */
} tdi_gpu_job;

enum { TDI_PIECE_COPY, TDI_PIECE_FILL };

/* Rows of adjacent words. A step is one word. */
typedef struct tdi_gpu_piece {
    char *dst;
    const char *src; /* for a fill, NULL or a mask with one bool for each row */
    int64_t stride[2];
    const int64_t *rows; /* may be NULL; as in tdi_gpu_job */
    int64_t row_count;
    uint64_t item; /* repeated */
    uint32_t end;  /* of its steps, which follow those of the piece before */
    uint32_t words;
    uint8_t word, kind, indexed, unused[5]; /* named, so that initializers clear it */
} tdi_gpu_piece;

/* A kernel's argument may have 4 KiB. */
enum { TDI_GPU_PIECES = 56 };

typedef struct tdi_gpu_pieces {
    uint64_t steps, count;
    tdi_gpu_fault *fault;
    tdi_gpu_piece piece[TDI_GPU_PIECES];
} tdi_gpu_pieces;

#define TDI_COPY_KERNELS(STEPS, PHASES)                                                            \
    STEPS(copy, tdi_gpu_job)                                                                       \
    STEPS(fill, tdi_gpu_job) STEPS(cast, tdi_gpu_job) STEPS(fused, tdi_gpu_pieces)

#ifdef __CUDA__
extern "C" void __assertfail(const char *what, const char *file, unsigned line,
                             const char *function, uint64_t char_size);
#define TDI_GPU_ASSERT_FAILED(what) __assertfail(what, "libtdict", 0, "indexing", 1)
#else
#define TDI_GPU_ASSERT_FAILED(what) __builtin_trap()
#endif

enum { TDI_WIDEST_WORD = 16 };
typedef uint64_t tdi_widest_word __attribute__((vector_size(TDI_WIDEST_WORD), may_alias));

/* Turn an index into a row. Without a record for the fault, a bad one ends all the GPU's work. */
TDI_STEP bool tdi_gpu_find_row(int64_t *row, int64_t count, tdi_gpu_fault *fault)
{
    if (*row >= -count && *row < count) {
        *row += *row < 0 ? count : 0;
        return true;
    }
    if (fault)
        tdi_gpu_raise(fault, *row, count);
    else
        TDI_GPU_ASSERT_FAILED("the index of a tensordict's row is out of range");
    return false;
}

/* False if there is no such row. Constant subscripts let the job stay among the parameters. */
TDI_STEP bool tdi_gpu_locate(const tdi_gpu_job *job, uint64_t step, char *at[2])
{
    int64_t pick = 0;
    at[0] = job->data[0];
    at[1] = job->data[1];
    TDI_UNROLLED
    for (int d = 0; d < TDI_GPU_DIMS && d < job->rank; d++) {
        uint64_t outer = step / job->dim[d].size;
        int64_t coordinate = (int64_t)(step - outer * job->dim[d].size);
        at[0] += coordinate * job->dim[d].stride[0];
        at[1] += coordinate * job->dim[d].stride[1];
        pick += coordinate * job->dim[d].pick;
        step = outer;
    }
    if (job->pairs) {
        at[0] += job->pairs[2 * step];
        at[1] += job->pairs[2 * step + 1];
    }
    if (!job->rows)
        return true;
    int64_t row = job->rows[pick];
    if (!tdi_gpu_find_row(&row, job->row_count, job->fault))
        return false;
    at[0] += job->indexed ? 0 : row * job->row_bytes;
    at[1] += job->indexed ? row * job->row_bytes : 0;
    return true;
}

static inline uint64_t tdi_gpu_load(const char *at, int bytes)
{
    if (bytes <= 2)
        return bytes == 1 ? *(const uint8_t *)at : *(const uint16_t *)at;
    return bytes == 4 ? *(const uint32_t *)at : *(const uint64_t *)at;
}

static inline void tdi_gpu_store(char *at, int bytes, uint64_t bits)
{
    if (bytes == 1)
        *(uint8_t *)at = (uint8_t)bits;
    else if (bytes == 2)
        *(uint16_t *)at = (uint16_t)bits;
    else if (bytes == 4)
        *(uint32_t *)at = (uint32_t)bits;
    else
        *(uint64_t *)at = bits;
}

TDI_STEP void tdi_gpu_move(char *to, const char *from, int bytes)
{
    if (bytes == sizeof(tdi_widest_word))
        *(tdi_widest_word *)to = *(const tdi_widest_word *)from;
    else
        tdi_gpu_store(to, bytes, tdi_gpu_load(from, bytes));
}

static inline void tdi_copy_step(const tdi_gpu_job *job, uint64_t step)
{
    char *at[2];
    if (tdi_gpu_locate(job, step, at))
        tdi_gpu_move(at[0], at[1], job->word[0]);
}

TDI_STEP void tdi_fused_step(const tdi_gpu_pieces *job, uint64_t step)
{
    uint32_t low = 0;
    for (uint32_t high = (uint32_t)job->count - 1; low < high;) {
        uint32_t middle = (low + high) / 2;
        if (job->piece[middle].end > step)
            high = middle;
        else
            low = middle + 1;
    }
    const tdi_gpu_piece *it = &job->piece[low];
    uint32_t own_step = (uint32_t)step - (low ? job->piece[low - 1].end : 0);
    int64_t line = own_step / it->words, row = it->rows ? it->rows[line] : line;
    int64_t offset = (int64_t)(own_step % it->words) * it->word;
    if (it->rows && !tdi_gpu_find_row(&row, it->row_count, job->fault))
        return;
    char *to = it->dst + (it->indexed ? line : row) * it->stride[0] + offset;
    int64_t from = (it->indexed ? row : line) * it->stride[1];
    tdi_widest_word items = {it->item, it->item};
    if (it->kind == TDI_PIECE_COPY)
        tdi_gpu_move(to, it->src + from + offset, it->word);
    else if (it->src && !it->src[from])
        return;
    else if (it->word == sizeof items)
        *(tdi_widest_word *)to = items;
    else
        tdi_gpu_store(to, it->word, it->item);
}

static inline void tdi_fill_step(const tdi_gpu_job *job, uint64_t step)
{
    char *at[2];
    if (!tdi_gpu_locate(job, step, at) || (job->masked && !*at[1]))
        return;
    tdi_gpu_store(at[0], job->word[0], job->item[0]);
    if (job->is_complex[0])
        tdi_gpu_store(at[0] + job->word[0], job->word[0], job->item[1]);
}

/* A real value, held exactly. */
typedef struct tdi_gpu_value {
    bool is_float, is_unsigned;
    int64_t integer;
    double real;
} tdi_gpu_value;

static inline tdi_gpu_value tdi_gpu_widen(uint64_t bits, int dtype)
{
    tdi_gpu_value value = {false, dtype == TDICT_UINT64, (int64_t)bits, 0};
    if (dtype == TDICT_BOOL)
        value.integer = bits != 0;
    else if (dtype == TDICT_INT8)
        value.integer = (int64_t)(int8_t)bits;
    else if (dtype == TDICT_INT16)
        value.integer = (int16_t)bits;
    else if (dtype == TDICT_INT32)
        value.integer = (int32_t)bits;
    else if (dtype == TDICT_FLOAT16)
        value.real = tdi_from_half((uint16_t)bits);
    else if (dtype == TDICT_BFLOAT16)
        value.real = tdi_from_bfloat((uint16_t)bits);
    else if (dtype == TDICT_FLOAT32)
        value.real = tdi_float_from_bits((uint32_t)bits);
    else if (dtype == TDICT_FLOAT64)
        memcpy(&value.real, &bits, sizeof bits);
    value.is_float = dtype >= TDICT_FLOAT16;
    return value;
}

/* An integer is rounded once, straight to the type. */
#define TDI_GPU_AS(Type, value)                                                                    \
    ((value).is_float      ? (Type)(value).real                                                    \
     : (value).is_unsigned ? (Type)(uint64_t)(value).integer                                       \
                           : (Type)(value).integer)

static inline uint64_t tdi_gpu_narrow(tdi_gpu_value value, int dtype)
{
    if (dtype == TDICT_BOOL)
        return value.is_float ? value.real != 0 : value.integer != 0;
    if (dtype == TDICT_FLOAT64) {
        double real = TDI_GPU_AS(double, value);
        uint64_t bits;
        memcpy(&bits, &real, sizeof bits);
        return bits;
    }
    if (dtype >= TDICT_FLOAT16) {
        float real = TDI_GPU_AS(float, value);
        return dtype == TDICT_FLOAT32   ? tdi_float_bits(real)
               : dtype == TDICT_FLOAT16 ? tdi_to_half(real)
                                        : tdi_to_bfloat(real);
    }
    if (!value.is_float)
        return (uint64_t)value.integer;
    if (dtype == TDICT_UINT16 || dtype == TDICT_INT16 || dtype == TDICT_INT32)
        return (uint64_t)tdi_truncate_32(value.real);
    return dtype == TDICT_UINT64 ? tdi_truncate_u64(value.real)
                                 : (uint64_t)tdi_truncate_64(value.real);
}

static inline uint64_t tdi_gpu_convert(const tdi_gpu_job *job, const char *from)
{
    return tdi_gpu_narrow(tdi_gpu_widen(tdi_gpu_load(from, job->word[1]), job->dtype[1]),
                          job->dtype[0]);
}

static inline void tdi_cast_step(const tdi_gpu_job *job, uint64_t step)
{
    char *at[2];
    if (!tdi_gpu_locate(job, step, at))
        return;
    uint64_t real = tdi_gpu_convert(job, at[1]);
    uint64_t imaginary = job->is_complex[1] ? tdi_gpu_convert(job, at[1] + job->word[1]) : 0;
    tdi_gpu_store(at[0], job->word[0], job->dtype[0] == TDICT_BOOL ? real | imaginary : real);
    if (job->is_complex[0])
        tdi_gpu_store(at[0] + job->word[0], job->word[0], imaginary);
}

#endif
