/* Making a queue, and finding its parts in a segment. */
#include "dict/copy/skeleton.h"
#include "dict/core/lookup.h"
#include "dict/view/derive.h"
#include "ipc/queue/queue.h"

#include <inttypes.h>
#include <sched.h>

/* The arena as storage of its own. It has no descriptor, so an item that is sent to another process
 * goes by value, and not as a reference to a slot that will be reused. */
typedef struct arena_storage {
    tdi_storage storage;
    tdi_storage *segment;
} arena_storage;

static uint64_t fifo_size(uint64_t capacity)
{
    uint64_t size = TDI_FALSE_SHARING / sizeof(uint64_t);
    while (size < capacity)
        size *= 2;
    return size;
}

static int64_t arena_offset(uint64_t capacity)
{
    return (int64_t)(sizeof(tdi_queue_control) +
                     (1 + TDI_QUEUE_EVENTS) * fifo_size(capacity) * sizeof(uint64_t));
}

static void free_arena(tdi_storage *storage)
{
    tdi_storage_drop(((arena_storage *)storage)->segment, 1);
    free(storage);
}

static tdict_status arena_in(tdi_storage *segment, uint64_t capacity, bool read_only,
                             tdi_storage **out)
{
    static const tdi_storage_ops ops = {.destroy = free_arena};
    arena_storage *self = malloc(sizeof *self);
    if (!self)
        return tdi_no_memory();
    *self = (arena_storage){.storage = {.base = segment->base + arena_offset(capacity),
                                        .size = segment->size - arena_offset(capacity),
                                        .mapping = segment,
                                        .read_only = read_only || segment->read_only,
                                        .shares_writes = true,
                                        .backing = TDICT_SHM,
                                        .fd = -1,
                                        .ops = &ops,
                                        .refs = 1},
                            .segment = tdi_storage_retain(segment)};
    *out = &self->storage;
    return TDICT_OK;
}

void tdict_queue_release(tdict_queue *queue)
{
    if (!queue)
        return;
    for (int event = 0; event < TDI_QUEUE_EVENTS; event++)
        tdi_notifier_free(queue->notifiers[event]);
    tdi_private_close(&queue->liveness.lock);
    tdict_key_list_release(queue->non_tensors);
    tdict_release(queue->model);
    tdict_release(queue->read_only_slots);
    tdict_release(queue->slots);
    tdi_storage_drop(queue->segment, 1);
    free(queue);
}

static void release_at(tdict_queue **queue)
{
    tdict_queue_release(*queue);
}

#define AUTO_QUEUE TDI_CLEANUP(release_at)

static tdict_status open_slots(const tdict_queue *queue, bool read_only, tdict **out)
{
    TDI_AUTO_STORAGE tdi_storage *arena = NULL;
    TDI_TRY(arena_in(queue->segment, queue->capacity, read_only, &arena));
    TDI_TRY(tdi_arena_open(arena, out));
    if (!(*out)->map.rank || (*out)->map.size[0] != (int64_t)queue->capacity)
        return tdi_fail(TDICT_E_FORMAT, "the queue's slots do not match its capacity");
    return TDICT_OK;
}

static tdict_status find_non_tensors(tdict_queue *queue)
{
    TDI_AUTO_KEYS tdict_key_list *keys = NULL;
    TDI_TRY(tdict_keys(queue->slots, TDICT_INCLUDE_NESTED, &keys));
    for (size_t i = 0; keys && i < tdict_key_list_size(keys); i++)
        if (tdi_kind_at(queue->slots, tdict_key_list_at(keys, i)) == TDICT_NON_TENSOR)
            queue->non_tensors = TDI_TAKE(keys);
    return TDICT_OK;
}

static void find_fifos(tdict_queue *queue)
{
    tdi_queue_control *control = queue->control;
    _Atomic uint64_t *tags = (_Atomic uint64_t *)(control + 1);
    uint64_t size = fifo_size(queue->capacity);
    queue->fifos[TDICT_QUEUE_ITEM] =
        (tdi_fifo){&control->fifos[0], tags + size, tags, size, TDI_SLOT_READY, TDI_SLOT_ACQUIRED};
    queue->fifos[TDICT_QUEUE_ROOM] = (tdi_fifo){&control->fifos[1], tags + 2 * size,  tags, size,
                                                TDI_SLOT_FREE,      TDI_SLOT_RESERVED};
}

static bool has_several_cpus(void)
{
    cpu_set_t cpus;
    return sched_getaffinity(0, sizeof cpus, &cpus) || CPU_COUNT(&cpus) > 1;
}

