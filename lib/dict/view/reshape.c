/* tdict_view(). Merging dims is not a map, and whether it can be done depends on each leaf. */
#include "dict/view/reshape.h"

#include "dict/core/attributes.h"
#include "dict/edit/bind.h"
#include "dict/edit/lock.h"
#include "dict/view/derive.h"

#include <tdict/binding.h>

tdict_status tdi_infer_batch(tdict_shape batch, tdict_shape wanted, tdi_dims *out)
{
    TDI_TRY(tdi_shape_check(batch, 1));
    TDI_TRY(tdi_rank_check(wanted.rank));
    if (wanted.rank && !wanted.dims)
        return tdi_fail(TDICT_E_ARG, "a shape of rank %d has NULL dims", wanted.rank);
    TDI_TRY(tdi_dims_join(out, wanted, TDICT_NO_DIMS));
    int unknown = 0;
    while (unknown < out->rank && out->size[unknown] != -1)
        unknown++;
    if (unknown < out->rank)
        out->size[unknown] = 1;
    TDI_TRY(tdi_shape_check(tdi_dims_shape(out), 1));
    int64_t known = tdi_numel(tdi_dims_shape(out));
    if (unknown < out->rank && known)
        out->size[unknown] = tdi_numel(batch) / known;
    if (tdi_numel(tdi_dims_shape(out)) != tdi_numel(batch) || (unknown < out->rank && !known))
        return tdi_fail(TDICT_E_SHAPE, "batch size %s cannot be reshaped to %s", TDI_SHOW(batch),
                        TDI_SHOW(wanted));
    return TDICT_OK;
}

/* The leading `rank` dims become `head`. */
typedef struct reshaping {
    int rank;
    tdict_shape head;
} reshaping;

/* From the right, each new dim takes its elements out of a block of old dims that are evenly
 * spaced. If a new dim would straddle two blocks, there is no stride for it. */
static bool restride(const tdi_leaf *leaf, const reshaping *how, int64_t *strides)
{
    int next = how->rank - 1;
    int64_t left = 1, stride = 0; /* in the current block */
    for (int d = how->head.rank - 1; d >= 0; d--) {
        int64_t size = how->head.dims[d];
        while (left % size) {
            for (; leaf->size[next] == 1; next--)
                ;
            if (left == 1)
                stride = leaf->stride[next];
            else if (leaf->stride[next] != stride * left)
                return false;
            left *= leaf->size[next--];
        }
        strides[d] = stride;
        stride *= size;
        left /= size;
    }
    return true;
}

static tdict_status reshape_leaf(const tdi_leaf *leaf, const reshaping *how, tdi_leaf *out)
{
    tdi_dims shape;
    TDI_TRY(tdi_dims_join(&shape, how->head, tdi_shape_after(tdi_leaf_shape(leaf), how->rank)));
    TDI_TRY(tdi_shape_check(tdi_dims_shape(&shape), tdi_item_size(leaf->dtype)));
    tdi_leaf_row_major(leaf->storage, leaf->dtype, tdi_dims_shape(&shape), out);
    out->offset = leaf->offset;
    out->whole = leaf->whole;
    out->is_stale = leaf->is_stale;
    memcpy(out->lineage, leaf->lineage, sizeof out->lineage);
    if (tdi_leaf_is_row_major(leaf))
        return TDICT_OK;
    for (int d = how->rank; d < leaf->rank; d++)
        out->stride[d - how->rank + how->head.rank] = leaf->stride[d];
    if (!restride(leaf, how, out->stride))
        return tdi_fail(TDICT_E_NO_VIEW,
                        "the strides of shape %s allow no view as %s; use tdict_reshape_copy()",
                        TDI_SHOW(tdi_leaf_shape(leaf)), TDI_SHOW(tdi_dims_shape(&shape)));
    return TDICT_OK;
}

static tdict_status reshape(const tdict *td, const reshaping *how, tdict **out);

static tdict_status reshape_entry(tdict *view, const tdict *td, const tdi_entry *entry,
                                  const reshaping *how)
{
    TDI_AUTO_DICT tdict *child = NULL;
    tdi_leaf leaf, reshaped;
    tdi_value value;
    TDI_TRY(tdi_value_of_entry(td, entry, &leaf, &value));
    if (value.dict) {
        TDI_TRY(reshape(value.dict, how, &child));
        return tdi_edit_put_child(NULL, view, entry->field->name, child);
    }
    if (!leaf.is_unbatched) {
        TDI_TRY(reshape_leaf(&leaf, how, &reshaped));
        value.leaf = &reshaped;
    }
    return tdi_bind_here(NULL, view, entry->field->name, &value);
}

/* A replay buffer uses these, and takes the last dim for time unless the first is named "time". */
static tdi_runs runs_once_flat(const tdict *td, int64_t rows)
{
    if (td->map.rank < 2)
        return tdi_runs_of(td);
    const char *outer = tdict_dim_name(td, 0);
    int64_t inner = td->map.size[td->map.rank - 1];
    if (outer && strcmp(outer, "time") == 0)
        return (tdi_runs){.length = inner > 1};
    return (tdi_runs){.length = inner == 1 || inner == rows ? 0 : inner};
}

