#ifndef TDI_DICT_BACKING_BACKING_H
#define TDI_DICT_BACKING_BACKING_H

#include "dict/core/handle.h"

#include <tdict/binding.h>

typedef tdict_status tdi_storage_fn(void *context, tdi_storage *storage);

/* Call `visit` on the storage behind `td`; more than once on some, but not twice in a row. */
tdict_status tdi_each_storage(const tdict *td, tdi_storage_fn *visit, void *context);

/* Whether some of `td` lies in `mapping`, or in another mapping of the same file. */
bool tdi_lies_in(const tdict *td, const tdi_storage *mapping);

/* The place for a result made from `td`: the caller's, or else the device that all of `td` is on,
 * or else NULL. */
#define TDI_PLACE_BESIDE(td, place) ((place) ? (place) : tdi_place_beside(td, &(tdict_place){0}))
const tdict_place *tdi_place_beside(const tdict *td, tdict_place *room);

/* tdict_move_(), or if `alone` tdict_move_alone_(), passing over what others may be using instead
 * of refusing it. */
tdict_status tdi_move_private_leaves(tdict *td, const tdict_place *place, bool alone);

/* Give a view that nobody else has copies of the leaves that are not on `device`, even of shared
 * ones. It may be replaced by another handle. */
tdict_status tdi_bring_to(tdict **view, const tdict_place *device);

#endif
