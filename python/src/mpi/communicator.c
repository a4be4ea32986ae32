/* The module, making and closing a communicator, and the calls that block. */
#include "communicator.h"

#include "handles.h"

static void finish_deferred(py_communicator *self)
{
    if (self->guard.holder)
        return;
    for (request_node *first; (first = self->dropped); free(first)) {
        self->dropped = first->next;
        tdict_mpi_request_release(first->request);
    }
    if (self->guard.closing) {
        tdict_mpi_release(self->mpi);
        self->mpi = NULL;
    }
}

bool enter(py_communicator *self)
{
    if (guard_acquire(&self->guard, self->mpi))
        return true;
    self->calls++;
    return false;
}

tdict_status leave(py_communicator *self, tdict_status status)
{
    self->guard.holder = 0;
    finish_deferred(self);
    return status;
}

void drop_request(py_communicator *self, request_node *dropped)
{
    dropped->next = self->dropped;
    self->dropped = dropped;
    finish_deferred(self);
}

/* Communicator(fortran_handle) */
static PyObject *new_communicator(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    int handle;
    if (!PyArg_ParseTuple(args, "i", &handle))
        return NULL;
    OWNED PyObject *object = PyType_GenericAlloc(type, 0);
    py_communicator *self = (py_communicator *)object;
    if (!self)
        return NULL;
    self->guard.noun = "communicator";
    self->guard.spins = true;
    tdict_status status = WITHOUT_GIL(tdict_mpi_new(MPI_Comm_f2c(handle), &self->mpi));
    return status ? raise_status(status) : Py_NewRef(object);
}

/* False if a call is under way, which will finish the closing. */
static PyObject *close_communicator(PyObject *object, PyObject *Py_UNUSED(args))
{
    py_communicator *self = (py_communicator *)object;
    self->guard.closing = true;
    finish_deferred(self);
    return PyBool_FromLong(!self->mpi);
}

static void dealloc(PyObject *object)
{
    Py_DECREF(close_communicator(object, NULL));
    free_object(object);
}

/* (rank, size) */
static PyObject *position(PyObject *object, PyObject *Py_UNUSED(args))
{
    const tdict_mpi *mpi = ((py_communicator *)object)->mpi;
    return Py_BuildValue("ii", tdict_mpi_rank(mpi), tdict_mpi_size(mpi));
}

static PyObject *calls(PyObject *object, PyObject *Py_UNUSED(args))
{
    return PyLong_FromUnsignedLong(((py_communicator *)object)->calls);
}

/* receive(rank, tag, place) gives (dict, rank, tag). */
static PyObject *receive(PyObject *object, PyObject *args)
{
    py_communicator *self = (py_communicator *)object;
    call_dicts none = {0};
    tdict_mpi_envelope from;
    tdict_place place;
    tdict *out = NULL;
    if (!PyArg_ParseTuple(args, "iiO&", &from.rank, &from.tag, to_place, &place))
        return NULL;
    tdict_status status = EXCHANGE(
        self, none, tdict_mpi_receive(self->mpi, from.rank, from.tag, &place, &out, &from));
    PyObject *td = dict_unless(status, &out);
    return td ? Py_BuildValue("Nii", td, from.rank, from.tag) : NULL;
}

typedef tdict_status maker_fn(tdict_mpi *mpi, const tdict *td, int root, const tdict_place *place,
                              tdict **out);

/* (td or None, root, place) */
static PyObject *make_from_root(PyObject *object, PyObject *args, maker_fn *make)
{
    py_communicator *self = (py_communicator *)object;
    call_dicts dicts = {0};
    int root;
    tdict_place place;
    tdict *out = NULL;
    if (!PyArg_ParseTuple(args, "O&iO&", to_dict_or_null, &dicts[0], &root, to_place, &place))
        return NULL;
    return dict_unless(EXCHANGE(self, dicts, make(self->mpi, dicts[0], root, &place, &out)), &out);
}

static PyObject *broadcast(PyObject *object, PyObject *args)
{
    return make_from_root(object, args, tdict_mpi_broadcast);
}

static PyObject *scatter(PyObject *object, PyObject *args)
{
    return make_from_root(object, args, tdict_mpi_scatter);
}

static PyObject *broadcast_(PyObject *object, PyObject *args)
{
    py_communicator *self = (py_communicator *)object;
    call_dicts dicts = {0};
    int root;
    if (!PyArg_ParseTuple(args, "O&i", to_dict, &dicts[0], &root))
        return NULL;
    return none_unless(EXCHANGE(self, dicts, tdict_mpi_broadcast_(self->mpi, dicts[0], root)));
}

/* scatter_(part, whole or None, root) */
static PyObject *scatter_(PyObject *object, PyObject *args)
{
    py_communicator *self = (py_communicator *)object;
    call_dicts dicts = {0};
    int root;
    if (!PyArg_ParseTuple(args, "O&O&i", to_dict, &dicts[0], to_dict_or_null, &dicts[1], &root))
        return NULL;
    return none_unless(
        EXCHANGE(self, dicts, tdict_mpi_scatter_(self->mpi, dicts[0], dicts[1], root)));
}

/* gather_(whole or None, part, root) */
static PyObject *gather_(PyObject *object, PyObject *args)
{
    py_communicator *self = (py_communicator *)object;
    call_dicts dicts = {0};
    int root;
    if (!PyArg_ParseTuple(args, "O&O&i", to_dict_or_null, &dicts[0], to_dict, &dicts[1], &root))
        return NULL;
    return none_unless(
        EXCHANGE(self, dicts, tdict_mpi_gather_(self->mpi, dicts[0], dicts[1], root)));
}

