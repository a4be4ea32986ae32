/* Writes that release a binding's GIL if they are large. They then work on shallow copies, so that
 * other threads may change the keys meanwhile. */
#include "base/opts.h"
#include "dict/write/cost.h"
#include "dict/write/write.h"

tdict_status tdict_set_nogil_(tdict *td, tdict_key key, const tdict_array *value,
                              const tdict_idx *index, uint32_t flags, const tdict_gil *gil)
{
    TDI_REQUIRE(td);
    TDI_REQUIRE(value);
    TDI_TRY(tdi_gil_check(gil));
    TDI_TRY(tdi_flags_check(flags, TDICT_SAFE_CAST));
    if (value->device.type != TDICT_CUDA && tdi_write_cost(td, key, index, NULL) < TDICT_LARGE_COPY)
        return tdi_write_array(td, key, value, index, flags);
    TDI_AUTO_DICT tdict *to = NULL;
    TDI_TRY(tdict_shallow_copy(td, &to));
    return TDI_WITHOUT_GIL(gil, tdi_write_array(to, key, value, index, flags));
}

static tdict_status write_existing(tdict *td, const tdict *src, const tdict_idx *index,
                                   uint32_t flags, const tdict_gil *gil)
{
    tdict_device device;
    bool on_host = !tdict_device_of(src, &device) && device.type != TDICT_CUDA;
    if (on_host && tdi_write_cost(td, TDICT_ROOT, index, src) < TDICT_LARGE_COPY)
        return tdi_write_entries(td, src, index, flags, NULL);
    TDI_AUTO_DICT tdict *to = NULL;
    TDI_AUTO_DICT tdict *from = NULL;
    TDI_TRY(tdict_shallow_copy(td, &to));
    TDI_TRY(tdict_shallow_copy(src, &from));
    return TDI_WITHOUT_GIL(gil, tdi_write_entries(to, from, index, flags, NULL));
}

tdict_status tdict_update_nogil_(tdict *td, const tdict *src, const tdict_idx *index,
                                 uint32_t flags, const tdict_gil *gil)
{
    TDI_REQUIRE(td);
    TDI_REQUIRE(src);
    TDI_TRY(tdi_gil_check(gil));
    TDI_TRY(tdi_check_update_flags(flags & ~(uint32_t)TDICT_SAFE_CAST, index));
    /* Usually no key is missing, and then even the checks need no GIL. */
    uint32_t adding = flags & (TDICT_ADD_MISSING | TDICT_BIND_MISSING);
    tdict_status status = write_existing(td, src, index, flags ^ adding, gil);
    return status == TDICT_E_KEY && adding ? tdi_write_entries(td, src, index, flags, gil) : status;
}
