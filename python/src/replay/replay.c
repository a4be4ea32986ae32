/* replay.h. Ids are buffers of int64, and weights and priorities buffers of float32. */
#include "dict/dict.h"
#include "handles.h"
#include "replay/sample_plan.h"
#include "replay/window_arguments.h"

typedef struct py_replay {
    PyObject_HEAD
    tdict_replay *replay;
    bool uses_gpu;
} py_replay;

static PyTypeObject *replay_type;

static tdict_replay *replay_of(PyObject *self)
{
    return ((py_replay *)self)->replay;
}

/* For WORK(), if the call is quick unless it waits for a GPU. */
static int64_t cost_of_call(PyObject *self)
{
    return ((py_replay *)self)->uses_gpu ? ALWAYS_LARGE : 0;
}

int to_replay(PyObject *object, tdict_replay **out)
{
    if (Py_TYPE(object) != replay_type)
        return PyErr_Format(PyExc_TypeError, "expected a replay buffer, not %R", Py_TYPE(object)),
               false;
    *out = replay_of(object);
    return true;
}

int to_replay_for_gpu(PyObject *object, tdict_replay **out)
{
    if (!to_replay(object, out))
        return false;
    ((py_replay *)object)->uses_gpu = true;
    return true;
}

static PyObject *replay_unless(tdict_status status, tdict_replay **made)
{
    if (status)
        return raise_status(status);
    py_replay *self = PyObject_New(py_replay, replay_type);
    if (!self)
        return tdict_replay_release(*made), NULL;
    self->replay = *made;
    self->uses_gpu = tdict_replay_device(*made).type == TDICT_CUDA;
    return (PyObject *)self;
}

static void dealloc(PyObject *self)
{
    /* It may wait for the disk. */
    PyThreadState *released = PyEval_SaveThread();
    tdict_replay_release(replay_of(self));
    PyEval_RestoreThread(released);
    free_object(self);
}

typedef struct stacks_argument {
    size_t count;
    tdict_frame_stack stacks[TDICT_MAX_FRAME_STACKS];
    key_argument keys[TDICT_MAX_FRAME_STACKS][2];
} stacks_argument;

/* A tuple of (key, next_key, dim, frames). */
static int to_stacks(PyObject *object, stacks_argument *out)
{
    Py_ssize_t count = PyTuple_Size(object);
    if (count > TDICT_MAX_FRAME_STACKS)
        return PyErr_Format(PyExc_ValueError, "a buffer has at most %d frame stacks",
                            TDICT_MAX_FRAME_STACKS),
               false;
    for (out->count = 0; (Py_ssize_t)out->count < count; out->count++) {
        tdict_frame_stack *stack = &out->stacks[out->count];
        key_argument *keys = out->keys[out->count];
        if (!PyArg_ParseTuple(PyTuple_GetItem(object, (Py_ssize_t)out->count), "O&O&ii", to_key,
                              &keys[0], to_key_or_root, &keys[1], &stack->dim, &stack->frames))
            return false;
        stack->key = keys[0].key;
        stack->next_key = keys[1].key;
    }
    return count >= 0;
}

/* new_replay(model, capacity, place, seed, alpha, eps, marks, stacks, min_size, samples_per_insert,
 * tolerance) */
static PyObject *new_replay(PyObject *Py_UNUSED(module), PyObject *args)
{
    tdict *model;
    int64_t capacity;
    tdict_place place;
    marks_argument marks;
    stacks_argument stacks;
    tdict_replay_opts opts = {.struct_size = sizeof opts};
    if (!PyArg_ParseTuple(args, "O&lO&kddO&O&ldd", to_dict, &model, &capacity, to_place, &place,
                          &opts.seed, &opts.alpha, &opts.eps, to_marks, &marks, to_stacks, &stacks,
                          &opts.min_size, &opts.samples_per_insert, &opts.tolerance))
        return NULL;
    SET_MARKS(opts, marks);
    opts.stacks = stacks.count ? stacks.stacks : NULL;
    opts.stack_count = stacks.count;
    tdict_replay *out = NULL;
    return replay_unless(
        WORK(ALWAYS_LARGE, &model, 1, tdict_replay_new(model, capacity, &place, &opts, &out)),
        &out);
}

/* attach_replay(name or None, fd) */
static PyObject *attach_replay(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *name;
    int fd;
    tdict_replay *out = NULL;
    if (!PyArg_ParseTuple(args, "zi", &name, &fd))
        return NULL;
    return replay_unless(name ? tdict_replay_attach(name, &out) : tdict_replay_attach_fd(fd, &out),
                         &out);
}

