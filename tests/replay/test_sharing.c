/* Where a replay buffer lives, and several processes using one. */
#include "replay/ring.h"
#include "support/files.h"
#include "support/replay.h"

#include <fcntl.h>
#include <signal.h>
#include <unistd.h>

enum { NAMELESS, NAMED, IN_A_FILE, SPARSE_FILE, NAMELESS_FILE, SPARSE_SEGMENT, PLACES };

static const char *segment_name(void)
{
    static char name[64];
    if (!*name)
        snprintf(name, sizeof name, "tdict-test-replay-%d", (int)getpid());
    return name;
}

static tdict_replay *new_at(int place, int64_t capacity)
{
    const char *path = scratch_path("ring");
    const tdict_place *places[PLACES] = {
        NULL,
        TDICT_IN_SHM(segment_name()),
        TDICT_IN_FILE(path),
        TDICT_OPTS(tdict_place, .backing = TDICT_FILE, .name = path, .flags = TDICT_SPARSE),
        TDICT_IN_FILE(NULL),
        TDICT_OPTS(tdict_place, .backing = TDICT_SHM, .flags = TDICT_SPARSE)};
    return NEW_REPLAY_AT(places[place], capacity, FOR_EVERY_SAMPLER);
}

static tdict_status join(const tdict_replay *replay, int64_t place, tdict_replay **out)
{
    if (place == NAMED)
        return tdict_replay_attach(segment_name(), out);
    return place == IN_A_FILE || place == SPARSE_FILE
               ? tdict_replay_open(scratch_path("ring"), out)
               : tdict_replay_attach_fd(tdict_replay_fd(replay), out);
}

static bool join_and_add_seven(tdict_replay *replay, int64_t place)
{
    AUTO_REPLAY tdict_replay *joined = NULL;
    AUTO tdict *rows = new_rows(TDICT_SHAPE(7), tdict_replay_cursor(replay));
    return !join(replay, place, &joined) && !tdict_replay_extend(joined, rows, 0, NULL);
}

START_TEST(handles_that_join_share_the_rows_and_the_random_state)
{
    int descriptors = count_descriptors();
    tdict_replay *replay = new_at(_i, 10), *joined, *twin = new_at(NAMELESS, 10);
    ck_assert_int_eq(tdict_backing_of(tdict_replay_data(replay)),
                     _i <= NAMED || _i == SPARSE_SEGMENT ? TDICT_SHM : TDICT_FILE);
    add_rows(replay, 6);
    assert_child_succeeds(start_child(join_and_add_seven, replay, _i));
    OK(join(replay, _i, &joined));
    assert_holds_last_of(replay, 13);
    assert_holds_last_of(joined, 13);
    add_rows(twin, 13);
    for (int call = 0; call < 2 * TDICT_SAMPLE_SLICES; call++) {
        int64_t ids[4], expected[4];
        draw(call % 2 ? joined : replay, 4, SAMPLING(.sampler = call / 2, .ids = ids));
        draw(twin, 4, SAMPLING(.sampler = call / 2, .ids = expected));
        ck_assert_mem_eq(ids, expected, sizeof ids);
    }
    tdict_replay_release(replay);
    add_rows(joined, 2);
    assert_holds_last_of(joined, 15);
    tdict_replay_release(joined);
    tdict_replay_release(twin);
    ck_assert_int_eq(count_descriptors(), descriptors);
}
END_TEST

START_TEST(a_name_is_taken_until_its_buffer_goes_and_a_path_for_good)
{
    AUTO tdict *model = new_rows(TDICT_NO_DIMS, 0);
    const tdict_place *place =
        _i == NAMED ? TDICT_IN_SHM(segment_name()) : TDICT_IN_FILE(scratch_path("ring"));
    tdict_replay *replay = new_at(_i, 4);
    AUTO_REPLAY tdict_replay *other = NULL;
    add_rows(replay, 5);
    FAILS(tdict_replay_new(model, 4, place, NULL, &other), TDICT_E_EXISTS, place->name);
    tdict_replay_release(replay);
    ck_assert_int_eq(join(NULL, _i, &other), _i == NAMED ? TDICT_E_NOT_FOUND : TDICT_OK);
    if (other)
        assert_holds_last_of(other, 5);
}
END_TEST

