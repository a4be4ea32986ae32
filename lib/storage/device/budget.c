#include "storage/device/budget.h"

#include "base/fork_generation.h"
#include "base/quota.h"
#include "storage/device/cuda.h"

#include <inttypes.h>
#include <pthread.h>

enum { CACHED_SHARE = 16, MOST_CACHED_PINNED = 1 << 30 };

atomic_bool tdi_devices_in_use;

static tdi_account accounts[2 + TDI_MAX_GPUS];
static pthread_mutex_t accounts_mutex = PTHREAD_MUTEX_INITIALIZER;

static void lock_now(void)
{
    pthread_mutex_lock(&accounts_mutex);
}

void tdi_unlock_accounts(void)
{
    pthread_mutex_unlock(&accounts_mutex);
}

static void unlock_in_child(void)
{
    accounts[0].info.pinned_in_place = 0;
    tdi_unlock_accounts();
}

static void guard_fork(void)
{
    tdi_fork_generation(); /* its first call registers a handler too, and must not be under the lock
                            */
    pthread_atfork(lock_now, tdi_unlock_accounts, unlock_in_child);
}

void tdi_lock_accounts(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, guard_fork);
    lock_now();
}

void tdi_account_update(tdi_account *account)
{
    tdict_memory_info *info = &account->info;
    int64_t share = account->total / account->processes;
    info->capacity = (int64_t)((double)share * account->fraction);
    info->reserved = info->live + info->pending + info->cached;
    info->peak_requested = TDI_MAX(info->peak_requested, info->requested);
    info->peak_live = TDI_MAX(info->peak_live, info->live);
    info->peak_reserved = TDI_MAX(info->peak_reserved, info->reserved);
    account->recent_peak = TDI_MAX(account->recent_peak, info->requested);
}

static tdict_status open_account(tdi_account *account, tdict_device device)
{
    int64_t physical = 0;
    if (device.type == TDICT_CUDA)
        TDI_TRY(tdi_gpu_memory(device.index, &physical));
    else
        physical = tdi_memory_total("");
    tdi_lock_accounts();
    if (!account->is_open) {
        account->device = device;
        account->physical = account->total = physical;
        account->cache_limit = physical / CACHED_SHARE;
        if (device.type == TDICT_CPU)
            account->cache_limit = TDI_MIN(account->cache_limit, MOST_CACHED_PINNED);
        account->fraction = account->processes = 1;
        tdi_account_update(account);
        account->is_open = true;
    }
    tdi_unlock_accounts();
    return TDICT_OK;
}

tdict_status tdi_account_of(tdict_device device, tdi_account **out)
{
    TDI_TRY(tdi_device_check(device));
    if (device.type == TDICT_CUDA)
        TDI_TRY(tdi_gpu_check(device.index));
    *out = &accounts[device.type == TDICT_CUDA ? 2 + device.index : device.type == TDICT_RAM];
    return (*out)->is_open ? TDICT_OK : open_account(*out, device);
}

/* What is being allocated is set aside first, so that threads cannot pass the capacity together and
 * a failure leaves no mark on the peaks. */
tdict_status tdi_set_aside(tdi_account *account, int64_t bytes)
{
    tdi_lock_accounts();
    int64_t used = account->info.requested + account->set_aside, capacity = account->info.capacity;
    bool fits = bytes <= 0 || bytes <= capacity - used;
    account->set_aside += fits ? bytes : 0;
    tdi_unlock_accounts();
    if (!fits)
        return tdi_fail(TDICT_E_NO_MEMORY,
                        "cannot allocate %" PRId64 " bytes of %s memory: %" PRId64
                        " are in use, of this process's capacity of %" PRId64,
                        bytes, tdi_account_name(account), used, capacity);
    return TDICT_OK;
}

int64_t tdi_take_recent_peak(tdi_account *account)
{
    tdi_lock_accounts();
    int64_t peak = account->recent_peak;
    account->recent_peak = account->info.requested;
    tdi_unlock_accounts();
    return peak;
}

tdict_status tdict_memory_set_fraction(tdict_device device, double fraction)
{
    if (!(fraction > 0 && fraction <= 1))
        return tdi_fail(TDICT_E_ARG, "a fraction of %g is not in (0, 1]", fraction);
    tdi_account *account;
    TDI_TRY(tdi_account_of(device, &account));
    TDI_UPDATE(account, account->fraction = fraction);
    return TDICT_OK;
}

tdict_status tdict_memory_set_total(tdict_device device, int64_t bytes, int processes)
{
    if (bytes < 0 || processes < 1)
        return tdi_fail(TDICT_E_ARG, "cannot divide %" PRId64 " bytes among %d processes", bytes,
                        processes);
    tdi_account *account;
    TDI_TRY(tdi_account_of(device, &account));
    int64_t total = bytes ? TDI_MIN(bytes, account->physical) : account->physical;
    TDI_UPDATE(account, account->total = total, account->processes = processes);
    return TDICT_OK;
}

tdict_status tdict_memory_reset_peaks(tdict_device device)
{
    tdi_account *account;
    TDI_TRY(tdi_account_of(device, &account));
    tdict_memory_info *info = &account->info;
    TDI_UPDATE(account, info->peak_requested = info->peak_live = info->peak_reserved = 0);
    return TDICT_OK;
}
