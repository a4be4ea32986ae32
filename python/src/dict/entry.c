/* Reading entries and changing structure: dict.h, inspect.h and non_tensor.h. */
#include "dict.h"
#include "tensor/watch.h"

/* As in tensordict, a leaf that has no single address is given as a copy. */
static PyObject *tensor_at(tdict *td, tdict_key key)
{
    tdict_tensor *tensor;
    tdict_status status = tdict_get(td, key, &tensor);
    if (status == TDICT_E_NO_VIEW)
        status = WORK_AT(td, key, tdict_get_copy(td, key, &tensor));
    return status ? raise_status(status) : wrap_tensor(tensor);
}

static bool passes_through_leaf(const tdict *td, tdict_key key)
{
    for (tdict_entry_info info; --key.count;)
        if (!tdict_describe(td, key, &info))
            return info.kind != TDICT_NESTED;
    return false;
}

static PyObject *get_missing(const tdict *td, tdict_key key, PyObject *fallback)
{
    OWNED PyObject *message = text_or_none(tdict_last_error());
    bool through_leaf = passes_through_leaf(td, key);
    if (message && fallback && !through_leaf)
        return Py_NewRef(fallback);
    if (message)
        PyErr_SetObject(through_leaf ? PyExc_ValueError : PyExc_KeyError, message);
    return NULL;
}

PyObject *get_entry(PyObject *self, PyObject *key, PyObject *fallback)
{
    key_argument at;
    if (!to_key(key, &at))
        return NULL;
    tdict *td = handle_of(self), *nested;
    tdict_entry_info info;
    tdict_status status = tdict_describe(td, at.key, &info);
    if (status)
        return status == TDICT_E_KEY ? get_missing(td, at.key, fallback) : raise_status(status);
    if (info.kind == TDICT_NESTED) {
        status = tdict_get_dict(td, at.key, &nested);
        return status ? raise_status(status) : wrap_known_dict(nested);
    }
    if (info.kind == TDICT_NON_TENSOR)
        return get_non_tensor(self, key, at.key, &info);
    OWNED PyObject *tensor = tensor_at(td, at.key);
    return tensor
               ? watched(PyObject_CallFunctionObjArgs(package.to_leaf, tensor, NULL), tensor, true)
               : NULL;
}

static PyObject *get(PyObject *self, PyObject *args)
{
    PyObject *key, *fallback = NULL;
    return PyArg_UnpackTuple(args, "get", 1, 2, &key, &fallback) ? get_entry(self, key, fallback)
                                                                 : NULL;
}

static PyObject *get_tensor(PyObject *self, PyObject *key)
{
    key_argument at;
    return to_key(key, &at) ? tensor_at(handle_of(self), at.key) : NULL;
}

/* (kind, dtype or None, shape, per_element) */
static PyObject *describe(PyObject *self, PyObject *key)
{
    key_argument at;
    tdict_entry_info info;
    if (!to_key(key, &at))
        return NULL;
    tdict_status status = tdict_describe(handle_of(self), at.key, &info);
    if (status)
        return raise_status(status);
    return Py_BuildValue("izNN", info.kind, info.dtype ? tdict_dtype_name(info.dtype) : NULL,
                         tuple_of((tdict_shape){info.rank, info.shape}),
                         PyBool_FromLong(info.per_element));
}

/* 0 if there is no such entry. */
static PyObject *kind_at(PyObject *self, PyObject *key)
{
    key_argument at;
    tdict_entry_info info;
    if (!to_key(key, &at))
        return NULL;
    if (!tdict_contains(handle_of(self), at.key))
        return PyLong_FromLong(0);
    /* Only leaves can differ so much between members that they cannot be described. */
    return PyLong_FromLong(tdict_describe(handle_of(self), at.key, &info) ? TDICT_LEAF : info.kind);
}

static PyObject *has_stack(PyObject *self, PyObject *Py_UNUSED(args))
{
    return PyBool_FromLong(tdict_has(handle_of(self), TDICT_HAS_LAZY_STACK));
}

static PyObject *has_unplaced_dict(PyObject *self, PyObject *Py_UNUSED(args))
{
    return PyBool_FromLong(tdict_has(handle_of(self), TDICT_HAS_UNPLACED_DICT));
}

static PyObject *key_object(tdict_key key)
{
    if (key.count == 1)
        return PyUnicode_FromStringAndSize(key.parts[0], (Py_ssize_t)key.lengths[0]);
    OWNED PyObject *parts = PyList_New((Py_ssize_t)key.count);
    for (size_t i = 0; parts && i < key.count; i++)
        put_item(&parts, i, key_object((tdict_key){1, key.parts + i, key.lengths + i}));
    return parts ? PyList_AsTuple(parts) : NULL;
}

