/* What the tests of queues share. Each item is a proof row, known by its tag. */
#ifndef TESTS_SUPPORT_QUEUE_H
#define TESTS_SUPPORT_QUEUE_H

#include "system.h"
#include "tagged_rows.h"

enum { ITEM_WIDTH = 5, PATIENCE = 60 };

#define AUTO_QUEUE __attribute__((cleanup(release_queue_at)))
void release_queue_at(tdict_queue **queue);

tdict *new_item(int64_t tag);
tdict_queue *new_queue(int64_t capacity, const tdict_place *place);

/* Another handle, which counts as another process. */
tdict_queue *attach_again(const tdict_queue *queue);

/* These do not wait. */
tdict_status try_put(tdict_queue *queue, int64_t tag);
tdict_status try_get(tdict_queue *queue);
void assert_next(tdict_queue *queue, int64_t tag, bool redelivered);

/* That the queue has no item, and every slot is free. */
void assert_idle(tdict_queue *queue);

tdict_queue_info info_of(const tdict_queue *queue);

#endif
