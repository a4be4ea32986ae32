/* New dicts. Each leaf is a tensor of its own from PyTorch's allocator, so that keeping one keeps
 * no other. The copy engine fills those that it can, and PyTorch makes the rest. */
#include "torch.h"

typedef struct gather {
    copier *copies;
    const selection *rows;
    PyObject *index; /* NULL for a clone */
} gather;

static PyObject *gather_leaf(PyObject *tensor, const node *Py_UNUSED(level), void *context)
{
    const gather *self = context;
    const selection *rows = self->rows;
    strided from, to;
    /* PyTorch keeps other orders of dims, such as channels last. */
    if (!read_leaf(self->copies, tensor, &from) || !is_contiguous(&from) ||
        !can_reach(self->copies, &from, rows))
        return self->index ? PyObject_GetItem(tensor, self->index)
                           : PyObject_CallMethodObjArgs(tensor, tensor_name.clone, NULL);
    int64_t shape[2 * TDICT_MAX_RANK];
    int rank = rows->rank;
    memcpy(shape, rows->size, (size_t)rank * sizeof *shape);
    for (int d = rows->consumed; d < from.at.rank; d++)
        shape[rank++] = from.at.shape[d];
    OWNED PyObject *dtype = dtype_of(tensor);
    PyObject *made = new_leaf(self->copies, dtype, rank, shape, &to);
    if (made && !(selects(&from, rows, &to) && queue_copy(self->copies, &from, rows, &to, READ)))
        Py_CLEAR(made);
    return made;
}

PyObject *gather_rows(PyObject *td, PyObject *index)
{
    OWNED PyObject *batch_size = is_dense(td) ? PyObject_GetAttr(td, torch.batch_size) : NULL;
    SELECTION(rows);
    COPIER(copies);
    if (!batch_size || !PyTuple_Check(batch_size) || !begin_copies(&copies) ||
        !read_selection(index, batch_size, &rows) || (index && !rows.has_array))
        return NULL;
    rebatch how = {rows.consumed, rows.rank, rows.size,
                   .keeps_names = rows.rank == 1 && !rows.is_mask};
    PyObject *result =
        rebuild(td, index ? &how : NULL, gather_leaf, &(gather){&copies, &rows, index}, 0);
    if (result && !run_copies(&copies))
        Py_CLEAR(result);
    return result;
}

/* torch_clone(td) */
static FAST_CALL(clone_dict)
{
    EXPECT_ARGUMENTS(1);
    return or_decline(gather_rows(args[0], NULL));
}

typedef struct allocation {
    copier *copies;
    int64_t rows;
} allocation;

static PyObject *allocate_leaf(PyObject *tensor, const node *Py_UNUSED(level), void *context)
{
    const allocation *self = context;
    int64_t shape[TDICT_MAX_RANK];
    strided model, made;
    if (!describe(tensor, &model) || !model.at.rank)
        return NULL;
    memcpy(shape, model.at.shape, (size_t)model.at.rank * sizeof *shape);
    shape[0] = self->rows;
    OWNED PyObject *dtype = dtype_of(tensor);
    return new_leaf(self->copies, dtype, model.at.rank, shape, &made);
}

/* torch_new_rows(td, count): a dict on the host with that many rows like those of `td`. */
static FAST_CALL(new_rows)
{
    EXPECT_ARGUMENTS(2);
    COPIER(copies);
    allocation each = {&copies, PyLong_AsLongLong(args[1])};
    rebatch how = {1, 1, &each.rows, .keeps_names = true};
    return or_decline(each.rows < 0 ? NULL : rebuild(args[0], &how, allocate_leaf, &each, 0));
}

typedef struct conversion {
    copier *copies;
    PyObject *dtype;
} conversion;

static PyObject *convert_leaf(PyObject *tensor, const node *Py_UNUSED(level), void *context)
{
    /* From this size on, PyTorch's vector loops make up for its higher overhead. */
    enum { LARGE_BYTES = 32 << 10 };
    const conversion *self = context;
    OWNED PyObject *dtype = dtype_of(tensor);
    strided from, to;
    if (dtype == self->dtype)
        return Py_NewRef(tensor);
    if (!read_leaf(self->copies, tensor, &from) || !from.on_host || !is_contiguous(&from) ||
        !real_dtype(&from) || bytes_in(&from) > LARGE_BYTES)
        return dtype ? PyObject_CallMethod(tensor, "to", "O", self->dtype) : NULL;
    PyObject *made = new_leaf(self->copies, self->dtype, from.at.rank, from.at.shape, &to);
    if (made && !queue_cast(self->copies, &to, &from))
        Py_CLEAR(made);
    return made;
}

