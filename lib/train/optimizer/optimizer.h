/* What the optimizer's files share. A step finds its memory afresh, checks and allocates all that
 * it needs, and only then makes its two passes, which cannot fail. */
#ifndef TDI_TRAIN_OPTIMIZER_OPTIMIZER_H
#define TDI_TRAIN_OPTIMIZER_OPTIMIZER_H

#include "dict/core/lookup.h"
#include "dict/write/txn.h"
#include "kernel/train/optimizer_step.h"
#include "train/optimizer/process_group.h"

/* The size of a chunk is fixed, whatever the number of threads, since the last bits of a norm
 * depend on it. */
enum { TDI_CHUNK_FLOATS = 1 << 16 };

/* The float32 arrays that a parameter may have beside it. */
typedef enum tdi_part { TDI_FIRST_MOMENT, TDI_SECOND_MOMENT, TDI_SUM, TDI_PARTS } tdi_part;

/* Adjacent, aligned elements on the host. */
typedef struct tdi_host_array {
    char *data;
    tdict_dtype dtype;
} tdi_host_array;

typedef struct tdi_parameter {
    tdict_key key;
    tdi_dims shape;
    int64_t count;
    int64_t frozen_until;

    /* A part may be allocated before it holds valid values. These two say when it does. */
    int64_t steps; /* the moments are valid if this is not 0 */
    bool has_sum;  /* of the window's gradients so far */
    tdi_storage *storage[TDI_PARTS];
    float *part[TDI_PARTS];

    /* For the length of one call. */
    float *values;
    tdi_host_array rounded; /* no data if there is none, or if a transaction has to write it */
    tdi_host_array *rows;   /* each worker's gradient; NULL if there is none, or it is frozen */
    tdict_dtype staged_as;  /* 0 unless the rows have to be copied first */
    float *group_mean; /* in a process group, as a window closes: the mean of all their gradients */
    bool wants[TDI_PARTS];
    bool will_update; /* unless the step is skipped */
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
    /* The iteration at which a window started late, because a checkpoint with other windows was
     * loaded. */
    int64_t late_start;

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
    tdi_host_array *rows;
    int64_t row_capacity; /* in workers */
    tdi_storage *staging;

    /* For steps in a process group. */
    tdi_storage *reduce_buffer;
    tdi_buffer config;
    size_t fixed_config_bytes; /* the start of `config`, which only a checkpoint changes */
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

/* Check the options, and replace a scale of 0 with its default. */
tdict_status tdi_optimizer_opts_check(tdict_optimizer_opts *opts);

typedef struct tdi_window {
    int64_t first, length;
} tdi_window;

/* The window that contains `iteration`. It starts at a multiple of the interval, but not before
 * `earliest`. */
tdi_window tdi_window_at(const tdict_optimizer_opts *opts, int64_t earliest, int64_t iteration);

/* parameters.c */

tdict_status tdi_list_parameters(tdict_optimizer *self);

/* Set each `values` and `rounded`. The dicts' owners may have moved or rebound the leaves. */
tdict_status tdi_find_parameters(tdict_optimizer *self);

/* Give memory to the parts that are wanted and have none. */
tdict_status tdi_reserve_parts(tdict_optimizer *self);

void tdi_part_leaf(const tdi_parameter *p, tdi_part part, tdi_leaf *leaf);

/* For the parameters to be updated, add to `txn` the rounded copies that the passes cannot
 * write. */
tdict_status tdi_add_rounded_copies(const tdict_optimizer *self, tdi_txn *txn);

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

/* process_group.c */

/* Bring `config` up to date, and set `group_mean` for the parameters that may be updated. */
tdict_status tdi_prepare_for_group(tdict_optimizer *self);

/* Fill each `group_mean`, and clear `will_update` where no member has a gradient. */
tdict_status tdi_all_reduce_gradients(tdict_optimizer *self, const tdi_process_group *group);

/* passes.c */

/* Add the workers' mean to each sum that is wanted. Returns the norm of the gradients of the
 * parameters to be updated, which is finite if and only if they all are. */
double tdi_gradient_pass(tdict_optimizer *self);

/* Write to each `group_mean` this member's share of the mean. No sum changes. */
void tdi_group_share_pass(tdict_optimizer *self, int members);

/* Apply each `rule`, and write the rounded copies. */
void tdi_update_pass(tdict_optimizer *self);
void tdi_rounding_pass(tdict_optimizer *self);

#endif