static PyObject *keys(PyObject *self, PyObject *args)
{
    unsigned flags = 0;
    tdict_key_list *found;
    if (!PyArg_ParseTuple(args, "|I", &flags))
        return NULL;
    tdict_status status = tdict_keys(handle_of(self), flags, &found);
    if (status)
        return raise_status(status);
    PyObject *list = PyList_New((Py_ssize_t)tdict_key_list_size(found));
    for (size_t i = 0; list && i < tdict_key_list_size(found); i++)
        put_item(&list, i, key_object(tdict_key_list_at(found, i)));
    tdict_key_list_release(found);
    return list;
}

/* These two give None for a lazy stack or its sub-dict, where the caller needs _keys(). */
static PyObject *key_count(PyObject *self, PyObject *Py_UNUSED(args))
{
    int64_t count = tdict_key_count(handle_of(self));
    return count < 0 ? Py_NewRef(Py_None) : PyLong_FromLongLong(count);
}

static PyObject *last_key(PyObject *self, PyObject *Py_UNUSED(args))
{
    size_t length;
    const char *key = tdict_last_key(handle_of(self), &length);
    return key ? PyUnicode_FromStringAndSize(key, (Py_ssize_t)length) : Py_NewRef(Py_None);
}

static PyObject *has_dense_value(PyObject *self, PyObject *Py_UNUSED(args))
{
    return PyBool_FromLong(tdict_has(handle_of(self), TDICT_HAS_DENSE_VALUE));
}

static PyObject *is_on_device(PyObject *self, PyObject *Py_UNUSED(args))
{
    return PyBool_FromLong(tdict_has(handle_of(self), TDICT_HAS_DEVICE));
}

static PyObject *replace_member(PyObject *self, PyObject *args)
{
    Py_ssize_t position;
    PyObject *given;
    tdict *member;
    if (!PyArg_ParseTuple(args, "nO", &position, &given) || !to_dict(given, &member) ||
        !make_known(given))
        return NULL;
    return none_unless(tdict_replace_member(handle_of(self), (size_t)position, member));
}

static bool is_bound_to(const tdict *td, tdict_key key, const tdict_array *value)
{
    tdict_array bound;
    if (tdict_peek(td, key, &bound) || bound.data != value->data || bound.dtype != value->dtype ||
        bound.rank != value->rank)
        return false;
    for (int d = 0; d < bound.rank; d++)
        if (bound.shape[d] != value->shape[d] ||
            (bound.shape[d] > 1 && bound.strides[d] != value->strides[d]))
            return false;
    return true;
}

static bool holds(const tdict *td, tdict_key key, const tdict *value)
{
    tdict *nested;
    bool same = !tdict_get_dict(td, key, &nested) && nested == value;
    tdict_release(nested);
    return same;
}

/* `td[key] += 1` ends by binding what is there already, so that is allowed on a locked dict. */
static PyObject *bind_entry(PyObject *self, PyObject *args)
{
    key_argument at;
    PyObject *value;
    tdict *nested = NULL;
    if (!PyArg_ParseTuple(args, "O&O", to_key, &at, &value))
        return NULL;
    const tdict_tensor *leaf = Py_TYPE(value) == tensor_type ? ((py_tensor *)value)->tensor : NULL;
    if (!leaf && (!to_dict(value, &nested) || !make_known(value)))
        return NULL;
    tdict *td = handle_of(self);
    tdict_status status = leaf ? tdict_set(td, at.key, leaf) : tdict_set_dict(td, at.key, nested);
    if (status != TDICT_E_LOCKED)
        return none_unless(status);
    if (leaf ? is_bound_to(td, at.key, tdict_tensor_array(leaf)) : holds(td, at.key, nested))
        Py_RETURN_NONE;
    return none_unless(leaf ? tdict_set(td, at.key, leaf) : tdict_set_dict(td, at.key, nested));
}

static PyObject *bind_json(PyObject *self, PyObject *args)
{
    key_argument at;
    const char *json;
    int per_element;
    shape_argument own = {0};
    if (!PyArg_ParseTuple(args, "O&sp|O&", to_key, &at, &json, &per_element, to_shape, &own))
        return NULL;
    if (per_element && own.shape.rank)
        return none_unless(tdict_set_json_in_shape(handle_of(self), at.key, json, own.shape));
    return none_unless(
        (per_element ? tdict_set_json_per_element : tdict_set_json)(handle_of(self), at.key, json));
}

