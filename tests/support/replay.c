#include "replay.h"

#include "files.h"

#include <math.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static int64_t count_rows(const tdict *rows)
{
    tdict_shape batch = tdict_batch_size(rows);
    int64_t count = 1;
    for (int d = 0; d < batch.rank; d++)
        count *= batch.dims[d];
    return count;
}

tdict *new_rows(tdict_shape batch, int64_t first)
{
    tdict *rows;
    MUST(tdict_new(batch, &rows));
    MUST(tdict_add(rows, NUMBER, TDICT_INT64, TDICT_NO_DIMS));
    MUST(tdict_add(rows, ECHO, TDICT_FLOAT64, TDICT_SHAPE(ECHO_WIDTH)));
    MUST(tdict_add(rows, DONE, TDICT_BOOL, TDICT_NO_DIMS));
    MUST(tdict_add(rows, ENV, TDICT_INT32, TDICT_NO_DIMS));
    number_rows(rows, first);
    return rows;
}

void number_rows(tdict *rows, int64_t first)
{
    int64_t *numbers = numbers_in(rows);
    double *echo = tdict_data(rows, ECHO, TDICT_FLOAT64);
    int32_t *env = tdict_data(rows, ENV, TDICT_INT32);
    bool *done = tdict_data(rows, DONE, TDICT_BOOL);
    for (int64_t row = 0, count = count_rows(rows); row < count; row++) {
        int64_t number = numbers[row] = first + row;
        env[row] = (int32_t)(number % ENVS);
        done[row] = number % DONE_EVERY == DONE_EVERY - 1;
        for (int i = 1; i <= ECHO_WIDTH; i++)
            *echo++ = (double)(number + i);
    }
}

int64_t *numbers_in(const tdict *rows)
{
    return tdict_data(rows, NUMBER, TDICT_INT64);
}

bool is_whole(const tdict *rows, int64_t row)
{
    const double *echo = tdict_data(rows, ECHO, TDICT_FLOAT64);
    int64_t number = numbers_in(rows)[row];
    bool whole = true;
    for (int i = 0; i < ECHO_WIDTH; i++)
        whole &= echo[row * ECHO_WIDTH + i] == (double)(number + i + 1);
    return whole;
}

bool are_whole(const tdict *rows)
{
    bool whole = true;
    for (int64_t row = 0; row < count_rows(rows); row++)
        whole &= is_whole(rows, row);
    return whole;
}

/* A JSON list of the numbers as strings. Their lengths differ, and none is over `length`. */
static char *labels_for(const tdict *rows, int length)
{
    char *json;
    size_t size;
    FILE *out = open_memstream(&json, &size);
    for (int64_t row = 0; row < count_rows(rows); row++) {
        long long number = numbers_in(rows)[row];
        fprintf(out, "%c\"%0*lld\"", row ? ',' : '[', length - (int)(number % 5), number);
    }
    fputc(']', out);
    fclose(out);
    return json;
}

void label_rows(tdict *rows, int length)
{
    AUTO_FREE char *json = labels_for(rows, length);
    MUST(tdict_set_json_per_element(rows, LABEL, json));
}

bool labels_match_numbers(const tdict *rows, int length)
{
    AUTO_FREE char *expected = labels_for(rows, length);
    char *found = NULL;
    bool match = !tdict_get_json(rows, LABEL, &found) && strcmp(found, expected) == 0;
    tdict_string_free(found);
    return match;
}

void release_replay_at(tdict_replay **replay)
{
    tdict_replay_release(*replay);
}

tdict_replay *new_replay(int64_t capacity, const tdict_replay_opts *opts)
{
    return new_replay_at(NULL, capacity, opts);
}

tdict_replay *new_replay_at(const tdict_place *place, int64_t capacity,
                            const tdict_replay_opts *opts)
{
    AUTO tdict *model = new_rows(TDICT_NO_DIMS, -1);
    tdict_replay *replay;
    MUST(tdict_replay_new(model, capacity, place, opts, &replay));
    return replay;
}

void add_rows(tdict_replay *replay, int64_t count)
{
    AUTO tdict *rows = new_rows(TDICT_SHAPE(count), tdict_replay_cursor(replay));
    MUST(tdict_replay_extend(replay, rows, 0, NULL));
}

void assert_holds_last_of(const tdict_replay *replay, int64_t added)
{
    const tdict *ring = tdict_replay_data(replay);
    int64_t capacity = tdict_replay_capacity(replay), size = added < capacity ? added : capacity;
    ck_assert_int_eq(tdict_replay_cursor(replay), added);
    ck_assert_int_eq(tdict_replay_size(replay), size);
    for (int64_t id = added - size; id < added; id++)
        REQUIRE(numbers_in(ring)[id % capacity] == id && is_whole(ring, id % capacity),
                "row %lld is not at its position", (long long)id);
}

void set_priority(tdict_replay *replay, int64_t id, float priority)
{
    MUST(tdict_replay_set_priorities(replay, &id, &priority, 1));
}

