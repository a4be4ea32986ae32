#include "storage/huge_pages.h"

#include "base/compiler.h"

#include <errno.h>
#include <sys/mman.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux 6.1 */
#endif

static char *next_boundary(char *address)
{
    return address + (-(uintptr_t)address % TDI_HUGE_PAGE);
}

void *tdi_map_aligned(int64_t size, int protection, int flags, int fd, int64_t offset)
{
    if (size < TDI_WORTH_HUGE_PAGES)
        return mmap(NULL, (size_t)size, protection, flags, fd, offset);
    size_t page = (size_t)sysconf(_SC_PAGESIZE), length = TDI_ROUND_UP((size_t)size, page);
    char *room = mmap(NULL, length + TDI_HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED)
        return room;
    char *start = next_boundary(room);
    if (mmap(start, length, protection, flags | MAP_FIXED, fd, offset) == MAP_FAILED) {
        int error = errno;
        munmap(room, length + TDI_HUGE_PAGE);
        errno = error;
        return MAP_FAILED;
    }
    if (start != room)
        munmap(room, (size_t)(start - room));
    munmap(start + length, (size_t)(room + TDI_HUGE_PAGE - start));
    return start;
}

void tdict_advise_huge_pages(void *data, int64_t bytes)
{
    char *first = next_boundary(data);
    if (data && bytes >= TDI_WORTH_HUGE_PAGES)
        madvise(first, (size_t)((char *)data + bytes - first) / TDI_HUGE_PAGE * TDI_HUGE_PAGE,
                MADV_HUGEPAGE);
}

/* Most systems never give shared memory huge pages on a fault, but allow a collapse, which needs
 * one small page to start from. The first refusal ends it, since each may have compacted memory. */
void tdi_preallocate_huge_pages(int fd, int64_t offset, int64_t size)
{
    char *data = tdi_map_aligned(size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
    if (data == MAP_FAILED)
        return;
    for (int64_t at = 0; at + TDI_HUGE_PAGE <= size; at += TDI_HUGE_PAGE)
        if (pwrite(fd, "", 1, offset + at) != 1 || madvise(data + at, TDI_HUGE_PAGE, MADV_COLLAPSE))
            break;
    munmap(data, (size_t)size);
}

void tdi_collapse_into_huge_pages(void *start, int64_t size)
{
    if (size >= TDI_WORTH_HUGE_PAGES)
        madvise(start, (size_t)(size / TDI_HUGE_PAGE * TDI_HUGE_PAGE), MADV_COLLAPSE);
}
