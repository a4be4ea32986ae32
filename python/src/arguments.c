#include "arguments.h"

#include "tensor/tensor.h"

bool looks_like_key(PyObject *object)
{
    while (!PyUnicode_Check(object) && PyTuple_Check(object) && PyTuple_Size(object))
        object = PyTuple_GetItem(object, 0);
    return PyUnicode_Check(object);
}

static bool add_parts(PyObject *object, int depth, key_argument *out)
{
    if (out->key.count == TDICT_MAX_DEPTH || depth > TDICT_MAX_DEPTH)
        return PyErr_Format(PyExc_KeyError, "a key is over the limit of %d parts", TDICT_MAX_DEPTH);
    if (PyUnicode_Check(object)) {
        Py_ssize_t length = 0;
        out->parts[out->key.count] = PyUnicode_AsUTF8AndSize(object, &length);
        out->lengths[out->key.count] = (size_t)length;
        return out->parts[out->key.count++];
    }
    Py_ssize_t count = PyTuple_Check(object) ? PyTuple_Size(object) : 0;
    if (!count)
        return PyErr_Format(PyExc_KeyError, "a key is a string or a tuple of strings, not %R",
                            object);
    for (Py_ssize_t i = 0; i < count; i++)
        if (!add_parts(PyTuple_GetItem(object, i), depth + 1, out))
            return false;
    return true;
}

int to_key(PyObject *object, key_argument *out)
{
    out->key = (tdict_key){0, out->parts, out->lengths};
    return add_parts(object, 0, out);
}

int to_key_or_root(PyObject *object, key_argument *out)
{
    out->key = TDICT_ROOT;
    return object == Py_None || to_key(object, out);
}

int to_keys(PyObject *object, keys_argument *out)
{
    Py_ssize_t count = PyTuple_Size(object);
    if (count <= 0)
        return !count;
    out->keys = calloc((size_t)count, sizeof *out->keys);
    out->each = calloc((size_t)count, sizeof *out->each);
    if (!out->keys || !out->each)
        return PyErr_NoMemory(), false;
    for (; out->count < (size_t)count; out->count++) {
        key_argument *key = &out->each[out->count];
        if (!to_key(PyTuple_GetItem(object, (Py_ssize_t)out->count), key))
            return false;
        out->keys[out->count] = key->key;
    }
    return true;
}

void free_keys(keys_argument *keys)
{
    free(keys->keys);
    free(keys->each);
}

static bool read_integer(PyObject *object, int64_t *out)
{
    *out = PyLong_AsLongLong(object);
    return *out != -1 || !PyErr_Occurred();
}

int to_shape(PyObject *object, shape_argument *out)
{
    OWNED PyObject *lengths = PySequence_Tuple(object);
    if (!lengths)
        return false;
    Py_ssize_t rank = PyTuple_Size(lengths);
    if (rank > TDICT_MAX_RANK)
        return PyErr_Format(PyExc_RuntimeError, "%zd dims are over the limit of %d", rank,
                            TDICT_MAX_RANK) != NULL;
    out->shape = (tdict_shape){(int)rank, out->dims};
    for (Py_ssize_t d = 0; d < rank; d++)
        if (!read_integer(PyTuple_GetItem(lengths, d), &out->dims[d]))
            return false;
    return true;
}

int to_output(PyObject *object, Py_buffer *out)
{
    return object == Py_None || !PyObject_GetBuffer(object, out, PyBUF_WRITABLE);
}

int to_tensor(PyObject *tensor, const tdict_tensor **out)
{
    if (Py_TYPE(tensor) != tensor_type)
        return PyErr_Format(PyExc_TypeError, "expected a tensor, not %R", Py_TYPE(tensor)), false;
    *out = ((py_tensor *)tensor)->tensor;
    return true;
}

int to_array(PyObject *tensor, const tdict_array **out)
{
    const tdict_tensor *handle;
    if (!to_tensor(tensor, &handle))
        return false;
    *out = tdict_tensor_array(handle);
    return true;
}

