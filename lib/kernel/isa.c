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
};

static const tdi_isa *_Atomic current;

/* The kernels called `name`, or the best for NULL, if this CPU runs them. */
static const tdi_isa *find(const char *name)
{
    for (size_t i = 0; i < TDI_COUNT(built); i++)
        if ((!name || strcmp(name, built[i]->name) == 0) && built[i]->supported())
            return built[i];
    return NULL;
}

const tdi_isa *tdi_isa_current(void)
{
    const tdi_isa *isa = atomic_load_explicit(&current, memory_order_relaxed);
    if (TDI_UNLIKELY(!isa)) {
        isa = find(getenv("TDICT_ISA"));
        if (!isa)
            isa = find(NULL);
        current = isa;
    }
    return isa;
}

tdict_status tdict_set_isa(const char *name)
{
    const tdi_isa *isa = name ? find(name) : NULL;
    if (name && !isa)
        return tdi_fail(TDICT_E_UNSUPPORTED, "this CPU has no kernels called %s; its best are '%s'",
                        TDI_QUOTE(name, strlen(name)), find(NULL)->name);
    current = isa;
    return TDICT_OK;
}

const char *tdict_isa(void)
{
    return tdi_isa_current()->name;
}
