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

/* For the library's `_nogil` calls, which release the GIL themselves. */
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

/* WORK() on what is under one key, without checking the device of every other leaf. */
#define WORK_AT(td, key, call)                                                                     \
    (is_large(tdict_copy_cost(td, key)) ? WORK(ALWAYS_LARGE, &(td), 1, call) : (call))

#define WITHOUT_GIL(call) WORK(ALWAYS_LARGE, NULL, 0, call)

/* Guards a pool, loader, optimizer or communicator, which one thread at a time may use. A second
 * thread gets an exception instead of waiting. Any thread may ask to close the object. */
typedef struct guard {
    const char *noun;
    unsigned long holder; /* a thread, or 0 */
    _Atomic bool closing;
    bool spins; /* its waits never sleep, and would take the GIL at every poll */
} guard;

/* Let other threads run for a moment. */
void yield_gil(void);

/* False, with an exception, if a call holds the guard or `handle` is NULL. */
bool guard_acquire(guard *self, const void *handle) SHARED(guard_acquire);

/* While one of these is in force, a wait ends if a signal handler raises, or if the guarded object
 * is closed. */
typedef struct interruption {
    struct interruption *outer;
    const guard *guard;
    double next_poll; /* if the guard's waits spin */
} interruption;

void interruption_begin(interruption *self, const guard *whose) SHARED(interruption_begin);
void interruption_end(const interruption *self) SHARED(interruption_end);

/* `guard` may be NULL. */
#define INTERRUPTIBLE(guard, call)                                                                 \
    __extension__({                                                                                \
        interruption interruption_;                                                                \
        interruption_begin(&interruption_, guard);                                                 \
        tdict_status waited_ = (call);                                                             \
        interruption_end(&interruption_);                                                          \
        waited_;                                                                                   \
    })

/* WORK() for a call that may wait. */
#define WAIT(guard, dicts, count, call) INTERRUPTIBLE(guard, WORK(ALWAYS_LARGE, dicts, count, call))

/* A progress callback whose context is a callable. Once that has raised, it is not called again. */
void report_progress(int64_t done, int64_t total, void *callable);

#endif
