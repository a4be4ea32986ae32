/* Which dicts are views of which, so that a move can take its views along.
 *
 * A dict and all the views that came from it are in one linked list, in which each
 * dict has an opening and a closing node, like nested brackets. A view's two nodes go just before
 * its source's closing node. So a dict's direct and indirect views are those between its two nodes,
 * even after the dicts that linked them have been dropped. */
#include "torch.h"

#include <search.h>

typedef struct bracket {
    struct bracket *next, *previous; /* as insque() has them */
    PyObject *td;                    /* a weak reference; NULL in one that closes */
} bracket;

typedef struct member {
    PyObject_HEAD
    bracket open, close;
} member;

static PyTypeObject *member_type;

static void dealloc(PyObject *object)
{
    member *self = (member *)object;
    remque(&self->open);
    remque(&self->close);
    Py_XDECREF(self->open.td);
    free_object(object);
}

/* `source` is NULL for the dict that starts a list. */
static PyObject *new_member(PyObject *td, member *source)
{
    member *self = PyObject_New(member, member_type);
    if (!self)
        return NULL;
    self->open.td = self->close.td = NULL;
    insque(&self->open, source ? source->close.previous : NULL);
    insque(&self->close, &self->open);
    OWNED PyObject *made = (PyObject *)self;
    self->open.td = PyWeakref_NewRef(td, NULL);
    return self->open.td ? Py_NewRef(made) : NULL;
}

static PyObject *attach_member(PyObject *td, member *source)
{
    OWNED PyObject *made = new_member(td, source);
    return made && !PyObject_SetAttr(td, torch.view_link, made) ? Py_NewRef(made) : NULL;
}

static PyObject *member_for(PyObject *td)
{
    OWNED PyObject *known = PyObject_GetAttr(td, torch.view_link);
    return known && Py_TYPE(known) != member_type ? attach_member(td, NULL) : Py_XNewRef(known);
}

static bool is_ours(PyObject *td)
{
    return (PyObject *)Py_TYPE(td) == torch.ours;
}

PyObject *as_view_of(PyObject *td, PyObject *view)
{
    if (!view || !is_ours(td))
        return view;
    OWNED PyObject *made = view;
    OWNED PyObject *source = member_for(td);
    OWNED PyObject *attached = source ? attach_member(view, (member *)source) : NULL;
    return attached ? Py_NewRef(made) : NULL;
}

static bool note_levels(PyObject *td, PyObject *view, int depth)
{
    if (view == td || !is_ours(td) || !is_ours(view))
        return true;
    OWNED PyObject *known = PyObject_GetAttr(view, torch.view_link);
    if (known != Py_None)
        return known;
    OWNED PyObject *noted = as_view_of(td, Py_NewRef(view));
    OWNED PyObject *ours = noted ? entries_of(td, depth) : NULL;
    OWNED PyObject *theirs = ours ? entries_of(view, depth) : NULL;
    PyObject *key, *value;
    for (Py_ssize_t at = 0; theirs && PyDict_Next(theirs, &at, &key, &value);) {
        OWNED PyObject *nested = is_ours(value) ? Py_XNewRef(PyDict_GetItem(ours, key)) : NULL;
        if (nested && !note_levels(nested, value, depth + 1))
            return false;
    }
    return !PyErr_Occurred();
}

/* torch_link_views(td, result): a new dict, or a tuple or list of them. Gives `result`. */
static FAST_CALL(link_views)
{
    EXPECT_ARGUMENTS(2);
    bool is_many = PyTuple_CheckExact(args[1]) || PyList_CheckExact(args[1]);
    OWNED PyObject *views = is_many ? PySequence_Tuple(args[1]) : PyTuple_Pack(1, args[1]);
    for (Py_ssize_t i = 0; views && i < PyTuple_Size(views); i++)
        if (!note_levels(args[0], PyTuple_GetItem(views, i), 0))
            return NULL;
    return views ? Py_NewRef(args[1]) : NULL;
}

/* torch_link_again(td, view): a further member, for a view that has the leaves of several levels.
 */
static FAST_CALL(link_again)
{
    EXPECT_ARGUMENTS(2);
    OWNED PyObject *source = member_for(args[0]);
    return source ? new_member(args[1], (member *)source) : NULL;
}

/* A list of weak references. Appending to one collects no garbage, so the links hold still. */
static PyObject *views(PyObject *object, PyObject *Py_UNUSED(none))
{
    member *self = (member *)object;
    PyObject *found = PyList_New(0);
    for (const bracket *at = self->open.next; found && at != &self->close; at = at->next)
        if (at->td && PyList_Append(found, at->td))
            Py_CLEAR(found);
    return found;
}

/* Take this dict, together with its views, out of its list. */
static PyObject *leave(PyObject *object, PyObject *Py_UNUSED(none))
{
    member *self = (member *)object;
    bracket *before = self->open.previous, *after = self->close.next;
    if (before)
        before->next = after;
    if (after)
        after->previous = before;
    self->open.previous = self->close.next = NULL;
    Py_RETURN_NONE;
}

int add_view_links(PyObject *module)
{
    static PyMethodDef methods[] = {
        {"views", views, METH_NOARGS, NULL}, {"leave", leave, METH_NOARGS, NULL}, {0}};
    static PyType_Slot slots[] = {{Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {"pytdict._core.ViewLink", sizeof(member), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    static PyMethodDef functions[] = {
        FAST_METHOD("link_views", link_views), FAST_METHOD("link_again", link_again), {0}};
    return add_type(module, &spec, &member_type) || PyModule_AddFunctions(module, functions);
}
