#include "dict/edit/bind.h"

#include "dict/backing/backing.h"
#include "dict/core/lookup.h"
#include "dict/core/unbatched.h"
#include "dict/edit/batch.h"
#include "dict/edit/lock.h"
#include "dict/tensor/tensor.h"
#include "dict/write/txn.h"

tdict_status tdi_value_of_entry(const tdict *td, const tdi_entry *entry, tdi_leaf *leaf,
                                tdi_value *value)
{
    *value = (tdi_value){.like = entry->field};
    if (entry->field->kind == TDICT_NESTED)
        return tdi_child(td, entry, &value->dict);
    value->leaf = leaf;
    TDI_TRY(tdi_leaf_of_entry(td, entry, &td->map, leaf));
    return tdi_leaf_inherit_lineage(td, entry, leaf);
}

static tdict_status new_storage_for(const tdi_value *value, tdict_shape shape, tdi_storage **out)
{
    TDI_TRY(tdi_shape_check(shape, tdi_item_size(value->zeros)));
    if (value->text)
        return tdi_text_new(*value->text, tdi_numel(shape), out);
    return tdi_tensor_storage_new(value->place, tdi_numel(shape) * tdi_item_size(value->zeros),
                                  true, out);
}

/* One value for the whole batch also suits a longer batch size, though not as the same entry. */
static bool must_remake_text(const tdi_leaf *leaf, tdict_shape batch)
{
    return tdi_is_one_private_value(leaf) && leaf->rank < batch.rank;
}

static tdict_status bind_leaf(tdi_edit *edit, tdict *td, tdi_name name, const tdi_value *value)
{
    TDI_AUTO_STORAGE tdi_storage *storage = NULL;
    const tdi_leaf *leaf = value->leaf;
    tdi_leaf made;
    if (leaf && must_remake_text(leaf, tdi_batch(td))) {
        TDI_AUTO_VALUE tdi_text_value text = tdi_text_at(tdi_text_of(leaf->storage), 0);
        return bind_leaf(edit, td, name, &(tdi_value){.text = &text.json});
    }
    if (!leaf) {
        tdi_dims shape;
        TDI_TRY(tdi_dims_join(&shape, tdi_batch(td), value->features));
        TDI_TRY(new_storage_for(value, tdi_dims_shape(&shape), &storage));
        tdi_leaf_row_major(storage, value->zeros, tdi_dims_shape(&shape), &made);
        leaf = &made;
    }
    TDI_ENTRY(entry);
    TDI_TRY(tdi_leaf_to_entry(leaf, name, value->like, tdi_batch(td), &entry));
    return tdi_edit_put(edit, td, &entry);
}

tdict_status tdi_bind_here(tdi_edit *edit, tdict *td, tdi_name name, const tdi_value *value)
{
    if (td->locked)
        return tdi_locked();
    if (value->zeros && !tdi_seen_before(td, value->walk) && tdi_table_find(td->table, name))
        return tdi_fail(TDICT_E_EXISTS, "the key exists already; tdict_set() replaces");
    if (!value->dict)
        return bind_leaf(edit, td, name, value);
    TDI_AUTO_DICT tdict *child = NULL;
    TDI_TRY(tdi_fit_under(td, value->dict, &child));
    TDI_TRY(tdi_check_nesting(td, child));
    return tdi_edit_put_child(edit, td, name, child);
}

static tdict_status bind_in_dense(tdi_edit *edit, tdict *td, tdict_key key, const tdi_value *value)
{
    tdi_name name = tdi_key_first(key);
    if (key.count == 1)
        return tdi_bind_here(edit, td, name, value);
    if (!tdi_table_find(td->table, name)) {
        TDI_AUTO_DICT tdict *empty = NULL;
        TDI_TRY(tdict_new(tdi_batch(td), &empty));
        TDI_TRY(tdi_bind_here(edit, td, name, &(tdi_value){.dict = empty}));
    }
    tdict *child;
    TDI_TRY(tdi_child(td, tdi_table_find(td->table, name), &child));
    return tdi_bind(edit, child, tdi_key_rest(key), value);
}

static tdict_status bind_in_member(tdi_edit *edit, tdict *stack, int64_t position, tdict_key key,
                                   tdi_value value)
{
    TDI_AUTO_DICT tdict *slice = NULL;
    tdi_leaf leaf;
    if (value.dict) {
        TDI_TRY(tdi_derive_slice(value.dict, stack->stack_dim, position, &slice));
        value.dict = slice;
    } else if (value.leaf) {
        leaf = *value.leaf;
        tdi_leaf_select(&leaf, stack->stack_dim, position);
        value.leaf = &leaf;
    }
    return tdi_bind(edit, tdi_member_to_change(stack, (size_t)position), key, &value);
}

static tdict_status bind_in_stack(tdi_edit *edit, tdict *stack, tdict_key key, tdi_value value)
{
    TDI_AUTO_DICT tdict *fitted = NULL;
    TDI_AUTO_VALUE tdi_text_value text = {0};
    if (value.dict) {
        TDI_TRY(tdi_fit_under(stack, value.dict, &fitted));
        value.dict = fitted;
    } else if (value.leaf && must_remake_text(value.leaf, tdi_batch(stack))) {
        text = tdi_text_at(tdi_text_of(value.leaf->storage), 0);
        value = (tdi_value){.text = &text.json};
    } else if (value.leaf) {
        TDI_TRY(tdi_check_starts_with(tdi_leaf_shape(value.leaf), tdi_batch(stack)));
    }
    for (int64_t i = 0; i < stack->map.size[stack->stack_dim]; i++)
        TDI_TRY(tdi_in_member(bind_in_member(edit, stack, i, key, value), i));
    return TDICT_OK;
}

