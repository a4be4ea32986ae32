/* Which dicts a view was taken from.
 *
 * When a dict that has only a part of a leaf moves, it copies that part, and the whole leaf stays
 * in use. Its own views must follow and no others, so its forwards go not on the storage but on an
 * ancestor, which only those views can reach. Any dict can become such a part, when another dict
 * with the same leaves grows. */
#ifndef TDI_DICT_BACKING_LINEAGE_H
#define TDI_DICT_BACKING_LINEAGE_H

#include "storage/forward.h"

/* Stands for one dict, up to its next move. */
typedef struct tdi_ancestor {
    tdi_refs refs;
    atomic_bool is_closed; /* the dict will leave no more forwards here */
    /* 0 until the dict first grows, and then one more than tdi_move_count() at that time. From then
     * on the dicts that it was taken from have only a part of its leaves, so their later moves do
     * not affect its views. */
    _Atomic uint64_t grew_at;
    tdi_forward *_Atomic forwards;
    /* The carry-over ancestor, which gets the forwards of leaves that the dict keeps from one move
     * to the next. Views from before any of its moves reach that one, and so do not see the
     * forwards of leaves that the dict has been given since. */
    struct tdi_ancestor *_Atomic next;
    unsigned stayed; /* the kinds of part that its last move left as they were; see forwards.c */
} tdi_ancestor;

/* An immutable list, nearest first. NULL is empty. */
typedef struct tdi_lineage {
    tdi_refs refs;
    tdi_ancestor *first;
    /* Instead of `first`: a list too long to copy, itself without splices. */
    struct tdi_lineage *spliced;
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

/* The forward of the nearest ancestor that has moved its part of the leaf at `start`, searching
 * lineage[0] and then lineage[1]. */
const tdi_forward *tdi_lineage_find(tdi_lineage *const lineage[2], tdi_storage *storage,
                                    int64_t start);

#endif
