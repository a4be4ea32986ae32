/* Sampling slices of episodes, against a naive model that remembers each row's predecessor. */
#include "replay/episodes.h"
#include "support/files.h"
#include "support/replay.h"

#include <pthread.h>
#include <tdict/binding.h>

enum { NONE = -1, MOST_IDS = 4000, MOST_WRITERS = 3, MOST_ENVS = 40, MOST_LENGTH = 200 };
enum { BY_EPISODE = 1, BY_DONE = 2, BY_BOTH = 3 };

static int64_t step_before[MOST_IDS];

static bool ends_a_slice(const tdict_replay *replay, int64_t id, int64_t length)
{
    while (id != NONE && --length)
        id = step_before[id];
    return id != NONE && id >= tdict_replay_cursor(replay) - tdict_replay_capacity(replay);
}

/* The buffer gives all of the model's slices, equally often, and no others. */
static void assert_slices_match_model(tdict_replay *replay, int64_t length, int64_t draws)
{
    enum { SLICES = 50 };
    int64_t capacity = tdict_replay_capacity(replay), cursor = tdict_replay_cursor(replay);
    int64_t counts[MOST_IDS] = {0}, ids[SLICES * MOST_LENGTH], valid = 0;
    double shares[MOST_IDS] = {0};
    for (int64_t id = cursor - tdict_replay_size(replay); id < cursor; id++) {
        shares[id % capacity] = ends_a_slice(replay, id, length);
        valid += ends_a_slice(replay, id, length);
    }
    AUTO tdict *batch = NULL;
    AUTO tdict *expected = NULL;
    const tdict *ring = tdict_replay_data(replay);
    const tdict_sample_opts *opts = SAMPLING(.sampler = TDICT_SAMPLE_SLICES, .ids = ids);
    OK(tdict_empty_like(ring, TDICT_SHAPE(SLICES, length), NULL, &batch));
    if (!valid) {
        FAILS(tdict_replay_sample(replay, batch, opts, 0), TDICT_E_TIMEOUT, "a slice that long");
        return;
    }
    OK(tdict_replay_sample(replay, batch, opts, 0));
    for (int64_t i = SLICES * length - 1; i >= 0; i--) {
        REQUIRE(i % length == 0 || ids[i - 1] == step_before[ids[i]], "a slice jumps");
        REQUIRE(ends_a_slice(replay, ids[i], 1), "a slice has a row that is gone");
        ids[i] %= capacity;
    }
    const tdict_array *slots = TDICT_ARRAY(ids, TDICT_INT64, TDICT_SHAPE(SLICES, length));
    OK(tdict_index_copy(ring, TDICT_INDEX(tdict_term_array(slots)), NULL, &expected));
    ck_assert(dicts_equal(batch, expected));
    if (valid > 1 && draws) {
        tally(replay, TDICT_SAMPLE_SLICES, length, draws, counts);
        assert_in_proportion(counts, shares, capacity);
    }
}

static tdict_replay *new_marked(int64_t capacity, int marks)
{
    return NEW_REPLAY(capacity, .episode_key = marks & BY_EPISODE ? ENV : TDICT_ROOT,
                      .done_key = marks & BY_DONE ? DONE : TDICT_ROOT);
}

/* A handle that adds steps of several environments. All writers use the same episode numbers. */
typedef struct writer {
    tdict_replay *handle;
    int64_t source; /* on whose behalf, or NONE */
    int marks, envs;
    int64_t last_id[MOST_ENVS];
    int32_t episodes[MOST_ENVS];
} writer;

static writer new_writer(const tdict_replay *replay, int marks, int envs)
{
    writer self = {.source = NONE, .marks = marks, .envs = envs};
    OK(tdict_replay_attach_fd(tdict_replay_fd(replay), &self.handle));
    for (int env = 0; env < envs; env++)
        self.last_id[env] = NONE;
    return self;
}

