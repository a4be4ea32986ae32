/* The order in which resident rows leave a cache: lowest score first, and then highest rank. An
 * eviction policy is only a way of scoring rows, and no policy ever lowers a score.
 *
 * A batch admits its rows in order of rank, and mostly with one score, so they are kept as they
 * come, in linked *runs*, with a heap of just the runs' first rows. Most victims then cost a
 * comparison or two, where a heap of rows would be walked from top to bottom for each.
 *
 * A hit only marks its row as stale. It is put in its new place if it ever comes to the front. */
#ifndef TDI_TRAIN_CACHE_VICTIMS_H
#define TDI_TRAIN_CACHE_VICTIMS_H

#include <stdbool.h>
#include <stdint.h>

enum { TDI_NO_SLOT = -1, TDI_MOST_HOLDS = INT32_MAX, TDI_OPEN_RUNS = 4 };

typedef struct tdi_slot {
    int64_t id;
    double score;
    uint32_t rank_xor_id; /* the two are equal, or else both fit 32 bits */
    int32_t next;         /* in its run */
    uint32_t holds;
    bool resident;
    bool dirty;  /* it was prepared for writing, or has an update to write back */
    bool queued; /* it is in a run, as is every resident row that is not held */
    bool stale;  /* its score has risen since */
} tdi_slot;

/* A run's first row, with the score that it had when it got there. */
typedef struct tdi_run_head {
    double score;
    int64_t rank;
    int32_t slot;
} tdi_run_head;

typedef struct tdi_victims {
    tdi_slot *slots;
    tdi_run_head *heap; /* with room for a run for each slot */
    int64_t runs;
} tdi_victims;

/* Queue resident rows that are not queued. It is fastest if their ranks rise. */
void tdi_victims_add(tdi_victims *victims, const int64_t *slots, int64_t count);

/* Take out the next row that is not held, of which there must be one. Held rows that come before it
 * are taken out as well, and are to be added again when they are let go. */
int32_t tdi_victims_next(tdi_victims *victims);

#endif
