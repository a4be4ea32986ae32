/* What other extensions call, through the inline functions of pytdict.h, and what ctypes needs. */
#include "dict/dict.h"

#include <dlfcn.h>
#include <pytdict.h>

static int refuse_other_copy(const void *function)
{
    Dl_info found;
    PyErr_Format(PyExc_ImportError,
                 "the extension uses another copy of libtdict than pytdict does, in %s; link it to "
                 "pytdict.get_library() instead",
                 dladdr(function, &found) ? found.dli_fname : "an unknown file");
    return -1;
}

/* Each copy has its own locks, threads and accounts of memory, and may lay out a dict otherwise. */
static int check(int version, const char *(*version_of_library)(void))
{
    if (version_of_library != tdict_version)
        return refuse_other_copy(version_of_library);
    if (version / 100 <= TDICT_VERSION_NUMBER / 100)
        return 0;
    PyErr_Format(PyExc_ImportError,
                 "the extension was built for pytdict %d.%d, but this is %s; upgrade pytdict, or "
                 "build the extension again",
                 version / 10000, version / 100 % 100, tdict_version());
    return -1;
}

static PyObject *call_loans(const char *function, PyObject *argument)
{
    OWNED PyObject *loans = PyImport_ImportModule("pytdict._interop.loans");
    return loans ? PyObject_CallMethod(loans, function, "(O)", argument) : NULL;
}

static int is_dict(PyObject *object)
{
    if (PyObject_TypeCheck(object, dict_type))
        return true;
    OWNED PyObject *answer = call_loans("is_tensordict", object);
    return answer ? PyObject_IsTrue(answer) : -1;
}

/* A copy, so that other threads may change the keys of `td` meanwhile. It is locked, since a key
 * that was added to it would be lost. */
static tdict_status locked_copy(const tdict *td, tdict **out)
{
    tdict_status status = tdict_shallow_copy(td, out);
    if (status)
        return status;
    tdict *root = *out;
    while (tdict_parent(root))
        root = tdict_parent(root);
    (void)tdict_lock(root); /* only a sub-dict refuses */
    return TDICT_OK;
}

static int borrow(PyObject *object, pytdict_loan *loan)
{
    if (loan->flags & ~(uint32_t)TDICT_NO_WRITE)
        return PyErr_SetString(PyExc_ValueError, "a loan's flags are 0 or TDICT_NO_WRITE"), -1;
    OWNED PyObject *owner = NULL;
    if (!PyObject_TypeCheck(object, dict_type)) {
        if (!(owner = call_loans("lend", object)))
            return -1;
        object = PyTuple_GetItem(owner, 0);
    }
    tdict_status status = locked_copy(handle_of(object), &loan->td);
    if (status)
        return raise_status(status), -1;
    loan->owner_ = Py_XNewRef(owner);
    return 0;
}

static void end_loan(pytdict_loan *loan)
{
    PyObject *kind, *error, *traceback;
    PyErr_Fetch(&kind, &error, &traceback);
    if (loan->owner_ && !(loan->flags & TDICT_NO_WRITE)) {
        PyObject *after_write = PyTuple_GetItem(loan->owner_, 1);
        OWNED PyObject *done = PyObject_CallNoArgs(after_write);
        if (!done)
            PyErr_WriteUnraisable(after_write);
    }
    tdict_release(loan->td);
    loan->td = NULL;
    Py_CLEAR(loan->owner_);
    run_deferred_releases();
    PyErr_Restore(kind, error, traceback);
}

static PyObject *adopt(tdict *td)
{
    if (td)
        return wrap_known_dict(td);
    const char *why = tdict_last_error();
    return PyErr_Format(PyExc_ValueError, "the dict is NULL%s%s",
                        *why ? "; the library's last error was: " : "", why);
}

static PyObject *py_locked_copy(PyObject *Py_UNUSED(module), PyObject *object)
{
    tdict *td, *copy;
    return to_dict(object, &td) ? dict_unless(locked_copy(td, &copy), &copy) : NULL;
}

static PyObject *address_of(PyObject *Py_UNUSED(module), PyObject *object)
{
    tdict *td;
    return to_dict(object, &td) ? PyLong_FromVoidPtr(td) : NULL;
}

static PyObject *py_adopt(PyObject *Py_UNUSED(module), PyObject *address)
{
    tdict *td = PyLong_AsVoidPtr(address);
    return PyErr_Occurred() ? NULL : adopt(td);
}

static PyObject *check_status(PyObject *Py_UNUSED(module), PyObject *args)
{
    int status;
    return PyArg_ParseTuple(args, "i", &status) ? none_unless((tdict_status)status) : NULL;
}

static PyObject *py_run_deferred_releases(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    run_deferred_releases();
    Py_RETURN_NONE;
}

/* check_library_of(address): raise if the file with that code is linked to another libtdict. */
static PyObject *check_library_of(PyObject *Py_UNUSED(module), PyObject *address)
{
    const void *code = PyLong_AsVoidPtr(address);
    if (PyErr_Occurred())
        return NULL;
    Dl_info found;
    void *library = dladdr(code, &found) ? dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    const void *theirs = library ? dlsym(library, "tdict_version") : NULL;
    if (library)
        dlclose(library);
    if (theirs && theirs != tdict_version)
        return refuse_other_copy(theirs), NULL;
    Py_RETURN_NONE;
}

int add_extension_api(PyObject *module)
{
    static pytdict_api_ api = {check, is_dict, borrow, end_loan, adopt, set_error};
    static PyMethodDef functions[] = {
        {"locked_copy", py_locked_copy, METH_O, NULL},
        {"address_of", address_of, METH_O, NULL},
        {"adopt", py_adopt, METH_O, NULL},
        {"check_status", check_status, METH_VARARGS, NULL},
        {"run_deferred_releases", py_run_deferred_releases, METH_NOARGS, NULL},
        {"check_library_of", check_library_of, METH_O, NULL},
        {0}};
    OWNED PyObject *capsule = PyCapsule_New(&api, PYTDICT_CAPSULE_, NULL);
    return PyModule_AddObjectRef(module, "API", capsule) ||
           PyModule_AddFunctions(module, functions);
}
