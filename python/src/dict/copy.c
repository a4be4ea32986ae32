/* copy.h, and moving to another backing. */
#include "dict.h"

static PyObject *copy_by(tdict_status (*call)(const tdict *, const tdict_place *, tdict **),
                         PyObject *self, PyObject *where)
{
    tdict_place place;
    if (!to_place(where, &place))
        return NULL;
    tdict *td = handle_of(self), *out;
    return dict_unless(
        WORK(cost_at(&place, tdict_bytes(td)), &td, 1, call(td, if_given(&place), &out)), &out);
}

static PyObject *clone_dict(PyObject *self, PyObject *place)
{
    return copy_by(tdict_clone, self, place);
}

static PyObject *contiguous(PyObject *self, PyObject *place)
{
    return copy_by(tdict_contiguous, self, place);
}

static PyObject *empty_like(PyObject *self, PyObject *args)
{
    shape_argument batch;
    tdict_place place;
    if (!PyArg_ParseTuple(args, "O&O&", to_shape, &batch, to_place, &place))
        return NULL;
    tdict *td = handle_of(self), *out;
    return dict_unless(WORK(place.backing == TDICT_HEAP ? 0 : ALWAYS_LARGE, &td, 1,
                            tdict_empty_like(td, batch.shape, if_given(&place), &out)),
                       &out);
}

/* A view where the strides allow one. */
static PyObject *reshape(PyObject *self, PyObject *batch_size)
{
    shape_argument batch;
    if (!to_shape(batch_size, &batch))
        return NULL;
    tdict *td = handle_of(self), *out;
    tdict_status status = tdict_view(td, batch.shape, &out);
    if (status == TDICT_E_NO_VIEW)
        status = WORK(tdict_bytes(td), &td, 1, tdict_reshape_copy(td, batch.shape, NULL, &out));
    return view_unless(status, self, &out);
}

/* _join(parts, dim, along_new_dim) */
static PyObject *join(PyObject *Py_UNUSED(self), PyObject *args)
{
    DICTS_ARGUMENT(parts);
    int dim, stacks;
    if (!PyArg_ParseTuple(args, "O&ip", to_dicts, &parts, &dim, &stacks))
        return NULL;
    int64_t bytes = 0;
    for (size_t i = 0; i < parts.count && !is_large(bytes); i++)
        bytes += tdict_bytes(parts.dicts[i]);
    tdict *out;
    return dict_unless(
        WORK(bytes, parts.dicts, parts.count,
             (stacks ? tdict_stack : tdict_cat)(parts.dicts, parts.count, dim, NULL, &out)),
        &out);
}

static PyObject *gather(PyObject *self, PyObject *args)
{
    int dim;
    const tdict_array *index;
    if (!PyArg_ParseTuple(args, "iO&", &dim, to_array, &index))
        return NULL;
    tdict *td = handle_of(self), *out;
    return dict_unless(WORK(tdict_bytes(td), &td, 1, tdict_gather(td, dim, index, NULL, &out)),
                       &out);
}

/* _where(condition, other, number): with no other dict, the number stands in for it. */
static PyObject *where(PyObject *self, PyObject *args)
{
    const tdict_array *condition;
    tdict *pair[] = {handle_of(self), NULL}, *out;
    tdict_scalar number = tdict_int(0);
    if (!PyArg_ParseTuple(args, "O&O&|O&", to_array, &condition, to_dict_or_null, &pair[1],
                          to_scalar, &number))
        return NULL;
    const tdict_scalar *pad = PyTuple_Size(args) > 2 ? &number : NULL;
    return dict_unless(WORK(tdict_bytes(pair[0]), pair, 2,
                            pair[1] ? tdict_where(pair[0], condition, pair[1], pad, NULL, &out)
                                    : tdict_where_scalar(pair[0], condition, number, NULL, &out)),
                       &out);
}

static bool is_mapping(tdict_backing backing)
{
    return backing == TDICT_SHM || backing == TDICT_FILE;
}

