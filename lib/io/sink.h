/* A sink takes a stream of bytes: a file, or a filter in front of one. Nothing is written twice or
 * out of order, which mounts of object stores would refuse. */
#ifndef TDI_IO_SINK_H
#define TDI_IO_SINK_H

#include "io/entry_list.h"

#include <tdict/file.h>

/* What one save has written so far. */
typedef struct tdi_progress {
    const tdict_save_opts *opts;
    int64_t done, total, reported;
} tdi_progress;

typedef struct tdi_sink {
    /* `row_bytes` is a hint that the data may best be cut at its multiples. */
    tdict_status (*put)(struct tdi_sink *self, const char *data, int64_t size, int64_t row_bytes);
    tdi_progress *progress; /* may be NULL */
} tdi_sink;

static inline tdict_status tdi_put(tdi_sink *sink, const void *data, int64_t size)
{
    return size ? sink->put(sink, data, size, 1) : TDICT_OK;
}

static inline tdict_status tdi_put_buffer(tdi_sink *sink, const tdi_buffer *buffer)
{
    TDI_TRY(tdi_buffer_status(buffer));
    return tdi_put(sink, buffer->data, (int64_t)buffer->size);
}

tdict_status tdi_put_zeros(tdi_sink *sink, int64_t size);

/* The elements in row-major order, a few MiB at a time. */
tdict_status tdi_put_leaf(tdi_sink *sink, const tdi_leaf *leaf);
tdict_status tdi_put_item(tdi_sink *sink, const tdi_item *item);

typedef struct tdi_file_sink {
    tdi_sink sink;
    int fd; /* borrowed */
    int64_t written, sent_to_disk, reserved;
    tdi_buffer buffered;
} tdi_file_sink;

#define TDI_FILE_SINK(name) TDI_CLEANUP(tdi_file_sink_free) tdi_file_sink name = {0}

void tdi_file_sink_begin(tdi_file_sink *self, int fd, tdi_progress *progress);

/* For a writer that knows the file's size: a full disk shows now, and the blocks are adjacent. */
tdict_status tdi_file_sink_reserve(tdi_file_sink *self, int64_t size);

static inline int64_t tdi_file_sink_size(const tdi_file_sink *self)
{
    return self->written + (int64_t)self->buffered.size;
}

tdict_status tdi_file_sink_flush(tdi_file_sink *self);
void tdi_file_sink_free(tdi_file_sink *self);

#endif