/* open_replay(path, place): without a place, it carries on in the file. */
static PyObject *open_replay(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *path;
    tdict_place place = {0};
    tdict_replay *out = NULL;
    if (!PyArg_ParseTuple(args, "y|O&", &path, to_place, &place))
        return NULL;
    return replay_unless(WITHOUT_GIL(place.struct_size ? tdict_replay_load(path, &place, &out)
                                                       : tdict_replay_open(path, &out)),
                         &out);
}

/* import_replay(path, place, seed, episode_key, done_key) */
static PyObject *import_replay(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *path;
    tdict_place place;
    key_argument episode, done;
    tdict_replay_opts opts = {.struct_size = sizeof opts};
    if (!PyArg_ParseTuple(args, "yO&kO&O&", &path, to_place, &place, &opts.seed, to_key_or_root,
                          &episode, to_key_or_root, &done))
        return NULL;
    opts.episode_key = episode.key;
    opts.done_key = done.key;
    tdict_replay *out = NULL;
    return replay_unless(WITHOUT_GIL(tdict_replay_import(path, &place, &opts, &out)), &out);
}

static bool has_room(const Py_buffer *buffer, size_t item_size, int64_t count)
{
    if (buffer->buf && buffer->len / (Py_ssize_t)item_size < count)
        return PyErr_Format(PyExc_ValueError, "an array is too short for %ld rows", count);
    return true;
}

static int64_t rows_of(const tdict *td, int dims)
{
    tdict_shape batch = tdict_batch_size(td);
    int64_t rows = 1;
    for (int d = 0; d < dims && d < batch.rank; d++)
        rows *= batch.dims[d];
    return rows;
}

/* extend(rows, ids, timeout[, source, priorities, stream]). With no ids it adds one row, and
 * returns its id. */
static PyObject *extend(PyObject *self, PyObject *args)
{
    tdict_replay *replay = replay_of(self);
    tdict *rows;
    BUFFER_ARGUMENT(ids);
    BUFFER_ARGUMENT(priorities);
    double timeout;
    PyObject *given = Py_None, *queued = Py_None;
    void *stream = NULL;
    if (!PyArg_ParseTuple(args, "O&O&O&|OO&O", to_dict, &rows, to_output, &ids, to_timeout,
                          &timeout, &given, to_output, &priorities, &queued) ||
        (queued != Py_None && !to_stream(queued, &stream)))
        return NULL;
    int64_t id = -1, source = given == Py_None ? 0 : PyLong_AsLongLong(given);
    if (source == -1 && PyErr_Occurred())
        return NULL;
    if (given != Py_None && !tdict_replay_has_episodes(replay))
        return PyErr_Format(PyExc_ValueError,
                            "source has no effect, as the buffer has no episodes");
    int dims = tdict_batch_size(rows).rank - tdict_batch_size(tdict_replay_data(replay)).rank + 1;
    if (!has_room(&ids, sizeof id, rows_of(rows, dims)) ||
        !has_room(&priorities, sizeof(float), rows_of(rows, dims)))
        return NULL;
    const tdict_extend_opts opts = {sizeof opts, given == Py_None ? NULL : &source, priorities.buf};
    tdict_status status =
        WAIT(NULL, &rows, 1,
             queued != Py_None ? tdict_replay_extend_async(replay, rows, &opts, ids.buf, stream)
             : ids.obj         ? tdict_replay_extend_with(replay, rows, &opts, timeout, ids.buf)
                               : tdict_replay_add(replay, rows, timeout, &id));
    return status ? raise_status(status) : PyLong_FromLongLong(id);
}

/* new_batch(shape, sampler, mask_key, windows[, place]) */
static PyObject *new_batch(PyObject *self, PyObject *args)
{
    tdict_sample_opts opts = {.struct_size = sizeof opts};
    shape_argument shape;
    key_argument mask;
    WINDOWS_ARGUMENT(windows);
    tdict_place place = {0};
    if (!PyArg_ParseTuple(args, "O&iO&O&|O&", to_shape, &shape, &opts.sampler, to_key_or_root,
                          &mask, to_windows, &windows, to_place, &place))
        return NULL;
    opts.mask_key = mask.key;
    opts.windows = windows.given;
    tdict *out;
    return dict_unless(tdict_replay_new_batch(replay_of(self), shape.shape,
                                              place.struct_size ? &place : NULL, &opts, &out),
                       &out);
}

/* sample(out, dims, sampler, mask_key, windows, flags, min_size, seed, beta, ids, weights,
 * drop_last, timeout) gives (count, epoch). */