/* Values for a sub-dict are copied, which cannot be undone, so that waits until all else is
 * done. */
typedef struct deferred_write {
    tdict *sub, *values;
} deferred_write;

static bool any_member_has(const tdict *td, tdi_name name)
{
    if (td->table)
        return tdi_table_find(td->table, name);
    TDI_EACH_CHILD (member, td)
        if (any_member_has(member, name))
            return true;
    return td->parent && any_member_has(td->parent, name);
}

static tdict_status bind_in_sub(tdi_edit *edit, tdict *sub, tdict_key key, const tdi_value *value)
{
    tdi_name name = tdi_key_first(key);
    TDI_CURSOR(selected);
    TDI_TRY(tdi_cursor_open(&selected, sub, NULL));
    bool existing = any_member_has(selected.td, name);
    if (existing && key.count > 1) {
        TDI_AUTO_DICT tdict *child = NULL;
        TDI_TRY(tdict_get_dict(sub, tdi_key_of(&name), &child));
        return tdi_in_name(tdi_bind(edit, child, tdi_key_rest(key), value), name);
    }
    if (existing)
        return tdi_in_name(tdi_fail(TDICT_E_EXISTS, "a sub-dict cannot rebind its parent's entry; "
                                                    "write in place, as tdict_set_() does"),
                           name);
    if (value->leaf && value->leaf->is_unbatched && !value->leaf->field)
        return tdi_in_path(
            tdi_fail(TDICT_E_UNSUPPORTED,
                     "an unbatched tensor is for all rows, so set it on the sub-dict's parent"),
            key);
    TDI_AUTO_DICT tdict *values = NULL;
    TDI_TRY(tdict_new(tdi_batch(sub), &values));
    TDI_TRY(tdi_bind(NULL, values, key, value));
    deferred_write *write = tdi_buffer_extend(&edit->deferred, sizeof *write);
    if (!write)
        return tdi_no_memory();
    *write = (deferred_write){tdict_retain(sub), TDI_TAKE(values)};
    return TDICT_OK;
}

tdict_status tdi_bind(tdi_edit *edit, tdict *td, tdict_key key, const tdi_value *value)
{
    if (td->locked)
        return tdi_in_path(tdi_locked(), key);
    if (td->kind == TDICT_DENSE)
        return tdi_in_name(bind_in_dense(edit, td, key, value), tdi_key_first(key));
    return td->parent ? bind_in_sub(edit, td, key, value) : bind_in_stack(edit, td, key, *value);
}

tdict_status tdi_queue_deferred(tdi_edit *edit, tdi_txn *txn)
{
    const deferred_write *writes = (const deferred_write *)edit->deferred.data;
    size_t count = TDI_ITEMS(&edit->deferred, deferred_write);
    txn->same_values = true; /* the first sub-dict of a parent chooses the dtype for all */
    for (size_t i = 0; i < count; i++)
        TDI_TRY(tdi_add_missing(edit, writes[i].sub, writes[i].values));
    for (size_t i = 0; i < count; i++)
        TDI_TRY(tdi_txn_copy(txn, writes[i].sub, NULL, writes[i].values, NULL));
    return TDICT_OK;
}

void tdi_free_deferred(tdi_edit *edit)
{
    const deferred_write *writes = (const deferred_write *)edit->deferred.data;
    for (size_t i = 0; i < TDI_ITEMS(&edit->deferred, deferred_write); i++) {
        tdict_release(writes[i].sub);
        tdict_release(writes[i].values);
    }
    tdi_buffer_free(&edit->deferred);
}

static tdict_status run_deferred(tdi_edit *edit)
{
    TDI_TXN(txn);
    TDI_TRY(tdi_queue_deferred(edit, &txn));
    return tdi_txn_commit(&txn);
}

tdict_status tdi_bind_end(tdi_edit *edit, tdict_status status)
{
    if (!status && edit->deferred.size)
        status = run_deferred(edit);
    tdi_free_deferred(edit);
    return tdi_edit_end(edit, status);
}

tdict_status tdi_bind_one(tdict *td, tdict_key key, const tdi_value *value)
{
    TDI_TRY(tdi_key_check(key));
    tdi_edit edit = {0};
    return tdi_bind_end(&edit, tdi_bind(&edit, td, key, value));
}

tdict_status tdict_add(tdict *td, tdict_key key, tdict_dtype dtype, tdict_shape features)
{
    TDI_REQUIRE(td);
    TDI_TRY(tdi_dtype_check(dtype));
    TDI_TRY(tdi_shape_check(features, 1));
    return tdi_bind_one(td, key,
                        &(tdi_value){.zeros = dtype,
                                     .features = features,
                                     .place = tdi_place_beside(td, &(tdict_place){0}),
                                     .walk = tdi_new_walk()});
}

tdict_status tdict_set(tdict *td, tdict_key key, const tdict_tensor *value)
{
    TDI_REQUIRE(td);
    TDI_REQUIRE(value);
    tdi_leaf leaf;
    tdi_leaf_of_tensor(value, &leaf);
    return tdi_bind_one(td, key, &(tdi_value){.leaf = &leaf});
}

tdict_status tdict_set_unbatched(tdict *td, tdict_key key, const tdict_tensor *value)
{
    TDI_REQUIRE(td);
    TDI_REQUIRE(value);
    tdi_leaf leaf;
    tdi_leaf_of_tensor(value, &leaf);
    tdi_mark_unbatched(&leaf);
    return tdi_bind_one(td, key, &(tdi_value){.leaf = &leaf});
}

tdict_status tdict_set_dict(tdict *td, tdict_key key, tdict *value)
{
    TDI_REQUIRE(td);
    TDI_REQUIRE(value);
    return tdi_bind_one(td, key, &(tdi_value){.dict = value});
}
