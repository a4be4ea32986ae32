/* Storage for the literal macros in C++, where a temporary dies with its statement. C gives each
 * literal one object in each call of its function. So does this table, which knows the literal by
 * the address of its code, and the call by the address of the temporary. Threads have different
 * stacks, and so never share such an entry.
 *
 * C++ programs also return shapes and keys, and put them in containers. A program has few different
 * ones, so those are interned: they are known by their value, and never change. */
#include "base/random.h"
#include "base/wait.h"

#include <string.h>
#include <tdict/types.h>

enum { BUCKET_BITS = 13, MOST_INTERNED = 1 << 14 };

/* Lookups pass through other threads' entries, so what is written often has its own cache lines. */
typedef struct literal {          // NOLINT(*.Padding)
    const void *site, *temporary; /* NULL if it is interned */
    size_t bytes;
    struct literal *next;
    _Alignas(TDI_FALSE_SHARING) char value[];
} literal;

static literal *_Atomic buckets[1 << BUCKET_BITS];

static literal *_Atomic *bucket_for(uint64_t hash)
{
    return &buckets[hash * TDI_GOLDEN_GAMMA >> (64 - BUCKET_BITS)];
}

static const void *add(literal *_Atomic *bucket, const void *site, const void *temporary,
                       size_t bytes)
{
    literal *it =
        aligned_alloc(TDI_FALSE_SHARING, TDI_ROUND_UP(sizeof *it + bytes, TDI_FALSE_SHARING));
    if (!it)
        return NULL;
    *it = (literal){site, site ? temporary : NULL, bytes, *bucket};
    memcpy(it->value, temporary, bytes);
    while (!atomic_compare_exchange_weak(bucket, &it->next, it))
        continue;
    return it->value;
}

/* NULL once there are too many. */
static const void *intern(const char *value, size_t bytes)
{
    static atomic_int count;
    uint64_t hash = 0;
    for (size_t at = 0; at + sizeof hash <= bytes; at += sizeof hash) {
        uint64_t word;
        memcpy(&word, value + at, sizeof word);
        hash = (hash + word) * TDI_GOLDEN_GAMMA + 1;
    }
    literal *_Atomic *bucket = bucket_for(hash);
    for (const literal *it = *bucket; it; it = it->next)
        if (!it->site && it->bytes == bytes && memcmp(it->value, value, bytes) == 0)
            return it->value;
    if (count >= MOST_INTERNED)
        return NULL;
    count++;
    return add(bucket, NULL, value, bytes);
}

TDI_NOINLINE const void *tdict_keep_literal_(const void *temporary, size_t bytes, bool by_value)
{
    const void *interned = by_value ? intern(temporary, bytes) : NULL;
    if (interned)
        return interned;
    const void *site = __builtin_return_address(0);
    literal *_Atomic *bucket = bucket_for((uint64_t)(uintptr_t)site * 31 + (uintptr_t)temporary);
    for (literal *it = *bucket; it; it = it->next)
        if (it->site == site && it->temporary == temporary && it->bytes == bytes)
            return memcpy(it->value, temporary, bytes);
    /* Without memory, the temporary still serves the call that it was written in. */
    const void *kept = add(bucket, site, temporary, bytes);
    return kept ? kept : temporary;
}
