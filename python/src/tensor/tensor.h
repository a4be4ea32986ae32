/* Tensors, which cross to and from other libraries by the buffer protocol and by DLPack. */
#ifndef PYTDICT_TENSOR_TENSOR_H
#define PYTDICT_TENSOR_TENSOR_H

#include "core.h"

#include <sys/queue.h>

typedef struct py_tensor {
    PyObject_HEAD
    tdict_tensor *tensor;
    char *exported_at; /* the address that others were given; NULL until then */
    LIST_ENTRY(py_tensor) export_link;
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
void mark_exported(py_tensor *self, void *address);

/* wrap_tensor() for memory that came from another library, which may know its `owner`. If that
 * library had it from us, the result is a view of the tensor that we exported. Otherwise
 * `td["a"] = torch.as_tensor(td["a"])` would keep every earlier tensor alive. */
PyObject *wrap_borrowed(tdict_tensor *tensor, PyObject *owner);

/* NULL, with an exception, on failure. Without `dtype_name` the buffer's format gives the dtype. */
tdict_tensor *tensor_over_buffer(PyObject *exporter, const char *dtype_name);

/* A reference to another library's memory, held while libtdict uses that memory. */
typedef struct import_ref {
    struct import_ref *next;
    void (*release)(struct import_ref *self); /* with the GIL; it also frees this struct */
} import_ref;

/* libtdict may finish with imported memory on any thread and in the middle of any call, where no
 * Python code may run. So defer_release() only queues the reference. run_deferred_releases()
 * releases the queued ones, once the library's call has returned. */
void defer_release(void *ref);
void run_deferred_releases(void);

/* dlpack.c */
PyObject *tensor_to_dlpack(PyObject *self, PyObject *args, PyObject *keywords);
PyObject *tensor_dlpack_device(PyObject *self, PyObject *args);
PyObject *tensor_from_dlpack(PyObject *module, PyObject *args);

#endif
