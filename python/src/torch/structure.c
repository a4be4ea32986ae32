/* Making dicts from Python objects, and the reverse. Nothing here reads a tensor's values. */
#include "torch.h"

/* Fill `td`, or else a new dict, from a Python dict. */
static PyObject *build(PyObject *td, PyObject *source, node level, int depth)
{
    OWNED PyObject *entries = depth < TDICT_MAX_DEPTH ? PyDict_Copy(source) : NULL;
    PyObject *key, *value;
    if (!(level.entries = entries))
        return NULL;
    for (Py_ssize_t at = 0; PyDict_Next(entries, &at, &key, &value);) {
        if (!PyUnicode_CheckExact(key))
            return NULL;
        if (PyDict_CheckExact(value)) {
            OWNED PyObject *child = build(NULL, value, level, depth + 1);
            if (!child || PyDict_SetItem(entries, key, child))
                return NULL;
        } else if (!is_entry_for(value, &level, depth)) {
            return NULL;
        }
    }
    if (!td)
        return new_node(&level);
    return fill_node(td, &level) ? Py_NewRef(td) : NULL;
}

/* torch_init(td, source, batch_size, device) */
static FAST_CALL(init)
{
    EXPECT_ARGUMENTS(4);
    OWNED PyObject *size = (PyObject *)Py_TYPE(args[2]) == torch.size
                               ? Py_NewRef(args[2])
                               : PyObject_CallFunctionObjArgs(torch.size, args[2], NULL);
    node level = {.batch_size = size, .device = args[3], .names = Py_None};
    return or_decline(size ? build(args[0], args[1], level, 0) : NULL);
}

/* torch_new(entries, batch_size, device, names): unchecked, but no entry may be a Python dict. */
static FAST_CALL(new_unchecked)
{
    EXPECT_ARGUMENTS(4);
    OWNED PyObject *entries = PyDict_Copy(args[0]);
    PyObject *value;
    for (Py_ssize_t at = 0; entries && PyDict_Next(entries, &at, NULL, &value);)
        if (PyDict_Check(value))
            Py_RETURN_NONE;
    return or_decline(entries ? new_node(&(node){entries, args[1], args[2], args[3]}) : NULL);
}

enum { KEYS = 1, VALUES = 2, ITEMS = KEYS | VALUES };

static PyObject *path_to(PyObject *prefix, PyObject *key)
{
    PyObject *last = PyTuple_Pack(1, key);
    if (!prefix || !last)
        return last;
    PyObject *path = PySequence_Concat(prefix, last);
    Py_DECREF(last);
    return path;
}

static bool flatten(PyObject *td, PyObject *prefix, long what, PyObject *list, int depth)
{
    OWNED PyObject *entries = entries_of(td, depth);
    PyObject *key, *value;
    for (Py_ssize_t at = 0; entries && PyDict_Next(entries, &at, &key, &value);) {
        bool is_leaf = is_plain(value);
        OWNED PyObject *path =
            what & KEYS && (prefix || !is_leaf) ? path_to(prefix, key) : Py_NewRef(key);
        if (!path || (!is_leaf && !flatten(value, path, what, list, depth + 1)))
            return false;
        if (!is_leaf)
            continue;
        OWNED PyObject *item =
            what == ITEMS ? PyTuple_Pack(2, path, value) : Py_NewRef(what == KEYS ? path : value);
        if (!item || PyList_Append(list, item))
            return false;
    }
    return entries;
}

/* torch_leaves(td, what): a list of every leaf's key (1), value (2), or both (3). */
static FAST_CALL(leaves)
{
    EXPECT_ARGUMENTS(2);
    PyObject *list = PyList_New(0);
    if (list && !flatten(args[0], NULL, PyLong_AsLong(args[1]), list, 0))
        Py_CLEAR(list);
    return or_decline(list);
}

