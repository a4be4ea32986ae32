/* Rows that alias their dict. PyTorch makes each view, so that autograd knows of it. */
#include "arguments.h"
#include "torch.h"

static PyObject *view_leaf(PyObject *leaf, const node *Py_UNUSED(level), void *index)
{
    return PyObject_GetItem(leaf, index);
}

/* The attribute that rows of `td` inherit, `is_memmap` or `is_shared`; None for neither, and NULL
 * on an error. */
static PyObject *flag_of(PyObject *td)
{
    PyObject *const flags[] = {torch.is_memmap, torch.is_shared};
    for (size_t i = 0; i < COUNT(flags); i++)
        if (!is_false(PyObject_GetAttr(td, flags[i])))
            return PyErr_Occurred() ? NULL : flags[i];
    return Py_None;
}

/* Rows of a shared or mapped dict are locked, and make each view when it is first read. Until all
 * are made, the rows have no entries, but a tuple of (the parent's entries, index, layouts).
 * `layouts` maps each key whose view is still to be made to a hash of its leaf's address, shape and
 * strides. */

static PyObject *hash_of(const strided *it)
{
    const uint64_t prime = 0x100000001B3;
    uint64_t hash = (uintptr_t)it->at.data * prime;
    for (int d = 0; d < it->at.rank; d++)
        hash = ((hash ^ (uint64_t)it->at.shape[d]) * prime ^ (uint64_t)it->at.strides[d]) * prime;
    return PyLong_FromLong((long)((hash ^ hash >> 34) & 0x3FFFFFFF));
}

static PyObject *pending_rows(PyObject *td, PyObject *flag, PyObject *index, const rebatch *how,
                              int depth)
{
    NODE(from);
    NODE(made);
    if (!flag || !read_node(td, depth, &from) || !derive_node(&from, how, &made))
        return NULL;
    OWNED PyObject *entries = PyDict_Copy(from.entries);
    OWNED PyObject *layouts = entries ? PyDict_Copy(entries) : NULL;
    PyObject *key, *value;
    for (Py_ssize_t at = 0; layouts && PyDict_Next(entries, &at, &key, &value);) {
        strided it;
        OWNED PyObject *part = NULL;
        if (is_dense(value))
            part = pending_rows(value, flag_of(value), index, how, depth + 1);
        else if (is_plain(value) && describe(value, &it) && !may_have_grad(value, &it))
            part = hash_of(&it);
        if (!part || PyDict_SetItem(is_dense(value) ? entries : layouts, key, part))
            return NULL;
    }
    OWNED PyObject *pending = layouts ? PyTuple_Pack(3, entries, index, layouts) : NULL;
    OWNED PyObject *rows = pending ? new_node(&made) : NULL;
    if (!rows || PyObject_SetAttr(rows, torch.pending_rows, pending) ||
        PyObject_SetAttr(rows, torch.is_locked, Py_True) ||
        (flag != Py_None && PyObject_SetAttr(rows, flag, Py_True)))
        return NULL;
    /* A shared dict never moves again, so its views need no tracking. */
    return flag == torch.is_shared ? Py_NewRef(rows) : as_view_of(td, Py_NewRef(rows));
}

/* Borrowed. */
static PyObject *make_entry(PyObject *pending, PyObject *key)
{
    PyObject *entries = PyTuple_GetItem(pending, 0), *layouts = PyTuple_GetItem(pending, 2);
    PyObject *value = PyDict_GetItem(entries, key);
    OWNED PyObject *layout =
        value && is_plain(value) ? Py_XNewRef(PyDict_GetItem(layouts, key)) : NULL;
    if (!layout)
        return value;
    strided it;
    OWNED PyObject *leaf = Py_NewRef(value);
    OWNED PyObject *now = describe(leaf, &it) ? hash_of(&it) : NULL;
    if (!now || PyObject_RichCompareBool(now, layout, Py_EQ) != 1)
        return PyErr_Format(PyExc_RuntimeError,
                            "the leaf %R of a shared or mapped dict was reshaped or given other "
                            "memory since these rows were taken; take them again",
                            key);
    PyObject *index = PyTuple_GetItem(pending, 1);
    bool is_usual = !is_false(PyObject_CallNoArgs(torch.is_grad_enabled)) && is_untraced();
    OWNED PyObject *made = is_usual
                               ? PyObject_GetItem(leaf, index)
                               : PyObject_CallFunctionObjArgs(torch.plain_view, leaf, index, NULL);
    /* Another thread may have been quicker. */
    if (!made || (PyDict_GetItem(layouts, key) &&
                  (PyDict_SetItem(entries, key, made) || PyDict_DelItem(layouts, key))))
        return NULL;
    return PyDict_GetItem(entries, key);
}

PyObject *pending_entry(PyObject *td, PyObject *key)
{
    OWNED PyObject *pending =
        (PyObject *)Py_TYPE(td) == torch.ours ? PyObject_GetAttr(td, torch.pending_rows) : NULL;
    return pending && pending != Py_None ? Py_XNewRef(make_entry(pending, key)) : NULL;
}

/* torch_make_views(pending): all the entries. */
static FAST_CALL(make_views)
{
    EXPECT_ARGUMENTS(1);
    PyObject *entries = PyTuple_GetItem(args[0], 0), *key;
    for (Py_ssize_t at = 0; entries && PyDict_Next(entries, &at, &key, NULL);)
        if (!make_entry(args[0], key))
            return NULL;
    return Py_XNewRef(entries);
}

static bool has_shared_level(PyObject *td, int depth)
{
    OWNED PyObject *entries = flag_of(td) == Py_None ? entries_of(td, depth) : NULL;
    PyObject *value;
    for (Py_ssize_t at = 0; entries && PyDict_Next(entries, &at, NULL, &value);)
        if (is_dense(value) && has_shared_level(value, depth + 1))
            return true;
    return !entries;
}

