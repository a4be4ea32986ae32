/* The Tensor type, and importing and exporting memory by the buffer protocol. */
#include "tensor.h"

#include "arguments.h"
#include "gil.h"

#include <stdatomic.h>

PyTypeObject *tensor_type;

static import_ref *_Atomic released_imports;

void defer_release(void *ref)
{
    import_ref *self = ref;
    self->next = released_imports;
    while (!atomic_compare_exchange_weak(&released_imports, &self->next, self))
        continue;
}

void run_deferred_releases(void)
{
    /* Releasing one import may queue another; a loop keeps a long chain of them off the stack. */
    static THREAD_LOCAL bool running;
    tdict_poll_watched_arrays();
    if (!released_imports || running)
        return;
    running = true;
    for (import_ref *at; (at = atomic_exchange(&released_imports, NULL));
         tdict_poll_watched_arrays())
        for (import_ref *next; at; at = next) {
            next = at->next;
            at->release(at);
        }
    running = false;
}

PyObject *wrap_tensor(tdict_tensor *tensor)
{
    py_tensor *self = PyObject_New(py_tensor, tensor_type);
    if (!self) {
        tdict_tensor_release(tensor);
        return NULL;
    }
    self->tensor = tensor;
    self->exported_at = NULL;
    self->export_link.le_prev = NULL;
    run_deferred_releases();
    return (PyObject *)self;
}

static void dealloc(PyObject *object)
{
    py_tensor *self = (py_tensor *)object;
    if (self->export_link.le_prev)
        LIST_REMOVE(self, export_link);
    tdict_tensor_release(self->tensor);
    free_object(object);
}

static const tdict_array *array_of(PyObject *self)
{
    return tdict_tensor_array(((py_tensor *)self)->tensor);
}

/* A hash table of the exported writable tensors, by address. It recognises our memory when it comes
 * back, since most libraries cannot say whose memory they have. */
enum { BUCKET_BITS = 12 };
static LIST_HEAD(bucket, py_tensor) exports[1 << BUCKET_BITS];

static struct bucket *bucket_for(const void *address)
{
    return &exports[(uintptr_t)address * 0x9E3779B97F4A7C15u >> (64 - BUCKET_BITS)];
}

void mark_exported(py_tensor *self, void *address)
{
    if (!self->exported_at && !(tdict_tensor_array(self->tensor)->flags & TDICT_NO_WRITE))
        LIST_INSERT_HEAD(bucket_for(address), self, export_link);
    self->exported_at = address;
}

static bool view_of_export(tdict_tensor **tensor, const py_tensor *exporter)
{
    tdict_array array = *tdict_tensor_array(*tensor);
    array.data = (char *)tdict_tensor_array(exporter->tensor)->data +
                 ((char *)array.data - exporter->exported_at);
    array.device = tdict_tensor_array(exporter->tensor)->device;
    tdict_tensor *view;
    if (tdict_tensor_view(exporter->tensor, &array, &view))
        return false;
    tdict_tensor_release(*tensor);
    *tensor = view;
    return true;
}

PyObject *wrap_borrowed(tdict_tensor *tensor, PyObject *owner)
{
    /* Many tensors may start at one address, and the latest are the likeliest exporters. */
    enum { MOST_TRIES = 16 };
    const char *address = tdict_tensor_array(tensor)->data;
    bool found = Py_TYPE(owner) == tensor_type && view_of_export(&tensor, (py_tensor *)owner);
    py_tensor *at = LIST_FIRST(bucket_for(address));
    for (int tries = 0; at && !found && tries < MOST_TRIES;
         tries++, at = LIST_NEXT(at, export_link))
        found = at->exported_at == address && view_of_export(&tensor, at);
    return wrap_tensor(tensor);
}

/* The dtypes that the buffer protocol lacks go as unsigned integers of their size. */
static const char *const formats[] = {
    [TDICT_BOOL] = "?",       [TDICT_UINT8] = "B",      [TDICT_UINT16] = "H",
    [TDICT_UINT32] = "I",     [TDICT_UINT64] = "L",     [TDICT_INT8] = "b",
    [TDICT_INT16] = "h",      [TDICT_INT32] = "i",      [TDICT_INT64] = "l",
    [TDICT_FLOAT16] = "e",    [TDICT_FLOAT32] = "f",    [TDICT_FLOAT64] = "d",
    [TDICT_COMPLEX64] = "Zf", [TDICT_COMPLEX128] = "Zd"};

static const char *format_of(tdict_dtype dtype)
{
    return dtype < COUNT(formats) ? formats[dtype] : NULL;
}

static PyObject *refuse_host(PyObject *kind, const tdict_array *array)
{
    return PyErr_Format(kind,
                        "the leaf is on %s, which the host cannot read; copy it to the CPU first, "
                        "or use pytdict.torch",
                        tdict_device_name(array->device));
}

