/* zlib's CRC-32, made safe for empty buffers. */
#ifndef TDI_BASE_CRC32_H
#define TDI_BASE_CRC32_H

#include <stdint.h>
#include <zlib.h>

/* Start with `crc` 0. zlib would take an empty buffer's NULL as a request to start again. */
static inline uint32_t tdi_crc32(uint32_t crc, const void *data, size_t size)
{
    return size ? (uint32_t)crc32_z(crc, data, size) : crc;
}

#endif
