/* A level's entries, with (dtype, shape, bytes) in place of each leaf that nothing else has. */
#include "arguments.h"
#include "torch.h"

static PyObject *pack_leaf(copier *copies, PyObject *tensor)
{
    strided from;
    if (!read_leaf(copies, tensor, &from) || !from.on_host || !is_contiguous(&from))
        return NULL;
    return Py_BuildValue("NNN", dtype_of(tensor),
                         tuple_of((tdict_shape){from.at.rank, from.at.shape}),
                         PyBytes_FromStringAndSize(from.at.data, bytes_in(&from)));
}

static bool has_no_attributes(PyObject *tensor)
{
    OWNED PyObject *attributes = PyObject_GenericGetDict(tensor, NULL);
    return attributes && !PyDict_Size(attributes);
}

/* torch_pack(entries) */
static FAST_CALL(pack)
{
    EXPECT_ARGUMENTS(1);
    COPIER(copies);
    OWNED PyObject *packed = begin_copies(&copies) ? PyDict_New() : NULL;
    PyObject *key, *value;
    copies.records_grad = true;
    for (Py_ssize_t at = 0; packed && PyDict_Next(args[0], &at, &key, &value);) {
        bool is_alone = (PyObject *)Py_TYPE(value) == torch.tensor && Py_REFCNT(value) == 1;
        OWNED PyObject *bytes =
            is_alone && has_no_attributes(value) ? pack_leaf(&copies, value) : NULL;
        if (PyErr_Occurred() || PyDict_SetItem(packed, key, bytes ? bytes : value))
            return NULL;
    }
    return or_decline(Py_XNewRef(packed));
}

static PyObject *unpack_leaf(copier *copies, PyObject *packed)
{
    PyObject *dtype;
    shape_argument lengths;
    const char *bytes;
    Py_ssize_t size;
    strided to;
    if (!PyArg_ParseTuple(packed, "OO&y#", &dtype, to_shape, &lengths, &bytes, &size))
        return NULL;
    OWNED PyObject *made = new_leaf(copies, dtype, lengths.shape.rank, lengths.dims, &to);
    if (!made || bytes_in(&to) != size)
        return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "the pickle is damaged");
    if (size)
        memcpy(to.at.data, bytes, (size_t)size);
    return Py_NewRef(made);
}

/* torch_unpack(packed), in place. */
static FAST_CALL(unpack)
{
    EXPECT_ARGUMENTS(1);
    COPIER(copies);
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(args[0], &at, &key, &value);) {
        OWNED PyObject *entry =
            PyTuple_CheckExact(value) ? unpack_leaf(&copies, value) : Py_NewRef(value);
        if (!entry || PyDict_SetItem(args[0], key, entry))
            return NULL;
    }
    return Py_NewRef(args[0]);
}

PyMethodDef pickle_functions[] = {FAST_METHOD("pack", pack), FAST_METHOD("unpack", unpack), {0}};
