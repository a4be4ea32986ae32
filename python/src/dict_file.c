/* Saving, opening and reaching dicts from other processes: file.h, backing.h and parcel.h. */
#include "dict.h"
#include "dict/backing.h"
#include "ipc/parcel.h"
#include "storage/directory.h"

static PyObject *save(PyObject *self, PyObject *args)
{
    tdict_save_opts opts = {.struct_size = sizeof opts};
    const char *path, *format;
    PyObject *progress;
    if (!PyArg_ParseTuple(args, "ysIzO", &path, &format, &opts.flags, &opts.metadata, &progress))
        return NULL;
    opts.progress = progress == Py_None ? NULL : report_progress;
    opts.context = progress;
    tdict *td = handle_of(self);
    tdict_status status = tdict_format_from_name(format, &opts.format);
    return none_unless(status ? status : WORK(ALWAYS_LARGE, &td, 1, tdict_save(td, path, &opts)));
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
               ? PyBool_FromLong(tdi_writes_to(handle_of(self), path))
               : NULL;
}

static PyObject *populate(PyObject *self, PyObject *Py_UNUSED(args))
{
    tdict *td = handle_of(self);
    return none_unless(WORK(tdict_bytes(td), &td, 1, tdict_populate(td)));
}

/* (bytes, descriptors). The descriptors belong to the dict's storage. */
static PyObject *parcel(PyObject *self, PyObject *Py_UNUSED(args))
{
    tdi_parcel *packed;
    tdict_status status = tdi_parcel_new(handle_of(self), &packed);
    if (status)
        return raise_status(status);
    size_t size, count;
    const char *bytes = tdi_parcel_bytes(packed, &size);
    const int *fds = tdi_parcel_fds(packed, &count);
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++)
        put_item(&list, i, PyLong_FromLong(fds[i]));
    PyObject *result = list ? Py_BuildValue("y#N", bytes, (Py_ssize_t)size, list) : NULL;
    tdi_parcel_release(packed);
    return result;
}

PyMethodDef dict_file_methods[] = {
    {"_save", save, METH_VARARGS, NULL},           {"_flush", flush, METH_NOARGS, NULL},
    {"_writes_to", writes_to, METH_VARARGS, NULL}, {"_populate", populate, METH_NOARGS, NULL},
    {"_parcel", parcel, METH_NOARGS, NULL},        {0}};

/* The descriptors are a buffer of C ints. */
static PyObject *open_parcel(PyObject *Py_UNUSED(module), PyObject *args)
{
    BUFFER_ARGUMENT(bytes);
    BUFFER_ARGUMENT(fds);
    tdict *out;
    if (!PyArg_ParseTuple(args, "y*y*", &bytes, &fds))
        return NULL;
    return dict_unless(
        tdi_parcel_open(bytes.buf, (size_t)bytes.len, fds.buf, (size_t)fds.len / sizeof(int), &out),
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

static tdict_status publish_directory(tdi_dir_draft *draft)
{
    TDI_TRY(tdi_dir_draft_sync(draft));
    return tdi_dir_draft_publish(draft);
}

/* replace_directory(path, fill, salvage): fill(draft) makes what takes the place of `path` in one
 * step. salvage(draft) then sees the old directory, which is about to be removed, if there was one.
 */
static PyObject *replace_directory(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *path;
    PyObject *fill, *salvage;
    TDI_DIR_DRAFT(draft);
    if (!PyArg_ParseTuple(args, "yOO", &path, &fill, &salvage))
        return NULL;
    tdict_status status = tdi_in_file(tdi_dir_draft_open(path, &draft), path);
    if (status)
        return raise_status(status);
    OWNED PyObject *temporary = PyUnicode_DecodeFSDefault(draft.temp_path);
    OWNED PyObject *filled = temporary ? PyObject_CallFunction(fill, "O", temporary) : NULL;
    if (!filled)
        return NULL;
    status = tdi_in_file(WITHOUT_GIL(publish_directory(&draft)), path);
    if (status || !draft.temp_path)
        return none_unless(status);
    return PyObject_CallFunction(salvage, "O", temporary);
}

int add_files(PyObject *module)
{
    static PyMethodDef functions[] = {{"open_parcel", open_parcel, METH_VARARGS, NULL},
                                      {"attach", attach, METH_VARARGS, NULL},
                                      {"open", open_path, METH_VARARGS, NULL},
                                      {"replace_directory", replace_directory, METH_VARARGS, NULL},
                                      {"format_for_path", format_for_path, METH_VARARGS, NULL},
                                      {0}};
    return PyModule_AddFunctions(module, functions);
}