static void add_random_steps(writer *self, int64_t count, unsigned short seed[3])
{
    int64_t first = tdict_replay_cursor(self->handle);
    AUTO tdict *rows = new_rows(TDICT_SHAPE(count), first);
    int32_t *marked = tdict_data(rows, ENV, TDICT_INT32);
    bool *done = tdict_data(rows, DONE, TDICT_BOOL);
    for (int64_t i = 0; i < count; i++) {
        int env = (int)(nrand48(seed) % self->envs);
        done[i] = nrand48(seed) % 8 == 0;
        marked[i] = self->marks == BY_EPISODE ? self->episodes[env] * MOST_ENVS - env : env;
        self->episodes[env] += done[i];
        step_before[first + i] = self->last_id[env];
        self->last_id[env] = done[i] ? NONE : first + i;
    }
    MUST(self->source == NONE
             ? tdict_replay_extend(self->handle, rows, 0, NULL)
             : tdict_replay_extend_from(self->handle, rows, self->source, 0, NULL));
}

static const struct {
    int marks, writers, envs;
    int64_t capacity;
} setups[] = {{BY_DONE, 1, 1, 31},         {BY_DONE, 3, 1, 64},  {BY_EPISODE, 1, 1, 9},
              {BY_EPISODE, 2, 5, 150},     {BY_BOTH, 1, 4, 100}, {BY_BOTH, 3, 3, 57},
              {BY_BOTH, 1, MOST_ENVS, 333}};

START_TEST(slices_are_those_of_the_model_as_interleaved_writers_lap_the_ring)
{
    int64_t capacity = setups[_i].capacity;
    AUTO_REPLAY tdict_replay *replay = new_marked(capacity, setups[_i].marks);
    unsigned short seed[3] = {(unsigned short)_i};
    writer writers[MOST_WRITERS];
    for (int i = 0; i < MOST_WRITERS; i++)
        writers[i] = new_writer(replay, setups[_i].marks, setups[_i].envs);
    for (int round = 0; tdict_replay_cursor(replay) < 6 * capacity; round++) {
        add_random_steps(&writers[nrand48(seed) % setups[_i].writers], 1 + nrand48(seed) % 12,
                         seed);
        assert_slices_match_model(replay, 1 + round % 9, 0);
    }
    for (int length = 1; length <= 5; length += 2)
        assert_slices_match_model(replay, length, 200000);
    for (int i = 0; i < MOST_WRITERS; i++)
        tdict_replay_release(writers[i].handle);
}
END_TEST

START_TEST(one_handle_keeps_its_own_episodes_and_those_of_each_source_apart)
{
    const int64_t sources[] = {NONE, 0, (int64_t)1 << 32, INT64_MAX};
    AUTO_REPLAY tdict_replay *replay = new_marked(90, _i);
    unsigned short seed[3] = {(unsigned short)_i};
    writer writers[COUNT(sources)];
    for (int i = 0; i < COUNT(sources); i++) {
        writers[i] = new_writer(replay, _i, 1);
        tdict_replay_release(writers[i].handle);
        writers[i].handle = replay;
        writers[i].source = sources[i];
    }
    for (int round = 0; round < 100; round++) {
        add_random_steps(&writers[nrand48(seed) % COUNT(sources)], 1 + nrand48(seed) % 4, seed);
        assert_slices_match_model(replay, 1 + round % 6, 0);
    }
    assert_slices_match_model(replay, 4, 200000);
    AUTO tdict *rows = new_rows(TDICT_SHAPE(1), 0);
    FAILS(tdict_replay_extend_from(replay, rows, -1, 0, NULL), TDICT_E_ARG, "from 0, not -1");
}
END_TEST

static bool add_episode(tdict_replay *replay, int64_t steps, bool ends)
{
    int64_t first = tdict_replay_cursor(replay);
    AUTO tdict *rows = new_rows(TDICT_SHAPE(steps), first);
    bool *done = tdict_data(rows, DONE, TDICT_BOOL);
    for (int64_t i = 0; i < steps; i++) {
        done[i] = ends && i == steps - 1;
        step_before[first + i] = i ? first + i - 1 : NONE;
    }
    return !tdict_replay_extend(replay, rows, 0, NULL);
}

START_TEST(a_few_valid_slices_among_thousands_of_rows_are_found_and_equally_likely)
{
    AUTO_REPLAY tdict_replay *replay = new_marked(3000, BY_DONE);
    for (int episode = 0; episode < 1200; episode++)
        REQUIRE(add_episode(replay,
                            episode == 400   ? 11
                            : episode == 999 ? 10
                                             : 3,
                            true),
                "refused");
    assert_slices_match_model(replay, 10, 200000);
    assert_slices_match_model(replay, 11, 0);
    assert_slices_match_model(replay, 12, 0);
}
END_TEST