START_TEST(a_sparse_buffer_takes_room_only_for_the_rows_that_it_has)
{
    enum { CAPACITY = 2000000 };
    int place = _i ? SPARSE_SEGMENT : SPARSE_FILE;
    AUTO_REPLAY tdict_replay *replay = new_at(place, CAPACITY);
    AUTO_REPLAY tdict_replay *joined = NULL;
    add_rows(replay, 100);
    OK(join(replay, place, &joined));
    assert_holds_last_of(joined, 100);
    struct stat file;
    ck_assert(!fstat(tdict_replay_fd(replay), &file));
    ck_assert_int_lt(file.st_blocks * 512, file.st_size / 4);
}
END_TEST

START_TEST(a_sparse_segment_keeps_its_rows_as_it_moves_to_huge_pages)
{
    enum { CAPACITY = 100000 };
    AUTO_REPLAY tdict_replay *replay = new_at(SPARSE_SEGMENT, CAPACITY);
    AUTO_REPLAY tdict_replay *joined = NULL;
    OK(join(replay, SPARSE_SEGMENT, &joined));
    add_rows(replay, CAPACITY + 10);
    assert_holds_last_of(joined, CAPACITY + 10);
}
END_TEST

START_TEST(a_named_segment_cannot_be_sparse)
{
    AUTO_REPLAY tdict_replay *model = new_at(NAMELESS, 1);
    tdict_place place = *TDICT_IN_SHM(segment_name());
    tdict_replay *replay;
    place.flags = TDICT_SPARSE;
    FAILS(tdict_replay_new(tdict_replay_data(model), 1, &place, NULL, &replay), TDICT_E_ARG,
          "TDICT_SPARSE");
}
END_TEST

START_TEST(a_buffer_larger_than_memory_gives_the_same_samples_and_checkpoints)
{
    enum { CAPACITY = 5000, ROWS = 64 };
    AUTO_REPLAY tdict_replay *large = new_at(IN_A_FILE, CAPACITY);
    AUTO_REPLAY tdict_replay *small = new_at(NAMELESS, CAPACITY);
    large->exceeds_memory = true;
    add_rows(large, CAPACITY + 77);
    add_rows(small, CAPACITY + 77);
    for (int sampler = 0; sampler < SAMPLERS; sampler++) {
        int64_t ids[ROWS], expected[ROWS];
        draw(large, ROWS, SAMPLING(.sampler = sampler, .ids = ids));
        draw(small, ROWS, SAMPLING(.sampler = sampler, .ids = expected));
        ck_assert_mem_eq(ids, expected, sizeof ids);
    }
    OK(tdict_replay_save(large, scratch_path("large"), NULL));
    OK(tdict_replay_save(small, scratch_path("small"), NULL));
    ck_assert_uint_eq(fingerprint(scratch_path("large")), fingerprint(scratch_path("small")));
}
END_TEST

START_TEST(adding_is_refused_while_another_program_locks_the_whole_file)
{
    AUTO_REPLAY tdict_replay *replay = new_at(IN_A_FILE, 10);
    AUTO tdict *rows = new_rows(TDICT_SHAPE(3), 0);
    int other = open(scratch_path("ring"), O_RDWR);
    ck_assert_int_eq(fcntl(other, F_OFD_SETLK, &(struct flock){.l_type = F_RDLCK}), 0);
    FAILS(tdict_replay_extend(replay, rows, 0, NULL), TDICT_E_STATE, "lock on the whole");
    close(other);
    add_rows(replay, 3);
    assert_holds_last_of(replay, 3);
}
END_TEST

static void assert_is_no_buffer(const char *path, const char *words)
{
    tdict_replay *replay;
    uint32_t before = fingerprint(path);
    FAILS(tdict_replay_open(path, &replay), TDICT_E_FORMAT, words);
    ck_assert_ptr_null(replay);
    FAILS(tdict_replay_load(path, NULL, &replay), TDICT_E_FORMAT, path);
    ck_assert_ptr_null(replay);
    ck_assert_uint_eq(fingerprint(path), before);
}

