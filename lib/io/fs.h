/* Writing and reading the bytes of a file. */
#ifndef TDI_IO_FS_H
#define TDI_IO_FS_H

#include "base/buffer.h"

tdict_status tdi_write_exactly(int fd, const void *data, int64_t size, int64_t offset);

/* Append a whole regular file of at most `limit` bytes. */
tdict_status tdi_read_file(int directory, const char *name, int64_t limit, tdi_buffer *out);

#endif
