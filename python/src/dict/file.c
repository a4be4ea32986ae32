/* Saving, opening and reaching dicts from other processes: file.h, backing.h and ipc.h. */
#include "dict.h"

static PyObject *save(PyObject *self, PyObject *args)
{
    tdict_save_opts opts = {.struct_size = sizeof opts};
    const char *path, *format;
    PyObject *progress;
    int will_reopen;
    if (!PyArg_ParseTuple(args, "ysIzOp", &path, &format, &opts.flags, &opts.metadata, &progress,
                          &will_reopen))
        return NULL;
    opts.progress = progress == Py_None ? NULL : report_progress;
    opts.context = progress;
    opts.flags |= will_reopen ? TDICT_WILL_REOPEN : 0;
    tdict *td = handle_of(self);
    tdict_status status = tdict_format_from_name(format, &opts.format);
    return none_unless(status ? status : WORK(ALWAYS_LARGE, &td, 1, tdict_save(td, path, &opts)));
}

/* _is_saved_at(path, format, metadata) */
static PyObject *is_saved_at(PyObject *self, PyObject *args)
{
    tdict_save_opts opts = {.struct_size = sizeof opts};
    const char *path, *format;
    bool is_same = false;
    if (!PyArg_ParseTuple(args, "ysz", &path, &format, &opts.metadata))
        return NULL;
    tdict *td = handle_of(self);
    tdict_status status = tdict_format_from_name(format, &opts.format);
    if (!status)
        status = WORK(ALWAYS_LARGE, &td, 1, tdict_is_saved_at(td, path, &opts, &is_same));
    return status ? raise_status(status) : PyBool_FromLong(is_same);
}

static PyObject *flush(PyObject *self, PyObject *Py_UNUSED(args))
{
    tdict *td = handle_of(self);
    return none_unless(WORK(ALWAYS_LARGE, &td, 1, tdict_flush(td)));
}

static PyObject *writes_to(PyObject *self, PyObject *args)
{
    const char *path;
    return PyArg_ParseTuple(args, "y", &path)
               ? PyBool_FromLong(tdict_writes_to(handle_of(self), path))
               : NULL;
}

static PyObject *populate(PyObject *self, PyObject *Py_UNUSED(args))
{
    tdict *td = handle_of(self);
    return none_unless(WORK(tdict_bytes(td), &td, 1, tdict_populate(td)));
}

/* (bytes, descriptors). The descriptors belong to the dict's storage. */
static PyObject *ipc_handle(PyObject *self, PyObject *Py_UNUSED(args))
{
    tdict_ipc_handle *handle;
    tdict_status status = tdict_ipc_handle_new(handle_of(self), &handle);
    if (status)
        return raise_status(status);
    size_t size, count;
    const char *bytes = tdict_ipc_handle_bytes(handle, &size);
    const int *fds = tdict_ipc_handle_fds(handle, &count);
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++)
        put_item(&list, i, PyLong_FromLong(fds[i]));
    PyObject *result = list ? Py_BuildValue("y#N", bytes, (Py_ssize_t)size, list) : NULL;
    tdict_ipc_handle_release(handle);
    return result;
}

/* Bytes that are the same for two dicts with the same keys over the same memory. */
static PyObject *addresses(PyObject *self, PyObject *Py_UNUSED(args))
{
    tdict_ipc_handle *handle;
    tdict_status status = tdict_ipc_handle_to_compare(handle_of(self), &handle);
    if (status)
        return raise_status(status);
    size_t size;
    const char *bytes = tdict_ipc_handle_bytes(handle, &size);
    PyObject *result = PyBytes_FromStringAndSize(bytes, (Py_ssize_t)size);
    tdict_ipc_handle_release(handle);
    return result;
}

PyMethodDef dict_file_methods[] = {{"_addresses", addresses, METH_NOARGS, NULL},
                                   {"_is_saved_at", is_saved_at, METH_VARARGS, NULL},
                                   {"_save", save, METH_VARARGS, NULL},
                                   {"_flush", flush, METH_NOARGS, NULL},
                                   {"_writes_to", writes_to, METH_VARARGS, NULL},
                                   {"_populate", populate, METH_NOARGS, NULL},
                                   {"_ipc_handle", ipc_handle, METH_NOARGS, NULL},
                                   {0}};