static tdict_status take_leaves(tdict *td, const tdict *moved, bool locks, bool alone)
{
    tdict_status status = tdict_take_leaves_(td, moved, alone);
    return status || !locks ? status : tdict_lock(td);
}

/* _rebind(source, alone) */
static PyObject *rebind(PyObject *self, PyObject *args)
{
    tdict *moved;
    int alone;
    return PyArg_ParseTuple(args, "O&p", to_dict, &moved, &alone)
               ? none_unless(take_leaves(handle_of(self), moved, true, alone))
               : NULL;
}

/* With no place, pin. */
static tdict_status move_or_pin(tdict *td, const tdict_place *place, bool alone)
{
    if (place)
        return (alone ? tdict_move_alone_ : tdict_move_)(td, place);
    return (alone ? tdict_pin_alone_ : tdict_pin_memory_)(td);
}

static tdict_status move_and_keep(tdict *td, const tdict_place *place, tdict **out)
{
    *out = tdict_retain(td);
    return move_or_pin(td, place, true);
}

/* Move a shallow copy and then take its leaves. Such a copy can be moved without the GIL, and has
 * no dict in two places. */
static bool move_by_copy(tdict *td, const tdict_place *place, bool alone)
{
    tdict *copy = td, *moved = NULL;
    bool done = tdict_kind_of(td) != TDICT_SUB_DICT &&
                !WORK(ALWAYS_LARGE, &copy, 1, move_and_keep(copy, place, &moved));
    bool pinned_in_place = done && !place && is_mapping(tdict_backing_of(moved));
    if (done && !pinned_in_place)
        done = !take_leaves(td, moved, place && is_mapping(place->backing), alone);
    tdict_release(moved);
    /* Taking the leaves does not move nested dicts that have no leaves. */
    return done && (!place || is_mapping(place->backing) || !move_or_pin(td, place, alone));
}

/* If moving a copy fails, move the dict itself, which gives the most accurate error. */
static PyObject *move_slowly(PyObject *self, const tdict_place *place, bool alone)
{
    if (move_by_copy(handle_of(self), place, alone))
        return none_unless(TDICT_OK);
    return none_unless(PyErr_Occurred() ? TDICT_E_STATE
                                        : move_or_pin(handle_of(self), place, alone));
}

/* _move(place, alone=False) */
static PyObject *move(PyObject *self, PyObject *args)
{
    tdict_place place;
    int alone = false;
    if (!PyArg_ParseTuple(args, "O&|p", to_place, &place, &alone))
        return NULL;
    tdict *td = handle_of(self);
    tdict_backing backing = tdict_backing_of(td);
    bool is_slow = backing == TDICT_DEVICE || place.backing == TDICT_DEVICE ||
                   (is_large(tdict_bytes(td)) && backing != place.backing);
    if (!is_slow && !move_or_pin(td, &place, alone))
        return none_unless(TDICT_OK);
    return move_slowly(self, &place, alone);
}

/* _pin(alone=True) */
static PyObject *pin(PyObject *self, PyObject *args)
{
    int alone = true;
    return PyArg_ParseTuple(args, "|p", &alone) ? move_slowly(self, NULL, alone) : NULL;
}

PyMethodDef dict_copy_methods[] = {{"_clone", clone_dict, METH_O, NULL},
                                   {"_contiguous", contiguous, METH_O, NULL},
                                   {"_empty_like", empty_like, METH_VARARGS, NULL},
                                   {"_reshape", reshape, METH_O, NULL},
                                   {"_join", join, METH_VARARGS, NULL},
                                   {"_gather", gather, METH_VARARGS, NULL},
                                   {"_where", where, METH_VARARGS, NULL},
                                   {"_rebind", rebind, METH_VARARGS, NULL},
                                   {"_move", move, METH_VARARGS, NULL},
                                   {"_pin", pin, METH_VARARGS, NULL},
                                   {0}};
