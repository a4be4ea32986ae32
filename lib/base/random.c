#include "base/random.h"

#include "base/wait.h"

#include <sys/random.h>
#include <unistd.h>

uint64_t tdi_entropy(void)
{
    uint64_t bits;
    if (getrandom(&bits, sizeof bits, GRND_NONBLOCK) == sizeof bits)
        return bits;
    return tdi_seed_for((uint64_t)tdi_now(), (uint64_t)getpid());
}

/* A Feistel network over fewer bits favours some orders. */
enum { FEWEST_BITS = 8, DOUBLE_ROUNDS = 3 };

int tdi_scramble_bits(int64_t count)
{
    return count <= 1 << FEWEST_BITS ? FEWEST_BITS : 64 - __builtin_clzll((uint64_t)count - 1);
}

int64_t tdi_scramble(uint64_t key, int bits, int64_t position)
{
    int low_bits = bits / 2, high_bits = bits - low_bits;
    uint64_t low = (uint64_t)position & ((1ull << low_bits) - 1);
    uint64_t high = (uint64_t)position >> low_bits;
    for (int round = 0; round < DOUBLE_ROUNDS; round++) {
        high ^= tdi_mix((key += TDI_GOLDEN_GAMMA) ^ low) >> (64 - high_bits);
        low ^= tdi_mix((key += TDI_GOLDEN_GAMMA) ^ high) >> (64 - low_bits);
    }
    return (int64_t)(high << low_bits | low);
}

/* Following a cycle until it comes back into range keeps the map one-to-one. */
int64_t tdi_shuffled(uint64_t key, int64_t count, int64_t position)
{
    int bits = tdi_scramble_bits(count);
    do
        position = tdi_scramble(key, bits, position);
    while (position >= count);
    return position;
}
