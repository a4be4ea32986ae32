#include "workers.h"

#include <unistd.h>

py_crew *crew_new(PyTypeObject *type, const char *noun, PyObject *task,
                  void (*release)(void *handle))
{
    py_crew *self = (py_crew *)PyType_GenericAlloc(type, 0);
    if (self) {
        self->task = Py_NewRef(task);
        self->release = release;
        self->owner = getpid();
        self->turn.noun = noun;
        self->turn.holder = PyThread_get_thread_ident();
    }
    return self;
}

static void end_workers(py_crew *self)
{
    void *handle = self->handle;
    self->handle = NULL;
    if (!handle)
        return;
    PyThreadState *released = PyEval_SaveThread();
    self->release(handle);
    PyEval_RestoreThread(released);
}

bool crew_end_turn(py_crew *self, tdict_status status)
{
    bool failed = status || PyErr_Occurred();
    if (failed)
        raise_status(status);
    if (self->turn.closing)
        end_workers(self);
    self->turn.holder = 0;
    return !failed;
}

PyObject *crew_close(PyObject *self, PyObject *Py_UNUSED(args))
{
    py_crew *crew = (py_crew *)self;
    crew->turn.closing = true;
    unsigned long self_thread = PyThread_get_thread_ident();
    if (!crew->turn.holder) {
        crew->turn.holder = self_thread;
        crew_end_turn(crew, TDICT_OK);
    }
    /* Whoever has the turn closes. A signal handler cannot wait for that, nor a forked child,
     * and a daemon thread does not get to it once the interpreter is ending. */
    while (crew->turn.holder && crew->turn.holder != self_thread && crew->owner == getpid() &&
           Py_IsInitialized() && !PyErr_CheckSignals())
        nap();
    return none_unless(TDICT_OK);
}

/* A callback is often a method of the object that owns the pool. That one breaks the cycle. */
static int traverse_crew(PyObject *self, visitproc visit, void *arg)
{
    Py_VISIT(((py_crew *)self)->task);
    Py_VISIT(Py_TYPE(self));
    return 0;
}

static void dealloc_crew(PyObject *self)
{
    PyObject_GC_UnTrack(self);
    end_workers((py_crew *)self);
    Py_XDECREF(((py_crew *)self)->task);
    free_object(self);
}

int crew_add_type(PyObject *module, const char *name, newfunc create, PyMethodDef *methods)
{
    PyType_Slot slots[] = {{Py_tp_new, create},
                           {Py_tp_dealloc, dealloc_crew},
                           {Py_tp_traverse, traverse_crew},
                           {Py_tp_methods, methods},
                           {0}};
    PyType_Spec spec = {name, sizeof(py_crew), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, slots};
    return add_type(module, &spec, &(PyTypeObject *){NULL});
}
