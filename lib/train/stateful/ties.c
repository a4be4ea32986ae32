/* Payloads of one ledger that overlap are tied: they are counted once, and move together. */
#include "dict/write/txn.h"
#include "train/stateful/ledger.h"

#include <tdict/binding.h>

static const tdict_array *array_of(const tdict_stateful *tensor)
{
    return tdict_tensor_array(tensor->payload);
}

static bool overlap(const tdict_stateful *a, const tdict_stateful *b)
{
    int64_t left[2], right[2];
    tdi_array_span(array_of(a), left);
    tdi_array_span(array_of(b), right);
    return TDI_MAX(left[0], right[0]) < TDI_MIN(left[1], right[1]) &&
           tdi_stateful_is_on(a, array_of(b)->device);
}

static void join(tdict_stateful *first, tdict_stateful *joining)
{
    tdict_stateful *last = joining;
    TDI_EACH_TIED (member, joining) {
        member->first_tied = first;
        last = member;
    }
    last->next_tied = first->next_tied;
    first->next_tied = joining;
}

void tdi_tie(tdict_stateful *tensor)
{
    tensor->first_tied = tensor;
    tensor->next_tied = NULL;
    for (tdict_stateful *other = tensor->ledger->oldest; other; other = other->newer)
        if (other->first_tied && other->first_tied != tensor->first_tied && overlap(tensor, other))
            join(other->first_tied, tensor->first_tied);
}

void tdi_untie(tdict_stateful *tensor)
{
    tdict_stateful *first = tensor->first_tied, **link = &first;
    if (!first)
        return;
    while (*link != tensor)
        link = &(*link)->next_tied;
    *link = tensor->next_tied;
    for (tdict_stateful *member = first; member; member = member->next_tied)
        member->first_tied = first;
    tensor->first_tied = tensor->next_tied = NULL;
}

static bool has_one_storage(const tdict_stateful *first)
{
    TDI_EACH_TIED (member, first)
        if (tdi_storage_of_tensor(member->payload) != tdi_storage_of_tensor(first->payload))
            return false;
    return true;
}

void tdi_retie(tdict_stateful *tensor)
{
    tdict_stateful *first = tensor->first_tied;
    if (has_one_storage(first))
        return;
    TDI_EACH_TIED (member, first)
        member->first_tied = NULL;
    for (tdict_stateful *member = first, *next; member; member = next) {
        next = member->next_tied;
        tdi_tie(member);
    }
}

void tdi_tie_span(const tdict_stateful *first, int64_t span[2])
{
    int64_t alignment = 1, own[2];
    tdi_array_span(array_of(first), span);
    TDI_EACH_TIED (member, first) {
        tdi_array_span(array_of(member), own);
        span[0] = TDI_MIN(span[0], own[0]);
        span[1] = TDI_MAX(span[1], own[1]);
        alignment = TDI_MAX(alignment, tdi_item_size(array_of(member)->dtype));
    }
    span[0] -= span[0] % alignment;
}

int64_t tdi_tie_bytes(const tdict_stateful *first)
{
    if (!first->next_tied)
        return tdi_element_bytes(first->payload);
    int64_t span[2];
    tdi_tie_span(first, span);
    return span[1] - span[0];
}

bool tdi_tie_is_in(const tdict_stateful *first, tdict_state state)
{
    TDI_EACH_TIED (member, first)
        if (state == TDICT_STATE_ANY || member->state == state)
            return true;
    return false;
}

static size_t references_to(const tdict_tensor *payload)
{
    return atomic_load(&tdi_storage_of_tensor(payload)->refs);
}

bool tdi_tie_owns_its_memory(const tdict_stateful *first)
{
    size_t count = 0;
    TDI_EACH_TIED (member, first) {
        if (!tdi_ref_is_sole(&member->payload->refs) ||
            tdi_tensor_follow(member->payload)->is_stale)
            return false;
        count++;
    }
    return has_one_storage(first) && references_to(first->payload) == count &&
           !tdi_storage_of_tensor(first->payload)->borrowed;
}

/* Other payloads may lie elsewhere in its storage, as the leaves of an arena do. */
static bool is_only_in_the_ledger(const tdict_stateful *tensor)
{
    const tdi_storage *storage = tdi_storage_of_tensor(tensor->payload);
    size_t references = references_to(tensor->payload), ours = 0;
    if (references == 1)
        return tdi_ref_is_sole(&tensor->payload->refs);
    for (tdict_stateful *other = tensor->ledger->oldest; other; other = other->newer)
        ours += other->payload && tdi_storage_of_tensor(other->payload) == storage;
    return ours == references && tdi_ref_is_sole(&tensor->payload->refs);
}

tdict_status tdi_tie_check_current(const tdict_stateful *first)
{
    TDI_EACH_TIED (member, first)
        if (tdi_tensor_follow(member->payload)->is_stale)
            return tdi_stale();
    return TDICT_OK;
}

tdict_status tdi_tie_check_movable(const tdict_stateful *first)
{
    TDI_TRY(tdi_tie_check_current(first));
    TDI_EACH_TIED (member, first) {
        const tdi_storage *storage = tdi_storage_of_tensor(member->payload);
        TDI_TRY(tdi_check_private(storage, "move"));
        if (!storage->read_only && tdi_element_bytes(member->payload) &&
            !is_only_in_the_ledger(member))
            return tdi_fail(TDICT_E_STATE,
                            "the payload cannot move, since it shares its memory with a dict, an "
                            "array or a tensor that would not follow; release that, or give the "
                            "ledger a clone");
    }
    return TDICT_OK;
}

void tdict_stateful_visit_tied(const tdict_stateful *stateful,
                               void (*visit)(const tdict_tensor *payload, void *context),
                               void *context)
{
    if (stateful && visit)
        TDI_EACH_TIED (member, stateful)
            visit(member->payload, context);
}

void tdict_ledger_visit(const tdict_ledger *ledger, bool only_incoming,
                        void (*visit)(const tdict_tensor *payload, void *context), void *context)
{
    if (!ledger)
        return;
    TDI_EACH_TIE (first, ledger)
        if (!only_incoming || (tdi_tie_is_in(first, TDICT_STATE_COMPUTE) &&
                               !tdi_stateful_is_on(first, ledger->device)))
            tdict_stateful_visit_tied(first, visit, context);
}
