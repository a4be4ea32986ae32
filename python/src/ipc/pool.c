/* The binding of tdict/pool.h. */
#include "workers.h"

static void release_pool(void *pool)
{
    tdict_pool_release(pool);
}

static PyTypeObject *pool_type;

py_workers *pool_object_new(PyObject *task)
{
    return workers_new(pool_type, "pool", task, release_pool);
}

/* Pool(task, dicts, workers, seed, cpus, grace, attached, name, timeout); cpus is C ints. */
static PyObject *new_pool(PyTypeObject *Py_UNUSED(type), PyObject *args,
                          PyObject *Py_UNUSED(keywords))
{
    tdict_pool_opts opts = {.struct_size = sizeof opts,
                            .run = task_run,
                            .init = task_start,
                            .exit = task_stop,
                            .at_fork = task_at_fork};
    DICTS_ARGUMENT(given);
    BUFFER_ARGUMENT(cpus);
    double timeout;
    if (!PyArg_ParseTuple(args, "O!O&ikz*dizO&", task_type, &opts.context, to_dicts, &given,
                          &opts.workers, &opts.seed, &cpus, &opts.grace, &opts.attached, &opts.name,
                          to_timeout, &timeout))
        return NULL;
    if (cpus.buf && cpus.len != opts.workers * (Py_ssize_t)sizeof(int))
        return PyErr_Format(PyExc_ValueError, "'cpus' needs an item for each worker");
    opts.cpus = cpus.buf;
    opts.dicts = given.dicts;
    opts.dict_count = given.count;
    py_workers *self = pool_object_new(opts.context);
    tdict_pool *pool = NULL;
    if (self && !workers_end_call(self, WAIT(NULL, NULL, 0, tdict_pool_new(&opts, timeout, &pool))))
        Py_CLEAR(self);
    if (self)
        self->handle = pool;
    return (PyObject *)self;
}

/* Make a call on `pool` while holding the guard. False, with an exception, on failure. */
#define GUARDED(self, dicts, count, call)                                                          \
    __extension__({                                                                                \
        py_workers *owner_ = (py_workers *)(self);                                                 \
        tdict_pool *pool = owner_->handle;                                                         \
        guard_acquire(&owner_->guard, pool) &&                                                     \
            workers_end_call(owner_, WAIT(&owner_->guard, dicts, count, call));                    \
    })

static PyObject *none_if(bool succeeded)
{
    return succeeded ? Py_NewRef(Py_None) : NULL;
}

static PyObject *run(PyObject *self, PyObject *args)
{
    int64_t command;
    double timeout;
    py_workers *owner = (py_workers *)self;
    if (!PyArg_ParseTuple(args, "lO&", &command, to_timeout, &timeout) ||
        !guard_acquire(&owner->guard, owner->handle))
        return NULL;
    tdict_status status = INTERRUPTIBLE(
        &owner->guard, tdict_pool_run_nogil(owner->handle, command, timeout, &the_gil));
    return none_if(workers_end_call(owner, status));
}

static PyObject *send_task(PyObject *self, PyObject *args)
{
    int worker;
    int64_t command;
    py_workers *owner = (py_workers *)self;
    return none_if(PyArg_ParseTuple(args, "il", &worker, &command) &&
                   guard_acquire(&owner->guard, owner->handle) &&
                   workers_end_call(owner, tdict_pool_send(owner->handle, worker, command)));
}

static PyObject *receive(PyObject *self, PyObject *args)
{
    int count, workers[TDICT_MAX_WORKERS] = {0};
    double timeout;
    if (!PyArg_ParseTuple(args, "iO&", &count, to_timeout, &timeout) ||
        !GUARDED(self, NULL, 0, tdict_pool_receive(pool, count, timeout, workers)))
        return NULL;
    PyObject *list = PyList_New(count);
    for (int i = 0; list && i < count; i++)
        put_item(&list, (size_t)i, PyLong_FromLong(workers[i]));
    return list;
}

static PyObject *wait_for_all(PyObject *self, PyObject *seconds)
{
    double timeout;
    return none_if(to_timeout(seconds, &timeout) &&
                   GUARDED(self, NULL, 0, tdict_pool_wait(pool, timeout)));
}

static PyObject *restart(PyObject *self, PyObject *args)
{
    int worker;
    double timeout;
    return none_if(PyArg_ParseTuple(args, "iO&", &worker, to_timeout, &timeout) &&
                   GUARDED(self, NULL, 0, tdict_pool_restart(pool, worker, timeout)));
}

