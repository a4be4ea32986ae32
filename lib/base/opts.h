#ifndef TDI_OPTS_H
#define TDI_OPTS_H

#include "base/error.h"

/* Copy the fields that caller and library both know. Those that the caller lacks become zero; those
 * that the library lacks must be zero. `opts` may be NULL. */
tdict_status tdi_opts_read(void *known, size_t known_size, const void *opts);

static inline tdict_status tdi_flags_check(unsigned flags, unsigned allowed)
{
    if (TDI_UNLIKELY(flags & ~allowed))
        return tdi_fail(TDICT_E_ARG, "flags 0x%x do not apply to this call", flags & ~allowed);
    return TDICT_OK;
}

#endif
