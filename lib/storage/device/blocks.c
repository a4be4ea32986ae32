#include "storage/device/blocks.h"

#include "base/opts.h"
#include "base/wait.h"
#include "storage/device/block_source.h"
#include "storage/device/budget.h"
#include "storage/device/event.h"
#include "storage/device/pinning.h"

#include <inttypes.h>
#include <string.h>

/* Seconds. Even an idle GPU takes a moment to pass a fence. */
#define FENCE_WAIT 0.01

enum { MOST_PENDING_FOR_SCRATCH = 128 << 20 };

typedef struct tdi_block {
    tdi_storage storage;
    tdi_account *account;
    struct tdi_block *next;
    int64_t bytes;   /* from the system */
    int64_t charged; /* to the budget */
    bool idle;
    tdi_event *fence; /* while it is pending */
} block;

static void push(block **list, block *it)
{
    it->next = *list;
    *list = it;
}

static block *pop(block **list)
{
    block *it = *list;
    *list = it->next;
    return it;
}

/* Cache the pending blocks that are done with, and release all but the newest `kept` bytes. */
static void reclaim(tdi_account *account, int64_t kept)
{
    tdict_memory_info *info = &account->info;
    block *to_release = NULL;
    tdi_lock_accounts();
    while (account->pending && tdi_event_has_passed(account->pending->fence)) {
        block *it = pop(&account->pending);
        tdict_transfer_release(TDI_TAKE(it->fence));
        info->pending -= it->bytes;
        info->cached += it->bytes;
        push(&account->cached, it);
    }
    kept = account->device.type == TDICT_RAM ? 0 : TDI_MIN(kept, account->cache_limit);
    int64_t room = kept;
    for (block **at = &account->cached; *at && info->cached > kept;) {
        if ((*at)->bytes <= room) {
            room -= (*at)->bytes;
            at = &(*at)->next;
            continue;
        }
        info->cached -= (*at)->bytes;
        info->releases++;
        push(&to_release, pop(at));
    }
    tdi_account_update(account);
    tdi_unlock_accounts();
    while (to_release) {
        block *it = pop(&to_release);
        tdi_block_return(&it->storage, it->bytes);
        free(it);
    }
}

static bool has_pending(const tdi_account *account)
{
    tdi_lock_accounts();
    bool any = account->pending;
    tdi_unlock_accounts();
    return any;
}

static void reclaim_within(tdi_account *account, int64_t kept, double seconds)
{
    tdi_waiter waiter = {.timeout = seconds, .quiet = true};
    do
        reclaim(account, kept);
    while (has_pending(account) && !tdi_waiter_backoff(&waiter));
}

static void free_block(tdi_storage *storage)
{
    block *it = (block *)storage;
    tdi_account *account = it->account;
    if (!it->bytes) {
        free(it);
        return;
    }
    if (!it->idle && storage->device.type != TDICT_RAM)
        it->fence = tdi_fence(tdi_gpu_in(storage->alias));
    tdi_lock_accounts();
    account->info.requested -= it->charged;
    account->info.live -= it->bytes;
    *(it->fence ? &account->info.pending : &account->info.cached) += it->bytes;
    bool is_worth_a_wait = it->fence && it->bytes > account->cache_limit;
    if (it->fence) {
        it->next = NULL;
        *(account->pending ? &account->last_pending->next : &account->pending) = it;
        account->last_pending = it;
    } else {
        push(&account->cached, it);
    }
    tdi_unlock_accounts();
    reclaim_within(account, INT64_MAX, is_worth_a_wait ? FENCE_WAIT : 0);
}

static block *take_cached(tdi_account *account, int64_t bytes)
{
    reclaim(account, INT64_MAX);
    tdi_lock_accounts();
    block **at = &account->cached;
    while (*at && (*at)->bytes != bytes)
        at = &(*at)->next;
    block *it = *at ? pop(at) : NULL;
    if (it) {
        account->info.cached -= bytes;
        account->info.live += bytes;
    }
    tdi_unlock_accounts();
    /* It may have been refused before, or locked by the parent of this process. */
    if (it && account->device.type == TDICT_CPU)
        tdi_lock_pages(&it->storage, bytes);
    return it;
}

/* A caller that runs ahead of the GPU would otherwise take a new block for every copy. */
static bool has_too_much_pending(const tdi_account *account, int64_t bytes, bool is_scratch)
{
    const tdict_memory_info *info = &account->info;
    tdi_lock_accounts();
    int64_t most = is_scratch ? MOST_PENDING_FOR_SCRATCH : account->cache_limit;
    bool too_much = info->pending && (info->live + info->pending + bytes > info->capacity ||
                                      info->pending >= TDI_MAX(most, 2 * bytes));
    tdi_unlock_accounts();
    return too_much;
}

