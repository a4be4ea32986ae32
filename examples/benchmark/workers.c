/* Forked workers with no library: over pipes as a baseline, or spinning as a floor. */
#include "tdbench.h"

#include <errno.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

/* A spinner parks on its pipe when it is not being timed, and yields in case it shares a core. */
enum { SPINS_TO_YIELD = 1 << 12, SPINS_TO_PARK = 1 << 16, APART = 128 };

typedef struct bare_worker {
    _Alignas(APART) atomic_long asked;
    _Alignas(APART) atomic_long answered;
    atomic_bool parked;
    _Alignas(APART) pid_t pid;
    int requests, replies; /* the parent's ends */
} bare_worker;

struct bare_pool {
    int count;
    long round;
    bare_worker workers[];
};

static bool get_byte(int fd)
{
    return TEMP_FAILURE_RETRY(read(fd, &(char){0}, 1)) == 1;
}

static void put_byte(int fd)
{
    if (TEMP_FAILURE_RETRY(write(fd, "", 1)) != 1)
        die("cannot write to a pipe: %m");
}

static void write_row(const work *w, int worker, int workers)
{
    int64_t row = first_row_of(w, worker, workers);
    for (size_t i = 0; row < first_row_of(w, worker + 1, workers) && i < w->raw.count; i++) {
        const raw_leaf *leaf = &w->raw.leaves[i];
        memcpy(leaf->data + (size_t)row * leaf->row_bytes, w->raw_other.leaves[i].data,
               leaf->row_bytes);
    }
}

static bool spin_for_request(bare_worker *mine, long done, int requests)
{
    for (long spins = 1; mine->asked == done; spins++) {
        if (spins % SPINS_TO_YIELD == 0)
            sched_yield();
        if (spins % SPINS_TO_PARK)
            continue;
        mine->parked = true;
        if (!get_byte(requests))
            return false;
    }
    return true;
}

static void run_worker(const work *w, bare_pool *all, int worker, bool spins, int requests,
                       int replies)
{
    bare_worker *mine = &all->workers[worker];
    for (int earlier = 0; earlier <= worker; earlier++)
        close(all->workers[earlier].requests);
    for (long done = 0; spins ? spin_for_request(mine, done, requests) : get_byte(requests);) {
        write_row(w, worker, all->count);
        if (spins)
            atomic_store_explicit(&mine->answered, ++done, memory_order_release);
        else
            put_byte(replies);
    }
    _exit(EXIT_SUCCESS);
}

static size_t bytes_for(int count)
{
    return sizeof(bare_pool) + (size_t)count * sizeof(bare_worker);
}

bare_pool *start_bare_pool(const work *w, int count, bool spins)
{
    bare_pool *all =
        mmap(NULL, bytes_for(count), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (all == MAP_FAILED)
        die("out of memory");
    all->count = count;
    fflush(NULL);
    for (int worker = 0; worker < count; worker++) {
        int requests[2], replies[2];
        if (pipe(requests) || pipe(replies))
            die("cannot make a pipe: %m");
        all->workers[worker].requests = requests[1];
        all->workers[worker].replies = replies[0];
        pid_t pid = fork();
        if (pid < 0)
            die("cannot fork: %m");
        if (!pid)
            run_worker(w, all, worker, spins, requests[0], replies[1]);
        all->workers[worker].pid = pid;
        close(requests[0]);
        close(replies[1]);
    }
    return all;
}

void end_bare_pool(bare_pool *all)
{
    if (!all)
        return;
    for (const bare_worker *it = all->workers; it < all->workers + all->count; it++) {
        kill(it->pid, SIGKILL);
        close(it->requests);
        close(it->replies);
        TEMP_FAILURE_RETRY(waitpid(it->pid, NULL, 0));
    }
    munmap(all, bytes_for(all->count));
}

void round_over_pipes(work *w)
{
    const bare_worker *workers = w->bare_pool->workers;
    for (int i = 0; i < w->bare_pool->count; i++)
        put_byte(workers[i].requests);
    for (int i = 0; i < w->bare_pool->count; i++)
        if (!get_byte(workers[i].replies))
            die("a worker has died");
}

void round_by_spinning(work *w)
{
    bare_worker *first = w->bare_pool->workers, *end = first + w->bare_pool->count;
    long round = ++w->bare_pool->round;
    for (bare_worker *it = first; it < end; it++)
        atomic_store_explicit(&it->asked, round, memory_order_release);
    for (bare_worker *it = first; it < end; it++)
        for (long spins = 1; it->answered != round; spins++) {
            if (spins % SPINS_TO_YIELD)
                continue;
            if (atomic_exchange(&it->parked, false))
                put_byte(it->requests);
            sched_yield();
        }
}
