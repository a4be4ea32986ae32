#include "task.h"

typedef struct py_task {
    PyObject_HEAD
    tdict_task *task; /* NULL outside a callback */
    bool serves;      /* in a program of its own, which Ctrl-C or sys.exit() is to end */
    tdict_task_fn *native_run, *native_init;
    void (*native_exit)(tdict_task *task);
    void *native_context;
    /* The worker's rows, as the pool has them and in full. It does not know every torch leaf. */
    tdict *const *pool_dicts;
    dicts_argument native_dicts;
} py_task;

PyTypeObject *task_type;
static PyObject *start_name, *run_name, *stop_name;

static tdict_status call_hook(tdict_task *task, PyObject *name)
{
    if (!Py_IsInitialized())
        return tdict_task_fail(task, "the worker's interpreter has ended");
    PyGILState_STATE gil = PyGILState_Ensure();
    py_task *self = task->context;
    self->task = task;
    PyObject *failure =
        PyErr_Occurred() ? NULL : PyObject_CallMethodObjArgs((PyObject *)self, name, NULL);
    self->task = NULL;
    tdict_status status = TDICT_OK;
    if (failure != Py_None) {
        const char *text = failure ? PyUnicode_AsUTF8AndSize(failure, NULL) : NULL;
        /* In a program that serves a pool it stays raised, and ends the next wait. */
        if (!text && !self->serves)
            PyErr_WriteUnraisable((PyObject *)self);
        status = tdict_task_fail(task, "%s", text ? text : "the worker was interrupted");
    }
    Py_XDECREF(failure);
    PyGILState_Release(gil);
    return status;
}

/* A native callback sees a context of its own in place of the Task. */
#define CALL_NATIVE(self, task, call)                                                              \
    do {                                                                                           \
        tdict *const *given_ = (task)->dicts;                                                      \
        if (given_ == (self)->pool_dicts)                                                          \
            (task)->dicts = (self)->native_dicts.dicts;                                            \
        (task)->context = (self)->native_context;                                                  \
        call;                                                                                      \
        (self)->native_context = (task)->context;                                                  \
        (task)->context = (self);                                                                  \
        (task)->dicts = given_;                                                                    \
    } while (0)

tdict_status task_start(tdict_task *task)
{
    py_task *self = task->context;
    tdict_status status = call_hook(task, start_name);
    if (!status && self->native_init)
        CALL_NATIVE(self, task, status = self->native_init(task));
    return status;
}

tdict_status task_run(tdict_task *task)
{
    py_task *self = task->context;
    if (!self->native_run)
        return call_hook(task, run_name);
    tdict_status status;
    CALL_NATIVE(self, task, status = self->native_run(task));
    return status;
}

void task_stop(tdict_task *task)
{
    py_task *self = task->context;
    if (self->native_exit)
        CALL_NATIVE(self, task, self->native_exit(task));
    if (!Py_IsInitialized())
        return;
    PyObject *type, *value, *traceback;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyErr_Fetch(&type, &value, &traceback);
    (void)call_hook(task, stop_name);
    if (type)
        PyErr_Restore(type, value, traceback);
    PyGILState_Release(gil);
}

/* The fork server runs no Python, so each worker finishes the fork as if it came straight from us.
 */
void task_at_fork(tdict_fork_stage stage, void *task)
{
    static THREAD_LOCAL PyGILState_STATE gil;
    if (stage == TDICT_FORK_BEFORE) {
        gil = PyGILState_Ensure();
        PyOS_BeforeFork();
        return;
    }
    if (stage == TDICT_FORK_IN_OWNER) {
        PyOS_AfterFork_Parent();
    } else {
        PyOS_AfterFork_Child();
        Py_XDECREF(PyObject_CallMethod(task, "_enter", NULL));
        if (PyErr_Occurred())
            PyErr_WriteUnraisable(task);
    }
    PyGILState_Release(gil);
}

static tdict_task *current(PyObject *self)
{
    tdict_task *task = ((py_task *)self)->task;
    if (!task)
        PyErr_SetString(PyExc_RuntimeError, "a task is valid only during its callback");
    return task;
}

