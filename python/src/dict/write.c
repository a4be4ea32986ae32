/* write.h and grow.h */
#include "cost.h"
#include "dict.h"

#include "dict/core/handle.h"
#include "dict/write/write.h"

/* PyTorch does cast a single number. */
static tdict_status set(tdict *td, tdict_key key, const tdict_array *value, const tdict_idx *index)
{
    uint32_t flags = tdi_numel(tdi_array_shape(value)) > 1 ? TDI_KEEP_PICKED_VALUES : 0;
    return WORK_AT(cost_from(value, entry_cost(td, key, index)), &td, 1,
                   tdi_write_array(td, key, value, index, flags));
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
    tdict *pair[] = {td, src};
    return WORK_AT(update_cost(td, src, index), pair, 2,
                   tdi_write_entries(pair[0], pair[1], index, flags | TDI_KEEP_PICKED_VALUES));
}

/* Whether `src` has leaves, and `td` none of them. Only then does tensordict's update_() mind. */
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

static PyObject *write_known(PyObject *self, PyObject *source)
{
    tdict *src;
    return to_dict(source, &src)
               ? none_unless(update(handle_of(self), src, NULL, TDICT_SKIP_MISSING))
               : NULL;
}

/* Write none of the rows of `src`, which checks all that writing them would, and adds its keys. */
static tdict_status add_keys(tdict *td, const tdict *src, tdict_idx index)
{
    const tdict_term no_rows = tdict_term_slice(0, 0, 1);
    tdict *rows = NULL, *none_of_src = NULL;
    tdict_status status = tdict_sub(td, index, &rows);
    tdict_shape to = tdict_batch_size(rows), from = tdict_batch_size(src);
    bool alike = !status && to.rank && to.rank == from.rank && to.dims[0] == from.dims[0];
    status = alike ? tdict_index(src, TDICT_INDEX(no_rows), &none_of_src) : TDICT_E_SHAPE;
    if (!status)
        status = tdict_update_at_(rows, none_of_src, TDICT_INDEX(no_rows), TDICT_ADD_MISSING);
    tdict_release(none_of_src);
    tdict_release(rows);
    return status;
}

/* Keys cannot change without the GIL, so a large write has them added first, unless its values may
 * yet be refused. */
static tdict_status add_and_update(tdict *td, tdict *src, tdict_idx index, bool may_refuse_casts)
{
    if (!may_refuse_casts && is_large(tdict_bytes(src)) && tdict_kind_of(td) == TDICT_DENSE &&
        tdict_kind_of(src) == TDICT_DENSE && !tdi_has_kind(td, TDICT_LAZY_STACK) &&
        !tdict_has_non_tensors(src) && !add_keys(td, src, index))
        return update(td, src, &index, 0);
    return tdi_write_entries(td, src, &index, TDICT_ADD_MISSING | TDI_KEEP_PICKED_VALUES);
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
    tdict_status status = update(handle_of(self), src, &rows.index, 0);
    if (status == TDICT_E_KEY && args[2] == Py_True)
        status = add_and_update(handle_of(self), src, rows.index, rows.has_arrays);
    return none_unless(status);
}

static PyObject *fill(PyObject *self, PyObject *args)
{
    key_argument at;
    tdict_scalar value;
    if (!PyArg_ParseTuple(args, "O&O&", to_key_or_root, &at, to_scalar, &value))
        return NULL;
    tdict *td = handle_of(self);
    return none_unless(
        WORK_AT(entry_cost(td, at.key, NULL), &td, 1, tdict_fill_(td, at.key, value)));
}

static PyObject *zero(PyObject *self, PyObject *Py_UNUSED(args))
{
    tdict *td = handle_of(self);
    return none_unless(WORK_AT(entry_cost(td, TDICT_ROOT, NULL), &td, 1, tdict_zero_(td)));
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
    {"_write_known", write_known, METH_O, NULL},
    {"_write_all_at", (PyCFunction)(void (*)(void))write_all_at, METH_FASTCALL, NULL},
    {"_fill", fill, METH_VARARGS, NULL},
    {"_zero", zero, METH_NOARGS, NULL},
    {"_masked_fill", masked_fill, METH_VARARGS, NULL},
    {"_grow_leaf", grow_leaf, METH_VARARGS, NULL},
    {"_grow", grow, METH_O, NULL},
    {0}};
