/* The forwards that a move will leave. They are allocated first, and committed once nothing else
 * can fail.
 *
 * A forward keeps the new storage alive, so views follow only those moves that cannot form an
 * endless chain: into a segment, a shared file or pinned memory, and when a leaf grows by half.
 * After any other move they are stale. If a dict moves only a part of a leaf, the forward is only
 * for the views of that dict; see lineage.h. */
#ifndef TDI_DICT_BACKING_FORWARDS_H
#define TDI_DICT_BACKING_FORWARDS_H

#include "base/buffer.h"
#include "dict/core/handle.h"
#include "dict/core/leaf.h"

typedef struct tdi_forwards {
    bool grows; /* the new storage is like the old, and at least half as large again */
    tdi_buffer queued;
    tdi_storage *last; /* the old storage of the latest forward */
    tdi_buffer parts;  /* the dicts whose ancestors get some of them */
    uint64_t walk;     /* by which each such dict is listed once */
} tdi_forwards;

void tdi_forwards_free(tdi_forwards *forwards);
#define TDI_FORWARDS(name) TDI_CLEANUP(tdi_forwards_free) tdi_forwards name = {0}

/* The values of `old`, a leaf of `td`, are now at the start of `fresh`. `td` may be NULL. */
tdict_status tdi_forwards_add(tdi_forwards *forwards, const tdict *td, const tdi_leaf *old,
                              const tdi_leaf *fresh);

/* The same for each entry of `old` and the one of `fresh` with its key. */
tdict_status tdi_forwards_add_all(tdi_forwards *forwards, const tdict *old, const tdict *fresh);

/* Call this after the dict has released its old storage: storage that nothing else refers to then
 * gets no forward. */
void tdi_forwards_commit(tdi_forwards *forwards);

/* Whether some entry of `td` has moved since it was put in its table. */
bool tdi_has_moved(const tdict *td);

#endif
