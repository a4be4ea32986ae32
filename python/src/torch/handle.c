/* A torch tensor as one of the library's. */
#include "tensor/tensor.h"
#include "torch.h"

typedef struct storage_import {
    import_ref import_ref;
    PyObject *storage;
} storage_import;

static void drop_storage(import_ref *ref)
{
    Py_DECREF(((storage_import *)ref)->storage);
    free(ref);
}

static PyObject *wrap(PyObject *tensor)
{
    strided it;
    if ((PyObject *)Py_TYPE(tensor) != torch.tensor || !is_bytes(tensor, &it, false) ||
        !it.on_host || !real_dtype(&it))
        return NULL;
    tdict_array array =
        tdict_array_of(it.at.data, real_dtype(&it), (tdict_shape){it.at.rank, it.at.shape});
    for (int d = 0; d < it.at.rank; d++)
        array.strides[d] = it.at.strides[d];
    OWNED PyObject *storage = PyObject_CallMethodObjArgs(tensor, tensor_name.untyped_storage, NULL);
    bool is_ordinary = storage && (PyObject *)Py_TYPE(storage) == torch.storage;
    storage_import *held = is_ordinary ? malloc(sizeof *held) : NULL;
    tdict_tensor *wrapped;
    if (!held)
        return NULL;
    *held = (storage_import){{.release = drop_storage}, Py_NewRef(storage)};
    if (tdict_tensor_wrap(&array, defer_release, held, &wrapped))
        return drop_storage(&held->import_ref), NULL;
    return wrap_tensor(wrapped);
}

/* torch_wrap(tensor): from_torch() for the length of one call, if PyTorch owns the memory. */
static FAST_CALL(wrap_leaf)
{
    EXPECT_ARGUMENTS(1);
    return or_decline(wrap(args[0]));
}

/* torch_row_major_bytes(tensor): its size, if its elements lie in order and as they read. */
static FAST_CALL(row_major_bytes)
{
    EXPECT_ARGUMENTS(1);
    strided it;
    bool is_in_order = is_bytes(args[0], &it, false) && is_contiguous(&it);
    return or_decline(is_in_order ? PyLong_FromLongLong(bytes_in(&it)) : NULL);
}

PyMethodDef handle_functions[] = {
    FAST_METHOD("row_major_bytes", row_major_bytes), FAST_METHOD("wrap", wrap_leaf), {0}};
