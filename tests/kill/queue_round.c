/* Producers and consumers share a small queue. They record each item's progress outside it, so that
 * every item can be accounted for whoever dies. */
#include "actors.h"
#include "rounds.h"
#include "support/tagged_rows.h"

#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>

enum { WIDTH = 64, PRODUCERS = 2, ACTORS = 4, STRIKES = 6, MOST_STARTS = 32, MOST_ITEMS = 1 << 22 };

/* Enough that a signal is likelier to come during a call than between steps. */
enum { CALLS_PER_STEP = 16 };

static const double short_wait = 1e-4;

typedef enum stage { UNFINISHED, OFFERED, COMMITTED } stage;

/* An item's tag is the position of its record. */
typedef struct record {
    atomic_uchar producer, stage, deliveries;
    atomic_bool consumed, released;
} record;

static struct history {
    _Atomic int64_t items;
    _Atomic int64_t gets_under_way; /* a consumer that dies just after one takes its item along */
    record records[MOST_ITEMS];
} * history;

static tdict_queue *inherited;
static actor *actors[ACTORS];
static int64_t capacity;
static bool consumers_may_copy;
static int64_t next_from[MOST_STARTS]; /* the least tag that this process may get from each */

static void be_founder(actor *self)
{
    tdict_queue *queue;
    tdict *model = new_proof(TDICT_SHAPE(1), WIDTH, 0);
    EXPECT_OK(tdict_queue_new(model, capacity, TDICT_IN_SHM(segment_name()), &queue));
    while (carry_on(self, true))
        continue;
}

static bool in_time(tdict_status status)
{
    EXPECT(!status || status == TDICT_E_TIMEOUT, "%s", tdict_last_error());
    return !status;
}

static bool produce(const actor *self, tdict_queue *queue, tdict *own)
{
    int64_t tag = history->items++;
    EXPECT(tag < MOST_ITEMS && self->serial < MOST_STARTS, "the round is too long");
    record *it = &history->records[tag];
    it->producer = (unsigned char)self->serial;
    tdict_queue_item item = {.td = own};
    if (random_below(2) && !in_time(tdict_queue_reserve(queue, short_wait, &item)))
        return false;
    write_proof(item.td, tag);
    if (item.td != own && !random_below(8))
        return in_time(tdict_queue_abort(queue, &item));
    it->stage = OFFERED;
    bool done = in_time(item.td == own ? tdict_queue_put(queue, own, short_wait)
                                       : tdict_queue_commit(queue, &item));
    it->stage = done ? COMMITTED : UNFINISHED;
    return done;
}

static record *check_delivery(const tdict *td, bool redelivered)
{
    int64_t tag = proven_tag(td, 0);
    EXPECT(tag != TORN, "an item is torn");
    record *it = &history->records[tag];
    EXPECT(it->stage != UNFINISHED, "item %" PRId64 " was never committed", tag);
    EXPECT(!it->released, "item %" PRId64 " came again after its release", tag);
    EXPECT(!it->deliveries++ || redelivered, "item %" PRId64 " came again, unmarked", tag);
    EXPECT(redelivered || tag >= next_from[it->producer], "item %" PRId64 " is out of order", tag);
    if (!redelivered)
        next_from[it->producer] = tag + 1;
    totals->rows++;
    return it;
}

static bool consume_a_copy(tdict_queue *queue, tdict *own)
{
    bool redelivered;
    history->gets_under_way++;
    bool got = in_time(tdict_queue_get(queue, own, short_wait, &redelivered));
    if (got) {
        record *it = check_delivery(own, redelivered);
        it->consumed = it->released = true;
    }
    history->gets_under_way--;
    return got;
}

static bool consume_in_place(tdict_queue *queue, bool may_requeue)
{
    tdict_queue_item item;
    if (!in_time(tdict_queue_acquire(queue, short_wait, &item)))
        return false;
    record *it = check_delivery(item.td, item.redelivered);
    int deliveries = it->deliveries;
    EXPECT(proven_tag(item.td, 0) == it - history->records && it->deliveries == deliveries,
           "an item was taken from a live consumer");
    if (may_requeue && !random_below(16))
        return in_time(tdict_queue_requeue(queue, &item));
    it->consumed = true;
    EXPECT_OK(tdict_queue_release_item(queue, &item));
    it->released = true;
    return true;
}

