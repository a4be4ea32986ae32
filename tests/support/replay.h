/* What the tests of the replay buffer and the loader share. */
#ifndef TESTS_SUPPORT_REPLAY_H
#define TESTS_SUPPORT_REPLAY_H

#include "system.h"

#include <stdatomic.h>

/* Seconds that only turn a hang into a failure. */
#define PATIENCE 100.0

/* Rows prove their own wholeness: NUMBER is an int64, and ECHO holds the next ECHO_WIDTH numbers as
 * float64. ENV, an int32, is the number modulo ENVS, and DONE is true once in DONE_EVERY rows.
 * tests/data/replay-v1.tdict holds such rows, so they must not change. */
#define NUMBER TDICT_KEY("number")
#define ECHO TDICT_KEY("next", "echo")
#define ENV TDICT_KEY("env")
#define DONE TDICT_KEY("next", "done")
enum { ECHO_WIDTH = 12, ENVS = 2, DONE_EVERY = 7, SAMPLERS = TDICT_SAMPLE_UNIFORM + 1 };

/* Rows numbered from `first`, in row-major order. */
tdict *new_rows(tdict_shape batch, int64_t first);
void number_rows(tdict *rows, int64_t first);
int64_t *numbers_in(const tdict *rows);
bool is_whole(const tdict *rows, int64_t row);
bool are_whole(const tdict *rows);

/* Give `rows`, which has one batch dim, a string for each row that spells out its number. */
#define LABEL TDICT_KEY("label")
void label_rows(tdict *rows, int length);
bool labels_match_numbers(const tdict *rows, int length);

#define AUTO_REPLAY __attribute__((cleanup(release_replay_at)))
void release_replay_at(tdict_replay **replay);

/* An empty buffer for such rows. */
#define NEW_REPLAY(capacity, ...) new_replay(capacity, TDICT_OPTS(tdict_replay_opts, __VA_ARGS__))
#define NEW_REPLAY_AT(place, capacity, ...)                                                        \
    new_replay_at(place, capacity, TDICT_OPTS(tdict_replay_opts, __VA_ARGS__))
#define FOR_EVERY_SAMPLER .alpha = 1, .episode_key = ENV, .done_key = DONE
tdict_replay *new_replay(int64_t capacity, const tdict_replay_opts *opts);
tdict_replay *new_replay_at(const tdict_place *place, int64_t capacity,
                            const tdict_replay_opts *opts);

/* Number the rows on from the cursor, so that with one writer each row's number is its id. */
void add_rows(tdict_replay *replay, int64_t count);

/* The buffer is as add_rows() leaves it after `added` rows in all. */
void assert_holds_last_of(const tdict_replay *replay, int64_t added);

void set_priority(tdict_replay *replay, int64_t id, float priority);

#define SAMPLING(...) TDICT_OPTS(tdict_sample_opts, __VA_ARGS__)

/* Only the prioritized sampler takes one. */
#define BETA_FOR(sampler) ((sampler) == TDICT_SAMPLE_PRIORITIZED)

/* A destination for an even number of rows; slices are two steps long. */
tdict *new_batch_for(tdict_sampler sampler, int64_t rows);

/* Sample from what add_rows() added, and check the rows against their ids, which `opts` asks for.
 */
void draw(tdict_replay *replay, int64_t rows, const tdict_sample_opts *opts);

/* Add to `counts` how often each position is drawn, or for slices is drawn as the last step. */
void tally(tdict_replay *replay, tdict_sampler sampler, int64_t length, int64_t draws,
           int64_t *counts);

/* Pearson's test that `counts` are in proportion to `shares`, which may hold zeros; NULL for equal
 * ones. Too good a fit fails as well. */
void assert_in_proportion(const int64_t *counts, const double *shares, int64_t cells);

void await_at_least(const atomic_int *counter, int value);

/* The child exits with 0 if `body` returns true. */
typedef bool child_body(tdict_replay *replay, int64_t argument);
pid_t start_child(child_body *body, tdict_replay *replay, int64_t argument);

/* Make this process stop itself when it next touches ECHO in `rows`: in the middle of a copy. */
void stall_at_echo(tdict *rows);
void await_stall(pid_t child);
void kill_and_reap(pid_t child);

/* A child that is stopped while it adds `count` rows, and finishes on SIGCONT. */
pid_t start_stalled_writer(tdict_replay *replay, int64_t count);

#endif
