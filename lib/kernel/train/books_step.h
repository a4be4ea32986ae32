/* The books of a row cache on a GPU: finding the slots of a batch's rows, choosing slots for
 * those that miss, and admitting them. The rows themselves are moved in rows_step.h.
 *
 * The choice is exact. Every slot has a key, by which free slots come first and then the rows in
 * the order in which they are to leave. A radix select finds the key of the last slot that is
 * needed, a digit in each pass over the slots. */
#ifndef TDI_KERNEL_TRAIN_BOOKS_STEP_H
#define TDI_KERNEL_TRAIN_BOOKS_STEP_H

#include "kernel/train/ids_step.h"

#include <string.h>

enum { TDI_KEY_DIGIT_BITS = 11, TDI_KEY_DIGITS = 1 << TDI_KEY_DIGIT_BITS, TDI_CLASS_BITS = 2 };

/* A prefetched row is the last to leave, until it is looked up or this many calls have passed. */
enum { TDI_PREFETCH_CALLS = 8 };

/* All zeros if it is free. */
typedef struct __attribute__((aligned(16))) tdi_gpu_slot {
    int64_t id;
    double score;
    uint32_t rank_xor_id; /* the two are equal, or else both fit 32 bits */
    uint32_t holds;
    uint32_t stamp; /* the clock of the last call that asked for the row */
    bool resident, dirty, prefetched;
} tdi_gpu_slot;

/* The map from ids to slots is a hash table with linear probing, whose buckets have 1 + a slot. */
enum { TDI_EMPTY_BUCKET = 0, TDI_VACATED_BUCKET = -1 };

typedef struct tdi_books {
    tdi_gpu_slot *slot;
    uint64_t *synced_sum; /* for each slot, its checksum when it last equalled its row */
    int32_t *buckets;
    int32_t *held_slots; /* how many */
    int64_t slots, bucket_bits;
} tdi_books;

/* What a batch is for. Only the first counts as a use of its rows. The last ignores its one id. */
typedef enum tdi_purpose { TDI_LOOK_UP, TDI_ADMIT, TDI_PREFETCH, TDI_EVICT } tdi_purpose;

/* The leading digits of the key that is sought, and its position among the keys that have them. */
typedef struct tdi_selection {
    __uint128_t prefix;
    uint32_t position; /* from 1; 0 if no slot is to be chosen */
} tdi_selection;

typedef struct tdi_select_pass {
    tdi_selection so_far;
    uint32_t counts[TDI_KEY_DIGITS]; /* of the next digit; they start as zeros */
} tdi_select_pass;

typedef struct tdi_books_job {
    uint64_t steps;
    tdi_books books;
    tdi_id_lists lists;
    int32_t *misses; /* their groups, in order */
    int64_t clock, purpose;
    tdi_numbering numbering;

    tdi_select_pass *passes; /* and one more, for the result */
    int64_t pass, pass_count;
    int64_t score_bits, rank_bits; /* with fewer than 63, the scores are whole numbers */

    int64_t id, change; /* for books_find_one, and books_hold */
    bool will_write : 1, holds : 1, counts_uses : 1, counts_time : 1; /* for books_admit */
    uint64_t unused : 60; /* named, so that initializers clear it */
} tdi_books_job;

TDI_STEP uint64_t tdi_first_bucket(const tdi_books *books, int64_t id)
{
    return (uint64_t)id * 0x9E3779B97F4A7C15u >> (64 - books->bucket_bits);
}

TDI_STEP uint64_t tdi_next_bucket(const tdi_books *books, uint64_t at)
{
    return (at + 1) & (((uint64_t)1 << books->bucket_bits) - 1);
}

TDI_STEP int64_t tdi_books_find(const tdi_books *books, int64_t id)
{
    for (uint64_t at = tdi_first_bucket(books, id);; at = tdi_next_bucket(books, at)) {
        int32_t bucket = books->buckets[at];
        if (bucket == TDI_EMPTY_BUCKET || (bucket > 0 && books->slot[bucket - 1].id == id))
            return bucket - 1;
    }
}

/* These two may run beside each other, for different slots, but not beside a search. */

