/* Converters for "O&". What they fill borrows from the argument, unless it has a CLEANUP. */
#ifndef PYTDICT_ARGUMENTS_H
#define PYTDICT_ARGUMENTS_H

#include "core.h"

/* A string, or tuples of them. */
typedef struct key_argument {
    tdict_key key;
    const char *parts[TDICT_MAX_DEPTH];
    size_t lengths[TDICT_MAX_DEPTH];
} key_argument;

bool looks_like_key(PyObject *object);
int to_key(PyObject *object, key_argument *out);
int to_key_or_root(PyObject *object, key_argument *out); /* None is TDICT_ROOT */

/* A tuple of keys. */
typedef struct keys_argument {
    size_t count;
    tdict_key *keys;
    key_argument *each;
} keys_argument;

int to_keys(PyObject *object, keys_argument *out);
void free_keys(keys_argument *keys);
#define KEYS_ARGUMENT(name) CLEANUP(free_keys) keys_argument name = {0}

/* A sequence of integers. */
typedef struct shape_argument {
    tdict_shape shape;
    int64_t dims[TDICT_MAX_RANK];
} shape_argument;

int to_shape(PyObject *object, shape_argument *out);

/* A writable, contiguous buffer, or None. */
int to_output(PyObject *object, Py_buffer *out);
#define BUFFER_ARGUMENT(name) CLEANUP(PyBuffer_Release) Py_buffer name = {0}

int to_tensor(PyObject *tensor, const tdict_tensor **out);
int to_array(PyObject *tensor, const tdict_array **out);
int to_scalar(PyObject *number, tdict_scalar *out);

int to_device(PyObject *name, tdict_device *out);
int to_stream(PyObject *address, void **out);

/* (backing, name as bytes or None, mode, flags, non_tensor_bytes, device), or None. */
int to_place(PyObject *object, tdict_place *out) SHARED(to_place);

/* NULL if it was None, which to the library means the source's device. */
static inline const tdict_place *if_given(const tdict_place *place)
{
    return place->struct_size ? place : NULL;
}

/* Seconds, or None for no limit. */
int to_timeout(PyObject *object, double *out) SHARED(to_timeout);

/* No valid index has more than two terms for each dim. */
typedef struct index_argument {
    tdict_idx index;
    bool has_arrays, has_masks;
    size_t tensor_count;
    tdict_term terms[2 * TDICT_MAX_RANK];
    PyObject *tensors[2 * TDICT_MAX_RANK];
} index_argument;

/* `convert` is called on a term that is not an int, a slice, None, True or `...`, and gives an int
 * or a Tensor. */
bool read_index(PyObject *object, PyObject *convert, index_argument *out);

static inline void free_index(index_argument *index)
{
    while (index->tensor_count)
        Py_DECREF(index->tensors[--index->tensor_count]);
}

#define INDEX_ARGUMENT(name)                                                                       \
    CLEANUP(free_index) index_argument name;                                                       \
    (name).tensor_count = 0

#endif
