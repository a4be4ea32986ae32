/* The loops of bag_loops.h, compiled for AVX2. */
#include "kernel/train/bag_run.h"

#ifdef __x86_64__
#define LANES 8
#define TARGET __attribute__((target("avx2")))
#define LOOP tdi_bag_loop_avx2
#include "kernel/train/bag_loops.h"
#endif
