#include "base/threads.h"

#include "base/error.h"
#include "base/quota.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <tdict/runtime.h>

/* Memory bandwidth runs out well before a large machine's cores do. */
enum { DEFAULT_THREADS = 16, MAX_THREADS = 256, HELPER_STACK_BYTES = 1 << 20 };

typedef struct batch {
    tdi_task_fn *run;
    void *context;
    int64_t count;
    _Atomic int64_t next;
} batch;

typedef struct thread_pool {
    atomic_bool taken; /* by the one caller whose batch the helpers serve */
    pthread_t helpers[MAX_THREADS];
    int started;
    cpu_set_t affinity;
    pthread_mutex_t mutex; /* guards the rest */
    pthread_cond_t work_offered, helpers_left;
    batch *batch;
    int seats; /* helpers that may still join the batch */
    int busy;
} thread_pool;

#define EMPTY_POOL                                                                                 \
    {                                                                                              \
        .mutex = PTHREAD_MUTEX_INITIALIZER, .work_offered = PTHREAD_COND_INITIALIZER,              \
        .helpers_left = PTHREAD_COND_INITIALIZER                                                   \
    }

static thread_pool pool = EMPTY_POOL;
static atomic_int chosen_limit, default_limit, cpu_quota;
static atomic_bool fork_safe;

/* The helpers do not exist in a child, and may have held the mutex: start over. */
static void forget_helpers(void)
{
    pool = (thread_pool)EMPTY_POOL;
    cpu_quota = 0;
}

static void set_up(void)
{
    const char *text = getenv("TDICT_THREADS");
    long count = text ? strtol(text, NULL, 10) : 0;
    default_limit = count > 0 ? (int)TDI_MIN(count, MAX_THREADS) : DEFAULT_THREADS;
    fork_safe = pthread_atfork(NULL, NULL, forget_helpers) == 0;
}

static int allowed_threads(cpu_set_t *affinity)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up);
    if (!fork_safe)
        return 1;
    if (!cpu_quota)
        cpu_quota = tdi_cpu_quota("");
    int limit = chosen_limit, quota = cpu_quota, cpus;
    if (!limit)
        limit = default_limit;
    if (sched_getaffinity(0, sizeof *affinity, affinity) == 0) {
        cpus = CPU_COUNT(affinity);
    } else { /* more CPUs than a cpu_set_t holds */
        CPU_ZERO(affinity);
        cpus = limit;
    }
    return TDI_MIN(limit, TDI_MIN(cpus, quota));
}

int tdict_threads(void)
{
    cpu_set_t affinity;
    return allowed_threads(&affinity);
}

tdict_status tdict_set_threads(int count)
{
    if (count < 0 || count > MAX_THREADS)
        return tdi_fail(TDICT_E_ARG, "%d threads: expected 0 to %d", count, MAX_THREADS);
    chosen_limit = count;
    return TDICT_OK;
}

static void drain(batch *work)
{
    for (int64_t task; (task = work->next++) < work->count;)
        work->run(work->context, task);
}

static void *help(void *unused)
{
    pthread_setname_np(pthread_self(), "tdict-copy");
    pthread_mutex_lock(&pool.mutex);
    for (;;) {
        while (!pool.seats)
            pthread_cond_wait(&pool.work_offered, &pool.mutex);
        pool.seats--;
        pool.busy++;
        batch *work = pool.batch;
        pthread_mutex_unlock(&pool.mutex);
        drain(work);
        pthread_mutex_lock(&pool.mutex);
        if (--pool.busy == 0)
            pthread_cond_signal(&pool.helpers_left);
    }
    return unused;
}

/* Helpers block asynchronous signals, which belong to the application's own threads. */
static void start_helpers(int wanted)
{
    sigset_t blocked, previous;
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes))
        return;
    pthread_attr_setstacksize(&attributes, HELPER_STACK_BYTES);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    sigfillset(&blocked);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    while (pool.started < wanted &&
           pthread_create(&pool.helpers[pool.started], &attributes, help, NULL) == 0)
        pool.started++;
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_attr_destroy(&attributes);
}

static void follow_affinity(const cpu_set_t *affinity)
{
    if (CPU_EQUAL(affinity, &pool.affinity))
        return;
    pool.affinity = *affinity;
    for (int i = 0; i < pool.started; i++)
        pthread_setaffinity_np(pool.helpers[i], sizeof *affinity, affinity);
}

static void share(batch *work, int helpers)
{
    int cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    pthread_mutex_lock(&pool.mutex);
    pool.batch = work;
    pool.seats = helpers;
    pthread_mutex_unlock(&pool.mutex);
    for (int i = 0; i < helpers; i++)
        pthread_cond_signal(&pool.work_offered);

    drain(work);

    /* A helper that has not woken yet is not waited for. */
    pthread_mutex_lock(&pool.mutex);
    pool.seats = 0;
    while (pool.busy)
        pthread_cond_wait(&pool.helpers_left, &pool.mutex);
    pthread_mutex_unlock(&pool.mutex);
    pthread_setcancelstate(cancel_state, NULL);
}

void tdi_parallel_for(int64_t count, tdi_task_fn *run, void *context)
{
    batch work = {.run = run, .context = context, .count = count};
    cpu_set_t affinity;
    int threads = count > 1 ? allowed_threads(&affinity) : 1;
    if (threads < 2 || atomic_exchange(&pool.taken, true)) {
        drain(&work);
        return;
    }
    int helpers = (int)TDI_MIN(threads, count) - 1;
    follow_affinity(&affinity);
    if (pool.started < helpers)
        start_helpers(helpers);
    share(&work, TDI_MIN(helpers, pool.started));
    pool.taken = false;
}
