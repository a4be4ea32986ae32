/* The base of the NumPy tensordict classes: a handle. */
#ifndef PYTDICT_DICT_DICT_H
#define PYTDICT_DICT_DICT_H

#include "arguments.h"
#include "gil.h"
#include "tensor/tensor.h"

/* What the Python side gives the extension, once. */
typedef struct py_package {
    PyTypeObject *classes[TDICT_LAZY_STACK + 1]; /* by tdict_kind */
    PyObject *to_leaf, *to_index, *from_json;
} py_package;

typedef struct py_dict {
    PyObject_HEAD
    tdict *td;
    bool is_blank;      /* `td` is the empty dict that it has until __init__ */
    PyObject *known_as; /* its key among the known objects, if it is there */
    PyObject *lists;    /* NULL, or a cache for get_non_tensor(): {key: (version, list)} */
} py_dict;

extern py_package package;
extern PyTypeObject *dict_type;

static inline tdict *handle_of(PyObject *self)
{
    return ((py_dict *)self)->td;
}

/* These take the handle over. The second is for one that may have an object already, as nested
 * dicts and members do, so that `td["next"] is td["next"]`. */
PyObject *wrap_dict(tdict *td);
PyObject *wrap_known_dict(tdict *td);

/* Register an object whose handle is going into another dict, so that wrap_known_dict() finds
 * it. */
bool make_known(PyObject *self);

/* `*made`, or the exception for `status`. */
PyObject *dict_unless(tdict_status status, tdict **made) SHARED(dict_unless);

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
PyObject *get_non_tensor(PyObject *object, PyObject *name, tdict_key key,
                         const tdict_entry_info *info);
PyObject *get_rows(PyObject *self, PyObject *index);

/* Each from the file of its name. */
extern PyMethodDef dict_entry_methods[], dict_view_methods[], dict_write_methods[],
    dict_copy_methods[], dict_file_methods[], dict_attribute_methods[];

#endif
