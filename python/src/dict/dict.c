/* The Dict type: making one, mapping handles back to their objects, and its properties. */
#include "dict.h"

PyTypeObject *dict_type;
py_package package;

/* Maps the address of a handle to the address of its object, without keeping the object alive. */
static PyObject *known;

static PyObject *set_package(PyObject *Py_UNUSED(module), PyObject *args)
{
    if (!PyArg_ParseTuple(args, "O!O!O!OOO", &PyType_Type, &package.classes[TDICT_DENSE],
                          &PyType_Type, &package.classes[TDICT_SUB_DICT], &PyType_Type,
                          &package.classes[TDICT_LAZY_STACK], &package.to_leaf, &package.to_index,
                          &package.from_json))
        return NULL;
    Py_INCREF(args);
    Py_RETURN_NONE;
}

PyObject *wrap_dict(tdict *td)
{
    py_dict *self = (py_dict *)PyType_GenericAlloc(package.classes[tdict_kind_of(td)], 0);
    if (!self)
        return tdict_release(td), NULL;
    self->td = td;
    return (PyObject *)self;
}

/* Borrowed. An object that is being destroyed may still be in `known`. */
static PyObject *known_object(PyObject *key)
{
    PyObject *address = PyDict_GetItem(known, key);
    PyObject *object = address ? PyLong_AsVoidPtr(address) : NULL;
    return object && Py_REFCNT(object) ? object : NULL;
}

bool make_known(PyObject *self)
{
    py_dict *dict = (py_dict *)self;
    if (dict->known_as)
        return true;
    OWNED PyObject *key = PyLong_FromVoidPtr(dict->td);
    OWNED PyObject *address = key ? PyLong_FromVoidPtr(self) : NULL;
    if (!address || PyDict_SetItem(known, key, address))
        return false;
    dict->known_as = Py_NewRef(key);
    return true;
}

PyObject *wrap_known_dict(tdict *td)
{
    OWNED PyObject *key = PyLong_FromVoidPtr(td);
    PyObject *self = key ? known_object(key) : NULL;
    if (self || !key)
        return tdict_release(td), Py_XNewRef(self);
    self = wrap_dict(td);
    if (self && !make_known(self))
        Py_CLEAR(self);
    return self;
}

PyObject *dict_unless(tdict_status status, tdict **made)
{
    if (!status && PyErr_Occurred())
        return tdict_release(*made), NULL;
    return status ? raise_status(status) : wrap_dict(*made);
}

PyObject *view_unless(tdict_status status, PyObject *source, tdict **made)
{
    if (status)
        return raise_status(status);
    bool may_be_member = tdict_kind_of(((py_dict *)source)->td) == TDICT_LAZY_STACK;
    return (may_be_member ? wrap_known_dict : wrap_dict)(*made);
}

int to_dict(PyObject *object, tdict **out)
{
    if (!PyObject_TypeCheck(object, dict_type))
        return PyErr_Format(PyExc_TypeError, "expected a tensordict, not %R", Py_TYPE(object)) !=
               NULL;
    *out = handle_of(object);
    return true;
}

int to_dict_or_null(PyObject *object, tdict **out)
{
    *out = NULL;
    return object == Py_None || to_dict(object, out);
}

int to_dicts(PyObject *object, dicts_argument *out)
{
    Py_ssize_t count = PyTuple_Size(object);
    if (count <= 0)
        return !count;
    if (!(out->dicts = calloc((size_t)count, sizeof(tdict *))))
        return PyErr_NoMemory(), false;
    for (; out->count < (size_t)count; out->count++)
        if (!to_dict(PyTuple_GetItem(object, (Py_ssize_t)out->count), &out->dicts[out->count]))
            return false;
    return true;
}

static void dealloc(PyObject *object)
{
    py_dict *self = (py_dict *)object;
    if (self->known_as) {
        PyObject *address = PyDict_GetItem(known, self->known_as);
        if (address && PyLong_AsVoidPtr(address) == object)
            PyDict_DelItem(known, self->known_as);
        Py_DECREF(self->known_as);
    }
    Py_XDECREF(self->lists);
    tdict_release(self->td);
    free_object(object);
}

/* Like a dict, a tensordict is empty until __init__, which a subclass may never call. */
static PyObject *new_dict(PyTypeObject *type, PyObject *Py_UNUSED(args),
                          PyObject *Py_UNUSED(keywords))
{
    OWNED PyObject *object = PyType_GenericAlloc(type, 0);
    py_dict *self = (py_dict *)object;
    if (!self)
        return NULL;
    self->is_blank = true;
    tdict_status status = tdict_new(TDICT_NO_DIMS, &self->td);
    return status ? raise_status(status) : Py_NewRef(object);
}

/* A handle that is in use is never replaced, since calls that have released the GIL rely on it. */
static PyObject *begin_with(PyObject *object, tdict_status status, tdict **made)
{
    py_dict *self = (py_dict *)object;
    if (status)
        return raise_status(status);
    bool may_begin = self->is_blank && !self->known_as && !tdict_key_count(self->td);
    tdict *unused = may_begin ? self->td : *made;
    if (may_begin)
        self->td = *made;
    self->is_blank = false;
    tdict_release(unused);
    return may_begin
               ? Py_NewRef(Py_None)
               : PyErr_Format(PyExc_RuntimeError,
                              "a tensordict cannot be initialised twice, or once it is in use");
}

