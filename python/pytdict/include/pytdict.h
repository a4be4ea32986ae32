/** @file
 * Dicts between Python and an extension module in C, C++ or Cython.
 *
 * Compile with `pytdict.get_include()`, and link `pytdict.get_library()`. Every call here needs the
 * GIL, and uses only Python's stable ABI.
 */
#ifndef PYTDICT_H
#define PYTDICT_H

#include <Python.h>
#include <tdict/tdict.h>

TDICT_BEGIN_DECLS

/** A Python object's dict, from pytdict_borrow() until pytdict_end_loan(). */
typedef struct pytdict_loan {
    /** The object's values, in a locked shallow copy of its structure. It may be used without the
     *  GIL. To keep it beyond the loan, call tdict_retain(). */
    tdict *td;
    uint32_t flags; /**< As given. They may be changed until the loan ends. */
    PyObject *owner_;
} pytdict_loan;

/** @cond */
/* Later releases only add fields. */
typedef struct pytdict_api_ {
    int (*check)(int version, const char *(*version_of_library)(void));
    int (*is_dict)(PyObject *object);
    int (*borrow)(PyObject *object, pytdict_loan *loan);
    void (*end_loan)(pytdict_loan *loan);
    PyObject *(*adopt)(tdict *td);
    void (*set_error)(tdict_status status, const char *message);
} pytdict_api_;

#define PYTDICT_CAPSULE_ "pytdict._core.API"

static inline const pytdict_api_ *pytdict_find_api_(void)
{
    static const pytdict_api_ *checked;
    if (!checked) {
        const pytdict_api_ *api = (const pytdict_api_ *)PyCapsule_Import(PYTDICT_CAPSULE_, 0);
        if (api && !api->check(TDICT_VERSION_NUMBER, tdict_version))
            checked = api;
    }
    return checked;
}
/** @endcond */

/** Check that pytdict is no older than these headers, and that this extension uses its copy of
 *  libtdict. The calls below do so too, but a call from the module's initialization fails sooner.
 *  @return 0, or -1 with ImportError. */
static inline int pytdict_import(void)
{
    return pytdict_find_api_() ? 0 : -1;
}

/** Whether @p object is a tensordict of pytdict, pytdict.torch or tensordict.
 *  @return 1 or 0; or -1 with an exception. */
static inline int pytdict_is_dict(PyObject *object)
{
    return pytdict_import() ? -1 : pytdict_find_api_()->is_dict(object);
}

/** Borrow the dict of any such object. No leaf is copied.
 *  @param flags  0, or TDICT_NO_WRITE as a promise that the values will only be read.
 *  @return 0, or -1 with an exception, such as TypeError for another kind of object. */
static inline int pytdict_borrow(PyObject *object, uint32_t flags, pytdict_loan *loan)
{
    loan->td = NULL;
    loan->flags = flags;
    loan->owner_ = NULL;
    return pytdict_import() ? -1 : pytdict_find_api_()->borrow(object, loan);
}

/** End a loan. Without TDICT_NO_WRITE, this tells autograd of the writes to a torch dict. It keeps
 *  any exception that is set, and does nothing to a loan that failed, has ended or is all zeros. */
static inline void pytdict_end_loan(pytdict_loan *loan)
{
    if (loan->td)
        pytdict_find_api_()->end_loan(loan);
}

/** A NumPy dict that is @p td itself. It takes over the caller's reference, even if it fails.
 *  @return A new reference, or NULL with an exception. */
static inline PyObject *pytdict_adopt(tdict *td)
{
    if (!pytdict_import())
        return pytdict_find_api_()->adopt(td);
    tdict_release(td);
    return NULL;
}

/** Raise what pytdict would for a status, such as KeyError for TDICT_E_KEY.
 *  @param message  NULL for tdict_last_error().
 *  @return NULL. */
static inline PyObject *pytdict_raise(tdict_status status, const char *message)
{
    if (!pytdict_import())
        pytdict_find_api_()->set_error(status, message ? message : tdict_last_error());
    return NULL;
}

/** 0 for TDICT_OK. Otherwise -1, with the exception for @p status. */
static inline int pytdict_check(tdict_status status)
{
    return status ? (pytdict_raise(status, NULL), -1) : 0;
}

TDICT_END_DECLS

#endif
