/* Reading, binding and choosing entries by key. */
#include "torch.h"

static PyObject *entry_of(PyObject *td, PyObject *key)
{
    PyObject *made = pending_entry(td, key);
    OWNED PyObject *entries = made || PyErr_Occurred() ? NULL : entries_of(td, 0);
    return entries ? Py_XNewRef(PyDict_GetItemWithError(entries, key)) : made;
}

/* The dense level that holds `*key`, which becomes its last part. */
static PyObject *holder_of(PyObject *td, PyObject **key)
{
    if (PyUnicode_CheckExact(*key))
        return Py_NewRef(td);
    Py_ssize_t parts = PyTuple_CheckExact(*key) ? PyTuple_Size(*key) : 0;
    PyObject *holder = parts ? Py_NewRef(td) : NULL, *path = *key;
    for (Py_ssize_t i = 0; holder; i++) {
        *key = PyTuple_GetItem(path, i);
        bool is_text = PyUnicode_CheckExact(*key);
        if (is_text && i == parts - 1)
            break;
        OWNED PyObject *outer = holder;
        holder = is_text ? entry_of(outer, *key) : NULL;
    }
    return holder;
}

/* A tensor, or a dense dict. */
static PyObject *entry_at(PyObject *td, PyObject *key)
{
    OWNED PyObject *holder = holder_of(td, &key);
    OWNED PyObject *value = holder ? entry_of(holder, key) : NULL;
    /* Decline a nested dict of locked rows: it learns who locks it only when the rows make all
     * their entries. */
    if (value && is_dense(value) && is_false(PyObject_GetAttr(holder, torch.is_locked)))
        return Py_NewRef(value);
    return value && is_plain(value) ? Py_NewRef(value) : NULL;
}

/* torch_get(td, key) */
static FAST_CALL(get)
{
    EXPECT_ARGUMENTS(2);
    return or_decline(entry_at(args[0], args[1]));
}

/* torch_index(td, item): `td[item]`. */
static FAST_CALL(get_item)
{
    EXPECT_ARGUMENTS(2);
    PyObject *td = args[0], *item = args[1];
    bool has_parts = PyTuple_CheckExact(item) && PyTuple_Size(item);
    if (PyUnicode_CheckExact(has_parts ? PyTuple_GetItem(item, 0) : item))
        return or_decline(entry_at(td, item));
    bool is_array = (PyObject *)Py_TYPE(item) == torch.tensor || PyList_CheckExact(item);
    return or_decline(is_array ? gather_rows(td, item) : view_rows(td, item));
}

static bool read_to_bind(PyObject *td, int depth, node *out)
{
    return read_node(td, depth, out) && is_false(PyObject_GetAttr(td, torch.is_locked)) &&
           !PyObject_HasAttr(td, torch.consolidated);
}

/* torch_set(td, key, tensor) */
static FAST_CALL(set)
{
    EXPECT_ARGUMENTS(3);
    PyObject *key = args[1];
    OWNED PyObject *holder = is_plain(args[2]) ? holder_of(args[0], &key) : NULL;
    NODE(level);
    bool done = holder && read_to_bind(holder, 0, &level) &&
                fits(args[2], level.batch_size, level.device) &&
                !PyDict_SetItem(level.entries, key, args[2]);
    return or_decline(done ? Py_NewRef(args[0]) : NULL);
}

/* A first pass checks, and a second binds. */
static bool merge(PyObject *td, PyObject *source, bool binds, int depth)
{
    NODE(into);
    NODE(from);
    bool is_checked = false; /* as an entry of the source */
    if (binds ? !(into.entries = entries_of(td, depth))
              : td == source || !read_to_bind(td, depth, &into))
        return false;
    if (PyDict_CheckExact(source)) {
        from.entries = Py_NewRef(source);
    } else if (binds) {
        if (!(from.entries = entries_of(source, depth)))
            return false;
    } else {
        if (!read_node(source, depth, &from) ||
            PyObject_RichCompareBool(from.batch_size, into.batch_size, Py_EQ) != 1)
            return false;
        is_checked = into.device == Py_None;
    }
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(from.entries, &at, &key, &value);) {
        if (!PyUnicode_CheckExact(key) || value == td)
            return false;
        bool is_leaf = is_plain(value), done;
        OWNED PyObject *old = is_leaf ? NULL : Py_XNewRef(PyDict_GetItem(into.entries, key));
        if (old)
            done = merge(old, value, binds, depth + 1);
        else if (binds)
            done = !PyDict_SetItem(into.entries, key, value);
        else
            done = (is_leaf && is_checked) || is_entry_for(value, &into, depth);
        if (!done)
            return false;
    }
    return true;
}

