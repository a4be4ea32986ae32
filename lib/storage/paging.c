#include "storage/paging.h"

#include <fcntl.h>
#include <sys/mman.h>

#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22 /* Linux 5.14 */
#define MADV_POPULATE_WRITE 23
#endif

static int advise(char *start, int64_t size, int advice)
{
    size_t into_page = (uintptr_t)start % (size_t)getpagesize();
    return madvise(start - into_page, (size_t)size + into_page, advice);
}

/* In shm a page that is mapped for reading takes no second fault to be written. */
void tdi_populate_range(const tdi_storage *storage, char *start, int64_t size)
{
    if (storage->backing != TDICT_SHM || !advise(start, size, MADV_POPULATE_READ))
        return;
    for (int64_t at = 0, page = getpagesize(); at < size + page; at += page)
        (void)*(volatile char *)(start + TDI_MIN(at, size - 1));
}

void tdi_prefetch_range(const tdi_storage *storage, char *start, int64_t size)
{
    if (storage->backing == TDICT_FILE)
        advise(start, size, MADV_WILLNEED);
}

void tdi_evict_range(const tdi_storage *storage, char *start, int64_t size)
{
    enum { WORTH_FORGETTING = 64 << 10 };
    bool is_mapping = storage->alias;
    if (size >= WORTH_FORGETTING && is_mapping && storage->shares_writes &&
        storage->backing == TDICT_FILE)
        advise(start, size, MADV_DONTNEED);
}

void tdi_start_writeback(int fd, int64_t offset, int64_t size)
{
    sync_file_range(fd, offset, size, SYNC_FILE_RANGE_WRITE);
}

bool tdi_is_writable(char *address)
{
    return advise(address, 1, MADV_POPULATE_WRITE) == 0;
}
