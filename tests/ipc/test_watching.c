/* Watching from outside: the accounts of a pool's workers, and the kinds of segments. */
#include "support/pool.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/wait.h>
#include <unistd.h>

static char name[65], path[80];

static void choose_name(void)
{
    snprintf(name, sizeof name, "tdict-test-watching-%d", getpid());
    snprintf(path, sizeof path, "/dev/shm/%s", name);
}

static tdict_worker_info worker_of(const tdict_pool *pool, int worker)
{
    tdict_worker_info info = {.struct_size = sizeof info};
    MUST(tdict_pool_describe(pool, worker, &info));
    return info;
}

typedef struct sighting {
    int times;
    tdict_pool_info pool;
    tdict_worker_info workers[2];
} sighting;

static void note_pool(const tdict_pool_info *pool, void *context)
{
    sighting *seen = context;
    if (strcmp(pool->name, name) != 0)
        return;
    seen->times++;
    seen->pool = *pool;
    for (int i = 0; i < pool->worker_count && i < COUNT(seen->workers); i++)
        seen->workers[i] = *pool->workers[i];
}

static sighting look(void)
{
    sighting seen = {0};
    MUST(tdict_pool_list(note_pool, &seen));
    return seen;
}

static void hold_worker(tdict_pool *pool, int worker)
{
    int begun = scripts[worker].begun;
    scripts[worker].hold = STUCK;
    MUST(tdict_pool_send(pool, worker, 0));
    AWAIT(scripts[worker].begun > begun);
}

START_TEST(tasks_and_chunks_are_counted_and_only_a_named_pool_is_timed)
{
    AUTO tdict *td = new_shared_rows(6);
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = 2, .name = _i ? name : NULL));
    tdict_worker_info fresh = worker_of(pool, 1);
    ck_assert(fresh.state == TDICT_WORKER_IDLE && fresh.tasks == 0 && fresh.restarts == 0);
    ck_assert_int_eq(fresh.pid, tdict_pool_pid(pool, 1));
    ck_assert_double_eq(fresh.busy_seconds, _i ? 0 : -1);
    for (int i = 0; i < 3; i++)
        OK(tdict_pool_run(pool, 0, PATIENCE));
    scripts[1].mishap = EXPLAINS;
    OK(tdict_pool_send(pool, 1, 0));
    FAILS(tdict_pool_wait(pool, PATIENCE), TDICT_E_WORKER, "no level");
    scripts[1].mishap = NO_MISHAP;
    ck_assert(worker_of(pool, 0).tasks == 3 && worker_of(pool, 1).tasks == 4);
    OK(tdict_pool_map(pool, td, td, TDICT_OPTS(tdict_map_opts, .chunk_rows = 2), PATIENCE));
    ck_assert_int_eq(worker_of(pool, 0).tasks + worker_of(pool, 1).tasks, 7 + 3);
    ck_assert(_i ? worker_of(pool, 0).busy_seconds > 0 : worker_of(pool, 0).busy_seconds == -1);
    ck_assert_int_eq(look().times, _i);
}
END_TEST

/* The bounds are readings of the same clock, so they hold however slow the machine is. */
START_TEST(busy_time_has_the_running_task_and_outlasts_a_death_and_a_restart)
{
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = 2, .name = name));
    OK(tdict_pool_run(pool, 0, PATIENCE));
    double earlier = worker_of(pool, 1).busy_seconds, other = worker_of(pool, 0).busy_seconds;
    nap();
    double sent = seconds_now();
    hold_worker(pool, 1);
    double begun = seconds_now();
    nap();
    double asked = seconds_now();
    tdict_worker_info running = worker_of(pool, 1);
    ck_assert(running.state == TDICT_WORKER_BUSY && running.tasks == 1);
    ck_assert_double_ge(running.busy_seconds - earlier, asked - begun);
    ck_assert_double_le(running.busy_seconds - earlier, seconds_now() - sent);

    kill_worker(pool, 1);
    tdict_worker_info dead = worker_of(pool, 1);
    ck_assert(dead.state == TDICT_WORKER_DEAD && dead.pid == 0 && dead.tasks == 1);
    ck_assert_double_ge(dead.busy_seconds, running.busy_seconds);
    scripts[1].hold = NOT_HELD;
    OK(tdict_pool_restart(pool, 1, PATIENCE));
    tdict_worker_info next = worker_of(pool, 1);
    ck_assert(next.state == TDICT_WORKER_IDLE && next.tasks == 1 && next.restarts == 1);
    ck_assert(next.pid == tdict_pool_pid(pool, 1) && next.pid != running.pid);
    ck_assert_double_eq(next.busy_seconds, dead.busy_seconds);
    ck_assert_double_eq(worker_of(pool, 0).busy_seconds, other);
    ck_assert_int_eq(worker_of(pool, 0).restarts, 0);
}
END_TEST

