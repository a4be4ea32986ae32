/* Somewhere to pour bytes, in order: a file, or a filter in front of one. Nothing is written
 * twice or out of order, which mounts of object stores would refuse. */
#ifndef TDI_OUTLET_H
#define TDI_OUTLET_H

#include "io/entry_list.h"

#include <tdict/file.h>

/* What one save has written so far. */
typedef struct tdi_meter {
    const tdict_save_opts *opts;
    int64_t done, total, reported;
} tdi_meter;

typedef struct tdi_outlet {
    /* `row_bytes` is a hint that the data may best be cut at its multiples. */
    tdict_status (*put)(struct tdi_outlet *self, const char *data, int64_t size, int64_t row_bytes);
    tdi_meter *meter; /* may be NULL */
} tdi_outlet;

static inline tdict_status tdi_put(tdi_outlet *outlet, const void *data, int64_t size)
{
    return size ? outlet->put(outlet, data, size, 1) : TDICT_OK;
}

static inline tdict_status tdi_put_buffer(tdi_outlet *outlet, const tdi_buffer *buffer)
{
    TDI_TRY(tdi_buffer_status(buffer));
    return tdi_put(outlet, buffer->data, (int64_t)buffer->size);
}

tdict_status tdi_put_zeros(tdi_outlet *outlet, int64_t size);

/* The elements in row-major order, a few MiB at a time. */
tdict_status tdi_put_leaf(tdi_outlet *outlet, const tdi_leaf *leaf);
tdict_status tdi_put_item(tdi_outlet *outlet, const tdi_item *item);

typedef struct tdi_file_outlet {
    tdi_outlet outlet;
    int fd; /* borrowed */
    int64_t written, sent_to_disk, reserved;
    tdi_buffer pending;
} tdi_file_outlet;

#define TDI_FILE_OUTLET(name) TDI_CLEANUP(tdi_file_outlet_free) tdi_file_outlet name = {0}

void tdi_file_outlet_begin(tdi_file_outlet *self, int fd, tdi_meter *meter);

/* For a writer that knows the file's size: a full disk shows now, and the blocks are adjacent. */
tdict_status tdi_file_outlet_reserve(tdi_file_outlet *self, int64_t size);

static inline int64_t tdi_file_outlet_size(const tdi_file_outlet *self)
{
    return self->written + (int64_t)self->pending.size;
}

tdict_status tdi_file_outlet_flush(tdi_file_outlet *self);
void tdi_file_outlet_free(tdi_file_outlet *self);

#endif
