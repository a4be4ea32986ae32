/* Deadlines, interruption, spinning and sleeping. */
#ifndef TDI_BASE_WAIT_H
#define TDI_BASE_WAIT_H

#include "base/error.h"

#include <tdict/wait.h>

/* Words that different processes write lie this far apart, since CPUs fetch cache lines in
 * pairs. */
enum { TDI_FALSE_SHARING = 128 };

/* A futex does not wake when its peer dies, so no sleep on one lasts more nanoseconds than this. */
enum { TDI_MAX_SLEEP = 20000000 };

#define TDI_NEVER INT64_MAX

/* Monotonic nanoseconds. */
int64_t tdi_now(void);
int64_t tdi_after(int64_t now, double seconds);

typedef struct tdi_waiter {
    double timeout;
    bool quiet;       /* not to be interrupted, and leaves the last error alone: for clean-ups */
    int64_t deadline; /* 0 until first needed, so that a call that does not wait reads no clock */
    int64_t nap;
} tdi_waiter;

#define TDI_WAITER(seconds) (&(tdi_waiter){.timeout = (seconds)})

/* Fail if the wait has timed out or been interrupted. Otherwise set when the next sleep must
 * end. */
TDI_SHARED tdict_status tdi_waiter_check(tdi_waiter *waiter, int64_t *sleep_until);

/* The same check, then a sleep a little longer than the last. For events too rare to have a
 * futex. */
tdict_status tdi_waiter_backoff(tdi_waiter *waiter);

/* Wait until `fd` has one of poll()'s `events` or is hung up, with the same checks. */
tdict_status tdi_waiter_poll(tdi_waiter *waiter, int fd, short events);

bool tdi_hung_up(int socket);

/* Say what a wait that timed out or was interrupted was for. */
#define tdi_waiting_for(status, ...)                                                               \
    __extension__({                                                                                \
        tdict_status waited_ = (status);                                                           \
        if (waited_ == TDICT_E_TIMEOUT || waited_ == TDICT_E_INTERRUPTED)                          \
            tdi_error_prefix("waiting for " __VA_ARGS__);                                          \
        waited_;                                                                                   \
    })

/* Futexes in shared memory. A wake reaches the sleepers that have one of its `bits`. A sleep may
 * end early for any reason. */
enum { TDI_ALL_BITS = -1 };
void tdi_futex_sleep(const atomic_int *word, int expected, int bits, int64_t until);
void tdi_futex_wake(atomic_int *word, int bits);

TDI_INLINE void tdi_cpu_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* One party's record of whether spinning pays. If it has not lately, because tasks are long or
 * other programs have taken the CPUs, it is tried ever more rarely. */
typedef struct tdi_spinner {
    bool allowed;
    int skips, skips_left;
} tdi_spinner;

bool tdi_spinner_should_spin(tdi_spinner *spinner);
bool tdi_spinner_continues(tdi_spinner *spinner, int64_t *until);

/* Spin briefly, and return whether `done` became true. */
TDI_INLINE bool tdi_spin(tdi_spinner *spinner, bool (*done)(void *context), void *context)
{
    enum { SPINS_PER_CLOCK = 64 };
    if (!tdi_spinner_should_spin(spinner))
        return false;
    int64_t until = 0;
    for (unsigned spins = 1; !done(context); spins++) {
        if (spins % SPINS_PER_CLOCK == 0 && !tdi_spinner_continues(spinner, &until))
            return false;
        tdi_cpu_relax();
    }
    spinner->skips = 0;
    return true;
}

#endif
