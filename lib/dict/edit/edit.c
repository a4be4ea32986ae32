#include "dict/edit/edit.h"

#include "dict/core/attributes.h"
#include "dict/core/leaf.h"
#include "dict/edit/lock.h"

#include <tdict/view.h>

/* An entry outside its table, with the nested dict that it stands for. */
typedef struct step {
    tdict *td;
    size_t position;
    tdi_entry entry;
    tdict *child;
} step;

tdict_status tdi_entry_rebase(const tdict *td, const tdi_entry *entry, tdi_entry *out)
{
    if (entry->field->kind == TDICT_NESTED) {
        *out = (tdi_entry){.field = tdi_field_retain(entry->field), .child = entry->child};
        return TDICT_OK;
    }
    tdi_leaf leaf;
    TDI_TRY(tdi_leaf_of_entry(td, entry, &td->map, &leaf));
    leaf.lineage[0] = td->lineage;
    leaf.lineage[1] = entry->lineage;
    return tdi_leaf_to_entry(&leaf, entry->field->name, entry->field, tdi_batch(td), out);
}

tdict_status tdi_own_table(tdict *td)
{
    tdi_table *old = td->table;
    if (td->identity && !td->lineage && tdi_ref_is_sole(&old->refs))
        return TDICT_OK;
    TDI_AUTO_TABLE tdi_table *table = NULL;
    TDI_TRY(tdi_table_new_like(old, tdi_batch(td), &table));
    table->runs = tdi_runs_of(td);
    TDI_EACH_ENTRY (entry, old) {
        tdi_entry copy;
        TDI_TRY(tdi_entry_rebase(td, entry, &copy));
        tdi_table_fill(table, (size_t)(entry - old->entries), copy);
    }
    for (int d = 0; d < td->map.rank; d++)
        tdi_table_name_dim(table, d, tdi_dim_field(td, d));
    tdi_share_attributes(table, old);
    table->home = old->home ? tdi_storage_retain(old->home) : NULL;
    TDI_SWAP(td->table, table);
    tdi_map_identity(&td->map, tdi_dims_shape(&td->table->batch));
    td->identity = true;
    tdi_set_lineage(td, NULL); /* its entries have that now, and new ones must not */
    return TDICT_OK;
}

tdict_status tdi_own_tables(tdict *copy)
{
    if (copy->kind == TDICT_DENSE)
        TDI_TRY(tdi_own_table(copy));
    TDI_EACH_CHILD (child, copy)
        TDI_TRY(tdi_own_tables(child));
    return TDICT_OK;
}

/* Swap a step's entry with the one in its table. Doing it twice changes nothing. */
static void exchange(step *one)
{
    tdict *td = one->td, *incoming = one->child;
    tdict_list *children = td->children;
    size_t incoming_at = one->entry.child;
    one->entry = tdi_table_exchange(td->table, one->position, one->entry);
    one->child = NULL;
    if (one->entry.field && one->entry.field->kind == TDICT_NESTED) {
        one->child = TDI_TAKE(children->items[one->entry.child]);
        children->first_gap = TDI_MIN(children->first_gap, one->entry.child);
        tdi_unlink(td, one->child);
    }
    if (incoming) {
        children->items[incoming_at] = incoming;
        tdi_link(td, incoming);
    }
}

static void discard(step *one)
{
    tdi_entry_clear(&one->entry);
    tdict_release(one->child);
}

static tdict_status find_child_gap(tdict *td, size_t *gap)
{
    tdict_list *children = td->children;
    tdict_status status = tdi_list_reserve(&children);
    td->children = children;
    TDI_TRY(status);
    while (children->first_gap < children->count && children->items[children->first_gap])
        children->first_gap++;
    if (children->first_gap == children->count)
        children->items[children->count++] = NULL;
    *gap = children->first_gap;
    return TDICT_OK;
}

/* Put `entry`, which is empty to remove one, under the key of `field`. */
static tdict_status take_step(tdi_edit *edit, tdict *td, const tdi_field *field, tdi_entry *entry,
                              tdict *child)
{
    if (td->locked)
        return tdi_locked();
    TDI_TRY(tdi_own_table(td));
    if (child)
        TDI_TRY(find_child_gap(td, &entry->child));
    step one = {.td = td};
    const tdi_entry *old = tdi_table_find_field(td->table, field);
    if (old)
        one.position = (size_t)(old - td->table->entries);
    else
        TDI_TRY(tdi_table_extend(td->table, field, &one.position));
    step *logged = edit ? tdi_buffer_extend(&edit->log, sizeof one) : NULL;
    if (edit && !logged)
        return tdi_no_memory();

    one.entry = *entry;
    one.child = tdict_retain(child);
    *entry = (tdi_entry){0};
    exchange(&one);
    if (logged) {
        *logged = one;
        td->changed = tdi_new_walk();
        tdict_retain(td);
    } else {
        discard(&one);
    }
    return TDICT_OK;
}

tdict_status tdi_edit_put(tdi_edit *edit, tdict *td, tdi_entry *entry)
{
    return take_step(edit, td, entry->field, entry, NULL);
}

tdict_status tdi_edit_put_child(tdi_edit *edit, tdict *td, tdi_name name, tdict *child)
{
    TDI_ENTRY(entry);
    TDI_TRY(tdi_field_new(name, TDICT_NESTED, 0, TDICT_NO_DIMS, &entry.field));
    return take_step(edit, td, entry.field, &entry, child);
}

tdict_status tdi_edit_remove(tdi_edit *edit, tdict *td, const tdi_entry *entry)
{
    return take_step(edit, td, entry->field, &(tdi_entry){0}, NULL);
}

tdict_status tdict_replace_member(tdict *stack, size_t position, tdict *member)
{
    TDI_REQUIRE(stack);
    TDI_REQUIRE(member);
    if (stack->kind != TDICT_LAZY_STACK || position >= tdi_child_count(stack))
        return tdi_fail(TDICT_E_INDEX, "the dict has no member %zu", position);
    tdict *old = tdi_child_at(stack, position);
    if (old == member)
        return TDICT_OK;
    if (tdict_is_locked(stack))
        return tdi_locked();
    if (!tdi_same_shape(tdi_batch(member), tdi_batch(old)))
        return tdi_fail(TDICT_E_SHAPE, "batch size %s cannot replace a member of batch size %s",
                        TDI_SHOW(tdi_batch(member)), TDI_SHOW(tdi_batch(old)));
    TDI_TRY(tdi_check_nesting(stack, member));
    stack->children->items[position] = tdict_retain(member);
    stack->changed = tdi_new_walk();
    tdi_link(stack, member);
    tdi_unlink(stack, old);
    tdict_release(old);
    return TDICT_OK;
}

tdict_status tdi_edit_end(tdi_edit *edit, tdict_status status)
{
    step *steps = (step *)edit->log.data;
    size_t count = TDI_ITEMS(&edit->log, step);
    /* Last first, so that a view of a table that a later step stored is gone before it changes. */
    for (size_t i = count; i--;) {
        if (status)
            exchange(&steps[i]);
        discard(&steps[i]);
    }
    for (size_t i = 0; i < count; i++) {
        tdi_table *table = steps[i].td->table;
        if (tdi_ref_is_sole(&table->refs)) {
            tdi_table_compact(table);
            bool names_device =
                table->home && table->home->backing == TDICT_DEVICE && !table->in_latest;
            if (!status && !names_device)
                tdi_storage_drop(TDI_TAKE(table->home), 1);
        }
        tdict_release(steps[i].td);
    }
    tdi_buffer_free(&edit->log);
    return status;
}