START_TEST(a_worker_is_seen_to_start_and_to_stop)
{
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = 1, .name = name));
    scripts[0].hold = STUCK_IN_INIT;
    AWAIT(tdict_pool_restart(pool, 0, MOMENT) == TDICT_E_TIMEOUT && tdict_pool_is_busy(pool, 0));
    ck_assert_str_eq(tdict_worker_state_name(look().workers[0].state), "starting");
    scripts[0].hold = NOT_HELD;
    OK(tdict_pool_wait(pool, PATIENCE));
    stop_process(tdict_pool_pid(pool, 0));
    ck_assert_str_eq(tdict_worker_state_name(look().workers[0].state), "stopped");
    kill(tdict_pool_pid(pool, 0), SIGCONT);
    AWAIT(look().workers[0].state == TDICT_WORKER_IDLE);
}
END_TEST

START_TEST(an_attached_worker_is_seen_to_be_dead_before_the_owner_knows)
{
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = 2, .attached = 1, .name = name));
    ck_assert(look().workers[1].state == TDICT_WORKER_VACANT && look().workers[1].pid == 0);
    pid_t program = fork();
    if (!program)
        _exit(tdict_pool_serve(name, 1, TDICT_OPTS(tdict_serve_opts, SCRIPTED_HOOKS), PATIENCE));
    OK(tdict_pool_run(pool, 0, PATIENCE));
    tdict_worker_info idle = look().workers[1];
    ck_assert(idle.pid == program && idle.tasks == 1 && idle.busy_seconds > 0);
    hold_worker(pool, 1);
    kill(program, SIGKILL);
    AWAIT(state_of(program) == 'Z');
    ck_assert_int_eq(look().workers[1].state, TDICT_WORKER_DEAD);
    assert_child_killed(program);
    ck_assert_int_eq(look().workers[1].state, TDICT_WORKER_DEAD);
    ck_assert_double_eq(look().workers[1].busy_seconds, idle.busy_seconds);
    OK(tdict_pool_restart(pool, 1, PATIENCE));
    tdict_worker_info open = look().workers[1];
    ck_assert(open.state == TDICT_WORKER_VACANT && open.tasks == 1 && open.restarts == 1);
    ck_assert_double_eq(open.busy_seconds, idle.busy_seconds);
}
END_TEST

START_TEST(a_stopped_owner_is_listed_and_a_killed_one_leaves_nothing)
{
    pid_t owner = fork();
    if (!owner) {
        tdict_pool *pool = new_pool(SCRIPTED(.workers = 2, .name = name));
        MUST(tdict_pool_run(pool, 0, PATIENCE));
        hold_worker(pool, 1);
        raise(SIGSTOP);
        _exit(1);
    }
    ck_assert_int_eq(waitpid(owner, NULL, WUNTRACED), owner);
    int descriptors = count_descriptors();
    sighting seen = look();
    ck_assert(seen.times == 1 && seen.pool.owner == owner && seen.pool.owner_is_stopped);
    ck_assert(seen.pool.worker_count == 2 && seen.pool.bytes > 0);
    ck_assert(seen.workers[0].state == TDICT_WORKER_IDLE && seen.workers[0].tasks == 1);
    ck_assert(seen.workers[1].state == TDICT_WORKER_BUSY && seen.workers[1].pid == scripts[1].pid);
    ck_assert_int_eq(count_descriptors(), descriptors);
    tdict_pool *refused;
    FAILS(tdict_pool_new(SCRIPTED(.workers = 1, .name = name), PATIENCE, &refused), TDICT_E_EXISTS,
          "another pool");

    /* Its stuck worker lives on for now, and must not keep the name. */
    kill(owner, SIGKILL);
    assert_child_killed(owner);
    ck_assert(look().times == 0 && !exists(path));
    tdict_pool *pool = new_pool(SCRIPTED(.workers = 1, .name = name));
    sighting next = look();
    ck_assert(next.times == 1 && next.pool.id != seen.pool.id && !next.pool.owner_is_stopped);
    tdict_pool_release(pool);
    ck_assert_int_eq(look().times, 0);
    scripts[1].hold = NOT_HELD;
    AWAIT(has_ended(seen.workers[1].pid));
}
END_TEST

