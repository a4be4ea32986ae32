/* The compiler makes SSE2 or NEON of four lanes, and plain code for other CPUs. */
#define LANES 4
#define TARGET
#define LOOP tdi_bag_loop_portable
#include "kernel/train/bag_loops.h"
