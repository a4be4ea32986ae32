/* The memory that a dict's leaves lie in, for paging advice. */
#ifndef TDI_DICT_BACKING_EXTENTS_H
#define TDI_DICT_BACKING_EXTENTS_H

#include "dict/core/handle.h"
#include "storage/paging.h"

typedef void tdi_extent_fn(const tdi_storage *storage, char *start, int64_t size);

/* Call `visit` on the span of each leaf, or of each of its picks. `map` may be NULL. */
tdict_status tdi_each_extent(const tdict *td, const tdi_map *map, tdi_extent_fn *visit);

/* Whether the files behind `td` are too large to stay in RAM. Reading random rows of such files one
 * page fault at a time leaves the disk mostly idle, so each row is worth a tdi_prefetch_range(). */
bool tdi_exceeds_memory(const tdict *td);

#endif
