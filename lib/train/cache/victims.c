#include "train/cache/victims.h"

#include "base/compiler.h"

static tdi_run_head head_at(const tdi_victims *victims, int32_t slot)
{
    const tdi_slot *row = &victims->slots[slot];
    return (tdi_run_head){row->score, row->id ^ row->rank_xor_id, slot};
}

static bool leaves_before(const tdi_run_head *a, const tdi_run_head *b)
{
    return (a->score < b->score) | ((a->score == b->score) & (a->rank > b->rank));
}

static void push_run(tdi_victims *victims, tdi_run_head head)
{
    tdi_run_head *heap = victims->heap;
    int64_t at = victims->runs++;
    for (; at && leaves_before(&head, &heap[(at - 1) / 2]); at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    heap[at] = head;
}

TDI_INLINE void replace_first_run(tdi_victims *victims, tdi_run_head head)
{
    tdi_run_head *heap = victims->heap;
    int64_t at = 0;
    for (int64_t child = 1; child < victims->runs; at = child, child = 2 * at + 1) {
        child += child + 1 < victims->runs && leaves_before(&heap[child + 1], &heap[child]);
        if (!leaves_before(&heap[child], &head))
            break;
        heap[at] = heap[child];
    }
    heap[at] = head;
}

static void push_alone(tdi_victims *victims, int32_t slot)
{
    victims->slots[slot].next = TDI_NO_SLOT;
    victims->slots[slot].stale = false;
    push_run(victims, head_at(victims, slot));
}

/* Rows with the few lowest scores, which under LFU are nearly all, get a run for each score. */
void tdi_victims_add(tdi_victims *victims, const int64_t *slots, int64_t count)
{
    int32_t first[TDI_OPEN_RUNS];
    for (int run = 0; run < TDI_OPEN_RUNS; run++)
        first[run] = TDI_NO_SLOT;
    for (int64_t i = 0; i < count; i++) {
        tdi_run_head row = head_at(victims, (int32_t)slots[i]);
        tdi_slot *slot = &victims->slots[row.slot];
        int32_t *run = &first[(int)TDI_MIN(row.score, TDI_OPEN_RUNS - 1)];
        slot->queued = true;
        slot->stale = false;
        slot->next = *run;
        tdi_run_head rest = head_at(victims, *run == TDI_NO_SLOT ? row.slot : *run);
        if (leaves_before(&rest, &row))
            push_alone(victims, row.slot);
        else
            *run = row.slot;
    }
    for (int run = 0; run < TDI_OPEN_RUNS; run++)
        if (first[run] != TDI_NO_SLOT)
            push_run(victims, head_at(victims, first[run]));
}

/* A stale row's score says nothing about those behind it, so it cannot head their run. */
TDI_INLINE void drop_first_row(tdi_victims *victims)
{
    int32_t next = victims->slots[victims->heap->slot].next;
    while (next != TDI_NO_SLOT && victims->slots[next].stale) {
        int32_t stale = next;
        next = victims->slots[stale].next;
        push_alone(victims, stale);
    }
    replace_first_run(victims, next == TDI_NO_SLOT ? victims->heap[--victims->runs]
                                                   : head_at(victims, next));
}

int32_t tdi_victims_next(tdi_victims *victims)
{
    for (;;) {
        int32_t first = victims->heap->slot;
        tdi_slot *slot = &victims->slots[first];
        drop_first_row(victims);
        if (slot->stale && !slot->holds) {
            push_alone(victims, first);
            continue;
        }
        slot->queued = false;
        if (!slot->holds)
            return first;
    }
}
