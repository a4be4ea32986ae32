/* Telling the kernel which pages will be needed. All of it is advice, which cannot fail. */
#ifndef TDI_STORAGE_PAGING_H
#define TDI_STORAGE_PAGING_H

#include "storage/storage.h"

/* Map the pages of a range in shm now. */
void tdi_populate_range(const tdi_storage *storage, char *start, int64_t size);

/* Start reading a range of a file from disk. A fault on it then brings no read-ahead, so there is
 * no need for MADV_RANDOM, which would make writing several times slower. */
void tdi_prefetch_range(const tdi_storage *storage, char *start, int64_t size);

/* Unmap the pages of a range of a shared file, which stay in the page cache. Passing over a large
 * file would otherwise count all of it against this process. Any other storage is left alone. */
void tdi_evict_range(const tdi_storage *storage, char *start, int64_t size);

/* Start writing a range of a file to disk. */
void tdi_start_writeback(int fd, int64_t offset, int64_t size);

/* Whether a write there would succeed. Always false before Linux 5.14. */
bool tdi_is_writable(char *address);

#endif
