#include "storage/storage.h"

#include "base/opts.h"
#include "storage/device/blocks.h"
#include "storage/device/event.h"
#include "storage/device/pinning.h"
#include "storage/forward.h"

#include <sys/mman.h>

enum { MAX_NON_TENSOR_BYTES = 1 << 30 };

tdict_status tdi_place_read(const tdict_place *given, tdict_place *place)
{
    if (!given) {
        *place = (tdict_place){.struct_size = sizeof *place};
        return TDICT_OK;
    }
    TDI_TRY(TDI_OPTS_READ(place, given, device));
    if (place->backing < TDICT_HEAP || place->backing > TDICT_DEVICE)
        return tdi_fail(TDICT_E_ARG, "%d is not a backing", (int)place->backing);
    TDI_TRY(tdi_device_check(place->device));
    if (place->backing != TDICT_DEVICE && place->device.type != TDICT_CPU)
        return tdi_fail(TDICT_E_ARG, "a place on a device needs the backing TDICT_DEVICE");
    if (place->backing == TDICT_DEVICE && place->device.type == TDICT_CPU)
        place->backing = TDICT_HEAP;
    if (!tdi_is_mapped(place->backing) && place->name)
        return tdi_fail(TDICT_E_ARG, "'%s': %s has no names; choose TDICT_SHM or TDICT_FILE",
                        place->name, place->backing == TDICT_HEAP ? "the heap" : "private memory");
    if (!tdi_is_mapped(place->backing) && place->mode)
        return tdi_fail(TDICT_E_ARG, "private memory has no mode; choose TDICT_SHM or TDICT_FILE");
    if (place->mode & ~0777u)
        return tdi_fail(TDICT_E_ARG, "mode 0%o has more than permission bits", place->mode);
    if (place->non_tensor_bytes > MAX_NON_TENSOR_BYTES)
        return tdi_fail(TDICT_E_LIMIT, "non_tensor_bytes is over the limit of %d",
                        MAX_NON_TENSOR_BYTES);
    if (place->backing == TDICT_FILE)
        return tdi_flags_check(place->flags, TDICT_REPLACE | TDICT_SPARSE);
    bool is_nameless_segment = place->backing == TDICT_SHM && !place->name;
    return tdi_flags_check(place->flags, is_nameless_segment ? TDICT_SPARSE : 0);
}

tdict_status tdi_access_check(tdict_access access)
{
    if ((unsigned)access > TDICT_READ_WRITE)
        return tdi_fail(TDICT_E_ARG, "%d is not a tdict_access", (int)access);
    return TDICT_OK;
}

tdict_status tdi_shared_access_check(tdict_access access, const char *what)
{
    if (access != TDICT_READ_ONLY && access != TDICT_READ_WRITE)
        return tdi_fail(TDICT_E_ARG, "%s is TDICT_READ_ONLY or TDICT_READ_WRITE", what);
    return TDICT_OK;
}

tdict_status tdi_storage_new(const tdict_place *place, int64_t size, bool zeroed, tdi_storage **out)
{
    switch (place->backing) {
    case TDICT_SHM:
        return tdi_shm_new(place, size, 0, false, out);
    case TDICT_FILE:
        return tdi_file_new(place, size, 0, out);
    case TDICT_PINNED:
    case TDICT_DEVICE:
        return tdi_block_new(place->device, size, zeroed, out);
    default:
        return tdi_heap_new(size, zeroed, out);
    }
}

tdict_status tdi_check_private(const tdi_storage *storage, const char *verb)
{
    if (storage->shares_writes)
        return tdi_fail(TDICT_E_STATE,
                        "it is in %s, where others may be using it and would not follow, so it "
                        "cannot %s; clone it instead",
                        storage->backing == TDICT_SHM ? "shared memory" : "a file", verb);
    return TDICT_OK;
}

static int by_value(const void *a, const void *b)
{
    return TDI_COMPARE(*(const int64_t *)a, *(const int64_t *)b);
}

int64_t tdi_padding_at(const tdi_storage *storage, int64_t offset)
{
    const tdi_padding *known = storage->padding;
    int64_t bytes = -offset & (TDI_ALIGNMENT - 1);
    if (!bytes || !known || offset + bytes > storage->size)
        return 0;
    return bsearch(&offset, known->starts, known->count, sizeof offset, by_value) ? bytes : 0;
}

/* A block is kept until its last copy ends, but other memory is gone once this returns, so it waits
 * for the GPUs. */
static TDI_NOINLINE void detach_from_gpus(tdi_storage *storage)
{
    if (tdi_is_block(storage))
        return;
    TDI_AUTO_EVENT tdi_event *last_use = TDI_TAKE(storage->last_use);
    if (storage->borrowed || tdi_pages_are_locked(storage))
        (void)tdi_event_wait(last_use);
    tdi_unpin_in_place(storage);
}

void tdi_storage_destroy(tdi_storage *storage)
{
    if (TDI_UNLIKELY(storage->last_use || storage->locked_in || storage->mapping))
        detach_from_gpus(storage);
    char *cow_alias = storage->cow_alias;
    if (cow_alias && cow_alias != storage->base)
        munmap(cow_alias, (size_t)storage->size);
    if (storage->padding)
        free(atomic_exchange(&storage->padding, NULL));
    if (storage->forwards) {
        tdi_forward_free(atomic_exchange(&storage->forwards, NULL));
        storage->forward_count = 0;
    }
    tdi_storage_observer *observer = storage->observer;
    if (observer) {
        atomic_store_explicit(&storage->observer, NULL, memory_order_relaxed);
        observer->ended(observer);
    }
    storage->read_only = false; /* it may have been sealed, and may be used again */
    storage->ops->destroy(storage);
}
