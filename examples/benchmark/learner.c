/* A stand-in for a learner that needs every CPU: threads that each do the same fixed work. */
#include "tdbench.h"

#include <pthread.h>
#include <stdlib.h>

static const double work_ns = 1e6;

struct learner {
    pthread_barrier_t barrier;
    long turns; /* 0 to end */
    int helpers;
    pthread_t threads[];
};

static void compute(long turns)
{
    for (uint64_t state = 0; turns--;) {
        state = next_random(&state);
        __asm__ volatile("" : "+r"(state));
    }
}

static bool take_part(learner *self)
{
    pthread_barrier_wait(&self->barrier);
    long turns = self->turns;
    compute(turns);
    pthread_barrier_wait(&self->barrier);
    return turns;
}

static void *help(void *self)
{
    while (take_part(self))
        continue;
    return NULL;
}

learner *start_learner(int threads)
{
    enum { TRIAL_TURNS = 1000000 };
    learner *self = allocate(1, sizeof *self + (size_t)threads * sizeof *self->threads);
    double start = read_clock(CLOCK_THREAD_CPUTIME_ID);
    compute(TRIAL_TURNS);
    self->turns = (long)(TRIAL_TURNS * work_ns / (read_clock(CLOCK_THREAD_CPUTIME_ID) - start + 1));
    pthread_barrier_init(&self->barrier, NULL, (unsigned)threads);
    for (; self->helpers < threads - 1; self->helpers++)
        if (pthread_create(&self->threads[self->helpers], NULL, help, self))
            die("cannot start a thread");
    return self;
}

void learn(work *w)
{
    take_part(w->learner);
}

void end_learner(learner *self)
{
    if (!self)
        return;
    self->turns = 0;
    take_part(self);
    while (self->helpers)
        pthread_join(self->threads[--self->helpers], NULL);
    pthread_barrier_destroy(&self->barrier);
    free(self);
}
