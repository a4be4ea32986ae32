/* Whole writes, each of which is one transaction. */
#ifndef TDI_DICT_WRITE_WRITE_H
#define TDI_DICT_WRITE_WRITE_H

#include "dict/write/txn.h"

#include <tdict/binding.h>
#include <tdict/write.h>

/* Broadcast `value`, a leaf or non-tensor, into the entry at `key`. `map` may be NULL. */
tdict_status tdi_write_entry(tdict *td, const tdi_map *map, tdict_key key, const tdi_leaf *value,
                             bool same_rank);

/* Copy between two dicts, each seen through a map that may be NULL. */
tdict_status tdi_write_dict(const tdict *dst, const tdi_map *dst_map, const tdict *src,
                            const tdi_map *src_map, bool skip_missing);

/* Fill every leaf where `mask`, over the leading batch dims, equals `wanted`. */
tdict_status tdi_fill_where(tdict *td, const tdict_array *mask, bool wanted, tdict_scalar value);

/* tdict_plan_run(), leaving a GPU's part running unless `async` is NULL. */
struct tdi_async;
tdict_status tdi_plan_run_on(tdict_plan *plan, const int64_t *dst_rows, const int64_t *src_rows,
                             int64_t count, struct tdi_async *async);

/* tdict_set_at_() and tdict_update_at_(), with flags that have been checked. `index` and `gil` may
 * be NULL. The GIL is released only by a write that adds keys. */
tdict_status tdi_write_array(tdict *td, tdict_key key, const tdict_array *value,
                             const tdict_idx *index, uint32_t flags);
tdict_status tdi_write_entries(tdict *td, const tdict *src, const tdict_idx *index, uint32_t flags,
                               const tdict_gil *gil);

tdict_status tdi_check_update_flags(uint32_t flags, const tdict_idx *index);

/* Put such a write, less any keys to add, in an empty transaction. `dense` may get a copy of `src`,
 * which must last until the commit. */
tdict_status tdi_txn_update(tdi_txn *txn, const tdict *td, const tdi_map *map, const tdict *src,
                            uint32_t flags, tdict **dense);

/* With TDICT_ADD_MISSING or TDICT_BIND_MISSING. */
tdict_status tdi_write_adding(tdict *td, const tdi_map *map, const tdict *src, uint32_t flags,
                              const tdict_gil *gil);

static inline tdict_status tdi_gil_check(const tdict_gil *gil)
{
    bool is_whole = gil && gil->release && gil->acquire;
    return is_whole ? TDICT_OK : tdi_fail(TDICT_E_ARG, "'gil' needs both of its callbacks");
}

/* The status of `call`, which is made while a binding's other threads run. */
#define TDI_WITHOUT_GIL(gil, call)                                                                 \
    __extension__({                                                                                \
        void *released_ = (gil)->release();                                                        \
        tdict_status result_ = (call);                                                             \
        int errno_ = errno;                                                                        \
        (gil)->acquire(released_);                                                                 \
        errno = errno_;                                                                            \
        result_;                                                                                   \
    })

#endif
