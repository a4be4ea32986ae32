/* Timing one case on one backend, here or in a forked child. */
#include "tdbench.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { MIN_SAMPLES = 5, MAX_SAMPLES = 2000 };

/* Each sample repeats the work for this long, so that the clock itself does not count. */
static const double usual_sample_ns = 200e3;

typedef struct timer {
    const bench_case *of;
    step_fn *run;
    long repeats;
    double samples[MAX_SAMPLES];
} timer;

double read_clock(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

static double now_ns(void)
{
    return read_clock(CLOCK_MONOTONIC);
}

static double time_once(const timer *t, work *w)
{
    if (t->of->spins)
        nanosleep(&(struct timespec){.tv_nsec = 4000000}, NULL);
    double start = t->of->clock ? t->of->clock(w) : now_ns();
    for (long i = 0; i < t->repeats; i++)
        t->run(w);
    return ((t->of->clock ? t->of->clock(w) : now_ns()) - start) / (double)t->repeats;
}

static void warm_up(timer *t, work *w)
{
    double sample_ns = t->of->sample_ns ? t->of->sample_ns : usual_sample_ns;
    t->run(w);
    t->repeats = t->of->least_repeats ? t->of->least_repeats : 1;
    while (time_once(t, w) * (double)t->repeats < sample_ns)
        t->repeats *= 2;
}

static long huge_page_kib(void)
{
    long total = 0;
    char line[128];
    FILE *file = fopen("/proc/self/smaps_rollup", "re");
    while (file && fgets(line, sizeof line, file))
        if (strstr(line, "PmdMapped:"))
            total += strtol(strchr(line, ':') + 1, NULL, 10);
    if (file)
        fclose(file);
    return total;
}

/* The library and the floors take turns, so that a busy moment slows them alike. */
static void take_samples(const bench_case *which, work *w, outcome *result)
{
    timer timers[1 + COUNT(which->floors)];
    size_t count = 0;
    timers[count++].run = which->run;
    for (size_t i = 0; i < COUNT(which->floors) && which->floors[i]; i++)
        timers[count++].run = which->floors[i];
    for (size_t i = 0; i < count; i++) {
        timers[i].of = which;
        warm_up(&timers[i], w);
    }
    double deadline = now_ns() + (w->with->quick ? 20e6 : 300e6) * (double)count;
    int taken = 0;
    for (; taken < MIN_SAMPLES || (taken < MAX_SAMPLES && now_ns() < deadline); taken++)
        for (size_t i = 0; i < count && !interrupted; i++)
            timers[i].samples[taken] = time_once(&timers[i], w);
    if (interrupted)
        return;
    result->samples = taken;
    result->median_ns = median(timers[0].samples, taken);
    for (size_t i = 1; i < count; i++) {
        double floor = median(timers[i].samples, taken);
        result->floor_ns = i == 1 ? floor : MIN(floor, result->floor_ns);
    }
    result->huge_page_kib = huge_page_kib();
}

static void time_and_verify(const bench_case *which, work *w, outcome *result)
{
    if (which->prepare)
        which->prepare(w);
    take_samples(which, w, result);
    /* The floors wrote too, so restore the data and run the library once more before checking. */
    if (w->row_hashes)
        restore_data_set(w->with, w->td);
    w->keep_result = true;
    which->run(w);
    result->verified = which->verify(w);
}

static void time_in_child(const bench_case *which, work *w, outcome *result)
{
    int channel[2], status;
    fflush(NULL);
    pid_t child = pipe(channel) ? -1 : fork();
    if (child < 0)
        die("cannot fork: %m");
    if (!child) {
        time_and_verify(which, w, result);
        _exit(write(channel[1], result, sizeof *result) != sizeof *result);
    }
    close(channel[1]);
    bool answered = TEMP_FAILURE_RETRY(read(channel[0], result, sizeof *result)) == sizeof *result;
    close(channel[0]);
    TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
    /* What the child wrote must show here. What it only read, it has checked itself. */
    result->verified &= answered && (!w->row_hashes || which->verify(w));
}

outcome run_case(const settings *with, const bench_case *which, tdict_backing backing)
{
    work w = {.with = with, .backing = backing};
    w.td = make_data_set(with, which->data, backing);
    w.raw = raw_of(w.td);
    if (which->set_up)
        which->set_up(&w);
    outcome result = {.of = which, .rows = w.raw.rows, .leaves = w.raw.count, .workers = w.workers};
    (which->forked ? time_in_child : time_and_verify)(which, &w, &result);
    result.bytes_per_step = w.bytes_per_step;
    release_work(&w);
    return result;
}
