/* Placement: the record of the first pass, and what has to leave the device at each step. A step is
 * decided in full before anything moves. */
#include "train/stateful/ledger.h"

#include <inttypes.h>

enum { FIRST_PASS_PERCENT = 20, LATER_PASS_PERCENT = 90 };

#define NEVER INT64_MAX

/* The memory that a tie takes. A view that alone keeps its storage takes all of that. */
static int64_t footprint(const tdict_stateful *first)
{
    const tdi_storage *storage = tdi_storage_of_tensor(first->payload);
    if (storage->borrowed)
        return tdi_tie_bytes(first);
    return tdi_tie_owns_its_memory(first) ? storage->size
                                          : TDI_MIN(tdi_tie_bytes(first), storage->size);
}

static int64_t recorded_steps(const tdict_ledger *ledger)
{
    return (int64_t)TDI_ITEMS(&ledger->other_use, tdi_other_use);
}

static tdi_other_use *other_use_at(const tdict_ledger *ledger, int64_t step)
{
    return (tdi_other_use *)ledger->other_use.data + step;
}

/* Between these two, whatever the budget holds beyond the payloads is the last step's other use. */
static void start_measuring(tdict_ledger *ledger)
{
    ledger->own_use = 0;
    TDI_EACH_TIE (first, ledger)
        if (tdi_stateful_is_on(first, ledger->device) &&
            !tdi_storage_of_tensor(first->payload)->borrowed)
            ledger->own_use += footprint(first);
    tdi_take_recent_peak(ledger->account);
}

static void stop_measuring(tdict_ledger *ledger)
{
    if (!ledger->step)
        return;
    tdi_other_use *use = other_use_at(ledger, ledger->step - 1);
    int64_t measured = tdi_take_recent_peak(ledger->account) - ledger->own_use;
    use->measured = TDI_MAX(use->measured, measured);
}

/* If a pass runs longer than the recorded one, its extra steps assume the recorded peak. */
static int64_t predicted_other_use(const tdict_ledger *ledger)
{
    int64_t first = ledger->step, end = first + 1, most = 0;
    if (first >= recorded_steps(ledger)) {
        first = 0;
        end = recorded_steps(ledger);
    }
    for (const tdi_other_use *use = other_use_at(ledger, first); first < end; first++, use++)
        most = TDI_MAX(most, use->measured + use->noted);
    return most;
}

static int64_t allowance(const tdict_ledger *ledger, int64_t capacity)
{
    if (!ledger->recorded)
        return capacity * FIRST_PASS_PERCENT / 100;
    int64_t left = capacity * LATER_PASS_PERCENT / 100 - predicted_other_use(ledger);
    return TDI_MAX(left, 0);
}

/* A use in the next pass is numbered as if this pass went on. */
static int64_t next_use(const tdict_stateful *tensor)
{
    const tdict_ledger *ledger = tensor->ledger;
    const int64_t *uses = (const int64_t *)tensor->uses.data;
    size_t count = TDI_ITEMS(&tensor->uses, int64_t);
    if (!ledger->recorded || !count)
        return NEVER;
    for (size_t i = 0; i < count; i++)
        if (uses[i] > ledger->step)
            return uses[i];
    return recorded_steps(ledger) + uses[0];
}

typedef struct candidate {
    tdict_stateful *tensor;
    int64_t next_use, last_use, bytes;
    size_t age; /* 0 for the oldest */
} candidate;

static int by_eviction_order(const void *left, const void *right)
{
    const candidate *a = left, *b = right;
    if (a->next_use != b->next_use)
        return TDI_COMPARE(b->next_use, a->next_use);
    if (a->last_use != b->last_use)
        return TDI_COMPARE(a->last_use, b->last_use);
    return TDI_COMPARE(a->age, b->age);
}

static candidate candidate_of(tdict_stateful *first, size_t age)
{
    candidate tie = {first, .next_use = NEVER, .bytes = footprint(first), .age = age};
    TDI_EACH_TIED (member, first) {
        tie.next_use = TDI_MIN(tie.next_use, next_use(member));
        tie.last_use = TDI_MAX(tie.last_use, member->last_use);
    }
    return tie;
}

static bool may_be_evicted(const tdict_stateful *first)
{
    return !tdi_tie_is_in(first, TDICT_STATE_COMPUTE) &&
           tdi_stateful_is_on(first, first->ledger->device) && tdi_tie_owns_its_memory(first) &&
           footprint(first);
}

static tdict_status evict(tdict_ledger *ledger, int64_t bytes)
{
    TDI_AUTO_FREE candidate *candidates = malloc(ledger->refs * sizeof *candidates);
    if (!candidates)
        return tdi_no_memory();
    size_t count = 0;
    TDI_EACH_TIE (first, ledger) {
        if (!may_be_evicted(first))
            continue;
        candidates[count] = candidate_of(first, count);
        count++;
    }
    qsort(candidates, count, sizeof *candidates, by_eviction_order);
    for (size_t i = 0; i < count && bytes > 0; i++) {
        TDI_TRY(tdict_stateful_move_(candidates[i].tensor, TDICT_CPU_DEVICE));
        bytes -= candidates[i].bytes;
    }
    return TDICT_OK;
}

/* Bytes of payloads: on the device, those among them that may leave, and those that must come. */
typedef struct demand {
    int64_t resident, evictable, incoming;
} demand;

