/* What a bag needs of a cache, beyond the public calls. */
#ifndef TDI_CACHE_H
#define TDI_CACHE_H

#include "train/ids.h"

#include <tdict/cache.h>

tdict_cache *tdi_cache_retain(tdict_cache *cache);

/* tdict_cache_prepare(), giving a slot for each distinct id. */
tdict_status tdi_cache_prepare(tdict_cache *cache, const tdi_ids *ids, bool will_write,
                               int64_t *slots);

/* Write back for the last time, although bags may keep the cache for longer. */
tdict_status tdi_cache_retire(tdict_cache *cache);

/* Say that resident rows are about to be written. It fails if the table is read-only. */
tdict_status tdi_cache_will_write(tdict_cache *cache, const int64_t *slots, int64_t count);

#endif
