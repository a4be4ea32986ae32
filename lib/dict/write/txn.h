/* A write that is being checked and collected. Nothing is written until it is run. */
#ifndef TDI_PLAN_H
#define TDI_PLAN_H

#include "dict/non_tensor/text.h"
#include "dict/view/derive.h"
#include "kernel/copy/queue.h"

typedef struct tdi_pending {
    bool skip_missing;
    bool same_keys;            /* no entry of the destination may be left as it was */
    bool same_shapes;          /* nothing is broadcast */
    bool same_values;          /* no cast may lose a value; see dict/lossless.h */
    bool same_values_at_picks; /* the same, but only through index arrays and masks */
    bool without_text;         /* non-tensor entries are passed over */
    /* If set, pairs of leaves are compared instead, and any difference is TDICT_E_SHAPE. */
    const tdict_tolerance *tolerance;
    struct tdi_kept_picks *kept_picks;
    tdi_text_writes *text; /* in the queue's scratch; NULL until needed */
    tdi_queue queue;
} tdi_pending;

static inline void tdi_pending_init(tdi_pending *plan)
{
    plan->skip_missing = plan->same_keys = plan->without_text = false;
    plan->same_shapes = plan->same_values = plan->same_values_at_picks = false;
    plan->tolerance = NULL;
    plan->kept_picks = NULL;
    plan->text = NULL;
    tdi_queue_init(&plan->queue);
}

void tdi_pending_free_extras(tdi_pending *plan);

static inline void tdi_pending_free(tdi_pending *plan)
{
    if (plan->kept_picks || plan->text)
        tdi_pending_free_extras(plan);
    tdi_queue_free(&plan->queue);
}

#define TDI_PENDING(name)                                                                          \
    TDI_CLEANUP(tdi_pending_free) tdi_pending name;                                                \
    tdi_pending_init(&(name))

#define tdi_read_only()                                                                            \
    tdi_fail(TDICT_E_READ_ONLY, "the leaf is read-only; open it to write, or clone the dict")

#define tdi_stale()                                                                                \
    tdi_fail(TDICT_E_STATE, "the leaf has moved to other memory, where this view of it could not " \
                            "follow; take the view again from the dict that moved, or clone it")

/* The error for a leaf that is `read_only`. */
#define tdi_not_writable(leaf) ((leaf)->is_stale ? tdi_stale() : tdi_read_only())

#define tdi_not_lined_up(dst_shape, src_shape)                                                     \
    tdi_fail(TDICT_E_SHAPE,                                                                        \
             "cannot write shape %s into shape %s: the batch dims would not line up; add or drop " \
             "dims of length 1",                                                                   \
             TDI_SHOW(src_shape), TDI_SHOW(dst_shape))

/* A job for two leaves of one shape, in the queue's scratch memory and not yet added. */
tdict_status tdi_plan_make_job(tdi_pending *plan, const tdi_leaf *dst, const tdi_leaf *src,
                               tdi_job **out);

/* Copy between leaves of one shape. */
tdict_status tdi_plan_leaf(tdi_pending *plan, const tdi_leaf *dst, const tdi_leaf *src);

/* Copy the entries of `src` into those of `dst`, each seen through a map that may be NULL. */
tdict_status tdi_plan_copy(tdi_pending *plan, const tdict *dst, const tdi_map *dst_map,
                           const tdict *src, const tdi_map *src_map);

/* Plan a copy from `stack` in one go if its members allow. If not, or if anything is wrong, nothing
 * is planned: going member by member then finds the cause. */
bool tdi_plan_gather_members(tdi_pending *plan, const tdi_cursor *dst, const tdict *stack);

/* Fill every leaf of a dict, or one entry. `value` is NULL for zero bytes. `mask` is NULL, or bools
 * over the leading batch dims that last, unchanged, until the plan has run. */
tdict_status tdi_plan_fill(tdi_pending *plan, const tdict *td, const tdi_map *map,
                           const tdict_scalar *value, const tdi_leaf *mask);
tdict_status tdi_plan_fill_entry(tdi_pending *plan, const tdi_cursor *at, const tdi_entry *entry,
                                 const tdict_scalar *value, const tdi_leaf *mask);

/* Plan and run one tdi_plan_leaf(). */
tdict_status tdi_copy_leaf(const tdi_leaf *dst, const tdi_leaf *src);

/* The same into row-major `*storage`, which is made unless it is there already. */
tdict_status tdi_copy_to_heap(const tdi_leaf *leaf, tdi_storage **storage, tdi_leaf *copy);

tdict_status tdi_plan_run_with_text(tdi_pending *plan);

static inline tdict_status tdi_plan_run(tdi_pending *plan)
{
    return plan->text ? tdi_plan_run_with_text(plan) : tdi_queue_run(&plan->queue);
}

#endif
