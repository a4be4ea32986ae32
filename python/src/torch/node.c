/* Reading and making the levels of a dense dict. */
#include "torch.h"

bool is_plain(PyObject *object)
{
    PyObject *type = (PyObject *)Py_TYPE(object);
    if (type == torch.tensor)
        return true;
    for (Py_ssize_t i = PyTuple_Size(torch.plain_types); i--;)
        if (type == PyTuple_GetItem(torch.plain_types, i))
            return true;
    return false;
}

PyObject *entries_of(PyObject *td, int depth)
{
    PyObject *entries =
        is_dense(td) && depth < TDICT_MAX_DEPTH ? PyObject_GetAttr(td, torch.entries) : NULL;
    if (entries && !PyDict_CheckExact(entries))
        Py_CLEAR(entries);
    return entries;
}

bool read_node(PyObject *td, int depth, node *out)
{
    return (out->entries = entries_of(td, depth)) &&
           (out->batch_size = PyObject_GetAttr(td, torch.batch_size)) &&
           PyTuple_Check(out->batch_size) && (out->device = PyObject_GetAttr(td, torch.device)) &&
           (out->names = PyObject_GetAttr(td, torch.names));
}

/* Rows that are yet to be made have no entries. */
bool fill_node(PyObject *td, const node *parts)
{
    return !(parts->entries && PyObject_SetAttr(td, torch.entries, parts->entries)) &&
           !PyObject_SetAttr(td, torch.device, parts->device) &&
           !PyObject_SetAttr(td, torch.batch_size, parts->batch_size) &&
           (parts->names == Py_None || !PyObject_SetAttr(td, torch.names, parts->names));
}

PyObject *new_node(const node *parts)
{
    static PyObject *no_arguments;
    if (!no_arguments && !(no_arguments = PyTuple_New(0)))
        return NULL;
    /* Unlike a bare allocation, object.__new__() keeps the attributes inside the object. */
    newfunc object_new = (newfunc)PyType_GetSlot(&PyBaseObject_Type, Py_tp_new);
    PyObject *td = object_new((PyTypeObject *)torch.ours, no_arguments, NULL);
    if (td && !fill_node(td, parts))
        Py_CLEAR(td);
    return td;
}

bool fits(PyObject *leaf, PyObject *batch_size, PyObject *device)
{
    if (!is_plain(leaf))
        return false;
    if (device != Py_None) {
        OWNED PyObject *its = PyObject_GetAttr(leaf, tensor_name.device);
        if (!its || PyObject_RichCompareBool(its, device, Py_EQ) != 1)
            return false;
    }
    Py_ssize_t rank = PyTuple_Size(batch_size);
    if (!rank)
        return true;
    OWNED PyObject *shape = PyObject_GetAttr(leaf, tensor_name.shape);
    if (!shape || PyTuple_Size(shape) < rank)
        return false;
    while (rank--)
        if (PyObject_RichCompareBool(PyTuple_GetItem(shape, rank),
                                     PyTuple_GetItem(batch_size, rank), Py_EQ) != 1)
            return false;
    return true;
}

static bool is_child_for(PyObject *value, const node *parent, int depth)
{
    NODE(child);
    if (!read_node(value, depth, &child) || child.names != Py_None || parent->names != Py_None)
        return false;
    OWNED PyObject *start = PyTuple_GetSlice(child.batch_size, 0, PyTuple_Size(parent->batch_size));
    return start && PyObject_RichCompareBool(start, parent->batch_size, Py_EQ) == 1 &&
           (parent->device == Py_None ||
            PyObject_RichCompareBool(child.device, parent->device, Py_EQ) == 1);
}

bool is_entry_for(PyObject *value, const node *level, int depth)
{
    return is_dense(value) ? is_child_for(value, level, depth + 1)
                           : fits(value, level->batch_size, level->device);
}

/* A torch.Size takes as long to make as a level does, and loops ask for the same one. */
static PyObject *size_of(PyObject *lengths)
{
    static PyObject *last;
    if (!last || PyObject_RichCompareBool(last, lengths, Py_EQ) != 1) {
        PyObject *made = PyObject_CallFunctionObjArgs(torch.size, lengths, NULL);
        if (!made)
            return NULL;
        Py_XDECREF(last);
        last = made;
    }
    return Py_NewRef(last);
}

static PyObject *derive_batch_size(PyObject *old, const rebatch *how)
{
    Py_ssize_t rest = PyTuple_Size(old) - how->dropped;
    OWNED PyObject *lengths = rest >= 0 ? PyTuple_New(how->rank + rest) : NULL;
    for (Py_ssize_t d = 0; lengths && d < how->rank + rest; d++) {
        PyObject *length = d < how->rank
                               ? PyLong_FromLongLong(how->prefix[d])
                               : Py_NewRef(PyTuple_GetItem(old, d - how->rank + how->dropped));
        if (!length || !PyLong_CheckExact(length))
            return Py_XDECREF(length), NULL;
        PyTuple_SetItem(lengths, d, length);
    }
    return lengths ? size_of(lengths) : NULL;
}

static PyObject *derive_names(PyObject *old, const rebatch *how)
{
    if (old == Py_None)
        return Py_NewRef(old);
    if (!PyList_CheckExact(old) || (how && !how->keeps_names))
        return NULL;
    OWNED PyObject *names = PyList_GetSlice(old, how ? how->dropped - how->rank : 0, INT_MAX);
    for (Py_ssize_t d = 0; names && d < PyList_Size(names); d++)
        if (PyList_GetItem(names, d) != Py_None)
            return Py_NewRef(names);
    return names ? Py_NewRef(Py_None) : NULL;
}

bool derive_node(const node *from, const rebatch *how, node *out)
{
    out->device = Py_NewRef(from->device);
    out->batch_size = how ? derive_batch_size(from->batch_size, how) : Py_NewRef(from->batch_size);
    return out->batch_size && (out->names = derive_names(from->names, how));
}

PyObject *rebuild(PyObject *td, const rebatch *how, leaf_fn *each, void *context, int depth)
{
    NODE(from);
    NODE(made);
    if (!read_node(td, depth, &from) || !derive_node(&from, how, &made) ||
        !(made.entries = PyDict_Copy(from.entries)))
        return NULL;
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(made.entries, &at, &key, &value);) {
        OWNED PyObject *result = is_plain(value) ? each(value, &made, context)
                                                 : rebuild(value, how, each, context, depth + 1);
        if (!result || (result != value && PyDict_SetItem(made.entries, key, result)))
            return NULL;
    }
    return how && how->is_view ? as_view_of(td, new_node(&made)) : new_node(&made);
}
