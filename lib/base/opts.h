#ifndef TDI_BASE_OPTS_H
#define TDI_BASE_OPTS_H

#include "base/error.h"

/* These are for structs that start with a `struct_size`. `last` is the field that ended one when it
 * was first released, and stays so when others are added: a smaller size is the caller's slip. */
#define TDI_SIZE_TO(sized, last)                                                                   \
    (offsetof(__typeof__(*(sized)), last) + sizeof(__typeof__((sized)->last)))

tdict_status tdi_size_check(const void *sized, size_t least);
#define TDI_SIZE_CHECK(sized, last) tdi_size_check(sized, TDI_SIZE_TO(sized, last))

/* Copy the fields that caller and library both know. Those that the caller lacks become zero; those
 * that the library lacks must be zero, and are refused after the copy. `opts` may be NULL. */
tdict_status tdi_opts_read(void *known, size_t known_size, const void *opts, size_t least);
#define TDI_OPTS_READ(known, opts, last)                                                           \
    tdi_opts_read(known, sizeof *(known), opts, TDI_SIZE_TO(known, last))

/* The reverse, once the size has been checked. `out` keeps that, and its unknown fields get zero.
 */
void tdi_fill_in(void *out, const void *known, size_t known_size);

tdict_status tdi_refuse_flags(uint32_t flags);

static inline tdict_status tdi_flags_check(uint32_t flags, unsigned allowed)
{
    return TDI_UNLIKELY(flags & ~allowed) ? tdi_refuse_flags(flags & ~allowed) : TDICT_OK;
}

#endif
