/** @file
 * A cache of a few rows of a large dict, in RAM or on a GPU.
 *
 * The *table* is any dense dict of leaves with one batch dim, on the heap, in shm or in a file. An
 * *id* is one of its rows. The cache is a second dict with the same keys, whose rows are *slots*,
 * so optimizer state that is kept beside a row travels with it. A call that fails changes no map
 * or counter, except that victims may have left if the GPU's driver failed.
 *
 * Both the table and the slots may be written, in any way. A row that has changed in the table is
 * loaded again when it is next asked for, and a slot that has changed reaches the table when it is
 * written back. A row that has been written on both sides since then is TDICT_E_STATE, until one
 * has been copied over the other.
 *
 * One thread at a time may use a cache, and the bags on it, in the process that made it. Its memory
 * and the time of a call go by the slots and the batch, not by the table, except as said.
 */
#ifndef TDICT_CACHE_H
#define TDICT_CACHE_H

#include <tdict/file.h>

TDICT_BEGIN_DECLS

typedef struct tdict_cache tdict_cache;

/** Which row leaves. Among equals it is the one of highest rank. */
typedef enum tdict_eviction {
    TDICT_EVICT_LFU = 0,     /**< Fewest lookups since it was admitted. */
    TDICT_EVICT_DATASET = 1, /**< Highest rank, which after a reorder is the rarest. */
    TDICT_EVICT_LRU = 2      /**< Longest since a call last asked for it. */
} tdict_eviction;

typedef struct tdict_cache_opts {
    uint32_t struct_size;
    tdict_eviction eviction;
    int64_t slots; /**< May exceed the table's rows. 0 is a hundredth of them, and at least 1. */
    /** Of the slots. For a GPU, tdict_pin_memory_() the table first if it fits in RAM. */
    tdict_device device;
    /** Faster, for a table that nobody else uses between write-backs: hits leave the table unread,
     *  and bags leave their updates in the slots. Writes to the table are still not overwritten,
     *  and tdict_cache_write_back() takes them in. */
    bool exclusive;
} tdict_cache_opts;

/** An empty cache of the leaves that @p table has now. They are not copied, or even read. It keeps
 *  @p table, and follows it when that is shared, mapped, pinned or grown; if it loses rows or
 *  leaves, calls are refused. Lazy stacks, sub-dicts and non-tensor entries are
 *  TDICT_E_UNSUPPORTED. */
TDICT_API tdict_status tdict_cache_new(tdict *table, const tdict_cache_opts *opts,
                                       tdict_cache **out);

/** Once the bags on it have gone too, it writes back, and reports a failure on stderr. So does
 *  exit(), for a table in a file or segment. A forked child does neither. NULL is fine. */
TDICT_API void tdict_cache_release(tdict_cache *cache);

/** The table, borrowed. */
TDICT_API tdict *tdict_cache_table(const tdict_cache *cache);

/** The dict whose rows are the slots, borrowed. To unlock or move it is TDICT_E_LOCKED. */
TDICT_API tdict *tdict_cache_slots(const tdict_cache *cache);

/** Rank the ids, and preload ranks 0 to n - 1 into slots 0 to n - 1. Until then an id is its own
 *  rank. No row of the table moves. The cache must be empty. Ranks take memory for every id.
 *  @param frequencies  A non-negative number for each id; equal ones rank by lower id. Under LFU,
 *                      preloaded rows start with theirs as their count. NULL only preloads.
 *  @param warm_up      In [0, 1], usually 0.7: n is this share of the slots, rounded up. */
TDICT_API tdict_status tdict_cache_reorder(tdict_cache *cache, const tdict_array *frequencies,
                                           double warm_up);

/** Make the rows of @p ids resident. Just enough other rows leave, and the missing ones take the
 *  lowest free slots in order of rank. TDICT_E_LIMIT if they do not fit beside those that are held.
 *  @param ids    Integers of any shape, on any device.
 *  @param flags  TDICT_NO_WRITE says that the slots are only to be read, so that they are
 *                written back only if they do change. A read-only table needs it, as does one whose
 *                leaves or rows may share memory.
 *  @param slots  Receives one for each id, in row-major order; may be NULL. */
TDICT_API tdict_status tdict_cache_prepare(tdict_cache *cache, const tdict_array *ids,
                                           uint32_t flags, int64_t *slots);

/** Bring one row into the lowest free slot, evicting first if there is none. It counts as
 *  no lookup, and a resident row keeps its slot. @p flags are those of tdict_cache_prepare(). */
TDICT_API tdict_status tdict_cache_admit(tdict_cache *cache, int64_t id, uint32_t flags,
                                         int64_t *slot);

/** Write one victim back and free its slot. TDICT_E_STATE if none may leave. @p id may be NULL. */
TDICT_API tdict_status tdict_cache_evict(tdict_cache *cache, int64_t *id);

/** Keep the rows in these slots from leaving, until each has been let go as often. */
TDICT_API tdict_status tdict_cache_hold(tdict_cache *cache, const int64_t *slots, int64_t count);

/** Undo one tdict_cache_hold() of each slot. */
TDICT_API tdict_status tdict_cache_let_go(tdict_cache *cache, const int64_t *slots, int64_t count);

/** Bring the table up to date. The rows stay resident, and may go on being written. */
TDICT_API tdict_status tdict_cache_write_back(tdict_cache *cache);

/** Write back, and empty the cache. TDICT_E_STATE while a row is held. */
TDICT_API tdict_status tdict_cache_flush(tdict_cache *cache);

/** Write back, and tdict_save() the table. The file that the table writes to is TDICT_E_STATE as
 *  @p path: for that one, write back and tdict_flush() the table. If the save fails, the table
 *  may have been brought up to date. */
TDICT_API tdict_status tdict_cache_save(tdict_cache *cache, const char *path,
                                        const tdict_save_opts *opts);

/** tdict_copy_() @p src, which has the table's batch size and keys, into the table, and drop
 *  the resident rows. TDICT_E_STATE while a row is held. */
TDICT_API tdict_status tdict_cache_load_(tdict_cache *cache, const tdict *src);

/** The slot that holds row @p id; -1 if it is not resident. */
TDICT_API int64_t tdict_cache_slot_of(const tdict_cache *cache, int64_t id);

/** The row that is in @p slot; -1 if there is none. */
TDICT_API int64_t tdict_cache_id_in(const tdict_cache *cache, int64_t slot);

/** The rank of row @p id; -1 if there is no such row. */
TDICT_API int64_t tdict_cache_rank_of(const tdict_cache *cache, int64_t id);

typedef struct tdict_cache_info {
    uint32_t struct_size; /**< Set by the caller. */
    int64_t free_slots, held_slots;
    int64_t hits, misses;            /**< Distinct rows, summed over the prepares. */
    int64_t lookups, missed_lookups; /**< Every id; their ratio is the miss ratio. */
    int64_t evictions;
    int64_t rows_in, bytes_in;   /**< From the table to the slots. */
    int64_t rows_out, bytes_out; /**< From the slots to the table. */
} tdict_cache_info;

/** Fill in the counters. */
TDICT_API tdict_status tdict_cache_info_of(const tdict_cache *cache, tdict_cache_info *out);

TDICT_END_DECLS

#endif
