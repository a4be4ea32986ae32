/* Which device a dict's leaves are on, and pinning them. */
#include "dict/backing/backing.h"
#include "dict/non_tensor/text.h"
#include "storage/device/budget.h"
#include "storage/device/pinning.h"

/* `context` gets the first storage, and the first that is elsewhere. */
static tdict_status match_device(void *context, tdi_storage *storage)
{
    const tdi_storage **first = context;
    if (tdi_is_private_text(storage))
        return TDICT_OK;
    if (!*first)
        *first = storage;
    if (tdi_same_device(storage->device, (*first)->device))
        return TDICT_OK;
    first[1] = storage;
    return TDICT_E_STATE;
}

tdict_status tdict_device_of(const tdict *td, tdict_device *out)
{
    TDI_REQUIRE(td);
    TDI_REQUIRE(out);
    const tdi_storage *seen[2] = {0};
    if (tdi_devices_in_use)
        (void)tdi_each_storage(td, match_device, seen);
    if (seen[1])
        return tdi_fail(TDICT_E_STATE, "some entries are on %s and others on %s",
                        tdict_device_name(seen[0]->device), tdict_device_name(seen[1]->device));
    *out = seen[0] ? seen[0]->device : TDICT_CPU_DEVICE;
    return TDICT_OK;
}

static tdict_status match_device_but_cpu(void *context, tdi_storage *storage)
{
    bool on_cpu = storage->device.type == TDICT_CPU && !tdi_is_private_text(storage);
    return on_cpu ? TDICT_E_STATE : match_device(context, storage);
}

const tdict_place *tdi_place_beside(const tdict *td, tdict_place *room)
{
    const tdi_storage *seen[2] = {0};
    if (!tdi_devices_in_use || tdi_each_storage(td, match_device_but_cpu, seen) || !seen[0])
        return NULL;
    *room = tdi_place_like(seen[0]);
    return room;
}

static tdict_status prepare_to_pin(void *some_move, tdi_storage *storage)
{
    TDI_TRY(tdi_check_pinnable(storage));
    *(bool *)some_move |= !tdi_pins_in_place(storage) && !tdi_is_private_text(storage);
    return tdi_pins_in_place(storage) ? tdi_storage_load(storage) : TDICT_OK;
}

/* After a move to pinned memory, a block whose lock has just been refused is not tried again. */
static tdict_status pin_in_place(void *just_moved, tdi_storage *storage)
{
    bool wanted = *(bool *)just_moved ? storage->shares_writes : tdi_pins_in_place(storage);
    return wanted ? tdi_pin_in_place(tdi_storage_if_loaded(storage)) : TDICT_OK;
}

static tdict_status pin_dict(tdict *td, bool alone)
{
    bool some_move = false;
    TDI_TRY(tdi_each_storage(td, prepare_to_pin, &some_move));
    if (some_move)
        TDI_TRY(tdi_move_private_leaves(td, TDICT_IN_PINNED, alone));
    return tdi_each_storage(td, pin_in_place, &some_move);
}

tdict_status tdict_pin_memory_(tdict *td)
{
    TDI_REQUIRE(td);
    return pin_dict(td, false);
}

tdict_status tdict_pin_alone_(tdict *td)
{
    TDI_REQUIRE(td);
    return pin_dict(td, true);
}

static tdict_status check_locked(void *any, tdi_storage *storage)
{
    if (tdi_is_private_text(storage))
        return TDICT_OK;
    *(bool *)any = true;
    const tdi_storage *loaded = tdi_storage_if_loaded(storage);
    return loaded && tdi_pages_are_locked(loaded) ? TDICT_OK : TDICT_E_STATE;
}

bool tdict_is_pinned(const tdict *td)
{
    bool any = false;
    return td && !tdi_each_storage(td, check_locked, &any) && any;
}
