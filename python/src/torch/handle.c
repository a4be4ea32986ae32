/* A torch tensor or dict as one of the library's. */
#include "dict/dict.h"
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

static tdict_tensor *wrap(PyObject *tensor, bool records_grad)
{
    strided it;
    if ((PyObject *)Py_TYPE(tensor) != torch.tensor || !is_bytes(tensor, &it, records_grad) ||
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
    return wrapped;
}

/* torch_wrap(tensor): from_torch() for the length of one call, if PyTorch owns the memory. */
static FAST_CALL(wrap_leaf)
{
    EXPECT_ARGUMENTS(1);
    tdict_tensor *wrapped = wrap(args[0], false);
    return or_decline(wrapped ? wrap_tensor(wrapped) : NULL);
}

static tdict *wrap_level(PyObject *td, int depth);

static bool bind_entry(tdict *handle, PyObject *name, PyObject *value, int depth)
{
    key_argument key;
    if (!to_key(name, &key))
        return false;
    bool is_leaf = !is_dense(value);
    tdict_tensor *leaf = is_leaf ? wrap(value, true) : NULL;
    tdict *child = is_leaf ? NULL : wrap_level(value, depth + 1);
    bool is_bound = (leaf && !tdict_set(handle, key.key, leaf)) ||
                    (child && !tdict_set_dict(handle, key.key, child));
    tdict_tensor_release(leaf);
    tdict_release(child);
    return is_bound;
}

static tdict *wrap_level(PyObject *td, int depth)
{
    NODE(level);
    shape_argument batch;
    tdict *handle;
    if (!read_node(td, depth, &level) || !to_shape(level.batch_size, &batch) ||
        tdict_new(batch.shape, &handle))
        return NULL;
    PyObject *name, *value;
    for (Py_ssize_t at = 0; PyDict_Next(level.entries, &at, &name, &value);)
        if (!bind_entry(handle, name, value, depth))
            return tdict_release(handle), NULL;
    return handle;
}

/* torch_wrap_dict(td): the same for a dense dict that needs no gradient. It drops the dim names. */
static FAST_CALL(wrap_whole)
{
    EXPECT_ARGUMENTS(1);
    tdict *handle = wrap_level(args[0], 0);
    return or_decline(handle ? wrap_dict(handle) : NULL);
}

/* torch_row_major_bytes(tensor): its size, if its elements lie in order and as they read. */
static FAST_CALL(row_major_bytes)
{
    EXPECT_ARGUMENTS(1);
    strided it;
    bool is_in_order = is_bytes(args[0], &it, false) && is_contiguous(&it);
    return or_decline(is_in_order ? PyLong_FromLongLong(bytes_in(&it)) : NULL);
}

PyMethodDef handle_functions[] = {FAST_METHOD("row_major_bytes", row_major_bytes),
                                  FAST_METHOD("wrap", wrap_leaf),
                                  FAST_METHOD("wrap_dict", wrap_whole),
                                  {0}};