/* NULL if a new one is to be made. */
static block *find_block(tdi_account *account, int64_t bytes, bool is_scratch)
{
    tdi_waiter waiter = {.timeout = TDICT_FOREVER, .quiet = true};
    for (block *it;; waiter.nap = 0) {
        if ((it = take_cached(account, bytes)) || !has_too_much_pending(account, bytes, is_scratch))
            return it;
        tdi_waiter_backoff(&waiter);
    }
}

/* Cached blocks are released to stay within the capacity, and all of them if the system has no more
 * memory. */
static tdict_status acquire(block *it)
{
    enum { SECONDS_FOR_PENDING = 10 };
    tdi_account *account = it->account;
    tdi_lock_accounts();
    int64_t room = account->info.capacity - account->info.live - account->info.pending - it->bytes;
    tdi_unlock_accounts();
    reclaim(account, room);
    tdict_status status = tdi_block_acquire(&it->storage, it->bytes);
    if (status == TDICT_E_NO_MEMORY) {
        reclaim_within(account, 0, SECONDS_FOR_PENDING);
        status = tdi_block_acquire(&it->storage, it->bytes);
    }
    if (status)
        tdi_error_prefix("cannot allocate %" PRId64 " bytes of %s memory", it->bytes,
                         tdi_account_name(account));
    else
        TDI_UPDATE(account, account->info.live += it->bytes, account->info.allocations++);
    return status;
}

static tdict_status make_block(tdi_account *account, int64_t bytes, block **out)
{
    static const tdi_storage_ops ops = {.destroy = free_block};
    tdict_device device = account->device;
    TDI_AUTO_FREE block *it = malloc(sizeof *it);
    if (!it)
        return tdi_no_memory();
    *it = (block){.storage = {.base = (char *)it, /* an empty one still needs an address */
                              .alias = device.type == TDICT_CUDA ? tdi_gpu_alias(device.index) : 0,
                              .backing = device.type == TDICT_CPU ? TDICT_PINNED : TDICT_DEVICE,
                              .device = device,
                              .fd = -1,
                              .ops = &ops},
                  .account = account,
                  .bytes = bytes};
    if (bytes)
        TDI_TRY(acquire(it));
    else if (device.type == TDICT_CPU)
        tdi_lock_pages(&it->storage, 0);
    *out = TDI_TAKE(it);
    return TDICT_OK;
}

static tdict_status allocate(tdict_device device, int64_t size, int64_t charged, bool zeroed,
                             tdi_storage **out)
{
    tdi_account *account;
    TDI_TRY(tdi_account_of(device, &account));
    TDI_TRY(tdi_set_aside(account, charged));
    int64_t bytes = tdi_block_size(device, size);
    block *it = bytes ? find_block(account, bytes, !charged) : NULL;
    bool dirty = it || (bytes && device.type == TDICT_CUDA);
    tdict_status status = it ? TDICT_OK : make_block(account, bytes, &it);
    TDI_UPDATE(account, account->set_aside -= charged,
               account->info.requested += status ? 0 : charged);
    TDI_TRY(status);
    if (device.type != TDICT_CPU)
        tdi_devices_in_use = true;
    it->charged = charged;
    it->idle = false;
    TDI_AUTO_STORAGE tdi_storage *storage = &it->storage;
    storage->size = size;
    storage->filled = 0;
    storage->refs = 1;
    if (zeroed && dirty)
        TDI_TRY(tdi_block_zero(storage));
    *out = TDI_TAKE(storage);
    return TDICT_OK;
}

tdict_status tdi_block_new(tdict_device device, int64_t size, bool zeroed, tdi_storage **out)
{
    return allocate(device, size, size, zeroed, out);
}

tdict_status tdi_scratch_block_new(tdict_device device, int64_t size, tdi_storage **out)
{
    return allocate(device, size, 0, false, out);
}

void tdi_block_is_idle(tdi_storage *storage)
{
    if (storage)
        ((block *)storage)->idle = true;
}

tdict_status tdict_memory_trim(tdict_device device)
{
    tdi_account *account;
    TDI_TRY(tdi_account_of(device, &account));
    reclaim_within(account, 0, FENCE_WAIT);
    if (device.type == TDICT_CPU)
        tdi_heap_trim();
    return TDICT_OK;
}

tdict_status tdict_memory_set_cache_limit(tdict_device device, int64_t bytes)
{
    if (bytes < 0)
        return tdi_fail(TDICT_E_ARG, "a negative cache limit, %" PRId64, bytes);
    tdi_account *account;
    TDI_TRY(tdi_account_of(device, &account));
    TDI_UPDATE(account, account->cache_limit = bytes);
    reclaim(account, INT64_MAX);
    return TDICT_OK;
}

tdict_status tdict_memory_info_of(tdict_device device, tdict_memory_info *out)
{
    TDI_REQUIRE(out);
    TDI_TRY(TDI_SIZE_CHECK(out, refusal));
    tdi_account *account;
    TDI_TRY(tdi_account_of(device, &account));
    reclaim(account, INT64_MAX);
    TDI_UPDATE(account, tdi_opts_write(out, &account->info, sizeof account->info));
    return TDICT_OK;
}
