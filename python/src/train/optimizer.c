/* The binding of tdict/optimizer.h. */
#include "dict/dict.h"
#include "handles.h"

/* The library looks into its dicts at every step, while other threads may be changing their keys.
 * So it is given private mirrors of them, which are brought up to date before the GIL is
 * released. */
typedef struct mirrored {
    tdict *given, *mirror;
} mirrored;

typedef struct py_optimizer {
    PyObject_HEAD
    tdict_optimizer *optimizer;
    mirrored parameters, rounded;
    guard guard;
    /* As of the last call, for threads that look while another is under way. */
    int64_t iteration;
    double lr, scale, loss_factor;
    bool closes_window;
} py_optimizer;

static PyTypeObject *optimizer_type;

static tdict_status clear(tdict *td)
{
    tdict_key_list *keys;
    tdict_status status = tdict_keys(td, 0, &keys);
    for (size_t i = 0; !status && i < tdict_key_list_size(keys); i++)
        status = tdict_delete(td, tdict_key_list_at(keys, i));
    tdict_key_list_release(keys);
    return status;
}

static tdict_status sync_mirror(mirrored *self)
{
    if (!self->given)
        return TDICT_OK;
    tdict *copy = NULL;
    tdict_status status = self->mirror ? clear(self->mirror)
                                       : tdict_new(tdict_batch_size(self->given), &self->mirror);
    if (!status && !(status = tdict_shallow_copy(self->given, &copy)))
        status = tdict_update(self->mirror, copy);
    tdict_release(copy);
    return status;
}

static tdict_status sync_mirrors(py_optimizer *self)
{
    tdict_status status = sync_mirror(&self->parameters);
    return status ? status : sync_mirror(&self->rounded);
}

/* Binding the leaves of any other kind might copy them, and the updates would be lost. */
static bool init_mirrored(mirrored *self, tdict *td)
{
    if (td && tdict_kind_of(td) != TDICT_DENSE) {
        PyErr_SetString(PyExc_TypeError, "an optimizer cannot update a lazy stack or a sub-dict");
        return false;
    }
    self->given = td ? tdict_retain(td) : NULL;
    return true;
}

static void drop_optimizer(PyObject *object)
{
    py_optimizer *self = (py_optimizer *)object;
    tdict_optimizer_release(self->optimizer);
    tdict_release(self->parameters.given);
    tdict_release(self->parameters.mirror);
    tdict_release(self->rounded.given);
    tdict_release(self->rounded.mirror);
    free_object(object);
}

static void free_rules(tdict_freeze **rules)
{
    free(*rules);
}

/* They borrow from a tuple of (pattern, until). */
static bool read_rules(PyObject *pairs, tdict_freeze **out)
{
    Py_ssize_t count = PyTuple_Size(pairs);
    tdict_freeze *rules = *out = calloc((size_t)count + 1, sizeof *rules);
    if (!rules)
        return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++)
        if (!PyArg_ParseTuple(PyTuple_GetItem(pairs, i), "sl", &rules[i].pattern, &rules[i].until))
            return false;
    return true;
}

/* None, or the exception for `status`. */
static PyObject *end(py_optimizer *self, tdict_status status)
{
    self->iteration = tdict_optimizer_iteration(self->optimizer);
    self->lr = tdict_optimizer_lr(self->optimizer);
    self->scale = tdict_optimizer_scale(self->optimizer);
    self->loss_factor = tdict_optimizer_loss_factor(self->optimizer);
    self->closes_window = tdict_optimizer_closes_window(self->optimizer);
    self->guard.holder = 0;
    return none_unless(status);
}

/* Optimizer(parameters, rounded, frozen, rule, hook, scaler), the last three as below. */
static PyObject *new_optimizer(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    tdict_optimizer_opts o = {.struct_size = sizeof o, .from_defaults = true}; /* all are given */
    tdict *parameters, *rounded;
    PyObject *frozen;
    int algorithm, nesterov, scaling;
    CLEANUP(free_rules) tdict_freeze *rules = NULL;
    if (!PyArg_ParseTuple(args, "O&O&O!(iddddpddd)(dll)(idddld)", to_dict, &parameters,
                          to_dict_or_null, &rounded, &PyTuple_Type, &frozen, &algorithm, &o.lr,
                          &o.weight_decay, &o.momentum, &o.dampening, &nesterov, &o.beta1, &o.beta2,
                          &o.eps, &o.max_norm, &o.interval, &o.iterations, &scaling, &o.scale,
                          &o.growth, &o.backoff, &o.growth_interval, &o.min_scale) ||
        !read_rules(frozen, &rules))
        return NULL;
    o.algorithm = (tdict_algorithm)algorithm;
    o.nesterov = nesterov;
    o.scaling = (tdict_scaling)scaling;
    o.frozen = rules;
    o.frozen_count = (size_t)PyTuple_Size(frozen);
    OWNED PyObject *object = PyType_GenericAlloc(type, 0);
    py_optimizer *self = (py_optimizer *)object;
    if (!self || !init_mirrored(&self->parameters, parameters) ||
        !init_mirrored(&self->rounded, rounded))
        return NULL;
    self->guard.noun = "training optimizer";
    tdict_status status = sync_mirrors(self);
    o.rounded = self->rounded.mirror;
    if (!status)
        status = WITHOUT_GIL(tdict_optimizer_new(self->parameters.mirror, &o, &self->optimizer));
    OWNED PyObject *made = end(self, status);
    return made ? Py_NewRef(object) : NULL;
}