static PyObject *bind_all(PyObject *self, PyObject *source)
{
    tdict *src;
    return to_dict(source, &src) ? none_unless(tdict_update(handle_of(self), src)) : NULL;
}

static PyObject *delete_entry(PyObject *self, PyObject *key)
{
    key_argument at;
    Py_CLEAR(((py_dict *)self)->lists);
    return to_key(key, &at) ? none_unless(tdict_delete(handle_of(self), at.key)) : NULL;
}

static PyObject *rename_key(PyObject *self, PyObject *args)
{
    key_argument from, to;
    unsigned flags;
    if (!PyArg_ParseTuple(args, "O&O&I", to_key, &from, to_key, &to, &flags))
        return NULL;
    return none_unless(tdict_rename_key(handle_of(self), from.key, to.key, flags));
}

static PyObject *set_shape(PyObject *self, PyObject *batch_size)
{
    shape_argument batch;
    return to_shape(batch_size, &batch)
               ? none_unless(tdict_set_batch_size(handle_of(self), batch.shape))
               : NULL;
}

static PyObject *get_names(PyObject *self, PyObject *Py_UNUSED(args))
{
    PyObject *names = PyList_New(tdict_batch_size(handle_of(self)).rank);
    for (int d = 0; names && d < PyList_Size(names); d++)
        put_item(&names, (size_t)d, text_or_none(tdict_dim_name(handle_of(self), d)));
    return names;
}

static PyObject *set_names(PyObject *self, PyObject *args)
{
    const char *names[TDICT_MAX_RANK];
    tdict *td = handle_of(self);
    int rank = tdict_batch_size(td).rank;
    if (PyTuple_Size(args) != rank)
        return PyErr_Format(PyExc_ValueError, "%zd names for %d batch dims", PyTuple_Size(args),
                            rank);
    for (int d = 0; d < rank; d++)
        if (!PyArg_Parse(PyTuple_GetItem(args, d), "z", &names[d]))
            return NULL;
    return none_unless(tdict_set_dim_names(td, names));
}

static PyObject *set_locked(PyObject *self, PyObject *locked)
{
    return none_unless((locked == Py_True ? tdict_lock : tdict_unlock)(handle_of(self)));
}

/* With no tolerances it asks for equality. */
static PyObject *compare(PyObject *self, PyObject *args)
{
    tdict *pair[] = {handle_of(self), NULL};
    tdict_tolerance within = {0};
    int equal_nan = 0;
    bool close = false, exactly = PyTuple_Size(args) == 1;
    if (!PyArg_ParseTuple(args, "O&|ddp", to_dict, &pair[1], &within.rtol, &within.atol,
                          &equal_nan))
        return NULL;
    within.equal_nan = equal_nan;
    tdict_status status = WORK(tdict_bytes(pair[0]), pair, 2,
                               exactly ? tdict_equal(pair[0], pair[1], &close)
                                       : tdict_allclose(pair[0], pair[1], &within, &close));
    return status ? raise_status(status) : PyBool_FromLong(close);
}

PyMethodDef dict_entry_methods[] = {{"_get", get, METH_VARARGS, NULL},
                                    {"_get_tensor", get_tensor, METH_O, NULL},
                                    {"_describe", describe, METH_O, NULL},
                                    {"_kind_at", kind_at, METH_O, NULL},
                                    {"_has_stack", has_stack, METH_NOARGS, NULL},
                                    {"_has_unplaced_dict", has_unplaced_dict, METH_NOARGS, NULL},
                                    {"_keys", keys, METH_VARARGS, NULL},
                                    {"_key_count", key_count, METH_NOARGS, NULL},
                                    {"_last_key", last_key, METH_NOARGS, NULL},
                                    {"_has_dense_value", has_dense_value, METH_NOARGS, NULL},
                                    {"_is_on_device", is_on_device, METH_NOARGS, NULL},
                                    {"_replace_member", replace_member, METH_VARARGS, NULL},
                                    {"_bind", bind_entry, METH_VARARGS, NULL},
                                    {"_bind_json", bind_json, METH_VARARGS, NULL},
                                    {"_bind_all", bind_all, METH_O, NULL},
                                    {"_delete", delete_entry, METH_O, NULL},
                                    {"_rename_key", rename_key, METH_VARARGS, NULL},
                                    {"_set_shape", set_shape, METH_O, NULL},
                                    {"_get_names", get_names, METH_NOARGS, NULL},
                                    {"_set_names", set_names, METH_VARARGS, NULL},
                                    {"_set_locked", set_locked, METH_O, NULL},
                                    {"_compare", compare, METH_VARARGS, NULL},
                                    {0}};