START_TEST(a_slice_may_be_the_whole_ring_and_does_not_join_its_ends)
{
    AUTO_REPLAY tdict_replay *replay = new_marked(10, BY_DONE);
    ck_assert(add_episode(replay, 34, false));
    assert_slices_match_model(replay, 10, 0);
    assert_slices_match_model(replay, 4, 200000);
}
END_TEST

static bool add_open_episode(tdict_replay *replay, int64_t steps)
{
    return add_episode(replay, steps, false);
}

START_TEST(a_forked_child_starts_episodes_of_its_own_and_the_parent_carries_on)
{
    AUTO_REPLAY tdict_replay *replay = new_marked(20, BY_DONE);
    ck_assert(add_open_episode(replay, 3));
    assert_child_succeeds(start_child(add_open_episode, replay, 3));
    ck_assert(add_open_episode(replay, 2));
    memcpy(step_before, (int64_t[]){NONE, 0, 1, NONE, 3, 4, 2, 6}, 8 * sizeof *step_before);
    for (int length = 2; length <= 6; length++)
        assert_slices_match_model(replay, length, 20000);
}
END_TEST

enum { AS_GRID, STRIDED, TIME_FIRST, FLATTENED, WAYS_TO_ROLL_OUT };

START_TEST(each_environment_of_a_rollout_has_episodes_of_its_own)
{
    enum { ENV_COUNT = 3, STEPS = 4 };
    int marks = _i < WAYS_TO_ROLL_OUT ? BY_DONE : BY_BOTH, way = _i % WAYS_TO_ROLL_OUT;
    AUTO_REPLAY tdict_replay *replay = new_marked(31, marks);
    int64_t last[ENV_COUNT] = {NONE, NONE, NONE}, ids[ENV_COUNT * STEPS];
    for (int call = 0; call < 5; call++) {
        bool by_time = way == STRIDED || way == TIME_FIRST;
        AUTO tdict *rows =
            new_rows(by_time ? TDICT_SHAPE(STEPS, ENV_COUNT) : TDICT_SHAPE(ENV_COUNT, STEPS), call);
        AUTO tdict *view = NULL;
        const bool *done = tdict_data(rows, DONE, TDICT_BOOL);
        OK(tdict_fill_(rows, ENV, tdict_int(0)));
        if (way == STRIDED)
            OK(tdict_transpose(rows, 0, 1, &view));
        else if (way == FLATTENED)
            OK(tdict_view(rows, TDICT_SHAPE(-1), &view));
        else if (way == TIME_FIRST)
            OK(tdict_set_dim_names(rows, (const char *[]){"time", NULL}));
        OK(tdict_replay_extend(replay, view ? view : rows, 0, ids));
        bool is_cut = way == FLATTENED; /* since it could be one environment's, in chunks */
        for (int env = 0; env < ENV_COUNT; env++)
            for (int step = 0; step < STEPS; step++) {
                int64_t id = ids[way == TIME_FIRST ? step * ENV_COUNT + env : env * STEPS + step];
                step_before[id] = is_cut && !step ? NONE : last[env];
                last[env] = done[by_time ? step * ENV_COUNT + env : env * STEPS + step] ? NONE : id;
            }
        for (int length = 2; length <= 6; length += 2)
            assert_slices_match_model(replay, length, 20000);
    }
}
END_TEST

START_TEST(rows_that_another_library_flattened_are_cut_where_it_says)
{
    AUTO_REPLAY tdict_replay *replay = new_marked(16, BY_DONE);
    AUTO tdict *rows = new_rows(TDICT_SHAPE(5), 0), *grid = new_rows(TDICT_SHAPE(2, 2), 0);
    AUTO tdict *flat = NULL;
    OK(tdict_fill_(rows, DONE, tdict_int(0)));
    FAILS(tdict_as_flattened(grid, 2, 0, &flat), TDICT_E_ARG, "one batch dim");
    FAILS(tdict_as_flattened(rows, 3, 3, &flat), TDICT_E_ARG, "first step");
    OK(tdict_as_flattened(rows, 3, 1, &flat));
    OK(tdict_replay_extend(replay, flat, 0, NULL));
    OK(tdict_replay_extend(replay, rows, 0, NULL));
    const int64_t before[] = {NONE, 0, NONE, 2, 3, NONE, 5, 6, 7, 8};
    memcpy(step_before, before, sizeof before);
    assert_slices_match_model(replay, 2, 2000);
}
END_TEST

