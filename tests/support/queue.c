#include "queue.h"

void release_queue_at(tdict_queue **queue)
{
    tdict_queue_release(*queue);
}

tdict *new_item(int64_t tag)
{
    return new_proof(TDICT_SHAPE(1), ITEM_WIDTH, tag);
}

tdict_queue *new_queue(int64_t capacity, const tdict_place *place)
{
    AUTO tdict *model = new_item(0);
    tdict_queue *queue;
    OK(tdict_queue_new(model, capacity, place, &queue));
    return queue;
}

tdict_queue *attach_again(const tdict_queue *queue)
{
    tdict_queue *other;
    MUST(tdict_queue_attach_fd(tdict_queue_fd(queue), TDICT_READ_WRITE, &other));
    return other;
}

tdict_status try_put(tdict_queue *queue, int64_t tag)
{
    AUTO tdict *item = new_item(tag);
    return tdict_queue_put(queue, item, 0);
}

tdict_status try_get(tdict_queue *queue)
{
    AUTO tdict *item = new_item(0);
    return tdict_queue_get(queue, item, 0, NULL);
}

void assert_next(tdict_queue *queue, int64_t tag, bool redelivered)
{
    AUTO tdict *item = new_item(tag + 1);
    bool marked = !redelivered;
    MUST(tdict_queue_get(queue, item, 0, &marked));
    REQUIRE(proven_tag(item, 0) == tag && marked == redelivered,
            "got item %ld (redelivered: %d) in place of %ld (%d)", proven_tag(item, 0), marked, tag,
            redelivered);
}

void assert_idle(tdict_queue *queue)
{
    int64_t capacity = info_of(queue).capacity;
    FAILS(try_get(queue), TDICT_E_TIMEOUT, "waiting for an item");
    for (int64_t tag = 0; tag < capacity; tag++)
        MUST(try_put(queue, tag));
    FAILS(try_put(queue, 0), TDICT_E_TIMEOUT, "waiting for room");
    for (int64_t tag = 0; tag < capacity; tag++)
        assert_next(queue, tag, false);
}

tdict_queue_info info_of(const tdict_queue *queue)
{
    tdict_queue_info info = {.struct_size = sizeof info};
    MUST(tdict_queue_describe(queue, &info));
    return info;
}