tdict *new_batch_for(tdict_sampler sampler, int64_t rows)
{
    return new_rows(sampler == TDICT_SAMPLE_SLICES ? TDICT_SHAPE(rows / 2, 2) : TDICT_SHAPE(rows),
                    -rows);
}

void draw(tdict_replay *replay, int64_t rows, const tdict_sample_opts *opts)
{
    AUTO tdict *batch = new_batch_for(opts->sampler, rows);
    MUST(tdict_replay_sample(replay, batch, opts, 0));
    for (int64_t row = 0; row < (opts->count ? *opts->count : rows); row++)
        REQUIRE(numbers_in(batch)[row] == opts->ids[row] && is_whole(batch, row),
                "id %lld came with row %lld", (long long)opts->ids[row],
                (long long)numbers_in(batch)[row]);
}

void tally(tdict_replay *replay, tdict_sampler sampler, int64_t length, int64_t draws,
           int64_t *counts)
{
    enum { UNITS = 1000 };
    AUTO tdict *no_keys = NULL;
    OK(tdict_new(sampler == TDICT_SAMPLE_SLICES ? TDICT_SHAPE(UNITS, length) : TDICT_SHAPE(UNITS),
                 &no_keys));
    int64_t *ids = calloc((size_t)(UNITS * length), sizeof *ids);
    int64_t capacity = tdict_replay_capacity(replay);
    for (; draws > 0; draws -= UNITS) {
        MUST(tdict_replay_sample(
            replay, no_keys, SAMPLING(.sampler = sampler, .flags = TDICT_SKIP_MISSING, .ids = ids),
            0));
        for (int64_t unit = 1; unit <= UNITS; unit++)
            counts[ids[unit * length - 1] % capacity]++;
    }
    free(ids);
}

void assert_in_proportion(const int64_t *counts, const double *shares, int64_t cells)
{
    double draws = 0, all_shares = 0, chi_square = 0, freedom = -1;
    for (int64_t i = 0; i < cells; i++) {
        draws += (double)counts[i];
        all_shares += shares ? shares[i] : 1;
    }
    for (int64_t i = 0; i < cells; i++) {
        double expected = draws * (shares ? shares[i] : 1) / all_shares;
        REQUIRE(expected || !counts[i], "cell %lld should never be drawn", (long long)i);
        chi_square += expected ? pow((double)counts[i] - expected, 2) / expected : 0;
        freedom += expected > 0;
    }
    /* Wilson and Hilferty's cube root makes the statistic close to normal. */
    double variance = 2 / (9 * freedom);
    double sigmas = (cbrt(chi_square / freedom) - 1 + variance) / sqrt(variance);
    ck_assert_msg(fabs(sigmas) < 3.5, "chi-square is %.1f for %g degrees of freedom: %.1f sigmas",
                  chi_square, freedom, sigmas);
}

void await_at_least(const atomic_int *counter, int value)
{
    while (*counter < value)
        usleep(200);
}

pid_t start_child(child_body *body, tdict_replay *replay, int64_t argument)
{
    pid_t child = fork();
    if (!child)
        _exit(!body(replay, argument));
    ck_assert_int_gt(child, 0);
    return child;
}

static struct {
    void *memory;
    size_t bytes;
} trap;

static void stop_then_open_trap(int signal_number)
{
    (void)signal_number;
    raise(SIGSTOP);
    mprotect(trap.memory, trap.bytes, PROT_READ | PROT_WRITE);
}

void stall_at_echo(tdict *rows)
{
    tdict_array echo;
    tdict_tensor *moved;
    MUST(tdict_peek(rows, ECHO, &echo));
    trap.bytes = (size_t)count_rows(rows) * ECHO_WIDTH * sizeof(double);
    echo.data = trap.memory = memcpy(shared_zeros(trap.bytes), echo.data, trap.bytes);
    MUST(tdict_tensor_wrap(&echo, NULL, NULL, &moved));
    MUST(tdict_set(rows, ECHO, moved));
    tdict_tensor_release(moved);
    sigaction(SIGSEGV, &(struct sigaction){.sa_handler = stop_then_open_trap}, NULL);
    mprotect(trap.memory, trap.bytes, PROT_NONE);
}

void await_stall(pid_t child)
{
    int status = 0;
    ck_assert_int_eq(waitpid(child, &status, WUNTRACED), child);
    ck_assert(WIFSTOPPED(status));
}

static bool add_with_a_stall(tdict_replay *replay, int64_t count)
{
    AUTO tdict *rows = new_rows(TDICT_SHAPE(count), tdict_replay_cursor(replay));
    stall_at_echo(rows);
    return !tdict_replay_extend(replay, rows, 0, NULL);
}

pid_t start_stalled_writer(tdict_replay *replay, int64_t count)
{
    pid_t child = start_child(add_with_a_stall, replay, count);
    await_stall(child);
    return child;
}

void kill_and_reap(pid_t child)
{
    kill(child, SIGKILL);
    ck_assert_int_eq(waitpid(child, NULL, 0), child);
}
