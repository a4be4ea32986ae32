#include "base/buffer.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void *tdi_buffer_extend(tdi_buffer *buffer, size_t size)
{
    if (buffer->failed || size > SIZE_MAX / 4) {
        buffer->failed = true;
        return NULL;
    }
    if (buffer->size + size >= buffer->capacity) {
        size_t capacity = TDI_MAX(buffer->size + size + 256, buffer->capacity * 2);
        char *data = realloc(buffer->data, capacity);
        if (!data) {
            buffer->failed = true;
            return NULL;
        }
        buffer->data = data;
        buffer->capacity = capacity;
    }
    char *added = memset(buffer->data + buffer->size, 0, size + 1);
    buffer->size += size;
    return added;
}

void tdi_buffer_append(tdi_buffer *buffer, const void *data, size_t size)
{
    void *added = tdi_buffer_extend(buffer, size);
    if (added && size)
        memcpy(added, data, size);
}

void tdi_buffer_printf(tdi_buffer *buffer, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    size_t length = (size_t)vsnprintf(NULL, 0, format, args);
    va_end(args);
    char *added = tdi_buffer_extend(buffer, length);
    if (!added)
        return;
    va_start(args, format);
    vsnprintf(added, length + 1, format, args);
    va_end(args);
}

void tdi_buffer_truncate(tdi_buffer *buffer, size_t size)
{
    buffer->size = size;
    if (buffer->data)
        buffer->data[size] = '\0';
}

void tdi_buffer_free(tdi_buffer *buffer)
{
    free(buffer->data);
    *buffer = (tdi_buffer){0};
}

tdict_status tdi_buffer_take(tdi_buffer *buffer, char **out)
{
    if (!tdi_buffer_extend(buffer, 0))
        return tdi_no_memory();
    *out = buffer->data;
    *buffer = (tdi_buffer){0};
    return TDICT_OK;
}

void tdict_string_free(char *text)
{
    free(text);
}
