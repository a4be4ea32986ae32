/* A queue among processes that attach, wait, stop and die, one event at a time. */
#include "ipc/queue/queue.h"
#include "support/queue.h"

#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

static char name[32], path[64];

static void choose_name(void)
{
    snprintf(name, sizeof name, "tdict-queue-%d", getpid());
    snprintf(path, sizeof path, "/dev/shm/%s", name);
}

typedef bool body_fn(tdict_queue *queue);

static pid_t run_in_child(body_fn *body, tdict_queue *queue)
{
    pid_t child = fork();
    if (!child)
        _exit(!body(queue));
    return child;
}

static pid_t run_until_stopped(body_fn *body, tdict_queue *queue)
{
    pid_t child = run_in_child(body, queue);
    int status;
    REQUIRE(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status), "it did not stop");
    return child;
}

static void kill_child(pid_t child)
{
    kill(child, SIGKILL);
    assert_child_killed(child);
}

static bool stop_while_producing(tdict_queue *queue)
{
    tdict_queue_item item;
    if (tdict_queue_reserve(queue, 0, &item))
        return false;
    write_proof(item.td, 99);
    return !raise(SIGSTOP) && !tdict_queue_commit(queue, &item);
}

static bool stop_while_consuming_two(tdict_queue *queue)
{
    tdict_queue_item first, second;
    return !tdict_queue_acquire(queue, 0, &first) && !tdict_queue_acquire(queue, 0, &second) &&
           !raise(SIGSTOP) && !tdict_queue_release_item(queue, &second) &&
           !tdict_queue_release_item(queue, &first);
}

START_TEST(a_stopped_producer_keeps_its_slot_and_a_dead_one_does_not)
{
    AUTO_QUEUE tdict_queue *queue = new_queue(2, NULL);
    pid_t producer = run_until_stopped(stop_while_producing, queue);
    OK(try_put(queue, 1));
    FAILS(try_put(queue, 2), TDICT_E_TIMEOUT, "room");
    assert_next(queue, 1, false);
    ck_assert_int_eq(info_of(queue).reserved, 1);
    if (_i) {
        kill_child(producer);
    } else {
        kill(producer, SIGCONT);
        assert_child_succeeds(producer);
        assert_next(queue, 99, false);
    }
    ck_assert_int_eq(info_of(queue).reserved, 0);
    assert_idle(queue);
}
END_TEST

START_TEST(a_dead_consumers_items_come_again_in_order)
{
    AUTO_QUEUE tdict_queue *queue = new_queue(4, NULL);
    for (int64_t tag = 0; tag < 3; tag++) { /* so that the older item has the later slot */
        OK(try_put(queue, tag));
        assert_next(queue, tag, false);
    }
    for (int64_t tag = 1; tag <= 4; tag++)
        OK(try_put(queue, tag));
    pid_t consumer = run_until_stopped(stop_while_consuming_two, queue);
    assert_next(queue, 3, false);
    ck_assert(info_of(queue).acquired == 2 && info_of(queue).ready == 1);
    kill_child(consumer);
    ck_assert(info_of(queue).acquired == 0 && info_of(queue).ready == 3);
    if (_i)
        OK(tdict_queue_close(queue));
    AUTO_QUEUE tdict_queue *successor = attach_again(queue);
    assert_next(successor, 1, true);
    assert_next(queue, 2, true);
    assert_next(queue, 4, false);
    ck_assert_int_eq(try_get(queue), _i ? TDICT_E_CLOSED : TDICT_E_TIMEOUT);
    ck_assert_int_eq(info_of(queue).redelivered, 2);
}
END_TEST

START_TEST(they_come_again_even_if_the_queue_never_runs_dry)
{
    AUTO_QUEUE tdict_queue *queue = new_queue(4, NULL);
    AUTO tdict *item = new_item(0);
    for (int64_t tag = 1; tag <= 4; tag++)
        OK(try_put(queue, tag));
    pid_t consumer = run_until_stopped(stop_while_consuming_two, queue);
    assert_next(queue, 3, false);
    kill_child(consumer);
    for (bool redelivered = false; !redelivered;) {
        MUST(tdict_queue_put(queue, item, 0));
        MUST(tdict_queue_get(queue, item, 0, &redelivered));
    }
    ck_assert_int_eq(proven_tag(item, 0), 1);
}
END_TEST

static tdict_queue_item parents;

