/* Unpredictable bits, unlike the seeded streams of random.h. */
#ifndef TDI_BASE_ENTROPY_H
#define TDI_BASE_ENTROPY_H

#include <stdint.h>

/* Constant from one exec() to the next, so forked children get the same value. */
uint64_t tdi_exec_entropy(void);

#endif
