/* The calls that write values in place. */
#include "dict/write/write.h"

#include "base/opts.h"
#include "dict/copy/skeleton.h"
#include "dict/core/lookup.h"
#include "dict/edit/batch.h"
#include "dict/view/index.h"
#include "dict/write/txn.h"
#include "kernel/copy/cast.h"

typedef struct writing {
    tdi_txn *txn;
    const tdi_leaf *value;
    bool same_rank;
} writing;

static tdict_status queue_write(void *context, const tdi_cursor *at, const tdi_entry *entry,
                                const tdi_stack_position *stacks)
{
    const writing *write = context;
    tdi_leaf target, source = *write->value;
    tdi_dims whole;
    TDI_TRY(tdi_visited_leaf(at, entry, tdi_leaf_is_text(&source) ? TDICT_NON_TENSOR : TDICT_LEAF,
                             &target));
    TDI_TRY(tdi_stacked_shape(tdi_leaf_shape(&target), stacks, &whole));
    if (write->same_rank && source.rank != whole.rank)
        return tdi_not_lined_up(tdi_dims_shape(&whole), tdi_leaf_shape(&source));
    TDI_TRY(tdi_leaf_fit(&source, tdi_dims_shape(&whole), stacks));
    return tdi_txn_copy_leaf(write->txn, &target, &source);
}

static tdict_status write_entry(tdict *td, const tdi_map *map, tdict_key key, const tdi_leaf *value,
                                bool same_rank, uint32_t flags)
{
    TDI_TXN(txn);
    txn.same_values_at_picks = flags & TDICT_SAFE_CAST;
    TDI_TRY(tdi_visit(td, map, key, queue_write, &(writing){&txn, value, same_rank}));
    return tdi_in_path(tdi_error_drop_key(tdi_txn_commit(&txn)), key);
}

tdict_status tdi_write_entry(tdict *td, const tdi_map *map, tdict_key key, const tdi_leaf *value,
                             bool same_rank)
{
    return write_entry(td, map, key, value, same_rank, 0);
}

tdict_status tdi_write_array(tdict *td, tdict_key key, const tdict_array *value,
                             const tdict_idx *index, uint32_t flags)
{
    TDI_REQUIRE(td);
    TDI_TRY(tdi_key_check(key));
    tdi_leaf source;
    TDI_TRY(tdi_leaf_of_array(value, &source));
    if (!index) {
        TDI_TRY(tdi_in_path(tdi_check_starts_with(tdi_leaf_shape(&source), tdi_batch(td)), key));
        return write_entry(td, NULL, key, &source, td->map.rank > 0, flags);
    }
    TDI_MAP(map);
    TDI_TRY(tdi_index_to_map(tdi_batch(td), *index, &map));
    return write_entry(td, &map, key, &source, false, flags);
}

tdict_status tdict_set_(tdict *td, tdict_key key, const tdict_array *value)
{
    return tdi_write_array(td, key, value, NULL, 0);
}

tdict_status tdict_set_at_(tdict *td, tdict_key key, const tdict_array *value, tdict_idx index)
{
    return tdi_write_array(td, key, value, &index, 0);
}

tdict_status tdi_write_dict(const tdict *dst, const tdi_map *dst_map, const tdict *src,
                            const tdi_map *src_map, bool skip_missing)
{
    TDI_TXN(txn);
    txn.skip_missing = skip_missing;
    TDI_TRY(tdi_txn_copy(&txn, dst, dst_map, src, src_map));
    return tdi_txn_commit(&txn);
}

static inline tdict_status copy_with_flags(tdi_txn *txn, const tdict *td, const tdi_map *map,
                                           const tdict *src, uint32_t flags)
{
    txn->skip_missing = flags & TDICT_SKIP_MISSING;
    txn->same_values_at_picks = flags & TDICT_SAFE_CAST;
    return tdi_txn_copy(txn, td, map, src, NULL);
}

/* A stack is sliced along batch dims, but a dense leaf lines up by its own rank, which allows
 * more. */
static TDI_NOINLINE tdict_status retry_as_dense(tdi_txn *txn, const tdict *td, const tdi_map *map,
                                                const tdict *src, uint32_t flags, tdict **dense)
{
    tdict_status status =
        tdi_copy_as(src, NULL, &(tdi_skeleton_opts){.dense = true, .uncommon_keys = TDI_REFUSE_KEY},
                    NULL, dense);
    if (status == TDICT_E_NO_MEMORY)
        return status;
    tdi_txn_free(txn);
    tdi_txn_init(txn);
    return copy_with_flags(txn, td, map, status ? src : *dense, flags);
}

