/* The calls that make new dicts with storage of their own. */
#include "dict/backing/backing.h"
#include "dict/copy/skeleton.h"
#include "dict/view/index.h"
#include "dict/view/reshape.h"
#include "dict/write/txn.h"
#include "dict/write/write.h"

#include <inttypes.h>
#include <tdict/copy.h>

/* A dict on its way from skeleton to result. */
typedef struct unfinished {
    tdict *td;
    tdi_storage *arena;
} unfinished;

static void discard(unfinished *made)
{
    tdict_release(made->td);
    tdi_storage_drop(made->arena, 1);
}

#define UNFINISHED(name) TDI_CLEANUP(discard) unfinished name = {0}

static tdict_status finish(unfinished *made, tdict **out)
{
    TDI_TRY(tdi_arena_publish(made->td, made->arena));
    *out = TDI_TAKE(made->td);
    return TDICT_OK;
}

static const tdi_skeleton_opts as_it_is = {.keeps_attributes = true},
                               as_dense = {.dense = true, .keeps_attributes = true};

static tdict_status copy_once(const tdict *td, const tdi_map *map, const tdi_skeleton_opts *how,
                              const tdict_place *place, tdict **out, bool *had_arena)
{
    UNFINISHED(made);
    TDI_TRY(tdi_skeleton_new(td, map, how, &made.td));
    TDI_TRY(tdi_arena_new(made.td, TDI_PLACE_BESIDE(td, place), false, &made.arena));
    *had_arena = true;
    TDI_TRY(tdi_write_dict(made.td, NULL, td, map, true));
    return finish(&made, out);
}

/* Another thread may lengthen a string after its room was measured. None can in a private copy. */
tdict_status tdi_copy_as(const tdict *td, const tdi_map *map, const tdi_skeleton_opts *how,
                         const tdict_place *place, tdict **out)
{
    bool had_arena = false;
    tdict_status status = copy_once(td, map, how, place, out, &had_arena);
    if (TDI_LIKELY(status != TDICT_E_NO_SPACE || !had_arena))
        return status;
    TDI_AUTO_DICT tdict *on_heap = NULL;
    TDI_TRY(copy_once(td, map, how, TDICT_IN_HEAP, &on_heap, &had_arena));
    return copy_once(on_heap, NULL, &as_it_is, place, out, &had_arena);
}

tdict_status tdict_clone(const tdict *td, const tdict_place *place, tdict **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    return tdi_copy_as(td, NULL, &as_it_is, place, out);
}

tdict_status tdict_contiguous(const tdict *td, const tdict_place *place, tdict **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    return tdi_copy_as(td, NULL, &as_dense, place, out);
}

tdict_status tdict_index_copy(const tdict *td, tdict_idx index, const tdict_place *place,
                              tdict **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    TDI_MAP(map);
    TDI_TRY(tdi_index_to_map(tdi_batch(td), index, &map));
    return tdi_copy_as(td, &map, &as_it_is, place, out);
}

static tdict_status replace_batch(tdi_skeleton_opts *how, const tdict *td, tdict_shape batch)
{
    TDI_TRY(tdi_shape_check(batch, 1));
    how->replaced = td->map.rank;
    return tdi_dims_join(&how->head, batch, TDICT_NO_DIMS);
}

tdict_status tdi_new_like(const tdict *td, tdict_shape batch_size, const tdict_place *place,
                          bool zeroed, tdict **out)
{
    tdi_skeleton_opts how = {.text = TDI_ANY_TEXT};
    if (batch_size.rank != td->map.rank || (batch_size.rank && !batch_size.dims)) {
        TDI_TRY(replace_batch(&how, td, batch_size));
    } else if (!tdi_same_shape(batch_size, tdi_batch(td))) {
        TDI_TRY(tdi_shape_check(batch_size, 1));
        tdi_skeleton_head(&how, td, batch_size);
    }
    UNFINISHED(made);
    TDI_TRY(tdi_skeleton_new(td, NULL, &how, &made.td));
    TDI_TRY(tdi_arena_new(made.td, TDI_PLACE_BESIDE(td, place), zeroed, &made.arena));
    return finish(&made, out);
}

tdict_status tdict_empty_like(const tdict *td, tdict_shape batch_size, const tdict_place *place,
                              tdict **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    return tdi_new_like(td, batch_size, place, true, out);
}