START_TEST(bad_arguments_are_refused)
{
    AUTO_POOL tdict_pool *pool = new_pool(SCRIPTED(.workers = 1));
    tdict_worker_info info = {.struct_size = sizeof info};
    int fd = 0;
    FAILS(tdict_pool_describe(pool, 1, &info), TDICT_E_INDEX, "no worker 1");
    FAILS(tdict_pool_describe(NULL, 0, &info), TDICT_E_ARG, "pool");
    FAILS(tdict_pool_describe(pool, 0, &(tdict_worker_info){0}), TDICT_E_ARG, "struct_size");
    FAILS(tdict_pool_list(NULL, NULL), TDICT_E_ARG, "visit");
    ck_assert_str_eq(tdict_worker_state_name((tdict_worker_state)-1), "unknown");
    FAILS(tdict_shm_observe("a/b", &fd), TDICT_E_ARG, "not a segment name");
    FAILS(tdict_shm_observe(name, &fd), TDICT_E_NOT_FOUND, name);
    ck_assert_int_eq(fd, -1);
    FAILS(tdict_segment_kind_of(fd, &(tdict_segment_kind){0}), TDICT_E_OS, "descriptor -1");
    write_text(scratch_path("text"), "no segment");
    fd = open(scratch_path("text"), O_RDONLY);
    FAILS(tdict_segment_kind_of(fd, &(tdict_segment_kind){0}), TDICT_E_FORMAT, "magic number");
    close(fd);
}
END_TEST

START_TEST(a_segment_says_its_kind)
{
    AUTO tdict *td = new_counted_rows(2);
    tdict_replay *replay = NULL;
    tdict_queue *queue = NULL;
    tdict_board *board = NULL;
    OK(_i == TDICT_REPLAY_SEGMENT  ? tdict_replay_new(td, 4, TDICT_IN_SHM(name), NULL, &replay)
       : _i == TDICT_QUEUE_SEGMENT ? tdict_queue_new(td, 4, TDICT_IN_SHM(name), &queue)
       : _i == TDICT_BOARD_SEGMENT ? tdict_board_new(td, TDICT_IN_SHM(name), &board)
                                   : tdict_share_memory_(td, name));
    int fd;
    tdict_segment_kind kind;
    OK(tdict_shm_observe(name, &fd));
    ck_assert_int_eq(fcntl(fd, F_GETFL) & O_ACCMODE, O_RDONLY);
    OK(tdict_segment_kind_of(fd, &kind));
    ck_assert_int_eq(kind, _i);
    close(fd);
    tdict_replay_release(replay);
    tdict_queue_release(queue);
    tdict_board_release(board);
}
END_TEST

/* A descriptor of a segment whose maker has been killed. */
static int observe_abandoned_segment(void)
{
    pid_t maker = fork();
    if (!maker) {
        MUST(tdict_share_memory_(new_counted_rows(3), name));
        raise(SIGSTOP);
    }
    int fd;
    ck_assert_int_eq(waitpid(maker, NULL, WUNTRACED), maker);
    OK(tdict_shm_observe(name, &fd));
    kill(maker, SIGKILL);
    assert_child_killed(maker);
    return fd;
}

START_TEST(an_observer_does_not_keep_an_abandoned_name)
{
    AUTO tdict *seen = NULL;
    AUTO tdict *next = new_counted_rows(1);
    int fd = observe_abandoned_segment();
    OK(tdict_attach_fd(fd, TDICT_READ_ONLY, &seen));
    OK(tdict_share_memory_(next, name));
    assert_counts_from(seen, 0);
    close(fd);
}
END_TEST

/* This takes the lock that a listing does, and keeps it until the other process sleeps. */
START_TEST(a_listing_makes_neither_attaching_nor_replacing_fail)
{
    if (!mount_private_tmpfs("/dev/shm", 0)) /* where nobody else sweeps */
        SKIP(NO_MOUNTS);
    int fd = observe_abandoned_segment();
    ck_assert_int_eq(flock(fd, LOCK_EX | LOCK_NB), 0);
    pid_t other = fork();
    if (!other) {
        tdict *td = _i ? new_counted_rows(1) : NULL;
        _exit((_i ? tdict_share_memory_(td, name) : tdict_attach(name, TDICT_READ_ONLY, &td)) != 0);
    }
    AWAIT(state_of(other) == 'S' || has_ended(other));
    ck_assert_int_eq(flock(fd, LOCK_UN), 0);
    assert_child_succeeds(other);
    close(fd);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("watching");
    TCase *tests = add_pool_case(suite, "watching");
    tcase_add_checked_fixture(tests, choose_name, NULL);
    tcase_add_loop_test(tests, tasks_and_chunks_are_counted_and_only_a_named_pool_is_timed, 0, 2);
    tcase_add_test(tests, busy_time_has_the_running_task_and_outlasts_a_death_and_a_restart);
    tcase_add_test(tests, a_worker_is_seen_to_start_and_to_stop);
    tcase_add_test(tests, an_attached_worker_is_seen_to_be_dead_before_the_owner_knows);
    tcase_add_test(tests, a_stopped_owner_is_listed_and_a_killed_one_leaves_nothing);
    tcase_add_test(tests, bad_arguments_are_refused);
    tcase_add_loop_test(tests, a_segment_says_its_kind, 0, TDICT_BOARD_SEGMENT + 1);
    tcase_add_test(tests, an_observer_does_not_keep_an_abandoned_name);
    tcase_add_loop_test(tests, a_listing_makes_neither_attaching_nor_replacing_fail, 0, 2);
    return suite;
}
