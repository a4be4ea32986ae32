/* A NumPy array cannot follow its leaf to other memory, so a move makes it read-only. */
#ifndef PYTDICT_TENSOR_WATCH_H
#define PYTDICT_TENSOR_WATCH_H

#include "core.h"

/* `array` is over the memory of `tensor`, a py_tensor. Takes it over, and returns it or NULL. */
PyObject *watched(PyObject *array, PyObject *tensor, bool keeps_tensor);

/* watch(array, tensor, keeps_tensor) */
PyObject *watch_array(PyObject *module, PyObject *const *args, Py_ssize_t count);

#endif
