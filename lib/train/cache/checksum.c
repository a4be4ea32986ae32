#include "train/cache/checksum.h"

#include "base/threads.h"
#include "dict/core/lookup.h"

#include <tdict/copy.h>

enum { TASK_BYTES = 128 << 10, ROWS_AHEAD = 8, PAGES_AHEAD = 24, BYTES_AHEAD = 512, STEP = 16 };

/* Each step folds a 128-bit product, as wyhash does. */
static uint64_t mix(uint64_t sum, const char *bytes)
{
    uint64_t words[2];
    memcpy(words, bytes, sizeof words);
    __uint128_t product = (__uint128_t)(words[0] ^ 0xE7037ED1A0B428DBu) * (words[1] ^ sum);
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

static uint64_t checksum(uint64_t sum, const char *row, int64_t size)
{
    uint64_t lanes[2] = {sum ^ 0xA0761D6478BD642Fu, sum ^ 0x8EBC6AF09C88C6E3u};
    for (; size >= 2 * STEP; size -= 2 * STEP, row += 2 * STEP) {
        lanes[0] = mix(lanes[0], row);
        lanes[1] = mix(lanes[1], row + STEP);
    }
    if (size) {
        char rest[2 * STEP] = {0};
        memcpy(rest, row, (size_t)size);
        lanes[0] = mix(lanes[0], rest);
        lanes[1] = mix(lanes[1], rest + STEP);
    }
    return mix(0x589965CC75374CC3u, (const char *)lanes);
}

typedef struct leaf_rows {
    const char *data;
    int64_t stride, size;
    const int64_t *rows; /* NULL for 0, 1, 2... */
    int64_t count, in_task;
    uint64_t *sums;
} leaf_rows;

static const char *row_at(const leaf_rows *leaf, int64_t i)
{
    return leaf->data + (leaf->rows ? leaf->rows[i] : i) * leaf->stride;
}

static void add_task(void *context, int64_t task)
{
    const leaf_rows leaf = *(const leaf_rows *)context;
    int64_t first = task * leaf.in_task, end = TDI_MIN(first + leaf.in_task, leaf.count);
    for (int64_t i = first; i < end; i++) {
        if (i + PAGES_AHEAD < end)
            __builtin_prefetch(row_at(&leaf, i + PAGES_AHEAD), 0, 2);
        for (int at = 0; i + ROWS_AHEAD < end && at < TDI_MIN(leaf.size, BYTES_AHEAD); at += 64)
            __builtin_prefetch(row_at(&leaf, i + ROWS_AHEAD) + at);
        leaf.sums[i] = checksum(leaf.sums[i], row_at(&leaf, i), leaf.size);
    }
}

/* TDICT_E_NO_VIEW, with no message, unless each row of each leaf is contiguous and on the host. */
static tdict_status sum_in_place(const tdict *td, const tdict_key_list *keys, leaf_rows work)
{
    memset(work.sums, 0, (size_t)work.count * sizeof *work.sums);
    for (size_t i = 0; i < tdict_key_list_size(keys); i++) {
        tdi_leaf leaf;
        TDI_TRY(tdi_find_leaf(td, tdict_key_list_at(keys, i), TDICT_LEAF, &leaf));
        work.stride = leaf.stride[0];
        tdi_leaf_select(&leaf, 0, 0);
        work.size = tdi_numel(tdi_leaf_shape(&leaf)) * tdi_item_size(leaf.dtype);
        if (!work.size)
            continue;
        if (leaf.device.type == TDICT_CUDA || !tdi_leaf_is_row_major(&leaf))
            return TDICT_E_NO_VIEW;
        work.data = leaf.base + leaf.offset;
        work.in_task = TASK_BYTES / TDI_MAX(work.size, 64) + 1;
        tdi_parallel_for((work.count + work.in_task - 1) / work.in_task, add_task, &work);
    }
    return TDICT_OK;
}

tdict_status tdi_checksum_rows(const tdict *td, const tdict_key_list *keys, const int64_t *rows,
                               int64_t count, uint64_t *sums)
{
    if (!count)
        return TDICT_OK;
    tdict_status status =
        sum_in_place(td, keys, (leaf_rows){.rows = rows, .count = count, .sums = sums});
    if (status != TDICT_E_NO_VIEW)
        return status;
    TDI_AUTO_DICT tdict *copy = NULL;
    TDI_TRY(tdict_index_copy(td, TDICT_ROWS(rows, count), TDICT_ON(TDICT_CPU_DEVICE), &copy));
    return sum_in_place(copy, keys, (leaf_rows){.count = count, .sums = sums});
}
