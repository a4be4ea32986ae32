#ifndef TDI_DICT_BACKING_BACKING_H
#define TDI_DICT_BACKING_BACKING_H

#include "dict/core/handle.h"

typedef tdict_status tdi_storage_fn(void *context, tdi_storage *storage);

/* Call `visit` on the storage behind `td`; more than once on some, but not twice in a row. */
tdict_status tdi_each_storage(const tdict *td, tdi_storage_fn *visit, void *context);

/* Whether writes to some leaf reach the file that is at `path` now, or one under it. */
bool tdi_writes_to(const tdict *td, const char *path);

/* Whether some of `td` lies in `mapping`, or in another mapping of the same file. */
bool tdi_lies_in(const tdict *td, const tdi_storage *mapping);

/* The place for a result made from `td`: the caller's, or else the device that all of `td` is on,
 * or else NULL. */
#define TDI_PLACE_BESIDE(td, place) ((place) ? (place) : tdi_place_beside(td, &(tdict_place){0}))
const tdict_place *tdi_place_beside(const tdict *td, tdict_place *room);

/* tdict_move_() and tdict_pin_memory_(). A dict that moves `alone` leaves no forwards, so that
 * whatever shared its memory goes on with that. */
tdict_status tdi_move_dict(tdict *td, const tdict_place *place, bool alone);
tdict_status tdi_pin_dict(tdict *td, bool alone);

/* tdi_move_dict(), passing over what others may be using instead of refusing it. */
tdict_status tdi_move_private_leaves(tdict *td, const tdict_place *place, bool alone);

#endif