tdict_status tdi_txn_update(tdi_txn *txn, const tdict *td, const tdi_map *map, const tdict *src,
                            uint32_t flags, tdict **dense)
{
    tdict_status status = copy_with_flags(txn, td, map, src, flags);
    if (TDI_UNLIKELY(status == TDICT_E_SHAPE) && tdi_has_kind(src, TDICT_LAZY_STACK) &&
        src->map.rank != tdi_rank_through(td, map))
        return retry_as_dense(txn, td, map, src, flags, dense);
    return status;
}

tdict_status tdi_write_entries(tdict *td, const tdict *src, const tdict_idx *index, uint32_t flags,
                               const tdict_gil *gil)
{
    TDI_MAP(rows);
    if (index)
        TDI_TRY(tdi_index_to_map(tdi_batch(td), *index, &rows));
    const tdi_map *map = index ? &rows : NULL;
    if (TDI_UNLIKELY(flags & (TDICT_ADD_MISSING | TDICT_BIND_MISSING)))
        return tdi_write_adding(td, map, src, flags, gil);
    TDI_AUTO_DICT tdict *dense = NULL;
    TDI_TXN(txn);
    TDI_TRY(tdi_txn_update(&txn, td, map, src, flags, &dense));
    return tdi_txn_commit(&txn);
}

tdict_status tdi_check_update_flags(uint32_t flags, const tdict_idx *index)
{
    TDI_TRY(tdi_flags_check(flags, TDICT_SKIP_MISSING | TDICT_ADD_MISSING |
                                       (index ? 0 : TDICT_BIND_MISSING)));
    if (flags & (flags - 1))
        return tdi_fail(TDICT_E_ARG, "the flags TDICT_SKIP_MISSING, TDICT_ADD_MISSING and "
                                     "TDICT_BIND_MISSING exclude each other");
    return TDICT_OK;
}

static inline tdict_status update(tdict *td, const tdict *src, const tdict_idx *index,
                                  uint32_t flags)
{
    TDI_REQUIRE(td);
    TDI_REQUIRE(src);
    if (TDI_UNLIKELY(flags))
        TDI_TRY(tdi_check_update_flags(flags, index));
    return tdi_write_entries(td, src, index, flags, NULL);
}

tdict_status tdict_update_(tdict *td, const tdict *src, uint32_t flags)
{
    return update(td, src, NULL, flags);
}

tdict_status tdict_update_at_(tdict *td, const tdict *src, tdict_idx index, uint32_t flags)
{
    return update(td, src, &index, flags);
}

tdict_status tdict_copy_(tdict *td, const tdict *src)
{
    return tdict_update_(td, src, 0);
}

static tdict_status fill_dict(const tdict *td, const tdict_scalar *value, const tdi_leaf *mask)
{
    if (value)
        TDI_TRY(tdi_scalar_check(*value));
    TDI_TXN(txn);
    TDI_TRY(tdi_txn_fill(&txn, td, NULL, value, mask));
    return tdi_copy_queue_run_apart(&txn.queue);
}

typedef struct filling {
    tdi_txn *txn;
    const tdict_scalar *value;
} filling;

static tdict_status queue_fill(void *context, const tdi_cursor *at, const tdi_entry *entry,
                               const tdi_stack_position *stacks)
{
    (void)stacks;
    const filling *fill = context;
    if (entry->field->kind == TDICT_NON_TENSOR)
        return tdi_wrong_kind(TDICT_NON_TENSOR, TDICT_LEAF);
    return tdi_txn_fill_entry(fill->txn, at, entry, fill->value, NULL);
}

tdict_status tdict_fill_(tdict *td, tdict_key key, tdict_scalar value)
{
    TDI_REQUIRE(td);
    if (!key.count)
        return fill_dict(td, &value, NULL);
    TDI_TRY(tdi_scalar_check(value));
    TDI_TXN(txn);
    TDI_TRY(tdi_visit(td, NULL, key, queue_fill, &(filling){&txn, &value}));
    return tdi_copy_queue_run_apart(&txn.queue);
}

tdict_status tdict_zero_(tdict *td)
{
    TDI_REQUIRE(td);
    return fill_dict(td, NULL, NULL);
}

tdict_status tdi_fill_where(tdict *td, const tdict_array *mask, bool wanted, tdict_scalar value)
{
    TDI_AUTO_STORAGE tdi_storage *flags = NULL;
    TDI_TRY(tdi_mask_flags(tdi_batch(td), mask, wanted, &flags));
    tdi_leaf leaf;
    tdi_leaf_row_major(flags, TDICT_BOOL, tdi_array_shape(mask), &leaf);
    return fill_dict(td, &value, &leaf);
}

tdict_status tdict_masked_fill_(tdict *td, const tdict_array *mask, tdict_scalar value)
{
    TDI_REQUIRE(td);
    return tdi_fill_where(td, mask, true, value);
}