/* torch_convert(td, dtype), which is float32 or float64. */
static FAST_CALL(convert)
{
    EXPECT_ARGUMENTS(2);
    COPIER(copies);
    conversion how = {&copies, args[1]};
    PyObject *result = begin_copies(&copies) ? rebuild(args[0], NULL, convert_leaf, &how, 0) : NULL;
    if (result && !run_copies(&copies))
        Py_CLEAR(result);
    return or_decline(result);
}

typedef struct join {
    copier *copies;
    Py_ssize_t count;
    int dim;
    bool stacks;
    strided *parts;    /* of the key at hand */
    PyObject *written; /* the leaves of `out`, if that is given */
} join;

/* Where the parts go in the result: everything before the dim, and then one position or a range. */
static void select_part(const join *self, const strided *part, int64_t start, selection *out)
{
    out->consumed = self->dim + 1;
    out->rank = out->consumed - self->stacks;
    out->rows = NULL;
    out->gpu_rows = NULL;
    for (int d = 0; d < out->rank; d++) {
        out->start[d] = 0;
        out->size[d] = part->at.shape[d];
        out->axis[d] = d;
        out->step[d] = 1;
    }
    out->start[self->dim] = start;
}

static int64_t length_of(const join *self, const strided *part)
{
    return self->stacks ? 1 : part->at.shape[self->dim];
}

/* Gives the length of the result along the dim, or -1. */
static int64_t read_parts(const join *self, PyObject *tensors)
{
    int64_t length = self->count > 0 ? 0 : -1;
    for (Py_ssize_t i = 0; i < self->count; i++) {
        strided *part = &self->parts[i];
        if (!read_leaf(self->copies, PyList_GetItem(tensors, i), part) ||
            !can_reach(self->copies, part, NULL) || !same_dtype(part, self->parts) ||
            part->at.rank + self->stacks <= self->dim || (!self->written && !is_contiguous(part)))
            return -1;
        length += length_of(self, part);
    }
    return length;
}

static bool queue_parts(const join *self, const strided *whole)
{
    int64_t start = 0;
    for (const strided *part = self->parts; part < self->parts + self->count; part++) {
        selection place;
        select_part(self, part, start, &place);
        if (!selects(whole, &place, part) ||
            !queue_copy(self->copies, whole, &place, part, WRITTEN))
            return false;
        start += length_of(self, part);
    }
    return start == whole->at.shape[self->dim];
}

static PyObject *join_leaves(const join *self, PyObject *tensors)
{
    int64_t length = read_parts(self, tensors), shape[TDICT_MAX_RANK + 1];
    if (length < 0) {
        for (Py_ssize_t i = 0; i < self->count; i++)
            if (!is_plain(PyList_GetItem(tensors, i)))
                return NULL;
        return PyObject_CallFunction(self->stacks ? torch.stack : torch.cat, "Oi", tensors,
                                     self->dim);
    }
    int rank = self->parts->at.rank + self->stacks;
    for (int d = 0; d < rank; d++)
        shape[d] =
            d == self->dim ? length : self->parts->at.shape[d - (self->stacks && d > self->dim)];
    strided whole;
    OWNED PyObject *dtype = dtype_of(PyList_GetItem(tensors, 0));
    PyObject *made = new_leaf(self->copies, dtype, rank, shape, &whole);
    if (made && !queue_parts(self, &whole))
        Py_CLEAR(made);
    return made;
}

/* Along a later dim the parts seem to overlap, and so would each take a launch on a GPU. */
static bool join_into_leaf(const join *self, PyObject *tensors, PyObject *out)
{
    strided whole;
    return read_leaf(self->copies, out, &whole) && (whole.on_host || !self->dim) &&
           can_reach(self->copies, &whole, NULL) && is_writable(&whole) &&
           read_parts(self, tensors) >= 0 && same_dtype(&whole, self->parts) &&
           queue_parts(self, &whole) && !PyList_Append(self->written, out);
}

/* A list of each part's entries; NULL unless all have the same number. */
static PyObject *entries_of_each(PyObject *parts, int depth)
{
    PyObject *all = PyList_New(PyList_Size(parts));
    for (Py_ssize_t i = 0; all && i < PyList_Size(all); i++)
        if (put_item(&all, (size_t)i, entries_of(PyList_GetItem(parts, i), depth)) &&
            PyDict_Size(PyList_GetItem(all, i)) != PyDict_Size(PyList_GetItem(all, 0)))
            Py_CLEAR(all);
    return all;
}

static PyObject *column_of(PyObject *all, PyObject *key)
{
    PyObject *column = PyList_New(PyList_Size(all));
    for (Py_ssize_t i = 0; column && i < PyList_Size(column); i++)
        put_item(&column, (size_t)i, Py_XNewRef(PyDict_GetItem(PyList_GetItem(all, i), key)));
    return column;
}

