/* Which dicts a view was taken from.
 *
 * A dict that has only a part of a leaf takes a copy of that part when it moves, and the whole leaf
 * stays in use. Its own views must follow and no others, so its forwards go not on the storage but
 * on an ancestor, which only those views can reach. Any dict may come to be such a part, when
 * another that has its leaves grows. */
#ifndef TDI_DICT_BACKING_LINEAGE_H
#define TDI_DICT_BACKING_LINEAGE_H

#include "storage/forward.h"

/* Stands for one dict, up to its next move. */
typedef struct tdi_ancestor {
    tdi_refs refs;
    atomic_bool has_gone; /* the dict will leave no more forwards here */
    /* One more than the tdi_move_count() when it first grew, or 0. From then on its ancestors have
     * only a part of what it has, and leave its views alone. */
    _Atomic uint64_t grew_at;
    tdi_forward *_Atomic forwards;
    /* Its heir, which gets the forwards of leaves that the dict keeps from one move to the next.
     * Views from before any of its moves reach that, and so not what it has been given since. */
    struct tdi_ancestor *_Atomic next;
    unsigned stayed; /* the kinds of part that its last move left as they were; see forwards.c */
} tdi_ancestor;

/* An immutable list, nearest first. NULL is empty. */
typedef struct tdi_lineage {
    tdi_refs refs;
    tdi_ancestor *first;
    struct tdi_lineage *spliced; /* or else a list too long to copy, which has none spliced in */
    struct tdi_lineage *rest;
    size_t length;
    atomic_size_t prune_at;
} tdi_lineage;

tdict_status tdi_ancestor_new(tdi_ancestor **out);
void tdi_ancestor_release(tdi_ancestor *ancestor);

static inline tdi_lineage *tdi_lineage_retain(tdi_lineage *lineage)
{
    if (lineage)
        tdi_ref_add(&lineage->refs, 1);
    return lineage;
}

void tdi_lineage_release(tdi_lineage *lineage);

static inline void tdi_lineage_release_at(tdi_lineage **lineage)
{
    if (*lineage)
        tdi_lineage_release(*lineage);
}

#define TDI_AUTO_LINEAGE TDI_CLEANUP(tdi_lineage_release_at)

/* These two borrow their arguments. A leaf that `has_followed` every forward needs none of them
 * again, and so does not keep their memory. */
tdict_status tdi_lineage_prepend(tdi_ancestor *first, tdi_lineage *rest, tdi_lineage **out);
tdict_status tdi_lineage_join(tdi_lineage *const lineage[2], bool has_followed, tdi_lineage **out);

/* The forward of the nearest ancestor, in the one list and then the other, that has taken its part
 * of the leaf at `start` away. */
const tdi_forward *tdi_lineage_find(tdi_lineage *const lineage[2], tdi_storage *storage,
                                    int64_t start);

#endif
