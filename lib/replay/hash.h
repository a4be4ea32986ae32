/* A quick hash of bytes, for checksums of rows and for finding frames. Files depend on it. */
#ifndef TDI_REPLAY_HASH_H
#define TDI_REPLAY_HASH_H

#include "base/compiler.h"
#include "base/random.h"

/* The step of wyhash. With a key for each place in a row, no step waits for the one before. */
TDI_INLINE uint64_t tdi_hash_pair(uint64_t a, uint64_t b, uint64_t key)
{
    __extension__ unsigned __int128 product = (unsigned __int128)(a ^ key) * (b ^ ~key << 1);
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

TDI_INLINE uint64_t tdi_load_word(const char *bytes, size_t size)
{
    uint64_t word = 0;
    memcpy(&word, bytes, size);
    return word;
}

/* The two words of a last, or a short, piece overlap. */
TDI_INLINE uint64_t tdi_hash_bytes(const char *bytes, size_t size, uint64_t key)
{
    if (size < 4)
        return size ? tdi_hash_pair(tdi_load_word(bytes, 1) << 8 |
                                        tdi_load_word(bytes + size / 2, 1),
                                    tdi_load_word(bytes + size - 1, 1), key)
                    : 0;
    if (size < 8)
        return tdi_hash_pair(tdi_load_word(bytes, 4), tdi_load_word(bytes + size - 4, 4), key);
    uint64_t sum = 0;
    size_t at = 0;
    for (; at + 16 < size; at += 16, key += TDI_GOLDEN_GAMMA)
        sum += tdi_hash_pair(tdi_load_word(bytes + at, 8), tdi_load_word(bytes + at + 8, 8), key);
    return sum + tdi_hash_pair(tdi_load_word(bytes + TDI_MIN(at, size - 8), 8),
                               tdi_load_word(bytes + size - 8, 8), key);
}

#endif