TDI_STEP void tdi_books_add(const tdi_books *books, int64_t id, int64_t slot)
{
    for (uint64_t at = tdi_first_bucket(books, id);; at = tdi_next_bucket(books, at)) {
        int32_t bucket = __atomic_load_n(&books->buckets[at], __ATOMIC_RELAXED);
        if (bucket <= 0 && tdi_atomic_cas(&books->buckets[at], bucket, (int32_t)slot + 1) == bucket)
            return;
    }
}

TDI_STEP void tdi_books_remove(const tdi_books *books, int64_t id, int64_t slot)
{
    uint64_t at = tdi_first_bucket(books, id);
    while (__atomic_load_n(&books->buckets[at], __ATOMIC_RELAXED) != slot + 1)
        at = tdi_next_bucket(books, at);
    __atomic_store_n(&books->buckets[at], TDI_VACATED_BUCKET, __ATOMIC_RELAXED);
}

/* Fill an empty map. */
TDI_STEP void tdi_books_map_step(const tdi_books_job *job, uint64_t slot)
{
    if (job->books.slot[slot].resident)
        tdi_books_add(&job->books, job->books.slot[slot].id, (int64_t)slot);
}

TDI_STEP void tdi_books_find_one_step(const tdi_books_job *job, uint64_t step)
{
    (void)step;
    job->lists.report->answer = tdi_books_find(&job->books, job->id);
}

/* Add `change`, 1 or -1, to the holds of each group's slot. Whatever it reports, the opposite
 * change undoes it. */
TDI_STEP void tdi_books_hold_step(const tdi_books_job *job, uint64_t group)
{
    int64_t at = job->lists.slots[group];
    tdi_gpu_slot *slot = &job->books.slot[at];
    uint32_t before = tdi_atomic_add(&slot->holds, (uint32_t)job->change);
    uint32_t fewer = job->change > 0 ? before : before - 1;
    if (!fewer)
        tdi_atomic_add(job->books.held_slots, (int32_t)job->change);
    if (!slot->resident || fewer >= INT32_MAX)
        job->lists.report->answer = 1 + at;
}

/* Hits are stamped, which keeps the misses from taking their slots. */
TDI_STEP bool tdi_look_up_group(const void *given, int64_t group)
{
    const tdi_books_job *job = (const tdi_books_job *)given;
    if (group >= *job->lists.groups)
        return false;
    int64_t slot =
        job->purpose == TDI_EVICT ? -1 : tdi_books_find(&job->books, job->lists.ids[group]);
    if (slot >= 0)
        job->books.slot[slot].stamp = (uint32_t)job->clock;
    job->lists.slots[group] = slot;
    return slot < 0;
}

TDI_STEP bool tdi_is_miss(const void *given, int64_t group)
{
    const tdi_books_job *job = (const tdi_books_job *)given;
    return group < *job->lists.groups && job->lists.slots[group] < 0;
}

TDI_STEP uint32_t tdi_count_uses(const tdi_books_job *job, int64_t group)
{
    return (uint32_t)(job->lists.starts[group + 1] - job->lists.starts[group]);
}

TDI_STEP void tdi_list_miss(const void *given, int64_t group, uint32_t number, bool is_miss)
{
    const tdi_books_job *job = (const tdi_books_job *)given;
    if (is_miss) {
        job->misses[number] = (int32_t)group;
        tdi_atomic_add(&job->lists.report->missed_lookups, tdi_count_uses(job, group));
    }
    if (group == *job->lists.groups)
        job->lists.report->misses = number;
}

TDI_STEP bool tdi_books_find_phase(const tdi_books_job *job, tdi_scan *shared, uint64_t block,
                                   int thread, int phase)
{
    return tdi_count_phase(job, &job->numbering, tdi_look_up_group, shared, block, thread, phase);
}

TDI_STEP bool tdi_books_misses_phase(const tdi_books_job *job, tdi_numbering_memory *shared,
                                     uint64_t block, int thread, int phase)
{
    return tdi_number_phase(job, &job->numbering, tdi_is_miss, tdi_list_miss, shared, block, thread,
                            phase);
}

