#include "storage/device/block_source.h"

#include "base/quota.h"
#include "base/threads.h"
#include "storage/device/cuda.h"
#include "storage/device/pinning.h"
#include "storage/huge_pages.h"

#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>

enum {
    EXACT_BYTES = 1 << 20,
    SMALLEST_ON_GPU = 512,
    /* RAM blocks below this come from malloc, as a process has only so many mappings. */
    OWN_MAPPING_BYTES = 256 << 10,
    TOUCHED_AT_ONCE = 16 << 20
};

int64_t tdi_block_size(tdict_device device, int64_t size)
{
    int64_t page = getpagesize(), rounded = device.type == TDICT_CUDA ? SMALLEST_ON_GPU : page;
    if (!size || device.type == TDICT_RAM)
        return size;
    if (size >= EXACT_BYTES)
        return TDI_ROUND_UP(size, page);
    while (rounded < size)
        rounded *= 2;
    return rounded;
}

static bool is_from_malloc(const tdi_storage *storage, int64_t bytes)
{
    return storage->device.type == TDICT_RAM && bytes < OWN_MAPPING_BYTES;
}

typedef struct range {
    char *start;
    int64_t bytes;
} range;

static void touch_pages(void *context, int64_t task)
{
    const range *all = context;
    int64_t end = TDI_MIN((task + 1) * TOUCHED_AT_ONCE, all->bytes), page = getpagesize();
    for (int64_t at = task * TOUCHED_AT_ONCE; at < end; at += page)
        *(volatile char *)(all->start + at) = 0;
}

static tdict_status acquire_on_host(tdi_storage *storage, int64_t bytes)
{
    if (bytes > TDI_SURELY_FITS && bytes > tdi_memory_room(""))
        return tdi_fail(TDICT_E_NO_MEMORY, "that is more than the machine or cgroup has left");
    char *base = tdi_map_aligned(bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED)
        return tdi_no_memory();
    storage->base = base;
    tdict_advise_huge_pages(base, bytes);
    if (storage->device.type == TDICT_CPU) {
        /* Most of the cost of locking is the faults, which it would take on one thread. */
        tdi_parallel_for(TDI_ROUND_UP(bytes, TOUCHED_AT_ONCE) / TOUCHED_AT_ONCE, touch_pages,
                         &(range){base, bytes});
        tdi_lock_pages(storage, bytes);
    }
    return TDICT_OK;
}

tdict_status tdi_block_acquire(tdi_storage *storage, int64_t bytes)
{
    if (is_from_malloc(storage, bytes)) {
        if (posix_memalign((void **)&storage->base, TDI_ALIGNMENT, (size_t)bytes))
            return tdi_no_memory();
        memset(storage->base, 0, (size_t)bytes);
        return TDICT_OK;
    }
    if (storage->device.type != TDICT_CUDA)
        return acquire_on_host(storage, bytes);
    TDI_GPU_SCOPE(scope);
    TDI_TRY(tdi_gpu_enter(&scope, storage->device.index));
    return TDI_CUDA(cuMemAlloc, (void **)&storage->base, (size_t)bytes);
}

void tdi_block_return(tdi_storage *storage, int64_t bytes)
{
    TDI_GPU_SCOPE(scope);
    if (is_from_malloc(storage, bytes)) {
        free(storage->base);
    } else if (storage->device.type != TDICT_CUDA) {
        tdi_unlock_pages(storage);
        munmap(storage->base, (size_t)bytes);
    } else if (tdi_gpus_started() && !tdi_gpu_enter(&scope, storage->device.index)) {
        tdi_cuda.cuMemFree(storage->base);
    }
}

tdict_status tdi_block_zero(tdi_storage *storage)
{
    if (storage->device.type != TDICT_CUDA) {
        memset(storage->base, 0, (size_t)storage->size);
        return TDICT_OK;
    }
    TDI_GPU_SCOPE(scope);
    TDI_TRY(tdi_gpu_enter(&scope, storage->device.index));
    TDI_TRY(TDI_CUDA(cuMemsetD8Async, storage->base, 0, (size_t)storage->size, NULL));
    return TDI_CUDA(cuStreamSynchronize, NULL);
}
