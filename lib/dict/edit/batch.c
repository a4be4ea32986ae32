#include "dict/edit/batch.h"

#include "base/utf8.h"
#include "dict/core/attributes.h"
#include "dict/edit/bind.h"
#include "dict/edit/lock.h"
#include "dict/non_tensor/text.h"
#include "dict/view/derive.h"

static bool common_dims_agree(tdict_shape shape, tdict_shape batch)
{
    for (int d = 0; d < TDI_MIN(shape.rank, batch.rank); d++)
        if (shape.dims[d] != batch.dims[d] && batch.dims[d] != TDI_RAGGED)
            return false;
    return true;
}

tdict_status tdi_check_starts_with(tdict_shape shape, tdict_shape batch)
{
    if (shape.rank < batch.rank || !common_dims_agree(shape, batch))
        return tdi_fail(TDICT_E_SHAPE, "shape %s does not start with the batch size %s",
                        TDI_SHOW(shape), TDI_SHOW(batch));
    return TDICT_OK;
}

tdict_status tdi_check_batches_agree(tdict_shape batch, tdict_shape parent_batch)
{
    if (!common_dims_agree(batch, parent_batch))
        return tdi_fail(TDICT_E_SHAPE, "batch size %s conflicts with batch size %s",
                        TDI_SHOW(batch), TDI_SHOW(parent_batch));
    return TDICT_OK;
}

tdict_status tdi_check_has_rows(const tdict *td, const char *verb)
{
    tdict_shape batch = tdi_batch(td);
    if (!batch.rank || batch.dims[0] == TDI_RAGGED)
        return tdi_fail(TDICT_E_SHAPE, "batch size %s has no rows to %s", TDI_SHOW(batch), verb);
    return TDICT_OK;
}

tdict_status tdi_check_no_dependents(const tdict *td)
{
    if (td->users)
        return tdi_fail(TDICT_E_STATE, "a lazy stack or sub-dict depends on this batch size");
    return TDICT_OK;
}

static tdict_status rebatch(const tdict *td, tdict_shape batch, tdict **out);

/* Expand a single shared value over `batch`. It is not copied, so it stays shared. */
static void stretch_over(tdi_leaf *value, tdict_shape batch)
{
    if (tdi_starts_with(tdi_leaf_shape(value), batch) || !tdi_numel(tdi_leaf_shape(value)))
        return;
    value->rank = batch.rank;
    for (int d = 0; d < batch.rank; d++) {
        value->size[d] = batch.dims[d];
        value->stride[d] = value->pick_step[d] = 0;
    }
}

static tdict_status rebatch_dense(const tdict *td, tdict_shape batch, tdict **out)
{
    TDI_AUTO_DICT tdict *copy = NULL;
    TDI_TRY(tdict_new(batch, &copy));
    tdi_share_attributes(copy->table, td->table);
    for (int d = 0; d < TDI_MIN(batch.rank, td->map.rank); d++)
        tdi_table_name_dim(copy->table, d, tdi_dim_field(td, d));
    TDI_EACH_ENTRY (entry, td->table) {
        tdi_leaf leaf;
        tdi_value value;
        TDI_TRY(tdi_value_of_entry(td, entry, &leaf, &value));
        TDI_AUTO_VALUE tdi_text_value text = {0};
        if (value.leaf && tdi_is_one_private_value(&leaf)) { /* it has no dims of its own to keep */
            text = tdi_text_at(tdi_text_of(leaf.storage), 0);
            value = (tdi_value){.text = &text.json};
        } else if (value.leaf && tdi_leaf_is_text(&leaf) &&
                   !tdi_text_of(leaf.storage)->per_element) {
            stretch_over(&leaf, batch);
        }
        TDI_TRY(
            tdi_in_name(tdi_bind_here(NULL, copy, entry->field->name, &value), entry->field->name));
    }
    *out = TDI_TAKE(copy);
    return TDICT_OK;
}

/* The dims that it gains are feature dims now, so they are the same for every part. */
static tdict_status extend_batch(const tdict *td, const void *gained, tdict **out)
{
    tdi_dims batch;
    TDI_TRY(tdi_dims_join(&batch, tdi_batch(td), *(const tdict_shape *)gained));
    return rebatch(td, tdi_dims_shape(&batch), out);
}

