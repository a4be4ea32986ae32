/* The loops of bag_loops.h, compiled for AVX-512. */
#include "kernel/train/bag_run.h"

#ifdef __x86_64__
#define LANES 16
#define TARGET __attribute__((target("avx512f,prfchw")))
#define LOOP tdi_bag_loop_avx512
#include "kernel/train/bag_loops.h"
#endif
