#include "dict/write/cost.h"

#include "dict/core/lookup.h"
#include "dict/view/derive.h"
#include "dict/view/index.h"

#include <tdict/binding.h>

static double dict_bytes(const tdict *td, const tdi_map *map, const tdict *src);

/* `src` is a source for a nested dict, or NULL. */
static double entry_bytes(const tdi_cursor *at, const tdi_entry *entry, const tdict *src)
{
    if (entry->field->kind == TDICT_NESTED)
        return tdi_load_children(at->td)
                   ? 0
                   : dict_bytes(tdi_child_at(at->td, entry->child), at->pending, src);
    if (entry->storage->device.type == TDICT_CUDA)
        return (double)INT64_MAX;
    double bytes = (double)entry->field->row_bytes;
    for (int d = 0; d < at->map->rank; d++)
        bytes *= (double)at->map->size[d];
    return bytes;
}

/* The bytes of the entries that `src` also has, or of all if it is NULL. Where `src` is a stack,
 * the keys of its first member count. */
static double dict_bytes(const tdict *td, const tdi_map *map, const tdict *src)
{
    double bytes = 0;
    TDI_CURSOR(at);
    if (tdi_cursor_open(&at, td, map))
        return 0;
    if (tdi_cursor_is_stack(&at)) {
        TDI_EACH_CHILD (member, at.td)
            bytes += dict_bytes(member, NULL, src);
        return bytes;
    }
    while (src && !src->table)
        src = src->parent ? src->parent : tdi_child_at(src, 0);
    const tdi_table *keys = src ? src->table : at.td->table;
    TDI_EACH_ENTRY (key, keys) {
        const tdi_entry *entry =
            tdi_table_match(at.td->table, key->field, (size_t)(key - keys->entries));
        bool nests = src && key->field->kind == TDICT_NESTED;
        if (entry)
            bytes += entry_bytes(&at, entry,
                                 nests ? tdi_children_to_read(src)->items[key->child] : NULL);
    }
    return bytes;
}

static tdict_status add_entry(void *bytes, const tdi_cursor *at, const tdi_entry *entry,
                              const tdi_stack_position *stacks)
{
    (void)stacks;
    *(double *)bytes += entry_bytes(at, entry, NULL);
    return TDICT_OK;
}

static int64_t bytes_through(const tdict *td, const tdi_map *map, tdict_key key, const tdict *src)
{
    double bytes = 0;
    if (!key.count)
        bytes = dict_bytes(td, map, src);
    else if (!tdi_key_check(key))
        (void)tdi_visit(td, map, key, add_entry, &bytes);
    return bytes < (double)INT64_MAX ? (int64_t)bytes : INT64_MAX;
}

/* Reading such an index is itself too much to do with the GIL, or twice. */
static bool is_long(tdict_idx index)
{
    enum { LONGEST = 1 << 16 };
    for (size_t i = 0; index.terms && i < index.count; i++) {
        const tdict_array *array = index.terms[i].data;
        if (index.terms[i].kind == TDICT_TERM_ARRAY && array && array->rank <= TDICT_MAX_RANK &&
            tdi_numel(tdi_array_shape(array)) > LONGEST)
            return true;
    }
    return false;
}

int64_t tdi_write_cost(const tdict *td, tdict_key key, const tdict_idx *index, const tdict *src)
{
    if (!index)
        return bytes_through(td, NULL, key, src);
    if (is_long(*index))
        return INT64_MAX;
    TDI_MAP(map);
    return tdi_index_to_map(tdi_batch(td), *index, &map) ? 0 : bytes_through(td, &map, key, src);
}

int64_t tdict_copy_cost(const tdict *td, tdict_key key)
{
    return td ? tdi_write_cost(td, key, NULL, NULL) : 0;
}
