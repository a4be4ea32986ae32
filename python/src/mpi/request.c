/* Transfers that go on between calls. The library keeps the shallow copy that it is started on. */
#include "communicator.h"

typedef struct py_request {
    PyObject_HEAD
    py_communicator *owner;
    request_node *node;
} py_request;

static PyTypeObject *request_type;

static void dealloc(PyObject *object)
{
    py_request *self = (py_request *)object;
    if (self->node)
        drop_request(self->owner, self->node);
    Py_DECREF((PyObject *)self->owner);
    free_object(object);
}

/* (td or None, rank, tag) */
static PyObject *start(PyObject *communicator, PyObject *args, bool sends)
{
    py_communicator *owner = (py_communicator *)communicator;
    tdict *td;
    int rank, tag;
    if (!PyArg_ParseTuple(args, "O&ii", to_dict_or_null, &td, &rank, &tag))
        return NULL;
    OWNED PyObject *object = PyType_GenericAlloc(request_type, 0);
    py_request *self = (py_request *)object;
    if (!self)
        return NULL;
    self->owner = (py_communicator *)Py_NewRef(communicator);
    if (!(self->node = calloc(1, sizeof *self->node)))
        return PyErr_NoMemory();
    call_dicts dicts = {td};
    tdict_mpi_request **out = &self->node->request;
    tdict_status status =
        EXCHANGE(owner, dicts,
                 sends ? tdict_mpi_send_async(owner->mpi, dicts[0], rank, tag, out)
                       : tdict_mpi_receive_async_(owner->mpi, dicts[0], rank, tag, out));
    return status ? raise_status(status) : Py_NewRef(object);
}

PyObject *start_send(PyObject *self, PyObject *args)
{
    return start(self, args, true);
}

PyObject *start_receive(PyObject *self, PyObject *args)
{
    return start(self, args, false);
}

/* (rank, tag) */
static PyObject *wait_for_request(PyObject *object, PyObject *seconds)
{
    py_request *self = (py_request *)object;
    call_dicts none = {0};
    tdict_mpi_envelope other = {0};
    double timeout;
    if (!to_timeout(seconds, &timeout))
        return NULL;
    tdict_status status =
        EXCHANGE(self->owner, none, tdict_mpi_wait(self->node->request, timeout, &other));
    OWNED PyObject *done = none_unless(status);
    return done ? Py_BuildValue("ii", other.rank, other.tag) : NULL;
}

int add_request(PyObject *module)
{
    static PyMethodDef methods[] = {{"wait", wait_for_request, METH_O, NULL}, {0}};
    static PyType_Slot slots[] = {{Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {"pytdict._mpi.Request", sizeof(py_request), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    return add_type(module, &spec, &request_type);
}