static bool line_up(PyObject *td, PyObject *other, PyObject *list, int depth)
{
    OWNED PyObject *ours = entries_of(td, depth);
    OWNED PyObject *theirs = ours ? entries_of(other, depth) : NULL;
    if (!theirs || PyDict_Size(ours) != PyDict_Size(theirs))
        return false;
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(ours, &at, &key, &value);) {
        PyObject *match = PyDict_GetItem(theirs, key);
        if (!match || (is_plain(value) ? !is_plain(match) || PyList_Append(list, match)
                                       : !line_up(value, match, list, depth + 1)))
            return false;
    }
    return true;
}

/* torch_leaves_like(td, other): the leaves of `other`, which has the same keys, in `td`'s order. */
static FAST_CALL(leaves_like)
{
    EXPECT_ARGUMENTS(2);
    PyObject *list = PyList_New(0);
    if (list && !line_up(args[0], args[1], list, 0))
        Py_CLEAR(list);
    return or_decline(list);
}

static PyObject *nest(PyObject *td, int depth)
{
    OWNED PyObject *entries = entries_of(td, depth);
    OWNED PyObject *result = entries ? PyDict_Copy(entries) : NULL;
    PyObject *key, *value;
    for (Py_ssize_t at = 0; result && PyDict_Next(result, &at, &key, &value);) {
        if (is_plain(value))
            continue;
        OWNED PyObject *child = nest(value, depth + 1);
        if (!child || PyDict_SetItem(result, key, child))
            return NULL;
    }
    return Py_XNewRef(result);
}

/* torch_to_dict(td) */
static FAST_CALL(to_dict)
{
    EXPECT_ARGUMENTS(1);
    return or_decline(nest(args[0], 0));
}

static PyObject *same_leaf(PyObject *leaf, const node *Py_UNUSED(level), void *Py_UNUSED(context))
{
    return Py_NewRef(leaf);
}

/* torch_copy(td): new levels over the same tensors. */
static FAST_CALL(copy)
{
    EXPECT_ARGUMENTS(1);
    return or_decline(rebuild(args[0], NULL, same_leaf, NULL, 0));
}

typedef struct refill {
    PyObject *leaves, *device;
} refill;

static PyObject *next_leaf(PyObject *Py_UNUSED(leaf), const node *level, void *context)
{
    const refill *self = context;
    if (self->device != Py_Ellipsis &&
        PyObject_RichCompareBool(level->device, self->device, Py_EQ) != 1)
        return NULL;
    PyObject *next = PyIter_Next(self->leaves);
    if (next && !fits(next, level->batch_size, level->device))
        Py_CLEAR(next);
    return next;
}

static bool has_empty_level(PyObject *td, int depth)
{
    OWNED PyObject *entries = entries_of(td, depth);
    PyObject *value;
    for (Py_ssize_t at = 0; entries && PyDict_Next(entries, &at, NULL, &value);)
        if (is_dense(value) && has_empty_level(value, depth + 1))
            return true;
    return !entries || !PyDict_Size(entries);
}

/* torch_with_leaves(td, leaves, device): the reverse of torch_leaves(), if every level is on that
 * device or it is `...`. tensordict's methods differ in what they make of an empty level. */
static FAST_CALL(with_leaves)
{
    EXPECT_ARGUMENTS(3);
    OWNED PyObject *iterator = has_empty_level(args[0], 0) ? NULL : PyObject_GetIter(args[1]);
    return or_decline(iterator ? rebuild(args[0], NULL, next_leaf, &(refill){iterator, args[2]}, 0)
                               : NULL);
}

/* torch_is_only_in(entries, key): whether nothing else refers to that entry. */
static FAST_CALL(is_only_in)
{
    EXPECT_ARGUMENTS(2);
    PyObject *value = PyDict_GetItem(args[0], args[1]);
    return PyBool_FromLong(value && Py_REFCNT(value) == 1);
}

PyMethodDef structure_functions[] = {FAST_METHOD("init", init),
                                     FAST_METHOD("new", new_unchecked),
                                     FAST_METHOD("leaves", leaves),
                                     FAST_METHOD("leaves_like", leaves_like),
                                     FAST_METHOD("to_dict", to_dict),
                                     FAST_METHOD("copy", copy),
                                     FAST_METHOD("with_leaves", with_leaves),
                                     FAST_METHOD("is_only_in", is_only_in),
                                     {0}};
