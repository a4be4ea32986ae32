#ifndef TDI_BACKING_H
#define TDI_BACKING_H

#include "dict/handle.h"

typedef tdict_status tdi_storage_fn(void *context, tdi_storage *storage);

/* Call `visit` on the storage behind `td`; more than once on some, but not twice in a row. */
tdict_status tdi_each_storage(const tdict *td, tdi_storage_fn *visit, void *context);

#endif
