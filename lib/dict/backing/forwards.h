/* The forwards that a move will leave. They are made first and posted once nothing else can fail.
 *
 * A forward keeps the new storage alive, so views follow only where that makes no endless chain:
 * into a segment, a shared file or pinned memory, and as a leaf grows by half. Elsewhere they are
 * left stale. The forward of a part is only for the views of its dict; see lineage.h. */
#ifndef TDI_DICT_BACKING_FORWARDS_H
#define TDI_DICT_BACKING_FORWARDS_H

#include "base/buffer.h"
#include "dict/core/handle.h"
#include "dict/core/leaf.h"

typedef struct tdi_forwards {
    bool grows; /* the new storage is like the old, and at least half as large again */
    tdi_buffer forwards;
    tdi_storage *last; /* that one was added for */
    tdi_buffer parts;  /* the dicts whose ancestors get some of them */
    uint64_t walk;     /* by which each of those is listed once */
} tdi_forwards;

void tdi_forwards_free(tdi_forwards *moves);
#define TDI_FORWARDS(name) TDI_CLEANUP(tdi_forwards_free) tdi_forwards name = {0}

/* The values of `old`, a leaf of `td`, are now at the start of `fresh`. `td` may be NULL. */
tdict_status tdi_forwards_add(tdi_forwards *moves, const tdict *td, const tdi_leaf *old,
                              const tdi_leaf *fresh);

/* The same for each entry of `old` and the one of `fresh` with its key. */
tdict_status tdi_forwards_add_all(tdi_forwards *moves, const tdict *old, const tdict *fresh);

/* Best once the dict has let go of its old storage, which may then need none. */
void tdi_forwards_post(tdi_forwards *moves);

/* Whether some entry of `td` has moved since it was put in its table. */
bool tdi_has_moved(const tdict *td);

#endif
