#include "gil.h"

#include <errno.h>
#include <time.h>
#include <unistd.h>

enum { YIELD_MICROSECONDS = 200 };

static void *release_gil(void)
{
    return PyEval_SaveThread();
}

static void acquire_gil(void *released)
{
    PyEval_RestoreThread(released);
}

const tdict_gil the_gil = {release_gil, acquire_gil};

int64_t indexed_bytes(const tdict *td, int64_t bytes, tdict_idx index)
{
    tdict_shape batch = tdict_batch_size(td);
    int64_t rows = 1;
    if (!index.count || !batch.rank || batch.dims[0] <= 0)
        return bytes;
    tdict_term first = index.terms[0];
    const tdict_array *array = first.data;
    if (first.kind == TDICT_TERM_SLICE)
        rows = PySlice_AdjustIndices(batch.dims[0], &first.start, &first.stop, first.step);
    else if (first.kind != TDICT_TERM_INT && (!array || array->dtype == TDICT_BOOL))
        return bytes;
    for (int d = 0; array && d < array->rank; d++)
        rows *= array->shape[d];
    return __builtin_mul_overflow(bytes / batch.dims[0], rows, &bytes) ? INT64_MAX : bytes;
}

/* A file waits for the disk, and pinned memory for the driver. */
int64_t cost_at(const tdict_place *place, int64_t bytes)
{
    bool waits = place->backing == TDICT_FILE || place->backing == TDICT_PINNED ||
                 place->device.type == TDICT_CUDA;
    return waits ? ALWAYS_LARGE : bytes;
}

int64_t cost_from(const tdict_array *array, int64_t bytes)
{
    return array->device.type == TDICT_CUDA ? ALWAYS_LARGE : bytes;
}

static bool may_use_gpu(tdict *const *dicts, size_t count)
{
    tdict_device device;
    for (size_t i = 0; i < count; i++)
        if (dicts[i] && (tdict_device_of(dicts[i], &device) || device.type == TDICT_CUDA))
            return true;
    return false;
}

void yield_gil(void)
{
    PyThreadState *released = PyEval_SaveThread();
    usleep(YIELD_MICROSECONDS);
    PyEval_RestoreThread(released);
}

tdict_status work_begin(work *self, int64_t bytes, tdict **dicts, size_t count)
{
    *self = (work){.dicts = dicts};
    if (!is_large(bytes) && !may_use_gpu(dicts, count))
        return TDICT_OK;
    for (; self->copied < count; self->copied++) {
        tdict **td = &dicts[self->copied];
        tdict_status status = *td ? tdict_shallow_copy(*td, td) : TDICT_OK;
        if (status)
            return status;
    }
    self->released = PyEval_SaveThread();
    return TDICT_OK;
}

tdict_status work_end(work *self, tdict_status status)
{
    if (!self->released && !self->copied)
        return status;
    int os_error = errno;
    for (size_t i = 0; i < self->copied; i++)
        tdict_release(self->dicts[i]);
    if (self->released)
        PyEval_RestoreThread(self->released);
    errno = os_error;
    return status;
}

bool guard_acquire(guard *self, const void *handle)
{
    if (!handle || self->holder) {
        PyErr_Format(PyExc_RuntimeError,
                     handle ? "another call is under way; one thread at a time may use a %s"
                            : "the %s has been closed",
                     self->noun);
        return false;
    }
    self->holder = PyThread_get_thread_ident();
    return true;
}

static THREAD_LOCAL interruption *innermost;

static bool is_time_to_poll(interruption *self)
{
    const double pause = 0.01;
    struct timespec clock;
    if (!self->guard || !self->guard->spins)
        return true;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    double now = (double)clock.tv_sec + (double)clock.tv_nsec / 1e9, due = self->next_poll;
    if (now >= due)
        self->next_poll = now + pause;
    return due > 0 && now >= due;
}

static bool is_interrupted(void *Py_UNUSED(context))
{
    /* A daemon thread may wait on after the interpreter has gone. */
    if (!innermost || !Py_IsInitialized() || !is_time_to_poll(innermost))
        return false;
    PyGILState_STATE gil = PyGILState_Ensure();
    bool raised = PyErr_Occurred() || PyErr_CheckSignals();
    if (!raised && innermost->guard && innermost->guard->closing) {
        PyErr_Format(PyExc_RuntimeError, "the %s was closed during the wait",
                     innermost->guard->noun);
        raised = true;
    }
    PyGILState_Release(gil);
    return raised;
}

void interruption_begin(interruption *self, const guard *whose)
{
    *self = (interruption){.outer = innermost, .guard = whose};
    innermost = self;
    tdict_set_interrupt_check(is_interrupted, NULL);
}

void interruption_end(const interruption *self)
{
    innermost = self->outer;
}

void report_progress(int64_t done, int64_t total, void *callable)
{
    if (!Py_IsInitialized())
        return;
    PyGILState_STATE gil = PyGILState_Ensure();
    if (!PyErr_Occurred())
        Py_XDECREF(PyObject_CallFunction(callable, "LL", (long long)done, (long long)total));
    PyGILState_Release(gil);
}
