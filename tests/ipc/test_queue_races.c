/* A queue's producers and consumers as threads, where ThreadSanitizer can see them. They all use
 * one mapping, as it goes by addresses. */
#include "support/queue.h"

#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>

enum { PRODUCERS = 3, CONSUMERS = 3, ITEMS = 3000, REQUEUE_EVERY = 7 };

static const int64_t capacities[] = {1, 5, 64};

static tdict_queue *queue;
static atomic_int next_producer, next_consumer, consumed[PRODUCERS * ITEMS];

static bool must_wait(tdict_status status, tdict_queue_event event)
{
    int fd;
    if (status != TDICT_E_TIMEOUT)
        return false;
    MUST(tdict_queue_poll_fd(queue, event, &fd));
    REQUIRE(poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 1000 * PATIENCE) == 1, "asleep");
    return true;
}

/* The first producer copies, the second works in place, and the third waits by its descriptor. */
static tdict_status produce_one(int kind, tdict *own, int64_t tag)
{
    tdict_queue_item item;
    tdict_status status;
    if (kind == 1) {
        MUST(tdict_queue_reserve(queue, PATIENCE, &item));
        write_proof(item.td, tag);
        return tdict_queue_commit(queue, &item);
    }
    write_proof(own, tag);
    do
        status = tdict_queue_put(queue, own, kind ? 0 : PATIENCE);
    while (kind && must_wait(status, TDICT_QUEUE_ROOM));
    return status;
}

static void *produce(void *unused)
{
    int kind = next_producer++;
    AUTO tdict *own = new_item(0);
    for (int64_t i = 0; i < ITEMS; i++)
        MUST(produce_one(kind, own, (int64_t)kind * ITEMS + i));
    return unused;
}

/* Consumers are of the same three kinds. */
static tdict_status consume_one(int kind, tdict *own, bool *redelivered)
{
    tdict_queue_item item;
    tdict_status status;
    if (kind != 1) {
        do
            status = tdict_queue_get(queue, own, kind ? 0 : PATIENCE, redelivered);
        while (kind && must_wait(status, TDICT_QUEUE_ITEM));
        return status;
    }
    while (!(status = tdict_queue_acquire(queue, PATIENCE, &item)) && !item.redelivered &&
           proven_tag(item.td, 0) % REQUEUE_EVERY == 0)
        MUST(tdict_queue_requeue(queue, &item));
    if (status)
        return status;
    *redelivered = item.redelivered;
    MUST(tdict_copy_(own, item.td));
    return tdict_queue_release_item(queue, &item);
}

static void *consume(void *unused)
{
    int kind = next_consumer++;
    AUTO tdict *own = new_item(0);
    int64_t next[PRODUCERS] = {0};
    tdict_status status;
    for (bool redelivered; !(status = consume_one(kind, own, &redelivered));) {
        int64_t tag = proven_tag(own, 0);
        REQUIRE(tag != TORN, "an item is torn");
        REQUIRE(redelivered ? tag % REQUEUE_EVERY == 0 : tag >= next[tag / ITEMS],
                "item %ld is out of order", tag);
        if (!redelivered)
            next[tag / ITEMS] = tag + 1;
        consumed[tag]++;
    }
    REQUIRE(status == TDICT_E_CLOSED, "%s", tdict_last_error());
    return unused;
}

static void start(pthread_t *threads, int count, void *(*run)(void *))
{
    for (int i = 0; i < count; i++)
        ck_assert_int_eq(pthread_create(&threads[i], NULL, run, NULL), 0);
}

static void join(const pthread_t *threads, int count)
{
    for (int i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
}

static void begin(int64_t capacity)
{
    queue = new_queue(capacity, NULL);
    next_producer = next_consumer = 0;
    for (int tag = 0; tag < COUNT(consumed); tag++)
        consumed[tag] = 0;
}

START_TEST(each_item_comes_once_and_in_its_producers_order)
{
    pthread_t producers[PRODUCERS], consumers[CONSUMERS];
    begin(capacities[_i]);
    start(consumers, CONSUMERS, consume);
    start(producers, PRODUCERS, produce);
    join(producers, PRODUCERS);
    OK(tdict_queue_close(queue));
    join(consumers, CONSUMERS);
    for (int tag = 0; tag < COUNT(consumed); tag++)
        REQUIRE(consumed[tag] == 1, "item %d came %d times", tag, consumed[tag]);
    ck_assert_int_eq(info_of(queue).got, COUNT(consumed));
    tdict_queue_release(queue);
}
END_TEST

static atomic_int accepted[PRODUCERS];

static void *produce_until_closed(void *unused)
{
    int kind = next_producer++, count = 0;
    AUTO tdict *own = new_item(0);
    for (tdict_status status = TDICT_OK; count < ITEMS && !status; count += !status) {
        write_proof(own, (int64_t)kind * ITEMS + count);
        status = tdict_queue_put(queue, own, PATIENCE);
        REQUIRE(!status || status == TDICT_E_CLOSED, "%s", tdict_last_error());
    }
    accepted[kind] = count;
    return unused;
}

START_TEST(a_put_that_races_with_the_close_is_either_refused_or_delivered)
{
    for (int round = 0; round < 30; round++) {
        pthread_t producers[PRODUCERS], consumers[CONSUMERS];
        begin(capacities[round % COUNT(capacities)]);
        start(consumers, CONSUMERS, consume);
        start(producers, PRODUCERS, produce_until_closed);
        while (info_of(queue).put < round)
            sched_yield();
        OK(tdict_queue_close(queue));
        join(producers, PRODUCERS);
        join(consumers, CONSUMERS);
        for (int tag = 0; tag < COUNT(consumed); tag++)
            REQUIRE(consumed[tag] == (tag % ITEMS < accepted[tag / ITEMS]), "item %d", tag);
        tdict_queue_release(queue);
    }
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("queue races");
    TCase *tests = add_case(suite, "queue races");
    tcase_add_loop_test(tests, each_item_comes_once_and_in_its_producers_order, 0,
                        COUNT(capacities));
    tcase_add_test(tests, a_put_that_races_with_the_close_is_either_refused_or_delivered);
    return suite;
}
