/* What the files of the row cache share. */
#ifndef TDI_CACHE_STATE_H
#define TDI_CACHE_STATE_H

#include "dict/handle.h"
#include "train/cache.h"
#include "train/radix.h"
#include "train/slot_map.h"
#include "train/slot_set.h"
#include "train/victims.h"

#include <tdict/write.h>

/* Lists for the length of one call, kept so that a batch allocates nothing. */
typedef struct tdi_cache_lists {
    int64_t room; /* in each */
    int64_t *found, *hits, *leaving, *ids, *slots;
    uint64_t *misses, *dirty, *spare; /* pairs */
} tdi_cache_lists;

struct tdict_cache {
    tdi_refs refs;
    unsigned generation;
    tdict_eviction eviction;
    int64_t rows, row_bytes;
    int64_t slot_count, usable; /* a slot past the number of rows is never the lowest free one */
    bool exceeds_memory;
    int gpu; /* of the slots, or TDI_NO_GPU */

    tdict *table, *slots;
    tdict_plan *load, *store; /* no `store` for a table that cannot be written */
    struct tdi_lane *lane;    /* while their copies are not to be waited for */

    tdi_storage *books; /* the memory of the next four */
    tdi_slot *slot;
    tdi_slot_map map;
    tdi_slot_set vacant;
    tdi_victims victims;
    tdi_storage *ranks; /* a uint32_t for each id; NULL while that is the id itself */
    double clock;       /* for LRU: the calls so far */

    tdict_cache_info info;
    tdi_cache_lists lists;
};

static inline int64_t tdi_cache_rank(const tdict_cache *cache, int64_t id)
{
    return cache->ranks ? ((const uint32_t *)cache->ranks->base)[id] : id;
}

/* An id or a rank to sort by, and a number that is below that of the slots, in one word. */
static inline uint64_t tdi_pair(const tdict_cache *cache, int64_t key, int64_t item)
{
    return (uint64_t)(key << cache->map.slot_bits | item);
}

static inline int64_t tdi_pair_key(const tdict_cache *cache, uint64_t pair)
{
    return (int64_t)(pair >> cache->map.slot_bits);
}

static inline int64_t tdi_pair_item(const tdict_cache *cache, uint64_t pair)
{
    return (int64_t)pair & (((int64_t)1 << cache->map.slot_bits) - 1);
}

/* The score of a row that arrives now, having been looked up `count` times. */
static inline double tdi_cache_first_score(const tdict_cache *cache, double count)
{
    if (cache->eviction == TDICT_EVICT_LFU)
        return count;
    return cache->eviction == TDICT_EVICT_LRU ? cache->clock : 0;
}

/* Every call that changes the cache starts with this. */
tdict_status tdi_cache_check(const tdict_cache *cache, bool will_write);

/* The lists lose their contents. */
tdict_status tdi_cache_reserve(tdict_cache *cache, int64_t room);

/* Start reading these rows from the disk, if the table is too large to stay in RAM. */
tdict_status tdi_cache_fetch(const tdict_cache *cache, const int64_t *ids, int64_t count);

/* Copy to the table the first `count` of lists.dirty, whose keys are ids and whose items slots. It
 * uses lists.spare, lists.ids and lists.slots. */
tdict_status tdi_cache_store(tdict_cache *cache, int64_t count);

#endif
