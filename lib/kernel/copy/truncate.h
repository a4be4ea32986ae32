/* From floats to integers. C leaves that undefined out of range; every machine gets what x86-64's
 * instructions give: the most negative value, which narrower types then wrap. */
#ifndef TDI_KERNEL_COPY_TRUNCATE_H
#define TDI_KERNEL_COPY_TRUNCATE_H

#include <stdint.h>

static inline int32_t tdi_truncate_32(double value)
{
    return value > -0x1p31 - 1 && value < 0x1p31 ? (int32_t)value : INT32_MIN;
}

static inline int64_t tdi_truncate_64(double value)
{
    return value >= -0x1p63 && value < 0x1p63 ? (int64_t)value : INT64_MIN;
}

static inline uint64_t tdi_truncate_u64(double value)
{
    return value >= 0x1p63 && value < 0x1p64 ? (uint64_t)value : (uint64_t)tdi_truncate_64(value);
}

#endif
