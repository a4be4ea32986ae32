/* Moving rows between a table and the slots of a cache on a GPU, by the rules of
 * train/cache/sync.c. Kernels read and write a pinned table themselves, a warp to each row. For any
 * other table they describe the rows to the host, which decides in the same way and copies them.
 *
 * Rows that are spread over a large table miss the GPU's TLB, and that halves the speed of the
 * link. So few blocks move them, and go through the table's *regions* in order. */
#ifndef TDI_KERNEL_TRAIN_ROWS_STEP_H
#define TDI_KERNEL_TRAIN_ROWS_STEP_H

#include "kernel/train/books_step.h"
#include "kernel/train/checksum_step.h"

enum { TDI_ROW_THREADS = 32, TDI_BLOCK_ROWS = TDI_BLOCK_THREADS / TDI_ROW_THREADS };

enum { TDI_REGION_BITS = 8, TDI_REGIONS = TDI_BLOCK_THREADS };

typedef enum tdi_row_task {
    TDI_ROW_SKIP,
    TDI_ROW_LOAD,
    TDI_ROW_STORE,
    TDI_ROW_REFRESH,    /* load it again if the table has changed */
    TDI_ROW_WRITE_BACK, /* store it if it has been written */
    TDI_ROW_TRY_STORE   /* store it; but if the table has changed, load it instead */
} tdi_row_task;

typedef enum tdi_row_move {
    TDI_MOVE_NONE,
    TDI_MOVE_IN,
    TDI_MOVE_OUT,
    TDI_MOVE_CONFLICT,
    TDI_MOVE_READ_ONLY
} tdi_row_move;

typedef struct tdi_row_state {
    int64_t slot, id;
    uint64_t synced, in_slot; /* checksums */
    tdi_row_task task;
    bool dirty, may_be_written; /* unless it may be, `in_slot` is taken to be `synced` */
} tdi_row_state;

/* Each row is contiguous. `word` is 16, 4 or 1, and divides all the rest. */
typedef struct tdi_leaf_rows {
    int64_t in_table, in_slots; /* from the job's `table` and `slots` */
    int64_t stride, bytes, word;
} tdi_leaf_rows;

/* It starts as zeros. */
typedef struct tdi_regions {
    uint32_t rows[TDI_REGIONS], placed[TDI_REGIONS], total;
} tdi_regions;

typedef struct tdi_rows_job {
    uint64_t steps;
    tdi_books books;
    tdi_id_lists lists; /* the items are its groups; or without `slots`, the slots from `first` */
    int64_t first, items, clock;
    int64_t hit_task, task; /* for the rows that this call has found resident, and for the rest */
    int64_t *again;         /* TDI_ROW_TRY_STORE lists the slots that it loaded, and else -1 */
    bool exposed : 1, writable : 1;
    uint64_t unused : 62; /* named, so that initializers clear it */

    const tdi_leaf_rows *leaves;
    int64_t leaf_count;
    char *slots, *table;   /* no table if the host copies the rows, */
    tdi_row_state *states; /* and then these instead */

    tdi_regions *regions; /* or NULL, to take all the items as they come */
    int32_t *visits;      /* the items that have a task, by region */
    int64_t region_shift;
} tdi_rows_job;

/* Whether the move, or the checksum that it leaves, depends on the table's checksum. */
TDI_STEP bool tdi_row_needs_table(const tdi_row_state *row)
{
    if (row->task == TDI_ROW_WRITE_BACK)
        return row->dirty || row->in_slot != row->synced;
    return row->task != TDI_ROW_SKIP && row->task != TDI_ROW_STORE;
}

TDI_STEP tdi_row_move tdi_row_decide(const tdi_row_state *row, uint64_t in_table, bool writable)
{
    if (!tdi_row_needs_table(row))
        return row->task == TDI_ROW_STORE ? TDI_MOVE_OUT : TDI_MOVE_NONE;
    if (row->task == TDI_ROW_LOAD)
        return TDI_MOVE_IN;
    if (row->task == TDI_ROW_WRITE_BACK && !writable)
        return TDI_MOVE_READ_ONLY;
    if (in_table == row->synced)
        return row->task == TDI_ROW_REFRESH ? TDI_MOVE_NONE : TDI_MOVE_OUT;
    if (row->task != TDI_ROW_TRY_STORE && row->in_slot != row->synced && row->in_slot != in_table)
        return TDI_MOVE_CONFLICT;
    return row->task == TDI_ROW_WRITE_BACK ? TDI_MOVE_NONE : TDI_MOVE_IN;
}

/* -1 if the item has none. A job that loads can find no conflict, and yields to an earlier one. */
TDI_STEP int64_t tdi_item_slot(const tdi_rows_job *job, int64_t item)
{
    const tdi_id_lists *lists = &job->lists;
    const tdi_report *report = lists->report;
    if (item >= job->items)
        return -1;
    if (!lists->slots)
        return job->first + item;
    bool is_refused = job->task == TDI_ROW_LOAD
                          ? tdi_is_refused(report)
                          : report->bad_input || report->no_room || report->norm >= TDI_NORM_LIMIT;
    return !is_refused && item < *lists->groups ? lists->slots[item] : -1;
}