/* torch_update(td, source) */
static FAST_CALL(update)
{
    EXPECT_ARGUMENTS(2);
    bool done = merge(args[0], args[1], false, 0) && merge(args[0], args[1], true, 0);
    return or_decline(done ? Py_NewRef(args[0]) : NULL);
}

/* A level like `td`, with its entries or with none. */
static PyObject *level_like(PyObject *td, bool is_filled)
{
    NODE(from);
    NODE(made);
    if (!read_node(td, 0, &from) || !derive_node(&from, NULL, &made))
        return NULL;
    made.entries = is_filled ? PyDict_Copy(from.entries) : PyDict_New();
    return made.entries ? as_view_of(td, new_node(&made)) : NULL;
}

typedef enum choice { SELECT, SELECT_IF_THERE, EXCLUDE } choice;

/* Take `path[at:]` from `td` into `result`, or out of it. `result` gets its own copy of each level
 * on the path. */
static bool choose(PyObject *td, PyObject *result, PyObject *path, Py_ssize_t at, choice how)
{
    bool is_text = PyUnicode_CheckExact(path);
    PyObject *key = is_text ? path : PyTuple_GetItem(path, at);
    OWNED PyObject *from = key && PyUnicode_CheckExact(key) ? entries_of(td, (int)at) : NULL;
    OWNED PyObject *into = from ? entries_of(result, 0) : NULL;
    if (!into)
        return false;
    OWNED PyObject *value = Py_XNewRef(PyDict_GetItem(from, key));
    OWNED PyObject *chosen = Py_XNewRef(PyDict_GetItem(into, key));
    if (!value || (how == EXCLUDE && !chosen))
        return how != SELECT;
    if (is_text || at == PyTuple_Size(path) - 1) {
        if (how == EXCLUDE)
            return !PyDict_DelItem(into, key);
        return (!chosen || chosen == value) && !PyDict_SetItem(into, key, value);
    }
    if (chosen == (how == EXCLUDE ? value : NULL)) {
        Py_XDECREF(chosen);
        if (!(chosen = level_like(value, how == EXCLUDE)) || PyDict_SetItem(into, key, chosen))
            return false;
    }
    return chosen != value && choose(value, chosen, path, at + 1, how);
}

static PyObject *choose_all(PyObject *td, PyObject *keys, choice how)
{
    OWNED PyObject *result = PyTuple_Size(keys) > 0 ? level_like(td, how == EXCLUDE) : NULL;
    for (Py_ssize_t i = 0; result && i < PyTuple_Size(keys); i++)
        if (!choose(td, result, PyTuple_GetItem(keys, i), 0, how))
            return NULL;
    return Py_XNewRef(result);
}

/* torch_select(td, keys, strict) */
static FAST_CALL(select_keys)
{
    EXPECT_ARGUMENTS(3);
    return or_decline(choose_all(args[0], args[1], args[2] == Py_False ? SELECT_IF_THERE : SELECT));
}

/* torch_exclude(td, keys) */
static FAST_CALL(exclude_keys)
{
    EXPECT_ARGUMENTS(2);
    return or_decline(choose_all(args[0], args[1], EXCLUDE));
}

PyMethodDef key_functions[] = {FAST_METHOD("get", get),
                               FAST_METHOD("index", get_item),
                               FAST_METHOD("set", set),
                               FAST_METHOD("update", update),
                               FAST_METHOD("select", select_keys),
                               FAST_METHOD("exclude", exclude_keys),
                               {0}};