/* Each call has some of the environments, in any order, as [envs, time] or as a plain list. Only
 * a flag shows that a number which has moved is still its own episode's. */
START_TEST(episode_numbers_are_followed_wherever_their_environments_are)
{
    enum { ENV_COUNT = 5 };
    AUTO_REPLAY tdict_replay *replay = new_marked(97, _i ? BY_BOTH : BY_EPISODE);
    unsigned short seed[3] = {1};
    int32_t order[ENV_COUNT] = {0, 1, 2, 3, 4};
    int64_t last[ENV_COUNT] = {NONE, NONE, NONE, NONE, NONE}, id = 0;
    int64_t positions[ENV_COUNT] = {NONE, NONE, NONE, NONE, NONE};
    for (int call = 0; call < 60; call++) {
        int64_t envs = 1 + nrand48(seed) % ENV_COUNT, steps = 1 + nrand48(seed) % 2;
        int64_t other = nrand48(seed) % ENV_COUNT;
        TDI_SWAP(order[0], order[other]);
        AUTO tdict *rows =
            new_rows(call % 7 ? TDICT_SHAPE(envs, steps) : TDICT_SHAPE(envs * steps), id);
        int32_t *numbers = tdict_data(rows, ENV, TDICT_INT32);
        bool *done = tdict_data(rows, DONE, TDICT_BOOL);
        for (int64_t row = 0; row < envs * steps; row++, id++) {
            int32_t env = numbers[row] = order[row / steps];
            done[row] = _i && nrand48(seed) % 8 == 0;
            int64_t position = call % 7 ? row / steps : NONE;
            bool moved = position != NONE && positions[env] != NONE && position != positions[env];
            step_before[id] = moved && !_i ? NONE : last[env];
            last[env] = done[row] ? NONE : id;
            positions[env] = position;
        }
        OK(tdict_replay_extend(replay, rows, 0, NULL));
        assert_slices_match_model(replay, 2 + call % 3, call % 20 ? 0 : 20000);
    }
}
END_TEST

/* One step of each environment, with these episode numbers. */
static tdict_status add_step(tdict_replay *replay, const char *numbers, bool done, int64_t source)
{
    AUTO tdict *rows = new_rows(TDICT_SHAPE((int64_t)strlen(numbers), 1), 0);
    for (int env = 0; numbers[env]; env++)
        ((int32_t *)tdict_data(rows, ENV, TDICT_INT32))[env] = numbers[env] - '0';
    MUST(tdict_fill_(rows, DONE, tdict_int(done)));
    return tdict_replay_extend_from(replay, rows, source, 0, NULL);
}

START_TEST(environments_that_have_only_positions_stay_as_many_until_their_episodes_end)
{
    AUTO_REPLAY tdict_replay *replay = new_marked(32, _i ? BY_BOTH : BY_DONE);
    OK(add_step(replay, "000", false, 0));
    FAILS(add_step(replay, "00", false, 0), TDICT_E_SHAPE, "2 environments");
    ck_assert_int_eq(tdict_replay_cursor(replay), 3);
    OK(add_step(replay, "00", false, 1));
    OK(add_step(replay, "000", true, 0));
    OK(add_step(replay, "00", false, 0));
    const int64_t before[] = {NONE, NONE, NONE, NONE, NONE, 0, 1, 2, NONE, NONE};
    memcpy(step_before, before, sizeof before);
    assert_slices_match_model(replay, 2, 2000);
    OK(tdict_replay_clear(replay));
    OK(add_step(replay, "0000", false, 0));
}
END_TEST

START_TEST(an_environment_does_not_continue_the_episode_whose_number_it_has_reached)
{
    AUTO_REPLAY tdict_replay *replay = new_marked(32, BY_EPISODE);
    const char *calls[] = {"21", "32", "32"};
    for (size_t i = 0; i < TDI_COUNT(calls); i++)
        OK(add_step(replay, calls[i], false, 0));
    const int64_t before[] = {NONE, NONE, NONE, NONE, 2, 3};
    memcpy(step_before, before, sizeof before);
    assert_slices_match_model(replay, 2, 2000);
}
END_TEST

