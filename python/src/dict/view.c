/* view.h, and indexing. */
#include "dict.h"

static bool is_ellipsis_or_colon(PyObject *term)
{
    static PyObject *colon;
    if (term == Py_Ellipsis)
        return true;
    if (!colon)
        colon = PySlice_New(NULL, NULL, NULL);
    bool same = colon && PyObject_RichCompareBool(term, colon, Py_EQ) > 0;
    PyErr_Clear();
    return same;
}

/* As in tensordict, `td[:]` is the dict itself, while `td[0:]` is a view like `td[1:]`. */
static bool means_self(PyObject *given, tdict_idx index)
{
    for (size_t i = 0; i < index.count; i++) {
        const tdict_term *term = &index.terms[i];
        bool takes_all =
            term->kind == TDICT_TERM_ELLIPSIS ||
            (term->kind == TDICT_TERM_SLICE && !term->start && term->stop == TDICT_END);
        if (!takes_all || !is_ellipsis_or_colon(
                              PyTuple_Check(given) ? PyTuple_GetItem(given, (Py_ssize_t)i) : given))
            return false;
    }
    return true;
}

/* Raise the type of exception that tensordict raises for the same mistake. */
static PyObject *raise_index_error(tdict_idx index, tdict_status status)
{
    int ellipses = 0;
    for (size_t i = 0; i < index.count; i++)
        ellipses += index.terms[i].kind == TDICT_TERM_ELLIPSIS;
    if (ellipses > 1)
        return PyErr_Format(PyExc_RuntimeError, "an index may have only one ellipsis");
    return raise_status(status == TDICT_E_SHAPE || status == TDICT_E_DTYPE ? TDICT_E_INDEX
                                                                           : status);
}

/* As in tensordict, arrays give a copy, except that those on a stack dim pick members. */
PyObject *get_rows(PyObject *self, PyObject *index)
{
    INDEX_ARGUMENT(at);
    if (!read_index(index, package.to_index, &at))
        return NULL;
    tdict *td = handle_of(self), *rows;
    tdict_kind kind = tdict_kind_of(td);
    bool copies = kind == TDICT_DENSE ? at.has_arrays : kind == TDICT_LAZY_STACK && at.has_masks;
    tdict_status status = copies ? TDICT_E_NO_VIEW : tdict_index(td, at.index, &rows);
    if (!status && means_self(index, at.index))
        return tdict_release(rows), Py_NewRef(self);
    if (status == TDICT_E_NO_VIEW)
        status = WORK(indexed_bytes(td, tdict_bytes(td), at.index), &td, 1,
                      tdict_index_copy(td, at.index, NULL, &rows));
    if (status == TDICT_E_INDEX && !tdict_batch_size(handle_of(self)).rank)
        return PyErr_Format(PyExc_RuntimeError, "a tensordict with no batch dims has no rows");
    return status ? raise_index_error(at.index, status) : view_unless(status, self, &rows);
}

static PyObject *sub(PyObject *self, PyObject *index)
{
    INDEX_ARGUMENT(at);
    tdict *out;
    if (!read_index(index, package.to_index, &at))
        return NULL;
    tdict_status status = tdict_sub(handle_of(self), at.index, &out);
    return status ? raise_index_error(at.index, status) : view_unless(status, self, &out);
}

static PyObject *member(PyObject *self, PyObject *args)
{
    int64_t position;
    tdict *out;
    if (!PyArg_ParseTuple(args, "l", &position))
        return NULL;
    return view_unless(tdict_member(handle_of(self), position, &out), self, &out);
}

/* Of a sub-dict; otherwise None. */
static PyObject *parent(PyObject *self, PyObject *Py_UNUSED(args))
{
    tdict *out = tdict_retain(tdict_parent(handle_of(self)));
    return out ? wrap_known_dict(out) : Py_NewRef(Py_None);
}

static PyObject *append(PyObject *self, PyObject *added)
{
    tdict *td;
    return to_dict(added, &td) && make_known(added)
               ? none_unless(tdict_append_member(handle_of(self), td))
               : NULL;
}

static PyObject *by_shape(tdict_status (*call)(const tdict *, tdict_shape, tdict **),
                          PyObject *self, PyObject *lengths)
{
    shape_argument given;
    tdict *out;
    if (!to_shape(lengths, &given))
        return NULL;
    return view_unless(call(handle_of(self), given.shape, &out), self, &out);
}

static PyObject *view(PyObject *self, PyObject *batch_size)
{
    return by_shape(tdict_view, self, batch_size);
}

/* _as_flattened(steps, first) */
static PyObject *as_flattened(PyObject *self, PyObject *args)
{
    long long steps, first;
    if (!PyArg_ParseTuple(args, "LL", &steps, &first))
        return NULL;
    tdict *out;
    return view_unless(tdict_as_flattened(handle_of(self), steps, first, &out), self, &out);
}

static PyObject *permute(PyObject *self, PyObject *dims)
{
    return by_shape(tdict_permute, self, dims);
}

static PyObject *expand(PyObject *self, PyObject *batch_size)
{
    return by_shape(tdict_expand, self, batch_size);
}

static PyObject *by_dim(tdict_status (*call)(const tdict *, int, tdict **), PyObject *self,
                        PyObject *args)
{
    int dim;
    tdict *out;
    if (!PyArg_ParseTuple(args, "i", &dim))
        return NULL;
    return view_unless(call(handle_of(self), dim, &out), self, &out);
}

