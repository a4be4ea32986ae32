/* Making a ledger, its list of tensors, and its totals. */
#include "train/stateful/ledger.h"

#include "base/opts.h"

static tdict_status choose_slow_tier(tdict_device device, const tdict_ledger_opts *given,
                                     tdict_backing *out)
{
    tdict_ledger_opts opts;
    TDI_TRY(TDI_OPTS_READ(&opts, given, slow_tier));
    if (!opts.slow_tier)
        opts.slow_tier = device.type == TDICT_CUDA ? TDICT_PINNED : TDICT_FILE;
    if (opts.slow_tier != TDICT_PINNED && opts.slow_tier != TDICT_FILE)
        return tdi_fail(TDICT_E_ARG, "a slow tier is TDICT_PINNED or TDICT_FILE, not backing %d",
                        (int)opts.slow_tier);
    *out = opts.slow_tier;
    return TDICT_OK;
}

tdict_status tdict_ledger_new(tdict_device device, const tdict_ledger_opts *opts,
                              tdict_ledger **out)
{
    TDI_RESULT(out);
    if (device.type == TDICT_CPU)
        return tdi_fail(TDICT_E_ARG, "the CPU is the slow side of a ledger; give it a GPU or the "
                                     "RAM device, as tdict_fast_device() does");
    tdict_ledger ledger = {.device = device, .refs = 1};
    TDI_TRY(choose_slow_tier(device, opts, &ledger.slow_tier));
    TDI_TRY(tdi_account_of(device, &ledger.account));
    *out = malloc(sizeof ledger);
    if (!*out)
        return tdi_no_memory();
    **out = ledger;
    return TDICT_OK;
}

void tdict_ledger_release(tdict_ledger *ledger)
{
    if (!ledger || --ledger->refs)
        return;
    tdi_buffer_free(&ledger->other_use);
    free(ledger);
}

void tdi_ledger_add(tdict_ledger *ledger, tdict_stateful *tensor)
{
    ledger->refs++;
    tensor->ledger = ledger;
    tensor->older = ledger->newest;
    *(ledger->newest ? &ledger->newest->newer : &ledger->oldest) = tensor;
    ledger->newest = tensor;
}

void tdi_ledger_remove(tdict_stateful *tensor)
{
    tdict_ledger *ledger = tensor->ledger;
    *(tensor->older ? &tensor->older->newer : &ledger->oldest) = tensor->newer;
    *(tensor->newer ? &tensor->newer->older : &ledger->newest) = tensor->older;
    tdict_ledger_release(ledger);
}

void tdi_ledger_drop_old_storage(tdict_ledger *ledger)
{
    for (tdict_stateful *tensor = ledger->oldest; tensor; tensor = tensor->newer) {
        tdict_tensor *payload = tensor->payload;
        if (payload && tdi_tensor_follow(payload)->first && tdi_ref_is_sole(&payload->refs))
            tdi_storage_drop(TDI_TAKE(payload->first), 1);
    }
}

tdict_device tdict_ledger_device(const tdict_ledger *ledger)
{
    return ledger ? ledger->device : TDICT_CPU_DEVICE;
}

int64_t tdict_ledger_count(const tdict_ledger *ledger, tdict_state state)
{
    if (!ledger)
        return 0;
    int64_t count = 0;
    for (tdict_stateful *tensor = ledger->oldest; tensor; tensor = tensor->newer)
        count += state == TDICT_STATE_ANY || tensor->state == state;
    return count;
}

int64_t tdict_ledger_bytes(const tdict_ledger *ledger, tdict_device device, tdict_state state)
{
    if (!ledger)
        return 0;
    int64_t bytes = 0;
    TDI_EACH_TIE (first, ledger)
        if (tdi_tie_is_in(first, state) && tdi_stateful_is_on(first, device))
            bytes = tdi_add_bytes(bytes, tdi_tie_bytes(first));
    return bytes;
}
