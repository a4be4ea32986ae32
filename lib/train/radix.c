#include "train/radix.h"

#include "base/compiler.h"

#include <string.h>

enum { FEW = 32, WIDEST_DIGIT = 12 };

static void insertion_sort(uint64_t *words, uint32_t count, int low)
{
    for (uint32_t i = 1; i < count; i++)
        for (uint32_t at = i; at && words[at - 1] >> low > words[at] >> low; at--)
            TDI_SWAP(words[at - 1], words[at]);
}

static void sort_by_digit(const uint64_t *from, uint64_t *to, uint32_t count, int shift, int width)
{
    uint32_t starts[1 << WIDEST_DIGIT], mask = (1u << width) - 1;
    memset(starts, 0, sizeof *starts << width);
    for (uint32_t i = 0; i < count; i++) {
        __builtin_prefetch(&to[i]); /* in order now, as the last loop writes at random */
        starts[from[i] >> shift & mask]++;
    }
    for (uint32_t digit = 0, sum = 0; digit <= mask; digit++) {
        uint32_t these = starts[digit];
        starts[digit] = sum;
        sum += these;
    }
    for (uint32_t i = 0; i < count; i++)
        to[starts[from[i] >> shift & mask]++] = from[i];
}

uint64_t *tdi_radix_sort(uint64_t *words, uint64_t *spare, uint32_t count, int low)
{
    if (count <= FEW)
        return insertion_sort(words, count, low), words;
    uint64_t varying = 0;
    for (uint32_t i = 1; i < count; i++)
        varying |= words[i] ^ words[0];
    if (!(varying >>= low))
        return words;
    /* As few digits as will do, of equal width, and with no more values than there are words. */
    int first = low + __builtin_ctzll(varying), end = low + 64 - __builtin_clzll(varying);
    int widest = TDI_MIN(31 - __builtin_clz(count), WIDEST_DIGIT);
    int digits = (end - first + widest - 1) / widest, width = (end - first + digits - 1) / digits;
    for (int shift = first; shift < end; shift += width) {
        sort_by_digit(words, spare, count, shift, width);
        TDI_SWAP(words, spare);
    }
    return words;
}
