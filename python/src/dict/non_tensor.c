/* Reading non-tensor entries. */
#include "dict.h"

/* Shorter lists are decoded about as quickly as they are looked up. */
enum { LEAST_KEPT = 16 };

static PyObject *decode(const tdict *td, tdict_key key)
{
    char *json;
    tdict_status status = tdict_get_json(td, key, &json);
    OWNED PyObject *text = status ? raise_status(status) : take_string(json);
    return text ? PyObject_CallFunctionObjArgs(package.from_json, text, NULL) : NULL;
}

/* A list is read-only, so it can be handed out again: `td["text"][i]` need not decode every row. */
PyObject *get_non_tensor(PyObject *object, PyObject *name, tdict_key key,
                         const tdict_entry_info *info)
{
    py_dict *self = (py_dict *)object;
    tdict_json_version now;
    if (!info->per_element || numel_of(info->rank, info->shape) < LEAST_KEPT ||
        !tdict_json_version_of(self->td, key, &now))
        return decode(self->td, key);
    OWNED PyObject *version = PyBytes_FromStringAndSize((const char *)&now, sizeof now);
    if (!version || (!self->lists && !(self->lists = PyDict_New())))
        return NULL;
    OWNED PyObject *lists = Py_NewRef(self->lists);
    OWNED PyObject *kept = Py_XNewRef(PyDict_GetItem(lists, name));
    if (kept && PyObject_RichCompareBool(PyTuple_GetItem(kept, 0), version, Py_EQ) == 1)
        return Py_NewRef(PyTuple_GetItem(kept, 1));
    OWNED PyObject *list = decode(self->td, key);
    OWNED PyObject *pair = list ? PyTuple_Pack(2, version, list) : NULL;
    return pair && !PyDict_SetItem(lists, name, pair) ? Py_NewRef(list) : NULL;
}
