/* Telling a binding which of its arrays a move has left behind. A move may happen on any thread and
 * in the middle of any call, so it only queues the storage's list, for the binding to poll. */
#include "dict/tensor/tensor.h"
#include "storage/forward.h"

#include <string.h>
#include <tdict/binding.h>

typedef struct watch {
    void *array;
    int64_t start;        /* of its whole leaf */
    tdict_tensor *tensor; /* borrowed, if the array owns it; a reference might lead back here */
} watch;

/* The arrays over one storage. */
typedef struct watch_list {
    tdi_storage_observer observer; /* first, so that a callback's argument leads here */
    struct watch_list *next_due;
    tdi_storage *storage; /* a reference while it is due; NULL once it has been destroyed */
    atomic_bool is_due;
    size_t count, capacity;
    watch *items, first;
} watch_list;

static const tdict_watcher *the_watcher;
static watch_list *_Atomic due;

static void make_due(watch_list *list)
{
    list->next_due = due;
    while (!atomic_compare_exchange_weak(&due, &list->next_due, list))
        continue;
}

static void on_move(tdi_storage_observer *observer)
{
    watch_list *list = (watch_list *)observer;
    if (atomic_exchange(&list->is_due, true))
        return;
    tdi_storage_retain(list->storage);
    make_due(list);
}

static void on_destroy(tdi_storage_observer *observer)
{
    watch_list *list = (watch_list *)observer;
    list->storage = NULL;
    make_due(list);
}

/* A binding's array cannot follow a move, so its tensor should not keep alive the memory that other
 * leaves have moved to. */
static void forget_lineage(tdict_tensor *tensor)
{
    for (int i = 0; tensor && i < 2; i++)
        tdi_lineage_release(TDI_TAKE(tensor->lineage[i]));
}

static bool is_left_behind(const watch_list *list, const watch *one)
{
    tdi_lineage *const none[2] = {0};
    return list->storage->read_only ||
           tdi_forward_for(one->tensor ? one->tensor->lineage : none, list->storage, one->start);
}

/* End the watches of arrays that have gone, or were left behind. */
static void prune(watch_list *list)
{
    size_t kept = 0;
    for (size_t i = 0; i < list->count; i++) {
        watch one = list->items[i];
        bool is_alive = list->storage && the_watcher->is_alive(one.array);
        if (is_alive && !is_left_behind(list, &one)) {
            list->items[kept++] = one;
            continue;
        }
        forget_lineage(is_alive ? one.tensor : NULL);
        the_watcher->end(one.array, is_alive);
    }
    list->count = kept;
}

static void process_list(watch_list *list)
{
    tdi_storage *storage = list->storage;
    list->is_due = false;
    prune(list);
    if (storage)
        return tdi_storage_drop(storage, 1);
    if (list->items != &list->first)
        free(list->items);
    free(list);
}

void tdict_poll_watched_arrays(void)
{
    /* A callback may free an array, and so lead here again. */
    static TDI_THREAD_LOCAL bool is_polling;
    if (!due || is_polling)
        return;
    is_polling = true;
    for (watch_list *list; (list = atomic_exchange(&due, NULL));)
        for (watch_list *next; list; list = next) {
            next = list->next_due;
            process_list(list);
        }
    is_polling = false;
}

static watch_list *list_for(tdi_storage *storage)
{
    if (storage->observer)
        return (watch_list *)storage->observer;
    watch_list *list = malloc(sizeof *list);
    if (!list)
        return NULL;
    *list = (watch_list){.observer = {on_move, on_destroy},
                         .storage = storage,
                         .capacity = 1,
                         .items = &list->first};
    storage->observer = &list->observer;
    return list;
}

/* Half is left free, so that pruning takes constant time for each array. */
static bool make_room(watch_list *list)
{
    if (list->count < list->capacity)
        return true;
    prune(list);
    if (list->count <= list->capacity / 2)
        return true;
    watch *items = malloc(2 * list->capacity * sizeof *items);
    if (!items)
        return false;
    memcpy(items, list->items, list->count * sizeof *items);
    if (list->items != &list->first)
        free(list->items);
    list->items = items;
    list->capacity *= 2;
    return true;
}

/* Such a tensor is not affected when a dict moves a part of the leaf. */
static bool is_all_of_its_leaf(const tdict_tensor *tensor)
{
    return tensor->whole.bytes == tdi_element_bytes(tensor) && !tensor->storage->filled;
}

tdict_status tdict_watch_array(const tdict_watcher *watcher, void *array, tdict_tensor *tensor,
                               bool owns_tensor)
{
    TDI_REQUIRE(tensor);
    if (!watcher || !watcher->is_alive || !watcher->end)
        return tdi_fail(TDICT_E_ARG, "a watcher needs both of its callbacks");
    if (the_watcher && the_watcher != watcher)
        return tdi_fail(TDICT_E_STATE, "this process has another watcher already");
    the_watcher = watcher;
    watch_list *list = list_for(tdi_storage_of_tensor(tensor));
    if (!list || !make_room(list))
        return tdi_no_memory();
    if (owns_tensor && is_all_of_its_leaf(tensor))
        forget_lineage(tensor);
    list->items[list->count++] = (watch){array, tensor->whole.start, owns_tensor ? tensor : NULL};
    return TDICT_OK;
}
