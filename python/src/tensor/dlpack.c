/* DLPack capsules. The library speaks version 1; PyTorch's fast calls still use the form before it.
 */
#include "dlpack.h"
#include "tensor.h"

#define CAPSULE "dltensor"
#define VERSIONED_CAPSULE "dltensor_versioned"

enum { STREAM_UNORDERED = -1, STREAM_LEGACY = 1 };

/* A consumer may finish on any thread, or after the interpreter has. */
static void drop_lender(void *lender)
{
    if (!Py_IsInitialized())
        return;
    PyGILState_STATE gil = PyGILState_Ensure();
    Py_DECREF(lender);
    PyGILState_Release(gil);
}

static void delete_managed(dl_managed *self)
{
    drop_lender(self->manager);
    free(self);
}

static void delete_versioned(dl_versioned *self)
{
    drop_lender(self->manager);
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
    void *lent = malloc(sizeof described);
    if (!lent)
        return PyErr_NoMemory();
    described.manager = self;
    described.deleter = delete_versioned;
    described.tensor.data = self->lent_at;
    if (versioned)
        *(dl_versioned *)lent = described;
    else
        *(dl_managed *)lent = (dl_managed){described.tensor, self, delete_managed};
    PyObject *capsule =
        PyCapsule_New(lent, versioned ? VERSIONED_CAPSULE : CAPSULE, destroy_unused_capsule);
    if (!capsule)
        return free(lent), NULL;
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

/* The protocol's 2, the per-thread stream, is the driver's too. */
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
    py_tensor *lender = (py_tensor *)self;
    const tdict_array *array = tdict_tensor_array(lender->tensor);
    if (!check_device(self, device) || (is_on_gpu(array) && !make_ready(lender->tensor, stream)))
        return NULL;
    for (int d = 0; d < array->rank; d++)
        if (array->strides[d] < 0)
            return PyErr_Format(PyExc_BufferError, "PyTorch would not survive a negative stride");
    void *cow_alias;
    if (tdict_tensor_cow_alias(lender->tensor, &cow_alias) ||
        (lender->lent_at && cow_alias != lender->lent_at))
        return PyErr_Format(PyExc_BufferError, "the read-only memory cannot be lent safely");
    lend_at(lender, cow_alias);
    dl_versioned *exported;
    tdict_status status = tdict_tensor_to_dlpack(lender->tensor, &exported);
    if (status)
        return raise_status(status);
    dl_versioned described = *exported;
    exported->deleter(exported);
    /* The export's went with it. `self` keeps these, and is never moved. */
    described.tensor.shape = (int64_t *)array->shape;
    described.tensor.strides = (int64_t *)array->strides;
    describe_device(array, &described.tensor);
    return capsule_of(lender, described, max_version != Py_None);
}

typedef struct dlpack_loan {
    loan loan;
    dl_versioned stand_in;
    dl_managed *managed;
    PyObject *kept;
} dlpack_loan;

static void call_deleter(loan *ended)
{
    dl_managed *managed = ((dlpack_loan *)ended)->managed;
    if (managed->deleter)
        managed->deleter(managed);
    Py_DECREF(((dlpack_loan *)ended)->kept);
    free(ended);
}

static void end_dlpack_loan(dl_versioned *stand_in)
{
    end_loan(stand_in->manager);
}

/* from_dlpack(capsule, owner): as for from_buffer(). Any other `owner` lasts as the loan does. */
PyObject *tensor_from_dlpack(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *capsule, *owner = Py_None;
    if (!PyArg_ParseTuple(args, "O|O", &capsule, &owner))
        return NULL;
    dl_managed *managed = PyCapsule_GetPointer(capsule, CAPSULE);
    dlpack_loan *held = managed ? malloc(sizeof *held) : NULL;
    if (!held)
        return managed ? PyErr_NoMemory() : NULL;
    *held = (dlpack_loan){.loan.give_back = call_deleter,
                          .stand_in = {.major = DL_MAJOR,
                                       .manager = held,
                                       .deleter = end_dlpack_loan,
                                       .tensor = managed->tensor},
                          .managed = managed,
                          .kept = owner};
    tdict_tensor *tensor;
    tdict_status status = tdict_tensor_from_dlpack(&held->stand_in, &tensor);
    if (status)
        return free(held), raise_status(status);
    PyCapsule_SetName(capsule, "used_" CAPSULE);
    Py_INCREF(owner);
    return wrap_borrowed(tensor, owner);
}
