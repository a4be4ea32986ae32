#include "base/opts.h"

#include <string.h>
#include <tdict/runtime.h>

enum { MAX_OPTS_BYTES = 4096 };

static uint32_t size_of(const void *sized)
{
    uint32_t size;
    memcpy(&size, sized, sizeof size);
    return size;
}

tdict_status tdi_size_check(const void *sized, size_t least)
{
    uint32_t size = size_of(sized);
    if (size < least || size > MAX_OPTS_BYTES)
        return tdi_fail(TDICT_E_ARG,
                        "no release has had struct_size %u; set it to the struct's sizeof", size);
    return TDICT_OK;
}

tdict_status tdi_opts_read(void *known, size_t known_size, const void *opts, size_t least)
{
    memset(known, 0, known_size);
    if (!opts)
        return TDICT_OK;
    TDI_TRY(tdi_size_check(opts, least));
    uint32_t size = size_of(opts);
    memcpy(known, opts, TDI_MIN(size, known_size));
    memcpy(known, &(uint32_t){(uint32_t)known_size}, sizeof size); /* so it can be read again */
    for (size_t at = known_size; at < size; at++)
        if (((const char *)opts)[at])
            return tdi_fail(TDICT_E_UNSUPPORTED, "an option is set that libtdict %s does not know",
                            TDICT_VERSION);
    return TDICT_OK;
}

void tdi_opts_write(void *out, const void *known, size_t known_size)
{
    uint32_t size = size_of(out);
    memset(out, 0, size);
    memcpy(out, known, TDI_MIN(size, known_size));
    memcpy(out, &size, sizeof size);
}

tdict_status tdi_refuse_flags(uint32_t flags)
{
    static const char *const by_bit[] = {
        "TDICT_SKIP_MISSING",   "TDICT_ADD_MISSING", "TDICT_INCLUDE_NESTED", "TDICT_LEAVES_ONLY",
        "TDICT_REPLACE",        "TDICT_NO_REPLACE",  "TDICT_SPARSE",         "TDICT_NO_WRITE",
        "TDICT_NO_SHUFFLE",     "TDICT_DROP_LAST",   "TDICT_SKIP_PICKLES",   "TDICT_VERIFY",
        "TDICT_STRUCTURE_ONLY", "TDICT_DEFLATE",     "TDICT_AS_RAGGED",      "TDICT_ALIGN",
        "TDICT_BIND_MISSING",   "TDICT_SAFE_CAST",   "TDICT_WILL_REOPEN",    "TDICT_NO_OVERLAP"};
    if (flags >> TDI_COUNT(by_bit))
        return tdi_fail(TDICT_E_UNSUPPORTED, "flags 0x%x have one that libtdict %s does not know",
                        flags, TDICT_VERSION);
    return tdi_fail(TDICT_E_ARG, "%s is not among the flags that this call takes",
                    by_bit[__builtin_ctz(flags)]);
}

const char *tdict_version(void)
{
    return TDICT_VERSION;
}
