#ifndef TDI_DICT_WRITE_WRITE_H
#define TDI_DICT_WRITE_WRITE_H

#include "dict/core/handle.h"
#include "dict/core/leaf.h"

#include <tdict/write.h>

/* Broadcast `value`, a leaf or non-tensor, into the entry at `key`. `map` may be NULL. */
tdict_status tdi_write_entry(tdict *td, const tdi_map *map, tdict_key key, const tdi_leaf *value,
                             bool same_rank);

/* Plan and run a copy between two dicts, each seen through a map that may be NULL. */
tdict_status tdi_write_dict(const tdict *dst, const tdi_map *dst_map, const tdict *src,
                            const tdi_map *src_map, bool skip_missing);

/* Fill every leaf where `mask`, over the leading batch dims, equals `wanted`. */
tdict_status tdi_fill_where(tdict *td, const tdict_array *mask, bool wanted, tdict_scalar value);

/* tdict_plan_run(), leaving a GPU's part running unless `lane` is NULL. */
struct tdi_async;
tdict_status tdi_plan_run_on(tdict_plan *plan, const int64_t *dst_rows, const int64_t *src_rows,
                             int64_t count, struct tdi_async *lane);

/* With this flag, a cast that would lose a value is refused where it goes through an index array or
 * mask. PyTorch casts nothing there. */
enum { TDI_KEEP_PICKED_VALUES = 1 << 30 };

/* tdict_set_at_() and tdict_update_at_(), which take that flag too. `index` may be NULL. */
tdict_status tdi_write_array(tdict *td, tdict_key key, const tdict_array *value,
                             const tdict_idx *index, uint32_t flags);
tdict_status tdi_write_entries(tdict *td, const tdict *src, const tdict_idx *index, uint32_t flags);

#endif
