/* The binding of tdict/loader.h. */
#include "ipc/workers.h"
#include "replay/window_arguments.h"

static void release_loader(void *loader)
{
    tdict_loader_release(loader);
}

/* Loader(task, transforms, data, batch_rows, workers, prefetch, flags, seed, rank, world_size,
 * windows, marks, timeout) */
static PyObject *new_loader(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    tdict_loader_opts opts = {.struct_size = sizeof opts};
    int transforms;
    tdict *data;
    int64_t batch_rows;
    double timeout;
    marks_argument marks;
    WINDOWS_ARGUMENT(windows);
    if (!PyArg_ParseTuple(args, "O!pO&liiIkiiO&O&O&", task_type, &opts.context, &transforms,
                          to_dict, &data, &batch_rows, &opts.workers, &opts.prefetch, &opts.flags,
                          &opts.seed, &opts.rank, &opts.world_size, to_windows, &windows, to_marks,
                          &marks, to_timeout, &timeout))
        return NULL;
    opts.transform = transforms ? task_run : NULL;
    SET_MARKS(opts, marks);
    opts.windows = windows.given;
    opts.at_fork = task_at_fork;
    py_workers *self = workers_new(type, "loader", opts.context, release_loader);
    tdict_loader *loader = NULL;
    if (self &&
        !workers_end_call(self, WAIT(NULL, &data, 1,
                                     tdict_loader_new(data, batch_rows, &opts, timeout, &loader))))
        Py_CLEAR(self);
    if (self)
        self->handle = loader;
    return (PyObject *)self;
}

/* None at the end of an epoch. */
static PyObject *next(PyObject *self, PyObject *args)
{
    py_workers *owner = (py_workers *)self;
    double timeout;
    tdict *batch = NULL;
    if (!PyArg_ParseTuple(args, "O&", to_timeout, &timeout) ||
        !guard_acquire(&owner->guard, owner->handle))
        return NULL;
    if (!workers_end_call(
            owner, WAIT(&owner->guard, NULL, 0, tdict_loader_next(owner->handle, timeout, &batch))))
        return tdict_release(batch), NULL;
    return batch ? wrap_dict(batch) : Py_NewRef(Py_None);
}

/* (epoch, batch, batches in an epoch) */
static PyObject *tell(PyObject *self, PyObject *Py_UNUSED(args))
{
    py_workers *owner = (py_workers *)self;
    int64_t epoch, batch, length = tdict_loader_size(owner->handle);
    if (!guard_acquire(&owner->guard, owner->handle) ||
        !workers_end_call(owner, tdict_loader_tell(owner->handle, &epoch, &batch)))
        return NULL;
    return Py_BuildValue("lll", epoch, batch, length);
}

static PyObject *seek(PyObject *self, PyObject *args)
{
    py_workers *owner = (py_workers *)self;
    int64_t epoch, batch;
    if (!PyArg_ParseTuple(args, "ll", &epoch, &batch) ||
        !guard_acquire(&owner->guard, owner->handle) ||
        !workers_end_call(owner, tdict_loader_seek(owner->handle, epoch, batch)))
        return NULL;
    Py_RETURN_NONE;
}

/* A number that changes with the dict's structure; None if forked children would miss a write. */
static PyObject *shared_version(PyObject *Py_UNUSED(module), PyObject *argument)
{
    tdict *td;
    if (!to_dict(argument, &td))
        return NULL;
    return tdict_has(td, TDICT_HAS_PRIVATE_MEMORY)
               ? Py_NewRef(Py_None)
               : PyLong_FromUnsignedLongLong(tdict_structure_version(td));
}

int add_loader(PyObject *module)
{
    static PyMethodDef methods[] = {{"next", next, METH_VARARGS, NULL},
                                    {"tell", tell, METH_NOARGS, NULL},
                                    {"seek", seek, METH_VARARGS, NULL},
                                    {"close", workers_close, METH_NOARGS, NULL},
                                    {0}};
    static PyMethodDef functions[] = {{"shared_version", shared_version, METH_O, NULL}, {0}};
    return workers_add_type(module, "pytdict._core.Loader", new_loader, methods) ||
           PyModule_AddFunctions(module, functions);
}
