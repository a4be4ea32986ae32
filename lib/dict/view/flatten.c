/* Views with nested keys joined into flat ones, and back. */
#include "dict/core/lookup.h"
#include "dict/edit/bind.h"

#define collision() tdi_fail(TDICT_E_EXISTS, "two entries would get this key")

static tdict_status without_entries(const tdict *td, tdict **out)
{
    return tdict_select(td, NULL, 0, 0, out);
}

static tdict_status flatten_leaf(tdict *flat, const tdi_cursor *at, const tdi_entry *entry,
                                 tdi_name path)
{
    if (tdi_table_find(flat->table, path))
        return tdi_in_name(collision(), path);
    tdi_leaf leaf;
    TDI_TRY(tdi_leaf_of_entry(at->td, entry, at->map, &leaf));
    TDI_TRY(tdi_leaf_inherit_lineage(at->td, entry, &leaf));
    return tdi_in_name(
        tdi_bind_here(NULL, flat, path, &(tdi_value){.leaf = &leaf, .like = entry->field}), path);
}

/* Stops early, with `*obstacle` set to a batch dim, at a nested dict whose leaves have no single
 * address along that dim. */
static tdict_status flatten_into(tdict *flat, const tdict *td, const tdi_map *map, tdi_buffer *path,
                                 const char *separator, int *obstacle)
{
    TDI_CURSOR(at);
    TDI_TRY(tdi_cursor_open(&at, td, map));
    if (tdi_cursor_is_stack(&at) || at.map->picks) {
        *obstacle = at.td->stack_dim;
        while (at.map->picks && at.map->axis[*obstacle] != TDI_PICK_AXIS)
            ++*obstacle;
        if (*obstacle < flat->map.rank && flat->map.size[*obstacle])
            return TDICT_OK;
        return tdi_in_key(tdi_fail(TDICT_E_NO_VIEW, "the leaves of this nested dict have no single "
                                                    "address; flatten a tdict_contiguous() copy"),
                          path->data, path->size - strlen(separator));
    }
    TDI_TRY(tdi_load_children(at.td));
    size_t prefix = path->size;
    TDI_EACH_ENTRY (entry, at.td->table) {
        bool nested = entry->field->kind == TDICT_NESTED;
        tdi_buffer_truncate(path, prefix);
        tdi_buffer_append(path, entry->field->name.text, entry->field->name.length);
        tdi_buffer_append(path, separator, nested ? strlen(separator) : 0);
        TDI_TRY(tdi_buffer_status(path));
        TDI_TRY(nested ? flatten_into(flat, tdi_child_at(at.td, entry->child), at.pending, path,
                                      separator, obstacle)
                       : flatten_leaf(flat, &at, entry, (tdi_name){path->data, path->size}));
        if (*obstacle >= 0)
            break;
    }
    return TDICT_OK;
}

static tdict_status flatten(const tdict *td, const void *separator, tdict **out)
{
    if (td->kind != TDICT_DENSE)
        return tdi_transform_parts(td, flatten, separator, out);
    TDI_AUTO_DICT tdict *flat = NULL;
    TDI_BUFFER(path);
    int obstacle = -1;
    TDI_TRY(without_entries(td, &flat));
    TDI_TRY(flatten_into(flat, td, NULL, &path, separator, &obstacle));
    if (obstacle < 0) {
        *out = TDI_TAKE(flat);
        return TDICT_OK;
    }
    tdict_list *slices;
    TDI_AUTO_DICT tdict *stack = NULL;
    TDI_TRY(tdict_unbind(td, obstacle, &slices));
    TDI_TRY(tdi_stack_new(slices, obstacle, tdi_dim_field(td, obstacle), &stack));
    return flatten(stack, separator, out);
}

static tdict_status check_separator(const char **separator)
{
    if (!*separator)
        *separator = ".";
    return **separator ? TDICT_OK : tdi_fail(TDICT_E_ARG, "the separator is empty");
}

tdict_status tdict_flatten_keys(const tdict *td, const char *separator, tdict **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    TDI_TRY(check_separator(&separator));
    return flatten(td, separator, out);
}

typedef struct split_key {
    const char *parts[TDICT_MAX_DEPTH];
    size_t lengths[TDICT_MAX_DEPTH];
    tdict_key key;
} split_key;

static tdict_status split_name(tdi_name name, const char *separator, split_key *out)
{
    out->key = (tdict_key){0, out->parts, out->lengths};
    for (const char *at = name.text, *end = at + name.length;;) {
        const char *next = memmem(at, (size_t)(end - at), separator, strlen(separator));
        TDI_TRY(tdi_level_check((int)out->key.count));
        out->parts[out->key.count] = at;
        out->lengths[out->key.count++] = (size_t)((next ? next : end) - at);
        if (!next)
            return TDICT_OK;
        at = next + strlen(separator);
    }
}

/* Whether `key`, or a part of the way to it, is taken by anything but a plain nested dict. */
static bool is_taken(const tdict *td, tdict_key key)
{
    const tdi_entry *entry = tdi_table_find(td->table, tdi_key_first(key));
    if (!entry || key.count == 1 || entry->field->kind != TDICT_NESTED)
        return entry;
    const tdict *child = tdi_child_at(td, entry->child);
    return child->kind != TDICT_DENSE || is_taken(child, tdi_key_rest(key));
}

static tdict_status unflatten_entry(tdict *nested, const tdict *td, const tdi_entry *entry,
                                    const char *separator)
{
    split_key split;
    TDI_TRY(tdi_in_name(split_name(entry->field->name, separator, &split), entry->field->name));
    tdi_name first = tdi_key_first(split.key);
    if (is_taken(nested, split.key) || (split.key.count > 1 && tdi_table_find(td->table, first)))
        return tdi_in_path(collision(), split.key);
    tdi_leaf leaf;
    tdi_value value;
    TDI_TRY(tdi_value_of_entry(td, entry, &leaf, &value));
    return tdi_bind(NULL, nested, split.key, &value);
}

static tdict_status unflatten(const tdict *td, const void *separator, tdict **out)
{
    if (td->kind != TDICT_DENSE)
        return tdi_transform_parts(td, unflatten, separator, out);
    TDI_AUTO_DICT tdict *copy = NULL;
    TDI_AUTO_DICT tdict *nested = NULL;
    TDI_TRY(tdict_shallow_copy(td, &copy));
    TDI_TRY(without_entries(td, &nested));
    TDI_EACH_ENTRY (entry, copy->table)
        TDI_TRY(unflatten_entry(nested, copy, entry, separator));
    *out = TDI_TAKE(nested);
    return TDICT_OK;
}

tdict_status tdict_unflatten_keys(const tdict *td, const char *separator, tdict **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(td);
    TDI_TRY(check_separator(&separator));
    return unflatten(td, separator, out);
}
