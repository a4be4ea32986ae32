/* transfer.h. A stream is its address. */
#include "dict/dict.h"

typedef struct py_transfer {
    PyObject_HEAD
    tdict_transfer *transfer;
} py_transfer;

static PyTypeObject *transfer_type;

static tdict_transfer *transfer_of(PyObject *self)
{
    return ((py_transfer *)self)->transfer;
}

static PyObject *wrap_transfer(tdict_transfer *transfer)
{
    py_transfer *self = PyObject_New(py_transfer, transfer_type);
    if (!self)
        return tdict_transfer_release(transfer), NULL;
    self->transfer = transfer;
    return (PyObject *)self;
}

static void dealloc(PyObject *self)
{
    tdict_transfer_release(transfer_of(self));
    free_object(self);
}

static PyObject *wait_for_transfer(PyObject *self, PyObject *seconds)
{
    const tdict_transfer *transfer = transfer_of(self);
    double timeout;
    if (!to_timeout(seconds, &timeout))
        return NULL;
    return none_unless(WAIT(NULL, NULL, 0, tdict_transfer_wait(transfer, timeout)));
}

static PyObject *is_done(PyObject *self, PyObject *Py_UNUSED(args))
{
    tdict_status status = tdict_transfer_wait(transfer_of(self), 0);
    return status && status != TDICT_E_TIMEOUT ? raise_status(status) : PyBool_FromLong(!status);
}

static PyObject *precede(PyObject *self, PyObject *address)
{
    void *stream;
    return to_stream(address, &stream)
               ? none_unless(tdict_transfer_precede(transfer_of(self), stream))
               : NULL;
}

/* copy_async(td, source, stream) */
static PyObject *copy_async(PyObject *Py_UNUSED(module), PyObject *args)
{
    tdict *pair[2];
    void *stream;
    tdict_transfer *transfer = NULL;
    if (!PyArg_ParseTuple(args, "O&O&O&", to_dict, &pair[0], to_dict, &pair[1], to_stream, &stream))
        return NULL;
    tdict_status status =
        WORK(ALWAYS_LARGE, pair, 2, tdict_copy_async_(pair[0], pair[1], stream, &transfer));
    return status ? raise_status(status) : wrap_transfer(transfer);
}

/* clone_async(td, place, stream) gives (dict, transfer). */
static PyObject *clone_async(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *source;
    tdict_place place;
    void *stream;
    tdict_transfer *transfer = NULL;
    if (!PyArg_ParseTuple(args, "O!O&O&", dict_type, &source, to_place, &place, to_stream, &stream))
        return NULL;
    tdict *td = handle_of(source), *out;
    tdict_status status =
        WORK(ALWAYS_LARGE, &td, 1, tdict_clone_async(td, &place, stream, &out, &transfer));
    OWNED PyObject *copy = dict_unless(status, &out);
    if (!copy)
        return tdict_transfer_release(transfer), NULL;
    return Py_BuildValue("ON", copy, wrap_transfer(transfer));
}

static PyObject *new_stream(PyObject *Py_UNUSED(module), PyObject *name)
{
    tdict_device device;
    void *stream = NULL;
    if (!to_device(name, &device))
        return NULL;
    tdict_status status = WITHOUT_GIL(tdict_stream_new(device, &stream));
    return status ? raise_status(status) : PyLong_FromVoidPtr(stream);
}

static PyObject *release_stream(PyObject *Py_UNUSED(module), PyObject *address)
{
    void *stream;
    if (!to_stream(address, &stream))
        return NULL;
    tdict_stream_release(stream);
    Py_RETURN_NONE;
}

int add_transfer(PyObject *module)
{
    static PyMethodDef methods[] = {{"wait", wait_for_transfer, METH_O, NULL},
                                    {"done", is_done, METH_NOARGS, NULL},
                                    {"precede", precede, METH_O, NULL},
                                    {0}};
    static PyType_Slot slots[] = {{Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {"pytdict._core.Transfer", sizeof(py_transfer), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    static PyMethodDef functions[] = {{"copy_async", copy_async, METH_VARARGS, NULL},
                                      {"clone_async", clone_async, METH_VARARGS, NULL},
                                      {"new_stream", new_stream, METH_O, NULL},
                                      {"release_stream", release_stream, METH_O, NULL},
                                      {0}};
    return add_type(module, &spec, &transfer_type) || PyModule_AddFunctions(module, functions);
}
