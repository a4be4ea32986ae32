#include "kernel/isa.h"

#include "base/utf8.h"

#include <string.h>
#include <tdict/runtime.h>

/* Best first. */
static const tdi_isa *const built[] = {
#if defined(__x86_64__)
    &tdi_isa_avx512,
    &tdi_isa_avx2,
#elif defined(__aarch64__)
    &tdi_isa_neon,
#endif
    &tdi_isa_portable,
    NULL,
};

static const tdi_isa *_Atomic current;

/* The kernels called `name`, if this CPU runs them. */
static const tdi_isa *find(const char *name)
{
    for (size_t i = 0; built[i]; i++)
        if (strcmp(name, built[i]->name) == 0 && built[i]->supported())
            return built[i];
    return NULL;
}

static const tdi_isa *best(void)
{
    for (size_t i = 0; built[i]; i++)
        if (built[i]->supported())
            return built[i];
    return &tdi_isa_portable;
}

const tdi_isa *tdi_isa_current(void)
{
    const tdi_isa *isa = atomic_load_explicit(&current, memory_order_relaxed);
    if (TDI_UNLIKELY(!isa)) {
        const char *name = getenv("TDICT_ISA");
        isa = name ? find(name) : NULL;
        if (!isa)
            isa = best();
        current = isa;
    }
    return isa;
}

tdict_status tdict_set_isa(const char *name)
{
    const tdi_isa *isa = name ? find(name) : NULL;
    if (name && !isa)
        return tdi_fail(TDICT_E_UNSUPPORTED, "this CPU has no kernels called %s; its best are '%s'",
                        TDI_QUOTE(name, strlen(name)), best()->name);
    current = isa;
    return TDICT_OK;
}

const char *tdict_isa(void)
{
    return tdi_isa_current()->name;
}