/* The descriptors are a buffer of C ints. */
static PyObject *open_ipc_handle(PyObject *Py_UNUSED(module), PyObject *args)
{
    BUFFER_ARGUMENT(bytes);
    BUFFER_ARGUMENT(fds);
    tdict *out;
    if (!PyArg_ParseTuple(args, "y*y*", &bytes, &fds))
        return NULL;
    return dict_unless(tdict_ipc_handle_open(bytes.buf, (size_t)bytes.len, fds.buf,
                                             (size_t)fds.len / sizeof(int), &out),
                       &out);
}

static PyObject *attach(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *name;
    tdict_access access;
    tdict *out;
    if (!PyArg_ParseTuple(args, "yi", &name, &access))
        return NULL;
    return dict_unless(tdict_attach(name, access, &out), &out);
}

static void note_skipped(const char *entry, void *list)
{
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *name = PyErr_Occurred() ? NULL : text_or_none(entry);
    if (name)
        PyList_Append(list, name);
    Py_XDECREF(name);
    PyGILState_Release(gil);
}

/* (dict, format, metadata, skipped entries) */
static PyObject *open_path(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *path;
    KEYS_ARGUMENT(wanted);
    tdict_format format = 0;
    char *metadata = NULL;
    OWNED PyObject *skipped = PyList_New(0);
    tdict_open_opts opts = {.struct_size = sizeof opts,
                            .skipped = note_skipped,
                            .context = skipped,
                            .format = &format,
                            .metadata = &metadata};
    if (!skipped || !PyArg_ParseTuple(args, "yiIO&lll", &path, &opts.access, &opts.flags, to_keys,
                                      &wanted, &opts.first_row, &opts.rows, &opts.max_memory))
        return NULL;
    opts.keys = wanted.keys;
    opts.key_count = wanted.count;
    tdict *out;
    OWNED PyObject *td = dict_unless(WITHOUT_GIL(tdict_open(path, &opts, &out)), &out);
    PyObject *result =
        td ? Py_BuildValue("OszO", td, tdict_format_name(format), metadata, skipped) : NULL;
    tdict_string_free(metadata);
    return result;
}

static PyObject *format_for_path(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *path;
    if (!PyArg_ParseTuple(args, "y", &path))
        return NULL;
    return text_or_none(tdict_format_name(tdict_format_for_path(path)));
}

typedef struct fill_call {
    PyObject *fill, *result;
} fill_call;

static tdict_status call_fill(const char *directory, void *context)
{
    fill_call *call = context;
    PyGILState_STATE gil = PyGILState_Ensure();
    call->result = PyObject_CallFunction(call->fill, "N", PyUnicode_DecodeFSDefault(directory));
    PyGILState_Release(gil);
    return call->result ? TDICT_OK : TDICT_E_INTERRUPTED;
}

/* The arguments are (path, fill), and the result is that of fill(directory). */
static PyObject *fill_by(tdict_status (*by)(const char *, tdict_fill_directory_fn *, void *),
                         PyObject *args)
{
    const char *path;
    fill_call call = {0};
    if (!PyArg_ParseTuple(args, "yO", &path, &call.fill))
        return NULL;
    tdict_status status = WITHOUT_GIL(by(path, call_fill, &call));
    OWNED PyObject *result = call.result;
    return status ? raise_status(status) : Py_XNewRef(result);
}

static PyObject *replace_directory(PyObject *Py_UNUSED(module), PyObject *args)
{
    return fill_by(tdict_replace_directory, args);
}

static PyObject *with_temp_directory(PyObject *Py_UNUSED(module), PyObject *args)
{
    return fill_by(tdict_with_temp_directory, args);
}

/* Whether there was an unfinished save. */
static PyObject *finish_save(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *path;
    bool found = false;
    if (!PyArg_ParseTuple(args, "y", &path))
        return NULL;
    tdict_status status = WITHOUT_GIL(tdict_finish_save(path, &found));
    return status ? raise_status(status) : PyBool_FromLong(found);
}

int add_files(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"open_ipc_handle", open_ipc_handle, METH_VARARGS, NULL},
        {"attach", attach, METH_VARARGS, NULL},
        {"open", open_path, METH_VARARGS, NULL},
        {"replace_directory", replace_directory, METH_VARARGS, NULL},
        {"with_temp_directory", with_temp_directory, METH_VARARGS, NULL},
        {"finish_save", finish_save, METH_VARARGS, NULL},
        {"format_for_path", format_for_path, METH_VARARGS, NULL},
        {0}};
    return PyModule_AddFunctions(module, functions);
}