/* False for a slot that no miss may take. Doubles that are not negative sort as their bits do. */
TDI_STEP bool tdi_slot_key(const tdi_books_job *job, int64_t at, __uint128_t *key)
{
    const tdi_gpu_slot slot = job->books.slot[at];
    uint32_t age = (uint32_t)job->clock - slot.stamp;
    uint64_t score, rank = (uint64_t)slot.id ^ slot.rank_xor_id;
    memcpy(&score, &slot.score, sizeof score);
    score = job->score_bits < 63 ? (uint64_t)slot.score : score & INT64_MAX;
    __uint128_t kind = slot.prefetched && age <= TDI_PREFETCH_CALLS ? 2 : 1;
    __uint128_t of_row = (kind << job->score_bits | score) << job->rank_bits |
                         (~rank & (((uint64_t)1 << job->rank_bits) - 1));
    *key = slot.resident ? of_row : (uint64_t)at;
    return slot.resident ? age && !slot.holds : job->purpose != TDI_EVICT;
}

typedef struct tdi_select_memory {
    tdi_selection so_far;
    tdi_scan scan;
    uint32_t counts[TDI_KEY_DIGITS];
} tdi_select_memory;

enum { TDI_THREAD_DIGITS = TDI_KEY_DIGITS / TDI_BLOCK_THREADS };

/* Find the digit that the last pass has settled. Every block does, to spare a kernel. */
TDI_STEP void tdi_select_narrow(const tdi_books_job *job, tdi_select_memory *shared, int thread)
{
    const tdi_select_pass *last = &job->passes[job->pass - 1];
    uint32_t before = tdi_scan_before(&shared->scan, thread), position = last->so_far.position;
    for (int digit = thread * TDI_THREAD_DIGITS; digit < (thread + 1) * TDI_THREAD_DIGITS;
         digit++) {
        uint32_t count = shared->counts[digit];
        if (before < position && position <= before + count) {
            shared->so_far.prefix = last->so_far.prefix << TDI_KEY_DIGIT_BITS | (uint32_t)digit;
            shared->so_far.position = position - before;
        }
        before += count;
        shared->counts[digit] = 0;
    }
}

TDI_STEP void tdi_select_count(const tdi_books_job *job, tdi_select_memory *shared, uint64_t block,
                               int thread)
{
    int64_t shift = (job->pass_count - job->pass - 1) * TDI_KEY_DIGIT_BITS;
    for (int64_t at = (int64_t)block * TDI_BLOCK_THREADS + thread; at < job->books.slots;
         at += (int64_t)job->steps * TDI_BLOCK_THREADS) {
        __uint128_t key;
        if (tdi_slot_key(job, at, &key) &&
            key >> shift >> TDI_KEY_DIGIT_BITS == shared->so_far.prefix)
            tdi_atomic_add(&shared->counts[(uint32_t)(key >> shift) % TDI_KEY_DIGITS], 1u);
    }
}

TDI_STEP void tdi_select_begin(const tdi_books_job *job, tdi_select_memory *shared, int thread)
{
    uint32_t sum = 0;
    for (int digit = thread * TDI_THREAD_DIGITS; digit < (thread + 1) * TDI_THREAD_DIGITS; digit++)
        sum += shared->counts[digit] = job->pass ? job->passes[job->pass - 1].counts[digit] : 0;
    shared->scan.values[thread] = sum;
    if (thread)
        return;
    shared->so_far.prefix = 0;
    shared->so_far.position = job->pass ? 0 : job->lists.report->misses;
}

TDI_STEP void tdi_select_record(const tdi_books_job *job, const tdi_select_memory *shared)
{
    tdi_report *report = job->lists.report;
    job->passes[job->pass].so_far = shared->so_far;
    if (job->pass != 1)
        return;
    report->candidates = tdi_scan_total(&shared->scan);
    report->no_room = report->candidates < report->misses;
}

TDI_STEP bool tdi_books_select_phase(const tdi_books_job *job, tdi_select_memory *shared,
                                     uint64_t block, int thread, int phase)
{
    if (phase == 0) {
        tdi_select_begin(job, shared, thread);
    } else if (phase == 1) {
        tdi_scan_add_up(&shared->scan, thread);
    } else if (phase == 2) {
        if (job->pass)
            tdi_select_narrow(job, shared, thread);
    } else if (phase == 3) {
        if (!block && !thread)
            tdi_select_record(job, shared);
        if (!shared->so_far.position || job->pass == job->pass_count)
            return false;
        tdi_select_count(job, shared, block, thread);
    } else {
        for (int digit = thread; digit < TDI_KEY_DIGITS; digit += TDI_BLOCK_THREADS)
            if (shared->counts[digit])
                tdi_atomic_add(&job->passes[job->pass].counts[digit], shared->counts[digit]);
    }
    return phase < 4;
}

