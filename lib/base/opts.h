/* Structs that grow from release to release, and checks of flags. */
#ifndef TDI_BASE_OPTS_H
#define TDI_BASE_OPTS_H

#include "base/error.h"

/* For structs that start with a `struct_size`. `last` is the struct's last field in its first
 * release, even after others are added: a smaller size is the caller's mistake. */
#define TDI_SIZE_TO(sized, last)                                                                   \
    (offsetof(__typeof__(*(sized)), last) + sizeof(__typeof__((sized)->last)))

tdict_status tdi_size_check(const void *sized, size_t least);
#define TDI_SIZE_CHECK(sized, last) tdi_size_check(sized, TDI_SIZE_TO(sized, last))

/* Copy the fields that caller and library both know. Those that the caller lacks become zero; those
 * that the library lacks must be zero, and are refused after the copy. `opts` may be NULL. */
tdict_status tdi_opts_read(void *known, size_t known_size, const void *opts, size_t least);
#define TDI_OPTS_READ(known, opts, last)                                                           \
    tdi_opts_read(known, sizeof *(known), opts, TDI_SIZE_TO(known, last))

/* Copy `known` to a caller's struct whose size has been checked. `out` keeps its `struct_size`, and
 * fields that the library does not know become zero. */
void tdi_opts_write(void *out, const void *known, size_t known_size);

tdict_status tdi_refuse_flags(uint32_t flags);

static inline tdict_status tdi_flags_check(uint32_t flags, unsigned allowed)
{
    return TDI_UNLIKELY(flags & ~allowed) ? tdi_refuse_flags(flags & ~allowed) : TDICT_OK;
}

#endif