static PyObject *squeeze(PyObject *self, PyObject *args)
{
    return by_dim(tdict_squeeze, self, args);
}

static PyObject *unsqueeze(PyObject *self, PyObject *args)
{
    return by_dim(tdict_unsqueeze, self, args);
}

static PyObject *transpose(PyObject *self, PyObject *args)
{
    int dim0, dim1;
    tdict *out;
    if (!PyArg_ParseTuple(args, "ii", &dim0, &dim1))
        return NULL;
    return view_unless(tdict_transpose(handle_of(self), dim0, dim1, &out), self, &out);
}

static PyObject *pieces_unless(tdict_status status, PyObject *self, tdict_list **made)
{
    if (status)
        return raise_status(status);
    OWNED PyObject *pieces = PyList_New((Py_ssize_t)tdict_list_size(*made));
    for (size_t i = 0; pieces && i < tdict_list_size(*made); i++) {
        tdict *piece = tdict_retain(tdict_list_items(*made)[i]);
        put_item(&pieces, i, view_unless(TDICT_OK, self, &piece));
    }
    tdict_list_release(*made);
    return pieces ? PyList_AsTuple(pieces) : NULL;
}

static PyObject *split_by(tdict_status (*call)(const tdict *, int64_t, int, tdict_list **),
                          PyObject *self, PyObject *args)
{
    int64_t number;
    int dim;
    tdict_list *out;
    if (!PyArg_ParseTuple(args, "li", &number, &dim))
        return NULL;
    return pieces_unless(call(handle_of(self), number, dim, &out), self, &out);
}

static PyObject *split(PyObject *self, PyObject *args)
{
    return split_by(tdict_split, self, args);
}

static PyObject *chunk(PyObject *self, PyObject *args)
{
    return split_by(tdict_chunk, self, args);
}

/* The lengths are a buffer of int64. */
static PyObject *split_sizes(PyObject *self, PyObject *args)
{
    BUFFER_ARGUMENT(lengths);
    int dim;
    tdict_list *out;
    if (!PyArg_ParseTuple(args, "y*i", &lengths, &dim))
        return NULL;
    size_t count = (size_t)lengths.len / sizeof(int64_t);
    return pieces_unless(tdict_split_sizes(handle_of(self), lengths.buf, count, dim, &out), self,
                         &out);
}

static PyObject *unbind(PyObject *self, PyObject *args)
{
    int dim;
    tdict_list *out;
    if (!PyArg_ParseTuple(args, "i", &dim))
        return NULL;
    return pieces_unless(tdict_unbind(handle_of(self), dim, &out), self, &out);
}

static PyObject *shallow_copy(PyObject *self, PyObject *Py_UNUSED(args))
{
    tdict *out;
    return dict_unless(tdict_shallow_copy(handle_of(self), &out), &out);
}

static PyObject *select_keys(PyObject *self, PyObject *args)
{
    KEYS_ARGUMENT(kept);
    unsigned flags;
    tdict *out;
    if (!PyArg_ParseTuple(args, "O&I", to_keys, &kept, &flags))
        return NULL;
    return dict_unless(tdict_select(handle_of(self), kept.keys, kept.count, flags, &out), &out);
}

static PyObject *exclude_keys(PyObject *self, PyObject *keys)
{
    KEYS_ARGUMENT(dropped);
    tdict *out;
    if (!to_keys(keys, &dropped))
        return NULL;
    return dict_unless(tdict_exclude(handle_of(self), dropped.keys, dropped.count, &out), &out);
}

static PyObject *by_separator(tdict_status (*call)(const tdict *, const char *, tdict **),
                              PyObject *self, PyObject *args)
{
    const char *separator;
    tdict *out;
    if (!PyArg_ParseTuple(args, "s", &separator))
        return NULL;
    return dict_unless(call(handle_of(self), separator, &out), &out);
}

static PyObject *flatten_keys(PyObject *self, PyObject *args)
{
    return by_separator(tdict_flatten_keys, self, args);
}

static PyObject *unflatten_keys(PyObject *self, PyObject *args)
{
    return by_separator(tdict_unflatten_keys, self, args);
}

PyMethodDef dict_view_methods[] = {{"_sub", sub, METH_O, NULL},
                                   {"_member", member, METH_VARARGS, NULL},
                                   {"_parent", parent, METH_NOARGS, NULL},
                                   {"_append", append, METH_O, NULL},
                                   {"_view", view, METH_O, NULL},
                                   {"_as_flattened", as_flattened, METH_VARARGS, NULL},
                                   {"_permute", permute, METH_O, NULL},
                                   {"_expand", expand, METH_O, NULL},
                                   {"_squeeze", squeeze, METH_VARARGS, NULL},
                                   {"_unsqueeze", unsqueeze, METH_VARARGS, NULL},
                                   {"_transpose", transpose, METH_VARARGS, NULL},
                                   {"_split", split, METH_VARARGS, NULL},
                                   {"_chunk", chunk, METH_VARARGS, NULL},
                                   {"_split_sizes", split_sizes, METH_VARARGS, NULL},
                                   {"_unbind", unbind, METH_VARARGS, NULL},
                                   {"_shallow_copy", shallow_copy, METH_NOARGS, NULL},
                                   {"_select", select_keys, METH_VARARGS, NULL},
                                   {"_exclude", exclude_keys, METH_O, NULL},
                                   {"_flatten_keys", flatten_keys, METH_VARARGS, NULL},
                                   {"_unflatten_keys", unflatten_keys, METH_VARARGS, NULL},
                                   {0}};