static bool try_to_end_the_parents_hold(tdict_queue *queue)
{
    bool refused = tdict_queue_commit(queue, &parents) == TDICT_E_STATE && !try_put(queue, 1) &&
                   tdict_queue_abort(queue, &parents) == TDICT_E_STATE;
    tdict_queue_release(queue);
    return refused;
}

START_TEST(an_item_that_is_held_during_a_fork_stays_the_parents)
{
    AUTO_QUEUE tdict_queue *queue = new_queue(2, NULL);
    OK(tdict_queue_reserve(queue, 0, &parents));
    write_proof(parents.td, 2);
    assert_child_succeeds(run_in_child(try_to_end_the_parents_hold, queue));
    FAILS(try_put(queue, 3), TDICT_E_TIMEOUT, "room");
    OK(tdict_queue_commit(queue, &parents));
    assert_next(queue, 1, false);
    assert_next(queue, 2, false);
}
END_TEST

START_TEST(a_name_serves_users_and_observers_and_goes_with_its_maker)
{
    tdict_queue *queue = new_queue(2, TDICT_IN_SHM(name));
    AUTO_QUEUE tdict_queue *user = NULL, *observer = NULL;
    AUTO tdict *not_a_dict = NULL;
    tdict_queue_item item;
    OK(tdict_queue_attach(name, TDICT_READ_WRITE, &user));
    OK(tdict_queue_attach(name, TDICT_READ_ONLY, &observer));
    FAILS(tdict_attach(name, TDICT_READ_ONLY, &not_a_dict), TDICT_E_FORMAT, "holds a queue");
    OK(try_put(user, 5));
    OK(tdict_queue_acquire(queue, 0, &item));
    ck_assert_int_eq(info_of(observer).acquired, 1);
    ck_assert(tdict_contains(tdict_queue_model(observer), PROOF_ECHO));
    FAILS(try_put(observer, 0), TDICT_E_READ_ONLY, "read-only");
    FAILS(try_get(observer), TDICT_E_READ_ONLY, "read-only");
    FAILS(tdict_queue_close(observer), TDICT_E_READ_ONLY, "read-only");
    FAILS(tdict_queue_poll_fd(observer, TDICT_QUEUE_ITEM, &(int){0}), TDICT_E_READ_ONLY, "read");
    tdict_queue_release(queue);
    tdict_release(item.td);
    ck_assert(!exists(path));
    assert_next(user, 5, true);

    AUTO tdict *plain = new_item(0);
    OK(tdict_share_memory_(plain, name));
    FAILS(tdict_queue_attach(name, TDICT_READ_WRITE, &queue), TDICT_E_FORMAT, "not hold a queue");
}
END_TEST

static bool wait_for_an_item(tdict_queue *queue)
{
    AUTO tdict *item = new_item(0);
    return !tdict_queue_get(queue, item, PATIENCE, NULL) && proven_tag(item, 0) == 1;
}

static bool wait_for_the_close(tdict_queue *queue)
{
    tdict_queue_item item;
    return (info_of(queue).ready ? tdict_queue_reserve
                                 : tdict_queue_acquire)(queue, PATIENCE, &item) == TDICT_E_CLOSED;
}

static bool has_sleepers(const tdict_queue *queue, tdict_queue_event event)
{
    return queue->fifos[event].control->sleepers & 1;
}

static pid_t run_until_asleep(body_fn *body, tdict_queue *queue, tdict_queue_event event)
{
    pid_t child = run_in_child(body, queue);
    while (!has_sleepers(queue, event))
        usleep(100);
    return child;
}

START_TEST(a_dead_or_stopped_sleeper_takes_no_wake_up_and_is_forgotten)
{
    AUTO_QUEUE tdict_queue *queue = new_queue(1, NULL);
    pid_t lost = run_until_asleep(wait_for_an_item, queue, TDICT_QUEUE_ITEM);
    kill(lost, _i ? SIGKILL : SIGSTOP);
    waitid(P_PID, (id_t)lost, &(siginfo_t){0}, WEXITED | WSTOPPED | WNOWAIT);
    OK(try_put(queue, 0));
    ck_assert(!has_sleepers(queue, TDICT_QUEUE_ITEM));
    assert_next(queue, 0, false);
    pid_t other = run_until_asleep(wait_for_an_item, queue, TDICT_QUEUE_ITEM);
    OK(try_put(queue, 1));
    assert_child_succeeds(other);
    kill_child(lost);
}
END_TEST

