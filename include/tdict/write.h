/** @file
 * Writing values into the storage that a dict already has. A locked dict allows all of it, except
 * adding keys.
 *
 * Each call checks everything before it writes a byte, and where source and destination overlap the
 * result is that of copying through a temporary.
 *
 * Values are converted as PyTorch converts them: floats truncate toward zero, integers wrap,
 * non-zero and NaN are true, and complex numbers lose their imaginary part. Shapes broadcast from
 * the right as in NumPy, except that a source's batch dims are never matched with the destination's
 * feature dims.
 */
#ifndef TDICT_WRITE_H
#define TDICT_WRITE_H

#include <tdict/index.h>

TDICT_BEGIN_DECLS

/** Copy @p value into a leaf. Its shape must start with the batch size. */
TDICT_API tdict_status tdict_set_(tdict *td, tdict_key key, const tdict_array *value);

/** Copy @p value, of any shape that broadcasts, into the indexed part of a leaf. */
TDICT_API tdict_status tdict_set_at_(tdict *td, tdict_key key, const tdict_array *value,
                                     tdict_idx index);

/** Copy every entry of @p src into the entry of @p td with the same key; others are left alone. To
 *  copy only some keys, pass tdict_select() of the source.
 *  @param flags  A key that @p td lacks is TDICT_E_KEY, unless this is TDICT_SKIP_MISSING,
 *                TDICT_ADD_MISSING or TDICT_BIND_MISSING. With the last, the new entries share the
 *                memory of @p src, unless @p td is a sub-dict or on another device and so needs
 *                copies. Keys are added only if the whole write succeeds. */
TDICT_API tdict_status tdict_update_(tdict *td, const tdict *src, uint32_t flags);

/** tdict_update_() on the indexed part of @p td. In a lazy stack, TDICT_ADD_MISSING adds keys only
 *  to the members that the index reaches. TDICT_BIND_MISSING is refused. */
TDICT_API tdict_status tdict_update_at_(tdict *td, const tdict *src, tdict_idx index,
                                        uint32_t flags);

/** tdict_update_() with no flags. */
TDICT_API tdict_status tdict_copy_(tdict *td, const tdict *src);

/** Fill a leaf, or every leaf under a nested dict or under TDICT_ROOT. A value outside a leaf's
 *  range is TDICT_E_DTYPE, though -1 fills an unsigned leaf with its largest value. */
TDICT_API tdict_status tdict_fill_(tdict *td, tdict_key key, tdict_scalar value);

/** Zero every leaf at every depth. Non-tensor entries stay. */
TDICT_API tdict_status tdict_zero_(tdict *td);

/** Fill every leaf where @p mask, a TDICT_BOOL array over the leading batch dims, is true. */
TDICT_API tdict_status tdict_masked_fill_(tdict *td, const tdict_array *mask, tdict_scalar value);

/** A copy of rows between two dicts, matched and checked once and run many times. */
typedef struct tdict_plan tdict_plan;

/** Prepare to copy rows (positions along batch dim 0) of @p src into rows of @p dst. A dict with no
 *  batch dims is one row. If the structure of either changes, or a leaf moves, the next run
 *  prepares again. One thread at a time may run a plan.
 *  @param flags  0 or TDICT_SKIP_MISSING. */
TDICT_API tdict_status tdict_plan_new(tdict *dst, const tdict *src, uint32_t flags,
                                      tdict_plan **out);

/** `dst[dst_rows[i]] = src[src_rows[i]]` for i below @p count; NULL rows stand for 0, 1, 2, ...
 *  Between dense dicts of leaves that do not overlap, this looks up no key, and allocates only when
 *  @p count exceeds both every earlier count and min(rows of the shorter dict, 4096). */
TDICT_API tdict_status tdict_plan_run(tdict_plan *plan, const int64_t *dst_rows,
                                      const int64_t *src_rows, int64_t count);

/** Drop @p plan. NULL is fine. */
TDICT_API void tdict_plan_release(tdict_plan *plan);

TDICT_END_DECLS

#endif
