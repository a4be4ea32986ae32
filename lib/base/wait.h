/* Deadlines, interruption, spinning and sleeping. */
#ifndef TDI_BASE_WAIT_H
#define TDI_BASE_WAIT_H

#include "base/error.h"

#include <tdict/wait.h>

/* Control words that different processes write are this far apart: two lines are fetched together.
 */
enum { TDI_APART = 128 };

/* A futex knows nothing of deaths, so no sleep on one is longer than this many nanoseconds. */
enum { TDI_SLICE = 20000000 };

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

/* Fail if the wait must end, or else say when the next sleep must. */
TDI_SHARED tdict_status tdi_waiter_check(tdi_waiter *waiter, int64_t *sleep_until);

/* The same, and sleep a little longer than last time. For what is too rare to have a futex. */
tdict_status tdi_waiter_nap(tdi_waiter *waiter);

/* The same, until `fd` has one of poll()'s `events` or is hung up. */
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

/* One party's record of whether spinning pays. If it has not lately, because tasks are long or
 * other programs have taken the CPUs, it is tried ever more rarely. */
typedef struct tdi_spinner {
    bool allowed;
    int skips, skips_left;
} tdi_spinner;

bool tdi_spinner_is_due(tdi_spinner *spinner);
bool tdi_spinner_goes_on(tdi_spinner *spinner, int64_t *until);

/* Spin briefly until `done`, which is returned. */
TDI_INLINE bool tdi_spin(tdi_spinner *spinner, bool (*done)(void *context), void *context)
{
    enum { TURNS_PER_CLOCK = 64 };
    if (!tdi_spinner_is_due(spinner))
        return false;
    int64_t until = 0;
    for (unsigned turn = 1; !done(context); turn++) {
        if (turn % TURNS_PER_CLOCK == 0 && !tdi_spinner_goes_on(spinner, &until))
            return false;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("isb");
#endif
    }
    spinner->skips = 0;
    return true;
}

#endif
