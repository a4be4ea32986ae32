/* A quick way from a plain Python dict to the library's, for adding rows and putting items. It
 * declines whatever it is not sure of, and the general way in Python then converts that or says
 * what is wrong. */
#include "dict.h"

typedef union number {
    bool truth;
    long long integer;
    double real;
} number;

static tdict_dtype read_number(PyObject *value, number *out)
{
    if (PyBool_Check(value))
        return out->truth = value == Py_True, TDICT_BOOL;
    if (PyLong_CheckExact(value))
        return out->integer = PyLong_AsLongLong(value), TDICT_INT64;
    return out->real = PyFloat_AsDouble(value), TDICT_FLOAT64;
}

static bool bind_number(tdict *td, tdict_key key, PyObject *value)
{
    number *data = malloc(sizeof *data);
    if (!data)
        return false;
    tdict_array array = tdict_array_of(data, read_number(value, data), TDICT_NO_DIMS);
    tdict_tensor *tensor;
    if (PyErr_Occurred() || tdict_tensor_wrap(&array, free, data, &tensor))
        return free(data), false;
    tdict_status status = tdict_set(td, key, tensor);
    tdict_tensor_release(tensor);
    return !status;
}

static bool bind_array(tdict *td, tdict_key key, PyObject *value)
{
    tdict_tensor *tensor = tensor_over_buffer(value, NULL);
    bool bound = tensor && !tdict_set(td, key, tensor);
    tdict_tensor_release(tensor);
    return bound;
}

static bool bind_string(tdict *td, tdict_key key, PyObject *value)
{
    Py_ssize_t length;
    const char *text = PyUnicode_AsUTF8AndSize(value, &length);
    return text && strlen(text) == (size_t)length && !tdict_set_string(td, key, text);
}

static tdict *convert(PyObject *source, tdict_shape batch, PyObject *array_types, int depth);

static bool bind(tdict *td, tdict_key key, PyObject *value, PyObject *array_types, int depth)
{
    if (PyBool_Check(value) || PyLong_CheckExact(value) || PyFloat_CheckExact(value))
        return bind_number(td, key, value);
    if (PyUnicode_CheckExact(value))
        return bind_string(td, key, value);
    if (!PyDict_CheckExact(value))
        return PySet_Contains(array_types, (PyObject *)Py_TYPE(value)) == 1 &&
               bind_array(td, key, value);
    OWNED_DICT tdict *nested = convert(value, tdict_batch_size(td), array_types, depth + 1);
    return nested && !tdict_set_dict(td, key, nested);
}

static tdict *convert(PyObject *source, tdict_shape batch, PyObject *array_types, int depth)
{
    OWNED_DICT tdict *td = NULL;
    if (depth == TDICT_MAX_DEPTH || tdict_new(batch, &td))
        return NULL;
    PyObject *name, *value;
    for (Py_ssize_t at = 0; PyDict_Next(source, &at, &name, &value);) {
        key_argument key;
        if (!PyUnicode_CheckExact(name) || !to_key(name, &key) ||
            !bind(td, key.key, value, array_types, depth))
            return NULL;
    }
    return tdict_retain(td);
}

/* from_plain(source, batch_size, array_types) gives a dict that is only to be read, or None. The
 * types, a set, are those whose buffers can be taken as they are. */
static PyObject *from_plain(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *source, *array_types;
    shape_argument batch;
    if (!PyArg_ParseTuple(args, "O!O&O", &PyDict_Type, &source, to_shape, &batch, &array_types))
        return NULL;
    tdict *td = convert(source, batch.shape, array_types, 0);
    if (td)
        return wrap_dict(td);
    PyErr_Clear();
    return none_unless(TDICT_OK);
}

int add_plain(PyObject *module)
{
    static PyMethodDef functions[] = {{"from_plain", from_plain, METH_VARARGS, NULL}, {0}};
    return PyModule_AddFunctions(module, functions);
}
