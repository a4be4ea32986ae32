/* What the optimizer's files share. A step finds its memory afresh, checks and allocates all that
 * it needs, and only then makes its two passes, which cannot fail. */
#ifndef TDI_TRAIN_OPTIMIZER_OPTIMIZER_H
#define TDI_TRAIN_OPTIMIZER_OPTIMIZER_H

#include "dict/core/lookup.h"
#include "dict/write/txn.h"
#include "kernel/train/descent.h"
#include "train/optimizer/process_group.h"

/* Parameters are cut into chunks whatever the threads. The last bits of a norm depend on this. */
enum { TDI_CHUNK_FLOATS = 1 << 16 };

/* The float32 arrays that a parameter may have beside it. */
typedef enum tdi_part { TDI_FIRST_MOMENT, TDI_SECOND_MOMENT, TDI_SUM, TDI_PARTS } tdi_part;

/* Adjacent, aligned elements on the host. */
typedef struct tdi_numbers {
    char *data;
    tdict_dtype dtype;
} tdi_numbers;

typedef struct tdi_parameter {
    tdict_key key;
    tdi_dims shape;
    int64_t count;
    int64_t frozen_until;

    /* A part may have memory before it has a meaning, which these two give it. */
    int64_t steps; /* the moments */
    bool has_sum;  /* of the window's gradients so far */
    tdi_storage *storage[TDI_PARTS];
    float *part[TDI_PARTS];

    /* For the length of one call. */
    float *values;
    tdi_numbers rounded;   /* no data if there is none, or if a plan has to write it */
    tdi_numbers *rows;     /* each worker's gradient; NULL if there is none, or it is frozen */
    tdict_dtype staged_as; /* 0 unless the rows have to be copied first */
    float *pooled; /* in a process group, as a window closes: the mean of all their gradients */
    bool wants[TDI_PARTS];
    bool moves; /* if there is an update */
    tdi_descent_rule rule;
} tdi_parameter;

typedef struct tdi_parameter_chunk {
    tdi_parameter *of;
    int64_t start;
    double squares;
} tdi_parameter_chunk;

/* Memory that an update writes, by addresses that are the same in every mapping. */
typedef struct tdi_written {
    uintptr_t start, end;
    const tdi_parameter *of;
} tdi_written;

struct tdict_optimizer {
    tdict_optimizer_opts opts;                /* the present ones; `frozen` is not kept */
    int64_t given_interval, given_iterations; /* where they are 0, a checkpoint's are taken */
    int64_t iteration, clean_updates;
    int64_t late_start; /* of a window that was joined by loading a checkpoint with other windows */

    tdict *td;
    tdict_key_list *keys;
    tdi_parameter *parameters;
    size_t count;
    int64_t floats;
    tdi_parameter_chunk *chunks;
    int64_t chunk_count;
    tdi_written *written; /* in order */
    size_t written_count;

    int64_t workers; /* in this step; 1 if the gradients have no dim for them */
    tdi_numbers *rows;
    int64_t row_capacity; /* in workers */
    tdi_storage *staging;

    /* For steps in a process group. */
    tdi_storage *pool;
    tdi_buffer terms;
    size_t lasting_terms; /* the bytes of them that only loading changes */
};

#define TDI_EACH_PARAMETER(p, optimizer)                                                           \
    for (tdi_parameter * (p) = (optimizer)->parameters;                                            \
         (p) != (optimizer)->parameters + (optimizer)->count; (p)++)

static inline tdict_shape tdi_parameter_shape(const tdi_parameter *p)
{
    return tdi_dims_shape(&p->shape);
}

static inline int tdi_moment_count(const tdict_optimizer_opts *opts)
{
    return opts->algorithm == TDICT_SGD ? opts->momentum != 0 : 2;
}

/* optimizer.c */

/* The last iteration of the coming one's window. */
int64_t tdi_closing_iteration(const tdict_optimizer *self);

/* options.c */

/* Check the options, and settle the scale. */
tdict_status tdi_optimizer_opts_check(tdict_optimizer_opts *opts);

typedef struct tdi_window {
    int64_t first, length;
} tdi_window;

/* It starts at a multiple of the interval, but not before `earliest`. */
tdi_window tdi_window_at(const tdict_optimizer_opts *opts, int64_t earliest, int64_t iteration);

/* parameters.c */

tdict_status tdi_list_parameters(tdict_optimizer *self);

/* Set each `values` and `rounded`. The dicts' owners may have moved or rebound the leaves. */
tdict_status tdi_find_parameters(tdict_optimizer *self);

/* Give memory to the parts that are wanted and have none. */
tdict_status tdi_reserve_parts(tdict_optimizer *self);

void tdi_part_leaf(const tdi_parameter *p, tdi_part part, tdi_leaf *leaf);

/* Plan the rounded copies that the passes cannot write, of the parameters that move. */
tdict_status tdi_txn_copy_rounded(const tdict_optimizer *self, tdi_txn *txn);

/* Whether the passes can use a leaf where it lies. */
bool tdi_is_plain_on_host(const tdi_leaf *leaf);
bool tdi_update_writes(const tdict_optimizer *self, const tdi_leaf *plain);

tdict_status tdi_check_real_dtype(tdict_dtype dtype);
tdict_status tdi_check_shape_is(tdict_shape shape, tdict_shape wanted);

/* Refuse the leaves of `td` beyond the `bytes` that were found under the parameters' keys. */
tdict_status tdi_check_no_others(const tdict_optimizer *self, const tdict *td, int64_t bytes);

/* gradients.c */

/* Set `workers` and each `rows`, for a window that closes at iteration `closing`. */
tdict_status tdi_find_gradients(tdict_optimizer *self, const tdict *gradients, int64_t closing);

/* optimizer_group.c */

/* Bring `terms` up to date, and set `pooled` for the parameters that may move. */
tdict_status tdi_prepare_for_group(tdict_optimizer *self);

/* Fill each `pooled`, and stop those parameters from moving for which nobody has a gradient. */
tdict_status tdi_pool_gradients(tdict_optimizer *self, const tdi_process_group *group);

/* passes.c */

/* Add the workers' mean to each sum that is wanted. Returns the norm of the gradients of the
 * parameters that move, which is finite if and only if they all are. */
double tdi_gradient_pass(tdict_optimizer *self);

/* Write to each `pooled` this member's share of the mean. No sum changes. */
void tdi_pooling_pass(tdict_optimizer *self, int members);

/* Apply each `rule`, and write the rounded copies. */
void tdi_update_pass(tdict_optimizer *self);
void tdi_rounding_pass(tdict_optimizer *self);

#endif