static PyObject *sample(PyObject *self, PyObject *args)
{
    tdict_replay *replay = replay_of(self);
    tdict *out;
    int64_t count = -1, epoch = 0;
    tdict_sample_opts opts = {.struct_size = sizeof opts, .epoch = &epoch};
    key_argument mask;
    WINDOWS_ARGUMENT(windows);
    BUFFER_ARGUMENT(ids);
    BUFFER_ARGUMENT(weights);
    int dims, drop_last;
    double timeout;
    if (!PyArg_ParseTuple(args, "O&iiO&O&IlkdO&O&pO&", to_dict, &out, &dims, &opts.sampler,
                          to_key_or_root, &mask, to_windows, &windows, &opts.flags, &opts.min_size,
                          &opts.seed, &opts.beta, to_output, &ids, to_output, &weights, &drop_last,
                          to_timeout, &timeout))
        return NULL;
    int64_t rows = rows_of(out, dims);
    if (!has_room(&ids, sizeof *opts.ids, rows) || !has_room(&weights, sizeof *opts.weights, rows))
        return NULL;
    opts.mask_key = mask.key;
    opts.windows = windows.given;
    opts.ids = ids.buf;
    opts.weights = weights.buf;
    opts.count = drop_last ? NULL : &count;
    tdict_status status = WAIT(NULL, &out, 1, tdict_replay_sample(replay, out, &opts, timeout));
    return status ? raise_status(status) : Py_BuildValue("ll", drop_last ? rows : count, epoch);
}

/* read(positions, out, flags, ids, timeout) gives the count. */
static PyObject *read_rows(PyObject *self, PyObject *args)
{
    const tdict_replay *replay = replay_of(self);
    BUFFER_ARGUMENT(positions);
    BUFFER_ARGUMENT(ids);
    tdict *out;
    uint32_t flags;
    double timeout;
    int64_t count = 0;
    if (!PyArg_ParseTuple(args, "y*O&IO&O&", &positions, to_dict, &out, &flags, to_output, &ids,
                          to_timeout, &timeout) ||
        !has_room(&positions, sizeof count, rows_of(out, 1)) ||
        !has_room(&ids, sizeof count, rows_of(out, 1)))
        return NULL;
    tdict_status status =
        WAIT(NULL, NULL, 0,
             tdict_replay_read(replay, positions.buf, out, flags | TDICT_SKIP_MISSING, timeout,
                               ids.buf, &count));
    return status ? raise_status(status) : PyLong_FromLongLong(count);
}

/* write(positions, rows, flags, timeout) gives the count. */
static PyObject *write_rows(PyObject *self, PyObject *args)
{
    tdict_replay *replay = replay_of(self);
    BUFFER_ARGUMENT(positions);
    tdict *rows;
    uint32_t flags;
    double timeout;
    int64_t count = 0;
    if (!PyArg_ParseTuple(args, "y*O&IO&", &positions, to_dict, &rows, &flags, to_timeout,
                          &timeout) ||
        !has_room(&positions, sizeof count, rows_of(rows, 1)))
        return NULL;
    tdict_status status = WAIT(NULL, &rows, 1,
                               tdict_replay_write(replay, positions.buf, rows,
                                                  flags | TDICT_SKIP_MISSING, timeout, &count));
    return status ? raise_status(status) : PyLong_FromLongLong(count);
}

static PyObject *longest_episode(PyObject *self, PyObject *Py_UNUSED(args))
{
    return PyLong_FromLongLong(tdict_replay_longest_episode(replay_of(self)));
}

static PyObject *clear(PyObject *self, PyObject *Py_UNUSED(args))
{
    tdict_replay *replay = replay_of(self);
    return none_unless(WITHOUT_GIL(tdict_replay_clear(replay)));
}

static PyObject *restore(PyObject *self, PyObject *args)
{
    tdict_replay *replay = replay_of(self);
    const char *path;
    if (!PyArg_ParseTuple(args, "y", &path))
        return NULL;
    return none_unless(WITHOUT_GIL(tdict_replay_restore(replay, path)));
}

static PyObject *first_gap(PyObject *self, PyObject *Py_UNUSED(args))
{
    return PyLong_FromLongLong(tdict_replay_first_gap(replay_of(self)));
}

static PyObject *set_priorities(PyObject *self, PyObject *args)
{
    BUFFER_ARGUMENT(ids);
    BUFFER_ARGUMENT(priorities);
    if (!PyArg_ParseTuple(args, "y*y*", &ids, &priorities))
        return NULL;
    int64_t count = ids.len / (Py_ssize_t)sizeof(int64_t);
    if (!has_room(&priorities, sizeof(float), count))
        return NULL;
    tdict_replay *replay = replay_of(self);
    int64_t cost = cost_of_call(self);
    return none_unless(
        WORK(cost, NULL, 0, tdict_replay_set_priorities(replay, ids.buf, priorities.buf, count)));
}

