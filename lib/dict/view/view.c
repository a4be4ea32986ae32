/* The views that are one map each. */
#include "dict/view/derive.h"
#include "dict/view/index.h"

#include <inttypes.h>

static TDI_NOINLINE tdict_status index_by_picks(const tdict *td, const tdi_map *map, tdict **out)
{
    TDI_AUTO_DICT tdict *view = NULL;
    TDI_TRY(tdi_derive(td, map, TDI_AS_INDEX, &view));
    if (tdi_has_picks(view))
        return tdi_fail(TDICT_E_NO_VIEW, "an index array or mask gives no view; use tdict_sub() "
                                         "to write through it, or tdict_index_copy() for a copy");
    *out = TDI_TAKE(view);
    return TDICT_OK;
}

tdict_status tdict_index(const tdict *td, tdict_idx index, tdict **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    TDI_MAP(map);
    TDI_TRY(tdi_index_to_map(tdi_batch(td), index, &map));
    return map.picks ? index_by_picks(td, &map, out) : tdi_derive(td, &map, TDI_AS_INDEX, out);
}

/* The members that a sub-dict selects may agree where the whole stack does not. */
static tdict_status resolve_ragged_dims(tdict *sub)
{
    for (int d = 0; d < sub->map.rank; d++) {
        if (sub->map.size[d] != TDI_RAGGED)
            continue;
        TDI_CURSOR(selected);
        TDI_TRY(tdi_cursor_open(&selected, sub, NULL));
        sub->map.size[d] = selected.map->size[d];
    }
    return TDICT_OK;
}

tdict_status tdict_sub(tdict *td, tdict_idx index, tdict **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    TDI_MAP(map);
    TDI_TRY(tdi_index_to_map(tdi_batch(td), index, &map));
    TDI_AUTO_DICT tdict *sub = NULL;
    TDI_TRY(tdi_sub_new(td, &map, &sub));
    TDI_TRY(resolve_ragged_dims(sub));
    *out = TDI_TAKE(sub);
    return TDICT_OK;
}

tdict_status tdict_permute(const tdict *td, tdict_shape dims, tdict **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    if (dims.rank < 0 || dims.rank > td->map.rank || (dims.rank && !dims.dims))
        return tdi_fail(TDICT_E_INDEX, "cannot permute %d dims of batch size %s", dims.rank,
                        TDI_SHOW(tdi_batch(td)));
    tdi_map map;
    tdi_map_begin(&map, dims.rank);
    unsigned used = 0;
    for (int d = 0, axis; d < dims.rank; d++) {
        TDI_TRY(tdi_dim_resolve(dims.dims[d], td->map.rank, &axis));
        if (axis >= dims.rank || used & 1u << axis)
            return tdi_fail(TDICT_E_INDEX, "%s is not a permutation", TDI_SHOW(dims));
        used |= 1u << axis;
        tdi_map_push(&map, td->map.size[axis], axis, 1);
    }
    return tdi_derive(td, &map, TDI_AS_VIEW, out);
}

tdict_status tdict_transpose(const tdict *td, int dim0, int dim1, tdict **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    TDI_TRY(tdi_dim_resolve(dim0, td->map.rank, &dim0));
    TDI_TRY(tdi_dim_resolve(dim1, td->map.rank, &dim1));
    tdi_map map;
    tdi_map_identity(&map, tdi_batch(td));
    TDI_SWAP(map.axis[dim0], map.axis[dim1]);
    TDI_SWAP(map.size[dim0], map.size[dim1]);
    return tdi_derive(td, &map, TDI_AS_VIEW, out);
}

tdict_status tdict_squeeze(const tdict *td, int dim, tdict **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    if (dim != TDICT_ALL_DIMS)
        TDI_TRY(tdi_dim_resolve(dim, td->map.rank, &dim));
    tdi_map map;
    tdi_map_begin(&map, td->map.rank);
    for (int d = 0; d < td->map.rank; d++)
        if (td->map.size[d] != 1 || (dim != TDICT_ALL_DIMS && d != dim))
            tdi_map_push(&map, td->map.size[d], d, 1);
    return tdi_derive(td, &map, TDI_AS_VIEW, out);
}

tdict_status tdict_unsqueeze(const tdict *td, int dim, tdict **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    TDI_TRY(tdi_rank_check(td->map.rank + 1));
    TDI_TRY(tdi_dim_resolve(dim, td->map.rank + 1, &dim));
    tdi_map map;
    tdi_map_identity(&map, tdi_shape_of(dim, td->map.size));
    tdi_map_push(&map, 1, TDI_NO_AXIS, 0);
    return tdi_derive(td, &map, TDI_AS_VIEW, out);
}

