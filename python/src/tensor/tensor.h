/* Tensors, which cross to and from other libraries by the buffer protocol and by DLPack. */
#ifndef PYTDICT_TENSOR_TENSOR_H
#define PYTDICT_TENSOR_TENSOR_H

#include "core.h"

#include <sys/queue.h>

typedef struct py_tensor {
    PyObject_HEAD
    tdict_tensor *tensor;
    char *lent_at; /* the address that others were given; NULL until then */
    LIST_ENTRY(py_tensor) among_lent;
    Py_ssize_t byte_strides[TDICT_MAX_RANK];
} py_tensor;

extern PyTypeObject *tensor_type;

static inline bool is_on_gpu(const tdict_array *array)
{
    return array->device.type == TDICT_CUDA;
}

/* Takes the tensor over. */
PyObject *wrap_tensor(tdict_tensor *tensor);

/* Another library is being given the tensor's memory, at this address. */
void lend_at(py_tensor *self, void *address);

/* wrap_tensor() for memory that came from another library, which may know its `owner`. If that
 * library had it from us, the result is a view of what was lent. Otherwise
 * `td["a"] = torch.as_tensor(td["a"])` would keep every earlier tensor alive. */
PyObject *wrap_borrowed(tdict_tensor *tensor, PyObject *owner);

/* Another library's memory, in use by libtdict. */
typedef struct loan {
    struct loan *next;
    void (*give_back)(struct loan *self); /* with the GIL; it also frees the loan */
} loan;

/* A loan may end on any thread and in the middle of any call, where no Python code can be allowed
 * to run. So the first only notes it, and the second is called once the library is done. */
void end_loan(void *ended);
void return_loans(void);

/* dlpack.c */
PyObject *tensor_to_dlpack(PyObject *self, PyObject *args, PyObject *keywords);
PyObject *tensor_dlpack_device(PyObject *self, PyObject *args);
PyObject *tensor_from_dlpack(PyObject *module, PyObject *args);

#endif
