#include "base/opts.h"

#include <string.h>
#include <tdict/runtime.h>

enum { MAX_OPTS_BYTES = 4096 };

tdict_status tdi_opts_read(void *known, size_t known_size, const void *opts)
{
    memset(known, 0, known_size);
    if (!opts)
        return TDICT_OK;
    uint32_t size;
    memcpy(&size, opts, sizeof size);
    if (size < sizeof size || size > MAX_OPTS_BYTES)
        return tdi_fail(TDICT_E_ARG, "options have struct_size %u; set it to their sizeof", size);
    for (size_t at = known_size; at < size; at++)
        if (((const char *)opts)[at])
            return tdi_fail(TDICT_E_UNSUPPORTED, "an option is set that libtdict %s does not know",
                            TDICT_VERSION);
    memcpy(known, opts, TDI_MIN(size, known_size));
    return TDICT_OK;
}

const char *tdict_version(void)
{
    return TDICT_VERSION;
}
