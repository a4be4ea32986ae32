/* The base of the tensordict classes: a handle, and the flavour of leaves that it gives. */
#ifndef PYTDICT_DICT_H
#define PYTDICT_DICT_H

#include "arguments.h"
#include "gil.h"
#include "tensor.h"

/* Made once for NumPy and once for PyTorch, and never freed. */
typedef struct py_flavour {
    PyObject_HEAD
    PyTypeObject *classes[TDICT_LAZY_STACK + 1]; /* by tdict_kind */
    PyObject *to_leaf, *to_index, *from_json;
    PyObject *known; /* the addresses of objects, by those of their handles */
} py_flavour;

typedef struct py_dict {
    PyObject_HEAD
    tdict *td; /* NULL until __init__ */
    py_flavour *flavour;
    PyObject *known_as; /* its key in the flavour's `known`, if it is there */
} py_dict;

extern PyTypeObject *dict_type, *flavour_type SHARED(flavour_type);

static inline py_flavour *flavour_of(PyObject *self)
{
    return ((py_dict *)self)->flavour;
}

static inline tdict *handle_of(PyObject *self)
{
    tdict *td = ((py_dict *)self)->td;
    if (text_user)
        await_texts(td);
    return td;
}

/* These take the handle over. The second is for one that may have an object already, as nested
 * dicts and members do, so that `td["next"] is td["next"]`. */
PyObject *wrap_dict(py_flavour *flavour, tdict *td);
PyObject *wrap_known_dict(py_flavour *flavour, tdict *td);

/* For an object whose handle is going into another dict. */
bool make_known(PyObject *self);

/* `*made` in `flavour`, or the exception for `status`. */
PyObject *dict_unless(tdict_status status, py_flavour *flavour, tdict **made) SHARED(dict_unless);

/* The same, for a view of `source`. */
PyObject *view_unless(tdict_status status, PyObject *source, tdict **made);

/* Converters. The last takes a tuple. */
int to_dict(PyObject *object, tdict **out) SHARED(to_dict);
int to_dict_or_null(PyObject *object, tdict **out) SHARED(to_dict_or_null);

typedef struct dicts_argument {
    size_t count;
    tdict **dicts;
} dicts_argument;

int to_dicts(PyObject *object, dicts_argument *out);

static inline void free_dicts(dicts_argument *dicts)
{
    free(dicts->dicts);
}

#define DICTS_ARGUMENT(name) CLEANUP(free_dicts) dicts_argument name = {0}

/* `fallback` may be NULL, and then a missing key raises. */
PyObject *get_entry(PyObject *self, PyObject *key, PyObject *fallback);
PyObject *get_rows(PyObject *self, PyObject *index);

/* Each from the file of its name. */
extern PyMethodDef dict_entry_methods[], dict_view_methods[], dict_write_methods[],
    dict_copy_methods[], dict_file_methods[];

#endif