START_TEST(closing_wakes_producers_and_consumers)
{
    AUTO_QUEUE tdict_queue *queue = new_queue(1, NULL);
    if (_i == TDICT_QUEUE_ROOM)
        OK(try_put(queue, 0));
    pid_t sleeper = run_until_asleep(wait_for_the_close, queue, _i);
    OK(tdict_queue_close(queue));
    assert_child_succeeds(sleeper);
}
END_TEST

static bool interrupt_the_third(void *calls)
{
    return ++*(int *)calls == 3;
}

START_TEST(a_wait_ends_with_a_timeout_or_an_interruption)
{
    AUTO_QUEUE tdict_queue *queue = new_queue(1, NULL);
    tdict_queue_item item;
    FAILS(tdict_queue_acquire(queue, 0.002, &item), TDICT_E_TIMEOUT, "0.002 s");
    OK(try_put(queue, 0));
    int calls = 0;
    tdict_set_interrupt_check(interrupt_the_third, &calls);
    FAILS(tdict_queue_reserve(queue, TDICT_FOREVER, &item), TDICT_E_INTERRUPTED, "room");
    tdict_set_interrupt_check(NULL, NULL);
    ck_assert_ptr_null(item.td);
}
END_TEST

static bool is_readable(tdict_queue *queue, tdict_queue_event event, int seconds)
{
    int fd;
    return !tdict_queue_poll_fd(queue, event, &fd) &&
           poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 1000 * seconds) == 1;
}

static bool has_event(int epoll, int seconds)
{
    return epoll_wait(epoll, &(struct epoll_event){0}, 1, 1000 * seconds) == 1;
}

static int epoll_of(tdict_queue *queue, tdict_queue_event event, uint32_t flags)
{
    int fd, epoll = epoll_create1(0);
    OK(tdict_queue_poll_fd(queue, event, &fd));
    ck_assert(
        !epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN | flags}));
    return epoll;
}

START_TEST(the_descriptors_follow_the_handles_own_calls_at_once)
{
    int descriptors = count_descriptors();
    tdict_queue *queue = new_queue(2, NULL);
    int items = epoll_of(queue, TDICT_QUEUE_ITEM, 0), room = epoll_of(queue, TDICT_QUEUE_ROOM, 0);
    ck_assert(!has_event(items, 0) && has_event(room, 0));
    OK(try_put(queue, 0));
    ck_assert(has_event(items, 0) && has_event(room, 0));
    OK(try_put(queue, 1));
    ck_assert(has_event(items, 0) && !has_event(room, 0));
    OK(try_get(queue));
    ck_assert(has_event(items, 0) && has_event(room, 0));
    tdict_queue_item item;
    OK(tdict_queue_acquire(queue, 0, &item));
    ck_assert(!has_event(items, 0));
    OK(tdict_queue_requeue(queue, &item));
    ck_assert(has_event(items, 0));
    OK(try_get(queue));
    OK(tdict_queue_close(queue));
    ck_assert(has_event(items, 0));
    tdict_queue_release(queue);
    close(items);
    close(room);
    ck_assert_int_eq(count_descriptors(), descriptors);
}
END_TEST

/* A call and the descriptor's thread both update it, in either order. */
START_TEST(a_descriptor_stays_readable_while_an_orphan_waits)
{
    AUTO_QUEUE tdict_queue *queue = new_queue(2, NULL);
    TDI_AUTO_CLOSE int items = epoll_of(queue, TDICT_QUEUE_ITEM, 0);
    OK(try_put(queue, 1));
    OK(try_put(queue, 2));
    tdict_queue_item first, second;
    if (_i) {
        kill_child(run_until_stopped(stop_while_consuming_two, queue));
        ck_assert(is_readable(queue, TDICT_QUEUE_ITEM, 0));
    } else {
        OK(tdict_queue_acquire(queue, 0, &first));
        OK(tdict_queue_acquire(queue, 0, &second));
        OK(tdict_queue_requeue(queue, &first));
        OK(tdict_queue_requeue(queue, &second));
    }
    for (int64_t tag = 1; tag <= 2; tag++) {
        for (int i = 0; i < 100; i++) {
            tdi_notifier_update(queue->notifiers[TDICT_QUEUE_ITEM], false);
            ck_assert(has_event(items, 0));
        }
        assert_next(queue, tag, true);
    }
    ck_assert(!has_event(items, 0));
}
END_TEST