static int get_buffer(PyObject *object, Py_buffer *view, int flags)
{
    py_tensor *self = (py_tensor *)object;
    const tdict_array *array = array_of(object);
    if (is_on_gpu(array))
        return refuse_host(PyExc_BufferError, array), -1;
    Py_ssize_t item_size = (Py_ssize_t)tdict_dtype_size(array->dtype), bytes = item_size;
    const char *format = format_of(array->dtype);
    if (!format)
        format = item_size == 1 ? "B" : item_size == 2 ? "H" : "I";
    /* Use a copy-on-write alias here too, since torch.from_numpy() only warns that an array is
     * read-only. */
    void *cow_alias;
    if (!self->exported_at)
        mark_exported(self,
                      tdict_tensor_cow_alias(self->tensor, &cow_alias) ? array->data : cow_alias);
    for (int d = 0; d < array->rank; d++) {
        self->byte_strides[d] = array->strides[d] * item_size;
        bytes *= array->shape[d];
    }
    *view = (Py_buffer){.buf = self->exported_at,
                        .len = bytes,
                        .itemsize = item_size,
                        .readonly = !!(array->flags & TDICT_NO_WRITE),
                        .ndim = array->rank,
                        .format = flags & PyBUF_FORMAT ? (char *)format : NULL,
                        .shape = (Py_ssize_t *)array->shape,
                        .strides = self->byte_strides};
    if ((flags & PyBUF_WRITABLE) && view->readonly)
        return PyErr_SetString(PyExc_BufferError, "the tensor is read-only"), -1;
    bool takes_any_layout = (flags & ~(PyBUF_WRITABLE | PyBUF_FORMAT)) == PyBUF_STRIDES ||
                            (flags & PyBUF_INDIRECT) == PyBUF_INDIRECT;
    bool wants_columns = (flags & PyBUF_F_CONTIGUOUS) == PyBUF_F_CONTIGUOUS;
    if (!takes_any_layout && !PyBuffer_IsContiguous(view, wants_columns ? 'F' : 'C'))
        return PyErr_SetString(PyExc_BufferError, "the tensor is not contiguous"), -1;
    view->obj = Py_NewRef(object);
    return 0;
}

typedef struct buffer_import {
    import_ref import_ref;
    Py_buffer view;
} buffer_import;

static void release_buffer(import_ref *ref)
{
    PyBuffer_Release(&((buffer_import *)ref)->view);
    free(ref);
}

static tdict_dtype dtype_for(const Py_buffer *view)
{
    const char *format = view->format + strspn(view->format, "@=<");
    if (strcmp(format, "q") == 0 || strcmp(format, "Q") == 0)
        format = *format == 'q' ? "l" : "L";
    for (tdict_dtype dtype = 1; dtype < COUNT(formats); dtype++)
        if (formats[dtype] && strcmp(format, formats[dtype]) == 0 &&
            tdict_dtype_size(dtype) == (size_t)view->itemsize)
            return dtype;
    return 0;
}

static bool describe_buffer(const Py_buffer *view, const char *dtype_name, tdict_array *array)
{
    tdict_dtype dtype = dtype_for(view);
    if (dtype_name && tdict_dtype_from_name(dtype_name, &dtype))
        return PyErr_Format(PyExc_TypeError, "a leaf cannot have dtype %s", dtype_name);
    if (tdict_dtype_size(dtype) != (size_t)view->itemsize)
        return PyErr_Format(PyExc_TypeError, "a leaf cannot have elements of format '%s'",
                            view->format);
    *array = tdict_array_of(view->buf, dtype, (tdict_shape){view->ndim, view->shape});
    array->flags = view->readonly ? TDICT_NO_WRITE : 0;
    for (int d = 0; view->strides && d < view->ndim && d < TDICT_MAX_RANK; d++) {
        if (view->shape[d] > 1 && view->strides[d] % view->itemsize)
            return PyErr_Format(PyExc_ValueError,
                                "a stride of %zd bytes is not a whole number of elements; copy "
                                "the array first",
                                view->strides[d]);
        array->strides[d] = view->strides[d] / view->itemsize;
    }
    return true;
}

tdict_tensor *tensor_over_buffer(PyObject *exporter, const char *dtype_name)
{
    buffer_import *held = malloc(sizeof *held);
    if (!held)
        return PyErr_NoMemory(), NULL;
    held->import_ref.release = release_buffer;
    if (PyObject_GetBuffer(exporter, &held->view, PyBUF_RECORDS_RO))
        return free(held), NULL;
    tdict_array array;
    tdict_tensor *tensor = NULL;
    if (describe_buffer(&held->view, dtype_name, &array)) {
        tdict_status status = tdict_tensor_wrap(&array, defer_release, held, &tensor);
        if (status)
            raise_status(status);
    }
    if (!tensor)
        release_buffer(&held->import_ref);
    return tensor;
}