/* get_priorities(ids, out) */
static PyObject *get_priorities(PyObject *self, PyObject *args)
{
    BUFFER_ARGUMENT(ids);
    BUFFER_ARGUMENT(priorities);
    if (!PyArg_ParseTuple(args, "y*O&", &ids, to_output, &priorities))
        return NULL;
    int64_t count = ids.len / (Py_ssize_t)sizeof(int64_t);
    if (!has_room(&priorities, sizeof(float), count))
        return NULL;
    tdict_replay *replay = replay_of(self);
    return none_unless(
        WITHOUT_GIL(tdict_replay_get_priorities(replay, ids.buf, priorities.buf, count)));
}

static PyObject *save(PyObject *self, PyObject *args)
{
    const tdict_replay *replay = replay_of(self);
    const char *path;
    if (!PyArg_ParseTuple(args, "y", &path))
        return NULL;
    return none_unless(WITHOUT_GIL(tdict_replay_save(replay, path, NULL)));
}

/* A view, so that nobody can change the buffer's own keys. */
static PyObject *view_of(const tdict *td)
{
    tdict *out;
    return dict_unless(tdict_index(td, TDICT_RANGE(0, TDICT_END), &out), &out);
}

static PyObject *data(PyObject *self, PyObject *Py_UNUSED(args))
{
    return view_of(tdict_replay_data(replay_of(self)));
}

static PyObject *data_without_stacks(PyObject *self, PyObject *Py_UNUSED(args))
{
    return view_of(tdict_replay_data_without_stacks(replay_of(self)));
}

/* (size, cursor, capacity, added) */
static PyObject *counts(PyObject *self, PyObject *Py_UNUSED(args))
{
    const tdict_replay *replay = replay_of(self);
    return Py_BuildValue("llll", tdict_replay_size(replay), tdict_replay_cursor(replay),
                         tdict_replay_capacity(replay), tdict_replay_added(replay));
}

/* It waits for a GPU. */
static PyObject *sampled(PyObject *self, PyObject *Py_UNUSED(args))
{
    const tdict_replay *replay = replay_of(self);
    int64_t rows = 0, cost = cost_of_call(self);
    tdict_status status = WORK(cost, NULL, 0, (rows = tdict_replay_sampled(replay), TDICT_OK));
    return status ? raise_status(status) : PyLong_FromLongLong(rows);
}

static PyObject *device(PyObject *self, PyObject *Py_UNUSED(args))
{
    return PyUnicode_FromString(tdict_device_name(tdict_replay_device(replay_of(self))));
}

static PyObject *descriptor(PyObject *self, PyObject *Py_UNUSED(args))
{
    return PyLong_FromLong(tdict_replay_fd(replay_of(self)));
}

int add_replay(PyObject *module)
{
    static PyMethodDef methods[] = {{"extend", extend, METH_VARARGS, NULL},
                                    {"sample", sample, METH_VARARGS, NULL},
                                    {"new_batch", new_batch, METH_VARARGS, NULL},
                                    {"read", read_rows, METH_VARARGS, NULL},
                                    {"write", write_rows, METH_VARARGS, NULL},
                                    {"longest_episode", longest_episode, METH_NOARGS, NULL},
                                    {"clear", clear, METH_NOARGS, NULL},
                                    {"restore", restore, METH_VARARGS, NULL},
                                    {"first_gap", first_gap, METH_NOARGS, NULL},
                                    {"set_priorities", set_priorities, METH_VARARGS, NULL},
                                    {"get_priorities", get_priorities, METH_VARARGS, NULL},
                                    {"data_without_stacks", data_without_stacks, METH_NOARGS, NULL},
                                    {"save", save, METH_VARARGS, NULL},
                                    {"data", data, METH_NOARGS, NULL},
                                    {"counts", counts, METH_NOARGS, NULL},
                                    {"sampled", sampled, METH_NOARGS, NULL},
                                    {"device", device, METH_NOARGS, NULL},
                                    {"fileno", descriptor, METH_NOARGS, NULL},
                                    {0}};
    static PyType_Slot slots[] = {{Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {"pytdict._core.Replay", sizeof(py_replay), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    static PyMethodDef functions[] = {{"new_replay", new_replay, METH_VARARGS, NULL},
                                      {"attach_replay", attach_replay, METH_VARARGS, NULL},
                                      {"open_replay", open_replay, METH_VARARGS, NULL},
                                      {"import_replay", import_replay, METH_VARARGS, NULL},
                                      {0}};
    return add_type(module, &spec, &replay_type) || PyModule_AddFunctions(module, functions) ||
           add_sample_plan(module);
}
