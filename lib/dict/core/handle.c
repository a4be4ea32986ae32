#include "dict/core/handle.h"

#include <tdict/view.h>

tdict_status tdi_handle_new(tdict_kind kind, tdict **out)
{
    tdict *td = malloc(sizeof *td);
    if (!td)
        return tdi_no_memory();
    /* In two halves, since GCC clears any more with `rep stos`, which is a third of a view's
     * cost. */
    memset(td, 0, offsetof(tdict, nestings));
    __asm__("" : "+r"(td));
    memset(&td->nestings, 0, offsetof(tdict, map) - offsetof(tdict, nestings));
    td->kind = kind;
    atomic_init(&td->refs, 1);
    td->map.picks = NULL;
    *out = td;
    return TDICT_OK;
}

tdict_status tdi_dense_new(tdi_table *table, tdict **out)
{
    TDI_AUTO_TABLE tdi_table *owned = table;
    TDI_TRY(tdi_handle_new(TDICT_DENSE, out));
    (*out)->table = TDI_TAKE(owned);
    (*out)->identity = true;
    tdi_map_identity(&(*out)->map, tdi_dims_shape(&table->batch));
    return TDICT_OK;
}

tdict_status tdict_new(tdict_shape batch_size, tdict **out)
{
    TDI_RESULT(out);
    tdi_table *table;
    TDI_TRY(tdi_table_new(batch_size, 0, &table));
    return tdi_dense_new(table, out);
}

tdict_status tdi_sub_new(const tdict *parent, const tdi_map *map, tdict **out)
{
    TDI_AUTO_DICT tdict *sub = NULL;
    TDI_TRY(tdi_handle_new(TDICT_SUB_DICT, &sub));
    if (parent->kind == TDICT_SUB_DICT) {
        TDI_TRY(tdi_map_compose(&sub->map, map, &parent->map));
        parent = parent->parent;
    } else {
        TDI_TRY(tdi_map_widen(&sub->map, map, tdi_batch(parent)));
    }
    sub->parent = tdi_retain_const(parent);
    sub->parent->users++;
    *out = TDI_TAKE(sub);
    return TDICT_OK;
}

tdict *tdict_retain(tdict *td)
{
    if (td)
        tdi_ref_add(&td->refs, 1);
    return td;
}

/* Readers on several threads may get here at once; the first to finish wins. */
tdict_status tdi_make_views_lineage(const tdict *td)
{
    tdi_ancestor *ancestor, *no_ancestor = NULL;
    tdi_lineage *lineage, *no_lineage = NULL;
    if (!td->ancestor) {
        TDI_TRY(tdi_ancestor_new(&ancestor));
        if (!atomic_compare_exchange_strong(&((tdict *)td)->ancestor, &no_ancestor, ancestor))
            tdi_ancestor_release(ancestor);
    }
    TDI_TRY(tdi_lineage_prepend(td->ancestor, td->lineage, &lineage));
    if (!atomic_compare_exchange_strong(&((tdict *)td)->views_lineage, &no_lineage, lineage))
        tdi_lineage_release(lineage);
    return TDICT_OK;
}

static void forget_views_lineage(tdict *td)
{
    tdi_lineage_release(td->views_lineage);
    atomic_store_explicit(&td->views_lineage, NULL, memory_order_relaxed);
}

void tdi_set_lineage(tdict *td, tdi_lineage *lineage)
{
    forget_views_lineage(td);
    tdi_lineage_release(td->lineage);
    td->lineage = lineage;
}

void tdi_set_ancestor(tdict *td, tdi_ancestor *ancestor)
{
    tdi_ancestor *old = td->ancestor;
    forget_views_lineage(td);
    if (old)
        atomic_store_explicit(&old->is_closed, true, memory_order_release);
    tdi_ancestor_release(old);
    atomic_store_explicit(&td->ancestor, ancestor, memory_order_relaxed);
}

static TDI_NOINLINE void release_relatives(tdict *td)
{
    if (td->ancestor && td->ancestor->next)
        td->ancestor->next->is_closed = true;
    tdi_set_ancestor(td, NULL);
    tdi_lineage_release(td->lineage);
    TDI_EACH_CHILD (child, td)
        tdi_unlink(td, child);
    tdict_list_release(td->children);
    tdict_list_release(td->frozen);
    tdi_field_release(td->dim_name);
    if (td->parent)
        td->parent->users--;
    tdict_release(td->parent);
}

void tdict_release(tdict *td)
{
    if (!td || !tdi_ref_drop(&td->refs, 1))
        return;
    if (td->children || td->frozen || td->parent || td->lineage || td->ancestor)
        release_relatives(td);
    tdi_table_release(td->table);
    tdi_map_clear(&td->map);
    free(td);
}

tdict_shape tdict_batch_size(const tdict *td)
{
    return td ? tdi_batch(td) : TDICT_NO_DIMS;
}

tdict_kind tdict_kind_of(const tdict *td)
{
    return td ? td->kind : 0;
}

tdict_status tdi_list_new(size_t count, tdict_list **out)
{
    tdict_list *list = NULL;
    if (count < (size_t)TDI_MAX_BYTES / sizeof(tdict *))
        list = malloc(sizeof *list + count * sizeof(tdict *));
    if (!list)
        return tdi_no_memory();
    *list = (tdict_list){.refs = 1, .count = count, .capacity = count};
    memset(list->items, 0, count * sizeof(tdict *));
    *out = list;
    return TDICT_OK;
}

