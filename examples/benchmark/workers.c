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

/* A spinner parks on its pipe when it is not being timed, and gives way if it has no core. */
enum { SPINS_TO_YIELD = 1 << 12, SPINS_TO_PARK = 1 << 16, APART = 128 };

typedef struct hand {
    _Alignas(APART) atomic_long asked;
    _Alignas(APART) atomic_long answered;
    atomic_bool parked;
    _Alignas(APART) pid_t pid;
    int orders, answers; /* the parent's ends */
} hand;

struct crew {
    int count;
    long round;
    hand hands[];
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

static bool spin_for_order(hand *mine, long done, int orders)
{
    for (long spins = 1; mine->asked == done; spins++) {
        if (spins % SPINS_TO_YIELD == 0)
            sched_yield();
        if (spins % SPINS_TO_PARK)
            continue;
        mine->parked = true;
        if (!get_byte(orders))
            return false;
    }
    return true;
}

static void be_hand(const work *w, crew *all, int worker, bool spins, int orders, int answers)
{
    hand *mine = &all->hands[worker];
    for (int earlier = 0; earlier <= worker; earlier++)
        close(all->hands[earlier].orders);
    for (long done = 0; spins ? spin_for_order(mine, done, orders) : get_byte(orders);) {
        write_row(w, worker, all->count);
        if (spins)
            atomic_store_explicit(&mine->answered, ++done, memory_order_release);
        else
            put_byte(answers);
    }
    _exit(EXIT_SUCCESS);
}

static size_t bytes_for(int count)
{
    return sizeof(crew) + (size_t)count * sizeof(hand);
}

crew *start_crew(const work *w, int count, bool spins)
{
    crew *all =
        mmap(NULL, bytes_for(count), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (all == MAP_FAILED)
        die("out of memory");
    all->count = count;
    fflush(NULL);
    for (int worker = 0; worker < count; worker++) {
        int orders[2], answers[2];
        if (pipe(orders) || pipe(answers))
            die("cannot make a pipe: %m");
        all->hands[worker].orders = orders[1];
        all->hands[worker].answers = answers[0];
        pid_t pid = fork();
        if (pid < 0)
            die("cannot fork: %m");
        if (!pid)
            be_hand(w, all, worker, spins, orders[0], answers[1]);
        all->hands[worker].pid = pid;
        close(orders[0]);
        close(answers[1]);
    }
    return all;
}

void end_crew(crew *all)
{
    if (!all)
        return;
    for (const hand *it = all->hands; it < all->hands + all->count; it++) {
        kill(it->pid, SIGKILL);
        close(it->orders);
        close(it->answers);
        TEMP_FAILURE_RETRY(waitpid(it->pid, NULL, 0));
    }
    munmap(all, bytes_for(all->count));
}

void round_over_pipes(work *w)
{
    const hand *hands = w->crew->hands;
    for (int i = 0; i < w->crew->count; i++)
        put_byte(hands[i].orders);
    for (int i = 0; i < w->crew->count; i++)
        if (!get_byte(hands[i].answers))
            die("a worker has died");
}

void round_by_spinning(work *w)
{
    hand *first = w->crew->hands, *end = first + w->crew->count;
    long round = ++w->crew->round;
    for (hand *it = first; it < end; it++)
        atomic_store_explicit(&it->asked, round, memory_order_release);
    for (hand *it = first; it < end; it++)
        for (long spins = 1; it->answered != round; spins++) {
            if (spins % SPINS_TO_YIELD)
                continue;
            if (atomic_exchange(&it->parked, false))
                put_byte(it->orders);
            sched_yield();
        }
}
