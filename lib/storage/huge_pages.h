/* Huge pages, which a random gather needs to get past the TLB, and which spare each process that
 * touches an arena a fault for every 4 KiB. All of this is a request that the kernel may refuse. */
#ifndef TDI_STORAGE_HUGE_PAGES_H
#define TDI_STORAGE_HUGE_PAGES_H

#include <stdint.h>
#include <tdict/engine.h>

enum { TDI_HUGE_PAGE = 2 << 20, TDI_WORTH_HUGE_PAGES = 2 * TDI_HUGE_PAGE };

/* mmap() at an address where huge pages can be used if `size` is worth it. */
void *tdi_map_aligned(int64_t size, int protection, int flags, int fd, int64_t offset);

/* Back as much as possible of an unused part of a segment with huge pages. */
void tdi_preallocate_huge_pages(int fd, int64_t offset, int64_t size);

/* Move a mapping from tdi_map_aligned() to huge pages. That copies it, and fills its holes. */
void tdi_collapse_into_huge_pages(void *start, int64_t size);

#endif
