/* Sorting in time that is linear in the count. */
#ifndef TDI_TRAIN_RADIX_H
#define TDI_TRAIN_RADIX_H

#include <stdint.h>

/* Sort words by their bits from `low` up, stably; the bits below are a payload. `spare` has room
 * for as many, and the result is in whichever of the two is returned. */
uint64_t *tdi_radix_sort(uint64_t *words, uint64_t *spare, uint32_t count, int low);

#endif
