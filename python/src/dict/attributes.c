/* Metadata, class names and unbatched leaves, for dicts that go between the library and PyTorch. */
#include "dict.h"

static PyObject *get_metadata(PyObject *self, PyObject *Py_UNUSED(args))
{
    return text_or_none(tdict_metadata(handle_of(self)));
}

static PyObject *get_class(PyObject *self, PyObject *Py_UNUSED(args))
{
    return text_or_none(tdict_class_name(handle_of(self)));
}

static PyObject *set_text(PyObject *self, PyObject *given,
                          tdict_status (*set)(tdict *, const char *))
{
    const char *text;
    return PyArg_Parse(given, "s", &text) ? none_unless(set(handle_of(self), text)) : NULL;
}

static PyObject *set_metadata(PyObject *self, PyObject *json)
{
    return set_text(self, json, tdict_set_metadata);
}

static PyObject *set_class(PyObject *self, PyObject *name)
{
    return set_text(self, name, tdict_set_class_name);
}

static PyObject *has_unbatched(PyObject *self, PyObject *Py_UNUSED(args))
{
    return PyBool_FromLong(tdict_has(handle_of(self), TDICT_HAS_UNBATCHED));
}

static PyObject *has_sub_dict(PyObject *self, PyObject *Py_UNUSED(args))
{
    return PyBool_FromLong(tdict_has(handle_of(self), TDICT_HAS_SUB_DICT));
}

static bool add_if_unbatched(PyObject *found, const tdict *td, tdict_key key)
{
    tdict_tensor *own;
    tdict_status status = tdict_get_unbatched(td, key, &own);
    if (status || !own)
        return !status || raise_status(status);
    OWNED PyObject *tensor = wrap_tensor(own);
    OWNED PyObject *name =
        tensor ? PyUnicode_FromStringAndSize(key.parts[0], (Py_ssize_t)key.lengths[0]) : NULL;
    return name && !PyDict_SetItem(found, name, tensor);
}

/* This level's unbatched leaves by their keys, without the batch dims. */
static PyObject *get_unbatched(PyObject *self, PyObject *Py_UNUSED(args))
{
    const tdict *td = handle_of(self);
    tdict_key_list *keys;
    if (!tdict_has(td, TDICT_HAS_UNBATCHED))
        return PyDict_New();
    tdict_status status = tdict_keys(td, TDICT_LEAVES_ONLY, &keys);
    PyObject *found = status ? raise_status(status) : PyDict_New();
    for (size_t i = 0; found && i < tdict_key_list_size(keys); i++)
        if (!add_if_unbatched(found, td, tdict_key_list_at(keys, i)))
            Py_CLEAR(found);
    tdict_key_list_release(keys);
    return found;
}

static PyObject *bind_unbatched(PyObject *self, PyObject *args)
{
    key_argument at;
    PyObject *value;
    if (!PyArg_ParseTuple(args, "O&O!", to_key, &at, tensor_type, &value))
        return NULL;
    return none_unless(tdict_set_unbatched(handle_of(self), at.key, ((py_tensor *)value)->tensor));
}

PyMethodDef dict_attribute_methods[] = {{"_get_metadata", get_metadata, METH_NOARGS, NULL},
                                        {"_set_metadata", set_metadata, METH_O, NULL},
                                        {"_get_class", get_class, METH_NOARGS, NULL},
                                        {"_set_class", set_class, METH_O, NULL},
                                        {"_has_sub_dict", has_sub_dict, METH_NOARGS, NULL},
                                        {"_has_unbatched", has_unbatched, METH_NOARGS, NULL},
                                        {"_get_unbatched", get_unbatched, METH_NOARGS, NULL},
                                        {"_bind_unbatched", bind_unbatched, METH_VARARGS, NULL},
                                        {0}};
