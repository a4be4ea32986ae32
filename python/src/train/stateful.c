/* stateful.h. The GIL serialises calls on a ledger. While a move has released the GIL, `busy_in`
 * does. */
#include "arguments.h"
#include "gil.h"
#include "tensor/tensor.h"

#include <unistd.h>

typedef struct py_ledger {
    PyObject_HEAD
    tdict_ledger *ledger;
    /* A process id, not a flag, so that a forked child does not wait for a thread that it lacks. */
    pid_t busy_in;
} py_ledger;

typedef struct py_stateful {
    PyObject_HEAD
    tdict_stateful *tensor;
    py_ledger *owner;
} py_stateful;

static PyTypeObject *ledger_type, *stateful_type;

static bool is_busy(const py_ledger *self)
{
    return self->busy_in && self->busy_in == getpid();
}

/* These two wait until the ledger is not busy. The result may be used until the GIL is next
 * released. */
static tdict_ledger *ledger_of(void *object)
{
    py_ledger *self = object;
    while (is_busy(self) && Py_IsInitialized())
        yield_gil();
    return self->ledger;
}

static tdict_stateful *stateful_of(PyObject *object)
{
    py_stateful *self = (py_stateful *)object;
    ledger_of(self->owner);
    return self->tensor;
}

/* None unless `call` fails. It moves or copies payloads of `owner`, which is not busy. */
#define MOVING(owner, call)                                                                        \
    __extension__({                                                                                \
        py_ledger *owner_ = owner;                                                                 \
        owner_->busy_in = getpid();                                                                \
        tdict_status moved_ = WITHOUT_GIL(call);                                                   \
        owner_->busy_in = 0;                                                                       \
        none_unless(moved_);                                                                       \
    })

static py_ledger *owner_of(PyObject *self)
{
    return ((py_stateful *)self)->owner;
}

/* Ledger(device, slow_tier) */
static PyObject *new_ledger(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    tdict_device device;
    tdict_ledger_opts opts = {.struct_size = sizeof opts};
    tdict_ledger *ledger = NULL;
    if (!PyArg_ParseTuple(args, "O&i", to_device, &device, &opts.slow_tier))
        return NULL;
    tdict_status status = WITHOUT_GIL(tdict_ledger_new(device, &opts, &ledger));
    if (status)
        return raise_status(status);
    py_ledger *self = (py_ledger *)PyType_GenericAlloc(type, 0);
    if (!self)
        return tdict_ledger_release(ledger), NULL;
    self->ledger = ledger;
    return (PyObject *)self;
}

static void dealloc_ledger(PyObject *self)
{
    tdict_ledger_release(((py_ledger *)self)->ledger);
    free_object(self);
}

static PyObject *ledger_device(PyObject *self, PyObject *Py_UNUSED(args))
{
    return name_of(tdict_ledger_device(ledger_of(self)));
}

static PyObject *count(PyObject *self, PyObject *args)
{
    tdict_state state;
    if (!PyArg_ParseTuple(args, "i", &state))
        return NULL;
    return PyLong_FromLongLong(tdict_ledger_count(ledger_of(self), state));
}

static PyObject *bytes(PyObject *self, PyObject *args)
{
    tdict_device device;
    tdict_state state;
    if (!PyArg_ParseTuple(args, "O&i", to_device, &device, &state))
        return NULL;
    return PyLong_FromLongLong(tdict_ledger_bytes(ledger_of(self), device, state));
}

static PyObject *place(PyObject *self, PyObject *Py_UNUSED(args))
{
    tdict_ledger *ledger = ledger_of(self);
    return MOVING((py_ledger *)self, tdict_ledger_place(ledger));
}

static PyObject *note_other_use(PyObject *self, PyObject *args)
{
    int64_t used;
    if (!PyArg_ParseTuple(args, "l", &used))
        return NULL;
    return none_unless(tdict_ledger_note_other_use(ledger_of(self), used));
}

static PyObject *end_pass(PyObject *self, PyObject *Py_UNUSED(args))
{
    return none_unless(tdict_ledger_end_pass(ledger_of(self)));
}

/* `context` is a dict, which gets the storage if that is another library's writable memory. It is
 * cleared on failure. */
static void add_if_borrowed(const tdict_tensor *payload, void *context)
{
    PyObject **borrowed = context;
    tdict_storage_info storage = tdict_tensor_storage(payload);
    const tdict_array *array = tdict_tensor_array(payload);
    if (!*borrowed || !storage.borrowed || array->flags & TDICT_NO_WRITE ||
        !numel_of(array->rank, array->shape))
        return;
    OWNED PyObject *id = PyLong_FromVoidPtr((void *)storage.id);
    OWNED PyObject *address = id ? PyLong_FromVoidPtr(storage.data) : NULL;
    if (!address || PyDict_SetItem(*borrowed, id, address))
        Py_CLEAR(*borrowed);
}

/* borrowed(incoming): {storage: address}, for all payloads or those that place() would move. */
static PyObject *ledger_borrowed(PyObject *self, PyObject *incoming)
{
    PyObject *borrowed = PyDict_New();
    tdict_ledger_visit(ledger_of(self), incoming != Py_False, add_if_borrowed, &borrowed);
    return borrowed;
}

/* The same, for what a move of this tensor would take along. */
static PyObject *tensor_borrowed(PyObject *self, PyObject *Py_UNUSED(args))
{
    PyObject *borrowed = PyDict_New();
    tdict_stateful_visit_tied(stateful_of(self), add_if_borrowed, &borrowed);
    return borrowed;
}