START_TEST(other_files_are_not_taken_for_buffers)
{
    AUTO tdict *rows = new_rows(TDICT_SHAPE(4), 0);
    OK(tdict_save(rows, scratch_path("rows"), NULL));
    assert_is_no_buffer(scratch_path("rows"), "not a replay buffer");
    write_text(scratch_path("text"), "no dict at all");
    assert_is_no_buffer(scratch_path("text"), "text");

    tdict_replay_release(new_at(IN_A_FILE, 10));
    AUTO tdict *whole = open_as(scratch_path("ring"), TDICT_READ_ONLY);
    OK(save_as(whole, scratch_path("folder"), TDICT_FORMAT_MEMMAP_DIR));
    assert_is_no_buffer(scratch_path("folder"), "not a replay buffer");
    ck_assert_int_eq(truncate(scratch_path("ring"), stat_of(scratch_path("ring")).st_size / 2), 0);
    assert_is_no_buffer(scratch_path("ring"), "ring");
}
END_TEST

static const char *const parts[] = {"control", "stamps", "priorities", "links", "data"};

START_TEST(a_file_with_a_part_missing_or_of_another_size_is_refused)
{
    tdict_replay_release(new_at(IN_A_FILE, 10));
    AUTO tdict *whole = open_as(scratch_path("ring"), TDICT_READ_ONLY);
    AUTO tdict *damaged = NULL;
    OK(tdict_exclude(whole, &TDICT_KEY(parts[_i]), 1, &damaged));
    OK(tdict_save(damaged, scratch_path("missing"), NULL));
    assert_is_no_buffer(scratch_path("missing"), parts[_i]);
    put_zeros(damaged, TDICT_KEY(parts[_i]), TDICT_UINT64, TDICT_SHAPE(3));
    OK(tdict_save(damaged, scratch_path("short"), NULL));
    assert_is_no_buffer(scratch_path("short"), parts[_i]);
}
END_TEST

static const struct {
    size_t offset;
    int64_t value;
    const char *words;
} bad_words[] = {{offsetof(tdi_ring_control, settings.version), 4, "version is 4"},
                 {offsetof(tdi_ring_control, settings.alpha), -1, "alpha"},
                 {offsetof(tdi_ring_control, settings.eps), 0, "eps"},
                 {offsetof(tdi_ring_control, settings.episode_leaf), 1, "echo"},
                 {offsetof(tdi_ring_control, settings.done_leaf), 99, "not a replay buffer"},
                 {offsetof(tdi_ring_control, settings.done_leaf), -2, "not a replay buffer"},
                 {offsetof(tdi_ring_control, cursor), -1, "cursor"},
                 {offsetof(tdi_ring_control, cursor), INT64_MAX, "cursor"}};

START_TEST(a_file_with_senseless_settings_is_refused)
{
    AUTO_REPLAY tdict_replay *replay = new_at(IN_A_FILE, 10);
    memcpy((char *)replay->control + bad_words[_i].offset, &bad_words[_i].value, sizeof(int64_t));
    assert_is_no_buffer(scratch_path("ring"), bad_words[_i].words);
}
END_TEST

/* These words cannot be checked on opening. */
START_TEST(random_stamps_sums_and_links_never_lead_outside_the_ring)
{
    enum { CAPACITY = 70 };
    AUTO_REPLAY tdict_replay *replay = new_at(NAMELESS, CAPACITY);
    AUTO tdict *batch = new_batch_for(_i, 8);
    unsigned short seed[3] = {1, 2, 3};
    int samples = 0;
    add_rows(replay, CAPACITY);
    for (int round = 0; round < 300; round++) {
        tdi_word *words[] = {replay->stamps + round % 72, replay->priorities.level[1] + round % 32,
                             replay->episodes.links + round % CAPACITY, &replay->control->epoch};
        *words[nrand48(seed) % 4] = (uint64_t)jrand48(seed) << 32 ^ (uint32_t)jrand48(seed);
        tdict_status status = tdict_replay_sample(replay, batch, SAMPLING(.sampler = _i), 0);
        REQUIRE(!status || status == TDICT_E_TIMEOUT, "%s", tdict_last_error());
        REQUIRE(are_whole(batch), "round %d gave what is no row", round);
        samples += !status;
    }
    ck_assert_int_gt(samples, 0);
}
END_TEST

