/* Lets one thread at a time into a cache, since its calls release the GIL. */
#include "cache.h"
#include "gil.h"

#include <unistd.h>

typedef struct deferred_release {
    struct deferred_release *next;
    void (*release)(void *handle);
    void *handle;
} deferred_release;

static const char *why_not_wait(const py_cache *self)
{
    if (self->owner != getpid())
        return "the cache was in use when this process was forked, and belongs to its parent";
    if (self->user == PyThread_get_thread_ident())
        return "a callback or signal handler cannot use a cache while its caller does";
    return Py_IsInitialized() ? NULL : "the cache is in use, and the interpreter is ending";
}

bool cache_enter(PyObject *cache)
{
    py_cache *self = (py_cache *)cache;
    if (!self)
        return true;
    /* A thread that comes straight back would otherwise never let the others in. */
    while (!self->user && self->waiting && !why_not_wait(self))
        yield_gil();
    self->waiting++;
    while (self->user && !why_not_wait(self))
        yield_gil();
    self->waiting--;
    if (self->user)
        return PyErr_SetString(PyExc_RuntimeError, why_not_wait(self)), false;
    self->user = PyThread_get_thread_ident();
    return true;
}

/* The last release writes back. */
static void release_now(const py_cache *self, void (*release)(void *handle), void *handle)
{
    PyThreadState *released = self && !self->cache ? PyEval_SaveThread() : NULL;
    release(handle);
    if (released)
        PyEval_RestoreThread(released);
}

void cache_leave(PyObject *cache)
{
    py_cache *self = (py_cache *)cache;
    if (!self)
        return;
    for (deferred_release *first; (first = self->releases); free(first)) {
        self->releases = first->next;
        release_now(self, first->release, first->handle);
    }
    self->user = 0;
}

void cache_release_inside(PyObject *cache, void (*release)(void *handle), void *handle)
{
    py_cache *self = (py_cache *)cache;
    if (!self || !self->user) {
        if (self)
            self->user = PyThread_get_thread_ident();
        release_now(self, release, handle);
        cache_leave(cache);
        return;
    }
    deferred_release *later = malloc(sizeof *later); /* without it, a leak is better than a race */
    if (later) {
        *later = (deferred_release){self->releases, release, handle};
        self->releases = later;
    }
}