static bool consume(const actor *self, tdict_queue *queue, tdict *own)
{
    (void)self;
    return consumers_may_copy && random_below(2) ? consume_a_copy(queue, own)
                                                 : consume_in_place(queue, true);
}

static void repeat(actor *self, bool (*call)(const actor *self, tdict_queue *queue, tdict *own))
{
    tdict_queue *queue = inherited;
    tdict *own = new_proof(TDICT_SHAPE(1), WIDTH, 0);
    if (random_below(2))
        EXPECT_OK(tdict_queue_attach(segment_name(), TDICT_READ_WRITE, &queue));
    int done;
    do {
        self->writing = true;
        for (done = 0; done < CALLS_PER_STEP && call(self, queue, own);)
            done++;
        self->writing = false;
    } while (carry_on(self, done));
}

static void be_producer(actor *self)
{
    repeat(self, produce);
}

static void be_consumer(actor *self)
{
    repeat(self, consume);
}

static void await_survivors(void)
{
    await_steps(actors, ACTORS, 3);
}

static tdict_queue_info describe(void)
{
    tdict_queue_info info = {.struct_size = sizeof info};
    EXPECT_OK(tdict_queue_describe(inherited, &info));
    return info;
}

static void expect_every_slot_free(void)
{
    tdict_queue_item *items = round_zeros((size_t)(capacity + 1) * sizeof *items);
    for (int64_t i = 0; i <= capacity; i++)
        EXPECT(in_time(tdict_queue_reserve(inherited, 0, &items[i])) == (i < capacity),
               "a slot has been lost, or is free twice");
    for (int64_t i = 0; i < capacity; i++)
        EXPECT_OK(tdict_queue_abort(inherited, &items[i]));
}

static void found_queue(void)
{
    start_and_kill(be_founder);
    tdict_status status = tdict_queue_attach(segment_name(), TDICT_READ_WRITE, &inherited);
    EXPECT(!status || status == TDICT_E_NOT_FOUND, "a half-made queue: %s", tdict_last_error());
    if (!status)
        expect_every_slot_free();
    tdict_queue_release(inherited);

    actor *founder = start_actor(be_founder);
    await_steps(&founder, 1, 1);
    EXPECT_OK(tdict_queue_attach(segment_name(), TDICT_READ_WRITE, &inherited));
    kill_actor_now(founder);
}

static void account_for_every_item(void)
{
    tdict_queue_info left = describe();
    EXPECT(!left.reserved && !left.acquired, "the dead still hold slots");
    while (consume_in_place(inherited, false))
        left.ready--;
    EXPECT(!left.ready, "the count of ready items was out by %" PRId64, left.ready);
    int64_t consumed = 0;
    for (const record *it = history->records; it < history->records + history->items; it++) {
        EXPECT(it->consumed || it->stage != COMMITTED || history->gets_under_way,
               "item %td is lost", it - history->records);
        consumed += it->consumed;
    }
    EXPECT(consumed <= left.put && left.put - consumed <= history->gets_under_way,
           "%" PRId64 " items were put, and %" PRId64 " consumed", left.put, consumed);
    expect_every_slot_free();
}

void queue_round(void)
{
    history =
        mmap(NULL, sizeof *history, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    EXPECT(history != MAP_FAILED, "no memory for the records");
    memset(next_from, 0, sizeof next_from);
    capacity =
        2 + random_below(random_below(2) ? 3 : 200); /* one more than a stopped actor holds */
    consumers_may_copy = random_below(2);
    found_queue();
    for (int i = 0; i < ACTORS; i++)
        actors[i] = start_actor(i < PRODUCERS ? be_producer : be_consumer);
    for (int done = 0; done < STRIKES; done++)
        strike_one(actors, ACTORS, await_survivors);
    end_actors(actors, ACTORS);
    account_for_every_item();
    tdict_queue_release(inherited);
    munmap(history, sizeof *history);
    expect_segment_swept();
}
