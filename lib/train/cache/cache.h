/* What bags need of a cache, beyond the public calls. */
#ifndef TDI_TRAIN_CACHE_CACHE_H
#define TDI_TRAIN_CACHE_CACHE_H

#include "train/ids.h"

#include <tdict/binding.h>

tdict_cache *tdi_cache_retain(tdict_cache *cache);

/* tdict_cache_prepare(), giving a slot for each distinct id. */
tdict_status tdi_cache_prepare_distinct(tdict_cache *cache, const tdi_ids *ids, bool will_write,
                                        int64_t *slots);

/* The slots, for a caller that writes to them only between the next two calls. Unlike
 * tdict_cache_slots(), it lets the cache go on trusting its dirty flags. */
tdict *tdi_cache_slot_dict(const tdict_cache *cache);

/* Around an update of resident rows. The first fails if the table is read-only. */
tdict_status tdi_cache_before_update(tdict_cache *cache, const int64_t *slots, int64_t count);
tdict_status tdi_cache_after_update(tdict_cache *cache, const int64_t *slots, int64_t count);

/* How many rows the table has now. */
tdict_status tdi_cache_count_rows(tdict_cache *cache, int64_t *rows);

#endif
