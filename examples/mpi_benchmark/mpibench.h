/* mpibench: times libtdict-mpi beside the bare MPI call on as many bytes in the same kind of
 * memory, and checks every result. It uses nothing but the public API. */
#ifndef MPIBENCH_H
#define MPIBENCH_H

#include "../benchmark/figures.h"

#include <tdict/mpi.h>

/* main.c */

extern int rank, ranks;

_Noreturn void give_up(const char *reason);

#define MUST(call) ((call) ? give_up(tdict_last_error()) : (void)0)

/* data.c */

/* So many float32 leaves, each of so many values. */
typedef struct extent {
    int leaves;
    int64_t length;
} extent;

tdict *new_floats(extent size, tdict_backing backing);
float *leaf_of(const tdict *td, int leaf);

/* Values that tell ranks, leaves and positions apart: `base`, plus `times` a pattern. */
typedef struct values {
    float base, times;
} values;

values values_of(int owner);
values sum_of_all(void);
values mean_of_all(void);
void fill(tdict *td, extent size, values with);
bool holds(const tdict *td, extent size, values expected);

/* cases.c */

typedef enum data_set { LARGE, LARGE_SHARE, WEIGHTS, MANY, TINY } data_set;

typedef struct work {
    tdict_mpi *mpi;
    extent size;
    tdict_backing backing;
    tdict *td;    /* this rank's dict, or its part */
    tdict *whole; /* with a row for each rank */
    tdict_board *board;
    tdict *parameters[2]; /* this and the next: the library's, and the floor's */
    tdict_optimizer *optimizers[2];
    tdict *mean_gradient;
    /* For the floor. */
    int floats;
    tdict *bare, *bare_whole;
    float *buffer, *whole_buffer;
} work;

typedef void step_fn(work *w);

typedef struct bench_case {
    const char *name;
    data_set data;
    tdict_backing backing;
    step_fn *run, *floor;
    bool (*verify)(work *w); /* after `run` on fresh values */
    step_fn *set_up;
    step_fn *forget; /* before every single run, and not timed */
} bench_case;

/* It ends with a case that has no name. */
extern const bench_case cases[];

work start_work(const bench_case *which, bool quick);
void reset_values(work *w);
void release_work(work *w);

#endif