/* (worker, workers, first_row, rows, seed) */
static PyObject *get_fields(PyObject *self, void *Py_UNUSED(closure))
{
    const tdict_task *task = current(self);
    return task ? Py_BuildValue("iillk", task->worker, task->workers, task->first_row, task->rows,
                                task->seed)
                : NULL;
}

static PyObject *get_command(PyObject *self, void *Py_UNUSED(closure))
{
    const tdict_task *task = current(self);
    return task ? PyLong_FromLongLong(task->command) : NULL;
}

static PyObject *get_cancelled(PyObject *self, void *Py_UNUSED(closure))
{
    tdict_task *task = current(self);
    return task ? PyBool_FromLong(tdict_task_cancelled(task)) : NULL;
}

static PyObject *dicts(PyObject *self, PyObject *Py_UNUSED(args))
{
    const tdict_task *task = current(self);
    OWNED PyObject *list = task ? PyList_New((Py_ssize_t)task->dict_count) : NULL;
    for (size_t i = 0; list && i < task->dict_count; i++)
        put_item(&list, i, wrap_dict(tdict_retain(task->dicts[i])));
    return list ? PyList_AsTuple(list) : NULL;
}

/* _set_native(run, init, exit, context), each an address or 0. */
static PyObject *set_native(PyObject *object, PyObject *args)
{
    py_task *self = (py_task *)object;
    return PyArg_ParseTuple(args, "kkkk", &self->native_run, &self->native_init, &self->native_exit,
                            &self->native_context)
               ? Py_NewRef(Py_None)
               : NULL;
}

/* In a forked worker, once. The caller keeps the dicts alive. */
static PyObject *set_native_dicts(PyObject *object, PyObject *dicts)
{
    py_task *self = (py_task *)object;
    if (!current(object) || !to_dicts(dicts, &self->native_dicts))
        return NULL;
    self->pool_dicts = self->task->dicts;
    Py_RETURN_NONE;
}

/* The pointer in a capsule, or the memory of a contiguous buffer. */
static PyObject *address_in(PyObject *Py_UNUSED(module), PyObject *object)
{
    if (PyCapsule_CheckExact(object))
        return PyLong_FromVoidPtr(PyCapsule_GetPointer(object, PyCapsule_GetName(object)));
    BUFFER_ARGUMENT(buffer);
    return PyObject_GetBuffer(object, &buffer, PyBUF_SIMPLE) ? NULL
                                                             : PyLong_FromVoidPtr(buffer.buf);
}

/* serve(task, name, worker, timeout) */
static PyObject *serve(PyObject *Py_UNUSED(module), PyObject *args)
{
    tdict_serve_opts opts = {sizeof opts, task_run, task_start, task_stop, NULL};
    const char *name;
    int worker;
    double timeout;
    if (!PyArg_ParseTuple(args, "O!siO&", task_type, &opts.context, &name, &worker, to_timeout,
                          &timeout))
        return NULL;
    ((py_task *)opts.context)->serves = true;
    return none_unless(WAIT(NULL, NULL, 0, tdict_pool_serve(name, worker, &opts, timeout)));
}

int add_task(PyObject *module)
{
    static PyGetSetDef properties[] = {{.name = "_fields", .get = get_fields},
                                       {.name = "_command", .get = get_command},
                                       {.name = "_cancelled", .get = get_cancelled},
                                       {0}};
    static PyMethodDef methods[] = {{"_dicts", dicts, METH_NOARGS, NULL},
                                    {"_set_native_dicts", set_native_dicts, METH_O, NULL},
                                    {"_set_native", set_native, METH_VARARGS, NULL},
                                    {0}};
    static PyType_Slot slots[] = {{Py_tp_getset, properties}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {"pytdict._core.Task", sizeof(py_task), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
    static PyMethodDef functions[] = {
        {"serve", serve, METH_VARARGS, NULL}, {"address_in", address_in, METH_O, NULL}, {0}};
    return !(start_name = PyUnicode_InternFromString("_start")) ||
           !(run_name = PyUnicode_InternFromString("_run")) ||
           !(stop_name = PyUnicode_InternFromString("_stop")) ||
           add_type(module, &spec, &task_type) || PyModule_AddFunctions(module, functions);
}
