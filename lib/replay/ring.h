/* What the processes of a replay buffer share. docs/reference/native-format.md is the
 * specification.
 *
 * It is one arena: a dict of the rows and of a few leaves of words. Each position of the ring has a
 * stamp, which is both its seqlock and its leaf in the tree of priorities:
 *
 *     whole      the lap of its id   its mass, a float above 0
 *     claimed    its writer's id     0
 *     empty      0                   0
 *
 * So a row appears together with its priority in one store, and a priority is changed by a
 * compare-and-swap that fails if the row has been overwritten. */
#ifndef TDI_REPLAY_RING_H
#define TDI_REPLAY_RING_H

#include "base/wait.h"
#include "dict/write/txn.h"
#include "ipc/liveness.h"
#include "replay/episodes.h"
#include "replay/priorities.h"
#include "replay/recovery.h"

#include <tdict/replay.h>

enum { TDI_RING_VERSION = 2, TDI_NO_MARK = -1 };

/* The values of tdict_sampler, which the tests of kills and races go through. */
enum { TDI_SAMPLER_COUNT = TDICT_SAMPLE_UNIFORM + 1 };

/* Names no position, and so makes the next writer search. */
#define TDI_HIGHEST_UNKNOWN UINT64_MAX

#define TDI_MAX_CAPACITY (((int64_t)1 << TDI_LINK_DISTANCE_BITS) - 1)

/* What never changes. */
typedef struct tdi_ring_settings {
    uint64_t version;
    uint64_t seed;
    double alpha, eps;
    /* Positions among the leaves of the rows, in the order of tdict_keys(); or TDI_NO_MARK. */
    int64_t episode_leaf, done_leaf;
    uint64_t sparse; /* 1 if this file was made with TDICT_SPARSE, and so is to keep its holes */
    uint64_t reserved[9];
} tdi_ring_settings;

/* Writers and samplers have their counters TDI_FALSE_SHARING. */
typedef struct tdi_ring_control {
    tdi_ring_settings settings;
    _Atomic int64_t cursor;
    uint64_t after_cursor[15];
    tdi_word draws;    /* calls that have used the random state */
    tdi_word epoch;    /* see replay/draw.c */
    tdi_word scrubbed; /* see tdi_priorities_scrub() */
    uint64_t after_samplers[13];
    tdi_word highest; /* see replay/prioritize.c */
    tdi_word session; /* see replay/recovery.h */
    uint64_t after_session[14];
} tdi_ring_control;

_Static_assert(sizeof(tdi_ring_control) == 4 * (size_t)TDI_FALSE_SHARING, "the format is fixed");

struct tdict_replay {
    tdict *whole, *data;
    tdi_storage *arena; /* borrowed */
    tdi_ring_settings settings;
    tdi_ring_control *control;
    int64_t capacity;
    tdi_word *stamps;
    tdi_priorities priorities; /* with no levels if there are none */
    tdi_episodes episodes;     /* with no links if there are none */
    tdi_recovery recovery;
    tdi_liveness liveness;
    uint32_t default_mass; /* that of priority 1 */
    bool writable, exceeds_memory;
};

static inline uint64_t tdi_stamp(uint32_t tag, uint32_t mass)
{
    return (uint64_t)tag << 32 | mass;
}

static inline uint32_t tdi_tag_in(uint64_t stamp)
{
    return (uint32_t)(stamp >> 32);
}

static inline bool tdi_is_whole(uint64_t stamp)
{
    return (uint32_t)stamp;
}

static inline bool tdi_holds_lap(uint64_t stamp, int64_t lap)
{
    return tdi_is_whole(stamp) && tdi_tag_in(stamp) == (uint32_t)lap;
}

static inline uint64_t tdi_stamp_at(const tdict_replay *ring, int64_t slot)
{
    return atomic_load_explicit(&ring->stamps[slot], memory_order_acquire);
}

/* Whether the row that had `stamp` is still there. */
static inline bool tdi_still_holds(const tdict_replay *ring, int64_t slot, uint64_t stamp)
{
    return tdi_is_whole(stamp) && tdi_holds_lap(tdi_stamp_at(ring, slot), tdi_tag_in(stamp));
}

/* A stamp has only the low bits of its lap, so `cursor` must have been read after it. */
static inline int64_t tdi_id_of(const tdict_replay *ring, int64_t cursor, int64_t slot,
                                uint64_t stamp)
{
    uint64_t lap = (uint64_t)(cursor / ring->capacity);
    lap -= (uint32_t)lap - tdi_tag_in(stamp);
    return (int64_t)(lap * (uint64_t)ring->capacity + (uint64_t)slot);
}

static inline tdict_status tdi_ring_check_writable(const tdict_replay *ring)
{
    return ring->writable ? TDICT_OK : tdi_fail(TDICT_E_READ_ONLY, "the buffer is read-only");
}

/* That `out` has the batch size of `leading` dims of rows: [rows], or [slices, length]. */
tdict_status tdi_ring_check_batch(const tdict_replay *ring, const tdict *out, int leading);

uint32_t tdi_mass_of(const tdi_ring_settings *settings, double priority);

/* For a writer that has claimed its positions, whose old rows therefore do not count. */
uint32_t tdi_mass_of_new_rows(const tdict_replay *ring);

#define tdi_no_priorities()                                                                        \
    tdi_fail(TDICT_E_STATE, "the buffer has no priorities; make it with an alpha above 0")

static inline void tdi_ring_release_at(tdict_replay **ring)
{
    tdict_replay_release(*ring);
}

#define TDI_AUTO_RING TDI_CLEANUP(tdi_ring_release_at)

/* An empty buffer that has no name until its arena is published. `place` may be NULL. */
tdict_status tdi_ring_new(const tdict *model, int64_t capacity, const tdi_ring_settings *settings,
                          const tdict_place *place, tdict_replay **out);
tdict_status tdi_ring_open(const char *path, tdict_access access, uint32_t flags,
                           tdict_replay **out);
tdict_status tdi_ring_from_opts(const tdict *model, int64_t capacity, const tdict_place *place,
                                const tdict_replay_opts *opts, tdict_replay **out);

/* Queue a copy out of the ring that fills all of `dst`, and broadcasts nothing. */
tdict_status tdi_ring_queue_read(const tdict_replay *ring, tdi_txn *txn, const tdi_map *slots,
                                 const tdict *dst, const tdi_map *dst_map, bool skip_missing);

/* The read side of the seqlocks, which races with writers by design. A copied row means nothing
 * until tdi_still_holds() has confirmed it, with a stamp from before the copy. */
tdict_status tdi_ring_peek(const tdict_replay *ring, const tdi_map *slots, const tdict *dst,
                           const tdi_map *dst_map, bool skip_missing);

#endif
