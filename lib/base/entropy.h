/* Bits that nobody can foresee, unlike those of random.h. */
#ifndef TDI_BASE_ENTROPY_H
#define TDI_BASE_ENTROPY_H

#include <stdint.h>

/* The same throughout a run of a program, and in its forked children. */
uint64_t tdi_run_entropy(void);

#endif
