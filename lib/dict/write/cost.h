/* Estimating a write's cost, in time proportional to the part of the dict that it reaches. */
#ifndef TDI_DICT_WRITE_COST_H
#define TDI_DICT_WRITE_COST_H

#include <tdict/index.h>

/* The bytes of one entry, or with TDICT_ROOT of all, in the rows at `index`. With `src`, only of
 * the entries that it has too. Both may be NULL. It is INT64_MAX on a GPU. Whatever is wrong with
 * the arguments is left for the write to find. */
int64_t tdi_write_cost(const tdict *td, tdict_key key, const tdict_idx *index, const tdict *src);

#endif
