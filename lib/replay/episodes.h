/* Which row comes before which in an episode.
 *
 * An episode's rows need not be adjacent in the ring: other writers' rows, or other environments',
 * come between. So each row has a link back to the step before it, which its writer knows. */
#ifndef TDI_REPLAY_EPISODES_H
#define TDI_REPLAY_EPISODES_H

#include "base/error.h"
#include "replay/priorities.h"

/* A link is the number of linked steps before the row, which saturates, and then how far back the
 * id of the last of them is. It is 0 in the first step. */
enum { TDI_LINK_DISTANCE_BITS = 40, TDI_MOST_STEPS = (1 << (64 - TDI_LINK_DISTANCE_BITS)) - 1 };

static inline int64_t tdi_steps_before(uint64_t link)
{
    return (int64_t)(link >> TDI_LINK_DISTANCE_BITS);
}

static inline int64_t tdi_distance_back(uint64_t link)
{
    return (int64_t)(link & ((1ull << TDI_LINK_DISTANCE_BITS) - 1));
}

/* A leaf of the ring with one number a row; `data` is NULL if there is none. */
typedef struct tdi_marks {
    const char *data;
    size_t item_size;
    bool is_float;
} tdi_marks;

/* Whose rows a call adds. Row `i` of the call is from environment `i / stride % envs`. */
typedef struct tdi_writer {
    uint32_t writer_id;
    uint64_t source; /* 0 is the calling thread */
    int64_t envs, stride;
    int64_t run, phase; /* unless `run` is 0, episodes begin where it divides `phase + i` */
} tdi_writer;

typedef struct tdi_episodes {
    tdi_word *links;
    int64_t capacity;
    tdi_marks episode, done;
    bool adjacent_only; /* as in TorchRL, where an episode's number may come up again */
    /* This process's unfinished episodes: a hash table, changed only while forks are held. */
    struct tdi_open_episode *open;
    size_t size, used;
    uint32_t writer_id; /* of the process that filled it */
} tdi_episodes;

/* Link rows that the caller has claimed and written, with ids from `id` and no wrap-around. `first`
 * is the first one's position among the rows that the call adds. */
tdict_status tdi_episodes_link(tdi_episodes *self, const tdi_writer *writer, int64_t first,
                               int64_t id, int64_t count);

/* After rows were lost, so that no slice spans the gap. */
void tdi_episodes_forget(tdi_episodes *self);

#endif
