/* write.h and grow.h */
#include "dict.h"

/* A single number is cast unchecked, as PyTorch does. */
static tdict_status set(tdict *td, tdict_key key, const tdict_array *value, const tdict_idx *index)
{
    uint32_t flags = numel_of(value->rank, value->shape) > 1 ? TDICT_SAFE_CAST : 0;
    return tdict_set_nogil_(td, key, value, index, flags, &the_gil);
}

static PyObject *write_leaf(PyObject *self, PyObject *args)
{
    key_argument at;
    const tdict_array *value;
    if (!PyArg_ParseTuple(args, "O&O&", to_key, &at, to_array, &value))
        return NULL;
    return none_unless(set(handle_of(self), at.key, value, NULL));
}

static PyObject *write_leaf_at(PyObject *self, PyObject *args)
{
    key_argument at;
    const tdict_array *value;
    PyObject *index;
    INDEX_ARGUMENT(rows);
    if (!PyArg_ParseTuple(args, "O&O&O", to_key, &at, to_array, &value, &index) ||
        !read_index(index, package.to_index, &rows))
        return NULL;
    return none_unless(set(handle_of(self), at.key, value, &rows.index));
}

static tdict_status update(tdict *td, tdict *src, const tdict_idx *index, unsigned flags)
{
    return tdict_update_nogil_(td, src, index, flags | TDICT_SAFE_CAST, &the_gil);
}

/* Whether `src` has leaves, and `td` none of them. Only then does tensordict's update_() raise for
 * a missing key. */
static bool has_nothing_for(const tdict *src, const tdict *td)
{
    tdict_key_list *keys;
    if (tdict_keys(src, TDICT_INCLUDE_NESTED | TDICT_LEAVES_ONLY, &keys))
        return true;
    size_t count = tdict_key_list_size(keys), missing = 0;
    while (missing < count && !tdict_contains(td, tdict_key_list_at(keys, missing)))
        missing++;
    tdict_key_list_release(keys);
    return count && missing == count;
}

static PyObject *write_all(PyObject *self, PyObject *source)
{
    tdict *td = handle_of(self), *src;
    if (!to_dict(source, &src))
        return NULL;
    tdict_status status = update(td, src, NULL, 0);
    if (status == TDICT_E_KEY)
        status = update(td, src, NULL, has_nothing_for(src, td) ? 0 : TDICT_SKIP_MISSING);
    return none_unless(status);
}

static PyObject *write_or_bind(PyObject *self, PyObject *source)
{
    tdict *src;
    return to_dict(source, &src)
               ? none_unless(update(handle_of(self), src, NULL, TDICT_BIND_MISSING))
               : NULL;
}

/* _write_all_at(source, index, add_missing) */
static PyObject *write_all_at(PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    tdict *src;
    INDEX_ARGUMENT(rows);
    if (count != 3)
        return PyErr_Format(PyExc_TypeError, "expected 3 arguments");
    if (!read_index(args[1], package.to_index, &rows) || !to_dict(args[0], &src))
        return NULL;
    return none_unless(
        update(handle_of(self), src, &rows.index, args[2] == Py_True ? TDICT_ADD_MISSING : 0));
}

static PyObject *fill(PyObject *self, PyObject *args)
{
    key_argument at;
    tdict_scalar value;
    if (!PyArg_ParseTuple(args, "O&O&", to_key_or_root, &at, to_scalar, &value))
        return NULL;
    tdict *td = handle_of(self);
    return none_unless(WORK_AT(td, at.key, tdict_fill_(td, at.key, value)));
}

static PyObject *zero(PyObject *self, PyObject *Py_UNUSED(args))
{
    tdict *td = handle_of(self);
    return none_unless(WORK_AT(td, TDICT_ROOT, tdict_zero_(td)));
}

static PyObject *masked_fill(PyObject *self, PyObject *args)
{
    const tdict_array *mask;
    tdict_scalar value;
    if (!PyArg_ParseTuple(args, "O&O&", to_array, &mask, to_scalar, &value))
        return NULL;
    tdict *td = handle_of(self);
    return none_unless(WORK(tdict_bytes(td), &td, 1, tdict_masked_fill_(td, mask, value)));
}

/* Growing changes shapes, so it keeps the GIL. */
static PyObject *grow_leaf(PyObject *self, PyObject *args)
{
    key_argument at;
    const tdict_array *rows;
    if (!PyArg_ParseTuple(args, "O&O&", to_key, &at, to_array, &rows))
        return NULL;
    return none_unless(tdict_extend_leaf_(handle_of(self), at.key, rows));
}

static PyObject *grow(PyObject *self, PyObject *source)
{
    tdict *rows;
    return to_dict(source, &rows) ? none_unless(tdict_extend_(handle_of(self), rows)) : NULL;
}

PyMethodDef dict_write_methods[] = {
    {"_write", write_leaf, METH_VARARGS, NULL},
    {"_write_at", write_leaf_at, METH_VARARGS, NULL},
    {"_write_all", write_all, METH_O, NULL},
    {"_write_or_bind", write_or_bind, METH_O, NULL},
    {"_write_all_at", (PyCFunction)(void (*)(void))write_all_at, METH_FASTCALL, NULL},
    {"_fill", fill, METH_VARARGS, NULL},
    {"_zero", zero, METH_NOARGS, NULL},
    {"_masked_fill", masked_fill, METH_VARARGS, NULL},
    {"_grow_leaf", grow_leaf, METH_VARARGS, NULL},
    {"_grow", grow, METH_O, NULL},
    {0}};
