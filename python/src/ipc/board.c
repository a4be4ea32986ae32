/* The binding of tdict/board.h. */
#include "dict/dict.h"
#include "handles.h"

typedef struct py_board {
    PyObject_HEAD
    tdict_board *board;
} py_board;

static PyTypeObject *board_type;

static tdict_board *board_of(PyObject *self)
{
    return ((py_board *)self)->board;
}

int to_board(PyObject *object, tdict_board **out)
{
    if (Py_TYPE(object) != board_type)
        return PyErr_Format(PyExc_TypeError, "expected a board, not %R", Py_TYPE(object)), false;
    *out = board_of(object);
    return true;
}

static PyObject *board_unless(tdict_status status, tdict_board **made)
{
    if (status)
        return raise_status(status);
    py_board *self = PyObject_New(py_board, board_type);
    if (!self)
        return tdict_board_release(*made), NULL;
    self->board = *made;
    return (PyObject *)self;
}

static void dealloc(PyObject *self)
{
    tdict_board_release(board_of(self));
    free_object(self);
}

static PyObject *new_board(PyObject *Py_UNUSED(module), PyObject *args)
{
    tdict *first;
    tdict_place place;
    tdict_board *out = NULL;
    if (!PyArg_ParseTuple(args, "O&O&", to_dict, &first, to_place, &place))
        return NULL;
    return board_unless(WORK(tdict_bytes(first), &first, 1, tdict_board_new(first, &place, &out)),
                        &out);
}

/* attach_board(name or None, fd, access) */
static PyObject *attach_board(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *name;
    int fd;
    tdict_access access;
    tdict_board *out = NULL;
    if (!PyArg_ParseTuple(args, "zii", &name, &fd, &access))
        return NULL;
    return board_unless(name ? tdict_board_attach(name, access, &out)
                             : tdict_board_attach_fd(fd, access, &out),
                        &out);
}

static PyObject *publish(PyObject *self, PyObject *source)
{
    tdict_board *board = board_of(self);
    tdict *td;
    if (!to_dict(source, &td))
        return NULL;
    return none_unless(WORK(tdict_bytes(td), &td, 1, tdict_board_publish(board, td)));
}

static PyObject *version(PyObject *self, PyObject *Py_UNUSED(args))
{
    return PyLong_FromUnsignedLongLong(tdict_board_version(board_of(self)));
}

static PyObject *latest(PyObject *self, PyObject *Py_UNUSED(args))
{
    tdict *out;
    uint64_t number = 0;
    PyObject *td = dict_unless(tdict_board_latest(board_of(self), &out, &number), &out);
    return td ? Py_BuildValue("Nk", td, number) : NULL;
}

static PyObject *wait_for_version(PyObject *self, PyObject *args)
{
    const tdict_board *board = board_of(self);
    int64_t number;
    double timeout;
    if (!PyArg_ParseTuple(args, "lO&", &number, to_timeout, &timeout))
        return NULL;
    return none_unless(
        WAIT(NULL, NULL, 0, tdict_board_wait(board, number < 0 ? 0 : (uint64_t)number, timeout)));
}

static PyObject *descriptor(PyObject *self, PyObject *Py_UNUSED(args))
{
    return PyLong_FromLong(tdict_board_fd(board_of(self)));
}

int add_board(PyObject *module)
{
    static PyMethodDef methods[] = {
        {"publish", publish, METH_O, NULL},        {"version", version, METH_NOARGS, NULL},
        {"latest", latest, METH_NOARGS, NULL},     {"wait", wait_for_version, METH_VARARGS, NULL},
        {"fileno", descriptor, METH_NOARGS, NULL}, {0}};
    static PyType_Slot slots[] = {{Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {"pytdict._core.Board", sizeof(py_board), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    static PyMethodDef functions[] = {{"new_board", new_board, METH_VARARGS, NULL},
                                      {"attach_board", attach_board, METH_VARARGS, NULL},
                                      {0}};
    return add_type(module, &spec, &board_type) || PyModule_AddFunctions(module, functions);
}
