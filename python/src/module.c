/* The module itself, its errors, and what all its types share. */
#include "tensor/tensor.h"

#include <errno.h>

#include <sys/mman.h>

/* Builds the exception for a status, a message and an errno. */
static PyObject *make_error;

void set_error(tdict_status status, const char *message)
{
    int os_error = errno;
    if (PyErr_Occurred())
        return;
    OWNED PyObject *error =
        PyObject_CallFunction(make_error, "syi", tdict_status_name(status), message, os_error);
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
}

PyObject *raise_status(tdict_status status)
{
    set_error(status, tdict_last_error());
    run_deferred_releases();
    return NULL;
}

PyObject *none_unless(tdict_status status)
{
    if (status || PyErr_Occurred())
        return raise_status(status);
    run_deferred_releases();
    Py_RETURN_NONE;
}

PyObject *text_or_none(const char *text)
{
    return text ? PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace")
                : Py_NewRef(Py_None);
}

PyObject *take_string(char *text)
{
    PyObject *string = text_or_none(text);
    tdict_string_free(text);
    return string;
}

PyObject *tuple_of(tdict_shape shape)
{
    PyObject *tuple = PyTuple_New(shape.rank);
    for (int d = 0; tuple && d < shape.rank; d++) {
        PyObject *length = PyLong_FromLongLong(shape.dims[d]);
        if (!length || PyTuple_SetItem(tuple, d, length))
            Py_CLEAR(tuple);
    }
    return tuple;
}

PyObject *name_of(tdict_device device)
{
    /* Setting a key asks for this one. */
    static PyObject *cpu;
    if (device.type != TDICT_CPU)
        return PyUnicode_FromString(tdict_device_name(device));
    return Py_XNewRef(cpu ? cpu : (cpu = PyUnicode_InternFromString("cpu")));
}

bool put_item(PyObject **list, size_t position, PyObject *item)
{
    if (!item || PyList_SetItem(*list, (Py_ssize_t)position, item))
        Py_CLEAR(*list);
    return *list;
}

int add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **out)
{
    *out = (PyTypeObject *)PyType_FromSpec(spec);
    return *out ? PyModule_AddType(module, *out) : -1;
}

void free_object(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
    run_deferred_releases();
}

static PyObject *set_threads(PyObject *Py_UNUSED(module), PyObject *args)
{
    int count;
    return PyArg_ParseTuple(args, "i", &count) ? none_unless(tdict_set_threads(count)) : NULL;
}

static PyObject *threads(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyLong_FromLong(tdict_threads());
}

static PyObject *cpu_quota(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyLong_FromLong(tdict_cpu_quota());
}

static void list_segment(const tdict_segment_info *segment, void *list)
{
    if (PyErr_Occurred())
        return;
    OWNED PyObject *item =
        Py_BuildValue("NLN", PyUnicode_DecodeFSDefault(segment->name), (long long)segment->bytes,
                      PyBool_FromLong(segment->in_use));
    if (item)
        PyList_Append(list, item);
}

/* A Python that was built against an old glibc has no os.memfd_create(). */
static PyObject *new_memfd(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    int fd = memfd_create("pytdict", MFD_CLOEXEC);
    return fd < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(fd);
}

/* fetch_add(buffer, count), on an int64 that processes share. */
static PyObject *fetch_add(PyObject *Py_UNUSED(module), PyObject *args)
{
    CLEANUP(PyBuffer_Release) Py_buffer word = {0};
    int64_t count;
    if (!PyArg_ParseTuple(args, "w*l", &word, &count))
        return NULL;
    return PyLong_FromLong(__atomic_fetch_add((int64_t *)word.buf, count, __ATOMIC_SEQ_CST));
}

static PyObject *shm_list(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    OWNED PyObject *list = PyList_New(0);
    OWNED PyObject *listed = list ? none_unless(tdict_shm_list(list_segment, list)) : NULL;
    return listed ? Py_NewRef(list) : NULL;
}

static PyObject *shm_sweep(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    size_t removed;
    tdict_status status = tdict_shm_sweep(&removed);
    return status ? raise_status(status) : PyLong_FromSize_t(removed);
}

