#include "storage/storage.h"

#include "base/opts.h"

enum { MAX_NON_TENSOR_BYTES = 1 << 30 };

tdict_status tdi_place_read(const tdict_place *given, tdict_place *place)
{
    if (!given) {
        *place = (tdict_place){0};
        return TDICT_OK;
    }
    TDI_TRY(tdi_opts_read(place, sizeof *place, given));
    if (place->backing < TDICT_HEAP || place->backing > TDICT_FILE)
        return tdi_fail(TDICT_E_ARG, "%d is not a backing", (int)place->backing);
    if (place->backing == TDICT_HEAP && place->name)
        return tdi_fail(TDICT_E_ARG, "'%s': the heap has no names; choose TDICT_SHM or TDICT_FILE",
                        place->name);
    if (place->mode & ~0777u)
        return tdi_fail(TDICT_E_ARG, "mode 0%o has more than permission bits", place->mode);
    if (place->non_tensor_bytes > MAX_NON_TENSOR_BYTES)
        return tdi_fail(TDICT_E_LIMIT, "non_tensor_bytes is over the limit of %d",
                        MAX_NON_TENSOR_BYTES);
    return tdi_flags_check(place->flags,
                           place->backing == TDICT_FILE ? TDICT_REPLACE | TDICT_SPARSE : 0);
}

tdict_status tdi_access_check(tdict_access access)
{
    if ((unsigned)access > TDICT_READ_WRITE)
        return tdi_fail(TDICT_E_ARG, "%d is not a tdict_access", (int)access);
    return TDICT_OK;
}

tdict_status tdi_storage_new(const tdict_place *place, int64_t size, bool zeroed, tdi_storage **out)
{
    switch (place->backing) {
    case TDICT_SHM:
        return tdi_shm_new(place, size, false, out);
    case TDICT_FILE:
        return tdi_file_new(place, size, out);
    default:
        return tdi_heap_new(size, zeroed, out);
    }
}