START_TEST(a_stopped_or_dead_writer_costs_only_its_own_positions)
{
    AUTO_REPLAY tdict_replay *replay = new_at(NAMELESS, 8);
    add_rows(replay, 8);
    pid_t writer = start_stalled_writer(replay, 2);
    AUTO tdict *rows = new_rows(TDICT_SHAPE(8), 100);
    int64_t ids[8] = {0};
    OK(tdict_replay_extend(replay, rows, 0, ids));
    static const int64_t expected[] = {10, 11, 12, 13, 14, 15, 18, 19};
    ck_assert_mem_eq(ids, expected, sizeof ids);
    for (int sampler = TDICT_SAMPLE_PRIORITIZED; sampler <= TDICT_SAMPLE_UNIFORM; sampler += 2) {
        int64_t counts[8] = {0};
        tally(replay, sampler, 1, 20000, counts);
        assert_in_proportion(counts, (double[]){0, 0, 1, 1, 1, 1, 1, 1}, 8);
    }
    kill(writer, _i ? SIGKILL : SIGCONT);
    (_i ? assert_child_killed : assert_child_succeeds)(writer);
    add_rows(replay, 8);
    assert_holds_last_of(replay, 28);
}
END_TEST

static bool kill_and_allow_no_more_waiting(void *context)
{
    pid_t *writer = context;
    if (!*writer)
        return true;
    kill(*writer, SIGKILL);
    assert_child_killed(*writer);
    *writer = 0;
    return false;
}

START_TEST(a_writer_waits_after_one_lap_of_refusals_until_any_position_is_free)
{
    enum { CLAIMS = 4, CLAIM = 5000, CAPACITY = CLAIMS * CLAIM };
    AUTO_REPLAY tdict_replay *replay = new_replay(CAPACITY, NULL);
    AUTO tdict *rows = new_rows(TDICT_SHAPE(_i ? CLAIM : 1), 0);
    pid_t writers[CLAIMS];
    for (int i = 0; i < CLAIMS; i++)
        writers[i] = start_stalled_writer(replay, CLAIM);
    FAILS(tdict_replay_extend(replay, rows, 0.01, NULL), TDICT_E_TIMEOUT, "other writers");
    ck_assert_int_eq(tdict_replay_cursor(replay), 2 * (int64_t)CAPACITY);

    tdict_set_interrupt_check(kill_and_allow_no_more_waiting, &writers[CLAIMS - 1]);
    OK(tdict_replay_extend(replay, rows, PATIENCE, NULL));
    tdict_set_interrupt_check(NULL, NULL);
    for (int i = 0; i < CLAIMS - 1; i++) {
        kill(writers[i], SIGCONT);
        assert_child_succeeds(writers[i]);
    }
}
END_TEST

enum { OVERTAKEN_CAPACITY = 12 };

/* The sampler stops with NUMBER copied and ECHO still to come. */
static bool sample_with_a_stall(tdict_replay *replay, int64_t sampler)
{
    AUTO tdict *batch = new_batch_for(sampler, 8);
    int64_t ids[8];
    stall_at_echo(batch);
    bool right = !tdict_replay_sample(replay, batch, SAMPLING(.sampler = sampler, .ids = ids), 0);
    for (int i = 0; right && i < 8; i++)
        right = ids[i] >= OVERTAKEN_CAPACITY && numbers_in(batch)[i] == ids[i];
    return right && are_whole(batch);
}

START_TEST(a_sampler_that_is_overtaken_in_mid_copy_draws_again)
{
    AUTO_REPLAY tdict_replay *replay = new_at(NAMELESS, OVERTAKEN_CAPACITY);
    add_rows(replay, OVERTAKEN_CAPACITY);
    pid_t sampler = start_child(sample_with_a_stall, replay, _i);
    await_stall(sampler);
    add_rows(replay, OVERTAKEN_CAPACITY);
    kill(sampler, SIGCONT);
    assert_child_succeeds(sampler);
}
END_TEST

enum { WRITERS = 3, ROWS_EACH = 6000, AT_ONCE = 5, LABEL_LENGTH = 40 };

static struct {
    atomic_int ready, writers_done;
    int64_t id_of[WRITERS * ROWS_EACH];
} * race;

static bool write_own_numbers(tdict_replay *replay, int64_t writer)
{
    AUTO tdict *rows = new_rows(TDICT_SHAPE(AT_ONCE), 0);
    bool right = true;
    await_at_least(&race->ready, TDICT_SAMPLE_SLICES);
    for (int64_t first = writer * ROWS_EACH; first < (writer + 1) * ROWS_EACH; first += AT_ONCE) {
        number_rows(rows, first);
        label_rows(rows, LABEL_LENGTH);
        right &= !tdict_replay_extend(replay, rows, PATIENCE, race->id_of + first);
    }
    race->writers_done++;
    return right;
}