tdict_status tdi_list_reserve(tdict_list **list)
{
    if (!*list)
        TDI_TRY(tdi_list_new(0, list));
    if ((*list)->count < (*list)->capacity)
        return TDICT_OK;
    size_t capacity = 2 * (*list)->capacity + 2;
    tdict_list *grown = realloc(*list, sizeof *grown + capacity * sizeof(tdict *));
    if (!grown)
        return tdi_no_memory();
    grown->capacity = capacity;
    *list = grown;
    return TDICT_OK;
}

size_t tdict_list_size(const tdict_list *list)
{
    return list ? list->count : 0;
}

tdict *const *tdict_list_items(const tdict_list *list)
{
    return list ? list->items : NULL;
}

void tdict_list_release(tdict_list *list)
{
    if (!list || !tdi_ref_drop(&list->refs, 1))
        return;
    for (size_t i = 0; i < list->count; i++)
        tdict_release(list->items[i]);
    free(list);
}

static unsigned owner_count(const tdict *td)
{
    return td->nestings + td->users;
}

void tdi_link(const tdict *owner, tdict *child)
{
    if (owner->kind == TDICT_LAZY_STACK)
        child->users++;
    else if (child->nestings++ == 0 || child->owner_rank < owner->map.rank)
        atomic_store_explicit(&child->owner_rank, owner->map.rank, memory_order_relaxed);
    if (owner->locked)
        child->locks++;
}

void tdi_unlink(const tdict *owner, tdict *child)
{
    if (owner->kind == TDICT_LAZY_STACK)
        child->users--;
    else
        child->nestings--;
    if (owner->locked)
        child->locks--;
}

void tdi_set_children(tdict *td, tdict_list *children)
{
    atomic_store_explicit(&td->children, children, memory_order_release);
    TDI_EACH_CHILD (child, td)
        tdi_link(td, child);
}

uint64_t tdi_new_walk(void)
{
    static _Atomic uint64_t walks;
    return ++walks;
}

bool tdi_seen_before(tdict *td, uint64_t walk)
{
    bool seen = td->last_walk == walk;
    td->last_walk = walk;
    return seen;
}

uint64_t tdi_last_change(const tdict *td)
{
    uint64_t latest = td->parent ? tdi_last_change(td->parent) : td->changed;
    TDI_EACH_CHILD (child, td) {
        uint64_t of_child = tdi_last_change(child);
        latest = TDI_MAX(latest, of_child);
    }
    return latest;
}

int tdi_level(const tdict *td)
{
    return owner_count(td) ? td->level : 0;
}

tdict_status tdi_level_check(int level)
{
    if (level >= TDICT_MAX_DEPTH)
        return tdi_fail(TDICT_E_LIMIT, "nesting is over the limit of %d levels", TDICT_MAX_DEPTH);
    return TDICT_OK;
}

/* No handle knows its owners, so levels are passed down whenever a handle is reached from one. */
static int pass_level(tdict *child, int level, bool has_other_owners)
{
    int known = child->level;
    if (has_other_owners)
        level = TDI_MAX(level, known);
    if (level != known)
        child->level = level;
    return level;
}

tdict_status tdi_child(const tdict *td, const tdi_entry *entry, tdict **out)
{
    if (entry->field->kind != TDICT_NESTED)
        return tdi_wrong_kind(entry->field->kind, TDICT_NESTED);
    TDI_TRY(tdi_load_children(td));
    *out = tdi_member_to_change(td, entry->child);
    return TDICT_OK;
}

tdict *tdi_member_to_change(const tdict *stack, size_t position)
{
    tdict *member = tdi_child_at(stack, position);
    pass_level(member, tdi_level(stack) + 1, owner_count(member) > 1);
    return member;
}

static tdict_status check_below(const tdict *owner, tdict *td, int level, unsigned own_owners)
{
    if (td == owner)
        return tdi_fail(TDICT_E_ARG, "a dict cannot contain itself");
    TDI_TRY(tdi_level_check(level));
    pass_level(td, level, owner_count(td) > own_owners);
    if (td->parent)
        return check_below(owner, td->parent, level, 1);
    TDI_TRY(tdi_load_children(td));
    TDI_EACH_CHILD (child, td)
        TDI_TRY(check_below(owner, child, level + 1, 1));
    return TDICT_OK;
}

tdict_status tdi_check_nesting(const tdict *owner, tdict *value)
{
    return check_below(owner, value, (owner ? tdi_level(owner) : 0) + 1, 0);
}

bool tdi_has_kind(const tdict *td, tdict_kind kind)
{
    if (td->kind == kind)
        return true;
    const tdict_list *children = tdi_children_to_read(td);
    for (size_t i = 0; children && i < children->count; i++)
        if (children->items[i] && tdi_has_kind(children->items[i], kind))
            return true;
    return td->parent && tdi_has_kind(td->parent, kind);
}

bool tdi_is_bare(const tdict *td)
{
    if (!td->table)
        return false;
    TDI_EACH_ENTRY (entry, td->table)
        if (entry->field->kind != TDICT_NON_TENSOR)
            return false;
    return true;
}

tdi_field *tdi_dim_field(const tdict *td, int dim)
{
    if (td->kind == TDICT_LAZY_STACK)
        return dim == td->stack_dim
                   ? td->dim_name
                   : tdi_dim_field(tdi_child_at(td, 0), dim - (dim > td->stack_dim));
    int axis = tdi_map_source_dim(&td->map, dim);
    if (axis < 0)
        return NULL;
    return td->parent ? tdi_dim_field(td->parent, axis) : td->table->names[axis];
}

tdict *tdict_parent(const tdict *td)
{
    return td ? td->parent : NULL;
}