static bool has_attribute(PyObject *td, PyObject *name, PyObject *expected)
{
    OWNED PyObject *value = PyObject_GetAttr(td, name);
    return value && PyObject_RichCompareBool(value, expected, Py_EQ) == 1;
}

/* The batch size, device and names of the result. */
static bool join_levels(const join *self, PyObject *parts, const node *first, node *made)
{
    int64_t prefix[TDICT_MAX_RANK] = {0};
    if (self->dim >= PyTuple_Size(first->batch_size) + self->stacks)
        return false;
    for (int d = 0; d < self->dim; d++)
        prefix[d] = PyLong_AsLongLong(PyTuple_GetItem(first->batch_size, d));
    for (Py_ssize_t i = 0; i < self->count; i++) {
        PyObject *part = PyList_GetItem(parts, i);
        OWNED PyObject *size = PyObject_GetAttr(part, torch.batch_size);
        PyObject *length = size && !self->stacks ? PyTuple_GetItem(size, self->dim) : NULL;
        if (!size || !has_attribute(part, torch.device, first->device) ||
            (self->stacks ? PyObject_RichCompareBool(size, first->batch_size, Py_EQ) != 1
                          : !length))
            return false;
        prefix[self->dim] += self->stacks ? 1 : PyLong_AsLongLong(length);
    }
    rebatch how = {self->dim + !self->stacks, self->dim + 1, prefix, .keeps_names = !self->stacks};
    return !PyErr_Occurred() && derive_node(first, &how, made);
}

static PyObject *join_dicts(const join *self, PyObject *parts, int depth)
{
    NODE(first);
    NODE(made);
    OWNED PyObject *all = entries_of_each(parts, depth);
    if (!all || !read_node(PyList_GetItem(parts, 0), depth, &first) ||
        !join_levels(self, parts, &first, &made) || !(made.entries = PyDict_Copy(first.entries)))
        return NULL;
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(made.entries, &at, &key, &value);) {
        OWNED PyObject *column = column_of(all, key);
        if (!column)
            return NULL;
        OWNED PyObject *joined =
            is_plain(value) ? join_leaves(self, column) : join_dicts(self, column, depth + 1);
        if (!joined || PyDict_SetItem(made.entries, key, joined))
            return NULL;
    }
    return new_node(&made);
}

static bool join_into(const join *self, PyObject *parts, PyObject *out, int depth)
{
    OWNED PyObject *all = entries_of_each(parts, depth);
    OWNED PyObject *targets = all ? entries_of(out, depth) : NULL;
    PyObject *key, *value;
    for (Py_ssize_t at = 0; targets && PyDict_Next(PyList_GetItem(all, 0), &at, &key, &value);) {
        OWNED PyObject *target = Py_XNewRef(PyDict_GetItem(targets, key));
        OWNED PyObject *column = target ? column_of(all, key) : NULL;
        if (!column || !(is_plain(target) ? join_into_leaf(self, column, target)
                                          : join_into(self, column, target, depth + 1)))
            return false;
    }
    return targets;
}

static void free_leaves(strided **leaves)
{
    free(*leaves);
}

static PyObject *join_all(PyObject *given, long dim, bool stacks, PyObject *out)
{
    COPIER(copies);
    OWNED PyObject *parts = PySequence_List(given);
    OWNED PyObject *written = out ? PyList_New(0) : NULL;
    Py_ssize_t count = parts ? PyList_Size(parts) : 0;
    CLEANUP(free_leaves) strided *leaves = count ? malloc((size_t)count * sizeof *leaves) : NULL;
    if (!leaves || dim < 0 || dim >= TDICT_MAX_RANK || (out && !written) || !begin_copies(&copies))
        return NULL;
    const join how = {&copies, count, (int)dim, stacks, leaves, written};
    if (out)
        return join_into(&how, parts, out, 0) && run_writes(&copies, written) ? Py_NewRef(out)
                                                                              : NULL;
    PyObject *result = join_dicts(&how, parts, 0);
    if (result && !run_copies(&copies))
        Py_CLEAR(result);
    return result;
}

/* torch_join(parts, dim, stacks) */
static FAST_CALL(join_new)
{
    EXPECT_ARGUMENTS(3);
    return or_decline(join_all(args[0], PyLong_AsLong(args[1]), args[2] == Py_True, NULL));
}

/* torch_stack_into(out, parts, dim). Keys that only `out` has are left alone. */
static FAST_CALL(stack_into)
{
    EXPECT_ARGUMENTS(3);
    return or_decline(join_all(args[1], PyLong_AsLong(args[2]), true, args[0]));
}

PyMethodDef copy_functions[] = {
    FAST_METHOD("clone", clone_dict),      FAST_METHOD("new_rows", new_rows),
    FAST_METHOD("convert", convert),       FAST_METHOD("join", join_new),
    FAST_METHOD("stack_into", stack_into), {0}};
