#include "replay/window_arguments.h"

enum { KEYS_IN_WINDOW = 4 };

int to_marks(PyObject *object, marks_argument *out)
{
    return PyArg_ParseTuple(object, "O&O&O&O&", to_key_or_root, &out->episode, to_key_or_root,
                            &out->done, to_key_or_root, &out->terminated, to_key_or_root,
                            &out->truncated);
}

static bool read_window(PyObject *object, key_argument keys[KEYS_IN_WINDOW], tdict_window *out)
{
    int next;
    if (!PyArg_ParseTuple(object, "O&O&llpiO&O&", to_key, &keys[0], to_key_or_root, &keys[1],
                          &out->start, &out->length, &next, &out->padding, to_key_or_root, &keys[2],
                          to_key_or_root, &keys[3]))
        return false;
    out->key = keys[0].key;
    out->source = keys[1].key;
    out->mask_key = keys[2].key;
    out->next_source = keys[3].key;
    out->next = next;
    return true;
}

int to_windows(PyObject *object, windows_argument *out)
{
    static const tdict_key no_keys[1];
    tdict_window_opts *opts = &out->opts;
    PyObject *windows, *reward, *discount, *next_keys;
    if (object == Py_None)
        return true;
    if (!PyArg_ParseTuple(object, "O!ldOOO", &PyTuple_Type, &windows, &opts->n_step, &opts->gamma,
                          &reward, &discount, &next_keys))
        return false;
    size_t count = (size_t)PyTuple_Size(windows);
    out->windows = calloc(count + 1, sizeof *out->windows);
    out->keys = malloc((2 + count * KEYS_IN_WINDOW) * sizeof *out->keys);
    if (!out->windows || !out->keys)
        return PyErr_NoMemory(), false;
    for (size_t i = 0; i < count; i++)
        if (!read_window(PyTuple_GetItem(windows, (Py_ssize_t)i),
                         &out->keys[2 + i * KEYS_IN_WINDOW], &out->windows[i]))
            return false;
    if (!to_key_or_root(reward, &out->keys[0]) || !to_key_or_root(discount, &out->keys[1]) ||
        (next_keys != Py_None && !to_keys(next_keys, &out->next_keys)))
        return false;
    opts->struct_size = sizeof *opts;
    opts->windows = out->windows;
    opts->window_count = count;
    opts->reward_key = out->keys[0].key;
    opts->discount_key = out->keys[1].key;
    opts->next_key_count = out->next_keys.count;
    opts->next_keys = next_keys == Py_None   ? NULL
                      : out->next_keys.count ? out->next_keys.keys
                                             : no_keys;
    out->given = opts;
    return true;
}

void free_windows(windows_argument *windows)
{
    free(windows->windows);
    free(windows->keys);
    free_keys(&windows->next_keys);
}
