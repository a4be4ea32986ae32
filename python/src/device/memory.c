/* memory.h: devices by name, and their budgets. Any of these calls may load the CUDA driver, so
 * they release the GIL. */
#include "dict/dict.h"
#include "tensor/watch.h"

static PyObject *cuda_count(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    PyThreadState *released = PyEval_SaveThread();
    int count = tdict_cuda_count();
    PyEval_RestoreThread(released);
    return PyLong_FromLong(count);
}

static PyObject *fast_device(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    PyThreadState *released = PyEval_SaveThread();
    tdict_device device = tdict_fast_device();
    PyEval_RestoreThread(released);
    return name_of(device);
}

static PyObject *device_name(PyObject *Py_UNUSED(module), PyObject *name)
{
    tdict_device device;
    return to_device(name, &device) ? name_of(device) : NULL;
}

/* (device, host), of a dict or a tensor. */
static PyObject *usage(PyObject *Py_UNUSED(module), PyObject *object)
{
    tdict *td = NULL;
    if (Py_TYPE(object) != tensor_type && !to_dict(object, &td))
        return NULL;
    tdict_usage used = td ? tdict_usage_of(td) : tdict_tensor_usage(((py_tensor *)object)->tensor);
    return Py_BuildValue("ll", used.device, used.host);
}

static PyObject *set_fraction(PyObject *Py_UNUSED(module), PyObject *args)
{
    tdict_device device;
    double fraction;
    if (!PyArg_ParseTuple(args, "O&d", to_device, &device, &fraction))
        return NULL;
    return none_unless(WITHOUT_GIL(tdict_memory_set_fraction(device, fraction)));
}

static PyObject *set_total(PyObject *Py_UNUSED(module), PyObject *args)
{
    tdict_device device;
    int64_t bytes;
    int processes;
    if (!PyArg_ParseTuple(args, "O&li", to_device, &device, &bytes, &processes))
        return NULL;
    return none_unless(WITHOUT_GIL(tdict_memory_set_total(device, bytes, processes)));
}

static PyObject *set_cache_limit(PyObject *Py_UNUSED(module), PyObject *args)
{
    tdict_device device;
    int64_t bytes;
    if (!PyArg_ParseTuple(args, "O&l", to_device, &device, &bytes))
        return NULL;
    return none_unless(WITHOUT_GIL(tdict_memory_set_cache_limit(device, bytes)));
}

static PyObject *trim(PyObject *Py_UNUSED(module), PyObject *name)
{
    tdict_device device;
    return to_device(name, &device) ? none_unless(WITHOUT_GIL(tdict_memory_trim(device))) : NULL;
}

static PyObject *reset_peaks(PyObject *Py_UNUSED(module), PyObject *name)
{
    tdict_device device;
    return to_device(name, &device) ? none_unless(WITHOUT_GIL(tdict_memory_reset_peaks(device)))
                                    : NULL;
}

/* The fields of tdict_memory_info, in order. */
static PyObject *memory_info(PyObject *Py_UNUSED(module), PyObject *name)
{
    tdict_device device;
    tdict_memory_info it = {.struct_size = sizeof it};
    if (!to_device(name, &device))
        return NULL;
    tdict_status status = WITHOUT_GIL(tdict_memory_info_of(device, &it));
    if (status)
        return raise_status(status);
    return Py_BuildValue("llllllllllllllllN", it.capacity, it.requested, it.live, it.pending,
                         it.cached, it.reserved, it.peak_requested, it.peak_live, it.peak_reserved,
                         it.allocations, it.releases, it.copies, it.kernels, it.staged,
                         it.pinned_in_place, it.refusals, text_or_none(it.refusal));
}

int add_memory(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"cuda_count", cuda_count, METH_NOARGS, NULL},
        {"fast_device", fast_device, METH_NOARGS, NULL},
        {"device_name", device_name, METH_O, NULL},
        {"usage", usage, METH_O, NULL},
        {"set_fraction", set_fraction, METH_VARARGS, NULL},
        {"set_total", set_total, METH_VARARGS, NULL},
        {"set_cache_limit", set_cache_limit, METH_VARARGS, NULL},
        {"watch", (PyCFunction)(void (*)(void))watch_array, METH_FASTCALL, NULL},
        {"trim", trim, METH_O, NULL},
        {"reset_peaks", reset_peaks, METH_O, NULL},
        {"memory_info", memory_info, METH_O, NULL},
        {0}};
    return PyModule_AddFunctions(module, functions);
}
