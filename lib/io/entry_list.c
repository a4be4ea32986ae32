#include "io/entry_list.h"

#include "dict/core/unbatched.h"
#include "dict/view/derive.h"
#include "io/non_tensor.h"

static tdi_item *item_at(const tdi_entry_list *self, size_t position)
{
    return (tdi_item *)self->list.data + position;
}

static tdict_status add_item(tdi_entry_list *self, size_t parent, tdi_item item)
{
    item.up = TDI_ITEMS(&self->list, tdi_item) - parent;
    item.extent = 1;
    tdi_buffer_append(&self->list, &item, sizeof item);
    TDI_TRY(tdi_buffer_status(&self->list));
    tdict_retain(item.td);
    return TDICT_OK;
}

static tdict_status add_data(tdi_entry_list *self, size_t parent, tdict *td, const tdi_entry *entry)
{
    bool is_leaf = entry->field->kind == TDICT_LEAF;
    tdi_item item = {.kind = is_leaf ? TDI_LEAF_ITEM : TDI_TEXT_ITEM, .td = td, .entry = entry};
    tdi_dims shape;
    TDI_TRY(tdi_dims_join(&shape, tdi_batch(td), tdi_features(entry->field)));
    TDI_TRY(tdi_shape_check(tdi_dims_shape(&shape), tdi_item_size(entry->field->dtype)));
    int64_t rows = entry->is_unbatched ? 1 : tdi_numel(tdi_batch(td));
    item.bytes = is_leaf ? rows * entry->field->row_bytes : 0;
    if ((self->bytes += item.bytes) > TDI_MAX_BYTES)
        return tdi_fail(TDICT_E_LIMIT, "the dict is too large to address");
    return add_item(self, parent, item);
}

static tdict_status add_dict(tdi_entry_list *self, size_t parent, tdi_item item, int level)
{
    TDI_TRY(tdi_level_check(level));
    if (item.td->parent) {
        TDI_AUTO_DICT tdict *resolved = NULL;
        TDI_TRY(tdi_derive(item.td->parent, &item.td->map, TDI_AS_VIEW, &resolved));
        item.td = resolved;
        return add_dict(self, parent, item, level);
    }
    tdict *td = item.td;
    size_t own = TDI_ITEMS(&self->list, tdi_item);
    item.kind = td->table ? TDI_DICT_ITEM : TDI_STACK_ITEM;
    TDI_TRY(tdi_load_children(td));
    TDI_TRY(add_item(self, parent, item));
    for (int64_t i = 0; !td->table && i < (int64_t)tdi_child_count(td); i++)
        TDI_TRY(tdi_in_member(add_dict(self, own,
                                       (tdi_item){.td = tdi_child_at(td, (size_t)i), .position = i},
                                       level + 1),
                              i));
    for (size_t i = 0; td->table && i < td->table->used; i++) {
        const tdi_entry *entry = &td->table->entries[i];
        if (entry->field && entry->field->kind == TDICT_NESTED)
            TDI_TRY(tdi_in_name(
                add_dict(self, own,
                         (tdi_item){.td = tdi_child_at(td, entry->child), .entry = entry},
                         level + 1),
                entry->field->name));
        else if (entry->field)
            TDI_TRY(tdi_in_name(add_data(self, own, td, entry), entry->field->name));
    }
    item_at(self, own)->extent = TDI_ITEMS(&self->list, tdi_item) - own;
    return TDICT_OK;
}

tdict_status tdi_list_entries(const tdict *td, tdi_entry_list *out)
{
    TDI_TRY(add_dict(out, 0, (tdi_item){.td = (tdict *)td}, 0));
    out->root = item_at(out, 0);
    out->end = out->root + out->root->extent;
    return TDICT_OK;
}

void tdi_entry_list_free(tdi_entry_list *all)
{
    for (size_t i = 0; i < TDI_ITEMS(&all->list, tdi_item); i++)
        tdict_release(item_at(all, i)->td);
    tdi_buffer_free(&all->list);
    tdi_buffer_free(&all->metadata);
}

tdi_dims tdi_item_shape(const tdi_item *item)
{
    tdi_dims shape;
    /* The leaf exists, so its rank is within the limit. */
    (void)tdi_dims_join(&shape, item->entry->is_unbatched ? TDICT_NO_DIMS : tdi_batch(item->td),
                        tdi_features(item->entry->field));
    return shape;
}

tdi_shape_text tdi_item_shape_text(const tdi_item *item)
{
    tdi_dims shape = tdi_item_shape(item);
    return tdi_shape_to_text(tdi_dims_shape(&shape));
}

tdict_status tdi_item_leaf(const tdi_item *item, tdi_leaf *leaf)
{
    TDI_TRY(tdi_in_item(tdi_leaf_with_data(item->td, item->entry, &item->td->map, leaf), item));
    if (leaf->is_unbatched)
        tdi_leaf_unbatch(leaf);
    return TDICT_OK;
}

tdict_status tdi_refuse_unbatched(const tdi_entry_list *all)
{
    TDI_EACH_LEAF(leaf, all)
    {
        if (leaf->entry->is_unbatched)
            return tdi_cannot_hold(leaf, "an unbatched tensor");
    }
    return TDICT_OK;
}

tdict_status tdi_item_print_text(const tdi_item *item, tdi_buffer *out, bool *per_element)
{
    tdi_name key = tdi_item_key(item);
    return tdi_in_item(
        tdi_error_drop_key(tdi_print_non_tensor(item->td, tdi_key_of(&key), out, per_element)),
        item);
}

void tdi_print_dim_name(const tdi_field *name, tdi_buffer *out)
{
    if (name)
        tdi_json_print_string(name->name, out);
    else
        tdi_buffer_printf(out, "null");
}

void tdi_print_dim_names(const tdict *td, tdi_buffer *out)
{
    tdi_buffer_printf(out, "[");
    for (int d = 0; d < td->map.rank; d++) {
        tdi_buffer_append(out, ",", d > 0);
        tdi_print_dim_name(tdi_dim_field(td, d), out);
    }
    tdi_buffer_printf(out, "]");
}

bool tdi_has_dim_names(const tdict *td)
{
    for (int d = 0; d < td->map.rank; d++)
        if (tdi_dim_field(td, d))
            return true;
    return false;
}

tdict_status tdi_in_item(tdict_status status, const tdi_item *item)
{
    for (; status && item->up; item -= item->up)
        if (item->entry)
            status = tdi_in_name(status, tdi_item_key(item));
        else
            status = tdi_in_member(status, item->position);
    return status;
}
