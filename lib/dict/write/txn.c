/* From pairs of leaves to jobs for the copy engine. */
#include "dict/write/txn.h"

#include "dict/write/lossless.h"
#include "kernel/copy/compare.h"

/* Jobs point into tables of picks, whose maps may be gone before the commit. */
struct tdi_kept_picks {
    struct tdi_kept_picks *next;
    tdi_picks *picks;
};

void tdi_txn_free_extras(tdi_txn *txn)
{
    for (struct tdi_kept_picks *kept = txn->kept_picks; kept; kept = kept->next)
        tdi_picks_release(kept->picks);
    if (txn->text)
        tdi_text_writes_free(txn->text);
}

static tdict_status keep_picks(tdi_txn *txn, tdi_picks *picks)
{
    if (txn->kept_picks && txn->kept_picks->picks == picks)
        return TDICT_OK;
    struct tdi_kept_picks *kept = tdi_copy_queue_scratch(&txn->queue, sizeof *kept);
    if (!kept)
        return tdi_no_memory();
    tdi_ref_add(&picks->refs, 1);
    *kept = (struct tdi_kept_picks){txn->kept_picks, picks};
    txn->kept_picks = kept;
    return TDICT_OK;
}

/* Picks of several coordinates become a table of byte offsets, for the picks that are in use. */
static tdict_status tabulate_picks(tdi_txn *txn, const tdi_leaf *leaf, tdi_side *side)
{
    int64_t count = 1;
    for (int d = 0; d < leaf->rank; d++)
        count += (leaf->size[d] - 1) * leaf->pick_step[d];
    int64_t *rows = tdi_copy_queue_scratch(&txn->queue, (size_t)count * sizeof *rows);
    if (!rows)
        return tdi_no_memory();
    side->rows = rows;
    side->row_bytes = 1;
    side->row_min = INT64_MAX;
    side->row_max = INT64_MIN;
    for (int64_t i = 0; i < count; i++) {
        rows[i] = tdi_leaf_pick_offset(leaf, leaf->first_pick + i);
        side->row_min = TDI_MIN(side->row_min, rows[i]);
        side->row_max = TDI_MAX(side->row_max, rows[i]);
    }
    return TDICT_OK;
}

/* The caller's memory may be a second mapping of the file that `other` is in. */
static uintptr_t alias_of(const tdi_leaf *leaf, const tdi_leaf *other)
{
    if (TDI_UNLIKELY(leaf->device.type == TDICT_CUDA))
        return tdi_gpu_alias(leaf->device.index);
    const tdi_storage *storage = leaf->storage;
    if (!storage && other->storage && other->storage->mapped_twice)
        storage = tdi_storage_containing(leaf->base);
    return storage ? storage->alias : 0;
}

static tdict_status describe_side(tdi_txn *txn, const tdi_leaf *leaf, const tdi_leaf *other,
                                  tdi_side *side)
{
    *side = (tdi_side){
        .data = leaf->base + leaf->offset,
        .alias = alias_of(leaf, other),
        .dtype = leaf->dtype,
        .is_literal = leaf->is_literal,
    };
    if (!leaf->picks)
        return TDICT_OK;
    if (leaf->picks->width != 1)
        return tabulate_picks(txn, leaf, side);
    side->rows = leaf->picks->coords + leaf->first_pick;
    side->row_bytes = leaf->pick_stride[0];
    side->row_min = leaf->picks->min;
    side->row_max = leaf->picks->max;
    return keep_picks(txn, leaf->picks);
}

tdict_status tdi_txn_make_job(tdi_txn *txn, const tdi_leaf *dst, const tdi_leaf *src, tdi_job **out)
{
    tdi_job *job = *out = tdi_copy_queue_scratch(&txn->queue, tdi_job_size(dst->rank));
    if (!job)
        return tdi_no_memory();
    job->masked_item = NULL;
    job->repeats = dst->picks && !dst->picks->distinct;
    job->rank = dst->rank;
    for (int d = 0; d < dst->rank; d++)
        job->dim[d] = (tdi_dim){
            dst->size[d], {dst->stride[d], src->stride[d]}, {dst->pick_step[d], src->pick_step[d]}};
    TDI_TRY(describe_side(txn, dst, src, &job->side[TDI_DST]));
    return describe_side(txn, src, dst, &job->side[TDI_SRC]);
}

