#ifndef TDI_BASE_CRC32_H
#define TDI_BASE_CRC32_H

#include <stddef.h>
#include <stdint.h>

/* zlib's CRC-32, here because the native format must not depend on an optional library. Start with
 * `crc` 0. */
uint32_t tdi_crc32(uint32_t crc, const void *data, size_t size);

#endif