static bool sample_until_writers_end(tdict_replay *replay, int64_t sampler)
{
    AUTO tdict *batch = new_rows(TDICT_SHAPE(8), 0);
    label_rows(batch, LABEL_LENGTH);
    race->ready++;
    do {
        if (tdict_replay_sample(replay, batch, SAMPLING(.sampler = sampler), PATIENCE))
            return fprintf(stderr, "%s\n", tdict_last_error()), false;
        if (!are_whole(batch) || !labels_match_numbers(batch, LABEL_LENGTH))
            return false;
    } while (race->writers_done < WRITERS);
    return true;
}

START_TEST(racing_writers_get_distinct_ids_and_samplers_get_whole_rows)
{
    int64_t capacity = _i ? WRITERS * ROWS_EACH : 24;
    AUTO tdict *model = new_rows(TDICT_SHAPE(1), 0);
    AUTO_REPLAY tdict_replay *replay = NULL;
    label_rows(model, LABEL_LENGTH);
    OK(tdict_replay_new(model, capacity, NULL, TDICT_OPTS(tdict_replay_opts, .alpha = 1), &replay));
    race = shared_zeros(sizeof *race);
    pid_t children[WRITERS + TDICT_SAMPLE_SLICES];
    for (int i = 0; i < COUNT(children); i++)
        children[i] = i < WRITERS ? start_child(write_own_numbers, replay, i)
                                  : start_child(sample_until_writers_end, replay, i - WRITERS);
    for (int i = 0; i < COUNT(children); i++)
        assert_child_succeeds(children[i]);

    int64_t cursor = tdict_replay_cursor(replay);
    bool *given = shared_zeros((size_t)cursor);
    for (int number = 0; number < COUNT(race->id_of); number++) {
        int64_t id = race->id_of[number];
        REQUIRE(id < cursor && !given[id], "row %d has a bad id", number);
        given[id] = true;
    }
    const tdict *ring = tdict_replay_data(replay);
    ck_assert(are_whole(ring));
    for (int64_t slot = 0; slot < capacity; slot++)
        REQUIRE(race->id_of[numbers_in(ring)[slot]] % capacity == slot, "a row is out of place");
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("replay sharing");
    TCase *tests = add_case(suite, "places");
    tcase_add_loop_test(tests, handles_that_join_share_the_rows_and_the_random_state, 0, PLACES);
    tcase_add_loop_test(tests, a_name_is_taken_until_its_buffer_goes_and_a_path_for_good, NAMED,
                        IN_A_FILE + 1);
    tcase_add_loop_test(tests, a_sparse_buffer_takes_room_only_for_the_rows_that_it_has, 0, 2);
    tcase_add_test(tests, a_sparse_segment_keeps_its_rows_as_it_moves_to_huge_pages);
    tcase_add_test(tests, a_named_segment_cannot_be_sparse);
    tcase_add_test(tests, a_buffer_larger_than_memory_gives_the_same_samples_and_checkpoints);
    tcase_add_test(tests, adding_is_refused_while_another_program_locks_the_whole_file);
    tests = add_case(suite, "damage");
    tcase_add_test(tests, other_files_are_not_taken_for_buffers);
    tcase_add_loop_test(tests, a_file_with_a_part_missing_or_of_another_size_is_refused, 0,
                        COUNT(parts));
    tcase_add_loop_test(tests, a_file_with_senseless_settings_is_refused, 0, COUNT(bad_words));
    tcase_add_loop_test(tests, random_stamps_sums_and_links_never_lead_outside_the_ring, 0,
                        SAMPLERS);
    tests = add_case(suite, "processes");
    tcase_add_loop_test(tests, a_stopped_or_dead_writer_costs_only_its_own_positions, 0, 2);
    tcase_add_loop_test(tests, a_writer_waits_after_one_lap_of_refusals_until_any_position_is_free,
                        0, 2);
    tcase_add_loop_test(tests, a_sampler_that_is_overtaken_in_mid_copy_draws_again, 0, SAMPLERS);
    tcase_add_loop_test(tests, racing_writers_get_distinct_ids_and_samplers_get_whole_rows, 0, 2);
    return suite;
}
