/* Laying all the leaves of a skeleton in one piece of storage. */
#ifndef TDI_DICT_ARENA_ARENA_H
#define TDI_DICT_ARENA_ARENA_H

#include "base/buffer.h"
#include "dict/core/handle.h"

/* Give each entry of a skeleton its offset. `head` gets all that comes before the data. */
tdict_status tdi_arena_lay_out(tdict *skeleton, const tdict_place *where, tdi_buffer *head,
                               int64_t *size);

/* Give a skeleton its storage at `place`, which may be NULL. Leaves may be dirty unless `zeroed`. A
 * segment or file ends in a hole of `tail` bytes that no entry uses. */
tdict_status tdi_arena_new_with_tail(tdict *skeleton, const tdict_place *place, bool zeroed,
                                     int64_t tail, tdi_storage **out);

static inline tdict_status tdi_arena_new(tdict *skeleton, const tdict_place *place, bool zeroed,
                                         tdi_storage **out)
{
    return tdi_arena_new_with_tail(skeleton, place, zeroed, 0, out);
}

/* The same, with storage of `size` bytes from `provide`. `where` has been through
 * tdi_place_read(). */
typedef tdict_status tdi_provide_fn(void *context, const tdict_place *where, int64_t size,
                                    tdi_storage **out);
tdict_status tdi_arena_new_by(tdict *skeleton, const tdict_place *where, tdi_provide_fn *provide,
                              void *context, tdi_storage **out);

/* Record in `arena` where the leaves of `td`, which was laid out in it, are followed by padding.
 * This is only an optimization, so it cannot fail. */
void tdi_arena_record_padding(const tdict *td, tdi_storage *arena);

/* Once it is filled: give the arena its name, and lock a dict that others can see. */
tdict_status tdi_arena_publish(tdict *td, tdi_storage *arena);

/* Make a new dict keep its arena alive even if it has no leaves. Apart from the leaves, only the
 * caller may have a reference to the arena. */
void tdi_arena_hold(tdict *td, tdi_storage *arena);

#endif
