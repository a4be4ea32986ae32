/* Visiting the storage behind a dict, choosing a place beside it, and moving its leaves. */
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

/* tdict_move_(), or tdict_move_alone_() if `alone`, except that leaves which other processes may be
 * using are skipped instead of refused. */
tdict_status tdi_move_private_leaves(tdict *td, const tdict_place *place, bool alone);

/* Replace the leaves of `*view` that are not on `device`, even shared ones, by copies there. Nobody
 * else may have the view, whose handle may be replaced. */
tdict_status tdi_view_to_device(tdict **view, const tdict_place *device);

#endif