static tdict_status measure_demand(const tdict_ledger *ledger, demand *out)
{
    *out = (demand){0};
    TDI_EACH_TIE (first, ledger) {
        bool in_use = tdi_tie_is_in(first, TDICT_STATE_COMPUTE);
        if (in_use)
            TDI_TRY(tdi_tie_check_current(first));
        if (tdi_stateful_is_on(first, ledger->device)) {
            int64_t bytes = footprint(first);
            out->resident = tdi_add_bytes(out->resident, bytes);
            out->evictable += may_be_evicted(first) ? bytes : 0;
        } else if (in_use) {
            TDI_TRY(tdi_tie_check_movable(first));
            out->incoming = tdi_add_bytes(out->incoming, tdi_tie_bytes(first));
        }
    }
    return TDICT_OK;
}

static tdict_status make_room(tdict_ledger *ledger)
{
    tdict_memory_info memory = {.struct_size = sizeof memory};
    demand bytes;
    TDI_TRY(tdict_memory_info_of(ledger->device, &memory));
    TDI_TRY(measure_demand(ledger, &bytes));
    /* Other use may have gone beyond what was foreseen, and left less than the allowance. */
    int64_t allowed = allowance(ledger, memory.capacity),
            possible = memory.capacity - memory.requested + bytes.resident;
    bool crowded = bytes.incoming && possible < allowed;
    int64_t room = crowded ? TDI_MAX(possible, 0) : allowed,
            excess = bytes.resident + bytes.incoming - room;
    if (excess > bytes.evictable)
        return tdi_fail(TDICT_E_NO_MEMORY,
                        "this step needs %" PRId64 " bytes on %s, for tensors that are in use or "
                        "that share their memory with something else, such as the other leaves of "
                        "an arena, and may have %" PRId64 ": %s of the capacity of %" PRId64,
                        bytes.resident - bytes.evictable + bytes.incoming,
                        tdict_device_name(ledger->device), room,
                        crowded            ? "what other use leaves"
                        : ledger->recorded ? "what other use will leave of 90%"
                                           : "in the first pass, 20%",
                        memory.capacity);
    return excess > 0 ? evict(ledger, excess) : TDICT_OK;
}

static tdict_status bring_in(tdict_ledger *ledger)
{
    TDI_TRY(make_room(ledger));
    for (tdict_stateful *tensor = ledger->oldest; tensor; tensor = tensor->newer)
        if (tensor->state == TDICT_STATE_COMPUTE)
            TDI_TRY(tdict_stateful_move_(tensor, ledger->device));
    return TDICT_OK;
}

/* So that appending `size` bytes cannot fail. */
static tdict_status reserve(tdi_buffer *buffer, size_t size)
{
    if (!tdi_buffer_extend(buffer, size)) {
        buffer->failed = false;
        return tdi_no_memory();
    }
    tdi_buffer_truncate(buffer, buffer->size - size);
    return TDICT_OK;
}

static tdict_status bring_in_and_record(tdict_ledger *ledger)
{
    TDI_TRY(reserve(&ledger->other_use, sizeof(tdi_other_use)));
    for (tdict_stateful *tensor = ledger->oldest; tensor; tensor = tensor->newer)
        if (tensor->state == TDICT_STATE_COMPUTE)
            TDI_TRY(reserve(&tensor->uses, sizeof ledger->step));
    stop_measuring(ledger);
    tdict_status status = bring_in(ledger);
    start_measuring(ledger);
    TDI_TRY(status);
    tdi_buffer_extend(&ledger->other_use, sizeof(tdi_other_use));
    for (tdict_stateful *tensor = ledger->oldest; tensor; tensor = tensor->newer)
        if (tensor->state == TDICT_STATE_COMPUTE)
            tdi_buffer_append(&tensor->uses, &ledger->step, sizeof ledger->step);
    return TDICT_OK;
}

tdict_status tdict_ledger_place(tdict_ledger *ledger)
{
    TDI_REQUIRE(ledger);
    tdi_ledger_drop_old_storage(ledger);
    TDI_TRY(ledger->recorded ? bring_in(ledger) : bring_in_and_record(ledger));
    ledger->step++;
    ledger->clock++;
    for (tdict_stateful *tensor = ledger->oldest; tensor; tensor = tensor->newer)
        if (tensor->state == TDICT_STATE_COMPUTE)
            tensor->last_use = ledger->clock;
    return TDICT_OK;
}

tdict_status tdict_ledger_note_other_use(tdict_ledger *ledger, int64_t bytes)
{
    TDI_REQUIRE(ledger);
    if (bytes < 0 || bytes > TDI_MAX_BYTES)
        return tdi_fail(TDICT_E_ARG, "%" PRId64 " is not a number of bytes in use", bytes);
    if (ledger->recorded)
        return TDICT_OK;
    if (!ledger->step)
        return tdi_fail(TDICT_E_STATE, "no step has begun; call tdict_ledger_place()");
    tdi_other_use *use = other_use_at(ledger, ledger->step - 1);
    use->noted = TDI_MAX(use->noted, bytes);
    return TDICT_OK;
}

tdict_status tdict_ledger_end_pass(tdict_ledger *ledger)
{
    TDI_REQUIRE(ledger);
    if (!ledger->recorded)
        stop_measuring(ledger);
    ledger->recorded |= ledger->step > 0;
    ledger->step = 0;
    return TDICT_OK;
}
