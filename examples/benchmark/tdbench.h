/* tdbench: times libtdict beside *floors*, plain C loops that do only the unavoidable work, and
 * checks every result without the library's help. It uses nothing but the public API. */
#ifndef TDBENCH_H
#define TDBENCH_H

#include "figures.h"

#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <tdict/tdict.h>
#include <time.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))

/* main.c */

typedef struct settings {
    const char *input_path;
    const tdict *input; /* if set, it stands in for every data set */
    bool quick, large;
    int scale, workers, pause_us;
    bool chose_workers;
} settings;

extern volatile sig_atomic_t interrupted;

__attribute__((noreturn, format(printf, 1, 2))) void die(const char *format, ...);
void *allocate(size_t count, size_t size);

#define MUST(call) ((call) == TDICT_OK ? (void)0 : die("%s", tdict_last_error()))

/* data.c */

typedef enum data_set { WIDE, NARROW, IMAGES, MANY, CONTROL, FRAMES, WEIGHTS } data_set;

/* A dense dict's leaves as bare memory. */
typedef struct raw_leaf {
    char *data;
    size_t row_bytes;
    bool is_bool;
} raw_leaf;

typedef struct raw_dict {
    raw_leaf *leaves;
    size_t count;
    int64_t rows;
    size_t row_bytes;
} raw_dict;

tdict *load_input(const char *path);
tdict *make_data_set(const settings *with, data_set which, tdict_backing backing);
void restore_data_set(const settings *with, tdict *td);

raw_dict raw_of(const tdict *td);
void fill_with_noise(const tdict *td, uint64_t seed);
uint64_t next_random(uint64_t *state);
uint64_t hash_row(const raw_dict *raw, int64_t row);
bool row_is_zero(const raw_dict *raw, int64_t row);
bool rows_match(const raw_dict *a, int64_t a_row, const raw_dict *b, int64_t b_row);

/* cases.c */

enum { GATHERED_ROWS = 256 };

typedef struct bare_pool bare_pool;
typedef struct learner learner;

typedef struct work {
    const settings *with;
    tdict_backing backing;
    tdict *td;     /* the data set */
    tdict *part;   /* the view of it that the case uses */
    tdict *other;  /* what is copied in or out */
    tdict *result; /* of the latest run, if `keep_result` is set */
    bool keep_result;
    int64_t count; /* rows in `part` */
    raw_dict raw, raw_other;
    uint64_t *row_hashes; /* of the data set before it was written to */
    tdict **rows;
    tdict_plan *plan;
    uint64_t random;
    int64_t drawn[GATHERED_ROWS];
    char path[4096];
    /* For worker_cases.c. */
    int workers;
    double paused_ns;
    tdict_pool *pool;
    bare_pool *bare_pool;
    learner *learner;
    tdict_replay *replay;
    tdict_board *board;
    tdict_queue *queue;
    float weights[GATHERED_ROWS];
    cpu_set_t affinity;          /* to go back to, unless it is empty */
    struct training *training;   /* for optimizer_cases.c */
    struct embedding *embedding; /* for bag_cases.c */
    double bytes_per_step;       /* of a replay buffer, if the case reports that */
} work;

typedef void step_fn(work *w);

typedef struct bench_case {
    const char *name, *about;
    data_set data;
    bool forked;     /* `prepare` and `run` happen in a child, and the parent checks too */
    bool needs_name; /* it needs a name or a descriptor, so it cannot run on the heap */
    bool spins;      /* so a sample waits until the other side has stopped */
    step_fn *set_up, *prepare, *run;
    step_fn *floors[3]; /* the fastest one counts */
    bool (*verify)(work *w);
    double sample_ns;               /* if not the usual */
    long least_repeats;             /* in a sample, if not 1 */
    double (*clock)(const work *w); /* if not the wall clock */
} bench_case;

/* Each list ends with a case that has no name. */
extern const bench_case dict_cases[];

void finish_with(work *w, tdict *result);
void take_rows(work *w, int64_t count);
void remember_rows(work *w);
void make_other(work *w, int64_t rows);
void release_work(work *w);
void remove_scratch(void);

/* worker_cases.c */

extern const bench_case worker_cases[];

int64_t first_row_of(const work *w, int worker, int workers);
void end_workers(work *w);

/* queue_cases.c */

extern const bench_case queue_cases[];

void end_queue(work *w);

/* bag_cases.c */

extern const bench_case bag_cases[];

void end_embedding(work *w);

/* optimizer_cases.c */

extern const bench_case optimizer_cases[];

void end_training(work *w);

/* frame_cases.c */

extern const bench_case frame_cases[];

/* workers.c */

bare_pool *start_bare_pool(const work *w, int count, bool spins);
void end_bare_pool(bare_pool *all);
void round_over_pipes(work *w);
void round_by_spinning(work *w);

/* learner.c */

learner *start_learner(int threads);
void end_learner(learner *self);
void learn(work *w);

/* floor.c */

typedef enum stores { PLAIN, STREAMING, PREFETCHING } stores;

/* `dst` is aligned to a line. A NULL `src` writes zeros. */
void write_bytes(char *dst, const char *src, size_t bytes, stores how);

#define FLOORS(name) floor_##name##_plain, floor_##name##_streaming, floor_##name##_prefetching
step_fn FLOORS(clone), FLOORS(update), FLOORS(copy_out), FLOORS(zero);
void floor_gather(work *w);
void draw_rows(work *w);

/* measure.c */

typedef struct outcome {
    const bench_case *of;
    const char *backend;
    double median_ns, floor_ns; /* the floor is 0 if the case has none */
    int samples, workers;
    int64_t rows;
    size_t leaves;
    long huge_page_kib; /* shared memory or file mapped with huge pages at the time */
    double bytes_per_step;
    bool verified;
} outcome;

double read_clock(clockid_t clock);
outcome run_case(const settings *with, const bench_case *which, tdict_backing backing);

/* report.c */

typedef enum report_format { AS_TABLE, AS_JSON, AS_CSV } report_format;

void report_begin(report_format format, const settings *with);
void report_outcome(report_format format, const outcome *result, bool last);
void report_end(report_format format);
void show_progress(size_t done, size_t total, const char *name, const char *backend);
void clear_progress(void);

#endif
