/* Asking where a dict's leaves are, and reaching them from other processes. */
#include "dict/backing/backing.h"

#include "dict/arena/format.h"
#include "dict/non_tensor/text.h"
#include "storage/forward.h"
#include "storage/origin.h"

typedef struct storage_walk {
    tdi_storage_fn *visit;
    void *context;
    const tdi_storage *last;
} storage_walk;

static tdict_status visit_unless_repeated(storage_walk *walk, tdi_storage *storage)
{
    if (!storage || storage == walk->last)
        return TDICT_OK;
    walk->last = storage;
    return walk->visit(walk->context, storage);
}

static tdi_storage *storage_behind(const tdict *td, const tdi_entry *entry)
{
    bool in_arena = entry->field->kind == TDICT_NON_TENSOR && tdi_text_of(entry->storage)->arena;
    return in_arena ? tdi_text_of(entry->storage)->arena : tdi_entry_storage(td, entry);
}

static tdict_status walk_storage(storage_walk *walk, const tdict *td)
{
    if (td->parent)
        return walk_storage(walk, td->parent);
    if (td->table) {
        TDI_TRY(visit_unless_repeated(walk, td->table->home));
        tdi_storage *sole = tdi_table_sole_storage(td->table);
        if (sole && tdi_has_forwards(sole))
            sole = NULL;
        TDI_TRY(visit_unless_repeated(walk, sole));
        if (!sole && td->table->stored)
            TDI_EACH_ENTRY (entry, td->table)
                TDI_TRY(visit_unless_repeated(walk, storage_behind(td, entry)));
    }
    const tdict_list *children = tdi_children_to_read(td);
    for (size_t i = 0; children && i < children->count; i++)
        if (children->items[i])
            TDI_TRY(walk_storage(walk, children->items[i]));
    return TDICT_OK;
}

tdict_status tdi_each_storage(const tdict *td, tdi_storage_fn *visit, void *context)
{
    return walk_storage(&(storage_walk){visit, context, NULL}, td);
}

typedef struct summary {
    tdi_storage *first;
    bool mixed, has_heap_text;
} summary;

static tdict_status add_to_summary(void *context, tdi_storage *storage)
{
    summary *seen = context;
    if (storage->backing == TDICT_HEAP && tdi_is_private_text(storage)) {
        seen->has_heap_text = true;
        return TDICT_OK;
    }
    if (!seen->first)
        seen->first = storage;
    seen->mixed |= storage->backing != seen->first->backing ||
                   !tdi_same_device(storage->device, seen->first->device);
    return TDICT_OK;
}

static summary summarize(const tdict *td)
{
    summary seen = {0};
    if (td)
        (void)tdi_each_storage(td, add_to_summary, &seen);
    return seen;
}

tdict_backing tdict_backing_of(const tdict *td)
{
    summary seen = summarize(td);
    if (seen.mixed || (seen.has_heap_text && seen.first && tdi_is_mapped(seen.first->backing)))
        return TDICT_MIXED;
    return seen.first ? seen.first->backing : TDICT_HEAP;
}

bool tdict_is_shared(const tdict *td)
{
    return tdict_backing_of(td) == TDICT_SHM;
}

bool tdict_is_memmap(const tdict *td)
{
    return tdict_backing_of(td) == TDICT_FILE;
}

static tdict_status stop_at_file(void *path, tdi_storage *storage)
{
    bool found = storage->shares_writes && !storage->read_only && tdi_storage_is_at(storage, path);
    return found ? TDICT_E_EXISTS : TDICT_OK;
}

bool tdict_writes_to(const tdict *td, const char *path)
{
    return td && path && tdi_each_storage(td, stop_at_file, (void *)path);
}

/* Memory that was bound from outside has no alias, so its address is tried too. */
static tdict_status stop_inside(void *context, tdi_storage *storage)
{
    const tdi_storage *mapping = context;
    uintptr_t past_start = (uintptr_t)storage->base - (uintptr_t)mapping->base;
    bool found = past_start < (uintptr_t)mapping->size ||
                 past_start + storage->alias - mapping->alias < (uintptr_t)mapping->size;
    return found ? TDICT_E_EXISTS : TDICT_OK;
}

bool tdi_lies_in(const tdict *td, const tdi_storage *mapping)
{
    return tdi_each_storage(td, stop_inside, (void *)mapping);
}

static tdict_status flush_storage(void *unused, tdi_storage *storage)
{
    (void)unused;
    if (storage->backing == TDICT_FILE && !storage->shares_writes)
        return tdi_fail(TDICT_E_STATE, "a copy-on-write dict has no file to flush to; save it");
    return tdi_storage_flush(storage);
}

tdict_status tdict_flush(const tdict *td)
{
    TDI_REQUIRE(td);
    return tdi_each_storage(td, flush_storage, NULL);
}

tdict_status tdict_attach(const char *name, tdict_access access, tdict **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(name);
    TDI_TRY(tdi_access_check(access));
    TDI_AUTO_STORAGE tdi_storage *arena = NULL;
    TDI_TRY(tdi_shm_attach(name, access, &arena));
    return tdi_in_file(tdi_arena_open(arena, out), name);
}

tdict_status tdict_attach_fd(int fd, tdict_access access, tdict **out)
{
    TDI_RESULT(out);
    TDI_TRY(tdi_access_check(access));
    TDI_AUTO_STORAGE tdi_storage *arena = NULL;
    tdict_status status = tdi_file_attach(fd, access, tdi_backing_of_fd(fd), &arena);
    if (!status)
        status = tdi_arena_open(arena, out);
    if (status)
        tdi_error_prefix("descriptor %d", fd);
    return status;
}

tdict_status tdict_fd(const tdict *td, int *out)
{
    TDI_REQUIRE(out);
    *out = -1;
    TDI_REQUIRE(td);
    tdi_storage *arena = summarize(td).first;
    if (!arena || arena->leased || !tdi_origin_of(arena, &(tdi_origin){0}) || !tdi_header_in(arena))
        return tdi_fail(TDICT_E_STATE, "the dict is not in a segment or shared native file; call "
                                       "tdict_share_memory_() first, or clone it into one");
    bool matches;
    TDI_TRY(tdi_tree_matches(td, arena, &matches));
    if (!matches)
        return tdi_fail(TDICT_E_STATE,
                        "the dict is a view, or has changed since it was shared, so "
                        "its descriptor leads to another; pass that one, or a clone");
    return tdi_storage_fd(arena, out);
}

tdict_status tdict_send_fd(const tdict *td, int socket)
{
    int fd;
    TDI_TRY(tdict_fd(td, &fd));
    return tdi_socket_send_fd(socket, fd);
}

tdict_status tdict_receive_fd(int socket, tdict_access access, tdict **out)
{
    TDI_RESULT(out);
    TDI_TRY(tdi_access_check(access));
    TDI_AUTO_CLOSE int fd = -1;
    TDI_TRY(tdi_socket_receive_fd(socket, &fd));
    return tdict_attach_fd(fd, access, out);
}
