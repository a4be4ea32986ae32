/* DLPack capsules. The library speaks version 1; PyTorch's fast calls still use the form before it.
 */
#include "tensor.h"

#define CAPSULE "dltensor"
#define VERSIONED_CAPSULE "dltensor_versioned"

typedef struct dl_tensor {
    void *data;
    int32_t device_type, device_index, rank;
    uint32_t dtype;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} dl_tensor;

typedef struct dl_managed {
    dl_tensor tensor;
    void *manager;
    void (*deleter)(struct dl_managed *self);
} dl_managed;

typedef struct DLManagedTensorVersioned {
    uint32_t major, minor;
    void *manager;
    void (*deleter)(struct DLManagedTensorVersioned *self);
    uint64_t flags;
    dl_tensor tensor;
} dl_versioned;

/* Tensors that have been lent, hashed by the address at which they were. */
static py_tensor *lenders[4096];

static py_tensor **lenders_at(const void *address)
{
    return &lenders[((uintptr_t)address * 0x9E3779B97F4A7C15u >> 40) % COUNT(lenders)];
}

static void note_lending(py_tensor *self)
{
    if (self->link)
        return;
    self->link = lenders_at(self->lent_at);
    self->next = *self->link;
    if (self->next)
        self->next->link = &self->next;
    *self->link = self;
}

void forget_lending(py_tensor *self)
{
    if (!self->link)
        return;
    *self->link = self->next;
    if (self->next)
        self->next->link = self->link;
}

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
    note_lending(self);
    return capsule;
}

PyObject *tensor_to_dlpack(PyObject *self, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"stream", "max_version", "dl_device", "copy", NULL};
    PyObject *stream, *max_version = Py_None, *device, *copy = Py_None;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "|$OOOO", names, &stream, &max_version,
                                     &device, &copy))
        return NULL;
    if (copy == Py_True)
        return PyErr_Format(PyExc_BufferError, "a leaf is lent, never copied");
    py_tensor *lender = (py_tensor *)self;
    const tdict_array *array = tdict_tensor_array(lender->tensor);
    for (int d = 0; d < array->rank; d++)
        if (array->strides[d] < 0)
            return PyErr_Format(PyExc_BufferError, "PyTorch would not survive a negative stride");
    void *shield;
    if (tdict_tensor_shield(lender->tensor, &shield) ||
        (lender->lent_at && shield != lender->lent_at))
        return PyErr_Format(PyExc_BufferError, "the read-only memory cannot be lent safely");
    lender->lent_at = shield;
    dl_versioned *exported;
    tdict_status status = tdict_tensor_to_dlpack(lender->tensor, &exported);
    if (status)
        return raise_status(status);
    /* Its shape and strides are the tensor's own, which `self` keeps. */
    dl_versioned described = *exported;
    exported->deleter(exported);
    return capsule_of(lender, described, max_version != Py_None);
}

typedef struct dlpack_loan {
    loan loan;
    dl_versioned stand_in;
    dl_managed *managed;
} dlpack_loan;

static void call_deleter(loan *ended)
{
    dl_managed *managed = ((dlpack_loan *)ended)->managed;
    if (managed->deleter)
        managed->deleter(managed);
    free(ended);
}

static void end_dlpack_loan(dl_versioned *stand_in)
{
    end_loan(stand_in->manager);
}

/* from_dlpack(capsule, start): `start` is the address of the tensor's storage, or 0. */
PyObject *tensor_from_dlpack(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *capsule;
    unsigned long start = 0;
    if (!PyArg_ParseTuple(args, "O|k", &capsule, &start))
        return NULL;
    dl_managed *managed = PyCapsule_GetPointer(capsule, CAPSULE);
    dlpack_loan *held = managed ? malloc(sizeof *held) : NULL;
    if (!held)
        return managed ? PyErr_NoMemory() : NULL;
    *held = (dlpack_loan){.loan.give_back = call_deleter,
                          .stand_in = {.major = 1,
                                       .manager = held,
                                       .deleter = end_dlpack_loan,
                                       .tensor = managed->tensor},
                          .managed = managed};
    tdict_tensor *tensor;
    tdict_status status = tdict_tensor_from_dlpack(&held->stand_in, &tensor);
    if (status)
        return free(held), raise_status(status);
    PyCapsule_SetName(capsule, "used_" CAPSULE);
    const void *address = (const void *)start; /* NOLINT(performance-no-int-to-ptr) */
    for (const py_tensor *at = start ? *lenders_at(address) : NULL; at; at = at->next)
        if (at->lent_at == address && take_back(&tensor, at))
            break;
    return wrap_tensor(tensor);
}
