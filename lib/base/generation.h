#ifndef TDI_BASE_GENERATION_H
#define TDI_BASE_GENERATION_H

/* A number, never 0, that changes in the child of a fork. It dates what a child does not inherit.
 */
unsigned tdi_generation(void);

#endif
