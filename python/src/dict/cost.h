/* What a call will cost, found in time that follows the part of the dict that it reaches. */
#ifndef PYTDICT_DICT_COST_H
#define PYTDICT_DICT_COST_H

#include "gil.h"

/* The bytes of one entry, or with TDICT_ROOT of all, in the rows at `index`, which may be NULL.
 * ALWAYS_LARGE on a GPU. Whatever is wrong with the arguments is left for the call to find. */
int64_t entry_cost(const tdict *td, tdict_key key, const tdict_idx *index);

/* The same for the entries that `src` has too. */
int64_t update_cost(const tdict *td, const tdict *src, const tdict_idx *index);

/* WORK(), without its look at every leaf's device, as `cost` has counted that. */
#define WORK_AT(cost, dicts, count, call)                                                          \
    (is_large(cost) ? WORK(ALWAYS_LARGE, dicts, count, call) : (call))

#endif