/* False, with an exception, unless the optimizer is free and up to date. */
static bool begin(py_optimizer *self)
{
    if (!guard_acquire(&self->guard, self->optimizer))
        return false;
    tdict_status status = sync_mirrors(self);
    if (status) {
        self->guard.holder = 0;
        raise_status(status);
    }
    return !status;
}

static int64_t cost(const py_optimizer *self)
{
    tdict *rounded = self->rounded.mirror;
    return rounded && tdict_usage_of(rounded).device ? ALWAYS_LARGE
                                                     : 8 * tdict_bytes(self->parameters.mirror);
}

tdict_optimizer *begin_step(PyObject *object)
{
    if (Py_TYPE(object) != optimizer_type)
        return PyErr_Format(PyExc_TypeError, "expected an optimizer, not %R", Py_TYPE(object)),
               NULL;
    py_optimizer *self = (py_optimizer *)object;
    return begin(self) ? self->optimizer : NULL;
}

PyObject *end_step(PyObject *object, tdict_status status, const tdict_step_info *info)
{
    OWNED PyObject *done = end((py_optimizer *)object, status);
    return done ? Py_BuildValue("id", info->outcome, info->norm) : NULL;
}

static PyObject *step(PyObject *object, PyObject *argument)
{
    py_optimizer *self = (py_optimizer *)object;
    tdict *gradients;
    tdict_step_info info = {.struct_size = sizeof info};
    if (!to_dict(argument, &gradients) || !begin(self))
        return NULL;
    return end_step(
        object,
        WORK(cost(self), &gradients, 1, tdict_optimizer_step(self->optimizer, gradients, &info)),
        &info);
}

static PyObject *state(PyObject *object, PyObject *Py_UNUSED(args))
{
    py_optimizer *self = (py_optimizer *)object;
    tdict *td;
    if (!begin(self))
        return NULL;
    tdict_status status = tdict_optimizer_state(self->optimizer, &td);
    self->guard.holder = 0;
    return dict_unless(status, &td);
}

static PyObject *load(PyObject *object, PyObject *argument)
{
    py_optimizer *self = (py_optimizer *)object;
    tdict *td;
    if (!to_dict(argument, &td) || !begin(self))
        return NULL;
    return end(self, WORK(ALWAYS_LARGE, &td, 1, tdict_optimizer_load_(self->optimizer, td)));
}

/* (iteration, lr, scale, loss factor, whether the coming iteration closes a window) */
static PyObject *numbers(PyObject *object, PyObject *Py_UNUSED(args))
{
    py_optimizer *self = (py_optimizer *)object;
    return Py_BuildValue("ldddN", self->iteration, self->lr, self->scale, self->loss_factor,
                         PyBool_FromLong(self->closes_window));
}

static PyObject *set_lr(PyObject *object, PyObject *args)
{
    py_optimizer *self = (py_optimizer *)object;
    double lr;
    if (!PyArg_ParseTuple(args, "d", &lr) || !guard_acquire(&self->guard, self->optimizer))
        return NULL;
    return end(self, tdict_optimizer_set_lr(self->optimizer, lr));
}

int add_optimizer(PyObject *module)
{
    static PyMethodDef methods[] = {
        {"step", step, METH_O, NULL},           {"state", state, METH_NOARGS, NULL},
        {"load", load, METH_O, NULL},           {"numbers", numbers, METH_NOARGS, NULL},
        {"set_lr", set_lr, METH_VARARGS, NULL}, {0}};
    static PyType_Slot slots[] = {
        {Py_tp_new, new_optimizer}, {Py_tp_dealloc, drop_optimizer}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {"pytdict._core.Optimizer", sizeof(py_optimizer), 0,
                               Py_TPFLAGS_DEFAULT, slots};
    return add_type(module, &spec, &optimizer_type);
}