/* from_buffer(exporter, owner, dtype): `owner` is whatever the exporter has its memory from. */
static PyObject *from_buffer(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *exporter, *owner = Py_None;
    const char *dtype_name = NULL;
    if (!PyArg_ParseTuple(args, "O|Oz", &exporter, &owner, &dtype_name))
        return NULL;
    tdict_tensor *tensor = tensor_over_buffer(exporter, dtype_name);
    return tensor ? wrap_borrowed(tensor, owner) : NULL;
}

static PyObject *get_dtype(PyObject *self, void *Py_UNUSED(closure))
{
    return PyUnicode_FromString(tdict_dtype_name(array_of(self)->dtype));
}

static PyObject *get_shape(PyObject *self, void *Py_UNUSED(closure))
{
    return tuple_of((tdict_shape){array_of(self)->rank, array_of(self)->shape});
}

static PyObject *get_strides(PyObject *self, void *Py_UNUSED(closure))
{
    return tuple_of((tdict_shape){array_of(self)->rank, array_of(self)->strides});
}

static PyObject *get_read_only(PyObject *self, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(array_of(self)->flags & TDICT_NO_WRITE);
}

static PyObject *get_shared(PyObject *self, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(tdict_tensor_storage(((py_tensor *)self)->tensor).shared);
}

static PyObject *get_backing(PyObject *self, void *Py_UNUSED(closure))
{
    return PyLong_FromLong(tdict_tensor_storage(((py_tensor *)self)->tensor).backing);
}

static PyObject *get_has_format(PyObject *self, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(format_of(array_of(self)->dtype) != NULL);
}

static PyObject *get_device(PyObject *self, void *Py_UNUSED(closure))
{
    return name_of(array_of(self)->device);
}

static PyObject *get_on_gpu(PyObject *self, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(is_on_gpu(array_of(self)));
}

static PyObject *get_row_major(PyObject *self, void *Py_UNUSED(closure))
{
    const tdict_array *array = array_of(self);
    bool in_order = true;
    int64_t elements = 1;
    for (int d = array->rank; d--; elements *= array->shape[d])
        in_order &= array->shape[d] == 1 || array->strides[d] == elements;
    return PyBool_FromLong(in_order || !elements);
}

/* NumPy comes here when it is refused a buffer, and would otherwise make an array of one object. */
static PyObject *get_array_interface(PyObject *self, void *Py_UNUSED(closure))
{
    if (is_on_gpu(array_of(self)))
        return refuse_host(PyExc_TypeError, array_of(self));
    return PyErr_Format(PyExc_AttributeError, "a tensor has the buffer protocol instead");
}

static PyObject *clone_tensor(PyObject *self, PyObject *where)
{
    tdict_place place;
    if (!to_place(where, &place))
        return NULL;
    const tdict_tensor *tensor = ((py_tensor *)self)->tensor;
    tdict_tensor *out = NULL;
    tdict_usage used = tdict_tensor_usage(tensor);
    int64_t cost = cost_at(&place, cost_from(array_of(self), used.device + used.host));
    tdict_status status = WORK(cost, NULL, 0, tdict_tensor_clone(tensor, if_given(&place), &out));
    return status ? raise_status(status) : wrap_tensor(out);
}

int add_tensor(PyObject *module)
{
    static PyGetSetDef properties[] = {{.name = "dtype", .get = get_dtype},
                                       {.name = "shape", .get = get_shape},
                                       {.name = "strides", .get = get_strides},
                                       {.name = "read_only", .get = get_read_only},
                                       {.name = "shared", .get = get_shared},
                                       {.name = "backing", .get = get_backing},
                                       {.name = "has_format", .get = get_has_format},
                                       {.name = "device", .get = get_device},
                                       {.name = "on_gpu", .get = get_on_gpu},
                                       {.name = "row_major", .get = get_row_major},
                                       {.name = "__array_interface__", .get = get_array_interface},
                                       {0}};
    static PyMethodDef methods[] = {{"__dlpack__", (PyCFunction)(void (*)(void))tensor_to_dlpack,
                                     METH_VARARGS | METH_KEYWORDS, NULL},
                                    {"__dlpack_device__", tensor_dlpack_device, METH_NOARGS, NULL},
                                    {"clone", clone_tensor, METH_O, NULL},
                                    {0}};
    static PyType_Slot slots[] = {{Py_tp_dealloc, dealloc},
                                  {Py_tp_getset, properties},
                                  {Py_tp_methods, methods},
                                  {Py_bf_getbuffer, get_buffer},
                                  {0}};
    static PyType_Spec spec = {"pytdict._core.Tensor", sizeof(py_tensor), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    static PyMethodDef functions[] = {{"from_buffer", from_buffer, METH_VARARGS, NULL},
                                      {"from_dlpack", tensor_from_dlpack, METH_VARARGS, NULL},
                                      {0}};
    return add_type(module, &spec, &tensor_type) || PyModule_AddFunctions(module, functions);
}
