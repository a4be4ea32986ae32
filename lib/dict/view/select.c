/* Views with some of the keys. */
#include "base/opts.h"
#include "dict/core/attributes.h"
#include "dict/core/lookup.h"
#include "dict/edit/bind.h"

tdict_status tdict_shallow_copy(const tdict *td, tdict **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    return tdi_derive(td, &tdi_identity_map, TDI_AS_COPY, out);
}

/* The same kind of dict, with the same batch size, names and attributes, and no entries. */
static tdict_status without_entries(const tdict *td, const void *unused, tdict **out)
{
    if (td->kind != TDICT_DENSE)
        return tdi_transform_parts(td, without_entries, unused, out);
    TDI_TRY(tdict_new(tdi_batch(td), out));
    tdi_share_attributes((*out)->table, td->table);
    (*out)->table->runs = tdi_runs_of(td);
    for (int d = 0; d < td->map.rank; d++)
        tdi_table_name_dim((*out)->table, d, tdi_dim_field(td, d));
    return TDICT_OK;
}

static tdict_status select_key(tdict *onto, const tdict *td, tdict_key key, bool skip_missing);

static tdict_status select_entry(tdict *onto, const tdict *td, tdict_key key, bool skip_missing)
{
    tdi_name name = tdi_key_first(key);
    const tdi_entry *entry = tdi_table_find(td->table, name);
    if (skip_missing && !tdi_kind_at(td, key))
        return TDICT_OK;
    if (!entry)
        return tdi_no_such_key();
    tdi_leaf leaf;
    tdi_value value;
    TDI_TRY(tdi_value_of_entry(td, entry, &leaf, &value));
    if (!value.dict)
        return key.count == 1 ? tdi_bind_here(NULL, onto, name, &value)
                              : tdi_wrong_kind(entry->field->kind, TDICT_NESTED);
    if (key.count == 1 || !tdi_table_find(onto->table, name)) {
        TDI_AUTO_DICT tdict *child = NULL;
        TDI_TRY(key.count == 1 ? tdict_shallow_copy(value.dict, &child)
                               : without_entries(value.dict, NULL, &child));
        TDI_TRY(tdi_edit_put_child(NULL, onto, name, child));
    }
    if (key.count == 1)
        return TDICT_OK;
    return select_key(tdi_child_at(onto, tdi_table_find(onto->table, name)->child), value.dict,
                      tdi_key_rest(key), skip_missing);
}

/* Bind one key of `td` in `onto`, which has the same stacks and sub-dicts. */
static tdict_status select_key(tdict *onto, const tdict *td, tdict_key key, bool skip_missing)
{
    if (td->parent)
        return select_key(onto->parent, td->parent, key, skip_missing);
    if (td->kind == TDICT_DENSE)
        return tdi_in_name(select_entry(onto, td, key, skip_missing), tdi_key_first(key));
    TDI_EACH_CHILD (member, td)
        TDI_TRY(tdi_in_member(select_key(tdi_child_at(onto, member_at), member, key, skip_missing),
                              (int64_t)member_at));
    return TDICT_OK;
}

static tdict_status check_keys(const tdict_key *keys, size_t count)
{
    if (count && !keys)
        return tdi_fail(TDICT_E_ARG, "the list of keys is NULL");
    for (size_t i = 0; i < count; i++)
        TDI_TRY(tdi_key_check(keys[i]));
    return TDICT_OK;
}

tdict_status tdict_select(const tdict *td, const tdict_key *keys, size_t count, uint32_t flags,
                          tdict **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    TDI_TRY(check_keys(keys, count));
    TDI_TRY(tdi_flags_check(flags, TDICT_SKIP_MISSING));
    TDI_AUTO_DICT tdict *selected = NULL;
    TDI_TRY(without_entries(td, NULL, &selected));
    for (size_t i = 0; i < count; i++)
        TDI_TRY(select_key(selected, td, keys[i], flags));
    *out = TDI_TAKE(selected);
    return TDICT_OK;
}

tdict_status tdict_exclude(const tdict *td, const tdict_key *keys, size_t count, tdict **out)
{
    TDI_RESULT(out);
    TDI_TRY(check_keys(keys, count));
    TDI_AUTO_DICT tdict *rest = NULL;
    TDI_TRY(tdict_shallow_copy(td, &rest));
    size_t removed = 0;
    for (size_t i = 0; i < count; i++)
        TDI_TRY(tdi_unbind_key(NULL, rest, keys[i], &removed));
    *out = TDI_TAKE(rest);
    return TDICT_OK;
}