static tdict_status reshape_dense(const tdict *td, const reshaping *how, tdict **out)
{
    tdi_dims batch;
    TDI_AUTO_DICT tdict *view = NULL;
    TDI_TRY(tdi_dims_join(&batch, how->head, tdi_shape_after(tdi_batch(td), how->rank)));
    TDI_TRY(tdict_new(tdi_dims_shape(&batch), &view));
    tdi_share_attributes(view->table, td->table);
    if (batch.rank == 1)
        view->table->runs = runs_once_flat(td, batch.size[0]);
    for (int d = how->rank; d < td->map.rank; d++)
        tdi_table_name_dim(view->table, d - how->rank + how->head.rank, tdi_dim_field(td, d));
    TDI_EACH_ENTRY (entry, td->table)
        TDI_TRY(tdi_in_name(reshape_entry(view, td, entry, how), entry->field->name));
    if (td->locked)
        tdi_mark_locked(view);
    *out = TDI_TAKE(view);
    return TDICT_OK;
}

/* The last resort, which always works: a sub-dict that picks every element in order. */
static tdict_status reshape_by_picks(const tdict *td, const reshaping *how, tdict **out)
{
    tdict_shape old = tdi_shape_of(how->rank, td->map.size);
    TDI_AUTO_PICKS tdi_picks *picks = NULL;
    TDI_TRY(tdi_picks_new(tdi_numel(old), old.rank, &picks));
    int64_t at[TDICT_MAX_RANK] = {0};
    for (int64_t i = 0; i < picks->count; i++, tdi_next_coords(at, old))
        memcpy(picks->coords + i * old.rank, at, (size_t)old.rank * sizeof *at);
    picks->distinct = true;
    tdi_picks_find_bounds(picks);
    TDI_MAP(map);
    tdi_map_through_picks(&map, how->head, picks);
    return tdi_sub_new(td, &map, out);
}

/* Where the stack dim is among the new dims, if it comes through whole; or else -1. */
static int surviving_stack_dim(const tdict *stack, const reshaping *how)
{
    if (stack->stack_dim >= how->rank)
        return stack->stack_dim - how->rank + how->head.rank;
    int64_t before = tdi_numel(tdi_shape_of(stack->stack_dim, stack->map.size));
    for (int d = 0; tdi_numel(how->head) && d < how->head.rank; d++)
        if (how->head.dims[d] == stack->map.size[stack->stack_dim] &&
            tdi_numel(tdi_shape_of(d, how->head.dims)) == before)
            return d;
    return -1;
}

static tdict_status reshape_stack(const tdict *stack, const reshaping *how, tdict **out)
{
    int dim = surviving_stack_dim(stack, how);
    if (dim < 0)
        return reshape_by_picks(stack, how, out);
    tdi_dims head;
    reshaping inner = *how;
    if (stack->stack_dim < how->rank) {
        TDI_TRY(tdi_dims_join(&head, tdi_shape_of(dim, how->head.dims),
                              tdi_shape_after(how->head, dim + 1)));
        inner = (reshaping){how->rank - 1, tdi_dims_shape(&head)};
    }
    TDI_AUTO_LIST tdict_list *members = NULL;
    TDI_TRY(tdi_list_new(tdi_child_count(stack), &members));
    TDI_EACH_CHILD (member, stack)
        TDI_TRY(
            tdi_in_member(reshape(member, &inner, &members->items[member_at]), (int64_t)member_at));
    return tdi_stack_new(TDI_TAKE(members), dim, stack->dim_name, out);
}

static tdict_status reshape(const tdict *td, const reshaping *how, tdict **out)
{
    if (tdi_same_shape(how->head, tdi_shape_of(how->rank, td->map.size)))
        return tdi_derive(td, &tdi_identity_map, TDI_AS_VIEW, out);
    if (!td->parent)
        return td->table ? reshape_dense(td, how, out) : reshape_stack(td, how, out);
    if (td->map.picks)
        return reshape_by_picks(td, how, out);
    TDI_AUTO_DICT tdict *view = NULL;
    TDI_TRY(tdi_derive(td->parent, &td->map, TDI_AS_VIEW, &view));
    return reshape(view, how, out);
}

tdict_status tdict_view(const tdict *td, tdict_shape batch_size, tdict **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    tdi_dims batch;
    TDI_TRY(tdi_infer_batch(tdi_batch(td), batch_size, &batch));
    return reshape(td, &(reshaping){td->map.rank, tdi_dims_shape(&batch)}, out);
}

tdict_status tdict_as_flattened(const tdict *td, int64_t steps, int64_t first, tdict **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    if (td->kind != TDICT_DENSE || td->map.rank != 1 || first < 0 || first >= steps)
        return tdi_fail(TDICT_E_ARG, "expected a dense dict with one batch dim, and a first step "
                                     "from 0 to below `steps`");
    TDI_AUTO_DICT tdict *view = NULL;
    TDI_TRY(tdict_shallow_copy(td, &view));
    TDI_TRY(tdi_own_table(view));
    view->table->runs = (tdi_runs){steps, first};
    *out = TDI_TAKE(view);
    return TDICT_OK;
}
