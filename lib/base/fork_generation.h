/* Detecting forks. */
#ifndef TDI_BASE_FORK_GENERATION_H
#define TDI_BASE_FORK_GENERATION_H

/* A number, never 0, that changes in the child of a fork. Store it with a resource that a child
 * does not inherit, to tell later whether that is still valid. */
unsigned tdi_fork_generation(void);

#endif
