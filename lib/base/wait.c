#include "base/wait.h"

#include <linux/futex.h>
#include <poll.h>
#include <sys/syscall.h>
#include <time.h>

enum {
    SECOND = 1000000000,
    FIRST_NAP = 50000,
    /* Longer than waking from a sleep takes, or two parties that both sleep would never get back
     * to spinning. */
    SPIN = 100000,
    MOST_SKIPS = 256
};

static TDI_THREAD_LOCAL struct {
    bool (*interrupted)(void *context);
    void *context;
} check;

void tdict_set_interrupt_check(bool (*interrupted)(void *context), void *context)
{
    check.interrupted = interrupted;
    check.context = context;
}

int64_t tdi_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

int64_t tdi_after(int64_t now, double seconds)
{
    if (seconds > SECOND)
        return TDI_NEVER;
    return seconds > 0 ? now + (int64_t)(seconds * SECOND) : now;
}

static struct timespec as_timespec(int64_t nanoseconds)
{
    return (struct timespec){nanoseconds / SECOND, nanoseconds % SECOND};
}

static tdict_status timed_out(double timeout)
{
    if (timeout >= 0)
        return tdi_fail(TDICT_E_TIMEOUT, "timed out after %g s", timeout);
    return tdi_fail(TDICT_E_TIMEOUT, "timed out: a timeout of %g does not wait, and infinity does",
                    timeout);
}

tdict_status tdi_waiter_check(tdi_waiter *waiter, int64_t *sleep_until)
{
    if (check.interrupted && !waiter->quiet && check.interrupted(check.context))
        return tdi_fail(TDICT_E_INTERRUPTED, "interrupted");
    int64_t now = tdi_now();
    if (!waiter->deadline)
        waiter->deadline = tdi_after(now, waiter->timeout);
    if (now >= waiter->deadline)
        return waiter->quiet ? TDICT_E_TIMEOUT : timed_out(waiter->timeout);
    *sleep_until = TDI_MIN(waiter->deadline, now + TDI_MAX_SLEEP);
    return TDICT_OK;
}

tdict_status tdi_waiter_backoff(tdi_waiter *waiter)
{
    int64_t until;
    TDI_TRY(tdi_waiter_check(waiter, &until));
    waiter->nap = TDI_MIN(waiter->nap + waiter->nap / 2 + FIRST_NAP, TDI_MAX_SLEEP);
    int64_t rested = tdi_now() + waiter->nap;
    struct timespec end = as_timespec(TDI_MIN(until, rested));
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL);
    return TDICT_OK;
}

static bool polls_ready(int fd, short events, int64_t nanoseconds)
{
    struct timespec limit = as_timespec(TDI_MAX(nanoseconds, 0));
    return ppoll(&(struct pollfd){.fd = fd, .events = events}, 1, &limit, NULL) > 0;
}

tdict_status tdi_waiter_poll(tdi_waiter *waiter, int fd, short events)
{
    for (int64_t until = 0; !polls_ready(fd, events, until - tdi_now());)
        TDI_TRY(tdi_waiter_check(waiter, &until));
    return TDICT_OK;
}

bool tdi_hung_up(int socket)
{
    return polls_ready(socket, 0, 0);
}

void tdi_futex_sleep(const atomic_int *word, int expected, int bits, int64_t until)
{
    struct timespec end = as_timespec(until);
    syscall(SYS_futex, word, FUTEX_WAIT_BITSET, expected, until == TDI_NEVER ? NULL : &end, NULL,
            bits);
}

void tdi_futex_wake(atomic_int *word, int bits)
{
    syscall(SYS_futex, word, FUTEX_WAKE_BITSET, INT32_MAX, NULL, NULL, bits);
}

bool tdi_spinner_should_spin(tdi_spinner *spinner)
{
    if (!spinner->skips_left)
        return spinner->allowed;
    spinner->skips_left--;
    return false;
}

bool tdi_spinner_continues(tdi_spinner *spinner, int64_t *until)
{
    int64_t now = tdi_now();
    if (!*until)
        *until = now + SPIN;
    if (now < *until)
        return true;
    /* One long wait among short ones is forgiven. */
    spinner->skips_left = spinner->skips;
    spinner->skips = TDI_MIN(2 * spinner->skips + 1, MOST_SKIPS);
    return false;
}
