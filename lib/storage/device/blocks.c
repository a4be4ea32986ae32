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
#define BRIEF_FENCE_WAIT 0.0002

enum { MOST_PENDING_FOR_SCRATCH = 128 << 20 };

typedef struct tdi_block {
    tdi_storage storage;
    tdi_account *account;
    struct tdi_block *next;
    int64_t bytes;    /* from the system */
    int64_t charged;  /* to the budget */
    bool idle;        /* once `fence`, if any, has passed */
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
    const tdi_event *ahead = NULL;
    for (block **at = &account->fenced; *at;) {
        if ((ahead && (*at)->fence == ahead) || !tdi_event_has_passed((*at)->fence)) {
            ahead = (*at)->fence;
            at = &(*at)->next;
            continue;
        }
        block *it = pop(at);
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
    bool any = account->fenced;
    tdi_unlock_accounts();
    return any;
}

/* A fence would ruin a capture, so a release leaves it to the next call that needs the memory.
 * Returns whether there was any block to fence, of that size unless that is 0. */
static bool fence_released(tdi_account *account, int64_t bytes)
{
    tdi_lock_accounts();
    block *released = TDI_TAKE(account->unfenced);
    tdi_unlock_accounts();
    if (!released)
        return false;
    TDI_AUTO_EVENT tdi_event *fence = tdi_fence(tdi_gpu_in(released->storage.alias));
    bool found = !bytes;
    tdi_lock_accounts();
    while (released) {
        found |= released->bytes == bytes;
        if ((released->fence = fence))
            tdi_ref_add(&fence->refs, 1);
        push(&account->fenced, pop(&released));
    }
    tdi_unlock_accounts();
    return found;
}

static void reclaim_within(tdi_account *account, int64_t kept, double seconds)
{
    fence_released(account, 0);
    tdi_waiter waiter = {.timeout = seconds, .quiet = true};
    do
        reclaim(account, kept);
    while (has_pending(account) && !tdi_waiter_backoff(&waiter));
}

/* Bring the account up to date, without waiting for a GPU that is busy. */
static void settle(tdi_account *account)
{
    reclaim_within(account, INT64_MAX, fence_released(account, 0) ? BRIEF_FENCE_WAIT : 0);
}

/* A block that there is no room to keep is returned with no fence, as the driver then waits for the
 * GPU. That is put off if a transfer is known to be using it. */
static void free_block(tdi_storage *storage)
{
    block *it = (block *)storage;
    tdi_account *account = it->account;
    tdict_memory_info *info = &account->info;
    TDI_AUTO_EVENT tdi_event *last_use = TDI_TAKE(storage->last_use);
    if (!it->bytes) {
        free(it);
        return;
    }
    it->idle |= storage->device.type == TDICT_RAM || !tdi_gpus_started();
    tdi_lock_accounts();
    info->requested -= it->charged;
    info->live -= it->bytes;
    bool is_kept = it->idle || info->pending + it->bytes <= account->cache_limit ||
                   !tdi_event_has_passed(last_use);
    info->pending += is_kept ? it->bytes : 0;
    info->releases += !is_kept;
    if (is_kept)
        push(it->idle ? &account->fenced : &account->unfenced, it);
    tdi_unlock_accounts();
    if (!is_kept) {
        tdi_block_return(storage, it->bytes);
        free(it);
    }
    reclaim(account, INT64_MAX);
}

static const tdi_storage_ops block_ops = {.destroy = free_block};

bool tdi_is_block(const tdi_storage *storage)
{
    return storage->ops == &block_ops;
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
    int64_t most = is_scratch ? MOST_PENDING_FOR_SCRATCH : account->cache_limit, ahead = 0;
    for (const block *it = account->fenced; it; it = it->next)
        ahead += it->bytes;
    bool too_much = info->pending && (info->live + info->pending + bytes > info->capacity ||
                                      ahead >= TDI_MAX(most, 2 * bytes));
    tdi_unlock_accounts();
    return too_much;
}

/* NULL if a new one is to be made. */
static block *find_block(tdi_account *account, int64_t bytes, bool is_scratch)
{
    bool is_coming = !is_scratch && fence_released(account, bytes);
    int64_t patience = is_coming ? tdi_after(tdi_now(), BRIEF_FENCE_WAIT) : 0;
    tdi_waiter waiter = {.timeout = TDICT_FOREVER, .quiet = true};
    for (block *it;; waiter.nap = 0) {
        if ((it = take_cached(account, bytes)))
            return it;
        if (has_too_much_pending(account, bytes, is_scratch)) {
            fence_released(account, 0);
            (void)tdi_waiter_backoff(&waiter);
        } else if (tdi_now() >= patience) {
            return NULL;
        }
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
    tdict_device device = account->device;
    TDI_AUTO_FREE block *it = malloc(sizeof *it);
    if (!it)
        return tdi_no_memory();
    *it = (block){.storage = {.base = (char *)it, /* an empty one still needs an address */
                              .alias = device.type == TDICT_CUDA ? tdi_gpu_alias(device.index) : 0,
                              .backing = device.type == TDICT_CPU ? TDICT_PINNED : TDICT_DEVICE,
                              .device = device,
                              .fd = -1,
                              .ops = &block_ops},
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

void tdi_block_last_used_on(tdi_storage *storage, int gpu, void *stream)
{
    block *it = (block *)storage;
    if (it && (it->fence || !tdi_event_new(&it->fence))) {
        it->idle = !tdi_event_record(it->fence, gpu, stream);
        if (!it->idle)
            tdict_transfer_release(TDI_TAKE(it->fence));
    }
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
    settle(account);
    return TDICT_OK;
}

tdict_status tdict_memory_info_of(tdict_device device, tdict_memory_info *out)
{
    TDI_REQUIRE(out);
    TDI_TRY(TDI_SIZE_CHECK(out, refusal));
    tdi_account *account;
    TDI_TRY(tdi_account_of(device, &account));
    settle(account);
    TDI_UPDATE(account, tdi_opts_write(out, &account->info, sizeof account->info));
    return TDICT_OK;
}