/* A shallow copy of one level under another batch size; a longer one, unless `td` is dense. */
static tdict_status rebatch(const tdict *td, tdict_shape batch, tdict **out)
{
    if (td->kind == TDICT_DENSE)
        return rebatch_dense(td, batch, out);
    tdict_shape gained = tdi_shape_after(batch, td->map.rank);
    return tdi_transform_parts(td, extend_batch, &gained, out);
}

static bool same_dim_name(const tdi_field *a, const tdi_field *b)
{
    return a == b || (a && b && tdi_same_name(a->name, b->name));
}

static tdict_status check_name_is_new(const tdi_field *name, tdi_field *const *others, int count)
{
    for (int d = 0; name && d < count; d++)
        if (same_dim_name(others[d], name))
            return tdi_fail(TDICT_E_ARG, "two dims are named %s",
                            TDI_QUOTE(name->name.text, name->name.length));
    return TDICT_OK;
}

/* Name the first `count` dims of a new, unlocked dict and of all that is nested in it. */
static tdict_status name_dims(tdict *td, tdi_field *const *names, int count)
{
    for (int d = count; d < td->map.rank; d++)
        TDI_TRY(check_name_is_new(tdi_dim_field(td, d), names, count));
    tdi_field *inner[TDICT_MAX_RANK];
    int inner_count = 0;
    if (td->kind == TDICT_DENSE)
        TDI_TRY(tdi_own_table(td));
    for (int d = 0; d < count; d++) {
        if (td->kind == TDICT_LAZY_STACK && d == td->stack_dim) {
            tdi_field *old = td->dim_name;
            td->dim_name = tdi_field_retain(names[d]);
            tdi_field_release(old);
            continue;
        }
        inner[inner_count++] = names[d];
        if (td->kind == TDICT_DENSE)
            tdi_table_name_dim(td->table, d, names[d]);
    }
    TDI_EACH_CHILD (child, td)
        TDI_TRY(name_dims(child, inner, inner_count));
    return TDICT_OK;
}

tdict_status tdi_fit_under(const tdict *parent, const tdict *value, tdict **out)
{
    tdict_shape batch = tdi_batch(parent);
    TDI_TRY(tdi_check_batches_agree(tdi_batch(value), batch));
    TDI_AUTO_DICT tdict *fitted = NULL;
    if (value->map.rank < batch.rank)
        TDI_TRY(rebatch(value, batch, &fitted));
    else
        fitted = tdi_retain_const(value);

    tdi_field *names[TDICT_MAX_RANK];
    bool named = false, same = true;
    for (int d = 0; d < batch.rank; d++) {
        names[d] = tdi_dim_field(parent, d);
        named |= names[d] != NULL;
        same &= same_dim_name(names[d], tdi_dim_field(fitted, d));
    }
    if (named && !same && !fitted->parent) {
        TDI_AUTO_DICT tdict *original = TDI_TAKE(fitted);
        TDI_TRY(tdi_derive(original, &tdi_identity_map, TDI_AS_COPY, &fitted));
        TDI_TRY(name_dims(fitted, names, batch.rank));
    }
    *out = TDI_TAKE(fitted);
    return TDICT_OK;
}

const char *tdict_dim_name(const tdict *td, int dim)
{
    if (!td || dim < -td->map.rank || dim >= td->map.rank)
        return NULL;
    const tdi_field *name = tdi_dim_field(td, dim < 0 ? dim + td->map.rank : dim);
    return name ? name->name.text : NULL;
}

static tdict_status make_names(const char *const *texts, int count, tdi_field **names)
{
    for (int d = 0; texts && d < count; d++) {
        if (!texts[d])
            continue;
        tdi_name name = {texts[d], strlen(texts[d])};
        TDI_TRY(tdi_field_new(name, 0, 0, TDICT_NO_DIMS, &names[d]));
        TDI_TRY(check_name_is_new(names[d], names, d));
    }
    return TDICT_OK;
}

