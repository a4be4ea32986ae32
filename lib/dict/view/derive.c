#include "dict/view/derive.h"

#include "dict/edit/lock.h"

static tdict_status derive_children(const tdict_list *children, const tdi_map *map,
                                    tdi_derivation how, bool locked, tdict_list **out)
{
    TDI_AUTO_LIST tdict_list *derived = NULL;
    TDI_TRY(tdi_list_new(children->count, &derived));
    for (size_t i = 0; i < children->count; i++) {
        if (!children->items[i])
            continue;
        TDI_TRY(tdi_derive(children->items[i], map, how, &derived->items[i]));
        if (locked)
            tdi_mark_locked(derived->items[i]);
    }
    *out = TDI_TAKE(derived);
    return TDICT_OK;
}

/* Readers on several threads may get here at once; the first to finish wins. */
tdict_status tdi_thaw_children(const tdict *td)
{
    tdict_list *children, *none = NULL;
    TDI_TRY(derive_children(td->frozen, &td->map, TDI_AS_VIEW, true, &children));
    for (size_t i = 0; i < children->count; i++)
        if (children->items[i])
            tdi_link(td, children->items[i]);
    if (!atomic_compare_exchange_strong(&((tdict *)td)->children, &none, children))
        tdict_list_release(children);
    return TDICT_OK;
}

static tdict_status check_leaf_ranks(const tdi_table *table, int batch_rank)
{
    TDI_EACH_ENTRY (entry, table)
        TDI_TRY(tdi_in_name(tdi_rank_check(batch_rank + entry->field->rank), entry->field->name));
    return TDICT_OK;
}

static tdict_status derive_dense(const tdict *td, const tdi_map *map, tdi_derivation how,
                                 tdict **out)
{
    TDI_AUTO_DICT tdict *view = NULL;
    TDI_TRY(tdi_handle_new(TDICT_DENSE, &view));
    TDI_TRY(tdi_map_compose(&view->map, map, &td->map));
    tdi_table *table = td->table;
    if (TDI_UNLIKELY(view->map.rank + table->widest > TDICT_MAX_RANK))
        TDI_TRY(check_leaf_ranks(table, view->map.rank));
    tdi_ref_add(&table->refs, 1);
    view->table = table;
    view->identity = view->map.rank == table->batch.rank &&
                     tdi_map_is_identity(&view->map, tdi_dims_shape(&table->batch));
    view->locked = td->locked && how != TDI_AS_COPY;
    view->immovable = view->locked && td->immovable;
    tdi_lineage *lineage;
    TDI_TRY(tdi_lineage_of_views(td, &lineage));
    view->lineage = tdi_lineage_retain(lineage);
    /* Children that were frozen for another dict would not know that they came through `td`. */
    if (td->frozen && view->locked && (td->immovable || !td->borrows_frozen)) {
        tdi_ref_add(&td->frozen->refs, 1);
        view->frozen = td->frozen;
        view->borrows_frozen = true;
    } else if (td->frozen || td->children) {
        tdict_list *children;
        TDI_TRY(tdi_load_children(td));
        TDI_TRY(derive_children(td->children, map, how == TDI_AS_COPY ? how : TDI_AS_VIEW,
                                view->locked, &children));
        tdi_set_children(view, children);
    }
    *out = TDI_TAKE(view);
    return TDICT_OK;
}

static bool picks_cover(const tdi_map *map, int axis)
{
    for (int k = 0; map->picks && k < map->picks->width; k++)
        if (map->pick_axis[k] == axis)
            return true;
    return false;
}

/* The first dim of the view along which the member changes; -1 if it never does. */
static int dim_across_members(const tdi_map *map, int stack_dim)
{
    int axis = picks_cover(map, stack_dim) ? TDI_PICK_AXIS : stack_dim;
    for (int d = 0; d < map->rank; d++)
        if (map->axis[d] == axis && (map->step[d] || axis == TDI_PICK_AXIS))
            return d;
    return -1;
}

/* Renumber a map that stays within one member to that member's dims. */
static void drop_base_dim(tdi_map *map, int dropped)
{
    for (int d = 0; d < map->rank; d++) {
        if (map->axis[d] == dropped)
            map->axis[d] = TDI_NO_AXIS;
        else if (map->axis[d] > dropped)
            map->axis[d]--;
    }
    for (int k = 0; map->picks && k < map->picks->width; k++)
        if (map->pick_axis[k] > dropped)
            map->pick_axis[k]--;
    map->base_rank--;
    for (int axis = dropped; axis < map->base_rank; axis++)
        map->start[axis] = map->start[axis + 1];
}

/* A stack cannot be empty, so an empty selection is an empty view of a member: the keys remain. */
static void stay_on_first_member(tdi_map *map, int dim, int stack_dim)
{
    int axis = map->axis[dim];
    for (int d = 0; d < map->rank; d++)
        if (map->axis[d] == axis)
            map->axis[d] = TDI_NO_AXIS;
    if (axis != TDI_PICK_AXIS)
        return;
    const tdi_picks *picks = map->picks;
    for (int k = 0; map->first_pick < picks->count && k < picks->width; k++)
        if (map->pick_axis[k] == stack_dim)
            map->start[stack_dim] += picks->coords[map->first_pick * picks->width + k];
    tdi_map_clear(map);
}

