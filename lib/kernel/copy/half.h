/* float16 and bfloat16 in portable C, bit for bit as the F16C and NEON instructions do it. */
#ifndef TDI_KERNEL_COPY_HALF_H
#define TDI_KERNEL_COPY_HALF_H

#include <stdint.h>
#include <string.h>

static inline uint32_t tdi_float_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float tdi_float_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

enum { TDI_FLOAT_INFINITY = 0x7F800000, TDI_HALF_REBIAS = (127 - 15) << 23 };

static inline float tdi_from_half(uint16_t half)
{
    uint32_t sign = (half & 0x8000u) << 16, magnitude = half & 0x7FFFu, bits;
    if (magnitude >= 0x7C00) /* infinity, or a NaN, which comes out quiet */
        bits = TDI_FLOAT_INFINITY | magnitude << 13 | (magnitude > 0x7C00 ? 0x400000 : 0);
    else if (magnitude < 0x400) /* subnormal */
        bits = tdi_float_bits((float)magnitude * 0x1p-24f);
    else
        bits = (magnitude << 13) + TDI_HALF_REBIAS;
    return tdi_float_from_bits(sign | bits);
}

/* Drop the low `shift` bits, rounding to nearest and ties to even. */
static inline uint32_t tdi_round_off(uint32_t bits, int shift)
{
    return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

static inline uint16_t tdi_to_half(float value)
{
    uint32_t bits = tdi_float_bits(value), magnitude = bits & 0x7FFFFFFF, half;
    int exponent = (int)(magnitude >> 23) - 127;
    if (magnitude > TDI_FLOAT_INFINITY)
        half = 0x7E00 | (magnitude >> 13 & 0x3FF);
    else if (exponent > 15)
        half = 0x7C00;
    else if (exponent >= -14)
        half = tdi_round_off(magnitude - TDI_HALF_REBIAS, 13);
    else if (exponent >= -25) /* subnormal */
        half = tdi_round_off((magnitude & 0x7FFFFF) | 0x800000, -1 - exponent);
    else
        half = 0;
    return (uint16_t)((bits >> 16 & 0x8000) | half);
}

enum { TDI_BFLOAT_NAN = 0x7FC0 };

static inline float tdi_from_bfloat(uint16_t bfloat)
{
    return tdi_float_from_bits((uint32_t)bfloat << 16);
}

static inline uint16_t tdi_to_bfloat(float value)
{
    uint32_t bits = tdi_float_bits(value);
    if ((bits & 0x7FFFFFFF) > TDI_FLOAT_INFINITY)
        return TDI_BFLOAT_NAN;
    return (uint16_t)tdi_round_off(bits, 16);
}

#endif
