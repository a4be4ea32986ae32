/* The rule is checked before a call, whatever its size. Samplers wait while the credit is below
 * -tolerance, and writers while it is above tolerance, so the two never wait at once. */
#include "replay/ring.h"

#include <inttypes.h>
#include <math.h>

static void wake(tdi_sleepers *who)
{
    who->wake_at = 0;
    who->futex++;
    tdi_futex_wake(&who->futex, TDI_ALL_BITS);
}

/* The counter was changed by a sequentially consistent operation. */
static void wake_if_reached(tdi_sleepers *who, const _Atomic int64_t *counter)
{
    int64_t wanted = who->wake_at;
    if (TDI_UNLIKELY(wanted) && *counter >= wanted)
        wake(who);
}

/* A waker may die before it wakes, but no sleep is long. The caller read `seen` from the futex
 * before it looked at anything else. */
static tdict_status sleep_until(tdi_sleepers *who, int seen, const _Atomic int64_t *counter,
                                int64_t wanted, tdi_waiter *waiter)
{
    int64_t until, known = who->wake_at;
    TDI_TRY(tdi_waiter_check(waiter, &until));
    while ((!known || wanted < known) &&
           !atomic_compare_exchange_weak(&who->wake_at, &known, wanted))
        continue;
    if (*counter < wanted)
        tdi_futex_sleep(&who->futex, seen, TDI_ALL_BITS, until);
    return TDICT_OK;
}

static int64_t at_least(double count)
{
    const double most = (double)(INT64_MAX / 4);
    return (int64_t)ceil(count > 0 ? TDI_MIN(count, most) : 0);
}

tdict_status tdi_limiter_await_rows(const tdict_replay *ring, int64_t min_size, tdi_waiter *waiter)
{
    const tdi_ring_settings *rule = &ring->settings;
    tdi_ring_control *control = ring->control;
    min_size = TDI_MAX(TDI_MAX(min_size, rule->min_size), 1);
    for (;;) {
        int seen = control->samplers.futex;
        int64_t wanted = min_size, first_id = tdi_first_id(ring), added = tdict_replay_added(ring);
        if (rule->samples_per_insert > 0) {
            double drawn = (double)control->sampled - rule->tolerance;
            wanted = TDI_MAX(wanted, rule->min_size + at_least(drawn / rule->samples_per_insert));
        }
        if (added >= wanted)
            return TDICT_OK;
        if (added < min_size && rule->samples_per_insert > 0) {
            tdi_limiter_starved(ring, first_id + added);
            wanted = TDI_MAX(added + 1, rule->min_size); /* and then again, for the next call */
        }
        TDI_TRY(tdi_waiting_for(
            sleep_until(&control->samplers, seen, &control->cursor, first_id + wanted, waiter),
            "%s in a buffer of %" PRId64 " rows",
            added < min_size ? "enough to draw" : "the rows that samples_per_insert calls for",
            tdict_replay_size(ring)));
    }
}

tdict_status tdi_limiter_await_samples(const tdict_replay *ring, tdi_waiter *waiter)
{
    const tdi_ring_settings *rule = &ring->settings;
    tdi_ring_control *control = ring->control;
    while (rule->samples_per_insert > 0) {
        int seen = control->writers.futex;
        double beyond = (double)(tdict_replay_added(ring) - rule->min_size);
        /* Rounded down, so that rounding cannot hold back the samplers too. */
        int64_t wanted = at_least(floor(beyond * rule->samples_per_insert - rule->tolerance));
        if (control->sampled >= wanted || control->starved_at == control->cursor + 1)
            break;
        TDI_TRY(
            tdi_waiting_for(sleep_until(&control->writers, seen, &control->sampled, wanted, waiter),
                            "the samples that samples_per_insert calls for"));
    }
    return TDICT_OK;
}

void tdi_limiter_added(const tdict_replay *ring)
{
    wake_if_reached(&ring->control->samplers, &ring->control->cursor);
}

void tdi_limiter_sampled(const tdict_replay *ring, int64_t rows)
{
    ring->control->sampled += rows;
    wake_if_reached(&ring->control->writers, &ring->control->sampled);
}

void tdi_limiter_wake_all(const tdict_replay *ring)
{
    wake(&ring->control->samplers);
    wake(&ring->control->writers);
}

void tdi_limiter_settle(const tdict_replay *ring)
{
    double beyond = (double)(tdict_replay_added(ring) - ring->settings.min_size);
    ring->control->sampled = at_least(floor(beyond * ring->settings.samples_per_insert));
}

void tdi_limiter_starved(const tdict_replay *ring, int64_t cursor)
{
    int64_t mark = cursor + 1;
    if (ring->settings.samples_per_insert > 0 &&
        atomic_exchange(&ring->control->starved_at, mark) != mark)
        wake(&ring->control->writers);
}