/* Stateful(ledger[, payload]) */
static PyObject *new_stateful(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *owner;
    const tdict_tensor *payload = NULL;
    tdict_stateful *tensor;
    if (!PyArg_ParseTuple(args, "O!|O&", ledger_type, &owner, to_tensor, &payload))
        return NULL;
    tdict_status status = tdict_stateful_new(ledger_of(owner), payload, &tensor);
    if (status)
        return raise_status(status);
    py_stateful *self = PyObject_New(py_stateful, type);
    if (!self)
        return tdict_stateful_release(tensor), NULL;
    self->tensor = tensor;
    self->owner = (py_ledger *)Py_NewRef(owner);
    return (PyObject *)self;
}

/* At exit, a daemon thread may have the ledger for good. */
static void dealloc_stateful(PyObject *self)
{
    tdict_stateful *tensor = stateful_of(self);
    if (!is_busy(owner_of(self)))
        tdict_stateful_release(tensor);
    Py_DECREF((PyObject *)owner_of(self));
    free_object(self);
}

static PyObject *get_state(PyObject *self, PyObject *Py_UNUSED(args))
{
    return PyLong_FromLong(tdict_stateful_state(stateful_of(self)));
}

static PyObject *set_state(PyObject *self, PyObject *args)
{
    tdict_state state;
    if (!PyArg_ParseTuple(args, "i", &state))
        return NULL;
    return none_unless(tdict_stateful_set_state(stateful_of(self), state));
}

/* A view, since the payload's own handle changes when it moves. */
static PyObject *get_payload(PyObject *self, PyObject *Py_UNUSED(args))
{
    const tdict_tensor *payload = tdict_stateful_payload(stateful_of(self));
    tdict_tensor *view;
    if (!payload)
        Py_RETURN_NONE;
    tdict_status status = tdict_tensor_view(payload, tdict_tensor_array(payload), &view);
    return status ? raise_status(status) : wrap_tensor(view);
}

static PyObject *reset_payload(PyObject *self, PyObject *given)
{
    const tdict_tensor *payload;
    if (!to_tensor(given, &payload))
        return NULL;
    return none_unless(tdict_stateful_reset_payload(stateful_of(self), payload));
}

static PyObject *copy_payload(PyObject *self, PyObject *given)
{
    const tdict_array *values;
    if (!to_array(given, &values))
        return NULL;
    tdict_stateful *tensor = stateful_of(self);
    return MOVING(owner_of(self), tdict_stateful_copy_payload_(tensor, values));
}

static PyObject *relay(PyObject *self, PyObject *args)
{
    PyObject *other;
    if (!PyArg_ParseTuple(args, "O!", stateful_type, &other))
        return NULL;
    tdict_stateful *giver, *taker;
    do {
        giver = stateful_of(self);
        taker = stateful_of(other);
    } while (is_busy(owner_of(self)) && Py_IsInitialized());
    return none_unless(tdict_stateful_relay(giver, taker));
}

static PyObject *move(PyObject *self, PyObject *name)
{
    tdict_device device;
    if (!to_device(name, &device))
        return NULL;
    tdict_stateful *tensor = stateful_of(self);
    return MOVING(owner_of(self), tdict_stateful_move_(tensor, device));
}

static PyObject *move_into(PyObject *self, PyObject *given)
{
    const tdict_tensor *target;
    if (!to_tensor(given, &target))
        return NULL;
    tdict_stateful *tensor = stateful_of(self);
    return MOVING(owner_of(self), tdict_stateful_move_into_(tensor, target));
}

static int add_ledger(PyObject *module)
{
    static PyMethodDef methods[] = {{"device", ledger_device, METH_NOARGS, NULL},
                                    {"count", count, METH_VARARGS, NULL},
                                    {"bytes", bytes, METH_VARARGS, NULL},
                                    {"place", place, METH_NOARGS, NULL},
                                    {"note_other_use", note_other_use, METH_VARARGS, NULL},
                                    {"end_pass", end_pass, METH_NOARGS, NULL},
                                    {"borrowed", ledger_borrowed, METH_O, NULL},
                                    {0}};
    static PyType_Slot slots[] = {
        {Py_tp_new, new_ledger}, {Py_tp_dealloc, dealloc_ledger}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {"pytdict._core.Ledger", sizeof(py_ledger), 0, Py_TPFLAGS_DEFAULT,
                               slots};
    return add_type(module, &spec, &ledger_type);
}

int add_stateful(PyObject *module)
{
    static PyMethodDef methods[] = {{"state", get_state, METH_NOARGS, NULL},
                                    {"set_state", set_state, METH_VARARGS, NULL},
                                    {"payload", get_payload, METH_NOARGS, NULL},
                                    {"reset_payload", reset_payload, METH_O, NULL},
                                    {"copy_payload", copy_payload, METH_O, NULL},
                                    {"relay", relay, METH_VARARGS, NULL},
                                    {"move", move, METH_O, NULL},
                                    {"move_into", move_into, METH_O, NULL},
                                    {"borrowed", tensor_borrowed, METH_NOARGS, NULL},
                                    {0}};
    static PyType_Slot slots[] = {{Py_tp_new, new_stateful},
                                  {Py_tp_dealloc, dealloc_stateful},
                                  {Py_tp_methods, methods},
                                  {0}};
    static PyType_Spec spec = {"pytdict._core.Stateful", sizeof(py_stateful), 0, Py_TPFLAGS_DEFAULT,
                               slots};
    return add_ledger(module) || add_type(module, &spec, &stateful_type);
}
