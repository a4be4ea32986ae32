/* Copying and filling one contiguous run of bytes. Source and destination never overlap. */
#ifndef TDI_KERNEL_COPY_RUN_H
#define TDI_KERNEL_COPY_RUN_H

#include "kernel/simd/isa.h"

#include <string.h>

/* Streaming a shorter run costs more in partial lines than it saves. */
enum { TDI_MIN_STREAMED_RUN = 512 };

/* A run of `size` to twice `size` bytes is two moves that may overlap each other. */
TDI_INLINE void tdi_copy_ends(char *dst, const char *src, size_t bytes, size_t size)
{
    memcpy(dst, src, size);
    memcpy(dst + bytes - size, src + bytes - size, size);
}

/* Rows are mostly a few bytes long, where the call to memcpy would be most of the cost. */
TDI_INLINE void tdi_copy_run(char *dst, const char *src, int64_t length)
{
    size_t bytes = (size_t)length;
    if (bytes <= 16) {
        if (bytes >= 8)
            tdi_copy_ends(dst, src, bytes, 8);
        else if (bytes >= 4)
            tdi_copy_ends(dst, src, bytes, 4);
        else if (bytes >= 2)
            tdi_copy_ends(dst, src, bytes, 2);
        else if (bytes)
            *dst = *src;
    } else if (bytes <= 32) {
        tdi_copy_ends(dst, src, bytes, 16);
    } else if (bytes <= 64) {
        tdi_copy_ends(dst, src, bytes, 32);
    } else if (bytes <= 128) {
        tdi_copy_ends(dst, src, bytes, 64);
    } else {
        memcpy(dst, src, bytes);
    }
}

/* `stream` holds the kernels that write past the cache, or is NULL to write through it. */
void tdi_copy_long_run(char *dst, const char *src, int64_t bytes, const tdi_simd *stream);
void tdi_fill_run(char *dst, int64_t bytes, const char *item, int64_t item_size,
                  const tdi_simd *stream);

#endif
