#include "storage/device/pinning.h"

#include "base/fork_generation.h"
#include "base/quota.h"
#include "storage/device/budget.h"
#include "storage/device/cuda.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>

/* Whoever pins memory has opened this account, so it cannot fail. */
static tdi_account *host_account(void)
{
    tdi_account *account = NULL;
    (void)tdi_account_of(TDICT_CPU_DEVICE, &account);
    return account;
}

/* Any context will do, and each new one costs a GPU some hundred MB. */
static int some_gpu(void)
{
    for (int gpu = 0; gpu < tdi_gpus_started(); gpu++)
        if (tdi_gpu_is_active(gpu))
            return gpu;
    return 0;
}

static tdict_status register_pages(const tdi_storage *storage, size_t bytes)
{
    TDI_GPU_SCOPE(scope);
    TDI_TRY(tdi_gpu_enter(&scope, some_gpu()));
    uint32_t flags = TDI_CU_HOST_PORTABLE | TDI_CU_HOST_MAPPED;
    TDI_TRY(TDI_CUDA(cuMemHostRegister, storage->base, bytes,
                     flags | (storage->read_only ? TDI_CU_HOST_READ_ONLY : 0)));
    /* The driver may hide the range from forked children, whose handles would then dangle. */
    madvise(storage->base, bytes, MADV_DOFORK);
    return TDICT_OK;
}

static tdict_status mlock_pages(const tdi_storage *storage, size_t bytes)
{
    if (mlock(storage->base, bytes) == 0)
        return TDICT_OK;
    int error = errno;
    struct rlimit limit = {0};
    getrlimit(RLIMIT_MEMLOCK, &limit);
    /* Cached blocks count against the limit too. */
    if (bytes <= limit.rlim_cur && !tdict_memory_trim(TDICT_CPU_DEVICE) &&
        mlock(storage->base, bytes) == 0)
        return TDICT_OK;
    return tdi_fail_os(error, "mlock was refused, with a limit of %ju bytes (ulimit -l)",
                       (uintmax_t)limit.rlim_cur);
}

static tdict_status try_to_lock(const tdi_storage *storage, int64_t bytes)
{
    bool is_file = storage->backing == TDICT_FILE;
    if ((uintptr_t)storage->base % (uintptr_t)getpagesize())
        return tdi_fail(TDICT_E_STATE, "it is a copy of the file's bytes, and not a mapping");
    if (is_file && bytes > TDI_SURELY_FITS && bytes > tdi_memory_room(""))
        return tdi_fail(TDICT_E_NO_MEMORY, "the file is larger than the memory that is left");
    size_t length = TDI_ROUND_UP((size_t)bytes, (size_t)getpagesize());
    return tdi_gpu_count() ? register_pages(storage, length) : mlock_pages(storage, length);
}

/* False if it was refused, or had been done. */
static bool lock_pages(tdi_storage *storage, int64_t bytes)
{
    if (tdi_pages_are_locked(storage))
        return false;
    if (!bytes || !try_to_lock(storage, bytes))
        return atomic_exchange(&storage->locked_in, tdi_fork_generation()) != tdi_fork_generation();
    tdi_account *account = host_account();
    TDI_UPDATE(account, account->info.refusals++,
               snprintf(account->info.refusal, sizeof account->info.refusal,
                        "%" PRId64 " bytes%s stay pageable: %s", bytes,
                        storage->backing == TDICT_FILE ? " of a file" : "", tdict_last_error()));
    return false;
}

void tdi_lock_pages(tdi_storage *storage, int64_t bytes)
{
    lock_pages(storage, bytes);
}

bool tdi_pages_are_locked(const tdi_storage *storage)
{
    if (storage->mapping)
        storage = storage->mapping;
    return storage->locked_in && storage->locked_in == tdi_fork_generation();
}

void tdi_unlock_pages(tdi_storage *storage)
{
    TDI_GPU_SCOPE(scope);
    if (tdi_pages_are_locked(storage) && tdi_gpus_started() && !tdi_gpu_enter(&scope, some_gpu()))
        tdi_cuda.cuMemHostUnregister(storage->base);
}

tdict_status tdi_await_gpu_writes(const tdi_storage *storage)
{
    for (int gpu = 0; tdi_pages_are_locked(storage) && gpu < tdi_gpus_started(); gpu++)
        if (tdi_gpu_is_active(gpu))
            TDI_TRY(tdi_gpu_wait(gpu));
    return TDICT_OK;
}

tdict_status tdi_check_pinnable(const tdi_storage *storage)
{
    if (storage->device.type != TDICT_CPU)
        return tdi_fail(TDICT_E_STATE, "only the CPU's memory can be pinned, and this is on %s",
                        tdict_device_name(storage->device));
    return TDICT_OK;
}

tdict_status tdi_pin_in_place(tdi_storage *storage)
{
    tdi_account *account;
    TDI_TRY(tdi_account_of(TDICT_CPU_DEVICE, &account));
    if (storage->mapping)
        storage = storage->mapping;
    if (lock_pages(storage, storage->size) && storage->backing != TDICT_PINNED)
        TDI_UPDATE(account, account->info.pinned_in_place += storage->size);
    return TDICT_OK;
}

/* The driver waits for other libraries' work before it lets the pages go. */
void tdi_unpin_in_place(tdi_storage *storage)
{
    if (storage->mapping || !tdi_pages_are_locked(storage) || !storage->size)
        return;
    tdi_unlock_pages(storage);
    tdi_account *account = host_account();
    TDI_UPDATE(account, account->info.pinned_in_place -= storage->size);
}