START_TEST(positions_take_over_once_two_environments_share_an_episode_number)
{
    AUTO_REPLAY tdict_replay *replay = new_marked(32, BY_EPISODE);
    const char *calls[] = {"12", "12", "22", "23", "33"};
    for (size_t i = 0; i < TDI_COUNT(calls); i++)
        OK(add_step(replay, calls[i], false, 0));
    const int64_t before[] = {NONE, NONE, 0, 1, NONE, NONE, 4, NONE, NONE, 7};
    memcpy(step_before, before, sizeof before);
    assert_slices_match_model(replay, 2, 2000);
}
END_TEST

typedef struct turn {
    tdict_replay *replay;
    int64_t source;
} turn;

static void *add_two_steps(void *argument)
{
    const turn *it = argument;
    AUTO tdict *rows = new_rows(TDICT_SHAPE(2), 0);
    MUST(tdict_fill_(rows, ENV, tdict_int(0)));
    MUST(it->source == NONE ? tdict_replay_extend(it->replay, rows, 0, NULL)
                            : tdict_replay_extend_from(it->replay, rows, it->source, 0, NULL));
    return NULL;
}

static const struct {
    int marks;
    int64_t source, before[6];
} turns[] = {{BY_DONE, NONE, {NONE, 0, NONE, 2, 1, 4}},
             {BY_EPISODE, NONE, {NONE, 0, NONE, 2, NONE, 4}},
             {BY_DONE, 5, {NONE, 0, 1, 2, 3, 4}}};

START_TEST(a_thread_continues_the_episode_of_another_only_for_a_source)
{
    AUTO_REPLAY tdict_replay *replay = new_marked(10, turns[_i].marks);
    turn each = {replay, turns[_i].source};
    pthread_t other;
    add_two_steps(&each);
    ck_assert(!pthread_create(&other, NULL, add_two_steps, &each) && !pthread_join(other, NULL));
    add_two_steps(&each);
    memcpy(step_before, turns[_i].before, sizeof turns[_i].before);
    for (int length = 2; length <= 5; length++)
        assert_slices_match_model(replay, length, 20000);
}
END_TEST

enum { RACERS = 2, STEPS_EACH = 40000, STEPS_AT_ONCE = 4 };
static atomic_int *racers_done;

static bool add_own_steps(tdict_replay *replay, int64_t first)
{
    AUTO tdict *rows = new_rows(TDICT_SHAPE(STEPS_AT_ONCE), 0);
    bool added = true;
    for (int64_t step = 0; step < STEPS_EACH; step += STEPS_AT_ONCE) {
        number_rows(rows, first + step);
        added &= !tdict_replay_extend(replay, rows, PATIENCE, NULL);
    }
    ++*racers_done;
    return added;
}

START_TEST(slices_stay_whole_and_consecutive_under_racing_writers)
{
    enum { SLICES = 4, LENGTH = 3 };
    AUTO_REPLAY tdict_replay *replay = new_marked(64, BY_BOTH);
    AUTO tdict *batch = new_rows(TDICT_SHAPE(SLICES, LENGTH), 0);
    const int64_t *numbers = numbers_in(batch);
    pid_t racers[RACERS];
    racers_done = shared_zeros(sizeof *racers_done);
    for (int i = 0; i < RACERS; i++)
        racers[i] = start_child(add_own_steps, replay, 2 * STEPS_EACH * i);
    do {
        MUST(
            tdict_replay_sample(replay, batch, SAMPLING(.sampler = TDICT_SAMPLE_SLICES), PATIENCE));
        REQUIRE(are_whole(batch), "a row is torn");
        for (int i = 1; i < SLICES * LENGTH; i++)
            REQUIRE(i % LENGTH == 0 || (numbers[i] == numbers[i - 1] + ENVS &&
                                        numbers[i - 1] % DONE_EVERY != DONE_EVERY - 1),
                    "%lld follows %lld", (long long)numbers[i], (long long)numbers[i - 1]);
    } while (*racers_done < RACERS);
    for (int i = 0; i < RACERS; i++)
        assert_child_succeeds(racers[i]);
}
END_TEST

