/* What files say beyond keys and values, for dicts that go between the library and PyTorch. */
#include "dict.h"

#include "dict/core/attributes.h"
#include "dict/core/unbatched.h"
#include "dict/edit/bind.h"
#include "dict/tensor/tensor.h"
#include "io/metadata.h"

static PyObject *get_metadata(PyObject *self, PyObject *Py_UNUSED(args))
{
    return text_or_none(tdi_metadata_of(handle_of(self)));
}

static PyObject *get_class(PyObject *self, PyObject *Py_UNUSED(args))
{
    return text_or_none(tdi_class_of(handle_of(self)));
}

static PyObject *set_note(PyObject *self, PyObject *text, tdict_status (*set)(tdict *, tdi_name))
{
    Py_ssize_t length;
    const char *bytes = PyUnicode_AsUTF8AndSize(text, &length);
    return bytes ? none_unless(set(handle_of(self), (tdi_name){bytes, (size_t)length})) : NULL;
}

static tdict_status check_and_set(tdict *td, tdi_name json)
{
    TDI_BUFFER(compact);
    tdict_status status = tdi_metadata_parse(json, &compact);
    TDI_TRY(status == TDICT_E_FORMAT ? TDICT_E_ARG : status);
    return tdi_set_metadata(td, (tdi_name){compact.data, compact.size});
}

static PyObject *set_metadata(PyObject *self, PyObject *json)
{
    return set_note(self, json, check_and_set);
}

static PyObject *set_class(PyObject *self, PyObject *name)
{
    return set_note(self, name, tdi_set_class);
}

static PyObject *has_unbatched(PyObject *self, PyObject *Py_UNUSED(args))
{
    return PyBool_FromLong(tdi_has_unbatched(handle_of(self)));
}

static PyObject *has_sub_dict(PyObject *self, PyObject *Py_UNUSED(args))
{
    return PyBool_FromLong(tdi_has_kind(handle_of(self), TDICT_SUB_DICT));
}

static tdict_status own_tensor(const tdict *td, const tdi_entry *entry, tdict_tensor **out)
{
    tdi_leaf leaf;
    TDI_TRY(tdi_leaf_with_data(td, entry, &td->map, &leaf));
    tdi_leaf_unbatch(&leaf);
    return tdi_tensor_of_leaf(&leaf, out);
}

/* Those of this level by their keys, without the batch dims. */
static PyObject *get_unbatched(PyObject *self, PyObject *Py_UNUSED(args))
{
    const tdict *td = handle_of(self)->parent ? handle_of(self)->parent : handle_of(self);
    OWNED PyObject *found = PyDict_New();
    for (size_t i = 0; found && td->table && i < td->table->used; i++) {
        const tdi_entry *entry = &td->table->entries[i];
        if (!entry->field || !entry->is_unbatched)
            continue;
        tdict_tensor *own;
        tdi_name name = entry->field->name;
        OWNED PyObject *key = PyUnicode_FromStringAndSize(name.text, (Py_ssize_t)name.length);
        if (!key)
            return NULL;
        tdict_status status = own_tensor(td, entry, &own);
        OWNED PyObject *tensor = status ? raise_status(status) : wrap_tensor(own);
        if (!tensor || PyDict_SetItem(found, key, tensor))
            return NULL;
    }
    return Py_XNewRef(found);
}

static PyObject *bind_unbatched(PyObject *self, PyObject *args)
{
    key_argument at;
    PyObject *value;
    if (!PyArg_ParseTuple(args, "O&O!", to_key, &at, tensor_type, &value))
        return NULL;
    tdi_leaf leaf;
    tdi_leaf_of_tensor(((py_tensor *)value)->tensor, &leaf);
    tdi_mark_unbatched(&leaf);
    return none_unless(tdi_bind_one(handle_of(self), at.key, &(tdi_value){.leaf = &leaf}));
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
