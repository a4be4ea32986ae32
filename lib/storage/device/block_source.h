/* Getting a block's memory from the system, and giving it back. */
#ifndef TDI_STORAGE_DEVICE_BLOCK_SOURCE_H
#define TDI_STORAGE_DEVICE_BLOCK_SOURCE_H

#include "storage/storage.h"

/* What a request is rounded up to. */
int64_t tdi_block_size(tdict_device device, int64_t size);

/* Set the base of `storage`, whose device is set. On the host, it is all zeros. */
tdict_status tdi_block_acquire(tdi_storage *storage, int64_t bytes);
void tdi_block_return(tdi_storage *storage, int64_t bytes);

tdict_status tdi_block_zero(tdi_storage *storage);

#endif
