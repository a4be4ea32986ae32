/* The arithmetic of an embedding bag. Both passes reduce *groups* of *entries*, each of which names
 * a row: forward, a bag's rows of the table; backward, a table row's rows of the gradient.
 *
 * Every kernel does the same operations in the same order, so all give the same bits. */
#ifndef TDI_KERNEL_TRAIN_BAG_JOB_H
#define TDI_KERNEL_TRAIN_BAG_JOB_H

#include "kernel/train/report.h"

typedef enum tdi_bag_op {
    TDI_BAG_SUM,     /* target = the sum of a group's sources, from zero and in order */
    TDI_BAG_MEAN,    /* that, over their number */
    TDI_BAG_MAX,     /* the first source, unless a later one is greater; so for NaN too */
    TDI_BAG_SGD,     /* target -= lr * sum */
    TDI_BAG_ADAGRAD, /* state += sum . sum / dim; target -= lr / (sqrt(state) + eps) * sum */
    TDI_BAG_DOT      /* no groups: each entry's product = source . target, or 0 for source -1 */
} tdi_bag_op;

/* A dot product has this many running sums, which are then folded in halves. The columns that are
 * left over are added last. */
enum { TDI_DOT_LANES = 16 };

/* What an entry adds to a sum. */
typedef enum tdi_bag_term { TDI_TERM_PLAIN, TDI_TERM_SCALED, TDI_TERM_WON } tdi_bag_term;

/* Rows of adjacent floats. On the host they need not be aligned. */
typedef struct tdi_rows {
    char *data;
    int64_t stride;
} tdi_rows;

typedef struct tdi_bag_job {
    int64_t groups, entries, dim;
    float lr, eps;
    tdi_bag_op op;

    tdi_rows source, target, state;
    int32_t *winners; /* an entry for each bag and column, which TDI_BAG_MAX writes; or NULL */
    float *products;

    const int32_t *starts;  /* of the groups, and the end of the last */
    const int64_t *sources; /* for each entry */
    const int64_t *targets; /* for each group, all different; NULL for 0, 1, 2... */
    const float *scales;    /* for each entry; or NULL */
    const int32_t *numbers; /* or NULL; an entry counts only where its number is in `winners` */

    float *sums; /* Adagrad's, between its phases */

    /* These are for a GPU, where a source or target of -1 is passed over. */
    uint64_t steps;
    const tdi_report *report;   /* nothing is done if it tells of a refusal */
    const int32_t *group_count; /* if `groups` is only a bound */
    const int32_t *long_groups; /* those that bag_sum leaves to bag_long_sum */
    int32_t *sizes;             /* of the groups without padding, which TDI_BAG_MEAN writes */
    float *rates;               /* Adagrad's */
    bool wide;                  /* a step is four columns, and all rows are aligned for that */
    uint64_t unused : 56;       /* named, so that initializers clear it */
} tdi_bag_job;

static inline char *tdi_row_at(tdi_rows rows, int64_t row, int64_t column)
{
    return rows.data + row * rows.stride + column * (int64_t)sizeof(float);
}

static inline int64_t tdi_bag_target(const tdi_bag_job *job, int64_t group)
{
    return job->targets ? job->targets[group] : group;
}

/* Add a row's squared gradient to its state, and give the factor of its update. */
static inline float tdi_adagrad_rate(const tdi_bag_job *job, float *state, float squares)
{
    *state += squares / (float)job->dim;
    return job->lr / (__builtin_sqrtf(*state) + job->eps);
}

#endif
