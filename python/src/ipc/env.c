/* The binding of tdict/env_pool.h. */
#include "workers.h"

static const char capsule_name[] = "pytdict._core.env";

static void release_env(PyObject *capsule)
{
    tdict_env_release(PyCapsule_GetPointer(capsule, capsule_name));
}

/* A float, or the bytes of one for each element. */
static PyObject *bound_of(double scalar, const double *each, tdict_shape shape)
{
    Py_ssize_t bytes = numel_of(shape.rank, shape.dims) * (Py_ssize_t)sizeof *each;
    return each ? PyBytes_FromStringAndSize((const char *)each, bytes) : PyFloat_FromDouble(scalar);
}

/* (name, dtype, shape, discrete, low, high) for each. */
static PyObject *spaces_of(const tdict_space *spaces)
{
    size_t count = 0;
    while (count < TDICT_MAX_SPACES && spaces[count].dtype)
        count++;
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (const tdict_space *it = spaces; list && it < spaces + count; it++) {
        tdict_shape shape = {0, it->shape};
        while (shape.rank < TDICT_MAX_SPACE_RANK && it->shape[shape.rank])
            shape.rank++;
        put_item(&list, (size_t)(it - spaces),
                 Py_BuildValue("zsNNNN", it->name, tdict_dtype_name(it->dtype), tuple_of(shape),
                               PyBool_FromLong(it->discrete), bound_of(it->low, it->lows, shape),
                               bound_of(it->high, it->highs, shape)));
    }
    return list;
}

/* load_env(path as bytes) gives the definition, and its observation, action and info spaces. */
static PyObject *load_env(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *path;
    tdict_env *env = NULL;
    if (!PyArg_ParseTuple(args, "y", &path))
        return NULL;
    tdict_status status = WAIT(NULL, NULL, 0, tdict_env_load(path, &env));
    return !env ? raise_status(status)
                : Py_BuildValue("NNNN", PyCapsule_New(env, capsule_name, release_env),
                                spaces_of(env->observation), spaces_of(env->action),
                                spaces_of(env->info));
}

/* env_pool(env, count, workers, autoreset, seed, config) gives the pool and its dict. */
static PyObject *env_pool(PyObject *Py_UNUSED(module), PyObject *args)
{
    tdict_env_pool_opts opts = {.struct_size = sizeof opts};
    PyObject *capsule;
    int64_t count;
    const tdict_env *env;
    if (!PyArg_ParseTuple(args, "Oliiks", &capsule, &count, &opts.workers, &opts.autoreset,
                          &opts.seed, &opts.config) ||
        !(env = PyCapsule_GetPointer(capsule, capsule_name)))
        return NULL;
    py_workers *self = pool_object_new(capsule);
    tdict *data = NULL;
    tdict_pool *pool = NULL;
    if (!self)
        return NULL;
    tdict_status status =
        WAIT(NULL, NULL, 0, tdict_env_pool_new(env, count, &opts, TDICT_FOREVER, &data, &pool));
    self->handle = pool;
    if (workers_end_call(self, status))
        return Py_BuildValue("NN", self, wrap_dict(data));
    tdict_release(data);
    Py_DECREF(self);
    return NULL;
}

int add_env(PyObject *module)
{
    static PyMethodDef functions[] = {{"load_env", load_env, METH_VARARGS, NULL},
                                      {"env_pool", env_pool, METH_VARARGS, NULL},
                                      {0}};
    return PyModule_AddFunctions(module, functions);
}
