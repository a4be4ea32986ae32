/* What pools, loaders and feeds have in common: workers, which go when it is closed. */
#ifndef PYTDICT_IPC_WORKERS_H
#define PYTDICT_IPC_WORKERS_H

#include "task.h"

typedef struct py_workers {
    PyObject_HEAD
    void *handle;
    void (*release)(void *handle);
    guard guard;
    pid_t owner;
    PyObject *task;
} py_workers;

/* A new object of `type` with its guard held, for the call that will set its handle. */
py_workers *workers_new(PyTypeObject *type, const char *noun, PyObject *task,
                        void (*release)(void *handle));

/* The same for a pool. */
py_workers *pool_object_new(PyObject *task);

/* Release the guard, and close if that was asked for meanwhile. False, with an exception, on
 * failure. */
bool workers_end_call(py_workers *self, tdict_status status);

PyObject *workers_close(PyObject *self, PyObject *args);

/* Without `create`, Python cannot make one. */
int workers_add_type(PyObject *module, const char *name, newfunc create, PyMethodDef *methods,
                     PyTypeObject **out);

#endif
