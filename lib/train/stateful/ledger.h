/* A ledger and its tensors. It keeps no totals, so none can be wrong: they are summed on demand. */
#ifndef TDI_TRAIN_STATEFUL_LEDGER_H
#define TDI_TRAIN_STATEFUL_LEDGER_H

#include "base/buffer.h"
#include "dict/tensor/tensor.h"
#include "storage/device/budget.h"

#include <tdict/stateful.h>

struct tdict_stateful {
    tdict_ledger *ledger;
    tdict_stateful *older, *newer;
    /* A handle of its own; NULL exactly when the state is TDICT_STATE_FREE. */
    tdict_tensor *payload;
    tdict_state state;
    /* The list of those whose payloads overlap this one's, itself included; NULL if it is free. */
    tdict_stateful *first_tied, *next_tied;
    int64_t last_use; /* by the ledger's clock; 0 for never */
    tdi_buffer uses;  /* of int64_t: the steps of the first pass that used it, in order */
};

/* What else was on the device during one step of the first pass. */
typedef struct tdi_other_use {
    int64_t measured, noted;
} tdi_other_use;

struct tdict_ledger {
    tdict_device device;
    tdi_account *account;
    tdict_backing slow_tier;
    size_t refs; /* the caller's, and one for each tensor */
    tdict_stateful *oldest, *newest;

    bool recorded;        /* the first pass is over */
    int64_t step, clock;  /* steps so far: in this pass, and in all */
    tdi_buffer other_use; /* of tdi_other_use, for each step of the first pass */
    int64_t own_use;      /* what the payloads took of the budget when the last step was placed */
};

void tdi_ledger_add(tdict_ledger *ledger, tdict_stateful *tensor);
void tdi_ledger_remove(tdict_stateful *tensor);

/* Release the storage that payloads had before they followed a dict. Otherwise its forwarding
 * entries would count as references to the new storage. */
void tdi_ledger_drop_old_storage(tdict_ledger *ledger);

/* ties.c. A *tie* is a group of tensors whose payloads overlap. It is identified by its first
 * tensor, which may be its only one. */

#define TDI_EACH_TIED(member, first)                                                               \
    for (tdict_stateful * (member) = (first)->first_tied; (member); (member) = (member)->next_tied)

#define TDI_EACH_TIE(first, ledger)                                                                \
    for (tdict_stateful * (first) = (ledger)->oldest; (first); (first) = (first)->newer)           \
        if ((first)->first_tied == (first))

/* For a tensor that has just been given a payload, and one that is about to lose it. */
void tdi_tie(tdict_stateful *tensor);
void tdi_untie(tdict_stateful *tensor);

/* Recompute the tensor's tie. If a payload that overlapped two others has gone, the old tie's span
 * might cross memory that no payload holds. */
void tdi_retie(tdict_stateful *tensor);

/* The addresses that the payloads cover, from one that is aligned for them all. */
void tdi_tie_span(const tdict_stateful *first, int64_t span[2]);

/* The bytes that the tie will take once it has moved. */
int64_t tdi_tie_bytes(const tdict_stateful *first);

/* Whether any tensor of the tie is in `state`. */
bool tdi_tie_is_in(const tdict_stateful *first, tdict_state state);

/* Whether moving it would free its storage. False for a caller's memory, where that cannot be
 * known. */
bool tdi_tie_owns_its_memory(const tdict_stateful *first);

/* TDICT_E_STATE if a payload's dict has moved to where it could not follow. */
tdict_status tdi_tie_check_current(const tdict_stateful *first);

/* The same, and also if moving would leave behind something that can write to the tie's memory. */
tdict_status tdi_tie_check_movable(const tdict_stateful *first);

/* False for a free tensor. */
static inline bool tdi_stateful_is_on(const tdict_stateful *tensor, tdict_device device)
{
    return tensor->payload && tdi_same_device(tdict_tensor_array(tensor->payload)->device, device);
}

/* A saturating sum, since an expanded payload can have any size without taking memory. */
static inline int64_t tdi_add_bytes(int64_t sum, int64_t bytes)
{
    return TDI_MIN(sum + bytes, INT64_MAX / 4);
}

#endif