TDI_STEP tdi_row_state tdi_row_state_of(const tdi_rows_job *job, int64_t item)
{
    tdi_row_state row = {tdi_item_slot(job, item), -1, 0, 0, TDI_ROW_SKIP, false, false};
    if (row.slot < 0)
        return row;
    const tdi_gpu_slot *slot = &job->books.slot[row.slot];
    tdi_row_task task = (tdi_row_task)(tdi_is_hit(slot, job->clock) ? job->hit_task : job->task);
    if (task == TDI_ROW_LOAD) {
        row.id = job->lists.ids[item];
        row.task = task;
        return row;
    }
    if (task == TDI_ROW_SKIP || !slot->resident ||
        (task == TDI_ROW_WRITE_BACK && !slot->dirty && !job->exposed))
        return row;
    row.id = slot->id;
    row.synced = row.in_slot = job->books.synced_sum[row.slot];
    row.task = task;
    row.dirty = slot->dirty;
    row.may_be_written = task != TDI_ROW_REFRESH || row.dirty || job->exposed;
    return row;
}

TDI_STEP void tdi_rows_count_step(const tdi_rows_job *job, uint64_t item)
{
    tdi_row_state row = tdi_row_state_of(job, (int64_t)item);
    if (row.task != TDI_ROW_SKIP)
        tdi_atomic_add(&job->regions->rows[row.id >> job->region_shift], 1u);
}

TDI_STEP bool tdi_rows_order_phase(const tdi_rows_job *job, tdi_scan *scan, uint64_t block,
                                   int thread, int phase)
{
    if (phase == 0) {
        scan->values[thread] = job->regions->rows[thread];
        return true;
    }
    if (phase == 1) {
        tdi_scan_add_up(scan, thread);
        return true;
    }
    int64_t item = (int64_t)block * TDI_BLOCK_THREADS + thread;
    tdi_row_state row = tdi_row_state_of(job, item);
    if (!item)
        job->regions->total = tdi_scan_total(scan);
    if (row.task != TDI_ROW_SKIP) {
        int region = (int)(row.id >> job->region_shift);
        uint32_t place = tdi_atomic_add(&job->regions->placed[region], 1u);
        job->visits[tdi_scan_before(scan, region) + place] = (int32_t)item;
    }
    return false;
}

TDI_STEP tdi_chunk tdi_chunk_load(const char *at, int64_t left, int64_t word)
{
    if (word == TDI_CHUNK_BYTES)
        return *(const tdi_chunk *)at;
    tdi_chunk chunk = {0, 0};
    TDI_ROLLED
    for (int64_t i = 0; i < left && i < TDI_CHUNK_BYTES; i += word) {
        uint64_t part = word == 1 ? (uint8_t)at[i] : *(const uint32_t *)(at + i);
        chunk[0] |= i < 8 ? part << i * 8 : 0;
        chunk[1] |= i < 8 ? 0 : part << (i - 8) * 8;
    }
    return chunk;
}

TDI_STEP void tdi_chunk_store(char *at, tdi_chunk chunk, int64_t left, int64_t word)
{
    if (word == TDI_CHUNK_BYTES) {
        *(tdi_chunk *)at = chunk;
        return;
    }
    TDI_ROLLED
    for (int64_t i = 0; i < left && i < TDI_CHUNK_BYTES; i += word) {
        uint64_t part = (i < 8 ? chunk[0] : chunk[1]) >> i % 8 * 8;
        if (word == 1)
            at[i] = (char)part;
        else
            *(uint32_t *)(at + i) = (uint32_t)part;
    }
}

/* One thread's share of a row: read one side, perhaps copy it to the other, and give its part of
 * the checksum. */
TDI_STEP uint64_t tdi_row_pass(const tdi_rows_job *job, int64_t slot, int64_t id, bool from_table,
                               bool copies, int lane)
{
    uint64_t sum = 0, number = 0;
    TDI_ROLLED
    for (int64_t i = 0; i < job->leaf_count; i++) {
        const tdi_leaf_rows leaf = job->leaves[i];
        char *in_slot = job->slots + leaf.in_slots + slot * leaf.bytes;
        char *in_table =
            from_table || copies ? job->table + leaf.in_table + id * leaf.stride : NULL;
        TDI_ROLLED
        for (int64_t at = (int64_t)lane * TDI_CHUNK_BYTES; at < leaf.bytes;
             at += (int64_t)TDI_ROW_THREADS * TDI_CHUNK_BYTES) {
            int64_t left = leaf.bytes - at;
            tdi_chunk chunk =
                tdi_chunk_load((from_table ? in_table : in_slot) + at, left, leaf.word);
            if (copies)
                tdi_chunk_store((from_table ? in_slot : in_table) + at, chunk, left, leaf.word);
            sum += tdi_checksum_term(chunk, number + (uint64_t)at / TDI_CHUNK_BYTES);
        }
        number += ((uint64_t)leaf.bytes + TDI_CHUNK_BYTES - 1) / TDI_CHUNK_BYTES;
    }
    return sum;
}

