/* From the ids of resident rows to their slots: a hash table with linear probing. Removal closes
 * the gap that it leaves, so no amount of turnover slows it down. */
#ifndef TDI_TRAIN_CACHE_SLOT_MAP_H
#define TDI_TRAIN_CACHE_SLOT_MAP_H

#include "train/ids.h"

/* A bucket is one word, with the id above the slot. Both are stored plus one, so that 0 is
 * empty. */
typedef struct tdi_slot_map {
    int64_t *buckets;
    int bits, slot_bits;
} tdi_slot_map;

static inline int tdi_slot_bits(int64_t slots)
{
    return 64 - __builtin_clzll((uint64_t)slots | 1);
}

static inline bool tdi_slot_map_can_hold(int64_t rows, int64_t slots)
{
    return rows <= INT64_MAX >> tdi_slot_bits(slots);
}

/* At most a quarter full, since each collision costs a mispredicted branch. */
static inline int64_t tdi_slot_map_bytes(int64_t slots)
{
    return (int64_t)sizeof(int64_t) << tdi_id_hash_bits(2 * slots);
}

static inline tdi_slot_map tdi_slot_map_in(void *zeros, int64_t slots)
{
    return (tdi_slot_map){zeros, tdi_id_hash_bits(2 * slots), tdi_slot_bits(slots)};
}

/* A probe that starts near the end of a cache line may go on into the next. */
TDI_INLINE void tdi_slot_map_prefetch(tdi_slot_map map, int64_t id)
{
    size_t at = tdi_id_hash(id, map.bits), mask = ((size_t)1 << map.bits) - 1;
    __builtin_prefetch(&map.buckets[at]);
    __builtin_prefetch(&map.buckets[(at + 2) & mask]);
}

/* The bucket that has `id`, or else the empty one where it belongs. The loop tests "not empty, and
 * another id" with one branch on a sign. Hits and misses are equally likely, so this way only a
 * collision is mispredicted. */
static inline size_t tdi_slot_map_probe(tdi_slot_map map, int64_t id)
{
    size_t at = tdi_id_hash(id, map.bits), mask = ((size_t)1 << map.bits) - 1;
    while (TDI_UNLIKELY((-map.buckets[at] & -(map.buckets[at] >> map.slot_bits ^ (id + 1))) < 0))
        at = (at + 1) & mask;
    return at;
}

/* -1 if there is none. */
static inline int64_t tdi_slot_map_find(tdi_slot_map map, int64_t id)
{
    return (map.buckets[tdi_slot_map_probe(map, id)] & (((int64_t)1 << map.slot_bits) - 1)) - 1;
}

static inline void tdi_slot_map_add(tdi_slot_map map, int64_t id, int64_t slot)
{
    map.buckets[tdi_slot_map_probe(map, id)] = (id + 1) << map.slot_bits | (slot + 1);
}

static inline void tdi_slot_map_remove(tdi_slot_map map, int64_t id)
{
    size_t gap = tdi_slot_map_probe(map, id), mask = ((size_t)1 << map.bits) - 1;
    for (size_t at = (gap + 1) & mask; map.buckets[at]; at = (at + 1) & mask) {
        size_t home = tdi_id_hash((map.buckets[at] >> map.slot_bits) - 1, map.bits);
        map.buckets[gap] = map.buckets[at]; /* harmless if it has to stay where it is */
        gap = ((at - home) & mask) >= ((at - gap) & mask) ? at : gap;
    }
    map.buckets[gap] = 0;
}

#endif
