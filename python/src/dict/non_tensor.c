/* Reading non-tensor entries. */
#include "dict.h"

#include "dict/core/lookup.h"

/* Shorter lists are decoded about as quickly as they are looked up. */
enum { LEAST_KEPT = 16 };

static PyObject *decode(const tdict *td, tdict_key key)
{
    char *json;
    tdict_status status = tdict_get_json(td, key, &json);
    OWNED PyObject *text = status ? raise_status(status) : take_string(json);
    return text ? PyObject_CallFunctionObjArgs(package.from_json, text, NULL) : NULL;
}

/* Other processes write to an arena unannounced, so only lists from the heap can be kept. */
static bool is_worth_keeping(const tdict *td, tdict_key key, tdi_leaf *leaf)
{
    return !tdi_find_leaf(td, key, TDICT_NON_TENSOR, leaf) && !leaf->picks &&
           !tdi_text_of(leaf->storage)->arena && tdi_numel(tdi_leaf_shape(leaf)) >= LEAST_KEPT;
}

/* A list is read-only, so it can be handed out again: `td["text"][i]` need not decode every row. */
PyObject *get_non_tensor(PyObject *object, PyObject *name, tdict_key key, bool per_element)
{
    py_dict *self = (py_dict *)object;
    tdi_leaf leaf;
    if (!per_element || !is_worth_keeping(self->td, key, &leaf))
        return decode(self->td, key);
    OWNED PyObject *version =
        Py_BuildValue("KLNN", (unsigned long long)tdi_text_version(tdi_text_of(leaf.storage)),
                      (long long)leaf.offset, tuple_of(tdi_leaf_shape(&leaf)),
                      tuple_of(tdi_shape_of(leaf.rank, leaf.stride)));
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