typedef struct tdi_row_memory {
    uint64_t of_slot[TDI_ROW_THREADS], of_table[TDI_ROW_THREADS];
    int64_t item;
    tdi_row_state state;
    tdi_row_move move;
} tdi_row_memory;

typedef struct tdi_rows_memory {
    tdi_row_memory rows[TDI_BLOCK_ROWS];
} tdi_rows_memory;

TDI_STEP uint64_t tdi_sum_of_parts(const uint64_t *parts)
{
    uint64_t sum = 0;
    for (int lane = 0; lane < TDI_ROW_THREADS; lane++)
        sum += parts[lane];
    return sum;
}

TDI_STEP void tdi_row_read(const tdi_rows_job *job, tdi_row_memory *row, int64_t item, int lane)
{
    tdi_row_state state = tdi_row_state_of(job, item);
    bool reads_table = job->table && state.task != TDI_ROW_SKIP && state.task != TDI_ROW_STORE;
    row->of_table[lane] = reads_table ? tdi_row_pass(job, state.slot, state.id, true,
                                                     state.task == TDI_ROW_LOAD, lane)
                                      : 0;
    if (state.may_be_written)
        row->of_slot[lane] = tdi_row_pass(job, state.slot, state.id, false, false, lane);
    if (lane)
        return;
    row->item = item;
    row->state = state;
}

TDI_STEP void tdi_row_choose_move(const tdi_rows_job *job, tdi_row_memory *row)
{
    if (row->state.may_be_written)
        row->state.in_slot = tdi_sum_of_parts(row->of_slot);
    if (!job->table && row->item < job->items)
        job->states[row->item] = row->state;
    row->move = job->table
                    ? tdi_row_decide(&row->state, tdi_sum_of_parts(row->of_table), job->writable)
                    : TDI_MOVE_NONE;
}

/* The host counts the misses that are loaded. */
TDI_STEP void tdi_row_record_move(const tdi_rows_job *job, const tdi_row_memory *row)
{
    tdi_report *report = job->lists.report;
    if (row->move == TDI_MOVE_IN || row->move == TDI_MOVE_OUT)
        job->books.synced_sum[row->state.slot] = tdi_sum_of_parts(row->of_table);
    if (row->move == TDI_MOVE_IN && row->state.task != TDI_ROW_LOAD)
        tdi_atomic_add(&report->rows_in, 1u);
    else if (row->move == TDI_MOVE_OUT)
        tdi_atomic_add(&report->rows_out, 1u);
    else if (row->move == TDI_MOVE_CONFLICT)
        tdi_atomic_max(&report->conflict, 1 + (uint64_t)row->state.id);
    else if (row->move == TDI_MOVE_READ_ONLY)
        tdi_atomic_max(&report->read_only, 1 + (uint32_t)row->state.slot);
    if (job->again && row->item < job->items)
        job->again[row->item] = row->move == TDI_MOVE_IN ? row->state.slot : -1;
}

TDI_STEP int64_t tdi_count_visits(const tdi_rows_job *job)
{
    if (job->regions)
        return job->regions->total;
    return job->lists.slots && *job->lists.groups < job->items ? *job->lists.groups : job->items;
}

/* A round of four phases moves a row for each warp. Refreshing a row or writing it back is right
 * whether or not the call is then refused. A row that is loaded gets the checksum of what was
 * copied, so that a write to the table meanwhile shows as a change. */
TDI_STEP bool tdi_rows_move_phase(const tdi_rows_job *job, tdi_rows_memory *shared, uint64_t block,
                                  int thread, int phase)
{
    int lane = thread % TDI_ROW_THREADS, part = phase % 4;
    tdi_row_memory *row = &shared->rows[thread / TDI_ROW_THREADS];
    if (part == 0) {
        int64_t first = (int64_t)((uint64_t)phase / 4 * job->steps + block) * TDI_BLOCK_ROWS;
        int64_t at = first + thread / TDI_ROW_THREADS, visits = tdi_count_visits(job);
        if (first >= visits)
            return false;
        tdi_row_read(job, row,
                     at >= visits   ? job->items
                     : job->regions ? job->visits[at]
                                    : at,
                     lane);
    } else if (part == 1 && !lane) {
        tdi_row_choose_move(job, row);
    } else if (part == 2 && row->state.task != TDI_ROW_LOAD &&
               (row->move == TDI_MOVE_IN || row->move == TDI_MOVE_OUT)) {
        row->of_table[lane] =
            tdi_row_pass(job, row->state.slot, row->state.id, row->move == TDI_MOVE_IN, true, lane);
    } else if (part == 3 && !lane) {
        tdi_row_record_move(job, row);
    }
    return true;
}

/* After the host has copied rows. */
TDI_STEP void tdi_rows_synced_step(const tdi_rows_job *job, uint64_t item)
{
    const tdi_row_state *row = &job->states[item];
    if (row->task != TDI_ROW_SKIP)
        job->books.synced_sum[row->slot] = row->synced;
}

#endif
