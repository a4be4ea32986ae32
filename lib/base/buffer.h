/* A growing run of bytes. Running out of memory is remembered, so callers check once at the end. */
#ifndef TDI_BASE_BUFFER_H
#define TDI_BASE_BUFFER_H

#include "base/error.h"

typedef struct tdi_buffer {
    char *data;
    size_t size, capacity;
    bool failed;
} tdi_buffer;

#define TDI_BUFFER(name) TDI_CLEANUP(tdi_buffer_free) tdi_buffer name = {0}

/* The number of items in a buffer used as an array. */
#define TDI_ITEMS(buffer, type) ((buffer)->size / sizeof(type))

/* Append `size` zero bytes and return them; NULL on failure. A NUL always follows the data. */
void *tdi_buffer_extend(tdi_buffer *buffer, size_t size);
void tdi_buffer_append(tdi_buffer *buffer, const void *data, size_t size);
TDI_PRINTF(2) void tdi_buffer_printf(tdi_buffer *buffer, const char *format, ...);
void tdi_buffer_truncate(tdi_buffer *buffer, size_t size);
void tdi_buffer_free(tdi_buffer *buffer);

/* Hand the contents over as a string. */
tdict_status tdi_buffer_take(tdi_buffer *buffer, char **out);

static inline tdict_status tdi_buffer_status(const tdi_buffer *buffer)
{
    return buffer->failed ? tdi_no_memory() : TDICT_OK;
}

#endif