static tdict_status open_queue(tdi_storage *segment, tdict_queue **out)
{
    tdi_queue_control *control = (tdi_queue_control *)segment->base;
    if (segment->size < (int64_t)sizeof *control ||
        memcmp(control->header.magic, TDI_MAGIC, TDI_MAGIC_BYTES) != 0 ||
        control->header.role != TDI_ROLE_QUEUE)
        return tdi_fail(TDICT_E_FORMAT, "the segment does not hold a queue");
    uint64_t capacity = control->capacity;
    if (control->version != TDI_QUEUE_VERSION || capacity < 1 ||
        capacity > TDI_MAX_QUEUE_CAPACITY || segment->size <= arena_offset(capacity))
        return tdi_fail(TDICT_E_FORMAT, "the queue is damaged, or of a later release");
    AUTO_QUEUE tdict_queue *queue = malloc(sizeof *queue);
    if (!queue)
        return tdi_no_memory();
    *queue = (tdict_queue){.segment = tdi_storage_retain(segment),
                           .control = control,
                           .capacity = capacity,
                           .may_spin = has_several_cpus()};
    find_fifos(queue);
    TDI_TRY(open_slots(queue, false, &queue->slots));
    TDI_TRY(open_slots(queue, true, &queue->read_only_slots));
    TDI_TRY(tdi_derive_slice(queue->read_only_slots, 0, 0, &queue->model));
    TDI_TRY(find_non_tensors(queue));
    *out = TDI_TAKE(queue);
    return TDICT_OK;
}

typedef struct making {
    uint64_t capacity;
    tdi_storage **segment;
} making;

static tdict_status make_segment(void *context, const tdict_place *where, int64_t arena_bytes,
                                 tdi_storage **out)
{
    const making *self = context;
    TDI_TRY(
        tdi_shm_new(where, arena_offset(self->capacity) + arena_bytes, 0, false, self->segment));
    return arena_in(*self->segment, self->capacity, false, out);
}

static void free_every_slot(const tdict_queue *queue)
{
    for (const tdi_fifo *fifo = queue->fifos; fifo < queue->fifos + TDI_QUEUE_EVENTS; fifo++)
        fifo->control->head = fifo->control->tail = fifo->size;
    for (uint64_t slot = 0; slot < queue->capacity; slot++)
        tdi_fifo_push(&queue->fifos[TDICT_QUEUE_ROOM], (tdi_hold){.slot = slot});
}

tdict_status tdict_queue_new(const tdict *model, int64_t capacity, const tdict_place *place,
                             tdict_queue **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(model);
    tdict_place where;
    TDI_TRY(tdi_place_read(place ? place : TDICT_IN_SHM(NULL), &where));
    if (where.backing != TDICT_SHM)
        return tdi_fail(TDICT_E_ARG, "a queue lives in TDICT_SHM");
    if (capacity < 1 || capacity > TDI_MAX_QUEUE_CAPACITY)
        return tdi_fail(TDICT_E_ARG, "a capacity of %" PRId64 " items: expected 1 to %d", capacity,
                        TDI_MAX_QUEUE_CAPACITY);
    if (!where.non_tensor_bytes)
        where.non_tensor_bytes = TDI_DEFAULT_TEXT_BYTES;
    const tdi_skeleton_opts how = {.head = {1, {capacity}},
                                   .dense = true,
                                   .uncommon_keys = TDI_REFUSE_KEY,
                                   .text = TDI_ANY_TEXT};
    TDI_AUTO_DICT tdict *skeleton = NULL;
    TDI_AUTO_STORAGE tdi_storage *segment = NULL;
    TDI_AUTO_STORAGE tdi_storage *arena = NULL;
    AUTO_QUEUE tdict_queue *queue = NULL;
    TDI_TRY(tdi_skeleton_new(model, NULL, &how, &skeleton));
    TDI_TRY(tdi_arena_new_by(skeleton, &where, make_segment,
                             &(making){(uint64_t)capacity, &segment}, &arena));
    tdi_queue_control *control = (tdi_queue_control *)segment->base;
    memcpy(&control->header, arena->base, sizeof control->header);
    control->header.role = TDI_ROLE_QUEUE;
    control->version = TDI_QUEUE_VERSION;
    control->capacity = (uint32_t)capacity;
    TDI_TRY(open_queue(segment, &queue));
    free_every_slot(queue);
    TDI_TRY(tdi_storage_publish(segment, false));
    *out = TDI_TAKE(queue);
    return TDICT_OK;
}

tdict_status tdict_queue_attach(const char *name, tdict_access access, tdict_queue **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(name);
    TDI_TRY(tdi_shared_access_check(access, "a queue"));
    TDI_AUTO_STORAGE tdi_storage *segment = NULL;
    TDI_TRY(tdi_shm_attach(name, access, &segment));
    return tdi_in_file(open_queue(segment, out), name);
}

tdict_status tdict_queue_attach_fd(int fd, tdict_access access, tdict_queue **out)
{
    TDI_RESULT(out);
    TDI_TRY(tdi_shared_access_check(access, "a queue"));
    TDI_AUTO_STORAGE tdi_storage *segment = NULL;
    TDI_TRY(tdi_file_attach(fd, access, TDICT_SHM, &segment));
    return open_queue(segment, out);
}

int tdict_queue_fd(const tdict_queue *queue)
{
    return queue ? queue->segment->fd : -1;
}

const tdict *tdict_queue_model(const tdict_queue *queue)
{
    return queue ? queue->model : NULL;
}