TDI_STEP bool tdi_is_chosen(const void *given, int64_t slot)
{
    const tdi_books_job *job = (const tdi_books_job *)given;
    const tdi_selection *last = &job->passes[job->pass_count].so_far;
    __uint128_t key;
    return last->position && tdi_slot_key(job, slot, &key) && key <= last->prefix;
}

TDI_STEP void tdi_give_slot(const void *given, int64_t slot, uint32_t number, bool is_chosen)
{
    const tdi_books_job *job = (const tdi_books_job *)given;
    if (is_chosen)
        job->lists.slots[job->misses[number]] = slot;
}

TDI_STEP bool tdi_books_count_phase(const tdi_books_job *job, tdi_scan *shared, uint64_t block,
                                    int thread, int phase)
{
    return tdi_count_phase(job, &job->numbering, tdi_is_chosen, shared, block, thread, phase);
}

TDI_STEP bool tdi_books_assign_phase(const tdi_books_job *job, tdi_numbering_memory *shared,
                                     uint64_t block, int thread, int phase)
{
    return tdi_number_phase(job, &job->numbering, tdi_is_chosen, tdi_give_slot, shared, block,
                            thread, phase);
}

TDI_STEP bool tdi_is_hit(const tdi_gpu_slot *slot, int64_t clock)
{
    return slot->resident && slot->stamp == (uint32_t)clock;
}

TDI_STEP void tdi_replace_row(const tdi_books_job *job, int64_t group, int64_t at)
{
    const tdi_id_lists *lists = &job->lists;
    tdi_gpu_slot *slot = &job->books.slot[at], fresh = {0, 0, 0, 0, 0, false, false, false};
    if (slot->resident)
        tdi_books_remove(&job->books, slot->id, at);
    if (job->purpose == TDI_EVICT) {
        lists->report->answer = slot->id;
    } else {
        fresh.id = lists->ids[group];
        fresh.score = job->counts_time ? (double)job->clock : 0;
        fresh.rank_xor_id = (uint32_t)(lists->ranks[lists->starts[group]] ^ (uint64_t)fresh.id);
        fresh.stamp = (uint32_t)job->clock;
        fresh.resident = true;
        tdi_books_add(&job->books, fresh.id, at);
    }
    *slot = fresh;
}

/* The one kernel that changes which rows are resident, so a batch is admitted whole or not at all.
 * A prefetch must not write `dirty`, which a backward pass may be setting. */
TDI_STEP void tdi_books_admit_step(const tdi_books_job *job, uint64_t step)
{
    int64_t group = (int64_t)step;
    if (group >= *job->lists.groups || tdi_is_refused(job->lists.report))
        return;
    tdi_gpu_slot *slot = &job->books.slot[job->lists.slots[group]];
    if (!tdi_is_hit(slot, job->clock))
        tdi_replace_row(job, group, job->lists.slots[group]);
    if (job->purpose == TDI_EVICT)
        return;
    slot->prefetched = job->purpose == TDI_PREFETCH;
    if (job->will_write)
        slot->dirty = true;
    if (job->purpose == TDI_LOOK_UP && job->counts_uses)
        slot->score += tdi_count_uses(job, group);
    else if (job->purpose == TDI_LOOK_UP && job->counts_time)
        slot->score = (double)job->clock;
    if (job->holds && !slot->holds++)
        tdi_atomic_add(job->books.held_slots, 1);
}

/* Replace each entry's id with its slot. */
TDI_STEP void tdi_books_translate_step(const tdi_books_job *job, uint64_t entry)
{
    int32_t group = job->lists.which[entry];
    if (group >= 0)
        job->lists.rows[entry] = job->lists.slots[group];
}

TDI_STEP void tdi_books_dirty_step(const tdi_books_job *job, uint64_t group)
{
    if (!tdi_is_refused(job->lists.report) && job->lists.slots[group] >= 0)
        job->books.slot[job->lists.slots[group]].dirty = true;
}

#endif
