#include "kernel/simd/isa.h"

#include "base/utf8.h"

#include <string.h>
#include <tdict/runtime.h>

/* Best first. */
static const tdi_simd *const built[] = {
#if defined(__x86_64__)
    &tdi_isa_avx512,
    &tdi_isa_avx2,
#elif defined(__aarch64__)
    &tdi_isa_neon,
#endif
    &tdi_isa_portable,
    NULL,
};

static const tdi_simd *_Atomic current;
static atomic_bool was_named;

/* The kernels called `name`, if this CPU runs them. */
static const tdi_simd *find(const char *name)
{
    for (size_t i = 0; built[i]; i++)
        if (strcmp(name, built[i]->name) == 0 && built[i]->supported())
            return built[i];
    return NULL;
}

static const tdi_simd *best(void)
{
    for (size_t i = 0; built[i]; i++)
        if (built[i]->supported())
            return built[i];
    return &tdi_isa_portable;
}

const tdi_simd *tdi_isa_current(void)
{
    const tdi_simd *isa = atomic_load_explicit(&current, memory_order_relaxed);
    if (TDI_UNLIKELY(!isa)) {
        const char *name = getenv("TDICT_ISA");
        isa = name ? find(name) : NULL;
        was_named = isa != NULL;
        if (!isa)
            isa = best();
        current = isa;
    }
    return isa;
}

/* On these Xeons a core streams more slowly than it writes through the cache. Streaming
 * still spares the memory a read of each line, which counts once enough cores are at it. */
static bool streaming_is_slow(void)
{
#ifdef __x86_64__
    enum { MOST_THREADS = 8 };
    bool is_such = __builtin_cpu_is("skylake-avx512");
#if __GNUC__ != 8 /* which has that one name for both */
    is_such = is_such || __builtin_cpu_is("cascadelake");
#endif
    return is_such && tdict_threads() <= MOST_THREADS;
#else
    return false;
#endif
}

const tdi_simd *tdi_isa_for_streaming(void)
{
    const tdi_simd *isa = tdi_isa_current();
    return !was_named && streaming_is_slow() ? &tdi_isa_portable : isa;
}

tdict_status tdict_set_isa(const char *name)
{
    const tdi_simd *isa = name ? find(name) : NULL;
    if (name && !isa)
        return tdi_fail(TDICT_E_UNSUPPORTED, "this CPU has no kernels called %s; its best are '%s'",
                        TDI_QUOTE(name, strlen(name)), best()->name);
    was_named = isa != NULL;
    current = isa;
    return TDICT_OK;
}

const char *tdict_isa(void)
{
    return tdi_isa_current()->name;
}