START_TEST(slices_of_real_episodes_follow_their_trajectory_ids)
{
    const tdict_key trajectory = TDICT_KEY("collector", "traj_ids");
    AUTO tdict *steps = open_as(data_path("cartpole"), TDICT_READ_ONLY);
    AUTO_REPLAY tdict_replay *replay = NULL;
    const int64_t *trajectories = tdict_data(steps, trajectory, TDICT_INT64);
    for (int64_t id = 0; id < tdict_batch_size(steps).dims[0]; id++)
        step_before[id] = id && trajectories[id] == trajectories[id - 1] ? id - 1 : NONE;
    OK(tdict_replay_new(steps, 1500, NULL,
                        TDICT_OPTS(tdict_replay_opts,
                                   .episode_key = _i & BY_EPISODE ? trajectory : TDICT_ROOT,
                                   .done_key = _i & BY_DONE ? DONE : TDICT_ROOT),
                        &replay));
    OK(tdict_replay_extend(replay, steps, 0, NULL));
    assert_slices_match_model(replay, 8, 100000);
    assert_slices_match_model(replay, 80, 20000);
}
END_TEST

/* Threads that share a handle take their ids in one order, and may link their rows in another. */
START_TEST(a_slow_thread_with_earlier_ids_does_not_cut_the_episodes_of_others)
{
    enum { CAPACITY = 100, SLOW_ROWS = 40 };
    const tdi_writer one = {.writer_id = 1, .envs = 1};
    tdi_word links[CAPACITY] = {0};
    int64_t numbers[CAPACITY] = {0};
    for (int i = 0; i < SLOW_ROWS; i++)
        numbers[i] = i + 1;
    tdi_episodes episodes = {.links = links,
                             .capacity = CAPACITY,
                             .marks = {{.data = (char *)numbers, .item_size = sizeof *numbers}}};
    OK(tdi_episodes_link(&episodes, &one, 0, SLOW_ROWS, 1));
    OK(tdi_episodes_link(&episodes, &one, 0, 0, SLOW_ROWS));
    OK(tdi_episodes_link(&episodes, &one, 0, SLOW_ROWS + 1, 1));
    tdi_episodes_forget(&episodes);
    ck_assert_int_eq(tdi_steps_before(links[SLOW_ROWS + 1]), 1);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("slices");
    TCase *tests = add_case(suite, "slices");
    tcase_add_loop_test(tests, slices_are_those_of_the_model_as_interleaved_writers_lap_the_ring, 0,
                        COUNT(setups));
    tcase_add_loop_test(tests, one_handle_keeps_its_own_episodes_and_those_of_each_source_apart,
                        BY_EPISODE, BY_BOTH + 1);
    tcase_add_test(tests, a_few_valid_slices_among_thousands_of_rows_are_found_and_equally_likely);
    tcase_add_test(tests, a_slice_may_be_the_whole_ring_and_does_not_join_its_ends);
    tcase_add_test(tests, a_forked_child_starts_episodes_of_its_own_and_the_parent_carries_on);
    tcase_add_loop_test(tests, each_environment_of_a_rollout_has_episodes_of_its_own, 0,
                        WAYS_TO_ROLL_OUT + FLATTENED);
    tcase_add_test(tests, rows_that_another_library_flattened_are_cut_where_it_says);
    tcase_add_loop_test(tests, episode_numbers_are_followed_wherever_their_environments_are, 0, 2);
    tcase_add_loop_test(
        tests, environments_that_have_only_positions_stay_as_many_until_their_episodes_end, 0, 2);
    tcase_add_test(tests, an_environment_does_not_continue_the_episode_whose_number_it_has_reached);
    tcase_add_test(tests, positions_take_over_once_two_environments_share_an_episode_number);
    tcase_add_loop_test(tests, a_thread_continues_the_episode_of_another_only_for_a_source, 0,
                        COUNT(turns));
    tcase_add_test(tests, slices_stay_whole_and_consecutive_under_racing_writers);
    tcase_add_test(tests, a_slow_thread_with_earlier_ids_does_not_cut_the_episodes_of_others);
    tcase_add_loop_test(tests, slices_of_real_episodes_follow_their_trajectory_ids, BY_EPISODE,
                        BY_BOTH + 1);
    return suite;
}