int to_scalar(PyObject *number, tdict_scalar *out)
{
    if (PyLong_Check(number)) {
        int overflow;
        *out = tdict_int(PyLong_AsLongLongAndOverflow(number, &overflow));
        if (overflow)
            *out = tdict_uint(PyLong_AsUnsignedLongLong(number));
    } else if (PyComplex_Check(number)) {
        *out = tdict_complex(PyComplex_RealAsDouble(number), PyComplex_ImagAsDouble(number));
    } else {
        *out = tdict_real(PyFloat_AsDouble(number));
    }
    return !PyErr_Occurred();
}

int to_device(PyObject *name, tdict_device *out)
{
    const char *text;
    if (!PyArg_Parse(name, "s", &text))
        return false;
    tdict_status status = tdict_device_from_name(text, out);
    if (status)
        raise_status(status);
    return !status;
}

int to_stream(PyObject *address, void **out)
{
    *out = PyLong_AsVoidPtr(address);
    return !PyErr_Occurred();
}

int to_place(PyObject *object, tdict_place *out)
{
    *out = (tdict_place){.struct_size = object == Py_None ? 0 : sizeof *out};
    if (object == Py_None)
        return true;
    PyObject *name;
    if (!PyArg_ParseTuple(object, "iOIIlO&", &out->backing, &name, &out->mode, &out->flags,
                          &out->non_tensor_bytes, to_device, &out->device))
        return false;
    return name == Py_None || !PyBytes_AsStringAndSize(name, (char **)&out->name, NULL);
}

int to_timeout(PyObject *object, double *out)
{
    *out = object == Py_None ? TDICT_FOREVER : PyFloat_AsDouble(object);
    return !PyErr_Occurred();
}

static bool read_position(PyObject *object, tdict_term *term)
{
    *term = tdict_term_int(PyNumber_AsSsize_t(object, PyExc_IndexError));
    return term->start != -1 || !PyErr_Occurred();
}

static bool read_slice(PyObject *object, tdict_term *term)
{
    Py_ssize_t start, stop, step;
    if (PySlice_Unpack(object, &start, &stop, &step))
        return false;
    if (step < 0)
        return PyErr_Format(PyExc_ValueError, "the step of a slice must be greater than zero");
    *term = tdict_term_slice(start, stop, step);
    return true;
}

static bool read_converted(PyObject *object, PyObject *convert, index_argument *out,
                           tdict_term *term)
{
    OWNED PyObject *converted = PyObject_CallFunctionObjArgs(convert, object, NULL);
    const tdict_array *array;
    if (converted && PyLong_Check(converted))
        return read_position(converted, term);
    if (!converted || !to_array(converted, &array))
        return false;
    out->tensors[out->tensor_count++] = Py_NewRef(converted);
    out->has_arrays = true;
    out->has_masks |= array->dtype == TDICT_BOOL;
    *term = tdict_term_array(array);
    return true;
}

static bool add_term(PyObject *object, PyObject *convert, index_argument *out)
{
    if (out->index.count == COUNT(out->terms))
        return PyErr_Format(PyExc_IndexError, "too many indices");
    tdict_term *term = &out->terms[out->index.count++];
    if (PyLong_CheckExact(object))
        return read_position(object, term);
    if (PySlice_Check(object))
        return read_slice(object, term);
    if (object != Py_None && object != Py_True && object != Py_Ellipsis)
        return read_converted(object, convert, out, term);
    *term = object == Py_Ellipsis ? tdict_term_ellipsis() : tdict_term_new_axis();
    return true;
}

bool read_index(PyObject *object, PyObject *convert, index_argument *out)
{
    out->index = (tdict_idx){0, out->terms};
    out->has_arrays = out->has_masks = false;
    if (PyLong_CheckExact(object) || !PyTuple_Check(object))
        return add_term(object, convert, out);
    for (Py_ssize_t i = 0; i < PyTuple_Size(object); i++)
        if (!add_term(PyTuple_GetItem(object, i), convert, out))
            return false;
    return true;
}