tdict_status tdict_reshape_copy(const tdict *td, tdict_shape batch_size, const tdict_place *place,
                                tdict **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    tdi_dims batch;
    TDI_TRY(tdi_infer_batch(tdi_batch(td), batch_size, &batch));
    tdi_skeleton_opts how = as_dense;
    if (!tdi_same_shape(tdi_dims_shape(&batch), tdi_batch(td)))
        TDI_TRY(replace_batch(&how, td, tdi_dims_shape(&batch)));
    UNFINISHED(made);
    TDI_TRY(tdi_skeleton_new(td, NULL, &how, &made.td));
    TDI_TRY(tdi_arena_new(made.td, TDI_PLACE_BESIDE(td, place), false, &made.arena));
    TDI_AUTO_DICT tdict *as_before = NULL;
    TDI_TRY(tdict_view(made.td, tdi_batch(td), &as_before));
    TDI_TRY(tdi_write_dict(as_before, NULL, td, NULL, true));
    return finish(&made, out);
}

tdict_status tdict_stack(tdict *const *parts, size_t count, int dim, const tdict_place *place,
                         tdict **out)
{
    TDI_RESULT(out);
    TDI_AUTO_DICT tdict *lazy = NULL;
    TDI_TRY(tdict_lazy_stack(parts, count, dim, &lazy));
    return tdi_copy_as(lazy, NULL,
                       &(tdi_skeleton_opts){.dense = true, .uncommon_keys = TDI_REFUSE_KEY}, place,
                       out);
}

/* The batch dims up to and including `*dim`, along which the parts' lengths add up. */
static tdict_status joined_head(tdict *const *parts, size_t count, int *dim, tdi_dims *head)
{
    for (size_t i = 0; i < count; i++) {
        if (!parts[i])
            return tdi_fail(TDICT_E_ARG, "dict %zu of those to join is NULL", i);
        tdict_shape batch = tdi_batch(parts[i]), first = tdi_batch(parts[0]);
        TDI_TRY(tdi_shape_check(batch, 1));
        if (!i) {
            TDI_TRY(tdi_dim_resolve(*dim, first.rank, dim));
            TDI_TRY(tdi_dims_join(head, tdi_shape_of(*dim, first.dims), TDICT_SHAPE(0)));
        }
        bool fits = batch.rank == first.rank;
        for (int d = 0; fits && d < batch.rank; d++)
            fits = d == *dim || batch.dims[d] == first.dims[d];
        if (!fits)
            return tdi_fail(TDICT_E_SHAPE, "cannot join batch sizes %s and %s along dim %d",
                            TDI_SHOW(first), TDI_SHOW(batch), *dim);
        head->size[*dim] += batch.dims[*dim];
        TDI_TRY(tdi_shape_check(tdi_dims_shape(head), 1));
    }
    return TDICT_OK;
}

tdict_status tdict_cat(tdict *const *parts, size_t count, int dim, const tdict_place *place,
                       tdict **out)
{
    TDI_RESULT(out);
    if (!count || !parts)
        return tdi_fail(TDICT_E_ARG, "there are no dicts to join");
    tdi_dims head;
    TDI_TRY(joined_head(parts, count, &dim, &head));
    tdi_skeleton_opts how = {.dense = true, .joins = true, .uncommon_keys = TDI_REFUSE_KEY};
    tdi_skeleton_head(&how, parts[0], tdi_dims_shape(&head));
    UNFINISHED(made);
    TDI_TRY(tdi_skeleton_new(parts[0], NULL, &how, &made.td));
    for (size_t i = 1; i < count; i++)
        TDI_TRY(tdi_in_member(tdi_skeleton_merge(made.td, parts[i], &how), (int64_t)i));
    TDI_TRY(tdi_arena_new(made.td, TDI_PLACE_BESIDE(parts[0], place), false, &made.arena));

    TDI_TXN(txn);
    int64_t start = 0;
    for (size_t i = 0; i < count; start += parts[i++]->map.size[dim]) {
        tdi_map piece;
        tdi_map_narrow(&piece, tdi_batch(made.td), dim, start, parts[i]->map.size[dim]);
        TDI_TRY(tdi_txn_copy(&txn, made.td, &piece, parts[i], NULL));
    }
    TDI_TRY(tdi_txn_commit(&txn));
    return finish(&made, out);
}

/* Each pick is the element's own coordinates, with the index's value along `dim`. */
static tdict_status gather_map(tdict_shape batch, int dim, const tdict_array *index, tdi_map *map)
{
    TDI_AUTO_PICKS tdi_picks *positions = NULL;
    TDI_AUTO_PICKS tdi_picks *picks = NULL;
    TDI_TRY(tdi_array_positions(index, &positions));
    tdict_shape shape = tdi_array_shape(index);
    bool fits = shape.rank == batch.rank;
    for (int d = 0; fits && d < batch.rank; d++)
        fits = d == dim || shape.dims[d] == batch.dims[d];
    if (!fits)
        return tdi_fail(TDICT_E_SHAPE, "an index of shape %s cannot gather dim %d of batch size %s",
                        TDI_SHOW(shape), dim, TDI_SHOW(batch));
    TDI_TRY(tdi_picks_new(positions->count, batch.rank, &picks));
    int64_t at[TDICT_MAX_RANK] = {0}, *next = picks->coords;
    for (int64_t i = 0; i < picks->count; i++, tdi_next_coords(at, shape)) {
        int64_t position = positions->coords[i];
        if (position < 0 || position >= batch.dims[dim])
            return tdi_fail(TDICT_E_INDEX, "index %" PRId64 " is not in [0, %" PRId64 ")", position,
                            batch.dims[dim]);
        for (int d = 0; d < batch.rank; d++)
            *next++ = d == dim ? position : at[d];
    }
    tdi_picks_find_bounds(picks);
    tdi_map_through_picks(map, shape, picks);
    return TDICT_OK;
}

