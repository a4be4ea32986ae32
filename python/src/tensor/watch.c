#include "watch.h"

#include "tensor.h"

/* NULL if it has gone. Weak references are called, as the stable ABI deprecates all else. */
static PyObject *array_behind(PyObject *reference)
{
    PyObject *array = PyObject_CallNoArgs(reference);
    if (array == Py_None)
        Py_CLEAR(array);
    return array;
}

/* Both callbacks may come while an exception is on its way out. */
static bool is_alive(void *reference)
{
    PyObject *kind, *error, *traceback;
    PyErr_Fetch(&kind, &error, &traceback);
    OWNED PyObject *array = array_behind(reference);
    PyErr_Restore(kind, error, traceback);
    return array;
}

static void make_read_only(PyObject *reference)
{
    PyObject *kind, *error, *traceback;
    PyErr_Fetch(&kind, &error, &traceback);
    OWNED PyObject *array = array_behind(reference);
    OWNED PyObject *done = array ? PyObject_CallMethod(array, "setflags", "O", Py_False) : NULL;
    if (array && !done)
        PyErr_WriteUnraisable(array);
    PyErr_Restore(kind, error, traceback);
}

static void end_watch(void *reference, bool moved)
{
    if (moved)
        make_read_only(reference);
    Py_DECREF(reference);
}

PyObject *watched(PyObject *array, PyObject *tensor, bool keeps_tensor)
{
    static const tdict_watcher watcher = {is_alive, end_watch};
    tdict_tensor *handle = ((py_tensor *)tensor)->tensor;
    if (!array || !tdict_tensor_storage(handle).can_move)
        return array;
    OWNED PyObject *owned = array;
    PyObject *reference = PyWeakref_NewRef(array, NULL);
    if (!reference)
        return NULL;
    tdict_status status = tdict_watch_array(&watcher, reference, handle, keeps_tensor);
    if (status)
        Py_DECREF(reference);
    return status ? raise_status(status) : Py_NewRef(owned);
}

PyObject *watch_array(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count != 3 || Py_TYPE(args[1]) != tensor_type)
        return PyErr_Format(PyExc_TypeError, "expected an array, a tensor and a flag");
    return watched(Py_NewRef(args[0]), args[1], args[2] == Py_True);
}