/* all_gather_(whole, part) */
static PyObject *all_gather_(PyObject *object, PyObject *args)
{
    py_communicator *self = (py_communicator *)object;
    call_dicts dicts = {0};
    if (!PyArg_ParseTuple(args, "O&O&", to_dict, &dicts[0], to_dict, &dicts[1]))
        return NULL;
    return none_unless(EXCHANGE(self, dicts, tdict_mpi_all_gather_(self->mpi, dicts[0], dicts[1])));
}

/* all_reduce_(td or None, reduction) */
static PyObject *all_reduce_(PyObject *object, PyObject *args)
{
    py_communicator *self = (py_communicator *)object;
    call_dicts dicts = {0};
    tdict_reduction reduction;
    if (!PyArg_ParseTuple(args, "O&i", to_dict_or_null, &dicts[0], &reduction))
        return NULL;
    return none_unless(
        EXCHANGE(self, dicts, tdict_mpi_all_reduce_(self->mpi, dicts[0], reduction)));
}

/* publish(board, td or None, root) */
static PyObject *publish(PyObject *object, PyObject *args)
{
    py_communicator *self = (py_communicator *)object;
    call_dicts dicts = {0};
    tdict_board *board;
    int root;
    if (!PyArg_ParseTuple(args, "O&O&i", to_board, &board, to_dict_or_null, &dicts[0], &root))
        return NULL;
    return none_unless(EXCHANGE(self, dicts, tdict_mpi_publish(self->mpi, board, dicts[0], root)));
}

/* extend(replay or None, rows or None, root, timeout) */
static PyObject *extend(PyObject *object, PyObject *args)
{
    py_communicator *self = (py_communicator *)object;
    call_dicts dicts = {0};
    PyObject *buffer;
    tdict_replay *replay = NULL;
    int root;
    double timeout;
    if (!PyArg_ParseTuple(args, "OO&iO&", &buffer, to_dict_or_null, &dicts[0], &root, to_timeout,
                          &timeout) ||
        (buffer != Py_None && !to_replay(buffer, &replay)))
        return NULL;
    return none_unless(
        EXCHANGE(self, dicts, tdict_mpi_extend(self->mpi, replay, dicts[0], root, timeout)));
}

/* step(optimizer, gradients) */
static PyObject *step(PyObject *object, PyObject *args)
{
    py_communicator *self = (py_communicator *)object;
    call_dicts dicts = {0};
    PyObject *owner;
    tdict_optimizer *optimizer;
    tdict_step_info info = {.struct_size = sizeof info};
    if (!PyArg_ParseTuple(args, "OO&", &owner, to_dict, &dicts[0]) ||
        !(optimizer = begin_step(owner)))
        return NULL;
    return end_step(
        owner,
        EXCHANGE(self, dicts, tdict_mpi_optimizer_step(self->mpi, optimizer, dicts[0], &info)),
        &info);
}

/* Our MPI's (MPI_COMM_WORLD, whether it has started, description). These calls take no handles, so
 * they are safe even if another MPI's functions have been bound in its place. */
static PyObject *library(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    static char description[1 << 15];
    int started, length;
    MPI_Initialized(&started);
    MPI_Get_library_version(description, &length);
    return Py_BuildValue("kNN", (unsigned long)MPI_COMM_WORLD, PyBool_FromLong(started),
                         text_or_none(description));
}

PyMODINIT_FUNC PyInit__mpi(void);

PyMODINIT_FUNC PyInit__mpi(void)
{
    static PyMethodDef methods[] = {{"close", close_communicator, METH_NOARGS, NULL},
                                    {"position", position, METH_NOARGS, NULL},
                                    {"calls", calls, METH_NOARGS, NULL},
                                    {"start_send", start_send, METH_VARARGS, NULL},
                                    {"start_receive", start_receive, METH_VARARGS, NULL},
                                    {"receive", receive, METH_VARARGS, NULL},
                                    {"broadcast", broadcast, METH_VARARGS, NULL},
                                    {"broadcast_", broadcast_, METH_VARARGS, NULL},
                                    {"scatter", scatter, METH_VARARGS, NULL},
                                    {"scatter_", scatter_, METH_VARARGS, NULL},
                                    {"gather_", gather_, METH_VARARGS, NULL},
                                    {"all_gather_", all_gather_, METH_VARARGS, NULL},
                                    {"all_reduce_", all_reduce_, METH_VARARGS, NULL},
                                    {"publish", publish, METH_VARARGS, NULL},
                                    {"extend", extend, METH_VARARGS, NULL},
                                    {"step", step, METH_VARARGS, NULL},
                                    {0}};
    static PyType_Slot slots[] = {
        {Py_tp_new, new_communicator}, {Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {"pytdict._mpi.Communicator", sizeof(py_communicator), 0,
                               Py_TPFLAGS_DEFAULT, slots};
    static PyMethodDef functions[] = {{"library", library, METH_NOARGS, NULL}, {0}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "pytdict._mpi", .m_size = -1,
                                     .m_methods = functions};
    static PyTypeObject *type;
    PyObject *module = PyModule_Create(&definition);
    if (module && (add_type(module, &spec, &type) || add_request(module) ||
                   PyModule_AddIntConstant(module, "ANY_SOURCE", MPI_ANY_SOURCE) ||
                   PyModule_AddIntConstant(module, "ANY_TAG", MPI_ANY_TAG)))
        Py_CLEAR(module);
    return module;
}
