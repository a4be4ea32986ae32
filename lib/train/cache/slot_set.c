#include "train/cache/slot_set.h"

static int64_t words_for(int64_t bits)
{
    return bits > 64 ? (bits + 63) / 64 : 1;
}

int64_t tdi_slot_set_bytes(int64_t slots)
{
    int64_t words = words_for(slots);
    return words * (int64_t)sizeof(uint64_t) + (words > 1 ? tdi_slot_set_bytes(words) : 0);
}

tdi_slot_set tdi_slot_set_in(void *zeros, int64_t slots)
{
    tdi_slot_set set = {.layers = 1, .layer = {zeros}};
    for (int64_t words = words_for(slots); words > 1; words = words_for(words), set.layers++)
        set.layer[set.layers] = set.layer[set.layers - 1] + words;
    return set;
}

void tdi_slot_set_add(tdi_slot_set *set, int64_t slot)
{
    set->count++;
    uint64_t bit = (uint64_t)slot;
    for (int layer = 0; layer < set->layers; layer++, bit /= 64)
        set->layer[layer][bit / 64] |= (uint64_t)1 << bit % 64;
}

static void clear_from(tdi_slot_set *set, int layer, uint64_t bit)
{
    for (; layer < set->layers; layer++, bit /= 64)
        if ((set->layer[layer][bit / 64] &= ~((uint64_t)1 << bit % 64)))
            return;
}

void tdi_slot_set_remove(tdi_slot_set *set, int64_t slot)
{
    set->count--;
    clear_from(set, 0, (uint64_t)slot);
}

void tdi_slot_set_take(tdi_slot_set *set, int64_t count, int64_t *slots)
{
    set->count -= count;
    for (const int64_t *end = slots + count; slots < end;) {
        int64_t at = 0;
        for (int layer = set->layers - 1; layer > 0; layer--)
            at = at * 64 + __builtin_ctzll(set->layer[layer][at]);
        uint64_t word = set->layer[0][at];
        for (; word && slots < end; word &= word - 1)
            *slots++ = at * 64 + __builtin_ctzll(word);
        set->layer[0][at] = word;
        if (!word)
            clear_from(set, 1, (uint64_t)at);
    }
}
