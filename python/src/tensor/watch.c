#include "watch.h"

#include "dict/tensor/tensor.h"
#include "storage/forward.h"
#include "storage/origin.h"
#include "tensor.h"

typedef struct watch {
    PyObject *array; /* a weak reference */
    int64_t start;   /* of its whole leaf */
    /* If the array keeps it alive. A reference might lead back here. */
    tdict_tensor *tensor;
} watch;

/* The arrays over one storage. As a loan it waits for the GIL. */
typedef struct watches {
    loan loan;
    tdi_watcher watcher;
    tdi_storage *storage; /* a reference while it is `queued` */
    atomic_bool queued;
    size_t count, capacity;
    watch *items, first;
} watches;

static watches *watches_of(tdi_watcher *watcher)
{
    return (watches *)((char *)watcher - offsetof(watches, watcher));
}

/* NULL if it has gone. Weak references are called, as the stable ABI deprecates all else. */
static PyObject *array_of(const watch *one)
{
    PyObject *array = PyObject_CallNoArgs(one->array);
    if (array == Py_None)
        Py_CLEAR(array);
    return array;
}

/* An array follows nothing, so its tensor should keep no memory that other leaves have moved to. */
static void forget_lineage(tdict_tensor *tensor)
{
    for (int i = 0; tensor && i < 2; i++)
        tdi_lineage_release(TDI_TAKE(tensor->lineage[i]));
}

static bool is_left_behind(const watches *self, const watch *one)
{
    tdi_lineage *const none[2] = {0};
    return self->storage->read_only ||
           tdi_forward_for(one->tensor ? one->tensor->lineage : none, self->storage, one->start);
}

/* Forget the arrays that have gone; and those that were left behind, once they are read-only. */
static void sift(watches *self)
{
    size_t kept = 0;
    for (size_t i = 0; i < self->count; i++) {
        OWNED PyObject *array = array_of(&self->items[i]);
        if (array && !is_left_behind(self, &self->items[i])) {
            self->items[kept++] = self->items[i];
            continue;
        }
        Py_DECREF(self->items[i].array);
        forget_lineage(array ? self->items[i].tensor : NULL);
        OWNED PyObject *done = array ? PyObject_CallMethod(array, "setflags", "O", Py_False) : NULL;
        if (array && !done)
            PyErr_WriteUnraisable(array);
    }
    self->count = kept;
}

static void sift_queued(loan *queued)
{
    watches *self = (watches *)queued;
    PyObject *kind, *error, *traceback;
    self->queued = false;
    PyErr_Fetch(&kind, &error, &traceback);
    sift(self);
    PyErr_Restore(kind, error, traceback);
    tdi_storage_drop(self->storage, 1);
}

static void moved(tdi_watcher *watcher)
{
    watches *self = watches_of(watcher);
    if (atomic_exchange(&self->queued, true))
        return;
    tdi_storage_retain(self->storage);
    end_loan(self);
}

static void free_watches(loan *queued)
{
    watches *self = (watches *)queued;
    for (size_t i = 0; i < self->count; i++)
        Py_DECREF(self->items[i].array);
    if (self->items != &self->first)
        free(self->items);
    free(self);
}

static void ended(tdi_watcher *watcher)
{
    watches *self = watches_of(watcher);
    self->loan.give_back = free_watches;
    end_loan(self);
}

static watches *watches_for(tdi_storage *storage)
{
    if (storage->watcher)
        return watches_of(storage->watcher);
    watches *self = malloc(sizeof *self);
    if (!self)
        return NULL;
    *self = (watches){.loan.give_back = sift_queued,
                      .watcher = {moved, ended},
                      .storage = storage,
                      .capacity = 1,
                      .items = &self->first};
    storage->watcher = &self->watcher;
    return self;
}

/* Half is left free, so that sifting takes constant time for each array. */
static bool make_room(watches *self)
{
    if (self->count < self->capacity)
        return true;
    sift(self);
    if (self->count <= self->capacity / 2)
        return true;
    watch *items = malloc(2 * self->capacity * sizeof *items);
    if (!items)
        return false;
    memcpy(items, self->items, self->count * sizeof *items);
    if (self->items != &self->first)
        free(self->items);
    self->items = items;
    self->capacity *= 2;
    return true;
}

/* Then no move of a part concerns it. */
static bool is_all_of_its_leaf(const tdict_tensor *tensor)
{
    return tensor->whole.bytes == tdi_element_bytes(tensor) && !tensor->storage->filled;
}

static bool add_watch(PyObject *array, tdict_tensor *tensor, bool keeps_tensor)
{
    tdi_storage *storage = tdi_tensor_storage(tensor);
    if (storage->read_only || (storage->shares_writes && !tdi_has_path(storage)))
        return true;
    OWNED PyObject *reference = PyWeakref_NewRef(array, NULL);
    if (!reference)
        return false;
    watches *self = watches_for(storage);
    if (!self || !make_room(self))
        return PyErr_NoMemory(), false;
    if (keeps_tensor && is_all_of_its_leaf(tensor))
        forget_lineage(tensor);
    self->items[self->count++] =
        (watch){Py_NewRef(reference), tensor->whole.start, keeps_tensor ? tensor : NULL};
    return true;
}

PyObject *watched(PyObject *array, PyObject *tensor, bool keeps_tensor)
{
    if (array && !add_watch(array, ((py_tensor *)tensor)->tensor, keeps_tensor))
        Py_CLEAR(array);
    return array;
}

PyObject *watch_array(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count != 3 || Py_TYPE(args[1]) != tensor_type)
        return PyErr_Format(PyExc_TypeError, "expected an array, a tensor and a flag");
    return watched(Py_NewRef(args[0]), args[1], args[2] == Py_True);
}