static bool is_whole_slice(PyObject *term)
{
    Py_ssize_t start, stop, step;
    return PySlice_Check(term) && !PySlice_Unpack(term, &start, &stop, &step) && !start &&
           stop == PY_SSIZE_T_MAX && step == 1;
}

/* For `td[:]` tensordict gives `td` itself. */
static bool selects_all(PyObject *index)
{
    for (Py_ssize_t i = 0; PyTuple_CheckExact(index); i++)
        if (i == PyTuple_Size(index) || !is_whole_slice(PyTuple_GetItem(index, i)))
            return i == PyTuple_Size(index);
    return is_whole_slice(index);
}

/* Whether a slice starts after 0. tensordict neither locks such rows nor marks them as shared or
 * mapped. */
static bool has_slice_from_within(PyObject *index)
{
    for (Py_ssize_t i = 0; PyTuple_CheckExact(index) && i < PyTuple_Size(index); i++)
        if (has_slice_from_within(PyTuple_GetItem(index, i)))
            return true;
    Py_ssize_t start, stop, step;
    return PySlice_Check(index) && !PySlice_Unpack(index, &start, &stop, &step) && start;
}

PyObject *view_rows(PyObject *td, PyObject *index)
{
    OWNED PyObject *batch_size = is_dense(td) ? PyObject_GetAttr(td, torch.batch_size) : NULL;
    SELECTION(rows);
    if (!batch_size || !PyTuple_Check(batch_size) || !read_selection(index, batch_size, &rows) ||
        rows.has_array || selects_all(index))
        return NULL;
    rebatch how = {rows.consumed, rows.rank, rows.size, .keeps_names = true, .is_view = true};
    for (int d = 0; d < rows.rank; d++)
        how.keeps_names &= rows.axis[d] == rows.consumed - rows.rank + d;
    if (has_slice_from_within(index))
        return rebuild(td, &how, view_leaf, index, 0);
    PyObject *flag = flag_of(td);
    if (flag != Py_None)
        return pending_rows(td, flag, index, &how, 0);
    return has_shared_level(td, 0) ? NULL : rebuild(td, &how, view_leaf, index, 0);
}

static PyObject *unbind(PyObject *td, Py_ssize_t length, int depth)
{
    NODE(from);
    NODE(row);
    const rebatch how = {.dropped = 1, .keeps_names = true};
    if (flag_of(td) != Py_None || !read_node(td, depth, &from) || from.names != Py_None ||
        !derive_node(&from, &how, &row))
        return NULL;
    OWNED PyObject *columns = PyDict_Copy(from.entries);
    PyObject *key, *value;
    for (Py_ssize_t at = 0; columns && PyDict_Next(columns, &at, &key, &value);) {
        OWNED PyObject *column = is_plain(value)
                                     ? PyObject_CallMethodObjArgs(value, tensor_name.unbind, NULL)
                                     : unbind(value, length, depth + 1);
        if (!column || PyTuple_Size(column) != length || PyDict_SetItem(columns, key, column))
            return NULL;
    }
    OWNED PyObject *rows = columns ? PyTuple_New(length) : NULL;
    for (Py_ssize_t i = 0; rows && i < length; i++) {
        OWNED PyObject *entries = PyDict_Copy(columns);
        for (Py_ssize_t at = 0; entries && PyDict_Next(columns, &at, &key, &value);)
            if (PyDict_SetItem(entries, key, PyTuple_GetItem(value, i)))
                return NULL;
        PyObject *made =
            entries ? new_node(&(node){entries, row.batch_size, row.device, Py_None}) : NULL;
        if (!(made = as_view_of(td, made)) || PyTuple_SetItem(rows, i, made))
            return NULL;
    }
    return Py_XNewRef(rows);
}

/* torch_unbind(td, length), along dim 0. */
static FAST_CALL(unbind_rows)
{
    EXPECT_ARGUMENTS(2);
    Py_ssize_t length = PyLong_AsSsize_t(args[1]);
    return or_decline(length >= 0 ? unbind(args[0], length, 0) : NULL);
}

static PyObject *reshape_leaf(PyObject *leaf, const node *Py_UNUSED(level), void *context)
{
    const rebatch *how = context;
    OWNED PyObject *shape = PyObject_GetAttr(leaf, tensor_name.shape);
    OWNED PyObject *rest = shape ? PyTuple_GetSlice(shape, how->dropped, INT_MAX) : NULL;
    OWNED PyObject *start = rest ? tuple_of((tdict_shape){how->rank, how->prefix}) : NULL;
    OWNED PyObject *lengths = start ? PySequence_Concat(start, rest) : NULL;
    OWNED PyObject *reshape = lengths ? PyObject_GetAttr(leaf, tensor_name.reshape) : NULL;
    return reshape ? PyObject_Call(reshape, lengths, NULL) : NULL;
}

/* torch_reshape(td, batch_dims, batch_size), which has a dim or more and no -1. */
static FAST_CALL(reshape)
{
    EXPECT_ARGUMENTS(3);
    shape_argument batch;
    if (!to_shape(args[2], &batch))
        return or_decline(NULL);
    rebatch how = {(int)PyLong_AsLong(args[1]), batch.shape.rank, batch.dims, .is_view = true};
    return or_decline(rebuild(args[0], &how, reshape_leaf, &how, 0));
}

PyMethodDef view_functions[] = {FAST_METHOD("make_views", make_views),
                                FAST_METHOD("unbind", unbind_rows),
                                FAST_METHOD("reshape", reshape),
                                {0}};
