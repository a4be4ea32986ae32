/* Checksums of a dict's rows, by which a cache tells which have been written. */
#ifndef TDI_TRAIN_CACHE_CHECKSUM_H
#define TDI_TRAIN_CACHE_CHECKSUM_H

#include <tdict/inspect.h>

/* One checksum for each of `rows`, over the leaves `keys` of a dense dict with one batch dim. Equal
 * values give equal sums, whatever their strides and device. */
tdict_status tdi_checksum_rows(const tdict *td, const tdict_key_list *keys, const int64_t *rows,
                               int64_t count, uint64_t *sums);

#endif
