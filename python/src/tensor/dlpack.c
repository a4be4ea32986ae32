/* DLPack capsules. The library speaks version 1; PyTorch's fast calls still use the form before it.
 */
#include "dlpack.h"
#include "tensor.h"

#define CAPSULE "dltensor"
#define VERSIONED_CAPSULE "dltensor_versioned"

enum { STREAM_UNORDERED = -1, STREAM_LEGACY = 1 };

/* A consumer may finish on any thread, or after the interpreter has. */
static void drop_exporter(void *exporter)
{
    if (!Py_IsInitialized())
        return;
    PyGILState_STATE gil = PyGILState_Ensure();
    Py_DECREF(exporter);
    PyGILState_Release(gil);
}

static void delete_managed(dl_managed *self)
{
    drop_exporter(self->manager);
    free(self);
}

static void delete_versioned(dl_versioned *self)
{
    drop_exporter(self->manager);
    free(self);
}

static void destroy_unused_capsule(PyObject *capsule)
{
    if (PyCapsule_IsValid(capsule, CAPSULE))
        delete_managed(PyCapsule_GetPointer(capsule, CAPSULE));
    else if (PyCapsule_IsValid(capsule, VERSIONED_CAPSULE))
        delete_versioned(PyCapsule_GetPointer(capsule, VERSIONED_CAPSULE));
}

static PyObject *capsule_of(py_tensor *self, dl_versioned described, bool versioned)
{
    void *managed = malloc(sizeof described);
    if (!managed)
        return PyErr_NoMemory();
    described.manager = self;
    described.deleter = delete_versioned;
    described.tensor.data = self->exported_at;
    if (versioned)
        *(dl_versioned *)managed = described;
    else
        *(dl_managed *)managed = (dl_managed){described.tensor, self, delete_managed};
    PyObject *capsule =
        PyCapsule_New(managed, versioned ? VERSIONED_CAPSULE : CAPSULE, destroy_unused_capsule);
    if (!capsule)
        return free(managed), NULL;
    Py_INCREF((PyObject *)self);
    return capsule;
}

/* Pinned memory and the RAM device count as the CPU, which every consumer takes. */
static void describe_device(const tdict_array *array, dl_tensor *out)
{
    out->device_type = is_on_gpu(array) ? DL_CUDA : DL_CPU;
    out->device_index = is_on_gpu(array) ? array->device.index : 0;
}

PyObject *tensor_dlpack_device(PyObject *self, PyObject *Py_UNUSED(args))
{
    dl_tensor described;
    describe_device(tdict_tensor_array(((py_tensor *)self)->tensor), &described);
    return Py_BuildValue("ii", described.device_type, described.device_index);
}

static bool check_device(PyObject *self, PyObject *wanted)
{
    if (wanted == Py_None)
        return true;
    OWNED PyObject *own = tensor_dlpack_device(self, NULL);
    int same = own ? PyObject_RichCompareBool(own, wanted, Py_EQ) : -1;
    if (!same)
        PyErr_Format(PyExc_BufferError, "the leaf is on DLPack device %R, not %R", own, wanted);
    return same > 0;
}

/* Stream 2 needs no translation: it is the per-thread stream both in DLPack and in the CUDA
 * driver. */
static bool make_ready(const tdict_tensor *tensor, PyObject *stream)
{
    long number = stream == Py_None ? STREAM_LEGACY : PyLong_AsLong(stream);
    if (number == STREAM_UNORDERED)
        return !PyErr_Occurred();
    if (number < STREAM_LEGACY)
        return PyErr_Format(PyExc_ValueError, "%ld is no stream; the default stream is 1", number);
    void *handle = number == STREAM_LEGACY ? NULL : PyLong_AsVoidPtr(stream);
    tdict_status status = PyErr_Occurred() ? TDICT_E_ARG : tdict_tensor_ready_on(tensor, handle);
    if (status)
        raise_status(status);
    return !status;
}

PyObject *tensor_to_dlpack(PyObject *self, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"stream", "max_version", "dl_device", "copy", NULL};
    PyObject *stream = Py_None, *max_version = Py_None, *device = Py_None, *copy = Py_None;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "|$OOOO", names, &stream, &max_version,
                                     &device, &copy))
        return NULL;
    if (copy == Py_True)
        return PyErr_Format(PyExc_BufferError, "a leaf is lent, never copied");
    py_tensor *exporter = (py_tensor *)self;
    const tdict_array *array = tdict_tensor_array(exporter->tensor);
    if (!check_device(self, device) || (is_on_gpu(array) && !make_ready(exporter->tensor, stream)))
        return NULL;
    for (int d = 0; d < array->rank; d++)
        if (array->strides[d] < 0)
            return PyErr_Format(PyExc_BufferError, "PyTorch would not survive a negative stride");
    void *cow_alias;
    if (tdict_tensor_cow_alias(exporter->tensor, &cow_alias) ||
        (exporter->exported_at && cow_alias != exporter->exported_at))
        return PyErr_Format(PyExc_BufferError, "the read-only memory cannot be lent safely");
    mark_exported(exporter, cow_alias);
    dl_versioned *exported;
    tdict_status status = tdict_tensor_to_dlpack(exporter->tensor, &exported);
    if (status)
        return raise_status(status);
    dl_versioned described = *exported;
    exported->deleter(exported);
    /* The export's shape and strides were freed with it. Use those of `self`, which the capsule
     * keeps alive and which never move. */
    described.tensor.shape = (int64_t *)array->shape;
    described.tensor.strides = (int64_t *)array->strides;
    describe_device(array, &described.tensor);
    return capsule_of(exporter, described, max_version != Py_None);
}

typedef struct dlpack_import {
    import_ref import_ref;
    dl_versioned versioned;
    dl_managed *managed;
    PyObject *kept;
} dlpack_import;

static void call_deleter(import_ref *ref)
{
    dl_managed *managed = ((dlpack_import *)ref)->managed;
    if (managed->deleter)
        managed->deleter(managed);
    Py_DECREF(((dlpack_import *)ref)->kept);
    free(ref);
}

static void defer_dlpack_release(dl_versioned *versioned)
{
    defer_release(versioned->manager);
}

/* from_dlpack(capsule, owner): as for from_buffer(). `owner` is kept alive as long as the memory is
 * in use. */
PyObject *tensor_from_dlpack(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *capsule, *owner = Py_None;
    if (!PyArg_ParseTuple(args, "O|O", &capsule, &owner))
        return NULL;
    dl_managed *managed = PyCapsule_GetPointer(capsule, CAPSULE);
    dlpack_import *held = managed ? malloc(sizeof *held) : NULL;
    if (!held)
        return managed ? PyErr_NoMemory() : NULL;
    *held = (dlpack_import){.import_ref.release = call_deleter,
                            .versioned = {.major = DL_MAJOR,
                                          .manager = held,
                                          .deleter = defer_dlpack_release,
                                          .tensor = managed->tensor},
                            .managed = managed,
                            .kept = owner};
    tdict_tensor *tensor;
    tdict_status status = tdict_tensor_from_dlpack(&held->versioned, &tensor);
    if (status)
        return free(held), raise_status(status);
    PyCapsule_SetName(capsule, "used_" CAPSULE);
    Py_INCREF(owner);
    return wrap_borrowed(tensor, owner);
}