START_TEST(the_descriptors_wake_for_other_processes_and_their_deaths)
{
    AUTO_QUEUE tdict_queue *queue = new_queue(2, TDICT_IN_SHM(name)), *waiter = NULL;
    OK(tdict_queue_attach(name, TDICT_READ_WRITE, &waiter));
    TDI_AUTO_CLOSE int items = epoll_of(waiter, TDICT_QUEUE_ITEM, _i ? EPOLLET : 0);
    for (int64_t tag = 0; tag < 20; tag++) {
        OK(try_put(queue, tag));
        ck_assert(has_event(items, PATIENCE));
        assert_next(waiter, tag, false);
        ck_assert(!has_event(items, 0));
    }
    OK(try_put(queue, 1));
    OK(try_put(queue, 2));
    pid_t consumer = run_until_stopped(stop_while_consuming_two, queue);
    FAILS(try_get(waiter), TDICT_E_TIMEOUT, "an item");
    ck_assert(!has_event(items, 0));
    kill_child(consumer);
    ck_assert(has_event(items, PATIENCE));
    assert_next(waiter, 1, true);
    ck_assert(is_readable(waiter, TDICT_QUEUE_ITEM, 0));

    pid_t producer = run_until_stopped(stop_while_producing, queue);
    TDI_AUTO_CLOSE int room = epoll_of(waiter, TDICT_QUEUE_ROOM, 0);
    ck_assert(!has_event(room, 0));
    kill_child(producer);
    ck_assert(has_event(room, PATIENCE));
    assert_next(waiter, 2, true);
    OK(tdict_queue_close(queue));
    ck_assert(has_event(items, PATIENCE));
}
END_TEST

static bool poll_for_an_item(tdict_queue *queue)
{
    bool got = !is_readable(queue, TDICT_QUEUE_ITEM, 0) && !raise(SIGSTOP) &&
               is_readable(queue, TDICT_QUEUE_ITEM, PATIENCE) && !try_get(queue);
    tdict_queue_release(queue);
    return got;
}

START_TEST(a_forked_child_gets_descriptors_of_its_own)
{
    AUTO_QUEUE tdict_queue *queue = new_queue(1, NULL);
    ck_assert(is_readable(queue, TDICT_QUEUE_ROOM, 0) && !is_readable(queue, TDICT_QUEUE_ITEM, 0));
    TDI_AUTO_CLOSE int room = epoll_of(queue, TDICT_QUEUE_ROOM, 0);
    pid_t child = run_until_stopped(poll_for_an_item, queue);
    OK(try_put(queue, 0));
    ck_assert(!has_event(room, 0));
    kill(child, SIGCONT);
    ck_assert(has_event(room, PATIENCE));
    assert_child_succeeds(child);
}
END_TEST

/* The rest run a child one instruction at a time. */

#define CANNOT_STEP "processes cannot be single-stepped here"

static bool begin_stepping(void)
{
#ifdef __x86_64__ /* elsewhere, a step may undo a compare-and-swap for ever */
    ptrace(PTRACE_TRACEME, 0, NULL, NULL);
#endif
    return !raise(SIGSTOP);
}

/* It gets item 1, and puts item 2. A first round does all that only a first call does. */
static bool get_and_put(tdict_queue *queue)
{
    tdict *got = new_item(0), *put = new_item(2);
    return !try_put(queue, 0) && !try_get(queue) && !try_put(queue, 1) && begin_stepping() &&
           !tdict_queue_get(queue, got, 0, NULL) && !tdict_queue_put(queue, put, 0) &&
           proven_tag(got, 0) == 1;
}

/* False once it has exited, with `*status`. */
static bool step(pid_t child, int *status)
{
    *status = -1;
    return !ptrace(PTRACE_SINGLESTEP, child, NULL, NULL) && waitpid(child, status, 0) == child &&
           WIFSTOPPED(*status);
}

static uint64_t state_of(const tdict_queue *queue)
{
    uint64_t hash = 0;
    const _Atomic uint64_t *word = (_Atomic uint64_t *)queue->control;
    while (word < queue->fifos->tags + 3 * queue->fifos->size)
        hash = hash * 31 + *word++;
    return hash;
}

