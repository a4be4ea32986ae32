/* A transaction: a write that is being checked and collected. Nothing is written until the
 * commit. */
#ifndef TDI_DICT_WRITE_TXN_H
#define TDI_DICT_WRITE_TXN_H

#include "dict/non_tensor/text.h"
#include "dict/view/derive.h"
#include "kernel/copy/queue.h"

typedef struct tdi_txn {
    bool skip_missing;
    bool same_keys;            /* no entry of the destination may be left as it was */
    bool same_shapes;          /* nothing is broadcast */
    bool same_values;          /* no cast may lose a value; see dict/write/lossless.h */
    bool same_values_at_picks; /* the same, but only through index arrays and masks */
    bool without_text;         /* non-tensor entries are passed over */
    /* If set, pairs of leaves are compared instead, and any difference is TDICT_E_SHAPE. */
    const tdict_tolerance *tolerance;
    struct tdi_kept_picks *kept_picks;
    tdi_text_writes *text; /* in the queue's scratch; NULL until needed */
    tdi_copy_queue queue;
} tdi_txn;

static inline void tdi_txn_init(tdi_txn *txn)
{
    txn->skip_missing = txn->same_keys = txn->without_text = false;
    txn->same_shapes = txn->same_values = txn->same_values_at_picks = false;
    txn->tolerance = NULL;
    txn->kept_picks = NULL;
    txn->text = NULL;
    tdi_copy_queue_init(&txn->queue);
}

void tdi_txn_free_extras(tdi_txn *txn);

static inline void tdi_txn_free(tdi_txn *txn)
{
    if (txn->kept_picks || txn->text)
        tdi_txn_free_extras(txn);
    tdi_copy_queue_free(&txn->queue);
}

#define TDI_TXN(name)                                                                              \
    TDI_CLEANUP(tdi_txn_free) tdi_txn name;                                                        \
    tdi_txn_init(&(name))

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
tdict_status tdi_txn_make_job(tdi_txn *txn, const tdi_leaf *dst, const tdi_leaf *src,
                              tdi_job **out);

/* Copy between leaves of one shape. */
tdict_status tdi_txn_copy_leaf(tdi_txn *txn, const tdi_leaf *dst, const tdi_leaf *src);

/* Copy the entries of `src` into those of `dst`, each seen through a map that may be NULL. */
tdict_status tdi_txn_copy(tdi_txn *txn, const tdict *dst, const tdi_map *dst_map, const tdict *src,
                          const tdi_map *src_map);

/* Queue a copy from `stack` as one gather for each leaf, if its members allow. If not, or if
 * anything is wrong, nothing is queued: going member by member then finds the cause. */
bool tdi_txn_gather_members(tdi_txn *txn, const tdi_cursor *dst, const tdict *stack);

/* Fill every leaf of a dict, or one entry. `value` is NULL for zero bytes. `mask` is NULL, or bools
 * over the leading batch dims that last, unchanged, until the commit. */
tdict_status tdi_txn_fill(tdi_txn *txn, const tdict *td, const tdi_map *map,
                          const tdict_scalar *value, const tdi_leaf *mask);
tdict_status tdi_txn_fill_entry(tdi_txn *txn, const tdi_cursor *at, const tdi_entry *entry,
                                const tdict_scalar *value, const tdi_leaf *mask);

/* One tdi_txn_copy_leaf() as a transaction of its own. */
tdict_status tdi_copy_leaf(const tdi_leaf *dst, const tdi_leaf *src);

/* The same into row-major `*storage`, which is made unless it is there already. */
tdict_status tdi_copy_to_heap(const tdi_leaf *leaf, tdi_storage **storage, tdi_leaf *copy);

/* Fails if the commit would refuse the non-tensor values, and writes nothing. */
static inline tdict_status tdi_txn_check_text(const tdi_txn *txn)
{
    return txn->text ? tdi_text_writes_dry_run(txn->text, &(int64_t){0}) : TDICT_OK;
}

tdict_status tdi_txn_commit_with_text(tdi_txn *txn);

static inline tdict_status tdi_txn_commit(tdi_txn *txn)
{
    return txn->text ? tdi_txn_commit_with_text(txn) : tdi_copy_queue_run(&txn->queue);
}

#endif