tdict_status tdict_gather(const tdict *td, int dim, const tdict_array *index,
                          const tdict_place *place, tdict **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    TDI_TRY(tdi_dim_resolve(dim, td->map.rank, &dim));
    TDI_MAP(map);
    TDI_TRY(gather_map(tdi_batch(td), dim, index, &map));
    tdi_skeleton_opts how = as_dense;
    tdi_skeleton_head(&how, td, tdi_map_shape(&map));
    return tdi_copy_as(td, &map, &how, place, out);
}

static tdict_status check_condition(const tdict *td, const tdict_array *condition)
{
    TDI_TRY(tdi_array_check(condition));
    if (!tdi_same_shape(tdi_array_shape(condition), tdi_batch(td)))
        return tdi_fail(TDICT_E_SHAPE, "a condition of shape %s is not the batch size %s",
                        TDI_SHOW(tdi_array_shape(condition)), TDI_SHOW(tdi_batch(td)));
    return TDICT_OK;
}

/* Fill the keys that only one side has. The pad need not fit the dtypes of the others. */
static tdict_status pad_one_sided(tdict *result, const tdict *a, const tdict *b,
                                  const tdict_scalar *pad)
{
    tdict_key_list *keys;
    TDI_TRY(tdict_keys(result, TDICT_INCLUDE_NESTED | TDICT_LEAVES_ONLY, &keys));
    tdict_status status = TDICT_OK;
    for (size_t i = 0; !status && i < tdict_key_list_size(keys); i++) {
        tdict_key key = tdict_key_list_at(keys, i);
        if (!tdict_contains(a, key) || !tdict_contains(b, key))
            status = tdict_fill_(result, key, *pad);
    }
    tdict_key_list_release(keys);
    return status;
}

tdict_status tdict_where(const tdict *td, const tdict_array *condition, const tdict *other,
                         const tdict_scalar *pad, const tdict_place *place, tdict **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    TDI_REQUIRE(other);
    TDI_TRY(check_condition(td, condition));
    TDI_TRY(check_condition(other, condition));
    TDI_MAP(when_true);
    TDI_MAP(when_false);
    TDI_TRY(tdi_mask_to_map(tdi_batch(td), condition, true, &when_true));
    TDI_TRY(tdi_mask_to_map(tdi_batch(td), condition, false, &when_false));
    tdi_skeleton_opts how = {
        .dense = true, .joins = true, .uncommon_keys = pad ? TDI_KEEP_KEY : TDI_REFUSE_KEY};
    UNFINISHED(made);
    TDI_TRY(tdi_skeleton_new(td, NULL, &how, &made.td));
    TDI_TRY(tdi_skeleton_merge(made.td, other, &how));
    TDI_TRY(tdi_arena_new(made.td, TDI_PLACE_BESIDE(td, place), false, &made.arena));
    if (pad)
        TDI_TRY(pad_one_sided(made.td, td, other, pad));
    /* An empty selection is skipped: from a stack it has the keys of the first member, which the
     * result may lack. */
    if (tdi_numel(tdi_map_shape(&when_true)))
        TDI_TRY(tdi_write_dict(made.td, &when_true, td, &when_true, false));
    if (tdi_numel(tdi_map_shape(&when_false)))
        TDI_TRY(tdi_write_dict(made.td, &when_false, other, &when_false, false));
    return finish(&made, out);
}

tdict_status tdict_where_scalar(const tdict *td, const tdict_array *condition, tdict_scalar other,
                                const tdict_place *place, tdict **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    TDI_TRY(check_condition(td, condition));
    UNFINISHED(made);
    TDI_TRY(tdi_skeleton_new(td, NULL, &as_it_is, &made.td));
    TDI_TRY(tdi_arena_new(made.td, TDI_PLACE_BESIDE(td, place), false, &made.arena));
    TDI_TRY(tdi_write_dict(made.td, NULL, td, NULL, false));
    TDI_TRY(tdi_fill_where(made.td, condition, false, other));
    return finish(&made, out);
}