/* Replace each -1 under a dim of `batch` by that dim's length, which may itself be ragged. */
static tdict_status expanded_batch(tdict_shape batch, tdict_shape wanted, tdi_dims *out)
{
    TDI_TRY(tdi_rank_check(wanted.rank));
    if (wanted.rank && !wanted.dims)
        return tdi_fail(TDICT_E_ARG, "a shape of rank %d has NULL dims", wanted.rank);
    TDI_TRY(tdi_dims_join(out, wanted, TDICT_NO_DIMS));
    tdi_dims known = *out;
    for (int d = 0, axis = batch.rank - wanted.rank; d < wanted.rank; d++, axis++) {
        if (axis >= 0 && wanted.dims[d] == -1) {
            out->size[d] = batch.dims[axis];
            known.size[d] = batch.dims[axis] == TDI_RAGGED ? 1 : batch.dims[axis];
        }
    }
    return tdi_shape_check(tdi_dims_shape(&known), 1);
}

tdict_status tdict_expand(const tdict *td, tdict_shape batch_size, tdict **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    tdi_dims batch;
    TDI_TRY(expanded_batch(tdi_batch(td), batch_size, &batch));
    tdi_map map;
    TDI_TRY(tdi_map_expand(&map, tdi_batch(td), tdi_dims_shape(&batch)));
    return tdi_derive(td, &map, TDI_AS_VIEW, out);
}

static tdict_status dim_to_split(const tdict *td, int *dim, int64_t *length)
{
    TDI_TRY(tdi_dim_resolve(*dim, td->map.rank, dim));
    *length = td->map.size[*dim];
    if (*length == TDI_RAGGED)
        return tdi_fail(TDICT_E_SHAPE, "the stack's members differ in the length of dim %d", *dim);
    return TDICT_OK;
}

/* `count` pieces of the given lengths, or if those are NULL, of `length` as far as the dim goes. */
static tdict_status split_along(const tdict *td, int dim, const int64_t *lengths, int64_t length,
                                size_t count, tdict_list **out)
{
    TDI_AUTO_LIST tdict_list *pieces = NULL;
    TDI_TRY(tdi_list_new(count, &pieces));
    int64_t start = 0;
    for (size_t i = 0; i < count; i++) {
        int64_t taken = lengths ? lengths[i] : TDI_MIN(length, td->map.size[dim] - start);
        tdi_map map;
        tdi_map_narrow(&map, tdi_batch(td), dim, start, taken);
        TDI_TRY(tdi_derive(td, &map, TDI_AS_INDEX, &pieces->items[i]));
        start += taken;
    }
    *out = TDI_TAKE(pieces);
    return TDICT_OK;
}

tdict_status tdict_split(const tdict *td, int64_t length, int dim, tdict_list **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    int64_t total;
    TDI_TRY(dim_to_split(td, &dim, &total));
    if (length <= 0)
        return tdi_fail(TDICT_E_ARG, "cannot split into pieces of length %" PRId64, length);
    return split_along(td, dim, NULL, length, total ? (size_t)((total - 1) / length + 1) : 1, out);
}

tdict_status tdict_split_sizes(const tdict *td, const int64_t *lengths, size_t count, int dim,
                               tdict_list **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    TDI_REQUIRE(lengths);
    int64_t total;
    TDI_TRY(dim_to_split(td, &dim, &total));
    int64_t left = total;
    for (size_t i = 0; i < count && left >= 0; i++)
        left = lengths[i] < 0 ? -1 : left - lengths[i];
    if (left)
        return tdi_fail(TDICT_E_SHAPE, "the lengths are negative or do not add up to %" PRId64,
                        total);
    return split_along(td, dim, lengths, 0, count, out);
}

tdict_status tdict_chunk(const tdict *td, int64_t chunks, int dim, tdict_list **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    int64_t total;
    TDI_TRY(dim_to_split(td, &dim, &total));
    if (chunks <= 0)
        return tdi_fail(TDICT_E_ARG, "cannot cut into %" PRId64 " chunks", chunks);
    return tdict_split(td, total ? (total - 1) / chunks + 1 : 1, dim, out);
}

tdict_status tdict_unbind(const tdict *td, int dim, tdict_list **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    int64_t total;
    TDI_TRY(dim_to_split(td, &dim, &total));
    TDI_AUTO_LIST tdict_list *pieces = NULL;
    TDI_TRY(tdi_list_new((size_t)total, &pieces));
    for (int64_t i = 0; i < total; i++)
        TDI_TRY(tdi_derive_slice(td, dim, i, &pieces->items[i]));
    *out = TDI_TAKE(pieces);
    return TDICT_OK;
}