/* map(input, output, command, chunk_rows, progress, timeout) */
static PyObject *map(PyObject *self, PyObject *args)
{
    tdict_map_opts opts = {.struct_size = sizeof opts};
    tdict *given[2], *own[2];
    double timeout;
    if (!PyArg_ParseTuple(args, "O&O&llOO&", to_dict, &given[0], to_dict_or_null, &given[1],
                          &opts.command, &opts.chunk_rows, &opts.context, to_timeout, &timeout))
        return NULL;
    opts.progress = opts.context == Py_None ? NULL : report_progress;
    for (size_t i = 0; i < COUNT(given); i++)
        if ((own[i] = tdict_pool_own_copy(((py_workers *)self)->handle, given[i])))
            given[i] = NULL;
    return none_if(GUARDED(self, given, 2,
                           tdict_pool_map(pool, own[0] ? own[0] : given[0],
                                          own[1] ? own[1] : given[1], &opts, timeout)));
}

static tdict_pool *pool_of(PyObject *self)
{
    return ((py_workers *)self)->handle;
}

/* It does not take the guard, so that a map's progress callback may call it. */
static PyObject *cancel(PyObject *self, PyObject *Py_UNUSED(args))
{
    return none_unless(pool_of(self) ? tdict_pool_cancel(pool_of(self)) : TDICT_OK);
}

static PyObject *pids(PyObject *self, PyObject *Py_UNUSED(args))
{
    PyObject *list = PyList_New(tdict_pool_size(pool_of(self)));
    for (int worker = 0; list && worker < PyList_Size(list); worker++)
        put_item(&list, (size_t)worker, PyLong_FromLong(tdict_pool_pid(pool_of(self), worker)));
    return list;
}

/* (state, pid, tasks, busy_seconds, restarts) for each worker; none once the pool is closed. */
static PyObject *describe(PyObject *self, PyObject *Py_UNUSED(args))
{
    PyObject *list = PyList_New(tdict_pool_size(pool_of(self)));
    for (int worker = 0; list && worker < PyList_Size(list); worker++) {
        tdict_worker_info it = {.struct_size = sizeof it};
        tdict_status status = tdict_pool_describe(pool_of(self), worker, &it);
        put_item(&list, (size_t)worker,
                 status ? raise_status(status)
                        : Py_BuildValue("sildl", tdict_worker_state_name(it.state), it.pid,
                                        it.tasks, it.busy_seconds, it.restarts));
    }
    return list;
}

/* The workers that have tasks. */
static PyObject *busy(PyObject *self, PyObject *Py_UNUSED(args))
{
    PyObject *list = PyList_New(0);
    for (int worker = 0; list && worker < tdict_pool_size(pool_of(self)); worker++) {
        if (!tdict_pool_is_busy(pool_of(self), worker))
            continue;
        OWNED PyObject *number = PyLong_FromLong(worker);
        if (!number || PyList_Append(list, number))
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *rows(PyObject *self, PyObject *args)
{
    int worker;
    int64_t first, count;
    if (!PyArg_ParseTuple(args, "i", &worker))
        return NULL;
    if (!pool_of(self))
        return PyErr_Format(PyExc_RuntimeError, "the pool has been closed");
    tdict_status status = tdict_pool_rows(pool_of(self), worker, &first, &count);
    return status ? raise_status(status) : Py_BuildValue("ll", first, count);
}

/* (worker, alive, exit_code, signal, first_row, rows, nothing_started) */
static PyObject *failure(PyObject *self, PyObject *Py_UNUSED(args))
{
    const tdict_failure_info *it = tdict_pool_failure(pool_of(self));
    if (!it)
        Py_RETURN_NONE;
    return Py_BuildValue("iNiillN", it->worker, PyBool_FromLong(it->alive), it->exit_code,
                         it->signal, it->first_row, it->rows, PyBool_FromLong(it->nothing_started));
}

int add_pool(PyObject *module)
{
    static PyMethodDef methods[] = {{"run", run, METH_VARARGS, NULL},
                                    {"send", send_task, METH_VARARGS, NULL},
                                    {"receive", receive, METH_VARARGS, NULL},
                                    {"wait", wait_for_all, METH_O, NULL},
                                    {"restart", restart, METH_VARARGS, NULL},
                                    {"map", map, METH_VARARGS, NULL},
                                    {"cancel", cancel, METH_NOARGS, NULL},
                                    {"pids", pids, METH_NOARGS, NULL},
                                    {"describe", describe, METH_NOARGS, NULL},
                                    {"busy", busy, METH_NOARGS, NULL},
                                    {"rows", rows, METH_VARARGS, NULL},
                                    {"failure", failure, METH_NOARGS, NULL},
                                    {"close", workers_close, METH_NOARGS, NULL},
                                    {0}};
    return workers_add_type(module, "pytdict._core.Pool", new_pool, methods, &pool_type);
}
