/* Letting other threads run during large copies and waits. */
#ifndef PYTDICT_GIL_H
#define PYTDICT_GIL_H

#include "core.h"

/* For work that is worth releasing the GIL whatever its size. */
#define ALWAYS_LARGE INT64_MAX

/* A call that reads or writes the values of some dicts. Getting the GIL back from a busy thread can
 * take 5 ms, so a small call keeps it. If it is large, or may wait for a GPU, the dicts are
 * replaced with shallow copies for its duration, so that other threads may change their keys
 * meanwhile. */
typedef struct work {
    tdict **dicts;
    size_t copied;
    PyThreadState *released;
} work;

/* For the library's calls that release it by themselves. */
extern const tdict_gil the_gil;

static inline bool is_large(int64_t bytes)
{
    return bytes >= TDICT_LARGE_COPY;
}

/* The rough size of the part of `bytes` that the first term of `index` takes. */
int64_t indexed_bytes(const tdict *td, int64_t bytes, tdict_idx index);

/* `bytes`, unless copying them to that place or from that array is slow however few they are. */
int64_t cost_at(const tdict_place *place, int64_t bytes);
int64_t cost_from(const tdict_array *array, int64_t bytes);

tdict_status work_begin(work *self, int64_t bytes, tdict **dicts, size_t count) SHARED(work_begin);
tdict_status work_end(work *self, tdict_status status) SHARED(work_end);

/* The status of `call`, which uses `dicts[0]` to `dicts[count - 1]` and no Python object. */
#define WORK(bytes, dicts, count, call)                                                            \
    __extension__({                                                                                \
        work work_;                                                                                \
        tdict_status began_ = work_begin(&work_, bytes, dicts, count);                             \
        work_end(&work_, began_ ? began_ : (call));                                                \
    })

/* WORK() on what is under one key, without its look at the device of every leaf. */
#define WORK_AT(td, key, call)                                                                     \
    (is_large(tdict_copy_cost(td, key)) ? WORK(ALWAYS_LARGE, &(td), 1, call) : (call))

#define WITHOUT_GIL(call) WORK(ALWAYS_LARGE, NULL, 0, call)

/* A pool, loader or communicator: one thread at a time may use it, and any may close it. */
typedef struct turn {
    const char *noun;
    unsigned long holder; /* a thread, or 0 */
    _Atomic bool closing;
    bool spins; /* its waits never sleep, and would take the GIL at every look */
} turn;

/* Let other threads run for a moment. */
void nap(void);

/* False, with an exception, if it is taken or `handle` is NULL. */
bool take_turn(turn *self, const void *handle) SHARED(take_turn);

/* While one of these is in force, a signal handler that raises ends any wait, and so does closing.
 */
typedef struct interruption {
    struct interruption *outer;
    const turn *turn;
    double next_look; /* if the turn spins */
} interruption;

void interruption_begin(interruption *self, const turn *whose) SHARED(interruption_begin);
void interruption_end(const interruption *self) SHARED(interruption_end);

/* `turn` may be NULL. */
#define INTERRUPTIBLE(turn, call)                                                                  \
    __extension__({                                                                                \
        interruption interruption_;                                                                \
        interruption_begin(&interruption_, turn);                                                  \
        tdict_status waited_ = (call);                                                             \
        interruption_end(&interruption_);                                                          \
        waited_;                                                                                   \
    })

/* WORK() for a call that may wait. */
#define WAIT(turn, dicts, count, call) INTERRUPTIBLE(turn, WORK(ALWAYS_LARGE, dicts, count, call))

/* A progress callback whose context is a callable. Once that has raised, it is not called again. */
void report_progress(int64_t done, int64_t total, void *callable);

#endif