static tdict_status compare_leaves(tdi_txn *txn, const tdi_leaf *a, const tdi_leaf *b)
{
    TDI_AUTO_STORAGE tdi_storage *fetched = NULL;
    bool agree = true, a_on_gpu = a->device.type == TDICT_CUDA;
    if (a_on_gpu || b->device.type == TDICT_CUDA) {
        tdi_leaf copy;
        TDI_TRY(tdi_copy_to_heap(a_on_gpu ? a : b, &fetched, &copy));
        return compare_leaves(txn, a_on_gpu ? &copy : a, a_on_gpu ? b : &copy);
    }
    if (tdi_leaf_is_text(a)) {
        agree = tdi_texts_agree(a, b);
    } else if (tdi_numel(tdi_leaf_shape(a))) {
        tdi_job *job;
        TDI_TRY(tdi_txn_make_job(txn, a, b, &job));
        tdi_job_simplify(job);
        agree = tdi_job_sides_agree(job, txn->tolerance);
    }
    return agree ? TDICT_OK : tdi_fail(TDICT_E_SHAPE, "the values differ");
}

static tdict_status queue_text(tdi_txn *txn, const tdi_leaf *dst, const tdi_leaf *src)
{
    if (!txn->text) {
        txn->text = tdi_copy_queue_scratch(&txn->queue, sizeof *txn->text);
        if (!txn->text)
            return tdi_no_memory();
        *txn->text = (tdi_text_writes){0};
    }
    return tdi_text_writes_add(txn->text, dst, src);
}

tdict_status tdi_txn_copy_leaf(tdi_txn *txn, const tdi_leaf *dst, const tdi_leaf *src)
{
    TDI_TRY(tdi_dtype_check_cast(dst->dtype, src->dtype));
    if (txn->tolerance)
        return compare_leaves(txn, dst, src);
    if (dst->read_only && !tdi_leaf_is_text(dst))
        return tdi_not_writable(dst);
    if (dst->is_stale && !txn->without_text && !tdi_texts_agree(dst, src))
        return tdi_stale();
    int64_t count = tdi_numel(tdi_leaf_shape(dst));
    if (!count)
        return TDICT_OK;
    for (int d = 0; d < dst->rank; d++)
        if (tdi_leaf_is_expanded(dst, d))
            return tdi_fail(TDICT_E_SHAPE,
                            "dim %d of shape %s is expanded, so its elements share memory; "
                            "clone the dict before writing to it",
                            d, TDI_SHOW(tdi_leaf_shape(dst)));
    if (tdi_leaf_is_text(dst))
        return txn->without_text ? TDICT_OK : queue_text(txn, dst, src);
    if (dst->dtype != src->dtype && (txn->same_values || (txn->same_values_at_picks && dst->picks)))
        TDI_TRY(tdi_check_lossless(dst->dtype, src));
    if (dst->dtype == src->dtype && tdi_leaf_is_row_major(dst) && tdi_leaf_is_row_major(src))
        return tdi_copy_queue_add_run(&txn->queue, dst->base + dst->offset, alias_of(dst, src),
                                      src->base + src->offset, alias_of(src, dst),
                                      count * tdi_item_size(dst->dtype));
    tdi_job *job;
    TDI_TRY(tdi_txn_make_job(txn, dst, src, &job));
    return tdi_copy_queue_add_job(&txn->queue, job);
}

tdict_status tdi_txn_commit_with_text(tdi_txn *txn)
{
    TDI_TRY(tdi_text_writes_prepare(txn->text));
    TDI_TRY(tdi_copy_queue_run(&txn->queue));
    tdi_text_writes_apply(txn->text);
    return TDICT_OK;
}

tdict_status tdi_copy_leaf(const tdi_leaf *dst, const tdi_leaf *src)
{
    TDI_TXN(txn);
    TDI_TRY(tdi_txn_copy_leaf(&txn, dst, src));
    return tdi_txn_commit(&txn);
}

tdict_status tdi_copy_to_heap(const tdi_leaf *leaf, tdi_storage **storage, tdi_leaf *copy)
{
    if (!*storage)
        TDI_TRY(tdi_heap_new(tdi_numel(tdi_leaf_shape(leaf)) * tdi_item_size(leaf->dtype), false,
                             storage));
    tdi_leaf_row_major(*storage, leaf->dtype, tdi_leaf_shape(leaf), copy);
    return tdi_copy_leaf(copy, leaf);
}