#define names_are_the_parents()                                                                    \
    tdi_fail(TDICT_E_STATE, "a sub-dict has its parent's dim names; set them there")

static bool members_keep_their_names(const tdict *stack, tdi_field *const *names)
{
    TDI_EACH_CHILD (member, stack)
        for (int d = 0; d < member->map.rank; d++)
            if (!same_dim_name(tdi_dim_field(member, d), names[d + (d >= stack->stack_dim)]))
                return false;
    return true;
}

static tdict_status rename_dims(tdict *td, tdi_field *const *names)
{
    if (td->parent)
        return names_are_the_parents();
    tdict_status status = tdi_check_swappable(td);
    /* The name of a stack dim is the stack's own, whoever else has locked the members. */
    if (status == TDICT_E_LOCKED && td->kind == TDICT_LAZY_STACK && !td->locks &&
        members_keep_their_names(td, names)) {
        tdi_field *old = td->dim_name;
        td->dim_name = tdi_field_retain(names[td->stack_dim]);
        tdi_field_release(old);
        return TDICT_OK;
    }
    TDI_TRY(status);
    TDI_AUTO_DICT tdict *renamed = NULL;
    TDI_TRY(tdi_derive(td, &tdi_identity_map, TDI_AS_COPY, &renamed));
    TDI_TRY(name_dims(renamed, names, td->map.rank));
    for (int d = 0; d < td->map.rank; d++)
        if (!same_dim_name(tdi_dim_field(renamed, d), names[d]))
            return names_are_the_parents();
    tdi_swap_contents(td, renamed);
    return TDICT_OK;
}

tdict_status tdict_set_dim_names(tdict *td, const char *const *names)
{
    TDI_REQUIRE(td);
    tdi_field *fields[TDICT_MAX_RANK] = {0};
    tdict_status status = make_names(names, td->map.rank, fields);
    if (!status)
        status = rename_dims(td, fields);
    for (int d = 0; d < TDICT_MAX_RANK; d++)
        tdi_field_release(fields[d]);
    return status;
}

static tdict_status check_may_rebatch(const tdict *td, tdict_shape batch)
{
    if (td->kind != TDICT_DENSE)
        return tdi_fail(TDICT_E_STATE, "the batch size of a lazy stack or sub-dict follows from "
                                       "its parts, and cannot be set");
    TDI_TRY(tdi_check_no_dependents(td));
    if (td->locks)
        return tdi_locked();
    tdict_shape inherited = tdi_shape_of(TDI_MIN(td->owner_rank, td->map.rank), td->map.size);
    if (td->nestings && !tdi_starts_with(batch, inherited))
        return tdi_fail(TDICT_E_SHAPE, "batch size %s does not start with the parent's, %s",
                        TDI_SHOW(batch), TDI_SHOW(inherited));
    return TDICT_OK;
}

/* Move the children of `from` to `to`, which has none. */
static void move_children(tdict *from, tdict *to)
{
    tdict_list *children = from->children;
    TDI_EACH_CHILD (child, from)
        tdi_unlink(from, child);
    from->children = NULL;
    tdi_set_children(to, children);
}

tdict_status tdict_set_batch_size(tdict *td, tdict_shape batch_size)
{
    TDI_REQUIRE(td);
    TDI_TRY(tdi_shape_check(batch_size, 1));
    if (tdi_same_shape(batch_size, tdi_batch(td)))
        return TDICT_OK;
    TDI_TRY(check_may_rebatch(td, batch_size));
    TDI_AUTO_DICT tdict *fresh = NULL;
    TDI_TRY(rebatch(td, batch_size, &fresh));
    bool was_locked = td->locked;
    if (was_locked)
        TDI_TRY(tdict_unlock(td));
    TDI_EACH_CHILD (child, td)
        tdi_unlink(td, child);
    tdict_list_release(td->children);
    TDI_SWAP(td->table, fresh->table);
    TDI_SWAP(td->map, fresh->map);
    td->identity = true;
    tdi_set_lineage(td, NULL);
    td->changed = tdi_new_walk();
    move_children(fresh, td);
    if (was_locked)
        tdi_mark_locked(td);
    return TDICT_OK;
}