static int add_constants(PyObject *module)
{
#define CONSTANT(name)                                                                             \
    {                                                                                              \
#name, TDICT_##name                                                                        \
    }
    /* clang-format off */
    static const struct {
        const char *name;
        long value;
    } constants[] = {
        CONSTANT(SKIP_MISSING), CONSTANT(INCLUDE_NESTED), CONSTANT(LEAVES_ONLY), CONSTANT(REPLACE),
        CONSTANT(NO_REPLACE), CONSTANT(NO_SHUFFLE), CONSTANT(DROP_LAST),
        CONSTANT(SPARSE), CONSTANT(SKIP_PICKLES), CONSTANT(VERIFY), CONSTANT(STRUCTURE_ONLY), CONSTANT(DEFLATE),
        CONSTANT(AS_RAGGED), CONSTANT(ALIGN),
        CONSTANT(HEAP), CONSTANT(SHM), CONSTANT(FILE), CONSTANT(PINNED), CONSTANT(DEVICE),
        CONSTANT(MIXED),
        CONSTANT(READ_ONLY), CONSTANT(COPY_ON_WRITE), CONSTANT(READ_WRITE),
        CONSTANT(DENSE), CONSTANT(SUB_DICT), CONSTANT(LAZY_STACK),
        CONSTANT(LEAF), CONSTANT(NESTED), CONSTANT(NON_TENSOR),
        CONSTANT(SAMPLE_DEFAULT), CONSTANT(SAMPLE_UNIFORM), CONSTANT(SAMPLE_WITHOUT_REPLACEMENT),
        CONSTANT(SAMPLE_PRIORITIZED), CONSTANT(SAMPLE_SLICES), CONSTANT(SAMPLE_PRIORITIZED_SLICES),
        CONSTANT(SAMPLE_EPISODES), CONSTANT(PAD_REPEAT), CONSTANT(PAD_ZEROS), CONSTANT(BY_ID),
        CONSTANT(ALL_DIMS), CONSTANT(ALL_WORKERS), CONSTANT(MAX_WORKERS),
        CONSTANT(ENV_STEP), CONSTANT(ENV_RESET), CONSTANT(ENV_SELECTED), CONSTANT(ENV_CLOSE),
        CONSTANT(AUTORESET_NEXT_STEP), CONSTANT(AUTORESET_SAME_STEP), CONSTANT(AUTORESET_DISABLED),
    };
    /* clang-format on */
    for (size_t i = 0; i < COUNT(constants); i++)
        if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value))
            return -1;
    return PyModule_AddStringConstant(module, "VERSION", tdict_version());
}

PyMODINIT_FUNC PyInit__core(void);

PyMODINIT_FUNC PyInit__core(void)
{
    static PyMethodDef functions[] = {{"set_threads", set_threads, METH_VARARGS, NULL},
                                      {"threads", threads, METH_NOARGS, NULL},
                                      {"memfd", new_memfd, METH_NOARGS, NULL},
                                      {"fetch_add", fetch_add, METH_VARARGS, NULL},
                                      {"shm_list", shm_list, METH_NOARGS, NULL},
                                      {"shm_sweep", shm_sweep, METH_NOARGS, NULL},
                                      {"cpu_quota", cpu_quota, METH_NOARGS, NULL},
                                      {0}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "pytdict._core", .m_size = -1,
                                     .m_methods = functions};
    static int (*const parts[])(PyObject *) = {
        add_constants, add_tensor,        add_dict,   add_files, add_task,   add_pool,
        add_board,     add_replay,        add_loader, add_feed,  add_memory, add_transfer,
        add_stateful,  add_optimizer,     add_cache,  add_bag,   add_queue,  add_plain,
        add_torch,     add_extension_api, add_env};
    /* Such a Python loads the module, though its objects are laid out differently. */
    if (strstr(Py_GetVersion(), "free-threading")) {
        PyErr_SetString(PyExc_ImportError, "pytdict does not run on a free-threaded Python; use "
                                           "the ordinary build of this version");
        return NULL;
    }
    OWNED PyObject *errors = PyImport_ImportModule("pytdict._errors");
    make_error = errors ? PyObject_GetAttrString(errors, "from_status") : NULL;
    /* The interpreter does not release every object when it ends. */
    Py_AtExit(tdict_shm_remove_own_names);
    PyObject *module = make_error ? PyModule_Create(&definition) : NULL;
    for (size_t i = 0; module && i < COUNT(parts); i++)
        if (parts[i](module))
            Py_CLEAR(module);
    return module;
}
