#include "dict/backing/ties.h"

#include "dict/core/leaf.h"

/* Leaves are numbered in the order of a walk, which is the same in the moved dict. */
typedef struct key {
    const tdict *td;
    size_t position, number;
    const char *data;
} key;

typedef struct tie {
    size_t first, other;
} tie;

static const tdi_entry *entry_of(const key *at)
{
    return &at->td->table->entries[at->position];
}

static tdict_status leaf_of(const key *at, tdi_leaf *leaf)
{
    return tdi_leaf_of_entry(at->td, entry_of(at), &at->td->map, leaf);
}

static tdict_status list_keys(const tdict *td, tdi_buffer *keys)
{
    TDI_EACH_CHILD (child, td)
        TDI_TRY(list_keys(child, keys));
    if (td->table)
        TDI_EACH_ENTRY (entry, td->table) {
            if (entry->field->kind != TDICT_LEAF)
                continue;
            const char *base = entry->storage->base;
            key one = {td, (size_t)(entry - td->table->entries), TDI_ITEMS(keys, key),
                       base ? base + entry->offset : NULL};
            tdi_buffer_append(keys, &one, sizeof one);
        }
    return tdi_buffer_status(keys);
}

static int by_address(const void *a, const void *b)
{
    const key *left = a, *right = b;
    return left->data == right->data ? TDI_COMPARE(left->number, right->number)
                                     : TDI_COMPARE((uintptr_t)left->data, (uintptr_t)right->data);
}

/* For two leaves at one address. Expanded leaves are never tied, since a move gives each of their
 * elements memory of its own. */
static bool are_tied(const tdi_leaf *a, const tdi_leaf *b)
{
    if (a->dtype != b->dtype || !tdi_same_shape(tdi_leaf_shape(a), tdi_leaf_shape(b)))
        return false;
    for (int d = 0; d < a->rank; d++)
        if (tdi_leaf_is_expanded(a, d) || (a->size[d] > 1 && a->stride[d] != b->stride[d]))
            return false;
    return tdi_leaf_bytes(a) && tdi_same_device(a->device, b->device);
}

tdict_status tdi_ties_take_out(tdict *copy, bool (*stays)(const tdi_storage *, const void *),
                               const void *context, tdi_buffer *ties)
{
    TDI_BUFFER(list);
    TDI_TRY(list_keys(copy, &list));
    key *keys = (key *)list.data;
    size_t count = TDI_ITEMS(&list, key), rising = 1;
    while (rising < count && (uintptr_t)keys[rising - 1].data < (uintptr_t)keys[rising].data)
        rising++;
    if (rising >= count) /* as in one arena */
        return TDICT_OK;
    qsort(keys, count, sizeof *keys, by_address);
    for (size_t i = 0; i + 1 < count; i++) {
        tdi_leaf first, other;
        if (!keys[i].data || keys[i + 1].data != keys[i].data || !entry_of(&keys[i])->field ||
            stays(entry_of(&keys[i])->storage, context))
            continue;
        TDI_TRY(leaf_of(&keys[i], &first));
        for (size_t j = i + 1; j < count && keys[j].data == keys[i].data; j++) {
            if (!entry_of(&keys[j])->field || leaf_of(&keys[j], &other) ||
                !are_tied(&first, &other))
                continue;
            tdi_buffer_append(ties, &(tie){keys[i].number, keys[j].number}, sizeof(tie));
            tdi_entry taken =
                tdi_table_exchange(keys[j].td->table, keys[j].position, (tdi_entry){0});
            tdi_entry_clear(&taken);
        }
    }
    return tdi_buffer_status(ties);
}

tdict_status tdi_ties_restore(tdict *moved, const tdi_buffer *ties)
{
    TDI_BUFFER(list);
    if (ties->size)
        TDI_TRY(list_keys(moved, &list));
    const key *keys = (const key *)list.data;
    if (!keys)
        return TDICT_OK;
    for (const tie *at = (const tie *)ties->data; (const char *)at < ties->data + ties->size;
         at++) {
        const tdi_entry *first = entry_of(&keys[at->first]);
        const key *other = &keys[at->other];
        tdi_entry entry = {.field = tdi_field_retain(entry_of(other)->field),
                           .storage = tdi_storage_retain(first->storage),
                           .offset = first->offset};
        entry = tdi_table_exchange(other->td->table, other->position, entry);
        tdi_entry_clear(&entry);
    }
    return TDICT_OK;
}
