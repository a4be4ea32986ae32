/* Storage for the literal macros in C++, where a temporary dies with its statement. C gives each
 * literal one object in each call of its function. So does this table, which knows the literal by
 * the address of its code, and the call by the address of the temporary. Threads have different
 * stacks, and so never share an entry. */
#include "base/wait.h"

#include <string.h>
#include <tdict/types.h>

enum { BUCKET_BITS = 12 };

/* Lookups pass through other threads' entries, so what is written often has its own cache lines. */
typedef struct literal { // NOLINT(*.Padding)
    const void *site, *temporary;
    size_t bytes;
    struct literal *next;
    _Alignas(TDI_APART) char value[];
} literal;

static literal *_Atomic buckets[1 << BUCKET_BITS];

static literal *add(literal *_Atomic *bucket, const void *site, const void *temporary, size_t bytes)
{
    literal *it = aligned_alloc(TDI_APART, TDI_ROUND_UP(sizeof *it + bytes, TDI_APART));
    if (!it)
        return NULL;
    *it = (literal){.site = site, .temporary = temporary, .bytes = bytes, .next = *bucket};
    while (!atomic_compare_exchange_weak(bucket, &it->next, it))
        continue;
    return it;
}

TDI_NOINLINE const void *tdict_keep_literal_(const void *temporary, size_t bytes)
{
    const void *site = __builtin_return_address(0);
    uint64_t hash = ((uint64_t)(uintptr_t)site * 31 + (uintptr_t)temporary) * 0x9E3779B97F4A7C15u;
    literal *_Atomic *bucket = &buckets[hash >> (64 - BUCKET_BITS)];
    literal *it = *bucket;
    while (it && (it->site != site || it->temporary != temporary || it->bytes != bytes))
        it = it->next;
    /* Without memory, the temporary still serves the call that it was written in. */
    if (!it && !(it = add(bucket, site, temporary, bytes)))
        return temporary;
    return memcpy(it->value, temporary, bytes);
}