/* Unroll the dims along which the member changes into stacks, until one member is left in each.
 * `map` covers the whole stack, and is used up. */
static tdict_status derive_stack(const tdict *td, tdi_map *map, tdi_derivation how, tdict **out)
{
    int dim = dim_across_members(map, td->stack_dim);
    if (dim < 0 || !map->size[dim]) {
        if (dim >= 0)
            stay_on_first_member(map, dim, td->stack_dim);
        tdict *member = tdi_member_to_change(td, (size_t)map->start[td->stack_dim]);
        drop_base_dim(map, td->stack_dim);
        if ((how == TDI_AS_INDEX || how == TDI_AS_SUB) &&
            tdi_map_is_identity(map, tdi_batch(member))) {
            *out = tdict_retain(member);
            return TDICT_OK;
        }
        if (how != TDI_AS_SUB || member->kind == TDICT_LAZY_STACK)
            return tdi_derive(member, map, how, out);
        TDI_TRY(tdi_sub_new(member, map, out));
        (*out)->locked = member->locked;
        return TDICT_OK;
    }
    TDI_AUTO_LIST tdict_list *members = NULL;
    TDI_TRY(tdi_list_new((size_t)map->size[dim], &members));
    for (int64_t i = 0; i < map->size[dim]; i++) {
        TDI_MAP(one);
        tdi_map_fix(&one, map, dim, i);
        TDI_TRY(derive_stack(td, &one, how, &members->items[i]));
    }
    bool keeps_name = tdi_map_source_dim(map, dim) == td->stack_dim;
    return tdi_stack_new(TDI_TAKE(members), dim, keeps_name ? td->dim_name : NULL, out);
}

static TDI_NOINLINE tdict_status derive_indirect(const tdict *td, const tdi_map *map,
                                                 tdi_derivation how, tdict **out)
{
    TDI_MAP(whole);
    if (td->kind == TDICT_LAZY_STACK) {
        TDI_TRY(tdi_map_widen(&whole, map, tdi_batch(td)));
        return derive_stack(td, &whole, how, out);
    }
    if (how != TDI_AS_COPY)
        return tdi_sub_new(td, map, out);
    TDI_AUTO_DICT tdict *parent = NULL;
    TDI_TRY(tdi_derive(td->parent, &tdi_identity_map, how, &parent));
    TDI_TRY(tdi_map_compose(&whole, map, &td->map));
    return tdi_sub_new(parent, &whole, out);
}

tdict_status tdi_derive(const tdict *td, const tdi_map *map, tdi_derivation how, tdict **out)
{
    if (TDI_LIKELY(td->kind == TDICT_DENSE))
        return derive_dense(td, map, how, out);
    return derive_indirect(td, map, how, out);
}

tdict_status tdi_derive_slice(const tdict *td, int dim, int64_t position, tdict **out)
{
    tdi_map map;
    tdi_map_select(&map, tdi_batch(td), dim, position);
    return tdi_derive(td, &map, TDI_AS_INDEX, out);
}

bool tdi_has_picks(const tdict *td)
{
    if (td->kind == TDICT_DENSE)
        return td->map.picks;
    TDI_EACH_CHILD (member, td)
        if (tdi_has_picks(member))
            return true;
    return false;
}

tdict_status tdi_transform_parts(const tdict *td, tdi_transform_fn *transform, const void *context,
                                 tdict **out)
{
    if (td->parent) {
        TDI_AUTO_DICT tdict *parent = NULL;
        TDI_TRY(transform(td->parent, context, &parent));
        return tdi_sub_new(parent, &td->map, out);
    }
    TDI_AUTO_LIST tdict_list *members = NULL;
    TDI_TRY(tdi_list_new(tdi_child_count(td), &members));
    for (size_t i = 0; i < members->count; i++)
        TDI_TRY(
            tdi_in_member(transform(tdi_child_at(td, i), context, &members->items[i]), (int64_t)i));
    return tdi_stack_new(TDI_TAKE(members), td->stack_dim, td->dim_name, out);
}

tdict_status tdi_cursor_resolve(tdi_cursor *at)
{
    while (at->td->kind != TDICT_DENSE && (at->pending || at->td->parent)) {
        if (at->pending) {
            tdict *applied;
            TDI_TRY(tdi_derive(at->td, at->pending, TDI_AS_INDEX, &applied));
            tdict_release(at->temporary);
            at->td = at->temporary = applied;
            at->pending = NULL;
        } else {
            at->pending = &at->td->map;
            at->td = at->td->parent;
        }
    }
    at->map = at->pending ? &at->composed : &at->td->map;
    return at->pending ? tdi_map_compose(&at->composed, at->pending, &at->td->map) : TDICT_OK;
}

tdi_field *tdi_cursor_dim_name(const tdi_cursor *at, int dim)
{
    if (at->pending)
        dim = tdi_map_source_dim(at->pending, dim);
    return dim < 0 ? NULL : tdi_dim_field(at->td, dim);
}
