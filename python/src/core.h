/* pytdict._core: libtdict's public API, call for call. Names and keywords are given in Python. */
#ifndef PYTDICT_CORE_H
#define PYTDICT_CORE_H

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdlib.h>
#include <string.h>
#include <tdict/tdict.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define CLEANUP(function) __attribute__((cleanup(function)))

static inline void drop_at(PyObject **object)
{
    Py_XDECREF(*object);
}

/* A reference that is dropped when it leaves scope. */
#define OWNED CLEANUP(drop_at)

/* module.c */

/* Raise for `status`, unless a callback has raised already. Returns NULL. */
PyObject *raise_status(tdict_status status);

/* NULL, with an exception, or else None. */
PyObject *none_unless(tdict_status status);

/* These give None for NULL; the second also frees its argument. */
PyObject *text_or_none(const char *text);
PyObject *take_string(char *text);

PyObject *tuple_of(tdict_shape shape);

/* Put `item`, which may be NULL with an exception, in a new list; or else clear the list. */
bool put_item(PyObject **list, size_t position, PyObject *item);

int add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **out);
void free_object(PyObject *self);

/* One for each file that has types or functions. */
int add_tensor(PyObject *module);
int add_dict(PyObject *module);
int add_files(PyObject *module);
int add_task(PyObject *module);
int add_pool(PyObject *module);
int add_board(PyObject *module);
int add_replay(PyObject *module);
int add_loader(PyObject *module);

#endif