static PyObject *begin_dense(PyObject *self, PyObject *batch_size)
{
    shape_argument batch;
    tdict *td;
    return to_shape(batch_size, &batch) ? begin_with(self, tdict_new(batch.shape, &td), &td) : NULL;
}

static PyObject *begin_stack(PyObject *self, PyObject *args)
{
    DICTS_ARGUMENT(members);
    int dim;
    if (!PyArg_ParseTuple(args, "O&i", to_dicts, &members, &dim))
        return NULL;
    for (size_t i = 0; i < members.count; i++)
        if (!make_known(PyTuple_GetItem(PyTuple_GetItem(args, 0), (Py_ssize_t)i)))
            return NULL;
    tdict *td;
    return begin_with(self, tdict_lazy_stack(members.dicts, members.count, dim, &td), &td);
}

static PyObject *get_item(PyObject *self, PyObject *item)
{
    bool is_key = !PyLong_CheckExact(item) && looks_like_key(item);
    return is_key ? get_entry(self, item, NULL) : get_rows(self, item);
}

static Py_ssize_t length(PyObject *self)
{
    tdict_shape batch = tdict_batch_size(((py_dict *)self)->td);
    if (batch.rank && batch.dims[0] < 0)
        return PyErr_SetString(PyExc_RuntimeError, "the members differ in length"), -1;
    return batch.rank ? batch.dims[0] : 0;
}

static PyObject *get_shape(PyObject *self, void *Py_UNUSED(closure))
{
    return tuple_of(tdict_batch_size(((py_dict *)self)->td));
}

static PyObject *get_kind(PyObject *self, void *Py_UNUSED(closure))
{
    return PyLong_FromLong(tdict_kind_of(((py_dict *)self)->td));
}

static PyObject *get_stack_dim(PyObject *self, void *Py_UNUSED(closure))
{
    return PyLong_FromLong(tdict_stack_dim(((py_dict *)self)->td));
}

static PyObject *get_backing(PyObject *self, void *Py_UNUSED(closure))
{
    return PyLong_FromLong(tdict_backing_of(((py_dict *)self)->td));
}

/* None if the leaves differ. */
static PyObject *get_device(PyObject *self, void *Py_UNUSED(closure))
{
    tdict_device device;
    return tdict_device_of(((py_dict *)self)->td, &device) ? Py_NewRef(Py_None) : name_of(device);
}

static PyObject *get_pinned(PyObject *self, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(tdict_is_pinned(((py_dict *)self)->td));
}

static PyObject *get_bytes(PyObject *self, void *Py_UNUSED(closure))
{
    return PyLong_FromLongLong(tdict_bytes(((py_dict *)self)->td));
}

static PyObject *get_locked(PyObject *self, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(tdict_is_locked(((py_dict *)self)->td));
}

static PyObject *is_key(PyObject *Py_UNUSED(module), PyObject *object)
{
    return PyBool_FromLong(looks_like_key(object));
}

static int add_methods(PyMethodDef *methods)
{
    for (; methods->ml_name; methods++) {
        OWNED PyObject *method = PyDescr_NewMethod(dict_type, methods);
        if (!method || PyObject_SetAttrString((PyObject *)dict_type, methods->ml_name, method))
            return -1;
    }
    return 0;
}

int add_dict(PyObject *module)
{
    static PyGetSetDef properties[] = {{.name = "_shape", .get = get_shape},
                                       {.name = "_kind", .get = get_kind},
                                       {.name = "_stack_dim", .get = get_stack_dim},
                                       {.name = "_backing", .get = get_backing},
                                       {.name = "_device", .get = get_device},
                                       {.name = "_pinned", .get = get_pinned},
                                       {.name = "_bytes", .get = get_bytes},
                                       {.name = "_locked", .get = get_locked},
                                       {0}};
    static PyMethodDef methods[] = {{"_begin_dense", begin_dense, METH_O, NULL},
                                    {"_begin_stack", begin_stack, METH_VARARGS, NULL},
                                    {0}};
    static PyType_Slot slots[] = {{Py_tp_new, new_dict},
                                  {Py_tp_dealloc, dealloc},
                                  {Py_tp_getset, properties},
                                  {Py_tp_methods, methods},
                                  {Py_mp_subscript, get_item},
                                  {Py_mp_length, length},
                                  {0}};
    static PyType_Spec spec = {"pytdict._core.Dict", sizeof(py_dict), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
    static PyMethodDef functions[] = {
        {"is_key", is_key, METH_O, NULL}, {"set_package", set_package, METH_VARARGS, NULL}, {0}};
    return !(known = PyDict_New()) || add_type(module, &spec, &dict_type) ||
           add_methods(dict_entry_methods) || add_methods(dict_view_methods) ||
           add_methods(dict_write_methods) || add_methods(dict_copy_methods) ||
           add_methods(dict_file_methods) || add_methods(dict_attribute_methods) ||
           PyModule_AddFunctions(module, functions);
}