/* Count the items by their tags. */
static void drain(tdict_queue *queue, int seen[])
{
    AUTO tdict *item = new_item(0);
    while (!tdict_queue_get(queue, item, 0, NULL)) {
        REQUIRE(proven_tag(item, 0) != TORN, "an item is torn");
        seen[proven_tag(item, 0)]++;
    }
}

/* As the child is killed later and later, its get and put are first undone and then done. */
START_TEST(a_kill_after_any_store_loses_nothing)
{
    enum { UNTOUCHED, REDELIVERED, GOT, PUT } stage = UNTOUCHED;
    for (int stores = 0, status;; stores++) {
        AUTO_QUEUE tdict_queue *queue = new_queue(2, NULL);
        pid_t child = run_until_stopped(get_and_put, queue);
        bool running = true;
        for (int left = stores; left && running;) {
            uint64_t before = state_of(queue);
            running = step(child, &status);
            left -= state_of(queue) != before;
        }
        if (!running && status == -1) {
            kill_child(child);
            SKIP(CANNOT_STEP);
        }
        if (!running)
            break;
        kill_child(child);
        int seen[3] = {0};
        drain(queue, seen);
        ck_assert_int_le(seen[0] + seen[1] + seen[2], 1);
        unsigned now = seen[2] ? PUT : !seen[1] ? GOT : (unsigned)info_of(queue).redelivered;
        ck_assert(now == stage || now == stage + 1);
        stage = now;
        assert_idle(queue);
    }
    ck_assert_int_eq(stage, PUT);
}
END_TEST

/* Over all the offsets, the parent goes round the FIFOs during a stop at each instruction. It takes
 * nothing while item 1 is there, so that the child gets that far. */
START_TEST(a_stop_at_any_instruction_blocks_nobody)
{
    enum { STRIDE = 31, MOST_STEPS = 2500, LAP = 17 };
    for (int offset = 0, status; offset < STRIDE; offset++) {
        AUTO_QUEUE tdict_queue *queue = new_queue(2, NULL);
        pid_t child = run_until_stopped(get_and_put, queue);
        int seen[4] = {0}, put = 0;
        for (int steps = 0; steps < MOST_STEPS && step(child, &status); steps++)
            for (int i = 0; steps % STRIDE == offset && i < LAP && info_of(queue).got > 1; i++) {
                drain(queue, seen);
                MUST(try_put(queue, 3));
                put++;
            }
        if (status == -1) {
            kill_child(child);
            SKIP(CANNOT_STEP);
        }
        if (WIFSTOPPED(status))
            REQUIRE(!ptrace(PTRACE_CONT, child, NULL, NULL) && waitpid(child, &status, 0), "lost");
        ck_assert_int_eq(status, 0);
        drain(queue, seen);
        ck_assert(!seen[1] && seen[2] == 1 && seen[3] == put && !info_of(queue).redelivered);
        assert_idle(queue);
    }
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("queue sharing");
    TCase *tests = add_case(suite, "queue sharing");
    tcase_add_checked_fixture(tests, choose_name, NULL);
    tcase_add_loop_test(tests, a_stopped_producer_keeps_its_slot_and_a_dead_one_does_not, 0, 2);
    tcase_add_loop_test(tests, a_dead_consumers_items_come_again_in_order, 0, 2);
    tcase_add_test(tests, they_come_again_even_if_the_queue_never_runs_dry);
    tcase_add_test(tests, an_item_that_is_held_during_a_fork_stays_the_parents);
    tcase_add_test(tests, a_name_serves_users_and_observers_and_goes_with_its_maker);
    tcase_add_loop_test(tests, a_dead_or_stopped_sleeper_takes_no_wake_up_and_is_forgotten, 0, 2);
    tcase_add_loop_test(tests, closing_wakes_producers_and_consumers, 0, 2);
    tcase_add_test(tests, a_wait_ends_with_a_timeout_or_an_interruption);
    tcase_add_test(tests, the_descriptors_follow_the_handles_own_calls_at_once);
    tcase_add_loop_test(tests, a_descriptor_stays_readable_while_an_orphan_waits, 0, 2);
    tcase_add_loop_test(tests, the_descriptors_wake_for_other_processes_and_their_deaths, 0, 2);
    tcase_add_test(tests, a_forked_child_gets_descriptors_of_its_own);
    tcase_add_test(tests, a_kill_after_any_store_loses_nothing);
    tcase_add_test(tests, a_stop_at_any_instruction_blocks_nobody);
    return suite;
}
